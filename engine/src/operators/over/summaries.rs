//! Count, sum, average and variance over a moving frame.
//!
//! Nothing is ever subtracted, so floats do not drift. A frame is a front, whose rows each know the summary from
//! themselves to its end, and a back with one running summary. When the front runs out, the back becomes it.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{ArrowPrimitiveType, Float64Type, Int64Type, UInt64Type};

use super::kernel::{Argument, Kernel, Run};
use crate::error::{Error, Result};
use crate::operators::aggregate::nullable;
use crate::operators::kept::{restored_integers, saved_integers};
use crate::state::{Cell, Restored, RowStore, entry, prefetch};

pub trait Summary: Send {
    /// The default sums up no rows.
    type State: Copy + Default + Send;

    fn of(&self, cell: Cell<'_>, slot: u32) -> Self::State;

    fn merge(&self, store: &RowStore, earlier: Self::State, later: Self::State) -> Self::State;

    fn finish(&self, store: &RowStore, states: &[Self::State]) -> Result<ArrayRef>;

    /// The state as it is saved. Only a summary that serves frames with an unbounded start needs these two.
    fn pack(_state: Self::State) -> [i64; 3] {
        [0; 3]
    }

    fn unpack(_words: [i64; 3]) -> Self::State {
        Default::default()
    }
}

#[derive(Clone, Copy, Default)]
struct Stacks<S> {
    /// The back is the positions `middle..to`.
    middle: i64,
    to: i64,
    back: S,
}

pub struct Moving<S: Summary> {
    summary: S,
    argument: Argument,
    /// The frames start unbounded, so there is only ever a back.
    running: bool,
    /// By key.
    stacks: Vec<Stacks<S::State>>,
    /// By slot.
    fronts: Vec<S::State>,
    values: Vec<S::State>,
}

impl<S: Summary + 'static> Moving<S> {
    pub fn boxed(summary: S, argument: Argument, running: bool) -> Box<dyn Kernel> {
        Box::new(Self { summary, argument, running, stacks: Vec::new(), fronts: Vec::new(), values: Vec::new() })
    }
}

impl<S: Summary> Kernel for Moving<S> {
    fn evaluate(&mut self, run: &Run<'_>) -> Result<()> {
        let (part, store, summary) = (&run.part, run.part.store, &self.summary);
        let of = |slot: u32| summary.of(self.argument.get(store, slot), slot);
        let stacks = entry(&mut self.stacks, part.key);
        if self.running {
            stacks.to = run.reached;
        } else {
            self.fronts.resize(store.slots.end(), Default::default());
        }
        for span in run.spans {
            if span.from >= span.to {
                self.values.push(Default::default());
                continue;
            }
            if span.from > stacks.middle {
                let mut front = Default::default();
                for slot in (span.from..span.to).rev().map(|position| part.slot(position)) {
                    front = summary.merge(store, of(slot), front);
                    self.fronts[slot as usize] = front;
                }
                *stacks = Stacks { middle: span.to, to: span.to, back: Default::default() };
            }
            for position in stacks.to..span.to {
                stacks.back = summary.merge(store, stacks.back, of(part.slot(position)));
            }
            stacks.to = span.to;
            self.values.push(match span.from < stacks.middle {
                true => summary.merge(store, self.fronts[part.slot(span.from) as usize], stacks.back),
                false => stacks.back,
            });
        }
        Ok(())
    }

    fn finish(&mut self, store: &RowStore) -> Result<ArrayRef> {
        self.summary.finish(store, &std::mem::take(&mut self.values))
    }

    fn prefetch(&self, key: u32) {
        prefetch(&self.stacks, key as usize);
    }

    fn prefetch_rows(&self, slots: &[u32]) {
        slots.iter().filter(|_| !self.running).for_each(|&slot| prefetch(&self.fronts, slot as usize));
    }

    fn reset(&mut self, key: u32) {
        *entry(&mut self.stacks, key) = Stacks::default();
    }

    fn save(&mut self, keys: &[u32]) -> Result<Vec<(String, ArrayRef)>> {
        let word = |word: usize| saved_integers("summary", keys, |key| S::pack(self.stacks[key].back)[word]);
        Ok((0..3).filter(|_| self.running).map(word).collect())
    }

    fn restore(&mut self, keys: &[u32], rows: &mut Restored) -> Result<()> {
        if self.running {
            let words = [restored_integers(rows)?, restored_integers(rows)?, restored_integers(rows)?];
            for (row, &key) in keys.iter().enumerate() {
                entry(&mut self.stacks, key).back = S::unpack([0, 1, 2].map(|word| words[word][row]));
            }
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        size_of::<Stacks<S::State>>() * self.stacks.capacity() + size_of::<S::State>() * self.fronts.capacity()
    }
}

pub struct Count;

impl Summary for Count {
    type State = i64;

    fn of(&self, cell: Cell<'_>, _: u32) -> i64 {
        (cell != Cell::Null).into()
    }

