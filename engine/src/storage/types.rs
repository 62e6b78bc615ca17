//! Stands in for the Arrow types that Parquet would refuse or round, so that all state comes back exactly.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, Int8Array, Int32Array, Int64Array, IntervalMonthDayNanoArray,
    NullArray, StructArray, UInt32Array, UnionArray, make_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::{
    DataType, Field, FieldRef, Int8Type, Int32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
    IntervalUnit, UnionMode,
};

use crate::error::Result;

/// The type of the same layout whose every value Parquet keeps. A sum may have outgrown its decimal's precision.
fn same_layout(kind: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match *kind {
        Decimal32(_, scale) => Decimal32(9, scale.max(0)),
        Decimal64(_, scale) => Decimal64(18, scale.max(0)),
        Decimal128(_, scale) => Decimal128(38, scale.max(0)),
        Decimal256(_, scale) => Decimal256(76, scale.max(0)),
        Interval(IntervalUnit::YearMonth) => Int32,
        _ => return None,
    })
}

/// The plainer type that it casts to and from without loss.
fn plainer(kind: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match kind {
        Dictionary(_, values) => values.as_ref().clone(),
        RunEndEncoded(_, values) => values.data_type().clone(),
        ListView(item) => List(item.clone()),
        LargeListView(item) => LargeList(item.clone()),
        _ => return None,
    })
}

fn children(kind: &DataType) -> Vec<FieldRef> {
    use DataType::*;
    match kind {
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => vec![item.clone()],
        Struct(fields) => fields.to_vec(),
        _ => Vec::new(),
    }
}

fn retyped(column: &ArrayRef, kind: DataType, children: Vec<ArrayData>) -> Result<ArrayRef> {
    Ok(make_array(column.to_data().into_builder().data_type(kind).child_data(children).build()?))
}

fn struct_of(parts: Vec<(String, ArrayRef)>, like: &ArrayRef) -> Result<ArrayRef> {
    let field = |(name, part): (String, ArrayRef)| (Field::new(name, part.data_type().clone(), true), part);
    let (fields, parts): (Vec<_>, _) = parts.into_iter().map(field).unzip();
    Ok(Arc::new(StructArray::try_new(fields.into(), parts, like.nulls().cloned())?))
}

/// The column as it is written.
pub fn to_stored(column: &ArrayRef) -> Result<ArrayRef> {
    use DataType::*;
    match column.data_type() {
        kind if let Some(stored) = same_layout(kind) => retyped(column, stored, Vec::new()),
        kind if let Some(plain) = plainer(kind) => to_stored(&cast(column, &plain)?),
        kind if matches!(kind, Null) || matches!(kind, Struct(fields) if fields.is_empty()) => {
            Ok(Arc::new(BooleanArray::new(BooleanBuffer::new_set(column.len()), column.logical_nulls())))
        }
        Interval(IntervalUnit::MonthDayNano) => {
            let values = column.as_primitive::<IntervalMonthDayNanoType>().values().iter();
            let parts: [(&str, ArrayRef); 3] = [
                ("months", Arc::new(Int32Array::from_iter_values(values.clone().map(|value| value.months)))),
                ("days", Arc::new(Int32Array::from_iter_values(values.clone().map(|value| value.days)))),
                ("nanoseconds", Arc::new(Int64Array::from_iter_values(values.map(|value| value.nanoseconds)))),
            ];
            struct_of(parts.map(|(name, part)| (name.into(), part)).into(), column)
        }
        Union(fields, _) => {
            let union = column.as_union();
            let tags: ArrayRef = Arc::new(Int8Array::new(union.type_ids().clone(), None));
            let mut parts = vec![("_type".to_string(), tags)];
            for (tag, field) in fields.iter() {
                let place = |row| (union.type_id(row) == tag).then(|| union.value_offset(row) as u32);
                let places: UInt32Array = (0..union.len()).map(place).collect();
                parts.push((format!("{}_{tag}", field.name()), to_stored(&take(union.child(tag), &places, None)?)?));
            }
            struct_of(parts, column)
        }
        kind if kind.is_nested() => {
            let stored = |child: &ArrayData| Ok(to_stored(&make_array(child.clone()))?.to_data());
            let parts: Vec<_> = column.to_data().child_data().iter().map(stored).collect::<Result<_>>()?;
            let field = |(field, part): (&FieldRef, &ArrayData)| {
                // Some types have NULLs although they are declared without, and their stand-ins must allow them.
                let nullable =
                    field.is_nullable() || matches!(field.data_type(), Null | RunEndEncoded(..) | Dictionary(..));
                Arc::new(field.as_ref().clone().with_data_type(part.data_type().clone()).with_nullable(nullable))
            };
            let fields: Vec<_> = children(kind).iter().zip(&parts).map(field).collect();
            let stored = match kind {
                List(_) => List(fields[0].clone()),
                LargeList(_) => LargeList(fields[0].clone()),
                FixedSizeList(_, size) => FixedSizeList(fields[0].clone(), *size),
                Map(_, sorted) => Map(fields[0].clone(), *sorted),
                _ => Struct(fields.into()),
            };
            if stored == *kind { Ok(column.clone()) } else { retyped(column, stored, parts) }
        }
        _ => Ok(column.clone()),
    }
}

/// The column of type `kind` that was written as `stored`.
pub fn from_stored(stored: &ArrayRef, kind: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    match kind {
        _ if stored.data_type() == kind => Ok(stored.clone()),
        _ if same_layout(kind).is_some() => retyped(stored, kind.clone(), Vec::new()),
        _ if let Some(plain) = plainer(kind) => Ok(cast(&from_stored(stored, &plain)?, kind)?),
        Null => Ok(Arc::new(NullArray::new(stored.len()))),
        Struct(fields) if fields.is_empty() => {
            Ok(Arc::new(StructArray::new_empty_fields(stored.len(), stored.nulls().cloned())))
        }
        Interval(IntervalUnit::MonthDayNano) => {
            let parts = stored.as_struct().columns();
            let [months, days] = [0, 1].map(|index| parts[index].as_primitive::<Int32Type>().values());
            let nanoseconds = parts[2].as_primitive::<Int64Type>().values();
            let values =
                (0..stored.len()).map(|row| IntervalMonthDayNano::new(months[row], days[row], nanoseconds[row]));
            Ok(Arc::new(IntervalMonthDayNanoArray::new(values.collect(), stored.nulls().cloned())))
        }
        Union(fields, mode) => {
            let parts = stored.as_struct().columns();
            let members = fields.iter().zip(&parts[1..]).map(|((_, field), part)| from_stored(part, field.data_type()));
            let offsets = (*mode == UnionMode::Dense).then(|| (0..stored.len() as i32).collect());
            let tags = parts[0].as_primitive::<Int8Type>().values().clone();
            Ok(Arc::new(UnionArray::try_new(fields.clone(), tags, offsets, members.collect::<Result<_>>()?)?))
        }
        _ if kind.is_nested() => {
            let restored = |(child, field): (&ArrayData, FieldRef)| {
                Ok(from_stored(&make_array(child.clone()), field.data_type())?.to_data())
            };
            let parts =
                stored.to_data().child_data().iter().zip(children(kind)).map(restored).collect::<Result<_>>()?;
            retyped(stored, kind.clone(), parts)
        }
        _ => Ok(cast(stored, kind)?),
    }
}
