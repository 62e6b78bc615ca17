//! The leaf that reads a source: it gives rows their watermarks, and says how far time has come.

pub mod bad_rows;
mod rows;
pub mod schedule;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::expressions::Column;

use self::bad_rows::{Triage, place};
use self::rows::{Evaluator, Rows};
use super::saved::{Findings, Instant, SavedPartition, SavedScan};
use super::{AtEnd, Environment, PARALLEL_ROWS, Reading, map_rows};
use crate::connectors::{Origin, Read, ReadRequest, Reader, Start};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::plan::ScanSpec;
use crate::pool::Pool;
use crate::time::{END, START, Time, Unit, instant, ticks};

const DEFAULT_BUFFER_BYTES: usize = 64 << 20;

pub struct Scan {
    pub spec: ScanSpec,
    reader: Box<dyn Reader>,
    evaluator: Arc<Evaluator>,
    pool: Pool,
    at_end: AtEnd,
    /// `None` where no row is late.
    pub delay: Option<Time>,
    partitions: Vec<Partition>,
    /// The least of the partitions' that count. It stays an instant when the scan ends.
    pub watermark: Time,
    pub has_ended: bool,
    /// It had ended before it was restored, and is read only to make sure that nothing has been added.
    pub is_checking: bool,
    /// It is read once the scans with an earlier turn have ended.
    pub turn: usize,
    /// While every partition is idle: a time of day, and the watermark then.
    idle_from: Option<(Time, Time)>,
    pub triage: Triage,
    findings: Findings,
    /// The rows of this step, and where each delta of them is from.
    pub ready: (Vec<Delta>, Vec<Origin>),
}

#[derive(Default)]
struct Partition {
    name: String,
    saved: SavedPartition,
    state: State,
    /// Since when it has had nothing to read.
    quiet_since: Option<Time>,
    /// Since when it has not been known whether it has anything to read.
    pending_since: Option<Time>,
    /// The file of its last rows.
    file: Option<Arc<str>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Active,
    /// It is read, but does not hold the watermark back.
    Idle,
    /// It holds the watermark back, but this run reads no more of it.
    Stopped,
    Ended,
}

/// Why a partition gave no more rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pause {
    Enough,
    Pending,
    Drained,
}

impl Scan {
    pub fn open(
        spec: &ScanSpec,
        schema: SchemaRef,
        environment: &Environment,
        reading: &Reading,
        saved: Option<&SavedScan>,
    ) -> Result<Self> {
        let has_ended = saved.is_some_and(|saved| saved.has_ended);
        let at_end = if spec.is_table || has_ended { AtEnd::Close } else { reading.at_end };
        let start = if let Start::At(time) = spec.policy.start { Some(time) } else { None };
        let range = (reading.from.max(start).unwrap_or(START), reading.to.unwrap_or(END));
        let range = Some(range).filter(|range| *range != (START, END) && !spec.is_table);
        let skippable = range.or(spec.source.cutover().map(|_| (START, END)));
        let stored_time = spec.event_time.as_ref().and_then(|time| time.expression.downcast_ref::<Column>());
        let reader = spec.source.open(ReadRequest {
            columns: spec.read.clone(),
            follow: at_end != AtEnd::Close,
            until_caught_up: matches!(at_end, AtEnd::Stop { .. }),
            position: saved.map(|saved| saved.position.clone()),
            start: spec.policy.start,
            time_range: stored_time.zip(skippable).map(|(time, (from, to))| (spec.read[time.index()], from, to)),
            pool: environment.pool.clone(),
            buffer_bytes: environment.memory_limit().map_or(usize::MAX, |limit| limit / 8).min(DEFAULT_BUFFER_BYTES),
        })?;
        let findings = saved.map(|saved| saved.findings.clone()).unwrap_or_default();
        let mut triage = Triage::new(&spec.policy)?;
        (triage.skipped, triage.first_skipped) = (findings.skipped, findings.first_skipped.clone());
        let partitions = saved.iter().flat_map(|saved| &saved.partitions);
        Ok(Self {
            spec: spec.clone(),
            reader,
            evaluator: Arc::new(Evaluator::new(spec, schema, range, triage.skips)),
            pool: environment.pool.clone(),
            at_end,
            delay: spec.event_time.as_ref().and_then(|time| time.delay).filter(|_| !reading.keep_late),
            partitions: partitions.map(|saved| Partition { saved: saved.clone(), ..Partition::default() }).collect(),
            watermark: saved.map_or(START, |saved| saved.watermark.0),
            has_ended,
            is_checking: has_ended && !spec.is_table,
            turn: 0,
            idle_from: None,
            triage,
            findings,
            ready: Default::default(),
        })
    }

