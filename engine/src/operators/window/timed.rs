//! Aggregates by time window.

use arrow::datatypes::SchemaRef;

use super::Windows;
use crate::error::Result;
use crate::operators::aggregate::Aggregation;
use crate::operators::{Operator, OperatorSpec};
use crate::time::Time;

/// Emits the keys, `window_start`, `window_end` and the calls' results, over an input that only grows. Over one that
/// changes, use a [`Label`](super::Label) and group by its bounds.
///
/// It takes one watermark: the event time's bound less the grace. [`Windows::start_bound`] and [`Windows::end_bound`]
/// of that bound its output. It drops and counts late rows itself.
#[derive(Debug, Clone)]
pub struct WindowAggregate {
    pub aggregation: Aggregation,
    /// The event time's column.
    pub time: usize,
    pub windows: Windows,
    pub grace: Time,
}

impl OperatorSpec for WindowAggregate {
    fn name(&self) -> &'static str {
        "window_aggregate"
    }

    fn schema(&self) -> SchemaRef {
        self.aggregation.schema(Some(self.time))
    }

    fn shard_keys(&self, _input: usize) -> Vec<usize> {
        self.aggregation.keys.clone()
    }

    fn create(&self, _watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        Err(crate::error::Error::internal("this operator is not written yet"))
    }
}
