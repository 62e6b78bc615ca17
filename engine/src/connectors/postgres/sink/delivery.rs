//! Takes each batch to the server exactly once, by keeping its mark there in the transaction of its rows.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, IsolationLevel};

use super::outbox::{Mark, Outbox};
use super::{Mode, Target, rows};
use crate::connectors::postgres::names::{TableName, listed, quoted};
use crate::connectors::postgres::retry::{Fault, Retries};
use crate::connectors::postgres::server::Connection;
use crate::error::{Error, Result};
use crate::pg_values::PgType;

/// The table of marks, in the schema of the sink's table.
const MARKS: &str = "tailrace_sinks";
/// Begins the name of a job that runs without a database on disk.
const TEMPORARY: &str = "temporary/";

/// Waiting for a lock counts as an outage, and the server ends a transaction whose client has vanished.
const LIMITS: &str = "SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '5min'; \
                      SET LOCAL tcp_keepalives_idle = 15; SET LOCAL tcp_keepalives_interval = 5";

pub struct Delivery {
    target: Arc<Target>,
    outbox: Arc<Outbox>,
    marks: TableName,
    job: String,
    run: i64,
}

impl Delivery {
    pub fn new(target: Arc<Target>, outbox: Arc<Outbox>, job: Option<String>, run: i64) -> Self {
        let marks = TableName { name: MARKS.into(), ..target.server.table.clone() };
        Self { target, outbox, marks, job: job.unwrap_or_else(|| format!("{TEMPORARY}{run}")), run }
    }

    /// Ends only with an error.
    pub async fn run(&self) -> Result<()> {
        let (mut retries, mut open) = (Retries::new(&self.target.server), None);
        loop {
            match self.attempt(open.take()).await {
                Ok(connection) => {
                    open = Some(connection);
                    retries.succeeded();
                    self.outbox.tried(true);
                    self.outbox.wait_for_rows().await;
                }
                Err(fault) => {
                    if matches!(fault, Fault::Passing(_)) {
                        self.outbox.tried(false);
                    }
                    retries.after(fault).await?;
                }
            }
        }
    }

