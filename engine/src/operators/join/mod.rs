//! The joins. Input 0 is the left side and input 1 the right.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::JoinType;
use datafusion::physical_expr::PhysicalExpr;

use super::{Emit, Operator, OperatorSpec};
use crate::error::{Error, Result};
use crate::time::Time;

/// Where a column of a joined row comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinColumn {
    Left(usize),
    Right(usize),
    /// Of a mark join: whether the row has a match. Never NULL.
    Mark,
}

/// What a pair must satisfy besides equal keys.
#[derive(Debug, Clone)]
pub struct Condition {
    /// Boolean, over a batch of just `columns`.
    pub expression: Arc<dyn PhysicalExpr>,
    pub columns: Vec<JoinColumn>,
}

/// What all joins have in common.
#[derive(Debug, Clone)]
pub struct Pairing {
    pub kind: JoinType,
    pub inputs: [SchemaRef; 2],
    /// The columns of each input that must be equal, of the same types on both. There may be none.
    pub keys: [Vec<usize>; 2],
    /// `IS NOT DISTINCT FROM`, for all keys. Otherwise a NULL key matches nothing.
    pub nulls_equal: bool,
    pub condition: Option<Condition>,
    /// The output's columns. Only these and the condition's are kept in state. Semi, anti and mark joins name those
    /// of their own side alone.
    pub output: Vec<JoinColumn>,
    pub schema: SchemaRef,
}

/// `JOIN WITHIN`, of any kind: pairs rows of growing inputs where `left + lower <= right <= left + upper`.
///
/// It drops late rows itself, and takes the bounds of the two times, `[left, right]`, lowered by the grace. The
/// output only grows. Its left times are at least `min(left, right - upper)`, and its right times at least
/// `min(right, left + lower)`; in a pair, the later of the two is at least `min(left, right)`.
#[derive(Debug, Clone)]
pub struct IntervalJoinSpec {
    pub pairing: Pairing,
    /// A timestamp column of each input, of one unit.
    pub times: [usize; 2],
    /// In nanoseconds and inclusive, so a strict comparison is one nanosecond narrower.
    pub lower: Time,
    pub upper: Time,
    pub grace: Time,
}

/// `ASOF JOIN`, inner or left: pairs each left row with the latest right row at or before it. Both inputs grow.
///
/// It drops late rows itself, and takes the bounds of the two times, `[left, right]`, lowered by the grace. The
/// output only grows, and its left times are at least the least of those. The condition tests the chosen row.
#[derive(Debug, Clone)]
pub struct AsofJoinSpec {
    pub pairing: Pairing,
    /// A timestamp column of each input, of one unit.
    pub times: [usize; 2],
    /// The right row must be strictly before.
    pub strict: bool,
    /// Right columns. Among rows of equal time, the last in their ascending order is chosen.
    pub ties: Vec<usize>,
    pub grace: Time,
}

/// Looks each row of a growing stream up in the table on the right, whose own changes emit nothing.
///
/// Inner, left, left semi, left anti or left mark. It takes no watermarks, and keeps the stream's order and its rows'
/// `_watermark`. Several matches come in the order of their values.
#[derive(Debug, Clone)]
pub struct LookupJoinSpec {
    pub pairing: Pairing,
    /// A left anti join for `NOT IN`, as in [`JoinSpec`].
    pub null_aware: bool,
}

/// A join of any kind, kept up to date as either input changes.
///
/// It takes `[left, right]`: each input's bound on the clock key or, with no clock, whether it has ended. An input's
/// rows are kept only while the other can still bring their key. The output's clock is at least the least of the two.
#[derive(Debug, Clone)]
pub struct JoinSpec {
    pub pairing: Pairing,
    /// Whether each input may withdraw rows.
    pub changing: [bool; 2],
    /// A left anti join for `NOT IN`: the first key is the value compared, and a NULL on either side of it matches.
    pub null_aware: bool,
    /// The position among the keys of a timestamp. No input may bring a row before its bound, not even a late one.
    pub clock: Option<usize>,
    /// [`Emit::Final`] needs growing inputs: matches come at once, and rows that have none when none can come.
    /// Inner and semi joins of growing inputs only grow under either.
    pub emit: Emit,
}

impl OperatorSpec for IntervalJoinSpec {
    fn name(&self) -> &'static str {
        "interval_join"
    }

    fn schema(&self) -> SchemaRef {
        self.pairing.schema.clone()
    }

    fn shard_keys(&self, input: usize) -> Vec<usize> {
        self.pairing.keys[input].clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Err(Error::internal("this join is not built yet"))
    }
}

impl OperatorSpec for AsofJoinSpec {
    fn name(&self) -> &'static str {
        "asof_join"
    }

    fn schema(&self) -> SchemaRef {
        self.pairing.schema.clone()
    }

    fn shard_keys(&self, input: usize) -> Vec<usize> {
        self.pairing.keys[input].clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Err(Error::internal("this join is not built yet"))
    }
}

impl OperatorSpec for LookupJoinSpec {
    fn name(&self) -> &'static str {
        "lookup_join"
    }

    fn schema(&self) -> SchemaRef {
        self.pairing.schema.clone()
    }

    fn shard_keys(&self, input: usize) -> Vec<usize> {
        self.pairing.keys[input].clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Err(Error::internal("this join is not built yet"))
    }
}

impl OperatorSpec for JoinSpec {
    fn name(&self) -> &'static str {
        "join"
    }

    fn schema(&self) -> SchemaRef {
        self.pairing.schema.clone()
    }

    fn shard_keys(&self, input: usize) -> Vec<usize> {
        self.pairing.keys[input].clone()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Err(Error::internal("this join is not built yet"))
    }
}
