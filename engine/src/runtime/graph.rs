//! A plan's nodes at work, and how rows and bounds pass from each to those that read it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::scan::Scan;
use super::scan::bad_rows::{Sifted, Triage, sift, unusable};
use super::shards::Shards;
use super::{Emit, NodeStats, PARALLEL_ROWS, map_rows, rows_in};
use crate::connectors::Origin;
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::{Dropped, Transform};
use crate::plan::{Kind, Node};
use crate::pool::Pool;
use crate::time::{END, START, Time};

pub struct Vertex {
    pub node: Arc<Node>,
    pub inputs: Vec<usize>,
    pub outlet: Outlet,
    pub work: Work,
    pub bounds: Vec<Time>,
    pub rows_in: u64,
    pub tally: Tally,
}

pub enum Work {
    Scan(Box<Scan>),
    /// A feed or constant rows.
    Given,
    /// This vertex's transform and those of the next vertices, which nothing else reads in between.
    Transforms(Arc<[Arc<dyn Transform>]>),
    Union,
    Stateful(Box<Shards>),
}

/// Where a vertex's rows go.
#[derive(Debug, Default)]
pub struct Outlet {
    /// Each vertex that reads them, and as which input. The root has none.
    pub readers: Vec<(usize, usize)>,
    pub rows: u64,
    /// While its rows are being logged, what to call them.
    pub trace: Option<String>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub busy: Duration,
    pub dropped: Dropped,
}

/// The nodes of a plan, each once and after its inputs, with the positions of those.
pub fn flatten(root: &Arc<Node>) -> Vec<(Arc<Node>, Vec<usize>)> {
    type Flat = Vec<(Arc<Node>, Vec<usize>)>;
    fn visit(node: &Arc<Node>, flat: &mut Flat, seen: &mut HashMap<*const Node, usize>) -> usize {
        if let Some(&position) = seen.get(&Arc::as_ptr(node)) {
            return position;
        }
        let inputs = node.inputs.iter().map(|input| visit(input, flat, seen)).collect();
        seen.insert(Arc::as_ptr(node), flat.len());
        flat.push((node.clone(), inputs));
        flat.len() - 1
    }
    let mut flat = Vec::new();
    visit(root, &mut flat, &mut HashMap::new());
    flat
}

/// What kind of node it is, and the name of what it reads or of its state.
pub fn identity(node: &Node) -> (&'static str, &str) {
    match &node.kind {
        Kind::Scan(scan) => ("scan", &scan.name),
        Kind::Feed(feed) => ("feed", &feed.name),
        Kind::Values(_) => ("values", ""),
        Kind::Transform(_) => ("transform", ""),
        Kind::Union => ("union", ""),
        Kind::Stateful(stateful) => (stateful.spec.name(), &stateful.id),
    }
}

pub fn bound_count(node: &Node) -> usize {
    match &node.kind {
        Kind::Scan(_) => 2,
        Kind::Feed(feed) => feed.bounds.max(1),
        Kind::Values(_) => 1,
        _ => node.bounds.len(),
    }
}

impl Vertex {
    pub fn scan(&self) -> Option<&Scan> {
        if let Work::Scan(scan) = &self.work { Some(scan) } else { None }
    }

    pub fn scan_mut(&mut self) -> Option<&mut Scan> {
        if let Work::Scan(scan) = &mut self.work { Some(scan) } else { None }
    }

    pub fn shards_mut(&mut self) -> Option<&mut Shards> {
        if let Work::Stateful(shards) = &mut self.work { Some(shards) } else { None }
    }

    pub fn next_close(&self) -> Option<Time> {
        if let Work::Stateful(shards) = &self.work { shards.next_close() } else { None }
    }

    pub fn waiting_rows(&self) -> usize {
        if let Work::Stateful(shards) = &self.work { shards.waiting_rows() } else { 0 }
    }

    pub fn dropped(&self) -> Dropped {
        if let Work::Stateful(shards) = &self.work { shards.dropped } else { self.tally.dropped }
    }