    async fn attempt(&self, open: Option<Connection>) -> Result<Connection, Fault> {
        let mut connection = match open.filter(|connection| !connection.client.is_closed()) {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let (known, waiting) = self.outbox.released();
        if !waiting.is_empty() {
            self.deliver(&mut connection.client, known, &waiting).await?;
        }
        Ok(connection)
    }

    /// Connects, and makes the tables that are missing.
    async fn connect(&self) -> Result<Connection, Fault> {
        let Target { server, schema, key, .. } = &*self.target;
        let mut connection = server.connect().await?;
        let transaction = connection.client.transaction().await?;
        // Sinks that start together would otherwise trip over each other's tables.
        transaction.batch_execute(&format!("{LIMITS}; SELECT pg_advisory_xact_lock(hashtext('{MARKS}'))")).await?;
        let unique =
            if key.is_empty() { String::new() } else { format!(", UNIQUE ({})", listed(key, |it| quoted(it))) };
        let columns = listed(schema.fields(), |field| definition(field)) + &unique;
        let marks = "job text, target text, run bigint, snapshot bigint, token bigint, committed timestamptz, \
                     PRIMARY KEY (job, target)";
        for (table, columns) in [(&server.table, &*columns), (&self.marks, marks)] {
            // IF NOT EXISTS would need the right to create even where nothing is missing.
            let name = table.to_string();
            let found =
                transaction.query_typed("SELECT WHERE to_regclass($1) IS NOT NULL", &[(&name, Type::TEXT)]).await?;
            if found.is_empty() {
                transaction.batch_execute(&format!("CREATE TABLE IF NOT EXISTS {table} ({columns})")).await?;
            }
        }
        if self.job.starts_with(TEMPORARY) {
            let old = format!("job LIKE '{TEMPORARY}%' AND committed < now() - interval '7 days'");
            transaction.batch_execute(&format!("DELETE FROM {} WHERE {old}", self.marks)).await?;
        }
        transaction.commit().await?;
        Ok(connection)
    }

    /// Delivers the first of the `waiting` batches, which follow `known`, or finds that some have been delivered.
    async fn deliver(&self, client: &mut Client, known: Option<Mark>, waiting: &[Mark]) -> Result<(), Fault> {
        let (table, marks) = (&self.target.server.table, &self.marks);
        let transaction = client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start().await?;
        transaction.batch_execute(LIMITS).await?;
        // This waits for any earlier try that is still under way, and so sees how that ended.
        let lock = format!(
            "INSERT INTO {marks} (job, target) VALUES ($1, $2) \
             ON CONFLICT (job, target) DO UPDATE SET job = excluded.job RETURNING run, snapshot, token"
        );
        let row = transaction.query_one(&lock, &[&self.job, &table.name]).await?;
        let (run, snapshot, token): (Option<i64>, Option<i64>, Option<i64>) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        let found = snapshot.zip(token).map(|(snapshot, token)| Mark { snapshot, token });
        let found = found.filter(|_| run == Some(self.run) || known.is_some());
        if let Some(place) = waiting.iter().position(|mark| Some(*mark) == found) {
            transaction.rollback().await?;
            return Ok(self.outbox.delivered(place + 1)?);
        }
        let replaces = self.target.mode == Mode::Replace && known.is_none();
        if let Some(found) = found.filter(|found| Some(*found) != known && !replaces) {
            self.check_strayed(found, known)?;
        }
        let Some(spooled) = self.outbox.open_first()? else {
            if found.is_some() && found == known {
                return Err(self.lost(waiting[0]).into());
            }
            // Its rows went to another table, or went before the mark was deleted.
            transaction.rollback().await?;
            return Ok(self.outbox.delivered(1)?);
        };
        if replaces {
            // Unlike TRUNCATE, this lets readers see the old rows until they see the new.
            transaction.batch_execute(&format!("DELETE FROM {table}")).await?;
        }
        rows::apply(&self.target, transaction.client(), spooled).await?;
        let mark = format!(
            "UPDATE {marks} SET run = $3, snapshot = $4, token = $5, committed = now() WHERE job = $1 AND target = $2"
        );
        transaction
            .execute(&mark, &[&self.job, &table.name, &self.run, &waiting[0].snapshot, &waiting[0].token])
            .await?;
        transaction.commit().await?;
        Ok(self.outbox.delivered(1)?)
    }

    fn how_to_go_on(&self) -> String {
        format!("DELETE FROM {} WHERE job = '{}' and RESUME JOB", self.marks, self.job.replace('\'', "''"))
    }

    fn lost(&self, last: Mark) -> Error {
        Error::data(format!(
            "it lacks rows up to snapshot {}, which have left the outbox: the server has lost commits, or files were deleted",
            last.snapshot
        ))
        .with_hint(format!("RESET JOB writes all rows again; to go on without these, {}", self.how_to_go_on()))
    }

    /// The server's mark is not where the job left it: one of the two has gone back, or has been copied.
    fn check_strayed(&self, found: Mark, known: Option<Mark>) -> Result<()> {
        if let Some(known) = known.filter(|known| known.snapshot > found.snapshot) {
            return Err(self.lost(known));
        }
        let ahead = Error::data(format!(
            "it has the rows of snapshot {}, which this database does not know: the database was restored or copied",
            found.snapshot
        ));
        if self.target.key.is_empty() {
            return Err(ahead.with_hint(format!("delete the rows that would come twice, {}", self.how_to_go_on())));
        }
        tracing::warn!("{}; their keys are written again", self.target.server.explain(ahead));
        Ok(())
    }
}

fn definition(field: &Field) -> String {
    let name = quoted(field.name());
    match field.data_type() {
        DataType::Decimal128(digits, scale @ 0..) | DataType::Decimal256(digits, scale @ 0..) => {
            format!("{name} numeric({digits}, {scale})")
        }
        DataType::UInt64 => format!("{name} numeric(20)"),
        other => format!("{name} {}", PgType::of(other)),
    }
}
