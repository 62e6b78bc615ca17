//! Late rows: the rule that most operators share, and the count that the warning reports.

use arrow::array::{Array, BooleanArray};
use arrow::buffer::BooleanBuffer;

use serde::{Deserialize, Serialize};

use crate::delta::Delta;
use crate::error::Result;
use crate::time::{Time, Unit, ticks};

/// The rows that an operator left out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    pub late: u64,
    /// How much longer the delay would have had to be to keep every late row, in nanoseconds.
    pub further_delay: u64,
    /// Rows whose event time is NULL.
    pub timeless: u64,
}

impl Dropped {
    pub fn add_late(&mut self, further_delay: Time) {
        self.late += 1;
        self.further_delay = self.further_delay.max(u64::try_from(further_delay).unwrap_or(u64::MAX));
    }

    pub fn merge(&mut self, other: Self) {
        self.late += other.late;
        self.further_delay = self.further_delay.max(other.further_delay);
        self.timeless += other.timeless;
    }
}

impl Delta {
    /// Each row's `_watermark` in ticks of `unit`, rounded down, with `i64::MIN` for none. `None`: no row is late.
    pub fn watermark_ticks(&self, unit: Unit) -> Option<Vec<i64>> {
        let watermarks = self.watermarks.as_ref()?;
        let own = Unit::of(watermarks.data_type());
        let mut marks = ticks(watermarks).to_vec();
        if own != unit {
            marks.iter_mut().for_each(|mark| *mark = unit.floor(own.time(*mark)));
        }
        if let Some(nulls) = watermarks.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| marks[row] = i64::MIN);
        }
        Some(marks)
    }
}

/// Leaves out and counts the rows with `time < _watermark - grace`, and counts those whose `time` column is NULL,
/// which stay if `keep_timeless`. What remains is never late again.
pub fn drop_late(delta: &Delta, time: usize, grace: Time, keep_timeless: bool, dropped: &mut Dropped) -> Result<Delta> {
    let column = delta.batch.column(time);
    dropped.timeless += column.null_count() as u64;
    let mut keep = column.nulls().filter(|_| !keep_timeless).map(|nulls| nulls.inner().clone());
    let unit = Unit::of(column.data_type());
    if let Some(marks) = delta.watermark_ticks(unit) {
        let (times, grace) = (ticks(column), unit.floor(grace));
        let mut late = BooleanBuffer::collect_bool(delta.len(), |row| times[row] < marks[row].saturating_sub(grace));
        if let Some(nulls) = column.nulls() {
            late = &late & nulls.inner();
        }
        for row in late.set_indices() {
            dropped.add_late((Time::from(marks[row]) - Time::from(grace) - Time::from(times[row])) * unit.nanos());
        }
        keep = Some(keep.map_or_else(|| !&late, |keep| &keep & &!&late));
    }
    let decided = Delta { watermarks: None, ..delta.clone() };
    keep.map_or(Ok(decided.clone()), |keep| decided.filter(&BooleanArray::new(keep, None)))
}
