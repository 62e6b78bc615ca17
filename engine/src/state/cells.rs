//! Reduces every Arrow type to one of three forms that compare as the type does: a word, a wide integer or bytes.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::*;
use arrow::row::{RowConverter, SortField};

use crate::error::{Error, Result};
use crate::time::ticks;

/// One value. Cells of one type order as SQL's ascending order does, NULL first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cell<'a> {
    Null,
    Word(i64),
    Wide(i128),
    Bytes(&'a [u8]),
}

impl Cell<'_> {
    /// The value of a cell of a float column.
    #[inline]
    pub fn float(self) -> Option<f64> {
        if let Self::Word(word) = self { Some(f64::from_bits(ordered(word) as u64)) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Word,
    Wide,
    Bytes,
}

#[derive(Debug, Clone)]
pub(super) enum Values {
    Words(ScalarBuffer<i64>),
    Wide(ScalarBuffer<i128>),
    Bytes(BinaryViewArray),
}

/// An encoded column.
#[derive(Debug, Clone)]
pub struct Cells {
    pub(super) values: Values,
    pub(super) nulls: Option<NullBuffer>,
}

impl Cells {
    /// All values, if they are [words](Cell::Word). Those of NULLs are arbitrary.
    pub fn words(&self) -> Option<&[i64]> {
        if let Values::Words(words) = &self.values { Some(words) } else { None }
    }

    #[inline]
    pub fn get(&self, row: usize) -> Cell<'_> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Cell::Null;
        }
        match &self.values {
            Values::Words(words) => Cell::Word(words[row]),
            Values::Wide(wide) => Cell::Wide(wide[row]),
            Values::Bytes(bytes) => Cell::Bytes(bytes.value(row)),
        }
    }
}

/// Turns columns of one type into [`Cells`] and back.
#[derive(Debug)]
pub struct Codec {
    data_type: DataType,
    pub(super) form: Form,
    /// For nested and rare types, which go through Arrow's row format.
    converter: Option<RowConverter>,
}

/// Maps a float's bits to an integer of the same order, and back.
fn ordered(bits: i64) -> i64 {
    bits ^ (((bits >> 63) as u64) >> 1) as i64
}

fn float_word(value: f64) -> i64 {
    // SQL has one zero and one NaN.
    ordered(if value.is_nan() { f64::NAN } else { value + 0.0 }.to_bits() as i64)
}

fn retyped(array: impl Array, data_type: &DataType) -> Result<ArrayRef> {
    Ok(make_array(array.into_data().into_builder().data_type(data_type.clone()).build()?))
}

fn widened<T: ArrowNativeType>(array: &dyn Array, word: impl Fn(T) -> i64) -> ScalarBuffer<i64> {
    let data = array.to_data();
    data.buffer::<T>(0)[..data.len()].iter().map(|&value| word(value)).collect()
}

impl Codec {
    pub fn new(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        let (form, converter) = match data_type {
            Boolean | Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32 | UInt64 | Float32 | Float64 | Date32
            | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Duration(_) | Null => (Form::Word, None),
            Decimal128(..) => (Form::Wide, None),
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => (Form::Bytes, None),
            other => match RowConverter::new(vec![SortField::new(other.clone())]) {
                Ok(converter) => (Form::Bytes, Some(converter)),
                Err(_) => {
                    let error = Error::sql(format!("a column of type {other} cannot be kept in an operator's state"));
                    return Err(error.with_hint("select the parts of it that you need"));
                }
            },
        };
        Ok(Self { data_type: data_type.clone(), form, converter })
    }

    pub fn data_type(&self) -> &DataType {
        &self.data_type
    }

    pub fn encode(&self, array: &ArrayRef) -> Result<Cells> {
        use DataType::*;
        if array.data_type() != &self.data_type {
            return self.encode(&cast(array, &self.data_type)?);
        }
        let values = match (&self.converter, &self.data_type) {
            (Some(converter), _) => {
                Values::Bytes((&converter.convert_columns(std::slice::from_ref(array))?.try_into_binary()?).into())
            }
            (_, Utf8View) => Values::Bytes(array.as_string_view().clone().to_binary_view()),
            (_, Utf8 | LargeUtf8) => Values::Bytes(cast(array, &Utf8View)?.as_string_view().clone().to_binary_view()),
            (_, Binary | LargeBinary | BinaryView) => Values::Bytes(cast(array, &BinaryView)?.as_binary_view().clone()),
            (_, Decimal128(..)) => Values::Wide(array.as_primitive::<Decimal128Type>().values().clone()),
            (_, other) => Values::Words(match other {
                Null => vec![0; array.len()].into(),
                Boolean => array.as_boolean().values().iter().map(i64::from).collect(),
                Int8 => widened::<i8>(array, i64::from),
                Int16 => widened::<i16>(array, i64::from),
                Int32 | Date32 | Time32(_) => widened::<i32>(array, i64::from),
                UInt8 => widened::<u8>(array, i64::from),
                UInt16 => widened::<u16>(array, i64::from),
                UInt32 => widened::<u32>(array, i64::from),
                UInt64 => widened::<u64>(array, |value| value as i64 ^ i64::MIN),
                Float32 => widened::<f32>(array, |value| float_word(value.into())),
                Float64 => widened::<f64>(array, float_word),
                _ => ticks(array),
            }),
        };
        Ok(Cells { values, nulls: array.logical_nulls().filter(|nulls| nulls.null_count() > 0) })
    }

