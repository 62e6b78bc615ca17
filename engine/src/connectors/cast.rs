//! Casts values into a declared column, refusing any that its type cannot hold exactly, and text into timestamps.

use arrow::array::timezone::Tz;
use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{CastOptions, cast};
use arrow::datatypes::{DataType, Field, Float64Type};
use arrow::util::display::array_value_to_string;
use chrono::{DateTime, Offset, TimeZone};

use super::text::{has_offset, parse_instant};
use crate::error::{Error, Result};
use crate::time::{SECOND, Time, Unit, is_utc, timestamps};

pub const TIMESTAMP_HINT: &str = "write it as 2025-03-01 08:30:00, or give its format to to_timestamp";

pub fn is_text(data_type: &DataType) -> bool {
    data_type.is_string() || matches!(data_type, DataType::Dictionary(_, plain) if plain.is_string())
}

/// Reads any spelling that a file's column could have, as the type `to`. A text that it cannot read gives NULL.
pub fn read_timestamps(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let name = if let DataType::Timestamp(_, Some(zone)) = to { &**zone } else { "+00:00" };
    let (zone, is_local, unit) = (name.parse::<Tz>()?, !is_utc(name), Unit::of(to).nanos());
    let instant = |text: &str| match parse_instant(text) {
        Some(local) if is_local && !has_offset(text) => {
            let clock = DateTime::from_timestamp(local.div_euclid(SECOND).try_into().ok()?, 0)?.naive_utc();
            Some(
                local
                    - Time::from(zone.offset_from_local_datetime(&clock).earliest()?.fix().local_minus_utc()) * SECOND,
            )
        }
        Some(instant) => Some(instant),
        // Only Arrow reads the name of a zone.
        None => string_to_datetime(&zone, text)
            .ok()
            .map(|moment| Time::from(moment.timestamp()) * SECOND + Time::from(moment.timestamp_subsec_nanos())),
    };
    let read = |text: Option<&str>| i64::try_from(instant(text?)?.div_euclid(unit)).ok();
    let ticks: Int64Array = cast(texts, &DataType::Utf8View)?.as_string_view().iter().map(read).collect();
    Ok(timestamps(to, ticks.values().clone(), ticks.nulls().cloned()))
}

/// The first row whose value a cast has turned into NULL.
pub fn first_lost(values: &ArrayRef, converted: &ArrayRef) -> Option<usize> {
    if converted.logical_null_count() <= values.logical_null_count() {
        return None;
    }
    let given = values.logical_nulls();
    (0..values.len()).find(|&row| converted.is_null(row) && given.as_ref().is_none_or(|given| given.is_valid(row)))
}

pub fn exactly(values: &ArrayRef, column: &Field) -> Result<ArrayRef> {
    let (from, to) = (values.data_type(), column.data_type());
    if from == to {
        return Ok(values.clone());
    }
    if let DataType::Dictionary(_, plain) = from {
        return exactly(&cast(values, plain)?, column);
    }
    let name = column.name();
    if !arrow::compute::can_cast_types(from, to) || (from.is_numeric() && to.is_temporal()) {
        return Err(Error::sql(format!("column {name} is of type {to}, and cannot take a value of type {from}"))
            .with_hint("convert the value first, with CAST or a function such as to_timestamp_millis"));
    }
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let converted = if to.is_nested() {
        check_parts(values, column)?;
        let converted = datafusion::common::nested_struct::cast_column(values, to, &strict);
        converted.map_err(|error| Error::from(error).context(format!("column {name}")))?
    } else if from.is_string() && matches!(to, DataType::Timestamp(..)) {
        read_timestamps(values, to)?
    } else {
        cast(values, to)?
    };
    match first_changed(values, &converted)? {
        None => Ok(converted),
        Some(row) => {
            let value = array_value_to_string(values, row)?;
            let error = Error::data(format!("column {name} is of type {to}, which cannot hold {value} exactly"));
            Err(match to {
                _ if from.is_numeric() => error.with_hint("round it, or declare a wider type"),
                DataType::Timestamp(..) => error.with_hint(TIMESTAMP_HINT),
                _ => error,
            })
        }
    }
}

/// Checks the items of a list and the fields of a struct.
fn check_parts(values: &ArrayRef, column: &Field) -> Result<()> {
    let check = |part: &ArrayRef, like: &Field| exactly(part, &like.clone().with_name(column.name())).map(drop);
    match (column.data_type(), values.as_list_opt::<i32>(), values.as_struct_opt()) {
        (DataType::List(item), Some(lists), _) => {
            let (start, end) = (lists.value_offsets()[0] as usize, lists.value_offsets()[lists.len()] as usize);
            check(&lists.values().slice(start, end - start), item)
        }
        (DataType::Struct(fields), _, Some(given)) => fields
            .iter()
            .try_for_each(|field| given.column_by_name(field.name()).map_or(Ok(()), |part| check(part, field))),
        _ => Ok(()),
    }
}

/// The first row whose value the cast lost or changed.
fn first_changed(values: &ArrayRef, converted: &ArrayRef) -> Result<Option<usize>> {
    if let Some(row) = first_lost(values, converted) {
        return Ok(Some(row));
    }
    let (from, to) = (values.data_type(), converted.data_type());
    let differing = |left: &ArrayRef, right: &ArrayRef| Ok(distinct(left, right)?.values().set_indices().next());
    if to.is_decimal() && (from.is_floating() || from.is_string()) {
        let (before, after) = (cast(values, &DataType::Float64)?, cast(converted, &DataType::Float64)?);
        let tolerance = if *from == DataType::Float32 { f32::EPSILON.into() } else { 4.0 * f64::EPSILON };
        let (before, after) = (before.as_primitive::<Float64Type>(), after.as_primitive::<Float64Type>());
        let is_off = |pair| matches!(pair, (Some(a), Some(b)) if f64::abs(a - b) > tolerance * f64::abs(a));
        return Ok(before.iter().zip(after).position(is_off));
    }
    if from.is_floating() && to.is_integer() {
        let wide = cast(values, &DataType::Float64)?;
        let is_fraction = |value: Option<f64>| value.is_some_and(|value| value.fract() != 0.0);
        return Ok(wide.as_primitive::<Float64Type>().iter().position(is_fraction));
    }
    // Floating-point and time columns round to their own precision, as everywhere in SQL.
    if from.is_numeric() && (to.is_integer() || to.is_decimal() || *to == DataType::Boolean) {
        return differing(values, &cast(converted, from)?);
    }
    Ok(None)
}
