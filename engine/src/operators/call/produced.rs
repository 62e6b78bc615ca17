//! Over a changing input: what each row's insert produced, so that its delete can withdraw just that.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt64Array};
use arrow::datatypes::UInt64Type;

use super::saving::misfit;
use super::{Appended, CallSpec};
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::state::{ABSENT, Restored, RowSet, RowStore, Saver};

pub const TABLE: &str = "produced";

/// An output row, or the note of an insert that gave none.
#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    /// Rises with every entry made.
    number: u64,
    /// Its row in `inputs`.
    input: u32,
    /// The entry made before it for an equal input row.
    below: u32,
    /// It is the first entry of its insert.
    first: bool,
    emitted: bool,
}

/// Equal input rows share a stack of entries, so a delete undoes the latest insert of its row.
pub struct Produced {
    inputs: RowSet,
    /// The last entry of each input row.
    tops: Vec<u32>,
    /// The operator's columns, in the slots of `entries`.
    outputs: RowStore,
    entries: Vec<Entry>,
    next_number: u64,
    /// Restored entries, which come in any order and are stacked before the next step.
    unstacked: Vec<u32>,
}

/// The output for a delta: each row's input row, weight and own columns.
pub struct Changes {
    pub sources: Vec<u32>,
    pub weights: Vec<i64>,
    pub columns: Vec<ArrayRef>,
}

impl Produced {
    pub fn new(spec: &CallSpec) -> Result<Self> {
        Ok(Self {
            inputs: RowSet::new(spec.input.fields().iter().map(|field| field.data_type()))?,
            tops: Vec::new(),
            outputs: RowStore::new(spec.needed.iter().map(|&column| spec.call.columns()[column].data_type()))?,
            entries: Vec::new(),
            next_number: 0,
            unstacked: Vec::new(),
        })
    }

    /// `appended` is what the operator gave for the inserts of `delta`, one row for each unit of weight.
    pub fn apply(&mut self, delta: &Delta, (columns, origins): Appended) -> Result<Changes> {
        self.stack_restored();
        let inputs = self.intern(delta.batch.columns(), delta.len())?;
        let inserts = (0..delta.len()).map(|row| delta.weight(row).max(0) as usize).sum();
        let made = self.outputs.insert(&columns, origins.as_ref().map_or(inserts, Vec::len))?;
        let mut made = made.into_iter().zip(origins.unwrap_or_else(|| (0..inserts as u32).collect())).peekable();
        let (mut sources, mut weights, mut shown, mut undone) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut insert = 0;
        for (row, &input) in inputs.iter().enumerate() {
            for _ in 0..delta.weight(row).abs() {
                let before = shown.len();
                if delta.weight(row) > 0 {
                    while let Some((slot, _)) = made.next_if(|&(_, origin)| origin == insert) {
                        self.add(slot, input, shown.len() == before, true);
                        shown.push(slot);
                    }
                    if shown.len() == before {
                        let slot = self.outputs.slots.allocate();
                        self.add(slot, input, true, false);
                    }
                    insert += 1;
                } else {
                    let from = undone.len();
                    self.undo(input, &mut undone)?;
                    shown.extend(undone[from..].iter().filter(|&&slot| self.entries[slot as usize].emitted));
                }
                sources.resize(shown.len(), row as u32);
                weights.resize(shown.len(), delta.weight(row).signum());
            }
        }
        let columns = self.outputs.read(&shown)?;
        undone.iter().for_each(|&slot| self.outputs.remove(slot));
        for input in inputs {
            if self.tops[input as usize] == ABSENT && self.inputs.rows.slots.is_live(input) {
                self.inputs.remove(input);
            }
        }
        Ok(Changes { sources, weights, columns })
    }

    fn intern(&mut self, columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let slots = self.inputs.intern(columns, rows)?.slots;
        self.tops.resize(self.inputs.rows.slots.end(), ABSENT);
        Ok(slots)
    }

