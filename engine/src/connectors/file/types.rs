//! The types that a source's columns have, and the one that holds the values of two.

use std::sync::Arc;

use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, Fields, TimeUnit};

use crate::connectors::text::match_names;

/// Applies `change` to the types inside structs and lists, and makes them nullable.
pub fn map_leaves(data_type: &DataType, change: &impl Fn(&DataType) -> DataType) -> DataType {
    match data_type {
        Struct(fields) => Struct(
            fields.iter().map(|field| Field::new(field.name(), map_leaves(field.data_type(), change), true)).collect(),
        ),
        List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => {
            DataType::new_list(map_leaves(item.data_type(), change), true)
        }
        Dictionary(_, values) => map_leaves(values, change),
        leaf => change(leaf),
    }
}

/// The type of a column that is declared, or found in Parquet, as `data_type`.
pub fn declared(data_type: &DataType) -> DataType {
    map_leaves(data_type, &|leaf| match leaf {
        Utf8 | LargeUtf8 => Utf8View,
        LargeBinary | BinaryView => Binary,
        Float16 => Float32,
        Date64 => Date32,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        other => other.clone(),
    })
}

/// A column in which no value was ever seen is text, and so is an object that never had a key.
pub fn settled(data_type: &DataType) -> DataType {
    match data_type {
        Null => Utf8View,
        Struct(fields) if fields.is_empty() => Utf8View,
        Struct(fields) => {
            Struct(fields.iter().map(|field| Field::new(field.name(), settled(field.data_type()), true)).collect())
        }
        List(item) => DataType::new_list(settled(item.data_type()), true),
        other => other.clone(),
    }
}

/// The columns of both, matched by name in any case.
pub fn merge(known: &Fields, more: &Fields) -> Fields {
    if known == more {
        return known.clone();
    }
    let names = |fields: &Fields| fields.iter().map(|field| field.name().clone()).collect::<Vec<_>>();
    let mut merged = known.to_vec();
    for (field, place) in more.iter().zip(match_names(&names(more), &names(known))) {
        match place {
            Some(place) => {
                let data_type = widen(known[place].data_type(), field.data_type());
                merged[place] = Arc::new(Field::new(known[place].name(), data_type, true));
            }
            None => merged.push(field.clone()),
        }
    }
    merged.into()
}

/// The digits before and after the point that an exact type holds.
fn digits(data_type: &DataType) -> Option<(i16, i16)> {
    Some(match data_type {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal128(precision, scale) => (i16::from(*precision) - i16::from(*scale), i16::from(*scale)),
        _ => return None,
    })
}

pub fn widen(one: &DataType, other: &DataType) -> DataType {
    let wider = || if one.primitive_width() >= other.primitive_width() { one.clone() } else { other.clone() };
    match (one, other) {
        _ if one == other => one.clone(),
        (Null, known) | (known, Null) => known.clone(),
        (Struct(one), Struct(other)) => Struct(merge(one, other)),
        (List(one), List(other)) => DataType::new_list(widen(one.data_type(), other.data_type()), true),
        (Timestamp(one, zone), Timestamp(other, other_zone)) => {
            Timestamp(*one.max(other), zone.clone().or(other_zone.clone()))
        }
        (Date32, time @ Timestamp(..)) | (time @ Timestamp(..), Date32) => time.clone(),
        (Duration(one), Duration(other)) => Duration(*one.max(other)),
        (Time32(_) | Time64(_), Time32(_) | Time64(_)) => Time64(TimeUnit::Nanosecond),
        _ if one.is_integer() && other.is_integer() && one.is_signed_integer() == other.is_signed_integer() => wider(),
        _ if one.is_integer() && other.is_integer() && *one != UInt64 && *other != UInt64 => Int64,
        _ if one.is_numeric() && other.is_numeric() => match (digits(one), digits(other)) {
            (Some(one), Some(other)) => {
                let (whole, scale) = (one.0.max(other.0), one.1.max(other.1));
                Decimal128((whole + scale).min(38) as u8, scale as i8)
            }
            _ => Float64,
        },
        _ => Utf8View,
    }
}
