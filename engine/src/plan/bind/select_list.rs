//! Gives aliases to the items of a `SELECT` that DataFusion needs them for: those that it would give one name, and
//! computed ones that `ORDER BY` finds by position after an aggregate.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{self, Expr, GroupByExpr, Ident, OrderByKind, SelectItem, Value, VisitorMut};
use tailrace_sql::Query;

use super::grouping::{has_aggregate, is_aggregate};
use super::names::normalized;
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

/// DataFusion names a cast as it names what is cast.
fn uncast(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast { expr, .. } | Expr::Nested(expr) => uncast(expr),
        _ => expr,
    }
}

fn name_repeats(items: &mut [SelectItem]) {
    let has_all = items.iter().any(
        |item| matches!(item, SelectItem::Wildcard(options) if *options == ast::WildcardAdditionalOptions::default()),
    );
    let unnamed = items.iter_mut().filter_map(|item| match item {
        SelectItem::UnnamedExpr(expr) => Some((expr.clone(), item)),
        _ => None,
    });
    // An item without a cast has the first claim to its name.
    let (plain, cast): (Vec<_>, Vec<_>) = unnamed.partition(|(expr, _)| uncast(expr) == expr);
    let (mut uses, mut aliases) = (HashMap::new(), HashMap::new());
    for (expr, item) in plain.into_iter().chain(cast) {
        let is_column = matches!(uncast(&expr), Expr::Identifier(_));
        let uses = uses.entry(uncast(&expr).to_string()).or_insert(usize::from(has_all && is_column));
        *uses += 1;
        if *uses > 1 {
            let name = match &expr {
                Expr::Identifier(column) => normalized(column),
                Expr::CompoundIdentifier(parts) => parts.last().map(normalized).unwrap_or_default(),
                other => other.to_string(),
            };
            let repeats = aliases.entry(name.clone()).or_insert(usize::from(uncast(&expr) == &expr));
            let alias = Ident::with_quote('"', if *repeats == 0 { name } else { format!("{name}_{repeats}") });
            *repeats += 1;
            *item = SelectItem::ExprWithAlias { expr, alias };
        }
    }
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

impl Namer<'_> {
    /// Whether the item at `index` is computed from the output of the aggregate, and not just one of its columns.
    fn is_computed(&self, select: &ast::Select, index: usize, expr: &Expr) -> bool {
        if matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) || is_aggregate(self.0, expr) {
            return false;
        }
        match &select.group_by {
            GroupByExpr::All(_) => has_aggregate(self.0, expr),
            GroupByExpr::Expressions(keys, _) if keys.is_empty() => has_aggregate(self.0, &select.projection),
            GroupByExpr::Expressions(keys, _) => !keys.iter().any(|key| key == expr || position(key) == Some(index)),
        }
    }
}

impl VisitorMut for Namer<'_> {
    type Break = Error;

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        name_repeats(&mut select.projection);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let (ast::SetExpr::Select(select), Some(order)) = (&mut *query.body, &mut query.order_by) else {
            return ControlFlow::Continue(());
        };
        spell_out_all(&mut order.kind, &select.projection);
        if let OrderByKind::Expressions(keys) = &order.kind {
            for index in keys.iter().filter_map(|key| position(&key.expr)) {
                if let Some(SelectItem::UnnamedExpr(expr)) = select.projection.get(index)
                    && self.is_computed(select, index, expr)
                {
                    let alias = Ident::with_quote('"', expr.to_string());
                    select.projection[index] = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
                }
            }
        }
        ControlFlow::Continue(())
    }
}
