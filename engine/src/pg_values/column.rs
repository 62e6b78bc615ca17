//! An Arrow column, brought into the units of its PostgreSQL type so that its rows can be written one by one.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringViewArray};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Date32Type, Float32Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
};
use tailrace_udfs::json;

use super::{PgType, Scalar};
use crate::error::Result;
use crate::time::{Unit, ticks};

pub struct Values {
    pub(super) scalar: Scalar,
    nulls: Option<NullBuffer>,
    pub(super) data: Data,
}

pub(super) enum Data {
    Bool(BooleanBuffer),
    Integer(ScalarBuffer<i64>),
    Float4(ScalarBuffer<f32>),
    Float8(ScalarBuffer<f64>),
    /// Also JSON, and the digits of a `numeric`.
    Text(StringViewArray),
    Bytes(BinaryArray),
    Date(ScalarBuffer<i32>),
    /// In microseconds, as is a timestamp.
    Time(ScalarBuffer<i64>),
    Timestamp(ScalarBuffer<i64>),
    Interval(ScalarBuffer<IntervalMonthDayNano>),
    Array(OffsetBuffer<i64>, Box<Values>),
}

fn cast(column: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(column, to, &CastOptions { safe: false, ..CastOptions::default() })?)
}

impl Values {
    /// `column` as values of [`PgType::of`] its type.
    pub fn new(column: &ArrayRef) -> Result<Self> {
        if let DataType::Dictionary(_, plain) = column.data_type() {
            return Self::new(&cast(column, plain)?);
        }
        let target = PgType::of(column.data_type());
        let converted = || cast(column, &target.arrow());
        let data = match target.scalar {
            _ if target.is_array => {
                let (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)) =
                    column.data_type()
                else {
                    return Self::json(column);
                };
                let lists = cast(column, &DataType::LargeList(item.clone()))?;
                let lists = lists.as_list::<i64>();
                Data::Array(lists.offsets().clone(), Box::new(Self::new(lists.values())?))
            }
            Scalar::Jsonb => return Self::json(column),
            Scalar::Bool => Data::Bool(column.as_boolean().values().clone()),
            Scalar::Int2 | Scalar::Int4 | Scalar::Int8 => {
                Data::Integer(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone())
            }
            Scalar::Float4 => Data::Float4(converted()?.as_primitive::<Float32Type>().values().clone()),
            Scalar::Float8 => Data::Float8(converted()?.as_primitive::<Float64Type>().values().clone()),
            Scalar::Bytea => Data::Bytes(converted()?.as_binary::<i32>().clone()),
            Scalar::Date => Data::Date(converted()?.as_primitive::<Date32Type>().values().clone()),
            Scalar::Time => Data::Time(ticks(&converted()?)),
            Scalar::Timestamp | Scalar::TimestampTz => {
                let (own, micros) = (Unit::of(column.data_type()), Unit::of(&target.arrow()));
                Data::Timestamp(ticks(column).iter().map(|&ticks| micros.floor(own.time(ticks))).collect())
            }
            Scalar::Interval => {
                Data::Interval(converted()?.as_primitive::<IntervalMonthDayNanoType>().values().clone())
            }
            _ => Data::Text(converted()?.as_string_view().clone()),
        };
        Ok(Self { scalar: target.scalar, nulls: column.logical_nulls(), data })
    }

    /// `column` as JSON texts, whatever its type.
    pub fn json(column: &ArrayRef) -> Result<Self> {
        let data = Data::Text(json::texts(column)?);
        Ok(Self { scalar: Scalar::Jsonb, nulls: column.logical_nulls(), data })
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }
}
