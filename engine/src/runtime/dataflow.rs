//! Runs one tree of nodes, a step at a time.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;

use super::assemble::{assemble, feeds_of, reads_clock, record};
use super::balance::{Balancer, Timing};
use super::exchange::{coalesce, portions};
use super::graph::{Blame, Downstream, Vertex, Work, advance, identity};
use super::net::NetChanges;
use super::scan::Scan;
use super::scan::schedule::{self, Intake};
use super::shards::Shards;
use super::warnings::{Warnings, waiting_for};
use super::{Allowance, AtEnd, Capture, DEFAULT_STEP_ROWS, Environment, Reading, Saved, Stats, guarded, rows_in};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::plan::{FeedSpec, Kind, Node};
use crate::state::SavedRows;
use crate::time::{END, START, Time};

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
    balancer: Balancer,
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
            balancer: Balancer::new(environment.pool.threads()),
            rows_read: saved.map_or(0, |saved| saved.rows_read),
            rows_emitted: saved.map_or(0, |saved| saved.rows_emitted),
            has_changed: !saved.is_some_and(is_same),
            vertices,
        })
    }

    /// Takes back saved rows, `_id` included, of one of an operator's tables.
    pub fn restore(&mut self, operator: &str, table: &str, rows: RecordBatch) -> Result<()> {
        guarded(|| self.operator(operator)?.restore(table, &rows))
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
            let (began, idle_before) = (Instant::now(), self.environment.pool.idle());
            let Intake { rows, is_pending, others_wait } = self.read(false, emit)?;
            let (rows, pushing) = (rows + self.pushed.0, self.pushed.1);
            self.advance(rows == 0 && !is_pending, emit)?;
            let is_pending = is_pending || self.awaits_answers();
            if !self.has_ended() {
                // Rows that are pushed need no decoding, which is all that the workers could have done meanwhile.
                let idle = pushing + (self.environment.pool.idle() - idle_before);
                let timing = Timing { elapsed: pushing + began.elapsed(), idle };
                self.balancer.after_step(&mut self.vertices, rows, timing)?;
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

    /// Whether a snapshot would differ from the last, in more than what the clock has done.
    pub fn has_changed(&self) -> bool {
        self.has_changed || self.vertices.iter().filter_map(Vertex::scan).any(|scan| scan.has_moved())
    }

    /// Settles, and takes what has changed since the last call. New rows get their ids from `next_id`.
    pub fn save(&mut self, next_id: &AtomicU64, emit: &mut Emit<'_>) -> Result<Capture> {
        guarded(|| {
            self.advance(true, emit)?;
            let nodes = self.vertices.iter().map(record).collect::<Result<_>>()?;
            let saved = Saved { rows_read: self.rows_read, rows_emitted: self.rows_emitted, nodes };
            let mut capture = Capture { saved, ..Capture::default() };
            for vertex in &mut self.vertices {
                if let Work::Stateful(shards) = &mut vertex.work {
                    capture.operators.insert(identity(&vertex.node).1.to_string(), shards.save(next_id)?);
                }
            }
            self.has_changed = false;
            Ok(capture)
        })
    }

    /// Tells the sources that a snapshot holding `saved`, which it made itself, has been committed.
    pub fn committed(&mut self, saved: &Saved) {
        for (vertex, saved) in self.vertices.iter_mut().zip(&saved.nodes) {
            if let (true, Some(scan), Some(saved)) =
                (vertex.node.meaning == saved.meaning, vertex.scan_mut(), &saved.scan)
            {
                scan.committed(saved);
            }
        }
    }

    /// Tells the sources that what they have handed out counts as read, where no snapshot will say so.
    pub fn committed_in_memory(&mut self) {
        for reader in self.vertices.iter_mut().filter_map(Vertex::scan_mut).map(|scan| scan.reader()) {
            reader.committed(&reader.position());
        }
    }

    /// Lets the sources finish telling their servers of the last snapshot.
    pub fn close_sources(&mut self) {
        self.vertices.iter_mut().filter_map(Vertex::scan_mut).for_each(|scan| scan.reader().close());
    }

    /// Shows all the rows of an operator's tables.
    pub fn inspect(&mut self, operator: &str, target: &mut dyn SavedRows) -> Result<()> {
        guarded(|| self.operator(operator)?.inspect(target))
    }

    pub fn stats(&self) -> Stats {
        let scans = || self.vertices.iter().filter_map(Vertex::scan);
        let (read, present) = scans().map(|scan| scan.progress()).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        let ticking =
            self.vertices.iter().filter(|v| v.inputs.is_empty() && v.scan().is_none_or(|s| s.delay.is_some()));
        let watermark = ticking.filter_map(|leaf| leaf.bounds.get(1).copied()).min();
        Stats {
            rows_read: self.rows_read,
            rows_emitted: self.rows_emitted,
            late_rows: self.vertices.iter().map(|vertex| vertex.dropped().late).sum(),
            skipped_rows: scans().map(|scan| scan.triage.skipped).sum(),
            fraction: (present > 0).then(|| (read as f64 / present as f64).min(1.0)),
            unread: present.saturating_sub(read),
            watermark: watermark.filter(|time| ![START, END].contains(time)),
            waiting_for: waiting_for(&self.vertices),
            nodes: self.vertices.iter().map(Vertex::stats).collect(),
        }
    }

    /// Warns of the rows left out since the last warning. Steps do so now and then, and at the end.
    pub fn warn(&mut self) {
        self.warnings.tell(&self.vertices);
    }

    /// Has its warnings go to a statement's caller too.
    pub fn warn_through(&mut self, control: &Arc<super::Control>) {
        self.warnings.listener = Some(control.clone());
    }

    /// Starts or stops logging the changes that pass between its operators.
    pub fn trace(&mut self, on: bool) {
        for index in 0..self.vertices.len() {
            let heading = on.then(|| super::trace::heading(&self.vertices, index, &self.warnings.prefix));
            self.vertices[index].outlet.trace = heading;
        }
    }

    fn operator(&mut self, id: &str) -> Result<&mut Shards> {
        let mut named = self.vertices.iter_mut().filter(|vertex| identity(&vertex.node).1 == id);
        named.find_map(Vertex::shards_mut).ok_or_else(|| Error::sql(format!("there is no operator called {id}")))
    }

    fn is_behind(&mut self) -> bool {
        self.vertices.iter_mut().filter_map(Vertex::shards_mut).any(|shards| shards.is_behind())
    }

    fn is_loading_tables(&self) -> bool {
        !self.has_begun
            && self.vertices.iter().filter_map(Vertex::scan).any(|scan| scan.spec.is_table && !scan.has_ended)
    }

    fn load_tables(&mut self, emit: &mut Emit<'_>) -> Result<Status> {
        let intake = self.read(true, emit)?;
        self.advance(!self.is_loading_tables(), emit)?;
        Ok(if intake.rows == 0 && intake.is_pending { Status::Waiting } else { Status::Worked })
    }

    /// Does what must come before the first row of any stream.
    fn begin(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        while self.is_loading_tables() {
            if self.load_tables(emit)? == Status::Waiting {
                std::thread::sleep(PENDING_PAUSE);
            }
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            if self.is_behind() {
                self.advance(true, emit)?;
            }
            for index in 0..self.vertices.len() {
                let node = self.vertices[index].node.clone();
                if let Kind::Values(batches) = &node.kind
                    && self.vertices[index].raise([END])
                {
                    self.has_changed = true;
                    self.send(index, batches.iter().cloned().map(Delta::from).collect(), emit)?;
                }
            }
        }
        Ok(())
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

    /// Reads a step's rows of either the tables or the streams. They go on a batch for each thread at a time, while
    /// they are in the cache.
    fn read(&mut self, tables: bool, emit: &mut Emit<'_>) -> Result<Intake> {
        let (most, mut step) = (self.environment.rows_per_step(), Intake::default());
        self.steps += 1;
        loop {
            let wanted = (most - step.rows).min(self.environment.pool.threads() * BATCH_ROWS);
            let part = self.read_part(tables, wanted, emit)?;
            step = Intake { rows: step.rows + part.rows, ..part };
            if part.rows < wanted || step.rows >= most {
                return Ok(step);
            }
        }
    }

    fn read_part(&mut self, tables: bool, most: usize, emit: &mut Emit<'_>) -> Result<Intake> {
        let scans = self.vertices.iter_mut().filter_map(Vertex::scan_mut);
        let mut scans: Vec<_> = scans.filter(|scan| scan.spec.is_table == tables && scan.is_open()).collect();
        let Some(turn) = scans.iter().map(|scan| scan.turn).min() else { return Ok(Intake::default()) };
        let others_wait = scans.extract_if(.., |scan| scan.turn > turn).count() > 0;
        let (began, now) = (Instant::now(), self.environment.clock.now());
        let intake = Intake { others_wait, ..schedule::read(&mut scans, most, self.steps - 1, now)? };
        if let (AtEnd::Stop { close_before: Some(time) }, 0, false) = (self.at_end, intake.rows, intake.is_pending) {
            self.has_changed |= scans.iter().any(|scan| scan.delay.is_some() && scan.watermark < time);
            scans.iter_mut().for_each(|scan| scan.raise(time));
        }
        let busy = began.elapsed();
        self.rows_read += intake.rows as u64;
        self.has_changed |= intake.rows > 0;
        self.was_looked_up &= intake.rows == 0;
        if intake.rows > 0 && self.at_end == AtEnd::Follow {
            self.warnings.tell_stall(&self.vertices, now);
        }
        let mut has_ended = false;
        self.flow(emit, |mut all| {
            for index in 0..all.vertices.len() {
                let (leaf, mut rest) = all.at(index);
                let Work::Scan(scan) = &mut leaf.work else { continue };
                let (deltas, origins) = std::mem::take(&mut scan.ready);
                let rows = rows_in(&deltas);
                leaf.rows_in += rows as u64;
                leaf.tally.busy += busy.mul_f64(rows as f64 / intake.rows.max(1) as f64);
                rest.send(&mut leaf.outlet, deltas, Some(Blame { origins: &origins, triage: &mut scan.triage }))?;
                let bounds = scan.bounds();
                has_ended |= leaf.raise(bounds) && bounds[0] == END;
            }
            Ok(())
        })?;
        self.has_changed |= has_ended;
        Ok(intake)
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
