//! ISO 8601 for timestamps in UTC or without a zone, which most results are full of, without chrono's cost a row.

use chrono::{Datelike, NaiveDate};
use tailrace::arrow::array::Array;
use tailrace::arrow::buffer::ScalarBuffer;
use tailrace::arrow::datatypes::{DataType, TimeUnit};

const SECONDS_A_DAY: i64 = 86_400;

pub struct Timestamps {
    ticks: ScalarBuffer<i64>,
    ticks_a_second: i64,
    is_utc: bool,
    /// The last day written, and its text.
    day: Option<(i64, String)>,
}

impl Timestamps {
    /// `None` unless the column is such timestamps, all with years of four digits.
    pub fn new(column: &dyn Array) -> Option<Self> {
        let DataType::Timestamp(unit, zone) = column.data_type() else { return None };
        let is_utc = match zone.as_deref() {
            None => false,
            Some("UTC" | "+00:00") => true,
            Some(_) => return None,
        };
        let ticks_a_second = match unit {
            TimeUnit::Second => 1,
            TimeUnit::Millisecond => 1_000,
            TimeUnit::Microsecond => 1_000_000,
            TimeUnit::Nanosecond => 1_000_000_000,
        };
        let data = column.to_data();
        let ticks = ScalarBuffer::<i64>::new(data.buffers()[0].clone(), data.offset(), data.len());
        let years_1_to_9999 =
            (-62_135_596_800i64).saturating_mul(ticks_a_second)..253_402_300_800i64.saturating_mul(ticks_a_second);
        ticks.iter().all(|tick| years_1_to_9999.contains(tick)).then_some(Self {
            ticks,
            ticks_a_second,
            is_utc,
            day: None,
        })
    }

    pub fn write(&mut self, row: usize, out: &mut Vec<u8>) {
        let tick = self.ticks[row];
        let seconds = tick.div_euclid(self.ticks_a_second);
        let (day, second) = (seconds.div_euclid(SECONDS_A_DAY), seconds.rem_euclid(SECONDS_A_DAY));
        self.day.take_if(|(last, _)| *last != day);
        let (_, date) = self.day.get_or_insert_with(|| {
            let date = NaiveDate::from_epoch_days(day as i32).unwrap_or_default();
            (day, format!("{:04}-{:02}-{:02}", date.year(), date.month(), date.day()))
        });
        out.extend_from_slice(date.as_bytes());
        digits::<2>(b'T', second / 3600, out);
        digits::<2>(b':', second / 60 % 60, out);
        digits::<2>(b':', second % 60, out);
        match tick.rem_euclid(self.ticks_a_second) * (1_000_000_000 / self.ticks_a_second) {
            0 => {}
            nanos if nanos % 1_000_000 == 0 => digits::<3>(b'.', nanos / 1_000_000, out),
            nanos if nanos % 1_000 == 0 => digits::<6>(b'.', nanos / 1_000, out),
            nanos => digits::<9>(b'.', nanos, out),
        }
        if self.is_utc {
            out.push(b'Z');
        }
    }
}

fn digits<const N: usize>(separator: u8, mut number: i64, out: &mut Vec<u8>) {
    let mut text = [0; N];
    for digit in text.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
    out.push(separator);
    out.extend_from_slice(&text);
}
