//! A stateful node: its shards, and how a step's rows reach them.
//!
//! It starts as one shard, for which rows need no exchange, and is split when its work or its size calls for that.

mod backlog;
mod shard;
mod spill;
mod turn;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;

use self::backlog::Backlog;
use self::shard::Shard;
use self::spill::Budget;
use self::turn::{Task, Turn};
use super::disk::Disk;
use super::exchange::{Part, coalesce, merge, portions, split, split_saved};
use super::saved::Changes;
use super::{Allowance, Charge, Environment, NodeStats, PARALLEL_ROWS, map_rows, rows_in};
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::{Dropped, OperatorSpec};
use crate::plan::Stateful;
use crate::pool::Pool;
use crate::state::{Purpose, SavedRows};
use crate::time::{END, Time};

const EXCHANGE_NANOS_PER_VALUE: u64 = 3;
const SPLIT_NANOS_PER_BYTE: u64 = 1;

/// Takes a node's output on to what reads it.
pub type Forward<'a> = dyn FnMut(Vec<Delta>) -> Result<()> + 'a;

pub struct Shards {
    spec: Arc<dyn OperatorSpec>,
    keys: usize,
    shards: Vec<Shard>,
    /// Those of the last advance.
    pub watermarks: Vec<Time>,
    /// Input that waits because some shard is evicted.
    backlog: Backlog,
    /// The removals that evicted shards have left for the next snapshot.
    unsaved: Changes,
    budget: Budget,
    allowance: Allowance,
    /// Its state, in memory and on disk.
    charge: Charge,
    pool: Pool,
    /// Only under a memory limit.
    disk: Option<Disk>,
    /// Where an operator without keys spills. It comes after `shards`, to outlive them.
    folder: Option<tempfile::TempDir>,
    pub dropped: Dropped,
    pub load: Load,
    /// This step has brought enough rows for its end to be worth several threads.
    is_large_step: bool,
    busy: Duration,
    peak_bytes: usize,
}

/// The work done lately.
#[derive(Debug, Clone, Copy, Default)]
pub struct Load {
    pub busy: Duration,
    /// How many values an exchange would have moved.
    values: usize,
    /// What splitting it would have saved, since the last time that it would only have cost.
    missed: Duration,
}

/// Finding a row's place costs about as much as moving two of its values.
fn values_moved(delta: &Delta) -> usize {
    delta.len() * (delta.batch.num_columns() + 2)
}

impl Shards {
    pub fn new(node: &Stateful, watermarks: Vec<Time>, environment: &Environment, disk: Option<&Disk>) -> Result<Self> {
        let keys = node.spec.shard_keys(0).len();
        let count = if keys == 0 { 1 } else { environment.shards.max(1) };
        let mut shards: Vec<_> = (0..count).map(|_| Shard::new()).collect();
        shards.iter_mut().try_for_each(|shard| shard.load(&*node.spec, &watermarks))?;
        Ok(Self {
            spec: node.spec.clone(),
            keys,
            shards,
            watermarks,
            backlog: Backlog::default(),
            unsaved: Changes::default(),
            budget: Budget::new(&node.id, environment),
            allowance: environment.allowance.clone(),
            charge: environment.allowance.account.charge(),
            pool: environment.pool.clone(),
            disk: disk.cloned(),
            folder: None,
            dropped: Dropped::default(),
            load: Load::default(),
            is_large_step: false,
            busy: Duration::ZERO,
            peak_bytes: 0,
        })
    }

    pub fn next_close(&self) -> Option<Time> {
        self.spec.next_close(&self.watermarks)
    }

    pub fn step(&mut self, input: usize, deltas: Vec<Delta>, forward: &mut Forward<'_>) -> Result<()> {
        if rows_in(&deltas) > self.budget.rows {
            let portions = portions(deltas, self.budget.rows);
            return portions.into_iter().try_for_each(|portion| self.step(input, portion, forward));
        }
        if self.is_spilled() {
            return self.defer(input, deltas);
        }
        let deltas = coalesce(deltas)?;
        self.load.values += deltas.iter().map(values_moved).sum::<usize>();
        let (count, is_large) = (deltas.len(), rows_in(&deltas) >= PARALLEL_ROWS);
        self.is_large_step |= is_large;
        let tasks = self.distribute(input, deltas)?;
        let placed = self.work(tasks.into_iter().enumerate().collect(), is_large, forward)?;
        if !placed.is_empty() {
            let mut parts = vec![Vec::new(); count];
            placed.into_iter().for_each(|(number, part)| parts[number].push(part));
            forward(map_rows(&self.pool, is_large, parts, merge)?.into_iter().flatten().collect())?;
        }
        if self.is_short_of_memory() {
            // An operator can be saved only between steps.
            self.advance(self.watermarks.clone(), true, forward)?;
        }
        Ok(())
    }

