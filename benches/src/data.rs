//! Rows for the benchmarks that run from memory, and the clock that they share.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace::arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};
use tailrace::{Database, Result};

/// The columns of [`events`].
pub const COLUMNS: &str = "id BIGINT, k BIGINT, v BIGINT, ts TIMESTAMP";

pub fn scramble(number: i64) -> i64 {
    let mixed = (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 24) as i64
}

pub fn value(id: i64) -> i64 {
    scramble(!id) % 1_000_000
}

/// The rows with these ids, a microsecond apart.
pub fn events(ids: Range<i64>, key: impl Fn(i64) -> i64) -> Result<RecordBatch> {
    let column =
        |value: &dyn Fn(i64) -> i64| Arc::new(Int64Array::from_iter_values(ids.clone().map(value))) as ArrayRef;
    Ok(RecordBatch::try_from_iter([
        ("id", column(&|id| id)),
        ("k", column(&key)),
        ("v", column(&value)),
        ("ts", Arc::new(TimestampMicrosecondArray::from_iter_values(ids.clone()))),
    ])?)
}

pub fn fill(db: &Database, name: &str, rows: i64, key: impl Fn(i64) -> i64) -> Result<()> {
    const BATCH: i64 = 32_768;
    let mut firsts = (0..rows).step_by(BATCH as usize);
    firsts.try_for_each(|first| db.push(name, events(first..rows.min(first + BATCH), &key)?).wait())
}

pub fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed())
}

/// The time below which this share of `times` lies, in microseconds.
pub fn percentile(times: &mut [Duration], share: f64) -> f64 {
    times.sort();
    times[((times.len() - 1) as f64 * share) as usize].as_secs_f64() * 1e6
}
