//! `CREATE`: columns, constraints and options.

use std::collections::HashSet;
use std::ops::Range;

use sqlparser::ast::{CastKind, Expr, Ident};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Span, Token};

use super::Cursor;
use crate::ast::{ColumnDef, ColumnKind, Create, ObjectKind, Statement, Watermark, WithOption};
use crate::canonical::{self, Case};
use crate::error::{ParseError, Result};

impl Cursor<'_, '_> {
    /// What follows `CREATE`.
    pub(super) fn create(&mut self) -> Result<Statement> {
        let or_replace = self.eat("OR REPLACE");
        let kind = self.object_kind()?;
        let start = self.span();
        let if_not_exists = self.eat("IF NOT EXISTS");
        if or_replace && if_not_exists {
            return Err(ParseError::new("OR REPLACE and IF NOT EXISTS cannot go together", self.since(start)));
        }
        let first = self.index();
        let mut create = Create {
            name: self.name()?,
            or_replace,
            if_not_exists,
            columns: vec![],
            column_names: vec![],
            watermark: None,
            primary_key: vec![],
            options: vec![],
            query: None,
            canonical: String::new(),
            canonical_query: None,
        };
        let declares_columns = matches!(kind, ObjectKind::Stream | ObjectKind::Table);
        if declares_columns && *self.peek(0) == Token::LParen {
            self.parenthesized(|this| this.list(|this| this.table_element(kind, &mut create)))?;
        } else if matches!(kind, ObjectKind::View | ObjectKind::MaterializedView) {
            create.column_names = self.column_names()?;
        }
        check_distinct("column", create.columns.iter().map(|column| &column.name).chain(&create.column_names))?;
        check_distinct("key column", &create.primary_key)?;
        if kind == ObjectKind::View && self.at("WITH") {
            return Err(self.error("a view takes no options").hint("use CREATE MATERIALIZED VIEW or CREATE SINK"));
        }
        create.options = self.after("WITH", Self::options)?.unwrap_or_default();

        let query_first = self.index() + 1;
        create.query = self.after("AS", |this| match kind {
            ObjectKind::View | ObjectKind::Table => this.one_shot_query(&format!("CREATE {}", kind.keyword())),
            _ => this.streaming_query(),
        })?;
        match (&create.query, create.columns.first()) {
            (None, _) if !declares_columns => return Err(self.expected("AS and a query")),
            (None, None) if create.options.is_empty() => return Err(self.expected("columns, WITH (...) or AS")),
            (Some(_), Some(column)) => {
                return Err(ParseError::new("columns cannot be declared together with a query", column.span)
                    .hint("name and cast them in the SELECT"));
            }
            _ => {}
        }

        let names = canonical::names(&create);
        create.canonical = format!("CREATE {} {}", kind.keyword(), self.canonical(first..self.index(), &names));
        create.canonical_query = create.query.is_some().then(|| self.canonical(query_first..self.index(), &names));
        Ok(match kind {
            ObjectKind::Stream => Statement::CreateStream(create),
            ObjectKind::Table => Statement::CreateTable(create),
            ObjectKind::View => Statement::CreateView(create),
            ObjectKind::MaterializedView => Statement::CreateMaterializedView(create),
            ObjectKind::Sink | ObjectKind::Job => Statement::CreateSink(create),
        })
    }

    /// A kind of object that can be created.
    pub(super) fn object_kind(&mut self) -> Result<ObjectKind> {
        use ObjectKind::{MaterializedView, Sink, Stream, Table, View};
        self.choose(&[Stream, Table, View, MaterializedView, Sink].map(|kind| (kind.keyword(), kind)))
            .ok_or_else(|| self.expected("STREAM, TABLE, VIEW, MATERIALIZED VIEW or SINK"))
    }

