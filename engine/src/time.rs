//! Event time: bounds in nanoseconds, and the ticks of a timestamp column.

use arrow::array::{Array, ArrayRef, make_array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, TimeUnit};

/// An instant since the Unix epoch, or a duration, in nanoseconds. Wide enough for a timestamp of any unit.
pub type Time = i128;

/// The bound of an input that has promised nothing yet.
pub const START: Time = Time::MIN;
/// The bound of an input that has ended.
pub const END: Time = Time::MAX;

pub const SECOND: Time = 1_000_000_000;
pub const DAY: Time = 86_400 * SECOND;

/// Moves a bound, leaving [`START`] and [`END`] where they are.
pub fn shift(bound: Time, by: Time) -> Time {
    if bound == START || bound == END { bound } else { bound.saturating_add(by) }
}

/// The length of one tick of a timestamp column. In ticks, `i64::MIN` and `i64::MAX` stand for [`START`] and [`END`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Unit(Time);

impl Unit {
    /// The unit of a timestamp type. Anything else counts in nanoseconds.
    pub fn of(data_type: &DataType) -> Self {
        Self(match data_type {
            DataType::Timestamp(TimeUnit::Second, _) => SECOND,
            DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000_000,
            DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000,
            _ => 1,
        })
    }

    pub fn nanos(self) -> Time {
        self.0
    }

    /// The last tick at or before `time`; of a duration, its whole ticks.
    pub fn floor(self, time: Time) -> i64 {
        time.div_euclid(self.0).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    /// The first tick at or after `time`.
    pub fn ceil(self, time: Time) -> i64 {
        self.floor(shift(time, self.0 - 1))
    }

    pub fn time(self, ticks: i64) -> Time {
        match ticks {
            i64::MIN => START,
            i64::MAX => END,
            ticks => Time::from(ticks) * self.0,
        }
    }
}

/// The ticks of a timestamp column of any unit, without copying. Those of NULLs are arbitrary.
pub fn ticks(column: &dyn Array) -> ScalarBuffer<i64> {
    let data = column.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// A column of the timestamp type `data_type`.
pub fn timestamps(data_type: &DataType, ticks: impl Into<ScalarBuffer<i64>>, nulls: Option<NullBuffer>) -> ArrayRef {
    let plain = arrow::array::Int64Array::new(ticks.into(), nulls).into_data();
    make_array(plain.into_builder().data_type(data_type.clone()).build().expect("timestamps are 64-bit integers"))
}

/// A duration in words, in the largest unit that measures it exactly: `90 minutes`.
pub fn describe(duration: Time) -> String {
    let units = [
        (DAY, "day"),
        (3600 * SECOND, "hour"),
        (60 * SECOND, "minute"),
        (SECOND, "second"),
        (1_000_000, "millisecond"),
        (1_000, "microsecond"),
    ];
    let fitting = units.into_iter().find(|(length, _)| duration % length == 0);
    let (length, name) = if duration == 0 { (SECOND, "second") } else { fitting.unwrap_or((1, "nanosecond")) };
    let count = duration / length;
    format!("{count} {name}{}", if count == 1 { "" } else { "s" })
}

/// An instant in ISO 8601, in UTC.
pub fn instant(time: Time) -> String {
    let seconds = i64::try_from(time.div_euclid(SECOND)).ok();
    match seconds.and_then(|seconds| chrono::DateTime::from_timestamp(seconds, time.rem_euclid(SECOND) as u32)) {
        Some(moment) => moment.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true),
        None if time < 0 => "-infinity".into(),
        None => "infinity".into(),
    }
}

pub fn is_utc(zone: &str) -> bool {
    matches!(zone, "UTC" | "+00:00" | "Z" | "Etc/UTC")
}
