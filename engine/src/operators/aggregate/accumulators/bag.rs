//! Accumulators that keep their groups' values: one table of distinct (group, value) entries, with counts.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;

use super::extreme::compare;
use super::{Accumulator, Edit, Named, Rows, Saved};
use crate::error::Result;
use crate::state::{ABSENT, KeyTable, Slots, SortKey};

/// The multisets of all groups.
pub struct Bag {
    /// The group's slot, and then the value's columns.
    table: KeyTable,
    width: usize,
    entries: Vec<Entry>,
    /// Each group's first entry.
    heads: Vec<u32>,
    /// The entries of the rows of the last update.
    updated: Vec<u32>,
}

/// The entries of a group are linked both ways.
#[derive(Default, Clone, Copy)]
struct Entry {
    count: i64,
    previous: u32,
    next: u32,
}

impl Bag {
    pub fn group(&self, entry: u32) -> u32 {
        self.table.word(entry, 0) as u32
    }

    pub fn groups(&self, entries: &[u32]) -> Vec<u32> {
        entries.iter().map(|&entry| self.group(entry)).collect()
    }

    pub fn count(&self, entry: u32) -> i64 {
        self.entries[entry as usize].count
    }

    pub fn of_group(&self, slot: u32) -> impl Iterator<Item = u32> + '_ {
        let present = |entry: u32| (entry != ABSENT).then_some(entry);
        std::iter::successors(present(self.heads[slot as usize]), move |&entry| {
            present(self.entries[entry as usize].next)
        })
    }

    pub fn read_column(&self, column: usize, entries: &[u32]) -> Result<ArrayRef> {
        self.table.read_column(column + 1, entries)
    }

    pub fn read(&self, entries: &[u32]) -> Result<Vec<ArrayRef>> {
        (0..self.width).map(|column| self.read_column(column, entries)).collect()
    }

    #[inline]
    pub fn compare(&self, left: u32, right: u32, order: &[SortKey]) -> std::cmp::Ordering {
        compare(order, |column| (self.table.cell(left, column + 1), self.table.cell(right, column + 1)))
    }

    #[inline]
    pub fn lead(&self, entry: u32, key: &SortKey) -> i64 {
        key.lead(self.table.cell(entry, key.column + 1))
    }

    /// Forgets all values at once. The reader must then have every group cleared.
    pub fn clear(&mut self) {
        self.table.clear();
        self.entries = Vec::new();
        self.heads.fill(ABSENT);
    }

    pub fn slots(&mut self) -> &mut Slots {
        &mut self.table.slots
    }

    /// Notes that the last update restored the saved rows with these ids.
    pub fn adopt(&mut self, ids: &[u64]) {
        self.table.slots.adopt(&self.updated, ids);
    }

    #[inline]
    fn link(&mut self, entry: u32, slot: u32) {
        let next = std::mem::replace(&mut self.heads[slot as usize], entry);
        if self.entries.len() <= entry as usize {
            self.entries.resize(self.table.slots.end(), Entry::default());
        }
        self.entries[entry as usize] = Entry { count: 0, previous: ABSENT, next };
        if next != ABSENT {
            self.entries[next as usize].previous = entry;
        }
    }

    fn unlink(&mut self, entry: u32) {
        let (Entry { previous, next, .. }, slot) = (self.entries[entry as usize], self.group(entry));
        match previous {
            ABSENT => self.heads[slot as usize] = next,
            _ => self.entries[previous as usize].next = next,
        }
        if next != ABSENT {
            self.entries[next as usize].previous = previous;
        }
    }

    #[inline]
    fn add(&mut self, entry: u32, weight: i64) -> i64 {
        self.table.slots.touch(entry);
        self.entries[entry as usize].count += weight;
        self.entries[entry as usize].count
    }
}

/// Makes results of a [`Bag`]. What it keeps follows from the bag, and is not saved.
pub trait Reader: Send + 'static {
    fn grow(&mut self, _end: usize) {}

    /// `entries` have just been added or, with a `weight` of -1, are about to be removed.
    fn note(&mut self, _bag: &Bag, _entries: &[u32], _weight: i64) -> Result<()> {
        Ok(())
    }

    /// `edits` only clear.
    fn clear(&mut self, _edits: &[Edit]) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, bag: &Bag, slots: &[u32]) -> Result<ArrayRef>;

    fn bytes(&self) -> usize {
        0
    }
}

