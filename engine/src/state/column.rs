//! A column of any type whose values are written and read by slot.

use arrow::array::{ArrayRef, make_view};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;

use super::cells::{BytesBuilder, Cell, Cells, Codec, Form, INLINE, Values};
use super::prefetch;
use crate::error::Result;

/// A slot that was never written, or was cleared, holds NULL.
#[derive(Debug)]
pub struct Column {
    codec: Codec,
    valid: Vec<bool>,
    stored: Stored,
}

#[derive(Debug)]
enum Stored {
    Words(Vec<i64>),
    Wide(Vec<i128>),
    Bytes(Arena),
}

/// Short values lie in their view, as in Arrow. A long one's view holds its length and its offset in `long`.
#[derive(Debug, Default)]
struct Arena {
    views: Vec<[u8; 16]>,
    long: Vec<u8>,
    garbage: usize,
}

#[inline]
fn extent(view: &[u8; 16]) -> (usize, usize) {
    let view = u128::from_le_bytes(*view);
    (view as u32 as usize, (view >> 64) as usize)
}

fn long_view(length: usize, offset: usize) -> [u8; 16] {
    (length as u128 | (offset as u128) << 64).to_le_bytes()
}

impl Arena {
    #[inline]
    fn get(&self, slot: usize) -> &[u8] {
        let view = &self.views[slot];
        let (length, offset) = extent(view);
        if length <= INLINE { &view[4..4 + length] } else { &self.long[offset..offset + length] }
    }

    #[inline]
    fn put(&mut self, slot: usize, value: &[u8]) {
        let (old_length, _) = extent(&self.views[slot]);
        self.views[slot] = if value.len() <= INLINE {
            make_view(value, 0, 0).to_le_bytes()
        } else {
            self.long.extend_from_slice(value);
            long_view(value.len(), self.long.len() - value.len())
        };
        if old_length > INLINE {
            self.garbage += old_length;
            // Counting the views too keeps the cost of the scan in proportion to the garbage.
            if self.garbage > self.long.len() / 2 + 4 * self.views.len() + 4096 {
                self.compact();
            }
        }
    }

    #[cold]
    fn compact(&mut self) {
        let mut kept = Vec::with_capacity(self.long.len() - self.garbage);
        for view in &mut self.views {
            let (length, offset) = extent(view);
            if length > INLINE {
                *view = long_view(length, kept.len());
                kept.extend_from_slice(&self.long[offset..offset + length]);
            }
        }
        (self.long, self.garbage) = (kept, 0);
    }

    fn read(&self, slots: &[u32]) -> Values {
        let view = |slot: u32| self.views.get(slot as usize).unwrap_or(&[0; 16]);
        let long_lengths = slots.iter().map(|&slot| extent(view(slot)).0).filter(|&length| length > INLINE);
        let mut builder = BytesBuilder::new(slots.len(), if self.long.is_empty() { 0 } else { long_lengths.sum() });
        for &slot in slots {
            match extent(view(slot)) {
                (length, offset) if length > INLINE => builder.push_long(&self.long[offset..offset + length]),
                _ => builder.push_inline(u128::from_le_bytes(*view(slot))),
            }
        }
        builder.finish()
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
        let stored = match codec.form {
            Form::Word => Stored::Words(Vec::new()),
            Form::Wide => Stored::Wide(Vec::new()),
            Form::Bytes => Stored::Bytes(Arena::default()),
        };
        Ok(Self { codec, valid: Vec::new(), stored })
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
            self.valid.resize(end, false);
            match &mut self.stored {
                Stored::Words(words) => words.resize(end, 0),
                Stored::Wide(wide) => wide.resize(end, 0),
                Stored::Bytes(arena) => arena.views.resize(end, [0; 16]),
            }
        }
    }

    #[inline]
    pub fn get(&self, slot: u32) -> Cell<'_> {
        let slot = slot as usize;
        if !self.valid.get(slot).is_some_and(|&valid| valid) {
            return Cell::Null;
        }
        match &self.stored {
            Stored::Words(words) => Cell::Word(words[slot]),
            Stored::Wide(wide) => Cell::Wide(wide[slot]),
            Stored::Bytes(arena) => Cell::Bytes(arena.get(slot)),
        }
    }

    /// Asks for these slots to be brought into the cache, ahead of a loop that would wait for each in turn.
    pub fn prefetch(&self, slots: &[u32]) {
        for slot in slots.iter().map(|&slot| slot as usize) {
            prefetch(&self.valid, slot);
            match &self.stored {
                Stored::Words(words) => prefetch(words, slot),
                Stored::Wide(wide) => prefetch(wide, slot),
                Stored::Bytes(arena) => prefetch(&arena.views, slot),
            }
        }
    }

    /// `cell` must come from a column of the same type.
    #[inline]
    pub fn put(&mut self, slot: u32, cell: Cell<'_>) {
        let slot = slot as usize;
        self.grow(slot + 1);
        self.valid[slot] = cell != Cell::Null;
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

    /// Whether a value that is no longer wanted holds memory until it is cleared.
    pub(super) fn holds_long_values(&self) -> bool {
        matches!(&self.stored, Stored::Bytes(arena) if !arena.long.is_empty())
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
            _ => {
                slots.iter().enumerate().for_each(|(row, &slot)| self.put(slot, cells.get(row)));
                return Ok(());
            }
        }
        match &cells.nulls {
            None => slots.iter().for_each(|&slot| self.valid[slot as usize] = true),
            Some(nulls) => slots.iter().zip(nulls).for_each(|(&slot, valid)| self.valid[slot as usize] = valid),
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
        let nulls = NullBuffer::new(BooleanBuffer::collect_bool(slots.len(), is_valid));
        self.codec.decode(Cells { values, nulls: Some(nulls) })
    }

    pub fn bytes(&self) -> usize {
        self.valid.capacity()
            + match &self.stored {
                Stored::Words(words) => 8 * words.capacity(),
                Stored::Wide(wide) => 16 * wide.capacity(),
                Stored::Bytes(arena) => 16 * arena.views.capacity() + arena.long.capacity(),
            }
    }
}
