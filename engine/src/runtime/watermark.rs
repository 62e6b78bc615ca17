//! Gives each row of a partition its `_watermark`: the greatest earlier event time, less the delay.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
use serde::{Deserialize, Serialize};

use crate::delta::{Delta, batch_of};
use crate::error::Result;
use crate::plan::Layout;
use crate::time::{START, Time, Unit, shift, ticks, timestamps};

/// Writes a time as text, since JSON numbers are too narrow.
pub mod as_text {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use crate::time::Time;

    pub fn serialize<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(time)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// The watermark of one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    /// The greatest event time so far.
    #[serde(with = "as_text")]
    greatest: Time,
    /// The next row's `_watermark`.
    #[serde(with = "as_text")]
    bound: Time,
}

impl Default for Watermark {
    fn default() -> Self {
        Self { greatest: START, bound: START }
    }
}

/// What stamping a batch found.
pub(super) struct Stamped {
    pub watermarks: Option<ArrayRef>,
    /// The most that one row moved the greatest event time.
    pub leap: Time,
}

/// How far times lie from the greatest before them.
#[derive(Clone, Copy)]
struct Spread {
    greatest: i64,
    most_behind: i64,
    most_ahead: i64,
}

impl Spread {
    fn over(self, times: &[i64]) -> Self {
        let is_moderate = |bits: u64| bits >> 63 == 0;
        let shifted = |time: i64| time.wrapping_add(1 << 62) as u64;
        // Checking first that no difference can overflow is quicker than saturating each.
        match is_moderate(times.iter().fold(shifted(self.greatest), |bits, &time| bits | shifted(time))) {
            true => self.by(times, i64::wrapping_sub),
            false => self.by(times, i64::saturating_sub),
        }
    }

    #[inline(always)]
    fn by(mut self, times: &[i64], difference: impl Fn(i64, i64) -> i64) -> Self {
        for &time in times {
            let ahead = difference(time, self.greatest);
            (self.most_behind, self.most_ahead) = (ahead.min(self.most_behind), ahead.max(self.most_ahead));
            self.greatest = self.greatest.max(time);
        }
        self
    }
}

impl Watermark {
    /// No later row has a `_watermark` before this.
    pub fn bound(&self) -> Time {
        self.bound
    }

    pub(super) fn greatest(&self) -> Time {
        self.greatest
    }

    /// Moves it to `time`, unless it is past that.
    pub fn raise(&mut self, time: Time) {
        self.bound = self.bound.max(time);
    }

    /// Turns stored rows into those that queries see. With `always` they carry their watermarks even where none is
    /// late. After an error nothing has changed.
    pub fn admit(&mut self, layout: &Layout, stored: &RecordBatch, always: bool) -> Result<Delta> {
        let rows = stored.num_rows();
        let columns = layout.columns.iter().map(|column| column.evaluate(stored)?.into_array(rows));
        let batch = batch_of(&layout.schema, columns.collect::<Result<_, _>>()?, rows)?;
        let watermarks = match layout.event_time {
            Some((time, Some(delay))) => {
                let times = batch.column(time);
                self.stamp(times, delay, always || times.null_count() > 0).watermarks
            }
            _ => None,
        };
        Ok(Delta { batch, weights: None, watermarks })
    }

    pub(super) fn stamp(&mut self, column: &dyn Array, delay: Time, always: bool) -> Stamped {
        let unit = Unit::of(column.data_type());
        let (lag, floor, before) = (unit.ceil(delay), unit.ceil(self.bound), unit.floor(self.greatest));
        let times = ticks(column);
        let known: Vec<&[i64]> = match column.nulls().filter(|nulls| nulls.null_count() > 0) {
            Some(nulls) => nulls.valid_slices().map(|(start, end)| &times[start..end]).collect(),
            None => vec![&times[..]],
        };
        let all = || known.iter().copied().flatten().copied();
        // The first time of all is no leap, so the search starts from it.
        let start = if before == i64::MIN { all().find(|&time| time != i64::MIN).unwrap_or(before) } else { before };
        let Spread { greatest, most_behind, most_ahead } = known
            .iter()
            .fold(Spread { greatest: start, most_behind: 0, most_ahead: 0 }, |spread, run| spread.over(run));
        // Only a bound that was raised from outside is further on than the rows themselves have taken it.
        let is_below_floor = || floor > before.saturating_sub(lag) && all().any(|time| time < floor);
        let watermarks = (always || most_behind < -lag || is_below_floor()).then(|| {
            let times = known_ticks(column);
            let mut greatest = before;
            let mark = |&time: &i64| {
                let earlier = greatest;
                greatest = greatest.max(time);
                earlier.saturating_sub(lag).max(floor)
            };
            let marks: Vec<i64> = times.iter().map(mark).collect();
            let unknown = marks.partition_point(|&mark| mark == i64::MIN);
            let nulls = (unknown > 0).then(|| (0..marks.len()).map(|row| row >= unknown).collect::<NullBuffer>());
            timestamps(column.data_type(), marks, nulls)
        });
        // The last tick stands for the end of the input, which no row may bring about.
        self.greatest = self.greatest.max(unit.time(greatest.min(i64::MAX - 1)));
        self.raise(shift(self.greatest, -Time::from(lag) * unit.nanos()));
        Stamped { watermarks, leap: Time::from(most_ahead) * unit.nanos() }
    }

    /// Keeps track of the greatest event time where there is no watermark.
    pub(super) fn note_greatest(&mut self, column: &dyn Array) {
        let greatest = known_ticks(column).iter().copied().max().unwrap_or(i64::MIN);
        self.greatest = self.greatest.max(Unit::of(column.data_type()).time(greatest));
    }

    /// The row of `column` that would move the greatest event time most, and its time.
    pub(super) fn longest_leap(&self, column: &dyn Array) -> Option<(usize, Time)> {
        let (unit, times) = (Unit::of(column.data_type()), known_ticks(column));
        let mut greatest = if self.greatest == START { first_known(&times) } else { unit.floor(self.greatest) };
        let leaps = times.iter().enumerate().map(|(row, &time)| {
            let behind = greatest.saturating_sub(time);
            greatest = greatest.max(time);
            (behind, row)
        });
        leaps.min().map(|(_, row)| (row, unit.time(times[row])))
    }
}

/// The ticks of a column, with `i64::MIN` for NULL.
fn known_ticks(column: &dyn Array) -> arrow::buffer::ScalarBuffer<i64> {
    let times = ticks(column);
    match column.nulls().filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) => {
            let mut known = times.to_vec();
            (!nulls.inner()).set_indices().for_each(|row| known[row] = i64::MIN);
            known.into()
        }
        None => times,
    }
}

fn first_known(times: &[i64]) -> i64 {
    times.iter().copied().find(|&time| time != i64::MIN).unwrap_or(i64::MIN)
}
