//! `JOIN WITHIN`: each row probes the other side's recent rows, and waits for as long as a match can still come.
//!
//! Rows that would have to be kept are put off until the step ends and its watermarks are known. The side with fewer of
//! them then goes first, after which most rows of the other have met all their matches and are never kept.

use std::collections::VecDeque;

use arrow::array::Array;

use super::matcher::{MOST_PIECES, Matcher, PROBE_ROWS, Pairs, in_pieces};
use super::timeline::Timeline;
use super::{IntervalJoinSpec, TABLES, side_of};
use crate::delta::{BATCH_ROWS, Delta, bytes_of};
use crate::error::Result;
use crate::operators::kept::{Keys, restored_integers};
use crate::operators::{Advance, Operator, Output, Size, drop_late};
use crate::state::{ABSENT, Finger, Restored, Saver, Timers, by_time};
use crate::time::{Time, ticks};

/// The most bytes of rows that are put off. Tests reach it with a few.
const MOST_PUT_OFF: usize = if cfg!(test) { 1 << 10 } else { 16 << 20 };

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
    /// No more rows of this side come before this time, nor does any that is put off.
    bound: i64,
    put_off: PutOff,
    /// By slot, where that matters. A semi, anti or mark join is done with a row that has matched, and forgets it.
    matched: Vec<bool>,
    /// Each row, at its time.
    expiry: Timers,
}

/// Rows that have not been joined yet.
#[derive(Default)]
struct PutOff {
    /// Each with its bytes.
    deltas: VecDeque<(Delta, usize)>,
    rows: usize,
    bytes: usize,
}

impl PutOff {
    fn push(&mut self, delta: Delta) {
        let bytes = bytes_of(&delta);
        (self.rows, self.bytes) = (self.rows + delta.len(), self.bytes + bytes);
        self.deltas.push_back((delta, bytes));
    }

    /// The next rows to join.
    fn front(&self) -> Option<Delta> {
        self.deltas.front().map(|(delta, _)| delta.slice(0, PROBE_ROWS.min(delta.len())))
    }

    fn drop_front(&mut self, rows: usize) {
        self.rows -= rows;
        match self.deltas.pop_front() {
            Some((delta, bytes)) if rows < delta.len() => {
                self.deltas.push_front((delta.slice(rows, delta.len() - rows), bytes));
            }
            whole => self.bytes -= whole.map_or(0, |(_, bytes)| bytes),
        }
    }
}

impl IntervalJoin {
    pub fn new(spec: &IntervalJoinSpec, watermarks: &[Time]) -> Result<Self> {
        let (matcher, pairing) = (Matcher::new(spec.pairing.clone()), &spec.pairing);
        let side = |side: usize, lower: Time, upper: Time| -> Result<Side> {
            let rows = Timeline::new(&pairing.inputs[side], matcher.needed(side), spec.times[side])?;
            let unit = rows.unit();
            let bound = watermarks.get(side).map_or(i64::MIN, |&watermark| unit.ceil(watermark));
            let reach = (unit.ceil(lower), unit.floor(upper));
            Ok(Side { rows, reach, bound, put_off: PutOff::default(), matched: Vec::new(), expiry: Timers::default() })
        };
        let sides =
            [side(0, spec.lower, spec.upper)?, side(1, spec.upper.saturating_neg(), spec.lower.saturating_neg())?];
        Ok(Self { keys: Keys::new(&pairing.inputs[0], &pairing.keys[0])?, grace: spec.grace, sides, matcher })
    }

    /// Whether the other side may still bring a match for some row of `delta`.
    fn may_keep(&self, side: usize, delta: &Delta) -> bool {
        let (own, horizon) = (&self.sides[side], self.horizon(side));
        horizon < i64::MAX && ticks(delta.batch.column(own.rows.column)).iter().rev().any(|&time| time >= horizon)
    }

    /// The rows of `side` before this time have met all their matches. `i64::MAX` stands for all rows.
    fn horizon(&self, side: usize) -> i64 {
        match self.sides[1 - side].bound {
            bound @ (i64::MIN | i64::MAX) => bound,
            bound => bound.saturating_sub(self.sides[side].reach.1),
        }
    }

    fn bytes_put_off(&self) -> usize {
        self.sides.iter().map(|side| side.put_off.bytes).sum()
    }

    /// Joins some of the rows that were put off, and says whether there were any.
    fn take_put_off(&mut self, output: &mut Output) -> Result<bool> {
        let [left, right] = [0, 1].map(|side| self.sides[side].put_off.rows);
        let side = usize::from(left == 0 || (1..left).contains(&right));
        let Some(piece) = self.sides[side].put_off.front() else { return Ok(false) };
        let done = self.take(side, &piece, output)?;
        self.sides[side].put_off.drop_front(done);
        Ok(true)
    }

