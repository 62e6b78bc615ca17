//! Folds with any expression over any type, by evaluating it on many keys at once.
//!
//! A key's rows depend on each other, but keys do not. So a batch is evaluated in rounds: every key's first row at
//! once, then every key's second. With the busiest keys first, a round's `acc` is a prefix of the last round's result.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, concat, take};
use arrow::datatypes::{DataType, SchemaRef};
use arrow::row::RowConverter;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExpr;

use crate::slots::{Kernel, Table};
use crate::{Emitter, Rows};

#[derive(Clone)]
pub struct Folding {
    pub body: Arc<dyn PhysicalExpr>,
    pub schema: SchemaRef,
    pub converter: Arc<RowConverter>,
    pub acc: DataType,
}

#[derive(Default)]
pub struct Accumulator {
    /// The value in Arrow's row format, which holds any type. Empty before the key's first row.
    encoded: Vec<u8>,
    /// One more than the key's index among those of the batch in hand; otherwise zero.
    in_batch: u32,
}

/// A key of the batch in hand.
struct Key {
    slot: u32,
    first_row: u32,
    rows: usize,
}

/// The order in which a batch is evaluated.
struct Rounds {
    /// The keys, busiest first.
    keys: Vec<Key>,
    /// Where each round starts in the order, and the last ends.
    starts: Vec<usize>,
    /// Each row's place in the order.
    places: Vec<u32>,
}

impl Rounds {
    fn plan(table: &mut Table<Accumulator>, slots: &[u32]) -> Self {
        let (mut keys, mut starts) = (Vec::<Key>::new(), vec![0]);
        let mut places = Vec::with_capacity(slots.len());
        for (row, &slot) in slots.iter().enumerate() {
            table.look_ahead(slots, row);
            let in_batch = &mut table.slots[slot as usize].in_batch;
            if *in_batch == 0 {
                keys.push(Key { slot, first_row: row as u32, rows: 0 });
                *in_batch = keys.len() as u32;
            }
            let round = &mut keys[*in_batch as usize - 1].rows;
            places.push(*round as u32);
            *round += 1;
            starts.resize(starts.len().max(*round + 1), 0);
            starts[*round] += 1;
        }
        (1..starts.len()).for_each(|round| starts[round] += starts[round - 1]);
        keys.sort_unstable_by_key(|key| Reverse(key.rows));
        keys.iter().zip(0..).for_each(|(key, rank)| table.slots[key.slot as usize].in_batch = rank);
        for (place, &slot) in places.iter_mut().zip(slots) {
            *place = starts[*place as usize] as u32 + table.slots[slot as usize].in_batch;
        }
        keys.iter().for_each(|key| table.slots[key.slot as usize].in_batch = 0);
        Self { keys, starts, places }
    }
}

impl Folding {
    /// Decodes accumulators; one that has not started takes the next value of `fresh`.
    fn decode<'a>(&self, slots: impl Iterator<Item = &'a Accumulator>, fresh: ArrayRef) -> Result<ArrayRef> {
        let (fresh, parser) = (self.converter.convert_columns(&[fresh])?, self.converter.parser());
        let mut fresh = fresh.iter();
        let rows = slots
            .filter_map(|slot| if slot.encoded.is_empty() { fresh.next() } else { Some(parser.parse(&slot.encoded)) });
        self.conform(self.converter.convert_rows(rows)?.remove(0))
    }

    fn conform(&self, values: ArrayRef) -> Result<ArrayRef> {
        if *values.data_type() == self.acc {
            return Ok(values);
        }
        Ok(cast_with_options(&values, &self.acc, &CastOptions { safe: false, ..Default::default() })?)
    }
}

impl Kernel for Folding {
    type Slot = Accumulator;

    fn process(&self, table: &mut Table<Accumulator>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        if rows.slots.is_empty() {
            return Ok(vec![rows.arguments[0].clone()]);
        }
        let Rounds { keys, starts, places } = Rounds::plan(table, rows.slots);
        let mut order = vec![0; places.len()];
        places.iter().zip(0..).for_each(|(&place, row)| order[place as usize] = row);
        let order = UInt32Array::from(order);
        let columns =
            rows.arguments[1..].iter().map(|column| take(column, &order, None)).collect::<Result<Vec<_>, _>>()?;

        let state = |key: &Key| &table.slots[key.slot as usize];
        let starting = keys.iter().filter(|key| state(key).encoded.is_empty()).map(|key| key.first_row);
        let initial = take(&rows.arguments[0], &UInt32Array::from_iter_values(starting), None)?;
        let mut acc = self.decode(keys.iter().map(state), initial)?;
        let mut results = Vec::with_capacity(starts.len());
        for round in starts.windows(2) {
            let length = round[1] - round[0];
            let inputs = columns.iter().map(|column| column.slice(round[0], length)).chain([acc.slice(0, length)]);
            let batch = RecordBatch::try_new(self.schema.clone(), inputs.collect())?;
            acc = self.conform(self.body.evaluate(&batch)?.into_array(length)?)?;
            results.push(acc.clone());
        }
        let results = concat(&results.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;

        let last = keys.iter().enumerate().map(|(rank, key)| (starts[key.rows - 1] + rank) as u32);
        let last = self.converter.convert_columns(&[take(&results, &UInt32Array::from_iter_values(last), None)?])?;
        for (key, encoded) in keys.iter().zip(&last) {
            table.update(self, key.slot, |slot| encoded.data().clone_into(&mut slot.encoded));
        }
        Ok(vec![take(&results, &UInt32Array::from(places), None)?])
    }

    fn save(&self, slots: &[&Accumulator]) -> Result<Vec<ArrayRef>> {
        let started: Vec<bool> = slots.iter().map(|slot| !slot.encoded.is_empty()).collect();
        let fresh = new_null_array(&self.acc, started.iter().filter(|started| !**started).count());
        Ok(vec![self.decode(slots.iter().copied(), fresh)?, Arc::new(BooleanArray::from(started))])
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<Accumulator>> {
        let encoded = self.converter.convert_columns(&columns[..1])?;
        let slots = encoded.iter().zip(columns[1].as_boolean().values()).map(|(encoded, started)| Accumulator {
            encoded: if started { encoded.data().to_vec() } else { vec![] },
            in_batch: 0,
        });
        Ok(slots.collect())
    }

    fn heap_bytes(slot: &Accumulator) -> usize {
        slot.encoded.capacity()
    }
}
