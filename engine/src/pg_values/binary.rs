//! Values in PostgreSQL's binary form.

use bytes::BufMut;

use super::column::Data;
use super::{EPOCH_DAYS, EPOCH_MICROS, PgType, Scalar, Values};

impl Values {
    /// Appends a row's length and value, in binary or as text, as a row of a result holds them.
    pub fn write_field(&self, row: usize, is_binary: bool, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_i32(-1);
        if !self.is_null(row) {
            if is_binary {
                self.write_binary(row, out)
            } else {
                self.write_text(row, out)
            }
            let length = (out.len() - start - 4) as i32;
            out[start..start + 4].copy_from_slice(&length.to_be_bytes());
        }
    }

    fn write_binary(&self, row: usize, out: &mut Vec<u8>) {
        match (&self.data, self.scalar) {
            (Data::Bool(values), _) => out.push(values.value(row).into()),
            (Data::Integer(values), Scalar::Int2) => out.put_i16(values[row] as i16),
            (Data::Integer(values), Scalar::Int4) => out.put_i32(values[row] as i32),
            (Data::Integer(values) | Data::Time(values), _) => out.put_i64(values[row]),
            (Data::Float4(values), _) => out.put_f32(values[row]),
            (Data::Float8(values), _) => out.put_f64(values[row]),
            (Data::Text(values), Scalar::Numeric) => numeric(values.value(row), out),
            (Data::Text(values), scalar) => {
                // The version of the form.
                out.extend((scalar == Scalar::Jsonb).then_some(1));
                out.extend_from_slice(values.value(row).as_bytes());
            }
            (Data::Bytes(values), _) => out.extend_from_slice(values.value(row)),
            (Data::Date(values), _) => out.put_i32(values[row].saturating_sub(EPOCH_DAYS)),
            (Data::Timestamp(values), _) => out.put_i64(values[row].saturating_sub(EPOCH_MICROS)),
            (Data::Interval(values), _) => {
                out.put_i64(values[row].nanoseconds / 1000);
                out.put_i32(values[row].days);
                out.put_i32(values[row].months);
            }
            (Data::Array(offsets, items), scalar) => {
                let rows = offsets[row] as usize..offsets[row + 1] as usize;
                // The number of dimensions, whether there are NULLs, the items' type, and each dimension's extent.
                out.put_i32((!rows.is_empty()).into());
                out.put_i32(rows.clone().any(|item| items.is_null(item)).into());
                out.put_u32(PgType::from(scalar).oid());
                if !rows.is_empty() {
                    out.put_i32(rows.len() as i32);
                    out.put_i32(1);
                }
                rows.for_each(|item| items.write_field(item, true, out));
            }
        }
    }
}

/// Plain decimal digits as groups of four, counted from the point.
fn numeric(text: &str, out: &mut Vec<u8>) {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let group = |digits: &[u8]| digits.iter().fold(0, |sum, digit| 10 * sum + i16::from(digit & 15));
    let before = whole.as_bytes().rchunks(4).rev().map(group);
    let after = fraction.as_bytes().chunks(4).map(|digits| group(digits) * 10_i16.pow(4 - digits.len() as u32));
    let groups: Vec<i16> = before.chain(after).collect();
    let first = groups.iter().position(|&group| group != 0).unwrap_or(0);
    let end = groups.iter().rposition(|&group| group != 0).map_or(0, |last| last + 1);
    out.put_i16((end - first) as i16);
    out.put_i16(if end == 0 { 0 } else { whole.len().div_ceil(4) as i16 - 1 - first as i16 });
    out.put_u16(if unsigned.len() < text.len() { 0x4000 } else { 0 });
    out.put_i16(fraction.len() as i16);
    groups[first..end].iter().for_each(|&group| out.put_i16(group));
}
