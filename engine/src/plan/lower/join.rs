//! The joins: by interval, `ASOF`, as a lookup, and kept up to date.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Column, DFSchema, NullEquality};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, ExprSchemable, Join, JoinType, LogicalPlan};

use super::leaf::mark_looked_up;
use super::relation::{Rel, Selection, keyed_by, listed};
use super::stateful::Planning;
use super::{Lowering, Need, outside};
use crate::error::{Error, Result};
use crate::operators::Emit;
use crate::operators::join::{
    AsofJoinSpec, Condition, IntervalJoinSpec, JoinColumn, JoinSpec, LookupJoinSpec, Pairing,
};
use crate::plan::conditions::{Interval, Strategy, split_keys, strategy};
use crate::plan::derive::{derive, only_adds, place_in_join, shape, watermark};
use crate::plan::logical::{Clause, Streaming};
use crate::plan::time_columns::column;
use crate::plan::{Bound, Clock};
use crate::time::{Time, Unit, describe};

/// A join as it is written.
struct Written<'a> {
    plan: &'a LogicalPlan,
    inputs: [&'a LogicalPlan; 2],
    kind: JoinType,
    keys: Vec<(Expr, Expr)>,
    nulls_equal: bool,
    condition: Vec<Expr>,
    /// Further expressions that the operator reads of each input.
    extra: [Vec<Expr>; 2],
}

/// The inputs and the part of the operator that all joins share.
struct Paired {
    inputs: [Rel; 2],
    pairing: Pairing,
    /// The columns of [`Written::extra`].
    extra: [Vec<usize>; 2],
    meaning: String,
    detail: String,
}

impl Written<'_> {
    fn keys_of(&self, side: usize) -> Vec<Expr> {
        self.keys.iter().map(|(left, right)| [left, right][side].clone()).collect()
    }

    /// The input and the column in it that an output column is; `None` for a mark.
    fn source(&self, index: usize) -> Option<(usize, usize)> {
        let left = self.inputs[0].schema();
        let mut columns =
            (0..2).flat_map(|side| (0..self.inputs[side].schema().fields().len()).map(move |i| (side, i)));
        columns.find(|&(side, column)| place_in_join(self.kind, left, side, column) == Some(index))
    }

    fn need(&self, side: usize, above: &Need, emit: Emit) -> Need {
        let sources = above.columns.iter().filter_map(|&index| self.source(index));
        let columns = sources.filter(|source| source.0 == side).map(|source| source.1).collect();
        let keys = self.keys_of(side);
        let used = keys.iter().chain(&self.condition).chain(&self.extra[side]);
        Need { columns, ..Need::new(emit) }.using(used, self.inputs[side].schema())
    }

    fn clocks(&self, times: &[Expr]) -> Result<[Clock; 2]> {
        let clock = |side: usize| {
            Ok::<_, Error>(shape(self.inputs[side])?.clock_or_end(&times[side], self.inputs[side].schema()))
        };
        Ok([clock(0)?, clock(1)?])
    }

    /// Reads both times as instants of the finer unit.
    fn read_times(&mut self, times: &[Expr]) -> Result<()> {
        let types = [times[0].get_type(self.inputs[0].schema())?, times[1].get_type(self.inputs[1].schema())?];
        let finer = types.iter().min_by_key(|data_type| Unit::of(data_type).nanos());
        let Some(&DataType::Timestamp(unit, _)) = finer else {
            return Err(Error::internal("a join's time is no timestamp"));
        };
        for (side, data_type) in types.into_iter().enumerate() {
            let zone = if let DataType::Timestamp(_, zone) = data_type { zone } else { None };
            self.extra[side]
                .insert(0, times[side].clone().cast_to(&DataType::Timestamp(unit, zone), self.inputs[side].schema())?);
        }
        Ok(())
    }
}

fn by_watermarks(clocks: &[Clock; 2]) -> Option<String> {
    clocks.iter().all(|clock| clock.ticking).then(|| "the watermarks".to_string())
}

