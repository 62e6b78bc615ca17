//! Slots in an order that the caller defines, cheap both for three of them and for ten million.

use std::cmp::Ordering;

const BLOCK: usize = 512;

/// One sorted vector, split into blocks once it grows. Each search takes `against`, which compares a kept slot with
/// the one sought.
#[derive(Debug, Clone)]
pub enum SortedSlots {
    Flat(Vec<u32>),
    /// No block is empty. Boxed to keep the common case small.
    Blocks(Box<(Vec<Vec<u32>>, usize)>),
}

impl Default for SortedSlots {
    fn default() -> Self {
        Self::Flat(Vec::new())
    }
}

impl SortedSlots {
    fn blocks(&self) -> &[Vec<u32>] {
        match self {
            Self::Flat(only) => std::slice::from_ref(only),
            Self::Blocks(many) => &many.0,
        }
    }

    /// The block and the position in it of the first slot that is not `before`.
    fn seek(&self, before: impl Fn(u32) -> bool) -> (usize, usize) {
        let blocks = self.blocks();
        let block = blocks[..blocks.len() - 1].partition_point(|block| before(block[block.len() - 1]));
        (block, blocks[block].partition_point(|&slot| before(slot)))
    }

    /// Adds `slot` after those that are less or equal.
    pub fn insert(&mut self, slot: u32, against: impl Fn(u32) -> Ordering) {
        let (block, position) = match self.last() {
            Some(last) if against(last).is_gt() => self.seek(|other| against(other).is_le()),
            _ => (self.blocks().len() - 1, self.blocks()[self.blocks().len() - 1].len()),
        };
        match self {
            Self::Flat(only) => {
                only.insert(position, slot);
                if only.len() > BLOCK {
                    let upper = only.split_off(BLOCK / 2);
                    *self = Self::Blocks(Box::new((vec![std::mem::take(only), upper], BLOCK + 1)));
                }
            }
            Self::Blocks(many) => {
                let (blocks, length) = &mut **many;
                blocks[block].insert(position, slot);
                *length += 1;
                if blocks[block].len() > BLOCK {
                    let upper = blocks[block].split_off(BLOCK / 2);
                    blocks.insert(block + 1, upper);
                }
            }
        }
    }

    /// Removes the first slot that compares equal.
    pub fn remove(&mut self, against: impl Fn(u32) -> Ordering) -> Option<u32> {
        let (block, position) = self.seek(|other| against(other).is_lt());
        let equal = self.blocks()[block].get(position).is_some_and(|&other| against(other).is_eq());
        equal.then(|| self.remove_at(block, position))
    }

    pub fn pop_first(&mut self) -> Option<u32> {
        (!self.is_empty()).then(|| self.remove_at(0, 0))
    }

    pub fn pop_last(&mut self) -> Option<u32> {
        let block = self.blocks().len() - 1;
        let position = self.blocks()[block].len().checked_sub(1)?;
        Some(self.remove_at(block, position))
    }

    fn remove_at(&mut self, block: usize, position: usize) -> u32 {
        match self {
            Self::Flat(only) => only.remove(position),
            Self::Blocks(many) => {
                let (blocks, length) = &mut **many;
                let slot = blocks[block].remove(position);
                *length -= 1;
                if blocks[block].is_empty() {
                    blocks.remove(block);
                }
                if blocks.len() == 1 {
                    *self = Self::Flat(blocks.remove(0));
                }
                slot
            }
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = u32> + '_ {
        self.blocks().iter().flatten().copied()
    }

    /// The slots that are `before`, last first, and the rest, in order.
    pub fn split(&self, before: impl Fn(u32) -> bool) -> (impl Iterator<Item = u32>, impl Iterator<Item = u32>) {
        let ((block, position), blocks) = (self.seek(before), self.blocks());
        let (lower, upper) = blocks[block].split_at(position);
        (
            blocks[..block].iter().flatten().chain(lower).rev().copied(),
            upper.iter().chain(blocks[block + 1..].iter().flatten()).copied(),
        )
    }

    /// The slot with `position` others before it.
    pub fn nth(&self, position: usize) -> Option<u32> {
        // Skips whole blocks.
        self.blocks().iter().flatten().nth(position).copied()
    }

    pub fn first(&self) -> Option<u32> {
        self.blocks()[0].first().copied()
    }

    pub fn last(&self) -> Option<u32> {
        self.blocks().last()?.last().copied()
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Flat(only) => only.len(),
            Self::Blocks(many) => many.1,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
