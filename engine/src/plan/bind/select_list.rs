//! Makes `GROUP BY`, `HAVING`, `QUALIFY` and `ORDER BY` find what they mean among the items of a `SELECT`.
//!
//! In `sum(n) AS n`, an alias has the name of a column. Inside an aggregate or after a qualifier the column is meant,
//! and elsewhere the alias. DataFusion chooses by other rules.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    self, Expr, GroupByExpr, Ident, OrderByKind, SelectItem, TableFactor, Value, VisitorMut,
};
use tailrace_sql::Query;

use super::hidden::relations;
use super::names::normalized;
use super::scope::{as_bigint, each_own, has_aggregate, is_aggregate};
use super::visit;
use crate::error::{Error, Result};

pub fn add_aliases(query: &mut Query, session: &SessionState) -> Result<()> {
    visit(query, &mut Namer(session))
}

struct Namer<'a>(&'a SessionState);

fn position(expr: &Expr) -> Option<usize> {
    let Expr::Value(ast::ValueWithSpan { value: Value::Number(number, _), .. }) = expr else { return None };
    number.parse::<usize>().ok()?.checked_sub(1)
}

/// The name of a column, and whether it has a qualifier.
fn column_name(expr: &Expr) -> Option<(String, bool)> {
    match expr {
        Expr::Identifier(column) => Some((normalized(column), false)),
        Expr::CompoundIdentifier(parts) => Some((normalized(parts.last()?), true)),
        _ => None,
    }
}

fn aliased(items: &[SelectItem]) -> impl Iterator<Item = (&Ident, &Expr)> {
    items.iter().filter_map(|item| match item {
        SelectItem::ExprWithAlias { expr, alias } => Some((alias, expr)),
        _ => None,
    })
}

/// DataFusion takes `ORDER BY ALL` only where all are plain columns.
fn spell_out_all(order: &mut OrderByKind, items: &[SelectItem]) {
    if let OrderByKind::All(options) = *order
        && items.iter().all(|item| matches!(item, SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. }))
    {
        let key = |position: usize| Expr::value(Value::Number(position.to_string(), false));
        let keys = (1..=items.len()).map(|position| ast::OrderByExpr { expr: key(position), options, with_fill: None });
        *order = OrderByKind::Expressions(keys.collect());
    }
}

/// DataFusion knows no positions inside `ROLLUP` and its like, and takes the alias of a number for a position.
fn resolve_keys(keys: &mut [Expr], items: &mut [SelectItem]) {
    for key in keys {
        match key {
            Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => {
                for key in sets.iter_mut().flatten() {
                    if let Some(SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) =
                        position(key).and_then(|index| items.get(index))
                    {
                        *key = expr.clone();
                    }
                }
            }
            Expr::Identifier(name) => {
                for item in items.iter_mut() {
                    if let SelectItem::ExprWithAlias { expr: number, alias } = item
                        && normalized(alias) == normalized(name)
                        && number.to_string().parse::<i64>().is_ok()
                    {
                        *number = as_bigint(number.clone());
                    }
                }
            }
            _ => {}
        }
    }
}

