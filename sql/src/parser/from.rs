//! `FROM`: relations, aliases and joins, with `JOIN WITHIN` and `ASOF JOIN` turned into markers.

use sqlparser::ast::{
    Ident, Join, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableAliasColumnDef, TableFactor,
    TableFunctionArgs, TableWithJoins,
};
use sqlparser::keywords::{Keyword, RESERVED_FOR_TABLE_ALIAS};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Span, Token};

use super::Cursor;
use super::query::bare_query;
use crate::ast::{Clause, JoinKind, JoinOn};
use crate::error::{ParseError, Result};
use crate::keywords::AFTER_ALIAS;
use crate::limits::MAX_CLAUSES;
use crate::marker;

type MakeOperator = fn(JoinConstraint) -> JoinOperator;

const JOIN_KINDS: [(&str, MakeOperator); 12] = [
    ("INNER", JoinOperator::Inner),
    ("CROSS", JoinOperator::CrossJoin),
    ("LEFT SEMI", JoinOperator::LeftSemi),
    ("LEFT ANTI", JoinOperator::LeftAnti),
    ("LEFT OUTER", JoinOperator::LeftOuter),
    ("LEFT", JoinOperator::Left),
    ("RIGHT SEMI", JoinOperator::RightSemi),
    ("RIGHT ANTI", JoinOperator::RightAnti),
    ("RIGHT OUTER", JoinOperator::RightOuter),
    ("RIGHT", JoinOperator::Right),
    ("SEMI", JoinOperator::LeftSemi),
    ("ANTI", JoinOperator::LeftAnti),
];

impl Cursor<'_, '_> {
    /// The list after `FROM`.
    pub(super) fn relations(&mut self) -> Result<Vec<TableWithJoins>> {
        let mut items = Vec::new();
        loop {
            let chain = self.join_chain(&mut items)?;
            items.push(chain);
            if !self.eat_token(&Token::Comma) {
                return Ok(items);
            }
        }
    }

    /// A relation with its joins and calls. A `CALL` takes in the `earlier` items of the list too.
    fn join_chain(&mut self, earlier: &mut Vec<TableWithJoins>) -> Result<TableWithJoins> {
        let mut chain = alone(self.relation()?);
        loop {
            let start = self.span();
            if self.eat("CALL") {
                let call = self.call(start)?;
                chain = self.add_clause(call, vec![operand(earlier.drain(..).chain([chain]))])?;
            } else if self.eat("ASOF") {
                let left_outer = self.eat("LEFT OUTER") || self.eat("LEFT");
                self.expect("JOIN")?;
                let right = self.relation()?;
                let clause = Clause::Asof { left_outer, constraint: self.join_on()?, span: self.since(start) };
                chain = self.add_clause(clause, vec![operand([chain]), right])?;
            } else if self.eat("NATURAL") {
                let operator = self.join_operator()?.ok_or_else(|| self.expected("JOIN"))?;
                let join_operator = operator(JoinConstraint::Natural);
                if matches!(join_operator, JoinOperator::CrossJoin(_)) {
                    return Err(ParseError::new("a CROSS JOIN cannot be NATURAL", self.since(start)));
                }
                chain.joins.push(Join { relation: self.relation()?, global: false, join_operator });
            } else if let Some(operator) = self.join_operator()? {
                let relation = self.relation()?;
                if self.eat("WITHIN") {
                    let clause = self.within(&operator(JoinConstraint::None), start)?;
                    chain = self.add_clause(clause, vec![operand([chain]), relation])?;
                } else if let JoinOperator::CrossJoin(_) = operator(JoinConstraint::None) {
                    chain.joins.push(marker::cross_join(relation));
                } else {
                    chain.joins.push(Join {
                        relation,
                        global: false,
                        join_operator: operator(self.join_constraint()?),
                    });
                }
            } else if self.at("WITHIN") {
                return Err(self.error("WITHIN is out of place").hint("write a JOIN b WITHIN 5 MINUTES ON ..."));
            } else {
                return Ok(chain);
            }
        }
    }

