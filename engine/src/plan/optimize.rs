//! The rules that a plan goes through. Only those of DataFusion's are used that also hold for an input without end.

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Filter, JoinType, LogicalPlan};
use datafusion::optimizer::*;

use super::Goal;
use super::compile::Compiler;
use super::conditions::is_over;
use super::logical::{Clause, Streaming};
use super::rewrite;
use crate::error::{Error, Result};

/// Counted with every use of a view or `WITH` query written out.
pub const MAX_PLAN_NODES: usize = 20_000;

pub fn too_large() -> Error {
    Error::limit(format!(
        "the query has more than {MAX_PLAN_NODES} parts once its views and WITH queries are written out"
    ))
    .with_hint("keep a part that is used many times as a materialized view")
}

pub fn optimize(plan: LogicalPlan, session: &SessionState, compiler: &Compiler, goal: Goal) -> Result<LogicalPlan> {
    let mut nodes = 0;
    plan.apply_with_subqueries(|_| {
        nodes += 1;
        if nodes > MAX_PLAN_NODES { Err(too_large().into()) } else { Ok(TreeNodeRecursion::Continue) }
    })?;
    let plan = rewrite::before_analysis(plan, compiler, goal)?;
    let plan = session.analyzer().execute_and_check(plan, &compiler.config, |_, _| {})?;
    let plan = rewrite::after_analysis(plan, compiler)?;
    let optimizer = Optimizer::with_rules(vec![
        Arc::new(rewrite_set_comparison::RewriteSetComparison::new()),
        Arc::new(optimize_unions::OptimizeUnions::new()),
        Arc::new(simplify_expressions::SimplifyExpressions::new()),
        Arc::new(replace_distinct_aggregate::ReplaceDistinctWithAggregate::new()),
        Arc::new(decorrelate_predicate_subquery::DecorrelatePredicateSubquery::new()),
        Arc::new(scalar_subquery_to_join::ScalarSubqueryToJoin::new()),
        Arc::new(decorrelate_lateral_join::DecorrelateLateralJoin::new()),
        Arc::new(ExtractKeys),
        Arc::new(eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(PushDownFilter),
        Arc::new(FilterIntoTimeJoin),
    ]);
    Ok(optimizer.optimize(plan, &Surroundings { session, compiler }, |_, _| {})?)
}

/// The session's functions, with this statement's time.
struct Surroundings<'a> {
    session: &'a SessionState,
    compiler: &'a Compiler,
}

impl OptimizerConfig for Surroundings<'_> {
    fn query_execution_start_time(&self) -> Option<chrono::DateTime<chrono::Utc>> {
        self.compiler.props.query_execution_start_time
    }

    fn alias_generator(&self) -> &Arc<AliasGenerator> {
        &self.compiler.props.alias_generator
    }

    fn options(&self) -> Arc<ConfigOptions> {
        self.compiler.config.clone()
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(self.session)
    }
}

/// DataFusion's rule, which would also add `a = b` to keys whose NULLs match, as those of `IS NOT DISTINCT FROM` do.
#[derive(Debug)]
struct ExtractKeys;

impl OptimizerRule for ExtractKeys {
    fn name(&self) -> &str {
        "extract_equijoin_predicate"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> datafusion::common::Result<Transformed<LogicalPlan>> {
        match &plan {
            LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull => Ok(Transformed::no(plan)),
            _ => extract_equijoin_predicate::ExtractEquijoinPredicate::new().rewrite(plan, config),
        }
    }
}

/// DataFusion's rule, which would also move a condition without columns, such as `false`, beneath an aggregate that
/// always has one row, and beneath a streaming clause.
#[derive(Debug)]
struct PushDownFilter;

impl OptimizerRule for PushDownFilter {
    fn name(&self) -> &str {
        "push_down_filter"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> datafusion::common::Result<Transformed<LogicalPlan>> {
        match conditions_over(&plan).1 {
            LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => Ok(Transformed::no(plan)),
            LogicalPlan::Extension(_) => Ok(Transformed::no(plan)),
            _ => push_down_filter::PushDownFilter::new().rewrite(plan, config),
        }
    }
}

/// Filters a side of `JOIN WITHIN` or `ASOF` before the join, where the answer stays the same.
#[derive(Debug)]
struct FilterIntoTimeJoin;

impl OptimizerRule for FilterIntoTimeJoin {
    fn name(&self) -> &str {
        "filter_into_time_join"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> datafusion::common::Result<Transformed<LogicalPlan>> {
        let (mut above, beneath) = conditions_over(&plan);
        let Some(join) = Streaming::of(beneath) else { return Ok(Transformed::no(plan)) };
        let allowed = match *join.clause {
            Clause::Within { kind: JoinType::Inner, .. } => [true, true],
            Clause::Within { kind: JoinType::Left, .. } | Clause::Asof { .. } => [true, false],
            Clause::Within { kind: JoinType::Right, .. } => [false, true],
            _ => return Ok(Transformed::no(plan)),
        };
        let (before, mut inputs) = (above.len(), Vec::new());
        for (input, allowed) in join.inputs.iter().zip(allowed) {
            let moves = |conjunct: &mut Expr| allowed && !conjunct.is_volatile() && is_over(conjunct, input.schema());
            inputs.push(filtered(input.clone(), above.extract_if(.., moves).collect())?);
        }
        if above.len() == before {
            return Ok(Transformed::no(plan));
        }
        filtered(join.with_inputs(inputs)?, above).map(Transformed::yes)
    }
}

pub fn filtered(input: LogicalPlan, conjuncts: Vec<Expr>) -> datafusion::common::Result<LogicalPlan> {
    match conjunction(conjuncts) {
        Some(predicate) => Filter::try_new(predicate, Arc::new(input)).map(LogicalPlan::Filter),
        None => Ok(input),
    }
}

/// The conditions of the filters at the top of `plan`, innermost first, and what lies beneath them.
pub fn conditions_over(plan: &LogicalPlan) -> (Vec<Expr>, &LogicalPlan) {
    let LogicalPlan::Filter(filter) = plan else { return (Vec::new(), plan) };
    let (mut conditions, beneath) = conditions_over(&filter.input);
    conditions.extend(split_conjunction(&filter.predicate).into_iter().cloned());
    (conditions, beneath)
}
