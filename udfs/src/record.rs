//! Rust values and tuples that convert to and from Arrow columns.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray, PrimitiveArray, StringArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use datafusion::common::{Result, exec_err};

/// A Rust type that stands for one column: `i64`, `u64`, `f64`, `bool`, `String`, and `Option` or `Vec` of those.
pub trait Value: Clone + Default + Send + Sync + 'static {
    /// The column's type.
    fn data_type() -> DataType;

    /// Reads a column of that type. A NULL that `Self` cannot hold is `None`.
    fn read(column: &ArrayRef) -> Vec<Option<Self>>;

    /// Makes a column; `None` is NULL.
    fn write(values: impl Iterator<Item = Option<Self>>) -> ArrayRef;

    /// The memory that the value holds outside itself. It must not visit the items of a list.
    fn heap_bytes(&self) -> usize {
        0
    }
}

macro_rules! primitive_value {
    ($($native:ty: $arrow:ty),*) => {$(
        impl Value for $native {
            fn data_type() -> DataType {
                <$arrow as arrow::datatypes::ArrowPrimitiveType>::DATA_TYPE
            }

            fn read(column: &ArrayRef) -> Vec<Option<Self>> {
                column.as_primitive::<$arrow>().iter().collect()
            }

            fn write(values: impl Iterator<Item = Option<Self>>) -> ArrayRef {
                Arc::new(values.collect::<PrimitiveArray<$arrow>>())
            }
        }
    )*};
}
primitive_value!(i64: Int64Type, u64: UInt64Type, f64: Float64Type);

impl Value for bool {
    fn data_type() -> DataType {
        DataType::Boolean
    }

    fn read(column: &ArrayRef) -> Vec<Option<Self>> {
        column.as_boolean().iter().collect()
    }

    fn write(values: impl Iterator<Item = Option<Self>>) -> ArrayRef {
        Arc::new(values.collect::<BooleanArray>())
    }
}

impl Value for String {
    fn data_type() -> DataType {
        DataType::Utf8
    }

    fn read(column: &ArrayRef) -> Vec<Option<Self>> {
        column.as_string::<i32>().iter().map(|text| text.map(String::from)).collect()
    }

    fn write(values: impl Iterator<Item = Option<Self>>) -> ArrayRef {
        Arc::new(values.collect::<StringArray>())
    }

    fn heap_bytes(&self) -> usize {
        self.capacity()
    }
}

impl<T: Value> Value for Option<T> {
    fn data_type() -> DataType {
        T::data_type()
    }

    fn read(column: &ArrayRef) -> Vec<Option<Self>> {
        T::read(column).into_iter().map(Some).collect()
    }

    fn write(values: impl Iterator<Item = Option<Self>>) -> ArrayRef {
        T::write(values.map(Option::flatten))
    }

    fn heap_bytes(&self) -> usize {
        self.as_ref().map_or(0, T::heap_bytes)
    }
}

/// A list. Reading leaves out NULL items that `T` cannot hold.
impl<T: Value> Value for Vec<T> {
    fn data_type() -> DataType {
        DataType::new_list(T::data_type(), true)
    }

    fn read(column: &ArrayRef) -> Vec<Option<Self>> {
        let items = |list: ArrayRef| T::read(&list).into_iter().flatten().collect();
        column.as_list::<i32>().iter().map(|list| list.map(items)).collect()
    }

    fn write(values: impl Iterator<Item = Option<Self>>) -> ArrayRef {
        let lists: Vec<_> = values.collect();
        let offsets = OffsetBuffer::from_lengths(lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)));
        let nulls: NullBuffer = lists.iter().map(Option::is_some).collect();
        let items = T::write(lists.into_iter().flatten().flatten().map(Some));
        let field = arrow::datatypes::Field::new_list_field(items.data_type().clone(), true);
        Arc::new(ListArray::new(Arc::new(field), offsets, items, Some(nulls)))
    }

    /// An estimate, which takes the first item as typical.
    fn heap_bytes(&self) -> usize {
        self.capacity() * size_of::<T>() + self.len() * self.first().map_or(0, T::heap_bytes)
    }
}

/// A Rust type that stands for several columns: `()`, a [`Value`], or a tuple of up to eight.
///
/// Implement it to use a struct of your own.
pub trait Record: Clone + Default + Send + Sync + 'static {
    /// The columns' types.
    fn data_types() -> Vec<DataType>;

    /// Reads `rows` rows. One with a NULL that `Self` cannot hold is `None`.
    fn read_rows(columns: &[ArrayRef], rows: usize) -> Vec<Option<Self>>;

    /// Makes the columns; `None` is a row of NULLs.
    fn write_rows<'a>(rows: impl Iterator<Item = Option<&'a Self>> + Clone) -> Vec<ArrayRef>;

    /// The memory that the record holds outside itself.
    fn held_bytes(&self) -> usize;
}

impl Record for () {
    fn data_types() -> Vec<DataType> {
        vec![]
    }

    fn read_rows(_: &[ArrayRef], rows: usize) -> Vec<Option<Self>> {
        vec![Some(()); rows]
    }

    fn write_rows<'a>(_: impl Iterator<Item = Option<&'a Self>> + Clone) -> Vec<ArrayRef> {
        vec![]
    }

    fn held_bytes(&self) -> usize {
        0
    }
}

impl<T: Value> Record for T {
    fn data_types() -> Vec<DataType> {
        vec![T::data_type()]
    }

    fn read_rows(columns: &[ArrayRef], _: usize) -> Vec<Option<Self>> {
        T::read(&columns[0])
    }

    fn write_rows<'a>(rows: impl Iterator<Item = Option<&'a Self>> + Clone) -> Vec<ArrayRef> {
        vec![T::write(rows.map(Option::<&T>::cloned))]
    }

    fn held_bytes(&self) -> usize {
        self.heap_bytes()
    }
}

macro_rules! tuple_record {
    ($($name:ident $index:tt),+) => {
        impl<$($name: Value),+> Record for ($($name,)+) {
            fn data_types() -> Vec<DataType> {
                vec![$($name::data_type()),+]
            }

            fn read_rows(columns: &[ArrayRef], rows: usize) -> Vec<Option<Self>> {
                let mut columns = ($($name::read(&columns[$index]),)+);
                (0..rows).map(|row| Some(($(columns.$index[row].take()?,)+))).collect()
            }

            fn write_rows<'a>(rows: impl Iterator<Item = Option<&'a Self>> + Clone) -> Vec<ArrayRef> {
                vec![$($name::write(rows.clone().map(|row| row.map(|row| row.$index.clone())))),+]
            }

            fn held_bytes(&self) -> usize {
                [$(self.$index.heap_bytes()),+].into_iter().sum()
            }
        }
    };
}
tuple_record!(A 0, B 1);
tuple_record!(A 0, B 1, C 2);
tuple_record!(A 0, B 1, C 2, D 3);
tuple_record!(A 0, B 1, C 2, D 3, E 4);
tuple_record!(A 0, B 1, C 2, D 3, E 4, F 5);
tuple_record!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
tuple_record!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);

/// Reads saved state, in which every value that cannot be NULL must be there.
pub(crate) fn read_state<R: Record>(columns: &[ArrayRef], rows: usize) -> Result<Vec<R>> {
    let records = R::read_rows(columns, rows).into_iter().collect::<Option<_>>();
    records.map_or_else(|| exec_err!("its saved state has a NULL where it needs a value"), Ok)
}
