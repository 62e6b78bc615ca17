//! `sum` and `avg`: of integers, decimals and durations exactly, and of floats that are never withdrawn.

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, AsArray, PrimitiveArray, make_array};
use arrow::datatypes::*;

use super::fold::{Fold, States, nullable};
use super::{Named, Rows, Saved};
use crate::error::{Error, Result};

/// Packed, so that a 128-bit sum does not pad its count.
#[derive(Default, Clone, Copy)]
#[repr(C, packed(8))]
pub struct Total<T: Copy> {
    sum: T,
    count: i64,
}

fn save_totals<'a, T: ArrowPrimitiveType>(totals: impl States<'a, Total<T::Native>>) -> Named {
    vec![totals.part::<T>("sum", |total| total.sum), totals.part::<Int64Type>("count", |total| total.count)]
}

fn restore_totals<T: ArrowPrimitiveType>(saved: &mut Saved<'_>) -> Result<Vec<Total<T::Native>>> {
    let (sums, counts) = (saved.primitive::<T>()?.values(), saved.primitive::<Int64Type>()?.values());
    Ok(sums.iter().zip(counts).map(|(&sum, &count)| Total { sum, count }).collect())
}

pub struct FloatSum {
    pub mean: bool,
}

impl Fold for FloatSum {
    type State = Total<f64>;

    fn update(&self, totals: &mut [Total<f64>], rows: &Rows<'_>) -> Result<()> {
        let values = &rows.columns[0].as_primitive::<Float64Type>().values()[..];
        rows.each(|row, slot, weight| {
            totals[slot].sum += values[row] * weight as f64;
            totals[slot].count += weight;
        });
        Ok(())
    }

    fn merge(into: &mut Total<f64>, from: &Total<f64>) -> Result<()> {
        *into = Total { sum: into.sum + from.sum, count: into.count + from.count };
        Ok(())
    }

    fn read<'a>(&self, totals: impl States<'a, Total<f64>>) -> Result<ArrayRef> {
        let result =
            |&Total { sum, count }: &Total<f64>| (count > 0).then(|| if self.mean { sum / count as f64 } else { sum });
        Ok(Arc::new(nullable::<_, Float64Type>(totals, result)))
    }

    fn save<'a>(&self, totals: impl States<'a, Total<f64>>) -> Result<Named> {
        Ok(save_totals::<Float64Type>(totals))
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Total<f64>>> {
        restore_totals::<Float64Type>(saved)
    }
}

/// The integer in which a sum is added up.
pub trait Wide: ArrowNativeTypeOp {
    fn widen(value: i128) -> Self;
    fn from_widest(value: i256) -> Self;
    fn widest(self) -> i256;
    fn plus(self, other: Self) -> Option<Self>;
}

impl Wide for i128 {
    fn widen(value: i128) -> Self {
        value
    }

    fn from_widest(value: i256) -> Self {
        value.as_i128()
    }

    fn widest(self) -> i256 {
        i256::from_i128(self)
    }

    fn plus(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }
}

impl Wide for i256 {
    fn widen(value: i128) -> Self {
        i256::from_i128(value)
    }

    fn from_widest(value: i256) -> Self {
        value
    }

    fn widest(self) -> i256 {
        self
    }

    fn plus(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }
}

pub struct WholeSum<T> {
    result: DataType,
    /// For a mean, what the sum is multiplied by to give it the result's scale.
    mean: Option<i256>,
    wide: PhantomData<fn() -> T>,
}

fn digits(data_type: &DataType) -> Option<(u8, i8)> {
    use DataType::*;
    match *data_type {
        Decimal32(all, scale) | Decimal64(all, scale) | Decimal128(all, scale) | Decimal256(all, scale) => {
            Some((all, scale))
        }
        _ => None,
    }
}

fn power_of_ten(exponent: u8) -> i256 {
    i256::from_i128(10).wrapping_pow(exponent.into())
}

fn overflow(room: impl std::fmt::Display) -> Error {
    Error::data(format!("overflow: the result does not fit in {room}"))
        .with_hint("cast the argument to DOUBLE or to a wider DECIMAL")
}

impl<T: ArrowPrimitiveType<Native: Wide>> WholeSum<T> {
    pub fn new(input: &DataType, result: &DataType, mean: bool) -> Self {
        let scale = |data_type| digits(data_type).map_or(0, |(_, scale)| scale);
        let mean = mean.then(|| power_of_ten(scale(result).abs_diff(scale(input))));
        Self { result: result.clone(), mean, wide: PhantomData }
    }

