//! Who steps the jobs: a background thread in a live database, and otherwise whoever needs them to have caught up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::job::Job;
use super::state::{Round, State};
use super::task::Activity;
use super::{Engine, JobStatus, Mode, threads};
use crate::error::{Error, Result, guarded};
use crate::runtime::Control;

/// How long to sleep while a source or a reader is about to allow more, and at a source's present end.
pub const BRIEFLY: Duration = Duration::from_millis(1);
pub const POLL: Duration = Duration::from_millis(20);
/// How often the figures of queries are refreshed.
pub const REFRESH: Duration = Duration::from_millis(100);

/// Wakes a sleeping thread, or keeps it from its next sleep.
#[derive(Default)]
pub struct Alarm {
    has_rung: Mutex<bool>,
    bell: Condvar,
}

impl Alarm {
    pub fn ring(&self) {
        *self.has_rung.lock() = true;
        self.bell.notify_all();
    }

    fn sleep(&self, longest: Duration) {
        let mut has_rung = self.has_rung.lock();
        self.bell.wait_while_for(&mut has_rung, |has_rung| !*has_rung, longest);
        *has_rung = false;
    }
}

impl Engine {
    /// Starts the background threads, which a database without jobs or storage never needs.
    pub fn start_threads(self: &Arc<Self>) -> Result<()> {
        let mut running = self.threads.lock();
        if running.is_empty() {
            let engine = self.clone();
            running.push(threads::spawn("snapshots", move || engine.take_snapshots())?);
            if self.is_live() {
                let engine = self.clone();
                running.push(threads::spawn("jobs", move || engine.schedule())?);
            }
        }
        self.job_alarm.ring();
        Ok(())
    }

    fn schedule(&self) {
        let mut refreshed = Instant::now();
        while let Ok(mut state) = self.lock() {
            let activity = self.round(&mut state, Round::Background).unwrap_or_default();
            if refreshed.elapsed() >= REFRESH {
                state.tend_subscribers();
                refreshed = Instant::now();
            }
            let idle = if state.subscribers.is_empty() { Duration::from_secs(1) } else { REFRESH };
            MutexGuard::unlock_fair(state);
            if activity.needs_snapshot {
                self.snapshot_alarm.ring();
            }
            if !activity.has_worked {
                self.job_alarm.sleep(if activity.is_waiting {
                    BRIEFLY
                } else if activity.is_polling {
                    POLL
                } else {
                    idle
                });
            }
        }
    }

    fn take_snapshots(&self) {
        let mut last_problem = None;
        loop {
            let interval = self.settings.lock().snapshot_interval;
            self.snapshot_alarm.sleep(interval);
            let problem = match guarded(|| self.snapshot(false)) {
                Err(_) if self.lock().is_err() => return,
                outcome => outcome.err().map(|error| error.to_string()),
            };
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::warn!("a snapshot failed, and will be tried again: {problem}");
            }
            if problem.is_some() {
                std::thread::sleep(interval.min(REFRESH));
            }
            last_problem = problem;
        }
    }

    /// Runs a round. An error here, outside any job, leaves the state in doubt and so closes the database.
    pub fn round(&self, state: &mut State, round: Round) -> Result<Activity> {
        let activity =
            guarded(|| state.round(round, self.now())).inspect_err(|error| state.closed = Some(error.clone()));
        if round == Round::Background {
            self.has_moved.notify_all();
        }
        activity
    }

    pub fn start_jobs(&self) {
        self.state.lock().is_held = false;
        self.job_alarm.ring();
    }

    /// Takes the lock once every job has applied every commit and, unless the database is live, read its sources.
    pub fn caught_up(&self, control: &Control) -> Result<MutexGuard<'_, State>> {
        loop {
            control.check()?;
            let mut state = self.lock()?;
            if std::mem::take(&mut state.is_held) {
                self.job_alarm.ring();
            }
            let activity = self.round(&mut state, if self.is_live() { Round::Commits } else { Round::Sources })?;
            if self.is_live() && activity.is_waiting {
                self.job_alarm.ring();
            }
            if self.is_live() && state.is_behind(control) {
                self.has_moved.wait_for(&mut state, REFRESH);
                continue;
            } else if self.is_live() || !(activity.has_worked || activity.is_waiting) {
                return Ok(state);
            }
            MutexGuard::unlock_fair(state);
            if activity.needs_snapshot {
                self.snapshot(false)?;
            } else if !activity.has_worked {
                std::thread::sleep(BRIEFLY);
            }
        }
    }

    /// Nothing more will be written in this run, so what waits for that may close.
    pub fn end_input(&self, control: &Control) -> Result<()> {
        match &self.options.mode {
            Mode::Replay(_) => self.caught_up(control)?.close_feeds(),
            Mode::UntilCaughtUp { close_before: Some(time) } => {
                let catalog = self.caught_up(control)?.catalog.clone();
                for log in catalog.objects.iter().filter(|object| object.has_own_watermark()) {
                    self.advance_watermark(log, super::time_of(*time))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn wait_for_jobs(&self) -> Result<()> {
        let control = Control::default();
        self.end_input(&control)?;
        drop(self.caught_up(&control)?);
        while self.is_live() && self.lock()?.jobs.iter().any(|job| job.status() == JobStatus::Running) {
            std::thread::sleep(POLL);
        }
        self.snapshot(true)?;
        while self.caught_up(&control)?.jobs.iter().any(Job::is_delivering) {
            std::thread::sleep(POLL);
        }
        let failure = self.lock()?.jobs.iter().find_map(|job| job.task.as_ref().err().cloned());
        failure.map_or(Ok(()), Err)
    }

    /// Stops everything, takes a last snapshot and lets the next process in. A second call waits for the first.
    pub fn close(&self) -> Result<()> {
        self.watches.lock().drain(..).filter_map(|watch| watch.upgrade()).for_each(|watch| watch.cancel());
        let turn = self.snapshot_turn.lock();
        let mut state = self.state.lock();
        let earlier = state.closed.clone();
        let closed = Error::cancelled("the database is closed");
        state.end_subscribers(|_| true, &closed);
        state.jobs.iter_mut().flat_map(|job| &mut job.task).for_each(|task| task.flow.warn());
        state.closed.get_or_insert(closed);
        drop(state);
        let outcome = match earlier {
            None => self.snapshot_in(&turn, true),
            Some(Error::Cancelled(_)) => Ok(()),
            Some(error) => Err(error),
        };
        self.state.lock().jobs.iter_mut().flat_map(|job| &mut job.task).for_each(|task| task.flow.close_sources());
        self.jobs();
        self.storage.lock().take();
        drop(turn);
        self.job_alarm.ring();
        self.snapshot_alarm.ring();
        let running = std::mem::take(&mut *self.threads.lock());
        let others = running.into_iter().filter(|thread| thread.thread().id() != std::thread::current().id());
        others.for_each(|thread| drop(thread.join()));
        outcome
    }
}
