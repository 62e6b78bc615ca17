//! Plans the markers in `FROM` as streaming nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::datatypes::Field;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, JoinType, LogicalPlan, Operator, lit};
use datafusion::sql::sqlparser::ast::{self, Spanned, TableFactor};
use tailrace_sql::{JoinKind, JoinOn, Span, marker};

use super::hidden::Shown;
use super::names::normalized;
use super::using::{Merging, Pairs, untagged};
use crate::error::Error;
use crate::plan::compile::Compiler;
use crate::plan::conditions::is_over;
use crate::plan::derive::shape;
use crate::plan::keys;
use crate::plan::logical::{Clause, Streaming, WINDOW_END, WINDOW_START};
use crate::plan::subqueries::join_lateral;
use crate::plan::time_columns::{checked_time, event_time};

/// Errors stay DataFusion's until they have left `SqlToRel`, which keeps what it knows of a wrong name.
pub type Result<T> = datafusion::common::Result<T>;

pub struct ClausePlanner {
    pub clauses: Vec<tailrace_sql::Clause>,
    pub shown: Vec<Shown>,
    pub merging: Vec<Merging>,
    pub compiler: Compiler,
    pub operators: tailrace_udfs::Registry,
    /// The next relation is one that has just been handed back to DataFusion.
    pub handed_back: AtomicBool,
}

impl std::fmt::Debug for ClausePlanner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ClausePlanner")
    }
}

