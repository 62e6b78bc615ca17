//! Writes that are safe to retry: the key is part of the commit, so a crash keeps both or neither.

use std::time::Duration;

use arrow::array::RecordBatch;
use twox_hash::{XxHash3_64, XxHash3_128};

use super::{Served, Writable};
use crate::database::feed::Receipt;
use crate::database::output::feed_of;
use crate::database::write::Target;
use crate::error::Result;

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

impl Served {
    pub fn writable(&self) -> Result<&Writable> {
        self.object.writable()
    }

    /// Writes rows that have the stored columns, and returns once they are durable.
    pub fn ingest(&self, stored: &RecordBatch, key: Option<IdempotencyKey>) -> Result<Ingested> {
        let (engine, object) = (&self.engine, &self.object);
        let mut state = self.lock()?;
        state.check_current(object)?;
        state.check_open_to_writes(object)?;
        let (now, commit) = (engine.now(), state.commit);
        let feed = feed_of(&mut state.feeds, object.id)?;
        if let Some(key) = key
            && let Some(earlier) = feed.receipts.find(key.key, now)
        {
            drop(state);
            // The earlier request may still be waiting for the disk.
            self.sync(commit)?;
            let is_same = earlier.digest == key.digest;
            return Ok(if is_same { Ingested::Repeated(earlier.rows) } else { Ingested::KeyReused });
        }
        let mut target = Target::new(object, feed, None);
        target.insert(stored)?;
        let (mut writes, rows) = (target.into_writes(), stored.num_rows() as u64);
        if let Some(IdempotencyKey { key, digest, lifetime }) = key {
            let expires_us = ((now / 1000) as u64).saturating_add(lifetime.as_micros() as u64);
            let receipt = Receipt { key, digest, rows, expires_us };
            writes.note.receipts.insert(object.name.qualified(), receipt);
        }
        engine.commit(state, writes).map(|()| Ingested::Written(rows))
    }
}
