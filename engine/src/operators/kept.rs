//! Rows kept under keys, as the joins, top-N and window functions need them: only the columns that are wanted, with
//! counts where rows can be withdrawn, and keys that go with their last row.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Int64Type, Schema};

use crate::error::{Error, Result};
use crate::state::{Cells, Interned, KeyTable, Restored, RowSet, RowStore, Saver, Slots, SortKey};

/// Keys, each of which stays while something uses it.
#[derive(Debug)]
pub struct Keys {
    pub table: KeyTable,
    names: Vec<String>,
    users: Vec<u32>,
    /// Keys that had no user at some time since the last sweep.
    idle: Vec<u32>,
}

impl Keys {
    pub fn new(input: &Schema, columns: &[usize]) -> Result<Self> {
        let fields = || columns.iter().map(|&column| input.field(column));
        Ok(Self {
            table: KeyTable::new(fields().map(|field| field.data_type()))?,
            names: fields().map(|field| field.name().clone()).collect(),
            users: Vec::new(),
            idle: Vec::new(),
        })
    }

    pub fn intern(&mut self, columns: &[ArrayRef], rows: usize) -> Result<Interned> {
        let interned = self.table.intern(columns, rows)?;
        self.users.resize(self.end(), 0);
        self.idle.extend(interned.fresh_slots());
        Ok(interned)
    }

    /// Takes the key columns off the front of saved rows.
    pub fn restore(&mut self, rows: &mut Restored) -> Result<Interned> {
        let rest = rows.columns.split_off(self.names.len().min(rows.columns.len()));
        let columns = std::mem::replace(&mut rows.columns, rest);
        self.intern(&columns, rows.ids.len())
    }

    /// The key columns with which a saved table begins.
    pub fn saved(&self, keys: &[u32]) -> Result<Vec<(String, ArrayRef)>> {
        Ok(self.names.iter().cloned().zip(self.table.read(keys)?).collect())
    }

    #[inline]
    pub fn retain(&mut self, key: u32) {
        self.users[key as usize] += 1;
    }

    #[inline]
    pub fn release(&mut self, key: u32) {
        self.users[key as usize] -= 1;
        if self.users[key as usize] == 0 {
            self.idle.push(key);
        }
    }

    /// Like [`release`](Self::release), without a branch that waits for each key's count.
    fn release_all(&mut self, keys: impl ExactSizeIterator<Item = u32>) {
        let mut end = self.idle.len();
        self.idle.resize(end + keys.len(), 0);
        for key in keys {
            self.users[key as usize] -= 1;
            self.idle[end] = key;
            end += usize::from(self.users[key as usize] == 0);
        }
        self.idle.truncate(end);
    }

    /// Forgets the keys that nothing uses, and gives them.
    pub fn sweep(&mut self) -> Vec<u32> {
        let mut idle = std::mem::take(&mut self.idle);
        // Counting a user for a moment lets each through once.
        idle.retain(|&key| {
            let users = &mut self.users[key as usize];
            *users == 0 && std::mem::replace(users, 1) == 0
        });
        if !idle.is_empty() {
            idle.iter().for_each(|&key| self.users[key as usize] = 0);
            self.table.remove_all(&idle);
        }
        idle
    }

    /// Forgets all keys at once. Whatever used them must be cleared too.
    pub fn clear(&mut self) {
        self.table.clear();
        (self.users, self.idle) = Default::default();
    }

    /// The length that vectors addressed by key need.
    pub fn end(&self) -> usize {
        self.table.slots.end()
    }

    pub fn bytes(&self) -> usize {
        self.table.bytes() + 4 * self.users.capacity()
    }
}

#[derive(Debug)]
enum Rows {
    Plain(RowStore),
    /// Its last column is the key's slot.
    Counted(RowSet, Vec<i64>),
}

/// Some columns of one input's rows.
#[derive(Debug)]
pub struct Kept {
    /// The input columns that are kept.
    columns: Vec<usize>,
    names: Vec<String>,
    rows: Rows,
    keys: Vec<u32>,
    /// Some row has had more than one copy.
    pub has_copies: bool,
}

impl Kept {
    /// With `counted`, equal rows of one key share a slot, which a withdrawal finds again.
    pub fn new(input: &Schema, columns: impl IntoIterator<Item = usize>, counted: bool) -> Result<Self> {
        let mut columns: Vec<usize> = columns.into_iter().collect();
        columns.sort_unstable();
        columns.dedup();
        let types = columns.iter().map(|&column| input.field(column).data_type());
        let rows = match counted {
            true => Rows::Counted(RowSet::new(types.chain([&DataType::UInt32]))?, Vec::new()),
            false => Rows::Plain(RowStore::new(types)?),
        };
        let names = columns.iter().map(|&column| input.field(column).name().clone()).collect();
        Ok(Self { columns, names, rows, keys: Vec::new(), has_copies: false })
    }

