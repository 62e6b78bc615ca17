//! The handle to an open database.

use arrow::array::RecordBatch;

use super::{JobInfo, Options, Pending, Rows, Session, Sql};
use crate::error::Result;

/// An open database. Clones share it.
#[derive(Debug, Clone)]
pub struct Database {}

impl Database {
    /// A new, live database in memory.
    pub fn in_memory() -> Result<Self> {
        Options::new().open().wait()
    }

    /// Opens or creates a live database in a folder or under an `s3://` address.
    pub fn open(location: impl Into<String>) -> Pending<Self> {
        Options::new().location(location).open()
    }

    pub(super) fn start(options: Options) -> Result<Self> {
        todo!()
    }

    /// A connection of its own, for transactions that span calls.
    pub fn session(&self) -> Session {
        todo!()
    }

    /// Runs the statements in order, and gives the number of rows that the last one wrote.
    pub fn execute(&self, sql: impl Into<Sql>) -> Pending<u64> {
        todo!()
    }

    /// Runs the statements in order, and gives the rows of the last. With `EMIT`, this is a subscription.
    pub fn query(&self, sql: impl Into<Sql>) -> Pending<Rows> {
        todo!()
    }

    /// Inserts rows into a stream or table, matching columns by name.
    pub fn push(&self, name: &str, rows: RecordBatch) -> Pending<()> {
        todo!()
    }

    /// Promises that no more rows before `time` will be written to a stream.
    pub fn advance_watermark(&self, stream: &str, time: chrono::DateTime<chrono::Utc>) -> Pending<()> {
        todo!()
    }

    /// Every job, as of a recent step. It never waits for one.
    pub fn jobs(&self) -> Vec<JobInfo> {
        todo!()
    }

    /// Lets jobs run that [`Options::hold_jobs`] has held.
    pub fn start_jobs(&self) {
        todo!()
    }

    /// Waits until no job is running or, unless the database is live, until all have caught up. Gives the error of
    /// a job that has failed, or `Cancelled` if the database is closed meanwhile.
    pub fn wait_for_jobs(&self) -> Pending<()> {
        todo!()
    }

    /// Stops jobs and queries, takes a last snapshot and publishes the files being filled. Any thread may call it at
    /// any time.
    pub fn close(&self) -> Pending<()> {
        todo!()
    }
}