    /// Records a streaming clause and returns its marker.
    pub(super) fn add_clause(&mut self, clause: Clause, operands: Vec<TableFactor>) -> Result<TableWithJoins> {
        let mut clauses = self.shared.clauses.borrow_mut();
        // When sqlparser backtracks over a subquery, its clauses are read again.
        let index = clauses.iter().position(|seen| seen.span() == clause.span()).unwrap_or(clauses.len());
        if index == MAX_CLAUSES {
            let message = format!("too many streaming clauses: the limit is {MAX_CLAUSES} in a statement");
            return Err(ParseError::new(message, clause.span()));
        }
        if index == clauses.len() {
            clauses.push(clause);
        }
        Ok(alone(marker::wrap(index, operands)))
    }

    /// `[kind] JOIN`, if it is next.
    pub(super) fn join_operator(&mut self) -> Result<Option<MakeOperator>> {
        let is_full = self.eat("FULL OUTER") || self.eat("FULL");
        match if is_full { Some(JoinOperator::FullOuter as MakeOperator) } else { self.choose(&JOIN_KINDS) } {
            Some(_) if self.at("ASOF") => Err(self.expected("JOIN").hint("write ASOF LEFT JOIN")),
            Some(operator) => self.expect("JOIN").map(|()| Some(operator)),
            None => Ok(self.eat("JOIN").then_some(JoinOperator::Join)),
        }
    }

    pub(super) fn join_constraint(&mut self) -> Result<JoinConstraint> {
        self.offer("USING");
        let is_given = self.at("USING") || self.at_on();
        if is_given { self.join_on().map(Into::into) } else { Ok(JoinConstraint::None) }
    }

    /// Whether `ON` is next, other than an `INSERT`'s `ON CONFLICT`.
    pub(super) fn at_on(&self) -> bool {
        self.at("ON") && !(self.at("ON CONFLICT") && (*self.peek(2) == Token::LParen || self.is_any(2, &["DO"])))
    }

    fn join_on(&mut self) -> Result<JoinOn> {
        if self.eat("USING") {
            return Ok(JoinOn::Using(self.parenthesized(|this| this.list(Self::ident))?));
        }
        self.expect("ON")?;
        Ok(JoinOn::On(self.expr()?))
    }

    /// What follows `WITHIN`.
    fn within(&mut self, operator: &JoinOperator, start: Span) -> Result<Clause> {
        let kind = match operator {
            JoinOperator::Join(_) | JoinOperator::Inner(_) => JoinKind::Inner,
            JoinOperator::Left(_) | JoinOperator::LeftOuter(_) => JoinKind::Left,
            JoinOperator::Right(_) | JoinOperator::RightOuter(_) => JoinKind::Right,
            JoinOperator::FullOuter(_) => JoinKind::Full,
            _ => return Err(ParseError::new("WITHIN needs an INNER, LEFT, RIGHT or FULL join", self.since(start))),
        };
        let is_pair = self.eat_token(&Token::LParen);
        let before = self.duration()?;
        let after = if is_pair && self.eat_token(&Token::Comma) { self.duration()? } else { before };
        if is_pair {
            self.expect_token(&Token::RParen)?;
        }
        let grace = self.after("GRACE PERIOD", Self::duration)?.unwrap_or(0);
        Ok(Clause::Within { kind, before, after, grace, constraint: self.join_on()?, span: self.since(start) })
    }

