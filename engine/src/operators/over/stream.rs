//! Window functions over rows in event-time order. A row comes out once its frames are complete, and is kept for as
//! long as a later frame can reach it.

use std::collections::VecDeque;

use super::Windowing;
use super::call::{Function, Widening};
use super::frame::{Edge, Frame, Part, Span};
use super::kernel::{Kernel, Run};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::operators::held::Held;
use crate::operators::kept::{Kept, Keys, restored_integers, saved_integers};
use crate::operators::touched::Touched;
use crate::operators::{Advance, Operator, Output, Size};
use crate::state::{Restored, Saver, SortKey, Timers, entry, prefetch};
use crate::time::{END, Time, Unit, ticks};

const ROWS: &str = "rows";
const PARTITIONS: &str = "partitions";

#[derive(Default)]
struct Partition {
    slots: VecDeque<u32>,
    /// The positions of the first row kept, and of the first not yet emitted.
    base: i64,
    next: i64,
    /// The time of that row, as listed among the waiting.
    waits: Option<i64>,
    /// The earliest timer that is set.
    alarm: Option<i64>,
}

struct Call {
    frame: Frame,
    kernel: Box<dyn Kernel>,
    /// By key, the frame of the last row emitted.
    spans: Vec<Span>,
}

/// How far the frames reach, at most.
#[derive(Default)]
struct Reach {
    rows_ahead: i64,
    ticks_ahead: Option<i64>,
    rows_back: i64,
    /// Relative to a row's time, so at most zero.
    ticks_back: Option<i64>,
    /// A partition matters even when it has no rows left.
    forever: bool,
}

impl Reach {
    fn extend(&mut self, frame: Frame) {
        let ticks = |edge: Edge| match edge {
            Edge::Peers => Some(0),
            Edge::Time(ticks) => Some(ticks),
            _ => None,
        };
        self.ticks_ahead = self.ticks_ahead.max(ticks(frame.end).filter(|&ticks| ticks >= 0));
        self.ticks_back = self.ticks_back.into_iter().chain(ticks(frame.start).map(|ticks| ticks.min(0))).min();
        if let Edge::Rows(rows) = frame.end {
            self.rows_ahead = self.rows_ahead.max(rows);
        }
        if let Edge::Rows(rows) = frame.start {
            self.rows_back = self.rows_back.max(rows.saturating_neg());
        }
        self.forever |= frame.start == Edge::Unbounded;
    }
}

pub struct Over {
    windowing: Windowing,
    widening: Widening,
    /// Over the store's columns.
    order: Vec<SortKey>,
    unit: Unit,
    calls: Vec<Call>,
    reach: Reach,
    keys: Keys,
    kept: Kept,
    /// By slot.
    positions: Vec<i64>,
    /// By key.
    partitions: Vec<Partition>,
    touched: Touched,
    /// How many rows have come since the touched keys were last all looked at.
    unseen: usize,
    /// By key, the time of the first row not yet emitted.
    waiting: Held,
    alarms: Timers,
    /// The keys whose restored rows have yet to be put in order.
    restored: Touched,
}

impl Over {
    pub fn new(windowing: &Windowing) -> Result<Self> {
        let unfit = || Error::internal("these window functions cannot follow a stream");
        let time = windowing.input.field(windowing.order.first().ok_or_else(unfit)?.column);
        let widening = Widening::new(windowing);
        let kept = widening.kept(windowing, std::iter::empty())?;
        let (mut calls, mut reach) = (Vec::new(), Reach::default());
        for (index, call) in windowing.calls.iter().enumerate() {
            let frame = call.frame.filter(|_| call.streams()).ok_or_else(unfit)?;
            reach.extend(frame);
            reach.forever |= matches!(call.function, Function::Numbering { .. });
            calls.push(Call { frame, kernel: widening.kernel(index, call, &kept)?, spans: Vec::new() });
        }
        Ok(Self {
            order: kept.order(&windowing.order),
            unit: Unit::of(time.data_type()),
            keys: Keys::new(&windowing.input, &windowing.partition)?,
            windowing: windowing.clone(),
            widening,
            calls,
            reach,
            kept,
            positions: Vec::new(),
            partitions: Vec::new(),
            touched: Touched::default(),
            unseen: 0,
            waiting: Held::default(),
            alarms: Timers::default(),
            restored: Touched::default(),
        })
    }

