//! Window functions over any input: each partition is kept in order, and evaluated again in a step that touches it.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::concat;
use datafusion::logical_expr::window_state::WindowFrameContext;
use datafusion::physical_expr::window::WindowExpr;

use super::call::{Function, Widening};
use super::frame::{Part, Span};
use super::kernel::{Kernel, Run};
use super::{PartitionOverSpec, WindowCall};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::Result;
use crate::operators::closing::Closing;
use crate::operators::kept::{Kept, Keys, not_there, restored_column};
use crate::operators::touched::Touched;
use crate::operators::{Advance, Emit, Operator, Output, Size};
use crate::state::{Column, Restored, Saver, SortKey, SortedSlots, entry};
use crate::time::Time;

const TABLE: &str = "rows";

enum Evaluator {
    Kernel(Box<dyn Kernel>),
    /// With the values of the partitions evaluated so far.
    Whole(Arc<dyn WindowExpr>, Vec<ArrayRef>),
}

pub struct PartitionOver {
    spec: PartitionOverSpec,
    widening: Widening,
    evaluators: Vec<Evaluator>,
    /// What peers have in common, and an order in which only equal rows tie, over the store's columns.
    peers: Vec<SortKey>,
    total: Vec<SortKey>,
    keys: Keys,
    kept: Kept,
    /// By key.
    partitions: Vec<SortedSlots>,
    closing: Closing,
    /// The keys to evaluate.
    touched: Touched,
    /// By slot: whether the row has been emitted as a change, and with what value of each call.
    is_shown: Vec<bool>,
    shown: Vec<Column>,
    /// By key, the rows that were withdrawn in this step after they had been emitted.
    withdrawn: hashbrown::HashMap<u32, Vec<u32>, foldhash::fast::RandomState>,
}

impl PartitionOver {
    pub fn new(spec: &PartitionOverSpec) -> Result<Self> {
        let windowing = &spec.windowing;
        let widening = Widening::new(windowing);
        let kept = widening.kept(windowing, spec.ties.iter().map(|key| key.column))?;
        let evaluator = |(index, call): (usize, &WindowCall)| match &call.function {
            Function::Whole(whole) => Ok(Evaluator::Whole(whole.clone(), Vec::new())),
            _ => widening.kernel(index, call, &kept).map(Evaluator::Kernel),
        };
        let values = windowing.schema.fields()[windowing.output.len()..].iter().filter(|_| spec.emit == Emit::Changes);
        Ok(Self {
            evaluators: windowing.calls.iter().enumerate().map(evaluator).collect::<Result<_>>()?,
            peers: kept.order(&windowing.order),
            total: kept.total_order(&[&windowing.order[..], &spec.ties].concat()),
            keys: Keys::new(&windowing.input, &windowing.partition)?,
            partitions: Vec::new(),
            closing: Closing::new(spec.clock),
            touched: Touched::default(),
            is_shown: Vec::new(),
            shown: values.map(|field| Column::new(field.data_type())).collect::<Result<_>>()?,
            withdrawn: Default::default(),
            spec: spec.clone(),
            widening,
            kept,
        })
    }

    fn list(&mut self, key: u32, slot: u32, is_shown: bool) {
        *entry(&mut self.is_shown, slot) = is_shown;
        entry(&mut self.partitions, key).insert(slot, |other| self.kept.store().compare(other, slot, &self.total));
    }

    fn remove(&mut self, slot: u32) {
        self.shown.iter_mut().for_each(|shown| shown.clear(slot));
        self.kept.remove(slot, &mut self.keys);
    }

    /// Each row's frame.
    fn measure(&self, call: &WindowCall, part: &Part<'_>, slots: &[u32], spans: &mut Vec<Span>) -> Result<()> {
        spans.clear();
        // Here a time may be NULL, which DataFusion knows what to do with.
        if let Some(frame) = call.frame.filter(|frame| !frame.is_timed()) {
            let mut span = Span::default();
            for position in 0..part.end() {
                span = frame.span(part, &self.peers, position, span);
                spans.push(span);
            }
            return Ok(());
        }
        let order = &self.spec.windowing.order;
        let columns = order.iter().map(|key| self.kept.read(key.column, slots)).collect::<Result<Vec<_>>>()?;
        let mut context = WindowFrameContext::new(call.written.clone(), order.iter().map(|key| key.options).collect());
        let mut range = 0..0;
        for row in 0..slots.len() {
            range = context.calculate_range(&columns, &range, slots.len(), row)?;
            spans.push(Span { from: range.start as i64, to: range.end as i64 });
        }
        Ok(())
    }

