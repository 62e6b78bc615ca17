//! Finds the rows of a block that repeat an earlier key, so that the index is asked about each key only once.
//!
//! A stream's keys mostly come in bursts. Unlike a probe, these loops have no branch that could be mispredicted.

use std::hint::select_unpredictable;

use super::{BLOCK, same};

const BITS: u32 = 12;

pub struct Repeats {
    /// For each row, itself or an earlier row that has the same key and is among the leaders.
    sources: [u16; BLOCK],
    leaders: [u16; BLOCK],
    count: usize,
}

impl Repeats {
    /// Keys have `W` words, or `width` where that is 0.
    pub fn find<const W: usize>(packed: &[u64], width: usize) -> Self {
        let width = if W == 0 { width } else { W };
        let mut found = Self { sources: [0; BLOCK], leaders: [0; BLOCK], count: 0 };
        let mut firsts = [0u16; 1 << BITS];
        for (row, (key, place)) in packed.chunks_exact(width).zip(&mut found.sources).enumerate().rev() {
            let hash = key.iter().fold(0u64, |hash, &word| hash.wrapping_add(word).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            *place = (hash >> (64 - BITS)) as u16;
            firsts[usize::from(*place)] = row as u16;
        }
        let mut count = 0;
        for (row, (key, source)) in packed.chunks_exact(width).zip(&mut found.sources).enumerate() {
            let first = firsts[usize::from(*source) % firsts.len()];
            let is_same = same(&packed[usize::from(first) * width..][..width], key);
            *source = select_unpredictable(is_same, first, row as u16);
            found.leaders[count % BLOCK] = row as u16;
            count += usize::from(*source == row as u16);
        }
        found.count = count;
        found
    }

    /// The rows that must be looked up, in order. Each key's first is among them.
    pub fn leaders(&self) -> &[u16] {
        &self.leaders[..self.count]
    }

    /// Turns the leaders' slots, with which `slots` ends, into those of all `rows` rows.
    pub fn spread(&self, rows: usize, slots: &mut Vec<u32>) {
        let mut by_row = [0; BLOCK];
        let led = slots.drain(slots.len() - self.count..);
        self.leaders().iter().zip(led).for_each(|(&row, slot)| by_row[usize::from(row)] = slot);
        slots.extend(self.sources[..rows].iter().map(|&source| by_row[usize::from(source) % BLOCK]));
    }
}
