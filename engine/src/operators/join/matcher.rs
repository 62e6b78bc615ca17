//! What every join does once it has candidates: tests the condition and builds joined rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::JoinType;

use super::{JoinColumn, Pairing};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::Result;
use crate::operators::Output;
use crate::operators::kept::Kept;
use crate::state::ABSENT;

/// The most rows whose keys are looked up at a time. Little is lost when the output fills after a few of them.
pub const PROBE_ROWS: usize = 8192;

/// A join that matches little never fills its output, so it also returns after this many pieces, to be stoppable.
pub const MOST_PIECES: usize = 32;

/// Hands `take` the front of `delta`, of which it says how many rows it took, until the output is full.
pub fn in_pieces(
    delta: &Delta,
    output: &mut Output,
    mut take: impl FnMut(&Delta, usize, &mut Output) -> Result<usize>,
) -> Result<Option<Delta>> {
    let (mut done, mut pieces) = (0, 0);
    while done < delta.len() {
        if done > 0 && (output.is_full() || pieces == MOST_PIECES) {
            return Ok(Some(delta.slice(done, delta.len() - done)));
        }
        done += take(&delta.slice(done, PROBE_ROWS.min(delta.len() - done)), done, output)?;
        pieces += 1;
    }
    Ok(None)
}

/// One side of some joined rows.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Given(&'a RecordBatch, &'a [u32]),
    /// [`ABSENT`] gives NULLs.
    Kept(&'a Kept, &'a [u32]),
    Nulls(usize),
}

impl Rows<'_> {
    fn len(&self) -> usize {
        match *self {
            Self::Given(_, rows) | Self::Kept(_, rows) => rows.len(),
            Self::Nulls(rows) => rows,
        }
    }

    fn columns(&self, input: &Schema) -> impl Fn(usize) -> Result<ArrayRef> {
        let indices = match *self {
            Self::Given(_, rows) if rows.iter().zip(0..).fold(0, |any, (row, at): (_, u32)| any | (row ^ at)) != 0 => {
                Some(rows.to_vec().into())
            }
            _ => None::<UInt32Array>,
        };
        move |column| match (*self, &indices) {
            (Self::Given(batch, _), Some(indices)) => Ok(take(batch.column(column), indices, None)?),
            (Self::Given(batch, rows), None) => Ok(batch.column(column).slice(0, rows.len())),
            (Self::Kept(kept, slots), _) => kept.read(column, slots),
            (Self::Nulls(rows), _) => Ok(new_null_array(input.field(column).data_type(), rows)),
        }
    }
}

/// Rows of a batch, rising, each with the slot of a kept row of the other side.
#[derive(Debug, Default)]
pub struct Pairs {
    pub rows: Vec<u32>,
    pub slots: Vec<u32>,
}

impl Pairs {
    /// The candidates of as many first rows as give about one batch of them, and how many rows that is. `find` adds
    /// those of a row that has a key.
    #[inline]
    pub fn candidates(keys: &[u32], mut find: impl FnMut(usize, u32, &mut Self)) -> (Self, usize) {
        let room = keys.len() + keys.len() / 4;
        let mut pairs = Self { rows: Vec::with_capacity(room), slots: Vec::with_capacity(room) };
        let mut done = 0;
        while done < keys.len() && pairs.slots.len() < BATCH_ROWS {
            if keys[done] != ABSENT {
                find(done, keys[done], &mut pairs);
            }
            done += 1;
        }
        (pairs, done)
    }

    /// From each row's only candidate, or [`ABSENT`].
    pub fn of_single(mut slots: Vec<u32>) -> Self {
        let mut rows: Vec<u32> = (0..slots.len() as u32).collect();
        if slots.iter().fold(false, |any, &slot| any | (slot == ABSENT)) {
            let mut found = 0;
            for row in 0..slots.len() {
                let slot = slots[row];
                (rows[found], slots[found]) = (row as u32, slot);
                found += usize::from(slot != ABSENT);
            }
            rows.truncate(found);
            slots.truncate(found);
        }
        Self { rows, slots }
    }

