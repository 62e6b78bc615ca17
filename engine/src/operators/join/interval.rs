//! `JOIN WITHIN`: each row probes the other side's recent rows, and waits for as long as a match can still come.

use arrow::array::Array;

use super::matcher::{Matcher, Pairs, in_pieces};
use super::timeline::Timeline;
use super::{IntervalJoinSpec, TABLES, side_of};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::kept::{Keys, restored_integers};
use crate::operators::{Advance, Operator, Output, Size, drop_late};
use crate::state::{ABSENT, Finger, Restored, Saver, Timers, by_time};
use crate::time::{Time, ticks};

pub struct IntervalJoin {
    matcher: Matcher,
    grace: Time,
    keys: Keys,
    sides: [Side; 2],
}

struct Side {
    rows: Timeline,
    /// The first and last of the other side's times that a row matches, relative to its own.
    reach: (i64, i64),
    /// No more rows of this side come before this time.
    bound: i64,
    /// By slot, where that matters. A semi, anti or mark join is done with a row that has matched, and forgets it.
    matched: Vec<bool>,
    /// Each key, at the last time that its first row matches. A timer that is out of date finds nothing to do.
    expiry: Timers,
}

impl IntervalJoin {
    pub fn new(spec: &IntervalJoinSpec, watermarks: &[Time]) -> Result<Self> {
        let (matcher, pairing) = (Matcher::new(spec.pairing.clone()), &spec.pairing);
        let side = |side: usize, lower: Time, upper: Time| -> Result<Side> {
            let rows = Timeline::new(&pairing.inputs[side], matcher.needed(side), spec.times[side])?;
            let unit = rows.unit();
            let bound = watermarks.get(side).map_or(i64::MIN, |&watermark| unit.ceil(watermark));
            let reach = (unit.ceil(lower), unit.floor(upper));
            Ok(Side { rows, reach, bound, matched: Vec::new(), expiry: Timers::default() })
        };
        let sides =
            [side(0, spec.lower, spec.upper)?, side(1, spec.upper.saturating_neg(), spec.lower.saturating_neg())?];
        Ok(Self { keys: Keys::new(&pairing.inputs[0], &pairing.keys[0])?, grace: spec.grace, sides, matcher })
    }

    /// Joins the first rows of `delta`, and says how many.
    fn take(&mut self, side: usize, delta: &Delta, output: &mut Output) -> Result<usize> {
        let Self { matcher, keys, sides: [left, right], .. } = self;
        let (own, other) = if side == 0 { (left, right) } else { (right, left) };
        let (batch, columns) = (&delta.batch, delta.columns(&matcher.pairing.keys[side]));
        let mut row_keys = match other.bound {
            i64::MAX => keys.table.find(&columns, delta.len())?,
            _ => keys.intern(&columns, delta.len())?.slots,
        };
        matcher.mask(side, batch, Some(own.rows.column), &mut row_keys);
        let (times, (first, last)) = (ticks(batch.column(own.rows.column)), own.reach);
        let one_will_do = !matcher.emits_pairs() && matcher.tracks(side) && matcher.pairing.condition.is_none();
        let mut fingers = [Finger::default(); 64];
        let (pairs, done) = Pairs::candidates(&row_keys, |row, key, pairs| {
            other.rows.look_ahead(row, |row| row_keys.get(row).copied());
            let reach = (times[row].saturating_add(first), times[row].saturating_add(last));
            other.rows.within(key, reach, &mut fingers[key as usize % 64], |slot| {
                pairs.push(row as u32, slot);
                !one_will_do
            });
        });
        let pairs = matcher.passing(side, batch, &other.rows.kept, pairs)?;
        if matcher.tracks(1 - side) {
            other.note_matches(matcher, 1 - side, &pairs.slots, keys, output)?;
        }
        let mut matched = vec![false; done];
        if matcher.tracks(side) {
            pairs.rows.iter().for_each(|&row| matched[row as usize] = true);
        }
        let (mut waiting, mut lone, times) = (Vec::with_capacity(done), Vec::new(), &times[..done]);
        let (emits_pairs, shows) = (matcher.emits_pairs(), [false, true].map(|matched| matcher.shows(side, matched)));
        for (row, time) in times.iter().enumerate() {
            let open = row_keys[row] != ABSENT && other.bound < i64::MAX && time.saturating_add(last) >= other.bound;
            if open && (emits_pairs || !matched[row]) {
                waiting.push(row as u32);
            } else if shows[usize::from(matched[row])] {
                lone.push(row as u32);
            }
        }
        let pairs = if matcher.emits_pairs() { pairs } else { Pairs::default() }.with_lone(&lone);
        for joined in matcher.joined(side, batch, &other.rows.kept, &pairs, |row| matched[row]) {
            output.push(joined?.0);
        }
        let mut slots = own.rows.insert(batch, &waiting, &row_keys, keys)?;
        // Where keys have many rows each, sorting them first is cheaper than finding each one's place.
        if waiting.len() > 16 * keys.table.len() {
            let order = by_time(&waiting.iter().map(|&row| times[row as usize]).collect::<Vec<_>>());
            [slots, waiting] = [slots, waiting].map(|items| order.iter().map(|&at| items[at as usize]).collect());
        }
        own.hold(matcher, side, &slots, keys, |at| matched[waiting[at] as usize]);
        Ok(done)
    }
}

