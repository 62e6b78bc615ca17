//! What travels through Ballista's shuffle. Each of its rows is one packet: a route, and opaque bytes.
//!
//! Packets arrive in any order. Where Ballista has run a stage again, they may also come twice, from two attempts, or
//! not at all. So each says where it belongs, and the last from each sender says that it is the last.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray, RecordBatch, UInt32Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::CompressionType;
use datafusion::common::hash_utils::create_hashes;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::runtime::{self, Instant, Share};

pub const ROUTE: &str = "route";
/// A position is the number of a task, and then this many bits that count its rows.
pub const POSITION_BITS: u32 = 40;

pub static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![
        Field::new(ROUTE, DataType::UInt32, false),
        Field::new("packet", DataType::LargeBinary, false),
    ]))
});

/// It is written as one line of JSON, and the body follows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Envelope {
    pub sender: Sender,
    /// Counts the packets from that sender to one task.
    pub number: u64,
    pub label: Label,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sender {
    /// The top of its stage.
    pub node: usize,
    pub task: usize,
    /// Tells the runs of one task apart.
    pub attempt: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Label {
    /// The body is a [`Ticket`](super::stages::Ticket).
    Ticket,
    Rows(Rows),
    /// Saved rows of an operator. They are passed on to the client.
    State {
        node: usize,
        task: usize,
        table: String,
    },
    /// The body is a [`Report`]. It is passed on to the client.
    Report,
    /// The sender has no more for the task with this number.
    End(usize),
}

/// The body is some rows of a node, or empty.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Rows {
    /// On the way back: the position of the first row.
    pub first: Option<u64>,
    /// They hold after the rows or, on the way back, for all rows from `first` on. Empty if there is no news.
    pub bounds: Vec<Instant>,
}

/// What a task has done.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub stage: usize,
    pub task: usize,
    /// By the node.
    pub shares: Vec<(usize, Share)>,
    pub warnings: Vec<String>,
    /// What its sink has persisted.
    pub staged: Option<Value>,
    /// Those that it sent on or wrote.
    pub rows: u64,
    pub bytes: u64,
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        Error::io(format!("a message within the cluster cannot be read: {cause}"))
            .with_hint("run the same build of Tailrace on every machine")
    })
}

pub fn body_of(rows: &Delta) -> Result<Vec<u8>> {
    runtime::encode(rows, Some(CompressionType::LZ4_FRAME))
}

pub fn pack(route: u32, envelope: &Envelope, body: &[u8]) -> Result<RecordBatch> {
    let packet = [&to_json(envelope)?[..], b"\n", body].concat();
    let columns: Vec<ArrayRef> =
        vec![Arc::new(UInt32Array::from(vec![route])), Arc::new(LargeBinaryArray::from_iter_values([packet]))];
    Ok(RecordBatch::try_new(SCHEMA.clone(), columns)?)
}

/// Each packet's envelope and body.
pub fn unpack(batch: &RecordBatch) -> Result<Vec<(Envelope, &[u8])>> {
    let packets = batch.columns().get(1).and_then(|column| column.as_binary_opt::<i64>());
    let mut unpacked = Vec::new();
    for packet in packets.ok_or_else(|| Error::internal("these rows are no packets"))?.iter().flatten() {
        let end = memchr::memchr(b'\n', packet).ok_or_else(|| Error::internal("a packet has no envelope"))?;
        unpacked.push((from_json(&packet[..end])?, &packet[end + 1..]));
    }
    Ok(unpacked)
}

/// For each of `tasks`, a route that Ballista's hash sends to it.
pub fn routes(tasks: usize) -> Result<Vec<u32>> {
    const TRIED: u32 = 4096;
    let (mut routes, mut first) = (vec![None; tasks], 0);
    while routes.contains(&None) {
        let (tried, mut hashes) = (first..first + TRIED, vec![0; TRIED as usize]);
        let column: ArrayRef = Arc::new(UInt32Array::from_iter_values(tried.clone()));
        create_hashes(&[column], REPARTITION_RANDOM_STATE.random_state(), &mut hashes)?;
        tried.zip(hashes).for_each(|(route, hash)| routes[(hash % tasks as u64) as usize] = Some(route));
        first += TRIED;
    }
    Ok(routes.into_iter().flatten().collect())
}
