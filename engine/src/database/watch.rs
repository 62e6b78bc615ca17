//! What a running query shares with its reader: a bounded queue of batches, its figures, and a way to stop it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use arrow::array::RecordBatch;
use parking_lot::{Condvar, Mutex};

use crate::api::Progress;
use crate::delta::BATCH_ROWS;
use crate::error::{Error, Result};

/// A query waits once this many rows or batches have not been taken.
const MOST_ROWS: usize = 4 * BATCH_ROWS;
const MOST_BATCHES: usize = 1024;

#[derive(Debug, Default)]
pub struct Watch {
    queue: Mutex<Queue>,
    changed: Condvar,
    progress: Mutex<Progress>,
    pub cancelled: Arc<AtomicBool>,
}

#[derive(Debug, Default)]
struct Queue {
    batches: VecDeque<RecordBatch>,
    rows: usize,
    ended: bool,
    error: Option<Error>,
    reader: Option<Waker>,
}

impl Queue {
    fn is_full(&self) -> bool {
        self.rows >= MOST_ROWS || self.batches.len() >= MOST_BATCHES
    }

    fn take(&mut self) -> Poll<Option<Result<RecordBatch>>> {
        match self.batches.pop_front() {
            Some(batch) => {
                self.rows -= batch.num_rows();
                Poll::Ready(Some(Ok(batch)))
            }
            None if self.ended => Poll::Ready(self.error.take().map(Err)),
            None => Poll::Pending,
        }
    }
}

impl Watch {
    pub fn progress(&self) -> Progress {
        self.progress.lock().clone()
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn next_blocking(&self) -> Option<Result<RecordBatch>> {
        todo!()
    }

    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        todo!()
    }
}
