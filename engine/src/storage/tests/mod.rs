//! Storage against a model, under faults and under damage.

mod damage;
mod fencing;
mod model;
mod simulation;
mod types;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray, UInt64Array};
use serde_json::json;

use super::file::ids_of;
use super::*;
use crate::delta::Delta;

fn key(owner: &str) -> TableKey {
    TableKey::new(owner, "operator", "table")
}

fn text_of(id: u64) -> String {
    format!("the row that has the id {id}")
}

fn rows(ids: impl IntoIterator<Item = u64>) -> RecordBatch {
    let ids = UInt64Array::from_iter_values(ids);
    let texts = StringViewArray::from_iter_values(ids.values().iter().copied().map(text_of));
    RecordBatch::try_from_iter([("text", Arc::new(texts) as ArrayRef), ("_id", Arc::new(ids))]).unwrap()
}

fn adding(ids: impl IntoIterator<Item = u64>) -> Changes {
    let mut changes = Changes::default();
    changes.add(key("job"), rows(ids));
    changes
}

/// The ids of a table's rows, each of which must have its own text.
fn live(storage: &Storage, owner: &str) -> Result<Vec<u64>> {
    let mut ids = Vec::new();
    for batch in storage.read(&key(owner))? {
        let batch = batch?;
        let texts = batch.column(0).as_string_view().iter().flatten();
        assert!(texts.eq(ids_of(&batch)?.iter().copied().map(text_of)));
        ids.extend(ids_of(&batch)?);
    }
    Ok(ids)
}

fn log(storage: &Storage, number: u64) -> Result<()> {
    let changes = vec![("t".into(), Delta::weighted(rows([number, 0]), vec![2, -1])), ("s".into(), rows([7]).into())];
    storage.append(&Commit { number, changes, note: json!({ "n": number }) })?;
    storage.sync(number)
}

/// The numbers of the commits in the log, each of which must be as `log` wrote it.
fn logged(storage: &Storage) -> Result<Vec<u64>> {
    let check = |Commit { number, changes, note }| {
        assert_eq!((note, &changes[0].1.batch), (json!({ "n": number }), &rows([number, 0])));
        assert_eq!((changes[0].1.weights.as_deref(), &*changes[1].0), (Some(&[2, -1][..]), "s"));
        number
    };
    storage.replay().map(|commit| commit.map(check)).collect()
}
