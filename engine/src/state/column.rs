//! A column of any type whose values are written and read by slot.

use arrow::array::ArrayRef;
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;

use super::arena::Arena;
use super::cells::{Cell, Cells, Codec, Form, Values};
use super::prefetch;
use crate::error::Result;

/// A slot that was never written, or was cleared, holds NULL.
#[derive(Debug)]
pub struct Column {
    codec: Codec,
    valid: Vec<bool>,
    /// How many of `valid` are false.
    nulls: usize,
    stored: Stored,
}

#[derive(Debug)]
enum Stored {
    Words(Vec<i64>),
    Wide(Vec<i128>),
    Bytes(Arena),
}

impl Stored {
    fn new(form: Form) -> Self {
        match form {
            Form::Word => Self::Words(Vec::new()),
            Form::Wide => Self::Wide(Vec::new()),
            Form::Bytes => Self::Bytes(Arena::default()),
        }
    }
}

fn scatter<T: Copy>(target: &mut [T], slots: &[u32], values: &[T]) {
    slots.iter().zip(values).for_each(|(&slot, &value)| target[slot as usize] = value);
}

fn gather<T: Copy + Default>(values: &[T], slots: &[u32]) -> Vec<T> {
    slots.iter().map(|&slot| values.get(slot as usize).copied().unwrap_or_default()).collect()
}

impl Column {
    pub fn new(data_type: &DataType) -> Result<Self> {
        let codec = Codec::new(data_type)?;
        let stored = Stored::new(codec.form);
        Ok(Self { codec, valid: Vec::new(), nulls: 0, stored })
    }

    pub fn data_type(&self) -> &DataType {
        self.codec.data_type()
    }

    /// `array` in the form that [`put`](Self::put) takes and [`get`](Self::get) gives.
    pub fn encode(&self, array: &ArrayRef) -> Result<Cells> {
        self.codec.encode(array)
    }

    #[inline]
    fn grow(&mut self, end: usize) {
        if end > self.valid.len() {
            self.nulls += end - self.valid.len();
            self.valid.resize(end, false);
            match &mut self.stored {
                Stored::Words(words) => words.resize(end, 0),
                Stored::Wide(wide) => wide.resize(end, 0),
                Stored::Bytes(arena) => arena.grow(end),
            }
        }
    }

    #[inline(always)]
    pub fn get(&self, slot: u32) -> Cell<'_> {
        let slot = slot as usize;
        if slot >= self.valid.len() || (self.nulls > 0 && !self.valid[slot]) {
            return Cell::Null;
        }
        match &self.stored {
            Stored::Words(words) => Cell::Word(words[slot]),
            Stored::Wide(wide) => Cell::Wide(wide[slot]),
            Stored::Bytes(arena) => Cell::Bytes(arena.get(slot)),
        }
    }

    /// Asks for these slots to be brought into the cache, ahead of a loop that would wait for each in turn.
    #[inline]
    pub fn prefetch(&self, slots: &[u32]) {
        for slot in slots.iter().map(|&slot| slot as usize) {
            if self.nulls > 0 {
                prefetch(&self.valid, slot);
            }
            match &self.stored {
                Stored::Words(words) => prefetch(words, slot),
                Stored::Wide(wide) => prefetch(wide, slot),
                Stored::Bytes(arena) => arena.prefetch(slot),
            }
        }
    }

    /// `cell` must come from a column of the same type.
    #[inline]
    pub fn put(&mut self, slot: u32, cell: Cell<'_>) {
        let slot = slot as usize;
        self.grow(slot + 1);
        self.set_valid(slot, !matches!(cell, Cell::Null));
        match (&mut self.stored, cell) {
            (Stored::Words(words), Cell::Word(word)) => words[slot] = word,
            (Stored::Wide(wide), Cell::Wide(value)) => wide[slot] = value,
            (Stored::Bytes(arena), Cell::Bytes(bytes)) => arena.put(slot, bytes),
            (Stored::Bytes(arena), _) => arena.put(slot, &[]),
            _ => {}
        }
    }

    #[inline]
    pub fn clear(&mut self, slot: u32) {
        self.put(slot, Cell::Null);
    }

    #[inline]
    fn set_valid(&mut self, slot: usize, valid: bool) {
        if self.nulls > 0 || !valid {
            let was_valid = std::mem::replace(&mut self.valid[slot], valid);
            self.nulls = self.nulls + usize::from(was_valid) - usize::from(valid);
        }
    }

    /// Frees the memory of a value that will not be read again.
    #[inline]
    pub(super) fn release(&mut self, slot: u32) {
        if let Stored::Bytes(arena) = &mut self.stored {
            arena.release(slot as usize);
        }
    }

    pub(super) fn release_all(&mut self, slots: &[u32]) {
        if let Stored::Bytes(arena) = &mut self.stored {
            slots.iter().for_each(|&slot| arena.release(slot as usize));
        }
    }

    pub fn clear_all(&mut self) {
        (self.valid, self.nulls, self.stored) = (Vec::new(), 0, Stored::new(self.codec.form));
    }

    pub fn copy(&mut self, from: u32, to: u32) {
        match self.get(from) {
            Cell::Null => self.clear(to),
            Cell::Word(word) => self.put(to, Cell::Word(word)),
            Cell::Wide(value) => self.put(to, Cell::Wide(value)),
            Cell::Bytes(bytes) => {
                let bytes = bytes.to_vec();
                self.put(to, Cell::Bytes(&bytes));
            }
        }
    }

    /// Writes each row of `array` to its slot.
    pub fn write(&mut self, slots: &[u32], array: &ArrayRef) -> Result<()> {
        let cells = self.encode(array)?;
        self.grow(slots.iter().max().map_or(0, |&last| last as usize + 1));
        match (&mut self.stored, &cells.values) {
            (Stored::Words(target), Values::Words(words)) => scatter(target, slots, words),
            (Stored::Wide(target), Values::Wide(wide)) => scatter(target, slots, wide),
            (Stored::Bytes(arena), Values::Bytes(bytes)) => arena.write(slots, bytes, cells.nulls.as_ref()),
            _ => unreachable!("a column stores the form that its codec gives"),
        }
        match &cells.nulls {
            None if self.nulls == 0 => {}
            None => {
                let was_null = |slot: &&u32| !std::mem::replace(&mut self.valid[**slot as usize], true);
                self.nulls -= slots.iter().filter(was_null).count();
            }
            Some(nulls) => slots.iter().zip(nulls).for_each(|(&slot, valid)| self.set_valid(slot as usize, valid)),
        }
        Ok(())
    }

    pub fn read(&self, slots: &[u32]) -> Result<ArrayRef> {
        let values = match &self.stored {
            Stored::Words(words) => Values::Words(gather(words, slots).into()),
            Stored::Wide(wide) => Values::Wide(gather(wide, slots).into()),
            Stored::Bytes(arena) => arena.read(slots),
        };
        let is_valid = |row: usize| self.valid.get(slots[row] as usize).is_some_and(|&valid| valid);
        let end = self.valid.len() as u32;
        let any_null = self.nulls > 0 || slots.iter().fold(false, |any, &slot| any | (slot >= end));
        let nulls = any_null.then(|| NullBuffer::new(BooleanBuffer::collect_bool(slots.len(), is_valid)));
        self.codec.decode(Cells { values, nulls })
    }

    pub fn bytes(&self) -> usize {
        self.valid.capacity()
            + match &self.stored {
                Stored::Words(words) => 8 * words.capacity(),
                Stored::Wide(wide) => 16 * wide.capacity(),
                Stored::Bytes(arena) => arena.bytes(),
            }
    }
}
