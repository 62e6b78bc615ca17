//! A registered source as one partition.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde_json::Value;

use super::contract::{self, Fetched};
use crate::connectors::{Chunk, Origin, Read, ReadRequest, Reader, Source};
use crate::database::catalog::column_position;
use crate::database::write::exactly;
use crate::delta::batch_of;
use crate::error::Result;

#[derive(Clone)]
pub struct Registered {
    name: [String; 1],
    rows: Arc<dyn contract::Source>,
    schema: SchemaRef,
}

impl fmt::Debug for Registered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name[0])
    }
}

fn working_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(_, values) => working_type(values),
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        other => other.clone(),
    }
}

impl Registered {
    pub fn new(name: String, rows: Arc<dyn contract::Source>, declared: Option<SchemaRef>) -> Result<Self> {
        let own = rows.schema();
        let field = |field: &Arc<Field>| {
            column_position(&own, field.name()).map(|_| Field::new(field.name(), working_type(field.data_type()), true))
        };
        let fields = declared.as_ref().unwrap_or(&own).fields().iter().map(field).collect::<Result<Vec<_>>>()?;
        Ok(Self { name: [name], rows, schema: Arc::new(Schema::new(fields)) })
    }
}

impl Source for Registered {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        let source = Self { schema: Arc::new(self.schema.project(&request.columns)?), ..self.clone() };
        let (position, count) = request.position.map_or(Ok((None, 0)), crate::database::record::from_json)?;
        Ok(Box::new(Reading { source, position, count, follows: request.follow && !request.until_caught_up }))
    }
}

struct Reading {
    source: Registered,
    position: Option<String>,
    /// The rows before `position`.
    count: u64,
    follows: bool,
}

impl Reading {
    fn fitted(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let column =
            |field: &Arc<Field>| exactly(rows.column(column_position(rows.schema_ref(), field.name())?), field);
        let columns = self.source.schema.fields().iter().map(column).collect::<Result<_>>()?;
        batch_of(&self.source.schema, columns, rows.num_rows())
    }
}

impl Reader for Reading {
    fn partitions(&mut self) -> Result<&[String]> {
        Ok(&self.source.name)
    }

    fn read(&mut self, _partition: usize, most: usize) -> Result<Read> {
        let name = self.source.name[0].as_str();
        match self.source.rows.read(self.position.as_deref(), most).map_err(|error| error.context(name))? {
            Fetched::Rows(rows, position) => {
                let batch = self.fitted(&rows).map_err(|error| error.context(name))?;
                let origin = Origin { name: name.into(), counted: "row", first: self.count + 1, numbers: None };
                (self.position, self.count) = (Some(position), self.count + batch.num_rows() as u64);
                Ok(Read::Rows(Chunk { batch, origin, bad: Vec::new() }))
            }
            Fetched::Nothing if self.follows => Ok(Read::Nothing),
            Fetched::Nothing | Fetched::End => Ok(Read::End),
        }
    }

    fn position(&self) -> Value {
        serde_json::json!([self.position, self.count])
    }

    fn progress(&self) -> (u64, u64) {
        (0, 0)
    }
}