pub struct Collected<R> {
    bag: Bag,
    reader: R,
}

impl<R: Reader> Collected<R> {
    pub fn new(types: &[&DataType], reader: R) -> Result<Self> {
        let table = KeyTable::new([&DataType::Int64].into_iter().chain(types.iter().copied()))?;
        let (entries, heads, updated) = Default::default();
        Ok(Self { bag: Bag { table, width: types.len(), entries, heads, updated }, reader })
    }
}

impl<R: Reader> Accumulator for Collected<R> {
    fn grow(&mut self, end: usize) {
        self.bag.heads.resize(end, ABSENT);
        self.reader.grow(end);
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<()> {
        let bag = &mut self.bag;
        let group = |row: usize| i64::from(rows.slots[row]);
        let groups = Int64Array::from(match &rows.mask {
            Some(mask) => mask.set_indices().map(group).collect::<Vec<_>>(),
            None => rows.slots.iter().map(|&slot| i64::from(slot)).collect(),
        });
        let mut columns = rows.counted_columns()?;
        columns.insert(0, Arc::new(groups.clone()));
        let interned = bag.table.intern(&columns, groups.len())?;
        let fresh: Vec<u32> = interned.fresh_slots().collect();
        fresh
            .iter()
            .zip(&interned.fresh_rows)
            .for_each(|(&entry, &row)| bag.link(entry, groups.value(row as usize) as u32));
        let (mut position, mut emptied) = (0, Vec::new());
        if rows.weights.is_none() {
            bag.table.slots.touch_all(&interned.slots);
            interned.slots.iter().for_each(|&entry| bag.entries[entry as usize].count += 1);
        } else {
            rows.each(|_, _, weight| {
                if bag.add(interned.slots[position], weight) == 0 {
                    emptied.push(interned.slots[position]);
                }
                position += 1;
            });
        }
        bag.updated = interned.slots;
        self.reader.note(bag, &fresh, 1)?;
        if !emptied.is_empty() {
            emptied.sort_unstable();
            emptied.dedup();
            emptied.retain(|&entry| bag.count(entry) == 0);
            self.reader.note(bag, &emptied, -1)?;
            emptied.iter().for_each(|&entry| bag.unlink(entry));
            bag.table.remove_all(&emptied);
        }
        Ok(())
    }

    fn edit(&mut self, edits: &[Edit]) -> Result<()> {
        let bag = &mut self.bag;
        for alike in edits.chunk_by(|left, right| std::mem::discriminant(left) == std::mem::discriminant(right)) {
            let (mut fresh, mut cleared) = (Vec::new(), Vec::new());
            for &edit in alike {
                match edit {
                    Edit::Clear(slot) => {
                        cleared.extend(bag.of_group(slot));
                        bag.heads[slot as usize] = ABSENT;
                    }
                    Edit::Merge { into, from } => {
                        let mut source = bag.heads[from as usize];
                        while source != ABSENT {
                            let (entry, is_new) = bag.table.intern_variant(source, into.into());
                            if is_new {
                                bag.link(entry, into);
                                fresh.push(entry);
                            }
                            bag.add(entry, bag.count(source));
                            source = bag.entries[source as usize].next;
                        }
                    }
                }
            }
            if matches!(alike[0], Edit::Clear(_)) {
                bag.table.remove_all(&cleared);
                self.reader.clear(alike)?;
            } else {
                self.reader.note(bag, &fresh, 1)?;
            }
        }
        Ok(())
    }

    fn read(&mut self, slots: &[u32]) -> Result<ArrayRef> {
        self.reader.read(&self.bag, slots)
    }

    fn save(&mut self, _slots: &[u32]) -> Result<Named> {
        Ok(Vec::new())
    }

    fn restore(&mut self, _slots: &[u32], _saved: &mut Saved<'_>) -> Result<()> {
        Ok(())
    }

    fn bag(&mut self) -> Option<&mut Bag> {
        Some(&mut self.bag)
    }

    fn values(&self) -> usize {
        self.bag.table.len()
    }

    fn bytes(&self) -> usize {
        let Bag { table, entries, heads, updated, .. } = &self.bag;
        table.bytes() + 16 * entries.capacity() + 4 * (heads.capacity() + updated.capacity()) + self.reader.bytes()
    }
}
