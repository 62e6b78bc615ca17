//! Runs a correlated subquery for many outer rows at once, by carrying their values through it as further keys.

use std::sync::Arc;

use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::*;

use super::outer::outer_columns;
use crate::error::Error;
use crate::plan::optimize::filtered;
use crate::plan::time_columns::{column, columns_of};

/// The outer values for which a subquery is wanted.
pub struct Domain {
    rows: LogicalPlan,
    /// Each outer column, and what it is called inside.
    columns: Vec<(Column, String)>,
}

/// `exprs` under the names of `schema`.
pub fn as_named(exprs: impl IntoIterator<Item = Expr>, schema: &DFSchema) -> Vec<Expr> {
    let named = exprs.into_iter().zip(schema.iter());
    named.map(|(expr, (qualifier, field))| expr.unalias().alias_qualified(qualifier.cloned(), field.name())).collect()
}

/// Conditions that these are pairwise equal, or both NULL.
pub fn all_same(left: impl IntoIterator<Item = Expr>, right: Vec<Expr>) -> impl Iterator<Item = Expr> {
    left.into_iter().zip(right).map(|(left, right)| binary_expr(left, Operator::IsNotDistinctFrom, right))
}

pub fn projected(input: LogicalPlan, exprs: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    Projection::try_new(exprs.into_iter().collect(), Arc::new(input)).map(LogicalPlan::Projection)
}

fn refused(what: &str) -> datafusion::common::DataFusionError {
    let error = Error::sql(format!("a subquery cannot use a column of the outer query in or beneath {what}"));
    error.with_hint("move the condition on that column above it").into()
}

impl Domain {
    /// Every row of `outer`, whole.
    pub fn of_rows(outer: &LogicalPlan, aliases: &AliasGenerator) -> Result<Self> {
        Self::of(outer, &outer.schema().columns(), aliases)
    }

    /// The distinct values of these columns.
    pub fn of_values(outer: &LogicalPlan, columns: &[Column], aliases: &AliasGenerator) -> Result<Self> {
        let Self { rows, columns } = Self::of(outer, columns, aliases)?;
        Ok(Self { rows: LogicalPlan::Distinct(Distinct::All(Arc::new(rows))), columns })
    }

    fn of(outer: &LogicalPlan, columns: &[Column], aliases: &AliasGenerator) -> Result<Self> {
        let columns: Vec<_> = columns.iter().map(|column| (column.clone(), aliases.next("#outer"))).collect();
        let renamed = columns.iter().map(|(column, name)| Expr::Column(column.clone()).alias(name));
        Ok(Self { rows: projected(outer.clone(), renamed)?, columns })
    }

    /// The outer values, in what [`run`](Self::run) gave.
    pub fn keys(&self, plan: &LogicalPlan) -> Result<Vec<Expr>> {
        let key = |name| Ok(Expr::Column(plan.schema().qualified_field_with_unqualified_name(name)?.into()));
        self.columns.iter().map(|(_, name)| key(name)).collect()
    }

    fn as_keys(&self, exprs: impl IntoIterator<Item = Expr>) -> impl Iterator<Item = Expr> {
        exprs.into_iter().zip(&self.columns).map(|(expr, (_, name))| expr.alias(name))
    }

    fn is_used_in(&self, plan: &LogicalPlan) -> bool {
        outer_columns(plan).iter().any(|used| self.columns.iter().any(|(column, _)| column == used))
    }

    /// `expr` with these `keys` in place of the outer columns.
    fn bound(&self, expr: &Expr, keys: &[Expr]) -> Result<Expr> {
        let bound = expr.clone().transform_up(|part| {
            let Expr::OuterReferenceColumn(_, used) = &part else { return Ok(Transformed::no(part)) };
            Ok(match self.columns.iter().position(|(column, _)| column == used) {
                Some(key) => Transformed::yes(keys[key].clone()),
                None => Transformed::no(part),
            })
        });
        Ok(bound?.data)
    }

    fn all_bound(&self, exprs: &[Expr], keys: &[Expr]) -> Result<Vec<Expr>> {
        exprs.iter().map(|expr| self.bound(expr, keys)).collect()
    }

    fn run_with_keys(&self, plan: &LogicalPlan) -> Result<(LogicalPlan, Vec<Expr>)> {
        let plan = self.run(plan)?;
        let keys = self.keys(&plan)?;
        Ok((plan, keys))
    }

