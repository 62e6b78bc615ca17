//! From a syntax tree to a logical plan: resolves relations, views and names around DataFusion's `SqlToRel`.

mod call;
mod clashes;
mod clauses;
mod context;
mod grouping;
mod hidden;
mod named_windows;
mod names;
mod respell;
mod scope;
mod select_list;
mod using;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::planner::PlannerContext;
use datafusion::sql::sqlparser::ast::{self, Spanned, TableFactor, VisitorMut};
use tailrace_sql::{Query, Span};

use self::context::{Context, located};
use self::names::Names;
pub use self::names::normalized;
use super::compile::Compiler;
use super::logical::Leaf;
use super::{Planner, Relation, provider};
use crate::error::{Error, Result};
use crate::plan::walk;

const MAX_VIEW_DEPTH: usize = 64;

/// A relation as a query sees it.
#[derive(Debug, Clone)]
pub struct Resolved {
    /// Its names are in lower case.
    pub plan: LogicalPlan,
    /// Its columns' names as they are spelled.
    pub spelled: Vec<String>,
    hidden: Vec<String>,
}

/// Binds one statement's query, and the views beneath it.
pub struct Binder<'a> {
    planner: &'a Planner<'a>,
    compiler: &'a Compiler,
    /// By key, and by whether it is a path in confined text.
    resolved: RefCell<HashMap<(String, bool), Option<Resolved>>>,
    /// Of the statement, or of the view being bound.
    is_confined: Cell<bool>,
    open_views: RefCell<Vec<String>>,
    pub reads: RefCell<BTreeSet<String>>,
}

/// Applies a visitor to a query's body and to the expressions of its clauses.
fn visit<V: VisitorMut<Break = Error>>(query: &mut Query, visitor: &mut V) -> Result<()> {
    let in_clauses = query.clauses.iter_mut().flat_map(|clause| clause.exprs_mut());
    match in_clauses.into_iter().try_for_each(|expr| walk::edit(expr, visitor)) {
        ControlFlow::Continue(()) => walk::edit(&mut query.body, visitor).break_value().map_or(Ok(()), Err),
        ControlFlow::Break(error) => Err(error),
    }
}

/// Finds the relations that a query names, and gives each quoted path a name.
struct Relations<'a> {
    binder: &'a Binder<'a>,
    /// The names of the `WITH` queries in scope, a list for each open query, with how many are defined so far.
    scopes: Vec<(Vec<(String, Span)>, bool)>,
    found: HashMap<String, Resolved>,
}

impl Relations<'_> {
    fn is_with_query(&self, name: &str, at: Span) -> bool {
        let in_scope = |(queries, recursive): &(Vec<(String, Span)>, bool)| {
            queries.iter().any(|(other, closing)| other == name && (*recursive || closing.start <= at.start))
        };
        self.scopes.iter().any(in_scope)
    }

    fn resolve(&mut self, name: &mut ast::ObjectName, alias: &mut Option<ast::TableAlias>) -> Result<()> {
        let span = name.span();
        let [ast::ObjectNamePart::Identifier(ident)] = &mut name.0[..] else {
            return Err(Error::sql(format!("{name} has more than one part, but there are no schemas")).at(span));
        };
        let key = if ident.quote_style == Some('\'') {
            let file = ident.value.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
            let stem = file.split('.').next().filter(|stem| stem.starts_with(char::is_alphabetic));
            let name = ast::Ident::new(stem.map_or_else(|| format!("file_{}", self.found.len() + 1), String::from));
            alias.get_or_insert(ast::TableAlias { explicit: true, name, columns: Vec::new(), at: None });
            *ident = ast::Ident::with_quote_and_span('"', span, format!("'{}'", ident.value));
            ident.value.clone()
        } else if self.is_with_query(&normalized(ident), span) {
            return Ok(());
        } else {
            normalized(ident)
        };
        let Some(resolved) = self.binder.resolve(&key).map_err(|error| error.at(span))? else {
            let error = Error::sql(format!("there is no stream, table or view named {key}")).at(span);
            let names = self.binder.planner.catalog.names();
            let with_queries = self.scopes.iter().flat_map(|(queries, _)| queries).map(|(name, _)| name);
            return Err(error.suggesting(&key, names.iter().chain(with_queries).map(String::as_str)));
        };
        self.found.insert(key, resolved);
        Ok(())
    }
}

