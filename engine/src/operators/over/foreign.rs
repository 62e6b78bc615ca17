//! Any other aggregate over a frame, through one of DataFusion's accumulators for each key.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Accumulator;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::frame::{Part, Span};
use super::kernel::{Argument, Kernel, Run};
use crate::error::Result;
use crate::operators::kept::restored_column;
use crate::state::{Restored, RowStore, entry};

struct Held {
    accumulator: Box<dyn Accumulator>,
    /// The rows that it holds.
    span: Span,
    bytes: usize,
}

pub struct Foreign {
    inputs: Inputs,
    /// By key.
    held: Vec<Option<Held>>,
    held_bytes: usize,
    values: Vec<ScalarValue>,
}

struct Inputs {
    aggregate: Arc<AggregateFunctionExpr>,
    columns: Vec<usize>,
    filter: Argument,
    running: bool,
    /// Rows can be taken out again. If not, a moving frame is added up afresh whenever it loses one.
    retracts: bool,
}

impl Inputs {
    fn empty(&self, at: i64) -> Result<Held> {
        let accumulator = match self.retracts {
            true => self.aggregate.create_sliding_accumulator()?,
            false => self.aggregate.create_accumulator()?,
        };
        Ok(Held { accumulator, span: Span { from: at, to: at }, bytes: 0 })
    }

    /// The arguments of the rows that pass the filter, if any does.
    fn read(&self, part: &Part<'_>, positions: Range<i64>) -> Result<Option<Vec<ArrayRef>>> {
        let slots = positions.map(|position| part.slot(position));
        let slots: Vec<u32> = slots.filter(|&slot| self.filter.passes(part.store, slot)).collect();
        let read = || self.columns.iter().map(|&column| part.store.columns[column].read(&slots)).collect();
        (!slots.is_empty()).then(read).transpose()
    }

    /// Makes `held` hold no row before `from`.
    fn start_at(&self, held: &mut Held, part: &Part<'_>, from: i64) -> Result<()> {
        if from <= held.span.from {
            return Ok(());
        }
        // With no rows left, an accumulator that retracted them all need not give what an empty one gives.
        let any_left = (from..held.span.to).rev().any(|position| self.filter.passes(part.store, part.slot(position)));
        if !self.retracts || !any_left {
            *held = Held { bytes: held.bytes, ..self.empty(from)? };
        } else if let Some(arguments) = self.read(part, held.span.from..from)? {
            held.accumulator.retract_batch(&arguments)?;
        }
        held.span.from = from;
        Ok(())
    }
}

impl Held {
    fn weigh(&mut self, total: &mut usize) {
        let bytes = self.accumulator.size();
        *total = *total + bytes - std::mem::replace(&mut self.bytes, bytes);
    }
}

impl Foreign {
    pub fn new(
        aggregate: Arc<AggregateFunctionExpr>,
        columns: Vec<usize>,
        filter: Option<usize>,
        running: bool,
    ) -> Self {
        // Floats that are added up, as in a covariance, drift when they are subtracted again.
        let drifts = aggregate.field().data_type().is_floating()
            && !matches!(aggregate.fun().name(), "median" | "percentile_cont");
        let retracts = !running && !drifts && aggregate.create_sliding_accumulator().is_ok();
        let inputs = Inputs { aggregate, columns, filter: Argument { column: None, filter }, running, retracts };
        Self { inputs, held: Vec::new(), held_bytes: 0, values: Vec::new() }
    }
}

impl Kernel for Foreign {
    fn evaluate(&mut self, run: &Run<'_>) -> Result<()> {
        let held = match entry(&mut self.held, run.part.key) {
            Some(held) => held,
            none => none.insert(self.inputs.empty(0)?),
        };
        if self.inputs.running {
            held.span.to = run.reached;
        }
        for (index, &span) in run.spans.iter().enumerate() {
            if index > 0 && run.spans[index - 1] == span {
                self.values.extend(self.values.last().cloned());
                continue;
            }
            self.inputs.start_at(held, &run.part, span.from)?;
            if let Some(arguments) = self.inputs.read(&run.part, held.span.to..span.to)? {
                held.accumulator.update_batch(&arguments)?;
            }
            held.span.to = held.span.to.max(span.to);
            self.values.push(held.accumulator.evaluate()?);
        }
        held.weigh(&mut self.held_bytes);
        Ok(())
    }

    fn finish(&mut self, _: &RowStore) -> Result<ArrayRef> {
        if self.values.is_empty() {
            return Ok(new_empty_array(self.inputs.aggregate.field().data_type()));
        }
        Ok(ScalarValue::iter_to_array(std::mem::take(&mut self.values))?)
    }

    fn reset(&mut self, key: u32) {
        self.held_bytes -= entry(&mut self.held, key).take().map_or(0, |held| held.bytes);
    }

    fn forget(&mut self, part: &Part<'_>, position: i64) -> Result<()> {
        match entry(&mut self.held, part.key) {
            Some(held) if !self.inputs.running => self.inputs.start_at(held, part, position),
            _ => Ok(()),
        }
    }

    fn save(&mut self, keys: &[u32]) -> Result<Vec<(String, ArrayRef)>> {
        if !self.inputs.running {
            return Ok(Vec::new());
        }
        let mut parts = vec![Vec::new(); self.inputs.aggregate.state_fields()?.len()];
        for &key in keys {
            // Asking for the state may use it up, so a new accumulator takes it over.
            let (held, mut next) = (entry(&mut self.held, key), self.inputs.empty(0)?);
            let state = match held.take() {
                Some(mut old) => {
                    next.bytes = old.bytes;
                    old.accumulator.state()?
                }
                None => self.inputs.empty(0)?.accumulator.state()?,
            };
            next.accumulator.merge_batch(&state.iter().map(ScalarValue::to_array).collect::<Result<Vec<_>, _>>()?)?;
            *held = Some(next);
            parts.iter_mut().zip(state).for_each(|(part, value)| part.push(value));
        }
        parts.into_iter().map(|part| Ok(("state".into(), ScalarValue::iter_to_array(part)?))).collect()
    }

    fn restore(&mut self, keys: &[u32], rows: &mut Restored) -> Result<()> {
        if !self.inputs.running {
            return Ok(());
        }
        let parts =
            self.inputs.aggregate.state_fields()?.iter().map(|_| restored_column(rows)).collect::<Result<Vec<_>>>()?;
        for (row, &key) in keys.iter().enumerate() {
            let held = entry(&mut self.held, key).insert(self.inputs.empty(0)?);
            held.accumulator.merge_batch(&parts.iter().map(|part| part.slice(row, 1)).collect::<Vec<_>>())?;
            held.weigh(&mut self.held_bytes);
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.held_bytes + size_of::<Option<Held>>() * self.held.capacity()
    }
}
