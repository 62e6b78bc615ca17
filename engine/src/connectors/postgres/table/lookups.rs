//! Fetches the rows of many keys with one query, whose parameters are arrays of their texts.

use std::sync::mpsc::{Receiver, channel};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use futures::StreamExt;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::selection::{Selection, Wanted, next_rows};
use crate::connectors::Lookups;
use crate::connectors::postgres::names::listed;
use crate::connectors::postgres::retry::{Background, Fault, Retries};
use crate::error::{Error, Result};
use crate::pg_values::{PgType, Scalar, Values};

pub struct TableLookups {
    requests: UnboundedSender<Vec<ArrayRef>>,
    answers: Receiver<Result<Vec<RecordBatch>>>,
    _fetching: Background,
}

impl TableLookups {
    /// `key` are positions among the wanted columns.
    pub fn start(wanted: Wanted, key: Vec<usize>, cache_bytes: usize) -> Result<Self> {
        let ((requests, mut asked), (answer, answers)) = (unbounded_channel::<Vec<ArrayRef>>(), channel());
        let failures = answer.clone();
        let work = async move || {
            let (mut retries, mut open) = (Retries::new(&wanted.server), None);
            while let Some(keys) = asked.recv().await {
                let rows = loop {
                    match fetch(&wanted, &mut open, &key, &keys, cache_bytes).await {
                        Ok(rows) => break rows,
                        Err(fault) => retries.after(fault).await?,
                    }
                };
                retries.succeeded();
                // Only an operator that has gone takes nothing.
                let _ = answer.send(Ok(rows));
            }
            Ok(())
        };
        Ok(Self {
            requests,
            answers,
            _fetching: Background::start(work, move |error| drop(failures.send(Err(error))))?,
        })
    }
}

impl Lookups for TableLookups {
    fn ask(&mut self, keys: Vec<ArrayRef>) {
        // If the thread has ended, its error is the next answer.
        let _ = self.requests.send(keys);
    }

    fn answer(&mut self) -> Result<Option<Vec<RecordBatch>>> {
        self.answers.try_recv().ok().transpose()
    }
}

/// After a fault the connection is gone from `open`.
async fn fetch(
    wanted: &Wanted,
    open: &mut Option<Selection>,
    key: &[usize],
    keys: &[ArrayRef],
    cache_bytes: usize,
) -> Result<Vec<RecordBatch>, Fault> {
    let selection = match open.take().filter(|selection| !selection.connection.client.is_closed()) {
        Some(selection) => selection,
        None => wanted.connect().await?,
    };
    let (mut compared, mut parameters) = (Vec::new(), Vec::new());
    for (&column, values) in key.iter().zip(keys) {
        let (name, own) = &selection.columns[column];
        let (side, common) = comparison(name, *own, values.data_type());
        parameters.push((texts(values, common)?, Type::TEXT_ARRAY));
        compared.push((side, common));
    }
    let mut query = selection.query.clone();
    if !key.is_empty() {
        query += &format!(
            " WHERE ({}) IN (SELECT * FROM unnest({}))",
            listed(&compared, |(side, _)| side.clone()),
            listed(compared.iter().zip(1..), |((_, common), number)| format!("${number}::{common}[]")),
        );
    }
    let all = selection.connection.client.query_typed_raw(&query, parameters).await?;
    let (mut all, mut batches, mut bytes) = (Box::pin(all.fuse()), Vec::new(), 0);
    while let rows @ [_, ..] = &next_rows(all.as_mut()).await?[..] {
        bytes += rows.iter().map(Row::raw_size_bytes).sum::<usize>();
        if key.is_empty() && bytes > cache_bytes {
            let error = Error::limit("this lookup needs all of it, which is more than its cache_size");
            return Err(error.with_hint("join on one of its columns with =, or raise cache_size").into());
        }
        batches.push(wanted.batch(rows)?);
    }
    *open = Some(selection);
    Ok(batches)
}

/// How a column is compared with keys of its declared type, and as what. Where it stands bare, an index can be used.
fn comparison(name: &str, own: Option<PgType>, declared: &DataType) -> (String, PgType) {
    use Scalar::*;
    let given = PgType::of(declared);
    let is_number = |scalar| matches!(scalar, Int2 | Int4 | Int8 | Float4 | Float8 | Numeric);
    let is_instant = |scalar| matches!(scalar, Timestamp | TimestampTz);
    let common = match (own.filter(|own| !own.is_array).map(|own| own.scalar), given.scalar) {
        (Some(Text | Varchar), Text) => Text,
        (Some(own @ (Char | Uuid)), Text) => own,
        (Some(Numeric), given) if is_number(given) && given != Float4 => Numeric,
        (Some(own), given) if own == given || (is_instant(own) && is_instant(given)) => own,
        (Some(Int2 | Int4 | Int8), given) if is_number(given) => given,
        _ => return (format!("{name}::{given}"), given),
    };
    (name.to_string(), common.into())
}

/// Keys that the server would refuse become NULL, which matches nothing.
fn texts(keys: &ArrayRef, common: PgType) -> Result<Vec<Option<String>>> {
    let values = Values::new(keys)?;
    let is_uuid = |text: &[u8]| {
        let fits = |(at, byte): (usize, &u8)| {
            if [8, 13, 18, 23].contains(&at) { *byte == b'-' } else { byte.is_ascii_hexdigit() }
        };
        text.len() == 36 && text.iter().enumerate().all(fits)
    };
    let text = |row| {
        let mut text = Vec::new();
        if values.is_null(row) {
            return Ok(None);
        }
        values.write_text(row, &mut text);
        let is_possible = !text.contains(&0) && (common.scalar != Scalar::Uuid || is_uuid(&text));
        is_possible.then(|| String::from_utf8(text).map_err(Error::internal)).transpose()
    };
    (0..keys.len()).map(text).collect()
}
