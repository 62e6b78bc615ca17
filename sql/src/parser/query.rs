//! Queries: `WITH`, set operations, `SELECT`, `VALUES`, and the endings `ORDER BY`, `LIMIT` and `EMIT`.

use sqlparser::ast::helpers::attached_token::AttachedToken;
use sqlparser::ast::{
    self, Cte, Distinct, Expr, GroupByExpr, Ident, LimitClause, NamedWindowDefinition, Offset, OffsetRows, Parens,
    Select, SelectFlavor, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, SetOperator, TableAlias, Value, Values,
    WildcardAdditionalOptions, With,
};
use sqlparser::keywords::RESERVED_FOR_COLUMN_ALIAS;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Span, Token};

use super::Cursor;
use super::expr::check_functions;
use super::from::table_alias;
use crate::ast::{Emit, Query};
use crate::error::{ParseError, Result};

impl Cursor<'_, '_> {
    /// An outermost query.
    pub(crate) fn streaming_query(&mut self) -> Result<Query> {
        let start = self.span();
        let mut body = self.query_before_emit()?;
        let (mut emit, mut emit_span) = (None, Span::empty());
        let emit_start = self.span();
        if self.eat("EMIT") {
            let mode = self.choose(&[("CHANGES", Emit::Changes), ("FINAL", Emit::Final)]);
            emit = Some(mode.ok_or_else(|| self.expected("CHANGES or FINAL"))?);
            emit_span = self.since(emit_start);
            if body.limit_clause.is_none() && body.pipe_operators.is_empty() {
                body.limit_clause = self.limit()?;
            }
            if self.is_any(0, &["WHERE", "GROUP", "HAVING", "ORDER", "WINDOW", "UNION", "EXCEPT", "INTERSECT"]) {
                return Err(self
                    .expected("the end of the query")
                    .hint("move EMIT to the end; only LIMIT may follow it"));
            }
        }
        self.finish_query(body, start).map(|query| Query { emit, emit_span, ..query })
    }

    /// An outermost query that is read once, as part of `statement`.
    pub(super) fn one_shot_query(&mut self, statement: &str) -> Result<Query> {
        let query = self.streaming_query()?;
        if query.emit.is_some() {
            return Err(ParseError::new(format!("{statement} cannot have an EMIT clause"), query.emit_span)
                .hint("to follow the input, use CREATE MATERIALIZED VIEW, CREATE STREAM ... AS or CREATE SINK"));
        }
        Ok(query)
    }

    /// `SELECT * FROM` the relation that is next.
    pub(super) fn whole_relation(&mut self) -> Result<Query> {
        let start = self.span();
        let relation = super::from::table(self.relation_name()?, None, None);
        let select = Select { from: vec![super::from::alone(relation)], ..select_all(self.attached()) };
        self.finish_query(bare_query(SetExpr::Select(Box::new(select))), start)
    }

    fn finish_query(&mut self, body: Box<ast::Query>, start: Span) -> Result<Query> {
        let clauses = self.shared.clauses.take();
        check_functions(&body)?;
        clauses.iter().flat_map(|clause| clause.exprs()).try_for_each(check_functions)?;
        Ok(Query { body, clauses, emit: None, emit_span: Span::empty(), span: self.since(start) })
    }

    /// A query inside another.
    pub(super) fn query(&mut self) -> Result<Box<ast::Query>> {
        let query = self.query_before_emit()?;
        if self.at("EMIT") {
            return Err(self
                .error("EMIT can only end the outermost query")
                .hint("move it to the end of the statement"));
        }
        Ok(query)
    }

    fn query_before_emit(&mut self) -> Result<Box<ast::Query>> {
        let with_token = self.attached();
        let with = self.after("WITH", |this| {
            Ok(With { with_token, recursive: this.eat("RECURSIVE"), cte_tables: this.list(Self::cte)? })
        })?;
        let mut query = bare_query(self.set_operations(Self::intersections, &UNIONS)?);
        query.with = with;
        self.offer("ORDER BY");
        query.order_by = self.delegate(Parser::parse_optional_order_by)?;
        query.limit_clause = self.limit()?;
        while self.eat_token(&Token::VerticalBarRightAngleBracket) {
            query.pipe_operators.push(self.pipe_operator()?);
        }
        if self.is_any(0, &["FOR", "FORMAT"]) {
            let second = self.word(1).unwrap_or_default();
            let clause = format!("{} {second}", self.word(0).unwrap_or_default()).to_uppercase();
            return Err(self.error(format!("{} is not supported", clause.trim_end())));
        }
        Ok(query)
    }

    fn attached(&self) -> AttachedToken {
        self.parser.peek_token().into()
    }

