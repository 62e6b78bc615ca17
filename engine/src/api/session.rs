//! A sequence of statements that share a transaction.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::Serialize;
use tailrace_sql::{Parsed, Statement};

use super::database::Handle;
use super::{Outcome, Pending, Rows, Sql, values};
use crate::database::{Connection, DEFAULT_NAMESPACE, Reply, table};
use crate::error::{Error, Result};

/// The most rows that an async push handles on the caller's thread.
const QUICK_ROWS: usize = 1024;

/// One connection to a [`Database`](super::Database). Dropping it rolls back an open transaction.
///
/// ```
/// # let db = tailrace::Database::in_memory()?;
/// db.execute("CREATE TABLE stock (item TEXT PRIMARY KEY, count INT)").wait()?;
/// let session = db.session();
/// session.execute("BEGIN; INSERT INTO stock VALUES ('tea', 3)").wait()?;
/// session.execute("UPDATE stock SET count = count - 1; COMMIT").wait()?;
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug)]
pub struct Session(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    connection: Connection,
    handle: Arc<Handle>,
    /// It lasts for one call, so a transaction must end within that.
    is_passing: bool,
}

impl Shared {
    /// Runs the statements. The rows of the last are given only if they are `wanted`; others are read and dropped.
    fn run(&self, sql: &Sql, wanted: bool) -> Result<Outcome> {
        let statements = sql.statements()?;
        let mut outcome = Outcome::Done;
        for (index, statement) in statements.iter().enumerate() {
            let (parsed, after_writes) = statement.single()?;
            let is_wanted = wanted && index + 1 == statements.len();
            if !is_wanted {
                self.check_ends(sql, parsed)?;
            }
            outcome = match self.connection.run(&sql.script, parsed, &sql.parameters, after_writes)? {
                Reply::Rows(answer) if is_wanted => Outcome::Rows(Rows::new(answer, self.handle.clone())),
                Reply::Rows(answer) => {
                    Rows::new(answer, self.handle.clone()).blocking().try_for_each(|rows| rows.map(drop))?;
                    Outcome::Done
                }
                Reply::Affected(rows) => Outcome::Affected(rows),
                Reply::Done => Outcome::Done,
            };
        }
        if self.is_passing && self.connection.in_transaction() {
            return Err(Error::sql("the transaction was left open, and has been rolled back")
                .with_hint("end it with COMMIT, or use Database::session"));
        }
        Ok(outcome)
    }

    fn check_ends(&self, sql: &Sql, parsed: &Parsed) -> Result<()> {
        match &parsed.statement {
            Statement::Query(query) if query.emit.is_some() && self.handle.engine.is_live() => {
                let error = Error::sql("nothing would read the rows of this query, which never ends");
                Err(error.with_hint("give it to query(), last").at(query.emit_span).located(&sql.script))
            }
            _ => Ok(()),
        }
    }
}

impl Session {
    pub(super) fn new(handle: Arc<Handle>, is_passing: bool) -> Self {
        let connection = Connection::new(handle.engine.clone(), DEFAULT_NAMESPACE);
        Self(Arc::new(Shared { connection, handle, is_passing }))
    }

    /// Runs the statements in order, and gives the outcome of the last.
    pub fn run(&self, sql: impl Into<Sql>) -> Pending<Outcome> {
        let (shared, sql) = (self.0.clone(), sql.into());
        Pending::new(move || shared.run(&sql, true))
    }

    /// Runs the statements in order, and gives the number of rows that the last one wrote.
    pub fn execute(&self, sql: impl Into<Sql>) -> Pending<u64> {
        let (shared, sql) = (self.0.clone(), sql.into());
        Pending::new(move || Ok(if let Outcome::Affected(rows) = shared.run(&sql, false)? { rows } else { 0 }))
    }

    /// Runs the statements in order, and gives the rows of the last. A write gives one, with its `count`.
    pub fn query(&self, sql: impl Into<Sql>) -> Pending<Rows> {
        let (shared, sql) = (self.0.clone(), sql.into());
        Pending::new(move || {
            let counts = match shared.run(&sql, true)? {
                Outcome::Rows(rows) => return Ok(rows),
                Outcome::Affected(rows) => vec![rows],
                Outcome::Done => Vec::new(),
            };
            let rows = table(vec![("count", Arc::new(arrow::array::UInt64Array::from(counts)))])?;
            Ok(Rows::new(rows.into(), shared.handle.clone()))
        })
    }

    /// Inserts rows into a stream or table, matching columns by name. Outside a transaction it returns once they are
    /// durable and every job has taken them, which is what holds a fast writer back.
    pub fn push(&self, name: &str, rows: RecordBatch) -> Pending<()> {
        let (shared, name) = (self.0.clone(), name.to_string());
        self.pending_write(rows.num_rows(), move || shared.connection.push(&name, |writable| writable.by_name(&rows)))
    }

    /// As [`push`](Self::push), for values that serialize as structs or maps. A field that is left out takes its
    /// column's default.
    pub fn push_values<T: Serialize>(&self, name: &str, values: impl IntoIterator<Item = T>) -> Pending<()> {
        let (shared, name, objects) = (self.0.clone(), name.to_string(), values::to_objects(values));
        let rows = objects.as_ref().map_or(0, Vec::len);
        self.pending_write(rows, move || shared.connection.push(&name, |writable| writable.by_field(&objects?)))
    }

    fn pending_write(&self, rows: usize, write: impl FnOnce() -> Result<()> + Send + 'static) -> Pending<()> {
        let engine = self.0.handle.engine.clone();
        Pending::quick_if(move || rows <= QUICK_ROWS && engine.writes_at_once(), write)
    }

    /// Whether `BEGIN` has run, and neither `COMMIT` nor `ROLLBACK`.
    pub fn in_transaction(&self) -> bool {
        self.0.connection.in_transaction()
    }

    /// Stops the running statement, from any thread. It ends with [`Error::Cancelled`], unless it has committed.
    pub fn interrupt(&self) {
        self.0.connection.interrupt();
    }
}
