//! The operators. They do no I/O and know no clock or threads, so the same input always gives the same output.
//! The one exception is the lookup in a table on a server.

pub mod aggregate;
pub mod aging;
pub mod call;
mod chains;
mod closing;
mod held;
pub mod join;
mod kept;
mod late;
pub mod number;
pub mod over;
pub mod project;
pub mod rank;
pub mod reorder;
#[cfg(test)]
mod samples;
#[cfg(test)]
pub mod testing;
mod touched;
pub mod unnest;
pub mod window;

use std::fmt::Debug;
use std::path::Path;

use arrow::datatypes::SchemaRef;

pub use self::late::{Dropped, drop_late};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::state::{Restored, Saver};
use crate::time::Time;

/// A stateless operator. It keeps the order, weights and watermarks of the rows, and may run on many batches at once.
pub trait Transform: Debug + Send + Sync {
    fn apply(&self, delta: &Delta, dropped: &mut Dropped) -> Result<Delta>;

    /// One line for `EXPLAIN`.
    fn describe(&self) -> String;
}

/// A stateful operator as planned. Every column that it names is a plain input column, and every field is nullable.
pub trait OperatorSpec: Debug + Send + Sync {
    /// A short name in snake case: `window_aggregate`.
    fn name(&self) -> &'static str;

    fn schema(&self) -> SchemaRef;

    /// The columns of `input` that choose a row's shard; each input's have the same types, and every saved table
    /// begins with them. With none there is one shard.
    fn shard_keys(&self, input: usize) -> Vec<usize>;

    /// Whether the output of a step follows the order of its rows. The operator must then use
    /// [`Output::push_following`], so that the outputs of shards can be put back in that order.
    fn keeps_order(&self) -> bool {
        false
    }

    /// The timestamp column that it sorts by, if that is all that it does. Ranges of time can then be sorted apart.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    fn sorts_by(&self) -> Option<usize> {
        None
    }

    /// The event time at which its next window closes, if the watermarks alone tell.
    fn next_close(&self, _watermarks: &[Time]) -> Option<Time> {
        None
    }

    /// Makes one empty shard. `watermarks` are those of the last `advance` that the state to be restored has seen.
    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>>;
}

/// One shard of a stateful operator. A step is any number of `step` calls and then `advance`.
pub trait Operator: Send {
    /// Takes rows of one input. It may stop once `output` [is full](Output::is_full), or after much work, and
    /// return the last rows untouched, which are then the next that it gets.
    fn step(&mut self, input: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>>;

    /// Ends a step: emits what the step changed, closes what the watermarks allow and frees it. Each spec says what
    /// its watermarks are. No row that is not late comes before one, they never go back, and all are
    /// [`END`](crate::time::END) once the input has ended. With nothing to do this must cost next to nothing.
    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance>;

    /// How many rows wait for an answer from outside. While some do, the operator is advanced at every step, and its
    /// bounds stand still. Only for an operator without shard keys.
    fn waiting_rows(&self) -> usize {
        0
    }

    /// Saves its tables between steps. No answer depends on when, or whether, this is called.
    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()>;

    /// Takes saved rows back before the first step: in many calls, tables and rows in any order, from any shards.
    fn restore(&mut self, table: &str, rows: Restored) -> Result<()>;

    /// What it holds. Asked at every step, so it must not walk the state.
    fn size(&self) -> Size;

    /// Moves what it can into `folder`. Only for an operator without shard keys; others are evicted by the shard.
    fn spill(&mut self, _folder: &Path) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Advance {
    /// The output is full: call again with the same watermarks.
    More,
    /// `held` is the earliest time of anything that it holds and may still emit, or `END`. Only operators whose
    /// output cannot be bounded from their watermarks alone report one.
    Done { held: Time },
}

impl Advance {
    pub const DONE: Self = Self::Done { held: crate::time::END };
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Size {
    pub keys: usize,
    pub rows: usize,
    pub bytes: usize,
}

impl std::ops::AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        *self = Self { keys: self.keys + other.keys, rows: self.rows + other.rows, bytes: self.bytes + other.bytes };
    }
}

/// When an operator whose rows can change emits them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Emit {
    /// At the end of every step, withdrawing what it had emitted before.
    Changes,
    /// Once, when they can no longer change. The output only grows.
    Final,
}

/// What an operator has produced.
#[derive(Debug)]
pub struct Output {
    /// Each delta, with the input row that each of its rows follows from where the operator keeps order.
    pub deltas: Vec<(Delta, Option<Vec<u32>>)>,
    pub dropped: Dropped,
    rows: usize,
    most: usize,
}

impl Default for Output {
    fn default() -> Self {
        Self::full_at(usize::MAX)
    }
}

impl Output {
    /// It is full with so many rows, if not sooner.
    pub fn full_at(rows: usize) -> Self {
        Self { deltas: Vec::new(), dropped: Dropped::default(), rows: 0, most: rows.min(4 * BATCH_ROWS) }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn push(&mut self, delta: impl Into<Delta>) {
        self.add(delta.into(), None);
    }

    /// `sources` holds, in rising order, the row of this step's input that each output row follows from.
    pub fn push_following(&mut self, delta: impl Into<Delta>, sources: Vec<u32>) {
        self.add(delta.into(), Some(sources));
    }

    fn add(&mut self, delta: Delta, sources: Option<Vec<u32>>) {
        if !delta.is_empty() {
            self.rows += delta.len();
            self.deltas.push((delta, sources));
        }
    }

    /// Whether enough has gathered to be passed on before more is made.
    pub fn is_full(&self) -> bool {
        self.rows >= self.most
    }
}
