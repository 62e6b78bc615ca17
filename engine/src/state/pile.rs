//! Slots of which only the first is ever asked for. They are put in order as they near the front, so adding one
//! costs about the same among ten million as among ten.

use std::cmp::Ordering;

use super::{Sorted, Tagged};

/// The size at which a bucket is split.
const FULL: usize = 1024;
/// With more equal words than this a bucket is kept in order, as a removal would have to compare them all.
const MOST_TIES: usize = 64;

/// Entries are ordered by their words, and then by `ties`, which compares two slots.
#[derive(Debug, Default)]
pub struct Pile {
    /// In order, and empty only if the pile is.
    front: Bucket,
    later: Option<Box<Later>>,
}

#[derive(Debug, Default)]
struct Later {
    /// The least word that each bucket takes.
    floors: Vec<i64>,
    /// None is empty.
    buckets: Vec<Bucket>,
}

#[derive(Debug)]
enum Bucket {
    Ordered(Sorted<Tagged, 2>),
    Loose(Vec<Tagged>),
}

impl Default for Bucket {
    fn default() -> Self {
        Self::Ordered(Sorted::default())
    }
}

#[inline]
fn compare(left: Tagged, right: Tagged, ties: &impl Fn(u32, u32) -> Ordering) -> Ordering {
    left.word().cmp(&right.word()).then_with(|| ties(left.slot, right.slot))
}

impl Bucket {
    fn ordered(mut entries: Vec<Tagged>, ties: &impl Fn(u32, u32) -> Ordering) -> Self {
        entries.sort_by(|&left, &right| compare(left, right, ties));
        let mut ordered = Sorted::default();
        entries.into_iter().for_each(|entry| _ = ordered.insert(entry, |_| Ordering::Less));
        Self::Ordered(ordered)
    }

    /// `entries` are sorted by word.
    fn new(entries: Vec<Tagged>, is_front: bool, ties: &impl Fn(u32, u32) -> Ordering) -> Self {
        let is_crowded = entries.windows(MOST_TIES + 1).any(|run| run[0].word() == run[MOST_TIES].word());
        if is_front || is_crowded { Self::ordered(entries, ties) } else { Self::Loose(entries) }
    }

    fn iter(&self) -> impl Iterator<Item = Tagged> + '_ {
        let (ordered, loose) = match self {
            Self::Ordered(ordered) => (Some(ordered.iter()), &[][..]),
            Self::Loose(loose) => (None, &loose[..]),
        };
        ordered.into_iter().flatten().chain(loose.iter().copied())
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Ordered(ordered) => ordered.is_empty(),
            Self::Loose(loose) => loose.is_empty(),
        }
    }
}

impl Pile {
    /// The bucket of `word`, and its number, the front's being 0.
    #[inline]
    fn bucket(&mut self, word: i64) -> (usize, &mut Bucket) {
        let Some(later) = &mut self.later else { return (0, &mut self.front) };
        match later.floors.partition_point(|&floor| floor <= word) {
            0 => (0, &mut self.front),
            number => (number, &mut later.buckets[number - 1]),
        }
    }

    #[inline]
    pub fn insert(&mut self, entry: Tagged, ties: impl Fn(u32, u32) -> Ordering) {
        let is_full = match self.bucket(entry.word()).1 {
            Bucket::Loose(loose) => {
                loose.push(entry);
                loose.len() >= FULL
            }
            Bucket::Ordered(ordered) => {
                ordered.insert(entry, |other| compare(other, entry, &ties));
                // One that has grown far beyond, on equal words, would take too long to split.
                (FULL..2 * FULL).contains(&ordered.len())
                    && ordered.first().map(Tagged::word) != ordered.last().map(Tagged::word)
            }
        };
        if is_full {
            self.split(entry.word(), &ties);
        }
    }

    #[cold]
    fn split(&mut self, word: i64, ties: &impl Fn(u32, u32) -> Ordering) {
        let (number, bucket) = self.bucket(word);
        let mut lower: Vec<Tagged> = bucket.iter().collect();
        lower.sort_by_key(|entry| entry.word());
        let middle = lower[lower.len() / 2].word();
        let from = lower.partition_point(|entry| entry.word() < middle);
        let to = lower.partition_point(|entry| entry.word() <= middle);
        let (cut, floor) = if from > lower.len() - to { (from, middle) } else { (to, middle.saturating_add(1)) };
        let upper = lower.split_off(cut);
        *bucket = Bucket::new(lower, number == 0, ties);
        if !upper.is_empty() {
            let later = self.later.get_or_insert_default();
            later.floors.insert(number, floor);
            later.buckets.insert(number, Bucket::new(upper, false, ties));
        }
    }

    /// Removes a slot with this word that `against`, which compares a kept slot with the one sought, finds equal.
    pub fn remove(
        &mut self,
        word: i64,
        against: impl Fn(u32) -> Ordering,
        ties: impl Fn(u32, u32) -> Ordering,
    ) -> Option<u32> {
        let against = |other: Tagged| other.word().cmp(&word).then_with(|| against(other.slot));
        let (number, bucket) = self.bucket(word);
        let removed = match bucket {
            Bucket::Ordered(ordered) => ordered.remove(against)?,
            Bucket::Loose(loose) => loose.swap_remove(loose.iter().position(|&other| against(other).is_eq())?),
        };
        if bucket.is_empty() {
            self.drop_bucket(number, &ties);
        }
        Some(removed.slot)
    }

    pub fn pop_first(&mut self, ties: impl Fn(u32, u32) -> Ordering) -> Option<u32> {
        let Bucket::Ordered(front) = &mut self.front else { return None };
        let first = front.pop_first()?;
        if front.is_empty() {
            self.drop_bucket(0, &ties);
        }
        Some(first.slot)
    }

    fn drop_bucket(&mut self, number: usize, ties: &impl Fn(u32, u32) -> Ordering) {
        let Some(later) = self.later.as_mut().filter(|later| !later.buckets.is_empty()) else { return };
        later.floors.remove(number.saturating_sub(1));
        match (number, later.buckets.remove(number.saturating_sub(1))) {
            (0, Bucket::Loose(loose)) => self.front = Bucket::ordered(loose, ties),
            (0, ordered) => self.front = ordered,
            _ => {}
        }
    }

    #[inline]
    pub fn first(&self) -> Option<u32> {
        if let Bucket::Ordered(front) = &self.front { front.first().map(|entry| entry.slot) } else { None }
    }

    /// In no set order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let later = self.later.iter().flat_map(|later| &later.buckets);
        std::iter::once(&self.front).chain(later).flat_map(Bucket::iter).map(|entry| entry.slot)
    }
}
