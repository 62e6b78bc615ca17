//! A time window without an aggregate.

use std::sync::Arc;

use arrow::array::UInt32Array;
use arrow::datatypes::{Schema, SchemaRef};

use super::Windows;
use super::assign::Assigned;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::operators::aggregate::bound_fields;
use crate::operators::{Dropped, Transform};
use crate::time::Time;

/// The most rows that one batch may become.
const MOST_ROWS: i128 = 1 << 26;

/// Repeats each row for every window that takes it, and appends `window_start` and `window_end`. It keeps weights and
/// order, and drops and counts late rows. [`Windows::start_bound`] and [`Windows::end_bound`] of the event time's
/// bound, less the grace, bound the new columns.
#[derive(Debug, Clone)]
pub struct Label {
    schema: SchemaRef,
    time: usize,
    windows: Windows,
    grace: Time,
}

impl Label {
    pub fn new(input: &Schema, time: usize, windows: Windows, grace: Time) -> Self {
        let bounds = bound_fields(input.field(time).data_type()).map(Arc::new);
        let schema = Arc::new(Schema::new(input.fields().iter().cloned().chain(bounds).collect::<Vec<_>>()));
        Self { schema, time, windows, grace }
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

impl Transform for Label {
    fn apply(&self, delta: &Delta, dropped: &mut Dropped) -> Result<Delta> {
        let Assigned { mut delta, first: mut windows, last } =
            self.windows.assign(delta, self.time, self.grace, dropped)?;
        if self.windows.overlap() {
            let spans = || windows.iter().zip(&last);
            let total: i128 = spans().map(|(&first, &last)| i128::from(last) - i128::from(first) + 1).sum();
            if total > MOST_ROWS {
                let message =
                    format!("labelling {} rows with their windows would make {total} rows at once", delta.len());
                return Err(Error::limit(message).with_hint("aggregate, advance by more, or lower --step-rows"));
            }
            let rows = spans().enumerate().flat_map(|(row, (&first, &last))| (first..=last).map(move |_| row as u32));
            delta = delta.take(&UInt32Array::from_iter_values(rows))?;
            windows = spans().flat_map(|(&first, &last)| first..=last).collect();
        }
        let mut columns = delta.batch.columns().to_vec();
        columns.extend(self.windows.bounds(&windows, self.schema.field(self.time).data_type()));
        delta.with_columns(&self.schema, columns)
    }

    fn describe(&self) -> String {
        format!("label each row with its windows by {}", self.schema.field(self.time).name())
    }
}
