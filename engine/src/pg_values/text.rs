//! Values as the text that PostgreSQL prints and reads, with ISO dates and in UTC.

use std::io::Write;

use arrow::datatypes::IntervalMonthDayNano;
use chrono::{Datelike, NaiveDate};
use lexical_core::ToLexical;

use super::column::Data;
use super::{DAY_MICROS, Scalar, Values};

impl Values {
    /// Appends the value of a row that is not NULL.
    pub fn write_text(&self, row: usize, out: &mut Vec<u8>) {
        match &self.data {
            Data::Bool(values) => out.push(if values.value(row) { b't' } else { b'f' }),
            Data::Integer(values) => number(values[row], out),
            Data::Float4(values) => float(values[row], out),
            Data::Float8(values) => float(values[row], out),
            Data::Text(values) => out.extend_from_slice(values.value(row).as_bytes()),
            Data::Bytes(values) => {
                out.extend_from_slice(b"\\x");
                let digit = |half: u8| b"0123456789abcdef"[usize::from(half)];
                out.extend(values.value(row).iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
            }
            Data::Date(values) => dated(values[row].into(), out, |_| {}),
            Data::Time(values) => clock(values[row].unsigned_abs(), out),
            Data::Timestamp(values) => dated(values[row].div_euclid(DAY_MICROS), out, |out| {
                out.push(b' ');
                clock(values[row].rem_euclid(DAY_MICROS) as u64, out);
                if self.scalar == Scalar::TimestampTz {
                    out.extend_from_slice(b"+00");
                }
            }),
            Data::Interval(values) => interval(values[row], out),
            Data::Array(offsets, items) => {
                out.push(b'{');
                for item in offsets[row]..offsets[row + 1] {
                    out.extend((item > offsets[row]).then_some(b','));
                    items.write_item(item as usize, out);
                }
                out.push(b'}');
            }
        }
    }

    fn write_item(&self, row: usize, out: &mut Vec<u8>) {
        if self.is_null(row) {
            return out.extend_from_slice(b"NULL");
        }
        let start = out.len();
        self.write_text(row, out);
        let is_special = |byte: &u8| b"{},\"\\ \t\n\r\x0b\x0c".contains(byte);
        if out.len() == start || out[start..].eq_ignore_ascii_case(b"null") || out[start..].iter().any(is_special) {
            let plain = out.split_off(start);
            out.push(b'"');
            for byte in plain {
                out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\'));
                out.push(byte);
            }
            out.push(b'"');
        }
    }
}

fn number(value: impl ToLexical, out: &mut Vec<u8>) {
    out.extend_from_slice(lexical_core::write(value, &mut [0; 64]));
}

fn float(value: impl ToLexical + Into<f64>, out: &mut Vec<u8>) {
    match value.into() {
        f64::INFINITY => out.extend_from_slice(b"Infinity"),
        f64::NEG_INFINITY => out.extend_from_slice(b"-Infinity"),
        _ => {
            number(value, out);
            // Without the fraction, a whole number also fits an integer column.
            out.truncate(out.strip_suffix(b".0").map_or(out.len(), <[u8]>::len));
        }
    }
}

fn padded(value: u64, digits: u32, out: &mut Vec<u8>) {
    out.extend(std::iter::repeat_n(b'0', digits.saturating_sub(value.max(1).ilog10() + 1) as usize));
    number(value, out);
}

/// A day since 1970, then whatever `rest` writes, then the era. Days beyond the calendar are infinite.
fn dated(days: i64, out: &mut Vec<u8>, rest: impl FnOnce(&mut Vec<u8>)) {
    let Some(date) = i32::try_from(days).ok().and_then(NaiveDate::from_epoch_days) else {
        return out.extend_from_slice(if days < 0 { b"-infinity" } else { b"infinity" });
    };
    let (is_common_era, year) = date.year_ce();
    padded(year.into(), 4, out);
    for part in [date.month(), date.day()] {
        out.push(b'-');
        padded(part.into(), 2, out);
    }
    rest(out);
    if !is_common_era {
        out.extend_from_slice(b" BC");
    }
}

fn clock(micros: u64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    padded(seconds / 3600, 2, out);
    for part in [seconds / 60 % 60, seconds % 60] {
        out.push(b':');
        padded(part, 2, out);
    }
    if fraction > 0 {
        out.push(b'.');
        padded(fraction, 6, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

fn interval(IntervalMonthDayNano { months, days, nanoseconds }: IntervalMonthDayNano, out: &mut Vec<u8>) {
    let (start, micros, mut sign) = (out.len(), nanoseconds / 1000, "");
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if count != 0 {
            // A part that follows a negative one shows its sign.
            let plus = if count > 0 { sign } else { "" };
            let _ = write!(out, "{plus}{count} {unit}{} ", if count == 1 { "" } else { "s" });
            sign = if count < 0 { "+" } else { "" };
        }
    }
    if micros == 0 && out.len() > start {
        out.pop();
    } else {
        out.extend_from_slice(if micros < 0 { b"-" } else { sign.as_bytes() });
        clock(micros.unsigned_abs(), out);
    }
}
