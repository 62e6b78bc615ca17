//! `running_stats`: the sum, average, extremes, count and spread of each key's values so far.

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::common::Result;

use super::number::{Number, NumberTypes, array_of, null_below, null_where_zero, scale, with_number};
use super::totals::{Needed, Overflow, Summary, SummaryColumns, blocks};
use crate::slots::{Kernel, Slots, Table};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct RunningStats;

impl CallOperator for RunningStats {
    fn signature(&self) -> CallSignature {
        let description = "The sum, average, minimum, maximum, count and sample standard deviation of x so far. \
                           With exclude_current, those from before the row.";
        CallSignature::new("running_stats", description).per_row("x").optional("exclude_current", false).columns([
            "running_sum",
            "running_avg",
            "running_min",
            "running_max",
            "running_count",
            "running_stddev",
        ])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let (types, exclude_current) = (NumberTypes::of(arguments, "x")?, arguments.boolean("exclude_current")?);
        let kept = types.clone();
        let binding = with_number!(types, N => Binding::new(move |needed| {
            Slots::new(Statistics::<N> { types: kept.clone(), exclude_current, needed: needed.into(), number: PhantomData })
        }).columns(SummaryColumns::<N>::column_types(&types).into_iter().chain([DataType::Float64])));
        Ok(binding.arguments([types.input.clone()]).state([
            ("sum", types.total),
            ("min", types.input.clone()),
            ("max", types.input),
            ("count", DataType::Int64),
            ("mean", DataType::Float64),
            ("squared_deviations", DataType::Float64),
        ]))
    }
}

struct Statistics<N> {
    types: NumberTypes,
    exclude_current: bool,
    needed: Vec<bool>,
    number: PhantomData<N>,
}

/// Aligned so that a row touches one cache line.
#[repr(align(64))]
struct Moments<N: Number> {
    summary: Summary<N>,
    count: i64,
    /// Welford's mean and sum of squared deviations. A decimal's are in units of its last digit.
    mean: f64,
    squares: f64,
}

impl<N: Number> Default for Moments<N> {
    fn default() -> Self {
        Self { summary: Summary::default(), count: 0, mean: 0.0, squares: 0.0 }
    }
}

impl<N: Number> Moments<N> {
    #[inline(always)]
    fn with(&self, value: N::Native) -> Result<Self, Overflow> {
        let (summary, count) = (self.summary.with(value)?, self.count + 1);
        let value = N::to_float(N::widen(value));
        let deviation = value - self.mean;
        let mean = self.mean + deviation / count as f64;
        Ok(Self { summary, count, mean, squares: self.squares + deviation * (value - mean) })
    }
}

impl<N: Number> Kernel for Statistics<N> {
    type Slot = Moments<N>;

    fn process(&self, table: &mut Table<Moments<N>>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let mut summaries = SummaryColumns::<N>::new(&self.types, &self.needed, rows.slots.len());
        let mut deviations = Needed::new(self.needed[5], rows.slots.len());
        let unit = 10f64.powi(-i32::from(scale(&self.types.given)));
        let work = |row: usize, value| {
            table.look_ahead(rows.slots, row);
            let moments = &mut table.slots[rows.slots[row] as usize];
            let mut shown = (moments.summary, moments.count, moments.squares);
            if let Some(value) = value {
                let next = moments.with(value)?;
                if !self.exclude_current {
                    shown = (next.summary, next.count, next.squares);
                }
                *moments = next;
            }
            Ok(shown)
        };
        blocks(rows.arguments[0].as_primitive::<N>(), work, |block| {
            summaries.extend(block);
            let spreads = block.extras().iter().zip(block.counts());
            deviations.extend(spreads.map(|(squares, count)| (squares / (count - 1) as f64).sqrt() * unit));
            Ok(())
        })?;
        let mut columns = Vec::from(summaries.finish()?);
        let counts = columns[4].as_primitive::<Int64Type>().values();
        let deviations =
            deviations.finish(|values| Ok(Arc::new(Float64Array::new(values.into(), null_below(counts, 2)))))?;
        columns.push(deviations);
        Ok(columns)
    }

    fn save(&self, slots: &[&Moments<N>]) -> Result<Vec<ArrayRef>> {
        let counts: Vec<i64> = slots.iter().map(|slot| slot.count).collect();
        let (nulls, types) = (null_where_zero(&counts), &self.types);
        Ok(vec![
            array_of::<N::Total>(slots.iter().map(|slot| slot.summary.total).collect(), None, &types.total)?,
            array_of::<N>(slots.iter().map(|slot| slot.summary.min).collect(), nulls.clone(), &types.input)?,
            array_of::<N>(slots.iter().map(|slot| slot.summary.max).collect(), nulls, &types.input)?,
            Arc::new(Int64Array::from(counts)),
            Arc::new(Float64Array::from_iter_values(slots.iter().map(|slot| slot.mean))),
            Arc::new(Float64Array::from_iter_values(slots.iter().map(|slot| slot.squares))),
        ])
    }

    fn load(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<Moments<N>>> {
        let (totals, counts) = (columns[0].as_primitive::<N::Total>(), columns[3].as_primitive::<Int64Type>());
        let (mins, maxes) = (columns[1].as_primitive::<N>(), columns[2].as_primitive::<N>());
        let (means, squares) = (columns[4].as_primitive::<Float64Type>(), columns[5].as_primitive::<Float64Type>());
        let moments = (0..rows).map(|row| match counts.value(row) {
            0 => Moments::default(),
            count => {
                let summary = Summary { total: totals.value(row), min: mins.value(row), max: maxes.value(row) };
                Moments { summary, count, mean: means.value(row), squares: squares.value(row) }
            }
        });
        Ok(moments.collect())
    }
}
