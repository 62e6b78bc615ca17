//! PostgreSQL's types and the forms of their values, for both its client and its protocol.

#[cfg(feature = "server")]
mod binary;
mod column;
mod decode;
#[cfg(test)]
mod tests;
mod text;

use std::fmt;

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};

pub use self::column::Values;
pub use self::decode::decode;

/// From the Unix epoch to PostgreSQL's, which is the year 2000.
const EPOCH_DAYS: i32 = 10_957;
const DAY_MICROS: i64 = 86_400_000_000;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * DAY_MICROS;

/// The built-in types whose values are understood.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scalar {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
    Text,
    Varchar,
    Char,
    Name,
    Json,
    Jsonb,
    Uuid,
    Bytea,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
}

/// Each type's name, its OID and that of its arrays, in the order of [`Scalar`].
const CATALOG: [(Scalar, &str, u32, u32); 20] = [
    (Scalar::Bool, "boolean", 16, 1000),
    (Scalar::Int2, "smallint", 21, 1005),
    (Scalar::Int4, "integer", 23, 1007),
    (Scalar::Int8, "bigint", 20, 1016),
    (Scalar::Float4, "real", 700, 1021),
    (Scalar::Float8, "double precision", 701, 1022),
    (Scalar::Numeric, "numeric", 1700, 1231),
    (Scalar::Text, "text", 25, 1009),
    (Scalar::Varchar, "varchar", 1043, 1015),
    (Scalar::Char, "bpchar", 1042, 1014),
    (Scalar::Name, "name", 19, 1003),
    (Scalar::Json, "json", 114, 199),
    (Scalar::Jsonb, "jsonb", 3802, 3807),
    (Scalar::Uuid, "uuid", 2950, 2951),
    (Scalar::Bytea, "bytea", 17, 1001),
    (Scalar::Date, "date", 1082, 1182),
    (Scalar::Time, "time", 1083, 1183),
    (Scalar::Timestamp, "timestamp", 1114, 1115),
    (Scalar::TimestampTz, "timestamptz", 1184, 1185),
    (Scalar::Interval, "interval", 1186, 1187),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PgType {
    pub scalar: Scalar,
    /// Of one dimension.
    pub is_array: bool,
}

impl From<Scalar> for PgType {
    fn from(scalar: Scalar) -> Self {
        Self { scalar, is_array: false }
    }
}

impl PgType {
    /// The type that holds all values of an Arrow type. What is nested, but for a plain list, is JSON.
    pub fn of(data_type: &DataType) -> Self {
        use DataType as D;
        Self::from(match data_type {
            D::Dictionary(_, values) => return Self::of(values),
            D::List(item) | D::LargeList(item) | D::FixedSizeList(item, _) if !item.data_type().is_nested() => {
                return Self { is_array: true, ..Self::of(item.data_type()) };
            }
            nested if nested.is_nested() => Scalar::Jsonb,
            D::Boolean => Scalar::Bool,
            D::Int8 | D::Int16 | D::UInt8 => Scalar::Int2,
            D::Int32 | D::UInt16 => Scalar::Int4,
            D::Int64 | D::UInt32 => Scalar::Int8,
            D::Float16 | D::Float32 => Scalar::Float4,
            D::Float64 => Scalar::Float8,
            wide if wide.is_numeric() => Scalar::Numeric,
            D::Binary | D::LargeBinary | D::BinaryView | D::FixedSizeBinary(_) => Scalar::Bytea,
            D::Date32 | D::Date64 => Scalar::Date,
            D::Time32(_) | D::Time64(_) => Scalar::Time,
            D::Timestamp(_, None) => Scalar::Timestamp,
            D::Timestamp(_, Some(_)) => Scalar::TimestampTz,
            D::Interval(_) | D::Duration(_) => Scalar::Interval,
            _ => Scalar::Text,
        })
    }

    pub fn with_oid(oid: u32) -> Option<Self> {
        let &(scalar, _, _, array) = CATALOG.iter().find(|(_, _, own, array)| oid == *own || oid == *array)?;
        Some(Self { scalar, is_array: oid == array })
    }

    #[cfg(feature = "server")]
    pub fn oid(self) -> u32 {
        let (_, _, own, array) = CATALOG[self.scalar as usize];
        if self.is_array { array } else { own }
    }

    /// What [`decode`] gives. A `numeric` comes as its digits, since no Arrow type holds them all.
    pub fn arrow(self) -> DataType {
        use Scalar::*;
        let item = match self.scalar {
            Bool => DataType::Boolean,
            Int2 => DataType::Int16,
            Int4 => DataType::Int32,
            Int8 => DataType::Int64,
            Float4 => DataType::Float32,
            Float8 => DataType::Float64,
            Numeric | Text | Varchar | Char | Name | Json | Jsonb | Uuid => DataType::Utf8View,
            Bytea => DataType::Binary,
            Date => DataType::Date32,
            Time => DataType::Time64(TimeUnit::Microsecond),
            Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Interval => DataType::Interval(IntervalUnit::MonthDayNano),
        };
        if self.is_array { DataType::new_list(item, true) } else { item }
    }
}

impl fmt::Display for PgType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", CATALOG[self.scalar as usize].1, if self.is_array { "[]" } else { "" })
    }
}
