//! Decoded rows that wait to be handed out, and the steps by which a file yields them.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::ledger::Print;
use crate::connectors::text::Problem;
use crate::connectors::{BadRow, Chunk, Origin};
use crate::error::{Error, Result};
use crate::pool::{Pool, Task};

/// A place between two rows of a file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Bytes of text before it, after any decompression.
    pub offset: u64,
    /// Lines before it, or rows of Parquet.
    pub passed: u64,
}

/// Why reading a file stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Whole,
    /// Its last line was read although it has no line end.
    Unterminated,
    /// Its last line has all its fields but no line end, and waits.
    OpenLine,
    /// Its last line is half written, and waits.
    HalfLine,
    /// Its footer, the end of its compression or the end of its array is still to come.
    Unfinished,
}

pub type Work = Box<dyn FnOnce() -> Result<Vec<Step>> + Send>;

/// What a file yields, in order. Work turns into further steps in its place, so it can run ahead on any thread.
pub enum Step {
    /// With about how many bytes it will decode.
    Work(Work, usize),
    Running(Task<Vec<Step>>, usize),
    Opened(Print),
    Rows(Piece),
    Done(Ending, Cursor),
    /// The file went away between being listed and being opened.
    Gone,
    Failed(Error),
}

impl Step {
    pub fn work(bytes: usize, work: impl FnOnce() -> Result<Vec<Self>> + Send + 'static) -> Self {
        Self::Work(Box::new(work), bytes)
    }

    /// The same step, with any work handed to `pool`.
    pub fn started(self, pool: &Pool) -> Self {
        if let Self::Work(work, bytes) = self { Self::Running(pool.ahead(work), bytes) } else { self }
    }
}

/// How much a piece of work should take on.
#[derive(Debug, Clone)]
pub struct Portion {
    /// About how many bytes it may decode.
    pub bytes: usize,
    /// Where others run beside it.
    pub pool: Pool,
}

impl Portion {
    /// For work that is done step by step on one thread.
    pub fn alone() -> Self {
        Self { bytes: usize::MAX, pool: Pool::new(1) }
    }
}

pub struct Piece {
    batch: RecordBatch,
    name: Arc<str>,
    start: Cursor,
    end: Cursor,
    /// Each row's number, unless they count on from the start.
    numbers: Option<ScalarBuffer<u64>>,
    /// Of text: where each row is, from the start.
    offsets: Option<Vec<u32>>,
    /// Each with the number of good rows before it.
    bad: VecDeque<(usize, BadRow)>,
    handed_out: usize,
    /// How many bytes of the file are behind its end, for a progress bar.
    pub progress: u64,
    /// About how much memory it holds.
    pub bytes: usize,
    /// Lets whoever made it count the pieces that still wait.
    pub ticket: Option<Arc<()>>,
}

/// A row that cannot be read, by its place among all the rows of a piece.
pub struct Spoiled {
    pub row: usize,
    pub column: Option<String>,
    pub problem: Problem,
}

impl Piece {
    /// Consecutive rows of Parquet.
    pub fn rows(batch: RecordBatch, name: Arc<str>, passed: u64, progress: u64) -> Self {
        let [start, end] = [passed, passed + batch.num_rows() as u64].map(|passed| Cursor { offset: 0, passed });
        // The text of views may lie in a page that many pieces share.
        let own = |column: &ArrayRef| match column.data_type() {
            DataType::Utf8View => 16 * column.len(),
            _ => column.get_array_memory_size(),
        };
        let (bytes, bad) = (batch.columns().iter().map(own).sum(), VecDeque::new());
        Self {
            batch,
            name,
            start,
            end,
            numbers: None,
            offsets: None,
            bad,
            handed_out: 0,
            progress,
            bytes,
            ticket: None,
        }
    }

    /// Records of text, each with its offset and its line counted from `start`.
    pub fn lines(
        batch: RecordBatch,
        name: Arc<str>,
        [start, end]: [Cursor; 2],
        places: (Vec<u32>, Vec<u64>),
        progress: u64,
    ) -> Self {
        Self {
            start,
            end,
            bytes: batch.get_array_memory_size() + 12 * batch.num_rows(),
            offsets: Some(places.0),
            numbers: Some(places.1.into()),
            ..Self::rows(batch, name, 0, progress)
        }
    }

    /// Takes out the bad rows. `text` gives one as it was written.
    pub fn without(mut self, mut spoiled: Vec<Spoiled>, text: impl Fn(usize) -> String) -> Result<Self> {
        if spoiled.is_empty() {
            return Ok(self);
        }
        spoiled.sort_by_key(|spoiled| spoiled.row);
        spoiled.dedup_by_key(|spoiled| spoiled.row);
        let mut keep = vec![true; self.batch.num_rows()];
        for (earlier, Spoiled { row, column, problem }) in spoiled.into_iter().enumerate() {
            keep[row] = false;
            let bad = BadRow {
                number: self.number(row),
                column,
                reason: problem.reason,
                hint: problem.hint,
                text: text(row),
            };
            self.bad.push_back((row - earlier, bad));
        }
        let kept = || (0..keep.len()).filter(|&row| keep[row]);
        self.numbers = Some(kept().map(|row| self.number(row)).collect());
        self.offsets = self.offsets.map(|offsets| kept().map(|row| offsets[row]).collect());
        self.batch = filter_record_batch(&self.batch, &BooleanArray::from(keep))?;
        Ok(self)
    }

    fn number(&self, row: usize) -> u64 {
        self.numbers.as_ref().map_or(self.start.passed + row as u64 + 1, |numbers| numbers[row])
    }

    pub fn is_spent(&self) -> bool {
        self.handed_out == self.batch.num_rows() && self.bad.is_empty()
    }

    /// The next rows, with the bad rows among and just after them.
    pub fn take(&mut self, most: usize) -> Chunk {
        let (from, rows) = (self.handed_out, most.max(1).min(self.batch.num_rows() - self.handed_out));
        self.handed_out += rows;
        let due = self.bad.partition_point(|(before, _)| *before <= self.handed_out);
        let mut numbers = self.numbers.as_ref().map(|numbers| numbers.slice(from, rows));
        let first = if rows > 0 { self.number(from) } else { self.end.passed };
        numbers.take_if(|_| rows == 0);
        let counted = if self.offsets.is_some() { "line" } else { "row" };
        let origin = Origin { name: self.name.clone(), counted, first, numbers };
        Chunk { batch: self.batch.slice(from, rows), origin, bad: self.bad.drain(..due).map(|(_, bad)| bad).collect() }
    }

    /// Just after what [`take`](Self::take) has handed out.
    pub fn cursor(&self) -> Cursor {
        if self.handed_out == self.batch.num_rows() {
            return self.end;
        }
        let offset = self.offsets.as_ref().map_or(0, |offsets| self.start.offset + u64::from(offsets[self.handed_out]));
        Cursor { offset, passed: self.number(self.handed_out) - 1 }
    }
}