impl RelationPlanner for ClausePlanner {
    fn plan_relation(&self, factor: TableFactor, sql: &mut dyn RelationPlannerContext) -> Result<RelationPlanning> {
        let Some((index, operands)) = marker::unwrap(&factor) else {
            return self.plain_relation(factor, sql);
        };
        // A clause looks for the event time of its input, which `LATERAL` keeps only once it is no longer a join.
        let unjoined = |plan| match plan {
            LogicalPlan::Subquery(_) => untagged(plan).map(Transformed::yes),
            _ => join_lateral(plan, &self.compiler.props.alias_generator).map(Transformed::yes),
        };
        let input = |operand: &TableFactor| Ok(sql.plan(operand.clone())?.transform_up(unjoined)?.data);
        let mut inputs = operands.into_iter().map(input).collect::<Result<Vec<_>>>()?;
        let plan = match self.clauses.get(index) {
            Some(clause) => self.clause(clause, index, inputs, sql).map_err(|error| placed(error, clause.span()))?,
            None if let Some(number) = index.checked_sub(self.clauses.len() + self.shown.len()) => {
                self.merging[number].plan(index, inputs.remove(0), inputs.remove(0))?
            }
            None => self.shown[index - self.clauses.len()].add_to(inputs.remove(0))?,
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

/// Points an error at `span`, unless it is about a name, which is found more exactly later.
pub fn placed(error: datafusion::common::DataFusionError, span: Span) -> datafusion::common::DataFusionError {
    match error.find_root() {
        datafusion::common::DataFusionError::SchemaError(..) => error,
        _ => Error::from(error).at(span).into(),
    }
}

/// A time that the user named.
pub fn named_time(time: &ast::Expr, schema: &DFSchema, sql: &mut dyn RelationPlannerContext) -> Result<Expr> {
    let expr = sql.sql_to_expr(time.clone(), schema)?;
    Ok(checked_time(expr, schema).map_err(|error| error.at(time.span()))?)
}

impl ClausePlanner {
    /// Plans a relation as DataFusion does, but forgets its keys.
    fn plain_relation(&self, factor: TableFactor, sql: &mut dyn RelationPlannerContext) -> Result<RelationPlanning> {
        let is_simple = matches!(factor, TableFactor::Table { .. } | TableFactor::Derived { lateral: false, .. });
        if !is_simple || self.handed_back.fetch_not(Ordering::Relaxed) {
            return Ok(RelationPlanning::Original(Box::new(factor)));
        }
        let plan = keys::forget(sql.plan(factor)?)?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }

    fn clause(
        &self,
        clause: &tailrace_sql::Clause,
        marker: usize,
        inputs: Vec<LogicalPlan>,
        sql: &mut dyn RelationPlannerContext,
    ) -> Result<LogicalPlan> {
        use tailrace_sql::Clause as Written;
        match clause {
            Written::Window { kind, on, grace, span } => {
                let input = &inputs[0];
                let time = match on {
                    Some(on) => named_time(on, input.schema(), sql)?,
                    None => event_time(input, &shape(input)?, "choose one with WINDOW ... ON column")?,
                };
                let data_type = time.get_type(input.schema())?;
                let bound = |name| (None, Arc::new(Field::new(name, data_type.clone(), true)));
                let window = Arc::new(Clause::Window { kind: kind.clone(), grace: (*grace).into() });
                let bounds = vec![bound(WINDOW_START), bound(WINDOW_END)];
                Ok(Streaming::new(window, *span, inputs, vec![time], bounds)?.into())
            }
            Written::Call { .. } => self.call(clause, inputs, sql),
            Written::Within { kind, before, after, grace, constraint, span } => {
                let kind = match kind {
                    JoinKind::Inner => JoinType::Inner,
                    JoinKind::Left => JoinType::Left,
                    JoinKind::Right => JoinType::Right,
                    JoinKind::Full => JoinType::Full,
                };
                let mut exprs = event_times(&inputs)?;
                let (condition, pairs) = condition(constraint, &inputs, sql)?;
                exprs.push(condition);
                let within =
                    Clause::Within { kind, before: (*before).into(), after: (*after).into(), grace: (*grace).into() };
                merged(Streaming::new(Arc::new(within), *span, inputs, exprs, Vec::new())?, pairs, kind, marker)
            }
            Written::Asof { left_outer, constraint, span } => {
                let kind = if *left_outer { JoinType::Left } else { JoinType::Inner };
                let (condition, pairs) = condition(constraint, &inputs, sql)?;
                let mut conjuncts = split_conjunction_owned(condition);
                if let (Some(_), Some(Expr::BinaryExpr(last))) = (&pairs, conjuncts.last_mut()) {
                    last.op = Operator::GtEq;
                }
                let (exprs, strict) = asof_exprs(conjuncts, &inputs)?;
                let asof = Streaming::new(Arc::new(Clause::Asof { kind, strict }), *span, inputs, exprs, Vec::new())?;
                merged(asof, pairs, kind, marker)
            }
        }
    }
}

fn event_times(inputs: &[LogicalPlan]) -> Result<Vec<Expr>> {
    let hint = "declare it with a WATERMARK, or join a subquery that selects only one";
    inputs.iter().map(|input| Ok(event_time(input, &shape(input)?, hint)?)).collect()
}

/// The condition of a join, and the columns that it merges.
fn condition(
    constraint: &JoinOn,
    inputs: &[LogicalPlan],
    sql: &mut dyn RelationPlannerContext,
) -> Result<(Expr, Option<Pairs>)> {
    match constraint {
        JoinOn::On(condition) => {
            let schema = inputs[0].schema().join(inputs[1].schema())?;
            let expr = sql.sql_to_expr(condition.clone(), &schema)?;
            if !matches!(expr.get_type(&schema)?, arrow::datatypes::DataType::Boolean) {
                return Err(Error::sql("a join's condition must be true or false").at(condition.span()).into());
            }
            Ok((expr, None))
        }
        JoinOn::Using(names) => {
            let pairs = Pairs::find(names.iter().map(normalized).collect(), &inputs[0], &inputs[1])?;
            let equal = conjunction(pairs.columns.iter().cloned().map(|(left, right)| left.eq(right)));
            Ok((equal.unwrap_or(lit(true)), Some(pairs)))
        }
    }
}

fn merged(join: Streaming, pairs: Option<Pairs>, kind: JoinType, marker: usize) -> Result<LogicalPlan> {
    match pairs {
        Some(pairs) => pairs.merge(join.into(), kind, marker),
        None => Ok(join.into()),
    }
}

/// The expressions of an `ASOF` join, and whether its comparison is strict.
fn asof_exprs(conjuncts: Vec<Expr>, inputs: &[LogicalPlan]) -> Result<(Vec<Expr>, bool)> {
    let (left_schema, right_schema) = (inputs[0].schema(), inputs[1].schema());
    let wrong = || {
        Error::sql("an ASOF join's condition is equalities between its sides, and one comparison of their times")
            .with_hint("write ON a.key = b.key AND a.ts >= b.ts, and filter the right side in a subquery")
    };
    let (mut equalities, mut comparison) = (Vec::new(), None);
    for conjunct in conjuncts {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = conjunct else { return Err(wrong().into()) };
        let (left, op, right) = match (is_over(&left, left_schema), is_over(&right, right_schema)) {
            (true, true) => (*left, Some(op), *right),
            _ if is_over(&left, right_schema) && is_over(&right, left_schema) => (*right, op.swap(), *left),
            _ => return Err(wrong().into()),
        };
        match op {
            Some(Operator::Eq) => equalities.push(left.eq(right)),
            Some(Operator::Gt | Operator::GtEq) if comparison.is_none() => {
                comparison = Some((left, right, op == Some(Operator::Gt)));
            }
            _ => return Err(wrong().into()),
        }
    }
    let (left, right, strict) = comparison.ok_or_else(wrong)?;
    let (left, right) = (checked_time(left, left_schema)?, checked_time(right, right_schema)?);
    Ok((vec![left, right, conjunction(equalities).unwrap_or(lit(true))], strict))
}
