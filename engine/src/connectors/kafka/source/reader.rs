//! Reads the partitions of a topic from what the client has fetched, and knows how far each has been read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use serde::Deserialize;
use serde_json::{Value, json};

use super::decode::{Decoded, Decoder, Messages};
use super::group::Group;
use super::scout::{Errand, Position, Report, Scout, lost};
use super::{Envelope, Topic, timestamp_from};
use crate::connectors::kafka::client::Fetched;
use crate::connectors::{Read, ReadRequest, Reader, Start};
use crate::error::{Error, Result};
use crate::pool::{Pool, Task};
use crate::time::START;

/// The least and the most that is decoded in one piece.
const PORTION_BYTES: [usize; 2] = [16 << 10, 1 << 20];
/// The most handfuls of messages that go into one piece, skipped ones included.
const PORTION_HANDFULS: usize = 512;

struct Partition {
    /// For messages: `partition 2 of topic clicks`.
    name: Arc<str>,
    /// The offset after what has been taken from the client.
    taken: i64,
    /// Messages being decoded, if there were any, each time with the offset after them.
    decoding: VecDeque<(Option<Task<Decoded>>, i64)>,
    current: Option<(Decoded, i64)>,
    /// What stops it after all that.
    failure: Option<Error>,
}

pub struct TopicReader {
    // The report must go before the scout, whose thread then drops the client.
    report: Option<Arc<Report>>,
    /// `None` once all partitions have ended.
    scout: Option<Scout>,
    group: Option<Group>,
    decoder: Arc<Decoder>,
    pool: Pool,
    buffer_bytes: usize,
    follows: bool,
    /// Messages with an earlier timestamp are passed over.
    first_timestamp: i64,
    names: Vec<String>,
    partitions: Vec<Partition>,
    position: Position,
    /// The position in the newest snapshot.
    saved: Position,
    /// The sum of the offsets at which this run began.
    began_at: i64,
}

impl TopicReader {
    pub fn open(topic: &Topic, decoder: Decoder, request: ReadRequest) -> Result<Self> {
        let connection = &topic.connection;
        let foreign = |_| lost("the job's saved position is not one in a Kafka topic".into());
        let saved = request.position.as_ref().map(Position::deserialize).transpose().map_err(foreign)?;
        let saved = saved.unwrap_or_default();
        let is_timestamp = |column| Envelope::of(topic.columns.schema.field(column)) == Some(Envelope::Timestamp);
        let start = match (request.start, request.time_range) {
            (Start::Latest, _) => Start::Latest,
            // The range takes a `start` into account.
            (_, Some((column, from, _))) if is_timestamp(column) && from != START => Start::At(from),
            (start, _) => start,
        };
        // Half is for the client's queues, and half for decoding.
        let (follows, buffer_bytes) = (request.follow && !request.until_caught_up, request.buffer_bytes / 2);
        let errand = Errand { position: saved.clone(), start, follows, buffer_bytes };
        Ok(Self {
            report: None,
            scout: Some(Scout::start(connection, errand)?),
            group: Group::of(connection)?,
            decoder: Arc::new(decoder),
            pool: request.pool,
            buffer_bytes,
            follows,
            first_timestamp: if let Start::At(time) = start { timestamp_from(time) } else { i64::MIN },
            // Every topic has a partition 0, which holds the watermark back until the others are known.
            names: (0..saved.offsets.len().max(1)).map(|partition| partition.to_string()).collect(),
            partitions: Vec::new(),
            position: Position { topic: connection.written_topic().into(), ..saved.clone() },
            began_at: saved.offsets.iter().sum(),
            saved,
        })
    }

    fn adopt(&mut self, report: Arc<Report>) {
        for (number, &start) in report.starts.iter().enumerate().skip(self.partitions.len()) {
            let name = format!("partition {number} of topic {}", self.position.topic).into();
            self.partitions.push(Partition {
                name,
                taken: start,
                decoding: VecDeque::new(),
                current: None,
                failure: None,
            });
            self.names.extend((number == self.names.len()).then(|| number.to_string()));
            if number == self.position.offsets.len() {
                self.position.offsets.push(start);
                self.began_at += start;
            }
        }
        self.position.topic_id.clone_from(&report.topic_id);
        self.report = Some(report);
    }

