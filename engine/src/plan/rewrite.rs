//! Rewrites that give a plan its right meaning, or put it in the few forms that lowering knows.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, NullEquality, Result, ScalarValue};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{grouping_set_to_exprlist, merge_schema, split_conjunction};
use datafusion::logical_expr::*;

use super::Goal;
use super::casts::{compare_with_far_literal, own_cast};
use super::compile::Compiler;
use super::intervals::{compare_lengths, order_by_length};
use super::keys::{distinct_rows, drop_repeats};
use super::logical::{Clause, Streaming, WINDOW_END, WINDOW_START};
use super::optimize::filtered;
use super::subqueries::{join_lateral, join_subqueries, single_row, tests_as_counts};
use super::time_columns::column;
use crate::error::Error;

const MAX_GROUPING_SETS: usize = 256;

pub fn before_analysis(plan: LogicalPlan, compiler: &Compiler, goal: Goal) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        let names = NamePreserver::new(&plan);
        let (input, is_filter) = (merge_schema(&plan.inputs()), matches!(plan, LogicalPlan::Filter(_)));
        let plan = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            let expr = compiler.fill(expr)?.transform_data(|expr| expr.transform_up(single_row))?;
            let expr = expr.transform_data(|expr| tests_as_counts(expr, &input, is_filter))?;
            let expr = expr.transform_data(|expr| Ok(frame_of_peers(expr, &input)))?;
            let expr = if goal == Goal::OneShot { expr } else { expr.transform_data(moving_clock)? };
            Ok(expr.update_data(|expr| name.restore(expr)))
        })?;
        let (mut plan, aliases) = (plan.data, &compiler.props.alias_generator);
        if let LogicalPlan::Aggregate(Aggregate { group_expr: keys, .. })
        | LogicalPlan::Distinct(Distinct::On(DistinctOn { on_expr: keys, .. })) = &mut plan
        {
            drop_repeats(keys);
        }
        Ok(Transformed::yes(match join_subqueries(join_lateral(plan, aliases)?, aliases)? {
            LogicalPlan::Filter(filter) => filter_before_window(filter)?,
            LogicalPlan::Join(join) if keeps_duplicates(&join) => pair_duplicates(join)?,
            LogicalPlan::Limit(limit) => limit_onto_sort(limit)?,
            other => other,
        }))
    });
    Ok(rewritten?.data)
}

pub fn after_analysis(plan: LogicalPlan, compiler: &Compiler) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        plan.apply_expressions(|expr| expr.apply(|part| check_constant_arithmetic(part, compiler)))?;
        let (names, input) = (NamePreserver::new(&plan), merge_schema(&plan.inputs()));
        let plan = plan
            .map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(correct_expression(expr, &input)?.update_data(|expr| name.restore(expr)))
            })?
            .data;
        Ok(Transformed::yes(match plan {
            LogicalPlan::Distinct(Distinct::All(input)) => distinct_rows(input)?,
            LogicalPlan::Aggregate(aggregate) => match &aggregate.group_expr[..] {
                [Expr::GroupingSet(sets)] => union_of_sets(&aggregate, sets)?,
                _ => LogicalPlan::Aggregate(aggregate),
            },
            LogicalPlan::Sort(mut sort) => {
                order_by_length(&mut sort.expr, &input);
                LogicalPlan::Sort(sort)
            }
            other => other,
        }))
    });
    Ok(rewritten?.data)
}

/// Mends how DataFusion casts and compares. `expr` has had its types coerced.
pub fn correct_expression(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_down_up(
        |expr| compare_with_far_literal(expr, schema),
        |expr| own_cast(expr, schema)?.transform_data(|expr| compare_lengths(expr, schema)),
    )
}

/// DataFusion's `now()` stands still for a whole query. This one does not.
static NOW: LazyLock<ScalarUDF> = LazyLock::new(|| {
    let read = |_: &[ColumnarValue]| {
        Ok(ScalarValue::TimestampNanosecond(chrono::Utc::now().timestamp_nanos_opt(), None).into())
    };
    create_udf("now", Vec::new(), DataType::Timestamp(TimeUnit::Nanosecond, None), Volatility::Volatile, Arc::new(read))
});

