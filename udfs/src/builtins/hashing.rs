//! Hashes that stay the same across runs, machines and versions, because sketches are saved.

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt64Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, exec_err};
use twox_hash::XxHash3_64;

use crate::Value;

#[inline]
pub fn hash_pair(first: u64, second: u64) -> u64 {
    XxHash3_64::oneshot(&((u128::from(first) << 64) | u128::from(second)).to_le_bytes())
}

/// The hash of each value, whatever its width or encoding; NULL for NULL.
pub fn hash_values(values: &dyn Array) -> Result<UInt64Array> {
    let word = |bits: u64| XxHash3_64::oneshot(&bits.to_le_bytes());
    let each =
        |hash: &dyn Fn(usize) -> u64| UInt64Array::new((0..values.len()).map(hash).collect(), values.logical_nulls());
    Ok(match values.data_type() {
        DataType::Int64 => values.as_primitive::<Int64Type>().unary(|value| word(value as u64)),
        DataType::UInt64 => values.as_primitive::<UInt64Type>().unary(word),
        // Adding zero makes -0.0 into 0.0.
        DataType::Float64 => values
            .as_primitive::<Float64Type>()
            .unary(|value| word(if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() })),
        DataType::Decimal128(..) => {
            values.as_primitive::<Decimal128Type>().unary(|value| XxHash3_64::oneshot(&value.to_le_bytes()))
        }
        DataType::Utf8 => {
            UInt64Array::from_unary(values.as_string::<i32>(), |text| XxHash3_64::oneshot(text.as_bytes()))
        }
        DataType::Utf8View => {
            UInt64Array::from_unary(values.as_string_view(), |text| XxHash3_64::oneshot(text.as_bytes()))
        }
        DataType::LargeBinary => UInt64Array::from_unary(values.as_binary::<i64>(), XxHash3_64::oneshot),
        DataType::LargeUtf8 | DataType::Binary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
            hash_values(&cast(values, &DataType::LargeBinary)?)?
        }
        DataType::Dictionary(..) => {
            let dictionary = values.as_any_dictionary();
            take(&hash_values(dictionary.values())?, dictionary.keys(), None)?.as_primitive().clone()
        }
        DataType::Float16 | DataType::Float32 => hash_values(&cast(values, &DataType::Float64)?)?,
        DataType::Boolean | DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 | DataType::Duration(_) => {
            hash_values(&cast(values, &DataType::Int64)?)?
        }
        integer if integer.is_integer() => hash_values(&cast(values, &DataType::Int64)?)?,
        _ => {
            let options = FormatOptions::new().with_null("\0").with_quoted_strings(true);
            let formatter = ArrayFormatter::try_new(values, &options)?;
            each(&|row| XxHash3_64::oneshot(formatter.value(row).to_string().as_bytes()))
        }
    })
}

/// What a sketch knows of a key: the hashes themselves while they take less room than the sketch's bytes.
pub enum Seen {
    Exact(HashSet<u64, BuildHasherDefault<AlreadyHashed>>),
    Sketched(Box<[u8]>),
}

impl Default for Seen {
    fn default() -> Self {
        Self::Exact(HashSet::default())
    }
}

impl Seen {
    /// Roughly what a hash takes in the set, with its share of empty room.
    pub const BYTES_PER_HASH: usize = 11;

    pub fn state_fields(sketch: &str) -> [(&str, DataType); 2] {
        [("hashes", Vec::<u64>::data_type()), (sketch, DataType::LargeBinary)]
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Exact(hashes) => hashes.capacity() * Self::BYTES_PER_HASH,
            Self::Sketched(bytes) => bytes.len(),
        }
    }

    pub fn save<'a>(slots: impl Iterator<Item = &'a Self>) -> Vec<ArrayRef> {
        let parts = slots.map(|seen| match seen {
            Self::Exact(hashes) => {
                let mut hashes: Vec<u64> = hashes.iter().copied().collect();
                hashes.sort_unstable();
                (Some(hashes), None)
            }
            Self::Sketched(bytes) => (None, Some(&**bytes)),
        });
        let (hashes, sketches): (Vec<_>, Vec<_>) = parts.unzip();
        vec![Value::write(hashes.into_iter()), Arc::new(LargeBinaryArray::from(sketches))]
    }

    pub fn load(columns: &[ArrayRef], sketch_bytes: usize) -> Result<Vec<Self>> {
        let parts = Vec::<u64>::read(&columns[0]).into_iter().zip(columns[1].as_binary::<i64>());
        let slots = parts.map(|parts| match parts {
            (Some(hashes), None) => Ok(Self::Exact(hashes.into_iter().collect())),
            (None, Some(bytes)) if bytes.len() == sketch_bytes => Ok(Self::Sketched(bytes.into())),
            _ => exec_err!("its saved sketch has another size"),
        });
        slots.collect()
    }
}

#[derive(Default)]
pub struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = XxHash3_64::oneshot_with_seed(self.0, bytes);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}
