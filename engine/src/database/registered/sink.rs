//! A registered sink: rows gather between snapshots, and each snapshot hands it one part.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde_json::Value;

use super::contract;
use crate::connectors::{Prepared, Sink};
use crate::delta::Delta;
use crate::error::Result;

/// With this much gathered, the job waits for a snapshot.
const MOST_BYTES: usize = 16 << 20;

pub struct Registered(Arc<Shared>);

struct Shared {
    gathered: Mutex<Gathered>,
    /// Locked apart from the rows, so that the job goes on while a part is written.
    parts: Mutex<Parts>,
}

#[derive(Default)]
struct Gathered {
    batches: Vec<RecordBatch>,
    bytes: usize,
}

struct Parts {
    sink: Box<dyn contract::Sink>,
    written: u64,
    committed: u64,
}

/// The first `batches` of those gathered.
struct Part {
    shared: Arc<Shared>,
    batches: usize,
}

impl Registered {
    pub fn new(sink: Box<dyn contract::Sink>) -> Self {
        Self(Arc::new(Shared {
            gathered: Mutex::default(),
            parts: Mutex::new(Parts { sink, written: 0, committed: 0 }),
        }))
    }
}

impl Sink for Registered {
    fn recover(&mut self, _snapshot: u64, saved: Option<&Value>) -> Result<()> {
        let (mut parts, last) = (self.0.parts.lock(), saved.and_then(Value::as_u64).unwrap_or(0));
        (parts.written, parts.committed) = (last, last);
        parts.sink.recover(last)
    }

    fn write(&mut self, delta: &Delta) -> Result<()> {
        let (rows, mut gathered) = (delta.clone().unit_weights()?.batch, self.0.gathered.lock());
        gathered.bytes += rows.get_array_memory_size();
        gathered.batches.push(rows);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.0.gathered.lock().bytes < MOST_BYTES
    }

    fn prepare(&mut self, _snapshot: u64, _closing: bool) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(Part { shared: self.0.clone(), batches: self.0.gathered.lock().batches.len() }))
    }
}

impl Prepared for Part {
    fn persist(&mut self) -> Result<Value> {
        let Parts { sink, written, .. } = &mut *self.shared.parts.lock();
        let rows = self.shared.gathered.lock().batches[..self.batches].to_vec();
        if !rows.is_empty() {
            sink.write(*written + 1, &rows)?;
            *written += 1;
            let mut gathered = self.shared.gathered.lock();
            gathered.batches.drain(..std::mem::take(&mut self.batches));
            gathered.bytes -= rows.iter().map(RecordBatch::get_array_memory_size).sum::<usize>();
        }
        Ok((*written).into())
    }

    fn commit(self: Box<Self>) -> Result<()> {
        let Parts { sink, written, committed } = &mut *self.shared.parts.lock();
        if committed < written {
            sink.commit(*written)?;
            *committed = *written;
        }
        Ok(())
    }
}