    fn cte(&mut self) -> Result<Cte> {
        let alias = TableAlias { explicit: false, ..table_alias(self.ident()?, self.column_names()?) };
        self.expect("AS")?;
        if self.at("MATERIALIZED") || self.at("NOT MATERIALIZED") {
            return Err(self.error("MATERIALIZED is not supported in WITH").hint("leave it out"));
        }
        let query = self.parenthesized(Self::query)?;
        let closing_paren_token = self.parser.get_current_token().clone().into();
        Ok(Cte { alias, query, from: None, materialized: None, closing_paren_token })
    }

    fn intersections(&mut self) -> Result<SetExpr> {
        self.set_operations(Self::query_term, &[("INTERSECT", SetOperator::Intersect)])
    }

    fn set_operations(
        &mut self,
        operand: fn(&mut Self) -> Result<SetExpr>,
        operators: &[(&'static str, SetOperator)],
    ) -> Result<SetExpr> {
        let mut left = operand(self)?;
        while let Some(op) = self.choose(operators) {
            let set_quantifier = self.parser.parse_set_quantifier(&Some(op));
            left = SetExpr::SetOperation { left: Box::new(left), op, set_quantifier, right: Box::new(operand(self)?) };
        }
        Ok(left)
    }

    fn query_term(&mut self) -> Result<SetExpr> {
        if *self.peek(0) == Token::LParen {
            Ok(SetExpr::Query(self.parenthesized(Self::query)?))
        } else if self.eat("VALUES") {
            self.values()
        } else {
            Ok(SetExpr::Select(self.select()?))
        }
    }

    /// The rows after `VALUES`.
    pub(super) fn values(&mut self) -> Result<SetExpr> {
        let mut rows = Vec::new();
        loop {
            let opening_token = self.attached();
            let content = self.parenthesized(|this| this.list(Self::expr))?;
            rows.push(Parens { opening_token, content, closing_token: self.parser.get_current_token().clone().into() });
            if *self.peek(1) != Token::LParen || !self.eat_token(&Token::Comma) {
                return Ok(SetExpr::Values(Values { explicit_row: false, value_keyword: false, rows }));
            }
        }
    }

    fn select(&mut self) -> Result<Box<Select>> {
        let mut select = Box::new(select_all(self.attached()));
        select.from = self.after("FROM", Self::relations)?.unwrap_or_default();
        let mut windowed = !select.from.is_empty() && self.window_clause(&mut select.from)?;
        if self.eat("SELECT") {
            select.distinct = self.distinct()?;
            select.projection = self.select_items()?;
            if self.at("INTO") {
                return Err(self.error("SELECT INTO is not supported").hint("use CREATE TABLE name AS SELECT ..."));
            }
            if select.from.is_empty() {
                select.from = self.after("FROM", Self::relations)?.unwrap_or_default();
            }
        } else if select.from.is_empty() {
            return Err(self.expected("a query"));
        }
        windowed = windowed || self.window_clause(&mut select.from)?;
        select.selection = self.after("WHERE", Self::expr)?;
        windowed = windowed || self.window_clause(&mut select.from)?;
        select.group_by = self.group_by()?;
        select.having = self.after("HAVING", Self::expr)?;
        select.named_window = self.named_windows(windowed)?;
        select.window_before_qualify = !select.named_window.is_empty();
        select.qualify = self.after("QUALIFY", Self::expr)?;
        if select.named_window.is_empty() {
            select.named_window = self.named_windows(windowed)?;
        }
        Ok(select)
    }

    fn distinct(&mut self) -> Result<Option<Distinct>> {
        if self.eat("DISTINCT ON") {
            return Ok(Some(Distinct::On(self.parenthesized(|this| this.list(Self::expr))?)));
        }
        Ok(self.choose(&[("DISTINCT", Some(Distinct::Distinct)), ("ALL", None)]).flatten())
    }

    pub(super) fn select_items(&mut self) -> Result<Vec<SelectItem>> {
        let mut items = vec![self.select_item()?];
        while self.eat_token(&Token::Comma)
            && !(self.at("FROM") || matches!(self.peek(0), Token::RParen | Token::SemiColon | Token::EOF))
        {
            items.push(self.select_item()?);
        }
        Ok(items)
    }

    fn select_item(&mut self) -> Result<SelectItem> {
        Ok(match self.delegate(Parser::parse_wildcard_expr)? {
            Expr::Wildcard(star) => SelectItem::Wildcard(self.wildcard_options(star)?),
            Expr::QualifiedWildcard(name, star) => SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(name),
                self.wildcard_options(star)?,
            ),
            expr => match self.column_alias()? {
                Some(alias) => SelectItem::ExprWithAlias { expr, alias },
                None => SelectItem::UnnamedExpr(expr),
            },
        })
    }

    fn wildcard_options(&mut self, star: AttachedToken) -> Result<WildcardAdditionalOptions> {
        self.delegate(|parser| parser.parse_wildcard_additional_options(star.0))
    }

    pub(super) fn column_alias(&mut self) -> Result<Option<Ident>> {
        if self.at("AS") && matches!(self.peek(1), Token::SingleQuotedString(_)) && self.eat("AS") {
            return Ok(self.eat_string().map(|(name, span)| Ident::with_quote_and_span('"', span, name)));
        }
        if self.is_any(0, &["WINDOW", "QUALIFY"]) && self.begins_clause() {
            return Ok(None);
        }
        self.alias(RESERVED_FOR_COLUMN_ALIAS)
    }

    fn group_by(&mut self) -> Result<GroupByExpr> {
        let start = self.span();
        self.offer("GROUP BY");
        match self.delegate(Parser::parse_optional_group_by)? {
            Some(GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) if !modifiers.is_empty() => {
                Err(ParseError::new("GROUPING SETS needs a comma before it", self.since(start)))
            }
            group_by => Ok(group_by.unwrap_or(GroupByExpr::Expressions(vec![], vec![]))),
        }
    }

    fn named_windows(&mut self, windowed: bool) -> Result<Vec<NamedWindowDefinition>> {
        if self.at_streaming_window() {
            return Err(match windowed {
                true => self.error("a SELECT can have only one streaming WINDOW").hint("stack windows with a subquery"),
                false => self.error("this WINDOW comes too late").hint("move it before GROUP BY"),
            });
        }
        let definition = |this: &mut Self| this.delegate(Parser::parse_named_window);
        Ok(self.after("WINDOW", |this| this.list(definition))?.unwrap_or_default())
    }

    /// `LIMIT`, `OFFSET` and `FETCH FIRST`, in any order.
    fn limit(&mut self) -> Result<Option<LimitClause>> {
        let (mut limit, mut offset) = (None, None);
        loop {
            if limit.is_none() && self.eat("LIMIT") {
                limit = Some(if self.eat("ALL") { None } else { Some(self.expr()?) });
                if offset.is_none() && limit != Some(None) && self.eat_token(&Token::Comma) {
                    offset = limit.replace(Some(self.expr()?)).flatten();
                }
            } else if limit.is_none() && (self.eat("FETCH FIRST") || self.eat("FETCH NEXT")) {
                let is_one = self.is_any(0, &["ROW", "ROWS"]);
                limit = Some(Some(if is_one { Expr::value(Value::Number("1".into(), false)) } else { self.expr()? }));
                if !self.eat("ROW ONLY") {
                    self.expect("ROWS ONLY")?;
                }
            } else if offset.is_none() && self.eat("OFFSET") {
                offset = Some(self.expr()?);
                let _ = self.eat("ROWS") || self.eat("ROW");
            } else {
                let (limit, offset) = (limit.flatten(), offset.map(|value| Offset { value, rows: OffsetRows::None }));
                let is_given = limit.is_some() || offset.is_some();
                return Ok(is_given.then_some(LimitClause::LimitOffset { limit, offset, limit_by: vec![] }));
            }
        }
    }
}

const UNIONS: [(&str, SetOperator); 2] = [("UNION", SetOperator::Union), ("EXCEPT", SetOperator::Except)];

pub(super) fn bare_query(body: SetExpr) -> Box<ast::Query> {
    Box::new(ast::Query {
        with: None,
        body: Box::new(body),
        order_by: None,
        limit_clause: None,
        fetch: None,
        locks: vec![],
        for_clause: None,
        settings: None,
        format_clause: None,
        pipe_operators: vec![],
    })
}

/// `SELECT *`, with nothing else yet.
fn select_all(select_token: AttachedToken) -> Select {
    Select {
        select_token,
        optimizer_hints: vec![],
        distinct: None,
        select_modifiers: None,
        top: None,
        top_before_distinct: false,
        projection: vec![SelectItem::Wildcard(WildcardAdditionalOptions::default())],
        exclude: None,
        into: None,
        from: vec![],
        lateral_views: vec![],
        prewhere: None,
        selection: None,
        connect_by: vec![],
        group_by: GroupByExpr::Expressions(vec![], vec![]),
        cluster_by: vec![],
        distribute_by: vec![],
        sort_by: vec![],
        having: None,
        named_window: vec![],
        qualify: None,
        window_before_qualify: false,
        value_table_mode: None,
        flavor: SelectFlavor::Standard,
    }
}