    fn begin(&mut self, fresh: impl Iterator<Item = u32>) {
        for key in fresh {
            let partition = entry(&mut self.partitions, key);
            *partition = Partition { slots: std::mem::take(&mut partition.slots), ..Partition::default() };
            for call in &mut self.calls {
                *entry(&mut call.spans, key) = Span::default();
                call.kernel.reset(key);
            }
            if self.reach.forever {
                self.keys.retain(key);
            }
        }
    }

    fn order_restored(&mut self) {
        while let Some(key) = self.restored.pop() {
            let slots = self.partitions[key as usize].slots.make_contiguous();
            slots.sort_unstable_by_key(|&slot| self.positions[slot as usize]);
            self.touched.insert(key);
        }
    }

    /// Emits what it can of the touched keys, given that all rows before `complete` have come. False: the output is
    /// full.
    fn flush(&mut self, complete: i64, output: &mut Output) -> Result<bool> {
        let (mut emitted, mut leaving, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        if std::mem::take(&mut self.unseen) > 0 {
            self.touched.sort_if_many();
        }
        while !self.touched.is_empty() && !output.is_full() {
            while let Some(key) = (emitted.len() < BATCH_ROWS).then(|| self.touched.pop()).flatten() {
                self.look_ahead();
                self.evaluate(key, complete, &mut emitted, &mut spans)?;
                self.trim(key, complete, &mut leaving)?;
                self.schedule(key, complete);
            }
            let values = self.calls.iter_mut().map(|call| call.kernel.finish(self.kept.store()));
            output.push(self.windowing.rows(&self.kept, &emitted, values.collect::<Result<_>>()?)?);
            emitted.clear();
            self.kept.remove_all(&leaving, &mut self.keys);
            leaving.clear();
        }
        Ok(self.touched.is_empty())
    }

    /// Fetches what the next keys need in three stages, each of which tells where the next is.
    #[inline]
    fn look_ahead(&self) {
        let (Some(near), Some(middle), Some(far)) =
            (self.touched.ahead(4), self.touched.ahead(8), self.touched.ahead(16))
        else {
            return;
        };
        prefetch(&self.partitions, far as usize);
        prefetch(&self.partitions, far as usize + 1);
        self.waiting.prefetch(far);
        for call in &self.calls {
            prefetch(&call.spans, far as usize);
            call.kernel.prefetch(far);
        }
        prefetch(self.partitions[middle as usize].slots.as_slices().0, 0);
        let (older, newer) = self.partitions[near as usize].slots.as_slices();
        for slots in [older, newer].map(|slots| &slots[..slots.len().min(8)]) {
            self.kept.store().columns.iter().for_each(|column| column.prefetch(slots));
            self.calls.iter().for_each(|call| call.kernel.prefetch_rows(slots));
        }
    }

    /// Evaluates the rows of `key` whose frames are complete, as far as there is room in `emitted`.
    fn evaluate(&mut self, key: u32, complete: i64, emitted: &mut Vec<u32>, spans: &mut Vec<Span>) -> Result<()> {
        let Partition { slots, base, next, .. } = &mut self.partitions[key as usize];
        let part = Part { key, store: self.kept.store(), slots, base: *base };
        let mut ready = part.end();
        if complete < i64::MAX {
            ready = ready.saturating_sub(self.reach.rows_ahead);
        }
        let room = *next + (BATCH_ROWS - emitted.len()) as i64;
        if let (Some(ahead), true) = (self.reach.ticks_ahead, complete < i64::MAX) {
            let is_open = |&position: &i64| part.time(&self.order, position).saturating_add(ahead) >= complete;
            ready = (*next..ready.min(room + 1)).find(is_open).unwrap_or(ready);
        }
        if ready > room {
            self.touched.insert(key);
        }
        let rows = *next..ready.min(room);
        if rows.is_empty() {
            return Ok(());
        }
        for call in &mut self.calls {
            let last = &mut call.spans[key as usize];
            let reached = last.to;
            spans.clear();
            spans.extend(rows.clone().map(|position| {
                *last = call.frame.span(&part, &self.order, position, *last);
                *last
            }));
            call.kernel.evaluate(&Run { part, first: rows.start, spans, reached })?;
        }
        *next = rows.end;
        emitted.extend(rows.map(|position| part.slot(position)));
        self.keys.table.slots.touch(key);
        Ok(())
    }

    /// Lets go of the rows of `key` that no frame will reach again.
    fn trim(&mut self, key: u32, complete: i64, leaving: &mut Vec<u32>) -> Result<()> {
        let Partition { slots, base, next, .. } = &mut self.partitions[key as usize];
        let part = Part { key, store: self.kept.store(), slots, base: *base };
        let running = self.calls.iter().filter(|call| call.frame.start == Edge::Unbounded);
        let mut keep = running.map(|call| call.spans[key as usize].to).fold(*next - self.reach.rows_back, i64::min);
        if let Some(back) = self.reach.ticks_back {
            let earliest = if *next < part.end() { part.time(&self.order, *next) } else { complete };
            let first = if earliest == i64::MAX { earliest } else { earliest.saturating_add(back) };
            keep = (*base..keep).find(|&position| part.time(&self.order, position) >= first).unwrap_or(keep);
        }
        if keep > *base {
            self.calls.iter_mut().try_for_each(|call| call.kernel.forget(&part, keep))?;
            leaving.extend(slots.drain(..(keep - *base) as usize));
            if slots.capacity() > 4 * slots.len() + 16 {
                slots.shrink_to(2 * slots.len());
            }
            *base = keep;
            self.keys.table.slots.touch(key);
        }
        Ok(())
    }

    /// Notes what `key` holds back, and when time alone will next change something for it.
    fn schedule(&mut self, key: u32, complete: i64) {
        let Partition { slots, base, next, waits, alarm } = &mut self.partitions[key as usize];
        let part = Part { key, store: self.kept.store(), slots, base: *base };
        let first_waiting = (*next < part.end()).then(|| part.time(&self.order, *next));
        if *waits != first_waiting {
            match first_waiting {
                Some(time) => self.waiting.set(key, time),
                None => self.waiting.unset(key),
            }
            *waits = first_waiting;
        }
        let wanted = match first_waiting {
            Some(time) => self.reach.ticks_ahead.map(|ahead| time.saturating_add(ahead)),
            None if slots.is_empty() => None,
            None => self.reach.ticks_back.map(|back| part.time(&self.order, part.end() - 1).saturating_sub(back)),
        };
        let is_new = |&time: &i64| time >= complete && complete < i64::MAX && alarm.is_none_or(|set| time < set);
        if let Some(time) = wanted.filter(is_new) {
            *alarm = Some(time);
            self.alarms.set(time, key);
        }
    }
}

impl Operator for Over {
    fn step(&mut self, _: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        self.order_restored();
        let times = ticks(delta.batch.column(self.windowing.order[0].column));
        // A step may release a great many rows, which need not all be kept at once. A look at a key should find a few.
        if let (Some(&first), true) = (times.first(), self.unseen >= BATCH_ROWS.max(3 * self.keys.table.len())) {
            self.flush(first, output)?;
        }
        let interned = self.keys.intern(&delta.columns(&self.windowing.partition), delta.len())?;
        self.begin(interned.fresh_slots());
        let (batch, rows) = (self.widening.widen(&delta.batch)?, (0..delta.len() as u32).collect::<Vec<_>>());
        let slots = self.kept.insert(&batch, &rows, &interned.slots, &mut self.keys)?;
        self.positions.resize(self.kept.end(), 0);
        for (row, (slot, &key)) in slots.into_iter().zip(&interned.slots).enumerate() {
            if let Some(&later) = interned.slots.get(row + 24) {
                prefetch(&self.partitions, later as usize);
                prefetch(self.partitions[interned.slots[row + 12] as usize].slots.as_slices().0, 0);
            }
            let partition = &mut self.partitions[key as usize];
            self.positions[slot as usize] = partition.base + partition.slots.len() as i64;
            partition.slots.push_back(slot);
            self.touched.insert(key);
        }
        self.unseen += delta.len();
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        self.order_restored();
        let complete = self.unit.ceil(watermarks[0]);
        for (time, key) in self.alarms.due(complete, usize::MAX) {
            if self.partitions[key as usize].alarm.take_if(|set| *set == time).is_some() {
                self.touched.insert(key);
            }
        }
        if watermarks[0] == END && self.touched.is_empty() {
            let waiting = self.keys.table.slots.iter().filter(|&key| self.partitions[key as usize].waits.is_some());
            waiting.for_each(|key| self.touched.insert(key));
        }
        if !self.flush(complete, output)? {
            return Ok(Advance::More);
        }
        let held = self.waiting.earliest(&self.keys.table.slots);
        if watermarks[0] == END && held.is_some() {
            return Ok(Advance::More);
        }
        for key in self.keys.sweep() {
            self.partitions[key as usize].alarm = None;
            self.calls.iter_mut().for_each(|call| call.kernel.reset(key));
        }
        Ok(Advance::Done { held: held.map_or(END, |time| self.unit.time(time)) })
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(PARTITIONS, &mut self.keys.table.slots)? {
            let keys = &piece.slots;
            let mut columns = self.keys.saved(keys)?;
            columns.push(saved_integers("_first_kept", keys, |key| self.partitions[key].base));
            columns.push(saved_integers("_emitted", keys, |key| self.partitions[key].next));
            for call in &mut self.calls {
                columns.push(saved_integers("_reached", keys, |key| call.spans[key].to));
                columns.extend(call.kernel.save(keys)?);
            }
            saver.write(piece, columns)?;
        }
        let positions = |slots: &[u32]| Ok(vec![saved_integers("_position", slots, |slot| self.positions[slot])]);
        self.kept.save(ROWS, &self.keys, saver, positions)
    }

