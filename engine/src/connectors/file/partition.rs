//! The files of one partition: which is next, and the work that runs ahead of the rows handed out.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listing::{File, Key};
use super::piece::{Ending, Step};
use crate::pool::Pool;

/// How long a CSV file must be unchanged, while a later one exists, for a last line without a line end to be read.
pub const QUIET: Duration = Duration::from_secs(5);

/// A file to be read from where it was left.
#[derive(Clone)]
pub struct Visit {
    pub file: Arc<File>,
    /// Whether its writer has moved on.
    pub is_settled: bool,
}

#[derive(Default)]
pub struct Partition {
    due: BTreeMap<Key, Visit>,
    /// The steps of the files that have been begun, in order.
    queue: VecDeque<(Arc<Visit>, Step)>,
    begun: HashSet<Key>,
    /// Files whose end is still to come, which later ones wait for so that rows stay in order; with when that began.
    awaited: BTreeMap<Key, (Ending, Option<Instant>)>,
}

/// How far to work ahead.
pub struct Ahead<'a> {
    pub pool: &'a Pool,
    /// How many bytes are enough, unless it takes more to give every thread some work.
    pub enough: usize,
    pub most: usize,
}

/// The least that a step counts for, which bounds how many small files are open or decoded.
const LEAST_BYTES: usize = 32 << 10;

impl Partition {
    pub fn add(&mut self, visit: Visit) {
        self.due.insert(visit.file.key.clone(), visit);
    }

    /// Forgets the files that have gone before they were begun.
    pub fn retain(&mut self, present: &HashSet<&Key>) {
        self.due.retain(|key, _| present.contains(key));
        self.awaited.retain(|key, _| present.contains(key));
    }

    pub fn has_begun(&self, key: &Key) -> bool {
        self.begun.contains(key)
    }

    /// The file that the next one waits for, and why.
    pub fn obstacle(&mut self) -> Option<(&Key, Ending)> {
        let (next, _) = self.due.first_key_value()?;
        self.awaited.range_mut::<Key, _>(..next).find_map(|(key, (ending, since))| {
            // A file that keeps growing has a writer of its own, and is waited for only once.
            let waits = *ending == Ending::Unfinished || since.get_or_insert_with(Instant::now).elapsed() < 2 * QUIET;
            waits.then_some((key, *ending))
        })
    }

    /// Starts the work that is nearest the front, and begins more files, until enough is decoded or under way.
    pub fn work_ahead(&mut self, ahead: &Ahead, begin: impl Fn(&Visit) -> Step) {
        let (mut at, mut bytes, threads) = (0, 0, ahead.pool.threads());
        let has_room = |bytes: usize, more: usize| {
            bytes == 0 || bytes + more <= ahead.enough.max((threads + 1).saturating_mul(more)).min(ahead.most)
        };
        while at == 0 || threads > 1 {
            if at == self.queue.len() {
                let is_free = self.due.first_key_value().is_some_and(|(key, _)| !self.begun.contains(key));
                let may_begin = is_free && bytes <= ahead.most && self.obstacle().is_none();
                let Some((key, visit)) = may_begin.then(|| self.due.pop_first()).flatten() else { return };
                self.begun.insert(key);
                self.queue.push_back((Arc::new(visit.clone()), begin(&visit)));
            }
            let step = &mut self.queue[at].1;
            let more = match step {
                &mut Step::Work(_, more) if has_room(bytes, more) => {
                    *step = std::mem::replace(step, Step::Gone).started(ahead.pool);
                    more
                }
                Step::Work(..) => return,
                Step::Running(task, _) if task.is_done() => {
                    self.join(at);
                    continue;
                }
                Step::Running(_, more) => *more,
                Step::Rows(piece) => piece.bytes,
                _ => 0,
            };
            (at, bytes) = (at + 1, bytes + more.max(LEAST_BYTES));
        }
    }

    /// Replaces running work by the steps that it yields. An error is one of them, so that it comes in its turn.
    pub fn join(&mut self, at: usize) {
        if let Some((visit, Step::Running(task, _))) = self.queue.remove(at) {
            let steps = task.join().unwrap_or_else(|error| vec![Step::Failed(error)]);
            for (index, step) in steps.into_iter().enumerate() {
                self.queue.insert(at + index, (visit.clone(), step));
            }
        }
    }

    pub fn front(&mut self) -> Option<(Arc<Visit>, &mut Step)> {
        self.queue.front_mut().map(|(visit, step)| (visit.clone(), step))
    }

    pub fn pop(&mut self) {
        self.queue.pop_front();
    }

    /// Ends the visit at the front. If its file is awaited, those begun after it are put back.
    pub fn leave(&mut self, key: &Key, ending: Ending) {
        self.queue.pop_front();
        self.begun.remove(key);
        if !matches!(ending, Ending::OpenLine | Ending::Unfinished) {
            self.awaited.remove(key);
            return;
        }
        self.awaited.entry(key.clone()).or_insert((ending, None)).0 = ending;
        for (visit, _) in self.queue.drain(..) {
            self.due.entry(visit.file.key.clone()).or_insert_with(|| Visit::clone(&visit));
        }
        self.begun.clear();
    }
}