    /// Joins the first rows of `delta`, and says how many.
    fn take(&mut self, side: usize, delta: &Delta, output: &mut Output) -> Result<usize> {
        let (may_keep, horizon) = (self.may_keep(side, delta), self.horizon(side));
        let Self { matcher, keys, sides: [left, right], .. } = self;
        let (own, other) = if side == 0 { (left, right) } else { (right, left) };
        let (batch, columns) = (&delta.batch, delta.columns(&matcher.pairing.keys[side]));
        let mut row_keys = match may_keep {
            true => keys.intern(&columns, delta.len())?.slots,
            false => keys.table.find(&columns, delta.len())?,
        };
        matcher.mask(side, batch, Some(own.rows.column), &mut row_keys);
        let (times, (first, last)) = (ticks(batch.column(own.rows.column)), own.reach);
        let one_will_do = !matcher.emits_pairs() && matcher.tracks(side) && matcher.pairing.condition.is_none();
        let (most, mut fingers) = (if one_will_do { 1 } else { usize::MAX }, [Finger::default(); 64]);
        let (pairs, done) = Pairs::candidates(&row_keys, |row, key, pairs| {
            other.rows.look_ahead(row, |row| row_keys.get(row).copied());
            let reach = (times[row].saturating_add(first), times[row].saturating_add(last));
            other.rows.pair(row as u32, key, reach, most, &mut fingers[key as usize % 64], pairs);
        });
        let pairs = matcher.passing(side, batch, &other.rows.kept, pairs)?;
        if matcher.tracks(1 - side) {
            other.note_matches(matcher, 1 - side, &pairs.slots, keys, output)?;
        }
        let mut matched = vec![false; done];
        if matcher.tracks(side) {
            pairs.rows.iter().for_each(|&row| matched[row as usize] = true);
        }
        let (mut waiting, mut lone) = (Vec::with_capacity(if may_keep { done } else { 0 }), Vec::new());
        let (emits_pairs, shows) = (matcher.emits_pairs(), [false, true].map(|matched| matcher.shows(side, matched)));
        let undecided = if may_keep || matcher.tracks(side) { done } else { 0 };
        for (row, &time) in times[..undecided].iter().enumerate() {
            let open = may_keep && row_keys[row] != ABSENT && time >= horizon;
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
            } else {
                self.rows.list(slot);
                self.expiry.set(self.rows.time(slot), slot);
            }
        }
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
            self.rows.unlist(slot);
            self.rows.kept.remove(slot, keys);
        }
        Ok(())
    }

    /// Up to a batch of the rows before `horizon`; `None` once there are no more.
    fn expired(&mut self, horizon: i64, matcher: &Matcher) -> Option<Vec<u32>> {
        let mut due = Some(self.expiry.due(horizon, BATCH_ROWS)).filter(|due| !due.is_empty())?;
        if !matcher.emits_pairs() {
            // The timer of a row that has matched outlives it, and its slot may hold another by now.
            due.retain(|&(time, slot)| self.rows.kept.store().slots.is_live(slot) && self.rows.time(slot) == time);
            due.sort_unstable();
            due.dedup();
        }
        Some(due.iter().map(|&(_, slot)| slot).collect())
    }
}

impl Operator for IntervalJoin {
    fn step(&mut self, side: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let mut pieces = 0;
        while self.bytes_put_off() > MOST_PUT_OFF && self.take_put_off(output)? {
            pieces += 1;
            if output.is_full() || pieces == MOST_PIECES {
                return Ok(Some(delta));
            }
        }
        let time = self.sides[side].rows.column;
        let delta = drop_late(&delta, time, self.grace, true, &mut output.dropped)?;
        if self.may_keep(side, &delta) {
            self.sides[side].put_off.push(delta);
            return Ok(None);
        }
        let rest = in_pieces(&delta, output, |piece, _, output| self.take(side, piece, output))?;
        // These are counted when they come again.
        output.dropped.timeless -= rest.as_ref().map_or(0, |rest| rest.batch.column(time).null_count() as u64);
        Ok(rest)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        for pieces in 1.. {
            for (side, &watermark) in self.sides.iter_mut().zip(watermarks).filter(|(side, _)| side.put_off.rows == 0) {
                side.bound = side.rows.unit().ceil(watermark);
            }
            if !self.take_put_off(output)? {
                break;
            } else if output.is_full() || pieces == MOST_PIECES {
                return Ok(Advance::More);
            }
        }
        for side in 0..2 {
            let (horizon, own) = (self.horizon(side), &mut self.sides[side]);
            while let Some(slots) = own.expired(horizon, &self.matcher) {
                if self.matcher.shows(side, false) {
                    let lone: Vec<u32> = slots.iter().copied().filter(|&slot| !own.matched[slot as usize]).collect();
                    output.push(self.matcher.lone(side, &own.rows.kept, &lone, &vec![false; lone.len()])?);
                }
                own.rows.expire(&slots, horizon, &mut self.keys);
                if output.is_full() {
                    return Ok(Advance::More);
                }
            }
            own.rows.tidy();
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
            bytes: self.keys.bytes() + self.bytes_put_off() + self.sides.iter().map(bytes).sum::<usize>(),
        }
    }
}
