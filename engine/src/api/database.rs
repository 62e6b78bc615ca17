//! The handle to an open database.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::Serialize;

use super::{Pending, Rows, Session, Subscriber};
use crate::database::{Cursor, DEFAULT_NAMESPACE, Engine, JobInfo, Options, Sql, time_of};
use crate::error::Result;

/// An open database. Clones share it, and it [closes](Self::close) when the last of them, and of its sessions and
/// queries, is dropped.
#[derive(Debug, Clone)]
pub struct Database(Arc<Handle>);

#[derive(Debug)]
pub struct Handle {
    pub engine: Arc<Engine>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Err(error) = crate::database::threads::with_some_stack(|| self.engine.close()) {
            tracing::warn!("the database did not close cleanly: {error}");
        }
    }
}

impl Options {
    /// Opens the database, creating it if need be.
    pub fn open(self) -> Pending<Database> {
        Pending::new(move || Database::start(self))
    }
}

impl Database {
    /// A new, live database in memory.
    pub fn in_memory() -> Result<Self> {
        Options::new().open().wait()
    }

    /// Opens or creates a live database in a folder or under an `s3://` address.
    pub fn open(location: impl Into<String>) -> Pending<Self> {
        Options::new().location(location).open()
    }

    #[cfg(feature = "server")]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    pub(crate) fn start(options: Options) -> Result<Self> {
        Ok(Self(Arc::new(Handle { engine: Engine::open(options)? })))
    }

    fn passing(&self) -> Session {
        Session::new(self.0.clone(), true)
    }

    fn pending(&self, work: impl FnOnce(&Engine) -> Result<()> + Send + 'static) -> Pending<()> {
        let handle = self.0.clone();
        Pending::new(move || work(&handle.engine))
    }

    /// A connection of its own, for transactions that span calls.
    pub fn session(&self) -> Session {
        Session::new(self.0.clone(), false)
    }

    /// Runs the statements in order, and gives the number of rows that the last one wrote.
    pub fn execute(&self, sql: impl Into<Sql>) -> Pending<u64> {
        self.passing().execute(sql)
    }

    /// Runs the statements in order, and gives the rows of the last. With `EMIT`, this is a subscription.
    pub fn query(&self, sql: impl Into<Sql>) -> Pending<Rows> {
        self.passing().query(sql)
    }

    /// Inserts rows into a stream or table, as [`Session::push`] does.
    pub fn push(&self, name: &str, rows: RecordBatch) -> Pending<()> {
        self.passing().push(name, rows)
    }

    /// Inserts serde values into a stream or table, as [`Session::push_values`] does.
    pub fn push_values<T: Serialize>(&self, name: &str, values: impl IntoIterator<Item = T>) -> Pending<()> {
        self.passing().push_values(name, values)
    }

    /// Resumes the subscriber called `name` on a stream that the database keeps, or starts one at its first row.
    pub fn subscribe(&self, name: &str, stream: &str) -> Pending<Subscriber> {
        let (handle, name, stream) = (self.0.clone(), name.to_string(), stream.to_string());
        Pending::new(move || {
            let cursor = Cursor::open(handle.engine.clone(), DEFAULT_NAMESPACE, name, &stream)?;
            Ok(Subscriber { cursor: Arc::new(cursor), _handle: handle })
        })
    }

    /// Moves a stream's watermark to `time`, which closes windows and makes earlier rows late.
    pub fn advance_watermark(&self, stream: &str, time: chrono::DateTime<chrono::Utc>) -> Pending<()> {
        let stream = stream.to_string();
        self.pending(move |engine| engine.advance_stream(DEFAULT_NAMESPACE, &stream, time_of(time)))
    }

    /// Every job, as of a recent step. It never waits for one.
    pub fn jobs(&self) -> Vec<JobInfo> {
        self.0.engine.jobs_in(DEFAULT_NAMESPACE)
    }

    /// Lets jobs run that [`Options::hold_jobs`] has held.
    pub fn start_jobs(&self) {
        self.0.engine.start_jobs();
    }

    /// Waits until no job is running or, unless the database is live, until all have caught up. Gives the error of
    /// a job that has failed, or `Cancelled` if the database is closed meanwhile.
    pub fn wait_for_jobs(&self) -> Pending<()> {
        self.pending(Engine::wait_for_jobs)
    }

    /// Stops jobs and queries, takes a last snapshot and publishes the files being filled. Any thread may call it at
    /// any time.
    pub fn close(&self) -> Pending<()> {
        self.pending(Engine::close)
    }
}
