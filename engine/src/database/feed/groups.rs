//! Consumer groups, which take the closed windows of a job's feed.
//!
//! A group's position is a window, not a row: a job that goes back to its snapshot may emit its rows in another order,
//! but it emits the same windows.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::Schema;
use serde::{Deserialize, Serialize};

use super::Feed;
use super::entries::Entry;
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::plan::{Role, Shape};
use crate::time::{END, Unit, ticks};

/// A log keeps windows beyond its retention for a group only while no more rows than this wait.
pub const MOST_ROWS_HELD: usize = 1_000_000;

/// A window's end and start, in ticks, which sort as windows close. With one bound only, that and zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Window(pub i64, pub i64);

impl Window {
    pub const FIRST: Self = Self(i64::MIN, i64::MIN);

    pub fn successor(self) -> Self {
        self.1.checked_add(1).map_or(Self(self.0.saturating_add(1), i64::MIN), |start| Self(self.0, start))
    }
}

/// Where a feed's rows say which window they belong to.
#[derive(Debug, Clone, Copy)]
pub struct WindowColumns {
    pub start: Option<usize>,
    pub end: Option<usize>,
    /// Whether windows close before the input ends.
    pub is_ticking: bool,
    /// The column by which a window closes, and its bound.
    closing: (usize, usize),
}

impl WindowColumns {
    pub fn of(shape: &Shape, schema: &Schema) -> Option<Self> {
        // A join on window bounds passes them on as plain times.
        let find = |role: Role, name: &str| {
            let single = || shape.clocks.iter().filter(|clock| clock.columns.len() == 1 && !clock.may_be_late);
            let named = || single().find(|clock| schema.field(clock.columns[0]).name() == name);
            single().find(|clock| clock.role == role).or_else(named)
        };
        let (start, end) = (find(Role::WindowStart, "window_start"), find(Role::WindowEnd, "window_end"));
        let closing = end.or(start)?;
        Some(Self {
            start: start.map(|clock| clock.columns[0]),
            end: end.map(|clock| clock.columns[0]),
            is_ticking: closing.ticking,
            closing: (closing.columns[0], closing.bound),
        })
    }

    pub fn last_window(&self, rows: &Delta) -> Option<Window> {
        self.windows(rows).max()
    }

    fn windows(&self, rows: &Delta) -> impl Iterator<Item = Window> + use<> {
        let closing = ticks(rows.batch.column(self.closing.0));
        let starts = self.end.and(self.start).map(|column| ticks(rows.batch.column(column)));
        (0..rows.len()).map(move |row| Window(closing[row], starts.as_ref().map_or(0, |starts| starts[row])))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// Every window before this has been handed out.
    pub next: Window,
    /// Those of them that are not acknowledged, in order.
    pub leases: Vec<Lease>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub window: Window,
    pub token: u64,
    pub expires_us: i64,
    /// How often the window has been handed out.
    pub attempt: u32,
}

/// The part of [`Groups`] that a snapshot keeps.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupsRecord {
    pub by_name: BTreeMap<String, Group>,
    /// The last window of which retention has taken rows. None up to it counts as whole.
    pub expired: Option<Window>,
    /// A log's rows before this come from an earlier run of its job.
    first_row: u64,
}

#[derive(Debug, Default)]
pub struct Groups {
    pub record: GroupsRecord,
    /// The rows of the windows that some group may still want: a log's offsets, or a view's slots.
    index: BTreeSet<(Window, u64)>,
}

impl GroupsRecord {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn first_whole(&self) -> Window {
        self.expired.map_or(Window::FIRST, Window::successor)
    }

    fn first_wanted(&self) -> Option<Window> {
        let wanted = |group: &Group| group.leases.first().map_or(group.next, |lease| lease.window);
        Some(self.by_name.values().map(wanted).min()?.max(self.first_whole()))
    }
}

impl Groups {
    /// With no groups, for a job whose rows begin at `first_row`.
    pub(super) fn starting_at(first_row: u64) -> Self {
        Self { record: GroupsRecord { first_row, ..GroupsRecord::default() }, index: BTreeSet::new() }
    }

