//! The files of one partition: which is next, and the work that runs ahead of the rows handed out.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listing::{File, Key};
use super::piece::{Ending, Portion, Step};
use crate::pool::{Pool, Task};

/// How long a CSV file must be unchanged, while a later one exists, for a last line without a line end to be read.
pub const QUIET: Duration = Duration::from_secs(5);

/// A file to be read from where it was left.
#[derive(Clone)]
pub struct Visit {
    pub file: Arc<File>,
    /// Whether its writer has moved on.
    pub is_settled: bool,
}

enum Slot {
    Step(Step),
    Running(Task<Vec<Step>>),
}

#[derive(Default)]
pub struct Partition {
    due: BTreeMap<Key, Visit>,
    /// The steps of the files that have been begun, in order.
    queue: VecDeque<(Arc<Visit>, Slot)>,
    begun: HashSet<Key>,
    /// Files whose end is still to come, which later ones wait for so that rows stay in order; with when that began.
    awaited: BTreeMap<Key, (Ending, Option<Instant>)>,
}

/// How far to work ahead.
pub struct Ahead<'a> {
    pub pool: &'a Pool,
    pub bytes: usize,
    pub portion: Portion,
}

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
        let (mut at, mut bytes) = (0, 0);
        while at == 0 || (ahead.portion.threads > 1 && bytes + ahead.portion.bytes <= ahead.bytes) {
            if at == self.queue.len() {
                let is_free = self.due.first_key_value().is_some_and(|(key, _)| !self.begun.contains(key));
                let Some((key, visit)) = (is_free && self.obstacle().is_none()).then(|| self.due.pop_first()).flatten()
                else {
                    return;
                };
                self.begun.insert(key);
                self.queue.push_back((Arc::new(visit.clone()), Slot::Step(begin(&visit))));
            }
            match &mut self.queue[at].1 {
                slot @ Slot::Step(Step::Work(_)) => {
                    if let Slot::Step(Step::Work(work)) = std::mem::replace(slot, Slot::Step(Step::Gone)) {
                        *slot = Slot::Running(ahead.pool.ahead(work));
                    }
                    bytes += ahead.portion.bytes;
                }
                Slot::Running(task) if task.is_done() => {
                    self.join(at);
                    continue;
                }
                Slot::Running(_) => bytes += ahead.portion.bytes,
                Slot::Step(Step::Rows(piece)) => bytes += piece.bytes().max(ahead.portion.bytes / 16),
                Slot::Step(_) => bytes += ahead.portion.bytes / 32,
            }
            at += 1;
        }
    }

    /// Replaces running work by the steps that it yields. An error is one of them, so that it comes in its turn.
    pub fn join(&mut self, at: usize) {
        if let Some((visit, Slot::Running(task))) = self.queue.remove(at) {
            let steps = task.join().unwrap_or_else(|error| vec![Step::Failed(error)]);
            for (index, step) in steps.into_iter().enumerate() {
                self.queue.insert(at + index, (visit.clone(), Slot::Step(step)));
            }
        }
    }

    /// The next step, or `None` for it while it is being worked on.
    pub fn front(&mut self) -> Option<(Arc<Visit>, Option<&mut Step>)> {
        let (visit, slot) = self.queue.front_mut()?;
        Some((visit.clone(), if let Slot::Step(step) = slot { Some(step) } else { None }))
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
