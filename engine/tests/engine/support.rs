//! What the tests share: running SQL, and rows as text.

use tailrace::arrow::array::{Array, RecordBatch};
use tailrace::arrow::util::display::{ArrayFormatter, FormatOptions};
use tailrace::{Mode, Options, Replay};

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
