//! A DataFusion `TableProvider` or table function as a source: a table that is read once, from start to end.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use futures::StreamExt;
use serde_json::Value;

use super::{Layout, Relation};
use crate::connectors::{Chunk, Origin, Read, ReadRequest, Reader, Source, block_on};
use crate::delta::batch_of;
use crate::error::Result;

pub fn relation(table: Arc<dyn TableProvider>, session: &SessionState) -> Relation {
    let nullable = |field: &Arc<Field>| Field::new(field.name(), field.data_type().clone(), true);
    let schema = Arc::new(Schema::new(table.schema().fields().iter().map(nullable).collect::<Vec<_>>()));
    let layout = Arc::new(Layout::plain(schema.clone()));
    let source = Arc::new(Provided { table, session: Arc::new(session.clone()), schema });
    Relation::Source { source, policy: Default::default(), layout, is_table: true }
}

#[derive(Debug)]
struct Provided {
    table: Arc<dyn TableProvider>,
    session: Arc<SessionState>,
    schema: SchemaRef,
}

impl Source for Provided {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        let (table, session, columns) = (self.table.clone(), self.session.clone(), request.columns.clone());
        let partitions = block_on(async move {
            let plan = table.scan(&*session, Some(&columns), &[], None).await?;
            let count = plan.properties().output_partitioning().partition_count();
            (0..count).rev().map(|partition| plan.execute(partition, session.task_ctx())).collect::<Result<Vec<_>, _>>()
        })??;
        let resume_at = request.position.and_then(|position| position.as_u64()).unwrap_or(0);
        let schema = Arc::new(self.schema.project(&request.columns)?);
        let rest = RecordBatch::new_empty(schema.clone());
        Ok(Box::new(ProvidedRows { name: [String::new()], schema, partitions, rest, read: 0, resume_at }))
    }
}

struct ProvidedRows {
    name: [String; 1],
    schema: SchemaRef,
    /// Those not yet read, the next one last.
    partitions: Vec<SendableRecordBatchStream>,
    rest: RecordBatch,
    read: u64,
    resume_at: u64,
}

impl Reader for ProvidedRows {
    fn partitions(&mut self) -> Result<&[String]> {
        Ok(&self.name)
    }

    fn read(&mut self, _: usize, most: usize) -> Result<Read> {
        loop {
            while self.rest.num_rows() == 0 {
                let Some(stream) = self.partitions.pop() else { return Ok(Read::End) };
                if let (Some(batch), stream) = block_on(stream.into_future())? {
                    let batch = batch?;
                    self.rest = batch_of(&self.schema, batch.columns().to_vec(), batch.num_rows())?;
                    self.partitions.push(stream);
                }
            }
            let skipped = self.resume_at.saturating_sub(self.read) as usize;
            let rows = self.rest.num_rows().min(if skipped > 0 { skipped } else { most });
            let batch = self.rest.slice(0, rows);
            self.rest = self.rest.slice(rows, self.rest.num_rows() - rows);
            let origin = Origin { name: "the table".into(), counted: "row", first: self.read + 1, numbers: None };
            self.read += rows as u64;
            if skipped == 0 {
                return Ok(Read::Rows(Chunk { batch, origin, bad: Vec::new() }));
            }
        }
    }

    fn position(&self) -> Value {
        self.read.max(self.resume_at).into()
    }

    fn progress(&self) -> (u64, u64) {
        (0, 0)
    }
}
