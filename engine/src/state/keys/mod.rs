//! Maps keys to dense slots. A key of any columns is packed into a few words, so one tight loop serves all types.

mod long;
mod pack;
mod repeats;
mod single;
mod small;

use std::hash::BuildHasher;

use arrow::array::ArrayRef;
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::DataType;

use self::long::LongValues;
use self::pack::pack;
use self::repeats::Repeats;
use self::small::SmallKeys;
use super::cells::{BytesBuilder, Cells, Codec, Form, INLINE, Values};
use super::index::{Index, fold, prefetch};
use super::{ABSENT, Slots};
use crate::error::Result;

/// Rows packed at a time: few enough for their words to stay in the first-level cache.
const BLOCK: usize = 1024;
/// After a block with few repeated keys, so many are not searched for any.
const BLOCKS_OF_REST: usize = 15;

/// NULL is a key like any other. With no columns, every row has the same key.
#[derive(Debug)]
pub struct KeyTable {
    /// Each column's codec and the position of its first word.
    columns: Vec<(Codec, usize)>,
    /// The words of values in a key. A bit for each NULL follows them, from the first NULL on.
    value_words: usize,
    width: usize,
    words: Vec<u64>,
    index: Index,
    long: LongValues,
    small: SmallKeys,
    /// How many more blocks go without a search for repeats.
    resting: usize,
    pub slots: Slots,
}

/// The outcome of [`KeyTable::intern`].
#[derive(Debug, Default)]
pub struct Interned {
    /// Each row's slot.
    pub slots: Vec<u32>,
    /// The rows that brought a new key, in order. Their slots may have served other keys before.
    pub fresh_rows: Vec<u32>,
}

impl Interned {
    pub fn fresh_slots(&self) -> impl Iterator<Item = u32> + '_ {
        self.fresh_rows.iter().map(|&row| self.slots[row as usize])
    }
}

/// Calls `$call::<W>` with the key's width as a constant for the common widths, and with 0 for the rest.
macro_rules! by_width {
    ($table:ident.$call:ident($($argument:expr),*)) => {
        match $table.width {
            1 => $table.$call::<1>($($argument),*),
            2 => $table.$call::<2>($($argument),*),
            3 => $table.$call::<3>($($argument),*),
            4 => $table.$call::<4>($($argument),*),
            5 => $table.$call::<5>($($argument),*),
            _ => $table.$call::<0>($($argument),*),
        }
    };
}