impl Side {
    fn hold(
        &mut self,
        matcher: &Matcher,
        side: usize,
        slots: &[u32],
        keys: &mut Keys,
        matched: impl Fn(usize) -> bool,
    ) {
        if matcher.tracks(side) {
            self.matched.resize(self.rows.kept.end(), false);
            slots.iter().enumerate().for_each(|(at, &slot)| self.matched[slot as usize] = matched(at));
        }
        for (at, &slot) in slots.iter().enumerate() {
            self.rows.look_ahead(at, |at| slots.get(at).map(|&slot| self.rows.kept.key(slot)));
            if !matcher.emits_pairs() && matched(at) {
                self.rows.kept.remove(slot, keys);
            } else if self.rows.list(slot) {
                self.watch(self.rows.kept.key(slot), self.rows.time(slot));
            }
        }
    }

    /// Notes the time of the first row of `key`.
    #[inline]
    fn watch(&mut self, key: u32, time: i64) {
        self.expiry.set(time.saturating_add(self.reach.1), key);
    }

    fn note_matches(
        &mut self,
        matcher: &Matcher,
        side: usize,
        slots: &[u32],
        keys: &mut Keys,
        output: &mut Output,
    ) -> Result<()> {
        let is_first = |slot: &u32| !std::mem::replace(&mut self.matched[*slot as usize], true);
        let first: Vec<u32> = slots.iter().copied().filter(is_first).collect();
        self.rows.kept.slots().touch_all(&first);
        for slots in first.chunks(BATCH_ROWS).filter(|_| matcher.shows(side, true)) {
            output.push(matcher.lone(side, &self.rows.kept, slots, &vec![true; slots.len()])?);
        }
        for &slot in first.iter().filter(|_| !matcher.emits_pairs()) {
            let (key, time) = (self.rows.kept.key(slot), self.rows.time(slot));
            self.rows.unlist(slot);
            self.rows.kept.remove(slot, keys);
            if let Some(next) = self.rows.first_time(key).filter(|&next| next > time) {
                self.watch(key, next);
            }
        }
        Ok(())
    }

    /// Unlists up to a batch of the rows that nothing from `bound` on can match; `None` once there are no more.
    fn expired(&mut self, bound: i64) -> Option<Vec<u32>> {
        let (due, mut slots, last) = (self.expiry.due(bound, BATCH_ROWS / 8), Vec::new(), self.reach.1);
        let is_over = |time: i64| time.saturating_add(last) < bound || bound == i64::MAX;
        for (at, &(_, key)) in due.iter().enumerate() {
            self.rows.look_ahead(at, |at| due.get(at).map(|&(_, key)| key));
            let before = slots.len();
            self.rows.unlist_while(key, |time, slot| {
                let goes = is_over(time) && slots.len() < BATCH_ROWS;
                if goes {
                    slots.push(slot);
                }
                goes
            });
            if let Some(next) = self.rows.first_time(key).filter(|&next| slots.len() > before || is_over(next)) {
                self.watch(key, next);
            }
        }
        (!due.is_empty()).then_some(slots)
    }
}

impl Operator for IntervalJoin {
    fn step(&mut self, side: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let time = self.sides[side].rows.column;
        let delta = drop_late(&delta, time, self.grace, true, &mut output.dropped)?;
        let rest = in_pieces(&delta, output, |piece, _, output| self.take(side, piece, output))?;
        // These are counted when they come again.
        output.dropped.timeless -= rest.as_ref().map_or(0, |rest| rest.batch.column(time).null_count() as u64);
        Ok(rest)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        for (side, &watermark) in self.sides.iter_mut().zip(watermarks) {
            side.bound = side.rows.unit().ceil(watermark);
        }
        for side in 0..2 {
            let (bound, own) = (self.sides[1 - side].bound, &mut self.sides[side]);
            while let Some(slots) = own.expired(bound) {
                if self.matcher.shows(side, false) {
                    let lone: Vec<u32> = slots.iter().copied().filter(|&slot| !own.matched[slot as usize]).collect();
                    output.push(self.matcher.lone(side, &own.rows.kept, &lone, &vec![false; lone.len()])?);
                }
                slots.iter().for_each(|&slot| own.rows.kept.remove(slot, &mut self.keys));
                if output.is_full() {
                    return Ok(Advance::More);
                }
            }
        }
        self.keys.sweep();
        Ok(Advance::DONE)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for (side, own) in self.sides.iter_mut().enumerate() {
            own.rows.save(TABLES[side], &self.keys, saver, self.matcher.tracks(side).then_some(&own.matched))?;
        }
        Ok(())
    }

    fn restore(&mut self, table: &str, mut rows: Restored) -> Result<()> {
        let side = side_of(table)?;
        let slots = self.sides[side].rows.restore(&mut rows, &mut self.keys)?;
        let matches = self.matcher.tracks(side).then(|| restored_integers(&mut rows)).transpose()?;
        let matched = |row: usize| matches.as_ref().is_some_and(|matches| matches[row] > 0);
        self.sides[side].hold(&self.matcher, side, &slots, &mut self.keys, matched);
        Ok(())
    }

    fn size(&self) -> Size {
        let bytes = |side: &Side| side.rows.bytes() + side.matched.capacity() + side.expiry.bytes();
        Size {
            keys: self.keys.table.len(),
            rows: self.sides.iter().map(|side| side.rows.kept.len()).sum(),
            bytes: self.keys.bytes() + self.sides.iter().map(bytes).sum::<usize>(),
        }
    }
}