    /// Has its one partition go on from the rows that led to `watermark`.
    pub fn seed(&mut self, watermark: super::Watermark, begins_a_file: bool) {
        let (saved, file) = (SavedPartition { watermark, previous: None }, begins_a_file.then(|| "".into()));
        self.partitions = vec![Partition { saved, file, ..Partition::default() }];
        self.raise(watermark.bound());
    }

    pub fn bounds(&self) -> [Time; 2] {
        if self.has_ended { [END, END] } else { [START, self.watermark] }
    }

    pub fn is_open(&self) -> bool {
        !self.has_ended || self.is_checking
    }

    /// Learns of new partitions.
    fn refresh(&mut self) -> Result<()> {
        let names = self.reader.partitions()?;
        if names.len() != self.partitions.len() || self.partitions.last().is_some_and(|last| last.name.is_empty()) {
            self.partitions.resize_with(names.len(), Partition::default);
            self.partitions.iter_mut().zip(names).for_each(|(partition, name)| partition.name.clone_from(name));
            if let Some((cutover, delay)) = self.spec.source.cutover().zip(self.delay) {
                let live = self.partitions.iter_mut().enumerate().filter(|(index, _)| !self.reader.is_history(*index));
                live.for_each(|(_, partition)| partition.saved.watermark.raise(cutover - delay));
            }
        }
        Ok(())
    }

    /// Reads up to `most` rows of a partition, and says how many it took, bad ones included.
    fn read(&mut self, index: usize, most: usize, now: Time) -> Result<(usize, Pause)> {
        let (mut chunks, mut count, mut pause) = (Vec::new(), 0, Pause::Enough);
        let partition = &mut self.partitions[index];
        while pause == Pause::Enough && count < most {
            match (self.reader.read(index, (most - count).min(BATCH_ROWS))?, self.at_end) {
                (Read::Rows(chunk), _) => {
                    count += (chunk.batch.num_rows() + chunk.bad.len()).max(1);
                    chunks.push(chunk);
                    (partition.state, partition.quiet_since, self.idle_from) = (State::Active, None, None);
                    partition.pending_since = None;
                }
                (Read::Pending, _) => {
                    (partition.state, pause) = (State::Active, Pause::Pending);
                    // The time that a server is out of reach counts neither towards idleness nor as event time.
                    partition.pending_since.get_or_insert(now);
                    self.idle_from = self.idle_from.map(|_| (now, self.watermark));
                }
                (Read::End, AtEnd::Stop { .. }) if !self.reader.is_history(index) => {
                    (partition.state, pause) = (State::Stopped, Pause::Drained)
                }
                (Read::End, _) | (Read::Nothing, AtEnd::Close) => {
                    (partition.state, pause) = (State::Ended, Pause::Drained)
                }
                (Read::Nothing, _) => {
                    let unknown = partition.pending_since.take().map_or(0, |since| now - since);
                    let quiet =
                        now - *partition.quiet_since.insert(partition.quiet_since.map_or(now, |at| at + unknown));
                    if self.spec.policy.idle_timeout.is_some_and(|timeout| quiet >= timeout) {
                        partition.state = State::Idle;
                    }
                    pause = Pause::Drained;
                }
            }
        }
        if self.is_checking && chunks.iter().any(|chunk| chunk.batch.num_rows() + chunk.bad.len() > 0) {
            let name = &self.spec.name;
            return Err(Error::sql(format!("{name} has new input, but an earlier replay has closed all windows"))
                .with_hint(
                    "RESET JOB starts again; for input that comes in parts use tailrace run --until-caught-up instead",
                ));
        }
        let (evaluator, is_large) = (self.evaluator.clone(), count >= PARALLEL_ROWS && self.evaluator.computes());
        let evaluated = map_rows(&self.pool, is_large, chunks, move |chunk| evaluator.evaluate(chunk))?;
        evaluated.into_iter().try_for_each(|rows| self.admit(index, rows))?;
        Ok((count, pause))
    }

    fn admit(&mut self, index: usize, mut rows: Rows) -> Result<()> {
        if let Some(cutover) = self.spec.source.cutover() {
            rows.keep_one_side(cutover, self.reader.is_history(index))?;
        }
        if let Some(most) = self.spec.policy.max_jump {
            rows.limit_jumps(most, &mut self.partitions[index].saved)?;
        }
        self.triage.take(&rows.origin, &rows.bad)?;
        if !rows.delta.is_empty() {
            if let Some(times) = &rows.times {
                rows.delta.watermarks = self.stamp(index, times, &rows.origin);
            }
            self.ready.0.push(rows.delta);
            self.ready.1.push(rows.origin);
        }
        Ok(())
    }