    /// The rows of `plan` for each of the outer values, under its own names and with those values beside them.
    pub fn run(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        match plan {
            LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => Ok(self.rows.clone()),
            _ if !self.is_used_in(plan) && !super::is_row_by_row(plan) => {
                LogicalPlanBuilder::from(plan.clone()).cross_join(self.rows.clone())?.build()
            }
            LogicalPlan::Projection(projection) => {
                let (input, keys) = self.run_with_keys(&projection.input)?;
                let exprs = as_named(self.all_bound(&projection.expr, &keys)?, &projection.schema);
                projected(input, exprs.into_iter().chain(keys))
            }
            LogicalPlan::Filter(filter) => {
                let (input, keys) = self.run_with_keys(&filter.input)?;
                filtered(input, vec![self.bound(&filter.predicate, &keys)?])
            }
            LogicalPlan::SubqueryAlias(alias) => builder::subquery_alias(self.run(&alias.input)?, alias.alias.clone()),
            LogicalPlan::Distinct(Distinct::All(input)) => {
                LogicalPlanBuilder::from(self.run(input)?).distinct()?.build()
            }
            LogicalPlan::Unnest(unnest) => LogicalPlanBuilder::from(self.run(&unnest.input)?)
                .unnest_columns_with_options(unnest.exec_columns.clone(), unnest.options.clone())?
                .build(),
            // An order shows only under a limit.
            LogicalPlan::Sort(sort) => self.run(&sort.input),
            LogicalPlan::Limit(limit) => self.limit(limit),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Window(window) => self.window(window),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Union(union) => self.union(union),
            LogicalPlan::Values(values) => self.values(values),
            LogicalPlan::Distinct(_) => Err(refused("DISTINCT ON")),
            LogicalPlan::Extension(clause) => Err(refused(clause.node.name())),
            _ => Err(refused("WITH RECURSIVE")),
        }
    }