    fn restore(&mut self, table: &str, mut rows: Restored) -> Result<()> {
        let interned = self.keys.restore(&mut rows)?;
        self.begin(interned.fresh_slots());
        let keys = &interned.slots;
        if table == ROWS {
            let slots = self.kept.restore(&mut rows, keys, &mut self.keys)?;
            for ((&slot, &key), &position) in slots.iter().zip(keys).zip(&restored_integers(&mut rows)?) {
                *entry(&mut self.positions, slot) = position;
                self.partitions[key as usize].slots.push_back(slot);
                self.restored.insert(key);
            }
            return Ok(());
        }
        self.keys.table.slots.adopt(keys, &rows.ids);
        let (bases, nexts) = (restored_integers(&mut rows)?, restored_integers(&mut rows)?);
        for (row, &key) in keys.iter().enumerate() {
            let partition = &mut self.partitions[key as usize];
            (partition.base, partition.next) = (bases[row], nexts[row]);
        }
        for call in &mut self.calls {
            keys.iter().zip(&restored_integers(&mut rows)?).for_each(|(&key, &to)| call.spans[key as usize].to = to);
            call.kernel.restore(keys, &mut rows)?;
        }
        Ok(())
    }

    fn size(&self) -> Size {
        let calls = self.calls.iter().map(|call| call.kernel.bytes() + size_of::<Span>() * call.spans.capacity());
        let rows = self.kept.bytes() + 8 * self.positions.capacity() + 6 * self.kept.len();
        let keys = self.keys.bytes() + (size_of::<Partition>() + 16) * self.partitions.capacity();
        let bytes = calls.sum::<usize>() + rows + keys + self.alarms.bytes() + self.waiting.bytes();
        Size { keys: self.keys.table.len(), rows: self.kept.len(), bytes }
    }
}
