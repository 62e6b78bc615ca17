//! Sources and sinks of your own.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::database::Options;
use crate::error::Result;

/// Rows in a fixed order, which can be read again from any position.
///
/// Register one with [`Options::source`], and declare `CREATE STREAM s WITH (connector = 'name')`. Positions are saved
/// with each job's state, so every row counts exactly once.
pub trait Source: Send + Sync + 'static {
    /// The columns.
    fn schema(&self) -> SchemaRef;

    /// At most `most` rows from `position` on; from the start, without one. It should not block, since jobs take turns.
    fn read(&self, position: Option<&str>, most: usize) -> Result<Fetched>;
}

/// What a [`Source`] has at a position.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fetched {
    /// Rows, and the position just after them.
    Rows(RecordBatch, String),
    /// No more for now. A replay ends here.
    Nothing,
    /// No more, ever.
    End,
}

/// Takes a job's rows in numbered parts, one for each snapshot that has some.
///
/// Register one with [`Options::sink`], and declare `CREATE SINK s WITH (connector = 'name') AS ...`. A sink that only
/// implements `write` gets every row at least once. One that keeps a part unseen until `commit`, and implements
/// `recover`, gets it exactly once. An error stops the job.
pub trait Sink: Send + 'static {
    /// Stores a part durably. Parts count from 1, and again after `RESET JOB`.
    fn write(&mut self, part: u64, rows: &[RecordBatch]) -> Result<()>;

    /// A snapshot now covers the parts up to this one.
    fn commit(&mut self, _part: u64) -> Result<()> {
        Ok(())
    }

    /// Called first: commit the parts up to this one, and discard later ones, whose rows will come again.
    fn recover(&mut self, _part: u64) -> Result<()> {
        Ok(())
    }
}

pub(crate) type MakeSink = dyn Fn(SchemaRef) -> Result<Box<dyn Sink>> + Send + Sync;

impl Options {
    /// Adds a source, as the connector called `name`.
    pub fn source(mut self, name: &str, source: impl Source) -> Self {
        self.extensions.connectors.sources.insert(name.to_lowercase(), Arc::new(source));
        self
    }

    /// Adds a sink, as the connector called `name`. Each time a job starts, `make` is given its columns.
    pub fn sink<S: Sink>(mut self, name: &str, make: impl Fn(SchemaRef) -> Result<S> + Send + Sync + 'static) -> Self {
        let make = move |schema| Ok(Box::new(make(schema)?) as Box<dyn Sink>);
        self.extensions.connectors.sinks.insert(name.to_lowercase(), Arc::new(make));
        self
    }
}
