//! `GROUP BY`, as one operator with the `WINDOW` beneath it wherever that is possible.

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, SortExpr};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use tailrace_sql::{Length, WindowKind};

use super::arrival::EventOrder;
use super::relation::{Rel, Selection, keyed_by, listed, name_at};
use super::stateful::{Planning, by_watermark};
use super::{Lowering, Need};
use crate::error::{Error, Result};
use crate::operators::Emit;
use crate::operators::aggregate::{AggregateCall, Aggregation, Grouped};
use crate::operators::window::{RowWindows, Sessions, WindowAggregate};
use crate::plan::derive::{derive, shape, time_windows, watermark};
use crate::plan::logical::{Clause, Streaming, WINDOW_END, WINDOW_START};
use crate::plan::optimize::conditions_over;
use crate::plan::time_columns::column;
use crate::time::{Time, describe as duration};

/// A window as it is written, but for its grace.
pub fn describe(kind: &WindowKind) -> String {
    let length = |length: &Length| match *length {
        Length::Fixed { nanos, weeks: true } => format!("{} weeks", Time::from(nanos) / (7 * crate::time::DAY)),
        Length::Fixed { nanos, .. } => duration(nanos.into()),
        Length::Months(months) => format!("{months} months"),
    };
    let placed = |offset: i64, zone: &Option<tailrace_sql::TimeZone>| {
        let offset = (offset != 0).then(|| format!(", offset {}", duration(offset.into())));
        offset.unwrap_or_default() + &zone.as_ref().map(|zone| format!(", in {}", zone.name)).unwrap_or_default()
    };
    match kind {
        WindowKind::Tumbling { size, offset, time_zone } => {
            format!("tumbling ({}{})", length(size), placed(*offset, time_zone))
        }
        WindowKind::Hopping { size, advance, offset, time_zone } => {
            format!("hopping ({} every {}{})", length(size), length(advance), placed(*offset, time_zone))
        }
        WindowKind::Cumulating { size, advance, offset, time_zone } => {
            format!("cumulating ({} by {}{})", length(size), length(advance), placed(*offset, time_zone))
        }
        WindowKind::Session { gap, max_duration } => {
            let most = max_duration.map(|most| format!(", at most {}", duration(most.into())));
            format!("session (gap {}{})", duration((*gap).into()), most.unwrap_or_default())
        }
        WindowKind::Rows { size, advance } => format!("{size} rows every {advance}"),
        WindowKind::Boundaries { times, time_zone } => {
            let times: Vec<_> =
                times.iter().map(|&time| crate::time::instant(time.into())[11..].replace('Z', "")).collect();
            format!("boundaries ({}{})", times.join(", "), placed(0, time_zone))
        }
    }
}

/// One aggregate of the query, and its parts.
struct Call<'a> {
    name: Option<Column>,
    expr: &'a Expr,
    function: Arc<AggregateFunctionExpr>,
    arguments: &'a [Expr],
    filter: Option<&'a Expr>,
    order: &'a [SortExpr],
}

/// An aggregate that a window's own operator can compute.
struct Windowed<'a> {
    plan: &'a LogicalPlan,
    node: &'a Streaming,
    kind: &'a WindowKind,
    grace: Time,
    /// Conditions on the bounds and the keys, which hold for whole groups.
    conditions: Vec<Expr>,
}

fn uses_bounds(expr: &Expr) -> bool {
    expr.column_refs().iter().any(|column| [WINDOW_START, WINDOW_END].contains(&column.name.as_str()))
}

fn windowed(aggregate: &Aggregate) -> Option<Windowed<'_>> {
    let (conditions, plan) = conditions_over(&aggregate.input);
    let node = Streaming::of(plan)?;
    let Clause::Window { kind, grace } = &*node.clause else { return None };
    let is_key = |column: &Column| aggregate.group_expr.iter().any(|key| key.try_as_col() == Some(column));
    let is_per_group = |expr: &Expr| expr.column_refs().into_iter().all(is_key) && !expr.is_volatile();
    let fits = [WINDOW_START, WINDOW_END].iter().all(|bound| is_key(&Column::new_unqualified(*bound)))
        && conditions.iter().chain(aggregate.group_expr.iter().filter(|key| uses_bounds(key))).all(is_per_group)
        && !aggregate.aggr_expr.iter().any(uses_bounds);
    fits.then_some(Windowed { plan, node, kind, grace: *grace, conditions })
}