    /// Ends the step, and gives the earliest time held. Unless `at_once`, a spilled node may put that off: `None`.
    /// So does one whose rows wait for an answer.
    pub fn advance(&mut self, watermarks: Vec<Time>, at_once: bool, forward: &mut Forward<'_>) -> Result<Option<Time>> {
        if !self.is_spilled() {
            let has_moved = watermarks != self.watermarks;
            let due = self.shards.iter().enumerate().filter(|(_, shard)| has_moved || shard.must_advance);
            let tasks = due.map(|(shard, _)| (shard, [Task::Advance(watermarks.clone())].into())).collect();
            let is_large = std::mem::take(&mut self.is_large_step) || (has_moved && watermarks.contains(&END));
            self.work(tasks, is_large, forward)?;
        } else if at_once || self.has_gathered_enough() {
            self.catch_up(&watermarks, forward)?;
        } else {
            return Ok(None);
        }
        self.watermarks = watermarks;
        let held = self.shards.iter().map(|shard| shard.held).min().unwrap_or(END);
        self.make_room()?;
        Ok(Some(held).filter(|_| self.waiting_rows() == 0))
    }

    /// Has the next advance look for an answer, if rows wait for one, and says whether they do.
    pub fn look_for_answer(&mut self) -> bool {
        let is_waiting = self.waiting_rows() > 0;
        self.shards[0].must_advance |= is_waiting;
        is_waiting
    }

    /// How many rows wait for an answer from outside.
    pub fn waiting_rows(&self) -> usize {
        self.shards[0].operator.as_ref().map_or(0, |operator| operator.waiting_rows())
    }

    /// Each shard's tasks.
    fn distribute(&mut self, input: usize, deltas: Vec<Delta>) -> Result<Vec<VecDeque<Task>>> {
        let count = self.shards.len();
        if count == 1 {
            return Ok(vec![deltas.into_iter().map(|delta| Task::Rows { input, delta, place: None }).collect()]);
        }
        let (keys, is_large, began) = (self.spec.shard_keys(input), rows_in(&deltas) >= PARALLEL_ROWS, Instant::now());
        let parts = map_rows(&self.pool, is_large, deltas, move |delta| split(&delta, &keys, count))?;
        self.busy += began.elapsed();
        let mut tasks: Vec<_> = (0..count).map(|_| VecDeque::new()).collect();
        for (number, parts) in parts.into_iter().enumerate() {
            for (shard, Part { delta, rows }) in parts {
                let place = self.spec.keeps_order().then_some((number, rows));
                tasks[shard].push_back(Task::Rows { input, delta, place });
            }
        }
        Ok(tasks)
    }

    /// Has resident shards do their tasks, and returns the output that must be put back in order.
    fn work(
        &mut self,
        tasks: Vec<(usize, VecDeque<Task>)>,
        is_large: bool,
        forward: &mut Forward<'_>,
    ) -> Result<Vec<(usize, Part)>> {
        let mut waiting = tasks.into_iter().filter(|(_, tasks)| !tasks.is_empty());
        let (mut turns, mut output, mut placed) = (Vec::new(), Vec::new(), Vec::new());
        let threads = self.pool.threads();
        // A single shard pauses often, so that one thread can go on with it while another takes its output further.
        let enough = if is_large && threads > 1 && self.is_single() { PARALLEL_ROWS } else { usize::MAX };
        let work = move |turn: Turn| turn.work(enough);
        loop {
            // Each turn may fill an output, so no more are under way than can run at once.
            for (shard, tasks) in waiting.by_ref().take(threads - turns.len()) {
                let turn = |operator| Turn::new(shard, operator, tasks, self.allowance.clone());
                turns.extend(self.shards[shard].operator.take().map(turn));
            }
            if turns.is_empty() {
                break;
            }
            let worked = if rows_in(&output) < PARALLEL_ROWS {
                map_rows(&self.pool, is_large, std::mem::take(&mut turns), work)?
            } else {
                let begun = self.pool.begin(std::mem::take(&mut turns), work);
                forward(coalesce(std::mem::take(&mut output))?)?;
                begun.finish()?
            };
            for mut turn in worked {
                let made = std::mem::take(&mut turn.output);
                if self.spec.keeps_order() {
                    self.load.values += made.deltas.iter().map(|(delta, _)| 2 * values_moved(delta)).sum::<usize>();
                }
                output.extend(made.deltas.into_iter().map(|(delta, _)| delta));
                placed.append(&mut turn.placed);
                self.dropped.merge(made.dropped);
                self.busy += turn.busy;
                self.load.busy += turn.busy;
                if turn.tasks.is_empty() { self.take_back(turn) } else { turns.push(turn) }
            }
        }
        let before = self.charge.bytes();
        self.account();
        self.charge.check_growth(before)?;
        if !output.is_empty() {
            forward(coalesce(output)?)?;
        }
        Ok(placed)
    }

