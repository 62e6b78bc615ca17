//! What the tests share: running SQL, and rows as text.

use tailrace::arrow::array::{Array, RecordBatch};
use tailrace::arrow::util::display::{ArrayFormatter, FormatOptions};
use tailrace::{Database, Mode, Options, Replay};

pub fn replay() -> Options {
    Options::new().mode(Mode::Replay(Replay::default()))
}

/// Each row's values, with `NULL` for none and `(empty)` for an empty text.
pub fn cells(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::default().with_null("NULL");
    let cell = |column: &dyn Array, row| match ArrayFormatter::try_new(column, &options).unwrap().value(row).to_string()
    {
        text if text.is_empty() => "(empty)".to_string(),
        text => text,
    };
    let row = |batch: &RecordBatch, row| batch.columns().iter().map(|column| cell(column, row)).collect();
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(|index| row(batch, index))).collect()
}

pub fn run(db: &Database, sql: &str) {
    db.execute(sql).wait().unwrap_or_else(|error| panic!("{sql}: {error}"));
}

/// The message and hint with which `sql` fails.
pub fn refusal(db: &Database, sql: &str) -> String {
    db.execute(sql).wait().expect_err(sql).to_string()
}

/// Each row as one line, in their order.
pub fn lines(batches: &[RecordBatch]) -> Vec<String> {
    cells(batches).into_iter().map(|row| row.join(" ")).collect()
}

/// Each row of a query as one line, sorted.
pub fn rows(db: &Database, sql: &str) -> Vec<String> {
    let batches = db.query(sql).wait().and_then(|rows| rows.batches().wait());
    let mut rows = lines(&batches.unwrap_or_else(|error| panic!("{sql}: {error}")));
    rows.sort();
    rows
}
