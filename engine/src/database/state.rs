//! All that the one lock guards, and a round: every job's turn, in order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::Watch;
use super::catalog::{Catalog, Object};
use super::feed::Feeds;
use super::job::Job;
use super::output::Moment;
use super::task::{Activity, Task};
use crate::error::{Error, Result};
use crate::runtime::Control;
use crate::storage::Changes;
use crate::time::Time;

/// A subscriber is stopped once the changes that it has not taken would fill this much memory.
const MOST_BYTES_BEHIND: usize = 256 << 20;

#[derive(Default)]
pub struct State {
    pub catalog: Arc<Catalog>,
    pub feeds: Feeds,
    /// In the order of the catalog, so one round carries a commit through all of them.
    pub jobs: Vec<Job>,
    pub subscribers: Vec<Subscriber>,
    /// The number of the latest commit.
    pub commit: u64,
    /// Tables to be dropped by the next snapshot.
    pub unsaved: Changes,
    /// No snapshot has the present catalog yet, so the log could not be replayed.
    pub has_unsaved_catalog: bool,
    /// Whether there are snapshots for a failed job to go back to.
    pub is_durable: bool,
    /// Whether a job's failure is logged; otherwise the end of the run reports it.
    pub logs_failures: bool,
    /// No job steps yet.
    pub is_held: bool,
    /// Why the database takes no more calls.
    pub closed: Option<Error>,
}

/// An `EMIT` query that follows feeds.
pub struct Subscriber {
    pub task: Task,
    pub watch: Arc<Watch>,
}

/// How much a round does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Round {
    /// Only the waiting commits.
    Commits,
    /// Also a step of every source.
    Sources,
    /// The same, but resting jobs rest.
    Background,
}

impl Subscriber {
    pub fn end(&mut self, error: Option<Error>) {
        self.task.flow.warn();
        self.watch.publish(self.task.flow.stats());
        self.watch.end(error);
    }
}

impl State {
    pub fn job(&self, id: u64) -> Option<&Job> {
        self.jobs.iter().find(|job| job.object.id == id)
    }

    pub fn job_mut(&mut self, object: &Object) -> Result<&mut Job> {
        let job = self.jobs.iter_mut().find(|job| job.object.id == object.id);
        job.ok_or_else(|| Error::sql(format!("{object} was dropped or replaced")))
    }

    /// The error of the job that fills `object`, if that has failed.
    pub fn check_readable(&self, object: &Object) -> Result<()> {
        self.job(object.id).and_then(|job| job.task.as_ref().err()).cloned().map_or(Ok(()), Err)
    }

    /// Whether a job that `control`'s statement waits for has yet to apply some commit.
    pub fn is_behind(&self, control: &Control) -> bool {
        let is_awaited = |job: &Job| control.namespace.get().is_none_or(|own| *own == job.object.name.namespace);
        self.jobs.iter().any(|job| job.is_behind() && is_awaited(job))
    }

    pub fn round(&mut self, round: Round, now: Time) -> Result<Activity> {
        let mut activity = Activity::default();
        let mut latest = Moment { commit: self.commit, now };
        let read_sources = round != Round::Commits;
        // What is behind goes on only in the scheduler's rounds, so that no other tenant's statement does its work.
        let mut behind: Vec<Arc<str>> = Vec::new();
        for index in 0..if self.is_held { 0 } else { self.jobs.len() } {
            let job = &mut self.jobs[index];
            if behind.contains(&job.object.name.namespace) {
                continue;
            } else if job.is_behind() && !read_sources {
                activity.is_waiting = true;
            } else if round == Round::Background && job.rests_until.is_some_and(|until| Instant::now() < until) {
                activity.is_polling = true;
            } else if let (Ok(task), false) = (&mut job.task, job.is_paused || job.is_suspended) {
                match task.take_turn(&mut self.feeds, &mut latest, read_sources) {
                    Ok(own) => activity.merge(own),
                    Err(error) => self.fail(index, error),
                }
            }
            let job = &self.jobs[index];
            behind.extend(job.is_behind().then(|| job.object.name.namespace.clone()));
        }
        self.subscribers.retain_mut(|subscriber| {
            let turn = subscriber.watch.control.check();
            let waits_for_jobs = subscriber.watch.control.namespace.get().is_some_and(|own| behind.contains(own));
            if turn.is_ok() && (waits_for_jobs || (subscriber.task.is_behind && !read_sources)) {
                activity.is_waiting = true;
                return true;
            }
            let turn = turn.and_then(|()| subscriber.task.take_turn(&mut self.feeds, &mut latest, read_sources));
            match turn {
                Ok(own) if !subscriber.task.has_ended() => {
                    activity.merge(own);
                    return true;
                }
                ended => subscriber.end(ended.err()),
            }
            false
        });
        self.commit = latest.commit;
        let holds = self.holds();
        for (id, feed) in &mut self.feeds {
            feed.trim(holds.get(id).copied().unwrap_or(u64::MAX), now)?;
        }
        Ok(activity)
    }

