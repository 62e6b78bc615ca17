//! Window functions: one operator for each distinct partition and order, streaming if all of them can.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::Column;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::arrival::EventOrder;
use super::relation::{Rel, Selection, keyed_by, listed, name_at};
use super::stateful::Planning;
use super::{Lowering, Need};
use crate::error::Result;
use crate::operators::Emit;
use crate::operators::over::{OverSpec, PartitionOverSpec, WindowCall, Windowing};
use crate::operators::project::DropLate;
use crate::plan::derive::{derive, shape, watermark};
use crate::plan::time_columns::{clock_expr, column};
use crate::plan::window_functions::Stack;
use crate::plan::{Bound, Clock, Goal};
use crate::state::SortKey;

/// A function that is needed, with the name and field of its result.
struct Wanted<'a> {
    function: &'a WindowFunction,
    name: Option<Column>,
    field: Field,
}

/// The input of one operator, and what both kinds of operator are given.
struct Stage {
    input: Rel,
    windowing: Windowing,
    ties: Vec<SortKey>,
    names: Vec<Option<Column>>,
    meaning: String,
    detail: String,
}

impl Lowering<'_> {
    pub(super) fn window_functions(&mut self, plan: &LogicalPlan, need: &Need) -> Result<Rel> {
        let stack = Stack::of(plan);
        let (schema, below_shape) = (stack.input.schema(), shape(stack.input)?);
        let (first, event_order) = (schema.fields().len(), stack.event_order(&below_shape));
        // Which rows are late, and what may still come, must not depend on which results are used.
        let mut groups: Vec<Vec<Wanted<'_>>> = Vec::new();
        for (index, &function) in stack.functions.iter().enumerate() {
            if need.columns.contains(&(first + index)) || (index == 0 && need.columns.range(first..).next().is_none()) {
                let field = plan.schema().field(first + index).as_ref().clone().with_nullable(true);
                let wanted = Wanted { function, name: name_at(plan.schema(), first + index), field };
                let (partition, order) = (&function.params.partition_by, &function.params.order_by);
                let alike = |group: &&mut Vec<Wanted<'_>>| {
                    (&group[0].function.params.partition_by, &group[0].function.params.order_by) == (partition, order)
                };
                match groups.iter_mut().find(alike) {
                    Some(group) => group.push(wanted),
                    None => groups.push(vec![wanted]),
                }
            }
        }
        // Without a watermark a stream of changes would show nothing until the end.
        let waits = |clock: &Clock| clock.ticking || matches!(self.goal, Goal::OneShot | Goal::Final { replay: true });
        let streaming = event_order.clone().filter(|(clock, streams)| *streams && waits(clock)).map(|(clock, _)| clock);
        let time = event_order.as_ref().map(|(clock, _)| clock_expr(clock, schema)).transpose()?;
        let written: Vec<Expr> = groups.iter().flatten().map(|wanted| wanted.function.clone().into()).collect();
        let emit = if streaming.is_some() { Emit::Final } else { need.emit };
        let used = Need { columns: need.columns.range(..first).copied().collect(), ..Need::new(emit) };
        let used = used.using(written.iter().chain(&time), schema);
        let (mut rows, mut arrival) = self.with_arrival(stack.input, used, streaming.is_none() || groups.len() > 1)?;

        if let Some(mut clock) = streaming.filter(|_| !rows.changing()) {
            for group in &groups {
                let Stage { input, windowing, ties, names, meaning, detail } = self.stage(rows, group, &mut arrival)?;
                let (time, then_by) = (windowing.order[0].column, [&windowing.order[1..], &ties].concat());
                let sorted =
                    self.reorder(input, EventOrder { time, clock: &clock, grace: 0, then_by, keep_timeless: false })?;
                let bound = watermark(&clock, 0, 0);
                let planning = Planning {
                    bounds: vec![Bound::Input { input: 0, index: 0 }, Bound::Least(vec![bound.clone(), Bound::Held])],
                    watermarks: vec![bound],
                    bounded_by: Some("each key's frame".into()),
                    ..Planning::new(OverSpec { windowing }, vec![sorted], meaning, detail)
                };
                rows = self.add(planning, names)?;
                clock = Clock { bound: 1, may_be_late: false, ..clock };
            }
            return Ok(rows);
        }

        if let Some(time) = time {
            let mut selection = Selection { exprs: rows.schema.columns().into_iter().map(Expr::Column).collect() };
            let time = selection.add(&time);
            rows = self.select(rows, &selection.exprs)?;
            let schema = rows.node.schema.clone();
            rows = rows.through(DropLate { time, grace: 0 }, schema, "late")?.rows_chosen_by("on time");
        }
        let (closing, own_bounds) = (stack.closing(&below_shape), derive(plan)?.bounds);
        let (emit, changes) = match (&event_order, &closing) {
            (Some((clock, true)), None) if need.emit == Emit::Final => {
                self.emit(need, Some(clock), "a window function")
            }
            _ => self.emit(need, closing.as_ref(), "a window function that does not follow the event time"),
        };
        for (index, group) in groups.iter().enumerate() {
            let Stage { input, windowing, ties, names, meaning, detail } = self.stage(rows, group, &mut arrival)?;
            let key = below_shape.closing_key(&group[0].function.params.partition_by, schema);
            let clock = key.filter(|_| closing.is_some()).map(|(position, _)| position);
            let spec = PartitionOverSpec { windowing, ties, clock, emit };
            let mut planning =
                Planning { changes: changes.clone(), ..Planning::new(spec, vec![input], meaning, detail) };
            if let (Some(own), true) = (&own_bounds, index + 1 == groups.len()) {
                planning.bounds = vec![Bound::Input { input: 0, index: 0 }; own.len()];
            }
            rows = self.add(planning.closing(closing.as_ref()), names)?;
        }
        Ok(rows)
    }

    /// Selects all of `rows` and what `group` reads. `arrival` then names its columns in the operator's output.
    fn stage(&mut self, rows: Rel, group: &[Wanted<'_>], arrival: &mut [Expr]) -> Result<Stage> {
        let mut selection = Selection { exprs: rows.schema.columns().into_iter().map(Expr::Column).collect() };
        let (output, params): (Vec<usize>, _) = ((0..selection.exprs.len()).collect(), &group[0].function.params);
        let (partition, order) = (selection.add_all(&params.partition_by), selection.add_order(&params.order_by));
        let ties = selection.add_ascending(arrival);
        let is_per_row = |expr: &&Expr| !matches!(expr, Expr::Literal(..));
        for wanted in group {
            let params = &wanted.function.params;
            selection.add_all(params.args.iter().chain(params.filter.as_deref()).filter(is_per_row));
        }
        let written: Vec<Expr> = group.iter().map(|wanted| wanted.function.clone().into()).collect();
        let meaning = format!("{:?}", written.iter().map(|expr| rows.lineage_of(expr)).collect::<Result<Vec<_>>>()?);
        let names = rows.names().chain(group.iter().map(|wanted| wanted.name.clone())).collect();
        let input = self.select(rows, &selection.exprs)?;
        let mut calls = Vec::new();
        for wanted in group {
            let mut function = wanted.function.clone();
            let params = &mut function.params;
            let sort_values = params.order_by.iter_mut().map(|key| &mut key.expr);
            let parts = params.args.iter_mut().chain(params.filter.as_deref_mut()).chain(sort_values);
            for part in parts.chain(&mut params.partition_by) {
                if let Some(position) = selection.exprs.iter().position(|selected| *selected == part.clone().unalias())
                {
                    *part = column(&input.schema, position);
                }
            }
            calls.push(WindowCall::new(&function, &input.schema)?);
        }
        let passed = output.iter().map(|&index| input.node.schema.field(index).clone());
        let schema =
            Arc::new(Schema::new(passed.chain(group.iter().map(|wanted| wanted.field.clone())).collect::<Vec<_>>()));
        let functions: Vec<_> = group.iter().map(|wanted| wanted.function.fun.name()).collect();
        let sorted_by = listed(params.order_by.iter().map(|key| &key.expr));
        let detail =
            format!("{}{} in the order of ({sorted_by})", functions.join(", "), keyed_by(&params.partition_by));
        let windowing = Windowing { input: input.node.schema.clone(), partition, order, calls, output, schema };
        Ok(Stage { input, windowing, ties, names, meaning, detail })
    }
}
