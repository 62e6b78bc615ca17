//! `JOIN WITHIN`: each row probes the other side's recent rows, and waits for as long as a match can still come.

use arrow::array::Array;

use super::matcher::{Matcher, Pairs, in_pieces};
use super::timeline::Timeline;
use super::{IntervalJoinSpec, TABLES, side_of};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::kept::{Keys, restored_integers};
use crate::operators::{Advance, Operator, Output, Size, drop_late};
use crate::state::{ABSENT, Restored, Saver, Timers};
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
    /// By slot. A semi, anti or mark join is done with a row that has matched, and no longer lists it.
    matched: Vec<bool>,
    /// Each row, at the last time that it matches.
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
        let (pairs, done) = matcher.probe(side, batch, &row_keys, &other.rows.kept, |row, key| {
            let (rows, last) = (&other.rows, times[row].saturating_add(last));
            let within = rows.around(key, times[row].saturating_add(first)).1;
            within.take_while(move |&slot| rows.time(slot) <= last).take(if one_will_do { 1 } else { usize::MAX })
        })?;
        if matcher.tracks(1 - side) {
            other.note_matches(matcher, 1 - side, &pairs.slots, output)?;
        }
        let mut matched = vec![false; done];
        if matcher.tracks(side) {
            pairs.rows.iter().for_each(|&row| matched[row as usize] = true);
        }
        let (mut waiting, mut lone) = (Vec::with_capacity(done), Vec::new());
        for row in 0..done {
            let open =
                row_keys[row] != ABSENT && other.bound < i64::MAX && times[row].saturating_add(last) >= other.bound;
            if open && (matcher.emits_pairs() || !matched[row]) {
                waiting.push(row as u32);
            } else if matcher.shows(side, matched[row]) {
                lone.push(row as u32);
            }
        }
        let pairs = if matcher.emits_pairs() { pairs } else { Pairs::default() }.with_lone(&lone);
        for joined in matcher.joined(side, batch, &other.rows.kept, &pairs, |row| matched[row]) {
            output.push(joined?.0);
        }
        let slots = own.rows.insert(batch, &waiting, &row_keys, keys)?;
        own.hold(matcher, &slots, |at| matched[waiting[at] as usize]);
        Ok(done)
    }
}

impl Side {
    fn hold(&mut self, matcher: &Matcher, slots: &[u32], matched: impl Fn(usize) -> bool) {
        self.matched.resize(self.rows.kept.end(), false);
        for (at, &slot) in slots.iter().enumerate() {
            self.matched[slot as usize] = matched(at);
            if matcher.emits_pairs() || !matched(at) {
                self.rows.list(slot);
            }
            self.expiry.set(self.rows.time(slot).saturating_add(self.reach.1), slot);
        }
    }

    fn note_matches(&mut self, matcher: &Matcher, side: usize, slots: &[u32], output: &mut Output) -> Result<()> {
        let is_first = |slot: &u32| !std::mem::replace(&mut self.matched[*slot as usize], true);
        let first: Vec<u32> = slots.iter().copied().filter(is_first).collect();
        self.rows.kept.slots().touch_all(&first);
        if !matcher.emits_pairs() {
            first.iter().for_each(|&slot| self.rows.unlist(slot));
        }
        for slots in first.chunks(BATCH_ROWS).filter(|_| matcher.shows(side, true)) {
            output.push(matcher.lone(side, &self.rows.kept, slots, &vec![true; slots.len()])?);
        }
        Ok(())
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
            while let due @ [_, ..] = &own.expiry.due(bound, BATCH_ROWS)[..] {
                let slots = || due.iter().map(|&(_, slot)| slot);
                if self.matcher.shows(side, false) {
                    let lone: Vec<u32> = slots().filter(|&slot| !own.matched[slot as usize]).collect();
                    output.push(self.matcher.lone(side, &own.rows.kept, &lone, &vec![false; lone.len()])?);
                }
                for slot in slots() {
                    if self.matcher.emits_pairs() || !own.matched[slot as usize] {
                        own.rows.unlist(slot);
                    }
                    own.rows.kept.remove(slot, &mut self.keys);
                }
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
        self.sides[side].hold(&self.matcher, &slots, |row| matches.as_ref().is_some_and(|matches| matches[row] > 0));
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
