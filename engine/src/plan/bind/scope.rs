//! What the passes over a syntax tree share: making and recognising expressions, and walking those of one `SELECT`.

use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{self, Expr, VisitMut, VisitorMut};

use super::names::normalized;
use crate::plan::walk;

pub fn function_name(function: &ast::Function) -> Option<String> {
    function.name.0.last()?.as_ident().map(normalized)
}

pub fn call(name: ast::Ident, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| ast::FunctionArg::Unnamed(argument.into())).collect();
    let list = ast::FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() };
    Expr::Function(ast::Function {
        name: name.into(),
        args: ast::FunctionArguments::List(list),
        parameters: ast::FunctionArguments::None,
        uses_odbc_syntax: false,
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub fn as_bigint(value: Expr) -> Expr {
    let data_type = ast::DataType::BigInt(None);
    Expr::Cast { kind: ast::CastKind::Cast, expr: Box::new(value), data_type, array: false, format: None }
}

pub fn is_aggregate(session: &SessionState, expr: &Expr) -> bool {
    let Expr::Function(function @ ast::Function { over: None, .. }) = expr else { return false };
    function_name(function).is_some_and(|name| session.aggregate_functions().contains_key(&name))
}

pub fn has_aggregate(session: &SessionState, part: &(impl VisitMut + Clone)) -> bool {
    let mut found = false;
    each_own(session, &mut part.clone(), |expr, _| found |= is_aggregate(session, expr));
    found
}

/// Gives `each` those of `part` outside subqueries, innermost first, and whether they stand inside an aggregate.
pub fn each_own(session: &SessionState, part: &mut impl VisitMut, each: impl FnMut(&mut Expr, bool)) {
    let _ = walk::edit(part, &mut Own { session, subqueries: 0, aggregates: 0, each });
}

struct Own<'a, F> {
    session: &'a SessionState,
    subqueries: usize,
    aggregates: usize,
    each: F,
}

impl<F: FnMut(&mut Expr, bool)> VisitorMut for Own<'_, F> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<()> {
        self.subqueries += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<()> {
        self.subqueries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        self.aggregates += usize::from(self.subqueries == 0 && is_aggregate(self.session, expr));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if self.subqueries == 0 {
            self.aggregates -= usize::from(is_aggregate(self.session, expr));
            (self.each)(expr, self.aggregates > 0);
        }
        ControlFlow::Continue(())
    }
}