    fn canonical(&self, tokens: Range<usize>, names: &HashSet<String>) -> String {
        let shared = self.shared;
        let token = |at| (&self.parser.token_at(at).token, shared.source(at..at + 1), shared.cases[at].get());
        canonical::join(tokens.map(token), names)
    }

    fn table_element(&mut self, kind: ObjectKind, create: &mut Create) -> Result<()> {
        let start = self.span();
        if self.eat("WATERMARK FOR") {
            let watermark = self.watermark(start)?;
            if kind == ObjectKind::Table {
                return Err(ParseError::new("a table has no WATERMARK", watermark.span).hint("use CREATE STREAM"));
            }
            return match create.watermark.replace(watermark) {
                Some(_) => Err(ParseError::new("a stream can have only one WATERMARK", self.since(start))),
                None => Ok(()),
            };
        }
        if self.eat("PRIMARY KEY") {
            let columns = self.parenthesized(|this| this.list(Self::ident))?;
            return set_primary_key(kind, create, columns, self.since(start));
        }
        let is_constraint = self.is_any(0, &["UNIQUE", "CHECK"]) && *self.peek(1) == Token::LParen;
        if is_constraint || self.at("FOREIGN KEY") || self.at("CONSTRAINT") {
            return Err(self.unsupported_constraint());
        }
        let name = self.ident()?;
        if matches!(self.peek(0), Token::Comma | Token::RParen) {
            return Err(self.expected(&format!("a type for {name}")));
        }
        let data_type = (!self.at("AS")).then(|| self.delegate(Parser::parse_data_type)).transpose()?;
        let column = match data_type {
            Some(data_type) if !self.at("AS") => {
                let (not_null, default) = self.column_constraints(kind, create, &name)?;
                ColumnKind::Stored { data_type, not_null, default }
            }
            _ => {
                self.expect("AS")?;
                let expr = self.plain_expr()?;
                ColumnKind::Computed(match data_type {
                    Some(data_type) => {
                        Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
                    }
                    None => expr,
                })
            }
        };
        create.columns.push(ColumnDef { name, kind: column, span: self.since(start) });
        Ok(())
    }

    /// Whether the column is `NOT NULL`, and its default.
    fn column_constraints(
        &mut self,
        kind: ObjectKind,
        create: &mut Create,
        name: &Ident,
    ) -> Result<(bool, Option<Expr>)> {
        let (mut not_null, mut default) = (None, None);
        loop {
            let start = self.span();
            if not_null.is_none()
                && let Some(choice) = self.choose(&[("NOT NULL", true), ("NULL", false)])
            {
                not_null = Some(choice);
            } else if default.is_none() && self.eat("DEFAULT") {
                default = Some(self.plain_expr()?);
            } else if self.eat("PRIMARY KEY") {
                set_primary_key(kind, create, vec![name.clone()], self.since(start))?;
            } else if self.is_any(0, &["UNIQUE", "CHECK", "REFERENCES", "CONSTRAINT"]) {
                return Err(self.unsupported_constraint());
            } else {
                return Ok((not_null.unwrap_or(false), default));
            }
        }
    }

    fn unsupported_constraint(&self) -> ParseError {
        self.error(format!("{} is not supported", self.word(0).unwrap_or_default().to_uppercase()))
            .hint("the constraints are PRIMARY KEY and NOT NULL")
    }

    /// What follows `WATERMARK FOR`.
    fn watermark(&mut self, start: Span) -> Result<Watermark> {
        let column = self.ident()?;
        self.expect("AS")?;
        let form = format!("write WATERMARK FOR {column} AS {column} - INTERVAL '5 seconds'");
        let base = self.ident().map_err(|error| error.hint(&form))?;
        if base.value.to_lowercase() != column.value.to_lowercase() {
            return Err(ParseError::new("a watermark must be its own column minus a delay", base.span).hint(form));
        }
        let delay = if self.eat_token(&Token::Minus) { self.duration()? } else { 0 };
        if !matches!(self.peek(0), Token::Comma | Token::RParen) {
            return Err(self.expected("the end of the watermark").hint(form));
        }
        Ok(Watermark { column, delay, span: self.since(start) })
    }

