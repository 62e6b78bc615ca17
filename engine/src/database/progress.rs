//! How far a query or a job has come.

use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::moment_of;
use crate::error::Error;
use crate::runtime::Stats;

/// A query's or a job's figures at one moment.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// Rows taken from its inputs.
    pub rows_read: u64,
    /// Rows and withdrawals that it has produced.
    pub rows_emitted: u64,
    /// Rows dropped as late.
    pub late_rows: u64,
    /// The share of its sources' present contents that it has read, from 0 to 1.
    pub fraction: Option<f64>,
    /// The least watermark of its inputs, while there is one.
    pub watermark: Option<DateTime<Utc>>,
    /// In words: which source or partition holds the watermark, and where it stands.
    pub waiting_for: Option<String>,
}

impl Progress {
    pub(crate) fn of(stats: Stats) -> Self {
        let Stats { rows_read, rows_emitted, late_rows, fraction, watermark, waiting_for, .. } = stats;
        Self { rows_read, rows_emitted, late_rows, fraction, watermark: watermark.and_then(moment_of), waiting_for }
    }
}

/// One job, as `SHOW JOBS` lists it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct JobInfo {
    /// The name of the view, stream or sink.
    pub name: String,
    /// Whether it runs.
    pub status: JobStatus,
    /// Its figures.
    pub progress: Progress,
    /// Why it failed.
    pub error: Option<Error>,
    pub(crate) namespace: Arc<str>,
}

/// Whether a job runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobStatus {
    /// It takes its input as it comes.
    #[default]
    Running,
    /// `PAUSE JOB` has stopped it.
    Paused,
    /// Its input has ended.
    Finished,
    /// An error has stopped it.
    Failed,
}

impl fmt::Display for JobStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Finished => "finished",
            Self::Failed => "failed",
        })
    }
}
