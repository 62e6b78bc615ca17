//! The timers of an operator that sets them, and the rows that they hold.
//!
//! The operator fires a key's own timer before that key's next row. The others are fired here, after the batch, and
//! all output is then put in order of time. So it does not matter where a batch ends.

use std::collections::VecDeque;

use arrow::array::{Array, ArrayRef, Int64Array, RecordBatch, UInt64Array};
use arrow::compute::{interleave, take};
use arrow::datatypes::SchemaRef;
use tailrace_udfs::host::{FROM_TIMER, Instance, Output};
use tailrace_udfs::{Rows, Timer};

use super::CallSpec;
use crate::delta::batch_of;
use crate::error::{Error, Result};
use crate::state::{ABSENT, Column, Timers, prefetch};

/// How often a timer may repeat once the input has ended, and between two rows before that.
const MOST_ROUNDS_AT_END: usize = 10_000;
const MOST_ROUNDS: usize = 10_000_000;

/// What is known of a state slot beside its timer.
#[derive(Debug, Clone, Copy)]
struct Watch {
    /// When its life ends, which its timer does not outlast.
    expiry: i64,
    /// The time of its entry in the queue; any other entry is stale.
    queued: Option<i64>,
    /// The event time of its held row.
    held_time: i64,
}

pub struct Alarms {
    name: String,
    ttl: Option<i64>,
    /// The number that the next row gets.
    next_row: u64,
    watches: Vec<Watch>,
    /// The passed columns of each state's held row.
    held: Vec<Column>,
    queue: Timers,
    /// The numbers and states of held rows, oldest first, among some that are no longer held.
    holders: VecDeque<(u64, u32)>,
    /// Restoring has added holders out of order.
    shuffled: bool,
}

/// Output in the making, and the states whose timers fired.
#[derive(Default)]
pub struct Rung {
    parts: Vec<Vec<ArrayRef>>,
    /// For each row: its time, whether a timer gave it, the number of its input row, its part and its row there.
    places: Vec<(i64, bool, u64, usize, usize)>,
    states: Vec<u32>,
}

impl Rung {
    pub fn finish(mut self, schema: &SchemaRef) -> Result<(Vec<u32>, RecordBatch)> {
        if self.places.is_empty() {
            return Ok((self.states, RecordBatch::new_empty(schema.clone())));
        }
        // They are a few sorted runs, which this sort merges.
        self.places.sort();
        let rows: Vec<_> = self.places.iter().map(|&(.., part, row)| (part, row)).collect();
        let column =
            |index: usize| interleave(&self.parts.iter().map(|part| part[index].as_ref()).collect::<Vec<_>>(), &rows);
        let columns = (0..schema.fields().len()).map(column).collect::<Result<_, _>>()?;
        Ok((self.states, batch_of(schema, columns, rows.len())?))
    }
}

impl Alarms {
    pub fn new(spec: &CallSpec, ttl: Option<i64>) -> Result<Self> {
        Ok(Self {
            name: spec.call.signature().name.clone(),
            ttl,
            next_row: 0,
            watches: Vec::new(),
            held: spec.types(&spec.passed).map(Column::new).collect::<Result<_>>()?,
            queue: Timers::default(),
            holders: VecDeque::new(),
            shuffled: false,
        })
    }

    pub fn grow(&mut self, states: usize) {
        self.watches.resize(states, Watch { expiry: i64::MAX, queued: None, held_time: 0 });
    }

