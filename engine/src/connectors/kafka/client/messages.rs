//! Takes messages from the client's queues and puts them there. Nothing here waits.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use rdkafka::bindings as c;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::{Client, Owned, string};
use crate::error::{Error, Result};

/// How many messages are taken from a queue in one call.
const HANDFUL: usize = 32;

pub struct Message<'a> {
    pub offset: i64,
    /// Milliseconds since the epoch.
    pub timestamp: Option<i64>,
    pub key: Option<&'a [u8]>,
    /// `None` in a tombstone.
    pub value: Option<&'a [u8]>,
}

/// What comes next in a partition.
pub enum Fetched<'a> {
    Message(Message<'a>),
    /// Nothing more is committed before this offset.
    End(i64),
    /// The partition no longer has the offset that was asked for.
    Gone,
    /// Messages cannot be read, and the client would pass over them.
    Failed(Error),
}

/// # Safety
/// `start` is null, or the first of `length` bytes that live for `'a`.
unsafe fn bytes<'a>(start: *mut c_void, length: usize) -> Option<&'a [u8]> {
    // SAFETY: as the caller promises.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), length) })
}

fn last_error() -> Code {
    // SAFETY: it reads a variable of this thread.
    unsafe { c::rd_kafka_last_error() }.into()
}

impl Client {
    /// Starts to fetch the first partition that is not being fetched yet.
    pub fn fetch_next_partition(&self, offset: i64) -> Result<()> {
        let partition = self.fetching.load(Ordering::Relaxed);
        // SAFETY: the topic is alive, and the partition is stopped before that is freed.
        if unsafe { c::rd_kafka_consume_start(self.topic.get(), partition, offset) } != 0 {
            return Err(Error::io(format!("partition {partition} at offset {offset}: {}", last_error())));
        }
        self.fetching.store(partition + 1, Ordering::Relaxed);
        Ok(())
    }

    /// Visits a handful of what has been fetched of a partition, and says whether more may be waiting.
    pub fn take(&self, partition: usize, mut visit: impl FnMut(Fetched<'_>)) -> bool {
        let mut taken = [null_mut(); HANDFUL];
        // SAFETY: the topic is alive, and `taken` has room for as many as are asked for.
        let count =
            unsafe { c::rd_kafka_consume_batch(self.topic.get(), partition as i32, 0, &raw mut taken[0], HANDFUL) };
        for &message in &taken[..count.max(0) as usize] {
            // SAFETY: each message is ours to free, and its bytes are lent only until then.
            unsafe {
                let Some(owned) = Owned::new(message, c::rd_kafka_message_destroy) else { continue };
                let message = owned.0.as_ref();
                match Code::from(message.err) {
                    Code::NoError => visit(Fetched::Message(Message {
                        offset: message.offset,
                        timestamp: Some(c::rd_kafka_message_timestamp(message, null_mut())).filter(|&time| time != -1),
                        key: bytes(message.key, message.key_len),
                        value: bytes(message.payload, message.len),
                    })),
                    Code::PartitionEOF => visit(Fetched::End(message.offset)),
                    Code::AutoOffsetReset => visit(Fetched::Gone),
                    code => {
                        let text = string(c::rd_kafka_message_errstr(message));
                        if is_passing(code) {
                            self.note(code, &text);
                        } else {
                            visit(Fetched::Failed(self.refusal(code).with_message(self.connection.redact(&text))));
                        }
                    }
                }
            }
        }
        count == HANDFUL as isize
    }

    /// Queues a message. [`listen`](Self::listen) tells what has become of it.
    pub fn send(&self, key: Option<&[u8]>, value: Option<&[u8]>) -> Result<()> {
        let parts = |bytes: Option<&[u8]>| bytes.map_or((null_mut(), 0), |b| (b.as_ptr().cast_mut().cast(), b.len()));
        let ((key, key_length), (value, length)): ((*mut c_void, _), _) = (parts(key), parts(value));
        let (topic, by_key, copies) = (self.topic.get(), -1, c::RD_KAFKA_MSG_F_COPY);
        // SAFETY: the topic is alive, and the key and the value are only copied.
        match unsafe { c::rd_kafka_produce(topic, by_key, copies, value, length, key, key_length, null_mut()) } {
            0 => Ok(()),
            _ => Err(self.refusal(last_error())),
        }
    }
}

/// Whether the client fetches the same offset again after this error, and may then succeed.
fn is_passing(code: Code) -> bool {
    matches!(
        code,
        Code::UnknownTopic
            | Code::UnknownPartition
            | Code::UnknownTopicOrPartition
            | Code::UnknownTopicId
            | Code::InconsistentTopicId
            | Code::Unknown
            | Code::BrokerTransportFailure
            | Code::OperationTimedOut
            | Code::RequestTimedOut
            | Code::NetworkException
            | Code::LeaderNotAvailable
            | Code::NotLeaderForPartition
    )
}
