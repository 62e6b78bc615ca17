//! Numbers rows as they arrive, so that operators can break ties by arrival after the rows have been sharded.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::SchemaRef;

use super::{Advance, Operator, OperatorSpec, Output, Size};
use crate::delta::Delta;
use crate::error::Result;
use crate::state::{Restored, Saver, Slots};
use crate::time::{Time, ticks};

/// Appends an `Int64` column to an input that only grows. It takes no watermarks.
#[derive(Debug, Clone)]
pub struct NumberSpec {
    pub schema: SchemaRef,
}

impl OperatorSpec for NumberSpec {
    fn name(&self) -> &'static str {
        "arrival"
    }

    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        Vec::new()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        let mut slots = Slots::default();
        slots.allocate();
        Ok(Box::new(Number { schema: self.schema.clone(), rows: 0, slots }))
    }
}

struct Number {
    schema: SchemaRef,
    rows: i64,
    /// The one slot of `rows`.
    slots: Slots,
}

impl Operator for Number {
    fn step(&mut self, _: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let mut columns = delta.batch.columns().to_vec();
        columns.push(Arc::new(Int64Array::from_iter_values(self.rows..self.rows + delta.len() as i64)));
        self.rows += delta.len() as i64;
        self.slots.touch(0);
        output.push(delta.with_columns(&self.schema, columns)?);
        Ok(None)
    }

    fn advance(&mut self, _: &[Time], _: &mut Output) -> Result<Advance> {
        Ok(Advance::DONE)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces("count", &mut self.slots)? {
            saver.write(piece, [("rows".to_string(), Arc::new(Int64Array::from(vec![self.rows])) as ArrayRef)])?;
        }
        Ok(())
    }

    fn restore(&mut self, _: &str, saved: Restored) -> Result<()> {
        self.rows = ticks(&saved.columns[0]).first().copied().unwrap_or(self.rows);
        self.slots.adopt(&[0], &saved.ids);
        Ok(())
    }

    fn size(&self) -> Size {
        Size::default()
    }
}
