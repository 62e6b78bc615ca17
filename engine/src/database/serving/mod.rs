//! What a server asks of the database besides statements: writes that may be retried, reads from a position, windows
//! under lease, and figures. No call here waits for rows: it says what to wait for, so that a client holds no thread.

mod ingest;
mod report;
mod tail;
mod windows;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use tailrace_sql::ObjectKind;
use tokio::sync::watch;

pub use self::ingest::{IdempotencyKey, Ingested, Queues};
pub use self::report::{GroupReport, JobReport, RelationReport, Report};
pub use self::tail::{Pace, Position, Start, Tail};
pub use self::windows::{Acknowledged, Leased, Offer, Ticket};
use super::Engine;
use super::catalog::Object;
pub use super::catalog::Writable;
use super::feed::Feed;
use super::state::State;
use crate::error::{Error, Result};
use crate::runtime::Control;

/// A job's failure and the database's closing signal nothing, so a reader looks again this often.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// One object, as it was defined when a request named it.
#[derive(Debug, Clone)]
pub struct Served {
    engine: Arc<Engine>,
    object: Arc<Object>,
}

/// When it is worth asking again.
#[derive(Debug)]
pub struct Wait {
    signal: watch::Receiver<()>,
    at_most: Duration,
}

impl Wait {
    fn on(feed: &Feed) -> Self {
        Self { signal: feed.signal.subscribe(), at_most: LONGEST_WAIT }
    }

    fn at_most(self, time: Duration) -> Self {
        Self { at_most: self.at_most.min(time), ..self }
    }

    pub async fn over(mut self) {
        let _ = tokio::time::timeout(self.at_most, self.signal.changed()).await;
    }
}

impl Served {
    /// Never waits for the database's lock. `what` says what was expected: `stream`.
    pub fn find(engine: &Arc<Engine>, namespace: &str, name: &str, what: &str) -> Result<Self> {
        Ok(Self { engine: engine.clone(), object: engine.catalog().get(namespace, name, what)?.clone() })
    }

    pub fn job(engine: &Arc<Engine>, namespace: &str, name: &str) -> Result<Self> {
        let found = Self::find(engine, namespace, name, "job")?;
        let refused = Error::sql(format!("{} is not a job", found.object));
        if found.object.is_job() { Ok(found) } else { Err(refused.with_hint("GET list names the jobs")) }
    }

    /// The lock, once its tenant's jobs have caught up.
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.engine.lock_for_writing(&Control::within(&self.object.name.namespace))
    }

    pub fn name(&self) -> &str {
        &self.object.name.local
    }

    /// Whether it is a stream that the database keeps, whose rows have positions.
    pub fn is_log(&self) -> bool {
        self.object.kind == ObjectKind::Stream && self.object.body.as_ref().is_ok_and(|body| body.feed.is_some())
    }

    /// Returns once the commits up to `commit` would survive a crash.
    fn sync(&self, commit: u64) -> Result<()> {
        let synced = self.engine.storage().map_or(Ok(()), |storage| storage.sync(commit));
        synced.inspect_err(|error| self.engine.stop_if_fenced(error))
    }
}