impl Lowering<'_> {
    pub(super) fn aggregate(&mut self, aggregate: &Aggregate, need: &Need) -> Result<Rel> {
        let calls = self.calls(aggregate, need)?;
        if let Some(windowed) = windowed(aggregate)
            && let Some(lowered) =
                self.windowed(aggregate, &windowed, &calls, need).map_err(|e| e.at(windowed.node.span))?
        {
            return Ok(lowered);
        }
        let (below, keys) = (&*aggregate.input, &aggregate.group_expr);
        let closing = shape(below)?.closing_key(keys, below.schema());
        let (emit, changes) = self.emit(need, closing.as_ref().map(|(_, clock)| clock), "a GROUP BY without a window");
        let (input, arrival) = self.aggregate_input(below, keys, &calls, need.emit)?;
        let (input, aggregation, meaning) =
            self.aggregation(input, Selection::default(), keys, &calls, &arrival, emit)?;
        let (clock, closing) = closing.unzip();
        let detail = format!("{}{}", listed(calls.iter().map(|call| call.expr)), keyed_by(keys));
        let is_fixed = keys.is_empty() && !aggregation.keeps_values(input.changing());
        let bounded_by = is_fixed.then(|| "being one group".to_string());
        let spec = Grouped { aggregation, changing: input.changing(), clock };
        let planning = Planning { changes, bounded_by, ..Planning::new(spec, vec![input], meaning, detail) };
        let names = (0..keys.len()).map(|index| name_at(&aggregate.schema, index));
        self.add(planning.closing(closing.as_ref()), names.chain(calls.iter().map(|call| call.name.clone())))
    }

    /// The aggregates that are needed.
    fn calls<'p>(&self, aggregate: &'p Aggregate, need: &Need) -> Result<Vec<Call<'p>>> {
        let (keys, schema) = (aggregate.group_expr.len(), aggregate.input.schema());
        let context = PhysicalPlanningContext::default();
        let call = |&index: &usize| {
            let mut expr = &aggregate.aggr_expr[index - keys];
            let lowered = LoweredAggregateBuilder::new(expr, schema, schema.as_arrow(), &self.compiler.props, &context);
            let function = lowered.build()?.aggregate;
            while let Expr::Alias(alias) = expr {
                expr = &alias.expr;
            }
            let Expr::AggregateFunction(written) = expr else {
                return Err(Error::sql(format!("{expr} is no aggregate")));
            };
            let (arguments, filter, order) =
                (&written.params.args[..], written.params.filter.as_deref(), &written.params.order_by[..]);
            let counts_rows = written.func.name() == "count"
                && !written.params.distinct
                && matches!(arguments, [Expr::Literal(value, _)] if !value.is_null());
            let arguments = if counts_rows { &[] } else { arguments };
            Ok(Call { name: name_at(&aggregate.schema, index), expr, function, arguments, filter, order })
        };
        need.columns.range(keys..).map(call).collect()
    }

    /// The input, and what orders its rows if any call depends on that.
    fn aggregate_input(
        &mut self,
        plan: &LogicalPlan,
        keys: &[Expr],
        calls: &[Call<'_>],
        emit: Emit,
    ) -> Result<(Rel, Vec<Expr>)> {
        let need = Need::new(emit).using(keys.iter().chain(calls.iter().map(|call| call.expr)), plan.schema());
        if calls.iter().any(|call| AggregateCall::wants_arrival_order(&call.function)) {
            return self.with_arrival(plan, need, true);
        }
        Ok((self.lower(plan, &need)?, Vec::new()))
    }

    /// Selects the operator's input after the columns already in `selection`, and says what the calls mean.
    fn aggregation(
        &mut self,
        input: Rel,
        mut selection: Selection,
        keys: &[Expr],
        calls: &[Call<'_>],
        arrival: &[Expr],
        emit: Emit,
    ) -> Result<(Rel, Aggregation, String)> {
        let keys = selection.add_all(keys);
        let meanings = calls.iter().map(|call| input.lineage_of(call.expr)).collect::<Result<Vec<_>>>()?;
        let planned = |call: &Call<'_>| {
            let mut order = selection.add_order(call.order);
            if AggregateCall::wants_arrival_order(&call.function) {
                order.extend(selection.add_ascending(arrival));
            }
            let (arguments, filter) =
                (selection.add_all(call.arguments), call.filter.map(|filter| selection.add(filter)));
            AggregateCall { function: call.function.clone(), arguments, filter, order }
        };
        let calls = calls.iter().map(planned).collect();
        let input = self.select(input, &selection.exprs)?;
        let meaning = format!("{keys:?} {meanings:?}");
        Ok((input.clone(), Aggregation { input: input.node.schema.clone(), keys, calls, emit }, meaning))
    }

    /// `None` for a time window over rows that change, which are labelled and then grouped.
    fn windowed(
        &mut self,
        aggregate: &Aggregate,
        windowed: &Windowed<'_>,
        calls: &[Call<'_>],
        need: &Need,
    ) -> Result<Option<Rel>> {
        let &Windowed { plan, node, kind, grace, .. } = windowed;
        let (below, time, described) = (&node.inputs[0], &node.exprs[0], describe(kind));
        let clock = shape(below)?.clock_or_end(time, below.schema());
        let is_timed = !matches!(kind, WindowKind::Session { .. } | WindowKind::Rows { .. });
        let (keys, key_names): (Vec<Expr>, Vec<_>) = (aggregate.group_expr.iter().enumerate())
            .filter(|(_, key)| !uses_bounds(key))
            .map(|(index, key)| (key.clone(), name_at(&aggregate.schema, index)))
            .unzip();
        let (used, ids) = ([&keys[..], std::slice::from_ref(time)].concat(), self.ids.clone());
        let below_emit = if is_timed { need.emit } else { Emit::Final };
        let (mut input, mut arrival) = self.aggregate_input(below, &used, calls, below_emit)?;
        if is_timed && input.changing() {
            self.ids = ids;
            return Ok(None);
        }
        if let WindowKind::Rows { .. } = kind {
            let (mut selection, ties) = (Selection::default(), !shape(below)?.ordered);
            if ties && arrival.is_empty() {
                self.ids = ids;
                (input, arrival) = self.with_arrival(below, Need::new(Emit::Final), false)?;
            }
            selection.add_all(&input.schema.columns().into_iter().map(Expr::Column).collect::<Vec<_>>());
            let (time, then_by) = (selection.add(time), selection.add_ascending(if ties { &arrival } else { &[] }));
            input = self.select(input.must_grow("a ROWS window")?, &selection.exprs)?;
            input = self.reorder(input, EventOrder { time, clock: &clock, grace, then_by, keep_timeless: false })?;
        }
        let (emit, changes) = self.emit(need, Some(&clock), "a window");
        let first = Selection { exprs: vec![time.clone().unalias()] };
        let input = input.must_grow("a session window")?.judged_by(&clock)?;
        let (input, aggregation, meaning) = self.aggregation(input, first, &keys, calls, &arrival, emit)?;
        let meaning = format!("{described} {grace} {meaning}");
        let detail = format!(
            "{} in {described} on {}{}",
            listed(calls.iter().map(|call| call.expr)),
            listed([time]),
            keyed_by(&keys)
        );
        let planning = match *kind {
            WindowKind::Session { gap, max_duration } => {
                let spec = Sessions {
                    aggregation,
                    time: 0,
                    gap: gap.into(),
                    max_duration: max_duration.map(Into::into),
                    grace,
                };
                Planning::new(spec, vec![input], meaning, detail)
            }
            WindowKind::Rows { size, advance } => {
                Planning::new(RowWindows { aggregation, time: 0, size, advance }, vec![input], meaning, detail)
            }
            _ => {
                let spec = WindowAggregate { aggregation, time: 0, windows: time_windows(node, kind)?, grace };
                Planning::new(spec, vec![input], meaning, detail)
            }
        };
        let planning = Planning {
            watermarks: vec![watermark(&clock, 0, grace)],
            bounds: derive(plan)?.bounds.unwrap_or_default(),
            bounded_by: if let WindowKind::Rows { .. } = kind { None } else { by_watermark(&clock) },
            changes,
            ..planning
        };
        let bounds = [WINDOW_START, WINDOW_END].map(|bound| Some(Column::new_unqualified(bound)));
        let grouped =
            self.add(planning, key_names.into_iter().chain(bounds).chain(calls.iter().map(|call| call.name.clone())))?;
        self.finish_groups(grouped, aggregate, &windowed.conditions, need).map(Some)
    }

    /// Applies the conditions on the bounds, and computes the keys that follow from them.
    fn finish_groups(&mut self, groups: Rel, aggregate: &Aggregate, conditions: &[Expr], need: &Need) -> Result<Rel> {
        let all: Vec<_> = groups.schema.columns().into_iter().map(Expr::Column).collect();
        let groups = self.keep_rows(groups, conditions.to_vec(), &all)?;
        let output = |&index: &usize| match aggregate.group_expr.get(index) {
            Some(key) if uses_bounds(key) => key.clone(),
            _ => column(&aggregate.schema, index),
        };
        self.select(groups, &need.columns.iter().map(output).collect::<Vec<_>>())?
            .renamed(need.names(&aggregate.schema))
    }
}
