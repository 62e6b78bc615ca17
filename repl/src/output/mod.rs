//! Results as text: the formats, and where they are written.

mod chart;
mod contents;
mod csv;
mod grid;
mod json;
mod live;
mod table;
mod timestamp;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use clap::ValueEnum;
use tailrace::arrow::array::RecordBatch;
use tailrace::arrow::datatypes::SchemaRef;
use tailrace::arrow::error::ArrowError;

pub use self::contents::SortKey;
use crate::failure::{self, Failure};
use crate::screen::{self, Size};
use crate::text::Paint;

type Result<T> = std::result::Result<T, ArrowError>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Aligned columns
    Table,
    /// Comma-separated values with a header
    Csv,
    /// One object a line
    Json,
    /// A plot of the numeric columns over time
    Chart,
}

/// What a printer must know of a result before its first row.
pub struct Shape {
    pub schema: SchemaRef,
    /// Rows keep coming, so each is shown at once.
    pub follows: bool,
    /// The first column is `_op`.
    pub is_changes: bool,
    /// The query's `ORDER BY`, as far as it names columns of the result.
    pub order: Vec<SortKey>,
    pub content: Content,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Rows,
    /// An answer to `SHOW` or `DESCRIBE`, of which no row is left out.
    Listing,
    /// A plan or a definition: lines of text in the last column.
    Text,
}

/// Turns one result into text.
pub trait Printer: Send {
    fn push(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()>;

    fn finish(&mut self, _out: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }

    /// The result so far, for a printer that updates it in place.
    fn frame(&mut self, _size: Size) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// Where and how results are written.
pub struct Output {
    pub format: Format,
    /// The most rows that a table shows on a terminal; 0 for all.
    pub max_rows: usize,
    pub escape_formulas: bool,
    file: Option<File>,
}

impl Output {
    pub fn new(format: Format, max_rows: usize, escape_formulas: bool) -> Self {
        Self { format, max_rows, escape_formulas, file: None }
    }

    /// Sends results to a file from now on, or back to standard output.
    pub fn redirect(&mut self, path: Option<&Path>) -> io::Result<()> {
        self.file = path.map(File::create).transpose()?;
        Ok(())
    }

    fn is_terminal(&self) -> bool {
        self.file.as_ref().map_or_else(|| io::stdout().is_terminal(), File::is_terminal)
    }

    pub fn printer(&self, shape: &Shape) -> Result<Box<dyn Printer>> {
        let is_terminal = self.is_terminal();
        let (paint, size) = (Paint::new(is_terminal), is_terminal.then(screen::size));
        let in_place = is_terminal && shape.follows && screen::is_live();
        let max_rows = if shape.content == Content::Rows && self.max_rows > 0 { self.max_rows } else { usize::MAX };
        if self.format == Format::Chart && shape.content == Content::Rows {
            match chart::Chart::new(shape, paint, size)? {
                Some(chart) => return Ok(Box::new(live::Live::new(chart, in_place))),
                None => crate::log::warn("a chart needs a timestamp or number column, and a number column to plot"),
            }
        }
        Ok(match (self.format, size) {
            (Format::Json, _) => Box::new(json::Json::new(&shape.schema, is_terminal)),
            (Format::Csv, _) => Box::new(csv::Csv::new(&shape.schema, is_terminal, self.escape_formulas)),
            _ if shape.content == Content::Text => Box::new(table::Lines),
            (_, Some(size)) if !shape.follows && max_rows < usize::MAX => {
                Box::new(table::Summary::new(&shape.schema, paint, size.width, max_rows))
            }
            (_, Some(size))
                if in_place
                    && shape.is_changes
                    && let Ok(table) = live::Table::new(shape, paint, size.width, max_rows) =>
            {
                Box::new(live::Live::new(table, true))
            }
            _ => Box::new(table::Scrolling::new(&shape.schema, paint, size.map(|size| size.width), shape.follows)),
        })
    }

    /// Writes `bytes` through, and empties it.
    pub fn write(&mut self, bytes: &mut Vec<u8>) -> failure::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        if self.is_terminal() {
            screen::erase();
        }
        let written = match &mut self.file {
            Some(file) => file.write_all(bytes),
            None => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        };
        bytes.clear();
        written.map_err(Failure::writing)
    }

    /// Prints a result that is all in one batch.
    pub fn list(&mut self, batch: &RecordBatch) -> failure::Result<()> {
        let shape = Shape {
            schema: batch.schema(),
            follows: false,
            is_changes: false,
            order: vec![],
            content: Content::Listing,
        };
        let (mut printer, mut bytes) = (self.printer(&shape)?, Vec::new());
        printer.push(batch, &mut bytes)?;
        printer.finish(&mut bytes)?;
        self.write(&mut bytes)
    }

    pub fn pipe(&self) -> Option<Pipe> {
        self.file.is_none().then_some(Pipe)
    }
}

/// Standard output, whose reader may go away.
#[derive(Clone, Copy)]
pub struct Pipe;

impl Pipe {
    /// Finds out without writing, so that a query with nothing more to say ends too.
    pub fn is_closed(self) -> bool {
        let mut stdout = libc::pollfd { fd: libc::STDOUT_FILENO, events: 0, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`, as the count says.
        unsafe { libc::poll(&mut stdout, 1, 0) > 0 && stdout.revents & (libc::POLLERR | libc::POLLHUP) != 0 }
    }
}

fn push_lines(lines: impl IntoIterator<Item = String>, out: &mut Vec<u8>) {
    for line in lines {
        out.extend_from_slice(line.as_bytes());
        out.push(b'\n');
    }
}
