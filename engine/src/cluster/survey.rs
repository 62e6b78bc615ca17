//! The splits of a plan's files, and what a first pass over their event times has found.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::stages::{Cut, Part};
use super::tree::Tree;
use crate::connectors::Split;
use crate::error::Result;
use crate::plan::Kind;
use crate::pool::Pool;
use crate::runtime::{Share, Watermark};
use crate::time::SECOND;

/// Each task of a stage gets rows from every task before it, so more would only make the packets smaller.
const MOST_WIDTH: usize = 512;

#[derive(Debug, Default)]
pub struct Survey {
    /// By the scan's node: the splits of each partition. A scan that finds no file is not here.
    pub splits: BTreeMap<usize, Vec<Vec<Split>>>,
    /// How many tasks share a stateful operator.
    pub width: usize,
    /// For each split of the scans whose times matter: its own watermark, and its greatest time in seconds.
    times: BTreeMap<usize, Vec<(Watermark, Option<i64>)>>,
}

impl Survey {
    /// Lists the files. The times stay unknown until they are [noted](Self::note).
    pub fn new(tree: &Tree, pool: &Pool) -> Result<Self> {
        let mut survey = Self { width: pool.threads(), ..Self::default() };
        let sorts =
            |node: &usize| matches!(&tree.nodes[*node].kind, Kind::Stateful(node) if node.spec.sorts_by().is_some());
        let sorted: Vec<_> = (0..tree.nodes.len()).filter(sorts).map(|node| tree.beneath(node)).collect();
        for node in 0..tree.nodes.len() {
            let Some((scan, files)) = tree.files(node) else { continue };
            // Which rows `max_jump` accepts depends on all the rows before them.
            let splits = files.splits(scan.policy.max_jump.is_none().then_some(pool.threads()), pool)?;
            let count = splits.iter().map(Vec::len).sum::<usize>();
            let is_seeded = scan.event_time.as_ref().is_some_and(|time| time.delay.is_some()) && count > splits.len();
            let is_sorted = scan.event_time.is_some() && count > 1 && sorted.iter().any(|nodes| nodes.contains(&node));
            if is_seeded || is_sorted {
                survey.times.insert(node, vec![Default::default(); count]);
            }
            if count > 0 {
                survey.width = survey.width.max(count).min(MOST_WIDTH);
                survey.splits.insert(node, splits);
            }
        }
        Ok(survey)
    }

    /// The stage of the first pass, if one is needed.
    pub fn first_pass(&self) -> Option<Cut> {
        (!self.times.is_empty()).then(|| Cut::surveying(self.times.keys().flat_map(|&node| self.parts(node))))
    }

    /// Takes what the tasks of the first pass found, in their order.
    pub fn note<'a>(&mut self, shares: impl Iterator<Item = &'a Share>) {
        for (found, share) in self.times.values_mut().flatten().zip(shares) {
            *found = (share.watermark(), share.greatest().map(|time| time.div_euclid(SECOND) as i64));
        }
    }

    /// The splits of a scan, each with the watermark that it starts from and whether it ends its partition.
    pub fn parts(&self, node: usize) -> Vec<(Part, bool)> {
        let (mut parts, mut found) = (Vec::new(), self.times.get(&node).into_iter().flatten());
        for splits in &self.splits[&node] {
            let mut seed = Watermark::default();
            for (index, split) in splits.iter().enumerate() {
                parts.push((Part::Split { node, split: split.clone(), seed }, index + 1 == splits.len()));
                seed = found.next().map(|found| found.0).filter(|own| own.bound() > seed.bound()).unwrap_or(seed);
            }
        }
        parts
    }

    /// Seconds that divide the rows of the scans among `nodes` into ranges of about one size.
    pub fn ends_of_ranges(&self, nodes: RangeInclusive<usize>) -> Vec<i64> {
        let found: Vec<_> = self.times.range(nodes).flat_map(|(_, found)| found).map(|found| found.1).collect();
        let least = found.iter().flatten().min().copied().unwrap_or(0);
        let mut times: Vec<_> = found.iter().map(|time| time.unwrap_or(least)).collect();
        times.sort_unstable();
        let ranges = times.len().min(self.width);
        (1..ranges).map(|range| times[range * times.len() / ranges - 1]).collect()
    }
}
