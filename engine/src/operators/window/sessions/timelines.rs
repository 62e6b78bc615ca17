//! Each key's spans: stretches of time whose rows are sure to share a session.
//!
//! Without a longest duration a span is a whole session. With one, an earlier row can still move where sessions are
//! cut, so each time has a span of its own until the watermark passes it and it joins its session's first span.

use std::cmp::Ordering;

use crate::operators::aggregate::Edit;
use crate::operators::held::Held;
use crate::state::{Slots, SortedSlots, Timers, entry, prefetch};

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
    pub key: u32,
    pub touched: bool,
    pub absorbed: bool,
}

#[derive(Default)]
struct Timeline {
    spans: SortedSlots,
    /// When its timer is set for, which may be too early.
    timer: Option<i64>,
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
    /// Each key's first time.
    pub held: Held,
    keys: Vec<Timeline>,
    timers: Timers,
}

impl Timelines {
    pub fn new(rule: Rule) -> Self {
        let (slots, spans, held, keys, timers) = Default::default();
        Self { rule, slots, spans, held, keys, timers }
    }

    pub fn grow(&mut self, keys: usize) {
        self.keys.resize_with(keys, Timeline::default);
    }

    pub fn of_key(&self, key: u32) -> &SortedSlots {
        &self.keys[key as usize].spans
    }

    pub fn keys_of(&self, spans: &[u32]) -> Vec<u32> {
        spans.iter().map(|&span| self.spans[span as usize].key).collect()
    }

    fn wake(&mut self, key: u32, time: i64) {
        let timer = &mut self.keys[key as usize].timer;
        if timer.is_none_or(|set| time < set) {
            *timer = Some(time);
            self.timers.set(time, key);
        }
    }

    /// Sees to it that the key is looked at once the watermark passes what may settle or close because of `span`.
    #[inline]
    fn watch(&mut self, span: u32, is_first: bool) {
        let Span { first, last, key, .. } = self.spans[span as usize];
        if is_first {
            self.held.set(key, first);
        }
        match self.rule.longest {
            Some(_) => self.wake(key, first),
            None if is_first => self.wake(key, self.rule.reach(first, last)),
            None => {}
        }
    }

    /// Adds a span for a row. `is_last` says that it comes after all others of its key.
    #[inline]
    fn add(&mut self, key: u32, time: i64, is_last: bool) -> u32 {
        let span = self.slots.allocate();
        *entry(&mut self.spans, span) =
            Span { first: time, last: time, anchor: time, key, touched: false, absorbed: false };
        let against = |other: u32| if is_last { Ordering::Less } else { self.spans[other as usize].first.cmp(&time) };
        let is_first = self.keys[key as usize].spans.insert(span, against);
        self.watch(span, is_first);
        span
    }

    /// Fetches the timeline of a key that comes some way after `at`, and the span that `end` picks of a nearer one.
    #[inline(always)]
    fn look_ahead(&self, at: usize, key: impl Fn(usize) -> Option<u32>, end: impl Fn(&SortedSlots) -> Option<u32>) {
        const FITS_CACHE: usize = 512;
        if self.keys.len() > FITS_CACHE
            && let (Some(near), Some(middle), Some(far)) = (key(at + 5), key(at + 10), key(at + 16))
        {
            prefetch(&self.keys, far as usize);
            self.held.prefetch(far);
            self.of_key(middle).prefetch();
            prefetch(&self.spans, end(self.of_key(near)).unwrap_or(0) as usize);
        }
    }

    /// The last span that starts by `time`, and the one after it.
    fn around(&self, key: u32, time: i64) -> (Option<u32>, Option<u32>) {
        let (mut before, mut after) = self.of_key(key).split(|span| self.spans[span as usize].first <= time);
        (before.next(), after.next())
    }

    pub fn widen(&mut self, slot: u32, first: i64, last: i64) {
        let span = &mut self.spans[slot as usize];
        span.last = span.last.max(last);
        if first < span.first {
            span.first = first;
            let key = span.key;
            self.watch(slot, self.of_key(key).first() == Some(slot));
        }
    }

    /// The span for each row. Where a row bridges two, one is taken out and its merge into the other is noted.
    pub fn place_all(&mut self, keys: &[u32], times: &[i64], merges: &mut Vec<Edit>) -> Vec<u32> {
        let place = |(row, (&key, &time)): (usize, (&u32, &i64))| {
            self.look_ahead(row, |row| keys.get(row).copied(), SortedSlots::last);
            self.place(key, time, merges)
        };
        keys.iter().zip(times).enumerate().map(place).collect()
    }

