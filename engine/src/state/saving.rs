//! How state leaves an operator and comes back: as typed rows, each with an id.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Field, Schema};

use super::Slots;
use crate::delta::BATCH_ROWS;
use crate::error::Result;

/// Why state is being saved.
#[derive(Debug, Clone, Copy)]
pub enum Purpose<'a> {
    /// For a snapshot: the rows that changed, under new ids from this counter, which starts at 1.
    Snapshot(&'a AtomicU64),
    /// To move the operator to disk: all rows, those that no snapshot holds under id 0. The operator is then dropped.
    Evict,
    /// To look at: all rows, and nothing is disturbed.
    Inspect,
}

/// Receives saved state.
pub trait SavedRows {
    /// Rows of `table`. The last column is `_id`, of type `UInt64`.
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()>;
    /// The ids of rows, saved earlier, that are no longer true.
    fn remove(&mut self, table: &str, ids: Vec<u64>) -> Result<()>;
}

/// What an operator saves its tables through.
pub struct Saver<'a> {
    pub purpose: Purpose<'a>,
    pub target: &'a mut dyn SavedRows,
}

/// A batch's worth of slots whose rows are to be written.
pub struct Piece {
    table: String,
    pub slots: Vec<u32>,
    ids: Vec<u64>,
}

/// Saved rows on their way back into an operator.
#[derive(Debug, Clone)]
pub struct Restored {
    /// The columns as they were written, without `_id`.
    pub columns: Vec<ArrayRef>,
    /// For [`Slots::adopt`].
    pub ids: ScalarBuffer<u64>,
}

impl From<&RecordBatch> for Restored {
    fn from(saved: &RecordBatch) -> Self {
        use arrow::array::AsArray;
        let (ids, columns) = saved.columns().split_last().expect("saved rows end with their ids");
        Self { columns: columns.to_vec(), ids: ids.as_primitive::<arrow::datatypes::UInt64Type>().values().clone() }
    }
}

impl Saver<'_> {
    /// The slots of `table` that are to be saved. Pass each piece to [`write`](Self::write).
    pub fn pieces(&mut self, table: &str, slots: &mut Slots) -> Result<Vec<Piece>> {
        let mut changed = Vec::new();
        if !matches!(self.purpose, Purpose::Inspect) {
            let removed;
            (changed, removed) = slots.take_changes();
            if !removed.is_empty() {
                self.target.remove(table, removed)?;
            }
        }
        let wanted = match self.purpose {
            Purpose::Snapshot(next) => {
                let first = next.fetch_add(changed.len() as u64, Ordering::Relaxed);
                slots.adopt(&changed, &(first..first + changed.len() as u64).collect::<Vec<_>>());
                changed
            }
            Purpose::Evict | Purpose::Inspect => slots.iter().collect(),
        };
        let piece = |part: &[u32]| Piece {
            table: table.to_string(),
            slots: part.to_vec(),
            ids: part.iter().map(|&slot| slots.id(slot)).collect(),
        };
        Ok(wanted.chunks(BATCH_ROWS).map(piece).collect())
    }

    /// Writes the named columns of a piece's rows. A sharded operator's tables begin with its key columns.
    pub fn write(&mut self, piece: Piece, columns: impl IntoIterator<Item = (String, ArrayRef)>) -> Result<()> {
        self.write_rows(&piece.table, columns, piece.ids)
    }

    /// Writes rows whose ids the operator keeps itself.
    pub fn write_rows(
        &mut self,
        table: &str,
        columns: impl IntoIterator<Item = (String, ArrayRef)>,
        ids: Vec<u64>,
    ) -> Result<()> {
        let (mut fields, mut arrays) = (Vec::<Field>::new(), Vec::new());
        for (mut name, column) in columns {
            while name == "_id" || fields.iter().any(|field| field.name().eq_ignore_ascii_case(&name)) {
                name.push('_');
            }
            fields.push(Field::new(name, column.data_type().clone(), true));
            arrays.push(column);
        }
        fields.push(Field::new("_id", DataType::UInt64, false));
        arrays.push(Arc::new(UInt64Array::from(ids)));
        self.target.add(table, RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)
    }
}
