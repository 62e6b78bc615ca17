//! What the client asks of the brokers besides messages. Each call blocks for its answer.

use std::ffi::CString;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList, bindings as c};

use super::{Client, Fault, Owned, millis, refused_by_library, string};
use crate::error::Error;

/// How a topic's id reads where the brokers are too old to have one.
const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

pub struct Description {
    /// Tells it from an earlier topic of the same name.
    pub id: Option<String>,
    pub partitions: usize,
}

/// A place in every partition.
#[derive(Debug, Clone, Copy)]
pub enum Place {
    Beginning,
    /// After the last message that is committed and behind no open transaction.
    End,
    /// The first message with at least this timestamp.
    At(i64),
}

type Answer<T> = Result<T, Fault>;

impl Client {
    fn failure(&self, error: KafkaError) -> Fault {
        self.fault(error.rdkafka_error_code().unwrap_or(Code::Fail))
    }

    fn check(&self, code: impl Into<Code>) -> Answer<()> {
        match code.into() {
            Code::NoError => Ok(()),
            code => Err(self.fault(code)),
        }
    }

    /// Brings the client's knowledge of the topic up to date. Returns its partitions, and the broker that answered.
    pub fn refresh(&self, wait: Duration) -> Answer<(usize, i32)> {
        let metadata = self.inner.fetch_metadata(Some(&self.name), wait).map_err(|error| self.failure(error))?;
        self.has_connected.store(true, Ordering::Relaxed);
        let topic = metadata.topics().first().ok_or(Fault::NoTopic)?;
        topic.error().map_or(Ok(()), |code| self.check(code))?;
        // A bootstrap connection has no id.
        let leader = topic.partitions().iter().map(|partition| partition.leader()).find(|&leader| leader >= 0);
        let broker = Some(metadata.orig_broker_id()).filter(|&broker| broker >= 0).or(leader);
        match broker.filter(|_| !topic.partitions().is_empty()) {
            Some(broker) => Ok((topic.partitions().len(), broker)),
            None => Err(self.fault(Code::LeaderNotAvailable)),
        }
    }

    pub fn describe(&self, wait: Duration) -> Answer<Description> {
        let (partitions, broker) = self.refresh(wait)?;
        let name = CString::new(&*self.name).map_err(Error::internal)?;
        // SAFETY: the request copies its arguments, and the answer's parts are read while its event is alive.
        unsafe {
            let topics = c::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
            let topics = Owned::new(topics, c::rd_kafka_TopicCollection_destroy).ok_or_else(refused_by_library)?;
            let event = self.ask(Some(broker), wait, |client, options, queue| {
                c::rd_kafka_DescribeTopics(client, topics.get(), options, queue)
            })?;
            let (result, mut count) = (c::rd_kafka_event_DescribeTopics_result(event.get()), 0);
            let topic = first(c::rd_kafka_DescribeTopics_result_topics(result, &mut count), count)?;
            self.check(c::rd_kafka_error_code(c::rd_kafka_TopicDescription_error(topic)))?;
            let id = string(c::rd_kafka_Uuid_base64str(c::rd_kafka_TopicDescription_topic_id(topic)));
            Ok(Description { id: Some(id).filter(|id| !id.is_empty() && id != NO_ID), partitions })
        }
    }

    /// The offset of a place in each of the first `partitions`; `None` where no message is that late.
    pub fn offsets(&self, partitions: usize, place: Place, wait: Duration) -> Answer<Vec<Option<i64>>> {
        let asked = match place {
            Place::Beginning => Offset::Beginning,
            Place::End => Offset::End,
            Place::At(timestamp) => Offset::Offset(timestamp.max(0)),
        };
        let list = self.list(std::iter::repeat_n(asked, partitions))?;
        // SAFETY: the client and the list are alive.
        self.check(unsafe { c::rd_kafka_offsets_for_times(self.inner.native_ptr(), list.ptr(), millis(wait)) })?;
        let mut offsets = vec![None; partitions];
        for found in list.elements() {
            found.error().map_err(|error| self.failure(error))?;
            offsets[found.partition() as usize] = found.offset().to_raw().filter(|&offset| offset >= 0);
        }
        self.trouble.lock().take();
        Ok(offsets)
    }

