//! What a running statement shares with its caller: a bounded queue of batches, its figures, and a way to stop it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use arrow::array::RecordBatch;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tailrace_sql::Span;

use crate::delta::BATCH_ROWS;
use crate::error::{Error, Result};
use crate::runtime::{Account, Charge, Control, Stats, bytes_of};

/// A query waits once this many rows, batches or bytes have not been taken.
const MOST_ROWS: usize = 2 * BATCH_ROWS;
const MOST_BATCHES: usize = 1024;
const MOST_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct Watch {
    pub control: Arc<Control>,
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Of a query that follows its input. A one-shot query reports through `control`.
    stats: Mutex<Option<Stats>>,
    script: Arc<str>,
    span: Span,
}

#[derive(Debug, Default)]
struct Queue {
    /// Each with the bytes that it is charged for.
    batches: VecDeque<(RecordBatch, usize)>,
    charge: Charge,
    rows: usize,
    has_ended: bool,
    error: Option<Error>,
    reader: Option<Waker>,
}

impl Queue {
    fn is_full(&self) -> bool {
        self.rows >= MOST_ROWS || self.batches.len() >= MOST_BATCHES || self.charge.bytes() >= MOST_BYTES
    }
}

impl Watch {
    /// For the statement at `span` of `script`.
    pub fn new(script: Arc<str>, span: Span) -> Self {
        let (control, queue, changed, stats) = Default::default();
        Self { control, queue, changed, stats, script, span }
    }

    /// Counts the rows that wait against `account`.
    pub fn charge_to(&self, account: &Account) {
        self.queue.lock().charge = account.charge();
    }

    /// Whether its reader has nothing to take, and so can only wait.
    #[cfg(feature = "server")]
    pub fn is_idle(&self) -> bool {
        let queue = self.queue.lock();
        queue.batches.is_empty() && !queue.has_ended
    }

    /// Gives an error its place in the script.
    pub fn locate(&self, error: Error) -> Error {
        error.at(self.span).located(&self.script)
    }

    pub fn stats(&self) -> Stats {
        self.stats.lock().clone().unwrap_or_else(|| self.control.stats())
    }

    pub fn publish(&self, stats: Stats) {
        *self.stats.lock() = Some(stats);
    }

    /// Stops the statement. Rows that it has already produced can still be taken.
    pub fn cancel(&self) {
        self.control.cancel();
        self.end(self.control.check().err());
    }

    /// Ends the rows, unless they have ended.
    pub fn end(&self, error: Option<Error>) {
        let mut queue = self.queue.lock();
        if !std::mem::replace(&mut queue.has_ended, true) {
            queue.error = error;
        }
        self.notify(queue);
    }

    fn notify(&self, mut queue: MutexGuard<'_, Queue>) {
        let reader = queue.reader.take();
        drop(queue);
        self.changed.notify_all();
        reader.into_iter().for_each(Waker::wake);
    }

    /// Queues a batch, even if the queue is full.
    pub fn send(&self, batch: RecordBatch) -> Result<()> {
        let mut queue = self.queue.lock();
        if !queue.has_ended && batch.num_rows() > 0 {
            let bytes = queue.charge.account.most().map_or(0, |_| bytes_of(&batch.clone().into()));
            queue.charge.grow(bytes)?;
            queue.rows += batch.num_rows();
            queue.batches.push_back((batch, bytes));
            self.notify(queue);
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.queue.lock().is_full()
    }

    pub fn wait_for_room(&self) -> Result<()> {
        self.changed.wait_while(&mut self.queue.lock(), |queue| queue.is_full() && !queue.has_ended);
        self.control.check()
    }

    /// Sleeps, unless the statement is stopped meanwhile.
    pub fn rest(&self, time: Duration) -> Result<()> {
        self.changed.wait_while_for(&mut self.queue.lock(), |queue| !queue.has_ended, time);
        self.control.check()
    }

    fn take(&self, queue: &mut Queue) -> Option<Result<RecordBatch>> {
        let was_full = queue.is_full();
        let Some((batch, bytes)) = queue.batches.pop_front() else {
            return queue.error.take().map(|error| Err(self.locate(error)));
        };
        queue.rows -= batch.num_rows();
        let left = queue.charge.bytes() - bytes;
        queue.charge.set(left);
        if was_full {
            self.changed.notify_all();
        }
        Some(Ok(batch))
    }

    pub fn next_blocking(&self) -> Option<Result<RecordBatch>> {
        let mut queue = self.queue.lock();
        self.changed.wait_while(&mut queue, |queue| queue.batches.is_empty() && !queue.has_ended);
        self.take(&mut queue)
    }

    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        let mut queue = self.queue.lock();
        if queue.batches.is_empty() && !queue.has_ended {
            queue.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(self.take(&mut queue))
    }
}
