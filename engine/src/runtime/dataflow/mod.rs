//! Runs one tree of nodes, a step at a time.

mod intake;
mod report;
mod saving;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::assemble::{assemble, feeds_of, reads_clock};
use super::balance;
use super::exchange::{coalesce, portions};
use super::graph::{Downstream, Vertex, advance};
use super::net::NetChanges;
use super::scan::Scan;
use super::scan::schedule::{self, Intake};
use super::warnings::Warnings;
use super::{Allowance, AtEnd, DEFAULT_STEP_ROWS, Environment, Reading, Saved, guarded, rows_in};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::plan::{FeedSpec, Kind, Node};
use crate::time::{END, Time};

/// How long to wait before asking again a source that has nothing yet.
pub const PENDING_PAUSE: Duration = Duration::from_millis(1);

/// How long a commit waits for lookups in a table on a server, and so the most that those hold up other jobs.
const LINGER: Duration = Duration::from_millis(100);

/// Receives the root's rows.
pub type Emit<'a> = dyn FnMut(Delta) -> Result<()> + 'a;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It took rows, and there may be more.
    Worked,
    /// A source may have more, but not yet. Ask again soon.
    Waiting,
    /// Every source is at its present end, and all that follows from that has been emitted.
    CaughtUp,
    /// All inputs have ended, and all has been emitted.
    Ended,
}

/// A running plan. After an error it is of no more use. When it is dropped it warns of the rows that it left out.
pub struct Dataflow {
    pub(super) vertices: Vec<Vertex>,
    environment: Environment,
    at_end: AtEnd,
    feeds: Vec<FeedSpec>,
    feed_vertices: Vec<usize>,
    /// Only where the root changes.
    net: Option<NetChanges>,
    warnings: Warnings,
    steps: usize,
    /// File tables have been loaded and constant rows sent.
    has_begun: bool,
    /// The rows pushed in this step, and the time that they took.
    pushed: (usize, Duration),
    /// Whether the last rows that it took were for the table of a lookup.
    was_looked_up: bool,
    rows_read: u64,
    rows_emitted: u64,
    has_changed: bool,
}

impl Dataflow {
    /// With `saved` it resumes, and must be given its operators' rows through [`restore`](Self::restore) first.
    pub fn new(root: &Arc<Node>, environment: &Environment, reading: Reading, saved: Option<&Saved>) -> Result<Self> {
        let mut vertices = guarded(|| assemble(root, environment, &reading, saved.map_or(&[], |saved| &saved.nodes)))?;
        if reading.at_end == AtEnd::Close {
            schedule::put_small_sides_first(&mut vertices);
        }
        let is_feed = |&index: &usize| matches!(vertices[index].node.kind, Kind::Feed(_));
        let most_changes = environment.memory_limit().map_or(usize::MAX, |limit| limit / 512).clamp(4096, 1 << 20);
        let is_same =
            |saved: &Saved| saved.nodes.iter().map(|node| node.meaning).eq(vertices.iter().map(|v| v.node.meaning));
        Ok(Self {
            environment: environment.clone(),
            at_end: reading.at_end,
            feeds: feeds_of(root),
            feed_vertices: (0..vertices.len()).filter(is_feed).collect(),
            net: root.changing.then(|| NetChanges::new(most_changes, environment.pool.clone())),
            warnings: Warnings::new(&reading.label, vertices.len()),
            steps: 0,
            has_begun: false,
            pushed: Default::default(),
            was_looked_up: false,
            rows_read: saved.map_or(0, |saved| saved.rows_read),
            rows_emitted: saved.map_or(0, |saved| saved.rows_emitted),
            has_changed: !saved.is_some_and(is_same),
            vertices,
        })
    }

    pub fn allowance(&self) -> &Allowance {
        &self.environment.allowance
    }

    /// The relations that it must be given. One may be there twice.
    pub fn feeds(&self) -> &[FeedSpec] {
        &self.feeds
    }

    /// Gives a feed rows, with all of the relation's columns, as part of the next step.
    pub fn push(&mut self, feed: usize, delta: &Delta, emit: &mut Emit<'_>) -> Result<()> {
        self.push_all(feed, std::slice::from_ref(delta), emit)
    }

    /// As [`push`](Self::push), for several deltas, which can then be worked on in parallel.
    pub fn push_all(&mut self, feed: usize, deltas: &[Delta], emit: &mut Emit<'_>) -> Result<()> {
        guarded(|| {
            let (index, looked_up) = (self.feed_vertices[feed], self.feeds[feed].looked_up);
            if !looked_up {
                self.begin(emit)?;
            }
            // A lookup must get rows and changes to its table in the order given, even past a node that has spilled.
            if looked_up != std::mem::replace(&mut self.was_looked_up, looked_up) && self.is_behind() {
                self.advance(true, emit)?;
            }
            let (schema, columns, began) =
                (&self.vertices[index].node.schema, &self.feeds[feed].columns, Instant::now());
            let wanted = deltas.iter().map(|delta| delta.with_columns(schema, delta.columns(columns)));
            self.send(index, coalesce(wanted.collect::<Result<_>>()?)?, emit)?;
            self.pushed = (self.pushed.0 + rows_in(deltas), self.pushed.1 + began.elapsed());
            Ok(())
        })
    }

    /// Gives a feed the bounds that hold after the rows pushed so far.
    pub fn set_bounds(&mut self, feed: usize, bounds: &[Time]) {
        self.has_changed |= self.vertices[self.feed_vertices[feed]].raise(bounds.iter().copied());
    }