    /// Sets the offsets of a consumer group, without joining it.
    pub fn commit(&self, group: &str, offsets: &[i64], wait: Duration) -> Answer<()> {
        let group = CString::new(group).map_err(Error::sql)?;
        let list = self.list(offsets.iter().map(|&offset| Offset::Offset(offset)))?;
        // SAFETY: the request copies its arguments, and the answer's parts are read while its event is alive.
        unsafe {
            let change = c::rd_kafka_AlterConsumerGroupOffsets_new(group.as_ptr(), list.ptr());
            let change = Owned::new(change, c::rd_kafka_AlterConsumerGroupOffsets_destroy);
            let change = change.ok_or_else(refused_by_library)?;
            let event = self.ask(None, wait, |client, options, queue| {
                c::rd_kafka_AlterConsumerGroupOffsets(client, [change.get()].as_mut_ptr(), 1, options, queue)
            })?;
            let (result, mut count) = (c::rd_kafka_event_AlterConsumerGroupOffsets_result(event.get()), 0);
            let group = first(c::rd_kafka_AlterConsumerGroupOffsets_result_groups(result, &mut count), count)?;
            self.check(c::rd_kafka_error_code(c::rd_kafka_group_result_error(group)))?;
            if let Some(partitions) = c::rd_kafka_group_result_partitions(group).as_ref() {
                (0..partitions.cnt as usize).try_for_each(|index| self.check((*partitions.elems.add(index)).err))?;
            }
        }
        self.trouble.lock().take();
        Ok(())
    }

    fn list(&self, offsets: impl Iterator<Item = Offset>) -> Answer<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in (0..).zip(offsets) {
            list.add_partition_offset(&self.name, partition, offset).map_err(Error::internal)?;
        }
        Ok(list)
    }

    /// Has `send` make a request of the admin API, and waits for the event that answers it.
    fn ask(
        &self,
        broker: Option<i32>,
        wait: Duration,
        send: impl FnOnce(*mut c::rd_kafka_t, *const c::rd_kafka_AdminOptions_t, *mut c::rd_kafka_queue_t),
    ) -> Answer<Owned<c::rd_kafka_event_t>> {
        let (client, mut complaint) = (self.inner.native_ptr(), [0; 128]);
        let (complaint, room) = (complaint.as_mut_ptr(), complaint.len());
        // SAFETY: the options and the queue are made here, and outlive the calls that take them.
        unsafe {
            let options = c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
            let options = Owned::new(options, c::rd_kafka_AdminOptions_destroy);
            let queue = Owned::new(c::rd_kafka_queue_new(client), c::rd_kafka_queue_destroy);
            let (options, queue) = options.zip(queue).ok_or_else(refused_by_library)?;
            self.check(c::rd_kafka_AdminOptions_set_request_timeout(options.get(), millis(wait), complaint, room))?;
            if let Some(broker) = broker {
                self.check(c::rd_kafka_AdminOptions_set_broker(options.get(), broker, complaint, room))?;
            }
            send(client, options.get(), queue.get());
            let event = Owned::new(c::rd_kafka_queue_poll(queue.get(), millis(2 * wait)), c::rd_kafka_event_destroy);
            let event = event.ok_or_else(|| self.fault(Code::OperationTimedOut))?;
            self.check(c::rd_kafka_event_error(event.get()))?;
            Ok(event)
        }
    }
}

/// # Safety
/// `items` has `count` items.
unsafe fn first<T>(items: *mut *const T, count: usize) -> Answer<*const T> {
    // SAFETY: as the caller promises.
    if count > 0 { Ok(unsafe { *items }) } else { Err(Fault::Passing("a broker's answer was empty".into())) }
}