impl VisitorMut for Relations<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let named = query.with.iter().flat_map(|with| &with.cte_tables);
        let named = named.map(|cte| (normalized(&cte.alias.name), cte.closing_paren_token.0.span)).collect();
        self.scopes.push((named, query.with.as_ref().is_some_and(|with| with.recursive)));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut ast::Query) -> ControlFlow<Error> {
        // The outermost scope stays for the subqueries inside clauses.
        if self.scopes.len() > 1 {
            self.scopes.pop();
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, alias, args: None, .. } = factor else { return ControlFlow::Continue(()) };
        self.resolve(name, alias).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

impl<'a> Binder<'a> {
    pub fn new(planner: &'a Planner<'a>, compiler: &'a Compiler) -> Self {
        let (resolved, open_views, reads) = Default::default();
        Self { planner, compiler, resolved, is_confined: planner.catalog.is_confined().into(), open_views, reads }
    }

    pub fn query(&self, query: &Query) -> Result<Resolved> {
        let (prepared, found) = self.find_relations(query)?;
        match self.plan(prepared, found, false) {
            Err(error) if clashes::is_clash(&error) => {
                let (prepared, found) = self.find_relations(query)?;
                self.plan(prepared, found, true)
            }
            planned => planned,
        }
    }

    fn find_relations(&self, query: &Query) -> Result<(Query, HashMap<String, Resolved>)> {
        let mut query = query.clone();
        let mut relations = Relations { binder: self, scopes: Vec::new(), found: HashMap::new() };
        let _ = relations.pre_visit_query(&mut query.body);
        visit(&mut query, &mut relations)?;
        Ok((query, relations.found))
    }

    fn plan(&self, mut query: Query, relations: HashMap<String, Resolved>, has_clash: bool) -> Result<Resolved> {
        let session = self.planner.session;
        visit(&mut query, &mut respell::Respeller)?;
        named_windows::write_out(&mut query, session)?;
        let mut found: Vec<_> = relations.iter().collect();
        found.sort_by_key(|(name, _)| *name);

        let mut names = Names::default();
        for (name, resolved) in &found {
            names.add_relation(name, &resolved.spelled, resolved.plan.schema().fields());
        }
        names.fold(&mut query, session)?;
        let hidden = found.iter().flat_map(|(_, resolved)| resolved.hidden.iter().cloned());
        let shown = hidden::show(&mut query, hidden, &names)?;
        grouping::group_by_windows(&mut query, session, &names)?;
        if has_clash {
            visit(&mut query, &mut clashes::Separator)?;
        }
        select_list::add_aliases(&mut query, session)?;
        let first_free_marker = query.clauses.len() + shown.len();
        let merging = using::mark(&mut query, session, first_free_marker)?;

        let Query { body, clauses, span, .. } = query;
        let (compiler, operators) = (self.compiler.clone(), self.planner.operators.clone());
        let clauses = clauses::ClausePlanner {
            clauses,
            shown: shown.clone(),
            merging,
            compiler,
            operators,
            handed_back: false.into(),
        };
        let context = Context::new(self.planner, relations, Some(Arc::new(clauses)));
        let plan =
            context.sql().sql_statement_to_plan_with_context(ast::Statement::Query(body), &mut self.planner_context());
        let plan = plan.and_then(using::untagged);
        let plan = plan.map_err(|error| located(error, &names).at(span))?;
        let spelled = plan
            .schema()
            .fields()
            .iter()
            .map(|field| using::plain(&hidden::plain_name(names.spelling(field.name()), &shown)))
            .collect();
        Ok(Resolved { plan, spelled, hidden: Vec::new() })
    }

    /// Left to itself, DataFusion takes the interval in `ts + $1` for a timestamp.
    fn planner_context(&self) -> PlannerContext {
        let types = self.planner.parameters.iter().map(|value| value.data_type());
        let field = |own: DataType| matches!(own, DataType::Interval(_)).then(|| Arc::new(Field::new("", own, true)));
        PlannerContext::new().with_prepare_param_data_types(types.map(field).collect())
    }

    /// A key in single quotes is a path.
    fn resolve(&self, key: &str) -> Result<Option<Resolved>> {
        let path = key.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
        let known_as = (key.to_string(), path.is_some() && self.is_confined.get());
        if let Some(known) = self.resolved.borrow().get(&known_as) {
            return Ok(known.clone());
        }
        let relation = match path {
            Some(path) => Some(self.planner.catalog.path(path, self.is_confined.get())?),
            None => self.planner.catalog.relation(key)?,
        };
        if path.is_none() && relation.is_some() {
            self.reads.borrow_mut().insert(key.to_string());
        }
        let resolved = relation.map(|relation| self.open(path.unwrap_or(key), relation)).transpose()?;
        self.resolved.borrow_mut().insert(known_as, resolved.clone());
        Ok(resolved)
    }

    fn open(&self, name: &str, relation: Relation) -> Result<Resolved> {
        match relation {
            Relation::View { query, columns, is_confined } => {
                let outer = self.is_confined.replace(is_confined);
                let view = self.view(name, &query, &columns);
                self.is_confined.set(outer);
                view
            }
            Relation::Provider(table) => leaf(name, provider::relation(table, self.planner.session)),
            other => leaf(name, other),
        }
    }

    fn view(&self, name: &str, query: &Query, columns: &[String]) -> Result<Resolved> {
        if self.open_views.borrow().iter().any(|open| open == name) {
            return Err(Error::sql(format!("the view {name} reads itself")));
        }
        if self.open_views.borrow().len() == MAX_VIEW_DEPTH {
            return Err(Error::limit(format!("views are nested more than {MAX_VIEW_DEPTH} deep")));
        }
        self.open_views.borrow_mut().push(name.to_string());
        let bound = self.query(query);
        self.open_views.borrow_mut().pop();
        let Resolved { plan, mut spelled, .. } = bound.map_err(Error::unplaced)?;
        if columns.len() > spelled.len() {
            return Err(Error::sql(format!("{name} names {} columns, but has {}", columns.len(), spelled.len())));
        }
        spelled[..columns.len()].clone_from_slice(columns);
        let spelled = names::distinct(spelled);
        let renamed = plan.schema().columns().into_iter().zip(names::folded(&spelled));
        let plan =
            LogicalPlanBuilder::from(plan).project(renamed.map(|(column, name)| Expr::Column(column).alias(name)));
        Ok(Resolved { plan: plan?.build()?, spelled, hidden: Vec::new() })
    }

    /// The expression, and the schema that it is over: the relations' columns, one after another.
    pub fn expression(&self, expr: &ast::Expr, over: &[(&str, &Schema)]) -> Result<(Expr, DFSchema)> {
        let (mut names, mut fields, mut expr) = (Names::default(), Vec::new(), expr.clone());
        for (name, schema) in over {
            let spelled: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
            names.add_relation(name, &spelled, schema.fields());
            let qualifier = Some(TableReference::bare(*name));
            fields.extend(folded_schema(schema).fields().iter().map(|field| (qualifier.clone(), field.clone())));
        }
        walk::edit(&mut expr, &mut respell::Respeller).break_value().map_or(Ok(()), Err)?;
        names.fold_expr(&mut expr, self.planner.session)?;
        let schema = DFSchema::new_with_metadata(fields, Default::default())?;
        let (span, context) = (expr.span(), Context::new(self.planner, HashMap::new(), None));
        // A bare name that several relations share means the first one's, as in `ON CONFLICT DO UPDATE`.
        let _ = walk::edit_exprs(&mut expr, |expr| {
            if let (ast::Expr::Identifier(ident), [(first, _), _, ..]) = (&*expr, over)
                && schema.qualified_fields_with_unqualified_name(&normalized(ident)).len() > 1
            {
                *expr = ast::Expr::CompoundIdentifier(vec![ast::Ident::with_quote('"', *first), ident.clone()]);
            }
            ControlFlow::<()>::Continue(())
        });
        let bound = context.sql().sql_to_expr(expr, &schema, &mut self.planner_context());
        let bound = bound.map_err(|error| located(error, &names).at(span))?;
        Ok((self.compiler.prepare(bound, &schema).map_err(|error| error.at(span))?, schema))
    }

    pub fn data_type(&self, declared: &ast::DataType) -> Result<DataType> {
        let column = ast::ColumnDef { name: "column".into(), data_type: declared.clone(), options: Vec::new() };
        let schema = Context::new(self.planner, HashMap::new(), None).sql().build_schema(vec![column])?;
        Ok(schema.field(0).data_type().clone())
    }
}

/// The schema that the planner works with: names in lower case, and nothing taken on trust.
fn folded_schema(schema: &Schema) -> SchemaRef {
    let spelled: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
    let fields = names::folded(&spelled).into_iter().zip(schema.fields());
    Arc::new(Schema::new(
        fields.map(|(name, field)| Field::new(name, field.data_type().clone(), true)).collect::<Vec<_>>(),
    ))
}

fn leaf(name: &str, relation: Relation) -> Result<Resolved> {
    let (schema, hidden) = match &relation {
        Relation::Source { source, layout, .. } => (layout.schema.clone(), source.hidden_columns()),
        Relation::Stored { schema, .. } => (schema.clone(), 0),
        _ => return Err(Error::internal(format!("{name} is neither a source nor stored"))),
    };
    let mut spelled: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
    let hidden = spelled.split_off(spelled.len() - hidden);
    let leaf = Leaf { name: name.to_string(), relation, schema: folded_schema(&schema) };
    let scan = LogicalPlanBuilder::scan(TableReference::bare(name), Arc::new(leaf), None)?;
    let visible: Vec<Column> = scan.schema().columns().into_iter().take(spelled.len()).collect();
    let plan = if hidden.is_empty() { scan } else { scan.project(visible.into_iter().map(Expr::Column))? };
    Ok(Resolved { plan: plan.build()?, spelled, hidden })
}

pub use self::names::distinct as distinct_names;