    #[inline]
    pub fn store(&self) -> &RowStore {
        match &self.rows {
            Rows::Plain(store) => store,
            Rows::Counted(set, _) => &set.rows,
        }
    }

    #[inline]
    pub fn slots(&mut self) -> &mut Slots {
        match &mut self.rows {
            Rows::Plain(store) => &mut store.slots,
            Rows::Counted(set, _) => &mut set.rows.slots,
        }
    }

    /// Where the store has an input column that is kept.
    pub fn position(&self, column: usize) -> usize {
        self.columns.partition_point(|&other| other < column)
    }

    /// `order` over the store's columns.
    pub fn order(&self, order: &[SortKey]) -> Vec<SortKey> {
        order.iter().map(|key| SortKey { column: self.position(key.column), ..*key }).collect()
    }

    /// `order` over the store's columns, and then the other columns, so that only equal rows tie.
    pub fn total_order(&self, order: &[SortKey]) -> Vec<SortKey> {
        let mut total = self.order(order);
        let rest = (0..self.columns.len()).filter(|&at| order.iter().all(|key| key.column != self.columns[at]));
        total.extend(rest.map(SortKey::ascending));
        total
    }

    /// The kept columns of `batch`.
    pub fn project(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        self.columns.iter().map(|&column| batch.column(column).clone()).collect()
    }

    /// Keeps `rows` of `batch`, which rise; `row_keys` has the key of every row of the batch. A counted row that is
    /// new has no copies until some are [added](Self::add).
    pub fn insert(&mut self, batch: &RecordBatch, rows: &[u32], row_keys: &[u32], keys: &mut Keys) -> Result<Vec<u32>> {
        let Some(&last) = rows.last() else { return Ok(Vec::new()) };
        let indices = (last as usize + 1 != rows.len()).then(|| UInt32Array::from(rows.to_vec()));
        let pick = |column: &ArrayRef| match &indices {
            Some(indices) => take(column, indices, None),
            None => Ok(column.slice(0, rows.len())),
        };
        let columns = self.project(batch).iter().map(pick).collect::<Result<_, _>>()?;
        self.insert_columns(columns, rows.iter().map(|&row| row_keys[row as usize]).collect(), keys)
    }

    fn insert_columns(&mut self, mut columns: Vec<ArrayRef>, row_keys: Vec<u32>, keys: &mut Keys) -> Result<Vec<u32>> {
        let row_keys = ScalarBuffer::from(row_keys);
        let slots = match &mut self.rows {
            Rows::Plain(store) => {
                row_keys.iter().for_each(|&key| keys.retain(key));
                store.insert(&columns, row_keys.len())?
            }
            Rows::Counted(set, counts) => {
                columns.push(Arc::new(UInt32Array::new(row_keys.clone(), None)));
                let interned = set.intern(&columns, row_keys.len())?;
                counts.resize(set.rows.slots.end(), 0);
                interned.fresh_rows.iter().for_each(|&row| keys.retain(row_keys[row as usize]));
                interned.slots
            }
        };
        self.keys.resize(self.end(), 0);
        slots.iter().zip(&row_keys).for_each(|(&slot, &key)| self.keys[slot as usize] = key);
        Ok(slots)
    }

    /// Keeps one row of [encoded](RowStore::encode) columns. Not for counted rows.
    #[inline]
    pub fn insert_row(&mut self, cells: &[Cells], row: usize, key: u32, keys: &mut Keys) -> u32 {
        let Rows::Plain(store) = &mut self.rows else { unreachable!("counted rows are inserted by the batch") };
        let slot = store.insert_row(cells, row);
        self.keys.resize(store.slots.end(), 0);
        self.keys[slot as usize] = key;
        keys.retain(key);
        slot
    }

    /// Changes the count of a row just inserted, and gives what it was before: 0 unless rows are counted.
    #[inline]
    pub fn add(&mut self, slot: u32, weight: i64) -> i64 {
        let Rows::Counted(set, counts) = &mut self.rows else { return 0 };
        set.rows.slots.touch(slot);
        counts[slot as usize] += weight;
        self.has_copies |= !matches!(counts[slot as usize], 0 | 1);
        counts[slot as usize] - weight
    }

    #[inline]
    pub fn count(&self, slot: u32) -> i64 {
        match &self.rows {
            Rows::Plain(_) => 1,
            Rows::Counted(_, counts) => counts[slot as usize],
        }
    }

