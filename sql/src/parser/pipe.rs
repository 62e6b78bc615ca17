//! The pipe operators that DataFusion plans: `FROM t |> WHERE ... |> SELECT ...`.

use sqlparser::ast::{ExprWithAliasAndOrderBy, Join, PipeOperator, SetOperator};
use sqlparser::parser::Parser;

use super::Cursor;
use crate::error::Result;

impl Cursor<'_, '_> {
    /// What follows `|>`.
    pub(super) fn pipe_operator(&mut self) -> Result<PipeOperator> {
        use SetOperator::{Except, Intersect, Union};
        Ok(if self.eat("WHERE") {
            PipeOperator::Where { expr: self.expr()? }
        } else if self.eat("SELECT") {
            PipeOperator::Select { exprs: self.select_items()? }
        } else if self.eat("EXTEND") {
            PipeOperator::Extend { exprs: self.select_items()? }
        } else if self.eat("ORDER BY") {
            PipeOperator::OrderBy { exprs: self.list(|this| this.delegate(Parser::parse_order_by_expr))? }
        } else if self.eat("LIMIT") {
            PipeOperator::Limit { expr: self.expr()?, offset: self.after("OFFSET", Self::expr)? }
        } else if self.eat("AS") {
            PipeOperator::As { alias: self.ident()? }
        } else if self.eat("AGGREGATE") {
            let full_table_exprs = if self.at("GROUP BY") { vec![] } else { self.list(Self::aggregate_item)? };
            let group_by_expr = self.after("GROUP BY", |this| this.list(Self::aggregate_item))?.unwrap_or_default();
            PipeOperator::Aggregate { full_table_exprs, group_by_expr }
        } else if let Some(op) = self.choose(&[("UNION", Union), ("INTERSECT", Intersect), ("EXCEPT", Except)]) {
            let set_quantifier = self.parser.parse_set_quantifier(&Some(op));
            let queries = self.list(|this| Ok(*this.parenthesized(Self::query)?))?;
            match op {
                Union => PipeOperator::Union { set_quantifier, queries },
                Intersect => PipeOperator::Intersect { set_quantifier, queries },
                _ => PipeOperator::Except { set_quantifier, queries },
            }
        } else if let Some(operator) = self.join_operator()? {
            let relation = self.relation()?;
            PipeOperator::Join(Join { relation, global: false, join_operator: operator(self.join_constraint()?) })
        } else {
            return Err(self.expected("a pipe operator such as WHERE, SELECT or AGGREGATE"));
        })
    }

    fn aggregate_item(&mut self) -> Result<ExprWithAliasAndOrderBy> {
        let expr = sqlparser::ast::ExprWithAlias { expr: self.expr()?, alias: self.after("AS", Self::ident)? };
        Ok(ExprWithAliasAndOrderBy { expr, order_by: Default::default() })
    }
}
