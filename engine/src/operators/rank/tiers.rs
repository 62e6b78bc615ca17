//! A partition's rows in order, cut where the offset and the limit fall, so that a change moves only the rows that
//! cross a cut.

use std::cmp::Ordering;

use super::{RankSpec, Ranking};
use crate::operators::kept::Kept;
use crate::state::{Cell, Cells, Pile, RowStore, SortKey, SortedSlots, Tagged, entry};

/// The rows that the offset skips.
const SKIPPED: usize = 0;
pub const TOP: usize = 1;
/// The rows past the limit.
pub const REST: usize = 2;

static EMPTY: SortedSlots = SortedSlots::EMPTY;

/// Rows that share a rank are always in one tier. All is by key, and a tier that is never used takes no room.
#[derive(Debug)]
pub struct Tiers {
    ranking: Ranking,
    /// The greatest rank in the first tier and in the second.
    pub cuts: [usize; 2],
    /// What peers have in common, and an order in which only equal rows tie.
    peers: Vec<SortKey>,
    total: Vec<SortKey>,
    /// The first column that decides ranks.
    leading: Option<SortKey>,
    ranked: [Vec<SortedSlots>; 2],
    /// For `dense_rank`, how many groups of peers those tiers have.
    groups: [Vec<usize>; 2],
    rest: Vec<Pile>,
}

impl Tiers {
    pub fn new(spec: &RankSpec, kept: &Kept) -> Self {
        let (peers, total) = (kept.order(&spec.order), kept.total_order(&[&spec.order[..], &spec.ties].concat()));
        Self {
            ranking: spec.ranking,
            cuts: [spec.offset, spec.offset.saturating_add(spec.limit.unwrap_or(usize::MAX))],
            leading: if spec.ranking == Ranking::RowNumber { &total } else { &peers }.first().copied(),
            peers,
            total,
            ranked: Default::default(),
            groups: Default::default(),
            rest: Vec::new(),
        }
    }

    #[inline]
    fn rows(&self, tier: usize, key: u32) -> &SortedSlots {
        self.ranked[tier].get(key as usize).unwrap_or(&EMPTY)
    }

    /// How many rows or, for `dense_rank`, how many groups of peers a tier before the last has.
    #[inline]
    fn measure(&self, tier: usize, key: u32) -> usize {
        match self.ranking {
            Ranking::DenseRank => self.groups[tier].get(key as usize).copied().unwrap_or(0),
            _ => self.rows(tier, key).len(),
        }
    }

    #[inline]
    fn first(&self, tier: usize, key: u32) -> Option<u32> {
        if tier == REST { self.rest.get(key as usize)?.first() } else { self.rows(tier, key).first() }
    }

    #[inline]
    fn are_peers(&self, store: &RowStore, a: u32, b: u32) -> bool {
        self.ranking != Ranking::RowNumber && store.compare(a, b, &self.peers).is_eq()
    }

