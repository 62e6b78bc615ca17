//! The top-N operator: places rows in their tiers as they come, and emits the difference when the step ends.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::UInt64Array;

use super::RankSpec;
use super::contest::Contest;
use super::tiers::{REST, TOP, Tiers};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::Result;
use crate::operators::closing::Closing;
use crate::operators::kept::{Kept, Keys, not_there};
use crate::operators::touched::Touched;
use crate::operators::{Advance, Emit, Operator, Output, Size};
use crate::state::{Cells, Restored, Saver};
use crate::time::{END, Time};

const TABLE: &str = "rows";

#[derive(Debug, Clone, Copy, Default)]
struct Standing {
    /// The rank under which the row has been emitted, or 1 where ranks are not; 0 if it has not been.
    shown: u32,
    is_top: bool,
    /// It is in no tier, and stays only until it has been withdrawn.
    is_gone: bool,
}

pub struct TopN {
    spec: RankSpec,
    keys: Keys,
    kept: Kept,
    tiers: Tiers,
    contest: Contest,
    closing: Closing,
    standings: Vec<Standing>,
    /// The rows that entered or left the top in this step, and the keys whose top changed.
    crossed: Touched,
    reranked: Touched,
    /// Slots with their ranks and weights, to be emitted, and the slots to be freed after that.
    queue: VecDeque<(u32, u32, i8)>,
    leaving: Vec<u32>,
    moves: Vec<(u32, usize)>,
}

impl TopN {
    pub fn new(spec: &RankSpec) -> Result<Self> {
        let sorted = spec.order.iter().chain(&spec.ties).map(|key| key.column);
        let kept = Kept::new(&spec.input, sorted.chain(spec.output.iter().copied()), false)?;
        let tiers = Tiers::new(spec, &kept);
        Ok(Self {
            keys: Keys::new(&spec.input, &spec.partition)?,
            contest: Contest::new(spec.ranking, tiers.cuts[TOP]),
            tiers,
            kept,
            closing: Closing::new(spec.clock),
            standings: Vec::new(),
            crossed: Touched::default(),
            reranked: Touched::default(),
            queue: VecDeque::new(),
            leaving: Vec::new(),
            moves: Vec::new(),
            spec: spec.clone(),
        })
    }

    #[inline]
    fn add(&mut self, key: u32, slot: u32, tier: usize) {
        if self.standings.len() <= slot as usize {
            self.standings.resize(self.kept.end(), Standing::default());
        }
        self.standings[slot as usize] = Standing::default();
        if tier == REST && !self.spec.changing {
            return self.kept.remove(slot, &mut self.keys);
        }
        self.tiers.insert(self.kept.store(), tier, key, slot);
        self.note(key, slot, Some(tier));
        self.balance(key);
    }

    /// Places rows that have just been kept.
    fn add_all(&mut self, slots: &[u32]) {
        for &slot in slots {
            let (key, store) = (self.kept.key(slot), self.kept.store());
            self.add(key, slot, self.tiers.place(key, |other, order| store.compare(other, slot, order)));
        }
    }

    /// Takes rows that will never be withdrawn, and keeps only those that may reach the top.
    fn admit(&mut self, delta: &Delta, keys: &[u32], cells: &[Cells]) -> Result<()> {
        let (tiers, store) = (&self.tiers, self.kept.store());
        let leads = tiers.leads(cells, delta.len());
        let mut rows = self.contest.survivors(keys, &leads, self.keys.end(), |key| tiers.bar(store, key));
        rows.retain(|&row| {
            tiers.place(keys[row as usize], |slot, order| store.compare_with(slot, cells, row as usize, order)) != REST
        });
        let slots = self.kept.insert(&delta.batch, &rows, keys, &mut self.keys)?;
        self.add_all(&slots);
        Ok(())
    }

    /// Frees everything at once.
    fn clear(&mut self) {
        self.keys.clear();
        self.kept.clear();
        (self.tiers, self.standings) = (Tiers::new(&self.spec, &self.kept), Vec::new());
    }

    #[inline]
    fn balance(&mut self, key: u32) {
        self.tiers.balance(self.kept.store(), key, self.spec.changing, |slot, tier| self.moves.push((slot, tier)));
        let mut moves = std::mem::take(&mut self.moves);
        for (slot, tier) in moves.drain(..) {
            self.note(key, slot, (tier != REST || self.spec.changing).then_some(tier));
        }
        self.moves = moves;
    }

    /// Notes that a row is now in `tier`, or in none.
    #[inline]
    fn note(&mut self, key: u32, slot: u32, tier: Option<usize>) {
        let standing = &mut self.standings[slot as usize];
        let was_top = std::mem::replace(&mut standing.is_top, tier == Some(TOP));
        standing.is_gone = tier.is_none() && standing.shown > 0;
        if self.spec.emit == Emit::Changes {
            if was_top != standing.is_top {
                self.crossed.insert(slot);
            }
            if self.spec.emits_rank && (was_top || tier != Some(REST)) {
                self.reranked.insert(key);
            }
        }
        if tier.is_none() && standing.shown == 0 {
            self.kept.remove(slot, &mut self.keys);
        }
    }

