//! Operators written in the per-row form.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};
use tailrace_udfs::host::BoundCall;
use tailrace_udfs::{Arguments, Binding, CallSignature, PerRow, Registry, RowContext, RowOperator};

use crate::driver::*;

/// Collects words, and gives them back numbered once it has `size`.
struct Chunks {
    declares_emits: bool,
}

impl RowOperator for Chunks {
    type Arguments = (String, u64);
    type State = (Vec<String>, i64);
    type Output = (String, i64);
    const STATE: &[&str] = &["words", "chunks"];

    fn signature(&self) -> CallSignature {
        CallSignature::new("Chunks", "").per_row("word").optional("size", 2).columns(["word", "chunk"]).state_version(2)
    }

    fn bind(&self, _: &Arguments<'_>, binding: Binding) -> Result<Binding> {
        Ok(if self.declares_emits { binding.emits().replaces_row() } else { binding })
    }

    fn on_row(
        &self,
        state: &mut Self::State,
        (word, size): (String, u64),
        row: &mut RowContext<Self::Output>,
    ) -> Result<()> {
        assert_ne!(word, "panic", "as asked");
        if word == "fail" {
            return exec_err!("as asked");
        }
        state.0.push(word);
        if state.0.len() as u64 == size {
            state.1 += 1;
            state.0.drain(..).for_each(|word| row.emit((word, state.1)));
        }
        Ok(())
    }

    fn migrate(&self, _: u32, state: &RecordBatch) -> Result<Vec<ArrayRef>> {
        Ok(vec![state.column(0).clone(), integers(vec![0; state.num_rows()])])
    }
}

fn chunks(declares_emits: bool) -> BoundCall {
    let mut registry = Registry::default();
    registry.register(Arc::new(PerRow::new(Chunks { declares_emits }))).unwrap();
    assert!(registry.register(Arc::new(PerRow::new(Chunks { declares_emits }))).is_err());
    registry.bind("chunks", &[column(&DataType::Utf8View)], None).unwrap()
}

fn words(text: &str) -> [ArrayRef; 1] {
    [Arc::new(text.split(' ').map(|word| (word != "-").then_some(word)).collect::<StringArray>())]
}

#[test]
fn a_row_may_give_none_or_many() {
    let call = chunks(true);
    assert!(call.replaces_row() && !call.is_one_for_one());
    let columns = run(&call, &[0, 1, 0, 0, 1, 0, 0], &words("a b - c d e f")).unwrap();
    let rows: Vec<_> = columns.iter().map(|column| as_text(column).join(" ")).collect();
    assert_eq!(rows, ["a c b d e f", "1 1 1 1 2 2", "3 3 4 4 6 6"]);
}

#[test]
fn errors_panics_and_broken_promises_name_the_operator() {
    for (text, message) in [("a fail", "failed: as asked"), ("a panic", "panicked"), ("a b", "Binding::emits")] {
        let error = run(&chunks(false), &[0, 0], &words(text)).unwrap_err().to_string();
        assert!(error.contains("the operator Chunks") && error.contains(message), "{error}");
    }
}

#[test]
fn older_state_is_migrated_and_newer_refused() {
    let call = chunks(true);
    let old = arrow::array::new_null_array(call.state_fields()[0].data_type(), 2);
    let old = RecordBatch::try_from_iter([("words", old)]).unwrap();
    assert_eq!(as_text(&call.migrate(1, &old).unwrap()[1]), ["0", "0"]);
    assert!(call.migrate(3, &old).unwrap_err().to_string().contains("newer program"));
}
