//! SQL's window functions: as a stream where rows come in event-time order, and by touched partition otherwise.

mod call;
mod foreign;
mod frame;
mod kernel;
mod partition;
mod picks;
mod stream;
mod summaries;
#[cfg(test)]
mod tests;

use arrow::datatypes::SchemaRef;

pub use self::call::WindowCall;
use super::{Emit, Operator, OperatorSpec};
use crate::error::Result;
use crate::state::SortKey;
use crate::time::Time;

/// What both operators compute. All calls share the partition and the order.
#[derive(Debug, Clone)]
pub struct Windowing {
    pub input: SchemaRef,
    pub partition: Vec<usize>,
    pub order: Vec<SortKey>,
    pub calls: Vec<WindowCall>,
    /// The input columns to emit. One column for each call follows them.
    pub output: Vec<usize>,
    pub schema: SchemaRef,
}

/// Window functions over a growing input that a reorder has sorted by `order`, whose first key is the event time.
///
/// It takes one watermark, the bound of that time. The output only grows, in no set order, and its time is at least
/// the least of that bound and what is reported as held.
#[derive(Debug, Clone)]
pub struct OverSpec {
    pub windowing: Windowing,
}

/// Window functions over any input in any order: keeps the rows and evaluates each touched partition again.
///
/// It takes one watermark: the input's bound on `clock` or, with no clock, whether the input has ended. The same
/// bound holds for the output.
#[derive(Debug, Clone)]
pub struct PartitionOverSpec {
    pub windowing: Windowing,
    /// Orders the rows that `order` leaves equal, which are still peers. The other columns decide the rest.
    pub ties: Vec<SortKey>,
    /// The position in `partition` of a timestamp. Partitions before the watermark are closed and freed.
    pub clock: Option<usize>,
    /// [`Emit::Final`] gives each partition when it closes, and takes a changing input too.
    pub emit: Emit,
}

impl OperatorSpec for OverSpec {
    fn name(&self) -> &'static str {
        "over"
    }

    fn schema(&self) -> SchemaRef {
        self.windowing.schema.clone()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        self.windowing.partition.clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(stream::Over::new(&self.windowing)?))
    }
}

impl OperatorSpec for PartitionOverSpec {
    fn name(&self) -> &'static str {
        "partition_over"
    }

    fn schema(&self) -> SchemaRef {
        self.windowing.schema.clone()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        self.windowing.partition.clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(partition::PartitionOver::new(self)?))
    }
}
