//! `ASOF JOIN`: a left row waits until no better right row can come.

use super::matcher::{Matcher, Pairs, Rows};
use super::timeline::Timeline;
use super::{AsofJoinSpec, TABLES, side_of};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::kept::Keys;
use crate::operators::{Advance, Operator, Output, Size, drop_late};
use crate::state::{ABSENT, Restored, Saver, SortKey, Timers};
use crate::time::{END, Time};

pub struct AsofJoin {
    matcher: Matcher,
    grace: Time,
    /// How many ticks before a left row the latest right row that it may take lies.
    gap: i64,
    ties: Vec<SortKey>,
    keys: Keys,
    /// Only the right rows are listed, one for each key and time.
    sides: [Timeline; 2],
    /// The left rows, at the last right time that they may take.
    waiting: Timers,
    /// Keys, at the times from which a right row hides those before it.
    hiding: Timers,
}

impl AsofJoin {
    pub fn new(spec: &AsofJoinSpec) -> Result<Self> {
        let (matcher, pairing) = (Matcher::new(spec.pairing.clone()), &spec.pairing);
        let left = Timeline::new(&pairing.inputs[0], matcher.needed(0), spec.times[0])?;
        let right = Timeline::new(&pairing.inputs[1], matcher.needed(1).chain(spec.ties.clone()), spec.times[1])?;
        Ok(Self {
            grace: spec.grace,
            gap: spec.strict.into(),
            ties: right.kept.total_order(&spec.ties.iter().copied().map(SortKey::ascending).collect::<Vec<_>>()),
            keys: Keys::new(&pairing.inputs[0], &pairing.keys[0])?,
            sides: [left, right],
            waiting: Timers::default(),
            hiding: Timers::default(),
            matcher,
        })
    }

    fn hold(&mut self, side: usize, slots: &[u32]) {
        let rows = &mut self.sides[side];
        for &slot in slots {
            let (key, time) = (rows.kept.key(slot), rows.time(slot));
            if side == 0 {
                self.waiting.set(time.saturating_sub(self.gap), slot);
                continue;
            }
            let rival = rows.around(key, time).1.next().filter(|&rival| rows.time(rival) == time);
            match rival {
                Some(rival) if rows.kept.store().compare(rival, slot, &self.ties).is_ge() => {
                    rows.kept.remove(slot, &mut self.keys);
                    continue;
                }
                Some(rival) => {
                    rows.unlist(rival);
                    rows.kept.remove(rival, &mut self.keys);
                }
                None => self.hiding.set(time, key),
            }
            rows.list(slot);
        }
    }

    /// Emits left rows, each given with the last right time that it may take.
    fn release(&mut self, due: &[(i64, u32)], output: &mut Output) -> Result<()> {
        let [left, right] = &mut self.sides;
        let (mut pairs, mut lone) = (Pairs::default(), Vec::new());
        for (at, &(time, slot)) in due.iter().enumerate() {
            right.look_ahead(at, |at| due.get(at).map(|&(_, slot)| left.kept.key(slot)));
            match right.around(left.kept.key(slot), time.saturating_add(1)).0.next() {
                Some(chosen) => pairs.push(slot, chosen),
                None => lone.push(slot),
            }
        }
        if let Some(holds) =
            self.matcher.test(0, Rows::Kept(&left.kept, &pairs.rows), Rows::Kept(&right.kept, &pairs.slots))?
        {
            for ((slot, chosen), holds) in std::mem::take(&mut pairs).iter().zip(&holds) {
                if holds { pairs.push(slot, chosen) } else { lone.push(slot) }
            }
        }
        if self.matcher.shows(0, false) {
            lone.iter().for_each(|&slot| pairs.push(slot, ABSENT));
        }
        output.push(self.matcher.rows(
            0,
            Rows::Kept(&left.kept, &pairs.rows),
            Rows::Kept(&right.kept, &pairs.slots),
            &[],
        )?);
        left.kept.remove_all(&due.iter().map(|&(_, slot)| slot).collect::<Vec<_>>(), &mut self.keys);
        Ok(())
    }

    /// Forgets the right rows of `key` before `bound`, but for the latest `spared`.
    fn forget(&mut self, key: u32, bound: i64, spared: usize) {
        let right = &mut self.sides[1];
        let hidden: Vec<u32> = right.around(key, bound).0.skip(spared).collect();
        for &slot in hidden.iter().rev() {
            right.unlist(slot);
            right.kept.remove(slot, &mut self.keys);
        }
    }
}

impl Operator for AsofJoin {
    fn step(&mut self, side: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let time = self.sides[side].column;
        let delta = drop_late(&delta, time, self.grace, true, &mut output.dropped)?;
        let matchable = self.matcher.matchable(side, &delta.batch, Some(time));
        let (rows, lone): (Vec<u32>, Vec<u32>) =
            (0..delta.len() as u32).partition(|&row| matchable.as_ref().is_none_or(|all| all.is_valid(row as usize)));
        for lone in lone.chunks(BATCH_ROWS).filter(|_| self.matcher.shows(side, false)) {
            output.push(self.matcher.rows(side, Rows::Given(&delta.batch, lone), Rows::Nulls(lone.len()), &[])?);
        }
        let row_keys = self.keys.intern(&delta.columns(&self.matcher.pairing.keys[side]), delta.len())?.slots;
        let slots = self.sides[side].insert(&delta.batch, &rows, &row_keys, &mut self.keys)?;
        self.hold(side, &slots);
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let unit = self.sides[0].unit();
        while let due @ [_, ..] = &self.waiting.due(unit.ceil(watermarks[1]), BATCH_ROWS)[..] {
            self.release(due, output)?;
            if output.is_full() {
                return Ok(Advance::More);
            }
        }
        // No left row that waits or is yet to come lies before this.
        let least = watermarks[0].min(watermarks[1]);
        let bound = unit.ceil(least);
        for (_, key) in self.hiding.due(bound, usize::MAX) {
            self.forget(key, bound, 1);
        }
        if least == END && self.sides[1].kept.len() > 0 {
            (0..self.keys.end() as u32).for_each(|key| self.forget(key, bound, 0));
        }
        self.keys.sweep();
        Ok(Advance::DONE)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.sides.iter_mut().zip(TABLES).try_for_each(|(rows, table)| rows.save(table, &self.keys, saver, None))
    }

    fn restore(&mut self, table: &str, mut rows: Restored) -> Result<()> {
        let side = side_of(table)?;
        let slots = self.sides[side].restore(&mut rows, &mut self.keys)?;
        self.hold(side, &slots);
        Ok(())
    }

    fn size(&self) -> Size {
        let timers = self.waiting.bytes() + self.hiding.bytes();
        Size {
            keys: self.keys.table.len(),
            rows: self.sides.iter().map(|rows| rows.kept.len()).sum(),
            bytes: self.keys.bytes() + timers + self.sides.iter().map(Timeline::bytes).sum::<usize>(),
        }
    }
}
