//! Keeps the packets that a task has been sent in a temporary file, and gives their rows back in order.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet, VecDeque};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::buffer::{Buffer, MutableBuffer, ScalarBuffer};
use parking_lot::Mutex;

use super::packets::{Envelope, Label, Rows, from_json, unpack};
use super::stages::{Input, Ticket};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::runtime::{cannot_spill, decode};
use crate::time::{START, Time, ticks};

/// Where a packet's body is.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    offset: u64,
    length: usize,
}

pub struct Inbox {
    file: Mutex<File>,
    end: u64,
    pub packets: Vec<(Envelope, Extent)>,
}

impl Inbox {
    pub fn new() -> Result<Self> {
        Ok(Self { file: Mutex::new(tempfile::tempfile().map_err(cannot_spill)?), end: 0, packets: Vec::new() })
    }

    /// All packets are added before any is read.
    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        for (envelope, body) in unpack(batch)? {
            self.file.get_mut().write_all(body).map_err(cannot_spill)?;
            self.packets.push((envelope, Extent { offset: self.end, length: body.len() }));
            self.end += body.len() as u64;
        }
        Ok(())
    }

    pub fn ticket(&self) -> Result<Ticket> {
        let ticket = self.packets.iter().find(|(envelope, _)| matches!(envelope.label, Label::Ticket));
        from_json(&self.body(ticket.ok_or_else(|| Error::internal("a task has no ticket"))?.1)?)
    }

    /// Keeps, in order, the packets of one whole attempt of each sender. Says whether every sender of `inputs` has
    /// one for `task`.
    pub fn seal(&mut self, inputs: &[Input], task: usize) -> bool {
        let mut all = std::mem::take(&mut self.packets);
        all.retain(|(envelope, _)| !matches!(envelope.label, Label::Ticket));
        all.sort_by_key(|(envelope, _)| (envelope.sender, envelope.number));
        all.dedup_by_key(|(envelope, _)| (envelope.sender, envelope.number));
        let mut senders = HashSet::new();
        for sent in all.chunk_by(|a, b| a.0.sender == b.0.sender) {
            let Envelope { sender, number, label } = &sent[sent.len() - 1].0;
            let is_whole = matches!(label, Label::End(to) if *to == task) && *number + 1 == sent.len() as u64;
            if is_whole && senders.insert((sender.node, sender.task)) {
                self.packets.extend_from_slice(sent);
            }
        }
        inputs.iter().all(|input| (0..input.chains.iter().sum()).all(|task| senders.contains(&(input.node, task))))
    }

    pub fn body(&self, extent: Extent) -> Result<Buffer> {
        let (mut file, mut bytes) = (self.file.lock(), MutableBuffer::from_len_zeroed(extent.length));
        file.seek(SeekFrom::Start(extent.offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(cannot_spill)?;
        Ok(bytes.into())
    }

    fn rows(&self, extent: Extent) -> Result<Option<Delta>> {
        (extent.length > 0).then(|| decode(self.body(extent)?)).transpose()
    }
}

/// The packets of one chain, or all that come back, and the bounds after those that have been read.
#[derive(Default)]
struct Lane {
    packets: VecDeque<(Rows, Extent)>,
    bounds: Vec<Time>,
}

impl Lane {
    fn raise(&mut self, label: &Rows) {
        self.bounds.resize(self.bounds.len().max(label.bounds.len()), START);
        self.bounds.iter_mut().zip(&label.bounds).for_each(|(old, new)| *old = new.0.max(*old));
    }

    /// How far time has come in it.
    fn time(&self) -> Time {
        self.bounds.iter().skip(1).copied().max().unwrap_or(START)
    }
}

/// The rows of one input. The chain that is furthest behind in time comes first, since any other would only fill the
/// state.
pub struct Incoming {
    inbox: Arc<Inbox>,
    lanes: Vec<Lane>,
    /// Those that have packets left.
    due: BinaryHeap<Reverse<(Time, usize)>>,
    is_back: bool,
    /// On the way back: rows that must wait for earlier ones.
    waiting: Vec<Delta>,
}

impl Incoming {
    /// The inbox must be [sealed](Inbox::seal).
    pub fn new(inbox: &Arc<Inbox>, input: &Input) -> Self {
        let mut lanes: Vec<Lane> = Vec::new();
        let chains = input.chains.iter().enumerate().flat_map(|(chain, &senders)| std::iter::repeat_n(chain, senders));
        let lane_of: Vec<_> = chains.map(|chain| if input.is_back { 0 } else { chain }).collect();
        lanes.resize_with(lane_of.last().map_or(0, |last| last + 1), Lane::default);
        for (Envelope { sender, label, .. }, extent) in &inbox.packets {
            if let (Label::Rows(rows), true) = (label, sender.node == input.node) {
                lanes[lane_of[sender.task]].packets.push_back((rows.clone(), *extent));
            }
        }
        if input.is_back {
            lanes[0].packets.make_contiguous().sort_by_key(|(rows, _)| rows.first.unwrap_or(u64::MAX));
        }
        let due = (0..lanes.len()).filter(|&lane| !lanes[lane].packets.is_empty()).map(|lane| Reverse((START, lane)));
        Self { inbox: inbox.clone(), due: due.collect(), lanes, is_back: input.is_back, waiting: Vec::new() }
    }

    /// How far time has come where the next rows are; `None` at the end.
    pub fn time(&self) -> Option<Time> {
        self.due.peek().map(|Reverse((time, _))| *time)
    }

    /// The first `count` bounds that hold after the rows given so far.
    pub fn bounds(&self, count: usize) -> Vec<Time> {
        let least = |index| self.lanes.iter().map(|lane| lane.bounds.get(index).copied().unwrap_or(START)).min();
        (0..count).map(|index| least(index).unwrap_or(START)).collect()
    }

    /// The next rows, which may be none.
    pub fn read(&mut self) -> Result<Vec<Delta>> {
        let Some(Reverse((_, index))) = self.due.pop() else { return Ok(Vec::new()) };
        let rows = if self.is_back { self.merged()? } else { self.next_of(index)? };
        let lane = &self.lanes[index];
        self.due.extend((!lane.packets.is_empty()).then(|| Reverse((lane.time(), index))));
        Ok(rows)
    }

    /// All the rows, without their bounds.
    pub fn into_rows(mut self) -> impl Iterator<Item = Result<Delta>> + Send {
        let reads = std::iter::from_fn(move || self.time().map(|_| self.read()));
        reads.flat_map(|read| read.map_or_else(|error| vec![Err(error)], |rows| rows.into_iter().map(Ok).collect()))
    }

    fn next_of(&mut self, lane: usize) -> Result<Vec<Delta>> {
        let Some((label, extent)) = self.lanes[lane].packets.pop_front() else { return Ok(Vec::new()) };
        self.lanes[lane].raise(&label);
        Ok(self.inbox.rows(extent)?.into_iter().collect())
    }

    /// Takes more packets, and gives the rows that no unread packet can precede, without their positions.
    fn merged(&mut self) -> Result<Vec<Delta>> {
        let (lane, mut wanted) =
            (&mut self.lanes[0], self.waiting.iter().map(Delta::len).sum::<usize>().max(BATCH_ROWS));
        while wanted > 0
            && let Some((label, extent)) = lane.packets.pop_front()
        {
            // Its bounds hold once all rows before its first are out, and those have all been taken by now.
            lane.raise(&label);
            let rows = self.inbox.rows(extent)?;
            wanted = wanted.saturating_sub(rows.as_ref().map_or(0, Delta::len));
            self.waiting.extend(rows);
        }
        if self.waiting.is_empty() {
            return Ok(Vec::new());
        }
        let frontier = lane.packets.front().and_then(|(label, _)| label.first).unwrap_or(u64::MAX);
        let all = Delta::concat(&std::mem::take(&mut self.waiting))?;
        let (positions, mut order) = (positions(&all), Vec::from_iter(0..all.len() as u32));
        order.sort_by_key(|&row| positions[row as usize]);
        let (ready, rest) = order.split_at(order.partition_point(|&row| (positions[row as usize] as u64) < frontier));
        let take = |rows: &[u32]| all.take(&UInt32Array::from(rows.to_vec()));
        self.waiting.extend((!rest.is_empty()).then(|| take(rest)).transpose()?);
        ready.chunks(BATCH_ROWS).map(|rows| take(rows).map(without_positions)).collect()
    }
}

/// The last column of placed rows.
pub fn positions(rows: &Delta) -> ScalarBuffer<i64> {
    ticks(rows.batch.column(rows.batch.num_columns() - 1))
}

pub fn without_positions(mut rows: Delta) -> Delta {
    rows.batch.remove_column(rows.batch.num_columns() - 1);
    rows
}
