//! Hands out slots, and tracks which of them differ from the last snapshot.

/// Stands for no slot. Reading it gives NULLs.
pub const ABSENT: u32 = u32::MAX;

/// A saved row never changes: it has an id, and a change removes that id and saves the row under a new one.
#[derive(Debug, Default)]
pub struct Slots {
    end: u32,
    used: u32,
    live: Vec<u64>,
    /// The words of `live` that have a free slot. One is used up before the next, so new entries lie together.
    open: Vec<u32>,
    /// One bit a slot: the row saved under its id is still true. Empty until something is saved.
    clean: Vec<u64>,
    /// Each slot's id in the snapshot; 0 for none.
    ids: Vec<u64>,
    /// The ids of freed slots.
    removed: Vec<u64>,
}

/// The entry of `slot`, making room for it.
#[inline]
pub fn entry<T: Default>(entries: &mut Vec<T>, slot: u32) -> &mut T {
    if slot as usize >= entries.len() {
        entries.resize_with(slot as usize + 1, T::default);
    }
    &mut entries[slot as usize]
}

fn bit(slot: u32) -> (usize, u64) {
    (slot as usize / 64, 1 << (slot % 64))
}

fn ones(words: impl Iterator<Item = u64>) -> impl Iterator<Item = u32> {
    words.enumerate().flat_map(|(index, word)| {
        let rests =
            std::iter::successors((word != 0).then_some(word), |rest| Some(rest & (rest - 1)).filter(|&r| r != 0));
        rests.map(move |rest| index as u32 * 64 + rest.trailing_zeros())
    })
}

impl Slots {
    /// A slot that is not in use. It counts as changed.
    #[inline(always)]
    pub fn allocate(&mut self) -> u32 {
        let word = self.open_word();
        let live = &mut self.live[word as usize];
        let slot = 64 * word + live.trailing_ones();
        *live |= *live + 1;
        if *live == u64::MAX {
            self.open.pop();
        }
        (self.end, self.used) = (self.end.max(slot + 1), self.used + 1);
        slot
    }

    pub fn allocate_many(&mut self, count: usize) -> Vec<u32> {
        let mut slots = Vec::with_capacity(count);
        while slots.len() < count {
            let word = self.open_word();
            let mut live = self.live[word as usize];
            if live == 0 && count - slots.len() >= 64 {
                slots.extend(64 * word..64 * word + 64);
                live = u64::MAX;
            }
            while live != u64::MAX && slots.len() < count {
                slots.push(64 * word + live.trailing_ones());
                live |= live + 1;
            }
            self.live[word as usize] = live;
            if live == u64::MAX {
                self.open.pop();
            }
            self.end = self.end.max(slots[slots.len() - 1] + 1);
        }
        self.used += count as u32;
        slots
    }

    #[inline]
    fn open_word(&mut self) -> u32 {
        if self.open.is_empty() {
            self.open.push(self.live.len() as u32);
            self.live.push(0);
        }
        self.open[self.open.len() - 1]
    }

    /// Frees every slot, and begins again at 0.
    pub fn clear(&mut self) {
        let mut removed = std::mem::take(&mut self.removed);
        removed.extend(self.ids.iter().filter(|&&id| id != 0));
        *self = Self { removed, ..Self::default() };
    }

    #[inline]
    pub fn free(&mut self, slot: u32) {
        let (word, mask) = bit(slot);
        self.vacate(word, mask, 1);
        self.unsave(slot);
    }

    /// Like [`free`](Self::free), and faster where neighbours follow one another.
    pub fn free_all(&mut self, slots: &[u32]) {
        for neighbours in slots.chunk_by(|left, right| left / 64 == right / 64) {
            let mask = neighbours.iter().fold(0, |mask, &slot| mask | bit(slot).1);
            self.vacate(bit(neighbours[0]).0, mask, neighbours.len() as u32);
        }
        if !self.ids.is_empty() {
            slots.iter().for_each(|&slot| self.unsave(slot));
        }
    }

    #[inline]
    fn vacate(&mut self, word: usize, mask: u64, count: u32) {
        debug_assert_eq!((self.live[word] & mask).count_ones(), count);
        if self.live[word] == u64::MAX {
            self.open.push(word as u32);
        }
        self.live[word] &= !mask;
        self.used -= count;
    }

    #[inline]
    fn unsave(&mut self, slot: u32) {
        self.touch(slot);
        if let Some(id) = self.ids.get_mut(slot as usize).filter(|id| **id != 0) {
            self.removed.push(std::mem::take(id));
        }
    }

    /// Notes that what is kept for `slot` has changed.
    #[inline]
    pub fn touch(&mut self, slot: u32) {
        let (word, mask) = bit(slot);
        if let Some(word) = self.clean.get_mut(word) {
            *word &= !mask;
        }
    }

    pub fn touch_all(&mut self, slots: &[u32]) {
        if !self.clean.is_empty() {
            slots.iter().for_each(|&slot| self.touch(slot));
        }
    }

    /// Notes that `slots` were restored from the rows with these ids. Id 0 is a row that no snapshot holds yet.
    pub fn adopt(&mut self, slots: &[u32], ids: &[u64]) {
        for (&slot, &id) in slots.iter().zip(ids).filter(|(_, id)| **id != 0) {
            if self.ids.len() <= slot as usize {
                self.ids.resize(self.end as usize, 0);
                self.clean.resize(self.live.len(), 0);
            }
            let (word, mask) = bit(slot);
            self.clean[word] |= mask;
            self.ids[slot as usize] = id;
        }
    }

    #[inline]
    pub fn is_live(&self, slot: u32) -> bool {
        let (word, mask) = bit(slot);
        self.live.get(word).is_some_and(|word| word & mask != 0)
    }

    /// The slots in use, in order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        ones(self.live.iter().copied())
    }

    /// How many slots are in use.
    pub fn len(&self) -> usize {
        self.used as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One more than the greatest slot so far: the length that vectors addressed by slot need.
    pub fn end(&self) -> usize {
        self.end as usize
    }

    pub fn bytes(&self) -> usize {
        4 * self.open.capacity()
            + 8 * (self.live.capacity() + self.clean.capacity() + self.ids.capacity() + self.removed.capacity())
    }

    /// The slots that have changed, and the ids of the saved rows that are no longer true.
    pub(super) fn take_changes(&mut self) -> (Vec<u32>, Vec<u64>) {
        let clean = self.clean.iter().chain(std::iter::repeat(&0));
        let changed: Vec<u32> = ones(self.live.iter().zip(clean).map(|(live, clean)| live & !clean)).collect();
        let mut removed = std::mem::take(&mut self.removed);
        let outdated = changed.iter().filter_map(|&slot| self.ids.get_mut(slot as usize).map(std::mem::take));
        removed.extend(outdated.filter(|&id| id != 0));
        (changed, removed)
    }

    pub(super) fn id(&self, slot: u32) -> u64 {
        self.ids.get(slot as usize).copied().unwrap_or(0)
    }
}
