//! Accumulators whose state is one plain value a group, and the simplest of them: the count.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, PrimitiveArray};
use arrow::datatypes::{ArrowPrimitiveType, Int64Type};

use super::{Accumulator, Edit, Named, Rows, Saved};
use crate::error::Result;
use crate::state::prefetch;

/// The states of some groups.
pub trait States<'a, S: 'a>: ExactSizeIterator<Item = &'a S> + Clone {
    /// One part of each state, as a column to save.
    fn part<T: ArrowPrimitiveType>(&self, name: &str, part: impl Fn(&S) -> T::Native) -> (String, ArrayRef) {
        (name.to_string(), Arc::new(PrimitiveArray::<T>::from_iter_values(self.clone().map(part))))
    }
}

impl<'a, S: 'a, I: ExactSizeIterator<Item = &'a S> + Clone> States<'a, S> for I {}

pub trait Fold: Send + 'static {
    /// The default is an empty group.
    type State: Default + Clone + Send + 'static;

    fn update(&self, states: &mut [Self::State], rows: &Rows<'_>) -> Result<()>;

    fn merge(into: &mut Self::State, from: &Self::State) -> Result<()>;

    fn read<'a>(&self, states: impl States<'a, Self::State>) -> Result<ArrayRef>;

    fn save<'a>(&self, states: impl States<'a, Self::State>) -> Result<Named>;

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Self::State>>;
}

pub struct Folded<F: Fold> {
    fold: F,
    states: Vec<F::State>,
}

impl<F: Fold> Folded<F> {
    pub fn boxed(fold: F) -> Box<dyn Accumulator> {
        Box::new(Self { fold, states: Vec::new() })
    }
}

impl<F: Fold> Accumulator for Folded<F> {
    fn grow(&mut self, end: usize) {
        self.states.resize_with(end, Default::default);
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<()> {
        self.fold.update(&mut self.states, rows)
    }

    fn edit(&mut self, edits: &[Edit]) -> Result<()> {
        for &edit in edits {
            match edit {
                Edit::Clear(slot) => self.states[slot as usize] = Default::default(),
                Edit::Merge { into, from } => {
                    let from = self.states[from as usize].clone();
                    F::merge(&mut self.states[into as usize], &from)?;
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, slots: &[u32]) -> Result<ArrayRef> {
        self.fold.read(slots.iter().enumerate().map(|(at, &slot)| {
            prefetch(&self.states, slots.get(at + 24).map_or(0, |&later| later as usize));
            &self.states[slot as usize]
        }))
    }

    fn save(&mut self, slots: &[u32]) -> Result<Named> {
        self.fold.save(slots.iter().map(|&slot| &self.states[slot as usize]))
    }

    fn restore(&mut self, slots: &[u32], saved: &mut Saved<'_>) -> Result<()> {
        slots.iter().zip(self.fold.restore(saved)?).for_each(|(&slot, state)| self.states[slot as usize] = state);
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.states.capacity() * size_of::<F::State>()
    }
}

pub struct Count;

impl Fold for Count {
    type State = i64;

    fn update(&self, counts: &mut [i64], rows: &Rows<'_>) -> Result<()> {
        rows.each(|_, slot, weight| counts[slot] = counts[slot].wrapping_add(weight));
        Ok(())
    }

    fn merge(into: &mut i64, from: &i64) -> Result<()> {
        *into += from;
        Ok(())
    }

    fn read<'a>(&self, counts: impl States<'a, i64>) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(counts.copied())))
    }

    fn save<'a>(&self, counts: impl States<'a, i64>) -> Result<Named> {
        Ok(vec![counts.part::<Int64Type>("count", |&count| count)])
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<i64>> {
        Ok(saved.primitive::<Int64Type>()?.values().to_vec())
    }
}

/// A column from one optional value a state. Faster than collecting options, since most have a value.
pub fn nullable<'a, S: 'a, T: ArrowPrimitiveType>(
    states: impl States<'a, S>,
    mut value: impl FnMut(&S) -> Option<T::Native>,
) -> PrimitiveArray<T> {
    let (rows, mut missing) = (states.len(), Vec::new());
    let values = states.enumerate().map(|(row, state)| {
        value(state).unwrap_or_else(|| {
            missing.push(row);
            Default::default()
        })
    });
    let values: Vec<_> = values.collect();
    let nulls = (!missing.is_empty()).then(|| {
        let mut missing = missing.into_iter().peekable();
        arrow::buffer::BooleanBuffer::collect_bool(rows, |row| missing.next_if_eq(&row).is_none()).into()
    });
    PrimitiveArray::new(values.into(), nulls)
}