    #[inline]
    pub fn push(&mut self, row: u32, slot: u32) {
        self.rows.push(row);
        self.slots.push(slot);
    }

    /// Pairs `row` with the first `count` of `slots`, which takes no branch on how many that is.
    #[inline(always)]
    pub fn push_first<const N: usize>(&mut self, row: u32, slots: [u32; N], count: usize) {
        let end = self.rows.len() + count;
        self.rows.extend_from_slice(&[row; N]);
        self.slots.extend_from_slice(&slots);
        self.rows.truncate(end);
        self.slots.truncate(end);
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, u32)> + '_ {
        self.rows.iter().copied().zip(self.slots.iter().copied())
    }

    /// Adds the `lone` rows in their places, paired with [`ABSENT`].
    pub fn with_lone(self, lone: &[u32]) -> Self {
        if lone.is_empty() {
            return self;
        }
        let (mut merged, mut lone) = (Self::default(), lone.iter().copied().peekable());
        for (row, slot) in self.iter() {
            while let Some(before) = lone.next_if(|&other| other < row) {
                merged.push(before, ABSENT);
            }
            merged.push(row, slot);
        }
        lone.for_each(|row| merged.push(row, ABSENT));
        merged
    }
}

#[derive(Debug)]
pub struct Matcher {
    pub pairing: Pairing,
    condition_schema: SchemaRef,
}

impl Matcher {
    pub fn new(pairing: Pairing) -> Self {
        let field = |column: &JoinColumn| match column.source() {
            Some((side, column)) => pairing.inputs[side].field(column).clone().with_nullable(true),
            None => Field::new("mark", DataType::Boolean, true),
        };
        let fields: Vec<Field> = pairing.condition.iter().flat_map(|condition| &condition.columns).map(field).collect();
        Self { condition_schema: Arc::new(Schema::new(fields)), pairing }
    }

