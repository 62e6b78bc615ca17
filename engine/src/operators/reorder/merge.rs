//! Sorts chunks, and merges runs a bounded piece at a time.

use std::cmp::Ordering;

use arrow::array::{DynComparator, make_comparator};
use arrow::buffer::NullBuffer;

use super::chunk::{Chunk, Run};
use crate::delta::BATCH_ROWS;
use crate::error::Result;
use crate::state::{SortKey, by_time};

/// Fewer rows than this are not worth a piece of their own.
const LEAST_SHARE: usize = 1024;

/// The order (time, `then_by`, arrival), in which no two rows are equal.
pub struct Order {
    pub then_by: Vec<SortKey>,
    pub keep_timeless: bool,
}

impl Order {
    /// Compares a row of `left` with one of `right`.
    fn comparator<'a>(&self, left: &'a Chunk, right: &'a Chunk) -> Result<impl Fn(usize, usize) -> Ordering + use<'a>> {
        let by =
            |key: &SortKey| make_comparator(left.batch.column(key.column), right.batch.column(key.column), key.options);
        let then_by: Vec<DynComparator> = self.then_by.iter().map(by).collect::<Result<_, _>>()?;
        Ok(move |a: usize, b: usize| {
            left.times[a].cmp(&right.times[b]).then_with(|| {
                let unequal = then_by.iter().map(|compare| compare(a, b)).find(|ordering| ordering.is_ne());
                unequal.unwrap_or_else(|| left.arrivals[a].cmp(&right.arrivals[b]))
            })
        })
    }

    /// The rows of `chunk` in order, without those that lack a time unless they are kept. Some must remain.
    pub fn sort(&self, chunk: Chunk) -> Result<Chunk> {
        let came_in_order = chunk.arrivals.is_sorted();
        self.arrange(chunk, came_in_order)
    }

    /// The rows of sorted `parts`, in order.
    fn merge(&self, mut parts: Vec<Chunk>) -> Result<Chunk> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        parts.sort_unstable_by_key(|part| part.first_arrival);
        self.arrange(Chunk::concat(&parts)?, parts.is_sorted_by(|a, b| a.last_arrival < b.first_arrival))
    }

    /// `came_in_order` says that rows of one time are in the order of their arrival.
    fn arrange(&self, chunk: Chunk, came_in_order: bool) -> Result<Chunk> {
        let (times, arrivals) = (&chunk.times[..], &chunk.arrivals[..]);
        let mut has_ties = !came_in_order || !self.then_by.is_empty();
        let mut rows = match chunk.timed() {
            None if !times.is_sorted() => by_time(times),
            None if !has_ties => return Ok(chunk),
            None => (0..times.len() as u32).collect(),
            Some(timed) => timed_by_time(times, timed),
        };
        if let Some(timed) = chunk.timed().filter(|_| self.keep_timeless) {
            has_ties |= rows.last().is_some_and(|&last| times[last as usize] == i64::MAX);
            rows.extend((!timed.inner()).set_indices_u32());
        }
        if has_ties {
            let compare = self.comparator(&chunk, &chunk)?;
            for ties in rows.chunk_by_mut(|&a, &b| times[a as usize] == times[b as usize]) {
                match self.then_by.is_empty() {
                    true => ties.sort_by_key(|&row| arrivals[row as usize]),
                    false => ties.sort_by(|&a, &b| compare(a as usize, b as usize)),
                }
            }
        }
        if rows.len() == times.len() && rows.is_sorted() {
            return Ok(chunk);
        }
        chunk.take(rows, !self.keep_timeless)
    }

    /// Takes the next rows before `bound` (`i64::MAX`: any) out of `runs`, and drops the runs that this empties.
    pub fn next_piece(&self, runs: &mut Vec<Run>, bound: i64) -> Result<Option<Chunk>> {
        let is_due = |time: i64| time < bound || bound == i64::MAX;
        let mut due: Vec<&mut Run> = runs.iter_mut().filter(|run| is_due(run.first_time())).collect();
        due.sort_by_key(|run| run.first_time());
        let Some(first) = due.first_mut() else { return Ok(None) };

        // What comes before every other run needs no merging.
        let head = first.head()?;
        let rival = due.get(1).map(|run| run.first_time());
        let alone = head.times.partition_point(|&time| is_due(time) && rival.is_none_or(|rival| time < rival));
        let piece = if rival.is_none() || alone >= LEAST_SHARE.min(head.len()) {
            due[0].skip(alone);
            head.slice(0, alone)
        } else {
            let last_time = head.times[head.len() - 1];
            due.retain(|run| run.first_time() <= last_time);
            self.merge_heads(&mut due, is_due)?
        };
        runs.retain(|run| run.rows() > 0);
        Ok(Some(piece))
    }

    /// Each run offers its first rows. All are taken up to the earliest last one, since no row left can precede that.
    fn merge_heads(&self, runs: &mut [&mut Run], is_due: impl Fn(i64) -> bool) -> Result<Chunk> {
        let share = (BATCH_ROWS / runs.len()).max(LEAST_SHARE);
        let mut offers = Vec::with_capacity(runs.len());
        for run in runs.iter_mut() {
            let head = run.head()?;
            offers.push(head.slice(0, share.min(head.len())));
        }
        let mut limit = &offers[0];
        for offer in &offers[1..] {
            if self.comparator(offer, limit)?(offer.len() - 1, limit.len() - 1).is_lt() {
                limit = offer;
            }
        }
        let mut parts = Vec::with_capacity(runs.len());
        for (run, offer) in runs.iter_mut().zip(&offers) {
            let compare = self.comparator(offer, limit)?;
            let rows =
                partition_point(offer.len(), |row| is_due(offer.times[row]) && compare(row, limit.len() - 1).is_le());
            if rows > 0 {
                parts.push(offer.slice(0, rows));
                run.skip(rows);
            }
        }
        self.merge(parts)
    }
}

/// The rows that are `timed`, by time. The others are set aside, as they would crowd the rest into one bucket.
fn timed_by_time(times: &[i64], timed: &NullBuffer) -> Vec<u32> {
    let (mut rows, mut known) = (Vec::with_capacity(times.len()), Vec::with_capacity(times.len()));
    for (start, end) in timed.valid_slices() {
        rows.extend(start as u32..end as u32);
        known.extend_from_slice(&times[start..end]);
    }
    if known.is_sorted() {
        return rows;
    }
    let mut order = by_time(&known);
    order.iter_mut().for_each(|place| *place = rows[*place as usize]);
    order
}

/// How many of `0..length` are `before`, all of which come first.
fn partition_point(length: usize, before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, length);
    while low < high {
        let middle = low.midpoint(high);
        if before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
