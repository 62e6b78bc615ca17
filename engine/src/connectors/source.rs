//! What every source offers: partitions of rows in a fixed order, and a position to resume from.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use serde_json::Value;

use crate::error::Result;
use crate::pool::Pool;
use crate::time::Time;

/// A declared input. Each query or job opens a reader of its own.
pub trait Source: Debug + Send + Sync {
    /// The stored columns, then the hidden ones. All are nullable; text is `Utf8View`, and none is a dictionary.
    fn schema(&self) -> SchemaRef;

    /// How many of the last columns are hidden, as `_file` is.
    fn hidden_columns(&self) -> usize {
        0
    }

    /// Whether it may have several partitions, whose rows arrive in no set order.
    fn is_partitioned(&self) -> bool {
        false
    }

    /// Itself, if it is files, which can be divided into splits.
    #[cfg_attr(not(feature = "cluster"), allow(dead_code))]
    fn as_files(&self) -> Option<&super::Files> {
        None
    }

    /// Whether reading it may have to wait for a server.
    fn is_on_server(&self) -> bool {
        self.keyed().is_some()
    }

    /// With a backfill, the event time at which its history gives way to the live rows.
    fn cutover(&self) -> Option<Time> {
        None
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>>;

    /// Of a table on a server, which may change or be out of reach: the way to look its rows up.
    fn keyed(&self) -> Option<&dyn Keyed> {
        None
    }
}

/// A table whose rows can be fetched by the values of some columns.
pub trait Keyed {
    fn caching(&self) -> Caching;

    /// For rows with these `columns`, by those at the positions `key` among them. With no key, all rows match.
    fn lookups(&self, columns: &[usize], key: &[usize]) -> Result<Box<dyn Lookups>>;
}

/// For how long fetched rows may be used, and how many.
#[derive(Debug, Clone, Copy)]
pub struct Caching {
    pub ttl: Duration,
    pub bytes: usize,
}

/// One request at a time. Neither call blocks.
pub trait Lookups: Send {
    /// `keys` has a column for each of the key's, and of its type.
    fn ask(&mut self, keys: Vec<ArrayRef>);

    /// The rows that have those keys, and perhaps others, once all are here.
    fn answer(&mut self) -> Result<Option<Vec<RecordBatch>>>;
}

#[derive(Debug, Clone)]
pub struct ReadRequest {
    /// The columns wanted, in rising order; possibly none.
    pub columns: Vec<usize>,
    /// Whether to wait for more at the present end, and whether a half-written line or file there waits too.
    pub follow: bool,
    /// Stop at the present end, even though half-written input waits: `--until-caught-up`.
    pub until_caught_up: bool,
    /// A [`Reader::position`] to resume from.
    pub position: Option<Value>,
    /// Where to begin without a position. For a time, the scan drops what the reader cannot skip.
    pub start: Start,
    /// A timestamp column and a range `[from, to)`. The reader may skip rows outside it, but need not.
    pub time_range: Option<(usize, Time, Time)>,
    pub pool: Pool,
    /// About how much it may decode ahead.
    pub buffer_bytes: usize,
}

/// Reading never blocks for long: the next job waits meanwhile.
pub trait Reader: Send {
    /// The partitions' names. The list only grows, also across a restart. A following reader looks for new input here.
    fn partitions(&mut self) -> Result<&[String]>;

    /// The next rows of a partition, at most `most`.
    fn read(&mut self, partition: usize, most: usize) -> Result<Read>;

    /// Whether a partition supplies the event times before the [`Source::cutover`], and ends for good.
    fn is_history(&self, _partition: usize) -> bool {
        false
    }

    /// Just after the rows handed out so far. It holds no secrets, and is equal while nothing is read.
    fn position(&self) -> Value;

    /// Whether the position wants saving even if no row has been handed out since the last snapshot.
    fn has_moved(&self) -> bool {
        false
    }

    /// Says that a snapshot with this position has been committed.
    fn committed(&mut self, _position: &Value) {}

    /// The database closes. It may wait a moment for what [`committed`](Self::committed) has begun.
    fn close(&mut self) {}

    /// How much has been read, and how much there is now, in a unit of its own (bytes, offsets).
    fn progress(&self) -> (u64, u64);
}

#[derive(Debug)]
pub enum Read {
    Rows(Chunk),
    /// The partition is at its present end. Only a following reader says so.
    Nothing,
    /// There may be more, but not yet: a request is under way, or a server is out of reach. This is not idleness.
    Pending,
    /// The partition has ended.
    End,
}

/// Consecutive rows of one partition.
#[derive(Debug, Clone)]
pub struct Chunk {
    pub batch: RecordBatch,
    pub origin: Origin,
    /// The rows among them that could not be read, and so are not in `batch`.
    pub bad: Vec<BadRow>,
}

/// Where a chunk's rows came from, for messages.
#[derive(Debug, Clone)]
pub struct Origin {
    /// A file, or a topic and partition.
    pub name: Arc<str>,
    /// What the numbers count: `line`, `row` or `offset`.
    pub counted: &'static str,
    /// The number of the first row.
    pub first: u64,
    /// Each row's number, where they are not consecutive.
    pub numbers: Option<arrow::buffer::ScalarBuffer<u64>>,
}

impl Origin {
    pub fn number(&self, row: usize) -> u64 {
        self.numbers.as_ref().map_or(self.first + row as u64, |numbers| numbers[row])
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadRow {
    /// Its number, as its [`Origin`] counts.
    pub number: u64,
    pub column: Option<String>,
    /// The cause, with the value.
    pub reason: String,
    pub hint: Option<String>,
    /// The row as it was written.
    pub text: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Start {
    #[default]
    Earliest,
    Latest,
    At(Time),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum BadRows {
    #[default]
    Fail,
    /// Count and warn; with a path, also keep them there.
    Skip { rejects: Option<String> },
}

/// The `WITH` options that mean the same for every source, and that the scan applies.
#[derive(Debug, Clone, Default)]
pub struct SourcePolicy {
    pub bad_rows: BadRows,
    /// Opens the file of rejected rows.
    pub resolver: super::Resolver,
    pub max_jump: Option<Time>,
    pub idle_timeout: Option<Time>,
    pub start: Start,
}
