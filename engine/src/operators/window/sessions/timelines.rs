//! Each key's spans: stretches of time whose rows are sure to share a session.
//!
//! Without a longest duration a span is a whole session. With one, an earlier row can still move where sessions are
//! cut, so each time has a span of its own until the watermark passes it and it joins its session's first span.
//!
//! A row in order needs only its key's latest span, so new spans are just chained to the one before. They are put in
//! a list that can be searched once an earlier row comes. Each span has a timer, so they close in about the order in
//! which they were made and lie in memory, and since a key's spans close earliest first, it only has to count them.

use std::cmp::Ordering;

use crate::operators::aggregate::Edit;
use crate::operators::held::Held;
use crate::state::{Slots, Sorted, Tagged, Timers, entry, prefetch};

const NEVER: i64 = i64::MAX;

/// Spans by their anchors.
type List = Sorted<Tagged, 5>;

/// What makes a session, in ticks.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub gap: i64,
    pub longest: Option<i64>,
}

impl Rule {
    /// The latest time that can be the next in a session with rows from `first` to `last`.
    #[inline]
    pub fn reach(self, first: i64, last: i64) -> i64 {
        (last + self.gap).min(self.longest.map_or(i64::MAX, |longest| first.saturating_add(longest - 1)))
    }
}

#[derive(Default, Clone, Copy)]
pub(super) struct Span {
    pub first: i64,
    pub last: i64,
    /// The time of the row that made it, which with its key names it for as long as it lives.
    pub anchor: i64,
    /// When its timer is set for: its first time, and after that when it may close.
    alarm: i64,
    pub key: u32,
    /// The span before it, for as long as both are chained.
    previous: u32,
    pub touched: bool,
    pub absorbed: bool,
}

/// One key's spans: first the listed ones, then the chained.
#[derive(Default, Clone, Copy)]
#[repr(align(32))]
struct Timeline {
    /// The last span, and its times.
    latest: u32,
    first: i64,
    last: i64,
    /// The key's list may have closed spans before these.
    listed: u32,
    chained: u32,
}

impl Timeline {
    #[inline]
    fn is_empty(&self) -> bool {
        self.listed | self.chained == 0
    }
}

/// The outcome of [`Timelines::close`].
#[derive(Default)]
pub(super) struct Closed {
    /// To apply before the sessions are read.
    pub merges: Vec<Edit>,
    pub sessions: Vec<u32>,
    /// The keys that have no span left.
    pub keys: Vec<u32>,
}

pub(super) struct Timelines {
    pub rule: Rule,
    pub slots: Slots,
    pub spans: Vec<Span>,
    /// The first times of the spans that the watermark has passed.
    pub held: Held,
    keys: Vec<Timeline>,
    lists: Vec<List>,
    timers: Timers,
}

impl Timelines {
    pub fn new(rule: Rule) -> Self {
        let (slots, spans, held, keys, lists, timers) = Default::default();
        Self { rule, slots, spans, held, keys, lists, timers }
    }

    pub fn grow(&mut self, keys: usize) {
        self.keys.resize_with(keys, Timeline::default);
    }

    pub fn keys_of(&self, spans: &[u32]) -> Vec<u32> {
        spans.iter().map(|&span| self.spans[span as usize].key).collect()
    }

    /// Makes the list of `key` hold exactly its spans.
    pub fn list(&mut self, key: u32) {
        let (timeline, list) = (&mut self.keys[key as usize], entry(&mut self.lists, key));
        let mut closed = timeline.listed as usize..list.len();
        if !closed.is_empty() {
            list.take_while(|_| closed.next().is_some());
        }
        if timeline.chained > 0 {
            let chain = std::iter::successors(Some(timeline.latest), |&span| Some(self.spans[span as usize].previous));
            for span in chain.take(timeline.chained as usize).collect::<Vec<_>>().into_iter().rev() {
                list.insert(Tagged::new(self.spans[span as usize].anchor, span), |_| Ordering::Less);
            }
            timeline.listed += std::mem::take(&mut timeline.chained);
        }
    }

    /// The spans of a [listed](Self::list) key that are anchored before `time`, latest first, and the others.
    #[inline]
    pub fn split(&self, key: u32, time: i64) -> (impl Iterator<Item = u32>, impl Iterator<Item = u32>) {
        let (before, after) = self.lists[key as usize].split(move |span| span.word() < time);
        (before.map(|span| span.slot), after.map(|span| span.slot))
    }

    /// The nearest of each.
    #[inline]
    fn around(&self, key: u32, time: i64) -> [Option<u32>; 2] {
        self.lists[key as usize].around(|span| span.word() < time).map(|span| span.map(|span| span.slot))
    }

