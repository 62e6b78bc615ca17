//! Sliding windows over a bank's panes. Small states are merged for each window. Kept values are too many for that, so
//! each key has one running multiset that panes enter and leave.

use arrow::array::ArrayRef;

use super::accumulators::{Bag, Rows};
use super::{Aggregation, Bank, Edit};
use crate::error::Result;

/// Moves some keys on by a window each or, if no values are kept, by any number of windows.
#[derive(Default)]
pub struct Slide {
    /// Each window's key.
    pub keys: Vec<u32>,
    /// Each window's slot in the bank once `edits` are made.
    pub results: Vec<u32>,
    /// For the small states.
    pub edits: Vec<Edit>,
    /// Those of the edits that make two panes one, which hold for kept values too.
    pub joins: Vec<Edit>,
    /// Keys, each with a pane's slot in the bank: those that the window gains, and those that the next will lack.
    pub entering: Vec<(u32, u32)>,
    pub leaving: Vec<(u32, u32)>,
}

/// It follows from the panes, and is not saved.
pub struct Running {
    /// The calls that keep values, addressed by key.
    bank: Bank,
    /// For each call of the query, its position in that bank.
    positions: Vec<Option<usize>>,
}

impl Running {
    pub fn new(aggregation: &Aggregation, panes: &mut Bank) -> Result<Self> {
        let mut calls = Vec::new();
        let positions = aggregation.calls.iter().zip(panes.accumulators()).map(|(call, accumulator)| {
            accumulator.bag()?;
            calls.push(call.clone());
            Some(calls.len() - 1)
        });
        let positions = positions.collect();
        Ok(Self { bank: Bank::new(&Aggregation { calls, ..aggregation.clone() }, false)?, positions })
    }

    pub fn keeps_values(&self) -> bool {
        self.positions.iter().any(Option::is_some)
    }

    fn transfer(&mut self, panes: &mut Bank, moves: &[(u32, u32)], sign: i64) -> Result<()> {
        let bags = panes.accumulators().filter_map(|accumulator| accumulator.bag().map(|bag| &*bag));
        bags.zip(self.bank.accumulators()).try_for_each(|(bag, running): (&Bag, _)| {
            let values = moves.iter().flat_map(|&(key, pane)| bag.of_group(pane).map(move |entry| (key, entry)));
            let (keys, entries): (Vec<_>, Vec<_>) = values.unzip();
            let weights: Vec<_> = entries.iter().map(|&entry| sign * bag.count(entry)).collect();
            running.update(&Rows { slots: &keys, weights: Some(&weights), mask: None, columns: bag.read(&entries)? })
        })
    }

    /// The results of the windows. `keys` is more than any key's slot.
    pub fn slide(&mut self, panes: &mut Bank, slide: &Slide, keys: usize) -> Result<Vec<ArrayRef>> {
        self.bank.grow(keys);
        self.transfer(panes, &slide.entering, 1)?;
        for (accumulator, position) in panes.accumulators().zip(&self.positions) {
            accumulator.edit(if position.is_some() { &slide.joins } else { &slide.edits })?;
        }
        let results = self.positions.iter().enumerate().map(|(call, position)| match *position {
            Some(position) => self.bank.read_call(position, &slide.keys),
            None => panes.read_call(call, &slide.results),
        });
        let results = results.collect::<Result<_>>()?;
        self.transfer(panes, &slide.leaving, -1)?;
        Ok(results)
    }

    pub fn bytes(&self) -> usize {
        self.bank.bytes()
    }
}
