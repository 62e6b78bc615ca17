//! A topic as a sink. A snapshot's rows become messages, which wait in the outbox until it is committed.
//!
//! Sending them sooner would not do: after a crash the steps may fall otherwise, and a key that was sent but never
//! comes again would never get its tombstone.

mod courier;
mod encode;
mod outbox;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use serde_json::Value;

use self::encode::Encoder;
use self::outbox::Outbox;
use super::connection::{self, Connection};
use crate::connectors::{Options, Prepared, Sink, SinkRequest};
use crate::delta::{Delta, batch_of, compacted};
use crate::error::Result;

const OPTIONS: [&str; 6] = ["connector", "key", "format", "delimiter", "null", "timestamp_format"];
/// With this much written, the job waits for a snapshot.
const SNAPSHOT_BYTES: usize = 16 << 20;

pub struct TopicSink {
    connection: Connection,
    schema: SchemaRef,
    encoder: Arc<Encoder>,
    /// The rows since the last snapshot.
    rows: Vec<Delta>,
    bytes: usize,
    outbox: Arc<Outbox>,
}

impl TopicSink {
    pub fn new(options: &Options, request: SinkRequest) -> Result<Self> {
        options.allow("a Kafka sink", &[&connection::OPTIONS[..], &OPTIONS].concat())?;
        Ok(Self {
            connection: Connection::new(options, &request.resolver)?,
            encoder: Arc::new(Encoder::new(options, &request.schema)?),
            rows: Vec::new(),
            bytes: 0,
            outbox: Arc::new(Outbox::new(request.outbox)),
            schema: request.schema,
        })
    }
}

impl Sink for TopicSink {
    fn recover(&mut self, _snapshot: u64, saved: Option<&Value>) -> Result<()> {
        self.outbox.recover(saved)?;
        courier::start(&self.connection, self.outbox.clone())
    }

    fn write(&mut self, delta: &Delta) -> Result<()> {
        let Delta { batch, weights, .. } = delta.clone().unit_weights()?;
        let columns = batch.columns().iter().map(compacted).collect::<Result<_>>()?;
        let batch = batch_of(&self.schema, columns, batch.num_rows())?;
        self.bytes += batch.get_array_memory_size();
        self.rows.push(Delta { batch, weights, watermarks: None });
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.bytes < SNAPSHOT_BYTES && !self.outbox.is_full()
    }

    fn wants_snapshot(&self) -> bool {
        !self.outbox.is_full()
    }

    fn is_delivering(&self) -> Result<bool> {
        self.outbox.is_delivering()
    }

    fn prepare(&mut self, _snapshot: u64, closing: bool) -> Result<Box<dyn Prepared>> {
        self.bytes = 0;
        self.outbox.add(std::mem::take(&mut self.rows));
        Ok(Box::new(PreparedMessages { encoder: self.encoder.clone(), outbox: self.outbox.clone(), closing }))
    }
}

impl Drop for TopicSink {
    fn drop(&mut self) {
        if self.outbox.abandon() {
            let topic = self.connection.written_topic();
            tracing::warn!("messages that topic {topic} had not taken are lost, as there is no --db to keep them");
        }
    }
}

struct PreparedMessages {
    encoder: Arc<Encoder>,
    outbox: Arc<Outbox>,
    closing: bool,
}

impl Prepared for PreparedMessages {
    fn persist(&mut self) -> Result<Value> {
        self.outbox.persist(&self.encoder)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.outbox.release()?;
        if self.closing { self.outbox.drain() } else { Ok(()) }
    }
}
