//! Tables that are printed once: a summary for a terminal, every row as it comes, or plain lines.

use std::collections::VecDeque;

use tailrace::arrow::array::RecordBatch;
use tailrace::arrow::datatypes::Schema;
use tailrace::arrow::util::display::array_value_to_string;

use super::grid::{self, Grid, Row};
use super::{Printer, Result, push_lines};
use crate::text::{self, Paint};

/// How many rows are read before widths are chosen, when nobody is waiting for them.
const SAMPLE_ROWS: usize = 10_000;

/// The first and last rows of a result.
pub struct Summary {
    grid: Grid,
    head: Vec<Row>,
    tail: VecDeque<Row>,
    max_rows: usize,
    total: u64,
}

impl Summary {
    pub fn new(schema: &Schema, paint: Paint, width: usize, max_rows: usize) -> Self {
        let grid = Grid::new(schema.fields(), paint, Some(width));
        Self { grid, head: Vec::new(), tail: VecDeque::new(), max_rows, total: 0 }
    }
}

impl Printer for Summary {
    fn push(&mut self, batch: &RecordBatch, _: &mut Vec<u8>) -> Result<()> {
        let (length, max_tail) = (batch.num_rows(), self.max_rows / 2);
        let for_head = length.min(self.max_rows - max_tail - self.head.len());
        let for_tail = max_tail.min(length - for_head);
        self.head.extend(grid::rows(batch.slice(0, for_head).columns())?);
        self.tail.extend(grid::rows(batch.slice(length - for_tail, for_tail).columns())?);
        self.tail.drain(..self.tail.len().saturating_sub(max_tail));
        self.total += length as u64;
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Result<()> {
        push_lines(self.grid.table(&self.head, self.tail.make_contiguous(), self.total), out);
        Ok(())
    }
}

/// Every row of a result. When a value needs a wider column, the table starts again under a new header.
pub struct Scrolling {
    grid: Grid,
    waiting: Vec<Row>,
    follows: bool,
    is_open: bool,
    total: u64,
}

impl Scrolling {
    pub fn new(schema: &Schema, paint: Paint, width: Option<usize>, follows: bool) -> Self {
        Self { grid: Grid::new(schema.fields(), paint, width), waiting: Vec::new(), follows, is_open: false, total: 0 }
    }

    fn flush(&mut self, out: &mut Vec<u8>) {
        let bottom = self.grid.bottom();
        if self.grid.fit(&self.waiting) {
            push_lines(self.is_open.then_some(bottom).into_iter().chain(self.grid.header()), out);
            self.is_open = true;
        }
        push_lines(self.waiting.drain(..).map(|row| self.grid.row(&row)), out);
    }
}

impl Printer for Scrolling {
    fn push(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        self.waiting.extend(grid::rows(batch.columns())?);
        self.total += batch.num_rows() as u64;
        if self.follows || self.waiting.len() >= SAMPLE_ROWS {
            self.flush(out);
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Result<()> {
        self.flush(out);
        push_lines([self.grid.bottom(), self.grid.footer(self.total, self.total)], out);
        Ok(())
    }
}

/// The last column as it is, without a frame, so that it can be copied or piped on.
pub struct Lines;

impl Printer for Lines {
    fn push(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let Some(column) = batch.columns().last() else { return Ok(()) };
        for row in 0..column.len() {
            push_lines([text::safe_lines(&array_value_to_string(column, row)?)], out);
        }
        Ok(())
    }
}