    /// Processes rows that are in order of time, and fires the timers from before the last of them.
    pub fn process(&mut self, instance: &mut Instance, rows: &Rows<'_>, passed: &[ArrayRef]) -> Result<Rung> {
        let (first, times) = (self.next_row, rows.times.values());
        self.next_row += times.len() as u64;
        let output = instance.process(rows, &(first..self.next_row).collect::<Vec<_>>())?;
        let mut rung = Rung::default();
        self.gather(output, first, times, passed, &mut rung)?;

        let (mut holding_rows, mut holding_states) = (Vec::new(), Vec::new());
        for (row, &state) in rows.slots.iter().enumerate() {
            self.look_ahead(instance, rows.slots.get(row + 16).copied());
            self.extend_life(state, times[row]);
            if let Some(timer) = instance.timer(state).filter(|timer| timer.row == first + row as u64) {
                self.hold(timer, times[row]);
                holding_rows.push(row as u64);
                holding_states.push(state);
            }
        }
        let holding_rows = UInt64Array::from(holding_rows);
        for (held, column) in self.held.iter_mut().zip(passed) {
            held.write(&holding_states, &take(column, &holding_rows, None)?)?;
        }
        self.fire(instance, times[times.len() - 1].min(i64::MAX - 1), &mut rung)?;
        Ok(rung)
    }

    /// Fires the timers from before `bound`.
    pub fn advance(&mut self, instance: &mut Instance, bound: i64) -> Result<Rung> {
        let mut rung = Rung::default();
        self.fire(instance, bound, &mut rung)?;
        Ok(rung)
    }

    #[inline(always)]
    fn look_ahead(&self, instance: &Instance, state: Option<u32>) {
        if let Some(state) = state {
            prefetch(&self.watches, state as usize);
            instance.prefetch_timer(state);
        }
    }

    fn extend_life(&mut self, state: u32, time: i64) {
        self.watches[state as usize].expiry = self.ttl.map_or(i64::MAX, |ttl| time.saturating_add(ttl));
    }

    fn hold(&mut self, timer: Timer, held_time: i64) {
        self.watches[timer.slot as usize].held_time = held_time;
        self.holders.push_back((timer.row, timer.slot));
        self.enqueue(timer);
    }

    /// A timer that has moved later keeps its early entry, and is queued again when that comes due.
    fn enqueue(&mut self, timer: Timer) {
        let watch = &mut self.watches[timer.slot as usize];
        let time = timer.time.min(watch.expiry);
        if watch.queued.is_none_or(|queued| time < queued) {
            watch.queued = Some(time);
            self.queue.set(time, timer.slot);
        }
    }

    fn fire(&mut self, instance: &mut Instance, bound: i64, rung: &mut Rung) -> Result<()> {
        for _ in 0..if bound == i64::MAX { MOST_ROUNDS_AT_END } else { MOST_ROUNDS } {
            let (mut due, entries) = (Vec::new(), self.queue.due(bound, usize::MAX));
            for (at, &(queued, state)) in entries.iter().enumerate() {
                self.look_ahead(instance, entries.get(at + 16).map(|&(_, state)| state));
                let watch = &mut self.watches[state as usize];
                let Some(timer) = watch.queued.take_if(|time| *time == queued).and(instance.timer(state)) else {
                    continue;
                };
                match timer.time.min(watch.expiry) {
                    time if time < bound || bound == i64::MAX => due.push(Timer::new(state, time, timer.row)),
                    _ => self.enqueue(timer),
                }
            }
            if due.is_empty() {
                return Ok(());
            }
            self.gather(instance.fire(&due)?, self.next_row, &[], &[], rung)?;
            for fired in due {
                rung.states.push(fired.slot);
                match instance.timer(fired.slot) {
                    Some(again) if fired.time < self.watches[fired.slot as usize].expiry => self.enqueue(again),
                    _ => {
                        instance.cancel_timer(fired.slot);
                        self.held.iter_mut().for_each(|column| column.clear(fired.slot));
                    }
                }
            }
        }
        Err(Error::limit(format!("the operator {} keeps repeating a timer with no row in between", self.name))
            .with_hint("have it stop after some repeats, or give the call a TTL"))
    }

