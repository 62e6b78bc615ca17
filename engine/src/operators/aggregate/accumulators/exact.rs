//! Sums, means and variances of floats without rounding, so that a value that is withdrawn leaves no trace.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::datatypes::{Float64Type, Int32Type, Int64Type};
use num_bigint::{BigInt, Sign};

use super::fold::{Fold, States, nullable};
use super::variance::Spread;
use super::{Named, Rows, Saved};
use crate::error::Result;

/// `mantissa * 2^exponent`, of any size.
#[derive(Default, Clone)]
struct Big {
    mantissa: BigInt,
    exponent: i32,
}

/// `value * 2^exponent`, in steps that a float can hold.
fn scaled(mut value: f64, mut exponent: i32) -> f64 {
    while exponent != 0 {
        let step = exponent.clamp(-1000, 1000);
        value *= f64::from_bits(((1023 + step) as u64) << 52);
        exponent -= step;
    }
    value
}

impl Big {
    fn add(&mut self, mantissa: BigInt, exponent: i32) {
        if self.mantissa.sign() == Sign::NoSign {
            *self = Self { mantissa, exponent };
            return;
        }
        if exponent < self.exponent {
            self.mantissa <<= self.exponent - exponent;
            self.exponent = exponent;
        }
        self.mantissa += mantissa << (exponent - self.exponent);
    }

    fn divided_by(&self, divisor: f64) -> f64 {
        let excess = self.mantissa.bits().saturating_sub(100);
        // The lowest bit stands for all that is cut off, which is enough to round correctly.
        let inexact = self.mantissa.trailing_zeros().is_some_and(|zeros| zeros < excess);
        let size =
            (u128::try_from(self.mantissa.magnitude() >> excess).unwrap_or_default() | u128::from(inexact)) as f64;
        let signed = if self.mantissa.sign() == Sign::Minus { -size } else { size };
        scaled(signed / divisor, self.exponent + excess as i32)
    }
}

/// An exact sum: `near * 2^exponent`, which holds terms of like size without allocating, plus `rest`.
#[derive(Default, Clone)]
struct Exact {
    near: i128,
    exponent: i32,
    rest: Option<Box<Big>>,
}

impl Exact {
    fn add(&mut self, mantissa: i128, exponent: i32, weight: i64) {
        let Some(term) = mantissa.checked_mul(weight.into()) else {
            return self.rest.get_or_insert_default().add(BigInt::from(mantissa) * weight, exponent);
        };
        if term == 0 {
            return;
        }
        let least = self.exponent.min(exponent);
        let raised = |value: i128, by: i32| (value.unsigned_abs().leading_zeros() as i32 > by + 1).then(|| value << by);
        match (raised(self.near, self.exponent - least), raised(term, exponent - least)) {
            _ if self.near == 0 => (self.near, self.exponent) = (term, exponent),
            (Some(old), Some(new)) => (self.near, self.exponent) = (old + new, least),
            _ => {
                self.rest.get_or_insert_default().add(self.near.into(), self.exponent);
                (self.near, self.exponent) = (term, exponent);
            }
        }
    }

    fn merge(&mut self, other: &Self) {
        self.add(other.near, other.exponent, 1);
        if let Some(rest) = &other.rest {
            self.rest.get_or_insert_default().add(rest.mantissa.clone(), rest.exponent);
        }
    }

    fn whole(&self) -> Big {
        let mut whole = self.rest.as_deref().cloned().unwrap_or_default();
        whole.add(self.near.into(), self.exponent);
        whole
    }

    fn divided_by(&self, divisor: f64) -> f64 {
        match self.rest {
            None => scaled(self.near as f64 / divisor, self.exponent),
            Some(_) => self.whole().divided_by(divisor),
        }
    }

    fn save<'a>(name: &str, sums: impl Iterator<Item = &'a Self>) -> Named {
        let sums: Vec<Big> = sums.map(Self::whole).collect();
        // Decimal digits, as no numeric type is wide enough.
        let mantissas = StringArray::from_iter_values(sums.iter().map(|sum| sum.mantissa.to_string()));
        let exponents = sums.iter().part::<Int32Type>(&format!("{name}_exponent"), |sum| sum.exponent);
        vec![(name.to_string(), Arc::new(mantissas)), exponents]
    }

    fn restore(saved: &mut Saved<'_>) -> Result<Vec<Self>> {
        let mantissas = saved.column()?.as_string_opt::<i32>().ok_or_else(Saved::mismatch)?;
        let restored = mantissas.iter().zip(saved.primitive::<Int32Type>()?.values()).map(|(digits, &exponent)| {
            let mantissa = digits.and_then(|digits| digits.parse::<BigInt>().ok()).ok_or_else(Saved::mismatch)?;
            Ok(match i128::try_from(&mantissa) {
                Ok(near) => Self { near, exponent, rest: None },
                Err(_) => Self { rest: Some(Box::new(Big { mantissa, exponent })), ..Self::default() },
            })
        });
        restored.collect()
    }
}

