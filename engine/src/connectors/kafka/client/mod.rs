//! A librdkafka client for one topic. All unsafe code of the connector is in this folder.
//!
//! The `rdkafka` crate's consumer and producer do not let us refuse a connection, take messages in batches, read
//! without joining a group or see a topic's id, so this calls the C library for those.

mod messages;
mod requests;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaType;
use rdkafka::{ClientConfig, ClientContext, bindings as c};

pub use self::messages::{Fetched, Message};
pub use self::requests::Place;
use super::connection::{Connection, host_and_port};
use crate::connectors::Resolver;
use crate::error::{Error, Result};

/// Why a request failed.
pub enum Fault {
    /// It may succeed later.
    Passing(String),
    /// The brokers have no such topic.
    NoTopic,
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// An object of librdkafka, and the function that frees it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null, or an object that nothing else frees and that `destroy` does.
    unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        NonNull::new(pointer).map(|pointer| Self(pointer, destroy))
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: see `new`.
        unsafe { self.1(self.get()) }
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

fn millis(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX)
}

fn refused_by_library() -> Error {
    Error::internal("librdkafka did not make an object")
}

/// Decides which brokers may be connected to: those that other brokers name, too.
struct Gate {
    resolver: Resolver,
    refusal: Mutex<Option<Error>>,
}

impl ClientContext for Gate {}

/// Stands in for `connect(2)`, and returns its error number.
unsafe extern "C" fn connect(
    socket: c_int,
    address: *const libc::sockaddr,
    length: c_int,
    broker: *const c_char,
    gate: *mut c_void,
) -> c_int {
    // SAFETY: `rdkafka` passes the client's context, which outlives the client's threads. `broker` is a C string.
    let (gate, broker) = unsafe { (&*gate.cast::<Gate>(), string(broker)) };
    let broker = host_and_port(&broker).ok_or_else(|| Error::io(format!("the broker '{broker}' has no valid address")));
    if let Err(refusal) = broker.and_then(|(host, port)| gate.resolver.check_host(&host, port)) {
        *gate.refusal.lock() = Some(refusal);
        return libc::EACCES;
    }
    // SAFETY: these are the arguments that librdkafka would have passed itself.
    let has_failed = unsafe { libc::connect(socket, address, length as libc::socklen_t) } != 0;
    let number = std::io::Error::last_os_error().raw_os_error();
    number.filter(|&number| has_failed && number != libc::EINPROGRESS).unwrap_or(0)
}

/// Dropping it can block, so that is for a thread that nobody waits for.
pub struct Client {
    // These two must go before `inner`.
    topic: Owned<c::rd_kafka_topic_t>,
    events: Owned<c::rd_kafka_queue_t>,
    inner: rdkafka::client::Client<Gate>,
    name: String,
    connection: Connection,
    /// How many partitions are being fetched.
    fetching: AtomicI32,
    has_connected: AtomicBool,
    /// The most telling error since the last answer.
    trouble: Mutex<Option<(Code, String)>>,
}

// SAFETY: librdkafka's client, topic and queue handles may be used from any threads at once.
unsafe impl Send for Client {}
unsafe impl Sync for Client {}

impl Client {
    /// A client that reads only committed transactions, and never goes on from another offset than it was told.
    pub fn consumer(connection: &Connection, settings: &[(&str, String)]) -> Result<Self> {
        let mut config = connection.config()?;
        config.extend(settings.iter().map(|(property, value)| (property.to_string(), value.clone())));
        config
            .set("isolation.level", "read_committed")
            .set("auto.offset.reset", "error")
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("enable.partition.eof", "true");
        Self::new(connection, &config, RDKafkaType::RD_KAFKA_CONSUMER)
    }

    /// A client that tries each message until it is on all replicas in sync, once and in order.
    pub fn producer(connection: &Connection) -> Result<Self> {
        let mut config = connection.config()?;
        config
            .set("enable.idempotence", "true")
            .set("message.timeout.ms", "0")
            // As Java's clients, so that a key has the same partition whoever writes it.
            .set("partitioner", "murmur2_random")
            .set("compression.type", "lz4")
            // The caller bounds the queue, and the brokers the size of a message.
            .set("queue.buffering.max.messages", "0")
            .set("message.max.bytes", "1000000000")
            .set("batch.size", "900000");
        Self::new(connection, &config, RDKafkaType::RD_KAFKA_PRODUCER)
    }