    fn merge(&self, _: &RowStore, earlier: i64, later: i64) -> i64 {
        earlier + later
    }

    fn finish(&self, _: &RowStore, counts: &[i64]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from(counts.to_vec())))
    }

    fn pack(count: i64) -> [i64; 3] {
        [count, 0, 0]
    }

    fn unpack([count, ..]: [i64; 3]) -> i64 {
        count
    }
}

pub struct IntegerSum {
    pub unsigned: bool,
}

fn narrowed<T: ArrowPrimitiveType<Native: TryFrom<i128>>>(sums: &[Option<i128>]) -> Result<ArrayRef> {
    if let Some(sum) = sums.iter().flatten().find(|&&sum| T::Native::try_from(sum).is_err()) {
        let error = Error::data(format!("integer overflow: the SUM over a window frame is {sum}"));
        return Err(error.with_hint("cast its argument to DECIMAL(38, 0) or DOUBLE"));
    }
    Ok(Arc::new(nullable::<_, T>(sums.iter(), |sum: &Option<i128>| T::Native::try_from((*sum)?).ok())))
}

impl Summary for IntegerSum {
    type State = Option<i128>;

    fn of(&self, cell: Cell<'_>, _: u32) -> Option<i128> {
        // An unsigned cell is its value less 2^63.
        if let Cell::Word(word) = cell { Some(i128::from(word) + (i128::from(self.unsigned) << 63)) } else { None }
    }

    fn merge(&self, _: &RowStore, earlier: Option<i128>, later: Option<i128>) -> Option<i128> {
        earlier.map(|earlier| earlier + later.unwrap_or(0)).or(later)
    }

    fn finish(&self, _: &RowStore, sums: &[Option<i128>]) -> Result<ArrayRef> {
        if self.unsigned { narrowed::<UInt64Type>(sums) } else { narrowed::<Int64Type>(sums) }
    }

    fn pack(sum: Option<i128>) -> [i64; 3] {
        sum.map_or([0; 3], |sum| [1, sum as i64, (sum >> 64) as i64])
    }

    fn unpack([any, low, high]: [i64; 3]) -> Option<i128> {
        (any != 0).then_some(i128::from(high) << 64 | i128::from(low as u64))
    }
}

pub struct FloatSum {
    pub average: bool,
}

impl Summary for FloatSum {
    /// The count and the sum.
    type State = (i64, f64);

    fn of(&self, cell: Cell<'_>, _: u32) -> (i64, f64) {
        cell.float().map_or((0, 0.0), |value| (1, value))
    }

    fn merge(&self, _: &RowStore, earlier: (i64, f64), later: (i64, f64)) -> (i64, f64) {
        (earlier.0 + later.0, earlier.1 + later.1)
    }

    fn finish(&self, _: &RowStore, states: &[(i64, f64)]) -> Result<ArrayRef> {
        let value =
            |&(count, sum): &(i64, f64)| (count > 0).then(|| if self.average { sum / count as f64 } else { sum });
        Ok(Arc::new(nullable::<_, Float64Type>(states.iter(), value)))
    }

    fn pack((count, sum): (i64, f64)) -> [i64; 3] {
        [count, sum.to_bits() as i64, 0]
    }

    fn unpack([count, sum, _]: [i64; 3]) -> (i64, f64) {
        (count, f64::from_bits(sum as u64))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Variance {
    pub sample: bool,
    /// The standard deviation.
    pub root: bool,
}

impl Summary for Variance {
    /// The count, the mean and the sum of squared distances from it.
    type State = [f64; 3];

    fn of(&self, cell: Cell<'_>, _: u32) -> [f64; 3] {
        cell.float().map_or([0.0; 3], |value| [1.0, value, if value.is_finite() { 0.0 } else { f64::NAN }])
    }

    fn merge(&self, _: &RowStore, a: [f64; 3], b: [f64; 3]) -> [f64; 3] {
        if a[0] == 0.0 || b[0] == 0.0 {
            return if a[0] == 0.0 { b } else { a };
        }
        let (count, distance) = (a[0] + b[0], b[1] - a[1]);
        let shift = distance * b[0] / count;
        [count, a[1] + shift, a[2] + b[2] + distance * shift * a[0]]
    }

    fn finish(&self, _: &RowStore, states: &[[f64; 3]]) -> Result<ArrayRef> {
        let value = |&[count, _, squares]: &[f64; 3]| {
            let degrees = count - f64::from(self.sample);
            (degrees > 0.0).then(|| if self.root { (squares / degrees).sqrt() } else { squares / degrees })
        };
        Ok(Arc::new(nullable::<_, Float64Type>(states.iter(), value)))
    }

    fn pack(state: [f64; 3]) -> [i64; 3] {
        state.map(|part| part.to_bits() as i64)
    }

    fn unpack(words: [i64; 3]) -> [f64; 3] {
        words.map(|word| f64::from_bits(word as u64))
    }
}
