//! Names in any letter case. Columns are planned in lower case, and get their spelling back in the result.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Fields};
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    self, ExcludeSelectItem, Expr, Ident, JoinConstraint, JoinOperator, ObjectName, ObjectNamePart, SelectItem,
    Spanned, TableFactor, VisitorMut,
};
use tailrace_sql::{Clause, JoinOn, Query, Span};

use super::scope::{call, function_name};
use super::visit;
use crate::error::{Error, Result};
use crate::plan::walk;

/// An identifier as DataFusion takes it.
pub fn normalized(ident: &Ident) -> String {
    if ident.quote_style.is_some() { ident.value.clone() } else { ident.value.to_ascii_lowercase() }
}

/// The names that columns are planned under. Those that differ in case alone stay as they are.
pub fn folded(spelled: &[String]) -> Vec<String> {
    let mut uses = HashMap::<String, usize>::new();
    spelled.iter().for_each(|name| *uses.entry(name.to_lowercase()).or_default() += 1);
    spelled.iter().map(|name| if uses[&name.to_lowercase()] > 1 { name.clone() } else { name.to_lowercase() }).collect()
}

/// Numbers the repeats of a name: `v`, `v_1`.
pub fn distinct(names: Vec<String>) -> Vec<String> {
    let (mut taken, mut seen): (HashSet<String>, HashSet<String>) = (names.iter().cloned().collect(), HashSet::new());
    let unique = |name: String| match seen.insert(name.clone()) {
        true => name,
        false => (1..).map(|n| format!("{name}_{n}")).find(|other| taken.insert(other.clone())).unwrap_or(name),
    };
    names.into_iter().map(unique).collect()
}

/// The names in one query and in the relations that it reads.
#[derive(Debug, Default)]
pub struct Names {
    /// The spelling of each column and alias, by the name that it is planned under.
    spellings: HashMap<String, String>,
    /// The spelling of struct fields, by their lower case.
    nested: HashMap<String, String>,
    qualifiers: HashSet<String>,
    uses: HashMap<String, Span>,
}

impl Names {
    pub fn add_relation(&mut self, name: &str, spelled: &[String], fields: &Fields) {
        self.qualifiers.insert(name.to_string());
        for (planned, spelled) in folded(spelled).into_iter().zip(spelled) {
            self.spellings.entry(planned).or_insert_with(|| spelled.clone());
        }
        fields.iter().for_each(|field| self.add_nested(field.data_type()));
    }

    fn add_nested(&mut self, data_type: &DataType) {
        match data_type {
            DataType::Struct(fields) => fields.iter().for_each(|field| {
                self.nested.entry(field.name().to_lowercase()).or_insert_with(|| field.name().clone());
                self.add_nested(field.data_type());
            }),
            DataType::List(item) | DataType::LargeList(item) => self.add_nested(item.data_type()),
            _ => {}
        }
    }

    /// Whether a relation has such a column, or the query such an alias.
    pub fn is_known(&self, name: &str) -> bool {
        self.spellings.contains_key(name)
    }

    pub fn spelling(&self, planned: &str) -> String {
        self.spellings.get(planned).map_or(planned, String::as_str).to_string()
    }

    /// Where a column is named: `exact` if DataFusion knows it, else at its first use.
    pub fn first_use(&self, name: &str, exact: Option<datafusion::common::Span>) -> Span {
        let place = |at: datafusion::common::Location| (at.line, at.column).into();
        let exact = exact.map(|span| Span::new(place(span.start), place(span.end)));
        exact.or(self.uses.get(name).copied()).unwrap_or(Span::empty())
    }

    pub fn fold(&mut self, query: &mut Query, session: &SessionState) -> Result<()> {
        visit(query, &mut Declarations(self))?;
        for clause in &mut query.clauses {
            match clause {
                Clause::Call { alias, alias_columns, .. } => {
                    self.qualifiers.extend(alias.iter().map(normalized));
                    alias_columns.iter_mut().for_each(|column| self.declare(column));
                }
                Clause::Within { constraint: JoinOn::Using(columns), .. }
                | Clause::Asof { constraint: JoinOn::Using(columns), .. } => {
                    columns.iter_mut().for_each(|column| self.column(column));
                }
                _ => {}
            }
        }
        visit(query, &mut Uses(self, session))
    }

    pub fn fold_expr(&mut self, expr: &mut Expr, session: &SessionState) -> Result<()> {
        walk::edit(expr, &mut Uses(self, session)).break_value().map_or(Ok(()), Err)
    }

    fn declare(&mut self, alias: &mut Ident) {
        let (spelled, lower) = (normalized(alias), alias.value.to_lowercase());
        let clashes = alias.quote_style.is_some() && self.uses.insert(lower.clone(), alias.span).is_some();
        let planned = if clashes && self.spelling(&lower) != spelled { spelled.clone() } else { lower };
        self.spellings.insert(planned.clone(), spelled);
        *alias = Ident::with_quote_and_span('"', alias.span, planned);
    }

