//! Hashes that stay the same across runs, machines and versions, because sketches are saved.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt64Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, exec_err};
use twox_hash::XxHash3_64;

use crate::Value;
use crate::slots::prefetch;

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
    Exact(Hashes),
    Sketched(Box<[u8]>),
}

impl Default for Seen {
    fn default() -> Self {
        Self::Exact(Hashes::default())
    }
}

impl Seen {
    /// The most that a hash takes in the set, with its share of free cells.
    pub const BYTES_PER_HASH: usize = 22;

    pub fn state_fields(sketch: &str) -> [(&str, DataType); 2] {
        [("hashes", Vec::<u64>::data_type()), (sketch, DataType::LargeBinary)]
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Exact(hashes) => size_of_val(&*hashes.cells),
            Self::Sketched(bytes) => bytes.len(),
        }
    }

    /// Fetches where `hash` would be in the set.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        if let Self::Exact(hashes) = self {
            prefetch(hashes.cells.get(hashes.home(hash)..=hashes.home(hash)).unwrap_or_default());
        }
    }

    pub fn save<'a>(slots: impl Iterator<Item = &'a Self>) -> Vec<ArrayRef> {
        let parts = slots.map(|seen| match seen {
            Self::Exact(hashes) => {
                let mut hashes: Vec<u64> = hashes.iter().collect();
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
            (Some(hashes), None) => {
                let mut set = Hashes::default();
                for hash in hashes {
                    set.insert(hash);
                }
                Ok(Self::Exact(set))
            }
            (None, Some(bytes)) if bytes.len() == sketch_bytes => Ok(Self::Sketched(bytes.into())),
            _ => exec_err!("its saved sketch has another size"),
        });
        slots.collect()
    }
}

/// A set of hashes, by linear probing. Unlike a general set, it can say which memory a lookup is going to touch.
#[derive(Default)]
pub struct Hashes {
    /// A power of two of them, or none. Zero marks a free one, so the hash 0 is kept as 1.
    cells: Box<[u64]>,
    len: usize,
}

impl Hashes {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.cells.iter().copied().filter(|&hash| hash != 0)
    }

    #[inline]
    fn home(&self, hash: u64) -> usize {
        hash as usize & self.cells.len().wrapping_sub(1)
    }

    /// Whether the hash is new.
    #[inline]
    pub fn insert(&mut self, hash: u64) -> bool {
        if self.len * 4 >= self.cells.len() * 3 {
            self.grow();
        }
        let hash = hash.max(1);
        let mut at = self.home(hash);
        while self.cells[at] != hash && self.cells[at] != 0 {
            at = self.home(at as u64 + 1);
        }
        let new = std::mem::replace(&mut self.cells[at], hash) == 0;
        self.len += usize::from(new);
        new
    }

    #[inline(never)]
    fn grow(&mut self) {
        let larger = Self { cells: vec![0; (self.cells.len() * 2).max(8)].into(), len: 0 };
        for hash in std::mem::replace(self, larger).iter() {
            self.insert(hash);
        }
    }
}
