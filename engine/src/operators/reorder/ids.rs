//! The ids under which waiting rows are saved.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::chunk::Chunk;

/// A snapshot takes one id for every row that has arrived since the last, so a row's id is its arrival number plus
/// that snapshot's offset. Rows need not carry their ids, nor come back from disk to be given them.
#[derive(Debug, Default)]
pub struct SavedIds {
    /// The first arrival of each snapshot, with its offset.
    offsets: BTreeMap<u64, u64>,
    /// The rows that arrived before this are saved.
    saved: u64,
    /// The ids of saved rows that have since been released.
    pub released: Vec<u64>,
}

impl SavedIds {
    /// 0 for a row that no snapshot holds.
    pub fn id(&self, arrival: u64) -> u64 {
        let snapshot = self.offsets.range(..=arrival).next_back().filter(|_| arrival < self.saved);
        snapshot.map_or(0, |(_, offset)| arrival.wrapping_add(*offset))
    }

    /// Gives ids to those of the `held` arrivals that have none, and returns the first of them.
    pub fn assign(&mut self, held: Range<u64>, next_id: &AtomicU64) -> u64 {
        while self.offsets.keys().nth(1).is_some_and(|&second| second <= held.start) {
            self.offsets.pop_first();
        }
        let first = self.saved.max(held.start);
        if first < held.end {
            let first_id = next_id.fetch_add(held.end - first, Ordering::Relaxed);
            self.offsets.insert(first, first_id.wrapping_sub(first));
            self.saved = held.end;
        }
        first
    }

    /// Learns the offsets from restored rows, which come in any order.
    pub fn adopt(&mut self, arrivals: &[u64], ids: &[u64]) {
        for (&arrival, &id) in arrivals.iter().zip(ids).filter(|(_, id)| **id != 0) {
            self.saved = self.saved.max(arrival + 1);
            if self.id(arrival) != id {
                let offset = id.wrapping_sub(arrival);
                if let Some((&next, _)) = self.offsets.range(arrival..).next().filter(|(_, other)| **other == offset) {
                    self.offsets.remove(&next);
                }
                self.offsets.insert(arrival, offset);
            }
        }
    }

    pub fn release(&mut self, chunk: &Chunk) {
        if chunk.first_arrival < self.saved {
            let saved = chunk.arrivals.iter().filter(|&&arrival| arrival < self.saved);
            let ids: Vec<u64> = saved.map(|&arrival| self.id(arrival)).collect();
            self.released.extend(ids);
        }
    }

    pub fn bytes(&self) -> usize {
        8 * self.released.capacity() + 32 * self.offsets.len()
    }
}
