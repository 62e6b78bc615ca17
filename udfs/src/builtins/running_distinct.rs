//! `running_distinct`: counts each key's distinct values, exactly at first and then with HyperLogLog.
//!
//! The estimate is the historic inverse probability one (Cohen 2014, Ting 2014): whenever a register rises, it grows by
//! the inverse of the chance that a new value would have raised one. So it costs nothing to read and never falls.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::Result;

use super::hashing::hash_values;
use super::seen::Seen;
use crate::slots::{Kernel, Slots, Table};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
const HIGHEST_RANK: u8 = 49;
/// The most values that are counted exactly: what a hash set about as large as the registers holds.
const EXACT: usize = 1_500;

pub struct RunningDistinct;

impl CallOperator for RunningDistinct {
    fn signature(&self) -> CallSignature {
        let description =
            "How many distinct values x has had: exact up to 1,500, then estimated by HyperLogLog in 16 KB.";
        CallSignature::new("running_distinct", description).per_row("x").columns(["running_distinct"])
    }

    fn bind(&self, _: &Arguments<'_>) -> Result<Binding> {
        let state = Seen::state_fields("registers").into_iter().chain([("estimate", DataType::Float64)]);
        Ok(Binding::new(|_| Slots::new(Self)).columns([DataType::Int64]).state(state))
    }
}

#[derive(Default)]
pub struct Distinct {
    seen: Seen,
    estimate: f64,
    /// The sum of the registers' [`openness`]. Whole numbers keep it free of rounding.
    open: u64,
}

/// In proportion to the chance that a value which lands on a register of this rank raises it.
fn openness(rank: u8) -> u64 {
    (1 << HIGHEST_RANK) >> rank.min(HIGHEST_RANK)
}

/// Raises the hash's register if it can, and returns by how much its openness fell.
#[inline]
fn raise(registers: &mut [u8], hash: u64) -> u64 {
    let rank = ((hash << INDEX_BITS).leading_zeros() as u8 + 1).min(HIGHEST_RANK);
    let register = &mut registers[(hash >> (64 - INDEX_BITS)) as usize];
    if rank > *register { openness(std::mem::replace(register, rank)) - openness(rank) } else { 0 }
}

impl Distinct {
    fn new(seen: Seen, estimate: f64) -> Self {
        let open = match &seen {
            Seen::Sketched(registers) => registers.iter().map(|&rank| openness(rank)).sum(),
            Seen::Exact(_) => 0,
        };
        Self { seen, estimate, open }
    }

    #[inline]
    fn add(&mut self, hash: u64) {
        match &mut self.seen {
            Seen::Exact(hashes) => {
                self.estimate += f64::from(hashes.insert(hash));
                if hashes.len() > EXACT {
                    let mut registers = vec![0; REGISTERS];
                    for hash in hashes.iter() {
                        raise(&mut registers, hash);
                    }
                    *self = Self::new(Seen::Sketched(registers.into()), self.estimate);
                }
            }
            Seen::Sketched(registers) => {
                let closed = raise(registers, hash);
                if closed > 0 {
                    self.estimate += (openness(0) * REGISTERS as u64) as f64 / self.open as f64;
                    self.open -= closed;
                }
            }
        }
    }
}

impl Kernel for RunningDistinct {
    type Slot = Distinct;

    fn process(&self, table: &mut Table<Distinct>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let hashes = hash_values(&rows.arguments[0])?;
        let counts = rows.slots.iter().enumerate().map(|(row, &slot)| {
            table.look_further(rows.slots, row, |later, distinct| distinct.seen.prefetch(hashes.value(later)));
            table.update(self, slot, |distinct| {
                if hashes.is_valid(row) {
                    distinct.add(hashes.value(row));
                }
                (distinct.estimate + 0.5) as i64
            })
        });
        Ok(vec![Arc::new(Int64Array::from(counts.collect::<Vec<_>>()))])
    }

    fn save(&self, slots: &[&Distinct]) -> Result<Vec<ArrayRef>> {
        let mut columns = Seen::save(slots.iter().map(|slot| &slot.seen));
        columns.push(Arc::new(Float64Array::from_iter_values(slots.iter().map(|slot| slot.estimate))));
        Ok(columns)
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<Distinct>> {
        let parts = Seen::load(columns, REGISTERS)?.into_iter().zip(columns[2].as_primitive::<Float64Type>().values());
        Ok(parts.map(|(seen, &estimate)| Distinct::new(seen, estimate)).collect())
    }

    fn heap_bytes(slot: &Distinct) -> usize {
        slot.seen.heap_bytes()
    }
}
