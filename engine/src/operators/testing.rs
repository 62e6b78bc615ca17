//! Drives an operator as the runtime might: in steps of any size, on any number of shards, with restarts between.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::{Advance, Dropped, Operator, OperatorSpec, Output, Size};
use crate::delta::Delta;
use crate::error::Result;
use crate::runtime::exchange::{following, merge, split, split_saved};
use crate::state::{Purpose, Restored, SavedRows, Saver};
use crate::time::{END, START, Time};

#[derive(Debug, Clone)]
pub enum Event {
    /// Rows of an input. They may be cut into several steps.
    Rows(usize, Delta),
    /// The watermarks that hold from here on. The operator may learn of them late, or only of later ones.
    Watermarks(Vec<Time>),
    /// A step ends here, and [`Outcome::marks`] notes it.
    Mark,
}

/// The end of a step.
#[derive(Debug, Clone)]
pub struct StepEnd {
    /// How many of the outcome's deltas had come out.
    pub emitted: usize,
    pub watermarks: Vec<Time>,
    pub held: Time,
    pub size: Size,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub deltas: Vec<Delta>,
    pub dropped: Dropped,
    /// Every step. The last is the one in which the input ended.
    pub steps: Vec<StepEnd>,
    /// The steps that an [`Event::Mark`] ended.
    pub marks: Vec<StepEnd>,
}

/// Runs `events` and then ends the input. The operator takes `watermarks` watermarks. Seed 0 is the plain run: one
/// shard, a step for each event, no restarts.
pub fn run(spec: &dyn OperatorSpec, watermarks: usize, events: &[Event], seed: u64) -> Result<Outcome> {
    let mut driver = Driver {
        spec,
        random: StdRng::seed_from_u64(seed),
        is_plain: seed == 0,
        shards: Vec::new(),
        watermarks: vec![START; watermarks],
        snapshot: Tables::default(),
        next_id: AtomicU64::new(1),
        folder: tempfile::tempdir()?,
        outcome: Outcome::default(),
    };
    driver.start(&Tables::default())?;
    let most = if seed == 0 { usize::MAX } else { [1, 3, 10, 100, 100_000][driver.random.random_range(0..5)] };
    let mut known = driver.watermarks.clone();
    for event in events {
        match event {
            Event::Rows(input, delta) => {
                let mut done = 0;
                while done < delta.len() {
                    let rows = if seed == 0 { most } else { driver.random.random_range(1..=most) };
                    let rows = rows.min(delta.len() - done);
                    driver.step(*input, delta.slice(done, rows))?;
                    driver.perhaps_end_step(&known)?;
                    done += rows;
                }
            }
            Event::Watermarks(watermarks) => {
                known.clone_from(watermarks);
                driver.perhaps_end_step(&known)?;
            }
            Event::Mark => {
                let end = driver.advance(&known)?;
                driver.outcome.marks.push(end);
                driver.disturb()?;
            }
        }
    }
    driver.advance(&vec![END; watermarks])?;
    Ok(driver.outcome)
}

/// Each row as text, its values joined by `|`, with its weight, in order.
pub fn weighted_rows(deltas: &[Delta]) -> Vec<(String, i64)> {
    let options = FormatOptions::new().with_null("NULL");
    let mut rows = Vec::new();
    for delta in deltas {
        let columns = delta.batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap());
        let columns: Vec<_> = columns.collect();
        let text = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
        rows.extend((0..delta.len()).map(|row| (text(row), delta.weight(row))));
    }
    rows
}

/// The rows of an output that only grows, as text and in order.
pub fn rows(deltas: &[Delta]) -> Vec<String> {
    let copies = |(row, weight): (String, i64)| std::iter::repeat_n(row, weight.try_into().expect("no withdrawals"));
    weighted_rows(deltas).into_iter().flat_map(copies).collect()
}

/// The sorted rows that remain of `deltas`. Panics if one is withdrawn that is not there.
pub fn net_rows(deltas: &[Delta]) -> Vec<String> {
    let mut counts = BTreeMap::<String, i64>::new();
    for (row, weight) in weighted_rows(deltas) {
        let count = counts.entry(row.clone()).or_default();
        *count += weight;
        assert!(*count >= 0, "withdrew {row}, which is not there");
    }
    counts.into_iter().flat_map(|(row, count)| std::iter::repeat_n(row, count as usize)).collect()
}

/// Saved rows, one to a batch, and the ids removed but not found among them.
#[derive(Default, Clone)]
struct Tables {
    rows: Vec<(String, u64, RecordBatch)>,
    removed: Vec<(String, u64)>,
}

impl SavedRows for Tables {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        let ids = Restored::from(&rows).ids;
        self.rows.extend(ids.iter().enumerate().map(|(row, &id)| (table.to_string(), id, rows.slice(row, 1))));
        Ok(())
    }

    fn remove(&mut self, table: &str, ids: Vec<u64>) -> Result<()> {
        self.removed.extend(ids.into_iter().map(|id| (table.to_string(), id)));
        Ok(())
    }
}

