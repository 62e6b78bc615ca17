//! Sums, averages and extremes: the running state, and the output columns that several built-ins share.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, AsArray, Int64Array, NullArray, PrimitiveArray};
use arrow::datatypes::{ArrowNativeType, DataType, Decimal128Type, Decimal256Type, Float64Type, Int64Type};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

use super::number::{Native, Number, NumberTypes, Total, array_of, as_given, null_where_zero, scale, with_number};
use crate::slots::{Kernel, Slots, Table};
use crate::{Arguments, Binding, Emitter, Rows};

#[inline(always)]
pub fn add<N: Number>(left: Total<N>, right: Total<N>) -> Result<Total<N>, Overflow> {
    if N::MAY_OVERFLOW { left.add_checked(right).map_err(|_| Overflow) } else { Ok(left.add_wrapping(right)) }
}

/// A sum of decimals that left its range. It has no size, so that loops which return it stay tight.
pub struct Overflow;

impl From<Overflow> for DataFusionError {
    fn from(_: Overflow) -> Self {
        overflow("its decimal type")
    }
}

fn overflow(data_type: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!("overflow: the sum does not fit {data_type}; CAST the argument to DOUBLE or a wider DECIMAL")
}

/// The sum and extremes of some values. The default is that of none.
pub struct Summary<N: Number> {
    pub total: Total<N>,
    pub min: N::Native,
    pub max: N::Native,
}

impl<N: Number> Clone for Summary<N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<N: Number> Copy for Summary<N> {}

impl<N: Number> Default for Summary<N> {
    fn default() -> Self {
        Self { total: Default::default(), min: Native::<N>::MAX_TOTAL_ORDER, max: Native::<N>::MIN_TOTAL_ORDER }
    }
}

impl<N: Number> Summary<N> {
    #[inline(always)]
    pub fn with(self, value: N::Native) -> Result<Self, Overflow> {
        self.merge(Self { total: N::widen(value), min: value, max: value })
    }

    #[inline(always)]
    pub fn merge(self, other: Self) -> Result<Self, Overflow> {
        Ok(Self {
            total: add::<N>(self.total, other.total)?,
            min: select_unpredictable(other.min.is_lt(self.min), other.min, self.min),
            max: select_unpredictable(other.max.is_gt(self.max), other.max, self.max),
        })
    }
}

const BLOCK: usize = 128;

/// What some rows show, in few enough bytes for the first-level cache.
///
/// Each part has its own array. Whole summaries would be copied in wider pieces than they were just written in, for
/// which the processor must wait.
pub struct Block<N: Number> {
    rows: usize,
    totals: [Total<N>; BLOCK],
    mins: [N::Native; BLOCK],
    maxes: [N::Native; BLOCK],
    counts: [i64; BLOCK],
    extras: [f64; BLOCK],
}

impl<N: Number> Block<N> {
    pub fn counts(&self) -> &[i64] {
        &self.counts[..self.rows]
    }

    pub fn extras(&self) -> &[f64] {
        &self.extras[..self.rows]
    }
}

/// Has `work` give each row's summary, count and one more number from its value, and hands those to `take` in blocks.
/// The loop that waits for the keys' states then does little else, and the others are tight.
#[inline(always)]
pub fn blocks<N: Number>(
    values: &PrimitiveArray<N>,
    mut work: impl FnMut(usize, Option<N::Native>) -> Result<(Summary<N>, i64, f64), Overflow>,
    mut take: impl FnMut(&Block<N>) -> Result<()>,
) -> Result<()> {
    let (totals, mins) = ([Total::<N>::ZERO; BLOCK], [N::Native::ZERO; BLOCK]);
    let mut block = Block { rows: 0, totals, mins, maxes: mins, counts: [0; BLOCK], extras: [0.0; BLOCK] };
    let nulls = values.nulls();
    for (first, values) in (0..).step_by(BLOCK).zip(values.values().chunks(BLOCK)) {
        for (at, &value) in (0..BLOCK).zip(values) {
            let value = nulls.is_none_or(|nulls| nulls.is_valid(first + at)).then_some(value);
            let (Summary { total, min, max }, count, extra) = work(first + at, value)?;
            (block.totals[at], block.mins[at], block.maxes[at]) = (total, min, max);
            (block.counts[at], block.extras[at]) = (count, extra);
        }
        block.rows = values.len();
        take(&block)?;
    }
    Ok(())
}

