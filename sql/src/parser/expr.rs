//! The parts of expressions that are not left to sqlparser: subqueries, lambdas, and checks on what it accepts.

use std::ops::ControlFlow;

use sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments, LambdaFunction,
    LambdaFunctionParameter, LambdaSyntax, OneOrManyWithParens, Spanned, Visit, visit_expressions,
};
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::Cursor;
use crate::canonical::Case;
use crate::error::{ParseError, Result};
use crate::limits::MAX_SUBQUERY_NESTING;

/// DataFusion's functions that take a list and then a lambda.
#[rustfmt::skip]
const HIGHER_ORDER: &[&str] = &[
    "any_match", "array_any_match", "array_filter", "array_first", "array_transform",
    "list_any_match", "list_filter", "list_first", "list_transform",
];

impl Cursor<'_, '_> {
    pub(super) fn expr(&mut self) -> Result<Expr> {
        self.delegate(Parser::parse_expr)
    }

    /// An expression outside any query, where no streaming clause can run.
    pub(crate) fn plain_expr(&mut self) -> Result<Expr> {
        let expr = self.expr()?;
        if let Some(clause) = self.shared.clauses.borrow().first() {
            return Err(ParseError::new("a streaming clause cannot be used here", clause.span())
                .hint("put it in a view, and select from the view"));
        }
        check_functions(&expr)?;
        Ok(expr)
    }

    /// The start of an expression, if it is not for sqlparser to read.
    pub(crate) fn prefix(&mut self) -> Result<Option<Expr>> {
        let is_field = self.index() > 0 && self.parser.get_current_token().token == Token::Period;
        let is_call = *self.peek(1) == Token::LParen;
        Ok(Some(match self.peek(0) {
            _ if is_field => return Ok(None),
            // sqlparser would first try these as type names, which is slow in a long list.
            Token::Number(..) | Token::SingleQuotedString(_) => Expr::Value(self.delegate(Parser::parse_value)?),
            Token::Question => return Err(self.expected("an expression").hint("parameters are written $1, $2, ...")),
            Token::LParen if self.at_subquery(0) => Expr::Subquery(self.subquery()?),
            Token::Word(_) if is_call && self.at("EXISTS") => self.exists(false)?,
            Token::Word(_) if self.at("NOT EXISTS") => self.exists(true)?,
            Token::Word(_) if is_call && self.is_any(0, HIGHER_ORDER) => self.higher_order_call()?,
            Token::Word(_) if self.at("ARRAY") && self.at_subquery(1) => {
                return Err(self.error("ARRAY(query) is not supported").hint("use (SELECT array_agg(...) FROM ...)"));
            }
            Token::Word(_) if ["SELECT", "FROM", "WHERE", "GROUP BY", "ORDER BY"].iter().any(|next| self.at(next)) => {
                return Err(self.expected("an expression"));
            }
            Token::Word(word) if is_call && !matches!(word.keyword, Keyword::NOT | Keyword::CASE) => {
                self.mark(Case::Lower);
                return Ok(None);
            }
            _ => return Ok(None),
        }))
    }

    /// An operator and its right side, if they are not for sqlparser to read.
    pub(crate) fn infix(&mut self, left: &Expr, precedence: u8) -> Result<Option<Expr>> {
        if !self.is_any(0, &["IN", "NOT", "IS"]) {
            return Ok(None);
        }
        let left = || Box::new(left.clone());
        if let Some(negated) = self.choose(&[("IN", false), ("NOT IN", true)]) {
            return Ok(Some(if self.at_subquery(0) {
                Expr::InSubquery { expr: left(), subquery: self.subquery()?, negated }
            } else {
                Expr::InList { expr: left(), list: self.parenthesized(|this| this.list(Self::expr))?, negated }
            }));
        }
        // sqlparser would take `b AND c` as the right side of `a IS DISTINCT FROM b AND c`.
        let Some(negated) = self.choose(&[("IS DISTINCT FROM", false), ("IS NOT DISTINCT FROM", true)]) else {
            return Ok(None);
        };
        let right = Box::new(self.delegate(|parser| parser.parse_subexpr(precedence))?);
        Ok(Some(if negated { Expr::IsNotDistinctFrom(left(), right) } else { Expr::IsDistinctFrom(left(), right) }))
    }

