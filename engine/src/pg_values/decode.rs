//! From values in PostgreSQL's binary form to an Arrow column.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, BooleanArray, ListArray, PrimitiveArray, StringViewArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, Date32Type, Field, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType, TimestampMicrosecondType,
};
use bytes::Buf;

use super::{EPOCH_DAYS, EPOCH_MICROS, PgType, Scalar};
use crate::error::{Error, Result};

/// A column of the type that [`PgType::arrow`] names.
pub fn decode(from: PgType, values: &[Option<&[u8]>]) -> Result<ArrayRef> {
    let column = if from.is_array { lists(from.scalar, values) } else { scalars(from.scalar, values) };
    column.ok_or_else(|| {
        let flaw = if from.is_array { "has several dimensions, or " } else { "" };
        Error::data(format!("a value of type {from} {flaw}is infinite, out of range or malformed"))
    })
}

/// All values, or `None` if one cannot be read.
fn each<'a, T, C: FromIterator<Option<T>>>(
    values: &[Option<&'a [u8]>],
    read: impl Fn(&'a [u8]) -> Option<T>,
) -> Option<C> {
    values.iter().map(|value| value.map_or(Some(None), |bytes| read(bytes).map(Some))).collect()
}

fn scalars(from: Scalar, values: &[Option<&[u8]>]) -> Option<ArrayRef> {
    fn fixed<T: ArrowPrimitiveType, const N: usize>(
        (from, values): (Scalar, &[Option<&[u8]>]),
        read: impl Fn([u8; N]) -> Option<T::Native>,
    ) -> Option<ArrayRef> {
        let column: PrimitiveArray<T> = each(values, |bytes| read(bytes.try_into().ok()?))?;
        Some(Arc::new(column.with_data_type(PgType::from(from).arrow())))
    }
    let given = (from, values);
    match from {
        Scalar::Bool => Some(Arc::new(each::<_, BooleanArray>(values, |bytes| Some(*bytes.first()? != 0))?)),
        Scalar::Int2 => fixed::<Int16Type, 2>(given, |bytes| Some(i16::from_be_bytes(bytes))),
        Scalar::Int4 => fixed::<Int32Type, 4>(given, |bytes| Some(i32::from_be_bytes(bytes))),
        Scalar::Int8 => fixed::<Int64Type, 8>(given, |bytes| Some(i64::from_be_bytes(bytes))),
        Scalar::Float4 => fixed::<Float32Type, 4>(given, |bytes| Some(f32::from_be_bytes(bytes))),
        Scalar::Float8 => fixed::<Float64Type, 8>(given, |bytes| Some(f64::from_be_bytes(bytes))),
        Scalar::Bytea => Some(Arc::new(each::<_, BinaryArray>(values, Some)?)),
        // The least and the greatest number stand for the infinities.
        Scalar::Date => fixed::<Date32Type, 4>(given, |bytes| {
            Some(i32::from_be_bytes(bytes)).filter(|&days| days != i32::MIN)?.checked_add(EPOCH_DAYS)
        }),
        Scalar::Timestamp | Scalar::TimestampTz => fixed::<TimestampMicrosecondType, 8>(given, |bytes| {
            Some(i64::from_be_bytes(bytes)).filter(|&micros| micros != i64::MIN)?.checked_add(EPOCH_MICROS)
        }),
        Scalar::Time => fixed::<Time64MicrosecondType, 8>(given, |bytes| Some(i64::from_be_bytes(bytes))),
        Scalar::Interval => fixed::<IntervalMonthDayNanoType, 16>(given, |bytes| {
            let mut rest = &bytes[..];
            let (micros, days, months) = (rest.get_i64(), rest.get_i32(), rest.get_i32());
            Some(IntervalMonthDayNano::new(months, days, micros.checked_mul(1000)?))
        }),
        _ => Some(Arc::new(each::<_, StringViewArray>(values, |bytes| text(from, bytes))?)),
    }
}

fn text(from: Scalar, bytes: &[u8]) -> Option<Cow<'_, str>> {
    Some(match from {
        Scalar::Numeric => numeric(bytes)?.into(),
        Scalar::Uuid => {
            let hex = format!("{:032x}", u128::from_be_bytes(bytes.try_into().ok()?));
            [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-").into()
        }
        Scalar::Jsonb => str::from_utf8(bytes.strip_prefix(&[1])?).ok()?.into(),
        Scalar::Char => str::from_utf8(bytes).ok()?.trim_end_matches(' ').into(),
        _ => str::from_utf8(bytes).ok()?.into(),
    })
}

/// The digits, without zeros at the end of the fraction. They come in groups of four, the first of which has `weight`.
fn numeric(mut bytes: &[u8]) -> Option<String> {
    let mut word = || bytes.try_get_u16().ok();
    let (count, weight, sign, _scale) = (word()?, i32::from(word()? as i16), word()?, word()?);
    // A few bytes could otherwise stand for a hundred thousand digits.
    if weight.abs() > 100 {
        return None;
    }
    let groups: Vec<u16> = (0..count).map(|_| word().filter(|&group| group < 10_000)).collect::<Option<_>>()?;
    let mut text = String::from(match sign {
        0 => "",
        0x4000 => "-",
        0xC000 => return Some("NaN".into()),
        0xD000 => return Some("Infinity".into()),
        0xF000 => return Some("-Infinity".into()),
        _ => return None,
    });
    let group = |power: i32| usize::try_from(weight - power).ok().and_then(|at| groups.get(at)).copied().unwrap_or(0);
    let (first, last) = (weight.max(0), weight + 1 - i32::from(count));
    write!(text, "{}", group(first)).ok()?;
    (0..first).rev().try_for_each(|power| write!(text, "{:04}", group(power))).ok()?;
    text.push('.');
    (last..0).rev().try_for_each(|power| write!(text, "{:04}", group(power))).ok()?;
    text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
    Some(text)
}

fn lists(item: Scalar, values: &[Option<&[u8]>]) -> Option<ArrayRef> {
    let (mut items, mut lengths) = (Vec::new(), Vec::new());
    for value in values {
        let before = items.len();
        if let Some(mut bytes) = *value {
            let mut word = || bytes.try_get_i32().ok();
            let (dimensions, _has_nulls, _type) = (word()?, word()?, word()?);
            let (count, _first) = match dimensions {
                0 => (0, 0),
                1 => (word()?, word()?),
                _ => return None,
            };
            for _ in 0..count {
                items.push(match usize::try_from(bytes.try_get_i32().ok()?) {
                    Ok(length) => Some(bytes.split_off(..length)?),
                    Err(_) => None,
                });
            }
        }
        lengths.push(items.len() - before);
    }
    let (items, nulls) = (scalars(item, &items)?, values.iter().map(Option::is_some).collect::<NullBuffer>());
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Some(Arc::new(ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), items, Some(nulls)).ok()?))
}
