//! Writes to logs and tables: checked, logged, and carried through all jobs that they reach.

mod fields;
mod statements;
mod target;
mod values;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use self::statements::Conflict;
pub use self::target::{Target, Transaction, withdrawn};
pub use self::values::constant;
use super::Engine;
use super::catalog::{Object, Writable};
use super::feed::{Group, Receipt};
use super::output::feed_of;
use super::record::{from_json, to_json};
use super::state::{Round, State};
pub use crate::connectors::cast::exactly;
use crate::delta::Delta;
use crate::error::{Error, Result, guarded};
use crate::plan::Relation;
use crate::runtime::{Control, Watermark, bytes_of};
use crate::storage::Commit;
use crate::time::{START, Time};

/// What a commit changes besides rows, by the qualified name of the log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Note {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub watermarks: BTreeMap<String, Watermark>,
    /// Named subscribers' positions; `None` removes one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cursors: BTreeMap<String, (String, Option<u64>)>,
    /// The idempotency keys of its writes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub receipts: BTreeMap<String, Vec<Receipt>>,
    /// Consumer groups as they now stand; `None` removes one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub groups: BTreeMap<String, (String, Option<Group>)>,
}

impl Note {
    fn is_empty(&self) -> bool {
        self.watermarks.is_empty() && self.cursors.is_empty() && self.receipts.is_empty() && self.groups.is_empty()
    }
}

/// A commit in the making.
#[derive(Debug, Default)]
pub struct Writes {
    /// By the qualified name of the log or table.
    pub rows: Vec<(String, Delta)>,
    pub note: Note,
}

impl Object {
    pub fn writable(&self) -> Result<&Writable> {
        self.body()?.writable.as_ref().ok_or_else(|| {
            let reason = match self.body.as_ref().map(|body| &body.relation) {
                Ok(Some(Relation::Source { .. })) => "its rows come from outside",
                _ => "its rows come from its query",
            };
            Error::sql(format!("cannot write to {self}: {reason}"))
                .with_hint("only a stream or table declared without a path, connector or job takes writes")
        })
    }

    /// Whether it is a log that is written to, and has a `WATERMARK`.
    pub fn has_own_watermark(&self) -> bool {
        let layout = self.body.as_ref().ok().and_then(|body| body.writable.as_ref()).map(|writable| &writable.layout);
        layout.is_some_and(|layout| matches!(layout.event_time, Some((_, Some(_)))))
    }
}

/// The rows of `CREATE TABLE ... AS`, checked.
pub fn first_rows(table: &Object, rows: RecordBatch) -> Result<Delta> {
    let writable = table.writable()?;
    let delta = writable.admit(&writable.by_name(&rows)?, &mut Watermark::default())?;
    let key = table.body()?.feed.as_ref().and_then(|feed| feed.key.clone()).unwrap_or_default();
    target::check_keys(table, &key, &[&delta])?;
    Ok(delta)
}

impl State {
    /// Refuses rows that would take their tenant past its limit. What only withdraws rows always fits.
    fn check_room(&self, writes: &Writes) -> Result<()> {
        let mut bytes = 0;
        for (owner, delta) in &writes.rows {
            let object = self.catalog.objects.iter().find(|object| object.name.is_qualified(owner));
            let account = object.and_then(|object| self.feeds.get(&object.id)).map(|feed| &feed.charge.account);
            if let Some(account) = account.filter(|account| account.most().is_some())
                && (0..delta.len()).any(|row| delta.weight(row) > 0)
            {
                bytes += bytes_of(delta);
                account.check_room(bytes)?;
            }
        }
        Ok(())
    }

    /// Applies a commit to its logs and tables.
    pub fn apply(&mut self, commit: u64, writes: &Writes, now: Time) -> Result<()> {
        self.commit = self.commit.max(commit);
        let catalog = self.catalog.clone();
        let id_of = |owner: &str| {
            let object = catalog.objects.iter().find(|object| object.name.is_qualified(owner));
            object
                .map(|object| object.id)
                .ok_or_else(|| Error::storage(format!("the log names {owner}, which is unknown")))
        };
        for (owner, delta) in &writes.rows {
            let feed = feed_of(&mut self.feeds, id_of(owner)?)?;
            feed.append(commit, delta.with_columns(&feed.plan.schema, delta.batch.columns().to_vec())?, now)?;
        }
        for (owner, watermark) in &writes.note.watermarks {
            let feed = feed_of(&mut self.feeds, id_of(owner)?)?;
            feed.watermark = *watermark;
            feed.move_on(commit, &[START, watermark.bound()])?;
        }
        for (owner, (name, position)) in &writes.note.cursors {
            let Some(feed) = self.feeds.get_mut(&id_of(owner)?) else { continue };
            feed.cursors.remove(name);
            feed.cursors.extend(position.map(|position| (name.clone(), position)));
        }
        for (owner, receipts) in &writes.note.receipts {
            let feed = feed_of(&mut self.feeds, id_of(owner)?)?;
            receipts.iter().for_each(|receipt| feed.receipts.add(*receipt));
        }
        for (owner, (name, group)) in &writes.note.groups {
            let Some(feed) = self.feeds.get_mut(&id_of(owner)?) else { continue };
            feed.set_group(name, group.clone())?;
        }
        Ok(())
    }