    /// Moves its bounds on, and says whether any moved.
    pub fn raise(&mut self, bounds: impl IntoIterator<Item = Time>) -> bool {
        let risen = self.bounds.iter_mut().zip(bounds).filter(|(old, new)| *new > **old);
        risen.map(|(old, new)| *old = new).count() > 0
    }

    pub fn stats(&self) -> NodeStats {
        let (name, id) = identity(&self.node);
        let mut stats = NodeStats {
            address: Arc::as_ptr(&self.node).addr(),
            name,
            rows_in: self.rows_in,
            rows_out: self.outlet.rows,
            busy: self.tally.busy,
            dropped: self.dropped(),
            ..NodeStats::default()
        };
        let watermark = match &self.work {
            Work::Stateful(shards) => {
                shards.report(&mut stats);
                stats.id = Some(id.to_string());
                shards.watermarks.iter().copied().min()
            }
            Work::Scan(scan) => Some(scan.watermark),
            _ => self.bounds.get(1).copied(),
        };
        NodeStats { watermark: watermark.filter(|time| ![START, END].contains(time)), ..stats }
    }
}

/// The vertices from number `first` on, which are all that the rows of earlier ones can reach.
pub struct Downstream<'a, 'e> {
    pub first: usize,
    pub vertices: &'a mut [Vertex],
    pub pool: &'a Pool,
    pub emit: &'a mut Emit<'e>,
}

/// Where each of a scan's deltas is from, and what to do with a row on which a transform fails.
pub struct Blame<'a> {
    pub origins: &'a [Origin],
    pub triage: &'a mut Triage,
}

impl<'e> Downstream<'_, 'e> {
    /// Vertex number `index`, and those after it.
    pub fn at(&mut self, index: usize) -> (&mut Vertex, Downstream<'_, 'e>) {
        let (earlier, vertices) = self.vertices.split_at_mut(index - self.first + 1);
        (&mut earlier[index - self.first], Downstream { first: index + 1, vertices, pool: self.pool, emit: self.emit })
    }

    pub fn send(&mut self, outlet: &mut Outlet, mut deltas: Vec<Delta>, mut blame: Option<Blame<'_>>) -> Result<()> {
        deltas.retain(|delta| !delta.is_empty());
        if deltas.is_empty() {
            return Ok(());
        }
        outlet.rows += rows_in(&deltas) as u64;
        if let Some(heading) = &outlet.trace {
            tracing::warn!(target: "tailrace::trace", "{}", super::trace::describe(heading, &deltas)?);
        }
        let Some((&last, others)) = outlet.readers.split_last() else {
            return deltas.into_iter().try_for_each(&mut *self.emit);
        };
        others.iter().try_for_each(|&reader| self.deliver(reader, deltas.clone(), blame.as_mut()))?;
        self.deliver(last, deltas, blame.as_mut())
    }

    fn deliver(
        &mut self,
        (index, input): (usize, usize),
        deltas: Vec<Delta>,
        blame: Option<&mut Blame<'_>>,
    ) -> Result<()> {
        let (vertex, mut rest) = self.at(index);
        vertex.rows_in += rows_in(&deltas) as u64;
        match &mut vertex.work {
            Work::Stateful(shards) => shards.step(input, deltas, &mut |made| rest.send(&mut vertex.outlet, made, None)),
            Work::Transforms(chain) => {
                let chain = chain.clone();
                self.transform(index, chain, deltas, blame)
            }
            _ => {
                let renamed = |delta: Delta| delta.with_columns(&vertex.node.schema, delta.batch.columns().to_vec());
                rest.send(&mut vertex.outlet, deltas.into_iter().map(renamed).collect::<Result<_>>()?, None)
            }
        }
    }

    fn transform(
        &mut self,
        index: usize,
        chain: Arc<[Arc<dyn Transform>]>,
        deltas: Vec<Delta>,
        mut blame: Option<&mut Blame<'_>>,
    ) -> Result<()> {
        let (length, skips) = (chain.len(), blame.as_ref().map(|blame| blame.triage.skips));
        let results = map_rows(self.pool, rows_in(&deltas) >= PARALLEL_ROWS, deltas, move |delta| {
            let sifted = match skips {
                Some(skips) => sift(&delta, skips, &mut |rows| apply(&chain, rows))?,
                None => Sifted { good: vec![apply(&chain, &delta)?], failed: Vec::new() },
            };
            Ok(((!sifted.failed.is_empty()).then_some(delta.batch), sifted))
        })?;
        let mut made = Vec::with_capacity(results.len());
        for (number, (input, Sifted { good, failed })) in results.into_iter().enumerate() {
            if let (Some(input), Some(Blame { origins, triage })) = (input, &mut blame) {
                let origin = &origins[number];
                let bad: Vec<_> = failed.iter().map(|(row, error)| unusable(&input, origin, *row, error)).collect();
                triage.take(origin, &bad)?;
            }
            for (delta, tallies) in good {
                made.push(delta);
                self.count(index, &tallies);
            }
        }
        let (last, mut rest) = self.at(index + length - 1);
        rest.send(&mut last.outlet, made, None)
    }

    /// Notes what each transform of the chain at `index` did, and how many rows it made.
    fn count(&mut self, index: usize, tallies: &[(Tally, usize)]) {
        let chain = &mut self.vertices[index - self.first..];
        for (position, (tally, rows)) in tallies.iter().enumerate() {
            chain[position].tally.busy += tally.busy;
            chain[position].tally.dropped.merge(tally.dropped);
            if position + 1 < tallies.len() {
                chain[position].outlet.rows += *rows as u64;
                chain[position + 1].rows_in += *rows as u64;
            }
        }
    }
}