    /// Queues what the step changed, withdrawals first.
    fn settle(&mut self) {
        let mut show = |standing: &mut Standing, slot: u32, rank: u32| {
            let shown = std::mem::replace(&mut standing.shown, rank);
            if shown != rank && shown > 0 {
                self.queue.push_front((slot, shown, -1));
            }
            if shown != rank && rank > 0 {
                self.queue.push_back((slot, rank, 1));
            }
        };
        while let Some(slot) = self.crossed.pop() {
            let standing = &mut self.standings[slot as usize];
            if !(standing.is_top && self.spec.emits_rank) {
                show(standing, slot, standing.is_top.into());
            }
            if std::mem::take(&mut standing.is_gone) {
                self.leaving.push(slot);
            }
        }
        while let Some(key) = self.reranked.pop() {
            for (slot, rank) in self.tiers.ranked(self.kept.store(), key) {
                show(&mut self.standings[slot as usize], slot, rank);
            }
        }
    }

    /// Emits the queue and then frees what is leaving. False: the output is full.
    fn drain(&mut self, output: &mut Output) -> Result<bool> {
        while !self.queue.is_empty() {
            if output.is_full() {
                return Ok(false);
            }
            let count = self.queue.len().min(BATCH_ROWS);
            let slots: Vec<u32> = self.queue.range(..count).map(|&(slot, ..)| slot).collect();
            let mut columns: Vec<_> =
                self.spec.output.iter().map(|&column| self.kept.read(column, &slots)).collect::<Result<_>>()?;
            if self.spec.emits_rank {
                columns
                    .push(Arc::new(UInt64Array::from_iter_values(self.queue.range(..count).map(|row| row.1.into()))));
            }
            let weights = self.queue.drain(..count).map(|(.., weight)| weight.into()).collect();
            output.push(Delta::weighted(batch_of(&self.spec.schema, columns, slots.len())?, weights));
        }
        self.kept.remove_all(&std::mem::take(&mut self.leaving), &mut self.keys);
        Ok(true)
    }
}

impl Operator for TopN {
    fn step(&mut self, _: usize, delta: Delta, _: &mut Output) -> Result<Option<Delta>> {
        let interned = self.keys.intern(&delta.columns(&self.spec.partition), delta.len())?;
        self.closing.watch(&self.keys.table, interned.fresh_slots())?;
        let cells = self.kept.store().encode(&self.kept.project(&delta.batch))?;
        if !self.spec.changing && delta.weights.is_none() {
            return self.admit(&delta, &interned.slots, &cells).map(|()| None);
        }
        for (row, &key) in interned.slots.iter().enumerate() {
            let weight = delta.weight(row);
            for _ in 0..weight.abs() {
                let store = self.kept.store();
                if weight < 0 {
                    let slot = self.tiers.remove(store, key, &cells, row).ok_or_else(not_there)?;
                    self.note(key, slot, None);
                    self.balance(key);
                    continue;
                }
                let tier = self.tiers.place(key, |slot, order| store.compare_with(slot, &cells, row, order));
                if tier == REST && !self.spec.changing {
                    break;
                }
                let slot = self.kept.insert_row(&cells, row, key, &mut self.keys);
                self.add(key, slot, tier);
            }
        }
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        self.settle();
        let (has_ended, is_final) = (watermarks[0] == END, self.spec.emit == Emit::Final);
        while self.drain(output)? {
            let closed = match has_ended && !is_final {
                true => Vec::new(),
                false => self.closing.due(&self.keys.table, watermarks[0], BATCH_ROWS)?,
            };
            if closed.is_empty() {
                if has_ended {
                    self.clear();
                }
                self.keys.sweep();
                return Ok(Advance::DONE);
            }
            for key in closed {
                if is_final {
                    self.queue.extend(self.tiers.ranked(self.kept.store(), key).map(|(slot, rank)| (slot, rank, 1)));
                }
                if !has_ended {
                    self.tiers.clear(key, |slot| self.leaving.push(slot));
                }
            }
        }
        Ok(Advance::More)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.kept.save(TABLE, &self.keys, saver, |_| Ok(Vec::new()))
    }

    fn restore(&mut self, _: &str, mut rows: Restored) -> Result<()> {
        let interned = self.keys.restore(&mut rows)?;
        self.closing.watch(&self.keys.table, interned.fresh_slots())?;
        let slots = self.kept.restore(&mut rows, &interned.slots, &mut self.keys)?;
        self.add_all(&slots);
        // What was saved had been emitted.
        self.settle();
        self.queue.clear();
        Ok(())
    }

    fn size(&self) -> Size {
        let rows = self.kept.bytes() + size_of::<Standing>() * self.standings.capacity();
        let bytes =
            rows + self.keys.bytes() + self.tiers.bytes(self.kept.len()) + self.contest.bytes() + self.closing.bytes();
        Size { keys: self.keys.table.len(), rows: self.kept.len(), bytes }
    }
}
