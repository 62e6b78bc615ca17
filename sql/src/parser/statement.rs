//! Scripts, and the statements that are too small for a file of their own.

use sqlparser::ast::ObjectName;
use sqlparser::tokenizer::Token;

use super::Cursor;
use crate::Parsed;
use crate::ast::{ExplainFormat, ObjectKind, Show, Statement};
use crate::error::{ParseError, Result};

impl Cursor<'_, '_> {
    pub(crate) fn script(&mut self) -> Result<Vec<Parsed>> {
        let mut script = Vec::new();
        loop {
            while self.eat_token(&Token::SemiColon) {}
            if *self.peek(0) == Token::EOF {
                return Ok(script);
            }
            let (first, start) = (self.index(), self.span());
            let statement = self.statement()?;
            if !matches!(self.peek(0), Token::SemiColon | Token::EOF) {
                let error = self.expected("the end of the statement");
                let is_next = self.is_any(0, &["SELECT", "CREATE", "INSERT", "UPDATE", "DELETE", "DROP", "SHOW"]);
                return Err(if is_next { error.hint("end the statement before it with a semicolon") } else { error });
            }
            let text = self.shared.source(first..self.index()).to_owned();
            script.push(Parsed { statement, text, span: self.since(start) });
        }
    }

    fn statement(&mut self) -> Result<Statement> {
        if self.at_query() {
            return self.streaming_query().map(Statement::Query);
        }
        type Rule<C> = fn(&mut C) -> Result<Statement>;
        let rules: [(&str, Rule<Self>); 20] = [
            ("CREATE", Self::create),
            ("INSERT", Self::insert),
            ("UPDATE", Self::update),
            ("DELETE", Self::delete),
            ("DROP", Self::drop_object),
            ("BEGIN", |this| this.transaction(Statement::Begin)),
            ("START TRANSACTION", |_| Ok(Statement::Begin)),
            ("COMMIT", |this| this.transaction(Statement::Commit)),
            ("ROLLBACK", |this| this.transaction(Statement::Rollback)),
            ("SHOW", |this| this.show().map(Statement::Show)),
            ("DESCRIBE", Self::describe),
            ("DESC", Self::describe),
            ("PAUSE", |this| this.job().map(Statement::PauseJob)),
            ("RESUME", |this| this.job().map(Statement::ResumeJob)),
            ("RESET", |this| Ok(Statement::ResetJob { name: this.job()?, keep_output: this.eat("KEEP OUTPUT") })),
            ("SNAPSHOT", |_| Ok(Statement::Snapshot)),
            ("CHECK", |this| this.expect("VIEW").and_then(|()| this.name()).map(Statement::CheckView)),
            ("EXPLAIN", Self::explain),
            ("COPY", Self::copy),
            ("SET", Self::set),
        ];
        self.choose(&rules).ok_or_else(|| self.expected("a statement"))?(self)
    }

    fn at_query(&self) -> bool {
        let keywords = ["SELECT", "WITH", "FROM", "VALUES"];
        keywords.iter().for_each(|keyword| self.offer(keyword));
        self.is_any(0, &keywords) || *self.peek(0) == Token::LParen
    }

    fn transaction(&mut self, statement: Statement) -> Result<Statement> {
        let _ = self.eat("TRANSACTION") || self.eat("WORK");
        Ok(statement)
    }

    fn job(&mut self) -> Result<ObjectName> {
        self.expect("JOB")?;
        self.name()
    }

    fn drop_object(&mut self) -> Result<Statement> {
        let kind = if self.eat("JOB") { ObjectKind::Job } else { self.object_kind()? };
        let (if_exists, name) = (self.eat("IF EXISTS"), self.name()?);
        let cascade = self.choose(&[("CASCADE", true), ("RESTRICT", false)]).unwrap_or(false);
        Ok(Statement::Drop { kind, name, if_exists, cascade })
    }

    fn show(&mut self) -> Result<Show> {
        if self.eat("STATE") {
            self.expect("FOR")?;
            return self.name().map(Show::State);
        }
        if self.eat("CREATE") {
            // The kind is optional, since all kinds share one namespace.
            if self.word(0).is_some() && matches!(self.peek(1), Token::Word(_)) {
                self.object_kind()?;
            }
            return self.name().map(Show::Create);
        }
        self.choose(&[
            ("STREAMS", Show::Streams),
            ("TABLES", Show::Tables),
            ("VIEWS", Show::Views),
            ("JOBS", Show::Jobs),
            ("OPERATORS", Show::Operators),
            ("FUNCTIONS", Show::Functions),
            ("SNAPSHOTS", Show::Snapshots),
        ])
        .ok_or_else(|| self.expected("STREAMS, TABLES, VIEWS, JOBS, OPERATORS, FUNCTIONS, SNAPSHOTS, STATE or CREATE"))
    }

    fn describe(&mut self) -> Result<Statement> {
        match self.peek(0) {
            Token::SingleQuotedString(_) => self.whole_relation().map(Statement::DescribeQuery),
            _ if self.at_query() => self.streaming_query().map(Statement::DescribeQuery),
            _ => self.name().map(Statement::Describe),
        }
    }

    fn explain(&mut self) -> Result<Statement> {
        let (mut analyze, mut format) = (false, None);
        let in_parentheses = !self.at_subquery(0) && self.eat_token(&Token::LParen);
        loop {
            let formats = [("TEXT", ExplainFormat::Text), ("GRAPHVIZ", ExplainFormat::Graphviz)];
            if !analyze && self.eat("ANALYZE") {
                analyze = true;
            } else if format.is_none() && (self.eat("FORMAT") || self.at("GRAPHVIZ")) {
                format = Some(self.choose(&formats).ok_or_else(|| self.expected("TEXT or GRAPHVIZ"))?);
            } else if !(in_parentheses && self.eat_token(&Token::Comma)) {
                break;
            }
        }
        if in_parentheses {
            self.expect_token(&Token::RParen)?;
        }
        let start = self.span();
        let statement = if self.at_query() {
            Statement::Query(self.streaming_query()?)
        } else if self.eat("CREATE") {
            self.create()?
        } else {
            return Err(self.expected("a query or CREATE to explain"));
        };
        if let Statement::CreateStream(create) | Statement::CreateTable(create) = &statement
            && create.query.is_none()
        {
            return Err(ParseError::new("this statement has no query to explain", self.since(start)));
        }
        Ok(Statement::Explain { analyze, format: format.unwrap_or_default(), statement: Box::new(statement) })
    }

    fn copy(&mut self) -> Result<Statement> {
        let query = match self.peek(0) {
            Token::LParen => self.parenthesized(|this| this.one_shot_query("COPY"))?,
            _ => self.whole_relation()?,
        };
        if self.at("FROM") {
            return Err(self.error("COPY ... FROM is not supported").hint("use INSERT INTO name SELECT * FROM 'path'"));
        }
        self.expect("TO")?;
        let (path, path_span) = self.string("a path")?;
        let has_options = self.eat("WITH") || *self.peek(0) == Token::LParen;
        let options = if has_options { self.options()? } else { vec![] };
        Ok(Statement::Copy { query, path, path_span, options })
    }

    fn set(&mut self) -> Result<Statement> {
        let start = self.span();
        if self.eat("TIME ZONE") {
            return self.option_value("time_zone".into(), self.since(start)).map(Statement::Set);
        }
        let (key, key_span) = self.option_key()?;
        if !self.eat("TO") {
            self.expect_token(&Token::Eq)?;
        }
        self.option_value(key, key_span).map(Statement::Set)
    }
}
