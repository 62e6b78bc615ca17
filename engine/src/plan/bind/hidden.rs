//! Hidden columns such as `_watermark` and `_file`. They are in no schema, so that `*` leaves them out; a `SELECT`
//! that names one gets it added to that relation, under a name of its own.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{
    self, ExcludeSelectItem, Ident, ObjectName, SelectItem, TableFactor, VisitMut, VisitorMut,
};
use tailrace_sql::{Clause, Query, Span, marker};

use super::names::{Names, normalized, qualifier};
use crate::error::{Error, Result};
use crate::plan::logical::{self, Streaming, WATERMARK};
use crate::plan::{derive, time_columns, walk};

/// A hidden column that a relation is to show. Its marker's index follows those of the clauses.
#[derive(Debug, Clone)]
pub struct Shown {
    column: String,
    relation: usize,
    name: String,
    span: Span,
}

/// Rewrites the uses of `hidden` columns and `_watermark`, unless a real column or an alias has that name.
pub fn show(query: &mut Query, hidden: impl Iterator<Item = String>, names: &Names) -> Result<Vec<Shown>> {
    let hidden = hidden.chain([WATERMARK.to_string()]).filter(|name| !names.is_known(name)).collect();
    let mut shower = Shower { hidden, clauses: &mut query.clauses, shown: Vec::new() };
    walk::edit(&mut query.body, &mut shower).break_value().map_or(Ok(shower.shown), Err)
}

struct Shower<'a> {
    hidden: HashSet<String>,
    clauses: &'a mut [Clause],
    shown: Vec<Shown>,
}

/// Collects the plain relations of a `FROM` item, and the indices of its clauses.
fn flatten<'a>(item: &'a mut ast::TableWithJoins, relations: &mut Vec<&'a mut TableFactor>, markers: &mut Vec<usize>) {
    for factor in [&mut item.relation].into_iter().chain(item.joins.iter_mut().map(|join| &mut join.relation)) {
        markers.extend(marker::unwrap(factor).map(|(index, _)| index));
        match factor {
            TableFactor::NestedJoin { table_with_joins, alias: None } => flatten(table_with_joins, relations, markers),
            TableFactor::TableFunction { .. } => {}
            plain => relations.push(plain),
        }
    }
}

pub fn relations(select: &mut ast::Select) -> (Vec<&mut TableFactor>, Vec<usize>) {
    let (mut relations, mut markers) = (Vec::new(), Vec::new());
    select.from.iter_mut().for_each(|item| flatten(item, &mut relations, &mut markers));
    (relations, markers)
}

impl Shower<'_> {
    fn hidden_name<'e>(&self, expr: &'e ast::Expr) -> Option<(Option<&'e Ident>, &'e Ident)> {
        let named = match expr {
            ast::Expr::Identifier(column) => (None, column),
            ast::Expr::CompoundIdentifier(parts) if parts.len() == 2 => (Some(&parts[0]), &parts[1]),
            _ => return None,
        };
        self.hidden.contains(&normalized(named.1)).then_some(named)
    }

    /// Renames the hidden columns in `part` of a `SELECT` whose own start at `first` in `shown`.
    fn rename(&mut self, part: &mut impl VisitMut, qualifiers: &[Option<String>], first: usize) {
        let _ = walk::edit_exprs(part, |expr| {
            if let Some((relation, column)) = self.hidden_name(expr)
                && let Some(relation) =
                    qualifiers.iter().position(|q| relation.is_none_or(|r| *q == Some(normalized(r))))
            {
                let (span, column) = (column.span, normalized(column));
                let known =
                    self.shown[first..].iter().find(|shown| shown.column == column && shown.relation == relation);
                let name = known.map(|shown| shown.name.clone()).unwrap_or_else(|| {
                    let name = format!("{column}#{}", self.shown.len());
                    self.shown.push(Shown { column, relation, name: name.clone(), span });
                    name
                });
                *expr = ast::Expr::Identifier(Ident::with_quote_and_span('"', span, name));
            }
            ControlFlow::<()>::Continue(())
        });
    }

    fn show(&mut self, select: &mut ast::Select, order_by: Option<&mut ast::OrderBy>) {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && let Some((_, column)) = self.hidden_name(expr)
            {
                *item = SelectItem::ExprWithAlias { alias: column.clone(), expr: expr.clone() };
            }
        }
        let (plain, markers) = relations(select);
        let (qualifiers, first): (Vec<_>, _) =
            (plain.iter().map(|factor| qualifier(factor)).collect(), self.shown.len());
        self.rename(select, &qualifiers, first);
        if let Some(order_by) = order_by {
            self.rename(order_by, &qualifiers, first);
        }
        let clauses = std::mem::take(&mut self.clauses);
        for index in markers {
            let exprs = clauses.get_mut(index).into_iter().flat_map(Clause::exprs_mut);
            exprs.for_each(|expr| self.rename(expr, &qualifiers, first));
        }
        self.clauses = clauses;
        for (index, shown) in self.shown.iter().enumerate().skip(first) {
            let factor = relations(select).0.swap_remove(shown.relation);
            *factor = marker::wrap(self.clauses.len() + index, vec![factor.clone()]);
            for item in &mut select.projection {
                if let SelectItem::Wildcard(options) = item {
                    let mut excluded = match options.opt_exclude.take() {
                        Some(ExcludeSelectItem::Single(name)) => vec![name],
                        Some(ExcludeSelectItem::Multiple(names)) => names,
                        None => Vec::new(),
                    };
                    excluded.push(ObjectName::from(Ident::with_quote('"', &shown.name)));
                    options.opt_exclude = Some(ExcludeSelectItem::Multiple(excluded));
                }
            }
        }
    }

    fn show_all(&mut self, body: &mut ast::SetExpr, order_by: Option<&mut ast::OrderBy>) {
        match body {
            ast::SetExpr::Select(select) => self.show(select, order_by),
            ast::SetExpr::SetOperation { left, right, .. } => {
                self.show_all(left, None);
                self.show_all(right, None);
            }
            _ => {}
        }
    }
}

