//! The names in a database, for completion and listings.

use std::sync::Arc;

use tailrace::Database;
use tailrace::arrow::array::{ArrayRef, RecordBatch, StringArray};
use tailrace::arrow::util::display::array_value_to_string;
use tailrace_sql::quoted;

use crate::failure::Result;

const KINDS: [(&str, &str); 4] =
    [("stream", "SHOW STREAMS"), ("table", "SHOW TABLES"), ("view", "SHOW VIEWS"), ("sink", "SHOW JOBS")];

pub struct Names {
    db: Database,
}

impl Names {
    pub fn new(db: &Database) -> Self {
        Self { db: db.clone() }
    }

    /// Every stream, table, view and sink.
    pub fn relations(&self) -> Vec<String> {
        self.objects().into_iter().map(|(name, _)| name).collect()
    }

    pub fn operators(&self) -> Vec<String> {
        self.first_column("SHOW OPERATORS")
    }

    pub fn functions(&self) -> Vec<String> {
        self.first_column("SHOW FUNCTIONS")
    }

    /// The columns of the relations that are among `words`, or of all if none is.
    pub fn columns(&self, words: &[&str]) -> Vec<String> {
        let (named, others): (Vec<_>, Vec<_>) =
            self.relations().into_iter().partition(|name| words.iter().any(|word| word.eq_ignore_ascii_case(name)));
        let relations = if named.is_empty() { others } else { named };
        let columns = relations.iter().flat_map(|name| self.first_column(&format!("DESCRIBE {}", quoted(name))));
        columns.chain(["window_start", "window_end", "_watermark"].map(String::from)).collect()
    }

    /// Each object's name and kind.
    pub fn overview(&self) -> Result<RecordBatch> {
        let (names, kinds): (Vec<_>, Vec<_>) = self.objects().into_iter().unzip();
        let columns: [ArrayRef; 2] = [Arc::new(StringArray::from(names)), Arc::new(StringArray::from(kinds))];
        Ok(RecordBatch::try_from_iter(["name", "kind"].into_iter().zip(columns))?)
    }

    fn objects(&self) -> Vec<(String, &'static str)> {
        let mut objects: Vec<(String, _)> = Vec::new();
        for (kind, statement) in KINDS {
            // The jobs that are neither streams nor views are sinks.
            let mut names = self.first_column(statement);
            names.retain(|name| objects.iter().all(|(known, _)| known != name));
            objects.extend(names.into_iter().map(|name| (name, kind)));
        }
        objects
    }

    /// Nothing if the statement fails: there is then nothing to offer.
    fn first_column(&self, statement: &str) -> Vec<String> {
        let batches = self.db.query(statement).wait().and_then(|rows| rows.batches().wait()).unwrap_or_default();
        let columns = batches.iter().filter_map(|batch| batch.columns().first());
        columns.flat_map(|column| (0..column.len()).flat_map(move |row| array_value_to_string(column, row))).collect()
    }
}