    pub fn apply_logged(&mut self, commit: Commit, now: Time) -> Result<()> {
        self.apply(commit.number, &Writes { rows: commit.changes, note: from_json(commit.note)? }, now)
    }
}

impl Engine {
    /// The lock, at a moment when a commit can be logged and would find every job caught up.
    pub fn lock_for_writing(&self, control: &Control) -> Result<MutexGuard<'_, State>> {
        loop {
            let mut state = self.lock()?;
            if state.is_held || !self.is_live() || state.is_behind(control) {
                drop(state);
                state = self.caught_up(control)?;
            }
            if !state.has_unsaved_catalog {
                return Ok(state);
            }
            drop(state);
            self.snapshot(false)?;
        }
    }

    /// Logs a commit, runs the jobs that it reaches, releases the lock, and waits until the commit is durable.
    pub fn commit(&self, mut state: MutexGuard<'_, State>, mut writes: Writes) -> Result<()> {
        writes.rows.retain(|(_, delta)| !delta.is_empty());
        if writes.rows.is_empty() && writes.note.is_empty() {
            return Ok(());
        }
        state.check_room(&writes)?;
        let (number, storage) = (state.commit + 1, self.storage());
        if let Some(storage) = &storage {
            storage.append(&Commit { number, changes: writes.rows.clone(), note: to_json(&writes.note)? })?;
        }
        let applied = guarded(|| state.apply(number, &writes, self.now()));
        applied.inspect_err(|error| state.closed = Some(error.clone()))?;
        let activity = self.round(&mut state, Round::Commits)?;
        drop(state);
        self.has_moved.notify_all();
        if activity.is_waiting {
            self.job_alarm.ring();
        }
        if let Some(storage) = storage {
            let synced = storage.sync(number).inspect_err(|error| self.stop_if_fenced(error));
            synced.map_err(|error| error.context("the write was applied, but is not durable yet"))?;
        }
        if activity.needs_snapshot {
            // This holds the writer back for a slow sink. A failure is the snapshot thread's to report.
            let _ = self.snapshot(false);
        }
        Ok(())
    }

    /// Runs one statement's `change` of a log or table, which gives the count to report.
    pub fn write(
        &self,
        mut state: MutexGuard<'_, State>,
        object: &Arc<Object>,
        transaction: Option<&mut Transaction>,
        change: impl FnOnce(&mut Target<'_>) -> Result<usize>,
    ) -> Result<u64> {
        state.check_current(object)?;
        state.check_open_to_writes(object)?;
        let mut target = Target::new(object, feed_of(&mut state.feeds, object.id)?, transaction);
        let count = change(&mut target)?;
        let writes = target.into_writes();
        self.commit(state, writes).map(|()| count as u64)
    }

    /// `stored` has the stored columns.
    pub fn insert(
        &self,
        object: &Arc<Object>,
        stored: RecordBatch,
        conflict: Option<Conflict>,
        transaction: Option<&mut Transaction>,
        control: &Control,
    ) -> Result<u64> {
        self.write(self.lock_for_writing(control)?, object, transaction, |target| match conflict {
            Some(conflict) => conflict.resolve(target, &stored),
            None => target.insert(&stored).map(|()| stored.num_rows()),
        })
    }

    pub fn commit_transaction(&self, transaction: Transaction, control: &Control) -> Result<()> {
        let (mut state, mut writes) = (self.lock_for_writing(control)?, Writes::default());
        for staged in transaction.into_staged() {
            let object = staged.object.clone();
            state.check_current(&object).and_then(|()| state.check_open_to_writes(&object))?;
            let mut target = Target::new(&object, feed_of(&mut state.feeds, object.id)?, None);
            target.replay(staged).map_err(|error| error.context("the transaction was rolled back"))?;
            let own = target.into_writes();
            writes.rows.extend(own.rows);
            writes.note.watermarks.extend(own.note.watermarks);
        }
        self.commit(state, writes)
    }

    pub fn advance_stream(&self, namespace: &str, name: &str, time: Time) -> Result<()> {
        self.advance_watermark(self.catalog().get(namespace, name, "stream")?, time)
    }

    pub fn advance_watermark(&self, log: &Arc<Object>, time: Time) -> Result<()> {
        if !log.has_own_watermark() {
            return Err(Error::sql(format!("{log} has no watermark of its own to advance"))
                .with_hint("that takes a stream that is written to, and declares a WATERMARK"));
        }
        let mut state = self.lock_for_writing(&Control::within(&log.name.namespace))?;
        state.check_current(log)?;
        let (mut watermark, mut writes) = (feed_of(&mut state.feeds, log.id)?.watermark, Writes::default());
        if watermark.bound() < time {
            watermark.raise(time);
            writes.note.watermarks.insert(log.name.qualified(), watermark);
        }
        self.commit(state, writes)
    }
}
