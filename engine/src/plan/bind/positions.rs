//! `ORDER BY` a position. After an aggregate DataFusion finds a computed column only by an alias, so it gets one.

use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{self, Expr, GroupByExpr, Ident, OrderByKind, SelectItem, Value, VisitorMut};
use tailrace_sql::Query;

use super::grouping::{has_aggregate, is_aggregate};
use super::visit;
use crate::error::{Error, Result};

pub fn name_ordered_positions(query: &mut Query, session: &SessionState) -> Result<()> {
    visit(query, &mut Namer(session))
}

struct Namer<'a>(&'a SessionState);

fn position(expr: &Expr) -> Option<usize> {
    let Expr::Value(ast::ValueWithSpan { value: Value::Number(number, _), .. }) = expr else { return None };
    number.parse::<usize>().ok()?.checked_sub(1)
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

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        if let ast::SetExpr::Select(select) = &mut *query.body
            && let Some(OrderByKind::Expressions(keys)) = query.order_by.as_ref().map(|order| &order.kind)
        {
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
