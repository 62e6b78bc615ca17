//! A partition's rows in order, cut where the offset and the limit fall, so that a change moves only the rows that
//! cross a cut.

use std::cmp::Ordering;

use super::{RankSpec, Ranking};
use crate::operators::kept::Kept;
use crate::state::{RowStore, SortKey, SortedSlots};

/// The rows that the offset skips.
const SKIPPED: usize = 0;
pub const TOP: usize = 1;
/// The rows past the limit.
pub const REST: usize = 2;

#[derive(Debug, Default)]
struct Tier {
    rows: SortedSlots,
    /// How many rows or, for `dense_rank`, how many groups of peers.
    measure: usize,
}

static EMPTY: Tier = Tier { rows: SortedSlots::Flat(Vec::new()), measure: 0 };

/// Rows that share a rank are always in one tier.
#[derive(Debug)]
pub struct Tiers {
    ranking: Ranking,
    /// The greatest rank in the first tier and in the second.
    cuts: [usize; 2],
    /// What peers have in common, and an order in which only equal rows tie.
    peers: Vec<SortKey>,
    pub total: Vec<SortKey>,
    /// By tier and key. A tier that is never used takes no room.
    tiers: [Vec<Tier>; 3],
}

impl Tiers {
    pub fn new(spec: &RankSpec, kept: &Kept) -> Self {
        Self {
            ranking: spec.ranking,
            cuts: [spec.offset, spec.offset.saturating_add(spec.limit.unwrap_or(usize::MAX))],
            peers: kept.order(&spec.order),
            total: kept.total_order(&[&spec.order[..], &spec.ties].concat()),
            tiers: Default::default(),
        }
    }

    #[inline]
    fn tier(&self, tier: usize, key: u32) -> &Tier {
        self.tiers[tier].get(key as usize).unwrap_or(&EMPTY)
    }

    #[inline]
    fn tier_mut(&mut self, tier: usize, key: u32) -> &mut Tier {
        if key as usize >= self.tiers[tier].len() {
            self.tiers[tier].resize_with(key as usize + 1, Tier::default);
        }
        &mut self.tiers[tier][key as usize]
    }

    #[inline]
    fn are_peers(&self, store: &RowStore, a: u32, b: u32) -> bool {
        self.ranking != Ranking::RowNumber && store.compare(a, b, &self.peers).is_eq()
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
            let own = self.tier(tier, key);
            measure += own.measure;
            measure < self.cuts[tier] || own.rows.last().is_some_and(precedes)
        };
        [SKIPPED, TOP].into_iter().find(takes).unwrap_or(REST)
    }

    /// What the row in `slot`, which is not in the tier, adds to its measure.
    #[inline]
    fn weight(&self, store: &RowStore, tier: usize, key: u32, slot: u32) -> usize {
        if self.ranking != Ranking::DenseRank {
            return 1;
        }
        let (_, mut from) = self.tier(tier, key).rows.split(|other| store.compare(other, slot, &self.peers).is_lt());
        usize::from(!from.next().is_some_and(|other| self.are_peers(store, other, slot)))
    }

    #[inline]
    pub fn insert(&mut self, store: &RowStore, tier: usize, key: u32, slot: u32) {
        self.tier_mut(tier, key).measure += self.weight(store, tier, key, slot);
        self.tiers[tier][key as usize].rows.insert(slot, |other| store.compare(other, slot, &self.total));
    }

    /// Takes out a row that `against` finds equal.
    pub fn remove(&mut self, store: &RowStore, key: u32, against: impl Fn(u32, &[SortKey]) -> Ordering) -> Option<u32> {
        let reaches =
            |&tier: &usize| self.tier(tier, key).rows.last().is_some_and(|last| against(last, &self.total).is_ge());
        let tier = [SKIPPED, TOP, REST].into_iter().find(reaches)?;
        let slot = self.tiers[tier][key as usize].rows.remove(|other| against(other, &self.total))?;
        self.tier_mut(tier, key).measure -= self.weight(store, tier, key, slot);
        Some(slot)
    }

    /// Whether the last row of `tier` ranks past its cut. `before` is the measure of the tiers before it.
    #[inline]
    fn overflows(&self, store: &RowStore, tier: usize, key: u32, before: usize) -> bool {
        let own = self.tier(tier, key);
        let Some(last) = own.rows.last().filter(|_| before + own.measure > self.cuts[tier]) else { return false };
        if self.ranking != Ranking::Rank {
            return true;
        }
        let at_cut = self.cuts[tier].checked_sub(before + 1).and_then(|position| own.rows.nth(position));
        at_cut.is_none_or(|at_cut| !self.are_peers(store, at_cut, last))
    }

    /// Moves rows across the cuts until each is in its tier, and tells `moved`. Without `keeps_rest`, rows that
    /// fall past the limit are in no tier any more.
    pub fn balance(&mut self, store: &RowStore, key: u32, keeps_rest: bool, mut moved: impl FnMut(u32, usize)) {
        let mut before = 0;
        for tier in [SKIPPED, TOP] {
            while self.overflows(store, tier, key, before) {
                self.shift(store, key, tier, tier + 1, tier == SKIPPED || keeps_rest, &mut moved);
            }
            while before + self.tier(tier, key).measure < self.cuts[tier] {
                let Some(from) = (tier + 1..=REST).find(|&later| self.tier(later, key).measure > 0) else { break };
                self.shift(store, key, from, tier, true, &mut moved);
            }
            before += self.tier(tier, key).measure;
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
        let (down, mut rows) = (from < to, 0);
        let nearest =
            |tiers: &Self| if down { tiers.tier(from, key).rows.last() } else { tiers.tier(from, key).rows.first() };
        let Some(first) = nearest(self) else { return };
        while let Some(slot) = nearest(self).filter(|&slot| slot == first || self.are_peers(store, slot, first)) {
            let source = &mut self.tier_mut(from, key).rows;
            if down {
                source.pop_last()
            } else {
                source.pop_first()
            };
            if keep {
                self.tier_mut(to, key).rows.insert(slot, |_| if down { Ordering::Greater } else { Ordering::Less });
            }
            moved(slot, to);
            rows += 1;
        }
        let measure = if self.ranking == Ranking::DenseRank { 1 } else { rows };
        self.tier_mut(from, key).measure -= measure;
        if keep {
            self.tier_mut(to, key).measure += measure;
        }
    }

    /// The top rows in order, with their ranks.
    pub fn ranked<'a>(&'a self, store: &'a RowStore, key: u32) -> impl Iterator<Item = (u32, u64)> + 'a {
        let before = self.tier(SKIPPED, key).measure as u64;
        let (mut previous, mut rank) = (None, before);
        self.tier(TOP, key).rows.iter().zip(1..).map(move |(slot, position)| {
            if !previous.replace(slot).is_some_and(|previous| self.are_peers(store, previous, slot)) {
                rank = if self.ranking == Ranking::DenseRank { rank + 1 } else { before + position };
            }
            (slot, rank)
        })
    }

    /// Takes out all rows of `key`.
    pub fn clear(&mut self, key: u32, mut each: impl FnMut(u32)) {
        for tier in self.tiers.iter_mut().filter_map(|tiers| tiers.get_mut(key as usize)) {
            std::mem::take(tier).rows.iter().for_each(&mut each);
        }
    }

    /// But for the rows' own entries.
    pub fn bytes(&self) -> usize {
        self.tiers.iter().map(|tiers| (size_of::<Tier>() + 16) * tiers.capacity()).sum()
    }
}
