//! A sequence of statements that share a transaction.

use arrow::array::RecordBatch;

use super::{Outcome, Pending, Rows, Sql};

/// One connection to a [`Database`](super::Database). Dropping it rolls back an open transaction.
#[derive(Debug)]
pub struct Session {}

impl Session {
    /// Runs the statements in order, and gives the outcome of the last.
    pub fn run(&self, sql: impl Into<Sql>) -> Pending<Outcome> {
        todo!()
    }

    /// Runs the statements in order, and gives the number of rows that the last one wrote.
    pub fn execute(&self, sql: impl Into<Sql>) -> Pending<u64> {
        todo!()
    }

    /// Runs the statements in order, and gives the rows of the last.
    pub fn query(&self, sql: impl Into<Sql>) -> Pending<Rows> {
        todo!()
    }

    /// Inserts rows into a stream or table, matching columns by name.
    pub fn push(&self, name: &str, rows: RecordBatch) -> Pending<()> {
        todo!()
    }

    /// Whether `BEGIN` has run, and neither `COMMIT` nor `ROLLBACK`.
    pub fn in_transaction(&self) -> bool {
        todo!()
    }
}
