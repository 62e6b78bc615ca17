//! Gives rows the order that an operator depends on: that of their arrival, or of their event time.

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::relation::{Rel, Selection, extended, hash};
use super::stateful::{Planning, by_watermark};
use super::{Lowering, Need};
use crate::error::Result;
use crate::operators::number::NumberSpec;
use crate::operators::project::DropLate;
use crate::operators::reorder::ReorderSpec;
use crate::plan::Clock;
use crate::plan::derive::{shape, watermark};
use crate::plan::time_columns::{clock_expr, column};
use crate::state::SortKey;
use crate::time::Time;

impl Lowering<'_> {
    /// Lowers `plan`, and gives what orders its rows as they count as arriving. With `numbered` false, rows that do
    /// come in that order get nothing.
    pub(super) fn with_arrival(&mut self, plan: &LogicalPlan, need: Need, numbered: bool) -> Result<(Rel, Vec<Expr>)> {
        let (shape, schema) = (shape(plan)?, plan.schema());
        if !shape.ordered {
            let time = shape.clocks.first().map(|clock| clock_expr(clock, schema)).transpose()?;
            let columns = (0..schema.fields().len()).map(|index| column(schema, index));
            return Ok((self.lower(plan, &Need::all(schema, need.emit))?, time.into_iter().chain(columns).collect()));
        }
        let input = self.lower(plan, &need)?;
        if !numbered || input.changing() {
            return Ok((input, Vec::new()));
        }
        let (names, rows, mut lineage) = (input.names(), input.rows, input.lineage.clone());
        let spec = NumberSpec { schema: extended(&input.node.schema, "_arrival", DataType::Int64) };
        let numbering = Planning::new(spec, vec![input], "", "numbers the rows, to break ties".into());
        let numbering = Planning { meaning: String::new(), bounded_by: Some("being one number".into()), ..numbering };
        let numbered = self.add(numbering, names)?;
        lineage.push(numbered.rows);
        let arrival = column(&numbered.schema, lineage.len() - 1);
        Ok((Rel { rows, lineage, ..numbered }, vec![arrival]))
    }

    /// Sorts `input` by its column `time`, whose clock that is, and leaves out its late rows.
    pub(super) fn reorder(&mut self, input: Rel, order: EventOrder<'_>) -> Result<Rel> {
        let EventOrder { time, clock, grace, then_by, keep_timeless } = order;
        self.wait_for(clock)?;
        let input = input.judged_by(clock)?;
        let (names, lineage) = (input.names(), input.lineage.clone());
        let further: Vec<_> = then_by.iter().map(|key| (lineage[key.column], key.options.to_string())).collect();
        let order = format!("{} {further:?} {grace} {keep_timeless}", lineage[time]);
        let (rows, schema) = (hash(format_args!("{} {order}", input.rows)), input.node.schema.clone());
        let detail = format!("sorts by {}", schema.field(time).name());
        let input = match grace {
            0 => input,
            _ => input.through(DropLate { time, grace }, schema.clone(), "grace")?,
        };
        let sorting = Planning::new(ReorderSpec { schema, time, then_by, keep_timeless }, vec![input], order, detail);
        let sorting =
            Planning { watermarks: vec![watermark(clock, 0, grace)], bounded_by: by_watermark(clock), ..sorting };
        Ok(Rel { rows, lineage, ..self.add(sorting, names)? })
    }

    /// `plan` by event time and then its remaining columns, if it comes in no order and shows an event time.
    pub(super) fn sorted(&mut self, plan: &LogicalPlan, need: &Need) -> Result<Option<Rel>> {
        let shape = shape(plan)?;
        let Some(clock) = shape.sorting_clock() else { return Ok(None) };
        let (input, order) = self.with_arrival(plan, Need::new(crate::operators::Emit::Final), false)?;
        let input = input.must_grow("an operator that depends on the order of arrival")?;
        let mut selection = Selection::of(plan.schema(), &need.columns);
        let (time, then_by) = (selection.add(&order[0]), selection.add_ascending(&order[1..]));
        let input = self.select(input, &selection.exprs)?;
        self.reorder(input, EventOrder { time, clock, grace: 0, then_by, keep_timeless: true }).map(Some)
    }
}

pub struct EventOrder<'a> {
    pub time: usize,
    pub clock: &'a Clock,
    pub grace: Time,
    pub then_by: Vec<SortKey>,
    pub keep_timeless: bool,
}