    #[inline]
    fn lead<'a>(&self, cell: impl FnOnce(usize) -> Cell<'a>) -> i64 {
        self.leading.map_or(0, |key| key.lead(cell(key.column)))
    }

    /// The [lead](SortKey::lead) of each of `rows` encoded rows.
    pub fn leads(&self, cells: &[Cells], rows: usize) -> Vec<i64> {
        self.leading.map_or_else(|| vec![0; rows], |key| key.leads(&cells[key.column], rows))
    }

    /// The greatest lead with which a new row may rank within the limit.
    #[inline]
    pub fn bar(&self, store: &RowStore, key: u32) -> i64 {
        if self.measure(SKIPPED, key) + self.measure(TOP, key) < self.cuts[TOP] {
            return i64::MAX;
        }
        let last = self.rows(TOP, key).last().or(self.rows(SKIPPED, key).last());
        last.map_or(i64::MAX, |last| self.lead(|column| store.columns[column].get(last)))
    }

    /// The tier in which a new row belongs. `against` compares a kept row with it.
    #[inline]
    pub fn place(&self, key: u32, against: impl Fn(u32, &[SortKey]) -> Ordering) -> usize {
        let precedes = |last: u32| match self.ranking {
            Ranking::RowNumber => against(last, &self.total).is_gt(),
            _ => against(last, &self.peers).is_ge(),
        };
        let mut measure = 0;
        let takes = |&tier: &usize| {
            measure += self.measure(tier, key);
            measure < self.cuts[tier] || self.rows(tier, key).last().is_some_and(precedes)
        };
        [SKIPPED, TOP].into_iter().find(takes).unwrap_or(REST)
    }

    /// Whether `dense_rank` counts the row in `slot`, which is not in the tier, as a group of its own there.
    #[inline]
    fn is_alone(&self, store: &RowStore, tier: usize, key: u32, slot: u32) -> bool {
        self.ranking == Ranking::DenseRank && {
            let (_, mut from) = self.rows(tier, key).split(|other| store.compare(other, slot, &self.peers).is_lt());
            !from.next().is_some_and(|other| self.are_peers(store, other, slot))
        }
    }

    #[inline]
    pub fn insert(&mut self, store: &RowStore, tier: usize, key: u32, slot: u32) {
        if tier == REST {
            let tagged = Tagged::new(self.lead(|column| store.columns[column].get(slot)), slot);
            return entry(&mut self.rest, key).insert(tagged, |a, b| store.compare(a, b, &self.total));
        }
        if self.is_alone(store, tier, key, slot) {
            *entry(&mut self.groups[tier], key) += 1;
        }
        entry(&mut self.ranked[tier], key).insert(slot, |other| store.compare(other, slot, &self.total));
    }

    /// Takes out a row that is equal to `row` of `cells`.
    pub fn remove(&mut self, store: &RowStore, key: u32, cells: &[Cells], row: usize) -> Option<u32> {
        let (lead, total) = (self.lead(|column| cells[column].get(row)), &self.total);
        let against = |slot: u32| store.compare_with(slot, cells, row, total);
        let reaches = |&tier: &usize| self.rows(tier, key).last().is_some_and(|last| against(last).is_ge());
        let Some(tier) = [SKIPPED, TOP].into_iter().find(reaches) else {
            return self.rest.get_mut(key as usize)?.remove(lead, against, |a, b| store.compare(a, b, total));
        };
        let slot = self.ranked[tier][key as usize].remove(against)?;
        if self.is_alone(store, tier, key, slot) {
            self.groups[tier][key as usize] -= 1;
        }
        Some(slot)
    }

    /// Whether the last row of `tier` ranks past its cut. `before` is the measure of the tiers before it.
    #[inline]
    fn overflows(&self, store: &RowStore, tier: usize, key: u32, before: usize) -> bool {
        let rows = self.rows(tier, key);
        let Some(last) = rows.last().filter(|_| before + self.measure(tier, key) > self.cuts[tier]) else {
            return false;
        };
        if self.ranking != Ranking::Rank {
            return true;
        }
        let at_cut = self.cuts[tier].checked_sub(before + 1).and_then(|position| rows.nth(position));
        at_cut.is_none_or(|at_cut| !self.are_peers(store, at_cut, last))
    }

    /// Moves rows across the cuts until each is in its tier, and tells `moved`. Without `keeps_rest`, rows that
    /// fall past the limit are in no tier any more.
    #[inline]
    pub fn balance(&mut self, store: &RowStore, key: u32, keeps_rest: bool, mut moved: impl FnMut(u32, usize)) {
        let mut before = 0;
        for tier in usize::from(self.cuts[SKIPPED] == 0)..=TOP {
            while self.overflows(store, tier, key, before) {
                self.shift(store, key, tier, tier + 1, tier == SKIPPED || keeps_rest, &mut moved);
            }
            while before + self.measure(tier, key) < self.cuts[tier] {
                let Some(from) = (tier + 1..=REST).find(|&later| self.first(later, key).is_some()) else { break };
                self.shift(store, key, from, tier, true, &mut moved);
            }
            before += self.measure(tier, key);
        }
    }

    /// Moves the row of `from` that is nearest to `to`, with its peers.
    fn shift(
        &mut self,
        store: &RowStore,
        key: u32,
        from: usize,
        to: usize,
        keep: bool,
        moved: &mut impl FnMut(u32, usize),
    ) {
        let down = from < to;
        let nearest = |tiers: &Self| if down { tiers.rows(from, key).last() } else { tiers.first(from, key) };
        let Some(first) = nearest(self) else { return };
        while let Some(slot) = nearest(self).filter(|&slot| slot == first || self.are_peers(store, slot, first)) {
            match from {
                REST => self.rest[key as usize].pop_first(|a, b| store.compare(a, b, &self.total)),
                _ if down => self.ranked[from][key as usize].pop_last(),
                _ => self.ranked[from][key as usize].pop_first(),
            };
            let end = if down { Ordering::Greater } else { Ordering::Less };
            match to {
                _ if !keep => {}
                REST => self.insert(store, REST, key, slot),
                _ => _ = entry(&mut self.ranked[to], key).insert(slot, |_| end),
            }
            moved(slot, to);
        }
        if self.ranking == Ranking::DenseRank {
            self.groups.get_mut(from).into_iter().for_each(|groups| groups[key as usize] -= 1);
            self.groups.get_mut(to).into_iter().for_each(|groups| *entry(groups, key) += 1);
        }
    }

    /// The top rows in order, with their ranks.
    pub fn ranked<'a>(&'a self, store: &'a RowStore, key: u32) -> impl Iterator<Item = (u32, u32)> + 'a {
        let before = self.measure(SKIPPED, key) as u32;
        let (mut previous, mut rank) = (None, before);
        self.rows(TOP, key).iter().zip(1..).map(move |(slot, position)| {
            if !previous.replace(slot).is_some_and(|previous| self.are_peers(store, previous, slot)) {
                rank = if self.ranking == Ranking::DenseRank { rank + 1 } else { before + position };
            }
            (slot, rank)
        })
    }

    /// Takes out all rows of `key`.
    pub fn clear(&mut self, key: u32, mut each: impl FnMut(u32)) {
        for rows in self.ranked.iter_mut().filter_map(|tier| tier.get_mut(key as usize)) {
            std::mem::take(rows).iter().for_each(&mut each);
        }
        self.groups.iter_mut().filter_map(|tier| tier.get_mut(key as usize)).for_each(|groups| *groups = 0);
        if let Some(rest) = self.rest.get_mut(key as usize) {
            std::mem::take(rest).iter().for_each(each);
        }
    }

    /// Given that they hold `rows` rows.
    pub fn bytes(&self, rows: usize) -> usize {
        let ranked = self.ranked.iter().map(|tier| size_of::<SortedSlots>() * tier.capacity()).sum::<usize>();
        let groups = self.groups.iter().map(|tier| 8 * tier.capacity()).sum::<usize>();
        ranked + groups + size_of::<Pile>() * self.rest.capacity() + rows * if self.rest.is_empty() { 6 } else { 18 }
    }
}
