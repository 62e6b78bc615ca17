//! Gathers the messages of a partition into a block, and turns that into columns.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryArray, BinaryBuilder, Int32Array, Int64Array, RecordBatch, StringViewArray,
    TimestampMillisecondArray, UInt32Array, new_null_array,
};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Schema, SchemaRef};

use super::{Envelope, Topic};
use crate::connectors::kafka::client::Message;
use crate::connectors::text::{Layout, Mark, Parser, Problem, Spelling, Target};
use crate::connectors::{BadRow, Chunk, Origin};
use crate::delta::batch_of;
use crate::error::Result;
use crate::time::{ticks, timestamps};

/// Consecutive messages of one partition.
#[derive(Default)]
pub struct Messages {
    /// Their values, end to end.
    block: Vec<u8>,
    /// Where each ends in `block`. A tombstone takes no room.
    ends: Vec<u32>,
    offsets: Vec<i64>,
    timestamps: Vec<Option<i64>>,
    /// Only where they are wanted.
    keys: Option<BinaryBuilder>,
    /// Those that could not go into the block.
    bad: Vec<BadRow>,
    /// About how much memory they take.
    pub bytes: usize,
}

impl Messages {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

/// Where a wanted column comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Supply {
    /// This target of the parser.
    Value(usize),
    Envelope(Envelope),
}

pub struct Decoder {
    parser: Parser,
    /// The names of the parser's targets.
    names: Vec<String>,
    supplies: Vec<Supply>,
    output: SchemaRef,
    wants_keys: bool,
    keeps_tombstones: bool,
}

fn bad_row(offset: i64, column: Option<String>, problem: Problem, text: &[u8]) -> BadRow {
    let (Problem { reason, hint }, text) = (problem, String::from_utf8_lossy(text).into());
    BadRow { number: offset as u64, column, reason, hint, text }
}

impl Decoder {
    pub fn new(topic: &Topic, wanted: &[usize]) -> Result<Self> {
        let (columns, mut targets, mut supplies) = (&topic.columns, Vec::new(), Vec::new());
        for (index, field) in columns.schema.fields().iter().enumerate() {
            let (part, is_wanted) = (Envelope::of(field), wanted.contains(&index));
            supplies.extend(is_wanted.then(|| part.map_or(Supply::Value(targets.len()), Supply::Envelope)));
            if part.is_none() {
                let spelling = columns.spelling(field.name()).or(Spelling { mark: Some(Mark::Point), order: None });
                targets.push(Target { field: field.clone(), is_read: is_wanted || columns.skips_bad_rows, spelling });
            }
        }
        let names: Vec<_> = targets.iter().map(|target| target.field.name().clone()).collect();
        let layout = Layout::of_messages(topic.syntax, &columns.formats.settings, names.clone());
        Ok(Self {
            parser: Parser::new(layout, &[], &columns.formats.settings, &targets)?,
            names,
            wants_keys: supplies.contains(&Supply::Envelope(Envelope::Key)),
            supplies,
            output: Arc::new(Schema::new(columns.schema.project(wanted)?.fields)),
            keeps_tombstones: topic.keeps_tombstones,
        })
    }

    pub fn gather(&self, message: &Message<'_>, messages: &mut Messages) {
        if message.value.is_none() && !self.keeps_tombstones {
            return;
        }
        messages.bytes += 32 + message.value.map_or(0, <[u8]>::len) + message.key.map_or(0, <[u8]>::len);
        if let Some(value) = message.value
            && let Err(problem) = self.parser.layout.append_message(value, &mut messages.block)
        {
            return messages.bad.push(bad_row(message.offset, None, problem, value));
        }
        messages.ends.push(messages.block.len() as u32);
        messages.offsets.push(message.offset);
        messages.timestamps.push(message.timestamp);
        if self.wants_keys {
            messages.keys.get_or_insert_with(BinaryBuilder::new).append_option(message.key);
        }
    }

