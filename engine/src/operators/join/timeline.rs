//! One input's rows by key and time, for the joins that look at event time.

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Schema};

use crate::error::Result;
use crate::operators::kept::{Kept, Keys, restored_column, saved_integers};
use crate::state::{Restored, Saver, SortedSlots};
use crate::time::{Unit, ticks, timestamps};

#[derive(Debug)]
pub struct Timeline {
    pub kept: Kept,
    /// The input's time column.
    pub column: usize,
    data_type: DataType,
    times: Vec<i64>,
    /// By key, the rows that can be found, ordered by time and slot.
    lists: Vec<SortedSlots>,
}

static NO_ROWS: SortedSlots = SortedSlots::Flat(Vec::new());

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

    #[inline]
    pub fn list(&mut self, slot: u32) {
        let (key, own) = (self.kept.key(slot) as usize, (self.time(slot), slot));
        if key >= self.lists.len() {
            self.lists.resize_with(key + 1, SortedSlots::default);
        }
        self.lists[key].insert(slot, |other| (self.times[other as usize], other).cmp(&own));
    }

    #[inline]
    pub fn unlist(&mut self, slot: u32) {
        let own = (self.time(slot), slot);
        let list = &mut self.lists[self.kept.key(slot) as usize];
        if list.first() == Some(slot) {
            list.pop_first();
        } else {
            list.remove(|other| (self.times[other as usize], other).cmp(&own));
        }
        // A small buffer is worth keeping for the slot's next key.
        if matches!(list, SortedSlots::Flat(only) if only.is_empty() && only.capacity() > 8) {
            *list = SortedSlots::default();
        }
    }

    /// The listed rows of `key` before `time`, latest first, and the others, earliest first.
    #[inline]
    pub fn around(&self, key: u32, time: i64) -> (impl Iterator<Item = u32>, impl Iterator<Item = u32>) {
        self.lists.get(key as usize).unwrap_or(&NO_ROWS).split(move |slot| self.time(slot) < time)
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
        let lists = (size_of::<SortedSlots>() + 16) * self.lists.capacity() + 6 * self.kept.len();
        self.kept.bytes() + 8 * self.times.capacity() + lists
    }
}
