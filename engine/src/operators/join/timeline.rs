//! One input's rows by key and time, for the joins that look at event time.

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};

use super::matcher::Pairs;
use crate::error::Result;
use crate::operators::kept::{Kept, Keys, restored_column, saved_integers};
use crate::state::{Finger, Restored, Saver, Sorted, Tagged, entry, prefetch};
use crate::time::{Unit, ticks, timestamps};

/// So many rows fit the cache line that a list takes anyway.
const FEW: usize = 5;

/// Rows with their times.
type List = Sorted<Tagged, FEW>;

/// Says how many it dropped.
#[inline]
fn drop_before(list: &mut List, time: i64) -> usize {
    let length = list.len();
    list.take_while(|row| row.word() < time);
    length - list.len()
}

#[derive(Debug)]
pub struct Timeline {
    pub kept: Kept,
    /// The input's time column.
    pub column: usize,
    data_type: DataType,
    times: Vec<i64>,
    /// By key, the rows that can be found, ordered by time and slot.
    lists: Vec<List>,
    /// The rows before this time have [expired](Self::expire). They stay listed until it is cheap to drop them.
    horizon: i64,
    expired: usize,
}

impl Timeline {
    pub fn new(input: &Schema, columns: impl IntoIterator<Item = usize>, column: usize) -> Result<Self> {
        let (kept, data_type) = (Kept::new(input, columns, false)?, input.field(column).data_type().clone());
        Ok(Self { kept, column, data_type, times: Vec::new(), lists: Vec::new(), horizon: i64::MIN, expired: 0 })
    }

    pub fn unit(&self) -> Unit {
        Unit::of(&self.data_type)
    }

    #[inline]
    pub fn time(&self, slot: u32) -> i64 {
        self.times[slot as usize]
    }

    /// Keeps rows as [`Kept::insert`] does. They cannot be found until they are [listed](Self::list).
    pub fn insert(&mut self, batch: &RecordBatch, rows: &[u32], row_keys: &[u32], keys: &mut Keys) -> Result<Vec<u32>> {
        let (slots, times) = (self.kept.insert(batch, rows, row_keys, keys)?, ticks(batch.column(self.column)));
        self.set_times(&slots, rows.iter().map(|&row| times[row as usize]));
        Ok(slots)
    }

    fn set_times(&mut self, slots: &[u32], times: impl Iterator<Item = i64>) {
        self.times.resize(self.kept.end(), 0);
        slots.iter().zip(times).for_each(|(&slot, time)| self.times[slot as usize] = time);
    }

    /// Fetches the lists of keys that come some way after `at`.
    #[inline(always)]
    pub fn look_ahead(&self, at: usize, key: impl Fn(usize) -> Option<u32>) {
        const FITS_CACHE: usize = 2048;
        if self.lists.len() > FITS_CACHE
            && let (Some(near), Some(far)) = (key(at + 8), key(at + 16))
        {
            prefetch(&self.lists, far as usize);
            self.lists.get(near as usize).into_iter().for_each(List::prefetch);
        }
    }

    #[inline]
    pub fn list(&mut self, slot: u32) {
        let (key, own) = (self.kept.key(slot), (self.time(slot), slot));
        let list = entry(&mut self.lists, key);
        if list.len() == FEW {
            self.expired -= drop_before(list, self.horizon);
        }
        list.insert(Tagged::new(own.0, slot), |other| (other.word(), other.slot).cmp(&own));
    }

    #[inline]
    pub fn unlist(&mut self, slot: u32) {
        let own = (self.time(slot), slot);
        self.lists[self.kept.key(slot) as usize].remove(|other| (other.word(), other.slot).cmp(&own));
    }

    /// Forgets the listed rows in `slots`, which lie before `horizon`. All others that do must follow before the next
    /// row is listed.
    pub fn expire(&mut self, slots: &[u32], horizon: i64, keys: &mut Keys) {
        self.kept.remove_all(slots, keys);
        (self.horizon, self.expired) = (horizon, self.expired + slots.len());
    }

    /// Drops the expired rows from all lists, if they are enough to pay for that.
    pub fn tidy(&mut self) {
        if self.horizon == i64::MAX {
            (self.lists, self.expired) = Default::default();
        } else if self.expired > self.kept.len() + 3 * self.lists.len() {
            self.lists.iter_mut().for_each(|list| _ = drop_before(list, self.horizon));
            self.expired = 0;
        }
    }

    /// The listed rows of `key` before `time`, latest first, and the others, earliest first.
    #[inline]
    pub fn around(&self, key: u32, time: i64) -> (impl Iterator<Item = u32>, impl Iterator<Item = u32>) {
        static NO_ROWS: List = List::Flat(Vec::new());
        let (before, after) = self.lists.get(key as usize).unwrap_or(&NO_ROWS).split(move |row| row.word() < time);
        (before.map(|row| row.slot), after.map(|row| row.slot))
    }

    /// Pairs `row` with at most `most` rows of `key` from the time `first` to `last`.
    #[inline(always)]
    pub fn pair(
        &self,
        row: u32,
        key: u32,
        (first, last): (i64, i64),
        most: usize,
        finger: &mut Finger,
        pairs: &mut Pairs,
    ) {
        const AT_ONCE: usize = 4;
        let Some(list) = self.lists.get(key as usize) else { return };
        let first = first.max(self.horizon);
        let (before, after) = (|other: Tagged| other.word() < first, |other: Tagged| other.word() > last);
        if let Some((near, range)) = list.glance(finger, before, after)
            && range.len() <= AT_ONCE
        {
            let slots: [u32; AT_ONCE] = std::array::from_fn(|at| near[(range.start + at).min(near.len() - 1)].slot);
            return pairs.push_first(row, slots, range.len().min(most));
        }
        let mut count = 0;
        list.visit_from(finger, before, |other| {
            let is_wanted = !after(other) && count < most;
            if is_wanted {
                pairs.push(row, other.slot);
            }
            count += 1;
            is_wanted
        });
    }

    /// Saves each row with its time, and with whether it is `matched` if that is given.
    pub fn save(&mut self, table: &str, keys: &Keys, saver: &mut Saver<'_>, matched: Option<&[bool]>) -> Result<()> {
        self.kept.save(table, keys, saver, |slots| {
            let times: Vec<i64> = slots.iter().map(|&slot| self.times[slot as usize]).collect();
            let mut columns = vec![("_time".to_string(), timestamps(&self.data_type, times, None))];
            if let Some(matched) = matched {
                columns.push(saved_integers("_matches", slots, |slot| matched[slot].into()));
            }
            Ok(columns)
        })
    }

    /// Takes rows back, unlisted, and leaves in `rows` whether they were matched.
    pub fn restore(&mut self, rows: &mut Restored, keys: &mut Keys) -> Result<Vec<u32>> {
        let row_keys = keys.restore(rows)?.slots;
        let slots = self.kept.restore(rows, &row_keys, keys)?;
        self.set_times(&slots, ticks(&restored_column(rows)?).iter().copied());
        Ok(slots)
    }

    pub fn bytes(&self) -> usize {
        let lists = size_of::<List>() * self.lists.capacity() + 16 * (self.kept.len() + self.expired);
        self.kept.bytes() + 8 * self.times.capacity() + lists
    }
}
