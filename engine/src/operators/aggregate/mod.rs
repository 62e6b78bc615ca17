//! Aggregates: accumulators addressed by slot, and `GROUP BY` over them.

mod accumulators;
mod bank;
mod call;
mod grouped;
mod groups;
mod keys;
mod running;
mod shown;
#[cfg(test)]
pub(super) mod tests;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

pub(super) use self::accumulators::{Edit, Named, Saved, nullable};
pub(super) use self::bank::Bank;
pub use self::call::AggregateCall;
pub use self::grouped::Grouped;
pub(super) use self::groups::Groups;
pub(super) use self::keys::Keys;
pub(super) use self::running::{Running, Slide};
pub(super) use self::shown::{Emitted, Shown};
use super::Emit;

/// What every aggregating operator is given.
#[derive(Debug, Clone)]
pub struct Aggregation {
    pub input: SchemaRef,
    /// The `GROUP BY` columns, without a window's bounds. They are the shard keys; with none there is one shard.
    pub keys: Vec<usize>,
    pub calls: Vec<AggregateCall>,
    /// With [`Emit::Changes`] the output has weights, and no row for a group whose values stayed the same.
    pub emit: Emit,
}

impl Aggregation {
    /// The keys; then `window_start` and `window_end`, typed as the input column `time`, if given; then the calls.
    pub fn schema(&self, time: Option<usize>) -> SchemaRef {
        let keys = self.keys.iter().map(|&key| self.input.field(key).clone());
        let bounds = time.into_iter().flat_map(|time| bound_fields(self.input.field(time).data_type()));
        let results = self.calls.iter().map(|call| call.function.field().as_ref().clone());
        Arc::new(Schema::new(
            keys.chain(bounds).chain(results).map(|field| field.with_nullable(true)).collect::<Vec<_>>(),
        ))
    }

    /// Whether a group's state grows with its rows.
    pub fn keeps_values(&self, changing: bool) -> bool {
        let mut chosen = self.calls.iter().flat_map(|call| accumulators::choose(call, &self.input, changing));
        chosen.any(|mut chosen| chosen.accumulator.bag().is_some())
    }

    pub(super) fn result_types(&self) -> Vec<DataType> {
        self.calls.iter().map(|call| call.function.field().data_type().clone()).collect()
    }

    fn key_fields(&self) -> Vec<Field> {
        self.keys.iter().map(|&key| self.input.field(key).clone()).collect()
    }
}

pub fn bound_fields(time: &DataType) -> [Field; 2] {
    ["window_start", "window_end"].map(|name| Field::new(name, time.clone(), true))
}
