//! Handing a job's closed windows to the members of consumer groups. Every lease and acknowledgement is a commit.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use arrow::array::RecordBatch;
use chrono::{DateTime, Utc};
use parking_lot::MutexGuard;

use super::{Served, Start, Wait};
use crate::database::feed::{Feed, Group, Lease, Window, WindowColumns};
use crate::database::output::feed_of;
use crate::database::state::State;
use crate::database::write::Writes;
use crate::error::{Error, Result};
use crate::time::END;

const MOST_GROUPS: usize = 100;
/// With this many windows unacknowledged, a group gets no new ones.
const MOST_LEASES: usize = 256;

/// Names one lease of one window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ticket(Window, u64);

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Window(end, start), token) = self;
        write!(f, "{end:x}-{start:x}-{token:x}")
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers: Option<Vec<_>> = text.split('-').map(|part| u64::from_str_radix(part, 16).ok()).collect();
        match numbers.as_deref() {
            Some(&[end, start, token]) => Ok(Self(Window(end as i64, start as i64), token)),
            _ => {
                Err(Error::sql(format!("{text:?} is not a lease")).with_hint("give the one that came with the window"))
            }
        }
    }
}

#[derive(Debug)]
pub struct Leased {
    pub ticket: Ticket,
    pub expires: DateTime<Utc>,
    pub attempt: u32,
    /// The positions of the window's start and end among the columns.
    pub bounds: [Option<usize>; 2],
    /// Never empty.
    pub rows: Vec<RecordBatch>,
}

