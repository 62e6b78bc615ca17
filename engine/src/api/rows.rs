//! What a statement gives back.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::Stream;
use serde::de::DeserializeOwned;
use tailrace_sql::Emit;

use super::database::Handle;
use super::{Monitor, Pending, values};
use crate::database::{Answer, Watch};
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
    schema: SchemaRef,
    emit: Option<Emit>,
    watch: Arc<Watch>,
    _handle: Arc<Handle>,
}

impl Rows {
    pub(super) fn new(Answer { schema, emit, watch }: Answer, handle: Arc<Handle>) -> Self {
        Self { schema, emit, watch, _handle: handle }
    }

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
        std::iter::from_fn(move || self.watch.next_blocking())
    }

    /// The rows one by one, each read into a `T` by its column names.
    pub fn values<T: DeserializeOwned>(self) -> Values<T> {
        Values { rows: self, ready: Vec::new().into_iter() }
    }
}

/// A query's rows as serde values, as a [`Stream`]. Dropping it stops the query.
///
/// ```
/// #[derive(serde::Deserialize)]
/// struct Total {
///     total: i64,
/// }
/// let db = tailrace::Database::in_memory()?;
/// let totals: Vec<Total> = db.query("SELECT 1 + 2 AS total").wait()?.values().all().wait()?;
/// assert_eq!(totals[0].total, 3);
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug)]
pub struct Values<T> {
    rows: Rows,
    ready: std::vec::IntoIter<T>,
}

impl<T: DeserializeOwned> Values<T> {
    /// All rows, once the query has ended.
    pub fn all(self) -> Pending<Vec<T>>
    where
        T: Send + 'static,
    {
        Pending::new(move || self.blocking().collect())
    }

    /// The rows as an iterator that blocks while it waits.
    pub fn blocking(mut self) -> impl Iterator<Item = Result<T>> {
        std::iter::from_fn(move || match self.next_from(|watch| Poll::Ready(watch.next_blocking())) {
            Poll::Ready(value) => value,
            Poll::Pending => None,
        })
    }

    fn next_from(
        &mut self,
        mut next: impl FnMut(&Watch) -> Poll<Option<Result<RecordBatch>>>,
    ) -> Poll<Option<Result<T>>> {
        while self.ready.len() == 0 {
            let Some(rows) = std::task::ready!(next(&self.rows.watch)) else { break };
            self.ready = values::from_rows(&rows?)?.into_iter();
        }
        Poll::Ready(self.ready.next().map(Ok))
    }
}

impl<T> Unpin for Values<T> {}

impl<T: DeserializeOwned> Stream for Values<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.next_from(|watch| watch.poll_next(context))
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