    #[inline(always)]
    fn add<V: ArrowNativeType>(
        totals: &mut [Total<T::Native>],
        rows: &Rows<'_>,
        widen: impl Fn(V) -> T::Native,
    ) -> Result<()> {
        let data = rows.columns[0].to_data();
        let (values, mut fits) = (data.buffer::<V>(0), true);
        rows.each(|row, slot, weight| {
            let (value, Total { sum, count }) = (widen(values[row]), totals[slot]);
            let term = if weight == 1 { Some(value) } else { value.mul_checked(Wide::widen(weight.into())).ok() };
            match term.and_then(|term| sum.plus(term)) {
                Some(sum) => totals[slot] = Total { sum, count: count.wrapping_add(weight) },
                None => fits = false,
            }
        });
        if fits { Ok(()) } else { Err(overflow("its running total")) }
    }

    /// The results as `R`, which has the layout of the result's type.
    fn results<'a, R: ArrowPrimitiveType>(
        &self,
        totals: impl States<'a, Total<T::Native>>,
        narrow: impl Fn(i256) -> Option<R::Native>,
    ) -> Result<ArrayRef> {
        let (limit, mut fits) = (digits(&self.result).map(|(all, _)| power_of_ten(all)), true);
        let results: PrimitiveArray<R> = nullable(totals, |&Total { sum, count }| {
            if count <= 0 {
                return None;
            }
            let exact = match self.mean {
                None => Some(sum.widest()),
                Some(factor) => sum.widest().checked_mul(factor).and_then(|sum| sum.checked_div(count.into())),
            };
            let result =
                exact.filter(|&exact| limit.is_none_or(|limit| -limit < exact && exact < limit)).and_then(&narrow);
            fits &= result.is_some();
            result
        });
        if !fits {
            return Err(overflow(&self.result));
        }
        Ok(make_array(results.into_data().into_builder().data_type(self.result.clone()).build()?))
    }
}

impl<T: ArrowPrimitiveType<Native: Wide>> Fold for WholeSum<T> {
    type State = Total<T::Native>;

    fn update(&self, totals: &mut [Self::State], rows: &Rows<'_>) -> Result<()> {
        match rows.columns[0].data_type() {
            DataType::UInt64 => Self::add(totals, rows, |value: u64| Wide::widen(value.into())),
            DataType::Decimal32(..) => Self::add(totals, rows, |value: i32| Wide::widen(value.into())),
            DataType::Decimal128(..) => Self::add(totals, rows, Wide::widen),
            DataType::Decimal256(..) => Self::add(totals, rows, Wide::from_widest),
            _ => Self::add(totals, rows, |value: i64| Wide::widen(value.into())),
        }
    }

    fn merge(into: &mut Self::State, from: &Self::State) -> Result<()> {
        let sum = { into.sum }.plus(from.sum).ok_or_else(|| overflow("its running total"))?;
        *into = Total { sum, count: into.count + from.count };
        Ok(())
    }

    fn read<'a>(&self, totals: impl States<'a, Self::State>) -> Result<ArrayRef> {
        fn narrow<N: TryFrom<i128>>(value: i256) -> Option<N> {
            value.to_i128()?.try_into().ok()
        }
        match self.result {
            DataType::Float64 => {
                let mean = |&Total { sum, count }: &Self::State| {
                    (count > 0).then(|| sum.widest().as_i128() as f64 / count as f64)
                };
                Ok(Arc::new(nullable::<_, Float64Type>(totals, mean)))
            }
            DataType::UInt64 => self.results::<UInt64Type>(totals, narrow),
            DataType::Decimal32(..) => self.results::<Int32Type>(totals, narrow),
            DataType::Decimal128(..) => self.results::<Decimal128Type>(totals, narrow),
            DataType::Decimal256(..) => self.results::<Decimal256Type>(totals, Some),
            _ => self.results::<Int64Type>(totals, narrow),
        }
    }

    fn save<'a>(&self, totals: impl States<'a, Self::State>) -> Result<Named> {
        Ok(save_totals::<T>(totals))
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Self::State>> {
        restore_totals::<T>(saved)
    }
}
