//! Aggregates by windows of a number of rows.

use arrow::datatypes::SchemaRef;

use crate::error::Result;
use crate::operators::aggregate::Aggregation;
use crate::operators::{Operator, OperatorSpec};
use crate::time::Time;

/// Emits the keys, `window_start`, `window_end` and the calls' results. The input only grows and comes from a
/// reorder: each key's rows are sorted by event time, and none is late or without a time.
///
/// It takes one watermark: the bound of that input's event time. The lesser of it and what is held bounds both
/// `window_start` and `window_end`.
#[derive(Debug, Clone)]
pub struct RowWindows {
    pub aggregation: Aggregation,
    /// The event time's column.
    pub time: usize,
    pub size: u64,
    pub advance: u64,
}

impl OperatorSpec for RowWindows {
    fn name(&self) -> &'static str {
        "rows_aggregate"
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
