//! Runs one tree of nodes, a step at a time.
#![allow(unused_variables)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arrow::array::RecordBatch;

use super::{Capture, Environment, Reading, Saved, Stats};
use crate::delta::Delta;
use crate::error::Result;
use crate::plan::{FeedSpec, Node};
use crate::state::SavedRows;
use crate::time::Time;

/// Receives the root's rows.
pub type Emit<'a> = dyn FnMut(Delta) -> Result<()> + 'a;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It took rows, and there may be more.
    Worked,
    /// A source may have more, but not yet. Ask again soon.
    Waiting,
    /// Every source is at its present end, and all that follows from that has been emitted.
    CaughtUp,
    /// All inputs have ended, and all has been emitted.
    Ended,
}

/// A running plan. After an error it is of no more use.
pub struct Dataflow {}

impl Dataflow {
    /// With `saved` it resumes, and must be given its operators' rows through [`restore`](Self::restore) first.
    pub fn new(root: &Arc<Node>, environment: &Environment, reading: Reading, saved: Option<&Saved>) -> Result<Self> {
        todo!()
    }

    /// Takes back saved rows, `_id` included, of one of an operator's tables.
    pub fn restore(&mut self, operator: &str, table: &str, rows: RecordBatch) -> Result<()> {
        todo!()
    }

    /// The relations that it must be given. One may be there twice.
    pub fn feeds(&self) -> &[FeedSpec] {
        todo!()
    }

    /// Gives a feed rows, with all of the relation's columns, as part of the next step.
    pub fn push(&mut self, feed: usize, delta: &Delta, emit: &mut Emit<'_>) -> Result<()> {
        todo!()
    }

    /// Gives a feed the bounds that hold after the rows pushed so far.
    pub fn set_bounds(&mut self, feed: usize, bounds: &[Time]) {
        todo!()
    }

    /// Reads from the sources and ends the step. Under a memory limit some output may come in a later one.
    pub fn step(&mut self, emit: &mut Emit<'_>) -> Result<Status> {
        todo!()
    }

    /// Ends the step without reading, and emits all that follows from the input so far: the end of a commit.
    pub fn settle(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        todo!()
    }

    /// What the root promises of its future output.
    pub fn bounds(&self) -> &[Time] {
        todo!()
    }

    pub fn has_ended(&self) -> bool {
        todo!()
    }

    /// Whether it must be stepped even when nothing is pushed: it reads a source or the clock.
    pub fn needs_polling(&self) -> bool {
        todo!()
    }

    /// Whether a snapshot would differ from the last.
    pub fn has_changed(&self) -> bool {
        todo!()
    }

    /// Settles, and takes what has changed since the last call. New rows get their ids from `next_id`.
    pub fn save(&mut self, next_id: &AtomicU64, emit: &mut Emit<'_>) -> Result<Capture> {
        todo!()
    }

    /// Tells the sources that a snapshot holding `saved` has been committed.
    pub fn committed(&mut self, saved: &Saved) {
        todo!()
    }

    /// Shows all the rows of an operator's tables.
    pub fn inspect(&mut self, operator: &str, target: &mut dyn SavedRows) -> Result<()> {
        todo!()
    }

    pub fn stats(&self) -> Stats {
        todo!()
    }

    /// Warns of the rows left out since the last warning. Steps do so now and then, and at the end.
    pub fn warn(&mut self) {
        todo!()
    }
}

/// The id and the meaning of each stateful operator in a plan.
pub fn operators_of(root: &Arc<Node>) -> Vec<(String, u64)> {
    todo!()
}

/// The feeds of a plan, in the order of [`Dataflow::feeds`].
pub fn feeds_of(root: &Arc<Node>) -> Vec<FeedSpec> {
    todo!()
}
