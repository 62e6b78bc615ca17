//! Joins with `USING` or `NATURAL`, whose bare column is the value of whichever side has a row.
//!
//! DataFusion lets the bare name, and `*`, mean one side's column whatever the kind of join. Here the join gets a
//! further column for it, placed and named so that DataFusion chooses that one. `a.k` and `b.k` keep their meaning.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, JoinConstraint, NullEquality, TableReference};
use datafusion::execution::SessionState;
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::sql::sqlparser::ast::{self, JoinOperator, TableFactor, TableWithJoins, VisitorMut};
use tailrace_sql::marker;

use super::clauses::Result;
use super::names::normalized;
use super::scope::each_own;
use crate::error::Error;

/// Begins the qualifier of a merged column. Of the columns that share a name, `*` shows the one that sorts first.
const MERGED: &str = "!using";

#[derive(Debug)]
pub struct Merging {
    kind: JoinType,
    /// `None` for `NATURAL`.
    names: Option<Vec<String>>,
}

impl Merging {
    fn of(join: &ast::Join) -> Option<Self> {
        let (kind, constraint) = match &join.join_operator {
            JoinOperator::Join(on) | JoinOperator::Inner(on) => (JoinType::Inner, on),
            JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (JoinType::Left, on),
            JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (JoinType::Right, on),
            JoinOperator::FullOuter(on) => (JoinType::Full, on),
            _ => return None,
        };
        let name =
            |name: &ast::ObjectName| if let [only] = &name.0[..] { only.as_ident().map(normalized) } else { None };
        let names = match constraint {
            ast::JoinConstraint::Using(names) => Some(names.iter().map(name).collect::<Option<_>>()?),
            ast::JoinConstraint::Natural => None,
            _ => return None,
        };
        let is_lateral =
            matches!(join.relation, TableFactor::Derived { lateral: true, .. } | TableFactor::UNNEST { .. });
        (!is_lateral).then_some(Self { kind, names })
    }

    /// `number` tells its merged columns from those of other joins.
    pub fn plan(&self, number: usize, left: LogicalPlan, right: LogicalPlan) -> Result<LogicalPlan> {
        let mut names = self.names.clone().unwrap_or_else(|| {
            let named = right.schema().fields().iter().map(|field| field.name().clone());
            named.filter(|name| left.schema().has_column_with_unqualified_name(name)).collect()
        });
        names.sort();
        names.dedup();
        let pair = |name: &String| Ok((normalize_col(ident(name), &left)?, normalize_col(ident(name), &right)?));
        let pairs = names.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let (mut on, mut shown, mut merged) = (pairs.clone(), Vec::new(), Vec::new());
        for column in left.schema().columns().into_iter().chain(right.schema().columns()) {
            let Some(at) = names.iter().position(|name| *name == column.name) else {
                shown.push(Expr::Column(column));
                continue;
            };
            let mut sharing = Vec::new();
            if !merged.contains(&at) {
                let (left, right) = pairs[at].clone();
                let value = match self.kind {
                    JoinType::Right => right,
                    JoinType::Full => coalesce(vec![left, right]),
                    _ => left,
                };
                let own = Column::new(Some(TableReference::bare(format!("{MERGED}{number}"))), &column.name);
                shown.push(value.alias_qualified(own.relation.clone(), &own.name));
                sharing.push(own);
                merged.push(at);
            }
            if !column.relation.as_ref().is_some_and(|relation| relation.table().starts_with(MERGED)) {
                shown.push(Expr::Column(column.clone()));
                sharing.push(column);
            }
            // A bare name may stand for several columns only if one join's keys name them all. See `untagged`.
            on.extend(sharing.into_iter().map(|column| (Expr::Column(column.clone()), Expr::Column(column))));
        }
        let (left, right, nulls) = (Arc::new(left), Arc::new(right), NullEquality::NullEqualsNothing);
        let join = Join::try_new(left, right, on, None, self.kind, JoinConstraint::Using, nulls, false)?;
        LogicalPlanBuilder::from(LogicalPlan::Join(join)).project(shown)?.build()
    }
}

/// Once all names are resolved, takes away the keys that only said which columns share a name.
pub fn untagged(plan: LogicalPlan) -> Result<LogicalPlan> {
    let untag = |plan: LogicalPlan| match plan {
        LogicalPlan::Join(mut join) if join.join_constraint == JoinConstraint::Using => {
            join.on.retain(|(left, right)| left != right);
            Ok(Transformed::yes(LogicalPlan::Join(join)))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up_with_subqueries(untag)?.data)
}

/// Puts markers, numbered from `first`, in the place of such joins.
pub struct Marker<'a> {
    pub session: &'a SessionState,
    pub first: usize,
    pub joins: Vec<Merging>,
}

impl Marker<'_> {
    /// Notes the names that the marked joins of `item` merge.
    fn merged_in(&self, item: &TableWithJoins, numbers: &mut HashMap<String, usize>) {
        for factor in [&item.relation].into_iter().chain(item.joins.iter().map(|join| &join.relation)) {
            if let TableFactor::NestedJoin { table_with_joins, alias: None } = factor {
                self.merged_in(table_with_joins, numbers);
            }
            if let Some(number) = marker::unwrap(factor).and_then(|(index, _)| index.checked_sub(self.first)) {
                numbers.extend(self.joins[number].names.iter().flatten().map(|name| (name.clone(), number)));
            }
        }
    }

    fn mark(&mut self, item: &mut TableWithJoins) {
        for join in std::mem::take(&mut item.joins) {
            let Some(merging) = Merging::of(&join) else {
                item.joins.push(join);
                continue;
            };
            let before = TableWithJoins { relation: item.relation.clone(), joins: std::mem::take(&mut item.joins) };
            let left = TableFactor::NestedJoin { table_with_joins: Box::new(before), alias: None };
            item.relation = marker::wrap(self.first + self.joins.len(), vec![left, join.relation]);
            self.joins.push(merging);
        }
    }
}

impl VisitorMut for Marker<'_> {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        let mut numbers = HashMap::new();
        for item in &mut select.from {
            self.mark(item);
            self.merged_in(item, &mut numbers);
        }
        // In `WHERE`, DataFusion finds the bare name of a merged column ambiguous.
        each_own(self.session, &mut select.selection, |expr, _| {
            if let ast::Expr::Identifier(name) = &*expr
                && let Some(number) = numbers.get(&normalized(name))
            {
                let qualifier = ast::Ident::with_quote_and_span('"', name.span, format!("{MERGED}{number}"));
                *expr = ast::Expr::CompoundIdentifier(vec![qualifier, name.clone()]);
            }
        });
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            self.mark(table_with_joins);
        }
        ControlFlow::Continue(())
    }
}
