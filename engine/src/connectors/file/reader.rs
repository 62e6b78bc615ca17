//! Reads the files of a source, each row once, and follows them as they appear and grow.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;

use super::blocks::Text;
use super::format::Format;
use super::ledger::{Ledger, Print, Record};
use super::listing::{File, Grouping, Key, Root};
use super::parquet::{self, Parquet};
use super::partition::{Ahead, Partition, QUIET, Visit};
use super::piece::{Cursor, Ending, Portion, Step};
use super::plan::Plan;
use super::textual::{self, Approach};
use crate::connectors::{Read, ReadRequest, Reader, Start};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// The least time between two listings, on this machine and in an object store.
const LISTING_INTERVALS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// Listing takes at most one part in this many of the time.
const LISTING_SHARE: u32 = 20;
const MOST_PORTION_BYTES: usize = 16 << 20;
/// What is decoded ahead for each thread from a local file. More would only leave the cache before it is used.
const AHEAD_BYTES: usize = 3 << 20;

/// What is known of a file in this run.
struct Seen {
    /// As it was when it was last found to need a visit, or to need none.
    visit: Visit,
    /// Its print as it was last opened.
    print: Option<Print>,
    bytes_read: u64,
}

pub struct FileReader {
    root: Root,
    grouping: Grouping,
    plan: Arc<Plan>,
    pool: Pool,
    buffer_bytes: usize,
    /// Whether to wait for more at the present end.
    waits: bool,
    next_listing: Instant,
    ledger: Ledger,
    seen: HashMap<Key, Seen>,
    partitions: Vec<Partition>,
    names: Vec<String>,
    numbers: HashMap<String, usize>,
    progress: (u64, u64),
}

impl FileReader {
    pub fn open(root: Root, grouping: Grouping, plan: Arc<Plan>, request: &ReadRequest) -> Result<Self> {
        let mut reader = Self {
            root,
            grouping,
            plan,
            pool: request.pool.clone(),
            buffer_bytes: request.buffer_bytes,
            waits: request.follow && !request.until_caught_up,
            next_listing: Instant::now(),
            ledger: request.position.as_ref().map(Ledger::restore).transpose()?.unwrap_or_default(),
            seen: HashMap::new(),
            partitions: vec![],
            names: vec![],
            numbers: HashMap::new(),
            progress: (0, 0),
        };
        reader.start(request).map_err(|error| reader.root.redacted(error))?;
        Ok(reader)
    }

    fn start(&mut self, request: &ReadRequest) -> Result<()> {
        for name in self.ledger.partitions().to_vec() {
            self.partition(&name);
        }
        if self.grouping == Grouping::One {
            self.partition("");
        }
        let is_new = request.position.is_none();
        if is_new && request.start == Start::Latest {
            for file in self.root.list(&self.plan.columns.formats)? {
                self.pass_over(&file).map_err(|error| file.blame(error))?;
            }
        }
        self.list()?;
        if is_new && self.seen.is_empty() && !self.root.is_folder() {
            if !self.plan.follows {
                return Err(self.root.not_found());
            }
            tracing::warn!("{} yet", self.root.not_found().message());
        }
        Ok(())
    }

    /// The number of a partition, which is added if it is new.
    fn partition(&mut self, name: &str) -> usize {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        if self.ledger.partitions().len() == self.partitions.len() {
            self.ledger.add_partition(name);
        }
        self.numbers.insert(name.into(), self.partitions.len());
        self.names.push(self.root.name(name));
        self.partitions.push(Partition::default());
        self.partitions.len() - 1
    }

