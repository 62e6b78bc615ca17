//! Finds the joins that merge columns in a syntax tree, and qualifies the bare names that DataFusion would find
//! ambiguous: those in `WHERE`, and in the rest of `FROM`.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::logical_expr::JoinType;
use datafusion::sql::sqlparser::ast::{
    self, JoinConstraint, JoinOperator, TableFactor, TableWithJoins, VisitMut, VisitorMut,
};
use tailrace_sql::{Clause, JoinOn, Query, marker};

use super::{MERGED, Merging};
use crate::error::{Error, Result};
use crate::plan::bind::names::normalized;
use crate::plan::bind::scope::each_own;
use crate::plan::bind::visit;

/// The marker of the join that has last merged each name.
type Merged = HashMap<String, usize>;

/// Puts markers, numbered from `first`, in the place of the ordinary joins that merge columns.
pub fn mark(query: &mut Query, session: &SessionState, first: usize) -> Result<Vec<Merging>> {
    let merged_by = |clause: &Clause| match clause {
        Clause::Within { constraint: JoinOn::Using(names), .. }
        | Clause::Asof { constraint: JoinOn::Using(names), .. } => names.iter().map(normalized).collect(),
        _ => Vec::new(),
    };
    let names = query.clauses.iter().map(merged_by).enumerate().collect();
    let mut marker = Marker { session, first, joins: Vec::new(), names, beneath: HashMap::new() };
    visit(query, &mut marker)?;
    for (index, clause) in query.clauses.iter_mut().enumerate() {
        if let Some(merged) = marker.beneath.get(&index) {
            clause.exprs_mut().for_each(|expr| marker.qualify(expr, merged));
        }
    }
    Ok(marker.joins)
}

fn kind_and_constraint(join: &mut JoinOperator) -> Option<(JoinType, &mut JoinConstraint)> {
    Some(match join {
        JoinOperator::Join(on) | JoinOperator::Inner(on) => (JoinType::Inner, on),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (JoinType::Left, on),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (JoinType::Right, on),
        JoinOperator::FullOuter(on) => (JoinType::Full, on),
        _ => return None,
    })
}

fn merging(join: &mut ast::Join) -> Option<Merging> {
    let (kind, constraint) = kind_and_constraint(&mut join.join_operator)?;
    let name = |name: &ast::ObjectName| if let [only] = &name.0[..] { only.as_ident().map(normalized) } else { None };
    let names = match constraint {
        JoinConstraint::Using(names) => Some(names.iter().map(name).collect::<Option<_>>()?),
        JoinConstraint::Natural => None,
        _ => return None,
    };
    let is_lateral = matches!(join.relation, TableFactor::Derived { lateral: true, .. } | TableFactor::UNNEST { .. });
    (!is_lateral).then_some(Merging { kind, names })
}

struct Marker<'a> {
    session: &'a SessionState,
    first: usize,
    joins: Vec<Merging>,
    /// By marker: the names that it merges, and those that its operands have merged.
    names: HashMap<usize, Vec<String>>,
    beneath: HashMap<usize, Merged>,
}

impl Marker<'_> {
    fn mark(&mut self, item: &mut TableWithJoins) {
        for mut join in std::mem::take(&mut item.joins) {
            let Some(merging) = merging(&mut join) else {
                item.joins.push(join);
                continue;
            };
            let before = TableWithJoins { relation: item.relation.clone(), joins: std::mem::take(&mut item.joins) };
            let left = TableFactor::NestedJoin { table_with_joins: Box::new(before), alias: None };
            let index = self.first + self.joins.len();
            item.relation = marker::wrap(index, vec![left, join.relation]);
            self.names.insert(index, merging.names.clone().unwrap_or_default());
            self.joins.push(merging);
        }
    }

    fn qualify(&self, part: &mut impl VisitMut, merged: &Merged) {
        each_own(self.session, part, |expr, _| {
            if let ast::Expr::Identifier(name) = &*expr
                && let Some(index) = merged.get(&normalized(name))
            {
                let qualifier = ast::Ident::with_quote_and_span('"', name.span, format!("{MERGED}{index}"));
                *expr = ast::Expr::CompoundIdentifier(vec![qualifier, name.clone()]);
            }
        });
    }

    fn merged_in_factor(&mut self, factor: &mut TableFactor) -> Merged {
        let index = marker::unwrap(factor).map(|(index, _)| index);
        let TableFactor::NestedJoin { table_with_joins, alias: None } = factor else { return Merged::new() };
        let mut merged = self.merged_in(table_with_joins);
        if let Some(index) = index {
            self.beneath.insert(index, merged.clone());
            merged.extend(self.names.get(&index).into_iter().flatten().map(|name| (name.clone(), index)));
        }
        merged
    }

    /// Also qualifies them in the conditions of its later joins.
    fn merged_in(&mut self, item: &mut TableWithJoins) -> Merged {
        let mut merged = self.merged_in_factor(&mut item.relation);
        for join in &mut item.joins {
            merged.extend(self.merged_in_factor(&mut join.relation));
            if let Some((_, JoinConstraint::On(condition))) = kind_and_constraint(&mut join.join_operator) {
                self.qualify(condition, &merged);
            }
        }
        merged
    }
}

impl VisitorMut for Marker<'_> {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        let mut merged = Merged::new();
        for item in &mut select.from {
            self.mark(item);
            merged.extend(self.merged_in(item));
        }
        self.qualify(&mut select.selection, &merged);
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            self.mark(table_with_joins);
        }
        ControlFlow::Continue(())
    }
}
