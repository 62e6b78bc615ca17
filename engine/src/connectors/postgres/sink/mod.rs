//! The PostgreSQL sink. A snapshot's rows wait in the outbox until it is committed, and then go to the server in one
//! transaction with the snapshot's number. So no snapshot waits for the server, and none arrives twice.

mod delivery;
mod outbox;
mod rows;
mod spool;

use std::sync::Arc;

use arrow::array::{Array, AsArray, make_array};
use arrow::datatypes::{DataType, SchemaRef};
use serde_json::Value;

use self::delivery::Delivery;
use self::outbox::Outbox;
use self::spool::Spool;
use super::COMMON;
use super::names::LONGEST_NAME;
use super::retry::Background;
use super::server::Server;
use crate::connectors::{Options, Prepared, Sink, SinkRequest};
use crate::delta::Delta;
use crate::error::{Error, Result};

/// With this much written, the job waits for a snapshot. That keeps transactions short.
const SNAPSHOT_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mode {
    Append,
    Upsert,
    Replace,
}

/// Where the rows go, and how.
struct Target {
    server: Server,
    schema: SchemaRef,
    mode: Mode,
    /// The names of the columns that identify a row. With none, rows are only added.
    key: Vec<String>,
}

pub struct PostgresSink {
    target: Arc<Target>,
    job: Option<String>,
    /// The rows since the last snapshot.
    spool: Option<Spool>,
    outbox: Arc<Outbox>,
    delivery: Option<Background>,
}

impl PostgresSink {
    pub fn new(options: &Options, request: SinkRequest) -> Result<Self> {
        options.allow("a PostgreSQL sink", &[&COMMON[..], &["mode", "key"]].concat())?;
        let modes = [("append", Mode::Append), ("upsert", Mode::Upsert), ("replace", Mode::Replace)];
        let mode =
            options.choice("mode", &modes)?.unwrap_or(if options.has("key") { Mode::Upsert } else { Mode::Append });
        if mode == Mode::Append {
            options.forbid(&["key"], "to mode 'append', which never changes a row")?;
        } else if mode == Mode::Upsert && !options.has("key") {
            let error = Error::sql("mode 'upsert' needs the columns that identify a row");
            return Err(error.with_hint("add key = 'a, b'").at(options.span("mode")));
        }
        let names: Vec<&str> = request.schema.fields().iter().map(|field| field.name().as_str()).collect();
        if let Some(long) = names.iter().find(|name| name.len() > LONGEST_NAME) {
            return Err(
                Error::sql(format!("the name {long} is too long for PostgreSQL")).with_hint("rename it with AS")
            );
        }
        let key = options.key_columns(&request.schema)?.into_iter().map(|column| names[column].to_string()).collect();
        let target = Arc::new(Target { server: Server::new(options)?, schema: request.schema, mode, key });
        Ok(Self {
            target,
            job: request.job,
            spool: None,
            outbox: Arc::new(Outbox::new(request.outbox)),
            delivery: None,
        })
    }
}

impl Sink for PostgresSink {
    fn recover(&mut self, snapshot: u64, saved: Option<&Value>) -> Result<()> {
        let run = self.outbox.recover(snapshot, saved)?;
        let delivery = Delivery::new(self.target.clone(), self.outbox.clone(), self.job.clone(), run);
        let outbox = self.outbox.clone();
        self.delivery = Some(Background::start(async move || delivery.run().await, move |error| outbox.fail(error))?);
        Ok(())
    }

    fn write(&mut self, delta: &Delta) -> Result<()> {
        if self.target.key.is_empty() && delta.weights.iter().flatten().any(|&weight| weight < 0) {
            return Err(Error::internal("a row cannot be withdrawn without a key"));
        }
        // Refused here, the row is in no snapshot, so the query can still be mended.
        if let Some(column) = delta.batch.columns().iter().position(|column| has_nul(column)) {
            let name = self.target.schema.field(column).name();
            return Err(Error::data(format!("a value of {name} has the character NUL, which PostgreSQL cannot store"))
                .with_hint(format!("take it out with replace({name}, chr(0), '')")));
        }
        let spool = match &mut self.spool {
            Some(spool) => spool,
            None => self.spool.insert(Spool::new(&self.target.schema)?),
        };
        spool.write(&if self.target.key.is_empty() { delta.clone().unit_weights()? } else { delta.clone() })
    }

    fn is_ready(&self) -> bool {
        self.spool.as_ref().is_none_or(|spool| spool.bytes() < SNAPSHOT_BYTES) && !self.outbox.is_full()
    }

    fn wants_snapshot(&self) -> bool {
        !self.outbox.is_full()
    }

    fn is_delivering(&self) -> Result<bool> {
        self.outbox.is_delivering()
    }

    fn prepare(&mut self, snapshot: u64, closing: bool) -> Result<Box<dyn Prepared>> {
        // A result without rows replaces the table's too.
        if self.spool.is_none() && closing && self.target.mode == Mode::Replace && self.outbox.is_unused() {
            self.spool = Some(Spool::new(&self.target.schema)?);
        }
        if let Some(spool) = self.spool.take() {
            self.outbox.add(snapshot, spool)?;
        }
        Ok(Box::new(PreparedRows { outbox: self.outbox.clone(), closing }))
    }
}

impl Drop for PostgresSink {
    fn drop(&mut self) {
        if self.job.is_none() && self.outbox.has_rows() && self.outbox.is_delivering().is_ok() {
            let lost = Error::io("rows that it had not taken are lost, as there is no --db to keep them");
            tracing::warn!("{}", self.target.server.explain(lost));
        }
    }
}

struct PreparedRows {
    outbox: Arc<Outbox>,
    closing: bool,
}

impl Prepared for PreparedRows {
    fn persist(&mut self) -> Result<Value> {
        self.outbox.persist()
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.outbox.release()?;
        if self.closing { self.outbox.drain() } else { Ok(()) }
    }
}

fn has_nul(column: &dyn Array) -> bool {
    let is_in = |text: Option<&str>| text.is_some_and(|text| text.as_bytes().contains(&0));
    match column.data_type() {
        DataType::Utf8View => column.as_string_view().iter().any(is_in),
        DataType::Utf8 => column.as_string::<i32>().iter().any(is_in),
        DataType::LargeUtf8 => column.as_string::<i64>().iter().any(is_in),
        _ => column.to_data().child_data().iter().any(|child| has_nul(&make_array(child.clone()))),
    }
}
