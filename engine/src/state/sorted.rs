//! Entries in an order that the caller defines, cheap both for three of them and for ten million.

use std::cmp::Ordering;
use std::ops::Range;

use super::prefetch;

const BLOCK: usize = 256;
/// How many entries around a [`Finger`] are looked at.
const NEAR: usize = 8;

/// Up to `FEW` entries lie in place. More are one sorted vector, split into blocks once it grows. Each search takes
/// `against`, which compares a kept entry with the one sought.
#[derive(Debug, Clone)]
pub enum Sorted<T, const FEW: usize> {
    Few(u8, [T; FEW]),
    Flat(Vec<T>),
    /// Boxed to keep the common case small.
    Blocks(Box<Blocks<T>>),
}

#[derive(Debug, Clone)]
pub struct Blocks<T> {
    /// There are several, and none is empty.
    blocks: Vec<Vec<T>>,
    /// The last entry of each, so that a search visits only one of them.
    lasts: Vec<T>,
    length: usize,
}

impl<T: Copy> Blocks<T> {
    /// Follows up a change to `block`.
    #[inline]
    fn mend(&mut self, block: usize) {
        if let Some(&last) = self.blocks[block].last() {
            self.lasts[block] = last;
        } else {
            self.blocks.remove(block);
            self.lasts.remove(block);
        }
    }

    fn insert(&mut self, block: usize, position: usize, entry: T) {
        self.length += 1;
        let lower = &mut self.blocks[block];
        if lower.len() < BLOCK {
            lower.insert(position, entry);
            return self.mend(block);
        }
        // Entries that come in about their order leave full blocks behind.
        let cut = if block + 1 == self.lasts.len() { BLOCK - BLOCK / 8 } else { BLOCK / 2 };
        let mut upper = Vec::with_capacity(BLOCK);
        upper.extend(lower.drain(cut..));
        match position.checked_sub(cut) {
            Some(position) => upper.insert(position, entry),
            None => lower.insert(position, entry),
        }
        self.lasts.insert(block + 1, upper[upper.len() - 1]);
        self.blocks.insert(block + 1, upper);
        self.mend(block);
    }
}

/// Fetches all of `entries` at once, where a search would wait for one part after another.
#[inline(always)]
fn prefetch_all<T>(entries: &[T]) {
    (0..entries.len()).step_by((64 / size_of::<T>()).max(1)).for_each(|at| prefetch(entries, at));
}

pub type SortedSlots = Sorted<u32, 7>;

impl SortedSlots {
    pub const EMPTY: Self = Self::Few(0, [0; 7]);
}

/// A slot, beside a word that orders it without a look at its row.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C, packed(4))]
pub struct Tagged {
    word: i64,
    pub slot: u32,
}

impl Tagged {
    #[inline]
    pub fn new(word: i64, slot: u32) -> Self {
        Self { word, slot }
    }

    #[inline]
    pub fn word(self) -> i64 {
        self.word
    }
}

/// Where the last search ended. Any value is safe, and one near the next answer saves most of the search.
#[derive(Debug, Clone, Copy, Default)]
pub struct Finger {
    block: usize,
    position: usize,
}

impl<T: Copy + Default, const FEW: usize> Default for Sorted<T, FEW> {
    fn default() -> Self {
        Self::Few(0, [T::default(); FEW])
    }
}

impl<T: Copy + Default, const FEW: usize> Sorted<T, FEW> {
    /// The blocks before `block`, its entries, and the blocks after it.
    #[inline(always)]
    fn at(&self, block: usize) -> (&[Vec<T>], &[T], &[Vec<T>]) {
        match self {
            Self::Few(length, few) => (&[], &few[..usize::from(*length)], &[]),
            Self::Flat(only) => (&[], only, &[]),
            Self::Blocks(many) => (&many.blocks[..block], &many.blocks[block], &many.blocks[block + 1..]),
        }
    }

    #[inline(always)]
    fn last_block(&self) -> usize {
        if let Self::Blocks(many) = self { many.blocks.len() - 1 } else { 0 }
    }