    pub fn gives_words(&self) -> bool {
        self.form == Form::Word
    }

    /// `words` must be [words](Cell::Word) that this codec encoded.
    pub fn decode_words(&self, words: Int64Array) -> Result<ArrayRef> {
        let (_, words, nulls) = words.into_parts();
        self.decode(Cells { values: Values::Words(words), nulls })
    }

    /// `cells` must hold values that this codec encoded.
    pub(super) fn decode(&self, cells: Cells) -> Result<ArrayRef> {
        use DataType::*;
        let Cells { values, nulls } = cells;
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let data_type = &self.data_type;
        let words = match values {
            Values::Words(words) => words,
            Values::Wide(wide) => return retyped(Decimal128Array::new(wide, nulls), data_type),
            Values::Bytes(bytes) => return self.decode_bytes(bytes, nulls),
        };
        let float = |word: i64| f64::from_bits(ordered(word) as u64);
        let plain = Int64Array::new(words, nulls);
        match data_type {
            Null => Ok(Arc::new(NullArray::new(plain.len()))),
            Boolean => Ok(Arc::new(BooleanArray::from_unary(&plain, |word| word != 0))),
            Int8 | UInt8 => retyped(plain.unary::<_, Int8Type>(|word| word as i8), data_type),
            Int16 | UInt16 => retyped(plain.unary::<_, Int16Type>(|word| word as i16), data_type),
            Int32 | UInt32 | Date32 | Time32(_) => retyped(plain.unary::<_, Int32Type>(|word| word as i32), data_type),
            UInt64 => Ok(Arc::new(plain.unary::<_, UInt64Type>(|word| (word ^ i64::MIN) as u64))),
            Float32 => Ok(Arc::new(plain.unary::<_, Float32Type>(|word| float(word) as f32))),
            Float64 => Ok(Arc::new(plain.unary::<_, Float64Type>(float))),
            Int64 => Ok(Arc::new(plain)),
            _ => retyped(plain, data_type),
        }
    }

    fn decode_bytes(&self, bytes: BinaryViewArray, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let plain: ArrayRef = if let Some(converter) = &self.converter {
            let (null, parser) =
                (converter.convert_columns(&[new_null_array(&self.data_type, 1)])?, converter.parser());
            let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
            let rows =
                (0..bytes.len()).map(|row| if is_null(row) { null.row(0) } else { parser.parse(bytes.value(row)) });
            converter.convert_rows(rows)?.remove(0)
        } else {
            let (views, buffers, _) = bytes.into_parts();
            let text = matches!(self.data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
            // SAFETY: the views come from a valid array, and a text codec has only ever encoded valid UTF-8.
            unsafe {
                match text {
                    true => Arc::new(StringViewArray::new_unchecked(views, buffers, nulls)),
                    false => Arc::new(BinaryViewArray::new_unchecked(views, buffers, nulls)),
                }
            }
        };
        Ok(if plain.data_type() == &self.data_type { plain } else { cast(&plain, &self.data_type)? })
    }
}

/// Builds the bytes of [`Cells`] from values that fit a view, as they are, and from longer ones, by copying.
pub(super) struct BytesBuilder {
    views: Vec<u128>,
    full: Vec<arrow::buffer::Buffer>,
    filling: Vec<u8>,
}

/// The longest value that an Arrow view holds in itself.
pub(super) const INLINE: usize = 12;

impl BytesBuilder {
    pub fn new(rows: usize, long_bytes: usize) -> Self {
        Self::sharing(Vec::new(), rows, long_bytes)
    }

    pub fn of_inline(views: Vec<u128>) -> Values {
        debug_assert!(views.iter().all(|&view| view as u32 as usize <= INLINE));
        Self { views, full: Vec::new(), filling: Vec::new() }.finish()
    }

    /// Its buffers begin with `shared`.
    pub fn sharing(shared: Vec<arrow::buffer::Buffer>, rows: usize, long_bytes: usize) -> Self {
        Self { views: Vec::with_capacity(rows), full: shared, filling: Vec::with_capacity(long_bytes.min(1 << 30)) }
    }

    /// `view` holds its value, or points into a shared buffer.
    #[inline]
    pub fn push_view(&mut self, view: u128) {
        debug_assert!(view as u32 as usize <= INLINE || ((view >> 64) as u32 as usize) < self.full.len());
        self.views.push(view);
    }

    #[inline]
    pub fn push_long(&mut self, value: &[u8]) {
        if self.filling.len() > 1 << 30 {
            self.full.push(std::mem::take(&mut self.filling).into());
        }
        self.views.push(make_view(value, self.full.len() as u32, self.filling.len() as u32));
        self.filling.extend_from_slice(value);
    }

    pub fn finish(mut self) -> Values {
        if !self.filling.is_empty() {
            self.full.push(self.filling.into());
        }
        // SAFETY: each view is an inline one from a valid array, or was made for bytes in these buffers.
        Values::Bytes(unsafe { BinaryViewArray::new_unchecked(self.views.into(), self.full, None) })
    }
}