    fn take_back(&mut self, turn: Turn) {
        let shard = &mut self.shards[turn.shard];
        shard.size = turn.operator.size();
        shard.operator = Some(turn.operator);
        shard.must_advance = turn.held.is_none();
        shard.held = turn.held.unwrap_or(shard.held);
    }

    pub fn is_single(&self) -> bool {
        self.shards.len() == 1
    }

    /// Weighs the part of its latest work that `idle` threads could have taken on against what exchanging its rows
    /// with them would have cost. Gives what splitting it earlier would have saved, less what it costs to split it.
    pub fn weigh_splitting(&mut self, idle: Duration) -> Duration {
        let Load { busy, values, missed } = self.load;
        let exchange = Duration::from_nanos(values as u64 * EXCHANGE_NANOS_PER_VALUE);
        let can_split = self.keys > 0 && self.is_single() && !self.is_spilled();
        let missed = if can_split { (missed + busy.min(idle)).saturating_sub(exchange) } else { Duration::ZERO };
        self.load = Load { missed, ..Load::default() };
        missed.saturating_sub(Duration::from_nanos(self.shards[0].size.bytes as u64 * SPLIT_NANOS_PER_BYTE))
    }

    /// Deals the state out to `count` new shards, between steps. Under a memory limit they begin evicted.
    pub fn reshard(&mut self, count: usize) -> Result<()> {
        let mut old = std::mem::replace(&mut self.shards, (0..count).map(|_| Shard::new()).collect());
        old.iter_mut().try_for_each(|shard| shard.evict(self.disk.as_ref(), &mut self.unsaved))?;
        if self.disk.is_none() {
            self.shards.iter_mut().try_for_each(|shard| shard.load(&*self.spec, &self.watermarks))?;
        }
        old.iter_mut().flat_map(Shard::drain).try_for_each(|(table, rows)| self.deal(&table, &rows.batch()?))?;
        self.account();
        Ok(())
    }

    fn deal(&mut self, table: &str, rows: &RecordBatch) -> Result<()> {
        let parts = split_saved(rows, self.keys, self.shards.len())?;
        parts.into_iter().try_for_each(|(shard, rows)| self.shards[shard].restore(table, rows, self.disk.as_ref()))
    }

    pub fn restore(&mut self, table: &str, rows: &RecordBatch) -> Result<()> {
        if self.disk.is_some() && self.keys > 0 {
            // A half-restored operator cannot be evicted, so the rows wait on disk until all are there.
            self.shards.iter_mut().for_each(|shard| shard.operator = None);
        }
        self.deal(table, rows)?;
        self.account();
        self.make_room()
    }

    /// What has changed since the last call. No input may be waiting.
    pub fn save(&mut self, next_id: &AtomicU64) -> Result<Changes> {
        let mut changes = Changes::on(self.disk.as_ref());
        changes.removed = std::mem::take(&mut self.unsaved.removed);
        let purpose = Purpose::Snapshot(next_id);
        self.shards.iter_mut().try_for_each(|shard| shard.save(purpose, self.disk.as_ref(), &mut changes))?;
        Ok(changes)
    }

    pub fn inspect(&mut self, target: &mut dyn SavedRows) -> Result<()> {
        self.shards.iter_mut().try_for_each(|shard| shard.save(Purpose::Inspect, None, target))
    }

    pub fn report(&self, stats: &mut NodeStats) {
        self.shards.iter().for_each(|shard| stats.size += shard.size);
        stats.spilled_bytes = self.shards.iter().map(|shard| shard.evicted().1).sum();
        (stats.busy, stats.peak_bytes) = (self.busy, self.peak_bytes);
    }
}
