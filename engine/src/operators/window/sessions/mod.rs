//! Aggregates by session.

mod emit;
mod timelines;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{Int64Type, SchemaRef};

use self::timelines::{Rule, Timelines};
use super::assign::out_of_range;
use super::windows::check_whole_ticks;
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::aggregate::{Aggregation, Bank, Keys, Named, Saved, Shown};
use crate::operators::{Advance, Emit, Operator, OperatorSpec, Output, Size, drop_late};
use crate::state::{Restored, Saver};
use crate::time::{END, Time, Unit, ticks};

const TABLE: &str = "sessions";

/// Emits the keys, `window_start`, `window_end` and the calls' results, over an input that only grows, in any order.
///
/// It takes one watermark: the event time's bound less the grace. That bounds `window_end`; the lesser of it and what
/// is held bounds `window_start`. It drops and counts late rows itself.
#[derive(Debug, Clone)]
pub struct Sessions {
    pub aggregation: Aggregation,
    /// The event time's column.
    pub time: usize,
    pub gap: Time,
    pub max_duration: Option<Time>,
    pub grace: Time,
}

impl OperatorSpec for Sessions {
    fn name(&self) -> &'static str {
        "session_aggregate"
    }

    fn schema(&self) -> SchemaRef {
        self.aggregation.schema(Some(self.time))
    }

    fn shard_keys(&self, _input: usize) -> Vec<usize> {
        self.aggregation.keys.clone()
    }

    fn create(&self, _watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        let (schema, aggregation) = (self.schema(), &self.aggregation);
        let unit = Unit::of(aggregation.input.field(self.time).data_type());
        check_whole_ticks(self.gap, unit)?;
        let shown = schema.fields()[aggregation.keys.len()..].iter().map(|field| field.data_type());
        Ok(Box::new(SessionShard {
            spec: self.clone(),
            unit,
            keys: Keys::new(aggregation, &[])?,
            timelines: Timelines::new(Rule {
                gap: unit.floor(self.gap),
                longest: self.max_duration.map(|most| unit.ceil(most)),
            }),
            bank: Bank::new(aggregation, false)?,
            shown: (aggregation.emit == Emit::Changes).then(|| Shown::new(shown)).transpose()?,
            touched: Vec::new(),
            absorbed: Vec::new(),
            schema,
        }))
    }
}

struct SessionShard {
    spec: Sessions,
    schema: SchemaRef,
    unit: Unit,
    keys: Keys,
    timelines: Timelines,
    /// Addressed by span, as `shown` is. A session is shown under its first span.
    bank: Bank,
    shown: Option<Shown>,
    /// The spans that this step has changed and that have not been reported yet.
    touched: Vec<u32>,
    /// The spans that this step has merged into others.
    absorbed: Vec<u32>,
}

impl SessionShard {
    fn grow(&mut self) {
        self.bank.grow(self.timelines.slots.end());
        self.shown.iter_mut().for_each(|shown| shown.grow(self.timelines.slots.end()));
    }
}

fn numbers(name: &str, values: impl Iterator<Item = i64>) -> (String, ArrayRef) {
    (name.to_string(), Arc::new(Int64Array::from_iter_values(values)))
}

impl Operator for SessionShard {
    fn step(&mut self, _input: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let delta = drop_late(&delta, self.spec.time, self.spec.grace, false, &mut output.dropped)?;
        let times = ticks(delta.batch.column(self.spec.time));
        if let Some(&time) = times.iter().find(|&&time| time >= i64::MAX - 1 - self.timelines.rule.gap) {
            return Err(out_of_range(Time::from(time) * self.unit.nanos()));
        }
        let keys = self.keys.intern(&delta.columns(&self.spec.aggregation.keys), delta.len())?.slots;
        self.timelines.grow(self.keys.slots.end());
        let mut merges = Vec::new();
        let spans = self.timelines.place_all(&keys, &times, &mut merges);
        self.timelines.slots.touch_all(&spans);
        self.grow();
        self.bank.update(&spans, &delta)?;
        self.absorb(&merges)?;
        if self.shown.is_some() {
            let is_first = |&span: &u32| !std::mem::replace(&mut self.timelines.spans[span as usize].touched, true);
            self.touched.extend(spans.into_iter().filter(is_first));
        }
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let bound = if watermarks[0] == END { i64::MAX } else { self.unit.ceil(watermarks[0]).min(i64::MAX - 1) };
        while !output.is_full() {
            let Some(rows) = self.next(bound)? else {
                let held = self.timelines.held.earliest(&self.timelines.slots);
                return Ok(Advance::Done { held: held.map_or(END, |ticks| self.unit.time(ticks)) });
            };
            if rows.rows > 0 {
                output.push(rows.into_delta(&self.schema)?);
            }
        }
        Ok(Advance::More)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        let pieces = saver.pieces(TABLE, &mut self.timelines.slots)?;
        let span = |slot: &u32| &self.timelines.spans[*slot as usize];
        let identify = |slots: &[u32]| -> Result<Named> {
            let mut columns = self.keys.save(&self.timelines.keys_of(slots))?;
            columns.push(numbers("anchor", slots.iter().map(|slot| span(slot).anchor)));
            Ok(columns)
        };
        for piece in pieces {
            let mut columns = identify(&piece.slots)?;
            columns.push(numbers("first", piece.slots.iter().map(|slot| span(slot).first)));
            columns.push(numbers("last", piece.slots.iter().map(|slot| span(slot).last)));
            columns.extend(self.bank.save(&piece.slots)?);
            if let Some(shown) = &self.shown {
                columns.extend(shown.save(&piece.slots)?);
            }
            saver.write(piece, columns)?;
        }
        self.bank.save_values(saver, identify)
    }

    fn restore(&mut self, table: &str, rows: Restored) -> Result<()> {
        let saved = &mut Saved(&rows.columns);
        let keys = self.keys.restore(saved, rows.ids.len())?.slots;
        self.timelines.grow(self.keys.slots.end());
        let anchors = keys.iter().zip(saved.primitive::<Int64Type>()?.values());
        let spans: Vec<u32> = anchors.map(|(&key, &anchor)| self.timelines.anchored(key, anchor)).collect();
        self.grow();
        if self.bank.restore_values(table, &spans, saved, &rows.ids)? {
            return Ok(());
        }
        let (firsts, lasts) = (saved.primitive::<Int64Type>()?, saved.primitive::<Int64Type>()?);
        for (row, &span) in spans.iter().enumerate() {
            self.timelines.widen(span, firsts.value(row), lasts.value(row));
        }
        self.timelines.slots.adopt(&spans, &rows.ids);
        self.bank.restore(&spans, saved)?;
        self.shown.iter_mut().try_for_each(|shown| shown.restore(&spans, saved))
    }

    fn size(&self) -> Size {
        let bytes = self.keys.bytes()
            + self.timelines.bytes()
            + self.bank.bytes()
            + self.shown.as_ref().map_or(0, Shown::bytes);
        Size { keys: self.keys.len(), rows: self.timelines.slots.len() + self.bank.values(), bytes }
    }
}
