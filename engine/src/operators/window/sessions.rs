//! Aggregates by session.

use arrow::datatypes::SchemaRef;

use crate::error::Result;
use crate::operators::aggregate::Aggregation;
use crate::operators::{Operator, OperatorSpec};
use crate::time::Time;

/// Emits the keys, `window_start`, `window_end` and the calls' results, over an input that only grows, in any order.
///
/// It takes one watermark: the event time's bound less the grace. That bounds `window_end`, unless there is a
/// `max_duration`; the lesser of it and what is held bounds both columns always. It drops and counts late rows itself.
#[derive(Debug, Clone)]
pub struct Sessions {
    pub aggregation: Aggregation,
    /// The event time's column.
    pub time: usize,
    pub gap: Time,
    pub max_duration: Option<Time>,
    pub grace: Time,
}

impl OperatorSpec for Sessions {
    fn name(&self) -> &'static str {
        "session_aggregate"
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