    /// Records a file as read to its present end.
    fn pass_over(&mut self, file: &Arc<File>) -> Result<()> {
        let visit = Visit { file: file.clone(), is_settled: false };
        let (mut steps, mut print) = (open(&self.plan, &visit, None, Portion::alone(), true)?, None);
        while !steps.is_empty() {
            for step in std::mem::take(&mut steps) {
                match (step, print) {
                    (Step::Work(work, _), _) => steps = work()?,
                    (Step::Failed(error), _) => return Err(error),
                    (Step::Opened(opened), _) => print = Some(opened),
                    (Step::Done(ending, cursor), Some(print)) => {
                        self.ledger.set(&file.key, Record { print, cursor, ending: Some(ending) })
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Looks for files that are new, have changed or have gone.
    fn list(&mut self) -> Result<()> {
        let began = Instant::now();
        let files = self.root.list(&self.plan.columns.formats)?;
        let present: HashSet<_> = files.iter().map(|file| &file.key).collect();
        self.seen
            .retain(|key, _| present.contains(key) || self.partitions.iter().any(|partition| partition.has_begun(key)));
        self.partitions.iter_mut().for_each(|partition| partition.retain(&present));
        for (key, record) in self.ledger.deleted(&present) {
            if record.ending.is_none() && !self.seen.contains_key(&key) {
                return Err(deleted().context(self.root.name(&key.0)));
            }
        }
        let with_data = || files.iter().filter(|file| file.entry.size > 0);
        let last: HashMap<_, _> = with_data().map(|file| (self.grouping.partition(&file.key), &file.key)).collect();
        for file in &files {
            let has_later = last.get(self.grouping.partition(&file.key)).is_some_and(|last| **last != file.key);
            self.consider(file, has_later);
        }
        let sizes = self.seen.values().map(|seen| (seen.bytes_read, seen.visit.file.entry.size));
        self.progress = sizes.fold((0, 0), |sums, (read, size)| (sums.0 + read, sums.1 + size));
        let interval = LISTING_INTERVALS[usize::from(!self.root.is_local())];
        self.next_listing = Instant::now() + interval.max(began.elapsed() * LISTING_SHARE);
        Ok(())
    }

    /// Makes a file due if it may hold something that has not been read.
    fn consider(&mut self, file: &Arc<File>, has_later: bool) {
        let (entry, record) = (&file.entry, self.ledger.get(&file.key));
        let is_quiet = || entry.modified.elapsed().map_or(true, |age| age >= QUIET);
        // An object is never half written.
        let visit = Visit { file: file.clone(), is_settled: !self.root.is_local() || (has_later && is_quiet()) };
        let is_known = match self.seen.get(&file.key).map(|seen| &seen.visit) {
            Some(Visit { file: before, is_settled }) => {
                let is_same = (before.entry.size, before.entry.modified, &before.entry.tag)
                    == (entry.size, entry.modified, &entry.tag);
                let line_waits = record.is_none_or(|record| record.ending == Some(Ending::OpenLine));
                if is_same && !(line_waits && visit.is_settled && !is_settled) {
                    return;
                }
                false
            }
            // Checking the print of every old object would take two requests each.
            None => {
                let is_old = !self.root.is_local() && self.ledger.is_before_newest(millis(entry.modified));
                is_old && record.is_some_and(|record| record.is_finished() && record.print.size == entry.size)
            }
        };
        let bytes_read =
            record.filter(|record| record.ending.is_some()).map_or(0, |record| record.print.size.min(entry.size));
        let seen = self.seen.entry(file.key.clone()).or_insert(Seen { visit: visit.clone(), print: None, bytes_read });
        seen.visit = visit.clone();
        if !is_known && (entry.size > 0 || record.is_some()) {
            let number = self.partition(self.grouping.partition(&file.key));
            self.partitions[number].add(visit);
        }
    }

    fn list_if_due(&mut self) -> Result<()> {
        if Instant::now() >= self.next_listing { self.list() } else { Ok(()) }
    }

    fn work_ahead(&mut self, number: usize) {
        let (threads, most) = (self.pool.threads(), self.buffer_bytes / self.partitions.len());
        let enough = if self.root.is_local() { threads * AHEAD_BYTES } else { most };
        let bytes = (most / (threads + 1)).clamp(32 << 10, MOST_PORTION_BYTES);
        let (plan, ledger, pool) = (&self.plan, &self.ledger, &self.pool);
        self.partitions[number].work_ahead(&Ahead { pool, enough, most }, |visit| {
            let (plan, visit, record) = (plan.clone(), visit.clone(), ledger.get(&visit.file.key));
            let portion = Portion { bytes, pool: pool.clone() };
            let expected = visit.file.entry.size.saturating_mul(4).min(bytes as u64) as usize;
            Step::work(expected, move || open(&plan, &visit, record, portion, false))
        });
    }

    fn next(&mut self, number: usize, most: usize) -> Result<Read> {
        loop {
            if !matches!(self.partitions[number].front(), Some((_, Step::Rows(_) | Step::Opened(_) | Step::Done(..)))) {
                self.work_ahead(number);
            }
            let partition = &mut self.partitions[number];
            let Some((visit, step)) = partition.front() else { return self.at_end(number) };
            let (file, key) = (&visit.file, &visit.file.key);
            match step {
                Step::Running(..) if self.waits && !self.root.is_local() && self.pool.threads() > 1 => {
                    return Ok(Read::Pending);
                }
                Step::Running(..) => partition.join(0),
                // The next turn starts it.
                Step::Work(..) => {}
                Step::Failed(error) => return Err(file.blame(error.clone())),
                Step::Gone => {
                    partition.leave(key, Ending::Whole);
                    self.seen.remove(key);
                }
                Step::Opened(print) => {
                    self.seen.get_mut(key).into_iter().for_each(|seen| seen.print = Some(*print));
                    partition.pop();
                }
                Step::Rows(piece) => {
                    let (chunk, cursor, progress) = (piece.take(most), piece.cursor(), piece.progress);
                    let is_spent = piece.is_spent();
                    if is_spent {
                        partition.pop();
                    }
                    self.record(file, cursor, None, progress);
                    if chunk.batch.num_rows() > 0 || !chunk.bad.is_empty() {
                        if is_spent {
                            self.work_ahead(number);
                        }
                        return Ok(Read::Rows(chunk));
                    }
                }
                &mut Step::Done(ending, cursor) => {
                    partition.leave(key, ending);
                    self.record(file, cursor, Some(ending), file.entry.size);
                    if !self.waits && !matches!(ending, Ending::Whole | Ending::Unterminated) {
                        let what = if ending == Ending::Unfinished {
                            "it is still being written"
                        } else {
                            "its last line has no line end"
                        };
                        self.plan.warn_once(format!("waits {}", file.name), || {
                            format!("the end of {} waits, since {what}", file.name)
                        });
                    }
                }
            }
        }
    }

    /// What to say when a partition has nothing to hand out.
    fn at_end(&mut self, number: usize) -> Result<Read> {
        match self.partitions[number].obstacle() {
            Some((_, Ending::OpenLine)) => self.list_if_due().map(|()| Read::Pending),
            obstacle => {
                if let Some((key, _)) = obstacle {
                    let name = self.root.name(&key.0);
                    self.plan.warn_once(format!("blocks {name}"), || {
                        format!("later files wait for {name}, which is half written")
                    });
                }
                Ok(if self.waits { Read::Nothing } else { Read::End })
            }
        }
    }

    fn record(&mut self, file: &File, cursor: Cursor, ending: Option<Ending>, bytes_read: u64) {
        let Some(seen) = self.seen.get_mut(&file.key) else { return };
        self.progress.0 += bytes_read.saturating_sub(seen.bytes_read);
        seen.bytes_read = bytes_read.max(seen.bytes_read);
        // A file of which nothing has been read is free to change.
        if let Some(print) = seen.print.filter(|_| cursor != Cursor::default()) {
            self.ledger.set(&file.key, Record { print, cursor, ending });
            if !self.root.is_local() {
                self.ledger.note_written(millis(file.entry.modified));
            }
        }
    }
}

impl Reader for FileReader {
    fn partitions(&mut self) -> Result<&[String]> {
        if self.waits {
            self.list_if_due().map_err(|error| self.root.redacted(error))?;
        }
        Ok(&self.names)
    }

    fn read(&mut self, partition: usize, most: usize) -> Result<Read> {
        self.next(partition, most).map_err(|error| self.root.redacted(error))
    }

    fn position(&self) -> Value {
        self.ledger.position()
    }

    fn progress(&self) -> (u64, u64) {
        self.progress
    }
}

fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

fn deleted() -> Error {
    Error::io("it was deleted before it had been read to its end")
        .with_hint("put it back, or start afresh with RESET JOB")
}

/// Opens a file, checks that it is the one that `record` is about, and yields what follows that.
fn open(
    plan: &Arc<Plan>,
    visit: &Visit,
    record: Option<Record>,
    portion: Portion,
    passes_over: bool,
) -> Result<Vec<Step>> {
    let File { name, entry, .. } = &*visit.file;
    let file = match entry.open() {
        Err(_) if plan.follows && entry.location.stat()?.is_none() => {
            return if record.is_none_or(|record| record.ending.is_some()) {
                Ok(vec![Step::Gone])
            } else {
                Err(deleted())
            };
        }
        _ if entry.size == 0 && record.is_none() => return Ok(vec![Step::Gone]),
        file => file?,
    };
    let changed = |how: &str| {
        Error::data(format!("it was {how} after it had been read"))
            .with_hint("put it back and write new rows to a new file, or read everything again with RESET JOB")
    };
    if let Some(record) = record {
        if entry.size < record.print.size {
            return Err(changed("truncated or replaced"));
        } else if Print::of(&file, record.print.size)? != record.print {
            return Err(changed("replaced"));
        } else if let Some(ending) = record.ending.filter(|_| record.is_finished() && entry.size == record.print.size) {
            return Ok(vec![Step::Opened(record.print), Step::Done(ending, record.cursor)]);
        }
    }
    let (print, from) = (Print::of(&file, entry.size)?, record.map(|record| record.cursor).unwrap_or_default());
    let (formats, file_plan) = (&plan.columns.formats, plan.for_file(name, &visit.file.folder_values())?);
    let mut steps = match formats.of(name, &file)? {
        Format::Parquet if record.is_some_and(|record| record.print != print) => return Err(changed("replaced")),
        Format::Parquet if plan.follows && !parquet::is_complete(&file)? => {
            return Ok(vec![Step::Done(Ending::Unfinished, from)]);
        }
        Format::Parquet => {
            let passed = if passes_over { u64::MAX } else { from.passed };
            Parquet::open(file)?.steps(file_plan, passed, portion)?
        }
        Format::Text(syntax) => {
            let was_unterminated = record.is_some_and(|record| record.ending == Some(Ending::Unterminated));
            let approach = Approach { from, was_unterminated, is_settled: visit.is_settled, passes_over, portion };
            textual::open(file_plan, Text::of_file(&file, formats)?, syntax, approach)?
        }
    };
    steps.insert(0, Step::Opened(print));
    Ok(steps)
}
