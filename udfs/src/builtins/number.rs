//! The kinds of number that the built-ins add up, and the SQL types of what they give.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, UInt64Type, i256,
};
use datafusion::common::Result;
use datafusion::functions_aggregate::{average::avg_udaf, sum::sum_udaf};

use crate::Arguments;

pub type Native<N> = <N as ArrowPrimitiveType>::Native;
pub type Total<N> = Native<<N as Number>::Total>;

/// An Arrow type that arguments are widened to.
pub trait Number: ArrowPrimitiveType + Send + Sync {
    /// What sums are kept in.
    type Total: ArrowPrimitiveType;
    /// Only decimals, which are no wider in a total than alone, can reach the end of its range.
    const MAY_OVERFLOW: bool = size_of::<Self::Native>() > 8;

    fn widen(value: Self::Native) -> Total<Self>;

    /// `None` if the total does not fit.
    fn narrow(total: Total<Self>) -> Option<Self::Native>;

    fn to_float(total: Total<Self>) -> f64;
}

macro_rules! number {
    ($number:ty, $total:ty, $widen:expr, $narrow:expr, $to_float:expr) => {
        impl Number for $number {
            type Total = $total;

            #[inline]
            fn widen(value: Self::Native) -> Total<Self> {
                $widen(value)
            }

            #[inline]
            fn narrow(total: Total<Self>) -> Option<Self::Native> {
                $narrow(total)
            }

            #[inline]
            fn to_float(total: Total<Self>) -> f64 {
                $to_float(total)
            }
        }
    };
}
number!(Int64Type, Decimal128Type, i128::from, |total| i64::try_from(total).ok(), wide_to_float);
number!(UInt64Type, Decimal128Type, i128::from, |total| u64::try_from(total).ok(), wide_to_float);
number!(Float64Type, Float64Type, f64::from, Some, f64::from);
number!(Decimal128Type, Decimal128Type, i128::from, Some, wide_to_float);
number!(Decimal256Type, Decimal256Type, i256::from, Some, |total: i256| {
    let (low, high) = total.to_parts();
    total.to_i128().map_or_else(|| high as f64 * 2f64.powi(128) + low as f64, wide_to_float)
});

/// The processor converts 64 bits itself; 128 take a library call, which is kept out of line.
#[inline]
fn wide_to_float(total: i128) -> f64 {
    #[cold]
    #[inline(never)]
    fn slowly(total: i128) -> f64 {
        total as f64
    }
    i64::try_from(total).map_or_else(|_| slowly(total), |small| small as f64)
}

/// The types that go with one argument type.
#[derive(Clone)]
pub struct NumberTypes {
    /// The argument's own type, which its minimum and maximum keep.
    pub given: DataType,
    /// What it is cast to: the type of a [`Number`].
    pub input: DataType,
    /// How its sum is saved.
    pub total: DataType,
    /// What `SUM` gives.
    pub sum: DataType,
    /// What `AVG` gives.
    pub avg: DataType,
}

impl NumberTypes {
    pub fn of(arguments: &Arguments<'_>, name: &str) -> Result<Self> {
        use DataType::*;
        let given = match arguments.data_type(name)? {
            Null => Int64,
            duration @ Duration(_) => duration,
            _ => numeric_argument(arguments, name)?,
        };
        let (input, total) = match given {
            Decimal32(_, scale) | Decimal64(_, scale) => (Decimal128(38, scale), Decimal128(38, scale)),
            Decimal128(_, scale) => (given.clone(), Decimal128(38, scale)),
            Decimal256(_, scale) => (given.clone(), Decimal256(76, scale)),
            _ if given.is_floating() => (Float64, Float64),
            _ if given.is_unsigned_integer() => (UInt64, Decimal128(38, 0)),
            _ => (Int64, Decimal128(38, 0)),
        };
        let coerced = [if given.is_integer() || given.is_floating() { input.clone() } else { given.clone() }];
        let (sum, avg) = (sum_udaf().return_type(&coerced)?, avg_udaf().return_type(&coerced)?);
        Ok(Self { given, input, total, sum, avg })
    }
}

/// Evaluates `$body` with `$N` as the [`Number`] of `$types.input`.
macro_rules! with_number {
    ($types:expr, $N:ident => $body:expr) => {{
        use arrow::datatypes::{self as types, DataType};
        macro_rules! using {
            ($number:ident) => {{
                type $N = types::$number;
                $body
            }};
        }
        match $types.input {
            DataType::Int64 => using!(Int64Type),
            DataType::UInt64 => using!(UInt64Type),
            DataType::Decimal128(..) => using!(Decimal128Type),
            DataType::Decimal256(..) => using!(Decimal256Type),
            _ => using!(Float64Type),
        }
    }};
}
pub(super) use with_number;

/// The type of an argument that must be a number.
pub fn numeric_argument(arguments: &Arguments<'_>, name: &str) -> Result<DataType> {
    match arguments.data_type(name)? {
        number if number.is_numeric() || number.is_null() => Ok(number),
        other => Err(arguments.must_be(name, format_args!("a number, not {other}; CAST it"))),
    }
}

/// The digits after the point.
pub fn scale(data_type: &DataType) -> i8 {
    use DataType::*;
    match data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => *scale,
        _ => 0,
    }
}

/// An array of the type `to`. A decimal's `values` are already at its scale.
pub fn array_of<N: ArrowPrimitiveType>(
    values: Vec<N::Native>,
    nulls: Option<NullBuffer>,
    to: &DataType,
) -> Result<ArrayRef> {
    let array = PrimitiveArray::<N>::new(values.into(), nulls);
    if PrimitiveArray::<N>::is_compatible(to) {
        return Ok(Arc::new(array.with_data_type(to.clone())));
    }
    let wide = match array.data_type() {
        DataType::Decimal128(precision, _) => DataType::Decimal128(*precision, scale(to)),
        other => other.clone(),
    };
    Ok(cast_with_options(&array.with_data_type(wide), to, &CastOptions { safe: false, ..Default::default() })?)
}

/// As [`array_of`], for values that were widened from `given`, and so need no check on their way back.
pub fn as_given<N: ArrowPrimitiveType>(
    values: Vec<N::Native>,
    nulls: Option<NullBuffer>,
    given: &DataType,
) -> Result<ArrayRef> {
    macro_rules! narrowed {
        ($wide:ty => $narrow:ty) => {{
            let wide: &dyn Array = &PrimitiveArray::<N>::new(values.into(), nulls);
            Ok(Arc::new(wide.as_primitive::<$wide>().unary::<_, $narrow>(|value| value as _)))
        }};
    }
    match given {
        DataType::Int16 => narrowed!(Int64Type => Int16Type),
        DataType::Int32 => narrowed!(Int64Type => Int32Type),
        DataType::Float32 => narrowed!(Float64Type => Float32Type),
        _ => array_of::<N>(values, nulls, given),
    }
}

/// The validity of results that need a count above zero.
pub fn null_where_zero(counts: &[i64]) -> Option<NullBuffer> {
    null_below(counts, 1)
}

/// The validity of results that need a count of `least`.
pub fn null_below(counts: &[i64], least: i64) -> Option<NullBuffer> {
    let any_below = counts.iter().fold(0, |signs, count| signs | (count - least)) < 0;
    any_below.then(|| NullBuffer::new(BooleanBuffer::collect_bool(counts.len(), |row| counts[row] >= least)))
}
