//! `seen_before`: whether a key has had a value already, exactly at first and then with a Bloom filter.

use std::f64::consts::LN_2;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType;
use datafusion::common::Result;

use super::hashing::hash_values;
use super::seen::Seen;
use crate::slots::{Kernel, Slots, Table};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

const LARGEST_FILTER: f64 = (1u64 << 30) as f64;

pub struct SeenBefore;

impl CallOperator for SeenBefore {
    fn signature(&self) -> CallSignature {
        let description = "Whether x has come before, by a Bloom filter. It never misses a repeat, and takes a new value \
                           for one with a chance of about error once capacity distinct values have come. False for NULL.";
        CallSignature::new("seen_before", description)
            .per_row("x")
            .optional("capacity", 1_000_000i64)
            .optional("error", 0.01)
            .columns(["seen_before"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let (capacity, error) = (arguments.integer("capacity")?, arguments.float("error")?);
        if capacity < 1 {
            return Err(arguments.must_be("capacity", format_args!("at least 1, not {capacity}")));
        }
        if !(error > 0.0 && error < 1.0) {
            return Err(arguments.must_be("error", format_args!("above 0 and below 1, not {error}")));
        }
        // The size that reaches `error` with a whole number of probes, in whole cache lines.
        let probes = (-error.ln() / LN_2).round().clamp(1.0, 32.0);
        let bits = -probes * capacity as f64 / (-error.powf(1.0 / probes)).ln_1p();
        let bytes = (bits / 512.0).ceil() * 64.0;
        if bytes > LARGEST_FILTER {
            return Err(
                arguments.must_be("capacity", "lower, or error higher: each key's filter would take over 1 GiB")
            );
        }
        let filter = Filter { bytes: bytes as usize, probes: probes as u32 };
        Ok(Binding::new(move |_| Slots::new(filter)).columns([DataType::Boolean]).state(Seen::state_fields("filter")))
    }
}

#[derive(Clone, Copy)]
struct Filter {
    bytes: usize,
    probes: u32,
}

impl Filter {
    /// Adds a hash, and says whether it seemed to be there.
    #[inline]
    fn add(&self, seen: &mut Seen, hash: u64) -> bool {
        match seen {
            Seen::Exact(hashes) => {
                let repeated = !hashes.insert(hash);
                if hashes.len() * Seen::BYTES_PER_HASH > self.bytes {
                    let mut bits = vec![0; self.bytes];
                    for hash in hashes.iter() {
                        self.set_bits(&mut bits, hash);
                    }
                    *seen = Seen::Sketched(bits.into());
                }
                repeated
            }
            Seen::Sketched(bits) => self.set_bits(bits, hash),
        }
    }

    #[inline]
    fn set_bits(&self, bits: &mut [u8], mut hash: u64) -> bool {
        let mut all_set = true;
        for _ in 0..self.probes {
            let bit = ((u128::from(hash) * (self.bytes as u128 * 8)) >> 64) as usize;
            let (byte, mask) = (&mut bits[bit / 8], 1 << (bit % 8));
            all_set &= *byte & mask != 0;
            *byte |= mask;
            hash = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
        }
        all_set
    }
}

impl Kernel for Filter {
    type Slot = Seen;

    fn process(&self, table: &mut Table<Seen>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let hashes = hash_values(&rows.arguments[0])?;
        let repeats = BooleanBuffer::collect_bool(hashes.len(), |row| {
            table.look_further(rows.slots, row, |later, seen| seen.prefetch(hashes.value(later)));
            hashes.is_valid(row) && table.update(self, rows.slots[row], |seen| self.add(seen, hashes.value(row)))
        });
        Ok(vec![Arc::new(BooleanArray::new(repeats, None))])
    }

    fn save(&self, slots: &[&Seen]) -> Result<Vec<ArrayRef>> {
        Ok(Seen::save(slots.iter().copied()))
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<Seen>> {
        Seen::load(columns, self.bytes)
    }

    fn heap_bytes(seen: &Seen) -> usize {
        seen.heap_bytes()
    }
}
