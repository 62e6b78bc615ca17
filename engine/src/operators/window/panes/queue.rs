//! One key's panes, and the merges that make each of its windows from them.
//!
//! The panes of the latest window are split in two. Each at the front caches the merge of itself and the front ones
//! after it; the back ones are merged in one cache. A window is then two merges, however many panes it has, and when
//! the front has expired the back becomes the front.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::operators::aggregate::{Edit, Slide};

/// Up to so many panes, caches save nothing.
const FEW: usize = 4;
/// A new pane is put in its place at once if no more than so many come after it.
const NEAR: usize = 64;

/// The rows of one key that are in exactly the windows `first..=last`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pane {
    pub first: i64,
    pub last: i64,
    pub slot: u32,
}

/// Where in the bank the state of the pane in `slot` is. Its cache comes next.
pub(super) fn state(slot: u32) -> u32 {
    2 * slot
}

fn cache(pane: &Pane) -> u32 {
    state(pane.slot) + 1
}

/// Windows that are planned but not yet read.
#[derive(Default)]
pub(super) struct Work {
    pub slide: Slide,
    /// The number of each window of the slide.
    pub windows: Vec<i64>,
    /// Panes that others were merged into.
    pub changed: Vec<u32>,
    /// Panes to free once the windows have been read.
    pub spent: Vec<u32>,
}

impl Work {
    fn merge(&mut self, into: u32, from: u32) {
        self.slide.edits.push(Edit::Merge { into, from });
    }
}

#[derive(Default)]
pub(super) struct Queue {
    /// The active panes, by their last window, and then those that may still get rows, by their first.
    panes: VecDeque<Pane>,
    active: usize,
    /// How many of the active panes are the front; 0 if no cache is true. The next holds the back's cache.
    front: usize,
    /// Panes that came far out of order. They take their places when they are near the front, where that is cheap.
    stragglers: Option<Box<Stragglers>>,
}

/// Never empty. Few keys have any, so it is kept in a box.
#[derive(Default)]
struct Stragglers(BinaryHeap<Reverse<Pane>>);

impl Queue {
    pub fn insert(&mut self, pane: Pane) {
        // The active panes are in another order, but all begin before any that is new.
        match self.panes.range(self.active..).rev().take(NEAR).take_while(|&&other| other > pane).count() {
            0 => self.panes.push_back(pane),
            NEAR => self.stragglers.get_or_insert_default().0.push(Reverse(pane)),
            later => self.panes.insert(self.panes.len() - later, pane),
        }
    }

    fn first_straggler(&self) -> Option<Pane> {
        self.stragglers.as_ref()?.0.peek().map(|first| first.0)
    }

    /// The first window from `next` on that has rows.
    pub fn next_window(&self, next: i64) -> Option<i64> {
        if self.active > 0 {
            return Some(next);
        }
        self.panes.front().copied().into_iter().chain(self.first_straggler()).map(|pane| pane.first.max(next)).min()
    }

    fn activate(&mut self, key: u32, window: i64, work: &mut Work) {
        while let Some(pane) = self.first_straggler().filter(|pane| pane.first <= window) {
            self.stragglers.take_if(|stragglers| stragglers.0.pop().is_some() && stragglers.0.is_empty());
            let earlier = self.panes.range(self.active..).take_while(|&&other| other < pane).count();
            self.panes.insert(self.active + earlier, pane);
        }
        while let Some(&pane) = self.panes.get(self.active).filter(|pane| pane.first <= window) {
            work.slide.entering.push((key, state(pane.slot)));
            // Panes that expire together are made one, unless that would spoil the caches.
            let goes_after = |other: &&Pane| other.last > pane.last || (other.last == pane.last && self.front == 0);
            let place = self.active - self.panes.range(..self.active).rev().take_while(goes_after).count();
            if place == self.active {
                self.active += 1;
                if self.front > 0 {
                    let back = cache(&self.panes[self.front]);
                    work.slide.edits.extend((place == self.front).then_some(Edit::Clear(back)));
                    work.merge(back, state(pane.slot));
                }
                continue;
            }
            self.front = 0;
            self.panes.remove(self.active);
            if self.panes[place].last == pane.last {
                work.merge(state(self.panes[place].slot), state(pane.slot));
                work.slide.joins.extend(work.slide.edits.last());
                work.changed.push(self.panes[place].slot);
                work.spent.push(pane.slot);
            } else {
                self.panes.insert(place, pane);
                self.active += 1;
            }
        }
    }

    /// Plans the next window of `key`, whose result goes to the empty slot `scratch`.
    pub fn plan(&mut self, key: u32, window: i64, scratch: u32, work: &mut Work) {
        work.windows.push(window);
        work.slide.keys.push(key);
        work.slide.results.push(scratch);
        self.activate(key, window, work);
        if self.active <= FEW {
            self.front = 0;
            self.panes.range(..self.active).for_each(|pane| work.merge(scratch, state(pane.slot)));
        } else {
            if self.front == 0 {
                self.front = self.active;
                let mut later = None;
                for pane in self.panes.range(..self.active).rev() {
                    work.slide.edits.push(Edit::Clear(cache(pane)));
                    work.merge(cache(pane), state(pane.slot));
                    later.replace(cache(pane)).into_iter().for_each(|later| work.merge(cache(pane), later));
                }
            }
            work.merge(scratch, cache(&self.panes[0]));
            if self.front < self.active {
                work.merge(scratch, cache(&self.panes[self.front]));
            }
        }
        while self.active > 0 && self.panes[0].last <= window {
            work.slide.leaving.push((key, state(self.panes[0].slot)));
            work.spent.extend(self.panes.pop_front().map(|pane| pane.slot));
            (self.active, self.front) = (self.active - 1, self.front.saturating_sub(1));
        }
    }
}