impl VisitorMut for Shower<'_> {
    type Break = Error;

    /// Inner queries come first, so what is left to rename is this query's own.
    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        self.show_all(&mut query.body, query.order_by.as_mut());
        ControlFlow::Continue(())
    }
}

/// A result column's name, with the hidden columns in it as they are written.
pub fn plain_name(name: String, shown: &[Shown]) -> String {
    shown.iter().rev().fold(name, |name, shown| name.replace(&shown.name, &shown.column))
}

impl Shown {
    /// `relation` with this column added.
    pub fn add_to(&self, relation: LogicalPlan) -> Result<LogicalPlan> {
        let mut columns: Vec<_> = relation.schema().columns().into_iter().map(Expr::Column).collect();
        if let Some((wider, column)) = widen(&relation, &self.column)? {
            columns.push(Expr::Column(column).alias(&self.name));
            return Ok(LogicalPlanBuilder::from(wider).project(columns)?.build()?);
        }
        if self.column != WATERMARK {
            let error = Error::sql(format!("this relation has no column {}", self.column)).at(self.span);
            return Err(error.with_hint("put the name or alias of the stream before it"));
        }
        let time = time_columns::event_time(&relation, &derive::shape(&relation)?, "").ok();
        let data_type = time.map(|time| time.get_type(relation.schema())).transpose()?;
        let data_type = data_type.unwrap_or(DataType::Timestamp(TimeUnit::Microsecond, None));
        let added = vec![(None, Arc::new(Field::new(&self.name, data_type, true)))];
        Ok(Streaming::new(Arc::new(logical::Clause::ShowWatermark), self.span, vec![relation], Vec::new(), added)?
            .into())
    }
}

/// `plan` with the column `name`, if it has one or its projections have only left it out.
fn widen(plan: &LogicalPlan, name: &str) -> Result<Option<(LogicalPlan, Column)>> {
    if let Some(column) = plan.schema().columns_with_unqualified_name(name).into_iter().next() {
        return Ok(Some((plan.clone(), column)));
    }
    let input = match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => plan.inputs()[0],
        _ if Streaming::of(plan).is_some_and(|node| matches!(*node.clause, logical::Clause::ShowWatermark)) => {
            plan.inputs()[0]
        }
        _ => return Ok(None),
    };
    let Some((input, column)) = widen(input, name)? else { return Ok(None) };
    let wider = match plan {
        LogicalPlan::Projection(projection) => {
            let exprs = projection.expr.iter().cloned().chain([Expr::Column(column)]);
            LogicalPlanBuilder::from(input).project(exprs)?.build()?
        }
        _ => plan.with_new_exprs(plan.expressions(), vec![input])?,
    };
    widen(&wider, name)
}