    pub fn decode(&self, messages: Messages, partition: usize) -> Result<Decoded> {
        let Messages { block, ends, offsets, timestamps, keys, mut bad, .. } = messages;
        let mut parsed = self.parser.parse(&block, false);
        parsed.flaws.sort_by_key(|(_, flaw)| flaw.row);
        parsed.flaws.dedup_by_key(|(_, flaw)| flaw.row);
        let (mut flaws, mut records) = (parsed.flaws.into_iter().peekable(), (0..).zip(&parsed.records).peekable());
        // Of each row: its message and, unless that is a tombstone, its record.
        let (mut owners, mut picks) = (Vec::with_capacity(ends.len()), UInt32Array::builder(ends.len()));
        let mut start = 0;
        for (message, &end) in ends.iter().enumerate() {
            if std::mem::replace(&mut start, end) == end {
                owners.push(message);
                picks.append_null();
            }
            while let Some((row, record)) = records.next_if(|(_, record)| record.start < end) {
                if let Some((target, flaw)) = flaws.next_if(|(_, flaw)| flaw.row == row as usize) {
                    let (column, text) = (target.map(|at| self.names[at].clone()), record.start..record.end);
                    let text = &block[text.start as usize..text.end as usize];
                    bad.push(bad_row(offsets[message], column, flaw.problem, text));
                } else {
                    owners.push(message);
                    picks.append_value(row);
                }
            }
        }
        bad.sort_by_key(|row| row.number);
        let (picks, rows) = (picks.finish(), owners.len());
        let takes_all = rows == parsed.records.len() && picks.null_count() == 0;
        let offsets: Int64Array = owners.iter().map(|&message| offsets[message]).collect();
        let keys = keys.map(|mut keys| keys.finish());
        let column = |(supply, data_type): (&Supply, &DataType)| -> Result<ArrayRef> {
            Ok(match *supply {
                Supply::Value(target) => match &parsed.columns[target] {
                    Some(values) if takes_all => values.clone(),
                    Some(values) => take(values, &picks, None)?,
                    None => new_null_array(data_type, rows),
                },
                Supply::Envelope(Envelope::Key) => key_column(keys.as_ref(), &owners, data_type)?,
                Supply::Envelope(Envelope::Partition) => {
                    cast(&Int32Array::from_value(partition as i32, rows), data_type)?
                }
                Supply::Envelope(Envelope::Offset) => Arc::new(offsets.clone()),
                Supply::Envelope(Envelope::Timestamp) => {
                    time_column(&owners.iter().map(|&message| timestamps[message]).collect(), data_type)?
                }
            })
        };
        let types = self.output.fields().iter().map(|field| field.data_type());
        let columns = self.supplies.iter().zip(types).map(column).collect::<Result<_>>()?;
        let offsets = offsets.values().inner().clone().into();
        Ok(Decoded { batch: batch_of(&self.output, columns, rows)?, offsets, bad: bad.into() })
    }
}

fn key_column(keys: Option<&BinaryArray>, owners: &[usize], data_type: &DataType) -> Result<ArrayRef> {
    let key = |&message: &usize| keys.filter(|keys| keys.is_valid(message)).map(|k| k.value(message));
    Ok(match data_type.is_binary() {
        true => cast(&owners.iter().map(key).collect::<BinaryArray>(), data_type)?,
        false => Arc::new(owners.iter().map(|at| key(at).map(String::from_utf8_lossy)).collect::<StringViewArray>()),
    })
}

fn time_column(times: &TimestampMillisecondArray, data_type: &DataType) -> Result<ArrayRef> {
    let DataType::Timestamp(unit, _) = data_type else { return Ok(cast(times, data_type)?) };
    // Casting to a zone would take them for local times there.
    let times = cast(times, &DataType::Timestamp(*unit, None))?;
    Ok(timestamps(data_type, ticks(&times), times.nulls().cloned()))
}

/// The rows of some messages that have not been handed out yet.
pub struct Decoded {
    batch: RecordBatch,
    offsets: ScalarBuffer<u64>,
    bad: VecDeque<BadRow>,
}

impl Decoded {
    /// The offset of the first row that is left.
    pub fn next_offset(&self) -> Option<i64> {
        let offsets = self.offsets.first().into_iter().chain(self.bad.front().map(|row| &row.number));
        offsets.min().map(|&offset| offset as i64)
    }

    /// The next rows. Those of one message stay together, since no position lies between them.
    pub fn take(&mut self, most: usize, name: &Arc<str>) -> Chunk {
        let last = self.offsets.get(most.max(1) - 1).copied().unwrap_or(u64::MAX);
        let rows = self.offsets.partition_point(|&offset| offset <= last);
        let (batch, numbers, left) =
            (self.batch.slice(0, rows), self.offsets.slice(0, rows), self.offsets.len() - rows);
        (self.batch, self.offsets) = (self.batch.slice(rows, left), self.offsets.slice(rows, left));
        let bad = self.bad.drain(..self.bad.partition_point(|row| row.number <= last)).collect();
        let first = numbers.first().copied().unwrap_or_default();
        Chunk { batch, origin: Origin { name: name.clone(), counted: "offset", first, numbers: Some(numbers) }, bad }
    }
}
