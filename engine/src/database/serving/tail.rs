//! Reading a log from a position that the reader keeps. The log keeps nothing for it.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use parking_lot::Mutex;

use super::{Served, Wait};
use crate::database::Engine;
use crate::database::output::feed_of;
use crate::error::{Error, Result};
use crate::time::END;

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

/// A place between two rows of a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    epoch: u64,
    /// How many rows come before it.
    offset: u64,
}

impl Position {
    pub fn next(self) -> Self {
        Self { offset: self.offset + 1, ..self }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}-{}", self.epoch, self.offset)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    At(Position),
}

impl FromStr for Start {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let position = |(epoch, offset): (&str, &str)| {
            Some(Self::At(Position { epoch: u64::from_str_radix(epoch, 16).ok()?, offset: offset.parse().ok()? }))
        };
        match text {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => text.split_once('-').and_then(position).ok_or_else(|| {
                Error::sql(format!("{text:?} is not a position"))
                    .with_hint("give earliest, latest, or the position of the last line that was read")
            }),
        }
    }
}

#[derive(Debug)]
pub enum Tail {
    /// The rows after a position. They survive a crash in this order.
    Rows(Position, Vec<RecordBatch>),
    CaughtUp(Position, Wait),
    /// No more rows can come.
    Ended(Position),
}

/// Spaces out the snapshots that readers ask for, so that they take at most a fifth of the time.
#[derive(Debug, Default)]
pub struct Pace(Mutex<Option<Instant>>);

impl Pace {
    /// Takes a snapshot unless it is too soon, and says how long to wait before looking again.
    fn snapshot(&self, engine: &Engine) -> Result<Duration> {
        let Some(mut not_before) = self.0.try_lock() else { return Ok(SHORTEST_PAUSE) };
        let began = Instant::now();
        if not_before.is_some_and(|time| began < time) {
            return Ok(SHORTEST_PAUSE);
        }
        engine.snapshot(false)?;
        *not_before = Some(Instant::now() + SHORTEST_PAUSE.max(4 * began.elapsed()));
        Ok(Duration::ZERO)
    }
}

impl Served {
    /// The inner error says why the rows after a position can no longer be given.
    pub fn tail(&self, start: Start, pace: &Pace) -> Result<Result<Tail>> {
        let (engine, log) = (&self.engine, &self.object);
        let mut state = self.lock()?;
        state.check_current(log)?;
        // A job's rows have their order for good only once a snapshot has them.
        let job = state.job(log.id).filter(|_| state.is_durable);
        let saved = job.map(|job| job.durable.feed.as_ref().map_or(0, |feed| feed.end_offset));
        let commit = state.commit;
        let feed = feed_of(&mut state.feeds, log.id)?;
        let (kept, end) = (feed.entries.offset_of(0), feed.entries.end_offset);
        let settled = saved.unwrap_or(end);
        let gone = |why: &str| {
            let error = Error::data(format!("{log} cannot be read from that position: {why}"));
            Ok(Err(error.with_hint("start again from earliest or latest")))
        };
        let offset = match start {
            Start::Earliest => feed.entries.offset_of(feed.first_position(engine.now())),
            Start::Latest => settled.max(kept),
            Start::At(at) if at.epoch != feed.epoch => return gone("it belongs to another stream, or an earlier one"),
            Start::At(at) if at.offset > end => return gone("it is past the end"),
            Start::At(at) if at.offset < kept => {
                return gone(&format!("retention has deleted the next {} rows", kept - at.offset));
            }
            Start::At(at) => at.offset,
        };
        let position = Position { epoch: feed.epoch, offset };
        let rows = feed.entries.first_rows(offset..settled)?;
        let (has_ended, wait) = (feed.bounds[0] == END, Wait::on(feed));
        drop(state);
        let rows = rows.into_iter().map(|rows| Ok(rows.read()?.batch)).collect::<Result<Vec<_>>>()?;
        if saved.is_none() {
            self.sync(commit)?;
        }
        Ok(Ok(match () {
            () if !rows.is_empty() => Tail::Rows(position, rows),
            () if settled < end => Tail::CaughtUp(position, wait.at_most(pace.snapshot(engine)?)),
            () if has_ended => Tail::Ended(position),
            () => Tail::CaughtUp(position, wait),
        }))
    }
}
