//! `debounce` without a TTL, which stands in for its timers and is tested against them.
//!
//! Rows come in order of time and all wait equally long, so they leave in the order that they came. They stay in their
//! batches, and a row only tells the one before it in its key when it was followed.

use std::collections::VecDeque;
use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, UInt32Array};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::{filter, filter_record_batch, interleave, is_not_null};
use arrow::datatypes::{SchemaRef, UInt32Type};

use super::saving::{HELD_ARRIVAL, HELD_TIME, TIMER, misfit, table_of};
use super::{CallSpec, slots_of};
use crate::delta::{BATCH_ROWS, Delta, batch_of, compacted};
use crate::error::Result;
use crate::operators::{Advance, Operator, Output, Size};
use crate::state::{KeyTable, Restored, Saver, prefetch};
use crate::time::{END, Time, Unit, ticks, timestamps};

/// When a key's latest row was followed.
const NEVER: i64 = i64::MAX;
/// The position of the latest row of a key that has had none.
const NOWHERE: i64 = -1;
/// So many needless rows or keys are never worth a pass over the others.
const SLACK: usize = 64;

/// The columns of a [`Part`]. The passed ones come last.
const SLOT: usize = 0;
const NUMBER: usize = 1;
const TIME: usize = 2;
const PASSED: usize = 3;

/// Waiting rows. Never empty.
struct Part {
    columns: Vec<ArrayRef>,
    /// The position of its first row.
    start: i64,
    bytes: usize,
}

impl Part {
    fn words(&self, column: usize) -> ScalarBuffer<i64> {
        ticks(&self.columns[column])
    }
}

pub struct Silences {
    spec: CallSpec,
    schema: SchemaRef,
    time: usize,
    unit: Unit,
    silence: i64,
    /// A key whose rows have all left stays for a while, since it is likely to come back.
    keys: KeyTable,
    /// The position of each key's latest row.
    latest: Vec<i64>,
    parts: VecDeque<Part>,
    part_bytes: usize,
    /// For each waiting row, the time of its key's next.
    followed: VecDeque<i64>,
    /// The position of the first waiting row.
    front: i64,
    /// How many waiting rows are their key's latest.
    held: usize,
    next_number: i64,
    /// Restoring has added rows out of order.
    shuffled: bool,
}

impl Silences {
    pub fn new(spec: &CallSpec, time: usize, silence: i64, schema: SchemaRef) -> Result<Self> {
        Ok(Self {
            spec: spec.clone(),
            schema,
            time,
            unit: Unit::of(spec.input.field(time).data_type()),
            silence,
            keys: KeyTable::new(spec.types(&spec.keys))?,
            latest: Vec::new(),
            parts: VecDeque::new(),
            part_bytes: 0,
            followed: VecDeque::new(),
            front: 0,
            held: 0,
            next_number: 0,
            shuffled: false,
        })
    }

    fn end(&self) -> i64 {
        self.front + self.followed.len() as i64
    }

    fn push(&mut self, columns: Vec<ArrayRef>) {
        let (start, rows) = (self.end(), columns[SLOT].len());
        self.followed.resize(self.followed.len() + rows, NEVER);
        self.latest.resize(self.keys.slots.end(), NOWHERE);
        self.parts.push_back(Part { columns, start, bytes: 0 });
    }

    /// Lets go of the larger batches that the newest rows were cut from, and counts what is left.
    fn settle_newest(&mut self) -> Result<()> {
        if let Some(part) = self.parts.back_mut() {
            part.columns = part.columns.iter().map(compacted).collect::<Result<_>>()?;
            part.bytes = part.columns.iter().map(Array::get_array_memory_size).sum();
            self.part_bytes += part.bytes;
        }
        Ok(())
    }

