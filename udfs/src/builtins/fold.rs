//! `fold`: a running value defined by a SQL expression.
//!
//! A key's rows depend on each other, but keys do not. So a batch is evaluated in rounds: every key's first row at
//! once, then every key's second. With the busiest keys first, a round's `acc` is a prefix of the last round's result.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, concat, take};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::type_coercion::binary::type_union_coercion;
use datafusion::physical_expr::PhysicalExpr;

use super::number::scale;
use crate::slots::{Kernel, Slots, Table};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct Fold;

impl CallOperator for Fold {
    fn signature(&self) -> CallSignature {
        let description = "A running value of your own. acc starts as initial, and for each row becomes the expression \
                           over acc and the row's columns. Its type widens to hold both.";
        CallSignature::new("fold", description).per_row("initial").lambda("expression").columns(["fold"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let mut acc = arguments.data_type("initial")?;
        for _ in 0..8 {
            let (body, types) = arguments.lambda("expression", &acc)?;
            let fields = types.into_iter().enumerate().map(|(index, of)| Field::new(format!("c{index}"), of, true));
            let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
            let result = body.data_type(&schema)?;
            let Some(wider) = widen(&acc, &result) else {
                return plan_err!("fold starts with {acc} but its expression gives {result}; CAST one to the other");
            };
            if wider == acc {
                let converter = Arc::new(RowConverter::new(vec![SortField::new(acc.clone())])?);
                let folding = Folding { body, schema, converter, acc: acc.clone() };
                return Ok(Binding::new(move |_| Slots::new(folding.clone()))
                    .arguments([acc.clone()])
                    .columns([acc.clone()])
                    .state([("acc", acc), ("started", DataType::Boolean)]));
            }
            acc = wider;
        }
        plan_err!("the type of fold's expression grows with every row; CAST it, and the initial value, to one type")
    }
}

/// A type that holds both. Arithmetic adds digits to a decimal at every row, so a decimal takes the most at once, and
/// a product keeps the scale that it then has.
fn widen(acc: &DataType, result: &DataType) -> Option<DataType> {
    let result = if let DataType::Dictionary(_, values) = result { values } else { result };
    if acc == result || (matches!(acc, DataType::Decimal128(38, _)) && result.is_decimal() && scale(acc) > 0) {
        return Some(acc.clone());
    }
    Some(match type_union_coercion(acc, result)? {
        _ if acc.is_numeric() && result.is_floating() && !acc.is_floating() => DataType::Float64,
        DataType::Decimal128(_, scale) => DataType::Decimal128(38, scale),
        other => other,
    })
}

#[derive(Clone)]
struct Folding {
    body: Arc<dyn PhysicalExpr>,
    schema: SchemaRef,
    converter: Arc<RowConverter>,
    acc: DataType,
}

#[derive(Default)]
struct Accumulator {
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