pub fn is_moving_now(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == "now" && expr.is_volatile_node())
}

/// For an expression that is evaluated for as long as a job runs.
pub fn moving_clock(expr: Expr) -> Result<Transformed<Expr>> {
    expr.transform_up(|expr| match &expr {
        Expr::ScalarFunction(call) if matches!(call.name(), "now" | "current_date" | "current_time") => {
            let (data_type, schema) = (expr.get_type(&DFSchema::empty())?, DFSchema::empty());
            NOW.call(Vec::new()).cast_to(&data_type, &schema).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(expr)),
    })
}

/// Constant folding would let it wrap around.
fn check_constant_arithmetic(expr: &Expr, compiler: &Compiler) -> Result<TreeNodeRecursion> {
    let is_constant = |expr: &Expr| {
        expr.exists(|part| {
            Ok(!matches!(part, Expr::Literal(..) | Expr::Cast(_) | Expr::Negative(_) | Expr::BinaryExpr(_)))
        })
    };
    if let Expr::BinaryExpr(BinaryExpr { op: Operator::Plus | Operator::Minus | Operator::Multiply, .. }) = expr
        && !is_constant(expr)?
    {
        let one_row = crate::delta::batch_of(DFSchema::empty().inner(), Vec::new(), 1)?;
        let value = compiler.compile(expr, &DFSchema::empty())?.evaluate(&one_row);
        return match value {
            Err(error) if error.to_string().contains("overflow") => Err(error),
            _ => Ok(TreeNodeRecursion::Jump),
        };
    }
    Ok(TreeNodeRecursion::Continue)
}

/// DataFusion refuses a `RANGE`, which is the default frame, over some types. Without offsets, `GROUPS` means the same.
fn frame_of_peers(mut expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    use DataType::{Duration, Interval, Struct, Time32, Time64};
    let Expr::WindowFunction(call) = &mut expr else { return Transformed::no(expr) };
    let key = call.params.order_by.first().and_then(|key| key.expr.get_type(schema).ok());
    let frame = &mut call.params.window_frame;
    let is_refused = frame.units == WindowFrameUnits::Range
        && matches!(key, Some(Duration(_) | Interval(_) | Time32(_) | Time64(_) | Struct(_)))
        && [&frame.start_bound, &frame.end_bound]
            .iter()
            .all(|bound| bound.is_unbounded() || **bound == WindowFrameBound::CurrentRow);
    if is_refused {
        frame.units = WindowFrameUnits::Groups;
    }
    Transformed::new_transformed(expr, is_refused)
}

/// `WHERE` comes before `WINDOW`, but for the conditions on the window's bounds.
fn filter_before_window(filter: Filter) -> Result<LogicalPlan> {
    let Some(window) = Streaming::of(&filter.input).filter(|node| matches!(*node.clause, Clause::Window { .. })) else {
        return Ok(LogicalPlan::Filter(filter));
    };
    let input = &window.inputs[0];
    let is_bound = |column: &&datafusion::common::Column| [WINDOW_START, WINDOW_END].contains(&column.name.as_str());
    let conjuncts = split_conjunction(&filter.predicate).into_iter().cloned();
    let (after, before) = conjuncts.partition(|conjunct| conjunct.column_refs().iter().any(is_bound));
    filtered(window.with_inputs(vec![filtered(input.clone(), before)?])?, after)
}

/// DataFusion plans `INTERSECT ALL` and `EXCEPT ALL` as semi and anti joins, which do not count duplicates.
fn keeps_duplicates(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_)))
}

/// Numbers each side's duplicates, so that the n-th of one side meets the n-th of the other.
fn pair_duplicates(join: Join) -> Result<LogicalPlan> {
    let numbered = |side: &Arc<LogicalPlan>, name: &str| {
        let columns: Vec<_> = side.schema().columns().into_iter().map(Expr::Column).collect();
        let number = row_number().partition_by(columns).build()?.alias(name);
        LogicalPlanBuilder::from(side.clone()).window([number])?.build().map(Arc::new)
    };
    let (left, right) = (numbered(&join.left, "#left")?, numbered(&join.right, "#right")?);
    let on = join.on.into_iter().chain([(ident("#left"), ident("#right"))]).collect();
    let paired = Join::try_new(left, right, on, None, join.join_type, JoinConstraint::On, join.null_equality, false)?;
    LogicalPlanBuilder::from(LogicalPlan::Join(paired))
        .project(join.schema.columns().into_iter().map(Expr::Column))?
        .build()
}

