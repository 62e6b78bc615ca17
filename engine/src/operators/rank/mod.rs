//! Top-N: the rows of each partition whose rank lies in a range.

mod contest;
mod operator;
#[cfg(test)]
mod tests;
mod tiers;

use arrow::datatypes::SchemaRef;

use super::{Emit, Operator, OperatorSpec};
use crate::error::Result;
use crate::state::SortKey;
use crate::time::Time;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ranking {
    RowNumber,
    Rank,
    DenseRank,
}

/// Keeps the rows with `offset < rank <= offset + limit`. It drops nothing as late.
///
/// It takes one watermark: the input's bound on `clock` or, with no clock, whether the input has ended. The same
/// bound holds for the output.
#[derive(Debug, Clone)]
pub struct RankSpec {
    pub input: SchemaRef,
    /// Whether the input may withdraw rows. If not, only the top rows are kept.
    pub changing: bool,
    pub partition: Vec<usize>,
    pub order: Vec<SortKey>,
    /// Orders the rows that `order` leaves equal, which still share a `rank`. The output's columns decide the rest.
    pub ties: Vec<SortKey>,
    pub ranking: Ranking,
    pub offset: usize,
    pub limit: Option<usize>,
    /// The input columns to emit.
    pub output: Vec<usize>,
    /// Whether the rank follows them, as `UInt64`. Without it, a row that only moves is no change.
    pub emits_rank: bool,
    pub schema: SchemaRef,
    /// The position in `partition` of a timestamp. Partitions before the watermark are closed and freed.
    pub clock: Option<usize>,
    /// [`Emit::Final`] gives each partition in order when it closes, and takes a changing input too.
    pub emit: Emit,
}

impl OperatorSpec for RankSpec {
    fn name(&self) -> &'static str {
        "top_n"
    }

    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        self.partition.clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(operator::TopN::new(self)?))
    }
}
