//! Walks syntax trees.
//!
//! sqlparser compiles its whole walk anew for each type of visitor, which would be a third of this crate's code. These
//! functions hide the type, so that there is one walk that reads and one that edits.

use std::ops::ControlFlow;

use tailrace_sql::sqlparser::ast::{Expr, Query, Select, TableFactor, Visit, VisitMut, Visitor, VisitorMut};

/// A visitor, and what it has stopped with.
struct Stopping<'a, V, B>(&'a mut V, Option<B>);

struct Hidden<'a, V: ?Sized>(&'a mut V);

struct EachExpr<F>(F);

/// Only these hooks are passed on.
macro_rules! pass_on {
    ($($hook:ident: $node:ty),*) => {
        impl<V: Visitor> Visitor for Stopping<'_, V, V::Break> {
            type Break = ();
            $(fn $hook(&mut self, node: &$node) -> ControlFlow<()> {
                self.0.$hook(node).map_break(|reason| self.1 = Some(reason))
            })*
        }

        impl<V: VisitorMut> VisitorMut for Stopping<'_, V, V::Break> {
            type Break = ();
            $(fn $hook(&mut self, node: &mut $node) -> ControlFlow<()> {
                self.0.$hook(node).map_break(|reason| self.1 = Some(reason))
            })*
        }

        impl Visitor for Hidden<'_, dyn Visitor<Break = ()> + '_> {
            type Break = ();
            $(fn $hook(&mut self, node: &$node) -> ControlFlow<()> {
                self.0.$hook(node)
            })*
        }

        impl VisitorMut for Hidden<'_, dyn VisitorMut<Break = ()> + '_> {
            type Break = ();
            $(fn $hook(&mut self, node: &mut $node) -> ControlFlow<()> {
                self.0.$hook(node)
            })*
        }
    };
}

pass_on!(
    pre_visit_query: Query, post_visit_query: Query,
    pre_visit_select: Select, post_visit_select: Select,
    pre_visit_table_factor: TableFactor, post_visit_table_factor: TableFactor,
    pre_visit_expr: Expr, post_visit_expr: Expr
);

impl<B, F: FnMut(&Expr) -> ControlFlow<B>> Visitor for EachExpr<F> {
    type Break = B;

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<B> {
        self.0(expr)
    }
}

impl<B, F: FnMut(&mut Expr) -> ControlFlow<B>> VisitorMut for EachExpr<F> {
    type Break = B;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<B> {
        self.0(expr)
    }
}

/// Shows a visitor the queries, selects, table factors and expressions of a tree.
pub fn read<V: Visitor>(tree: &impl Visit, visitor: &mut V) -> ControlFlow<V::Break> {
    let mut stopping = Stopping(visitor, None);
    let _ = tree.visit(&mut Hidden::<dyn Visitor<Break = ()>>(&mut stopping));
    stopping.1.map_or(ControlFlow::Continue(()), ControlFlow::Break)
}

pub fn edit<V: VisitorMut>(tree: &mut impl VisitMut, visitor: &mut V) -> ControlFlow<V::Break> {
    let mut stopping = Stopping(visitor, None);
    let _ = tree.visit(&mut Hidden::<dyn VisitorMut<Break = ()>>(&mut stopping));
    stopping.1.map_or(ControlFlow::Continue(()), ControlFlow::Break)
}

/// Outer expressions come first.
pub fn read_exprs<B>(tree: &impl Visit, each: impl FnMut(&Expr) -> ControlFlow<B>) -> ControlFlow<B> {
    read(tree, &mut EachExpr(each))
}

/// Inner expressions come first.
pub fn edit_exprs<B>(tree: &mut impl VisitMut, each: impl FnMut(&mut Expr) -> ControlFlow<B>) -> ControlFlow<B> {
    edit(tree, &mut EachExpr(each))
}

/// Whether any expression in a tree is `wanted`.
pub fn any_expr(tree: &impl Visit, wanted: impl Fn(&Expr) -> bool) -> bool {
    read_exprs(tree, |expr| if wanted(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }).is_break()
}

pub fn has_subquery(tree: &impl Visit) -> bool {
    any_expr(tree, |expr| matches!(expr, Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. }))
}
