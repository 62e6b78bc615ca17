//! A planned query: a tree of operators, and how bounds on time pass up it.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExpr;

use crate::connectors::{Source, SourcePolicy};
use crate::operators::{OperatorSpec, Transform};
use crate::time::{END, Time, shift};

#[derive(Debug, Clone)]
pub struct Node {
    pub kind: Kind,
    pub inputs: Vec<Arc<Node>>,
    pub schema: SchemaRef,
    /// Whether it may withdraw rows.
    pub changing: bool,
    /// What it promises of its future output. The first is `START` until it has ended and then `END`; the others are
    /// lower bounds on its time columns. Empty for a leaf, whose bounds are given.
    pub bounds: Vec<Bound>,
    /// A hash of what this node and all beneath it mean. Addresses, credentials and error options are no part of it.
    pub meaning: u64,
}

#[derive(Debug, Clone)]
pub enum Kind {
    /// Reads a source. Its bounds are `[ended, watermark]`.
    Scan(Box<ScanSpec>),
    /// Takes the changes of a relation in the database, with that relation's bounds.
    Feed(FeedSpec),
    /// Constant rows. Its bounds are `[ended]`.
    Values(Vec<RecordBatch>),
    Transform(Arc<dyn Transform>),
    /// Passes on the rows of all its inputs, under its own schema.
    Union,
    Stateful(Stateful),
}

#[derive(Debug, Clone)]
pub struct ScanSpec {
    /// The stream's name, or the quoted path.
    pub name: String,
    pub source: Arc<dyn Source>,
    pub policy: SourcePolicy,
    /// The source's columns to read, in rising order. The expressions below are over those.
    pub read: Vec<usize>,
    pub columns: Vec<Arc<dyn PhysicalExpr>>,
    pub event_time: Option<EventTime>,
    /// The query shows `_watermark`, so rows carry it even where none is late.
    pub shows_watermark: bool,
    /// Rows whose event time is NULL carry their `_watermark`, as something further on may go by it.
    pub marks_timeless: bool,
    /// A file table: it is read to its end before any stream of the query, and never followed.
    pub is_table: bool,
}

#[derive(Debug, Clone)]
pub struct EventTime {
    /// Gives timestamps in milliseconds or finer.
    pub expression: Arc<dyn PhysicalExpr>,
    /// `None` without a `WATERMARK`: no row is late, and the bound stays at `START` until the end.
    pub delay: Option<Time>,
}

#[derive(Debug, Clone)]
pub struct FeedSpec {
    pub name: String,
    /// The relation's columns that are wanted.
    pub columns: Vec<usize>,
    /// How many bounds the relation has.
    pub bounds: usize,
    /// It is the table of a lookup: of one commit, it gets its rows after the other feeds, and its present contents
    /// before them.
    pub looked_up: bool,
}

#[derive(Debug, Clone)]
pub struct Stateful {
    pub spec: Arc<dyn OperatorSpec>,
    /// Names its state: unique in the plan, made of letters, digits and `_`, and the same in any plan where it means
    /// the same. State saved under this id with the node's `meaning` can be restored into it.
    pub id: String,
    /// What is passed to `Operator::advance`.
    pub watermarks: Vec<Bound>,
    /// What it does and what its keys are, for `EXPLAIN`.
    pub detail: String,
    /// What frees its state; `None` if nothing does.
    pub bounded_by: Option<String>,
}

/// A time that never goes back, computed from the bounds of a node's inputs.
#[derive(Clone)]
pub enum Bound {
    /// Bound number `index` of input number `input`.
    Input {
        input: usize,
        index: usize,
    },
    /// What the operator reports as held.
    Held,
    /// The wall clock, for rows that age out of a view. In a one-shot query it is never used.
    Now,
    Shifted(Box<Bound>, Time),
    Least(Vec<Bound>),
    /// Through a function that never falls, and is not asked about `START` or `END`.
    Mapped(Box<Bound>, Arc<dyn Fn(Time) -> Time + Send + Sync>),
}

impl Bound {
    pub fn evaluate(&self, inputs: &[&[Time]], held: Time, now: Time) -> Time {
        match self {
            Self::Input { input, index } => inputs[*input][*index],
            Self::Held => held,
            Self::Now => now,
            Self::Shifted(bound, by) => shift(bound.evaluate(inputs, held, now), *by),
            Self::Least(bounds) => bounds.iter().map(|bound| bound.evaluate(inputs, held, now)).min().unwrap_or(END),
            Self::Mapped(bound, map) => match bound.evaluate(inputs, held, now) {
                unbounded @ (Time::MIN | Time::MAX) => unbounded,
                time => map(time),
            },
        }
    }
}

impl fmt::Debug for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input { input, index } => write!(f, "input {input} bound {index}"),
            Self::Held => f.write_str("held"),
            Self::Now => f.write_str("now"),
            Self::Shifted(bound, by) => write!(f, "{bound:?} + {by}"),
            Self::Least(bounds) => write!(f, "least {bounds:?}"),
            Self::Mapped(bound, _) => write!(f, "mapped ({bound:?})"),
        }
    }
}
