//! The other side of a semi, anti or mark join on keys alone, of which a count for each key is all that matters. So a
//! row costs the same however many it matches.

use crate::error::Result;
use crate::operators::kept::{Keys, restored_integers, saved_integers};
use crate::state::{ABSENT, Restored, Saver, Slots};

pub const TABLE: &str = "counts";

#[derive(Debug, Default)]
pub struct Witnesses {
    /// The input that is counted.
    pub side: usize,
    /// For `NOT IN`: a NULL matches any row.
    pub null_aware: bool,
    /// By key, its count and its slot in `saved`.
    counts: Vec<(i64, u32)>,
    saved: Slots,
    saved_keys: Vec<u32>,
    total: i64,
    nulls: i64,
    /// The keys that gained their first row or lost their last in this step, once for each time.
    flipped: Vec<u32>,
    /// Whether the first or last of all rows, or of those with a NULL, came or went in this step.
    all_flipped: bool,
}

impl Witnesses {
    pub fn new(side: usize, null_aware: bool) -> Self {
        Self { side, null_aware, ..Self::default() }
    }

    #[inline]
    pub fn count(&self, key: u32) -> i64 {
        self.counts.get(key as usize).map_or(0, |entry| entry.0)
    }

    /// Whether a row with `key`, which may be [`ABSENT`], has a match.
    #[inline]
    pub fn matches(&self, key: u32, is_null: bool) -> bool {
        self.count(key) > 0 || (self.null_aware && (self.nulls > 0 || (is_null && self.total > 0)))
    }

    #[inline]
    pub fn add(&mut self, key: u32, weight: i64, keys: &mut Keys) {
        if key as usize >= self.counts.len() {
            self.counts.resize(keys.end(), (0, ABSENT));
        }
        let (count, slot) = &mut self.counts[key as usize];
        if *count == 0 {
            *slot = self.saved.allocate();
            self.saved_keys.resize(self.saved.end(), 0);
            self.saved_keys[*slot as usize] = key;
            keys.retain(key);
            self.flipped.push(key);
        }
        *count += weight;
        self.saved.touch(*slot);
        if *count == 0 {
            self.saved.free(*slot);
            keys.release(key);
            self.flipped.push(key);
        }
        if self.null_aware {
            let before = (self.total > 0, self.nulls > 0);
            self.total += weight;
            self.nulls += if keys.table.has_null(key) { weight } else { 0 };
            self.all_flipped |= before != (self.total > 0, self.nulls > 0);
        }
    }

    /// Forgets a key for which no row will ask again.
    pub fn forget(&mut self, key: u32, keys: &mut Keys) {
        if let Some((count @ 1.., slot)) = self.counts.get_mut(key as usize) {
            *count = 0;
            self.saved.free(*slot);
            keys.release(key);
        }
    }

    /// The keys whose rows may have gained or lost their match in this step.
    pub fn take_changed(&mut self, keys: &Keys) -> Vec<u32> {
        let mut flipped = std::mem::take(&mut self.flipped);
        if std::mem::take(&mut self.all_flipped) {
            return keys.table.slots.iter().collect();
        }
        flipped.sort_unstable();
        // A key that flipped back counts too: a row may have asked in between.
        flipped.dedup();
        flipped
    }

    pub fn save(&mut self, keys: &Keys, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(TABLE, &mut self.saved)? {
            let of: Vec<u32> = piece.slots.iter().map(|&slot| self.saved_keys[slot as usize]).collect();
            let mut columns = keys.saved(&of)?;
            columns.push(saved_integers("_count", &of, |key| self.counts[key].0));
            saver.write(piece, columns)?;
        }
        Ok(())
    }

    pub fn restore(&mut self, mut rows: Restored, row_keys: &[u32], keys: &mut Keys) -> Result<()> {
        row_keys.iter().zip(&restored_integers(&mut rows)?).for_each(|(&key, &count)| self.add(key, count, keys));
        self.saved.adopt(&row_keys.iter().map(|&key| self.counts[key as usize].1).collect::<Vec<_>>(), &rows.ids);
        self.flipped.clear();
        self.all_flipped = false;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        16 * self.counts.capacity() + self.saved.bytes() + 4 * self.saved_keys.capacity()
    }
}
