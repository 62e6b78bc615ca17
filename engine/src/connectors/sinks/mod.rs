//! What every sink offers: it takes rows, and makes them visible when a snapshot that covers them is committed.

mod blackhole;
pub mod files;

use arrow::datatypes::SchemaRef;
use serde_json::Value;

use self::blackhole::Blackhole;
use self::files::FileSink;
use super::{Location, Options, Resolver};
use crate::delta::Delta;
use crate::error::Result;
use crate::pool::Pool;

/// Where a job's rows go. Making one does no I/O; [`recover`](Self::recover) comes before all else.
///
/// A snapshot is `prepare`, `persist`, the manifest, `commit`, and one ends before the next begins. Without a database
/// on disk the cycle is the same, less the manifest. After an error from `write` or `prepare` the sink is dropped.
pub trait Sink: Send {
    /// Completes what the newest snapshot committed, and discards what was written after it. `saved` is what
    /// [`Prepared::persist`] gave; `None` for a new or reset job.
    fn recover(&mut self, snapshot: u64, saved: Option<&Value>) -> Result<()>;

    fn write(&mut self, delta: &Delta) -> Result<()>;

    /// Whether its job may take another step. If not, it waits for a snapshot, and one should be begun.
    fn is_ready(&self) -> bool {
        true
    }

    /// Whether a snapshot would help a sink that is not ready. It does not help one that waits for a server.
    fn wants_snapshot(&self) -> bool {
        true
    }

    /// Whether committed rows are still on their way in the background. An error says that they cannot arrive.
    fn is_delivering(&self) -> Result<bool> {
        Ok(false)
    }

    /// Marks the rows so far as belonging to `snapshot`. Called between steps, so it does little. With `closing`,
    /// which is for a job that ends or stops, nothing is kept back to be filled further.
    fn prepare(&mut self, snapshot: u64, closing: bool) -> Result<Box<dyn Prepared>>;

    /// If other processes can stage its first rows: the [`job`](SinkRequest::job) of their sinks, which persist but
    /// neither recover nor commit. [`adopt`](Self::adopt) must follow.
    fn share(&mut self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Takes what those sinks persisted as written, in this order, and deletes whatever else they staged.
    fn adopt(&mut self, _persisted: &[Value]) -> Result<()> {
        Ok(())
    }
}

/// A sink's part of one snapshot, handled while the job runs on. If it fails or is dropped, the next takes its rows.
pub trait Prepared: Send {
    /// Makes the rows durable but not visible, and returns what the manifest keeps. That holds no secrets, and is
    /// equal while nothing is written.
    fn persist(&mut self) -> Result<Value>;

    /// Makes them visible, once the manifest is written.
    fn commit(self: Box<Self>) -> Result<()>;
}

/// What a sink needs besides its options.
#[derive(Debug, Clone)]
pub struct SinkRequest {
    pub schema: SchemaRef,
    /// The same for a job across restarts, and different for every other: the database's id and the job's name.
    /// `None` without a database on disk.
    pub job: Option<String>,
    /// A folder of the job's own within the database, for rows that a snapshot covers and a server has yet to take.
    #[cfg_attr(not(any(feature = "kafka", feature = "postgres")), allow(dead_code))]
    pub outbox: Option<Location>,
    pub resolver: Resolver,
    pub pool: Pool,
}

impl dyn Sink {
    /// Publishes all that was written, where no manifest is involved.
    pub fn finish(&mut self) -> Result<()> {
        let mut prepared = self.prepare(0, true)?;
        prepared.persist()?;
        prepared.commit()
    }
}

/// The sink that `options` describe.
pub fn sink(options: &Options, request: SinkRequest) -> Result<Box<dyn Sink>> {
    let names = ["file", "blackhole", "kafka", "postgres"];
    match options.choice("connector", &names.map(|name| (name, name)))?.unwrap_or("file") {
        "file" => Ok(Box::new(FileSink::new(options, request, false)?)),
        "blackhole" => options.allow("a blackhole sink", &["connector"]).map(|()| Box::new(Blackhole) as _),
        #[cfg(feature = "kafka")]
        "kafka" => Ok(Box::new(super::kafka::TopicSink::new(options, request)?)),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(Box::new(super::postgres::PostgresSink::new(options, request)?)),
        other => Err(super::declare::left_out(other, options)),
    }
}

/// The sink of a `COPY`: one file where the path names one, and otherwise a folder. End it with `finish`.
pub fn copy_to(options: &Options, request: SinkRequest) -> Result<Box<dyn Sink>> {
    options.forbid(&["connector", "roll_interval"], "to COPY")?;
    Ok(Box::new(FileSink::new(options, request, true)?))
}