    fn limit(&self, limit: &Limit) -> Result<LogicalPlan> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(refused("a LIMIT that is not a number"));
        };
        let (input, keys) = self.run_with_keys(&limit.input)?;
        let order = if let LogicalPlan::Sort(sort) = &*limit.input { &sort.expr[..] } else { &[] };
        let order =
            order.iter().map(|key| Ok(key.with_expr(self.bound(&key.expr, &keys)?))).collect::<Result<Vec<_>>>()?;
        let (columns, number) = (columns_of(input.schema()), row_number().partition_by(keys));
        let number = if order.is_empty() { number } else { number.order_by(order) }.build()?;
        let numbered = LogicalPlanBuilder::from(input).window([number.alias("#row")])?.build()?;
        let last = fetch.map(|fetch| ident("#row").lt_eq(lit(skip.saturating_add(fetch) as u64)));
        let first = (skip > 0).then(|| ident("#row").gt(lit(skip as u64)));
        projected(filtered(numbered, last.into_iter().chain(first).collect())?, columns)
    }

    fn aggregate(&self, aggregate: &Aggregate) -> Result<LogicalPlan> {
        if matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)]) {
            return Err(refused("grouping sets"));
        }
        let (input, keys) = self.run_with_keys(&aggregate.input)?;
        let results = self.all_bound(&aggregate.aggr_expr, &keys)?.into_iter().enumerate();
        let results = results.map(|(index, result)| result.unalias().alias(format!("#result {index}"))).collect();
        let groups = [keys.clone(), self.all_bound(&aggregate.group_expr, &keys)?].concat();
        let grouped = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), groups, results)?);
        let own: Vec<_> = columns_of(grouped.schema()).skip(keys.len()).collect();
        if !aggregate.group_expr.is_empty() {
            return projected(grouped, as_named(own, &aggregate.schema).into_iter().chain(keys));
        }
        // Without keys of its own, it has a row also for the outer values that no row matches.
        let or_empty = |(index, result): (usize, Expr)| {
            let Expr::AggregateFunction(call) = aggregate.aggr_expr[index].clone().unalias() else { return Ok(result) };
            let empty = call.func.default_value(aggregate.schema.field(index).data_type())?;
            Ok(if empty.is_null() { result } else { coalesce(vec![result, lit(empty)]) })
        };
        let own = own.into_iter().enumerate().map(or_empty).collect::<Result<Vec<_>>>()?;
        let ((grouped, matched), keys) = (self.with_other_keys(grouped)?, self.keys(&self.rows)?);
        let all = LogicalPlanBuilder::from(self.rows.clone()).join_on(
            grouped,
            JoinType::Left,
            all_same(keys.clone(), matched),
        )?;
        projected(all.build()?, as_named(own, &aggregate.schema).into_iter().chain(keys))
    }

    /// Renames the keys, so that `plan` can be joined with another that has them.
    fn with_other_keys(&self, plan: LogicalPlan) -> Result<(LogicalPlan, Vec<Expr>)> {
        let (keys, names) = (self.keys(&plan)?, self.columns.iter().map(|(_, name)| format!("{name} again")));
        let own = columns_of(plan.schema()).filter(|own| !keys.contains(own));
        let renamed = keys.iter().zip(names.clone()).map(|(key, name)| key.clone().alias(name));
        Ok((projected(plan, own.chain(renamed))?, names.map(ident).collect()))
    }

    fn window(&self, window: &Window) -> Result<LogicalPlan> {
        let (input, keys) = self.run_with_keys(&window.input)?;
        let names = &window.schema.fields()[window.input.schema().fields().len()..];
        let partitioned = self.all_bound(&window.window_expr, &keys)?.into_iter().zip(names).map(|(call, field)| {
            let mut call = call.unalias();
            if let Expr::WindowFunction(function) = &mut call {
                function.params.partition_by.extend(keys.iter().cloned());
            }
            call.alias(field.name())
        });
        Window::try_new(partitioned.collect(), Arc::new(input)).map(LogicalPlan::Window)
    }

    fn join(&self, join: &Join) -> Result<LogicalPlan> {
        use JoinType::*;
        let with = |left: LogicalPlan, right: LogicalPlan, keys: &[Expr], same: Vec<Expr>| {
            let written =
                join.filter.iter().map(|condition| self.bound(condition, keys)).collect::<Result<Vec<_>>>()?;
            let (left, right, condition) = (Arc::new(left), Arc::new(right), conjunction([same, written].concat()));
            let Join { on, join_type, null_equality, .. } = join.clone();
            Join::try_new(left, right, on, condition, join_type, JoinConstraint::On, null_equality, false)
                .map(LogicalPlan::Join)
        };
        if matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark) && !self.is_used_in(&join.right) {
            let (left, keys) = self.run_with_keys(&join.left)?;
            return with(left, join.right.as_ref().clone(), &keys, Vec::new());
        }
        let (left, left_keys) = self.run_with_keys(&join.left)?;
        let (right, right_keys) = self.with_other_keys(self.run(&join.right)?)?;
        let joined = with(left, right, &left_keys, all_same(left_keys.clone(), right_keys.clone()).collect())?;
        let keys = left_keys.into_iter().zip(right_keys).map(|(left, right)| match join.join_type {
            Right | RightSemi | RightAnti | RightMark => right,
            Full => coalesce(vec![left, right]),
            _ => left,
        });
        projected(joined, columns_of(&join.schema).chain(self.as_keys(keys)))
    }

    fn union(&self, union: &Union) -> Result<LogicalPlan> {
        let branch = |input: &Arc<LogicalPlan>| {
            let (rows, keys) = self.run_with_keys(input)?;
            projected(rows, columns_of(input.schema()).chain(keys))
        };
        self.one_after_another(union.inputs.iter().map(branch).collect::<Result<_>>()?, &union.schema)
    }

    fn values(&self, values: &Values) -> Result<LogicalPlan> {
        let keys = self.keys(&self.rows)?;
        let row = |row: &Vec<Expr>| {
            projected(
                self.rows.clone(),
                as_named(self.all_bound(row, &keys)?, &values.schema).into_iter().chain(keys.clone()),
            )
        };
        self.one_after_another(values.values.iter().map(row).collect::<Result<_>>()?, &values.schema)
    }

    /// Each of `branches` has the columns of `schema`, and then the keys.
    fn one_after_another(&self, mut branches: Vec<LogicalPlan>, schema: &DFSchema) -> Result<LogicalPlan> {
        let all = match branches.len() {
            1 => branches.remove(0),
            _ => LogicalPlan::Union(Union::try_new_with_loose_types(branches.into_iter().map(Arc::new).collect())?),
        };
        let keys = (schema.fields().len()..all.schema().fields().len()).map(|index| column(all.schema(), index));
        let exprs: Vec<_> = as_named(columns_of(all.schema()), schema).into_iter().chain(self.as_keys(keys)).collect();
        projected(all, exprs)
    }
}
