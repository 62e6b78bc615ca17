//! Tells the user of rows that were left out, and of a partition that stalls a job.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::Control;
use super::graph::Vertex;
use super::scan::Scan;
use crate::operators::Dropped;
use crate::plan::Kind;
use crate::time::{SECOND, Time, describe, instant};

/// The least time between warnings while following, and how long a partition must be quiet to count as stalled.
const INTERVAL: Time = 30 * SECOND;

#[derive(Debug, Default)]
pub struct Warnings {
    pub prefix: String,
    /// Of the statement that is to hear of them, besides the log.
    pub listener: Option<Arc<Control>>,
    /// For each vertex, the late, timeless and skipped rows that it had when it was last warned of.
    told: Vec<[u64; 3]>,
    next_due: Time,
    stalled: Option<String>,
}

impl Warnings {
    pub fn new(label: &str, vertices: usize) -> Self {
        let prefix = if label.is_empty() { String::new() } else { format!("{label}: ") };
        Self { prefix, told: vec![[0; 3]; vertices], ..Self::default() }
    }

    pub fn tell_now_and_then(&mut self, vertices: &[Vertex], now: Time) {
        if now >= self.next_due && self.tell(vertices) {
            self.next_due = now + INTERVAL;
        }
    }

    /// Warns with the totals wherever they have grown, and says whether it did.
    pub fn tell(&mut self, vertices: &[Vertex]) -> bool {
        let texts = self.take_news(vertices);
        for text in texts.iter().map(|text| format!("{}{text}", self.prefix)) {
            match &self.listener {
                Some(control) => control.warn(text),
                None => tracing::warn!("{text}"),
            }
        }
        !texts.is_empty()
    }

    pub fn take_news(&mut self, vertices: &[Vertex]) -> Vec<String> {
        let mut texts = Vec::new();
        for (index, (vertex, told)) in vertices.iter().zip(&mut self.told).enumerate() {
            let dropped = vertex.dropped();
            let counts = [dropped.late, dropped.timeless, vertex.scan().map_or(0, |scan| scan.triage.skipped)];
            if counts[0] > told[0] {
                texts.push(late(dropped, &leaves(vertices, index)));
            }
            if counts[1] > told[1] {
                let (rows, names) = (rows(counts[1], "row"), names(&leaves(vertices, index)));
                texts.push(format!(
                    "{rows} of {names} had a NULL event time, which is in no window and matches nothing"
                ));
            }
            texts.extend(vertex.scan().filter(|_| counts[2] > told[2]).map(skipped));
            *told = counts;
        }
        texts.dedup();
        texts
    }

    /// Called after a step that read rows: warns once if the least watermark belongs to a quiet partition.
    pub fn tell_stall(&mut self, vertices: &[Vertex], now: Time) {
        let Some((holder, Some(since))) = holder(vertices) else { return };
        if now - since >= INTERVAL && self.stalled.as_ref() != Some(&holder) {
            let quiet = describe((now - since) / SECOND * SECOND);
            tracing::warn!(
                "{}time is stalled by {holder}: it has been quiet for {quiet} while other input arrives\n\
                 hint: WITH (idle_timeout = '1 minute') lets time move on without it",
                self.prefix
            );
            self.stalled = Some(holder);
        }
    }
}

/// The partition with the least watermark of all, as [`Scan::holder`] gives it.
fn holder(vertices: &[Vertex]) -> Option<(String, Option<Time>)> {
    let ticking = vertices.iter().filter_map(Vertex::scan).filter(|scan| scan.delay.is_some() && !scan.has_ended);
    ticking.min_by_key(|scan| scan.watermark)?.holder()
}

/// What holds the watermark, and how far it must move for a window to close.
pub fn waiting_for(vertices: &[Vertex]) -> Option<String> {
    let (words, _) = holder(vertices)?;
    Some(match vertices.iter().filter_map(Vertex::next_close).min() {
        Some(time) => format!("{words}; the next window closes when that reaches {}", instant(time)),
        None => words,
    })
}

fn rows(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The streams beneath a vertex.
fn leaves(vertices: &[Vertex], top: usize) -> Vec<&Vertex> {
    let mut beneath = BTreeSet::from([top]);
    for index in (0..=top).rev() {
        if beneath.contains(&index) {
            beneath.extend(&vertices[index].inputs);
        }
    }
    let is_stream = |vertex: &&Vertex| match &vertex.node.kind {
        Kind::Scan(scan) => !scan.is_table,
        Kind::Feed(feed) => !feed.looked_up,
        _ => false,
    };
    let mut seen = HashSet::new();
    let streams = beneath.into_iter().map(|index| &vertices[index]).filter(is_stream);
    streams.filter(|vertex| seen.insert(super::graph::identity(&vertex.node))).collect()
}

fn names(leaves: &[&Vertex]) -> String {
    let names: Vec<_> = leaves.iter().map(|leaf| super::graph::identity(&leaf.node).1).collect();
    if names.is_empty() { "the input".into() } else { names.join(" and ") }
}

/// A duration, rounded up to whole seconds unless it is short.
fn rounded(duration: Time) -> String {
    let grain = if duration > 10 * SECOND { SECOND } else { SECOND / 1000 };
    describe((duration + grain - 1) / grain * grain)
}

fn late(dropped: Dropped, leaves: &[&Vertex]) -> String {
    let scans: Vec<&Scan> = leaves.iter().filter_map(|leaf| leaf.scan()).filter(|scan| scan.delay.is_some()).collect();
    let further = Time::from(dropped.further_delay);
    let delays: BTreeSet<Time> = scans.iter().filter_map(|scan| scan.delay).collect();
    let remedy = match delays.first().filter(|_| delays.len() == 1 && leaves.iter().all(|leaf| leaf.scan().is_some())) {
        Some(&delay) => format!("a watermark delay of {} rather than {}", rounded(delay + further), describe(delay)),
        None => format!("a watermark delay longer by {}", rounded(further)),
    };
    let (count, names) = (rows(dropped.late, "late row"), names(leaves));
    let mut text = format!("dropped {count} of {names}; {remedy} would have kept them all");
    let findings: Vec<_> = scans.iter().map(|scan| scan.findings()).collect();
    if let Some((leap, row)) = findings.iter().flat_map(|found| &found.leap).max_by_key(|(leap, _)| leap.0) {
        text += &format!("\nthe row that moved the watermark furthest, by {}, is {row}", rounded(leap.0));
    }
    if let Some(file) = findings.iter().find_map(|found| found.overlapping.as_ref()) {
        text += &format!(
            "\nhint: {file} overlaps the files before it in time; WITH (partitions = 'file') or 'folder' gives each \
             its own watermark"
        );
    }
    text
}

fn skipped(scan: &Scan) -> String {
    let (count, first) =
        (rows(scan.triage.skipped, "bad row"), scan.triage.first_skipped.as_deref().unwrap_or_default());
    let kept = scan.triage.rejects_path().map_or(String::new(), |path| format!(", kept in {path}"));
    format!("skipped {count} of {}{kept}; the first is {first}", scan.spec.name)
}
