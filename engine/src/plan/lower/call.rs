//! `CALL`, behind a sort where it takes its rows in event-time order.

use datafusion::logical_expr::LogicalPlan;

use super::arrival::EventOrder;
use super::relation::{Rel, Selection, hash, keyed_by};
use super::stateful::Planning;
use super::{Lowering, Need};
use crate::error::Result;
use crate::operators::Emit;
use crate::operators::call::CallSpec;
use crate::plan::derive::{derive, shape, watermark};
use crate::plan::logical::{Call, Streaming};
use crate::state::SortKey;
use crate::time::describe;

impl Lowering<'_> {
    pub(super) fn call(&mut self, plan: &LogicalPlan, node: &Streaming, call: &Call, need: &Need) -> Result<Rel> {
        let (below, exprs, bound) = (&node.inputs[0], call.split(&node.exprs), &call.bound);
        let (schema, below_shape, passed) = (below.schema(), shape(below)?, need.passed_by(node));
        let clock = exprs.time.map(|time| below_shape.clock_or_end(time, schema));
        let used = Need { columns: passed.clone(), ..Need::new(Emit::Final) }.using(&node.exprs, schema);
        let (input, arrival) = if call.order.is_some() {
            let (input, arrival) = self.with_arrival(below, used, false)?;
            (input.must_grow("CALL with ORDER BY")?, arrival)
        } else if below_shape.changing {
            self.timing.insert("CALL over an input that changes".into());
            (self.lower(below, &Need::all(schema, need.emit))?, Vec::new())
        } else {
            (self.lower(below, &Need { ordered: true, ..used })?, Vec::new())
        };

        let mut selection = Selection::of(schema, &passed);
        let (keys, arguments) = (selection.add_all(exprs.keys), selection.add_all(exprs.arguments));
        let time = exprs.time.map(|time| selection.add(time));
        let written = exprs.then_by.iter().zip(call.order.iter().flatten());
        let mut then_by: Vec<_> =
            written.map(|(key, &options)| SortKey { column: selection.add(key), options }).collect();
        then_by.extend(selection.add_ascending(&arrival));
        if input.changing() {
            // A withdrawn row is told from the others by all its columns.
            selection.add_all(&input.schema.columns().into_iter().map(Into::into).collect::<Vec<_>>());
        }
        let mut input = self.select(input, &selection.exprs)?;
        if let (Some(_), Some(time), Some(clock)) = (&call.order, time, &clock) {
            input = self.reorder(input, EventOrder { time, clock, grace: 0, then_by, keep_timeless: false })?;
        }
        if let (None, Some(clock)) = (&call.order, &clock)
            && (call.ttl.is_some() || bound.holds_rows())
        {
            input = input.timed_by(clock)?;
        }
        if let (true, Some(clock)) = (bound.holds_rows(), &clock) {
            self.wait_for(clock)?;
        }

        let lineage = |columns: &[usize]| columns.iter().map(|&column| input.lineage[column]).collect::<Vec<_>>();
        let stores_rows = bound.holds_rows() || input.changing();
        let needed: Vec<usize> =
            need.columns.range(node.passed.len()..).map(|index| index - node.passed.len()).collect();
        let stored = stores_rows.then_some((&input.lineage, &needed));
        let reads = (lineage(&keys), lineage(&arguments), lineage(time.as_slice()));
        let meaning = format!("{bound:?} {} {:?} {reads:?}", call.lambda, call.ttl);
        let own = needed.iter().map(|column| hash(format_args!("{} {meaning} {column}", input.rows)));
        let output_lineage = input.lineage[..passed.len()].iter().copied().chain(own).collect();
        let rows = if bound.is_one_for_one() { input.rows } else { hash(format_args!("{} {meaning}", input.rows)) };
        let meaning = format!("{meaning} {stored:?}");

        let clock = clock.filter(|_| call.ttl.is_some() || bound.holds_rows());
        let ttl = call.ttl.filter(|_| clock.as_ref().is_some_and(|clock| clock.ticking));
        let only_timers = bound.holds_rows() && bound.state_fields().is_empty() && call.ttl.is_none();
        let spec = CallSpec {
            input: input.node.schema.clone(),
            call: bound.clone(),
            keys,
            arguments,
            time,
            ttl: call.ttl,
            passed: (0..passed.len()).collect(),
            needed,
            changing: input.changing(),
        };
        let (changes, one_key) = (input.changes.clone(), exprs.keys.is_empty() && !input.changing());
        let planning = Planning::new(spec, vec![input], "", format!("{bound:?}{}", keyed_by(exprs.keys)));
        let planning = Planning {
            watermarks: clock.iter().map(|clock| watermark(clock, 0, 0)).collect(),
            bounds: derive(plan)?.bounds.unwrap_or(planning.bounds),
            meaning,
            alias: call.alias.clone(),
            bounded_by: ttl
                .map(|ttl| format!("a TTL of {}", describe(ttl)))
                .or(one_key.then(|| "having one key".into()))
                .or(only_timers.then(|| "the watermark".into())),
            changes,
            ..planning
        };
        Ok(Rel { rows, lineage: output_lineage, ..self.add(planning, need.names(&node.schema))? })
    }
}
