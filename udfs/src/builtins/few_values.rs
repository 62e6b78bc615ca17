//! The first values of `running_percentile`. Only those near the answer are kept in order, so a new value is mostly
//! just appended, and touches little memory.

use crate::slots::prefetch;

/// So many fill two cache lines together with the rest.
const NEAR: usize = 12;

#[derive(Default)]
pub struct FewValues {
    /// In no set order.
    all: Vec<f64>,
    /// `near[..known]` are those of the ranks from `first` on.
    near: [f64; NEAR],
    first: u16,
    known: u8,
}

impl From<Vec<f64>> for FewValues {
    fn from(all: Vec<f64>) -> Self {
        Self { all, ..Self::default() }
    }
}

impl FewValues {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.all.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    /// `rank` is about the one that will be asked for.
    #[inline]
    pub fn add(&mut self, value: f64, rank: usize) {
        let (first, known, count) = (usize::from(self.first), usize::from(self.known), self.all.len());
        if count == self.all.capacity() {
            // Few steps of growth, but a key with a value or two stays small.
            self.all.reserve_exact(if count <= 32 { (3 * count).max(8) } else { count });
        }
        self.all.push(value);
        let place = self.near[..known].partition_point(|other| other.total_cmp(&value).is_le());
        let (is_below, is_above) = ((place == 0) & (first > 0), (place == known) & (first + known < count));
        if is_below | is_above {
            self.first += u16::from(is_below);
        } else if known < NEAR {
            self.near.copy_within(place..known, place + 1);
            self.near[place] = value;
            self.known += 1;
        } else if rank >= first + NEAR / 2 {
            self.first += 1;
            if place > 0 {
                self.near.copy_within(1..place, 0);
                self.near[place - 1] = value;
            }
        } else if place < NEAR {
            self.near.copy_within(place..NEAR - 1, place + 1);
            self.near[place] = value;
        }
    }

    /// The value of `rank`, which must exist, and the next, or the same again for the last.
    #[inline]
    pub fn at(&mut self, rank: usize) -> (f64, f64) {
        let next = (rank + 1).min(self.all.len() - 1);
        if rank < usize::from(self.first) || next >= usize::from(self.first) + usize::from(self.known) {
            self.centre_on(rank);
        }
        (self.near[rank - usize::from(self.first)], self.near[next - usize::from(self.first)])
    }

    #[cold]
    fn centre_on(&mut self, rank: usize) {
        // This sort is quick on the part that it sorted last time.
        self.all.sort_by(f64::total_cmp);
        let known = NEAR.min(self.all.len());
        let first = (rank + 1).saturating_sub(NEAR / 2).min(self.all.len() - known);
        self.near[..known].copy_from_slice(&self.all[first..first + known]);
        (self.first, self.known) = (first as u16, known as u8);
    }

    /// Fetches where the next value will go.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(&self.all[self.all.len().saturating_sub(1)..]);
    }

    pub fn heap_bytes(&self) -> usize {
        self.all.capacity() * size_of::<f64>()
    }
}