    /// The block and the position in it of the first entry that is not `before`.
    #[inline(always)]
    fn seek(&self, likely: usize, before: impl Fn(T) -> bool) -> (usize, usize) {
        let mut block = 0;
        if let Self::Blocks(many) = self {
            let lasts = &many.lasts[..many.lasts.len() - 1];
            block = likely.min(lasts.len());
            let is_before = |&last: &T| before(last);
            if lasts.get(block).is_some_and(is_before) || !lasts[..block].last().is_none_or(is_before) {
                block = lasts.partition_point(is_before);
                prefetch_all(&many.blocks[block]);
            }
        }
        (block, self.at(block).1.partition_point(|&entry| before(entry)))
    }

    /// Adds `entry` after those that are less or equal, and says whether it is now the first.
    #[inline]
    pub fn insert(&mut self, entry: T, against: impl Fn(T) -> Ordering) -> bool {
        let end = self.last_block();
        let (block, position) = match self.at(end).1 {
            &[.., last] if against(last).is_gt() => self.seek(end, |other| against(other).is_le()),
            entries => (end, entries.len()),
        };
        match self {
            Self::Few(length, few) if usize::from(*length) < FEW => {
                (position..usize::from(*length)).rev().for_each(|at| few[at + 1] = few[at]);
                few[position] = entry;
                *length += 1;
            }
            Self::Flat(only) if only.len() < BLOCK => only.insert(position, entry),
            _ => self.insert_growing(block, position, entry),
        }
        (block, position) == (0, 0)
    }

    fn insert_growing(&mut self, block: usize, position: usize, entry: T) {
        match self {
            Self::Few(_, few) => {
                let mut only = Vec::with_capacity(2 * FEW + 2);
                only.extend_from_slice(few);
                only.insert(position, entry);
                *self = Self::Flat(only);
            }
            Self::Flat(only) => {
                let mut many = Blocks { lasts: vec![entry], blocks: vec![std::mem::take(only)], length: BLOCK };
                many.insert(block, position, entry);
                *self = Self::Blocks(Box::new(many));
            }
            Self::Blocks(many) => many.insert(block, position, entry),
        }
    }