    fn stamp(&mut self, index: usize, times: &ArrayRef, origin: &Origin) -> Option<ArrayRef> {
        let partition = &mut self.partitions[index];
        let watermark = &mut partition.saved.watermark;
        let Some(delay) = self.delay else {
            if self.spec.policy.max_jump.is_some() {
                watermark.note_greatest(times);
            }
            return None;
        };
        // This changes only a partition that was idle or is new.
        watermark.raise(self.watermark);
        let before = *watermark;
        let always = self.spec.shows_watermark || (self.spec.marks_timeless && times.null_count() > 0);
        let stamped = watermark.stamp(times, delay, always);
        if stamped.leap > self.findings.leap.as_ref().map_or(0, |(leap, _)| leap.0)
            && let Some((row, time)) = before.longest_leap(times)
        {
            let row = format!("{}, with the time {}", place(origin, origin.number(row)), instant(time));
            self.findings.leap = Some((Instant(stamped.leap), row));
        }
        let is_next_file = partition.file.replace(origin.name.clone()).is_some_and(|last| last != origin.name);
        if is_next_file && times.is_valid(0) && Unit::of(times.data_type()).time(ticks(times)[0]) < before.bound() {
            self.findings.overlapping.get_or_insert_with(|| origin.name.to_string());
        }
        stamped.watermarks
    }

    /// The partitions that hold the watermark back.
    fn holding(&self) -> impl Iterator<Item = &Partition> {
        self.partitions.iter().filter(|partition| matches!(partition.state, State::Active | State::Stopped))
    }

    fn is_idle(&self) -> bool {
        self.holding().next().is_none() && self.partitions.iter().any(|partition| partition.state == State::Idle)
    }

    /// Moves the watermark as far as the partitions allow, after reading.
    fn settle(&mut self) {
        let own = |partition: &Partition| partition.saved.watermark.bound();
        let reached = self.holding().map(own).min().or_else(|| self.partitions.iter().map(own).max());
        self.raise(reached.unwrap_or(START));
        // A source that is being followed may yet get more partitions.
        let is_complete =
            self.at_end == AtEnd::Close || !(self.spec.source.is_partitioned() || self.partitions.is_empty());
        if is_complete && self.partitions.iter().all(|partition| partition.state == State::Ended) {
            (self.has_ended, self.is_checking) = (true, false);
        }
    }

    pub fn raise(&mut self, time: Time) {
        if self.delay.is_some() {
            self.watermark = self.watermark.max(time);
        }
    }

    /// Where the clock would have taken the watermark since the last row, while all partitions are idle.
    fn drifted(&mut self, now: Time) -> Time {
        let quiet = || self.partitions.iter().filter_map(|partition| partition.quiet_since).max().unwrap_or(now);
        let (since, watermark) = *self.idle_from.insert(self.idle_from.unwrap_or_else(|| (quiet(), self.watermark)));
        crate::time::shift(watermark, now - since)
    }

    /// The partition that holds the watermark back, in words, and since when it has had nothing to read.
    pub fn holder(&self) -> Option<(String, Option<Time>)> {
        let holder = self.holding().min_by_key(|partition| partition.saved.watermark.bound());
        let holder = holder.filter(|_| self.delay.is_some() && !self.has_ended)?;
        let name = match self.spec.source.is_partitioned() {
            true => format!("partition {} of {}", holder.name, self.spec.name),
            false => self.spec.name.clone(),
        };
        let words = match self.watermark {
            START => format!("{name}, which has had no row yet"),
            watermark => format!("{name}, whose watermark is {}", instant(watermark)),
        };
        Some((words, holder.quiet_since))
    }

    pub fn progress(&self) -> (u64, u64) {
        self.reader.progress()
    }

    pub fn findings(&self) -> Findings {
        Findings {
            skipped: self.triage.skipped,
            first_skipped: self.triage.first_skipped.clone(),
            ..self.findings.clone()
        }
    }

    pub fn save(&self) -> Result<SavedScan> {
        self.triage.sync()?;
        Ok(SavedScan {
            position: self.reader.position(),
            partitions: self.partitions.iter().map(|partition| partition.saved.clone()).collect(),
            watermark: Instant(self.watermark),
            has_ended: self.has_ended,
            findings: self.findings(),
        })
    }

    pub fn committed(&mut self, saved: &SavedScan) {
        self.reader.committed(&saved.position);
    }

    pub fn reader(&mut self) -> &mut dyn Reader {
        &mut *self.reader
    }

    pub fn has_moved(&self) -> bool {
        self.reader.has_moved()
    }
}
