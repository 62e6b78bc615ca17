//! The join of standard SQL over inputs that grow or change, and the lookup, which never keeps its left rows.
//!
//! Pairs come out as rows arrive. Rows that come out alone wait for the end of the step, so that an update of their
//! match does not show them for a moment.

use arrow::array::{Array, UInt32Array};
use arrow::compute::take;

use super::matcher::{Matcher, Pairs, in_pieces};
use super::side::Side;
use super::witnesses::{self, Witnesses};
use super::{JoinSpec, side_of};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::closing::Closing;
use crate::operators::kept::Keys;
use crate::operators::{Advance, Operator, Output, Size};
use crate::state::{ABSENT, Restored, Saver, SortKey};
use crate::time::{END, START, Time, Unit, ticks};

/// To its stream, a lookup's table is complete at every moment.
const LOOKUP_WATERMARKS: [Time; 2] = [START, END];

pub struct Join {
    matcher: Matcher,
    clock: Option<usize>,
    /// Whether a row that has matched needs no keeping, since it will never be paired or lose its match.
    done_once_matched: bool,
    keys: Keys,
    sides: [Side; 2],
    /// Stands in for the rows of one side, with what finds the keys that both inputs have closed.
    witnesses: Option<(Witnesses, Closing)>,
    lookup: Option<Lookup>,
}

struct Lookup {
    order: Vec<SortKey>,
    /// By key: its table rows are not in that order.
    unsorted: Vec<bool>,
}

impl Join {
    /// `spec` is [simplified](JoinSpec::simplified).
    pub fn new(spec: JoinSpec, watermarks: &[Time]) -> Result<Self> {
        let matcher = Matcher::new(spec.pairing);
        let side = |side: usize| Side::new(&matcher, side, spec.changing[side], spec.clock, spec.emit);
        let mut sides = [side(0)?, side(1)?];
        sides.iter_mut().zip(watermarks).for_each(|(side, &watermark)| side.bound = watermark);
        let by_key = !matcher.emits_pairs() && matcher.pairing.condition.is_none();
        let witnesses = Witnesses::new(usize::from(matcher.tracks(0)), spec.null_aware);
        Ok(Self {
            clock: spec.clock,
            done_once_matched: !matcher.emits_pairs() && spec.changing == [false; 2],
            keys: Keys::new(&matcher.pairing.inputs[0], &matcher.pairing.keys[0])?,
            sides,
            witnesses: by_key.then(|| (witnesses, Closing::new(spec.clock))),
            lookup: None,
            matcher,
        })
    }

    pub fn lookup(spec: JoinSpec) -> Result<Self> {
        let join = Self::new(spec, &LOOKUP_WATERMARKS)?;
        Ok(Self { lookup: Some(Lookup { order: join.sides[1].kept.total_order(&[]), unsorted: Vec::new() }), ..join })
    }

    fn is_null_aware(&self) -> bool {
        self.witnesses.as_ref().is_some_and(|(witnesses, _)| witnesses.null_aware)
    }

    fn watch(&mut self, fresh: &[u32]) -> Result<()> {
        let of_witnesses = self.witnesses.iter_mut().map(|(_, closing)| closing);
        let mut closings = self.sides.iter_mut().map(|side| &mut side.closing).chain(of_witnesses);
        closings.try_for_each(|closing| closing.watch(&self.keys.table, fresh.iter().copied()))
    }

    /// Each row's key, or [`ABSENT`] where it neither matches anything nor needs keeping.
    fn keys_of(&mut self, side: usize, delta: &Delta) -> Result<Vec<u32>> {
        let columns = delta.columns(&self.matcher.pairing.keys[side]);
        let counts_all = self.is_null_aware() && side == 1;
        let mut keys = if self.sides[1 - side].bound == END && !counts_all {
            self.keys.table.find(&columns, delta.len())?
        } else {
            let interned = self.keys.intern(&columns, delta.len())?;
            self.watch(&interned.fresh_slots().collect::<Vec<_>>())?;
            interned.slots
        };
        if !self.is_null_aware() {
            self.matcher.mask(side, &delta.batch, None, &mut keys);
        }
        Ok(keys)
    }

    /// Says of a row whether the other input may still bring its key.
    fn open_rows(&self, side: usize, delta: &Delta) -> impl Fn(usize) -> bool + use<> {
        let bound = self.sides[1 - side].bound;
        let clock = self.clock.map(|clock| delta.batch.column(self.matcher.pairing.keys[side][clock]));
        let clock =
            clock.map(|column| (ticks(column), column.nulls().cloned(), Unit::of(column.data_type()).ceil(bound)));
        move |row| {
            bound != END
                && clock.as_ref().is_none_or(|(times, nulls, bound)| {
                    times[row] >= *bound || nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
                })
        }
    }

