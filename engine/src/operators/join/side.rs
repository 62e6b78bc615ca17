//! One input of the general join: its rows by key, and what has been emitted for each of them alone.

use super::TABLES;
use super::matcher::Matcher;
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::chains::Chains;
use crate::operators::closing::Closing;
use crate::operators::kept::{Kept, Keys, restored_integers, saved_integers};
use crate::operators::{Emit, Output};
use crate::state::{Restored, Saver};
use crate::time::{START, Time};

#[derive(Debug, Clone, Copy, Default)]
struct Standing {
    /// How many rows of the other side match.
    matches: i64,
    /// The row's count, and whether it had a match, when the last step ended.
    settled: i64,
    was_matched: bool,
    is_changed: bool,
}

pub struct Side {
    side: usize,
    emit: Emit,
    pub kept: Kept,
    /// The rows whose count is not zero.
    pub chains: Chains,
    /// This input's watermark.
    pub bound: Time,
    /// Finds the keys that the other input has closed.
    pub closing: Closing,
    /// By slot, where it matters whether a row has a match.
    standings: Option<Vec<Standing>>,
    /// The rows to look at when the step ends.
    changed: Vec<u32>,
    /// The rows of closed keys that have yet to go.
    leaving: Vec<u32>,
}

impl Side {
    pub fn new(matcher: &Matcher, side: usize, changing: bool, clock: Option<usize>, emit: Emit) -> Result<Self> {
        Ok(Self {
            side,
            emit,
            kept: Kept::new(&matcher.pairing.inputs[side], matcher.needed(side), changing)?,
            chains: Chains::default(),
            bound: START,
            closing: Closing::new(clock),
            standings: matcher.tracks(side).then(Vec::new),
            changed: Vec::new(),
            leaving: Vec::new(),
        })
    }

    /// Applies `rows` of `delta`. `keys_of` and `matches` are by row of `delta`.
    pub fn apply(
        &mut self,
        delta: &Delta,
        rows: &[u32],
        keys_of: &[u32],
        matches: &[i64],
        keys: &mut Keys,
    ) -> Result<()> {
        let slots = self.kept.insert(&delta.batch, rows, keys_of, keys)?;
        if let Some(standings) = &mut self.standings {
            standings.resize(self.kept.end(), Standing::default());
        }
        for (&row, &slot) in rows.iter().zip(&slots) {
            let (key, weight) = (keys_of[row as usize], delta.weight(row as usize));
            let before = self.kept.add(slot, weight);
            if before == 0 {
                self.chains.link(key, slot);
            } else if before + weight == 0 {
                self.chains.unlink(key, slot);
            }
            match self.standings {
                Some(_) => self.rematch(slot, |_| matches[row as usize]),
                None if before + weight == 0 => self.changed.push(slot),
                None => {}
            }
        }
        Ok(())
    }

    /// Changes how many matches a row has.
    #[inline]
    pub fn rematch(&mut self, slot: u32, matches: impl FnOnce(i64) -> i64) {
        let Some(standing) = self.standings.as_mut().map(|standings| &mut standings[slot as usize]) else { return };
        standing.matches = matches(standing.matches);
        if !std::mem::replace(&mut standing.is_changed, true) {
            self.changed.push(slot);
            self.kept.slots().touch(slot);
        }
    }