#[derive(Debug)]
pub enum Offer {
    Leased(Leased),
    Nothing(Wait),
    /// Retention took windows that the group had not acknowledged. It has now been moved past them.
    Missed(Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Acknowledged {
    Now,
    Earlier,
    /// The window is under a later lease, or was never handed out.
    NotHeld,
    NoSuchGroup,
}

impl Served {
    fn window_columns(&self) -> Result<WindowColumns> {
        let object = &self.object;
        let Some(feed) = &object.body()?.feed else {
            return Err(Error::sql(format!("{object} keeps no rows to hand out"))
                .with_hint("make the job with CREATE STREAM ... AS or CREATE MATERIALIZED VIEW"));
        };
        feed.windows.ok_or_else(|| {
            Error::sql(format!("the rows of {object} have no window"))
                .with_hint("give its query a WINDOW, and select window_start and window_end")
        })
    }

    fn commit_group(&self, state: MutexGuard<'_, State>, name: &str, group: Option<Group>) -> Result<()> {
        let mut writes = Writes::default();
        writes.note.groups.insert(self.object.name.qualified(), (name.to_string(), group));
        self.engine.commit(state, writes)
    }

    /// Leases the group's first window that is closed, unacknowledged and under no lease. A new group begins at `start`.
    pub fn next_window(&self, name: &str, start: Start, lease: Duration) -> Result<Offer> {
        let columns = self.window_columns()?;
        loop {
            let mut state = self.lock()?;
            state.check_current(&self.object)?;
            let feed = &*feed_of(&mut state.feeds, self.object.id)?;
            let Some(mut group) = feed.groups.record.by_name.get(name).cloned() else {
                let group = self.new_group(feed, columns, start)?;
                self.commit_group(state, name, Some(group))?;
                continue;
            };
            let now_us = (self.engine.now() / 1000) as i64;
            if skip_expired(&mut group, feed.groups.record.first_whole(), now_us) {
                let error =
                    Error::data(format!("retention has deleted windows that group {name} had not acknowledged"))
                        .with_hint(
                            "ask again for the windows that are kept; take them sooner, or lengthen the retention",
                        );
                return self.commit_group(state, name, Some(group)).map(|()| Offer::Missed(error));
            }
            // After a restart, a window that was handed out may be open again until its job has caught up.
            let is_due = |lease: &Lease| lease.expires_us <= now_us && lease.window < feed.first_open_window();
            let index = match (group.leases.iter().position(is_due), feed.closed_windows(group.next).next()) {
                (Some(index), _) => index,
                (None, Some(window)) if group.leases.len() < MOST_LEASES => {
                    group.next = window.successor();
                    group.leases.push(Lease { window, token: 0, expires_us: 0, attempt: 0 });
                    group.leases.len() - 1
                }
                _ => {
                    let left = group.leases.iter().filter_map(|lease| u64::try_from(lease.expires_us - now_us).ok());
                    let soonest = left.min().map_or(Duration::MAX, Duration::from_micros);
                    return Ok(Offer::Nothing(Wait::on(feed).at_most(soonest)));
                }
            };
            let Lease { window, attempt, .. } = group.leases[index];
            let rows: Vec<_> = feed.window_rows(window)?.into_iter().map(|rows| rows.batch).collect();
            if rows.is_empty() {
                // A query that depends on timing need not give the same windows after a restart.
                group.leases.remove(index);
                self.commit_group(state, name, Some(group))?;
                continue;
            }
            let (token, attempt) = (rand::random(), attempt.saturating_add(1));
            let expires_us = now_us.saturating_add(lease.as_micros() as i64);
            group.leases[index] = Lease { window, token, expires_us, attempt };
            // This also makes the window's input durable.
            self.commit_group(state, name, Some(group))?;
            let (ticket, bounds) = (Ticket(window, token), [columns.start, columns.end]);
            let expires = DateTime::from_timestamp_micros(expires_us).unwrap_or_default();
            return Ok(Offer::Leased(Leased { ticket, expires, attempt, bounds, rows }));
        }
    }

    fn new_group(&self, feed: &Feed, columns: WindowColumns, start: Start) -> Result<Group> {
        let (object, record) = (&self.object, &feed.groups.record);
        if !columns.is_ticking && feed.bounds[0] != END {
            return Err(Error::sql(format!("the windows of {object} never close"))
                .with_hint("declare a WATERMARK on the stream that it reads"));
        }
        if record.by_name.len() >= MOST_GROUPS {
            return Err(Error::limit(format!("{object} has the limit of {MOST_GROUPS} consumer groups"))
                .with_hint("remove one with POST window/remove"));
        }
        let next = if start == Start::Latest { feed.first_open_window() } else { Window::FIRST };
        Ok(Group { next: next.max(record.first_whole()), leases: Vec::new() })
    }

    /// A lease that has run out still counts until its window is handed out again.
    pub fn acknowledge(&self, name: &str, Ticket(window, token): Ticket) -> Result<Acknowledged> {
        let mut state = self.lock()?;
        let commit = state.commit;
        let feed = state.feeds.get(&self.object.id);
        let Some(mut group) = feed.and_then(|feed| feed.groups.record.by_name.get(name)).cloned() else {
            return Ok(Acknowledged::NoSuchGroup);
        };
        match group.leases.iter().position(|lease| lease.window == window) {
            Some(index) if group.leases[index].token == token => {
                group.leases.remove(index);
                if group.leases.len() + 1 == MOST_LEASES {
                    feed_of(&mut state.feeds, self.object.id)?.wake_readers();
                }
                self.commit_group(state, name, Some(group)).map(|()| Acknowledged::Now)
            }
            None if window < group.next => {
                drop(state);
                self.sync(commit).map(|()| Acknowledged::Earlier)
            }
            _ => Ok(Acknowledged::NotHeld),
        }
    }

    /// Says whether there was such a group.
    pub fn remove_group(&self, name: &str) -> Result<bool> {
        let state = self.lock()?;
        if !state.feeds.get(&self.object.id).is_some_and(|feed| feed.groups.record.by_name.contains_key(name)) {
            return Ok(false);
        }
        self.commit_group(state, name, None).map(|()| true)
    }
}

/// Moves a group past the windows before `first_whole`, and says whether it misses any by that.
fn skip_expired(group: &mut Group, first_whole: Window, now_us: i64) -> bool {
    let before = (group.next, group.leases.len());
    group.next = group.next.max(first_whole);
    group.leases.retain(|lease| lease.window >= first_whole || lease.expires_us > now_us);
    before != (group.next, group.leases.len())
}