    /// For each feed, the first entry that some reader wants now, or would want after going back to its snapshot.
    fn holds(&self) -> BTreeMap<u64, u64> {
        let mut holds = BTreeMap::new();
        let mut hold = |id: u64, position: u64| {
            holds.entry(id).and_modify(|least: &mut u64| *least = position.min(*least)).or_insert(position);
        };
        let tasks = self.jobs.iter().filter_map(|job| job.task.as_ref().ok());
        for task in tasks.chain(self.subscribers.iter().map(|subscriber| &subscriber.task)) {
            task.inputs
                .list
                .iter()
                .filter(|_| !task.has_ended())
                .for_each(|input| hold(input.object.id, input.position));
        }
        for job in self.jobs.iter().filter(|_| self.is_durable) {
            for (name, &position) in &job.durable.job.positions {
                self.catalog
                    .find(&job.object.name.namespace, name)
                    .into_iter()
                    .for_each(|read| hold(read.id, position));
            }
        }
        holds
    }

    /// Stops a job, and the jobs and queries that read it.
    pub fn fail(&mut self, index: usize, cause: Error) {
        let object = self.jobs[index].object.clone();
        let error = cause.unplaced().context(format!("job {} failed", object.name));
        if self.logs_failures {
            object.warn(&error);
        }
        let stops = |job: &&mut Job| job.object.id == object.id || job.object.depends_on(&object.name);
        for job in self.jobs.iter_mut().filter(stops) {
            if let Ok(task) = &mut job.task {
                task.flow.warn();
                job.last_stats = task.flow.stats();
                job.task = Err(error.clone());
            }
        }
        let reads_it = |read: &Object| read.id == object.id || read.depends_on(&object.name);
        self.end_subscribers(
            |subscriber| subscriber.task.inputs.list.iter().any(|input| reads_it(&input.object)),
            &error,
        );
    }

    pub fn end_subscribers(&mut self, is_meant: impl Fn(&Subscriber) -> bool, error: &Error) {
        for mut subscriber in self.subscribers.extract_if(.., |subscriber| is_meant(subscriber)) {
            subscriber.end(Some(error.clone()));
        }
    }

    /// Publishes the subscribers' figures, and stops those for whom too many changes are being kept.
    pub fn tend_subscribers(&mut self) {
        let mut lagging = Vec::new();
        for Subscriber { task, watch } in &self.subscribers {
            watch.publish(task.flow.stats());
            let kept = task.inputs.list.iter().filter_map(|input| {
                let feed = self.feeds.get(&input.object.id)?;
                let would_free = feed.contents.is_some() || feed.plan.retention.is_some();
                (would_free && feed.entries.bytes() > MOST_BYTES_BEHIND)
                    .then(|| feed.entries.bytes_from(input.position))
            });
            if watch.is_full() && kept.sum::<usize>() > MOST_BYTES_BEHIND {
                lagging.push(watch.clone());
            }
        }
        if !lagging.is_empty() {
            let error = Error::limit(format!("the query fell more than {} MB behind", MOST_BYTES_BEHIND >> 20))
                .with_hint("take its rows faster, or keep them with CREATE STREAM ... AS");
            self.end_subscribers(
                |subscriber| lagging.iter().any(|watch| Arc::ptr_eq(watch, &subscriber.watch)),
                &error,
            );
        }
    }

    /// The end of a replay: ends the feeds of each job that waits for time, unless a paused job owes it rows.
    pub fn close_feeds(&mut self) {
        let paused: Vec<_> = self.jobs.iter().filter(|job| job.is_paused).map(|job| job.object.name.clone()).collect();
        for job in self.jobs.iter_mut().filter(|job| !job.is_paused) {
            let waits = job.object.job_plan().is_ok_and(|plan| plan.planned.waits_for_time);
            if let (Ok(task), true) = (&mut job.task, waits && !paused.iter().any(|name| job.object.depends_on(name))) {
                task.inputs.is_closed = true;
            }
        }
    }

    /// Refuses a write that a job would miss, because a replay has closed its windows.
    pub fn check_open_to_writes(&self, target: &Object) -> Result<()> {
        for job in &self.jobs {
            let Some(task) = job.task.as_ref().ok().filter(|task| task.inputs.is_closed) else { continue };
            let mut followed = task.inputs.list.iter().filter(|input| !input.is_only_looked_up());
            if followed.any(|input| input.object.id == target.id || input.object.depends_on(&target.name)) {
                let name = &job.object.name;
                let hint = format!("RESET JOB {name} starts it afresh; run --until-caught-up leaves windows open");
                let message = format!("a replay has finished job {name}, which would miss new rows of {}", target.name);
                return Err(Error::sql(message).with_hint(hint));
            }
        }
        Ok(())
    }
}
