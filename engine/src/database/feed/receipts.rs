//! The idempotency keys of recent writes, which tell a retry from a new write.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, AsArray, UInt64Array};
use arrow::datatypes::UInt64Type;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::state::{Purpose, Restored, Saver};
use crate::time::Time;

/// What is remembered of one write. Key and body are hashed, so that each takes the same small room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub key: [u64; 2],
    pub digest: u64,
    pub rows: u64,
    pub expires_us: u64,
}

impl Receipt {
    fn has_expired(&self, now: Time) -> bool {
        Time::from(self.expires_us) * 1000 <= now
    }
}

#[derive(Debug, Default)]
pub struct Receipts {
    /// Oldest first, each with its id in the snapshot, or 0.
    list: VecDeque<(Receipt, u64)>,
    /// How many have left the front of `list`.
    passed: usize,
    /// The newest receipt of each key, counted from the first there ever was.
    places: HashMap<[u64; 2], usize>,
    /// The ids of expired receipts that the snapshot still has.
    removed: Vec<u64>,
}

impl Receipts {
    pub fn find(&self, key: [u64; 2], now: Time) -> Option<Receipt> {
        let (receipt, _) = self.list[self.places.get(&key)? - self.passed];
        (!receipt.has_expired(now)).then_some(receipt)
    }

    pub fn add(&mut self, receipt: Receipt) {
        self.add_saved(receipt, 0);
    }

    fn add_saved(&mut self, receipt: Receipt, id: u64) {
        self.places.insert(receipt.key, self.passed + self.list.len());
        self.list.push_back((receipt, id));
    }

    pub fn expire(&mut self, now: Time) {
        while let Some((receipt, id)) = self.list.pop_front_if(|(receipt, _)| receipt.has_expired(now)) {
            if self.places.get(&receipt.key) == Some(&self.passed) {
                self.places.remove(&receipt.key);
            }
            self.passed += 1;
            self.removed.extend((id != 0).then_some(id));
        }
    }

    pub fn bytes(&self) -> usize {
        self.list.len() * (size_of::<(Receipt, u64)>() + size_of::<([u64; 2], usize)>())
    }

    pub fn save(&mut self, table: &str, saver: &mut Saver<'_>) -> Result<()> {
        let Purpose::Snapshot(next_id) = saver.purpose else { return Ok(()) };
        saver.target.remove(table, std::mem::take(&mut self.removed))?;
        let start = self.list.partition_point(|(_, id)| *id != 0);
        let count = (self.list.len() - start) as u64;
        let first = next_id.fetch_add(count, Ordering::Relaxed);
        self.list.range_mut(start..).zip(first..).for_each(|((_, id), new)| *id = new);
        let column = |name: &str, value: fn(&Receipt) -> u64| {
            let values = self.list.range(start..).map(|(receipt, _)| value(receipt));
            (name.to_string(), Arc::new(UInt64Array::from_iter_values(values)) as ArrayRef)
        };
        let columns = [
            column("key_high", |receipt| receipt.key[0]),
            column("key_low", |receipt| receipt.key[1]),
            column("digest", |receipt| receipt.digest),
            column("rows", |receipt| receipt.rows),
            column("expires_us", |receipt| receipt.expires_us),
        ];
        saver.write_rows(table, columns, (first..first + count).collect())
    }

    pub fn restore(&mut self, saved: Restored) -> Result<()> {
        let numbers: Option<Vec<_>> =
            saved.columns.iter().map(|column| column.as_primitive_opt::<UInt64Type>()).collect();
        let Some([high, low, digests, rows, expiries]) = numbers.as_deref() else {
            return Err(Error::storage("the saved idempotency keys are damaged"));
        };
        for (row, &id) in saved.ids.iter().enumerate() {
            let (key, digest) = ([high.value(row), low.value(row)], digests.value(row));
            self.add_saved(Receipt { key, digest, rows: rows.value(row), expires_us: expiries.value(row) }, id);
        }
        Ok(())
    }
}