    /// Takes what the client has of a partition, as far as there is room, and has it decoded.
    fn work_ahead(&mut self, number: usize, report: &Report) {
        let share = self.buffer_bytes / self.partitions.len();
        let portion = (share / (2 * self.pool.threads())).clamp(PORTION_BYTES[0], PORTION_BYTES[1]);
        let end = if self.follows { i64::MAX } else { report.ends[number] };
        let Partition { name, taken, decoding, failure, .. } = &mut self.partitions[number];
        let mut may_have_more = true;
        while may_have_more && decoding.len() < self.pool.threads() && *taken < end && failure.is_none() {
            let (mut messages, before, mut handfuls) = (Messages::default(), *taken, 0..PORTION_HANDFULS);
            while may_have_more && messages.bytes < portion && handfuls.next().is_some() {
                may_have_more = report.fetcher.take(number, |fetched| match fetched {
                    _ if *taken >= end || failure.is_some() => {}
                    Fetched::Message(message) if message.offset >= end => *taken = end,
                    Fetched::Message(message) => {
                        let is_early = message.timestamp.is_some_and(|time| time < self.first_timestamp);
                        if message.offset >= *taken && !is_early {
                            self.decoder.gather(&message, &mut messages);
                        }
                        *taken = (message.offset + 1).max(*taken);
                    }
                    // Transaction markers, aborted messages and compaction leave offsets without a message.
                    Fetched::End(offset) => *taken = offset.clamp(*taken, end),
                    Fetched::Gone => {
                        let how = "retention has deleted it, or the log was truncated";
                        *failure = Some(lost(format!("offset {taken} of {name} was lost before it was read: {how}")));
                    }
                    Fetched::Failed(error) => *failure = Some(error.context(format!("cannot read {name}"))),
                });
            }
            if *taken > before {
                let decoder = self.decoder.clone();
                let task = (!messages.is_empty()).then(|| self.pool.ahead(move || decoder.decode(messages, number)));
                decoding.push_back((task, *taken));
            }
        }
    }
}

impl Reader for TopicReader {
    fn partitions(&mut self) -> Result<&[String]> {
        if let Some(report) = self.scout.as_ref().map(Scout::report).transpose()?.flatten() {
            self.adopt(report);
        }
        Ok(&self.names)
    }

    fn read(&mut self, number: usize, most: usize) -> Result<Read> {
        let Some(report) = self.report.clone() else {
            return Ok(if self.scout.is_some() { Read::Pending } else { Read::End });
        };
        self.work_ahead(number, &report);
        let (partition, next) = (&mut self.partitions[number], &mut self.position.offsets[number]);
        loop {
            if let Some((mut decoded, after)) = partition.current.take() {
                let chunk = decoded.next_offset().map(|_| decoded.take(most, &partition.name));
                *next = decoded.next_offset().unwrap_or(after);
                partition.current = decoded.next_offset().map(|_| (decoded, after));
                if let Some(chunk) = chunk {
                    return Ok(Read::Rows(chunk));
                }
            }
            match partition.decoding.pop_front() {
                Some((Some(task), after)) => partition.current = Some((task.join()?, after)),
                Some((None, after)) => *next = after,
                None => break,
            }
        }
        if let Some(failure) = &partition.failure {
            return Err(failure.clone());
        } else if *next < report.ends[number] {
            return Ok(Read::Pending);
        } else if self.follows {
            return Ok(if Instant::now() < report.holds_until { Read::Nothing } else { Read::Pending });
        }
        if self.position.offsets.iter().zip(&report.ends).all(|(next, end)| next >= end) {
            drop((report, self.report.take()));
            self.scout = None;
        }
        Ok(Read::End)
    }

    fn position(&self) -> Value {
        json!(self.position)
    }

    fn has_moved(&self) -> bool {
        self.position.offsets != self.saved.offsets
    }

    fn committed(&mut self, position: &Value) {
        let Ok(position) = Position::deserialize(position) else { return };
        if let Some(group) = self.group.as_mut().filter(|_| !position.offsets.is_empty()) {
            group.commit(&position.offsets);
        }
        self.saved = position;
    }

    fn close(&mut self) {
        self.group.iter().for_each(Group::wait);
    }

    fn progress(&self) -> (u64, u64) {
        let read = (self.position.offsets.iter().sum::<i64>() - self.began_at) as u64;
        let ends = self.report.iter().flat_map(|report| &report.ends);
        let lag: i64 = ends.zip(&self.position.offsets).map(|(end, next)| (end - next).max(0)).sum();
        (read, read + lag as u64)
    }
}
