//! Final results of overlapping windows. A row is added to one pane, and windows are merged from panes as they close.

mod queue;

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};

use self::queue::{Pane, Queue, Work, state};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::Size;
use crate::operators::aggregate::{Aggregation, Bank, Emitted, Keys, Running, Saved};
use crate::state::{Interned, Restored, Saver, Slots, Timers};

const TABLE: &str = "panes";

#[derive(Default)]
struct Series {
    queue: Queue,
    /// Its first window that has not been emitted.
    next: i64,
    /// The window for which its timer is set.
    timer: Option<i64>,
    /// The last piece that it had a window in.
    piece: u64,
}

pub(super) struct Panes {
    /// The keys, and the first and the last window. A late row has a later first window than its neighbours.
    panes: Keys,
    bank: Bank,
    running: Running,
    keys: Keys,
    series: Vec<Series>,
    /// The first window that was open when this was made; `None` if windows do not close by time.
    open: Option<i64>,
    timers: Timers,
    /// The keys with windows to close.
    ready: VecDeque<u32>,
    pieces: u64,
}

fn states(slots: &[u32]) -> Vec<u32> {
    slots.iter().copied().map(state).collect()
}

impl Panes {
    pub fn new(aggregation: &Aggregation, open: Option<i64>) -> Result<Self> {
        let mut bank = Bank::new(aggregation, false)?;
        Ok(Self {
            panes: Keys::new(aggregation, &["first_window", "last_window"])?,
            running: Running::new(aggregation, &mut bank)?,
            bank,
            keys: Keys::new(aggregation, &[])?,
            series: Vec::new(),
            open,
            timers: Timers::default(),
            ready: VecDeque::new(),
            pieces: 1,
        })
    }

    /// Puts new panes in their keys' queues.
    fn welcome(&mut self, panes: &Interned) -> Result<()> {
        self.bank.grow(self.scratch() as usize);
        let (fresh, width) = (panes.fresh_slots().collect::<Vec<_>>(), self.keys.width());
        let columns = (0..width).map(|column| self.panes.read_column(column, &fresh)).collect::<Result<Vec<_>>>()?;
        let keys = self.keys.intern(&columns, fresh.len())?;
        self.series.resize_with(self.keys.slots.end(), Series::default);
        keys.fresh_slots().for_each(|key| self.series[key as usize].next = self.open.unwrap_or(i64::MIN));
        for (&slot, &key) in fresh.iter().zip(&keys.slots) {
            let pane = Pane { slot, first: self.panes.word(slot, width), last: self.panes.word(slot, width + 1) };
            self.series[key as usize].queue.insert(pane);
            if self.open.is_some() {
                self.schedule(key);
            }
        }
        Ok(())
    }

    fn schedule(&mut self, key: u32) {
        let series = &mut self.series[key as usize];
        if let Some(window) = series.queue.next_window(series.next).filter(|&window| series.timer != Some(window)) {
            series.timer = Some(window);
            self.timers.set(window, key);
        }
    }

    /// The first slot of the bank that no pane uses.
    fn scratch(&self) -> u32 {
        state(self.panes.slots.end() as u32)
    }

    pub fn update(&mut self, keys: &[ArrayRef], delta: &Delta) -> Result<Interned> {
        let panes = self.panes.intern(keys, delta.len())?;
        self.panes.slots.touch_all(&panes.slots);
        self.welcome(&panes)?;
        self.bank.update(&states(&panes.slots), delta)?;
        Ok(panes)
    }

    fn has_room(&self, work: &Work, key: u32) -> bool {
        // A key's running values can stand at only one window.
        let must_wait = self.running.keeps_values() && self.series[key as usize].piece == self.pieces;
        work.windows.len() < BATCH_ROWS && work.slide.edits.len() < 4 * BATCH_ROWS && !must_wait
    }

    fn plan(&mut self, work: &mut Work, key: u32, window: i64) {
        let scratch = self.scratch() + work.windows.len() as u32;
        let series = &mut self.series[key as usize];
        (series.next, series.piece) = (window + 1, self.pieces);
        series.queue.plan(key, window, scratch, work);
    }

