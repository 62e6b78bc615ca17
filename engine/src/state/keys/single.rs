//! Reads and copies single keys, without going through Arrow.

use arrow::datatypes::ToByteSlice;

use super::KeyTable;
use super::long::LongValues;
use crate::state::Cell;
use crate::state::cells::{Form, INLINE};

impl KeyTable {
    #[inline]
    pub fn cell(&self, slot: u32, column: usize) -> Cell<'_> {
        let (key, (codec, at)) = (self.key(slot), &self.columns[column]);
        if key.get(self.value_words + column / 64).is_some_and(|mask| mask >> (column % 64) & 1 == 1) {
            return Cell::Null;
        }
        let length = key[*at] as u32 as usize;
        match codec.form {
            Form::Word => Cell::Word(key[*at] as i64),
            Form::Wide => Cell::Wide((u128::from(key[*at]) | u128::from(key[at + 1]) << 64) as i128),
            Form::Bytes if length > INLINE => Cell::Bytes(self.long.get(key[at + 1] as u32)),
            Form::Bytes => Cell::Bytes(&key[*at..].to_byte_slice()[4..4 + length]),
        }
    }

    /// Interns the key in `slot` with another [word](Self::word) in its first column. Says whether that key is new.
    pub fn intern_variant(&mut self, slot: u32, first: i64) -> (u32, bool) {
        self.index.reserve(self.len() + 1);
        // The new key is built past the last one, where it stays unless a freed slot is reused.
        let (width, source, end) = (self.width, slot as usize * self.width, self.words.len());
        self.words.extend_from_within(source..source + width);
        self.words[end] = first as u64;
        let tag = self.index.tag(&self.words[end..]);
        let outcome = match self.index.probe(tag, |other| self.key(other) == &self.words[end..]) {
            Ok(found) => (found, false),
            Err(vacancy) => {
                let fresh = self.slots.allocate();
                self.words.copy_within(end.., fresh as usize * width);
                self.index.fill(vacancy, tag, fresh);
                self.each_long_value(fresh, LongValues::retain);
                (fresh, true)
            }
        };
        self.words.truncate(self.slots.end() * width);
        outcome
    }
}
