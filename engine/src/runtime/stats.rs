//! The figures of a run, and the handle through which other threads see them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::operators::{Dropped, Size};
use crate::time::Time;

const MOST_WARNINGS: usize = 32;

#[derive(Debug, Clone, Default)]
pub struct Stats {
    pub rows_read: u64,
    pub rows_emitted: u64,
    pub late_rows: u64,
    pub skipped_rows: u64,
    /// The share of the sources' present contents that has been read.
    pub fraction: Option<f64>,
    /// The rest of them, in their own units: bytes of files, messages of Kafka.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub unread: u64,
    /// The least watermark of the inputs, while that is an instant.
    pub watermark: Option<Time>,
    /// In words: which partition holds the watermark back, and where it stands.
    pub waiting_for: Option<String>,
    /// Inputs come before what reads them.
    pub nodes: Vec<NodeStats>,
}

#[derive(Debug, Clone, Default)]
pub struct NodeStats {
    /// Where the plan's node is in memory, which tells it from its equals.
    pub(super) address: usize,
    /// `scan`, `feed`, `values`, `transform`, `union`, or the operator's name.
    pub name: &'static str,
    /// What a stateful operator's state is called.
    pub id: Option<String>,
    pub rows_in: u64,
    pub rows_out: u64,
    /// Summed over threads.
    pub busy: Duration,
    /// In memory and on disk together.
    pub size: Size,
    pub peak_bytes: usize,
    pub spilled_bytes: usize,
    pub watermark: Option<Time>,
    pub dropped: Dropped,
}

/// Lets any thread watch a one-shot query, or stop it.
#[derive(Debug, Default)]
pub struct Control {
    cancelled: AtomicBool,
    /// Whose jobs the statement waits for; without one, everyone's.
    pub namespace: OnceLock<Arc<str>>,
    /// One for each of the query's dataflows.
    stats: Mutex<Vec<Stats>>,
    /// For a client that does not see the log.
    warnings: Mutex<Vec<String>>,
}

impl Control {
    pub fn within(namespace: &Arc<str>) -> Self {
        Self { namespace: namespace.clone().into(), ..Self::default() }
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) { Err(Error::cancelled("the query was cancelled")) } else { Ok(()) }
    }

    /// Logs a warning about the statement, and keeps it if its caller has taken the earlier ones.
    pub fn warn(&self, warning: String) {
        tracing::warn!("{warning}");
        let mut kept = self.warnings.lock();
        if kept.len() < MOST_WARNINGS {
            kept.push(warning);
        }
    }

    #[cfg(feature = "server")]
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    /// The figures as of a recent step.
    pub fn stats(&self) -> Stats {
        let all = self.stats.lock();
        let fractions: Vec<f64> = all.iter().filter_map(|stats| stats.fraction).collect();
        let slowest = all.iter().filter(|stats| stats.waiting_for.is_some()).min_by_key(|stats| stats.watermark);
        let sum = |figure: fn(&Stats) -> u64| all.iter().map(figure).sum();
        Stats {
            rows_read: sum(|stats| stats.rows_read),
            rows_emitted: sum(|stats| stats.rows_emitted),
            late_rows: sum(|stats| stats.late_rows),
            skipped_rows: sum(|stats| stats.skipped_rows),
            fraction: (!fractions.is_empty()).then(|| fractions.iter().sum::<f64>() / fractions.len() as f64),
            unread: sum(|stats| stats.unread),
            watermark: all.iter().filter_map(|stats| stats.watermark).min(),
            waiting_for: slowest.and_then(|stats| stats.waiting_for.clone()),
            nodes: all.iter().flat_map(|stats| stats.nodes.clone()).collect(),
        }
    }

    /// Makes room for the figures of one more dataflow.
    pub(super) fn enrol(&self) -> usize {
        let mut all = self.stats.lock();
        all.push(Stats::default());
        all.len() - 1
    }

    pub(super) fn publish(&self, place: usize, stats: Stats) {
        self.stats.lock()[place] = stats;
    }
}
