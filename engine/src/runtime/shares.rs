//! What several dataflows, each of which ran part of a plan on part of its rows, add up to.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::assemble::record;
use super::saved::{Instant, SavedNode};
use super::{Dataflow, Saved, Watermark};
use crate::error::Result;
use crate::time::{START, Time};

/// Where one node of such a dataflow stood at the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Share {
    node: SavedNode,
    /// Whether no other dataflow has the rows that follow its own, so that its bounds count.
    is_last: bool,
}

impl Dataflow {
    /// Has its one scan go on from the rows that led to `watermark`. Call it before the first step.
    pub fn seed(&mut self, watermark: Watermark, begins_a_file: bool) {
        let scans = self.vertices.iter_mut().filter_map(|vertex| vertex.scan_mut());
        scans.for_each(|scan| scan.seed(watermark, begins_a_file));
    }

    /// One for each node, inputs before what reads them.
    pub fn shares(&self, is_last: bool) -> Result<Vec<Share>> {
        self.vertices.iter().map(|vertex| Ok(Share { node: record(vertex)?, is_last })).collect()
    }
}

fn least(times: &mut [Instant], others: &[Instant]) {
    times.iter_mut().zip(others).for_each(|(time, other)| time.0 = time.0.min(other.0));
}

impl Share {
    /// Of a scan with one partition.
    pub fn watermark(&self) -> Watermark {
        let partition = self.node.scan.as_ref().and_then(|scan| scan.partitions.first());
        partition.map(|partition| partition.watermark).unwrap_or_default()
    }

    /// The greatest event time that a scan with one partition has read.
    pub fn greatest(&self) -> Option<Time> {
        Some(self.watermark().greatest()).filter(|&time| time != START)
    }

    pub fn position(&self) -> Option<Value> {
        self.node.scan.as_ref().map(|scan| scan.position.clone())
    }

    /// The shares of one node, in the order of their rows, as one. A scan then stands at `position`.
    pub fn sum(shares: &[Self], position: Option<Value>) -> Option<Self> {
        let mut lasts = shares.iter().filter(|share| share.is_last).map(|share| &share.node);
        let mut node = SavedNode { rows_in: 0, rows_out: 0, dropped: Default::default(), ..lasts.next()?.clone() };
        for last in lasts {
            least(&mut node.bounds, &last.bounds);
            node.watermarks.iter_mut().zip(&last.watermarks).for_each(|(own, others)| least(own, others));
            if let (Some(scan), Some(other)) = (&mut node.scan, &last.scan) {
                scan.partitions.extend(other.partitions.iter().cloned());
                scan.watermark.0 = scan.watermark.0.min(other.watermark.0);
                scan.has_ended &= other.has_ended;
            }
        }
        for share in shares {
            node.rows_in += share.node.rows_in;
            node.rows_out += share.node.rows_out;
            node.dropped.merge(share.node.dropped);
        }
        if let Some(scan) = &mut node.scan {
            let found = || shares.iter().filter_map(|share| share.node.scan.as_ref()).map(|scan| &scan.findings);
            scan.findings.skipped = found().map(|found| found.skipped).sum();
            scan.findings.first_skipped = found().find_map(|found| found.first_skipped.clone());
            scan.findings.overlapping = found().find_map(|found| found.overlapping.clone());
            scan.findings.leap = found().rev().filter_map(|found| found.leap.clone()).max_by_key(|(leap, _)| leap.0);
            position.into_iter().for_each(|position| scan.position = position);
        }
        Some(Self { node, is_last: true })
    }

    /// Whether there are rows to warn of.
    pub fn has_left_out_rows(&self) -> bool {
        let skipped = self.node.scan.as_ref().map_or(0, |scan| scan.findings.skipped);
        skipped + self.node.dropped.late + self.node.dropped.timeless > 0
    }
}

impl Saved {
    /// From one share for each node of a plan, with the root's last.
    pub fn of_shares(shares: &[Share]) -> Self {
        let nodes: Vec<_> = shares.iter().map(|share| share.node.clone()).collect();
        let leaves = nodes.iter().filter(|node| ["scan", "feed", "values"].contains(&node.kind.as_str()));
        let rows_read = leaves.map(|leaf| leaf.rows_in).sum();
        Self { rows_read, rows_emitted: nodes.last().map_or(0, |root| root.rows_out), nodes }
    }
}
