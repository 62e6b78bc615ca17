//! Numbers the key values that are too long to pack, and keeps each once for as long as a key holds it.

use std::hash::BuildHasher;

use hashbrown::HashTable;

use crate::state::{ABSENT, Slots};

#[derive(Debug, Default)]
pub struct LongValues {
    /// Each value, and how many keys hold it.
    values: Vec<(Box<[u8]>, u32)>,
    /// Hashes and numbers.
    index: HashTable<(u32, u32)>,
    hasher: foldhash::fast::RandomState,
    numbers: Slots,
    value_bytes: usize,
}

/// The table looks at both ends of a hash.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl LongValues {
    fn lookup(&self, value: &[u8]) -> (u32, Option<u32>) {
        let hash = self.hasher.hash_one(value) as u32;
        let matches = |&(other, number): &(u32, u32)| other == hash && *self.values[number as usize].0 == *value;
        (hash, self.index.find(spread(hash), matches).map(|&(_, number)| number))
    }

    pub fn find(&self, value: &[u8]) -> u32 {
        self.lookup(value).1.unwrap_or(ABSENT)
    }

    /// The number of `value`. The key that it goes into must [`retain`](Self::retain) it.
    pub fn intern(&mut self, value: &[u8]) -> u32 {
        let (hash, found) = self.lookup(value);
        found.unwrap_or_else(|| {
            let number = self.numbers.allocate();
            self.values.resize_with(self.numbers.end(), Default::default);
            self.values[number as usize] = (value.into(), 0);
            self.value_bytes += value.len();
            self.index.insert_unique(spread(hash), (hash, number), |&(hash, _)| spread(hash));
            number
        })
    }

    pub fn retain(&mut self, number: u32) {
        self.values[number as usize].1 += 1;
    }

    pub fn release(&mut self, number: u32) {
        let (value, holders) = &mut self.values[number as usize];
        *holders -= 1;
        if *holders == 0 {
            let value = std::mem::take(value);
            let hash = self.hasher.hash_one(&*value) as u32;
            if let Ok(entry) = self.index.find_entry(spread(hash), |&(_, other)| other == number) {
                entry.remove();
            }
            self.value_bytes -= value.len();
            self.numbers.free(number);
        }
    }

    pub fn get(&self, number: u32) -> &[u8] {
        &self.values[number as usize].0
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.value_bytes + 24 * self.values.capacity() + self.index.allocation_size() + self.numbers.bytes()
    }
}