    fn carry_out(&mut self, work: Work) -> Result<Emitted> {
        let keys = &work.slide.keys;
        let scratch = self.scratch()..self.scratch() + keys.len() as u32;
        self.pieces += 1;
        self.bank.grow(scratch.end as usize);
        let mut columns = self.keys.read(keys)?;
        columns.push(Arc::new(Int64Array::from(work.windows)));
        columns.extend(self.running.slide(&mut self.bank, &work.slide, self.series.len())?);
        self.bank.clear(scratch.chain(work.spent.iter().flat_map(|&slot| [state(slot), state(slot) + 1])))?;
        self.panes.slots.touch_all(&work.changed);
        self.panes.remove_all(&work.spent);
        for &key in keys {
            if self.series[key as usize].queue.next_window(0).is_none() && self.keys.slots.is_live(key) {
                self.keys.remove(key);
            }
        }
        Ok(Emitted { columns, rows: keys.len(), weights: Vec::new() })
    }

    /// The next piece of the windows before `open`.
    pub fn next(&mut self, open: i64) -> Result<Option<Emitted>> {
        if self.ready.is_empty() {
            let due = self.timers.due(open, usize::MAX).into_iter();
            let due =
                due.filter(|&(window, key)| self.series[key as usize].timer.take_if(|set| *set == window).is_some());
            self.ready.extend(due.map(|(_, key)| key));
        }
        let mut work = Work::default();
        while let Some(&key) = self.ready.front().filter(|&&key| self.has_room(&work, key)) {
            let closed = |series: &Series| series.queue.next_window(series.next).filter(|&window| window < open);
            if let Some(window) = closed(&self.series[key as usize]) {
                self.plan(&mut work, key, window);
            }
            if closed(&self.series[key as usize]).is_none() {
                self.ready.pop_front();
                self.schedule(key);
            } else if self.running.keeps_values() {
                self.ready.rotate_left(1);
            }
        }
        (!work.windows.is_empty()).then(|| self.carry_out(work)).transpose()
    }

    /// Closes the given windows of the given keys.
    pub fn finish(&mut self, keys: &[ArrayRef], windows: &[i64]) -> Result<Vec<Emitted>> {
        let (mut finished, mut work) = (Vec::new(), Work::default());
        for (key, &window) in self.keys.find(keys, windows.len())?.into_iter().zip(windows) {
            if !self.has_room(&work, key) {
                finished.push(self.carry_out(std::mem::take(&mut work))?);
            }
            self.plan(&mut work, key, window);
        }
        finished.push(self.carry_out(work)?);
        Ok(finished)
    }

    pub fn slots(&self) -> &Slots {
        &self.panes.slots
    }

    pub fn read_call(&mut self, call: usize, slots: &[u32]) -> Result<ArrayRef> {
        self.bank.read_call(call, &states(slots))
    }

    pub fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(TABLE, &mut self.panes.slots)? {
            let mut columns = self.panes.save(&piece.slots)?;
            columns.extend(self.bank.save(&states(&piece.slots))?);
            saver.write(piece, columns)?;
        }
        self.bank
            .save_values(saver, |states| self.panes.save(&states.iter().map(|at| at / state(1)).collect::<Vec<_>>()))
    }

    pub fn restore(&mut self, table: &str, rows: &Restored) -> Result<Vec<u32>> {
        let saved = &mut Saved(&rows.columns);
        let panes = self.panes.restore(saved, rows.ids.len())?;
        self.welcome(&panes)?;
        let states = states(&panes.slots);
        if self.bank.restore_values(table, &states, saved, &rows.ids)? {
            return Ok(Vec::new());
        }
        self.panes.slots.adopt(&panes.slots, &rows.ids);
        self.bank.restore(&states, saved)?;
        Ok(panes.slots)
    }

    pub fn size(&self) -> Size {
        let queues = size_of::<Series>() * self.series.capacity() + 2 * size_of::<Pane>() * self.panes.slots.end();
        let bytes = self.panes.bytes()
            + self.bank.bytes()
            + self.running.bytes()
            + self.keys.bytes()
            + self.timers.bytes()
            + queues;
        Size { keys: self.keys.len(), rows: self.panes.len() + self.bank.values(), bytes }
    }
}