/// The values of a column, collected only if the query needs it.
pub struct Needed<T>(Option<Vec<T>>);

impl<T> Needed<T> {
    pub fn new(needed: bool, rows: usize) -> Self {
        Self(needed.then(|| Vec::with_capacity(rows)))
    }

    #[inline(always)]
    pub fn extend(&mut self, more: impl Iterator<Item = T>) {
        if let Some(values) = &mut self.0 {
            values.extend(more);
        }
    }

    pub fn finish(self, array: impl FnOnce(Vec<T>) -> Result<ArrayRef>) -> Result<ArrayRef> {
        self.0.map_or_else(|| Ok(Arc::new(NullArray::new(0)) as _), array)
    }
}

/// Collects the sum, average, minimum, maximum and count of each row.
pub struct SummaryColumns<'a, N: Number> {
    types: &'a NumberTypes,
    sums: Needed<N::Native>,
    overflowed: bool,
    float_averages: Needed<f64>,
    /// The totals behind an average of decimals or durations.
    exact_averages: Needed<Total<N>>,
    mins: Needed<N::Native>,
    maxes: Needed<N::Native>,
    counts: Vec<i64>,
}

impl<'a, N: Number> SummaryColumns<'a, N> {
    /// `needed` is in the order of [`finish`](Self::finish).
    pub fn new(types: &'a NumberTypes, needed: &[bool], rows: usize) -> Self {
        let float = types.avg == DataType::Float64;
        Self {
            types,
            sums: Needed::new(needed[0], rows),
            overflowed: false,
            float_averages: Needed::new(needed[1] && float, rows),
            exact_averages: Needed::new(needed[1] && !float, rows),
            mins: Needed::new(needed[2], rows),
            maxes: Needed::new(needed[3], rows),
            counts: Vec::with_capacity(rows),
        }
    }

    pub fn column_types(types: &NumberTypes) -> [DataType; 5] {
        [types.sum.clone(), types.avg.clone(), types.given.clone(), types.given.clone(), DataType::Int64]
    }

    #[inline(always)]
    pub fn extend(&mut self, block: &Block<N>) {
        let (totals, counts, mut overflowed) = (&block.totals[..block.rows], block.counts(), false);
        self.sums.extend(totals.iter().map(|&total| {
            let sum = N::narrow(total);
            overflowed |= sum.is_none();
            sum.unwrap_or_default()
        }));
        self.overflowed |= overflowed;
        self.float_averages.extend(totals.iter().zip(counts).map(|(&total, &count)| N::to_float(total) / count as f64));
        self.exact_averages.extend(totals.iter().copied());
        self.mins.extend(block.mins[..block.rows].iter().copied());
        self.maxes.extend(block.maxes[..block.rows].iter().copied());
        self.counts.extend_from_slice(counts);
    }

    pub fn finish(self) -> Result<[ArrayRef; 5]> {
        let (types, nulls) = (self.types, null_where_zero(&self.counts));
        if self.overflowed {
            return Err(overflow(&types.sum));
        }
        let checked = |values, to| fitting(array_of::<N>(values, nulls.clone(), to)).ok_or_else(|| overflow(to));
        let averages = if types.avg == DataType::Float64 {
            self.float_averages.finish(|values| array_of::<Float64Type>(values, nulls.clone(), &types.avg))?
        } else {
            let shift = Total::<N>::usize_as(10).pow_wrapping((scale(&types.avg) - scale(&types.given)).max(0) as u32);
            self.exact_averages.finish(|totals| {
                let values =
                    totals.into_iter().zip(&self.counts).map(|(total, &count)| divide::<N>(total, count, shift));
                checked(values.collect::<Option<_>>().ok_or_else(|| overflow(&types.avg))?, &types.avg)
            })?
        };
        Ok([
            self.sums.finish(|values| checked(values, &types.sum))?,
            averages,
            self.mins.finish(|values| as_given::<N>(values, nulls.clone(), &types.given))?,
            self.maxes.finish(|values| as_given::<N>(values, nulls.clone(), &types.given))?,
            Arc::new(Int64Array::from(self.counts)),
        ])
    }
}

