//! A relation that the database holds: a log, a table or a materialized view. Jobs read each as a list of changes.

// Only the server uses offsets, keys and groups, but every build must keep what it has stored.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

mod archive;
mod contents;
mod entries;
mod groups;
mod receipts;
mod retention;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use tokio::sync::watch;

pub use self::contents::Contents;
use self::entries::{Entries, Entry};
use self::groups::Groups;
pub use self::groups::{Group, GroupsRecord, Lease, Window, WindowColumns};
pub use self::receipts::Receipt;
use self::receipts::Receipts;
pub use self::retention::Retention;
use super::record::FeedRecord;
use crate::delta::{Delta, compacted};
use crate::error::Result;
use crate::runtime::{Account, Charge, Instant, Watermark};
use crate::state::{Purpose, Restored, Saver};
use crate::storage::{Changes, Storage, TableKey};
use crate::time::{END, START, Time};

/// Stands in the place of an operator in the names of a feed's saved tables.
pub const OPERATOR: &str = "contents";
const ROWS: &str = "rows";
const LOG: &str = "log";
const KEYS: &str = "keys";

/// By their objects' ids.
pub type Feeds = BTreeMap<u64, Feed>;

/// What a definition says about its feed.
#[derive(Debug, Clone)]
pub struct FeedPlan {
    pub schema: SchemaRef,
    /// A table's or view's key, which may have no columns. `None` for a log.
    pub key: Option<Vec<usize>>,
    /// How many bounds it has.
    pub bounds: usize,
    pub event_time: Option<usize>,
    pub retention: Option<Retention>,
    /// Where a job's rows have windows.
    pub windows: Option<WindowColumns>,
}

#[derive(Debug)]
pub struct Feed {
    pub plan: FeedPlan,
    /// `None` for a log, whose entries are its rows.
    pub contents: Option<Contents>,
    pub entries: Entries,
    /// What holds for all rows to come.
    pub bounds: Arc<[Time]>,
    /// Stamps the rows that are written to a log.
    pub watermark: Watermark,
    /// The entries before this come from an earlier run of its job, so their bounds promise nothing of later ones.
    pub unbounded_before: u64,
    /// By name: the first entry that each named subscriber has not acknowledged.
    pub cursors: BTreeMap<String, u64>,
    /// Its part of what its tenant stores.
    pub charge: Charge,
    /// Tells its offsets from those of an earlier feed of the same name.
    pub epoch: u64,
    pub receipts: Receipts,
    pub groups: Groups,
    /// Tells waiting readers that a log has more rows, or that time has moved.
    pub signal: watch::Sender<()>,
    ages: retention::Ages,
}

impl Feed {
    pub fn new(plan: &FeedPlan) -> Result<Self> {
        Ok(Self {
            contents: plan.key.clone().map(|key| Contents::new(plan.schema.clone(), key)).transpose()?,
            entries: Entries::default(),
            bounds: vec![START; plan.bounds].into(),
            watermark: Watermark::default(),
            unbounded_before: 0,
            cursors: BTreeMap::new(),
            charge: Charge::default(),
            epoch: rand::random::<u32>().into(),
            receipts: Receipts::default(),
            groups: Groups::default(),
            signal: watch::Sender::new(()),
            ages: retention::Ages::default(),
            plan: plan.clone(),
        })
    }

    pub fn charged_to(mut self, account: &Account) -> Self {
        self.charge = account.charge();
        self.account();
        self
    }

    fn bytes_besides_contents(&self) -> usize {
        self.entries.bytes() + self.receipts.bytes() + self.groups.bytes()
    }

    fn account(&mut self) {
        self.charge.set(self.bytes_besides_contents() + self.contents.as_ref().map_or(0, Contents::bytes_in_use));
    }

    /// A copy of what a reader that has taken a table's present rows still needs, to be read without the lock.
    pub fn detached(&self) -> Self {
        let entries =
            if self.contents.is_some() { Entries::starting_at(self.entries.end) } else { self.entries.clone() };
        let (plan, bounds) = (self.plan.clone(), self.bounds.clone());
        Self {
            plan,
            contents: None,
            entries,
            bounds,
            cursors: BTreeMap::new(),
            charge: Charge::default(),
            receipts: Receipts::default(),
            groups: Groups::default(),
            signal: watch::Sender::new(()),
            ages: retention::Ages::default(),
            ..*self
        }
    }

    /// Adds a commit's rows. `now` is the time of day.
    pub fn append(&mut self, commit: u64, mut delta: Delta, now: Time) -> Result<()> {
        if delta.is_empty() {
            return Ok(());
        }
        match &mut self.contents {
            Some(contents) => {
                let slots = contents.apply(&delta)?;
                self.groups.note(self.plan.windows, &delta, |row| (slots[row].into(), contents.holds(slots[row])));
                self.note_rows(&delta, &slots);
            }
            None => {
                let columns = delta.batch.columns().iter().map(compacted).collect::<Result<_>>()?;
                delta = delta.with_columns(&self.plan.schema, columns)?;
                let first = self.entries.end_offset;
                self.groups.note(self.plan.windows, &delta, |row| (first + row as u64, true));
                self.wake_readers();
            }
        }
        let newest = self.note_entry(&delta, now);
        self.entries.push(Entry::new(commit, delta, self.bounds.clone(), newest, self.plan.windows));
        self.account();
        Ok(())
    }

