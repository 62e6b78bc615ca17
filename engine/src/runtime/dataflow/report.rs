//! What a dataflow tells of itself: figures, warnings and traces.

use std::sync::Arc;

use super::Dataflow;
use crate::runtime::graph::Vertex;
use crate::runtime::warnings::waiting_for;
use crate::runtime::{Control, Stats, trace};
use crate::time::{END, START};

impl Dataflow {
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
    pub fn warn_through(&mut self, control: &Arc<Control>) {
        self.warnings.listener = Some(control.clone());
    }

    /// Starts or stops logging the changes that pass between its operators.
    pub fn trace(&mut self, on: bool) {
        for index in 0..self.vertices.len() {
            let heading = on.then(|| trace::heading(&self.vertices, index, &self.warnings.prefix));
            self.vertices[index].outlet.trace = heading;
        }
    }
}
