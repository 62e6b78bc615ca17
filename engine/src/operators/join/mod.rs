//! The joins. Input 0 is the left side and input 1 the right.

mod asof;
mod general;
mod interval;
mod matcher;
mod outside;
mod side;
#[cfg(test)]
mod tests;
mod timeline;
mod witnesses;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::JoinType;
use datafusion::logical_expr::Operator::{And, Eq, Or};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, IsNullExpr};

use self::asof::AsofJoin;
use self::general::Join;
use self::interval::IntervalJoin;
pub use self::outside::OutsideLookupSpec;
use super::kept::damaged;
use super::{Emit, Operator, OperatorSpec};
use crate::error::Result;
use crate::time::Time;

/// The saved rows of each side.
const TABLES: [&str; 2] = ["left_rows", "right_rows"];

fn side_of(table: &str) -> Result<usize> {
    TABLES.iter().position(|&name| name == table).ok_or_else(damaged)
}

/// Where a column of a joined row comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinColumn {
    Left(usize),
    Right(usize),
    /// Of a mark join: whether the row has a match. Never NULL.
    Mark,
}

impl JoinColumn {
    /// Its input, and its position there.
    fn source(self) -> Option<(usize, usize)> {
        match self {
            Self::Left(column) => Some((0, column)),
            Self::Right(column) => Some((1, column)),
            Self::Mark => None,
        }
    }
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

    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(IntervalJoin::new(self, watermarks)?))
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
        Ok(Box::new(AsofJoin::new(self)?))
    }
}

impl LookupJoinSpec {
    fn general(&self) -> JoinSpec {
        let Self { pairing, null_aware } = self.clone();
        JoinSpec { pairing, changing: [false, true], null_aware, clock: None, emit: Emit::Changes }
    }
}

impl JoinSpec {
    /// Leaves `null_aware` only where the value is all that is compared, and otherwise spells it out as a condition.
    fn simplified(mut self) -> Self {
        let Pairing { keys, condition, nulls_equal, .. } = &mut self.pairing;
        self.null_aware &= !keys[0].is_empty();
        if !self.null_aware {
            return self;
        }
        self.clock = self.clock.and_then(|clock| clock.checked_sub(1));
        if keys[0].len() == 1 && condition.is_none() {
            *nulls_equal = false;
            return self;
        }
        let (further, mut columns) = condition.take().map(|it| (Some(it.expression), it.columns)).unwrap_or_default();
        let [left, right] = [0, 1].map(|side| Arc::new(Column::new("value", columns.len() + side)));
        columns.extend([JoinColumn::Left(keys[0].remove(0)), JoinColumn::Right(keys[1].remove(0))]);
        let unknown = Arc::new(IsNullExpr::new(Arc::new(BinaryExpr::new(left.clone(), Eq, right.clone()))));
        let mut expression = Arc::new(BinaryExpr::new(Arc::new(BinaryExpr::new(left, Eq, right)), Or, unknown));
        if let Some(further) = further {
            expression = Arc::new(BinaryExpr::new(expression, And, further));
        }
        *condition = Some(Condition { expression, columns });
        Self { null_aware: false, ..self }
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
        self.general().shard_keys(input)
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Join::lookup(self.general().simplified())?))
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
        // A NULL among the values of `NOT IN` concerns the rows of every value.
        self.pairing.keys[input].iter().copied().skip(self.null_aware.into()).collect()
    }

    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Join::new(self.clone().simplified(), watermarks)?))
    }
}