    /// Removes the first entry that compares equal.
    pub fn remove(&mut self, against: impl Fn(T) -> Ordering) -> Option<T> {
        let (block, position) = self.seek(0, |other| against(other).is_lt());
        let equal = self.at(block).1.get(position).is_some_and(|&other| against(other).is_eq());
        equal.then(|| self.remove_at(block, position))
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<T> {
        (!self.is_empty()).then(|| self.remove_at(0, 0))
    }

    #[inline]
    pub fn pop_last(&mut self) -> Option<T> {
        let block = self.last_block();
        let position = self.at(block).1.len().checked_sub(1)?;
        Some(self.remove_at(block, position))
    }

    #[inline]
    fn remove_at(&mut self, block: usize, position: usize) -> T {
        let entry = self.at(block).1[position];
        match self {
            Self::Few(length, few) => {
                *length -= 1;
                (position..usize::from(*length)).for_each(|at| few[at] = few[at + 1]);
            }
            Self::Flat(only) => _ = only.remove(position),
            Self::Blocks(many) => {
                many.blocks[block].remove(position);
                many.length -= 1;
                many.mend(block);
            }
        }
        self.shrink();
        entry
    }

    /// Removes the first entries for as long as `take` says so.
    #[inline]
    pub fn take_while(&mut self, mut take: impl FnMut(T) -> bool) {
        let mut taken = |entries: &[T]| entries.iter().take_while(|&&entry| take(entry)).count();
        match self {
            Self::Few(length, few) => {
                let count = taken(&few[..usize::from(*length)]);
                *length -= count as u8;
                (0..usize::from(*length)).for_each(|at| few[at] = few[at + count]);
            }
            Self::Flat(only) => {
                let count = taken(only);
                only.drain(..count);
            }
            Self::Blocks(many) => {
                let Blocks { blocks, lasts, length } = &mut **many;
                let mut emptied = 0;
                for block in blocks.iter_mut() {
                    let count = taken(block);
                    block.drain(..count);
                    *length -= count;
                    if !block.is_empty() {
                        break;
                    }
                    emptied += 1;
                }
                blocks.drain(..emptied);
                lasts.drain(..emptied);
            }
        }
        self.shrink();
    }

    #[inline]
    fn shrink(&mut self) {
        match self {
            Self::Flat(only) if only.len() <= FEW / 2 => {
                let few = std::array::from_fn(|at| only.get(at).copied().unwrap_or_default());
                *self = Self::Few(only.len() as u8, few);
            }
            Self::Blocks(many) if many.blocks.len() < 2 => {
                *self = many.blocks.pop().map_or_else(Self::default, Self::Flat);
            }
            _ => {}
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = T> + '_ {
        let (_, first, later) = self.at(0);
        first.iter().chain(later.iter().flatten()).copied()
    }

    /// The entries that are `before`, last first, and the rest, in order.
    #[inline]
    pub fn split(&self, before: impl Fn(T) -> bool) -> (impl Iterator<Item = T>, impl Iterator<Item = T>) {
        let (block, position) = self.seek(self.last_block(), before);
        let (earlier, entries, later) = self.at(block);
        let (lower, upper) = entries.split_at(position);
        (earlier.iter().flatten().chain(lower).rev().copied(), upper.iter().chain(later.iter().flatten()).copied())
    }

    /// The last entry that is `before`, and the first that is not.
    #[inline]
    pub fn around(&self, before: impl Fn(T) -> bool) -> [Option<T>; 2] {
        let (block, position) = self.seek(self.last_block(), before);
        let (earlier, entries, _) = self.at(block);
        [entries[..position].last().or_else(|| earlier.last()?.last()).copied(), entries.get(position).copied()]
    }

    /// Some entries, with the range of those that are neither `before` nor `after`, if that takes no search: there are
    /// few in all, or they lie around `finger`. It has no branch that depends on where exactly they are.
    #[inline(always)]
    pub fn glance(
        &self,
        finger: &mut Finger,
        before: impl Fn(T) -> bool,
        after: impl Fn(T) -> bool,
    ) -> Option<(&[T], Range<usize>)> {
        if let Self::Few(length, few) = self {
            let (mut range, length) = (0..0, usize::from(*length));
            for (at, &entry) in few.iter().enumerate() {
                range.start += usize::from((at < length) & before(entry));
                range.end += usize::from((at < length) & !after(entry));
            }
            return Some((&few[..], range));
        }
        let (earlier, entries, later) = self.at(finger.block.min(self.last_block()));
        let last_start = entries.len().checked_sub(NEAR)?;
        let start = finger.position.saturating_sub(NEAR / 2).min(last_start);
        let near: &[T] = entries[start..].first_chunk::<NEAR>()?;
        let range = near.partition_point(|&entry| before(entry))..near.partition_point(|&entry| !after(entry));
        finger.position = start + range.start;
        let has_first = range.start > 0 || (start == 0 && earlier.is_empty());
        let has_last = range.end < NEAR || (start == last_start && later.is_empty());
        (has_first && has_last).then_some((near, range))
    }

    /// Visits the entries that are not `before` in order, for as long as `visit` says so.
    #[inline]
    pub fn visit_from(&self, finger: &mut Finger, before: impl Fn(T) -> bool, mut visit: impl FnMut(T) -> bool) {
        let (block, position) = self.seek(finger.block, before);
        *finger = Finger { block, position };
        let (_, entries, mut later) = self.at(block);
        let mut entries = &entries[position..];
        while entries.iter().all(|&entry| visit(entry))
            && let Some(next) = later.split_off_first()
        {
            entries = next;
        }
    }

    /// The entry with `position` others before it.
    pub fn nth(&self, position: usize) -> Option<T> {
        // Skips whole blocks.
        let (_, first, later) = self.at(0);
        first.iter().chain(later.iter().flatten()).nth(position).copied()
    }

    /// Asks for the last entries to be brought into the cache, if they lie elsewhere.
    #[inline(always)]
    pub fn prefetch(&self) {
        if let Self::Flat(only) = self {
            prefetch(only, only.len().wrapping_sub(1));
        }
    }

    /// Likewise for all entries, unless they are many.
    #[inline(always)]
    pub fn prefetch_all(&self) {
        if let Self::Flat(only) = self {
            prefetch_all(only);
        }
    }

    #[inline]
    pub fn first(&self) -> Option<T> {
        self.at(0).1.first().copied()
    }

    #[inline]
    pub fn last(&self) -> Option<T> {
        self.at(self.last_block()).1.last().copied()
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Few(length, _) => usize::from(*length),
            Self::Flat(only) => only.len(),
            Self::Blocks(many) => many.length,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
