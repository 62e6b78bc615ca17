//! A feed's changes in order: all rows of a log, and those changes of a table that some job may still need.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, new_null_array};
use arrow::compute::partition;
use arrow::datatypes::{DataType, Int64Type, SchemaRef, TimeUnit};

use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::state::{Purpose, Restored, Saver};
use crate::time::{END, START, Time, Unit};

/// Small entries that every job has passed are joined, this many at a time, since each batch has its overhead.
const JOINED_ENTRIES: usize = 64;
const SMALL_ROWS: usize = 1024;

#[derive(Debug, Clone)]
pub struct Entry {
    /// A reader's position is the number of the next entry that it wants.
    pub number: u64,
    pub commit: u64,
    /// How many rows all earlier entries had. Unlike a number, an offset stays exact when entries are joined.
    pub offset: u64,
    pub delta: Delta,
    /// What holds for all later entries.
    pub bounds: Arc<[Time]>,
    /// The time by which retention judges it.
    pub newest: Time,
    /// The ids of its rows in the snapshot; none if it is not there.
    ids: Vec<Range<u64>>,
}

impl Entry {
    fn end_offset(&self) -> u64 {
        self.offset + self.delta.len() as u64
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
    bytes: usize,
}

fn bytes_of(delta: &Delta) -> usize {
    delta.batch.get_array_memory_size() + delta.watermarks.as_ref().map_or(0, |marks| marks.get_array_memory_size())
}

/// Bounds are saved in whole microseconds, rounded down, which keeps them true.
fn saved_unit() -> Unit {
    Unit::of(&DataType::Timestamp(TimeUnit::Microsecond, None))
}

impl Entries {
    pub fn starting_at(end: u64) -> Self {
        Self { end, ..Self::default() }
    }

    pub fn push(&mut self, commit: u64, delta: Delta, bounds: Arc<[Time]>, newest: Time) {
        self.bytes += bytes_of(&delta);
        let offset = self.end_offset;
        self.end_offset += delta.len() as u64;
        self.list.push_back(Entry { number: self.end, commit, offset, delta, bounds, newest, ids: Vec::new() });
        self.end += 1;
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
        self.list.range(self.list.partition_point(|entry| entry.end_offset() <= offset)..)
    }

    /// The rows that are kept of those at `offsets`.
    pub fn rows_within(&self, offsets: Range<u64>) -> impl Iterator<Item = Delta> {
        let Range { start, end } = offsets;
        self.reaching(start).take_while(move |entry| entry.offset.max(start) < end).map(move |entry| {
            let (from, to) = (start.max(entry.offset), end.min(entry.end_offset()));
            entry.delta.slice((from - entry.offset) as usize, (to - from) as usize)
        })
    }