impl Lowering<'_> {
    /// `order` gives the written side that each of the operator's inputs is.
    fn pair(&mut self, join: &Written<'_>, inputs: [Rel; 2], order: [usize; 2], need: &Need) -> Result<Paired> {
        let mut selections = [Selection::default(), Selection::default()];
        let mut keys = [Vec::new(), Vec::new()];
        for (left, right) in &join.keys {
            let right = right.clone().cast_to(&left.get_type(&inputs[0].schema)?, &inputs[1].schema)?;
            keys[0].push(selections[0].add(left));
            keys[1].push(selections[1].add(&right));
        }
        let extra = [0, 1].map(|side| selections[side].add_all(&join.extra[side]));
        let mut take = |side: usize, expr: &Expr| {
            let column = selections[side].add(expr);
            if order[0] == side { JoinColumn::Left(column) } else { JoinColumn::Right(column) }
        };
        let (mut output, mut fields) = (Vec::new(), Vec::new());
        for &index in &need.columns {
            let source = join.source(index).map(|(side, index)| (side, column(join.inputs[side].schema(), index)));
            let data_type =
                source.as_ref().map_or(Ok(DataType::Boolean), |(side, expr)| expr.get_type(&inputs[*side].schema))?;
            output.push(source.map_or(JoinColumn::Mark, |(side, expr)| take(side, &expr)));
            fields.push(Field::new(join.plan.schema().field(index).name(), data_type, true));
        }
        let (mut condition, mut meaning) = (None, String::new());
        if let Some(predicate) = conjunction(join.condition.clone()) {
            let mut used: Vec<&Column> = predicate.column_refs().into_iter().collect();
            used.sort();
            let (mut columns, mut named, mut lineage) = (Vec::new(), Vec::new(), Vec::new());
            for used in used {
                let side = usize::from(!inputs[0].schema.has_column(used));
                let position = inputs[side].schema.index_of_column(used)?;
                columns.push(take(side, &Expr::Column(used.clone())));
                named.push((used.relation.clone(), inputs[side].schema.field(position).clone()));
                lineage.push(inputs[side].lineage[position]);
            }
            let tested =
                Rel { schema: DFSchema::new_with_metadata(named, Default::default())?, lineage, ..inputs[0].clone() };
            let changing = inputs.iter().any(Rel::changing) || !only_adds(join.kind);
            meaning = tested.lineage_of(&predicate)?.to_string();
            condition = Some(Condition { expression: self.compile(&predicate, &tested.schema, changing)?, columns });
        }
        let [left, right] = inputs;
        let selected = [self.select(left, &selections[0].exprs)?, self.select(right, &selections[1].exprs)?];
        let (inputs, keys) = (order.map(|side| selected[side].clone()), order.map(|side| keys[side].clone()));
        let kind = if order == [0, 1] { join.kind } else { join.kind.swap() };
        let meaning = format!("{kind} {keys:?} {extra:?} {output:?} {} {meaning}", join.nulls_equal);
        let further =
            if join.condition.is_empty() { String::new() } else { format!(" where {}", listed(&join.condition)) };
        let pairing = Pairing {
            kind,
            inputs: [inputs[0].node.schema.clone(), inputs[1].node.schema.clone()],
            keys,
            nulls_equal: join.nulls_equal,
            condition,
            output,
            schema: Arc::new(Schema::new(fields)),
        };
        let detail = format!("{}{}{further}", kind.to_string().to_lowercase(), keyed_by(&join.keys_of(order[0])));
        Ok(Paired { inputs, pairing, extra, meaning, detail })
    }

    pub(super) fn time_join(&mut self, plan: &LogicalPlan, node: &Streaming, need: &Need) -> Result<Rel> {
        let (inputs, times) = ([&node.inputs[0], &node.inputs[1]], &node.exprs[..2]);
        let (keys, condition) = split_keys(&node.exprs[2], inputs[0].schema(), inputs[1].schema());
        let (Clause::Within { kind, .. } | Clause::Asof { kind, .. }) = *node.clause else {
            return Err(Error::internal("not a join"));
        };
        let mut join = Written { plan, inputs, kind, keys, nulls_equal: false, condition, extra: Default::default() };
        let strict = match *node.clause {
            Clause::Within { before, after, grace, .. } => {
                return self.interval_join(join, times, [-before, after], grace, need);
            }
            Clause::Asof { strict, .. } => strict,
            _ => false,
        };
        let clocks = join.clocks(times)?;
        clocks.iter().skip(1).try_for_each(|clock| self.wait_for(clock))?;
        join.read_times(times)?;
        let left = self.growing(inputs[0], join.need(0, need, Emit::Final), "ASOF JOIN")?;
        let (right, arrival) = self.with_arrival(inputs[1], join.need(1, need, Emit::Final), true)?;
        join.extra[1].extend(arrival);
        let Paired { inputs, pairing, extra, meaning, detail } = self.pair(
            &join,
            [left.judged_by(&clocks[0])?, right.must_grow("ASOF JOIN")?.judged_by(&clocks[1])?],
            [0, 1],
            need,
        )?;
        let spec =
            AsofJoinSpec { pairing, times: [extra[0][0], extra[1][0]], strict, ties: extra[1][1..].to_vec(), grace: 0 };
        let planning = Planning {
            watermarks: vec![watermark(&clocks[0], 0, 0), watermark(&clocks[1], 1, 0)],
            bounds: derive(plan)?.bounds.unwrap_or_default(),
            bounded_by: by_watermarks(&clocks)
                .map(|watermarks| format!("{watermarks}, but for the last row of each key")),
            ..Planning::new(spec, inputs.into(), format!("{meaning} {strict}"), detail)
        };
        self.add(planning, need.names(plan.schema()))
    }

    fn interval_join(
        &mut self,
        mut join: Written<'_>,
        times: &[Expr],
        [lower, upper]: [Time; 2],
        grace: Time,
        need: &Need,
    ) -> Result<Rel> {
        let clocks = join.clocks(times)?;
        if !only_adds(join.kind) {
            clocks.iter().try_for_each(|clock| self.wait_for(clock))?;
        }
        join.read_times(times)?;
        let left = self.growing(join.inputs[0], join.need(0, need, Emit::Final), "a join within a time")?;
        let right = self.growing(join.inputs[1], join.need(1, need, Emit::Final), "a join within a time")?;
        let Paired { inputs, pairing, extra, meaning, detail } =
            self.pair(&join, [left.judged_by(&clocks[0])?, right.judged_by(&clocks[1])?], [0, 1], need)?;
        let spec = IntervalJoinSpec { pairing, times: [extra[0][0], extra[1][0]], lower, upper, grace };
        let detail = format!("{detail}, from {} to {} after {}", describe(lower), describe(upper), listed([&times[0]]));
        let planning = Planning {
            watermarks: vec![watermark(&clocks[0], 0, grace), watermark(&clocks[1], 1, grace)],
            bounds: derive(join.plan)?.bounds.unwrap_or_default(),
            bounded_by: by_watermarks(&clocks),
            ..Planning::new(spec, inputs.into(), format!("{meaning} {lower} {upper} {grace}"), detail)
        };
        self.add(planning, need.names(join.plan.schema()))
    }

    pub(super) fn join(&mut self, plan: &LogicalPlan, written: &Join, need: &Need) -> Result<Rel> {
        let mut join = Written {
            plan,
            inputs: [&written.left, &written.right],
            kind: written.join_type,
            keys: written.on.clone(),
            nulls_equal: written.null_equality == NullEquality::NullEqualsNull,
            condition: written.filter.iter().flat_map(split_conjunction).cloned().collect(),
            extra: Default::default(),
        };
        match strategy(written, [&shape(&written.left)?, &shape(&written.right)?]) {
            Strategy::Interval(interval) => {
                let Interval { times, lower, upper, rest } = *interval;
                join.condition = rest;
                self.interval_join(join, &times, [lower, upper], 0, need)
            }
            Strategy::Lookup { table, table_changes } => {
                let stream = Need { ordered: need.ordered, ..join.need(1 - table, need, need.emit) };
                let stream = self.lower(join.inputs[1 - table], &stream)?;
                let mut rows = self.lower(join.inputs[table], &join.need(table, need, Emit::Changes))?;
                if stream.changing() {
                    // Open windows are joined as any rows that change. A table that changes can alter closed ones too.
                    let ended = Bound::Least((0..2).map(|input| Bound::Input { input, index: 0 }).collect());
                    let bounds = if table_changes { vec![ended; stream.bounds] } else { stream.same_bounds(1 - table) };
                    let inputs = if table == 1 { [stream, rows] } else { [rows, stream] };
                    return self.maintained_join(&join, inputs, written.null_aware, None, bounds, need);
                }
                mark_looked_up(&mut rows.node);
                let inputs = if table == 1 { [stream, rows] } else { [rows, stream] };
                let Paired { inputs, pairing, meaning, detail, .. } =
                    self.pair(&join, inputs, [1 - table, table], need)?;
                let spec = LookupJoinSpec { pairing, null_aware: written.null_aware };
                let outside = outside::lookup(&spec, &inputs[1].node, join.inputs[table], &join.keys_of(table));
                if let Some((spec, fetches)) = outside {
                    let [stream, rows] = inputs;
                    let meaning = format!("{meaning} {} {:?}", rows.rows, rows.lineage);
                    let planning = Planning::new(spec, vec![stream], meaning, format!("{detail}; {fetches}"));
                    return self.add(
                        Planning { bounded_by: Some("cache_size".into()), ..planning },
                        need.names(plan.schema()),
                    );
                }
                let planning = Planning::new(spec, inputs.into(), meaning, detail);
                self.add(Planning { bounded_by: Some("the table".into()), ..planning }, need.names(plan.schema()))
            }
            Strategy::General { closing } => {
                let left = self.lower(join.inputs[0], &join.need(0, need, need.emit))?;
                let right = self.lower(join.inputs[1], &join.need(1, need, need.emit))?;
                let bounds = derive(plan)?.bounds.unwrap_or_default();
                self.maintained_join(&join, [left, right], written.null_aware, closing, bounds, need)
            }
        }
    }

    fn maintained_join(
        &mut self,
        join: &Written<'_>,
        inputs: [Rel; 2],
        null_aware: bool,
        closing: Option<(usize, [Clock; 2])>,
        bounds: Vec<Bound>,
        need: &Need,
    ) -> Result<Rel> {
        if need.ordered {
            self.timing.insert("the order of arrival across the inputs of a join".into());
        }
        let slower = closing.as_ref().and_then(|(_, clocks)| clocks.iter().min_by_key(|clock| clock.ticking));
        let (emit, changes) = match inputs.iter().find_map(|input| input.changes.clone()) {
            Some(reason) => (Emit::Changes, Some(reason)),
            None if only_adds(join.kind) => (Emit::Final, None),
            None => self.emit(need, slower, "an outer or anti join without a limit in time"),
        };
        let Paired { inputs, pairing, meaning, detail, .. } = self.pair(join, inputs, [0, 1], need)?;
        let (clock, changing) =
            (closing.as_ref().map(|(position, _)| *position), [inputs[0].changing(), inputs[1].changing()]);
        let watermarks =
            (0..2).map(|input| Bound::Input { input, index: closing.as_ref().map_or(0, |(_, c)| c[input].bound) });
        let spec = JoinSpec { pairing, changing, null_aware, clock, emit };
        let planning = Planning {
            watermarks: watermarks.collect(),
            bounds,
            bounded_by: closing.as_ref().and_then(|(_, clocks)| by_watermarks(clocks)),
            changes,
            ..Planning::new(spec, inputs.into(), format!("{meaning} {null_aware}"), detail)
        };
        self.add(planning, need.names(join.plan.schema()))
    }
}
