//! What a client asks about a statement before it runs it: the types of its parameters, and its columns.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use tailrace_sql::sqlparser::ast::{Expr, Ident, SelectItem, SetExpr, Value};
use tailrace_sql::{Assignment, ConflictAction, Emit, Query, Statement};

use super::catalog::{Object, Scope};
use super::connection::{Call, Connection};
use super::define::creation;
use super::output::with_op_column;
use super::{Sql, Watch, show};
use crate::error::Result;
use crate::plan::walk;

/// By the parameter's number. One whose place says nothing of its type is left out.
type Types = HashMap<usize, DataType>;

impl Connection {
    pub fn parameter_types(&self, sql: &Sql) -> Result<Types> {
        self.look_at(sql, |call, statement| call.parameter_types(statement))
    }

    /// `None` for a statement that gives no rows. Nothing is run.
    pub fn columns_of(&self, sql: &Sql) -> Result<Option<SchemaRef>> {
        self.look_at(sql, |call, statement| call.columns_of(statement))
    }

    fn look_at<T>(&self, sql: &Sql, look: impl FnOnce(&Call<'_>, &Statement) -> Result<T>) -> Result<T> {
        let parsed = sql.single()?.0;
        let watch = Arc::new(Watch::new(sql.script.clone(), parsed.span));
        self.call(&watch, &sql.parameters, |call| look(call, &parsed.statement))
    }
}

impl Call<'_> {
    fn columns_of(&self, statement: &Statement) -> Result<Option<SchemaRef>> {
        let catalog = self.engine.catalog();
        Ok(Some(match statement {
            Statement::Query(query) => {
                let schema = self.scope(&catalog).planner().query(query, self.goal_of(query.emit))?.schema;
                if query.emit == Some(Emit::Changes) { with_op_column(&schema)? } else { schema }
            }
            Statement::Show(what) => self.show(what)?.schema(),
            Statement::Describe(name) => self.describe(name)?.schema(),
            Statement::DescribeQuery(query) => self.describe_query(query)?.schema(),
            Statement::Explain { .. } => show::table(vec![("plan", show::texts(&[""; 0], |line| *line))])?.schema(),
            Statement::CheckView(name) => {
                with_op_column(&catalog.resolve(self.namespace, name, "materialized view")?.body()?.schema)?
            }
            _ => return Ok(None),
        }))
    }

    fn parameter_types(&self, statement: &Statement) -> Result<Types> {
        let catalog = self.engine.catalog();
        let scope = self.scope(&catalog);
        let target = |name| Written::new(&scope, catalog.resolve(self.namespace, name, "stream or table")?);
        match statement {
            Statement::Query(query) | Statement::DescribeQuery(query) | Statement::Copy { query, .. } => {
                scope.planner().parameter_types(query)
            }
            Statement::Explain { statement, .. } => self.parameter_types(statement),
            Statement::Insert(insert) => {
                let mut written = target(&insert.table)?;
                let rows: Vec<Vec<&Expr>> = match &*insert.source.body.body {
                    SetExpr::Values(values) => values.rows.iter().map(|row| row.iter().collect()).collect(),
                    SetExpr::Select(select) => vec![select.projection.iter().map_while(selected).collect()],
                    _ => Vec::new(),
                };
                for (position, value) in rows.into_iter().flat_map(|row| row.into_iter().enumerate()) {
                    written
                        .cell(insert.columns.get(position).map_or(Ok(position), |name| written.position(name))?, value);
                }
                if !matches!(*insert.source.body.body, SetExpr::Values(_)) {
                    written.others.clear();
                    written.learn(&insert.source);
                }
                match insert.on_conflict.as_ref().map(|clause| &clause.action) {
                    Some(ConflictAction::Update { assignments, selection }) => {
                        written.edit(None, assignments, selection)
                    }
                    _ => written.edit(None, &[], &None),
                }
            }
            Statement::Update(update) => {
                target(&update.table)?.edit(update.alias.as_ref(), &update.assignments, &update.selection)
            }
            Statement::Delete(delete) => target(&delete.table)?.edit(delete.alias.as_ref(), &[], &delete.selection),
            other => match creation(other).and_then(|(_, create)| create.query.as_ref()) {
                Some(query) => scope.planner().parameter_types(query),
                None => Ok(Types::new()),
            },
        }
    }
}

fn selected(item: &SelectItem) -> Option<&Expr> {
    if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item { Some(expr) } else { None }
}

fn number(expr: &Expr) -> Option<usize> {
    let Expr::Value(value) = expr else { return None };
    if let Value::Placeholder(name) = &value.value { name.strip_prefix('$')?.parse().ok() } else { None }
}

/// The parameters of a write. What cannot be planned here tells nothing, and is refused when it runs.
struct Written<'a> {
    scope: &'a Scope<'a>,
    object: &'a Object,
    stored: SchemaRef,
    types: Types,
    /// Expressions over the object's rows that have parameters within them.
    others: Vec<Expr>,
}

impl<'a> Written<'a> {
    fn new(scope: &'a Scope<'a>, object: &'a Object) -> Result<Self> {
        Ok(Self {
            scope,
            object,
            stored: object.writable()?.layout.stored.clone(),
            types: Types::new(),
            others: Vec::new(),
        })
    }

    fn position(&self, column: &Ident) -> Result<usize> {
        self.object.writable()?.position(&column.value).map_err(|error| error.at(column.span))
    }

    fn cell(&mut self, column: usize, value: &Expr) {
        match number(value).zip(self.stored.fields().get(column)) {
            Some((number, field)) => drop(self.types.entry(number).or_insert_with(|| field.data_type().clone())),
            None => self.within(value),
        }
    }

    fn within(&mut self, expr: &Expr) {
        if walk::read_exprs(expr, |part| number(part).map_or(ControlFlow::Continue(()), ControlFlow::Break)).is_break()
        {
            self.others.push(expr.clone());
        }
    }

    fn learn(&mut self, query: &Query) {
        for (number, data_type) in self.scope.planner().parameter_types(query).unwrap_or_default() {
            self.types.entry(number).or_insert(data_type);
        }
    }

    fn edit(mut self, alias: Option<&Ident>, assignments: &[Assignment], condition: &Option<Expr>) -> Result<Types> {
        for assignment in assignments {
            self.cell(self.position(&assignment.column)?, &assignment.value);
        }
        let name = Ident::with_quote('"', &*self.object.name.local);
        let mut query = tailrace_sql::parse_query(&format!("SELECT 1 FROM {name} AS {}", alias.unwrap_or(&name)))?;
        if let SetExpr::Select(select) = &mut *query.body.body {
            let item = |(expr, index)| SelectItem::ExprWithAlias {
                expr,
                alias: Ident::with_quote('"', format!("value {index}")),
            };
            select.projection.extend(std::mem::take(&mut self.others).into_iter().zip(0..).map(item));
            select.selection.clone_from(condition);
            if select.projection.len() > 1 || condition.is_some() {
                self.learn(&query);
            }
        }
        Ok(self.types)
    }
}