    /// Evaluates the next touched partitions, about a batch of rows: their keys, their rows and each call's values.
    fn evaluate(&mut self) -> Result<(Vec<u32>, Vec<u32>, Vec<ArrayRef>)> {
        let (mut keys, mut all, mut slots, mut spans) = (Vec::new(), Vec::new(), VecDeque::new(), Vec::new());
        while let Some(key) = (all.len() < BATCH_ROWS).then(|| self.touched.pop()).flatten() {
            keys.push(key);
            slots.clear();
            slots.extend(entry(&mut self.partitions, key).iter());
            all.extend(&slots);
            let (part, rows) =
                (Part { key: 0, store: self.kept.store(), slots: &slots, base: 0 }, &all[all.len() - slots.len()..]);
            for (index, call) in self.spec.windowing.calls.iter().enumerate().filter(|_| !rows.is_empty()) {
                if matches!(self.evaluators[index], Evaluator::Kernel(_)) {
                    self.measure(call, &part, rows, &mut spans)?;
                }
                match &mut self.evaluators[index] {
                    Evaluator::Kernel(kernel) => {
                        kernel.reset(part.key);
                        kernel.evaluate(&Run { part, first: 0, spans: &spans, reached: 0 })?;
                    }
                    Evaluator::Whole(whole, values) => {
                        let (input, read) = (&self.spec.windowing.input, self.widening.arguments(index));
                        let column = |column: usize| match read.contains(&column) {
                            true => self.kept.read(column, rows),
                            false => Ok(new_null_array(input.field(column).data_type(), rows.len())),
                        };
                        let columns = (0..input.fields().len()).map(column).collect::<Result<_>>()?;
                        values.push(whole.evaluate(&batch_of(input, columns, rows.len())?)?);
                    }
                }
            }
        }
        let finish = |evaluator: &mut Evaluator| match evaluator {
            Evaluator::Kernel(kernel) => kernel.finish(self.kept.store()),
            Evaluator::Whole(whole, values) if values.is_empty() => Ok(new_null_array(whole.field()?.data_type(), 0)),
            Evaluator::Whole(_, values) => {
                Ok(concat(&std::mem::take(values).iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
            }
        };
        let values = self.evaluators.iter_mut().map(finish).collect::<Result<_>>()?;
        Ok((keys, all, values))
    }

    /// Emits the rows in `slots` with the values that are noted as shown.
    fn emit_shown(&self, slots: &[u32], weight: i64, output: &mut Output) -> Result<()> {
        for slots in slots.chunks(BATCH_ROWS) {
            let values = self.shown.iter().map(|shown| shown.read(slots)).collect::<Result<_>>()?;
            output
                .push(Delta::weighted(self.spec.windowing.rows(&self.kept, slots, values)?, vec![weight; slots.len()]));
        }
        Ok(())
    }

    /// Emits how the next touched partitions changed.
    fn emit_changes(&mut self, output: &mut Output) -> Result<()> {
        let (keys, slots, values) = self.evaluate()?;
        let cells =
            self.shown.iter().zip(&values).map(|(shown, values)| shown.encode(values)).collect::<Result<Vec<_>>>()?;
        let differs = |&row: &usize| {
            !self.is_shown[slots[row] as usize]
                || self.shown.iter().zip(&cells).any(|(shown, cells)| shown.get(slots[row]) != cells.get(row))
        };
        let rows: Vec<usize> = (0..slots.len()).filter(differs).collect();
        let changed: Vec<u32> = rows.iter().map(|&row| slots[row]).collect();
        let gone: Vec<u32> = keys.iter().filter_map(|key| self.withdrawn.remove(key)).flatten().collect();
        let outdated = changed.iter().filter(|&&slot| self.is_shown[slot as usize]).chain(&gone);
        self.emit_shown(&outdated.copied().collect::<Vec<_>>(), -1, output)?;
        for row in rows {
            self.shown.iter_mut().zip(&cells).for_each(|(shown, cells)| shown.put(slots[row], cells.get(row)));
            self.is_shown[slots[row] as usize] = true;
        }
        self.kept.slots().touch_all(&changed);
        self.emit_shown(&changed, 1, output)?;
        gone.into_iter().for_each(|slot| self.remove(slot));
        Ok(())
    }

    /// Emits the next closed partitions, and frees them.
    fn emit_final(&mut self, output: &mut Output) -> Result<()> {
        let (keys, slots, values) = self.evaluate()?;
        for (piece, slots) in slots.chunks(BATCH_ROWS).enumerate() {
            let values = values.iter().map(|values| values.slice(piece * BATCH_ROWS, slots.len())).collect();
            output.push(self.spec.windowing.rows(&self.kept, slots, values)?);
        }
        keys.into_iter().for_each(|key| self.free(key));
        Ok(())
    }

    fn free(&mut self, key: u32) {
        std::mem::take(entry(&mut self.partitions, key)).iter().for_each(|slot| self.remove(slot));
    }
}

impl Operator for PartitionOver {
    fn step(&mut self, _: usize, delta: Delta, _: &mut Output) -> Result<Option<Delta>> {
        let interned = self.keys.intern(&delta.columns(&self.spec.windowing.partition), delta.len())?;
        self.closing.watch(&self.keys.table, interned.fresh_slots())?;
        let cells = self.kept.store().encode(&self.kept.project(&self.widening.widen(&delta.batch)?))?;
        for (row, &key) in interned.slots.iter().enumerate() {
            for _ in 0..delta.weight(row) {
                let slot = self.kept.insert_row(&cells, row, key, &mut self.keys);
                self.list(key, slot, false);
            }
            for _ in delta.weight(row)..0 {
                let against = |slot: u32| self.kept.store().compare_with(slot, &cells, row, &self.total);
                match entry(&mut self.partitions, key).remove(against).ok_or_else(not_there)? {
                    slot if self.is_shown[slot as usize] => self.withdrawn.entry(key).or_default().push(slot),
                    slot => self.remove(slot),
                }
            }
            if self.spec.emit == Emit::Changes {
                self.touched.insert(key);
            }
        }
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        while !output.is_full() {
            match self.spec.emit {
                Emit::Changes if !self.touched.is_empty() => self.emit_changes(output)?,
                Emit::Final if !self.touched.is_empty() => self.emit_final(output)?,
                emit => match &self.closing.due(&self.keys.table, watermarks[0], BATCH_ROWS)?[..] {
                    [] => {
                        self.keys.sweep();
                        return Ok(Advance::DONE);
                    }
                    closed if emit == Emit::Final => closed.iter().for_each(|&key| self.touched.insert(key)),
                    closed => closed.iter().for_each(|&key| self.free(key)),
                },
            }
        }
        Ok(Advance::More)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        let values = |slots: &[u32]| self.shown.iter().map(|shown| Ok(("_value".into(), shown.read(slots)?))).collect();
        self.kept.save(TABLE, &self.keys, saver, values)
    }

    fn restore(&mut self, _: &str, mut rows: Restored) -> Result<()> {
        let interned = self.keys.restore(&mut rows)?;
        self.closing.watch(&self.keys.table, interned.fresh_slots())?;
        let slots = self.kept.restore(&mut rows, &interned.slots, &mut self.keys)?;
        self.shown.iter_mut().try_for_each(|shown| shown.write(&slots, &restored_column(&mut rows)?))?;
        let is_shown = self.spec.emit == Emit::Changes;
        slots.into_iter().zip(interned.slots).for_each(|(slot, key)| self.list(key, slot, is_shown));
        Ok(())
    }

    fn size(&self) -> Size {
        let rows = self.kept.bytes() + 7 * self.kept.len() + self.shown.iter().map(Column::bytes).sum::<usize>();
        let keys = self.keys.bytes() + self.closing.bytes() + size_of::<SortedSlots>() * self.partitions.capacity();
        Size { keys: self.keys.table.len(), rows: self.kept.len(), bytes: rows + keys }
    }
}