    /// Adds an operator's output to `rung`, behind the rows that it stands for: held ones, or those of the batch in
    /// hand, whose numbers start at `first`.
    fn gather(&self, output: Output, first: u64, times: &[i64], passed: &[ArrayRef], rung: &mut Rung) -> Result<()> {
        let (mut timers, mut held, mut sources) = (output.timers.iter(), Vec::new(), Vec::new());
        for (index, &row) in output.rows.iter().flatten().enumerate() {
            let timer = if row == FROM_TIMER { timers.next() } else { None };
            let (time, number) =
                timer.map_or_else(|| (times[row as usize], first + u64::from(row)), |t| (t.time, t.row));
            rung.places.push((time, timer.is_some(), number, rung.parts.len(), index));
            sources.push(match timer {
                Some(timer) if number < first => {
                    held.push(timer.slot);
                    (0, held.len() - 1)
                }
                _ => (1, (number - first) as usize),
            });
        }
        if sources.is_empty() {
            return Ok(());
        }
        let columns = self.held.iter().enumerate().map(|(index, column)| match passed.get(index) {
            Some(batch) => Ok(interleave(&[&column.read(&held)?, batch], &sources)?),
            None => column.read(&held),
        });
        rung.parts.push(columns.chain(output.columns.into_iter().map(Ok)).collect::<Result<_>>()?);
        Ok(())
    }

    /// The event time of the oldest held row.
    pub fn earliest_held(&mut self, instance: &Instance) -> Option<i64> {
        let is_held = |&(row, state): &(u64, u32)| instance.timer(state).is_some_and(|timer| timer.row == row);
        if self.holders.len() > 2 * self.watches.len() {
            self.holders.retain(is_held);
        }
        if std::mem::take(&mut self.shuffled) {
            self.holders.make_contiguous().sort_unstable();
        }
        while self.holders.pop_front_if(|holder| !is_held(holder)).is_some() {}
        self.holders.front().map(|&(_, state)| self.watches[state as usize].held_time)
    }

    /// For each state, NULLs or its timer's time, its held row's number and event time, and that row's columns.
    pub fn save(&self, instance: &Instance, states: &[u32]) -> Result<(SavedTimers, Vec<ArrayRef>)> {
        let timers = || states.iter().map(|&state| instance.timer(state));
        let holding: Vec<u32> = timers().map(|timer| timer.map_or(ABSENT, |timer| timer.slot)).collect();
        let saved = SavedTimers {
            times: timers().map(|timer| Some(timer?.time)).collect(),
            rows: timers().map(|timer| Some(timer?.row as i64)).collect(),
            held_times: timers().map(|timer| Some(self.watches[timer?.slot as usize].held_time)).collect(),
        };
        Ok((saved, self.held.iter().map(|column| column.read(&holding)).collect::<Result<_>>()?))
    }

    /// `latest` holds the states' greatest event times, if there is a TTL.
    pub fn restore(
        &mut self,
        instance: &mut Instance,
        states: &[u32],
        latest: Option<&Int64Array>,
        (saved, held): (SavedTimers, &[ArrayRef]),
    ) -> Result<()> {
        self.shuffled = true;
        for (index, &state) in states.iter().enumerate().filter(|(index, _)| saved.times.is_valid(*index)) {
            let timer = Timer::new(state, saved.times.value(index), saved.rows.value(index) as u64);
            self.next_row = self.next_row.max(timer.row + 1);
            instance.restore_timer(timer);
            self.extend_life(state, latest.map_or(0, |latest| latest.value(index)));
            self.hold(timer, saved.held_times.value(index));
        }
        self.held.iter_mut().zip(held).try_for_each(|(column, array)| column.write(states, array))
    }

    pub fn bytes(&self) -> usize {
        size_of::<Watch>() * self.watches.capacity()
            + 16 * self.holders.capacity()
            + self.queue.bytes()
            + self.held.iter().map(Column::bytes).sum::<usize>()
    }
}

pub struct SavedTimers {
    pub times: Int64Array,
    pub rows: Int64Array,
    pub held_times: Int64Array,
}
