//! Finds the windows that take each row of a batch, and turns windows' numbers into their bounds.

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType;

use super::Windows;
use super::windows::floor_div;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::operators::Dropped;
use crate::time::{Time, instant, ticks, timestamps};

/// Rows, each with the numbers of the first and the last window that take it.
pub(super) struct Assigned {
    pub delta: Delta,
    pub first: Vec<i64>,
    /// Empty if the windows do not overlap.
    pub last: Vec<i64>,
}

/// A [pane](super::windows::Pane) in ticks, so that the rows after the one that found it cost two comparisons.
#[derive(Default, Clone, Copy)]
struct Recent {
    first: i64,
    last: i64,
    from: i64,
    until: i64,
}

pub(super) fn out_of_range(time: Time) -> Error {
    Error::data(format!("the window of the event time {} reaches outside the range of its type", instant(time)))
        .with_hint("leave such rows out with WHERE, or use a timestamp of a coarser unit")
}

impl Windows {
    #[inline]
    fn recent(&self, time: Time) -> Result<Recent> {
        let pane = self.pane(time);
        // No window is longer than 2^64 ns, so the bounds need a closer look only near the ends of the range.
        let furthest = Time::from(i64::MAX) * self.unit().nanos();
        let fits = time.abs() < furthest - (1 << 64)
            || pane.first > pane.last
            || (self.start(pane.first) >= -furthest && self.end(pane.last) < furthest);
        let ticks = |time: Time| floor_div(time, self.unit().nanos()).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        match (i64::try_from(pane.first), i64::try_from(pane.last)) {
            (Ok(first), Ok(last)) if fits && last < i64::MAX - 1 => {
                Ok(Recent { first, last, from: ticks(pane.from), until: ticks(pane.until) })
            }
            _ => Err(out_of_range(time)),
        }
    }

    /// [`Assigned::first`] and [`Assigned::last`] of evenly spaced windows, at one cost in any order of `times`.
    fn by_division(&self, times: &[i64]) -> Option<[Vec<i64>; 2]> {
        let (advance, tick) = (self.even_advance()?, self.unit().nanos());
        let extremes = |(least, most): (i64, i64), &time: &i64| (least.min(time), most.max(time));
        let (least, most) = times.iter().fold((*times.first()?, times[0]), extremes);
        let earliest = self.recent(Time::from(least) * tick).ok()?;
        self.recent(Time::from(most) * tick).ok()?;
        most.abs_diff(least).checked_add(advance)?;
        let inverse = u64::MAX.checked_div(advance)?;
        // The numbers that are `window` from `since`, and one more with every advance.
        let numbers = |window: i64, since: Time| {
            if most < earliest.until {
                return vec![window; times.len()];
            }
            let lead = (Time::from(least) - floor_div(since, tick)) as u64;
            let number = |&time: &i64| {
                let distance = time.wrapping_sub(least) as u64 + lead;
                // This is the quotient, or one less.
                let steps = ((u128::from(distance) * u128::from(inverse)) >> 64) as u64;
                window.wrapping_add((steps + u64::from(distance - steps * advance >= advance)) as i64)
            };
            times.iter().map(number).collect()
        };
        let first = numbers(earliest.first, self.end(i128::from(earliest.first) - 1));
        Some([
            first,
            if self.overlap() { numbers(earliest.last, self.start(earliest.last.into())) } else { Vec::new() },
        ])
    }

    /// Leaves out the rows that no window takes. Counts those without a time, and those that are late for any window.
    pub(super) fn assign(&self, delta: &Delta, time: usize, grace: Time, dropped: &mut Dropped) -> Result<Assigned> {
        let column = delta.batch.column(time);
        if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
            dropped.timeless += nulls.null_count() as u64;
            return self.assign(&delta.filter(&BooleanArray::new(nulls.inner().clone(), None))?, time, grace, dropped);
        }
        let (times, tick, overlap) = (ticks(column), self.unit().nanos(), self.overlap());
        let marks = delta.watermark_ticks(self.unit());
        let any_late =
            marks.iter().any(|marks| marks.iter().zip(&times).fold(false, |any, (mark, time)| any | (mark > time)));
        if !any_late && let Some([first, last]) = self.by_division(&times) {
            return Ok(Assigned { delta: Delta { watermarks: None, ..delta.clone() }, first, last });
        }
        let mut first = Vec::with_capacity(times.len());
        let mut last = Vec::with_capacity(if overlap { times.len() } else { 0 });
        let mut left_out = Vec::new();
        // Rows out of order mostly go back and forth between two panes.
        let [mut pane, mut other] = [Recent::default(); 2];
        for (row, &time) in times.iter().enumerate() {
            if time < pane.from || time >= pane.until {
                std::mem::swap(&mut pane, &mut other);
                if time < pane.from || time >= pane.until {
                    pane = self.recent(Time::from(time) * tick)?;
                }
            }
            let mut open = pane.first;
            if let Some(marks) = &marks
                && marks[row] >= pane.until
                && pane.first <= pane.last
            {
                let mark = Time::from(marks[row]) * tick - grace;
                open = open.max(self.first_open(mark));
                if open > pane.first {
                    dropped.add_late(mark + tick - self.end(pane.first.into()));
                }
            }
            if open > pane.last {
                left_out.push(row);
                continue;
            }
            first.push(open);
            if overlap {
                last.push(pane.last);
            }
        }
        let mut delta = Delta { watermarks: None, ..delta.clone() };
        if !left_out.is_empty() {
            let mut left_out = left_out.into_iter().peekable();
            let keep = BooleanBuffer::collect_bool(delta.len(), |row| left_out.next_if_eq(&row).is_none());
            delta = delta.filter(&BooleanArray::new(keep, None))?;
        }
        Ok(Assigned { delta, first, last })
    }

    /// The columns `window_start` and `window_end` of windows that took a row.
    pub(super) fn bounds(&self, windows: &[i64], data_type: &DataType) -> [ArrayRef; 2] {
        let (mut starts, mut ends) = (Vec::with_capacity(windows.len()), Vec::with_capacity(windows.len()));
        let ticks = |time: Time| floor_div(time, self.unit().nanos()) as i64;
        for run in windows.chunk_by(|left, right| left == right) {
            starts.resize(starts.len() + run.len(), ticks(self.start(run[0].into())));
            ends.resize(starts.len(), ticks(self.end(run[0].into())));
        }
        [starts, ends].map(|ticks| timestamps(data_type, ticks, None))
    }
}
