//! One input's rows by key and time, for the joins that look at event time.

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};

use crate::error::Result;
use crate::operators::kept::{Kept, Keys, restored_column, saved_integers};
use crate::state::{Finger, Restored, Saver, Sorted, Tagged, entry, prefetch};
use crate::time::{Unit, ticks, timestamps};

/// Rows with their times. Five fit the cache line that it takes anyway.
type List = Sorted<Tagged, 5>;

#[derive(Debug)]
pub struct Timeline {
    pub kept: Kept,
    /// The input's time column.
    pub column: usize,
    data_type: DataType,
    times: Vec<i64>,
    /// By key, the rows that can be found, ordered by time and slot.
    lists: Vec<List>,
}

impl Timeline {
    pub fn new(input: &Schema, columns: impl IntoIterator<Item = usize>, column: usize) -> Result<Self> {
        let (kept, data_type) = (Kept::new(input, columns, false)?, input.field(column).data_type().clone());
        Ok(Self { kept, column, data_type, times: Vec::new(), lists: Vec::new() })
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

    /// Says whether the row is now its key's first.
    #[inline]
    pub fn list(&mut self, slot: u32) -> bool {
        let (key, own) = (self.kept.key(slot), (self.time(slot), slot));
        entry(&mut self.lists, key).insert(Tagged::new(own.0, slot), |other| (other.word(), other.slot).cmp(&own))
    }

    #[inline]
    pub fn unlist(&mut self, slot: u32) {
        let own = (self.time(slot), slot);
        self.lists[self.kept.key(slot) as usize].remove(|other| (other.word(), other.slot).cmp(&own));
    }

    /// Unlists the first rows of `key` for as long as `take`, given each one's time and slot, says so.
    #[inline]
    pub fn unlist_while(&mut self, key: u32, mut take: impl FnMut(i64, u32) -> bool) {
        self.lists[key as usize].take_while(|row| take(row.word(), row.slot));
    }

    #[inline]
    pub fn first_time(&self, key: u32) -> Option<i64> {
        self.lists.get(key as usize)?.first().map(Tagged::word)
    }

    /// The listed rows of `key` before `time`, latest first, and the others, earliest first.
    #[inline]
    pub fn around(&self, key: u32, time: i64) -> (impl Iterator<Item = u32>, impl Iterator<Item = u32>) {
        static NO_ROWS: List = List::Flat(Vec::new());
        let (before, after) = self.lists.get(key as usize).unwrap_or(&NO_ROWS).split(move |row| row.word() < time);
        (before.map(|row| row.slot), after.map(|row| row.slot))
    }

    /// Visits the listed rows of `key` from the time `first` to `last`, for as long as `visit` says so.
    #[inline(always)]
    pub fn within(&self, key: u32, (first, last): (i64, i64), finger: &mut Finger, mut visit: impl FnMut(u32) -> bool) {
        if let Some(list) = self.lists.get(key as usize) {
            list.visit_from(finger, |row| row.word() < first, |row| row.word() <= last && visit(row.slot));
        }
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
        let lists = size_of::<List>() * self.lists.capacity() + 16 * self.kept.len();
        self.kept.bytes() + 8 * self.times.capacity() + lists
    }
}
