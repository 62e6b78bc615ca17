//! Finds the rows of a block that repeat an earlier key, so that the index is asked about each key only once.
//!
//! A stream's keys mostly come in bursts. Unlike a probe, these loops have no branch that could be mispredicted.

use std::hint::select_unpredictable;

use super::{BLOCK, key_at, same};

const PLACES: usize = 4096;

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
        let rows = (packed.len() / width).min(BLOCK);
        let mut found = Self { sources: [0; BLOCK], leaders: [0; BLOCK], count: 0 };
        let (mut places, mut firsts) = ([0u16; BLOCK], [0u16; PLACES]);
        for (row, place) in places[..rows].iter_mut().enumerate() {
            let mix = |hash: u64, &word: &u64| hash.wrapping_add(word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            *place = (key_at(packed, row, width).iter().fold(0, mix) >> (64 - PLACES.ilog2())) as u16;
        }
        // Going backwards leaves each place with its first row, and overwrites what rows past the end left.
        for start in (0..rows).step_by(8).rev() {
            let eight: [u16; 8] = std::array::from_fn(|at| places[start + at]);
            (0..8).rev().for_each(|at| firsts[usize::from(eight[at]) % PLACES] = (start + at) as u16);
        }
        for start in (0..rows).step_by(64) {
            // Gathered as bits, since a store to where a comparison says would hold up the loads after it.
            let mut leading = 0u64;
            for row in start..rows.min(start + 64) {
                let first = firsts[usize::from(places[row]) % PLACES];
                let is_same = same(key_at(packed, first.into(), width), key_at(packed, row, width));
                let source = select_unpredictable(is_same, first, row as u16);
                found.sources[row] = source;
                leading |= u64::from(source == row as u16) << (row - start);
            }
            while leading != 0 {
                found.leaders[found.count] = start as u16 + leading.trailing_zeros() as u16;
                found.count += 1;
                leading &= leading - 1;
            }
        }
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
