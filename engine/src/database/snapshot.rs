//! Taking a snapshot: captured under the lock, written off it.

use std::collections::BTreeMap;

use parking_lot::MutexGuard;

use super::Engine;
use super::output::{Moment, Output};
use super::record::{DatabaseRecord, ObjectRecord, Standing, to_json};
use super::state::State;
use crate::connectors::Prepared;
use crate::error::{Error, Result, guarded};
use crate::storage::Changes;

/// How much of each log stays in memory, besides what no snapshot has yet.
const LOG_BYTES_HELD: usize = 32 << 20;

/// Held for the whole of a snapshot, and by a statement that changes the catalog.
pub type Turn<'a> = MutexGuard<'a, ()>;

/// Objects are named by their ids.
#[derive(Default)]
struct Captured {
    changes: Changes,
    standings: BTreeMap<u64, Standing>,
    sinks: Vec<(u64, Box<dyn Prepared>)>,
}

impl Engine {
    /// With `closing`, sinks publish the files that they are filling.
    pub fn snapshot(&self, closing: bool) -> Result<()> {
        let turn = self.snapshot_turn.lock();
        drop(self.lock()?);
        self.snapshot_in(&turn, closing)
    }

    pub fn snapshot_in(&self, _turn: &Turn<'_>, closing: bool) -> Result<()> {
        if let (Some(passwords), Some(_)) = (&self.passwords, self.storage()) {
            passwords.lock().write(&self.catalog())?;
        }
        let mut state = self.state.lock();
        let Captured { changes, mut standings, mut sinks } =
            self.capture(&mut state, closing).inspect_err(|error| state.closed = Some(error.clone()))?;
        let (catalog, last_commit) = (state.catalog.clone(), state.commit);
        drop(state);
        for (id, prepared) in &mut sinks {
            match guarded(|| prepared.persist()) {
                Ok(saved) => standings.entry(*id).or_default().job.sink = Some(saved),
                Err(error) => {
                    // The sink's job stops alone, and the others are saved without it.
                    if let Some(storage) = self.storage() {
                        storage.defer(changes);
                    }
                    self.fail_job(*id, error);
                    drop(sinks);
                    return self.snapshot_in(_turn, closing);
                }
            }
        }
        if let (Some(passwords), Some(storage)) = (&self.passwords, self.storage()) {
            let mut passwords = passwords.lock();
            let objects = catalog.objects.iter().map(|object| {
                let (sql, secret) = passwords.saved(&object.create);
                ObjectRecord {
                    namespace: object.name.namespace.to_string(),
                    sql,
                    secret,
                    is_confined: object.is_confined,
                    reads: object.reads.clone(),
                    inferred: object.inferred.clone(),
                    standing: standings.get(&object.id).cloned().unwrap_or_default(),
                }
            });
            let database = to_json(&DatabaseRecord { objects: objects.collect() })?;
            storage.snapshot(changes, database, last_commit).inspect_err(|error| self.stop_if_fenced(error))?;
            passwords.collect(&catalog);
        }
        let mut state = self.state.lock();
        state.has_unsaved_catalog = false;
        self.archive_logs(&mut state, &standings);
        for job in &mut state.jobs {
            let Some(standing) = standings.remove(&job.object.id) else { continue };
            if let (Ok(task), Some(saved)) = (&mut job.task, &standing.job.flow) {
                task.flow.committed(saved);
            }
            job.durable = standing;
        }
        drop(state);
        for (id, prepared) in sinks {
            guarded(|| prepared.commit()).unwrap_or_else(|error| self.fail_job(id, error));
        }
        self.job_alarm.ring();
        Ok(())
    }

    pub fn log_bytes_held(&self) -> usize {
        self.options.memory_limit.map_or(LOG_BYTES_HELD, |limit| LOG_BYTES_HELD.min(limit / 16))
    }

