//! Makes a `SELECT` with a `WINDOW` clause and aggregates group by the window's bounds as well.

use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{self, Expr, GroupByExpr, Ident, SelectItem, VisitMut, VisitorMut};
use tailrace_sql::{Clause, Query, marker};

use super::names::{Names, normalized};
use super::scope::has_aggregate;
use super::visit;
use crate::error::{Error, Result};
use crate::plan::logical::{WINDOW_END, WINDOW_START};

pub fn group_by_windows(query: &mut Query, session: &SessionState, names: &Names) -> Result<()> {
    let windows: Vec<bool> = query.clauses.iter().map(|clause| matches!(clause, Clause::Window { .. })).collect();
    if !windows.contains(&true) {
        return Ok(());
    }
    visit(query, &mut Grouper { windows, session, names })
}

struct Grouper<'a> {
    /// Which markers stand for a `WINDOW`.
    windows: Vec<bool>,
    session: &'a SessionState,
    names: &'a Names,
}

impl Grouper<'_> {
    fn has_aggregate(&self, part: &(impl VisitMut + Clone)) -> bool {
        has_aggregate(self.session, part)
    }

    /// ksqlDB's spellings, unless a column has that name.
    fn bound_meant(&self, ident: &Ident) -> Option<&'static str> {
        let name = normalized(ident);
        let bound =
            [("windowstart", WINDOW_START), ("windowend", WINDOW_END)].into_iter().find(|(other, _)| *other == name);
        bound.filter(|_| !self.names.is_known(&name)).map(|(_, bound)| bound)
    }

    fn group(&self, select: &mut ast::Select, aggregates_elsewhere: bool) {
        let clause = select.from.first().and_then(|item| marker::unwrap(&item.relation));
        if clause.is_none_or(|(index, _)| self.windows.get(index) != Some(&true)) {
            return;
        }
        let aggregates = aggregates_elsewhere
            || select.having.is_some()
            || self.has_aggregate(&select.projection)
            || self.has_aggregate(&select.qualify);
        let mut keys = match &select.group_by {
            GroupByExpr::Expressions(keys, _) if keys.is_empty() && !aggregates => return,
            GroupByExpr::Expressions(keys, _) => keys.clone(),
            GroupByExpr::All(_) => (select.projection.iter())
                .filter_map(|item| match item {
                    SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
                    _ => None,
                })
                .filter(|expr| !self.has_aggregate(*expr) && !matches!(expr, Expr::Value(_)))
                .cloned()
                .collect(),
        };
        for bound in [WINDOW_START, WINDOW_END] {
            if !keys.iter().any(|key| matches!(key, Expr::Identifier(ident) if normalized(ident) == bound)) {
                keys.push(Expr::Identifier(Ident::new(bound)));
            }
        }
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = &select.group_by;
        select.group_by = GroupByExpr::Expressions(keys, modifiers.clone());
    }
}

impl VisitorMut for Grouper<'_> {
    type Break = Error;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        let ident = match expr {
            Expr::Identifier(ident) => Some(ident),
            Expr::CompoundIdentifier(parts) => parts.last_mut(),
            _ => None,
        };
        if let Some(ident) = ident
            && let Some(bound) = self.bound_meant(ident)
        {
            ident.value = bound.to_string();
        }
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        self.group(select, false);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        if let ast::SetExpr::Select(select) = &mut *query.body
            && self.has_aggregate(&query.order_by)
        {
            self.group(select, true);
        }
        ControlFlow::Continue(())
    }
}
