//! Aggregates by time window.

use arrow::array::AsArray;
use arrow::datatypes::{Int64Type, SchemaRef};

use super::Windows;
use super::store::Store;
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::aggregate::Aggregation;
use crate::operators::{Advance, Operator, OperatorSpec, Output, Size};
use crate::state::{Restored, Saver};
use crate::time::{END, START, Time};

/// Emits the keys, `window_start`, `window_end` and the calls' results, over an input that only grows. Over one that
/// changes, use a [`Label`](super::Label) and group by its bounds.
///
/// It takes one watermark: the event time's bound less the grace. [`Windows::start_bound`] and [`Windows::end_bound`]
/// of that bound its output. It drops and counts late rows itself.
#[derive(Debug, Clone)]
pub struct WindowAggregate {
    pub aggregation: Aggregation,
    /// The event time's column.
    pub time: usize,
    pub windows: Windows,
    pub grace: Time,
}

impl OperatorSpec for WindowAggregate {
    fn name(&self) -> &'static str {
        "window_aggregate"
    }

    fn schema(&self) -> SchemaRef {
        self.aggregation.schema(Some(self.time))
    }

    fn shard_keys(&self, _input: usize) -> Vec<usize> {
        self.aggregation.keys.clone()
    }

    fn next_close(&self, watermarks: &[Time]) -> Option<Time> {
        let watermark = watermarks.first().filter(|time| ![START, END].contains(time))?;
        Some(self.windows.end_bound(*watermark) + self.grace)
    }

    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        let open = self.windows.first_open(watermarks.first().copied().unwrap_or(START));
        let store = Store::new(&self.aggregation, self.windows.overlap(), Some(open))?;
        Ok(Box::new(WindowShard { spec: self.clone(), schema: self.schema(), store }))
    }
}

struct WindowShard {
    spec: WindowAggregate,
    schema: SchemaRef,
    store: Store,
}

impl Operator for WindowShard {
    fn step(&mut self, _input: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let WindowAggregate { time, windows, grace, .. } = &self.spec;
        self.store.add(windows.assign(&delta, *time, *grace, &mut output.dropped)?)?;
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let (windows, at) = (&self.spec.windows, self.spec.aggregation.keys.len());
        let open = windows.first_open(watermarks[0]);
        while !output.is_full() {
            let Some(mut rows) = self.store.next(open)? else { return Ok(Advance::DONE) };
            let bounds = windows
                .bounds(rows.columns[at].as_primitive::<Int64Type>().values(), self.schema.field(at).data_type());
            rows.columns.splice(at..=at, bounds);
            output.push(rows.into_delta(&self.schema)?);
        }
        Ok(Advance::More)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.store.save(saver)
    }

    fn restore(&mut self, table: &str, rows: Restored) -> Result<()> {
        self.store.restore(table, &rows).map(drop)
    }

    fn size(&self) -> Size {
        self.store.size()
    }
}