    /// Emits how the step changed the rows that come out alone, and forgets withdrawn rows. False: the output is full.
    pub fn settle(&mut self, matcher: &Matcher, keys: &mut Keys, output: &mut Output) -> Result<bool> {
        let visible = |matched: bool| matcher.shows(self.side, matched) && (matched || self.emit == Emit::Changes);
        let visible = [false, true].map(|matched| i64::from(visible(matched)));
        while !self.changed.is_empty() && !output.is_full() {
            let changed = self.changed.split_off(self.changed.len().saturating_sub(BATCH_ROWS / 2));
            if let Some(standings) = &mut self.standings {
                let (mut slots, mut marks, mut weights) = (Vec::new(), Vec::new(), Vec::new());
                for &slot in &changed {
                    let (old, count) = (standings[slot as usize], self.kept.count(slot));
                    let matched = old.matches > 0;
                    let before = old.settled * visible[usize::from(old.was_matched)];
                    let after = count * visible[usize::from(matched)];
                    let remarked = matcher.marks() && matched != old.was_matched;
                    let (withdrawn, added) = if remarked { (-before, after) } else { (0, after - before) };
                    for (mark, weight) in [(old.was_matched, withdrawn), (matched, added)] {
                        if weight != 0 {
                            slots.push(slot);
                            marks.push(mark);
                            weights.push(weight);
                        }
                    }
                    standings[slot as usize] =
                        Standing { settled: count, was_matched: matched, is_changed: false, ..old };
                }
                if !slots.is_empty() {
                    output.push(Delta::weighted(matcher.lone(self.side, &self.kept, &slots, &marks)?, weights));
                }
            }
            for slot in changed {
                if self.kept.count(slot) == 0 && self.kept.slots().is_live(slot) {
                    self.kept.remove(slot, keys);
                }
            }
        }
        Ok(self.changed.is_empty())
    }

    /// Notes that the other input brings no more rows of `key`.
    pub fn close(&mut self, key: u32) {
        self.leaving.extend(self.chains.iter(key));
        self.chains.set(key, &[]);
    }

    /// Forgets the rows of closed keys, emitting those that waited for a match. False: the output is full.
    pub fn leave(&mut self, matcher: &Matcher, keys: &mut Keys, output: &mut Output) -> Result<bool> {
        while !self.leaving.is_empty() && !output.is_full() {
            let leaving = self.leaving.split_off(self.leaving.len().saturating_sub(BATCH_ROWS));
            if let Some(standings) = &mut self.standings {
                let is_unmatched = |slot: &u32| !std::mem::take(&mut standings[*slot as usize]).was_matched;
                let lone: Vec<u32> = leaving.iter().copied().filter(is_unmatched).collect();
                if self.emit == Emit::Final && matcher.shows(self.side, false) {
                    output.push(matcher.lone(self.side, &self.kept, &lone, &vec![false; lone.len()])?);
                }
            }
            self.kept.remove_all(&leaving, keys);
        }
        Ok(self.leaving.is_empty())
    }

    /// Forgets all rows at once, along with [their keys](Keys::clear), where none is ever emitted alone.
    pub fn clear(&mut self) {
        self.kept.clear();
        (self.chains, self.changed, self.leaving) = Default::default();
    }

    pub fn save(&mut self, keys: &Keys, saver: &mut Saver<'_>) -> Result<()> {
        self.kept.save(TABLES[self.side], keys, saver, |slots| {
            let matches = |standings: &Vec<Standing>| saved_integers("_matches", slots, |slot| standings[slot].matches);
            Ok(self.standings.iter().map(matches).collect())
        })
    }

    pub fn restore(&mut self, mut rows: Restored, row_keys: &[u32], keys: &mut Keys) -> Result<()> {
        let slots = self.kept.restore(&mut rows, row_keys, keys)?;
        slots.iter().zip(row_keys).for_each(|(&slot, &key)| self.chains.link(key, slot));
        if let Some(standings) = &mut self.standings {
            standings.resize(self.kept.end(), Standing::default());
            for (&slot, &matches) in slots.iter().zip(&restored_integers(&mut rows)?) {
                let settled = self.kept.count(slot);
                standings[slot as usize] = Standing { matches, settled, was_matched: matches > 0, is_changed: false };
            }
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        let standings = self.standings.as_ref().map_or(0, |standings| size_of::<Standing>() * standings.capacity());
        self.kept.bytes() + self.chains.bytes() + self.closing.bytes() + standings
    }
}
