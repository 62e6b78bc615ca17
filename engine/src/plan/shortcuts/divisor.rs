//! Division by a constant, as a multiplication.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Int64Type;

use super::Kernel;

#[derive(Debug, Clone, Copy)]
pub struct Divisor {
    value: u64,
    reciprocal: u64,
}

impl Divisor {
    pub fn new(value: i64) -> Option<Self> {
        (value > 0).then(|| Self { value: value as u64, reciprocal: u64::MAX / value as u64 })
    }

    /// The quotient and the remainder.
    #[inline]
    pub fn divide(self, number: u64) -> (u64, u64) {
        // The reciprocal is rounded down, which leaves the quotient at most one short.
        let quotient = ((u128::from(number) * u128::from(self.reciprocal)) >> 64) as u64;
        let remainder = number - quotient * self.value;
        (quotient + u64::from(remainder >= self.value), remainder.min(remainder.wrapping_sub(self.value)))
    }
}

/// `x / divisor`, or else `x % divisor`.
pub fn divide(divisor: i64, gives_remainder: bool) -> Option<Kernel> {
    let divisor = Divisor::new(divisor)?;
    Some(Arc::new(move |values, _| {
        let results = values.as_primitive::<Int64Type>().unary::<_, Int64Type>(|value| {
            let (quotient, remainder) = divisor.divide(value.unsigned_abs());
            let result = if gives_remainder { remainder } else { quotient } as i64;
            if value < 0 { result.wrapping_neg() } else { result }
        });
        Ok(Some(Arc::new(results) as ArrayRef))
    }))
}