    fn add(&mut self, slot: u32, input: u32, first: bool, emitted: bool) {
        self.put(slot, Entry { number: self.next_number, input, below: ABSENT, first, emitted });
        self.stack(slot);
    }

    fn put(&mut self, slot: u32, entry: Entry) {
        self.entries.resize(self.outputs.slots.end(), Entry::default());
        self.entries[slot as usize] = entry;
        self.next_number = self.next_number.max(entry.number + 1);
    }

    fn stack(&mut self, slot: u32) {
        let entry = &mut self.entries[slot as usize];
        entry.below = std::mem::replace(&mut self.tops[entry.input as usize], slot);
    }

    fn stack_restored(&mut self) {
        let mut slots = std::mem::take(&mut self.unstacked);
        slots.sort_unstable_by_key(|&slot| self.entries[slot as usize].number);
        slots.into_iter().for_each(|slot| self.stack(slot));
    }

    /// Moves the entries of the latest insert of `input` to `undone`.
    fn undo(&mut self, input: u32, undone: &mut Vec<u32>) -> Result<()> {
        let top = &mut self.tops[input as usize];
        while let Some(entry) = self.entries.get(*top as usize) {
            undone.push(std::mem::replace(top, entry.below));
            if entry.first {
                return Ok(());
            }
        }
        Err(Error::internal("a row was withdrawn from a CALL that never had it"))
    }

    pub fn save(&mut self, spec: &CallSpec, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(TABLE, &mut self.outputs.slots)? {
            let entries = || piece.slots.iter().map(|&slot| self.entries[slot as usize]);
            let input = self.inputs.rows.read(&entries().map(|entry| entry.input).collect::<Vec<_>>())?;
            let keys = spec.names(&spec.keys).zip(spec.keys.iter().map(|&key| input[key].clone()));
            let notes: [(String, ArrayRef); 3] = [
                ("_number".into(), Arc::new(UInt64Array::from_iter_values(entries().map(|entry| entry.number)))),
                ("_first".into(), Arc::new(entries().map(|entry| entry.first).collect::<BooleanArray>())),
                ("_emitted".into(), Arc::new(entries().map(|entry| entry.emitted).collect::<BooleanArray>())),
            ];
            let row = spec.input.fields().iter().map(|field| field.name().clone()).zip(input.iter().cloned());
            let own = spec.needed.iter().map(|&column| spec.call.columns()[column].name().clone());
            let own = own.zip(self.outputs.read(&piece.slots)?);
            saver.write(piece, keys.chain(notes).chain(row).chain(own))?;
        }
        Ok(())
    }

    pub fn restore(&mut self, spec: &CallSpec, Restored { columns, ids }: Restored) -> Result<()> {
        let width = spec.input.fields().len();
        let (numbers, first, emitted, rest) = match columns.get(spec.keys.len()..) {
            Some([numbers, first, emitted, rest @ ..]) if rest.len() == width + spec.needed.len() => {
                (numbers.as_primitive::<UInt64Type>(), first.as_boolean(), emitted.as_boolean(), rest)
            }
            _ => return Err(misfit(TABLE, &spec.call)),
        };
        let inputs = self.intern(&rest[..width], ids.len())?;
        let slots = self.outputs.insert(&rest[width..], ids.len())?;
        self.outputs.slots.adopt(&slots, &ids);
        for (row, (&slot, input)) in slots.iter().zip(inputs).enumerate() {
            let (number, first, emitted) = (numbers.value(row), first.value(row), emitted.value(row));
            self.put(slot, Entry { number, input, below: ABSENT, first, emitted });
        }
        self.unstacked.extend(slots);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.outputs.len()
    }

    pub fn bytes(&self) -> usize {
        self.inputs.bytes()
            + self.outputs.bytes()
            + size_of::<Entry>() * self.entries.capacity()
            + 4 * (self.tops.capacity() + self.unstacked.capacity())
    }
}
