//! Finds the slots whose time has come without looking at the others.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::by_time;

/// Timers cannot be cancelled and are not saved: check that a slot is still due, and set timers again on restore.
///
/// Those that [`due`](Self::due) finds not due yet are sorted together into a run, which costs little when times
/// mostly rise, as event times do. The others are never sorted.
#[derive(Debug, Default)]
pub struct Timers {
    recent: Vec<(i64, u32)>,
    /// How many of those have been taken or put in a run.
    seen: usize,
    runs: BinaryHeap<Run>,
    in_runs: usize,
}

/// Latest first, so that what is due comes off the end. Never empty.
#[derive(Debug, PartialEq, Eq)]
struct Run(Vec<(i64, u32)>);

impl Run {
    fn earliest(&self) -> i64 {
        self.0[self.0.len() - 1].0
    }
}

impl Ord for Run {
    fn cmp(&self, other: &Self) -> Ordering {
        other.earliest().cmp(&self.earliest())
    }
}

impl PartialOrd for Run {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Timers {
    #[inline]
    pub fn set(&mut self, time: i64, slot: u32) {
        self.recent.push((time, slot));
    }

    /// Takes up to `most` timers from before `bound`, in no set order. A bound of `i64::MAX` takes any.
    pub fn due(&mut self, bound: i64, most: usize) -> Vec<(i64, u32)> {
        let is_due = |time: i64| time < bound || bound == i64::MAX;
        let mut due = Vec::new();
        while due.len() < most && self.runs.peek().is_some_and(|run| is_due(run.earliest())) {
            let Some(Run(mut run)) = self.runs.pop() else { break };
            let kept = run.partition_point(|&(time, _)| !is_due(time)).max(run.len().saturating_sub(most - due.len()));
            self.in_runs -= run.len() - kept;
            due.extend(run.drain(kept..).rev());
            if !run.is_empty() {
                if run.len() < run.capacity() / 4 {
                    run.shrink_to_fit();
                }
                self.runs.push(Run(run));
            }
        }
        let mut later = Vec::new();
        while due.len() < most && self.seen < self.recent.len() {
            let next = &self.recent[self.seen..];
            let next = &next[..next.len().min(most - due.len())];
            self.seen += next.len();
            if next.iter().all(|timer| is_due(timer.0)) {
                due.extend_from_slice(next);
            } else {
                next.iter().for_each(|&timer| if is_due(timer.0) { due.push(timer) } else { later.push(timer) });
            }
        }
        if self.seen == self.recent.len() {
            self.recent.clear();
            self.seen = 0;
        }
        self.add_run(&later);
        due
    }

    /// The time of the next timer that is `wanted`. Drops those before it, and may drop others that are not.
    pub fn earliest_wanted(&mut self, wanted: impl Fn(i64, u32) -> bool) -> Option<i64> {
        let unseen = self.recent.drain(..).skip(std::mem::take(&mut self.seen));
        let recent: Vec<_> = unseen.filter(|&(time, slot)| wanted(time, slot)).collect();
        self.add_run(&recent);
        loop {
            let Run(run) = self.runs.peek()?;
            let kept = run.iter().rposition(|&(time, slot)| wanted(time, slot)).map_or(0, |last| last + 1);
            if kept == run.len() {
                return Some(run[kept - 1].0);
            }
            let Run(mut run) = self.runs.pop()?;
            self.in_runs -= run.len() - kept;
            run.truncate(kept);
            if kept > 0 {
                self.runs.push(Run(run));
            }
        }
    }

    fn add_run(&mut self, timers: &[(i64, u32)]) {
        if timers.is_empty() {
            return;
        }
        self.in_runs += timers.len();
        let run = match timers.is_sorted_by_key(|&(time, _)| time) {
            true => timers.iter().rev().copied().collect(),
            false => {
                let times: Vec<i64> = timers.iter().map(|&(time, _)| time).collect();
                by_time(&times).iter().rev().map(|&at| timers[at as usize]).collect()
            }
        };
        self.runs.push(Run(run));
    }

    pub fn bytes(&self) -> usize {
        16 * (self.recent.capacity() + self.in_runs) + 24 * self.runs.capacity()
    }
}
