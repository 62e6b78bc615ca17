//! The values that a key has had, as the sketches keep and save them.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use crate::Value;
use crate::slots::prefetch_one;

/// What a sketch knows of a key: the hashes themselves while they take less room than the sketch's bytes.
pub enum Seen {
    Exact(Hashes),
    Sketched(Box<[u8]>),
}

impl Default for Seen {
    fn default() -> Self {
        Self::Exact(Hashes::default())
    }
}

impl Seen {
    /// About what a hash takes in the set, with its share of free cells. Answers depend on this number.
    pub const BYTES_PER_HASH: usize = 22;

    pub fn state_fields(sketch: &str) -> [(&str, DataType); 2] {
        [("hashes", Vec::<u64>::data_type()), (sketch, DataType::LargeBinary)]
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Exact(hashes) => size_of_val(&*hashes.buckets),
            Self::Sketched(bytes) => bytes.len(),
        }
    }

    /// Fetches where `hash` would be in the set.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        if let Self::Exact(hashes) = self
            && hashes.len > 0
        {
            let home = hashes.home(hash);
            // In a crowded set it may well have gone on to the next.
            let next = hashes.home(home as u64 + u64::from(hashes.len > hashes.buckets.len() * (CELLS - 3)));
            prefetch_one(hashes.buckets.as_ptr().wrapping_add(home));
            prefetch_one(hashes.buckets.as_ptr().wrapping_add(next));
        }
    }

    pub fn save<'a>(slots: impl Iterator<Item = &'a Self>) -> Vec<ArrayRef> {
        let parts = slots.map(|seen| match seen {
            Self::Exact(hashes) => {
                let mut hashes: Vec<u64> = hashes.iter().collect();
                hashes.sort_unstable();
                (Some(hashes), None)
            }
            Self::Sketched(bytes) => (None, Some(&**bytes)),
        });
        let (hashes, sketches): (Vec<_>, Vec<_>) = parts.unzip();
        vec![Value::write(hashes.into_iter()), Arc::new(LargeBinaryArray::from(sketches))]
    }

    pub fn load(columns: &[ArrayRef], sketch_bytes: usize) -> Result<Vec<Self>> {
        let parts = Vec::<u64>::read(&columns[0]).into_iter().zip(columns[1].as_binary::<i64>());
        let slots = parts.map(|parts| match parts {
            (Some(hashes), None) => {
                let mut set = Hashes::default();
                for hash in hashes {
                    set.insert(hash);
                }
                Ok(Self::Exact(set))
            }
            (None, Some(bytes)) if bytes.len() == sketch_bytes => Ok(Self::Sketched(bytes.into())),
            _ => exec_err!("its saved sketch has another size"),
        });
        slots.collect()
    }
}

const CELLS: usize = 8;

/// One cache line, filled from the front. Zero marks a free cell.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket([u64; CELLS]);

/// A set of hashes. Unlike a general set, it can say which memory a lookup is going to touch.
#[derive(Default)]
pub struct Hashes {
    /// A power of two of them, or none. What does not fit its own goes to the next with room.
    buckets: Box<[Bucket]>,
    len: usize,
}

impl Hashes {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.buckets.iter().flat_map(|bucket| bucket.0).filter(|&hash| hash != 0)
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        hash as usize & self.buckets.len().wrapping_sub(1)
    }

    /// Whether the hash is new. The hash 0 is kept as 1.
    #[inline(always)]
    pub fn insert(&mut self, hash: u64) -> bool {
        if self.len >= self.buckets.len() * (CELLS - 1) {
            self.grow();
        }
        let hash = hash.max(1);
        let mut at = self.home(hash);
        loop {
            // Looking at all cells is quicker than guessing wrong where to stop.
            let cells = &mut self.buckets[at].0;
            let fits = |place: usize| (cells[place] == hash) | (cells[place] == 0);
            let place = (0..CELLS).rev().fold(CELLS, |later, place| select_unpredictable(fits(place), place, later));
            if let Some(cell) = cells.get_mut(place) {
                let is_new = std::mem::replace(cell, hash) == 0;
                self.len += usize::from(is_new);
                return is_new;
            }
            at = self.home(at as u64 + 1);
        }
    }

    #[inline(never)]
    fn grow(&mut self) {
        // Few steps of growth, but a key with a value or two stays small.
        let count = self.buckets.len();
        let larger = vec![Bucket::default(); if count <= 4 { (4 * count).max(1) } else { 2 * count }];
        for hash in std::mem::replace(self, Self { buckets: larger.into(), len: 0 }).iter() {
            self.insert(hash);
        }
    }
}