fn apply(chain: &[Arc<dyn Transform>], input: &Delta) -> Result<(Delta, Vec<(Tally, usize)>)> {
    let (mut output, mut tallies, mut began) = (None::<Delta>, Vec::with_capacity(chain.len()), Instant::now());
    for transform in chain {
        let (rows, mut dropped) = (output.as_ref().unwrap_or(input), Dropped::default());
        if !rows.is_empty() {
            output = Some(transform.apply(rows, &mut dropped)?);
        }
        let busy = began.elapsed();
        began += busy;
        tallies.push((Tally { busy, dropped }, output.as_ref().map_or(0, Delta::len)));
    }
    Ok((output.unwrap_or_else(|| input.clone()), tallies))
}

/// Ends the step at every vertex. With `at_once`, none may put that off.
pub fn advance(vertices: &mut [Vertex], pool: &Pool, at_once: bool, now: Time, emit: &mut Emit<'_>) -> Result<()> {
    for index in 0..vertices.len() {
        let (earlier, vertices) = vertices.split_at_mut(index);
        let mut downstream = Downstream { first: index, vertices, pool, emit };
        let (vertex, mut rest) = downstream.at(index);
        if vertex.inputs.is_empty() {
            continue;
        }
        let inputs: Vec<&[Time]> = vertex.inputs.iter().map(|&input| earlier[input].bounds.as_slice()).collect();
        let mut held = Some(END);
        if let (Work::Stateful(shards), Kind::Stateful(stateful)) = (&mut vertex.work, &vertex.node.kind) {
            let watermarks = stateful.watermarks.iter().zip(&shards.watermarks);
            let watermarks = watermarks.map(|(bound, &last)| bound.evaluate(&inputs, END, now).max(last)).collect();
            let at_once = at_once || inputs.iter().all(|bounds| bounds[0] == END);
            held = shards.advance(watermarks, at_once, &mut |made| rest.send(&mut vertex.outlet, made, None))?;
        }
        if let Some(held) = held {
            for (bound, planned) in vertex.bounds.iter_mut().zip(&vertex.node.bounds) {
                *bound = planned.evaluate(&inputs, held, now).max(*bound);
            }
        }
    }
    Ok(())
}