    #[inline]
    fn wake(&mut self, span: u32, time: i64) {
        let alarm = &mut self.spans[span as usize].alarm;
        if time < *alarm {
            *alarm = time;
            self.timers.set(time, span);
        }
    }

    #[inline(always)]
    fn make(&mut self, key: u32, time: i64, previous: u32) -> u32 {
        let (slot, touched, absorbed) = (self.slots.allocate(), false, false);
        *entry(&mut self.spans, slot) =
            Span { first: time, last: time, anchor: time, alarm: time, key, previous, touched, absorbed };
        self.timers.set(time, slot);
        slot
    }

    /// Adds a span after all others of its key.
    #[inline(always)]
    fn append(&mut self, key: u32, time: i64) -> u32 {
        let latest = self.make(key, time, self.keys[key as usize].latest);
        let timeline = &mut self.keys[key as usize];
        *timeline = Timeline { latest, first: time, last: time, chained: timeline.chained + 1, ..*timeline };
        latest
    }

    /// Adds a span before the latest of a listed key.
    fn insert(&mut self, key: u32, time: i64) -> u32 {
        let span = self.make(key, time, 0);
        self.lists[key as usize].insert(Tagged::new(time, span), |other| other.word().cmp(&time));
        self.keys[key as usize].listed += 1;
        span
    }

    pub fn widen(&mut self, slot: u32, first: i64, last: i64) {
        let span = &mut self.spans[slot as usize];
        let is_earlier = first < span.first;
        (span.first, span.last) = (span.first.min(first), span.last.max(last));
        let timeline = &mut self.keys[span.key as usize];
        if timeline.latest == slot {
            (timeline.first, timeline.last) = (span.first, span.last);
        }
        if is_earlier {
            self.wake(slot, first);
        }
    }

    /// The span for each row. Where a row bridges two, one is taken out and its merge into the other is noted.
    pub fn place_all(&mut self, keys: &[u32], times: &[i64], merges: &mut Vec<Edit>) -> Vec<u32> {
        let gap = if self.rule.longest.is_some() { 0 } else { self.rule.gap };
        let (mut spans, mut early) = (vec![0; keys.len()], 0);
        for (row, (&key, &time)) in keys.iter().zip(times).enumerate() {
            prefetch(&self.keys, keys.get(row + 24).map_or(0, |&later| later as usize));
            if 8 * early > row {
                self.look_ahead(&keys[row..], &times[row..]);
            }
            let timeline = &mut self.keys[key as usize];
            spans[row] = if timeline.is_empty() | (time > timeline.last + gap) {
                self.append(key, time)
            } else if time >= timeline.first {
                timeline.last = timeline.last.max(time);
                self.spans[timeline.latest as usize].last = timeline.last;
                timeline.latest
            } else {
                early += 1;
                self.place_early(key, time, gap, merges)
            };
        }
        spans
    }

    /// Fetches what early rows will need in three stages, each of which tells where the next is.
    fn look_ahead(&self, keys: &[u32], times: &[i64]) {
        const FITS_CACHE: usize = 8192;
        let Some(&far) = keys.get(12).filter(|_| self.slots.len() > FITS_CACHE) else { return };
        prefetch(&self.lists, far as usize);
        self.lists.get(keys[8] as usize).into_iter().for_each(List::prefetch_all);
        if (keys[4] as usize) < self.lists.len() {
            self.around(keys[4], times[4]).into_iter().flatten().for_each(|span| prefetch(&self.spans, span as usize));
        }
    }

    /// Places a row that comes before its key's latest span.
    #[inline(never)]
    fn place_early(&mut self, key: u32, time: i64, gap: i64, merges: &mut Vec<Edit>) -> u32 {
        self.list(key);
        let [before, after] = self.around(key, time);
        let before = before.filter(|&span| time <= self.spans[span as usize].last + gap);
        match (before, after.filter(|&span| self.spans[span as usize].first <= time + gap)) {
            (None, None) => self.insert(key, time),
            (Some(span), None) | (None, Some(span)) => {
                self.widen(span, time, time);
                span
            }
            (Some(before), Some(after)) => {
                let (early, late) = (self.spans[before as usize], self.spans[after as usize]);
                // The longer is likely to have more values to move.
                let keep_early = early.last.abs_diff(early.first) >= late.last.abs_diff(late.first);
                let (into, from) = if keep_early { (before, after) } else { (after, before) };
                self.merge(into, from, merges);
                into
            }
        }
    }