    pub(super) fn relation(&mut self) -> Result<TableFactor> {
        let lateral = self.eat("LATERAL");
        let is_call = *self.peek(1) == Token::LParen;
        if self.at_subquery(0) {
            let subquery = self.parenthesized(Self::query)?;
            Ok(TableFactor::Derived { lateral, subquery, alias: self.table_alias()?, sample: None })
        } else if is_call && self.eat("VALUES") {
            let subquery = bare_query(self.values()?);
            Ok(TableFactor::Derived { lateral, subquery, alias: self.table_alias()?, sample: None })
        } else if is_call && self.eat("UNNEST") {
            let array_exprs = self.parenthesized(|this| this.list(Self::expr))?;
            let with_ordinality = self.eat("WITH ORDINALITY");
            let alias = self.table_alias()?;
            Ok(TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_offset_alias: None, with_ordinality })
        } else if is_call && self.at("TABLE") {
            Err(self
                .error("TABLE(...) is not supported")
                .hint("a window is written FROM s WINDOW TUMBLING (SIZE 1 HOUR)"))
        } else if lateral {
            let (name, args) = (self.name()?, self.function_args()?);
            Ok(TableFactor::Function { lateral, name, args, with_ordinality: false, alias: self.table_alias()? })
        } else if *self.peek(0) == Token::LParen {
            let table_with_joins = Box::new(self.parenthesized(|this| this.join_chain(&mut Vec::new()))?);
            Ok(match self.table_alias()? {
                None => operand([*table_with_joins]),
                alias => TableFactor::NestedJoin { table_with_joins, alias },
            })
        } else {
            let name = self.relation_name()?;
            let args = (*self.peek(0) == Token::LParen).then(|| self.function_args()).transpose()?;
            Ok(table(name, args.map(|args| TableFunctionArgs { args, settings: None }), self.table_alias()?))
        }
    }

    fn function_args(&mut self) -> Result<Vec<sqlparser::ast::FunctionArg>> {
        self.arguments(|this| this.delegate(Parser::parse_function_args))
    }

    /// A name, or a path as one identifier in single quotes.
    pub(super) fn relation_name(&mut self) -> Result<ObjectName> {
        match self.eat_string() {
            Some((path, span)) => Ok(Ident::with_quote_and_span('\'', span, path).into()),
            None if self.is_any(0, &["SELECT", "WHERE", "JOIN"]) || !matches!(self.peek(0), Token::Word(_)) => {
                Err(self.expected("a name, a quoted path or a subquery"))
            }
            None => self.name(),
        }
    }

    fn table_alias(&mut self) -> Result<Option<TableAlias>> {
        let alias = match self.relation_alias()? {
            Some(name) => Some(table_alias(name, self.column_names()?)),
            None => None,
        };
        if self.at("WITH") || self.at("PARTITION") {
            return Err(self
                .error("table hints and options are not supported in FROM")
                .hint("declare options with CREATE STREAM name WITH (...)"));
        }
        Ok(alias)
    }

    pub(super) fn relation_alias(&mut self) -> Result<Option<Ident>> {
        self.alias(RESERVED_FOR_TABLE_ALIAS)
    }

    /// `[AS] name`, where a name without `AS` is not `reserved` and does not begin a streaming clause.
    pub(super) fn alias(&mut self, reserved: &[Keyword]) -> Result<Option<Ident>> {
        if self.eat("AS") {
            return self.ident().map(Some);
        }
        match self.peek(0) {
            Token::Word(word) if reserved.contains(&word.keyword) => Ok(None),
            Token::Word(_) if self.is_any(0, &["CALL", "EMIT"]) && self.begins_clause() => Ok(None),
            Token::Word(_)
                if self.at("WITHIN") && self.at_duration(1 + usize::from(*self.peek(1) == Token::LParen)) =>
            {
                Ok(None)
            }
            Token::Word(_) => {
                self.shared.after_bare_alias.set(Some(self.index() + 1));
                self.ident().map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Whether the word that is next is followed by one that could not follow an alias.
    pub(super) fn begins_clause(&self) -> bool {
        matches!(self.peek(1), Token::Word(_)) && !self.is_any(1, AFTER_ALIAS)
    }
}

pub(super) fn alone(relation: TableFactor) -> TableWithJoins {
    TableWithJoins { relation, joins: vec![] }
}

/// One or more items of a `FROM` list as a single factor.
pub(super) fn operand(items: impl IntoIterator<Item = TableWithJoins>) -> TableFactor {
    let joined = items.into_iter().reduce(|mut left, right| {
        left.joins.push(marker::cross_join(operand([right])));
        left
    });
    match joined.expect("an operand has a relation") {
        TableWithJoins { relation, joins } if joins.is_empty() => relation,
        joined => TableFactor::NestedJoin { table_with_joins: Box::new(joined), alias: None },
    }
}

pub(super) fn table(name: ObjectName, args: Option<TableFunctionArgs>, alias: Option<TableAlias>) -> TableFactor {
    TableFactor::Table {
        name,
        alias,
        args,
        with_hints: vec![],
        version: None,
        with_ordinality: false,
        partitions: vec![],
        json_path: None,
        sample: None,
        index_hints: vec![],
    }
}

pub(super) fn table_alias(name: Ident, columns: Vec<Ident>) -> TableAlias {
    let columns = columns.into_iter().map(|name| TableAliasColumnDef { name, data_type: None }).collect();
    TableAlias { explicit: true, name, columns, at: None }
}