    /// Reads from the sources and ends the step. Under a memory limit some output may come in a later one.
    pub fn step(&mut self, emit: &mut Emit<'_>) -> Result<Status> {
        guarded(|| {
            if self.has_ended() && !self.vertices.iter().filter_map(Vertex::scan).any(|scan| scan.is_checking) {
                return Ok(Status::Ended);
            }
            if self.is_loading_tables() {
                return self.load_tables(emit);
            }
            self.begin(emit)?;
            self.look_for_answers();
            if !self.is_ready() {
                self.advance(false, emit)?;
                return Ok(if self.is_ready() { Status::Worked } else { Status::Waiting });
            }
            let idle_before = self.environment.pool.idle();
            let Intake { rows, is_pending, others_wait } = self.read(false, emit)?;
            let (rows, pushing) = (rows + self.pushed.0, self.pushed.1);
            self.advance(rows == 0 && !is_pending, emit)?;
            let is_pending = is_pending || self.awaits_answers();
            if !self.has_ended() {
                // Rows that are pushed need no decoding, which is all that the workers could have done meanwhile.
                let idle = pushing + (self.environment.pool.idle() - idle_before);
                balance::after_step(&mut self.vertices, self.environment.pool.threads(), rows, idle)?;
            }
            Ok(match rows {
                0 if is_pending => Status::Waiting,
                _ if self.has_ended() => Status::Ended,
                0 if !others_wait => Status::CaughtUp,
                _ => Status::Worked,
            })
        })
    }

    /// Ends the step without reading, and emits all that follows from the input so far: the end of a commit.
    pub fn settle(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        guarded(|| {
            if !self.is_loading_tables() {
                self.begin(emit)?;
            }
            self.advance(true, emit)
        })
    }

    /// Whether it can take more rows, which it cannot while it waits too much for a table on a server.
    pub fn is_ready(&self) -> bool {
        let is_unread = |scan: &Scan| !scan.has_ended && scan.spec.is_table && scan.spec.source.is_on_server();
        self.vertices.iter().all(|vertex| vertex.waiting_rows() < BATCH_ROWS && !vertex.scan().is_some_and(is_unread))
    }

    /// Whether some rows wait for a lookup in a table on a server. Later steps emit what follows from them.
    pub fn awaits_answers(&self) -> bool {
        self.vertices.iter().any(|vertex| vertex.waiting_rows() > 0)
    }

    /// Gives those lookups a moment, so that a commit usually shows in a view when it returns.
    pub fn linger(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        let began = Instant::now();
        while self.awaits_answers() && began.elapsed() < LINGER {
            std::thread::sleep(PENDING_PAUSE / 10);
            self.look_for_answers();
            self.settle(emit)?;
        }
        Ok(())
    }

    /// Saving never does this, so a job that is paused or being replaced emits nothing more.
    fn look_for_answers(&mut self) {
        for shards in self.vertices.iter_mut().filter_map(Vertex::shards_mut) {
            self.has_changed |= shards.look_for_answer();
        }
    }

    /// What the root promises of its future output.
    pub fn bounds(&self) -> &[Time] {
        self.vertices.last().map_or(&[], |root| &root.bounds)
    }

    pub fn has_ended(&self) -> bool {
        self.bounds().first() == Some(&END)
    }

    /// Whether it must be stepped even when nothing is pushed: it reads a source or the clock, or awaits an answer.
    pub fn needs_polling(&self) -> bool {
        self.vertices.iter().any(|vertex| vertex.scan().is_some_and(|scan| scan.is_open()) || reads_clock(&vertex.node))
            || self.awaits_answers()
    }

    fn is_behind(&mut self) -> bool {
        self.vertices.iter_mut().filter_map(Vertex::shards_mut).any(|shards| shards.is_behind())
    }

    /// Has `work` use the vertices, with the root's rows going on to `emit`.
    fn flow(&mut self, emit: &mut Emit<'_>, work: impl FnOnce(Downstream<'_, '_>) -> Result<()>) -> Result<()> {
        self.environment.allowance.check()?;
        let mut counted = |delta: Delta| {
            self.rows_emitted += delta.len() as u64;
            self.has_changed = true;
            emit(delta)
        };
        let emit = &mut |delta| match &mut self.net {
            Some(net) => net.add(delta, &mut counted),
            None => counted(delta),
        };
        work(Downstream { first: 0, vertices: &mut self.vertices, pool: &self.environment.pool, emit })
    }

    /// Sends a leaf's rows on, no more at once than a step would read.
    fn send(&mut self, index: usize, deltas: Vec<Delta>, emit: &mut Emit<'_>) -> Result<()> {
        let (rows, most) = (rows_in(&deltas) as u64, self.environment.rows_that_fit().min(DEFAULT_STEP_ROWS));
        self.rows_read += rows;
        self.has_changed |= rows > 0;
        self.flow(emit, |mut all| {
            let (leaf, mut rest) = all.at(index);
            leaf.rows_in += rows;
            portions(deltas, most).into_iter().try_for_each(|portion| rest.send(&mut leaf.outlet, portion, None))
        })
    }

    fn advance(&mut self, at_once: bool, emit: &mut Emit<'_>) -> Result<()> {
        let now = self.environment.clock.now();
        self.pushed = Default::default();
        self.flow(emit, |all| advance(all.vertices, all.pool, at_once, now, all.emit))?;
        // With the buffer out of the way, its rows go straight to `emit`.
        if let Some(mut net) = self.net.take() {
            self.flow(emit, |all| net.flush(all.emit))?;
            self.net = Some(net);
        }
        if self.has_ended() {
            self.warn();
        } else if self.at_end == AtEnd::Follow {
            self.warnings.tell_now_and_then(&self.vertices, now);
        }
        Ok(())
    }
}

impl Drop for Dataflow {
    fn drop(&mut self) {
        self.warn();
    }
}
