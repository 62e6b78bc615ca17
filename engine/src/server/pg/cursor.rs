//! A statement's rows on their way to the socket, as many at a time as the client asks for.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use futures::{FutureExt, StreamExt};
use pgwire::messages::data::{FieldDescription, NoData, RowDescription};

use super::complaint::{Step, without_nul};
use super::conversation::Conversation;
use super::requests::Formats;
use super::wire::Wire;
use crate::pg_values::{PgType, Values};
use crate::runtime::Control;
use crate::server::Results;

/// Dropping it stops the query.
pub struct Cursor {
    pub schema: SchemaRef,
    /// With what has the query's warnings. `None` once no more batches will come.
    source: Option<(Results, Arc<Control>)>,
    columns: Vec<Values>,
    /// The rows of `columns` that have yet to go.
    rows: std::ops::Range<usize>,
}

impl Cursor {
    pub fn new(results: Results, control: Arc<Control>) -> Self {
        Self { schema: results.schema(), source: Some((results, control)), columns: Vec::new(), rows: 0..0 }
    }

    pub fn of_text(column: &str, text: &str) -> Step<Self> {
        let value: ArrayRef = Arc::new(arrow::array::StringViewArray::from(vec![text]));
        let batch = crate::database::table(vec![(column, value)])?;
        let mut cursor = Self { schema: batch.schema(), source: None, columns: Vec::new(), rows: 0..0 };
        cursor.take_up(&batch).map(|()| cursor)
    }

    fn take_up(&mut self, batch: &RecordBatch) -> Step<()> {
        self.columns = batch.columns().iter().map(Values::new).collect::<Result<_, _>>()?;
        self.rows = 0..batch.num_rows();
        Ok(())
    }
}

pub fn types_of(schema: &Schema) -> Vec<PgType> {
    schema.fields().iter().map(|field| PgType::of(field.data_type())).collect()
}

pub fn describe(schema: Option<&Schema>, formats: &Formats, wire: &mut Wire) {
    let Some(schema) = schema else { return wire.send(NoData::new()) };
    let described = schema.fields().iter().zip(types_of(schema)).enumerate().map(|(position, (field, own))| {
        FieldDescription::new(without_nul(field.name()), 0, 0, own.oid(), -1, -1, formats.is_binary(position).into())
    });
    wire.send(RowDescription::new(described.collect()));
}

impl Conversation<'_> {
    /// Sends `most` rows, or all that are left, and says how many that was.
    pub(super) async fn send_rows(&mut self, cursor: &mut Cursor, formats: &Formats, most: Option<u64>) -> Step<u64> {
        let (mut sent, mut fields) = (0, Vec::new());
        while Some(sent) != most {
            let Some(row) = cursor.rows.next() else { if self.next_batch(cursor).await? { continue } else { break } };
            fields.clear();
            for (position, values) in cursor.columns.iter().enumerate() {
                values.write_field(row, formats.is_binary(position), &mut fields);
            }
            self.wire.send_row(cursor.columns.len(), &fields);
            sent += 1;
            if self.wire.is_full() {
                self.wire.flush().await?;
                self.interruptions.next().now_or_never().map_or(Ok(()), Err)?;
            }
        }
        Ok(sent)
    }

    /// Says whether there was one.
    async fn next_batch(&mut self, cursor: &mut Cursor) -> Step<bool> {
        cursor.columns.clear();
        let Some((results, control)) = &mut cursor.source else { return Ok(false) };
        if results.follows() {
            self.wire.flush().await?;
        }
        let batch = tokio::select! {
            biased;
            complaint = self.interruptions.next() => Err(complaint.into()),
            batch = results.next() => batch.transpose().map_err(Into::into),
            error = self.wire.hung_up() => Err(error.into()),
        };
        self.pass_on_warnings(control);
        match batch {
            Ok(Some(batch)) => cursor.take_up(&batch).map(|()| true),
            ended => {
                cursor.source = None;
                ended.map(|_| false)
            }
        }
    }
}
