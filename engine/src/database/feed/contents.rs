//! The present rows of a table or materialized view: a multiset, with an index on its key.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};

use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::state::{ABSENT, KeyTable, Restored, RowSet, Saver};

#[derive(Debug)]
pub struct Contents {
    schema: SchemaRef,
    set: RowSet,
    /// How many copies there are of the row in each slot.
    counts: Vec<i64>,
    key: Vec<usize>,
    /// Built for the first lookup, so that a view that nobody reads by key does not pay for it.
    index: Option<Index>,
}

/// Chains the rows of each key. A key has several only midway through a step.
#[derive(Debug)]
struct Index {
    keys: KeyTable,
    /// By key slot.
    first_row: Vec<u32>,
    /// By row slot: its key's slot, and that key's next row.
    links: Vec<(u32, u32)>,
}

impl Index {
    fn add(&mut self, keys: &[ArrayRef], rows: &[u32]) -> Result<()> {
        for (key, &row) in self.keys.intern(keys, rows.len())?.slots.into_iter().zip(rows) {
            self.first_row.resize(self.first_row.len().max(key as usize + 1), ABSENT);
            self.links.resize(self.links.len().max(row as usize + 1), (ABSENT, ABSENT));
            self.links[row as usize] = (key, std::mem::replace(&mut self.first_row[key as usize], row));
        }
        Ok(())
    }

    fn rows_of(&self, key: u32) -> impl Iterator<Item = u32> {
        let present = |row: u32| (row != ABSENT).then_some(row);
        let first = self.first_row.get(key as usize).copied().and_then(present);
        std::iter::successors(first, move |&row| present(self.links[row as usize].1))
    }

    fn remove(&mut self, row: u32) {
        let (key, next) = self.links[row as usize];
        let before = self.rows_of(key).take_while(|&other| other != row).last();
        match before {
            Some(before) => self.links[before as usize].1 = next,
            None => self.first_row[key as usize] = next,
        }
        if self.first_row[key as usize] == ABSENT {
            self.keys.remove(key);
        }
    }
}

impl Contents {
    pub fn new(schema: SchemaRef, key: Vec<usize>) -> Result<Self> {
        let set = RowSet::new(schema.fields().iter().map(|field| field.data_type()))?;
        Ok(Self { schema, set, counts: Vec::new(), key, index: None })
    }

    /// No rows, under the same columns and key.
    pub fn emptied(&self) -> Result<Self> {
        Self::new(self.schema.clone(), self.key.clone())
    }

    /// How many distinct rows there are.
    pub fn len(&self) -> usize {
        self.set.rows.len()
    }

    pub fn bytes(&self) -> usize {
        let index = |index: &Index| index.keys.bytes() + 4 * index.first_row.capacity() + 8 * index.links.capacity();
        self.set.bytes() + 8 * self.counts.capacity() + self.index.as_ref().map_or(0, index)
    }

    /// The share of [`bytes`](Self::bytes) that new rows could not take over from withdrawn ones.
    pub fn bytes_in_use(&self) -> usize {
        (self.bytes() as u128 * self.len() as u128 / self.counts.len().max(1) as u128) as usize
    }

    /// Adds and withdraws rows, and gives the slot of each. Counts may go below zero.
    pub fn apply(&mut self, delta: &Delta) -> Result<Vec<u32>> {
        let interned = self.set.intern(delta.batch.columns(), delta.len())?;
        self.counts.resize(self.set.rows.slots.end(), 0);
        if let (Some(index), false) = (&mut self.index, interned.fresh_rows.is_empty()) {
            let fresh: Vec<u32> = interned.fresh_slots().collect();
            let keys = self.key.iter().map(|&column| self.set.rows.columns[column].read(&fresh));
            index.add(&keys.collect::<Result<Vec<_>>>()?, &fresh)?;
        }
        self.set.rows.slots.touch_all(&interned.slots);
        for (row, &slot) in interned.slots.iter().enumerate() {
            let count = &mut self.counts[slot as usize];
            *count = count.checked_add(delta.weight(row)).ok_or_else(|| Error::limit("a row has too many copies"))?;
        }
        for &slot in &interned.slots {
            if self.counts[slot as usize] == 0 && self.holds(slot) {
                self.index.iter_mut().for_each(|index| index.remove(slot));
                self.set.remove(slot);
            }
        }
        Ok(interned.slots)
    }

    pub fn holds(&self, slot: u32) -> bool {
        self.set.rows.slots.is_live(slot)
    }

    /// How many copies there are of each of these rows.
    pub fn counts_of(&self, rows: &RecordBatch) -> Result<Vec<i64>> {
        let slots = self.set.find(rows.columns(), rows.num_rows())?;
        Ok(slots.into_iter().map(|slot| self.counts.get(slot as usize).copied().unwrap_or(0)).collect())
    }

    pub fn slots(&self) -> Vec<u32> {
        self.set.rows.slots.iter().collect()
    }

    /// The rows in `slots`, weighted by their counts.
    pub fn read(&self, slots: &[u32]) -> Result<Delta> {
        let batch = batch_of(&self.schema, self.set.rows.read(slots)?, slots.len())?;
        Ok(Delta::weighted(batch, slots.iter().map(|&slot| self.counts[slot as usize]).collect()))
    }

    pub fn all(&self) -> Result<Vec<Delta>> {
        self.slots().chunks(BATCH_ROWS).map(|slots| self.read(slots)).collect()
    }

    /// The rows that have any of these keys, each once.
    pub fn with_keys(&mut self, keys: &[ArrayRef]) -> Result<Delta> {
        let index = self.index()?;
        let found = index.keys.find(keys, keys.first().map_or(0, |column| column.len()))?;
        let mut slots: Vec<u32> = found.into_iter().flat_map(|key| index.rows_of(key)).collect();
        slots.sort_unstable();
        slots.dedup();
        self.read(&slots)
    }

    fn index(&mut self) -> Result<&Index> {
        if let Some(index) = self.index.take() {
            return Ok(self.index.insert(index));
        }
        let columns = || self.key.iter().map(|&column| &self.set.rows.columns[column]);
        let keys = KeyTable::new(columns().map(|column| column.data_type()))?;
        let mut index = Index { keys, first_row: Vec::new(), links: Vec::new() };
        for slots in self.slots().chunks(BATCH_ROWS) {
            index.add(&columns().map(|column| column.read(slots)).collect::<Result<Vec<_>>>()?, slots)?;
        }
        Ok(self.index.insert(index))
    }

    pub fn save(&mut self, table: &str, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(table, &mut self.set.rows.slots)? {
            let counts: Int64Array = piece.slots.iter().map(|&slot| self.counts[slot as usize]).collect();
            let names = self.schema.fields().iter().map(|field| field.name().clone());
            let columns = names.zip(self.set.rows.read(&piece.slots)?);
            saver.write(piece, columns.chain([("_count".to_string(), Arc::new(counts) as ArrayRef)]))?;
        }
        Ok(())
    }

    pub fn restore(&mut self, saved: Restored) -> Result<()> {
        let (counts, columns) = saved.columns.split_last().ok_or_else(|| Error::storage("saved rows have no count"))?;
        let counts =
            counts.as_primitive_opt::<Int64Type>().ok_or_else(|| Error::storage("saved counts are damaged"))?;
        let batch = batch_of(&self.schema, columns.to_vec(), counts.len())?;
        let delta = Delta::weighted(batch, counts.values().to_vec());
        let slots = self.apply(&delta)?;
        self.set.rows.slots.adopt(&slots, &saved.ids);
        Ok(())
    }
}
