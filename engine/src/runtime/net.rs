//! Leaves out the changes that cancel within a step.

use arrow::array::UInt32Array;
use arrow::row::{RowConverter, SortField};
use hashbrown::HashMap;

use super::{Charge, Emit, bytes_of, rows_in};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;

/// The changes of the step so far.
pub struct NetChanges {
    deltas: Vec<Delta>,
    rows: usize,
    /// A step whose net changes are more than this hands them on in parts.
    most: usize,
    /// What it holds, where it keeps all.
    kept: Option<Charge>,
}

impl NetChanges {
    pub fn new(most: usize) -> Self {
        Self { deltas: Vec::new(), rows: 0, most, kept: None }
    }

    /// Hands nothing on before it is flushed.
    pub fn keeping_all(charge: Charge) -> Self {
        Self { kept: Some(charge), ..Self::new(BATCH_ROWS) }
    }

    pub fn add(&mut self, delta: Delta, emit: &mut Emit<'_>) -> Result<()> {
        self.kept.iter_mut().try_for_each(|kept| kept.grow(bytes_of(&delta)))?;
        self.rows += delta.len();
        self.deltas.push(delta);
        if self.rows / 2 > self.most {
            self.deltas = net(std::mem::take(&mut self.deltas))?;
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
        net(std::mem::take(&mut self.deltas))?.into_iter().try_for_each(emit)
    }
}

/// What the changes add up to, withdrawals first: what they withdraw on balance was there before them.
fn net(deltas: Vec<Delta>) -> Result<Vec<Delta>> {
    if !deltas.iter().flat_map(|delta| &delta.weights).flatten().any(|&weight| weight < 0) {
        return Ok(deltas);
    }
    let all = Delta::concat(&deltas)?;
    drop(deltas);
    // Each distinct row's sum stands at its first occurrence.
    let mut sums = vec![0; all.len()];
    if all.batch.num_columns() == 0 {
        sums[0] = (0..all.len()).map(|row| all.weight(row)).sum();
    } else {
        let fields = all.batch.columns().iter().map(|column| SortField::new(column.data_type().clone())).collect();
        let rows = RowConverter::new(fields)?.convert_columns(all.batch.columns())?;
        let mut firsts = HashMap::with_capacity(all.len());
        rows.iter().enumerate().for_each(|(row, key)| sums[*firsts.entry(key).or_insert(row)] += all.weight(row));
    }
    let sums = &sums;
    let with_sign = |sign: i64| (0..all.len() as u32).filter(move |&row| sums[row as usize].signum() == sign);
    let kept: Vec<u32> = with_sign(-1).chain(with_sign(1)).collect();
    let delta = |rows: &[u32]| {
        let taken = all.take(&UInt32Array::from(rows.to_vec()))?;
        let weights = rows.iter().map(|&row| sums[row as usize]).collect();
        Ok(Delta { watermarks: taken.watermarks, ..Delta::weighted(taken.batch, weights) })
    };
    kept.chunks(BATCH_ROWS).map(delta).collect()
}
