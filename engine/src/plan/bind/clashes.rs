//! Tells apart expressions that DataFusion would give one name.
//!
//! It names an expression by its text without casts, parentheses or subqueries, and refuses two of one name in a select
//! list, among the keys of a `GROUP BY` or among aggregates. A query that it has refused so is planned again after this.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    self as logical, ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::sql::sqlparser::ast::{self, Expr, Ident, SelectItem, VisitorMut};

use super::names::{distinct, normalized};
use super::scope::call;
use crate::error::Error;

pub const SPELLED_OUT: &str = "#spelled out";
pub const SAME_NAME: &str = "two columns would be named";

pub fn is_clash(error: &Error) -> bool {
    error.message().starts_with(SAME_NAME) || error.message().contains("require unique expression names")
}

/// The function `SPELLED_OUT`: its argument, under a name that leaves nothing out. Optimisation removes it.
pub fn spelled_out() -> Arc<ScalarUDF> {
    Arc::new(SpelledOut(Signature::any(1, Volatility::Immutable)).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct SpelledOut(Signature);

impl ScalarUDFImpl for SpelledOut {
    fn name(&self) -> &str {
        SPELLED_OUT
    }

    fn schema_name(&self, arguments: &[logical::Expr]) -> Result<String> {
        Ok(arguments.iter().map(|argument| format!("({argument})")).collect())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn simplify(&self, mut arguments: Vec<logical::Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(ExprSimplifyResult::Simplified(arguments.swap_remove(0)))
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(call.args.swap_remove(0))
    }
}

/// Visits a query, and gives each item of a select list and each cast and parenthesis a name of its own.
pub struct Separator;

fn spell_out(expr: &mut Expr) {
    *expr = call(Ident::with_quote('"', SPELLED_OUT), [expr.clone()]);
}

/// The name of the column that `item` makes, and whether that is a column of the input.
fn name_of(item: &SelectItem) -> Option<(String, bool)> {
    Some(match item {
        SelectItem::UnnamedExpr(Expr::Identifier(column)) => (normalized(column), true),
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => (normalized(parts.last()?), true),
        SelectItem::UnnamedExpr(computed) => (computed.to_string(), false),
        SelectItem::ExprWithAlias { alias, .. } => (normalized(alias), false),
        _ => return None,
    })
}

/// Whether `item` is a column that `wildcard` shows, as far as the text tells.
fn includes(wildcard: &SelectItem, item: &SelectItem) -> bool {
    let qualifier = match item {
        SelectItem::UnnamedExpr(Expr::Identifier(_)) => None,
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => parts.first().map(normalized),
        _ => return false,
    };
    let (relation, options) = match wildcard {
        SelectItem::Wildcard(options) => (None, options),
        SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
            (name.0.last().and_then(|part| part.as_ident()).map(normalized), options)
        }
        _ => return false,
    };
    *options == ast::WildcardAdditionalOptions::default() && qualifier.zip(relation).is_none_or(|(own, its)| own == its)
}

impl VisitorMut for Separator {
    type Break = Error;

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        let list = &select.projection;
        let shown: HashSet<_> = (list.iter().filter(|item| list.iter().any(|wildcard| includes(wildcard, item))))
            .filter_map(|item| Some(name_of(item)?.0))
            .collect();
        let items: Vec<_> = select.projection.iter_mut().filter_map(|item| Some((name_of(item)?, item))).collect();
        let (first, names) = (shown.len(), items.iter().map(|((name, _), _)| name.clone()));
        let names = distinct(shown.into_iter().chain(names).collect());
        for (((own, is_column), item), name) in items.into_iter().zip(names.into_iter().skip(first)) {
            if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = &*item
                && (!is_column || own != name)
            {
                *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', name) };
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Cast { expr: value, .. } if !matches!(**value, Expr::Value(_)) => spell_out(expr),
            Expr::AtTimeZone { .. } => spell_out(expr),
            Expr::BinaryOp { left, right, .. } => {
                for operand in [left, right] {
                    if matches!(&**operand, Expr::Nested(inner) if is_arithmetic(inner)) {
                        spell_out(operand);
                    }
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// Conditions are left as they are, since their form decides how a join or a subquery runs.
fn is_arithmetic(expr: &Expr) -> bool {
    use ast::BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus};
    matches!(expr, Expr::BinaryOp { op: Plus | Minus | Multiply | Divide | Modulo, .. })
}