    /// Joins the first rows of `delta`, which begins at row `offset` of the step's input, and says how many.
    fn take(&mut self, side: usize, delta: &Delta, offset: usize, output: &mut Output) -> Result<usize> {
        let keys = self.keys_of(side, delta)?;
        if let Some((witnesses, _)) = self.witnesses.as_mut().filter(|(witnesses, _)| witnesses.side == side) {
            for (row, &key) in keys.iter().enumerate().filter(|(_, key)| **key != ABSENT) {
                witnesses.add(key, delta.weight(row), &mut self.keys);
            }
            return Ok(delta.len());
        }
        self.order_table(side, &keys);
        let (pairs, matches) = self.probe(side, delta, &keys)?;
        let is_open = self.open_rows(side, delta);
        let (mut kept, mut lone) = (Vec::new(), Vec::new());
        let only_pairs = self.sides[1 - side].bound == END && !self.matcher.tracks(side);
        for (row, &matches) in matches.iter().enumerate().take(if only_pairs { 0 } else { usize::MAX }) {
            if keys[row] != ABSENT && is_open(row) && !(self.done_once_matched && matches > 0) {
                kept.push(row as u32);
            } else if self.matcher.shows(side, matches > 0) {
                lone.push(row as u32);
            }
        }
        let pairs = if self.matcher.emits_pairs() { pairs } else { Pairs::default() }.with_lone(&lone);
        self.emit(side, delta, offset, pairs, &matches, output)?;
        self.sides[side].apply(delta, &kept, &keys, &matches, &mut self.keys)?;
        Ok(matches.len())
    }

    /// The pairs of the first rows of `delta` and, where it matters, how many matches each of those rows has.
    fn probe(&mut self, side: usize, delta: &Delta, keys: &[u32]) -> Result<(Pairs, Vec<i64>)> {
        if let Some((witnesses, _)) = &self.witnesses {
            let matchable = self.matcher.matchable(side, &delta.batch, None);
            let is_null = |row| matchable.as_ref().is_some_and(|matchable| matchable.is_null(row));
            let matches = keys.iter().enumerate().map(|(row, &key)| witnesses.matches(key, is_null(row)).into());
            return Ok((Pairs::default(), matches.collect()));
        }
        let other = &mut self.sides[1 - side];
        let (pairs, done) = match other.chains.has_shared {
            _ if other.kept.len() == 0 => (Pairs::default(), keys.len()),
            false => (Pairs::of_single(keys.iter().map(|&key| other.chains.head(key)).collect()), keys.len()),
            true => Pairs::candidates(keys, |row, key, pairs| {
                other.chains.iter(key).for_each(|slot| pairs.push(row as u32, slot));
            }),
        };
        let pairs = self.matcher.passing(side, &delta.batch, &other.kept, pairs)?;
        let mut matches = vec![0; done];
        if self.matcher.tracks(side) {
            pairs.iter().for_each(|(row, slot)| matches[row as usize] += other.kept.count(slot));
        }
        if self.matcher.tracks(1 - side) {
            pairs.iter().for_each(|(row, slot)| other.rematch(slot, |before| before + delta.weight(row as usize)));
        }
        Ok((pairs, matches))
    }

    /// Sorts a lookup's table rows before they are probed, since the order in which they came is lost in a restart.
    fn order_table(&mut self, side: usize, keys: &[u32]) {
        let (Some(Lookup { order, unsorted }), table) = (&mut self.lookup, &mut self.sides[1]) else { return };
        if !table.chains.has_shared {
            return;
        }
        unsorted.resize(self.keys.end(), true);
        for &key in keys.iter().filter(|&&key| key != ABSENT) {
            if std::mem::replace(&mut unsorted[key as usize], side == 1) && side == 0 {
                let mut slots: Vec<u32> = table.chains.iter(key).collect();
                slots.sort_by(|&a, &b| table.kept.store().compare(a, b, order));
                table.chains.set(key, &slots);
            }
        }
    }

