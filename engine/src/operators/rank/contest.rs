//! Picks the rows of a batch that may reach the top, so that the others are never copied.

use super::Ranking;
use crate::state::ABSENT;

/// One key's part in the batch.
struct Group {
    key: u32,
    /// No row whose lead is greater can reach the top.
    bar: i64,
    /// How many of its rows have passed; later, where their leads end.
    rows: usize,
}

/// It judges rows by their [leads](crate::state::SortKey::lead) alone, so it lets all that tie on those through.
#[derive(Debug)]
pub struct Contest {
    is_dense: bool,
    /// The greatest rank that is kept.
    cut: usize,
    /// By key, its group in the batch in hand.
    groups: Vec<u32>,
}

impl Contest {
    pub fn new(ranking: Ranking, cut: usize) -> Self {
        Self { is_dense: ranking == Ranking::DenseRank, cut, groups: Vec::new() }
    }

    /// The rows that may rank within the cut. `end` is past every key, and `bar` gives a key's before this batch.
    pub fn survivors(&mut self, keys: &[u32], leads: &[i64], end: usize, bar: impl Fn(u32) -> i64) -> Vec<u32> {
        if self.cut == 0 {
            return Vec::new();
        }
        self.groups.resize(end, ABSENT);
        let (mut groups, mut passed, mut count) = (Vec::new(), vec![(0, 0); keys.len()], 0);
        for (row, (&key, &lead)) in keys.iter().zip(leads).enumerate() {
            let number = &mut self.groups[key as usize];
            if *number == ABSENT {
                *number = groups.len() as u32;
                groups.push(Group { key, bar: bar(key), rows: 0 });
            }
            let group = &mut groups[*number as usize];
            passed[count] = (row as u32, *number);
            count += usize::from(lead <= group.bar);
            if self.cut == 1 {
                group.bar = group.bar.min(lead);
            } else {
                group.rows += usize::from(lead <= group.bar);
            }
        }
        groups.iter().for_each(|group| self.groups[group.key as usize] = ABSENT);
        passed.truncate(count);
        if groups.iter().any(|group| group.rows > self.cut) {
            self.raise_bars(&mut groups, &passed, leads);
        }
        passed.retain(|&(row, group)| leads[row as usize] <= groups[group as usize].bar);
        passed.into_iter().map(|(row, _)| row).collect()
    }

    pub fn bytes(&self) -> usize {
        4 * self.groups.capacity()
    }

    /// Sets the bar of each crowded group at the row of the batch that ranks at the cut.
    fn raise_bars(&self, groups: &mut [Group], passed: &[(u32, u32)], leads: &[i64]) {
        let mut end = 0;
        for group in groups.iter_mut() {
            end += std::mem::replace(&mut group.rows, end);
        }
        let mut grouped = vec![0; passed.len()];
        for &(row, group) in passed {
            let next = &mut groups[group as usize].rows;
            grouped[*next] = leads[row as usize];
            *next += 1;
        }
        let mut start = 0;
        for group in groups {
            let own = &mut grouped[std::mem::replace(&mut start, group.rows)..group.rows];
            if own.len() > self.cut && self.is_dense {
                own.sort_unstable();
                group.bar = own.chunk_by(|a, b| a == b).nth(self.cut - 1).map_or(group.bar, |peers| peers[0]);
            } else if own.len() > self.cut {
                group.bar = *own.select_nth_unstable(self.cut - 1).1;
            }
        }
    }
}
