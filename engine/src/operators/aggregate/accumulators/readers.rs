//! The three ways to get a result from a group's values: as they come and go, from their order, or all afresh.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::{take, take_arrays};
use arrow::datatypes::Schema;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};

use super::bag::{Bag, Reader};
use super::opaque::column_of;
use super::{Accumulator, Edit, Rows, kept_row};
use crate::error::Result;
use crate::operators::aggregate::AggregateCall;
use crate::state::{Pile, SortKey, Tagged, prefetch};

/// Feeds each distinct value once to an accumulator that takes weights.
pub struct Distinct(pub Box<dyn Accumulator>);

impl Reader for Distinct {
    fn grow(&mut self, end: usize) {
        self.0.grow(end);
    }

    fn note(&mut self, bag: &Bag, entries: &[u32], weight: i64) -> Result<()> {
        let weights = (weight != 1).then(|| vec![weight; entries.len()]);
        let columns = vec![bag.read_column(0, entries)?];
        self.0.update(&Rows { slots: &bag.groups(entries), weights: weights.as_deref(), mask: None, columns })
    }

    fn clear(&mut self, edits: &[Edit]) -> Result<()> {
        self.0.edit(edits)
    }

    fn read(&mut self, _bag: &Bag, slots: &[u32]) -> Result<ArrayRef> {
        self.0.read(slots)
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }
}

/// Knows each group's first entry in an order. The result is its first column.
pub struct Ordered {
    order: Vec<SortKey>,
    groups: Vec<Pile>,
    entries: usize,
}

impl Ordered {
    pub fn new(order: Vec<SortKey>) -> Self {
        Self { order, groups: Vec::new(), entries: 0 }
    }
}

impl Reader for Ordered {
    fn grow(&mut self, end: usize) {
        self.groups.resize_with(end, Default::default);
    }

    fn note(&mut self, bag: &Bag, entries: &[u32], weight: i64) -> Result<()> {
        let ties = |left: u32, right: u32| bag.compare(left, right, &self.order);
        for (at, &entry) in entries.iter().enumerate() {
            if let Some(&later) = entries.get(at + 8) {
                prefetch(&self.groups, bag.group(later) as usize);
            }
            let (group, lead) = (&mut self.groups[bag.group(entry) as usize], bag.lead(entry, &self.order[0]));
            if weight > 0 {
                group.insert(Tagged::new(lead, entry), ties);
                self.entries += 1;
            } else {
                self.entries -= usize::from(group.remove(lead, |other| ties(other, entry), ties).is_some());
            }
        }
        Ok(())
    }

    fn clear(&mut self, edits: &[Edit]) -> Result<()> {
        for edit in edits {
            if let Edit::Clear(slot) = *edit {
                self.entries -= std::mem::take(&mut self.groups[slot as usize]).iter().count();
            }
        }
        Ok(())
    }

    fn read(&mut self, bag: &Bag, slots: &[u32]) -> Result<ArrayRef> {
        let mut firsts = Vec::with_capacity(slots.len());
        let positions = slots.iter().map(|&slot| {
            firsts.push(self.groups[slot as usize].first()?);
            Some(firsts.len() as u32 - 1)
        });
        let positions: UInt32Array = positions.collect();
        Ok(take(&bag.read_column(0, &firsts)?, &positions, None)?)
    }

    fn bytes(&self) -> usize {
        size_of::<Pile>() * self.groups.capacity() + 18 * self.entries
    }
}

/// Runs the aggregate's own accumulator over a group's values, sorted so that their arrival does not matter.
pub struct Replayed {
    function: Arc<AggregateFunctionExpr>,
    /// For each column that the accumulator takes, its value if that is constant. The others are in the bag.
    constants: Vec<Option<ScalarValue>>,
    order: Vec<SortKey>,
    distinct: bool,
}

/// The call without `DISTINCT`, whose accumulators would put the values in the order of their hashes.
fn over_all_values(call: &AggregateCall, input: &Schema) -> Result<AggregateFunctionExpr> {
    let column = |index: usize| -> Arc<dyn PhysicalExpr> { Arc::new(Column::new(input.field(index).name(), index)) };
    let arguments = call.function.expressions().into_iter().zip(&call.arguments);
    let arguments =
        arguments.map(|(given, &index)| if collect_columns(&given).is_empty() { given } else { column(index) });
    let order = call.order.iter().take(call.function.order_bys().len());
    Ok(AggregateExprBuilder::new(Arc::new(call.function.fun().clone()), arguments.collect())
        .order_by(order.map(|key| PhysicalSortExpr::new(column(key.column), key.options)).collect())
        .with_ignore_nulls(call.function.ignore_nulls())
        .schema(Arc::new(input.clone()))
        .alias(call.function.name())
        .build()?)
}

impl Replayed {
    /// Also gives the input columns to keep. With `order_blind`, the values are not sorted first.
    pub fn new(call: &AggregateCall, input: &Schema, order_blind: bool) -> Result<(Self, Vec<usize>)> {
        let distinct = call.function.is_distinct();
        let function = if distinct { Arc::new(over_all_values(call, input)?) } else { call.function.clone() };
        // Wrong arguments should show before any row does.
        function.create_accumulator()?;
        let constant = |argument: &Arc<dyn PhysicalExpr>| Some(argument.downcast_ref::<Literal>()?.value().clone());
        let mut constants: Vec<_> = function.expressions().iter().map(constant).collect();
        let varying = call.arguments.iter().zip(&constants).filter(|(_, constant)| constant.is_none());
        let (columns, order) = kept_row(&varying.map(|(&column, _)| column).collect::<Vec<_>>(), &call.order);
        constants.extend(function.order_bys().iter().map(|_| None));
        Ok((Self { function, constants, order: if order_blind { Vec::new() } else { order }, distinct }, columns))
    }

    /// The result over `rows` rows of `columns` from `offset`.
    fn evaluate(&self, columns: &[ArrayRef], offset: usize, rows: usize) -> Result<ScalarValue> {
        let mut accumulator = self.function.create_accumulator()?;
        if rows > 0 {
            let mut kept = columns.iter().map(|column| Ok(column.slice(offset, rows)));
            let values = self.constants.iter().filter_map(|constant| match constant {
                Some(constant) => Some(constant.to_array_of_size(rows)),
                None => kept.next(),
            });
            accumulator.update_batch(&values.collect::<Result<Vec<_>, _>>()?)?;
        }
        Ok(accumulator.evaluate()?)
    }
}

impl Reader for Replayed {
    fn read(&mut self, bag: &Bag, slots: &[u32]) -> Result<ArrayRef> {
        let (mut entries, mut copies, mut ends) = (Vec::new(), Vec::new(), vec![0]);
        for &slot in slots {
            let first = entries.len();
            entries.extend(bag.of_group(slot));
            entries[first..].sort_unstable_by(|&left, &right| bag.compare(left, right, &self.order));
            for (position, &entry) in entries.iter().enumerate().skip(first) {
                let count = if self.distinct { 1 } else { bag.count(entry).max(0) as usize };
                copies.extend(std::iter::repeat_n(position as u32, count));
            }
            ends.push(copies.len());
        }
        let columns = take_arrays(&bag.read(&entries)?, &UInt32Array::from(copies), None)?;
        let results = ends.windows(2).map(|group| self.evaluate(&columns, group[0], group[1] - group[0]));
        column_of(results.collect::<Result<_>>()?, self.function.field().data_type())
    }
}