    #[inline]
    pub fn key(&self, slot: u32) -> u32 {
        self.keys[slot as usize]
    }

    #[inline]
    pub fn remove(&mut self, slot: u32, keys: &mut Keys) {
        keys.release(self.key(slot));
        match &mut self.rows {
            Rows::Plain(store) => store.remove(slot),
            Rows::Counted(set, counts) => {
                counts[slot as usize] = 0;
                set.remove(slot);
            }
        }
    }

    pub fn remove_all(&mut self, slots: &[u32], keys: &mut Keys) {
        let Rows::Plain(store) = &mut self.rows else { return slots.iter().for_each(|&slot| self.remove(slot, keys)) };
        store.remove_all(slots);
        keys.release_all(slots.iter().map(|&slot| self.key(slot)));
    }

    /// Forgets all rows at once, along with [their keys](Keys::clear).
    pub fn clear(&mut self) {
        self.keys = Vec::new();
        match &mut self.rows {
            Rows::Plain(store) => store.clear(),
            Rows::Counted(set, counts) => {
                *counts = Vec::new();
                set.clear();
            }
        }
    }

    /// The values of an input column that is kept.
    pub fn read(&self, column: usize, slots: &[u32]) -> Result<ArrayRef> {
        self.store().columns[self.position(column)].read(slots)
    }

    /// Saves the keys, the kept columns, the counts and then what `more` gives for the same slots.
    pub fn save(
        &mut self,
        table: &str,
        keys: &Keys,
        saver: &mut Saver<'_>,
        more: impl Fn(&[u32]) -> Result<Vec<(String, ArrayRef)>>,
    ) -> Result<()> {
        for piece in saver.pieces(table, self.slots())? {
            let mut columns = keys.saved(&piece.slots.iter().map(|&slot| self.key(slot)).collect::<Vec<_>>())?;
            for (name, column) in self.names.iter().zip(&self.store().columns) {
                columns.push((name.clone(), column.read(&piece.slots)?));
            }
            if let Rows::Counted(_, counts) = &self.rows {
                columns.push(saved_integers("_count", &piece.slots, |slot| counts[slot]));
            }
            columns.extend(more(&piece.slots)?);
            saver.write(piece, columns)?;
        }
        Ok(())
    }

    /// Takes back rows whose keys have been [restored](Keys::restore), and leaves in `rows` what else was saved.
    pub fn restore(&mut self, rows: &mut Restored, row_keys: &[u32], keys: &mut Keys) -> Result<Vec<u32>> {
        if rows.columns.len() < self.columns.len() {
            return Err(damaged());
        }
        let slots = self.insert_columns(rows.columns.drain(..self.columns.len()).collect(), row_keys.to_vec(), keys)?;
        if let Rows::Counted(_, counts) = &mut self.rows {
            slots.iter().zip(&restored_integers(rows)?).for_each(|(&slot, &count)| counts[slot as usize] = count);
            self.has_copies |= slots.iter().any(|&slot| counts[slot as usize] != 1);
        }
        self.slots().adopt(&slots, &rows.ids);
        Ok(slots)
    }

    pub fn len(&self) -> usize {
        self.store().len()
    }

    /// The length that vectors addressed by slot need.
    pub fn end(&self) -> usize {
        self.store().slots.end()
    }

    pub fn bytes(&self) -> usize {
        4 * self.keys.capacity()
            + match &self.rows {
                Rows::Plain(store) => store.bytes(),
                Rows::Counted(set, counts) => set.bytes() + 8 * counts.capacity(),
            }
    }
}

pub fn not_there() -> Error {
    Error::internal("a row was withdrawn that had not been added")
}

pub fn damaged() -> Error {
    Error::storage("saved state does not have the columns that its operator wrote")
}

/// A column to save, of one integer for each slot.
pub fn saved_integers(name: &str, slots: &[u32], value: impl Fn(usize) -> i64) -> (String, ArrayRef) {
    (name.into(), Arc::new(Int64Array::from_iter_values(slots.iter().map(|&slot| value(slot as usize)))))
}

/// Takes the next column off saved rows.
pub fn restored_column(rows: &mut Restored) -> Result<ArrayRef> {
    if rows.columns.is_empty() { Err(damaged()) } else { Ok(rows.columns.remove(0)) }
}

/// Takes the next column, of [`saved_integers`], off saved rows.
pub fn restored_integers(rows: &mut Restored) -> Result<ScalarBuffer<i64>> {
    Ok(restored_column(rows)?.as_primitive_opt::<Int64Type>().ok_or_else(damaged)?.values().clone())
}