impl KeyTable {
    pub fn new<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<Self> {
        let (mut columns, mut words) = (Vec::new(), 0);
        for data_type in types {
            let codec = Codec::new(data_type)?;
            let position = words;
            words += if codec.form == Form::Word { 1 } else { 2 };
            columns.push((codec, position));
        }
        let (index, long, small, slots) = Default::default();
        Ok(Self {
            columns,
            value_words: words.max(1),
            width: words.max(1),
            words: Vec::new(),
            index,
            long,
            small,
            resting: 0,
            slots,
        })
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn bytes(&self) -> usize {
        8 * self.words.capacity() + self.index.bytes() + self.long.bytes() + self.small.bytes() + self.slots.bytes()
    }

    /// The slot of each of `rows` rows, adding the keys that are new. It does not [touch](Slots::touch) old ones.
    pub fn intern(&mut self, columns: &[ArrayRef], rows: usize) -> Result<Interned> {
        let cells = self.encode(columns)?;
        if self.width == self.value_words && cells.iter().any(|cells| cells.nulls.is_some()) {
            self.make_room_for_nulls();
        }
        let mut interned = Interned { slots: Vec::with_capacity(rows), fresh_rows: Vec::new() };
        let mut packed = Vec::new();
        for first in (0..rows).step_by(BLOCK) {
            let (block, layout) = (first..rows.min(first + BLOCK), (&self.columns[..], self.value_words, self.width));
            pack(layout, &cells, block, &mut packed, |values| self.long.intern(values));
            if self.width > 1 || !self.small.extend(&packed, &mut interned.slots) {
                by_width!(self.intern_block(&mut packed, &mut interned));
            }
        }
        if !self.long.is_empty() {
            interned.fresh_slots().for_each(|slot| self.each_long_value(slot, LongValues::retain));
        }
        Ok(interned)
    }

    /// The slot of each of `rows` rows, or [`ABSENT`].
    pub fn find(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let cells = self.encode(columns)?;
        let (mut slots, mut packed) = (Vec::with_capacity(rows), Vec::new());
        for first in (0..rows).step_by(BLOCK) {
            let (block, layout) = (first..rows.min(first + BLOCK), (&self.columns[..], self.value_words, self.width));
            pack(layout, &cells, block, &mut packed, |values| self.long.find(values));
            if self.width > 1 || !self.small.extend(&packed, &mut slots) {
                by_width!(self.find_block(&packed, &mut slots));
            }
        }
        if self.width == self.value_words {
            for nulls in cells.iter().filter_map(|cells| cells.nulls.as_ref()) {
                (!nulls.inner()).set_indices().for_each(|row| slots[row] = ABSENT);
            }
        }
        Ok(slots)
    }

    /// Forgets the key in `slot`, which may then be given to another.
    pub fn remove(&mut self, slot: u32) {
        let tag = self.index.tag(self.key(slot));
        self.index.remove(tag, slot);
        self.small.forget(self.key(slot)[0]);
        if !self.long.is_empty() {
            self.each_long_value(slot, LongValues::release);
        }
        self.slots.free(slot);
    }

    /// Like [`remove`](Self::remove), and faster for many.
    pub fn remove_all(&mut self, slots: &[u32]) {
        // Closing a window often takes most keys; indexing the rest afresh is then cheaper than deleting.
        if slots.len() < self.len() / 2 || slots.len() < self.index.capacity() / 16 {
            for block in slots.chunks(16) {
                block.iter().for_each(|&slot| self.index.prefetch(self.index.tag(self.key(slot))));
                block.iter().for_each(|&slot| self.remove(slot));
            }
            return;
        }
        // Slots are reused last-freed first, so this hands them out in ascending order again.
        for &slot in slots.iter().rev() {
            if !self.long.is_empty() {
                self.each_long_value(slot, LongValues::release);
            }
            self.slots.free(slot);
        }
        self.reindex();
    }

    /// Forgets every key, and frees the memory.
    pub fn clear(&mut self) {
        (self.words, self.index, self.long, self.small) = Default::default();
        self.slots.clear();
    }

    /// The value in `slot` of a key column of signed integers or timestamps, which must not be NULL.
    #[inline]
    pub fn word(&self, slot: u32, column: usize) -> i64 {
        self.key(slot)[self.columns[column].1] as i64
    }

    /// Whether any column of the key in `slot` is NULL.
    pub fn has_null(&self, slot: u32) -> bool {
        self.key(slot)[self.value_words..].iter().any(|&mask| mask != 0)
    }

    /// The key columns of `slots`, which must be in use.
    pub fn read(&self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        (0..self.columns.len()).map(|column| self.read_column(column, slots)).collect()
    }

    pub fn read_column(&self, column: usize, slots: &[u32]) -> Result<ArrayRef> {
        let (codec, at) = (&self.columns[column].0, self.columns[column].1);
        let word = |slot: u32, at: usize| self.words[slot as usize * self.width + at];
        let pair = |slot: u32| u128::from(word(slot, at)) | u128::from(word(slot, at + 1)) << 64;
        let values = match codec.form {
            Form::Word => Values::Words(slots.iter().map(|&slot| word(slot, at) as i64).collect()),
            Form::Wide => Values::Wide(slots.iter().map(|&slot| pair(slot) as i128).collect()),
            Form::Bytes => {
                let mut builder = BytesBuilder::new(slots.len(), 0);
                for view in slots.iter().map(|&slot| pair(slot)) {
                    match view as u32 as usize > INLINE {
                        true => builder.push_long(self.long.get((view >> 64) as u32)),
                        false => builder.push_view(view),
                    }
                }
                builder.finish()
            }
        };
        let is_valid = |row: usize| word(slots[row], self.value_words + column / 64) >> (column % 64) & 1 == 0;
        let nulls = (self.width > self.value_words)
            .then(|| NullBuffer::new(BooleanBuffer::collect_bool(slots.len(), is_valid)));
        codec.decode(Cells { values, nulls })
    }

    fn encode(&self, columns: &[ArrayRef]) -> Result<Vec<Cells>> {
        debug_assert_eq!(columns.len(), self.columns.len());
        self.columns.iter().zip(columns).map(|((codec, _), column)| codec.encode(column)).collect()
    }

    #[inline]
    fn key(&self, slot: u32) -> &[u64] {
        &self.words[slot as usize * self.width..][..self.width]
    }

    fn each_long_value(&mut self, slot: u32, action: fn(&mut LongValues, u32)) {
        for (codec, at) in &self.columns {
            let at = slot as usize * self.width + at;
            if codec.form == Form::Bytes && self.words[at] as u32 as usize > INLINE {
                action(&mut self.long, self.words[at + 1] as u32);
            }
        }
    }

    fn make_room_for_nulls(&mut self) {
        let masks = vec![0; self.columns.len().div_ceil(64)];
        self.words = self.words.chunks(self.width).flat_map(|key| key.iter().chain(&masks)).copied().collect();
        self.width += masks.len();
        self.reindex();
    }

    fn reindex(&mut self) {
        self.index.clear();
        self.small = SmallKeys::default();
        for slot in self.slots.iter() {
            self.index.insert(self.index.tag(&self.words[slot as usize * self.width..][..self.width]), slot);
        }
    }

    fn tags<const W: usize>(&self, packed: &[u64]) -> [u32; BLOCK] {
        let width = if W == 0 { self.width } else { W };
        let mut tags = [0; BLOCK];
        let used = &mut tags[..packed.len() / width];
        for (row, tag) in used.iter_mut().enumerate() {
            *tag = self.index.tag(key_at(packed, row, width));
            self.index.prefetch(*tag);
        }
        self.index.likely_slots(used).for_each(|slot| prefetch(&self.words, slot * width));
        tags
    }

    fn intern_block<const W: usize>(&mut self, packed: &mut [u64], interned: &mut Interned) {
        let width = if W == 0 { self.width } else { W };
        let (rows, first, fresh) = (packed.len() / width, interned.slots.len(), interned.fresh_rows.len());
        if self.resting > 0 || rows < BLOCK / 8 {
            self.resting = self.resting.saturating_sub(1);
            return self.intern_each::<W>(packed, interned);
        }
        let repeats = Repeats::find::<W>(packed, width);
        let leaders = repeats.leaders();
        if 3 * leaders.len() > 2 * rows {
            self.resting = BLOCKS_OF_REST;
        }
        for (place, row) in leaders.iter().map(|&row| usize::from(row)).enumerate() {
            packed.copy_within(row * width..(row + 1) * width, place * width);
        }
        self.intern_each::<W>(&packed[..leaders.len() * width], interned);
        for row in &mut interned.fresh_rows[fresh..] {
            *row = first as u32 + u32::from(leaders[*row as usize - first]);
        }
        repeats.spread(rows, &mut interned.slots);
    }

    fn intern_each<const W: usize>(&mut self, packed: &[u64], interned: &mut Interned) {
        let width = if W == 0 { self.width } else { W };
        self.index.reserve(self.len() + packed.len() / width);
        let tags = self.tags::<W>(packed);
        for (row, &tag) in tags[..packed.len() / width].iter().enumerate() {
            let key = key_at(packed, row, width);
            let slot = match self.index.probe(tag, |slot| same(key_at(&self.words, slot as usize, width), key)) {
                Ok(slot) => slot,
                Err(vacancy) => {
                    let slot = self.slots.allocate();
                    match self.words.get_mut(slot as usize * width..(slot as usize + 1) * width) {
                        Some(reused) => reused.copy_from_slice(key),
                        None => self.words.extend_from_slice(key),
                    }
                    self.index.fill(vacancy, tag, slot);
                    interned.fresh_rows.push(interned.slots.len() as u32);
                    slot
                }
            };
            interned.slots.push(slot);
        }
        if W == 1 {
            self.small.learn(packed, &interned.slots[interned.slots.len() - packed.len()..], self.slots.len());
        }
    }

    fn find_block<const W: usize>(&self, packed: &[u64], slots: &mut Vec<u32>) {
        let width = if W == 0 { self.width } else { W };
        let tags = self.tags::<W>(packed);
        for (row, &tag) in tags[..packed.len() / width].iter().enumerate() {
            let matches = |slot: u32| same(key_at(&self.words, slot as usize, width), key_at(packed, row, width));
            slots.push(self.index.probe(tag, matches).unwrap_or(ABSENT));
        }
    }
}

/// Indexing keeps a constant `width` in the compiler's sight, which it can lose in an iterator over chunks.
#[inline(always)]
fn key_at(words: &[u64], row: usize, width: usize) -> &[u64] {
    &words[row * width..][..width]
}

#[inline(always)]
fn same(left: &[u64], right: &[u64]) -> bool {
    (0..left.len()).fold(0, |differences, at| differences | (left[at] ^ right[at])) == 0
}

/// Which of `shards` shards each of `rows` rows belongs to. Keys that a [`KeyTable`] takes as equal share a shard.
pub fn shard_of_rows(columns: &[ArrayRef], rows: usize, shards: usize) -> Result<Vec<u32>> {
    const SEED: u64 = 0x2545_f491_4f6c_dd1d;
    let mut hashes = vec![SEED; rows];
    let pair = |value: u128| fold(value as u64 ^ SEED) ^ (value >> 64) as u64;
    for column in columns {
        let cells = Codec::new(column.data_type())?.encode(column)?;
        match &cells.values {
            Values::Words(words) => mix(&mut hashes, &cells.nulls, words.iter().map(|&word| word as u64)),
            Values::Wide(wide) => mix(&mut hashes, &cells.nulls, wide.iter().map(|&value| pair(value as u128))),
            Values::Bytes(bytes) => {
                let hash = |(row, &view): (usize, &u128)| match view as u32 as usize > INLINE {
                    true => foldhash::fast::FixedState::default().hash_one(bytes.value(row)),
                    false => pair(view),
                };
                mix(&mut hashes, &cells.nulls, bytes.views().iter().enumerate().map(hash));
            }
        }
    }
    Ok(hashes.iter().map(|&hash| (((fold(hash) >> 32) * shards as u64) >> 32) as u32).collect())
}

fn mix(hashes: &mut [u64], nulls: &Option<NullBuffer>, values: impl Iterator<Item = u64>) {
    let pairs = hashes.iter_mut().zip(values);
    match nulls {
        None => pairs.for_each(|(hash, value)| *hash = fold(*hash ^ value)),
        Some(nulls) => pairs.zip(nulls).for_each(|((hash, value), valid)| *hash = fold(*hash ^ (value * valid as u64))),
    }
}
