//! What the planner knows of a relation. The checks of `EMIT`, the choice of operators and `EXPLAIN` all read this.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Whether rows may be withdrawn.
    pub changing: bool,
    /// Its time columns, the event time first.
    pub clocks: Vec<Clock>,
    /// Columns that no two rows share.
    pub key: Option<Vec<usize>>,
    /// Whether its rows come in an arrival order that is the same on every run.
    pub ordered: bool,
}

/// A time column whose values rise, give or take a delay.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    /// One column or, after a join, several of which the latest counts.
    pub columns: Vec<usize>,
    /// Which of the node's bounds belongs to it. No row before that bound is added or withdrawn any more.
    pub bound: usize,
    /// Whether the bound moves before the input ends, which takes a `WATERMARK`.
    pub ticking: bool,
    /// Whether late rows are still among the rows. The bound is then on their `_watermark`.
    pub may_be_late: bool,
    pub role: Role,
}

/// How a clock relates to a window. All clocks of one shape that have to do with a window belong to the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Time,
    WindowStart,
    WindowEnd,
    /// The time of a row that is labelled with its window.
    InWindow,
}