/// A finite float as an odd mantissa and an exponent.
fn parts(value: f64) -> (i128, i32) {
    let (stored, fraction) = ((value.to_bits() >> 52 & 0x7ff) as i32, value.to_bits() & ((1 << 52) - 1));
    let (mantissa, exponent) = if stored == 0 { (fraction, -1074) } else { (fraction | 1 << 52, stored - 1075) };
    let zeros = mantissa.trailing_zeros() % 64;
    (i128::from(mantissa >> zeros) * if value < 0.0 { -1 } else { 1 }, exponent + zeros as i32)
}

#[derive(Default, Clone)]
pub struct Floats {
    finite: Exact,
    count: i64,
    /// How many values are plus and minus infinity. A NaN counts as both, whose sum it is.
    infinite: [i64; 2],
}

impl Floats {
    fn add(&mut self, value: f64, weight: i64) {
        self.count += weight;
        if value.is_finite() {
            let (mantissa, exponent) = parts(value);
            self.finite.add(mantissa, exponent, weight);
        } else {
            self.infinite[0] += weight * i64::from(value != f64::NEG_INFINITY);
            self.infinite[1] += weight * i64::from(value != f64::INFINITY);
        }
    }

    fn merge(&mut self, other: &Self) {
        self.finite.merge(&other.finite);
        self.count += other.count;
        self.infinite = [self.infinite[0] + other.infinite[0], self.infinite[1] + other.infinite[1]];
    }

    fn save<'a>(states: impl States<'a, Self>) -> Named {
        let mut columns = Exact::save("sum", states.clone().map(|state| &state.finite));
        columns.extend([
            states.part::<Int64Type>("count", |state| state.count),
            states.part::<Int64Type>("plus_infinite", |state| state.infinite[0]),
            states.part::<Int64Type>("minus_infinite", |state| state.infinite[1]),
        ]);
        columns
    }

    fn restore(saved: &mut Saved<'_>) -> Result<Vec<Self>> {
        let sums = Exact::restore(saved)?.into_iter().enumerate();
        let mut next = || saved.primitive::<Int64Type>().map(|column| column.values());
        let (counts, plus, minus) = (next()?, next()?, next()?);
        Ok(sums.map(|(row, finite)| Self { finite, count: counts[row], infinite: [plus[row], minus[row]] }).collect())
    }
}

pub struct ExactSum {
    pub mean: bool,
}

impl Fold for ExactSum {
    type State = Floats;

    fn update(&self, states: &mut [Floats], rows: &Rows<'_>) -> Result<()> {
        let values = rows.columns[0].as_primitive::<Float64Type>().values();
        rows.each(|row, slot, weight| states[slot].add(values[row], weight));
        Ok(())
    }

    fn merge(into: &mut Floats, from: &Floats) -> Result<()> {
        into.merge(from);
        Ok(())
    }

    fn read<'a>(&self, states: impl States<'a, Floats>) -> Result<ArrayRef> {
        Ok(Arc::new(nullable::<_, Float64Type>(states, |state| {
            (state.count > 0).then(|| match state.infinite {
                [0, 0] => state.finite.divided_by(if self.mean { state.count as f64 } else { 1.0 }),
                [_, 0] => f64::INFINITY,
                [0, _] => f64::NEG_INFINITY,
                _ => f64::NAN,
            })
        })))
    }

    fn save<'a>(&self, states: impl States<'a, Floats>) -> Result<Named> {
        Ok(Floats::save(states))
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Floats>> {
        Floats::restore(saved)
    }
}

#[derive(Default, Clone)]
pub struct Squared {
    values: Floats,
    squares: Exact,
}

pub struct ExactVariance(pub Spread);

impl Fold for ExactVariance {
    type State = Squared;

    fn update(&self, states: &mut [Squared], rows: &Rows<'_>) -> Result<()> {
        let values = rows.columns[0].as_primitive::<Float64Type>().values();
        rows.each(|row, slot, weight| {
            states[slot].values.add(values[row], weight);
            if values[row].is_finite() {
                let (mantissa, exponent) = parts(values[row]);
                states[slot].squares.add(mantissa * mantissa, 2 * exponent, weight);
            }
        });
        Ok(())
    }

    fn merge(into: &mut Squared, from: &Squared) -> Result<()> {
        into.values.merge(&from.values);
        into.squares.merge(&from.squares);
        Ok(())
    }

    fn read<'a>(&self, states: impl States<'a, Squared>) -> Result<ArrayRef> {
        Ok(Arc::new(nullable::<_, Float64Type>(states, |Squared { values, squares }| {
            self.0.of(values.count, |freedom| {
                if values.infinite != [0, 0] {
                    return f64::NAN;
                }
                let (sum, mut deviations) = (values.finite.whole(), squares.whole());
                deviations.mantissa *= values.count;
                deviations.add(-(&sum.mantissa * &sum.mantissa), 2 * sum.exponent);
                deviations.divided_by(values.count as f64 * freedom)
            })
        })))
    }

    fn save<'a>(&self, states: impl States<'a, Squared>) -> Result<Named> {
        let mut columns = Floats::save(states.clone().map(|state| &state.values));
        columns.extend(Exact::save("squares", states.map(|state| &state.squares)));
        Ok(columns)
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Squared>> {
        let states = Floats::restore(saved)?.into_iter().zip(Exact::restore(saved)?);
        Ok(states.map(|(values, squares)| Squared { values, squares }).collect())
    }
}
