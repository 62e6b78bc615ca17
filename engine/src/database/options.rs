//! How a database is opened.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use object_store::ObjectStore;

use super::extensions::Extensions;
use super::remote::Remote;
use super::tenant::Grant;
use crate::connectors::Resolver;

/// Settings for opening a [`Database`](crate::Database).
///
/// ```
/// let db = tailrace::Options::new().threads(2).memory_limit(512 << 20).open().wait()?;
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Options {
    pub(crate) location: Option<String>,
    pub(crate) resolver: Resolver,
    pub(crate) extensions: Extensions,
    pub(crate) threads: Option<usize>,
    pub(crate) step_rows: Option<usize>,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) snapshot_interval: Duration,
    pub(crate) mode: Mode,
    pub(crate) hold_jobs: bool,
    /// By namespace. Only a server has any.
    pub(crate) grants: BTreeMap<Arc<str>, Grant>,
    pub(crate) remote: Option<Arc<dyn Remote>>,
}

/// How far jobs and `EMIT` queries read their sources.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Mode {
    /// They follow their sources in the background.
    #[default]
    Live,
    /// They read to the present end, and then every window closes. Nothing runs in the background: jobs catch up
    /// before each write or query, and in [`wait_for_jobs`](crate::Database::wait_for_jobs).
    Replay(Replay),
    /// As a replay, but open windows stay open for a later run.
    UntilCaughtUp {
        /// At the present end, every watermark moves to this time.
        close_before: Option<DateTime<Utc>>,
    },
}

/// What a [`Mode::Replay`] keeps.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Replay {
    /// Leaves out rows with an earlier event time.
    pub from: Option<DateTime<Utc>>,
    /// Leaves out rows with this event time or a later one.
    pub to: Option<DateTime<Utc>>,
    /// No row is late: watermarks stay put until the end.
    pub keep_late: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            location: None,
            resolver: Resolver::default(),
            extensions: Extensions::default(),
            threads: None,
            step_rows: None,
            memory_limit: None,
            snapshot_interval: Duration::from_secs(5),
            mode: Mode::Live,
            hold_jobs: false,
            grants: BTreeMap::new(),
            remote: None,
        }
    }
}

impl Options {
    /// A live database in memory, on all cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps catalog, data and state in this folder or under this `s3://` address, and resumes from it.
    pub fn location(self, location: impl Into<String>) -> Self {
        Self { location: Some(location.into()), ..self }
    }

    /// Serves every path under `url`, which is `scheme://bucket`, from `store`: of the database, sources and sinks.
    pub fn object_store(self, url: &str, store: Arc<dyn ObjectStore>) -> Self {
        Self { resolver: self.resolver.with_store(url, store), ..self }
    }

    /// The wait before a failed request to an object store is first tried again. It doubles with each try.
    pub fn retry_backoff(self, backoff: Duration) -> Self {
        Self { resolver: self.resolver.with_backoff(backoff), ..self }
    }

    /// How many threads share the work of a step. It changes no answer.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    /// The most rows read from a source in one step. It changes no answer.
    pub fn step_rows(self, rows: usize) -> Self {
        Self { step_rows: Some(rows.max(1)), ..self }
    }

    /// Past this many bytes, cold state moves to disk.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// How often a snapshot is taken and sinks publish: every 5 seconds by default. With [`Duration::MAX`], only
    /// `SNAPSHOT`, a change to the catalog and closing take one.
    pub fn snapshot_interval(self, interval: Duration) -> Self {
        Self { snapshot_interval: interval.max(Duration::from_millis(1)), ..self }
    }

    /// How far sources are read: [`Mode::Live`] by default.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Keeps jobs from running until the first write, query or [`wait_for_jobs`](crate::Database::wait_for_jobs), so
    /// that a script's leading `CREATE OR REPLACE` and `RESET JOB` can mend them first.
    pub fn hold_jobs(self) -> Self {
        Self { hold_jobs: true, ..self }
    }
}