    /// Makes the newest rows, whose slots and times these are, their keys' latest.
    fn follow(&mut self, slots: &[u32], times: &[i64]) {
        let (front, first, mut woken) = (self.front, self.end() - slots.len() as i64, 0);
        for (row, (&slot, &time)) in slots.iter().zip(times).enumerate() {
            prefetch(&self.latest, slots.get(row + 16).map_or(0, |&later| later as usize));
            let own = first + row as i64;
            let before = std::mem::replace(&mut self.latest[slot as usize], own);
            let waits = before >= front;
            let told = select_unpredictable(waits, before, own) - front;
            self.followed[told as usize] = select_unpredictable(waits, time.min(NEVER - 1), NEVER);
            woken += usize::from(!waits);
        }
        self.held += woken;
    }

    /// Takes from the first part the rows whose silence ended before `bound`, and says whether the next part's turn
    /// has come.
    fn release(&mut self, bound: i64, output: &mut Output) -> Result<bool> {
        let Some(part) = self.parts.front_mut() else { return Ok(false) };
        let (times, ends) = (part.words(TIME), |time: i64| time.saturating_add(self.silence));
        let due = times.partition_point(|&time| ends(time) < bound || bound == i64::MAX);
        let rows = due + self.followed.range(due..times.len()).take_while(|&&next| next != NEVER).count();
        if rows == 0 {
            return Ok(false);
        }
        let followed: Vec<i64> = self.followed.drain(..rows).collect();
        let keep = BooleanBuffer::collect_bool(rows, |row| ends(times[row]).min(NEVER - 1) < followed[row]);
        let passed = part.columns[PASSED..].iter().map(|column| column.slice(0, rows)).collect();
        output.push(filter_record_batch(&batch_of(&self.schema, passed, rows)?, &BooleanArray::new(keep, None))?);
        self.held -= followed.iter().filter(|&&next| next == NEVER).count();
        self.front += rows as i64;
        if rows < times.len() {
            part.columns.iter_mut().for_each(|column| *column = column.slice(rows, times.len() - rows));
            part.start = self.front;
            return Ok(false);
        }
        self.part_bytes -= part.bytes;
        self.parts.pop_front();
        Ok(true)
    }

    /// The columns of the waiting rows at `positions`.
    fn gather(&self, positions: &[i64]) -> Result<Vec<ArrayRef>> {
        let starts: Vec<i64> = self.parts.iter().map(|part| part.start).collect();
        let place = |&position: &i64| {
            let part = starts.partition_point(|&start| start <= position) - 1;
            (part, (position - starts[part]) as usize)
        };
        let places: Vec<_> = positions.iter().map(place).collect();
        let column = |index: usize| {
            Ok(interleave(&self.parts.iter().map(|part| part.columns[index].as_ref()).collect::<Vec<_>>(), &places)?)
        };
        (0..PASSED + self.spec.passed.len()).map(column).collect()
    }

    /// Keeps only the rows at `positions`, in that order. Each is its key's latest.
    fn keep_only(&mut self, positions: &[i64]) -> Result<()> {
        let parts = positions.chunks(BATCH_ROWS).map(|some| self.gather(some)).collect::<Result<Vec<_>>>()?;
        (self.front, self.part_bytes) = (self.end(), 0);
        self.parts.clear();
        self.followed.clear();
        for columns in parts {
            let (slots, start) = (columns[SLOT].as_primitive::<UInt32Type>().values().clone(), self.end());
            self.push(columns);
            self.settle_newest()?;
            slots.iter().zip(start..).for_each(|(&slot, position)| self.latest[slot as usize] = position);
        }
        Ok(())
    }

    fn arrange_restored(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.shuffled) {
            return Ok(());
        }
        let numbers = self.parts.iter().flat_map(|part| part.words(NUMBER).to_vec());
        let mut numbered: Vec<(i64, i64)> = numbers.zip(self.front..).collect();
        numbered.sort_unstable();
        self.keep_only(&numbered.into_iter().map(|(_, position)| position).collect::<Vec<_>>())
    }

    fn forget_silent_keys(&mut self) {
        if self.keys.len() > self.held {
            let silent = self.keys.slots.iter().filter(|&slot| self.latest[slot as usize] < self.front);
            let silent: Vec<u32> = silent.collect();
            self.keys.remove_all(&silent);
        }
    }
}