    /// The rows at `offsets`, which rise.
    pub fn rows_at(&self, mut offsets: &[u64]) -> Result<Vec<Delta>> {
        let mut parts = Vec::new();
        while let Some(&first) = offsets.first() {
            let entry = self.reaching(first).next().filter(|entry| entry.offset <= first);
            let entry = entry.ok_or_else(|| Error::internal("a row of a window is no longer kept"))?;
            let (own, rest) = offsets.split_at(offsets.partition_point(|&offset| offset < entry.end_offset()));
            parts.push(entry.delta.take(&own.iter().map(|offset| (offset - entry.offset) as u32).collect())?);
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
        self.from(position).map(|entry| bytes_of(&entry.delta)).sum()
    }

    /// Drops entries from the front while they are `unwanted`.
    pub fn drop_while(&mut self, mut unwanted: impl FnMut(&Entry) -> bool) {
        while let Some(entry) = self.list.pop_front_if(|entry| unwanted(entry)) {
            self.bytes -= bytes_of(&entry.delta);
            self.removed.extend(entry.ids);
        }
    }

    /// Joins small entries before `position` whose times lie within `spread` of each other.
    pub fn join_before(&mut self, position: u64, spread: Time) -> Result<()> {
        while position.min(self.end).saturating_sub(self.joined) >= JOINED_ENTRIES as u64 {
            let start = self.index_of(self.joined);
            let Some(first) = self.list.get(start).filter(|first| first.number < position) else { break };
            let fits = |entry: &&Entry| {
                entry.number < position
                    && entry.delta.len() < SMALL_ROWS
                    && entry.ids.is_empty() == first.ids.is_empty()
                    && entry.newest.saturating_sub(first.newest).saturating_abs() <= spread
            };
            let run: Vec<&Entry> = self.list.range(start..).take(JOINED_ENTRIES).take_while(fits).collect();
            let [_, .., last] = run[..] else {
                self.joined = first.number + 1;
                continue;
            };
            let joined = Entry {
                offset: first.offset,
                delta: Delta::concat(&run.iter().map(|entry| entry.delta.clone()).collect::<Vec<_>>())?,
                newest: run.iter().map(|entry| entry.newest).max().unwrap_or(START),
                ids: run.iter().flat_map(|entry| entry.ids.clone()).collect(),
                ..last.clone()
            };
            let freed: usize = self.list.drain(start..start + run.len()).map(|entry| bytes_of(&entry.delta)).sum();
            self.bytes = self.bytes + bytes_of(&joined.delta) - freed;
            self.joined = joined.number + 1;
            self.list.insert(start, joined);
        }
        Ok(())
    }

    /// Makes the snapshot hold just the entries from `position` on. `time_type` is that of the rows' watermarks.
    pub fn save(&mut self, table: &str, position: u64, time_type: &DataType, saver: &mut Saver<'_>) -> Result<()> {
        let Purpose::Snapshot(next_id) = saver.purpose else { return Ok(()) };
        let start = self.index_of(position);
        self.removed.extend(self.list.range_mut(..start).flat_map(|entry| std::mem::take(&mut entry.ids)));
        if !self.removed.is_empty() {
            saver.target.remove(table, self.removed.drain(..).flatten().collect())?;
        }
        let mut unsaved = self.list.range_mut(start..).filter(|entry| entry.ids.is_empty()).peekable();
        while unsaved.peek().is_some() {
            let (mut group, mut ids) = (Vec::<&Entry>::new(), Vec::new());
            while let Some(entry) = unsaved.next_if(|_| ids.len() < BATCH_ROWS) {
                let first = next_id.fetch_add(entry.delta.len() as u64, Ordering::Relaxed);
                let own = first..first + entry.delta.len() as u64;
                ids.extend(own.clone());
                entry.ids.push(own);
                group.push(entry);
            }
            saver.write_rows(table, saved_columns(&group, time_type)?, ids)?;
        }
        Ok(())
    }

    /// Takes saved rows back, in the order in which they were saved.
    pub fn restore(&mut self, schema: &SchemaRef, saved: Restored) -> Result<()> {
        let damaged = || Error::storage("a saved log does not have the columns of its definition");
        let (columns, rest) = saved.columns.split_at_checked(schema.fields().len()).ok_or_else(damaged)?;
        let [watermarks, rest @ ..] = rest else { return Err(damaged()) };
        let numbers: Option<Vec<_>> = rest.iter().map(|column| column.as_primitive_opt::<Int64Type>()).collect();
        let Some([weights, entries, commits, newest, bounds @ ..]) = numbers.as_deref() else { return Err(damaged()) };
        let mut all = Delta::weighted(batch_of(schema, columns.to_vec(), weights.len())?, weights.values().to_vec());
        all.watermarks = Some(watermarks.clone()).filter(|marks| marks.null_count() < marks.len());
        for rows in partition(&rest[1..2])?.ranges() {
            let time = |column: &&Int64Array| saved_unit().time(column.value(rows.start));
            let ids = saved.ids[rows.clone()].chunk_by(|&id, &next| next == id + 1);
            let entry = Entry {
                number: entries.value(rows.start) as u64,
                commit: commits.value(rows.start) as u64,
                offset: 0,
                delta: all.take(&(rows.start as u32..rows.end as u32).collect())?,
                bounds: bounds.iter().map(time).collect(),
                newest: time(newest),
                ids: ids.map(|run| run[0]..run[0] + run.len() as u64).collect(),
            };
            // An entry that spans batches comes back in parts, of which only the last may move time.
            let place = self.index_of(entry.number + 1);
            let before = place.checked_sub(1).map(|place| &mut self.list[place]);
            if let Some(part) = before.filter(|part| part.number == entry.number) {
                part.bounds = vec![START; part.bounds.len()].into();
            }
            self.bytes += bytes_of(&entry.delta);
            self.list.insert(place, entry);
        }
        Ok(())
    }

    /// Ends a restore. A snapshot without offsets gives zero for `end_offset`.
    pub fn end_at(&mut self, end: u64, end_offset: u64) {
        let rows: u64 = self.list.iter().map(|entry| entry.delta.len() as u64).sum();
        (self.end, self.end_offset) = (end, end_offset.saturating_sub(rows));
        for entry in &mut self.list {
            entry.offset = self.end_offset;
            self.end_offset = entry.end_offset();
        }
    }
}

fn saved_columns(group: &[&Entry], time_type: &DataType) -> Result<Vec<(String, ArrayRef)>> {
    let all = Delta::concat(&group.iter().map(|entry| entry.delta.clone()).collect::<Vec<_>>())?;
    let of_entry = |name: String, value: &dyn Fn(&Entry) -> i64| {
        let values = group.iter().flat_map(|entry| std::iter::repeat_n(value(entry), entry.delta.len()));
        (name, Arc::new(Int64Array::from_iter_values(values)) as ArrayRef)
    };
    let names = all.batch.schema_ref().fields().iter().map(|field| field.name().clone());
    let mut columns: Vec<_> = names.zip(all.batch.columns().iter().cloned()).collect();
    let watermarks = match &all.watermarks {
        Some(marks) => arrow::compute::cast(marks, time_type)?,
        None => new_null_array(time_type, all.len()),
    };
    columns.extend([
        ("_watermark".into(), watermarks),
        ("_weight".into(), Arc::new(Int64Array::from_iter_values((0..all.len()).map(|row| all.weight(row)))) as _),
        of_entry("_entry".into(), &|entry| entry.number as i64),
        of_entry("_commit".into(), &|entry| entry.commit as i64),
        of_entry("_newest_us".into(), &|entry| saved_unit().ceil(entry.newest)),
    ]);
    let bound = |index: usize| {
        of_entry(format!("_bound_{index}_us"), &|entry| match entry.bounds.get(index).copied().unwrap_or(START) {
            END => i64::MAX,
            time => saved_unit().floor(time).min(i64::MAX - 1),
        })
    };
    columns.extend((0..group[0].bounds.len()).map(bound));
    Ok(columns)
}
