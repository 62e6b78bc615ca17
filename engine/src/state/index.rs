//! The hash index of keys and rows: open addressing, with each entry's hash beside its slot.

/// Mixes all bits of `value`.
#[inline(always)]
pub fn fold(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Asks for `values[index]`, which need not exist, to be brought into the cache.
#[inline(always)]
pub fn prefetch<T>(values: &[T], index: usize) {
    let _address = values.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

const EMPTY: u64 = u64::MAX;

/// An entry's upper half is its tag, which also gives its home. So growing and deleting never look at a key.
#[derive(Debug)]
pub struct Index {
    entries: Vec<u64>,
    /// Random, so that nobody can prepare keys that collide. No result depends on it.
    seed: u64,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            entries: vec![EMPTY; 4],
            seed: std::hash::BuildHasher::hash_one(&foldhash::fast::RandomState::default(), 0),
        }
    }
}

impl Index {
    #[inline(always)]
    pub fn tag(&self, key: &[u64]) -> u32 {
        let hash = key.iter().fold(self.seed, |hash, word| fold(hash ^ word));
        (hash.wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32) as u32
    }

    #[inline(always)]
    fn wrap(&self, position: usize) -> usize {
        position & (self.entries.len() - 1)
    }

    #[inline(always)]
    pub fn prefetch(&self, tag: u32) {
        prefetch(&self.entries, self.wrap(tag as usize));
    }

    /// The slot that a probe for `tag` meets first, if the index has outgrown the nearer caches.
    #[inline(always)]
    pub fn likely_slots<'a>(&'a self, tags: &'a [u32]) -> impl Iterator<Item = usize> + 'a {
        let tags = if self.entries.len() > 1 << 16 { tags } else { &[] };
        tags.iter()
            .map(|&tag| self.entries[self.wrap(tag as usize)])
            .map(|entry| if entry == EMPTY { 0 } else { entry as u32 as usize })
    }

    /// The slot with this tag that `matches`, or else the vacancy where it belongs.
    #[inline(always)]
    pub fn probe(&self, tag: u32, matches: impl Fn(u32) -> bool) -> Result<u32, usize> {
        let mut position = self.wrap(tag as usize);
        loop {
            let entry = self.entries[position];
            if entry == EMPTY {
                return Err(position);
            }
            if (entry >> 32) as u32 == tag && matches(entry as u32) {
                return Ok(entry as u32);
            }
            position = self.wrap(position + 1);
        }
    }

    #[inline(always)]
    pub fn fill(&mut self, vacancy: usize, tag: u32, slot: u32) {
        self.entries[vacancy] = u64::from(tag) << 32 | u64::from(slot);
    }

    /// Adds a slot that is not there, for which there is room.
    pub fn insert(&mut self, tag: u32, slot: u32) {
        if let Err(vacancy) = self.probe(tag, |_| false) {
            self.fill(vacancy, tag, slot);
        }
    }

    /// Makes room for `keys` keys in all. At most half full, probes stay short. While it fits the nearer caches it is
    /// emptier still, as a probe's time then goes in the branch that a collision mispredicts.
    pub fn reserve(&mut self, keys: usize) {
        let wanted = (2 * keys).max((4 * keys).min(1 << 16));
        if wanted > self.entries.len() {
            let old = std::mem::replace(&mut self.entries, vec![EMPTY; wanted.next_power_of_two()]);
            old.iter()
                .filter(|&&entry| entry != EMPTY)
                .for_each(|&entry| self.insert((entry >> 32) as u32, entry as u32));
        }
    }

    /// Removes an entry that is there, and moves back those that it had displaced.
    pub fn remove(&mut self, tag: u32, slot: u32) {
        let mut hole = self.wrap(tag as usize);
        while self.entries[hole] as u32 != slot {
            assert_ne!(self.entries[hole], EMPTY, "a key was removed twice");
            hole = self.wrap(hole + 1);
        }
        let mut next = self.wrap(hole + 1);
        while self.entries[next] != EMPTY {
            let home = (self.entries[next] >> 32) as usize;
            if self.wrap(next.wrapping_sub(home)) >= self.wrap(next.wrapping_sub(hole)) {
                self.entries[hole] = self.entries[next];
                hole = next;
            }
            next = self.wrap(next + 1);
        }
        self.entries[hole] = EMPTY;
    }

    pub fn clear(&mut self) {
        self.entries.fill(EMPTY);
    }

    pub fn capacity(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        8 * self.entries.len()
    }
}
