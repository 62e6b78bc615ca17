//! The `CALL` clause.

use sqlparser::ast::{Expr, Ident, Interval, Value};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Span, Token};

use super::Cursor;
use crate::ast::{CallArg, Clause, Length};
use crate::duration;
use crate::error::{ParseError, Result};

impl Cursor<'_, '_> {
    /// What follows `CALL`.
    pub(super) fn call(&mut self, start: Span) -> Result<Clause> {
        let name = self.function_name()?;
        let args = self.call_args(&name)?;
        let (mut partition_by, mut order_by, mut ttl) = (vec![], vec![], None);
        if self.eat("OVER") {
            self.expect_token(&Token::LParen)?;
            partition_by = self.after("PARTITION BY", |this| this.list(Self::expr))?.unwrap_or_default();
            let sort_key = |this: &mut Self| this.delegate(Parser::parse_order_by_expr);
            order_by = self.after("ORDER BY", |this| this.list(sort_key))?.unwrap_or_default();
            ttl = self.after("TTL", |this| this.positive_duration("TTL"))?;
            if self.is_any(0, &["ROWS", "RANGE", "GROUPS"]) {
                return Err(self.error("CALL takes no frame").hint("use a window function: SELECT f(x) OVER (...)"));
            }
            self.expect_token(&Token::RParen)?;
        }
        let alias = self.relation_alias()?;
        let alias_columns = if alias.is_some() { self.column_names()? } else { vec![] };
        Ok(Clause::Call { name, args, partition_by, order_by, ttl, alias, alias_columns, span: self.since(start) })
    }

    fn call_args(&mut self, operator: &Ident) -> Result<Vec<CallArg>> {
        let is_fold = operator.value.eq_ignore_ascii_case("fold");
        let mut is_first = true;
        let args = self.arguments(|this| this.call_arg(!std::mem::take(&mut is_first) && is_fold))?;
        for (index, arg) in args.iter().enumerate().skip(1) {
            if arg.name.is_none() && args[index - 1].name.is_some() {
                return Err(ParseError::new("an argument by position cannot follow one by name", arg.span));
            }
        }
        super::create::check_distinct("argument", args.iter().flat_map(|arg| &arg.name))?;
        Ok(args)
    }

    fn call_arg(&mut self, takes_lambda: bool) -> Result<CallArg> {
        let start = self.span();
        let is_named = matches!(self.peek(1), Token::RArrow | Token::Assignment);
        let name = is_named.then(|| self.ident()).transpose()?;
        if is_named {
            self.parser.advance_token();
        }
        // Operators are not known yet, so elsewhere `payload -> 'key'` and `payload -> 0` are taken for JSON.
        let is_json = matches!(self.peek(2), Token::SingleQuotedString(_) | Token::Number(..) | Token::Placeholder(_));
        let value = if self.at_lambda() && (takes_lambda || !is_json) {
            self.lambda()?
        } else if matches!(self.peek(0), Token::Number(..)) && self.word(1).and_then(duration::unit).is_some() {
            self.duration_as_interval()?
        } else {
            self.expr()?
        };
        Ok(CallArg { name, value, span: self.since(start) })
    }

    fn duration_as_interval(&mut self) -> Result<Expr> {
        let amount = self.peek(0).to_string();
        let unit = self.word(1).and_then(duration::unit).map_or("", |(name, _)| name);
        let (length, span) = self.length()?;
        let text = match length {
            Length::Months(months) => format!("{months} months"),
            Length::Fixed { .. } => format!("{amount} {unit}"),
        };
        Ok(Expr::Interval(Interval {
            value: Box::new(Expr::Value(Value::SingleQuotedString(text).with_span(span))),
            leading_field: None,
            leading_precision: None,
            last_field: None,
            fractional_seconds_precision: None,
        }))
    }
}