/// `total * shift / count`, cut toward zero as `AVG` is, without forming a product that may not fit.
fn divide<N: Number>(total: Total<N>, count: i64, shift: Total<N>) -> Option<N::Native> {
    let count = Total::<N>::usize_as(count.max(1) as usize);
    let fraction = total.mod_wrapping(count).mul_wrapping(shift).div_wrapping(count);
    N::narrow(total.div_wrapping(count).mul_checked(shift).ok()?.add_checked(fraction).ok()?)
}

/// The array, if it was made and its decimals keep within their precision.
fn fitting(array: Result<ArrayRef>) -> Option<ArrayRef> {
    array.ok().filter(|array| match *array.data_type() {
        DataType::Decimal128(digits, _) => {
            array.as_primitive::<Decimal128Type>().validate_decimal_precision(digits).is_ok()
        }
        DataType::Decimal256(digits, _) => {
            array.as_primitive::<Decimal256Type>().validate_decimal_precision(digits).is_ok()
        }
        _ => true,
    })
}

/// Which column of a running total an operator shows, as a position in [`SummaryColumns::finish`].
#[derive(Clone, Copy)]
pub enum Shown {
    Sum = 0,
    Avg = 1,
}

/// Binds `running_sum` or `running_avg`.
pub fn running_total(arguments: &Arguments<'_>, shown: Shown) -> Result<Binding> {
    let types = NumberTypes::of(arguments, "x")?;
    let kept = types.clone();
    let binding = with_number!(types, N => Binding::new(move |needed| {
        let needed = std::array::from_fn(|column| needed[0] && column == shown as usize);
        Slots::new(RunningTotal::<N> { types: kept.clone(), shown, needed, number: Default::default() })
    }).columns([SummaryColumns::<N>::column_types(&types)[shown as usize].clone()]));
    Ok(binding.arguments([types.input]).state([("sum", types.total), ("count", DataType::Int64)]))
}

struct RunningTotal<N> {
    types: NumberTypes,
    shown: Shown,
    needed: [bool; 5],
    number: std::marker::PhantomData<N>,
}

impl<N: Number> Kernel for RunningTotal<N> {
    type Slot = (Total<N>, i64);

    fn process(&self, table: &mut Table<Self::Slot>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let mut columns = SummaryColumns::<N>::new(&self.types, &self.needed, rows.slots.len());
        let work = |row: usize, value| {
            table.look_ahead(rows.slots, row);
            let slot = &mut table.slots[rows.slots[row] as usize];
            let (mut sum, mut count) = *slot;
            if let Some(value) = value {
                (sum, count) = (add::<N>(sum, N::widen(value))?, count + 1);
                *slot = (sum, count);
            }
            Ok((Summary { total: sum, ..Summary::default() }, count, 0.0))
        };
        blocks(rows.arguments[0].as_primitive::<N>(), work, |block| {
            columns.extend(block);
            Ok(())
        })?;
        Ok(vec![columns.finish()?[self.shown as usize].clone()])
    }

    fn save(&self, slots: &[&Self::Slot]) -> Result<Vec<ArrayRef>> {
        let (totals, counts): (Vec<_>, Vec<_>) = slots.iter().copied().copied().unzip();
        Ok(vec![array_of::<N::Total>(totals, None, &self.types.total)?, Arc::new(Int64Array::from(counts))])
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<Self::Slot>> {
        let (totals, counts) = (columns[0].as_primitive::<N::Total>(), columns[1].as_primitive::<Int64Type>());
        Ok(totals.values().iter().copied().zip(counts.values().iter().copied()).collect())
    }
}
