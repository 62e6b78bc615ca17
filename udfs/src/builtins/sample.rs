//! `sample`: keeps a repeatable fraction of the rows.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::Result;

use super::hashing::{hash_pair, hash_values};
use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct Sample;

impl CallOperator for Sample {
    fn signature(&self) -> CallSignature {
        let description = "Keeps each row with the chance fraction. The seed, the key and the row's number within its \
                           key decide, so every run keeps the same rows.";
        CallSignature::new("sample", description).constant("fraction").optional("seed", 0i64)
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let (fraction, seed) = (arguments.float("fraction")?, arguments.integer("seed")? as u64);
        if !(0.0..=1.0).contains(&fraction) {
            return Err(arguments.must_be("fraction", format_args!("between 0 and 1, not {fraction}")));
        }
        let threshold = (fraction * 2f64.powi(64)) as u128;
        Ok(Binding::new(move |_| Slots::new(Lottery { threshold, seed })).emits().state([("rows", DataType::UInt64)]))
    }
}

struct Lottery {
    threshold: u128,
    seed: u64,
}

impl Kernel for Lottery {
    type Slot = u64;

    fn process(&self, table: &mut Table<u64>, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        // Without the key, every key would keep the same positions: all of their first rows, or none.
        let mut seeds = vec![self.seed; rows.slots.len()];
        for key in rows.keys {
            let (_, hashes, nulls) = hash_values(key)?.into_parts();
            for (row, (seed, &hash)) in seeds.iter_mut().zip(&hashes).enumerate() {
                *seed = hash_pair(*seed, if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) { hash } else { 0 });
            }
        }
        emitter.emit_where(seeds.len(), |row| {
            let seen = &mut table.slots[rows.slots[row] as usize];
            *seen += 1;
            u128::from(hash_pair(seeds[row], *seen - 1)) < self.threshold
        });
        Ok(vec![])
    }

    saved_as_record!();
}
