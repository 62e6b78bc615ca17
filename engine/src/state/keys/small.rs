//! A shortcut past the hash index for keys that are small whole numbers, as most ids are.

use crate::state::ABSENT;

/// It takes at most this many entries for each key, so never more memory than the index.
const ENTRIES_PER_KEY: usize = 4;

/// The slots of keys of one word, by that word. Any may be missing.
#[derive(Debug, Default)]
pub struct SmallKeys(Vec<u32>);

impl SmallKeys {
    /// Appends the slot of each of `keys`, if it knows them all.
    #[inline]
    pub fn extend(&self, keys: &[u64], slots: &mut Vec<u32>) -> bool {
        let slot = |key: u64| usize::try_from(key).ok().and_then(|key| self.0.get(key)).copied().unwrap_or(ABSENT);
        if keys.first().is_none_or(|&first| slot(first) == ABSENT) {
            return false;
        }
        let before = slots.len();
        slots.extend(keys.iter().map(|&key| slot(key)));
        let knows_all = !slots[before..].iter().fold(false, |any, &slot| any | (slot == ABSENT));
        if !knows_all {
            slots.truncate(before);
        }
        knows_all
    }

    /// Notes the slots of `keys`, in a table of `total` keys.
    pub fn learn(&mut self, keys: &[u64], slots: &[u32], total: usize) {
        let greatest = keys.iter().copied().max().unwrap_or(u64::MAX);
        if greatest < (ENTRIES_PER_KEY * total) as u64 {
            self.0.resize(self.0.len().max(greatest as usize + 1), ABSENT);
            keys.iter().zip(slots).for_each(|(&key, &slot)| self.0[key as usize] = slot);
        }
    }

    pub fn forget(&mut self, key: u64) {
        if let Some(slot) = usize::try_from(key).ok().and_then(|key| self.0.get_mut(key)) {
            *slot = ABSENT;
        }
    }

    pub fn bytes(&self) -> usize {
        4 * self.0.capacity()
    }
}
