//! Writes that are safe to retry: the key is part of the commit, so a crash keeps both or neither.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use parking_lot::{Mutex, MutexGuard};
use twox_hash::{XxHash3_64, XxHash3_128};

use super::{Served, Writable};
use crate::database::feed::Receipt;
use crate::database::output::feed_of;
use crate::database::state::State;
use crate::database::write::Target;
use crate::error::{Error, Result, guarded};
use crate::runtime::Watermark;

/// A larger write gains little from sharing a commit.
const MOST_SHARED_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub struct IdempotencyKey {
    key: [u64; 2],
    digest: u64,
    lifetime: Duration,
}

impl IdempotencyKey {
    pub fn new(key: &[u8], body: &[u8], lifetime: Duration) -> Self {
        let key = XxHash3_128::oneshot(key);
        Self { key: [(key >> 64) as u64, key as u64], digest: XxHash3_64::oneshot(body), lifetime }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ingested {
    Written(u64),
    /// An earlier request with this key and body wrote this many rows.
    Repeated(u64),
    /// The key came with another body before.
    KeyReused,
}

struct Write {
    stored: RecordBatch,
    key: Option<IdempotencyKey>,
}

type Queue = Vec<(Write, mpsc::Sender<Result<Ingested>>)>;

/// The writes that wait for the lock, by the address of their log's definition. The first of each queue commits them
/// all: a commit costs a step of every job, so a server that falls behind does less work for each row.
#[derive(Default)]
pub struct Queues(Mutex<HashMap<usize, Queue>>);

impl Queues {
    /// Says whether the write is the first.
    fn join(&self, log: usize, write: Write, outcome: mpsc::Sender<Result<Ingested>>) -> bool {
        let mut queues = self.0.lock();
        let queue = queues.entry(log).or_default();
        queue.push((write, outcome));
        queue.len() == 1
    }
}

impl Served {
    pub fn writable(&self) -> Result<&Writable> {
        self.object.writable()
    }

    /// Writes rows that have the stored columns, and returns once they are durable.
    pub fn ingest(&self, stored: &RecordBatch, key: Option<IdempotencyKey>, queues: &Queues) -> Result<Ingested> {
        let write = Write { stored: stored.clone(), key };
        // A table's rows may be refused for those of another write.
        if !self.is_log() || stored.get_array_memory_size() > MOST_SHARED_BYTES {
            return Ok(self.commit_all(self.lock()?, &[write])?[0]);
        }
        self.writable()?.admit(stored, &mut Watermark::default())?;
        let (log, (sender, outcome)) = (Arc::as_ptr(&self.object).addr(), mpsc::channel());
        if queues.join(log, write, sender) {
            let state = guarded(|| self.lock());
            let (writes, senders): (Vec<_>, Vec<_>) = queues.0.lock().remove(&log).into_iter().flatten().unzip();
            let outcomes = state.and_then(|state| self.commit_all(state, &writes));
            for (index, sender) in senders.into_iter().enumerate() {
                let _ = sender.send(outcomes.as_ref().map(|all| all[index]).map_err(Error::clone));
            }
        }
        outcome.recv().map_err(Error::internal)?
    }

    /// Makes one commit of those `writes` that are not retries.
    fn commit_all(&self, mut state: MutexGuard<'_, State>, writes: &[Write]) -> Result<Vec<Ingested>> {
        let object = &self.object;
        state.check_current(object)?;
        state.check_open_to_writes(object)?;
        let (now, commit) = (self.engine.now(), state.commit);
        let feed = feed_of(&mut state.feeds, object.id)?;
        let (mut fresh, mut receipts) = (Vec::new(), Vec::<Receipt>::new());
        let outcome_of = |write: &Write| {
            let rows = write.stored.num_rows() as u64;
            if let Some(IdempotencyKey { key, digest, lifetime }) = write.key {
                match feed.receipts.find(key, now).or_else(|| receipts.iter().find(|own| own.key == key).copied()) {
                    Some(earlier) if earlier.digest == digest => return Ingested::Repeated(earlier.rows),
                    Some(_) => return Ingested::KeyReused,
                    None => {}
                }
                let expires_us = ((now / 1000) as u64).saturating_add(lifetime.as_micros() as u64);
                receipts.push(Receipt { key, digest, rows, expires_us });
            }
            fresh.push(write.stored.clone());
            Ingested::Written(rows)
        };
        let outcomes = writes.iter().map(outcome_of).collect();
        let mut target = Target::new(object, feed, None);
        if !fresh.is_empty() {
            target.insert(&concat_batches(&self.writable()?.layout.stored, &fresh)?)?;
        }
        let mut all = target.into_writes();
        all.note.receipts.extend((!receipts.is_empty()).then(|| (object.name.qualified(), receipts)));
        self.engine.commit(state, all)?;
        // The write that a retry repeats may still be waiting for the disk.
        self.sync(commit).map(|()| outcomes)
    }
}