/// Puts a `LIMIT` right on its `ORDER BY`.
fn limit_onto_sort(limit: Limit) -> Result<LogicalPlan> {
    match &*limit.input {
        LogicalPlan::Projection(projection) if matches!(*projection.input, LogicalPlan::Sort(_)) => {
            let below = Arc::new(LogicalPlan::Limit(Limit { input: projection.input.clone(), ..limit.clone() }));
            Projection::try_new(projection.expr.clone(), below).map(LogicalPlan::Projection)
        }
        _ => Ok(LogicalPlan::Limit(limit)),
    }
}

fn sets_of(sets: &GroupingSet) -> Option<Vec<Vec<Expr>>> {
    let subset = |keys: &[Expr], bits: usize| {
        keys.iter().enumerate().filter(|(index, _)| bits >> index & 1 == 1).map(|(_, key)| key.clone()).collect()
    };
    let all: Vec<_> = match sets {
        GroupingSet::GroupingSets(sets) => sets.clone(),
        GroupingSet::Rollup(keys) => (0..=keys.len()).map(|length| keys[..length].to_vec()).collect(),
        GroupingSet::Cube(keys) if keys.len() < 16 => (0..1 << keys.len()).map(|bits| subset(keys, bits)).collect(),
        GroupingSet::Cube(_) => return None,
    };
    (all.len() <= MAX_GROUPING_SETS).then_some(all)
}

/// Grouping sets as a union of plain aggregates, each of which then closes and is kept as any other.
fn union_of_sets(aggregate: &Aggregate, sets: &GroupingSet) -> Result<LogicalPlan> {
    let sets =
        sets_of(sets).ok_or_else(|| Error::limit(format!("there are more than {MAX_GROUPING_SETS} grouping sets")))?;
    let (keys, schema) = (grouping_set_to_exprlist(&aggregate.group_expr)?, &aggregate.schema);
    let mut branches = Vec::new();
    for set in sets {
        let present: Vec<Expr> = keys.iter().filter(|key| set.contains(key)).map(|&key| key.clone()).collect();
        // An aggregate needs a key or a result.
        let results = aggregate.aggr_expr.iter().cloned().chain(aggregate.aggr_expr.is_empty().then(|| count(lit(1))));
        let grouped = Aggregate::try_new(aggregate.input.clone(), present.clone(), results.collect())?;
        let mut exprs = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            exprs.push(match present.iter().position(|other| other == *key) {
                Some(position) => column(&grouped.schema, position),
                None => lit(ScalarValue::try_new_null(schema.field(index).data_type())?),
            });
        }
        let absent = keys.iter().fold(0u64, |bits, key| bits << 1 | u64::from(!set.contains(key)));
        exprs.push(lit(ScalarValue::from(absent).cast_to(schema.field(keys.len()).data_type())?));
        exprs.extend((0..aggregate.aggr_expr.len()).map(|index| column(&grouped.schema, present.len() + index)));
        let exprs = exprs.into_iter().enumerate().map(|(index, expr)| expr.alias(format!("#{index}")));
        branches.push(Arc::new(LogicalPlanBuilder::from(LogicalPlan::Aggregate(grouped)).project(exprs)?.build()?));
    }
    let union = match branches.len() {
        1 => branches.remove(0),
        _ => Arc::new(LogicalPlan::Union(Union::try_new_with_loose_types(branches)?)),
    };
    let renamed = schema.iter().enumerate().map(|(index, (qualifier, field))| {
        column(union.schema(), index).alias_qualified(qualifier.cloned(), field.name())
    });
    Projection::try_new(renamed.collect(), union.clone()).map(LogicalPlan::Projection)
}
