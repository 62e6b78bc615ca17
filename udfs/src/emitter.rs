//! Where an operator announces its output rows and sets its timers.

use crate::Rows;
use crate::slots::prefetch;

/// A key's timer. It also stands for the row that set it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timer {
    /// The key's slot.
    pub slot: u32,
    /// The event time that it was set for.
    pub time: i64,
    /// The host's number for the row that set it.
    #[doc(hidden)]
    pub row: u64,
}

impl Timer {
    /// A timer, as a host restores it.
    #[doc(hidden)]
    pub fn new(slot: u32, time: i64, row: u64) -> Self {
        Self { slot, time, row }
    }
}

/// Takes the output rows of an operator that [`emits`](crate::Binding::emits), and keeps its timers.
#[derive(Debug, Default)]
pub struct Emitter {
    /// For each output row, the input row behind it, or [`FROM_TIMER`](crate::host::FROM_TIMER).
    pub(crate) rows: Vec<u32>,
    /// The timer behind each output row that has one.
    pub(crate) fired: Vec<Timer>,
    /// Each slot's timer. Empty for an operator that declared none.
    pub(crate) timers: Vec<Option<Timer>>,
    /// The host's numbers for the rows of the batch.
    pub(crate) numbers: Vec<u64>,
}

impl Emitter {
    /// Adds an output row for the batch's row `row`. Rows are emitted in the order of the batch.
    #[inline]
    pub fn emit(&mut self, row: usize) {
        self.rows.push(row as u32);
    }

    /// Emits those of the batch's `rows` rows that `keep` chooses, with no branch that could be mispredicted.
    #[inline(always)]
    pub(crate) fn emit_where(&mut self, rows: usize, mut keep: impl FnMut(usize) -> bool) {
        let mut end = self.rows.len();
        self.rows.resize(end + rows, 0);
        for row in 0..rows {
            self.rows[end] = row as u32;
            end += usize::from(keep(row));
        }
        self.rows.truncate(end);
    }

    /// Asks for a slot's timer to be brought into the cache.
    #[inline(always)]
    pub(crate) fn prefetch(&self, slot: u32) {
        prefetch(self.timers.get(slot as usize..=slot as usize).unwrap_or_default());
    }

    /// Adds an output row for a timer. The operator's columns are appended to the row that set it.
    pub fn emit_held(&mut self, timer: Timer) {
        self.rows.push(crate::host::FROM_TIMER);
        self.fired.push(timer);
    }

    /// Sets the timer of `row`'s key, in place of any that it had, and holds the row for it.
    ///
    /// A timer fires once event time is past `time`: after the rows at that time, before any later one. It also fires
    /// when its key expires or the input ends. An operator that sets timers must ask for [`due`](Self::due) ones
    /// before each row.
    #[inline]
    pub fn set_timer(&mut self, rows: &Rows<'_>, row: usize, time: i64) {
        let slot = rows.slots[row];
        *self.timer(slot) = Some(Timer { slot, time: time.max(rows.times.value(row)), row: self.numbers[row] });
    }

    /// Sets a timer that has just fired for a later time, holding the same row.
    pub fn repeat_timer(&mut self, timer: Timer, time: i64) {
        *self.timer(timer.slot) = Some(Timer { time: time.max(timer.time.saturating_add(1)), ..timer });
    }

    /// Removes a slot's timer, if it has one.
    pub fn cancel_timer(&mut self, slot: u32) {
        *self.timer(slot) = None;
    }

    /// Takes the timer of `row`'s key if it must fire before that row. Ask again after repeating it.
    #[inline]
    pub fn due(&mut self, rows: &Rows<'_>, row: usize) -> Option<Timer> {
        if let Some(&later) = rows.slots.get(row + 16) {
            self.prefetch(later);
        }
        self.timer(rows.slots[row]).take_if(|timer| timer.time < rows.times.value(row))
    }

    #[inline]
    fn timer(&mut self, slot: u32) -> &mut Option<Timer> {
        self.timers.get_mut(slot as usize).expect("an operator that uses timers must declare `Binding::timers`")
    }
}