    /// The columns of `side` that the output or the condition needs.
    pub fn needed(&self, side: usize) -> impl Iterator<Item = usize> + '_ {
        let tested = self.pairing.condition.iter().flat_map(|condition| &condition.columns);
        let sources = self.pairing.output.iter().chain(tested).filter_map(|column| column.source());
        sources.filter(move |source| source.0 == side).map(|source| source.1)
    }

    /// Whether pairs come out, rather than the rows of one side.
    pub fn emits_pairs(&self) -> bool {
        matches!(self.pairing.kind, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full)
    }

    pub fn marks(&self) -> bool {
        matches!(self.pairing.kind, JoinType::LeftMark | JoinType::RightMark)
    }

    /// Whether a row of `side` comes out alone, given whether it has a match.
    #[inline]
    pub fn shows(&self, side: usize, matched: bool) -> bool {
        use JoinType::*;
        match (self.pairing.kind, side) {
            (Left | LeftAnti, 0) | (Right | RightAnti, 1) | (Full, _) => !matched,
            (LeftSemi, 0) | (RightSemi, 1) => matched,
            (LeftMark, 0) | (RightMark, 1) => true,
            _ => false,
        }
    }

    /// Whether it matters that a row of `side` has a match.
    pub fn tracks(&self, side: usize) -> bool {
        self.shows(side, false) || self.shows(side, true)
    }

    /// The rows that can match at all, being NULL neither in a key nor in `time`. `None`: all.
    pub fn matchable(&self, side: usize, batch: &RecordBatch, time: Option<usize>) -> Option<NullBuffer> {
        let keys = self.pairing.keys[side].iter().filter(|_| !self.pairing.nulls_equal);
        let nulls = keys.chain(&time).map(|&column| batch.column(column).logical_nulls());
        nulls.fold(None, |all, one| NullBuffer::union(all.as_ref(), one.as_ref())).filter(|all| all.null_count() > 0)
    }

    /// Takes the key away from each row that is not [matchable](Self::matchable).
    pub fn mask(&self, side: usize, batch: &RecordBatch, time: Option<usize>, keys: &mut [u32]) {
        if let Some(matchable) = self.matchable(side, batch, time) {
            (!matchable.inner()).set_indices().for_each(|row| keys[row] = ABSENT);
        }
    }

    /// Those of `pairs` that satisfy the condition.
    pub fn passing(&self, side: usize, batch: &RecordBatch, other: &Kept, mut pairs: Pairs) -> Result<Pairs> {
        let (total, mut passed) = (pairs.rows.len(), 0);
        for start in (0..total).step_by(BATCH_ROWS) {
            let part = start..total.min(start + BATCH_ROWS);
            let (rows, slots) = (&pairs.rows[part.clone()], &pairs.slots[part]);
            let Some(holds) = self.test(side, Rows::Given(batch, rows), Rows::Kept(other, slots))? else {
                return Ok(pairs);
            };
            if passed == start && holds.count_set_bits() == holds.len() {
                passed += holds.len();
                continue;
            }
            for pair in holds.set_indices() {
                (pairs.rows[passed], pairs.slots[passed]) = (pairs.rows[start + pair], pairs.slots[start + pair]);
                passed += 1;
            }
        }
        pairs.rows.truncate(passed);
        pairs.slots.truncate(passed);
        Ok(pairs)
    }

    /// The pairs for which the condition holds, if there is one. `own` are the rows of `side`.
    pub fn test(&self, side: usize, own: Rows<'_>, other: Rows<'_>) -> Result<Option<BooleanBuffer>> {
        let Some(condition) = &self.pairing.condition else { return Ok(None) };
        let batch = self.gather(&self.condition_schema, &condition.columns, side, [own, other], &[])?;
        let holds = cast(&condition.expression.evaluate(&batch)?.into_array(own.len())?, &DataType::Boolean)?;
        let holds = holds.as_boolean();
        Ok(Some(holds.nulls().map_or_else(|| holds.values().clone(), |nulls| holds.values() & nulls.inner())))
    }

    /// Output rows. `own` are the rows of `side`, and `marks` are needed by a mark join alone.
    pub fn rows(&self, side: usize, own: Rows<'_>, other: Rows<'_>, marks: &[bool]) -> Result<RecordBatch> {
        self.gather(&self.pairing.schema, &self.pairing.output, side, [own, other], marks)
    }

    /// Output rows for kept rows of `side` alone.
    pub fn lone(&self, side: usize, kept: &Kept, slots: &[u32], marks: &[bool]) -> Result<RecordBatch> {
        self.rows(side, Rows::Kept(kept, slots), Rows::Nulls(slots.len()), marks)
    }

    /// Output rows for `pairs`, a batch at a time, with the pairs that each holds.
    pub fn joined<'a>(
        &'a self,
        side: usize,
        batch: &'a RecordBatch,
        other: &'a Kept,
        pairs: &'a Pairs,
        matched: impl Fn(usize) -> bool + 'a,
    ) -> impl Iterator<Item = Result<(RecordBatch, &'a [u32], &'a [u32])>> + 'a {
        pairs.rows.chunks(BATCH_ROWS).zip(pairs.slots.chunks(BATCH_ROWS)).map(move |(rows, slots)| {
            let marks = if self.marks() { rows.iter().map(|&row| matched(row as usize)).collect() } else { Vec::new() };
            Ok((self.rows(side, Rows::Given(batch, rows), Rows::Kept(other, slots), &marks)?, rows, slots))
        })
    }

    fn gather(
        &self,
        schema: &SchemaRef,
        columns: &[JoinColumn],
        side: usize,
        rows: [Rows<'_>; 2],
        marks: &[bool],
    ) -> Result<RecordBatch> {
        let readers = [0, 1].map(|input| rows[input ^ side].columns(&self.pairing.inputs[input]));
        let read = |column: &JoinColumn| match column.source() {
            Some((input, column)) => readers[input](column),
            None => Ok(Arc::new(BooleanArray::from(marks.to_vec())) as ArrayRef),
        };
        batch_of(schema, columns.iter().map(read).collect::<Result<_>>()?, rows[0].len())
    }
}