    fn new(connection: &Connection, config: &ClientConfig, kind: RDKafkaType) -> Result<Self> {
        let unusable = |error: KafkaError| {
            let cause = match error {
                // Its text would show the value.
                KafkaError::ClientConfig(_, _, property, _) => format!("{property} is not valid"),
                KafkaError::ClientCreation(cause) => cause,
                other => other.to_string(),
            };
            Error::sql(format!("the options for Kafka cannot be used: {}", connection.redact(&cause)))
        };
        let (name, native) = (connection.topic()?, config.create_native_config().map_err(unusable)?);
        // SAFETY: the configuration is alive, and `connect` takes the context that is given below.
        unsafe {
            c::rd_kafka_conf_set_connect_cb(native.ptr(), Some(connect));
            c::rd_kafka_conf_set_events(native.ptr(), c::RD_KAFKA_EVENT_DR | c::RD_KAFKA_EVENT_ERROR);
        }
        let gate = Gate { resolver: connection.resolver.clone(), refusal: Mutex::default() };
        let inner = rdkafka::client::Client::new(config, native, kind, gate).map_err(unusable)?;
        let (client, c_name) = (inner.native_ptr(), CString::new(&*name).map_err(Error::internal)?);
        // SAFETY: each call gives a new reference, which is given up before the client is.
        let (topic, events) = unsafe {
            let topic = c::rd_kafka_topic_new(client, c_name.as_ptr(), null_mut());
            let events = c::rd_kafka_queue_get_main(client);
            (Owned::new(topic, c::rd_kafka_topic_destroy), Owned::new(events, c::rd_kafka_queue_destroy))
        };
        let (topic, events) = topic.zip(events).ok_or_else(refused_by_library)?;
        let (fetching, has_connected, trouble) = Default::default();
        Ok(Self { topic, events, inner, name, connection: connection.clone(), fetching, has_connected, trouble })
    }

    /// Takes what the client has to tell, waiting at most `wait` for the first of it. Returns how many messages the
    /// brokers have acknowledged since the last call.
    pub fn listen(&self, mut wait: Duration) -> Result<usize> {
        let mut acknowledged = 0;
        loop {
            // SAFETY: the queue is alive, and what is read from an event is read before that is freed.
            unsafe {
                let event = c::rd_kafka_queue_poll(self.events.get(), millis(std::mem::take(&mut wait)));
                let Some(event) = Owned::new(event, c::rd_kafka_event_destroy) else { break };
                let code = Code::from(c::rd_kafka_event_error(event.get()));
                match c::rd_kafka_event_type(event.get()) {
                    c::RD_KAFKA_EVENT_DR if code != Code::NoError => return Err(self.refusal(code)),
                    c::RD_KAFKA_EVENT_DR => acknowledged += c::rd_kafka_event_message_count(event.get()),
                    c::RD_KAFKA_EVENT_ERROR => self.note(code, &string(c::rd_kafka_event_error_string(event.get()))),
                    _ => {}
                }
            }
        }
        if let Some(refusal) = self.inner.context().refusal.lock().clone() {
            return Err(self.connection.redacted(refusal));
        }
        match self.inner.fatal_error() {
            Some((_, cause)) => Err(Error::io(self.connection.redact(&cause))),
            None => Ok(acknowledged),
        }
    }

    fn note(&self, code: Code, text: &str) {
        let weight = |code| match code {
            Code::Authentication | Code::SSL => 2,
            Code::AllBrokersDown => 0,
            _ => 1,
        };
        let (text, mut trouble) = (self.connection.redact(text), self.trouble.lock());
        tracing::debug!("topic {}: {text}", self.connection.written_topic());
        if trouble.as_ref().is_none_or(|(earlier, _)| weight(*earlier) <= weight(code)) {
            *trouble = Some((code, text));
        }
    }

    /// The error for something that the brokers will not do.
    fn refusal(&self, code: Code) -> Error {
        let error = Error::io(code);
        match code {
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => {
                error.with_hint("raise the topic's max.message.bytes, and then RESUME JOB")
            }
            Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                error.with_hint("check sasl_username and the topic's ACLs")
            }
            Code::UnknownTopic | Code::UnknownTopicOrPartition => error.with_hint("create the topic"),
            _ => error,
        }
    }

    /// What a failed request amounts to, given what else the client has noticed.
    pub fn fault(&self, code: Code) -> Fault {
        if let Err(error) = self.listen(Duration::ZERO) {
            return Fault::Final(error);
        }
        // Once they have worked, credentials may be refused only while they are being renewed.
        let is_first_contact = !self.has_connected.load(Ordering::Relaxed);
        match (code, self.trouble.lock().clone()) {
            (Code::UnknownTopic | Code::UnknownTopicOrPartition, _) => Fault::NoTopic,
            (Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed | Code::InvalidTopic, _) => {
                Fault::Final(self.refusal(code))
            }
            (_, Some((Code::Authentication, text))) if is_first_contact => {
                Fault::Final(Error::io(text).with_hint("check sasl_mechanism, sasl_username and sasl_password"))
            }
            (_, Some((Code::SSL, text))) if is_first_contact => {
                Fault::Final(Error::io(text).with_hint("check tls_ca, and that the brokers' certificates name them"))
            }
            (_, Some((_, text))) => Fault::Passing(text),
            (_, None) => Fault::Passing(code.to_string()),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        for partition in 0..*self.fetching.get_mut() {
            // SAFETY: the topic is alive, and this partition of it was started.
            unsafe { c::rd_kafka_consume_stop(self.topic.get(), partition) };
        }
    }
}
