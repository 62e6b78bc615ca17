//! Hashes that stay the same across runs, machines and versions, because sketches are saved.

use arrow::array::{Array, AsArray, UInt64Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use twox_hash::XxHash3_64;

/// XXH3 of a word's eight bytes. A call to the general function would take longer than this does.
#[inline(always)]
fn word(bits: u64) -> u64 {
    const FACTOR: u64 = 0x9fb2_1c65_1e98_df25;
    let keyed = bits.rotate_left(32) ^ 0xc73a_b174_c5ec_d5a2;
    let mixed = (keyed ^ keyed.rotate_left(49) ^ keyed.rotate_left(24)).wrapping_mul(FACTOR);
    let mixed = (mixed ^ ((mixed >> 35) + 8)).wrapping_mul(FACTOR);
    mixed ^ (mixed >> 28)
}

/// Likewise, of the sixteen bytes of `second` and then `first`.
#[inline(always)]
pub fn hash_pair(first: u64, second: u64) -> u64 {
    let (low, high) = (second ^ 0x6782_737b_ea42_39b9, first ^ 0xaf56_bc3b_0996_523a);
    let product = u128::from(low) * u128::from(high);
    let folded = product as u64 ^ (product >> 64) as u64;
    let sum = low.swap_bytes().wrapping_add(high).wrapping_add(folded).wrapping_add(16);
    let mixed = (sum ^ (sum >> 37)).wrapping_mul(0x1656_6791_9e37_79f9);
    mixed ^ (mixed >> 32)
}

/// The hash of each value, whatever its width or encoding; NULL for NULL.
pub fn hash_values(values: &dyn Array) -> Result<UInt64Array> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_pairs_hash_as_their_bytes_do() {
        let mut last = u64::MAX;
        for bits in (0..1000).map(|step| u64::wrapping_pow(3, step) - 1) {
            assert_eq!(word(bits), XxHash3_64::oneshot(&bits.to_le_bytes()));
            assert_eq!(hash_pair(last, bits), XxHash3_64::oneshot(&[bits, last].map(u64::to_le_bytes).concat()));
            last = bits;
        }
    }
}
