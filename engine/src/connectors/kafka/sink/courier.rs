//! The thread that takes a sink's parcels to the brokers, each only once the one before it has arrived.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use rdkafka::error::RDKafkaErrorCode;

use super::outbox::Outbox;
use crate::connectors::kafka::client::{Client, Fault};
use crate::connectors::kafka::connection::Connection;
use crate::connectors::kafka::outage::Outage;
use crate::error::{Error, Result, guarded};

const GLANCE: Duration = Duration::from_millis(100);
/// No acknowledgement for this long is an outage.
const SILENCE: Duration = Duration::from_secs(3);
/// Brokers that create a topic on demand deny for a moment that they have it.
const CREATION: Duration = Duration::from_secs(5);

struct Courier {
    client: Client,
    outbox: Arc<Outbox>,
    outage: Outage,
}

/// The thread ends when the outbox is abandoned, or leaves its error there.
pub fn start(connection: &Connection, outbox: Arc<Outbox>) -> Result<()> {
    let task = format!("write to topic {}", connection.written_topic());
    let outage = Outage::new(task.clone(), connection.outage_timeout);
    let mut courier = Courier { client: Client::producer(connection)?, outbox, outage };
    std::thread::Builder::new().name("tailrace-kafka-sink".into()).spawn(move || {
        if let Err(error) = guarded(|| courier.run()) {
            courier.outbox.fail(error.context(format!("cannot {task}")));
        }
    })?;
    Ok(())
}

impl Courier {
    fn run(&mut self) -> Result<()> {
        self.connect()?;
        while !self.outbox.is_abandoned() {
            self.client.listen(Duration::ZERO)?;
            if let Some(messages) = self.outbox.first(10 * GLANCE)? {
                self.deliver(&messages)?;
            }
        }
        Ok(())
    }

    fn connect(&mut self) -> Result<()> {
        let mut missing_since = None;
        while !self.outbox.is_abandoned() {
            let began = Instant::now();
            match self.client.refresh(self.outage.wait()) {
                Ok(_) => break,
                Err(Fault::NoTopic) if missing_since.get_or_insert(began).elapsed() < CREATION => {}
                Err(fault) => self.stalled(began, fault)?,
            }
            std::thread::sleep(2 * GLANCE);
        }
        self.moved();
        Ok(())
    }

    fn deliver(&mut self, messages: &RecordBatch) -> Result<()> {
        let (keys, values) = (messages.column(0).as_binary::<i32>(), messages.column(1).as_binary::<i32>());
        keys.iter().zip(values).try_for_each(|(key, value)| self.client.send(key, value))?;
        let (mut acknowledged, mut heard) = (0, Instant::now());
        while acknowledged < messages.num_rows() {
            if self.outbox.is_abandoned() {
                return Ok(());
            }
            let more = self.client.listen(GLANCE)?;
            if more > 0 {
                (acknowledged, heard) = (acknowledged + more, Instant::now());
                self.moved();
            } else if heard.elapsed() >= SILENCE {
                self.stalled(heard, self.client.fault(RDKafkaErrorCode::RequestTimedOut))?;
            }
        }
        self.outbox.remove_first()
    }

    fn moved(&mut self) {
        self.outage.ended();
        self.outbox.heard(true);
    }

    fn stalled(&mut self, began: Instant, fault: Fault) -> Result<()> {
        match fault {
            Fault::Passing(cause) => self.outage.failed(began, &cause)?,
            Fault::NoTopic => return Err(Error::io("there is no such topic").with_hint("create it")),
            Fault::Final(error) => return Err(error),
        }
        self.outbox.heard(false);
        Ok(())
    }
}