    fn emit(
        &self,
        side: usize,
        delta: &Delta,
        offset: usize,
        mut pairs: Pairs,
        matches: &[i64],
        output: &mut Output,
    ) -> Result<()> {
        let other = &self.sides[1 - side].kept;
        let copies = |slot: u32| if slot == ABSENT { 1 } else { other.count(slot) };
        if self.lookup.is_some() && other.has_copies && pairs.slots.iter().any(|&slot| copies(slot) > 1) {
            for (row, slot) in std::mem::take(&mut pairs).iter() {
                (0..copies(slot)).for_each(|_| pairs.push(row, slot));
            }
        }
        for joined in self.matcher.joined(side, &delta.batch, other, &pairs, |row| matches[row] > 0) {
            let (batch, rows, slots) = joined?;
            if self.lookup.is_some() {
                let of_rows = |watermarks: &dyn Array| take(watermarks, &UInt32Array::from(rows.to_vec()), None);
                let watermarks = delta.watermarks.as_deref().map(of_rows).transpose()?;
                let weights = delta.weights.as_ref().map(|all| rows.iter().map(|&row| all[row as usize]).collect());
                let sources = rows.iter().map(|&row| row + offset as u32).collect();
                output.push_following(Delta { batch, weights, watermarks }, sources);
            } else if delta.weights.is_none() && !other.has_copies {
                output.push(batch);
            } else {
                let weight = |(&row, &slot): (&u32, &u32)| delta.weight(row as usize).saturating_mul(copies(slot));
                output.push(Delta::weighted(batch, rows.iter().zip(slots).map(weight).collect()));
            }
        }
        Ok(())
    }

    /// Tells the kept rows of keys that gained their first witness or lost their last.
    fn consult_witnesses(&mut self) {
        let Some((witnesses, _)) = &mut self.witnesses else { return };
        let (asking, mut slots) = (&mut self.sides[1 - witnesses.side], Vec::new());
        for key in witnesses.take_changed(&self.keys) {
            let matched = witnesses.matches(key, self.keys.table.has_null(key));
            slots.extend(asking.chains.iter(key));
            slots.drain(..).for_each(|slot| asking.rematch(slot, |_| matched.into()));
        }
    }
}

impl Operator for Join {
    fn step(&mut self, side: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        in_pieces(&delta, output, |piece, offset, output| self.take(side, piece, offset, output))
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let watermarks = if self.lookup.is_some() { &LOOKUP_WATERMARKS } else { watermarks };
        if watermarks == [END; 2] && !self.matcher.tracks(0) && !self.matcher.tracks(1) {
            // All pairs are out, so nothing needs a last look.
            self.sides.iter_mut().for_each(Side::clear);
            self.keys.clear();
        }
        self.consult_witnesses();
        for (side, own) in self.sides.iter_mut().enumerate() {
            own.bound = watermarks[side];
            if !own.settle(&self.matcher, &mut self.keys, output)? {
                return Ok(Advance::More);
            }
            loop {
                if !own.leave(&self.matcher, &mut self.keys, output)? {
                    return Ok(Advance::More);
                }
                match &own.closing.due(&self.keys.table, watermarks[1 - side], BATCH_ROWS)?[..] {
                    [] => break,
                    closed => closed.iter().for_each(|&key| own.close(key)),
                }
            }
        }
        if let Some((witnesses, closing)) = &mut self.witnesses {
            for key in closing.due(&self.keys.table, watermarks[0].min(watermarks[1]), usize::MAX)? {
                witnesses.forget(key, &mut self.keys);
            }
        }
        self.keys.sweep();
        Ok(Advance::DONE)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.witnesses.iter_mut().try_for_each(|(witnesses, _)| witnesses.save(&self.keys, saver))?;
        self.sides.iter_mut().try_for_each(|side| side.save(&self.keys, saver))
    }

    fn restore(&mut self, table: &str, mut rows: Restored) -> Result<()> {
        let interned = self.keys.restore(&mut rows)?;
        self.watch(&interned.fresh_slots().collect::<Vec<_>>())?;
        match &mut self.witnesses {
            Some((witnesses, _)) if table == witnesses::TABLE => {
                witnesses.restore(rows, &interned.slots, &mut self.keys)
            }
            _ => self.sides[side_of(table)?].restore(rows, &interned.slots, &mut self.keys),
        }
    }

    fn size(&self) -> Size {
        let witnesses = self.witnesses.as_ref().map_or(0, |(witnesses, closing)| witnesses.bytes() + closing.bytes());
        Size {
            keys: self.keys.table.len(),
            rows: self.sides.iter().map(|side| side.kept.len()).sum(),
            bytes: self.keys.bytes() + witnesses + self.sides.iter().map(Side::bytes).sum::<usize>(),
        }
    }
}