    #[inline]
    fn place(&mut self, key: u32, time: i64, merges: &mut Vec<Edit>) -> u32 {
        let gap = if self.rule.longest.is_some() { 0 } else { self.rule.gap };
        let Some(latest) = self.of_key(key).last() else { return self.add(key, time, true) };
        let span = &mut self.spans[latest as usize];
        if time > span.last + gap {
            return self.add(key, time, true);
        } else if time >= span.first {
            span.last = span.last.max(time);
            return latest;
        }
        let (before, after) = self.around(key, time);
        let before = before.filter(|&span| time <= self.spans[span as usize].last + gap);
        match (before, after.filter(|&span| self.spans[span as usize].first <= time + gap)) {
            (None, None) => self.add(key, time, false),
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

    fn merge(&mut self, into: u32, from: u32, merges: &mut Vec<Edit>) {
        let Span { first, last, key, .. } = self.spans[from as usize];
        self.keys[key as usize].spans.remove(|other| self.spans[other as usize].first.cmp(&first));
        self.spans[from as usize].absorbed = true;
        self.widen(into, first, last);
        self.slots.touch(into);
        merges.push(Edit::Merge { into, from });
    }

    /// The span that was saved with this anchor.
    pub fn anchored(&mut self, key: u32, anchor: i64) -> u32 {
        let (before, _) = self.around(key, anchor);
        before
            .filter(|&span| self.spans[span as usize].anchor == anchor)
            .unwrap_or_else(|| self.add(key, anchor, false))
    }

    /// Takes out some, and at most four times `most`, of the sessions that no row from `bound` on can join; `None` once there are no more.
    pub fn close(&mut self, bound: i64, most: usize) -> Option<Closed> {
        // A key that finds no room is set again, so few are taken at a time.
        const KEYS: usize = 512;
        let mut closed = None::<Closed>;
        while closed.as_ref().is_none_or(|closed| closed.sessions.len() + closed.merges.len() < most)
            && let due @ [_, ..] = &self.timers.due(bound, KEYS)[..]
        {
            let closed = closed.get_or_insert_default();
            for (at, &(time, key)) in due.iter().enumerate() {
                self.look_ahead(at, |at| due.get(at).map(|&(_, key)| key), SortedSlots::first);
                if self.keys[key as usize].timer.take_if(|set| *set == time).is_some() {
                    self.close_key(key, bound, 4 * most, closed);
                }
            }
        }
        closed
    }

    fn close_key(&mut self, key: u32, bound: i64, most: usize, closed: &mut Closed) {
        let sessions_before = closed.sessions.len();
        if self.rule.longest.is_none() {
            self.of_key(key).iter().take(32).for_each(|span| prefetch(&self.spans, span as usize));
            self.keys[key as usize].spans.take_while(|span| {
                let is_over = self.spans[span as usize].last + self.rule.gap < bound && closed.sessions.len() < most;
                if is_over {
                    closed.sessions.push(span);
                }
                is_over
            });
        }
        while let Some(head) = self.of_key(key).first() {
            let Span { first, last, .. } = self.spans[head as usize];
            let reach = self.rule.reach(first, last);
            let next = self.rule.longest.and_then(|_| self.of_key(key).iter().nth(1));
            let joining = next.map(|next| (next, self.spans[next as usize].first)).filter(|&(_, time)| time <= reach);
            match joining {
                Some((next, time)) if time < bound => self.merge(head, next, &mut closed.merges),
                None if reach < bound && closed.sessions.len() < most => {
                    closed.sessions.extend(self.keys[key as usize].spans.pop_first());
                }
                _ => {
                    if closed.sessions.len() > sessions_before {
                        self.held.set(key, first);
                    }
                    return self.wake(key, joining.map_or(reach, |(_, time)| time));
                }
            }
        }
        closed.keys.push(key);
    }

    pub fn bytes(&self) -> usize {
        let keys = size_of::<Timeline>() * self.keys.capacity() + self.timers.bytes() + self.held.bytes();
        keys + self.slots.bytes() + (size_of::<Span>() + 4) * self.spans.capacity()
    }
}