    fn column(&mut self, ident: &mut Ident) {
        let lower = ident.value.to_lowercase();
        if self.is_known(&ident.value) && ident.value != lower {
            ident.quote_style = Some('"');
        } else if self.is_known(&lower) {
            ident.value = lower;
        }
        self.uses.entry(normalized(ident)).or_insert(ident.span);
    }

    fn columns(&mut self, names: &mut [ObjectName]) {
        for part in names.iter_mut().flat_map(|name| &mut name.0) {
            if let ObjectNamePart::Identifier(ident) = part {
                self.column(ident);
            }
        }
    }

    fn field(&self, ident: &mut Ident) {
        if let (None, Some(spelled)) = (ident.quote_style, self.nested.get(&ident.value.to_lowercase())) {
            *ident = Ident::with_quote_and_span('"', ident.span, spelled);
        }
    }

    fn joins(&mut self, item: &mut ast::TableWithJoins) {
        use JoinOperator::*;
        for join in &mut item.joins {
            if let Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on)
            | Semi(on) | LeftSemi(on) | RightSemi(on) | Anti(on) | LeftAnti(on) | RightAnti(on) =
                &mut join.join_operator
                && let JoinConstraint::Using(columns) = on
            {
                self.columns(columns);
            }
        }
    }
}

/// The name or alias of a relation in `FROM`.
pub fn qualifier(factor: &TableFactor) -> Option<String> {
    match factor {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::UNNEST { alias: Some(alias), .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } => Some(normalized(&alias.name)),
        TableFactor::Table { name, .. } => name.0.last()?.as_ident().map(normalized),
        _ => None,
    }
}

/// The first pass: aliases.
struct Declarations<'a>(&'a mut Names);

impl VisitorMut for Declarations<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let named = query.with.iter_mut().flat_map(|with| &mut with.cte_tables);
        named.flat_map(|cte| &mut cte.alias.columns).for_each(|column| self.0.declare(&mut column.name));
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        for item in &mut select.projection {
            if let SelectItem::ExprWithAlias { expr, alias } = item
                && !matches!(expr, Expr::Identifier(ident) if normalized(ident) == normalized(alias) && ident.value.starts_with('_'))
            {
                self.0.declare(alias);
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        self.0.qualifiers.extend(qualifier(factor));
        if let TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::UNNEST { alias: Some(alias), .. }
        | TableFactor::NestedJoin { alias: Some(alias), .. } = factor
        {
            alias.columns.iter_mut().for_each(|column| self.0.declare(&mut column.name));
        }
        ControlFlow::Continue(())
    }
}

/// DataFusion sees no outer column between square brackets, but does in the call that they stand for.
fn list_as_call(expr: &mut Expr) {
    let Expr::Array(list) = expr else { return };
    *expr = call(Ident::new("make_array"), std::mem::take(&mut list.elem));
}

/// The second pass: references to columns and functions.
struct Uses<'a>(&'a mut Names, &'a SessionState);

impl Uses<'_> {
    /// `SqlToRel` drops these from a call of a scalar function without a word.
    fn check_function(&self, function: &ast::Function) -> Result<()> {
        let Some(name) = function_name(function) else { return Ok(()) };
        let has_clauses = matches!(&function.args, ast::FunctionArguments::List(list)
            if list.duplicate_treatment.is_some() || !list.clauses.is_empty());
        let modified = has_clauses || function.filter.is_some() || function.null_treatment.is_some();
        if (modified || function.over.is_some()) && self.1.scalar_functions().contains_key(&name) {
            let message = format!("{name} is not an aggregate, so it takes no DISTINCT, FILTER, ORDER BY or OVER");
            return Err(Error::sql(message).at(function.name.span()));
        }
        Ok(())
    }
}

impl VisitorMut for Uses<'_> {
    type Break = Error;

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        select.from.iter_mut().for_each(|item| self.0.joins(item));
        for item in &mut select.projection {
            let (SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options)) = item else { continue };
            match &mut options.opt_exclude {
                Some(ExcludeSelectItem::Single(name)) => self.0.columns(std::slice::from_mut(name)),
                Some(ExcludeSelectItem::Multiple(names)) => self.0.columns(names),
                None => {}
            }
            if let Some(except) = &mut options.opt_except {
                except.additional_elements.iter_mut().chain([&mut except.first_element]).for_each(|c| self.0.column(c));
            }
            let replaced = options.opt_replace.iter_mut().flat_map(|replace| &mut replace.items);
            replaced.for_each(|item| self.0.column(&mut item.column_name));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            self.0.joins(table_with_joins);
        }
        if let TableFactor::UNNEST { array_exprs, .. } = factor {
            array_exprs.iter_mut().for_each(list_as_call);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match expr {
            Expr::Identifier(ident) => self.0.column(ident),
            Expr::CompoundIdentifier(parts) if parts.len() > 1 => {
                let column = usize::from(self.0.qualifiers.contains(&normalized(&parts[0])));
                self.0.column(&mut parts[column]);
                parts[column + 1..].iter_mut().for_each(|part| self.0.field(part));
            }
            Expr::Function(function) => {
                return self.check_function(function).map_or_else(ControlFlow::Break, ControlFlow::Continue);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}
