//! Spells in DataFusion's SQL the standard forms that it refuses.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, Ident, SetExpr, TableFactor, Value, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

use super::scope::{as_bigint, function_name};
use crate::error::{Error, Result};
use crate::plan::casts::is_beyond_nanoseconds;

/// Visits a query or an expression.
pub struct Respeller;

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

/// Whether the comparison of `values` with some row of `rows` passes `test`.
fn any_row(values: &[Expr], rows: &ast::Query, test: fn(Box<Expr>) -> Expr) -> Result<Expr> {
    let names: Vec<_> = (1..=values.len()).map(|number| Ident::with_quote('"', format!("#{number}"))).collect();
    let listed: Vec<_> = names.iter().map(Ident::to_string).collect();
    let text = format!("SELECT 1 FROM (SELECT 1) AS \"the subquery\" ({})", listed.join(", "));
    let parsed = Parser::new(&GenericDialect).try_with_sql(&text).and_then(|mut parser| parser.parse_query());
    let mut search = parsed.map_err(Error::internal)?;
    if let SetExpr::Select(select) = &mut *search.body
        && let TableFactor::Derived { subquery, .. } = &mut select.from[0].relation
    {
        **subquery = rows.clone();
        let equal = |(value, name): (&Expr, Ident)| binary(value.clone(), BinaryOperator::Eq, Expr::Identifier(name));
        let all = values.iter().zip(names).map(equal).reduce(|all, next| binary(all, BinaryOperator::And, next));
        select.selection = all.map(|all| test(Box::new(all)));
    }
    Ok(Expr::Exists { subquery: search, negated: false })
}

/// `(a, b) IN (SELECT ...)` where NULL counts as false, so that one search by key is enough.
fn respell_condition(condition: &mut Expr) -> Result<()> {
    match condition {
        Expr::Nested(inner) => respell_condition(inner)?,
        Expr::BinaryOp { left, op: BinaryOperator::And | BinaryOperator::Or, right } => {
            respell_condition(left)?;
            respell_condition(right)?;
        }
        Expr::InSubquery { expr, subquery, negated: false } => {
            if let Expr::Tuple(values) = &**expr {
                *condition = any_row(values, subquery, Expr::Nested)?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn row_in(values: &[Expr], rows: &ast::Query, negated: bool) -> Result<Expr> {
    let found = any_row(values, rows, Expr::Nested)?;
    let unknown = any_row(values, rows, Expr::IsNull)?;
    let cases = [(found, Value::Boolean(!negated)), (unknown, Value::Null)];
    Ok(Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: cases.map(|(condition, result)| ast::CaseWhen { condition, result: Expr::value(result) }).into(),
        else_result: Some(Box::new(Expr::value(Value::Boolean(negated)))),
    })
}

/// A `TIMESTAMP` in an expression has nanoseconds, which cannot hold the year 9999.
fn widen_timestamp(data_type: &mut ast::DataType, literal: &Value) {
    if let (ast::DataType::Timestamp(precision @ None, _), Value::SingleQuotedString(text)) = (data_type, literal)
        && is_beyond_nanoseconds(text)
    {
        *precision = Some(6);
    }
}

fn respell(expr: &mut Expr) -> Result<()> {
    match expr {
        Expr::InSubquery { expr: left, subquery, negated } => {
            if let Expr::Tuple(values) = &**left {
                *expr = row_in(values, subquery, *negated)?;
            }
        }
        Expr::Interval(interval) if interval.leading_field.is_some() => {
            let count = |text: &str| Expr::value(Value::SingleQuotedString(text.into()));
            match &*interval.value {
                // A window's frame takes no `INTERVAL 5 MINUTES`.
                Expr::Value(ast::ValueWithSpan { value: Value::Number(number, _), .. }) => {
                    *interval.value = count(number);
                }
                Expr::Nested(_) | Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::Function(_) => {
                    let times = std::mem::replace(&mut *interval.value, count("1"));
                    *expr = Expr::Nested(Box::new(binary(times, BinaryOperator::Multiply, expr.clone())));
                }
                _ => {}
            }
        }
        Expr::TypedString(typed) => widen_timestamp(&mut typed.data_type, &typed.value.value),
        Expr::Cast { expr: value, data_type, .. } => {
            if let Expr::Value(literal) = &**value {
                widen_timestamp(data_type, &literal.value);
            }
        }
        Expr::Function(function) if matches!(function_name(function).as_deref(), Some("sum" | "avg" | "mean")) => {
            if let ast::FunctionArguments::List(list) = &mut function.args
                && let [FunctionArg::Unnamed(FunctionArgExpr::Expr(value))] = &mut list.args[..]
                && *value == Expr::value(Value::Null)
            {
                *value = as_bigint(value.clone());
            }
        }
        _ => {}
    }
    Ok(())
}

impl VisitorMut for Respeller {
    type Break = Error;

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        if let ast::GroupByExpr::Expressions(keys, _) = &mut select.group_by
            && *keys == [Expr::Tuple(Vec::new())]
        {
            keys[0] = Expr::GroupingSets(vec![Vec::new()]);
        }
        let respelled = select.selection.as_mut().map_or(Ok(()), respell_condition);
        respelled.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        respell(expr).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}
