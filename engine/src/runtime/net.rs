//! Leaves out the changes that cancel within a step.

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{ArrowNativeType, DataType};
use arrow::row::{RowConverter, SortField};
use hashbrown::HashMap;

use super::exchange::coalesce;
use super::{Charge, Emit, PARALLEL_ROWS, bytes_of, map_rows, rows_in};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::pool::Pool;

/// The changes of the step so far.
pub struct NetChanges {
    deltas: Vec<Delta>,
    rows: usize,
    /// A step whose net changes are more than this hands them on in parts.
    most: usize,
    /// What it holds, where it keeps all.
    kept: Option<Charge>,
    pool: Pool,
}

impl NetChanges {
    pub fn new(most: usize, pool: Pool) -> Self {
        Self { deltas: Vec::new(), rows: 0, most, kept: None, pool }
    }

    /// Hands nothing on before it is flushed.
    pub fn keeping_all(charge: Charge) -> Self {
        Self { kept: Some(charge), ..Self::new(BATCH_ROWS, Pool::new(1)) }
    }

    pub fn add(&mut self, delta: Delta, emit: &mut Emit<'_>) -> Result<()> {
        self.kept.iter_mut().try_for_each(|kept| kept.grow(bytes_of(&delta)))?;
        self.rows += delta.len();
        self.deltas.push(delta);
        if self.rows / 2 > self.most {
            self.deltas = net(std::mem::take(&mut self.deltas), &self.pool)?;
            self.rows = rows_in(&self.deltas);
            if let Some(kept) = &mut self.kept {
                kept.set(self.deltas.iter().map(bytes_of).sum());
                self.most = self.most.max(self.rows);
            } else if self.rows > self.most {
                self.rows = 0;
                self.deltas.drain(..).try_for_each(emit)?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        self.rows = 0;
        net(std::mem::take(&mut self.deltas), &self.pool)?.into_iter().try_for_each(emit)
    }
}

/// What the changes add up to, withdrawals first: what they withdraw on balance was there before them.
fn net(deltas: Vec<Delta>, pool: &Pool) -> Result<Vec<Delta>> {
    if !deltas.iter().flat_map(|delta| &delta.weights).flatten().any(|&weight| weight < 0) {
        return Ok(deltas);
    }
    let is_large = rows_in(&deltas) >= PARALLEL_ROWS;
    let mut parts = map_rows(pool, is_large, deltas, |delta| Ok(Part::new(delta)))?;
    let suspects = suspects(&parts);
    let taken = parts.iter().zip(&suspects).map(|(part, rows)| part.delta.take(rows)).collect::<Result<Vec<_>>>()?;
    let mut sums = sums(&taken)?.into_iter();
    for (part, rows) in parts.iter_mut().zip(&suspects) {
        rows.values().iter().zip(&mut sums).for_each(|(&row, sum)| part.weights[row as usize] = sum);
    }
    let signed = map_rows(pool, is_large, parts, |part| Ok((part.with_sign(-1)?, part.with_sign(1)?)))?;
    let (withdrawn, added): (Vec<_>, Vec<_>) = signed.into_iter().unzip();
    coalesce(withdrawn.into_iter().chain(added).flatten().collect())
}

/// A delta, with the weights that remain of its rows.
struct Part {
    delta: Delta,
    weights: Vec<i64>,
    /// Of the columns that are quick to hash.
    hashes: Vec<u64>,
}

impl Part {
    fn new(delta: Delta) -> Self {
        let mut hashes = vec![0; delta.len()];
        for column in delta.batch.columns() {
            match (column.data_type(), column.data_type().primitive_width()) {
                (DataType::Utf8View, _) => {
                    // A short text is all in its view. Of a longer one that has the length and the first four bytes.
                    let views = column.as_string_view().views();
                    let rest = |view: u128| if view as u32 <= 12 { (view >> 64) as u64 } else { 0 };
                    mix(&mut hashes, column, |row| views[row] as u64 ^ rest(views[row]).rotate_left(8));
                }
                (_, Some(4)) => mix_values::<u32>(&mut hashes, column),
                (_, Some(8)) => mix_values::<u64>(&mut hashes, column),
                _ => {}
            }
        }
        Self {
            weights: delta.weights.as_ref().map_or_else(|| vec![1; delta.len()], |weights| weights.to_vec()),
            delta,
            hashes,
        }
    }

    fn with_sign(&self, sign: i64) -> Result<Option<Delta>> {
        let is_kept = BooleanBuffer::collect_bool(self.weights.len(), |row| self.weights[row].signum() == sign);
        let kept: Vec<i64> = is_kept.set_indices().map(|row| self.weights[row]).collect();
        if kept.is_empty() {
            return Ok(None);
        }
        let rows = Delta { weights: None, ..self.delta.clone() }.filter(&is_kept.into())?;
        Ok(Some(Delta { watermarks: rows.watermarks, ..Delta::weighted(rows.batch, kept) }))
    }
}

/// For each part, the rows that may equal one of the other sign. Most changes cancel none, which a Bloom filter for
/// each sign can tell.
fn suspects(parts: &[Part]) -> Vec<UInt32Array> {
    let words = (parts.iter().map(|part| part.hashes.len()).sum::<usize>() / 8).next_power_of_two();
    let place = |hash: u64| {
        ((hash >> 32) as usize & (words - 1), 1_u64 << (hash & 63) | 1 << (hash >> 6 & 63) | 1 << (hash >> 12 & 63))
    };
    let mut filters = vec![[0_u64; 2]; words];
    for part in parts {
        for (&hash, &weight) in part.hashes.iter().zip(&part.weights) {
            let (word, bits) = place(hash);
            filters[word][usize::from(weight < 0)] |= bits;
        }
    }
    let is_suspect = |hash: u64| {
        let (word, bits) = place(hash);
        filters[word][0] & filters[word][1] & bits == bits
    };
    let of = |hashes: &[u64]| {
        hashes.iter().zip(0..).filter(|(hash, _)| is_suspect(**hash)).map(|(_, row)| row).collect::<Vec<u32>>()
    };
    parts.iter().map(|part| of(&part.hashes).into()).collect()
}

fn mix_values<T: ArrowNativeType + Into<u64>>(hashes: &mut [u64], column: &ArrayRef) {
    let data = column.to_data();
    let values = data.buffer::<T>(0);
    mix(hashes, column, |row| values[row].into());
}

/// Adds a column to the hashes of its rows.
fn mix(hashes: &mut [u64], column: &ArrayRef, value: impl Fn(usize) -> u64) {
    let nulls = column.nulls();
    for (row, hash) in hashes.iter_mut().enumerate() {
        let value = if nulls.is_some_and(|nulls| nulls.is_null(row)) { 0 } else { value(row) };
        let product = u128::from(*hash ^ value ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        *hash = (product >> 64) as u64 ^ product as u64;
    }
}

/// For each row, the sum of the weights of all that equal it if it is the first of them, and otherwise zero.
fn sums(deltas: &[Delta]) -> Result<Vec<i64>> {
    let all = Delta::concat(deltas)?;
    let mut sums = vec![0; all.len()];
    if all.batch.num_columns() > 0 {
        let fields = all.batch.columns().iter().map(|column| SortField::new(column.data_type().clone())).collect();
        let rows = RowConverter::new(fields)?.convert_columns(all.batch.columns())?;
        let mut firsts = HashMap::with_capacity(all.len());
        rows.iter().enumerate().for_each(|(row, key)| sums[*firsts.entry(key).or_insert(row)] += all.weight(row));
    } else if let Some(first) = sums.first_mut() {
        *first = (0..all.len()).map(|row| all.weight(row)).sum();
    }
    Ok(sums)
}
