//! Folds a row at a time with a [`Program`], and hands the rows that it cannot decide to the rounds.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::common::Result;

use super::program::{ACC, Program, Word};
use super::rounds::Folding;
use crate::slots::{Kernel, Slots, Table};
use crate::{CallState, Emitter, Rows};

#[derive(Clone)]
pub struct Stepping {
    pub program: Program,
    pub folding: Folding,
}

/// A key's `acc`, in half the room of an `Option<Word>`.
#[derive(Clone, Copy, Default)]
pub struct Accumulator {
    bits: i64,
    is_null: bool,
    has_started: bool,
}

/// A column as the bits of its [words](Word).
fn bits_of(column: &ArrayRef) -> Int64Array {
    let bits = match column.data_type() {
        DataType::Boolean => column.as_boolean().values().iter().map(i64::from).collect(),
        DataType::Float64 => ScalarBuffer::from(column.as_primitive::<Float64Type>().values().inner().clone()),
        _ => column.as_primitive::<Int64Type>().values().clone(),
    };
    Int64Array::new(bits, column.nulls().cloned())
}

#[inline(always)]
fn word_at(bits: &Int64Array, row: usize) -> Word {
    Word::new(bits.value(row), bits.is_null(row))
}

impl Stepping {
    fn column(&self, bits: Vec<i64>, valid: &[bool]) -> ArrayRef {
        let any_null = valid.iter().fold(false, |any, valid| any | !valid);
        let (bits, nulls) = (ScalarBuffer::from(bits), any_null.then(|| NullBuffer::from(valid)));
        match self.folding.acc {
            DataType::Boolean => {
                Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(bits.len(), |row| bits[row] != 0), nulls))
            }
            DataType::Float64 => Arc::new(Float64Array::new(bits.into_inner().into(), nulls)),
            _ => Arc::new(Int64Array::new(bits, nulls)),
        }
    }

    /// The program's inputs, each with its register.
    fn inputs(&self, rows: &Rows<'_>) -> Result<Vec<(Int64Array, u8)>> {
        // No input reads `acc`, so the initial values can stand in for it.
        let columns = rows.arguments[1..].iter().chain(&rows.arguments[..1]).cloned().collect();
        let batch = RecordBatch::try_new(self.folding.schema.clone(), columns)?;
        let inputs =
            self.program.inputs.iter().map(|(input, register)| {
                Ok((bits_of(&input.evaluate(&batch)?.into_array(batch.num_rows())?), *register))
            });
        inputs.collect()
    }

    /// The results of the rows before the first doubtful one.
    fn step(&self, table: &mut Table<Accumulator>, rows: &Rows<'_>, inputs: &[(Int64Array, u8)]) -> ArrayRef {
        let (initial, mut registers) = (bits_of(&rows.arguments[0]), self.program.registers());
        let (mut bits, mut valid) = (Vec::with_capacity(rows.slots.len()), Vec::with_capacity(rows.slots.len()));
        for (row, &slot) in rows.slots.iter().enumerate() {
            table.look_ahead(rows.slots, row);
            let acc = &mut table.slots[slot as usize];
            registers[usize::from(ACC)] =
                if acc.has_started { Word::new(acc.bits, acc.is_null) } else { word_at(&initial, row) };
            for (input, register) in inputs {
                registers[usize::from(*register)] = word_at(input, row);
            }
            let next = self.program.run(&mut registers);
            if next.is_doubtful() {
                break;
            }
            *acc = Accumulator { bits: next.bits, is_null: next.is_null(), has_started: true };
            bits.push(next.bits);
            valid.push(!next.is_null());
        }
        self.column(bits, &valid)
    }

    /// Lends the keys of the rows from `first` on to the rounds, for those rows.
    fn in_rounds(&self, table: &mut Table<Accumulator>, rows: &Rows<'_>, first: usize) -> Result<ArrayRef> {
        let slots = &rows.slots[first..];
        let (mut lent, mut places) = (Vec::new(), vec![0; slots.len()]);
        let mut by_slot: Vec<(u32, u32)> = slots.iter().copied().zip(0..).collect();
        by_slot.sort_unstable_by_key(|&(slot, _)| slot);
        for key in by_slot.chunk_by(|a, b| a.0 == b.0) {
            key.iter().for_each(|&(_, row)| places[row as usize] = lent.len() as u32);
            lent.push(key[0].0 as usize);
        }
        let (mut rounds, all) = (Slots::new(self.folding.clone()), Vec::from_iter(0..lent.len() as u32));
        rounds.grow(lent.len());
        rounds.load(&all, &self.save(&lent.iter().map(|&slot| &table.slots[slot]).collect::<Vec<_>>())?)?;
        let arguments: Vec<_> = rows.arguments.iter().map(|column| column.slice(first, slots.len())).collect();
        let mut results = rounds.process(&Rows::new(&places, &arguments, &[], rows.times), &mut Emitter::default())?;
        for (&slot, acc) in lent.iter().zip(self.load(&rounds.save(&all)?, lent.len())?) {
            table.slots[slot] = acc;
        }
        Ok(results.remove(0))
    }
}

impl Kernel for Stepping {
    type Slot = Accumulator;

    fn process(&self, table: &mut Table<Accumulator>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        // An input may fail on a row that never needs it.
        let Ok(inputs) = self.inputs(rows) else { return Ok(vec![self.in_rounds(table, rows, 0)?]) };
        let decided = self.step(table, rows, &inputs);
        if decided.len() == rows.slots.len() {
            return Ok(vec![decided]);
        }
        Ok(vec![concat(&[&decided, &self.in_rounds(table, rows, decided.len())?])?])
    }

    fn save(&self, slots: &[&Accumulator]) -> Result<Vec<ArrayRef>> {
        let (bits, valid): (_, Vec<_>) = slots.iter().map(|acc| (acc.bits, acc.has_started && !acc.is_null)).unzip();
        Ok(vec![self.column(bits, &valid), Arc::new(slots.iter().map(|acc| acc.has_started).collect::<BooleanArray>())])
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<Accumulator>> {
        let bits = bits_of(&columns[0]);
        let slots = bits.iter().zip(columns[1].as_boolean().values()).map(|(bits, has_started)| Accumulator {
            bits: bits.unwrap_or(0),
            is_null: bits.is_none(),
            has_started,
        });
        Ok(slots.collect())
    }
}