    fn subquery(&mut self) -> Result<Box<sqlparser::ast::Query>> {
        let open = self.shared.open_subqueries.get();
        if open == MAX_SUBQUERY_NESTING {
            let message = format!("subqueries in expressions are nested too deeply: the limit is {open} levels");
            return Err(self.error(message).hint("write some of them as joins"));
        }
        self.shared.open_subqueries.set(open + 1);
        let query = self.parenthesized(Self::query);
        self.shared.open_subqueries.set(open);
        query
    }

    fn exists(&mut self, negated: bool) -> Result<Expr> {
        self.expect(if negated { "NOT EXISTS" } else { "EXISTS" })?;
        Ok(Expr::Exists { subquery: self.subquery()?, negated })
    }

    /// Whether the token `ahead` opens parentheses that hold a query.
    pub(super) fn at_subquery(&self, ahead: usize) -> bool {
        let opened = (ahead..).take_while(|&ahead| *self.peek(ahead) == Token::LParen).count();
        let mut ahead = ahead + opened;
        let is_values = self.is_any(ahead, &["VALUES"]) && *self.peek(ahead + 1) == Token::LParen;
        if opened == 0 || !(is_values || self.is_any(ahead, &["SELECT", "WITH", "FROM"])) {
            return false;
        }
        // `((SELECT 1) UNION ...)` is a query and `((SELECT 1) + 1)` is not: see what follows each inner level.
        let (mut depth, mut level) = (opened, opened);
        while level > 1 {
            match self.peek(ahead) {
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                Token::EOF => return true,
                _ => {}
            }
            ahead += 1;
            if depth < level {
                level = depth;
                let goes_on = self.is_any(ahead, &["UNION", "EXCEPT", "INTERSECT", "ORDER", "LIMIT", "OFFSET"]);
                if !goes_on && *self.peek(ahead) != Token::RParen {
                    return false;
                }
            }
        }
        true
    }

    fn higher_order_call(&mut self) -> Result<Expr> {
        let name = self.function_name()?;
        let mut is_first = true;
        let args = self.arguments(|this| {
            let value = if !std::mem::take(&mut is_first) && this.at_lambda() { this.lambda()? } else { this.expr()? };
            Ok(FunctionArg::Unnamed(FunctionArgExpr::Expr(value)))
        })?;
        Ok(Expr::Function(Function {
            name: name.into(),
            uses_odbc_syntax: false,
            parameters: FunctionArguments::None,
            args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: vec![] }),
            filter: None,
            null_treatment: None,
            over: None,
            within_group: vec![],
        }))
    }

    pub(super) fn function_name(&mut self) -> Result<sqlparser::ast::Ident> {
        let name = self.ident()?;
        self.shared.cases[self.index() - 1].set(Case::Lower);
        Ok(name)
    }

    /// Whether `x ->` or `(x, y) ->` is next.
    pub(super) fn at_lambda(&self) -> bool {
        let is_name = |ahead| matches!(self.peek(ahead), Token::Word(_));
        if *self.peek(0) != Token::LParen {
            return is_name(0) && *self.peek(1) == Token::Arrow;
        }
        let mut ahead = 1;
        while is_name(ahead) && *self.peek(ahead + 1) == Token::Comma {
            ahead += 2;
        }
        is_name(ahead) && *self.peek(ahead + 1) == Token::RParen && *self.peek(ahead + 2) == Token::Arrow
    }

    pub(super) fn lambda(&mut self) -> Result<Expr> {
        let parameter = |name| LambdaFunctionParameter { name, data_type: None };
        let params = match self.peek(0) {
            Token::LParen => OneOrManyWithParens::Many(self.column_names()?.into_iter().map(parameter).collect()),
            _ => OneOrManyWithParens::One(parameter(self.ident()?)),
        };
        self.expect_token(&Token::Arrow)?;
        Ok(Expr::Lambda(LambdaFunction { params, body: Box::new(self.expr()?), syntax: LambdaSyntax::Arrow }))
    }
}

/// Refuses the parts of function calls that sqlparser reads and DataFusion drops.
pub(super) fn check_functions(tree: &impl Visit) -> Result<()> {
    let flow = visit_expressions(tree, |expr| {
        let Expr::Function(function) = expr else { return ControlFlow::Continue(()) };
        if function.parameters != FunctionArguments::None {
            return ControlFlow::Break(ParseError::new("a function takes one list of arguments", function.name.span()));
        }
        ControlFlow::Continue(())
    });
    flow.break_value().map_or(Ok(()), Err)
}
