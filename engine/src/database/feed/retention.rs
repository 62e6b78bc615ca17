//! `WITH (retention = ...)`: which rows of a log or a view have grown too old, and which are present.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, BooleanArray};

use super::Feed;
use super::entries::Entry;
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::runtime::Contents;
use crate::time::{START, Time, Unit, shift, ticks};

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub keep: Time,
    /// The column that tells a row's age, and its bound. Without one, age counts from when the row was written.
    pub clock: Option<(usize, usize)>,
}

#[derive(Debug)]
pub(super) struct Ages {
    /// The greatest time of any row so far.
    greatest: Time,
    /// A view's rows by their ticks, with their slots.
    rows: BTreeSet<(i64, u32)>,
}

impl Default for Ages {
    fn default() -> Self {
        Self { greatest: START, rows: BTreeSet::new() }
    }
}

/// Each row that has a time, with its ticks.
fn known_times(column: &dyn Array) -> impl Iterator<Item = (usize, i64)> {
    let ticks = ticks(column);
    (0..column.len()).filter(|&row| column.is_valid(row)).map(move |row| (row, ticks[row]))
}

impl Feed {
    fn age_column(&self) -> Option<usize> {
        Some(self.plan.retention?.clock?.0)
    }

    fn unit(&self, column: usize) -> Unit {
        Unit::of(self.plan.schema.field(column).data_type())
    }

    /// The time by which a new entry is judged.
    pub(super) fn note_entry(&mut self, delta: &Delta, now: Time) -> Time {
        let Some(column) = self.plan.event_time.filter(|_| self.contents.is_none()) else { return now };
        let newest = known_times(delta.batch.column(column)).map(|(_, ticks)| ticks).max();
        // A row from the far future must neither empty the log nor stay in it for ever.
        let newest = newest.map_or(self.ages.greatest, |ticks| self.unit(column).time(ticks).min(now));
        self.ages.greatest = self.ages.greatest.max(newest);
        newest
    }

    pub(super) fn note_rows(&mut self, delta: &Delta, slots: &[u32]) {
        let (Some(column), Some(contents)) = (self.age_column(), &self.contents) else { return };
        for (row, ticks) in known_times(delta.batch.column(column)) {
            if contents.holds(slots[row]) {
                self.ages.rows.insert((ticks, slots[row]));
            } else {
                self.ages.rows.remove(&(ticks, slots[row]));
            }
        }
        let last = self.ages.rows.last().map_or(START, |&(ticks, _)| self.unit(column).time(ticks));
        self.ages.greatest = self.ages.greatest.max(last);
    }

    pub(super) fn note_all(&mut self) -> Result<()> {
        self.ages = Ages::default();
        match &self.contents {
            None => self.ages.greatest = self.entries.from(0).map(|entry| entry.newest).max().unwrap_or(START),
            Some(contents) if self.age_column().is_some() => {
                let slots = contents.slots();
                let rows = contents.read(&slots)?;
                self.note_rows(&rows, &slots);
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Withdraws the rows of a view that are too old, and can no longer change.
    pub(super) fn expire_rows(&mut self, commit: u64) -> Result<()> {
        let Some(Retention { keep, clock: Some((column, bound)) }) = self.plan.retention else { return Ok(()) };
        let cutoff = self.unit(column).ceil(shift(self.bounds[bound].min(self.ages.greatest), -keep));
        let old: Vec<u32> = self.ages.rows.range(..(cutoff, 0)).map(|&(_, slot)| slot).collect();
        for slots in old.chunks(BATCH_ROWS) {
            let Some(contents) = &self.contents else { break };
            let rows = contents.read(slots)?;
            self.groups.expire(self.plan.windows, &rows);
            let weights = (0..rows.len()).map(|row| -rows.weight(row)).collect();
            self.append(commit, Delta::weighted(rows.batch, weights), START)?;
        }
        Ok(())
    }

    /// A log's rows before this time are too old.
    pub(super) fn log_cutoff(&self, now: Time) -> Time {
        self.plan.retention.map_or(START, |retention| {
            shift(if retention.clock.is_some() { self.ages.greatest } else { now }, -retention.keep)
        })
    }

    /// Where a new reader begins. A table's present rows come before that.
    pub fn first_position(&self, now: Time) -> u64 {
        let cutoff = self.log_cutoff(now);
        let first = self.entries.from(0).find(|entry| self.contents.is_none() && entry.newest >= cutoff);
        first.map_or(self.entries.end, |entry| entry.number)
    }

    /// The present rows. A log leaves out the old ones that it still keeps for some job.
    pub fn present(&self, now: Time) -> Result<Vec<Delta>> {
        self.present_in_archive(now)?().chain(self.present_in_memory(now)?.into_iter().map(Ok)).collect()
    }

    /// The first of them, which are read anew for each call, and need no lock.
    pub fn present_in_archive(&self, now: Time) -> Result<Contents> {
        let (cutoff, young) = (self.log_cutoff(now), self.young(now));
        let pieces = self.entries.archived_where(|entry| entry.newest >= cutoff)?;
        Ok(Arc::new(move || Box::new(pieces.clone().into_iter().map(move |rows| young(&rows.read()?)))))
    }

    /// The rest of them.
    pub fn present_in_memory(&self, now: Time) -> Result<Vec<Delta>> {
        if let Some(contents) = &self.contents {
            return contents.all();
        }
        let cutoff = self.log_cutoff(now);
        self.entries
            .from(0)
            .filter(|entry| entry.newest >= cutoff)
            .filter_map(Entry::held)
            .map(self.young(now))
            .collect()
    }

    /// Picks the rows of a log's entry that are not too old.
    fn young(&self, now: Time) -> impl Fn(&Delta) -> Result<Delta> + Copy + Send + Sync + use<> {
        let least = self.age_column().map(|column| (column, self.unit(column).ceil(self.log_cutoff(now))));
        move |delta| {
            let Some((column, least)) = least else { return Ok(delta.clone()) };
            let mut keep = vec![true; delta.len()];
            known_times(delta.batch.column(column)).for_each(|(row, ticks)| keep[row] = ticks >= least);
            delta.filter(&BooleanArray::from(keep))
        }
    }
}
