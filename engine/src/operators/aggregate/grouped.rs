//! `GROUP BY` without a window.

use arrow::datatypes::SchemaRef;

use super::{Aggregation, Groups, Keys};
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::{Advance, Operator, OperatorSpec, Output, Size};
use crate::state::{Restored, Saver};
use crate::time::{END, Time, Unit};

/// Emits the keys and then the calls' results. With no keys there is always exactly one row; with no calls this is
/// `DISTINCT`.
///
/// It takes one watermark: the bound of the clock if there is one, or else whether the input has ended. Groups whose
/// clock is before the watermark close: they are emitted if [final](crate::operators::Emit::Final), and freed. So the
/// output's clock has the same bound as the input's.
#[derive(Debug, Clone)]
pub struct Grouped {
    pub aggregation: Aggregation,
    /// Whether the input may withdraw rows.
    pub changing: bool,
    /// The position in `keys` of a timestamp column whose bound ticks, and which has no late rows.
    pub clock: Option<usize>,
}

impl OperatorSpec for Grouped {
    fn name(&self) -> &'static str {
        "aggregate"
    }

    fn schema(&self) -> SchemaRef {
        self.aggregation.schema(None)
    }

    fn shard_keys(&self, _input: usize) -> Vec<usize> {
        self.aggregation.keys.clone()
    }

    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        let Self { aggregation, changing, clock } = self;
        let schema = self.schema();
        Ok(Box::new(GroupedShard {
            groups: Groups::new(aggregation, Keys::new(aggregation, &[])?, *changing, *clock)?,
            keys: aggregation.keys.clone(),
            unit: clock.map(|clock| Unit::of(schema.field(clock).data_type())),
            owes_a_row: aggregation.keys.is_empty() && watermarks.first() != Some(&END),
            schema,
        }))
    }
}

struct GroupedShard {
    groups: Groups,
    keys: Vec<usize>,
    schema: SchemaRef,
    /// The clock's.
    unit: Option<Unit>,
    /// Without keys, the one group must come to be even if no row does.
    owes_a_row: bool,
}

impl Operator for GroupedShard {
    fn step(&mut self, _input: usize, delta: Delta, _output: &mut Output) -> Result<Option<Delta>> {
        self.groups.update(&delta.columns(&self.keys), &delta)?;
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        if std::mem::take(&mut self.owes_a_row) && self.groups.keys.is_empty() {
            self.groups.open(&[], 1)?;
        }
        let bound = match watermarks[0] {
            END => i64::MAX,
            watermark => self.unit.map_or(i64::MIN, |unit| unit.ceil(watermark).min(i64::MAX - 1)),
        };
        while !output.is_full() {
            match self.groups.next(bound)? {
                Some(rows) => output.push(rows.into_delta(&self.schema)?),
                None => return Ok(Advance::DONE),
            }
        }
        Ok(Advance::More)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.groups.save(saver)
    }

    fn restore(&mut self, table: &str, rows: Restored) -> Result<()> {
        self.groups.restore(table, &rows).map(drop)
    }

    fn size(&self) -> Size {
        self.groups.size()
    }
}
