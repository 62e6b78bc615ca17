//! A feed's changes in order: all rows of a log, and those changes of a table that some job may still need.

mod saved;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::SchemaRef;

pub use self::saved::saved_rows;
use super::archive::{Archive, Rows};
use super::groups::{Window, WindowColumns};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::storage::SavedTable;
use crate::time::{START, Time};

/// Small entries that every job has passed are joined, this many at a time, since each batch has its overhead.
const JOINED_ENTRIES: usize = 64;
const SMALL_ROWS: usize = 1024;
/// About how much of a log is read at a time, where the reader has the choice.
const PIECE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone)]
pub struct Entry {
    /// A reader's position is the number of the next entry that it wants.
    pub number: u64,
    pub commit: u64,
    /// How many rows all earlier entries had. Unlike a number, an offset stays exact when entries are joined.
    pub offset: u64,
    /// What holds for all later entries.
    pub bounds: Arc<[Time]>,
    /// The time by which retention judges it.
    pub newest: Time,
    pub last_window: Option<Window>,
    /// `None` once its rows are only in the archive. Such entries come before all others.
    held: Option<Delta>,
    rows: usize,
    bytes: usize,
    /// The ids of its rows in the snapshot; none if it is not there.
    ids: Vec<Range<u64>>,
}

impl Entry {
    /// With no place among others yet.
    pub fn new(commit: u64, delta: Delta, bounds: Arc<[Time]>, newest: Time, windows: Option<WindowColumns>) -> Self {
        let (rows, bytes) = (delta.len(), bytes_of(&delta));
        let last_window = windows.and_then(|columns| columns.last_window(&delta));
        Self {
            number: 0,
            commit,
            offset: 0,
            bounds,
            newest,
            last_window,
            held: Some(delta),
            rows,
            bytes,
            ids: Vec::new(),
        }
    }

    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + self.rows as u64
    }

    pub fn held(&self) -> Option<&Delta> {
        self.held.as_ref()
    }

    fn bytes_held(&self) -> usize {
        if self.held.is_some() { self.bytes } else { 0 }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Entries {
    list: VecDeque<Entry>,
    /// The number of the next entry.
    pub end: u64,
    /// The offset of the next entry.
    pub end_offset: u64,
    /// No entry before this is joined to another any more.
    joined: u64,
    /// The ids of dropped rows that the snapshot still has.
    removed: Vec<Range<u64>>,
    /// Of all entries, were they all in memory; and of those that are.
    bytes: usize,
    bytes_held: usize,
    archive: Option<Arc<Archive>>,
}

fn bytes_of(delta: &Delta) -> usize {
    delta.batch.get_array_memory_size() + delta.watermarks.as_ref().map_or(0, |marks| marks.get_array_memory_size())
}

impl Entries {
    pub fn starting_at(end: u64) -> Self {
        Self { end, ..Self::default() }
    }

    pub fn push(&mut self, entry: Entry) {
        let entry = Entry { number: self.end, offset: self.end_offset, ..entry };
        (self.end, self.end_offset) = (self.end + 1, entry.offsets().end);
        self.insert(self.list.len(), entry);
    }

    fn insert(&mut self, place: usize, entry: Entry) {
        (self.bytes, self.bytes_held) = (self.bytes + entry.bytes, self.bytes_held + entry.bytes_held());
        self.list.insert(place, entry);
    }

    fn count_out(&mut self, entry: &Entry) {
        (self.bytes, self.bytes_held) = (self.bytes - entry.bytes, self.bytes_held - entry.bytes_held());
    }

    /// The entries from `position` on.
    pub fn from(&self, position: u64) -> impl Iterator<Item = &Entry> {
        self.list.range(self.index_of(position)..)
    }

    fn index_of(&self, position: u64) -> usize {
        self.list.partition_point(|entry| entry.number < position)
    }

    /// The offset of the first row from `position` on.
    pub fn offset_of(&self, position: u64) -> u64 {
        self.from(position).next().map_or(self.end_offset, |entry| entry.offset)
    }

    /// The entries that have a row at or after `offset`.
    fn reaching(&self, offset: u64) -> impl Iterator<Item = &Entry> {
        self.list.range(self.list.partition_point(|entry| entry.offsets().end <= offset)..)
    }

    /// An entry's rows, from memory or from the archive.
    pub fn read(&self, entry: &Entry) -> Result<Delta> {
        entry.held.clone().map_or_else(|| self.archived(entry.offsets())?.read(), Ok)
    }

    fn archived(&self, offsets: Range<u64>) -> Result<Rows> {
        let archive = self.archive.clone().ok_or_else(|| Error::internal("rows have left memory for nowhere"))?;
        Ok(Rows::Archived(archive, offsets))
    }

    /// The rows of those entries that have left memory and are `wanted`.
    pub fn archived_where(&self, is_wanted: impl Fn(&Entry) -> bool) -> Result<Vec<Rows>> {
        let mut pieces: Vec<(Range<u64>, usize)> = Vec::new();
        for entry in self.list.iter().take_while(|entry| entry.held.is_none()).filter(|entry| is_wanted(entry)) {
            match pieces.last_mut() {
                Some((offsets, bytes))
                    if offsets.end == entry.offset
                        && *bytes < PIECE_BYTES
                        && entry.offsets().end - offsets.start <= BATCH_ROWS as u64 =>
                {
                    (offsets.end, *bytes) = (entry.offsets().end, *bytes + entry.bytes);
                }
                _ => pieces.push((entry.offsets(), entry.bytes)),
            }
        }
        pieces.into_iter().map(|(offsets, _)| self.archived(offsets)).collect()
    }

    /// The first few megabytes of the rows at `offsets`.
    pub fn first_rows(&self, Range { start, end }: Range<u64>) -> Result<Vec<Rows>> {
        let (mut parts, mut room) = (Vec::new(), PIECE_BYTES);
        for entry in self.reaching(start).take_while(|entry| entry.offset.max(start) < end) {
            let (from, row_bytes) = (start.max(entry.offset), entry.bytes / entry.rows + 1);
            let wanted = (end.min(entry.offsets().end) - from) as usize;
            let count = wanted.min(room / row_bytes + 1);
            parts.push(match &entry.held {
                Some(rows) => Rows::Held(rows.slice((from - entry.offset) as usize, count)),
                None => self.archived(from..from + count as u64)?,
            });
            let Some(left) = room.checked_sub(wanted * row_bytes) else { break };
            room = left;
        }
        Ok(parts)
    }

    /// The rows at `offsets`, which rise.
    pub fn rows_at(&self, mut offsets: &[u64]) -> Result<Vec<Delta>> {
        let mut parts = Vec::new();
        while let Some(&first) = offsets.first() {
            let entry = self.reaching(first).next().filter(|entry| entry.offset <= first);
            let entry = entry.ok_or_else(|| Error::internal("a row of a window is no longer kept"))?;
            let (own, rest) = offsets.split_at(offsets.partition_point(|&offset| offset < entry.offsets().end));
            parts.push(self.read(entry)?.take(&own.iter().map(|offset| (offset - entry.offset) as u32).collect())?);
            offsets = rest;
        }
        Ok(parts)
    }

    pub fn last_mut(&mut self) -> Option<&mut Entry> {
        self.list.back_mut()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn bytes_from(&self, position: u64) -> usize {
        self.from(position).map(|entry| entry.bytes).sum()
    }

    /// Drops entries from the front while they are `unwanted`.
    pub fn drop_while(&mut self, mut unwanted: impl FnMut(&Entry) -> bool) {
        while let Some(entry) = self.list.pop_front_if(|entry| unwanted(entry)) {
            self.count_out(&entry);
            self.removed.extend(entry.ids);
        }
    }

    /// Notes that `table` has the rows before `end_offset`, and frees the oldest of them until `most_held` bytes remain.
    pub fn archive(&mut self, table: Option<SavedTable>, schema: &SchemaRef, end_offset: u64, most_held: usize) {
        let earlier = self.archive.take();
        let Some(table) = table else { return };
        self.release(end_offset, most_held);
        if self.list.front().is_some_and(|entry| entry.held.is_none()) {
            self.archive = Some(Arc::new(Archive::new(table, schema.clone(), end_offset, earlier.as_deref())));
        }
    }

    pub fn release(&mut self, end_offset: u64, most_held: usize) {
        let first_held = self.list.partition_point(|entry| entry.held.is_none());
        for entry in self.list.range_mut(first_held..) {
            if self.bytes_held <= most_held || entry.offsets().end > end_offset {
                break;
            }
            (entry.held, self.bytes_held) = (None, self.bytes_held - entry.bytes);
        }
    }

    /// Joins small entries before `position` whose times lie within `spread` of each other.
    pub fn join_before(&mut self, position: u64, spread: Time) -> Result<()> {
        while position.min(self.end).saturating_sub(self.joined) >= JOINED_ENTRIES as u64 {
            let start = self.index_of(self.joined);
            let Some(first) = self.list.get(start).filter(|first| first.number < position) else { break };
            let fits = |entry: &&Entry| {
                entry.number < position
                    && entry.rows < SMALL_ROWS
                    && entry.ids.is_empty() == first.ids.is_empty()
                    && entry.held.is_some() == first.held.is_some()
                    && entry.newest.saturating_sub(first.newest).saturating_abs() <= spread
            };
            let count = self.list.range(start..).take(JOINED_ENTRIES).take_while(fits).count();
            if count < 2 {
                self.joined = first.number + 1;
                continue;
            }
            let joined = joined(&self.list.range(start..start + count).collect::<Vec<_>>())?;
            self.list.drain(start..start + count).collect::<Vec<_>>().iter().for_each(|entry| self.count_out(entry));
            self.joined = joined.number + 1;
            self.insert(start, joined);
        }
        Ok(())
    }
}

/// Neighbours, all in memory or none, as one entry.
fn joined(run: &[&Entry]) -> Result<Entry> {
    let held: Option<Vec<Delta>> = run.iter().map(|entry| entry.held.clone()).collect();
    let held = held.map(|parts| Delta::concat(&parts)).transpose()?;
    let mut ids: Vec<_> = run.iter().flat_map(|entry| entry.ids.clone()).collect();
    ids.dedup_by(|next, before| (before.end == next.start).then(|| before.end = next.end).is_some());
    Ok(Entry {
        offset: run[0].offset,
        newest: run.iter().map(|entry| entry.newest).max().unwrap_or(START),
        last_window: run.iter().filter_map(|entry| entry.last_window).max(),
        rows: run.iter().map(|entry| entry.rows).sum(),
        bytes: held.as_ref().map_or_else(|| run.iter().map(|entry| entry.bytes).sum(), bytes_of),
        held,
        ids,
        ..run[run.len() - 1].clone()
    })
}
