//! Turns key columns into rows of words.

use crate::state::cells::{Cells, Codec, Form, INLINE, Values};

#[inline(always)]
fn each_key<T: Copy>(packed: &mut [u64], width: usize, values: &[T], mut put: impl FnMut(&mut [u64], T)) {
    for (row, &value) in values.iter().enumerate() {
        put(&mut packed[row * width..], value);
    }
}

/// Lays the keys of `rows` out one after another. A value too long for its two words stands there as its number.
pub fn pack(
    (columns, value_words, width): (&[(Codec, usize)], usize, usize),
    cells: &[Cells],
    rows: std::ops::Range<usize>,
    packed: &mut Vec<u64>,
    mut numbers: impl FnMut(&[&[u8]]) -> Vec<u32>,
) {
    // Every word of a value is written below, but the bits of NULLs are only set.
    if width > value_words {
        packed.clear();
    }
    packed.resize(rows.len() * width, 0);
    for (column, (&(ref codec, at), cells)) in columns.iter().zip(cells).enumerate() {
        let put = |key: &mut [u64], pair: u128| (key[at], key[at + 1]) = (pair as u64, (pair >> 64) as u64);
        match &cells.values {
            Values::Words(words) if width == 1 => {
                packed.clear();
                packed.extend(words[rows.clone()].iter().map(|&word| word as u64));
            }
            Values::Words(words) => each_key(packed, width, &words[rows.clone()], |key, word| key[at] = word as u64),
            Values::Wide(wide) => each_key(packed, width, &wide[rows.clone()], |key, value| put(key, value as u128)),
            Values::Bytes(bytes) => {
                let (views, mut any_long) = (&bytes.views()[rows.clone()], false);
                each_key(packed, width, views, |key, view| {
                    put(key, view);
                    any_long |= view as u32 as usize > INLINE;
                });
                if any_long {
                    let is_valid = |row: usize| cells.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
                    let is_long = |&row: &usize| bytes.views()[row] as u32 as usize > INLINE && is_valid(row);
                    let long: Vec<usize> = rows.clone().filter(is_long).collect();
                    let values: Vec<&[u8]> = long.iter().map(|&row| bytes.value(row)).collect();
                    for ((row, value), number) in long.iter().zip(&values).zip(numbers(&values)) {
                        put(&mut packed[(row - rows.start) * width..], value.len() as u128 | u128::from(number) << 64);
                    }
                }
            }
        }
        if let Some(nulls) = &cells.nulls {
            for row in (!&nulls.inner().slice(rows.start, rows.len())).set_indices() {
                let key = &mut packed[row * width..][..width];
                key[at..at + if codec.form == Form::Word { 1 } else { 2 }].fill(0);
                if let Some(mask) = key.get_mut(value_words + column / 64) {
                    *mask |= 1 << (column % 64);
                }
            }
        }
    }
}