    /// `(key = value, ...)`. As in DuckDB, `key value` works too, and a key alone is true.
    pub(super) fn options(&mut self) -> Result<Vec<WithOption>> {
        let options = self.arguments(|this| {
            let (key, key_span) = this.option_key()?;
            if matches!(this.peek(0), Token::Comma | Token::RParen) {
                return Ok(WithOption { key, text: "true".into(), key_span, span: key_span });
            }
            this.eat_token(&Token::Eq);
            this.option_value(key, key_span)
        })?;
        let mut seen = HashSet::new();
        match options.iter().find(|option| !seen.insert(&option.key)) {
            Some(option) => Err(ParseError::new(format!("the option {} is given twice", option.key), option.key_span)),
            None => Ok(options),
        }
    }

    pub(super) fn option_key(&mut self) -> Result<(String, Span)> {
        if let Some(quoted) = self.eat_string() {
            return Ok(quoted);
        }
        let start = self.span();
        let mut parts = Vec::new();
        while parts.is_empty() || self.eat_token(&Token::Period) {
            let part = self.function_name()?;
            parts.push(if part.quote_style.is_some() { part.value } else { part.value.to_ascii_lowercase() });
        }
        Ok((parts.join("."), self.since(start)))
    }

    pub(super) fn option_value(&mut self, key: String, key_span: Span) -> Result<WithOption> {
        let start = self.span();
        let text = if *self.peek(0) == Token::LParen {
            self.arguments(Self::option_scalar)?.join(",")
        } else if self.eat_token(&Token::LBracket) {
            let items = self.list(Self::option_scalar)?;
            self.expect_token(&Token::RBracket)?;
            items.join(",")
        } else {
            self.option_scalar()?
        };
        Ok(WithOption { key, text, key_span, span: self.since(start) })
    }

    /// A string, a word, or a number with any unit.
    fn option_scalar(&mut self) -> Result<String> {
        if self.at("INTERVAL") && matches!(self.peek(1), Token::SingleQuotedString(_) | Token::Number(..)) {
            self.advance(Case::Keyword);
        }
        let sign = if matches!(self.peek(1), Token::Number(..)) && self.eat_token(&Token::Minus) { "-" } else { "" };
        if let Some(truth) = self.choose(&[("TRUE", "true"), ("FALSE", "false")]) {
            return Ok(truth.into());
        }
        let text = match self.peek(0) {
            Token::Word(_) => return Ok(self.ident()?.value),
            Token::Number(..) => format!("{sign}{}", self.parser.next_token()),
            _ => self.string("a value")?.0,
        };
        if text.parse::<f64>().is_ok() && self.word(0).is_some() {
            return Ok(format!("{text} {}", self.ident()?));
        }
        Ok(text)
    }
}

fn set_primary_key(kind: ObjectKind, create: &mut Create, columns: Vec<Ident>, span: Span) -> Result<()> {
    if kind == ObjectKind::Stream {
        return Err(ParseError::new("a stream only grows, so it has no PRIMARY KEY", span).hint("use CREATE TABLE"));
    }
    if !create.primary_key.is_empty() {
        return Err(ParseError::new("a table can have only one PRIMARY KEY", span)
            .hint("for a key of several columns, write PRIMARY KEY (a, b)"));
    }
    create.primary_key = columns;
    Ok(())
}

/// Refuses a name that is given twice. Unquoted names are the same in any letter case.
pub(super) fn check_distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a Ident>) -> Result<()> {
    let mut seen = HashSet::new();
    let key = |name: &Ident| if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() };
    match names.into_iter().find(|name| !seen.insert(key(name))) {
        Some(name) => Err(ParseError::new(format!("the {what} {name} is given twice"), name.span)),
        None => Ok(()),
    }
}