impl Operator for Silences {
    fn step(&mut self, _: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        if delta.is_empty() {
            return Ok(None);
        }
        self.arrange_restored()?;
        let slots = UInt32Array::from(slots_of(&mut self.keys, &delta.columns(&self.spec.keys), delta.len())?);
        let numbers = Int64Array::from_iter_values(self.next_number..self.next_number + delta.len() as i64);
        self.next_number += delta.len() as i64;
        let time = delta.batch.column(self.time);
        let (own, times): ([ArrayRef; PASSED], _) =
            ([Arc::new(slots.clone()), Arc::new(numbers), time.clone()], ticks(time));
        self.push(own.into_iter().chain(delta.columns(&self.spec.passed)).collect());
        self.follow(slots.values(), &times);
        while self.release(times[times.len() - 1].min(i64::MAX - 1), output)? {}

        let (rows, parts) = (self.followed.len(), self.parts.len());
        if rows > 3 * self.held + SLACK || parts > rows / SLACK + SLACK {
            let held = self.followed.iter().zip(self.front..).filter(|(next, _)| **next == NEVER);
            self.keep_only(&held.map(|(_, position)| position).collect::<Vec<_>>())?;
        } else {
            self.settle_newest()?;
        }
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let Some(&watermark) = watermarks.first() else { return Ok(Advance::DONE) };
        self.arrange_restored()?;
        while self.release(self.unit.ceil(watermark), output)? {
            if output.is_full() {
                return Ok(Advance::More);
            }
        }
        if self.keys.len() > 3 * self.held + self.keys.slots.end() / SLACK + SLACK {
            self.forget_silent_keys();
        }
        Ok(Advance::Done { held: self.parts.front().map_or(END, |part| self.unit.time(part.words(TIME)[0])) })
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.arrange_restored()?;
        self.forget_silent_keys();
        for piece in saver.pieces(&table_of(1), &mut self.keys.slots)? {
            let rows = self.gather(&piece.slots.iter().map(|&slot| self.latest[slot as usize]).collect::<Vec<_>>())?;
            let ends: Vec<i64> = ticks(&rows[TIME]).iter().map(|time| time.saturating_add(self.silence)).collect();
            let timers = [
                (TIMER.to_string(), timestamps(rows[TIME].data_type(), ends, None)),
                (HELD_ARRIVAL.to_string(), rows[NUMBER].clone()),
                (HELD_TIME.to_string(), rows[TIME].clone()),
            ];
            let keys = self.spec.names(&self.spec.keys).zip(self.keys.read(&piece.slots)?);
            saver.write(piece, keys.chain(timers).chain(self.spec.held_names().zip(rows[PASSED..].to_vec())))?;
        }
        Ok(())
    }

    fn restore(&mut self, table: &str, Restored { columns, ids }: Restored) -> Result<()> {
        let (keys, timer, rest) = match columns.split_at_checked(self.spec.keys.len()) {
            Some((keys, [timer, rest @ ..])) if table == table_of(1) && rest.len() == 2 + self.spec.passed.len() => {
                (keys, timer, rest)
            }
            _ => return Err(misfit(table, &self.spec.call)),
        };
        let slots = self.keys.intern(keys, ids.len())?.slots;
        self.keys.slots.adopt(&slots, &ids);
        self.latest.resize(self.keys.slots.end(), NOWHERE);
        let (slots, holds): (ArrayRef, _) = (Arc::new(UInt32Array::from(slots)), is_not_null(timer)?);
        let rows = [&slots].into_iter().chain(rest).map(|column| filter(column, &holds));
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        if let Some(last) = ticks(&rows[NUMBER]).iter().max() {
            (self.next_number, self.shuffled) = (self.next_number.max(last + 1), true);
            self.held += holds.true_count();
            self.push(rows);
            self.settle_newest()?;
        }
        Ok(())
    }

    fn size(&self) -> Size {
        let bytes = self.keys.bytes() + self.part_bytes + 8 * (self.latest.capacity() + self.followed.capacity());
        Size { keys: self.held, rows: self.held, bytes }
    }
}
