//! What a statement gives back.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::Stream;
use tailrace_sql::Emit;

use super::{Monitor, Pending};
use crate::database::Watch;
use crate::error::Result;

/// The result of one statement.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// Of a query, `SHOW`, `DESCRIBE`, `EXPLAIN` or `CHECK VIEW`.
    Rows(Rows),
    /// How many rows `INSERT`, `UPDATE`, `DELETE` or `COPY` wrote.
    Affected(u64),
    /// Of any other statement.
    Done,
}

/// A query's rows, as a [`Stream`] of batches. Dropping it stops the query.
///
/// A query waits while its rows are not taken, and holds up nothing else.
#[derive(Debug)]
pub struct Rows {
    pub(crate) schema: SchemaRef,
    pub(crate) emit: Option<Emit>,
    pub(crate) watch: Arc<Watch>,
}

impl Rows {
    /// The columns. Under `EMIT CHANGES` the first is `_op`.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Whether the query ends with `EMIT`, so that rows come as its input does.
    pub fn follows(&self) -> bool {
        self.emit.is_some()
    }

    /// Whether the query ends with `EMIT CHANGES`. A batch is then one whole step, unless the step is very large.
    pub fn is_changes(&self) -> bool {
        self.emit == Some(Emit::Changes)
    }

    /// A handle that shows the query's progress and can stop it.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.watch.clone())
    }

    /// All batches, once the query has ended.
    pub fn batches(self) -> Pending<Vec<RecordBatch>> {
        Pending::new(move || self.blocking().collect())
    }

    /// The batches as an iterator that blocks while it waits.
    pub fn blocking(self) -> impl Iterator<Item = Result<RecordBatch>> + Send {
        std::iter::from_fn(move || self.watch().next_blocking())
    }

    fn watch(&self) -> &Watch {
        &self.watch
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.watch.poll_next(context)
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        self.watch.cancel();
    }
}
