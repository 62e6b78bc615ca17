//! Numbers the key values that are too long to pack, and keeps each once for as long as a key holds it.

use std::hash::BuildHasher;

use crate::state::arena::Arena;
use crate::state::index::Index;
use crate::state::{ABSENT, Slots, entry};

#[derive(Debug, Default)]
pub struct LongValues {
    values: Arena,
    /// Each value's tag in the index, and how many keys hold it.
    uses: Vec<(u32, u32)>,
    index: Index,
    hasher: foldhash::fast::RandomState,
    numbers: Slots,
}

impl LongValues {
    /// Also fetches what looking them up will touch, in stages, each of which tells where the next is.
    fn tags(&self, values: &[&[u8]]) -> Vec<u32> {
        let tags: Vec<u32> = values.iter().map(|value| self.index.tag(&[self.hasher.hash_one(value)])).collect();
        tags.iter().for_each(|&tag| self.index.prefetch(tag));
        self.index.likely_slots(&tags).for_each(|number| self.values.prefetch(number));
        self.index.likely_slots(&tags).for_each(|number| self.values.prefetch_value(number));
        tags
    }

    #[inline]
    fn probe(&self, value: &[u8], tag: u32) -> Result<u32, usize> {
        self.index.probe(tag, |number| self.get(number) == value)
    }

    /// The number of each value, or [`ABSENT`].
    pub fn find(&self, values: &[&[u8]]) -> Vec<u32> {
        values.iter().zip(self.tags(values)).map(|(value, tag)| self.probe(value, tag).unwrap_or(ABSENT)).collect()
    }

    /// The number of each value. The keys that they go into must [`retain`](Self::retain) them.
    pub fn intern(&mut self, values: &[&[u8]]) -> Vec<u32> {
        self.index.reserve(self.numbers.len() + values.len());
        let tagged = values.iter().zip(self.tags(values));
        let numbers = tagged.map(|(value, tag)| {
            self.probe(value, tag).unwrap_or_else(|vacancy| {
                let number = self.numbers.allocate();
                self.values.grow(self.numbers.end());
                self.values.put(number as usize, value);
                *entry(&mut self.uses, number) = (tag, 0);
                self.index.fill(vacancy, tag, number);
                number
            })
        });
        numbers.collect()
    }

    pub fn retain(&mut self, number: u32) {
        self.uses[number as usize].1 += 1;
    }

    pub fn release(&mut self, number: u32) {
        let (tag, holders) = &mut self.uses[number as usize];
        *holders -= 1;
        if *holders == 0 {
            self.index.remove(*tag, number);
            self.values.release(number as usize);
            self.numbers.free(number);
        }
    }

    #[inline]
    pub fn get(&self, number: u32) -> &[u8] {
        self.values.get(number as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.values.bytes() + 8 * self.uses.capacity() + self.index.bytes() + self.numbers.bytes()
    }
}
