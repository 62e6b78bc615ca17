//! Runs a call as an engine would.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, UInt32Array};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, Float64Type, TimeUnit};
use datafusion::common::{Result, ScalarValue};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tailrace_udfs::host::{Argument, ArgumentValue, BoundCall, Instance};
use tailrace_udfs::{Registry, Rows};

pub fn constant(name: &str, value: impl Into<ScalarValue>) -> Argument<'static> {
    Argument::new(Some(name), ArgumentValue::Constant(value.into()))
}

pub fn column(data_type: &DataType) -> Argument<'static> {
    Argument::new(None, ArgumentValue::Column(data_type.clone()))
}

pub fn bind(name: &str, arguments: &[Argument<'_>]) -> Result<BoundCall> {
    Registry::default().bind(name, arguments, Some(TimeUnit::Millisecond))
}

pub fn integers(values: impl IntoIterator<Item = impl Into<Option<i64>>>) -> ArrayRef {
    Arc::new(values.into_iter().map(Into::into).collect::<Int64Array>())
}

pub fn floats(values: impl IntoIterator<Item = impl Into<Option<f64>>>) -> ArrayRef {
    Arc::new(values.into_iter().map(Into::into).collect::<Float64Array>())
}

pub fn as_floats(column: &ArrayRef) -> Vec<Option<f64>> {
    cast(column, &DataType::Float64).unwrap().as_primitive::<Float64Type>().iter().collect()
}

pub fn as_text(column: &ArrayRef) -> Vec<String> {
    (0..column.len()).map(|row| arrow::util::display::array_value_to_string(column, row).unwrap()).collect()
}

#[track_caller]
pub fn assert_close(column: &ArrayRef, expected: impl IntoIterator<Item = Option<f64>>) {
    let (actual, expected) = (as_floats(column), Vec::from_iter(expected));
    assert_eq!(actual.len(), expected.len());
    for (row, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        let close = actual.zip(expected).is_some_and(|(a, b)| (a - b).abs() <= 1e-9 * b.abs().max(1.0));
        assert!(close || actual == expected, "row {row}: {actual:?} is not {expected:?}");
    }
}

/// Rows of a few keys. A row's event time is its position, in milliseconds.
pub struct Input {
    pub slots: Vec<u32>,
    pub values: Vec<Option<i64>>,
}

impl Input {
    pub fn random(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let slots = (0..300).map(|_| random.random_range(0..5).min(random.random_range(0..9))).collect();
        Self {
            slots,
            values: (0..300).map(|_| random.random_bool(0.8).then(|| random.random_range(-50..50))).collect(),
        }
    }

    /// For each row, the values of its key up to it, or up to just before it.
    pub fn histories(&self, with_own: bool) -> Vec<Vec<f64>> {
        let history = |row: usize| {
            let earlier = (0..row + usize::from(with_own)).filter(|&other| self.slots[other] == self.slots[row]);
            earlier.filter_map(|other| Some(self.values[other]? as f64)).collect()
        };
        (0..self.slots.len()).map(history).collect()
    }
}

/// The call's columns, and last the input row of each output row. It is run twice, once whole and once in random
/// batches with the state saved and loaded between some, and both must agree to the bit.
pub fn run(call: &BoundCall, slots: &[u32], arguments: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    let arguments = arguments.iter().zip(call.inputs()).map(|(column, input)| cast(column, &input.data_type));
    let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
    let whole = run_in_batches(call, slots, &arguments, || (slots.len(), false))?;
    let mut random = StdRng::seed_from_u64(1);
    let cut =
        run_in_batches(call, slots, &arguments, || (random.random_range(0..slots.len() / 10 + 3), random.random()))?;
    assert_eq!(whole, cut);
    Ok(whole)
}

fn run_in_batches(
    call: &BoundCall,
    slots: &[u32],
    arguments: &[ArrayRef],
    mut next: impl FnMut() -> (usize, bool),
) -> Result<Vec<ArrayRef>> {
    let all: Vec<u32> = (0..=slots.iter().copied().max().unwrap_or(0)).collect();
    let fresh = || -> Result<Instance> {
        let mut instance = call.instance(&Vec::from_iter(0..call.columns().len()))?;
        instance.grow(all.len())?;
        Ok(instance)
    };
    let (mut instance, mut parts, mut start) = (fresh()?, Vec::new(), 0);
    while start < slots.len() {
        let (rows, reload) = next();
        let rows = rows.min(slots.len() - start);
        let arguments: Vec<_> = arguments.iter().map(|column| column.slice(start, rows)).collect();
        let (slots, times) = (&slots[start..start + rows], (start as i64..).take(rows).collect());
        let keys = [integers(slots.iter().map(|&slot| i64::from(slot)))];
        let output = instance.process(&Rows::new(slots, &arguments, &keys, &times), &[])?;
        let sources = output.rows.unwrap_or_else(|| (0..rows as u32).collect());
        let sources = UInt32Array::from_iter_values(sources.into_iter().map(|row| row + start as u32));
        parts.push([output.columns, vec![Arc::new(sources)]].concat());
        if reload {
            let (saved, held) = (instance.save(&all)?, instance.bytes());
            instance.reset(&all)?;
            assert!(instance.bytes() <= held);
            assert_eq!((instance.bytes(), instance.save(&all)?), (fresh()?.bytes(), fresh()?.save(&all)?));
            instance.load(&all, &saved)?;
        }
        start += rows;
    }
    let column = |index: usize| Ok(concat(&parts.iter().map(|part| part[index].as_ref()).collect::<Vec<_>>())?);
    (0..=call.columns().len()).map(column).collect()
}

/// Runs an operator whose one per-row argument is `values`.
pub fn run_over(name: &str, constants: Vec<Argument<'_>>, slots: &[u32], values: ArrayRef) -> Result<Vec<ArrayRef>> {
    let arguments: Vec<_> = [column(values.data_type())].into_iter().chain(constants).collect();
    run(&bind(name, &arguments)?, slots, &[values])
}