    fn archive_logs(&self, state: &mut State, saved: &BTreeMap<u64, Standing>) {
        let Some(storage) = self.storage() else { return };
        // The log of a job that has failed is read no more, and is loaded anew if the job resumes.
        for object in state.catalog.clone().objects.iter() {
            let record = saved.get(&object.id).and_then(|standing| standing.feed.as_ref());
            let record = record.filter(|_| state.check_readable(object).is_ok());
            if let (Some(record), Some(feed)) = (record, state.feeds.get_mut(&object.id)) {
                feed.archive(&object.name.qualified(), record.end_offset, &storage, self.log_bytes_held());
            }
        }
    }

    /// Closes the database if `error` says that another process has taken it over.
    pub fn stop_if_fenced(&self, error: &Error) {
        if matches!(error, Error::Storage(_)) {
            let mut state = self.state.lock();
            state.end_subscribers(|_| true, error);
            state.closed = Some(error.clone());
        }
    }

    fn fail_job(&self, id: u64, error: Error) {
        let mut state = self.state.lock();
        if let Some(index) = state.jobs.iter().position(|job| job.object.id == id && job.task.is_ok()) {
            state.fail(index, error);
        }
    }

    fn capture(&self, state: &mut State, closing: bool) -> Result<Captured> {
        let mut captured = Captured { changes: std::mem::take(&mut state.unsaved), ..Captured::default() };
        for index in 0..state.jobs.len() {
            if let Err(error) = self.capture_job(state, index, closing, &mut captured) {
                state.fail(index, error);
            }
            let job = &state.jobs[index];
            if let (Some(storage), Err(_)) = (self.storage(), &job.task) {
                storage.forget(&job.object.name.qualified());
            }
            captured.standings.insert(job.object.id, Standing { feed: job.durable.feed.clone(), job: job.record() });
        }
        if !state.is_durable {
            return Ok(captured);
        }
        for object in &state.catalog.objects {
            if state.check_readable(object).is_err() {
                // Its rows go back to the last snapshot, but what was acknowledged stays so.
                let saved = captured.standings.get_mut(&object.id).and_then(|standing| standing.feed.as_mut());
                if let (Some(saved), Some(feed)) = (saved, state.feeds.get(&object.id)) {
                    saved.groups.by_name = feed.groups.record.by_name.clone();
                    saved.cursors = feed.cursors.clone();
                }
                continue;
            }
            let readers = state.jobs.iter().filter(|job| job.object.depends_on(&object.name));
            let readers = readers.map(|job| &captured.standings[&job.object.id].job);
            let wanted = readers.filter_map(|job| job.positions.get(&*object.name.local)).min().copied();
            if let Some(feed) = state.feeds.get_mut(&object.id) {
                let owner = object.name.qualified();
                let record = feed.save(&owner, wanted.unwrap_or(u64::MAX), &self.row_ids, &mut captured.changes)?;
                captured.standings.entry(object.id).or_default().feed = Some(record);
            }
        }
        Ok(captured)
    }

    fn capture_job(&self, state: &mut State, index: usize, closing: bool, captured: &mut Captured) -> Result<()> {
        let job = &mut state.jobs[index];
        let Ok(task) = &mut job.task else { return Ok(()) };
        let mut operators = BTreeMap::new();
        if state.is_durable && task.has_started && (task.flow.has_changed() || job.captured.is_none()) {
            let capture =
                task.save(&mut state.feeds, Moment { commit: state.commit, now: self.now() }, &self.row_ids)?;
            (job.captured, operators) = (Some(capture.saved), capture.operators);
        }
        if !state.is_durable {
            task.flow.committed_in_memory();
        }
        let closing = closing || job.is_suspended || job.is_paused || task.has_ended();
        if let Output::Sink(sink) = &mut task.output {
            let number = self.storage().map_or(0, |storage| storage.number() + 1);
            captured.sinks.push((job.object.id, guarded(|| sink.prepare(number, closing))?));
        }
        let owner = job.object.name.qualified();
        operators.into_iter().for_each(|(id, changes)| changes.stage(&owner, &id, &mut captured.changes));
        Ok(())
    }
}