impl Namer<'_> {
    /// Whether the item at `index` is computed from the output of the aggregate, and not just one of its columns.
    fn is_computed(&self, select: &ast::Select, index: usize, expr: &Expr) -> bool {
        if column_name(expr).is_some() || is_aggregate(self.0, expr) {
            return false;
        }
        match &select.group_by {
            GroupByExpr::All(_) => has_aggregate(self.0, expr),
            GroupByExpr::Expressions(keys, _) if keys.is_empty() => has_aggregate(self.0, &select.projection),
            GroupByExpr::Expressions(keys, _) => !keys.iter().any(|key| key == expr || position(key) == Some(index)),
        }
    }

    fn columns_in(&self, part: &mut impl ast::VisitMut) -> HashSet<String> {
        let mut columns = HashSet::new();
        each_own(self.0, part, |expr, _| columns.extend(column_name(expr).map(|(name, _)| name)));
        columns
    }

    fn resolve_conditions(&self, select: &mut ast::Select) {
        let mut shadowing: HashMap<_, _> =
            aliased(&select.projection).map(|(alias, expr)| (normalized(alias), expr.clone())).collect();
        shadowing.retain(|alias, expr| column_name(expr).is_none() && self.columns_in(expr).contains(alias));
        if shadowing.is_empty() {
            return;
        }
        let keys = self.columns_in(&mut select.group_by);
        let put_item = |expr: &mut Expr, in_aggregate: bool| {
            if let Some((name, false)) = column_name(expr)
                && let Some(item) = shadowing.get(&name)
                && !in_aggregate
                && !keys.contains(&name)
                && has_aggregate(self.0, item)
            {
                *expr = Expr::Nested(Box::new(item.clone()));
            }
        };
        each_own(self.0, &mut select.having, put_item);
        each_own(self.0, &mut select.qualify, put_item);
        // DataFusion takes a column for an alias unless its relation has a name.
        for (index, relation) in relations(select).0.into_iter().enumerate() {
            if let TableFactor::Derived { alias: alias @ None, .. } = relation {
                let name = Ident::new(format!("subquery_{}", index + 1));
                *alias = Some(ast::TableAlias { explicit: true, name, columns: Vec::new(), at: None });
            }
        }
    }

    /// Whether `key` of an `ORDER BY` can be computed in the select list, and DataFusion cannot compute it later.
    fn belongs_in_list(&self, key: &mut Expr, aliases: &HashSet<String>) -> bool {
        let (mut is_needed, mut uses_alias) = (false, false);
        each_own(self.0, key, |expr, in_aggregate| match column_name(expr) {
            Some((name, is_qualified)) if aliases.contains(&name) => {
                is_needed |= is_qualified || in_aggregate;
                uses_alias |= !is_qualified && !in_aggregate;
            }
            _ => is_needed |= matches!(expr, Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. }),
        });
        is_needed && !uses_alias
    }

    /// Gives the names of the items that it has added to the select list.
    fn resolve_order(&self, select: &mut ast::Select, keys: &mut [ast::OrderByExpr]) -> Vec<Ident> {
        let aliases: HashSet<_> = aliased(&select.projection).map(|(alias, _)| normalized(alias)).collect();
        let mut added = Vec::new();
        for ast::OrderByExpr { expr: key, .. } in keys {
            if let Some(index) = position(key)
                && let Some(SelectItem::UnnamedExpr(expr)) = select.projection.get(index)
                && self.is_computed(select, index, expr)
            {
                let alias = Ident::with_quote('"', expr.to_string());
                select.projection[index] = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
            } else if self.belongs_in_list(key, &aliases) {
                let selected = aliased(&select.projection).find(|(_, expr)| **expr == *key).map(|item| item.0.clone());
                if let Some(alias) = selected {
                    *key = Expr::Identifier(alias);
                } else if select.distinct.is_none() {
                    let alias = Ident::with_quote('"', format!("#order {}", added.len()));
                    let expr = std::mem::replace(key, Expr::Identifier(alias.clone()));
                    select.projection.push(SelectItem::ExprWithAlias { expr, alias: alias.clone() });
                    added.push(alias);
                }
            }
        }
        added
    }
}

impl VisitorMut for Namer<'_> {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        if let GroupByExpr::Expressions(keys, _) = &mut select.group_by {
            resolve_keys(keys, &mut select.projection);
        }
        if select.having.is_some() || select.qualify.is_some() {
            self.resolve_conditions(select);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let (ast::SetExpr::Select(select), Some(order)) = (&mut *query.body, &mut query.order_by) else {
            return ControlFlow::Continue(());
        };
        spell_out_all(&mut order.kind, &select.projection);
        let OrderByKind::Expressions(keys) = &mut order.kind else { return ControlFlow::Continue(()) };
        let added = self.resolve_order(select, keys);
        if !added.is_empty() {
            let excluded = ast::ExcludeSelectItem::Multiple(added.into_iter().map(Into::into).collect());
            let others = ast::WildcardAdditionalOptions { opt_exclude: Some(excluded), ..Default::default() };
            query.pipe_operators.insert(0, ast::PipeOperator::Select { exprs: vec![SelectItem::Wildcard(others)] });
        }
        ControlFlow::Continue(())
    }
}
