//! Variance and standard deviation of values that are never withdrawn, by Welford's method.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{Float64Type, Int64Type};

use super::fold::{Fold, States, nullable};
use super::{Named, Rows, Saved};
use crate::error::Result;

/// Which measure of spread is wanted.
#[derive(Clone, Copy)]
pub struct Spread {
    pub sample: bool,
    pub root: bool,
}

impl Spread {
    /// `variance` divides the sum of squared deviations of `count` values by its argument.
    pub fn of(self, count: i64, variance: impl FnOnce(f64) -> f64) -> Option<f64> {
        let freedom = count - i64::from(self.sample);
        (freedom > 0)
            .then(|| variance(freedom as f64))
            .map(|variance| if self.root { variance.sqrt() } else { variance })
    }
}

#[derive(Default, Clone, Copy)]
pub struct Moments {
    count: i64,
    mean: f64,
    /// The sum of squared deviations from the mean.
    squares: f64,
}

pub struct Variance(pub Spread);

impl Fold for Variance {
    type State = Moments;

    fn update(&self, states: &mut [Moments], rows: &Rows<'_>) -> Result<()> {
        let values = &rows.columns[0].as_primitive::<Float64Type>().values()[..];
        rows.each(|row, slot, weight| {
            let (state, value) = (&mut states[slot], values[row]);
            let step = (value - state.mean) * weight as f64;
            state.count += weight;
            state.mean += step / state.count as f64;
            state.squares += step * (value - state.mean);
        });
        Ok(())
    }

    fn merge(into: &mut Moments, from: &Moments) -> Result<()> {
        if into.count == 0 {
            *into = *from;
        } else if from.count > 0 {
            let (apart, share) = (from.mean - into.mean, from.count as f64 / (into.count + from.count) as f64);
            into.squares += from.squares + apart * apart * into.count as f64 * share;
            into.mean += apart * share;
            into.count += from.count;
        }
        Ok(())
    }

    fn read<'a>(&self, states: impl States<'a, Moments>) -> Result<ArrayRef> {
        Ok(Arc::new(nullable::<_, Float64Type>(states, |state| {
            self.0.of(state.count, |freedom| state.squares / freedom)
        })))
    }

    fn save<'a>(&self, states: impl States<'a, Moments>) -> Result<Named> {
        Ok(vec![
            states.part::<Int64Type>("count", |state| state.count),
            states.part::<Float64Type>("mean", |state| state.mean),
            states.part::<Float64Type>("squares", |state| state.squares),
        ])
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Moments>> {
        let counts = saved.primitive::<Int64Type>()?.values();
        let (means, squares) = (saved.primitive::<Float64Type>()?.values(), saved.primitive::<Float64Type>()?.values());
        Ok((0..counts.len())
            .map(|row| Moments { count: counts[row], mean: means[row], squares: squares[row] })
            .collect())
    }
}
