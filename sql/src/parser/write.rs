//! `INSERT`, `UPDATE` and `DELETE`.

use sqlparser::tokenizer::{Span, Token};

use super::Cursor;
use super::create::check_distinct;
use crate::ast::{Assignment, ConflictAction, Delete, Insert, OnConflict, Statement, Update};
use crate::error::Result;

impl Cursor<'_, '_> {
    /// What follows `INSERT`.
    pub(super) fn insert(&mut self) -> Result<Statement> {
        self.expect("INTO")?;
        let table = self.name()?;
        let columns = if self.at_subquery(0) { vec![] } else { self.column_names()? };
        check_distinct("column", &columns)?;
        let source = self.one_shot_query("INSERT")?;
        let start = self.span();
        let on_conflict = self.after("ON CONFLICT", |this| this.on_conflict(start))?;
        Ok(Statement::Insert(Insert { table, columns, source, on_conflict }))
    }

    fn on_conflict(&mut self, start: Span) -> Result<OnConflict> {
        let target = self.column_names()?;
        self.expect("DO")?;
        let action = if self.eat("NOTHING") {
            ConflictAction::Nothing
        } else if self.eat("UPDATE") {
            ConflictAction::Update {
                assignments: self.assignments()?,
                selection: self.after("WHERE", Self::plain_expr)?,
            }
        } else {
            return Err(self.expected("NOTHING or UPDATE"));
        };
        Ok(OnConflict { target, action, span: self.since(start) })
    }

    /// What follows `UPDATE`.
    pub(super) fn update(&mut self) -> Result<Statement> {
        let (table, alias, assignments) = (self.name()?, self.relation_alias()?, self.assignments()?);
        if self.at("FROM") {
            return Err(self.error("UPDATE ... FROM is not supported").hint("use a subquery in SET or WHERE"));
        }
        Ok(Statement::Update(Update { table, alias, assignments, selection: self.after("WHERE", Self::plain_expr)? }))
    }

    /// What follows `DELETE`.
    pub(super) fn delete(&mut self) -> Result<Statement> {
        self.expect("FROM")?;
        let (table, alias) = (self.name()?, self.relation_alias()?);
        if self.at("USING") {
            return Err(self.error("DELETE ... USING is not supported").hint("use a subquery in WHERE"));
        }
        Ok(Statement::Delete(Delete { table, alias, selection: self.after("WHERE", Self::plain_expr)? }))
    }

    fn assignments(&mut self) -> Result<Vec<Assignment>> {
        self.expect("SET")?;
        let assignments = self.list(|this| {
            let column = this.ident()?;
            this.expect_token(&Token::Eq)?;
            Ok(Assignment { column, value: this.plain_expr()? })
        })?;
        check_distinct("column", assignments.iter().map(|assignment| &assignment.column))?;
        Ok(assignments)
    }
}