    /// Notes changed rows. `place` gives each one's offset or slot, and whether it is there now.
    pub(super) fn note(&mut self, columns: Option<WindowColumns>, rows: &Delta, place: impl Fn(usize) -> (u64, bool)) {
        let (Some(columns), Some(first)) = (columns, self.record.first_wanted()) else { return };
        for (row, window) in columns.windows(rows).enumerate().filter(|(_, window)| *window >= first) {
            match place(row) {
                (place, true) => self.index.insert((window, place)),
                (place, false) => self.index.remove(&(window, place)),
            };
        }
    }

    /// Notes that retention takes these rows of a view.
    pub(super) fn expire(&mut self, columns: Option<WindowColumns>, rows: &Delta) {
        self.expire_through(columns.and_then(|columns| columns.last_window(rows)));
    }

    /// Whether retention may take an entry of a log. If so, that is noted.
    pub(super) fn lets_go(&mut self, entry: &Entry) -> bool {
        let last = entry.last_window.filter(|_| entry.offset >= self.record.first_row);
        let is_wanted = self.record.first_wanted().is_some_and(|first| last >= Some(first));
        if is_wanted && self.index.len() <= MOST_ROWS_HELD {
            return false;
        }
        self.expire_through(last);
        true
    }

    fn expire_through(&mut self, window: Option<Window>) {
        self.record.expired = self.record.expired.max(window);
        self.prune();
    }

    fn prune(&mut self) {
        match self.record.first_wanted() {
            Some(first) if self.index.first().is_some_and(|&(window, _)| window < first) => {
                self.index = self.index.split_off(&(first, 0));
            }
            Some(_) => {}
            None => self.index.clear(),
        }
    }

    pub fn bytes(&self) -> usize {
        2 * size_of::<(Window, u64)>() * self.index.len()
    }
}

impl Feed {
    /// Changes a group, adds one, or removes one.
    pub fn set_group(&mut self, name: &str, group: Option<Group>) -> Result<()> {
        let record = &mut self.groups.record;
        let before = record.first_wanted();
        record.by_name.remove(name);
        record.by_name.extend(group.map(|group| (name.to_string(), group)));
        if record.first_wanted().is_some_and(|now| before.is_none_or(|before| now < before)) {
            return self.index_windows();
        }
        self.groups.prune();
        Ok(())
    }

    pub(super) fn index_windows(&mut self) -> Result<()> {
        let (groups, columns) = (&mut self.groups, self.plan.windows);
        groups.index.clear();
        let (first_row, Some(first)) = (groups.record.first_row, groups.record.first_wanted()) else { return Ok(()) };
        match &self.contents {
            Some(contents) => {
                for slots in contents.slots().chunks(BATCH_ROWS) {
                    groups.note(columns, &contents.read(slots)?, |row| (slots[row].into(), true));
                }
            }
            None => {
                for entry in self.entries.from(0).filter(|entry| entry.last_window >= Some(first)) {
                    let offset = |row: usize| entry.offset + row as u64;
                    groups.note(columns, &self.entries.read(entry)?, |row| (offset(row), offset(row) >= first_row));
                }
            }
        }
        Ok(())
    }

    /// Every window before this is closed.
    pub fn first_open_window(&self) -> Window {
        let Some(WindowColumns { closing: (column, bound), .. }) = self.plan.windows else { return Window::FIRST };
        let bound = if self.bounds[0] == END { END } else { self.bounds[bound] };
        Window(Unit::of(self.plan.schema.field(column).data_type()).ceil(bound), i64::MIN)
    }

    /// The closed windows that some group may still want, from `first` on.
    pub fn closed_windows(&self, first: Window) -> impl Iterator<Item = Window> {
        let at_or_after = |first: Window| self.groups.index.range((first, 0)..).next().map(|&(window, _)| window);
        let open = self.first_open_window();
        std::iter::successors(at_or_after(first), move |window| at_or_after(window.successor()))
            .take_while(move |&window| window < open)
    }

    pub fn window_rows(&self, window: Window) -> Result<Vec<Delta>> {
        let places = self.groups.index.range((window, 0)..=(window, u64::MAX)).map(|&(_, place)| place);
        match &self.contents {
            Some(contents) => {
                let slots: Vec<u32> = places.map(|slot| slot as u32).collect();
                slots.chunks(BATCH_ROWS).map(|slots| contents.read(slots)?.unit_weights()).collect()
            }
            None => self.entries.rows_at(&places.collect::<Vec<_>>()),
        }
    }
}
