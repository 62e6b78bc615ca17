//! The file sink. Rows gather in memory, are encoded on the pool, and wait as staged files for their snapshot.

mod format;
mod layout;
mod outbox;
mod pieces;
#[cfg(test)]
mod tests;
pub mod text;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde_json::Value;

use self::layout::Layout;
use self::outbox::{Outbox, Roll};
use self::pieces::{Pieces, Staging};
use super::{Prepared, Sink, SinkRequest};
use crate::connectors::Options;
use crate::delta::{Delta, batch_of, compacted};
use crate::error::{Error, Result};
use crate::pool::Task;

/// How much gathers before it is encoded. As much again may be on its way.
const BUFFER_BYTES: usize = 4 << 20;
/// With this much waiting for a snapshot, the job waits too.
const MOST_BACKLOG: u64 = 1 << 30;

pub struct FileSink {
    request: SinkRequest,
    staging: Arc<Staging>,
    buffer: Vec<RecordBatch>,
    buffered_bytes: usize,
    pieces: Arc<Mutex<Pieces>>,
    encoding: Option<Task<()>>,
    outbox: Arc<Mutex<Outbox>>,
    /// Staged by other processes. A snapshot that is under way must not get them, so they wait here for the next.
    adopted: Vec<Roll>,
}

impl FileSink {
    pub fn new(options: &Options, request: SinkRequest, may_be_one_file: bool) -> Result<Self> {
        let layout = Layout::new(options, &request, may_be_one_file)?;
        // One file is written even if no row comes.
        let buffer = layout.is_one_file.then(|| RecordBatch::new_empty(request.schema.clone())).into_iter().collect();
        let zero = AtomicU64::default;
        let staging =
            Arc::new(Staging { layout, generation: zero(), token: rand::random(), count: zero(), backlog: zero() });
        let pieces = Arc::new(Mutex::new(Pieces::new(staging.clone())));
        let outbox = Arc::new(Mutex::new(Outbox::new(staging.clone())));
        Ok(Self { request, staging, buffer, buffered_bytes: 0, pieces, encoding: None, outbox, adopted: Vec::new() })
    }

    /// Waits for the rows that are being encoded, and takes those that have gathered since.
    fn take_buffer(&mut self) -> Result<Vec<RecordBatch>> {
        self.encoding.take().map_or(Ok(()), Task::join).map_err(|error| self.staging.layout.redacted(error))?;
        self.buffered_bytes = 0;
        Ok(std::mem::take(&mut self.buffer))
    }
}

impl Sink for FileSink {
    fn recover(&mut self, snapshot: u64, saved: Option<&Value>) -> Result<()> {
        let layout = &self.staging.layout;
        if let Some(path) = layout.root.local().filter(|path| !layout.is_one_file && path.exists() && !path.is_dir()) {
            let error = Error::io(format!("cannot write into {}: it is a file", path.display()));
            return Err(layout.redacted(error).with_hint("a sink's path names a folder"));
        }
        if self.request.job.is_some() {
            self.outbox.lock().recover(snapshot, saved).map_err(|error| layout.redacted(error))?;
        }
        Ok(())
    }

    fn write(&mut self, delta: &Delta) -> Result<()> {
        if delta.weights.iter().flatten().any(|&weight| weight < 0) {
            return Err(Error::internal("a row cannot be withdrawn from a file"));
        } else if delta.is_empty() {
            return Ok(());
        }
        let rows = delta.clone().unit_weights()?.batch;
        let columns = rows.columns().iter().map(compacted).collect::<Result<_>>()?;
        let rows = batch_of(&self.request.schema, columns, rows.num_rows())?;
        self.buffered_bytes += rows.get_array_memory_size();
        self.buffer.push(rows);
        if self.buffered_bytes >= BUFFER_BYTES {
            let (batches, pieces) = (self.take_buffer()?, self.pieces.clone());
            self.encoding = Some(self.request.pool.ahead(move || pieces.lock().write(batches)));
        }
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.staging.backlog.load(Ordering::Relaxed) < MOST_BACKLOG
    }

    fn prepare(&mut self, _snapshot: u64, closing: bool) -> Result<Box<dyn Prepared>> {
        let last = self.take_buffer()?;
        if !self.adopted.is_empty() {
            self.outbox.lock().add_full(std::mem::take(&mut self.adopted));
        }
        let pieces = std::mem::replace(&mut *self.pieces.lock(), Pieces::new(self.staging.clone()));
        if !pieces.is_empty() || !last.is_empty() {
            self.outbox.lock().waiting.push_back((pieces, last));
        }
        Ok(Box::new(PreparedFiles { staging: self.staging.clone(), outbox: self.outbox.clone(), closing }))
    }

    fn share(&mut self) -> Result<Option<String>> {
        let layout = &self.staging.layout;
        if layout.is_one_file {
            return Ok(None);
        }
        // Otherwise a sink that is done could remove the folder just as another begins a file in it.
        layout.staging.join("shared").put(Default::default()).map_err(|error| layout.redacted(error))?;
        Ok(Some(layout.owner.clone()))
    }

    fn adopt(&mut self, persisted: &[Value]) -> Result<()> {
        self.adopted = self.outbox.lock().sift(persisted).map_err(|error| self.staging.layout.redacted(error))?;
        Ok(())
    }
}

impl Drop for FileSink {
    fn drop(&mut self) {
        self.encoding = None;
        *self.pieces.lock() = Pieces::new(self.staging.clone());
        // A snapshot that is under way still needs what was prepared.
        if let Some(outbox) = Arc::get_mut(&mut self.outbox).map(Mutex::get_mut) {
            outbox.waiting.clear();
            if self.request.job.is_none() {
                outbox.discard();
            }
        }
        self.staging.layout.tidy();
    }
}

struct PreparedFiles {
    staging: Arc<Staging>,
    outbox: Arc<Mutex<Outbox>>,
    closing: bool,
}

impl Prepared for PreparedFiles {
    fn persist(&mut self) -> Result<Value> {
        self.outbox.lock().persist(self.closing).map_err(|error| self.staging.layout.redacted(error))
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.outbox.lock().publish().map_err(|error| self.staging.layout.redacted(error))?;
        if self.closing {
            self.staging.layout.tidy();
        }
        Ok(())
    }
}
