//! Accumulates rows by key and numbered window, in whichever way costs least.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, UInt32Array};
use arrow::compute::take_arrays;

use super::assign::Assigned;
use super::panes::Panes;
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::operators::aggregate::{Aggregation, Edit, Emitted, Groups, Keys};
use crate::operators::{Emit, Size};
use crate::state::{Interned, KeyTable, Restored, Saver, Slots};

/// The most open windows that one row may be in, where each has its own state.
const MOST_WINDOWS: i64 = 1 << 24;

/// It emits the keys, the window's number, and the results.
pub(super) struct Store {
    key_columns: Vec<usize>,
    kind: Kind,
}

enum Kind {
    /// One group a window. With changes to report, each window that a row is in has to be worked out anyway.
    Windows {
        groups: Box<Groups>,
        overlap: bool,
    },
    Panes(Box<Panes>),
}

fn numbers(values: Vec<i64>) -> ArrayRef {
    Arc::new(Int64Array::from(values))
}

impl Store {
    /// `open` is the first window that is still open; `None` where windows close by [`finish`](Self::finish).
    pub fn new(aggregation: &Aggregation, overlap: bool, open: Option<i64>) -> Result<Self> {
        let kind = if overlap && aggregation.emit == Emit::Final {
            Kind::Panes(Box::new(Panes::new(aggregation, open)?))
        } else {
            let clock = open.map(|_| aggregation.keys.len());
            let groups = Groups::new(aggregation, Keys::new(aggregation, &["window"])?, false, clock)?;
            Kind::Windows { groups: Box::new(groups), overlap }
        };
        Ok(Self { key_columns: aggregation.keys.clone(), kind })
    }

    /// Gives the lookups that it made, whose fresh slots are all that is new.
    pub fn add(&mut self, Assigned { delta, first, last }: Assigned) -> Result<Vec<Interned>> {
        let mut keys = delta.columns(&self.key_columns);
        match &mut self.kind {
            Kind::Windows { groups, overlap: true } => spread(groups, keys, &first, &last, &delta),
            Kind::Windows { groups, .. } => {
                keys.push(numbers(first));
                Ok(vec![groups.update(&keys, &delta)?])
            }
            Kind::Panes(panes) => {
                keys.extend([first, last].map(numbers));
                Ok(vec![panes.update(&keys, &delta)?])
            }
        }
    }

    /// The next piece of a step's output, closing the windows before `open`. Call it until it gives nothing.
    pub fn next(&mut self, open: i64) -> Result<Option<Emitted>> {
        match &mut self.kind {
            Kind::Windows { groups, .. } => groups.next(open),
            Kind::Panes(panes) => panes.next(open),
        }
    }

    /// Closes windows that have rows, each key's in order.
    pub fn finish(&mut self, mut keys: Vec<ArrayRef>, windows: Vec<i64>) -> Result<Vec<Emitted>> {
        match &mut self.kind {
            Kind::Windows { groups, .. } => {
                let rows = windows.len();
                keys.push(numbers(windows));
                let slots = groups.keys.find(&keys, rows)?;
                Ok(groups.finish(slots)?.into_iter().collect())
            }
            Kind::Panes(panes) => panes.finish(&keys, &windows),
        }
    }

    /// The slots of its windows or panes.
    pub fn slots(&self) -> &Slots {
        match &self.kind {
            Kind::Windows { groups, .. } => &groups.keys.slots,
            Kind::Panes(panes) => panes.slots(),
        }
    }

    pub fn read_call(&mut self, call: usize, slots: &[u32]) -> Result<ArrayRef> {
        match &mut self.kind {
            Kind::Windows { groups, .. } => groups.bank.read_call(call, slots),
            Kind::Panes(panes) => panes.read_call(call, slots),
        }
    }

    pub fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        match &mut self.kind {
            Kind::Windows { groups, .. } => groups.save(saver),
            Kind::Panes(panes) => panes.save(saver),
        }
    }

    /// Gives the slots whose own rows these were.
    pub fn restore(&mut self, table: &str, rows: &Restored) -> Result<Vec<u32>> {
        match &mut self.kind {
            Kind::Windows { groups, .. } => groups.restore(table, rows),
            Kind::Panes(panes) => panes.restore(table, rows),
        }
    }

    pub fn size(&self) -> Size {
        match &self.kind {
            Kind::Windows { groups, .. } => groups.size(),
            Kind::Panes(panes) => panes.size(),
        }
    }
}

/// Adds up the rows of each pane once, and merges that into each of the pane's windows.
fn spread(
    groups: &mut Groups,
    keys: Vec<ArrayRef>,
    first: &[i64],
    last: &[i64],
    delta: &Delta,
) -> Result<Vec<Interned>> {
    let columns: Vec<_> = keys.iter().cloned().chain([first.to_vec(), last.to_vec()].map(numbers)).collect();
    // In a new table, the slots count up from 0 in the order of the fresh rows.
    let panes = KeyTable::new(columns.iter().map(|column| column.data_type()))?.intern(&columns, delta.len())?;
    let (mut lookups, mut done) = (Vec::new(), 0);
    while done < panes.fresh_rows.len() as u32 {
        let (mut rows, mut windows, mut end) = (Vec::new(), Vec::new(), done);
        while let Some(&row) = panes.fresh_rows.get(end as usize).filter(|_| rows.len() < 2 * BATCH_ROWS) {
            let (first, last) = (first[row as usize], last[row as usize]);
            if last.saturating_sub(first) >= MOST_WINDOWS {
                let error =
                    Error::limit(format!("a row is in more than {MOST_WINDOWS} windows whose changes are wanted"));
                return Err(error.with_hint("advance by more, or use EMIT FINAL"));
            }
            windows.extend(first..=last);
            rows.resize(windows.len(), row);
            end += 1;
        }
        let rows = UInt32Array::from(rows);
        let mut window_keys = take_arrays(&keys, &rows, None)?;
        window_keys.push(numbers(windows));
        let targets = groups.open(&window_keys, rows.len())?;

        let base = groups.keys.slots.end() as u32;
        let (scratch, is_taken) = (|pane: u32| base + (pane - done), |pane: &u32| (done..end).contains(pane));
        groups.bank.grow(scratch(end) as usize);
        let taken = delta.filter(&BooleanArray::from(panes.slots.iter().map(is_taken).collect::<Vec<_>>()))?;
        groups.bank.update(&panes.slots.iter().copied().filter(is_taken).map(scratch).collect::<Vec<_>>(), &taken)?;
        let merge = |(&into, &row): (&u32, &u32)| Edit::Merge { into, from: scratch(panes.slots[row as usize]) };
        groups.bank.edit(&targets.slots.iter().zip(rows.values()).map(merge).collect::<Vec<_>>())?;
        groups.bank.clear(base..scratch(end))?;
        lookups.push(targets);
        done = end;
    }
    Ok(lookups)
}
