//! Casts a column of Parquet to the source's type, and finds the rows that this would change.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StringViewArray, StructArray, new_null_array};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{can_cast_types, cast};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, Float64Type, TimeUnit};
use arrow::util::display::array_value_to_string;

use crate::connectors::text::{Flaw, Refusal, is_readable, match_names, read_words};
use crate::error::{Error, Result};
use crate::time::{ticks, timestamps};

/// The column as `to`. A value that `to` cannot hold exactly is added to `flaws`.
pub fn conform(column: &ArrayRef, to: &DataType, flaws: &mut Vec<Flaw>) -> Result<ArrayRef> {
    let from = column.data_type();
    match (from, to) {
        _ if from == to => Ok(column.clone()),
        _ if column.logical_null_count() == column.len() => Ok(new_null_array(to, column.len())),
        (Dictionary(_, values), _) => conform(&cast(column, values)?, to, flaws),
        (Utf8 | LargeUtf8, _) => conform(&cast(column, &Utf8View)?, to, flaws),
        (Utf8View, _) if is_readable(to) && !to.is_binary() => {
            let (read, more) = read_words(column.as_string_view(), to);
            flaws.extend(more);
            Ok(read)
        }
        (Struct(present), Struct(fields)) => {
            let names =
                |fields: &arrow::datatypes::Fields| fields.iter().map(|field| field.name().clone()).collect::<Vec<_>>();
            let children =
                fields.iter().zip(match_names(&names(fields), &names(present))).map(|(field, place)| match place {
                    Some(place) => conform(column.as_struct().column(place), field.data_type(), flaws),
                    None => Ok(new_null_array(field.data_type(), column.len())),
                });
            let (children, nulls) = (children.collect::<Result<_>>()?, column.nulls().cloned());
            Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls, column.len())?))
        }
        (LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item), List(_)) => {
            conform(&cast(column, &List(item.clone()))?, to, flaws)
        }
        (List(_), List(item)) => {
            let (lists, mut inner) = (column.as_list::<i32>(), vec![]);
            let values = conform(lists.values(), item.data_type(), &mut inner)?;
            let owner = |item: usize| lists.offsets().partition_point(|&offset| offset as usize <= item).checked_sub(1);
            let owned = inner.into_iter().filter_map(|flaw| Some(Flaw { row: owner(flaw.row)?, ..flaw }));
            flaws.extend(owned.filter(|flaw| flaw.row < lists.len()));
            Ok(Arc::new(ListArray::try_new(item.clone(), lists.offsets().clone(), values, lists.nulls().cloned())?))
        }
        (_, Utf8View) if from.is_nested() => {
            let field = Field::new("", from.clone(), true);
            let lines = json_lines(&RecordBatch::try_new(
                Arc::new(arrow::datatypes::Schema::new(vec![field])),
                vec![column.clone()],
            )?)?;
            let value =
                |(row, line)| column.is_valid(row).then_some(line).and_then(|line: &str| line.get(4..line.len() - 1));
            Ok(Arc::new(lines.lines().enumerate().map(value).collect::<StringViewArray>()))
        }
        // The instant is the same in any zone, and a timestamp without one is in UTC.
        (Timestamp(unit, Some(_)), Timestamp(..) | Date32) => {
            conform(&relabel(column, &Timestamp(*unit, None)), to, flaws)
        }
        (Timestamp(..) | Date32, Timestamp(unit, Some(_))) => {
            Ok(relabel(&conform(column, &Timestamp(*unit, None), flaws)?, to))
        }
        (Date32, Timestamp(..)) => conform(&cast(column, &Timestamp(TimeUnit::Second, None))?, to, flaws),
        _ if can_cast_types(from, to) && (to.is_string() || from.is_temporal() == to.is_temporal()) => {
            checked(column, to, flaws)
        }
        _ => Err(Error::data(format!("it holds {from}, which cannot be read as {to}"))
            .with_hint("declare the type that the file has, and convert it in a computed column")),
    }
}

fn relabel(column: &ArrayRef, to: &DataType) -> ArrayRef {
    timestamps(to, ticks(column), column.nulls().cloned())
}

/// Casts, and casts back to see what was lost.
fn checked(column: &ArrayRef, to: &DataType, flaws: &mut Vec<Flaw>) -> Result<ArrayRef> {
    let (from, converted) = (column.data_type(), cast(column, to)?);
    let lost: Vec<usize> = if to.is_floating() && !from.is_integer() {
        // A fraction takes the nearest float, as it does when read from text.
        let [before, after] = [cast(column, &Float64)?, cast(&converted, &Float64)?];
        let pairs = before.as_primitive::<Float64Type>().iter().zip(after.as_primitive::<Float64Type>());
        pairs
            .enumerate()
            .filter(|(_, (a, b))| a.map(f64::is_finite) != b.map(f64::is_finite))
            .map(|(row, _)| row)
            .collect()
    } else if to.is_string() || to.is_nested() || !can_cast_types(to, from) {
        (0..column.len()).filter(|&row| column.is_valid(row) && converted.is_null(row)).collect()
    } else {
        distinct(column, &conform_back(&converted, from)?)?.values().set_indices().collect()
    };
    for row in lost {
        let value = array_value_to_string(column, row).unwrap_or_default();
        if !(from.is_floating() && value == "-0.0") {
            flaws.push(Flaw { row, problem: Refusal::Inexact.problem(value.as_bytes(), to) });
        }
    }
    Ok(converted)
}

/// Arrow's cast from a date to a fine timestamp does not check for overflow, but that between timestamps does.
fn conform_back(converted: &ArrayRef, from: &DataType) -> Result<ArrayRef> {
    match (converted.data_type(), from) {
        (Date32, Timestamp(..)) => Ok(cast(&cast(converted, &Timestamp(TimeUnit::Second, None))?, from)?),
        _ => Ok(cast(converted, from)?),
    }
}

/// Each row as a JSON object on a line.
pub fn json_lines(batch: &RecordBatch) -> Result<String> {
    let mut writer = arrow::json::WriterBuilder::new()
        .with_explicit_nulls(true)
        .build::<_, arrow::json::writer::LineDelimited>(vec![]);
    writer.write(batch)?;
    Ok(String::from_utf8_lossy(&writer.into_inner()).into())
}