impl Tables {
    fn apply_removals(&mut self) {
        let before = self.rows.len();
        self.removed.sort();
        self.rows.retain(|(table, id, _)| self.removed.binary_search_by(|(t, i)| (t, i).cmp(&(table, id))).is_err());
        assert_eq!(before - self.rows.len(), self.removed.len(), "an id was removed twice, or was never saved");
        self.removed.clear();
    }
}

struct Driver<'a> {
    spec: &'a dyn OperatorSpec,
    random: StdRng,
    is_plain: bool,
    shards: Vec<Box<dyn Operator>>,
    watermarks: Vec<Time>,
    snapshot: Tables,
    next_id: AtomicU64,
    folder: tempfile::TempDir,
    outcome: Outcome,
}

impl Driver<'_> {
    /// Makes new shards out of `saved`, which they get shuffled and in pieces.
    fn start(&mut self, saved: &Tables) -> Result<()> {
        let keys = self.spec.shard_keys(0).len();
        let count = if keys == 0 || self.is_plain { 1 } else { *[1, 2, 3, 7].choose(&mut self.random).unwrap_or(&1) };
        self.shards = (0..count).map(|_| self.spec.create(&self.watermarks)).collect::<Result<_>>()?;
        let mut rows: Vec<_> = saved.rows.iter().collect();
        rows.shuffle(&mut self.random);
        for some in rows.chunks_mut(self.random.random_range(1..200)) {
            some.sort_by_key(|(table, ..)| table);
            for same in some.chunk_by(|a, b| a.0 == b.0 && a.2.schema_ref() == b.2.schema_ref()) {
                let batch = arrow::compute::concat_batches(same[0].2.schema_ref(), same.iter().map(|row| &row.2))?;
                for (shard, part) in split_saved(&batch, keys, count)? {
                    self.shards[shard].restore(&same[0].0, Restored::from(&part))?;
                }
            }
        }
        Ok(())
    }

    fn step(&mut self, input: usize, delta: Delta) -> Result<()> {
        let mut ordered = Vec::new();
        for (shard, part) in split(&delta, &self.spec.shard_keys(input), self.shards.len())? {
            let mut rest = Some(part.delta);
            while let Some(delta) = rest {
                let (skipped, mut output) = (part.rows.len() - delta.len(), Output::default());
                rest = self.shards[shard].step(input, delta, &mut output)?;
                if self.spec.keeps_order() {
                    for (delta, sources) in std::mem::take(&mut output.deltas) {
                        ordered.push(following(delta, sources, &part.rows, skipped)?);
                    }
                }
                self.collect(output);
            }
        }
        self.outcome.deltas.extend(merge(ordered)?);
        Ok(())
    }

    fn collect(&mut self, output: Output) {
        self.outcome.dropped.merge(output.dropped);
        for (delta, _) in output.deltas {
            assert_eq!(delta.batch.schema().fields(), self.spec.schema().fields());
            self.outcome.deltas.push(delta);
        }
    }

    fn advance(&mut self, watermarks: &[Time]) -> Result<StepEnd> {
        self.watermarks = watermarks.to_vec();
        let mut end = StepEnd { emitted: 0, watermarks: watermarks.to_vec(), held: END, size: Size::default() };
        for shard in 0..self.shards.len() {
            end.held = loop {
                let mut output = Output::default();
                let advance = self.shards[shard].advance(watermarks, &mut output)?;
                self.collect(output);
                if let Advance::Done { held } = advance {
                    break end.held.min(held);
                }
            };
            end.size += self.shards[shard].size();
        }
        end.emitted = self.outcome.deltas.len();
        self.outcome.steps.push(end.clone());
        Ok(end)
    }

    fn perhaps_end_step(&mut self, watermarks: &[Time]) -> Result<()> {
        if self.is_plain || self.random.random_bool(0.6) {
            self.advance(watermarks)?;
            self.disturb()?;
        }
        Ok(())
    }

    fn save(shards: &mut [Box<dyn Operator>], purpose: Purpose<'_>, target: &mut Tables) -> Result<()> {
        shards.iter_mut().try_for_each(|shard| shard.save(&mut Saver { purpose, target }))
    }

    /// Does one of the things that may happen between steps, less often the longer the run.
    fn disturb(&mut self) -> Result<()> {
        if self.is_plain {
            return Ok(());
        }
        match self.random.random_range(0..8 + self.outcome.steps.len() / 2) {
            choice @ 0..=2 => {
                Self::save(&mut self.shards, Purpose::Snapshot(&self.next_id), &mut self.snapshot)?;
                self.snapshot.apply_removals();
                if choice > 0 {
                    self.start(&self.snapshot.clone())?;
                }
            }
            3 => Self::save(&mut self.shards, Purpose::Inspect, &mut Tables::default())?,
            4 if self.spec.shard_keys(0).is_empty() => self.shards[0].spill(self.folder.path())?,
            4 => {
                let mut evicted = Tables::default();
                Self::save(&mut self.shards, Purpose::Evict, &mut evicted)?;
                self.snapshot.removed.append(&mut evicted.removed);
                self.start(&evicted)?;
            }
            _ => {}
        }
        Ok(())
    }
}
