//! `GROUP BY` without a window.

use arrow::datatypes::SchemaRef;

use crate::error::Result;
use crate::operators::aggregate::Aggregation;
use crate::operators::{Operator, OperatorSpec};
use crate::time::Time;

/// Emits the keys and then the calls' results. With no keys there is always exactly one row; with no calls this is
/// `DISTINCT`.
///
/// It takes one watermark: the bound of the clock if there is one, or else whether the input has ended. Groups whose
/// clock is before the watermark close: they are emitted if [final](crate::operators::Emit::Final), and freed. So the
/// output's clock has the same bound as the input's.
#[derive(Debug, Clone)]
pub struct Grouped {
    pub aggregation: Aggregation,
    /// Whether the input may withdraw rows.
    pub changing: bool,
    /// The position in `keys` of a timestamp column whose bound ticks, and which has no late rows.
    pub clock: Option<usize>,
}

impl OperatorSpec for Grouped {
    fn name(&self) -> &'static str {
        "aggregate"
    }

    fn schema(&self) -> SchemaRef {
        self.aggregation.schema(None)
    }

    fn shard_keys(&self, _input: usize) -> Vec<usize> {
        self.aggregation.keys.clone()
    }

    fn create(&self, _watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        Err(crate::error::Error::internal("this operator is not written yet"))
    }
}