    /// Ends a commit, after which `bounds` hold.
    pub fn move_on(&mut self, commit: u64, bounds: &[Time]) -> Result<()> {
        if *self.bounds != *bounds {
            self.bounds = bounds.into();
            self.wake_readers();
            if let Some(last) = self.entries.last_mut().filter(|last| last.commit == commit) {
                last.bounds = self.bounds.clone();
            }
        }
        self.expire_rows(commit)
    }

    pub fn wake_readers(&self) {
        // It fails when nobody waits.
        let _ = self.signal.send(());
    }

    /// Takes over a new definition with the same columns.
    pub fn redefine(&mut self, plan: &FeedPlan) -> Result<()> {
        self.plan = plan.clone();
        self.note_all()
    }

    /// Lets a log take the rows of a job that starts afresh, whose time begins again.
    pub fn rewind(&mut self) {
        (self.bounds, self.unbounded_before) = (vec![START; self.plan.bounds].into(), self.entries.end);
        self.groups = Groups::starting_at(if self.contents.is_some() { 0 } else { self.entries.end_offset });
    }

    /// Frees what no reader needs. None of them will want an entry before `position`.
    pub fn trim(&mut self, position: u64, now: Time) -> Result<()> {
        self.receipts.expire(now);
        if self.contents.is_some() {
            self.entries.drop_while(|entry| entry.number < position);
        } else {
            let (position, cutoff) = (self.cursors.values().copied().fold(position, u64::min), self.log_cutoff(now));
            self.entries
                .drop_while(|entry| entry.number < position && entry.newest < cutoff && self.groups.lets_go(entry));
            self.entries.join_before(position, self.plan.retention.map_or(END, |retention| retention.keep / 16))?;
        }
        self.account();
        Ok(())
    }

    /// Saves what has changed. Of a table's changes, those from `position` on are kept.
    pub fn save(&mut self, owner: &str, position: u64, ids: &AtomicU64, changes: &mut Changes) -> Result<FeedRecord> {
        let mut target = changes.operator(owner, OPERATOR);
        let mut saver = Saver { purpose: Purpose::Snapshot(ids), target: &mut target };
        let nanoseconds = DataType::Timestamp(TimeUnit::Nanosecond, None);
        let time_type = self.plan.event_time.map(|column| self.plan.schema.field(column).data_type());
        let position = if self.contents.is_some() { position } else { 0 };
        self.entries.save(LOG, position, time_type.unwrap_or(&nanoseconds), &mut saver)?;
        if let Some(contents) = &mut self.contents {
            contents.save(ROWS, &mut saver)?;
        }
        self.receipts.save(KEYS, &mut saver)?;
        Ok(FeedRecord {
            end: self.entries.end,
            bounds: self.bounds.iter().copied().map(Instant).collect(),
            watermark: self.watermark,
            unbounded_before: self.unbounded_before,
            cursors: self.cursors.clone(),
            epoch: self.epoch,
            end_offset: self.entries.end_offset,
            groups: self.groups.record.clone(),
        })
    }

    /// Lets a log's oldest rows leave memory, now that the newest snapshot has those before `end_offset`.
    pub fn archive(&mut self, owner: &str, end_offset: u64, storage: &Storage, most_held: usize) {
        if self.contents.is_none() {
            let table = storage.table(TableKey::new(owner, OPERATOR, LOG));
            self.entries.archive(table, &self.plan.schema, end_offset, most_held);
        }
    }

    pub fn restore(
        plan: &FeedPlan,
        owner: &str,
        record: &FeedRecord,
        storage: &Storage,
        most_held: usize,
    ) -> Result<Self> {
        let mut feed = Self::new(plan)?;
        for key in storage.tables().iter().filter(|key| Self::owns(owner, key)) {
            for batch in storage.read(key)? {
                let saved = Restored::from(&batch?);
                match &mut feed.contents {
                    Some(contents) if key.table == ROWS => contents.restore(saved)?,
                    _ if key.table == KEYS => feed.receipts.restore(saved)?,
                    Some(_) => feed.entries.restore(plan, saved)?,
                    None => {
                        feed.entries.restore(plan, saved)?;
                        feed.entries.release(u64::MAX, most_held);
                    }
                }
            }
        }
        feed.entries.end_at(record.end, record.end_offset);
        feed.archive(owner, feed.entries.end_offset, storage, most_held);
        feed.bounds = record.bounds.iter().map(|bound| bound.0).collect();
        (feed.watermark, feed.unbounded_before) = (record.watermark, record.unbounded_before);
        feed.cursors = record.cursors.clone();
        (feed.epoch, feed.groups.record) = (record.epoch, record.groups.clone());
        feed.note_all()?;
        feed.index_windows()?;
        Ok(feed)
    }

    pub fn owns(owner: &str, key: &TableKey) -> bool {
        key.owner == owner && key.operator == OPERATOR
    }

    /// How many distinct rows a table has or how many a log has, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        let bytes = self.bytes_besides_contents();
        match &self.contents {
            Some(contents) => (contents.len(), contents.bytes() + bytes),
            None => ((self.entries.end_offset - self.entries.offset_of(0)) as usize, bytes),
        }
    }
}