    /// Both are listed.
    fn merge(&mut self, into: u32, from: u32, merges: &mut Vec<Edit>) {
        let span = &mut self.spans[from as usize];
        (span.absorbed, span.alarm) = (true, NEVER);
        let Span { first, last, anchor, key, .. } = *span;
        self.lists[key as usize].remove(|other| other.word().cmp(&anchor));
        let timeline = &mut self.keys[key as usize];
        timeline.listed -= 1;
        if timeline.latest == from {
            timeline.latest = into;
        }
        self.widen(into, first, last);
        self.slots.touch(into);
        merges.push(Edit::Merge { into, from });
    }

    /// The span that was saved with this anchor.
    pub fn anchored(&mut self, key: u32, anchor: i64) -> u32 {
        let timeline = &self.keys[key as usize];
        if timeline.is_empty() || anchor > timeline.last {
            return self.append(key, anchor);
        }
        self.list(key);
        let [_, next] = self.around(key, anchor);
        next.filter(|&span| self.spans[span as usize].anchor == anchor).unwrap_or_else(|| self.insert(key, anchor))
    }

    /// Takes out some, and at most four times `most`, of the sessions that no row from `bound` on can join; `None` once
    /// there are no more. No row may be placed before then.
    pub fn close(&mut self, bound: i64, most: usize) -> Option<Closed> {
        let due = Some(self.timers.due(bound, most)).filter(|due| !due.is_empty())?;
        let mut closed = Closed { sessions: Vec::with_capacity(due.len()), ..Closed::default() };
        for (at, &(time, slot)) in due.iter().enumerate() {
            if let Some(&(_, far)) = due.get(at + 24) {
                prefetch(&self.spans, far as usize);
                prefetch(&self.keys, self.spans[due[at + 12].1 as usize].key as usize);
            }
            let span = &mut self.spans[slot as usize];
            if span.alarm != time {
                continue;
            }
            span.alarm = NEVER;
            let Span { first, last, key, .. } = *span;
            if self.rule.longest.is_some() {
                self.settle(key, bound, 3 * most, &mut closed);
            } else if last + self.rule.gap < bound {
                self.take_out(slot, key, &mut closed);
                continue;
            } else {
                self.wake(slot, last + self.rule.gap);
            }
            if time == first {
                self.held.set(slot, first);
            }
        }
        Some(closed)
    }

    #[inline(always)]
    fn take_out(&mut self, span: u32, key: u32, closed: &mut Closed) {
        closed.sessions.push(span);
        let timeline = &mut self.keys[key as usize];
        if timeline.listed == 0 {
            timeline.chained -= 1;
        } else {
            timeline.listed -= 1;
            if timeline.listed == 0 {
                self.lists[key as usize] = List::default();
            }
        }
        if timeline.is_empty() {
            closed.keys.push(key);
        }
    }

    /// With a longest duration: joins the spans of `key` before `bound` into sessions, and closes those that it can.
    fn settle(&mut self, key: u32, bound: i64, most: usize, closed: &mut Closed) {
        while !self.keys[key as usize].is_empty() {
            let (head, next) = self.first_two(key);
            let Span { first, last, .. } = self.spans[head as usize];
            let reach = self.rule.reach(first, last);
            match next.map(|next| (next, self.spans[next as usize].first)).filter(|&(_, time)| time <= reach) {
                Some((next, time)) if time < bound => {
                    self.list(key);
                    self.merge(head, next, &mut closed.merges);
                }
                // That span's own timer is still to come.
                Some(_) => return,
                None if reach < bound && closed.sessions.len() < most => {
                    self.spans[head as usize].alarm = NEVER;
                    self.take_out(head, key, closed);
                }
                None => return self.wake(head, reach),
            }
        }
    }

    /// Of a key that has a span.
    fn first_two(&mut self, key: u32) -> (u32, Option<u32>) {
        let Timeline { latest, listed, chained, .. } = self.keys[key as usize];
        if listed + chained == 1 {
            return (latest, None);
        }
        self.list(key);
        let mut spans = self.lists[key as usize].iter().map(|span| span.slot);
        (spans.next().unwrap_or(latest), spans.next())
    }

    /// Frees spans that have closed or been absorbed.
    pub fn free(&mut self, spans: &[u32]) {
        spans.iter().for_each(|&span| self.held.unset(span));
        self.slots.free_all(spans);
    }

    pub fn bytes(&self) -> usize {
        let keys = size_of::<Timeline>() * self.keys.capacity() + size_of::<List>() * self.lists.capacity();
        let span = size_of::<Span>() + if self.lists.is_empty() { 0 } else { 16 };
        keys + self.timers.bytes() + self.held.bytes() + self.slots.bytes() + span * self.spans.capacity()
    }
}
