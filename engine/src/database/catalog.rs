//! The named objects, and the view of them that the planner gets.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::PhysicalExpr;
use tailrace_sql::sqlparser::ast::{Ident, ObjectName, Spanned};
use tailrace_sql::{Create, ObjectKind, Span, WithOption};

use super::feed::FeedPlan;
use super::record::{Columns, Inferred};
use super::{DEFAULT_NAMESPACE, Engine, Tenant};
use crate::connectors::{Options, Source, SourcePolicy};
use crate::error::{Error, Result};
use crate::plan::{self, Layout, Node, Planned, Planner, Relation};

/// An object's name. Objects see only those of their own namespace, which by default is the empty one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub namespace: Arc<str>,
    pub local: Arc<str>,
}

impl Name {
    pub fn parse(namespace: &Arc<str>, name: &ObjectName) -> Result<Self> {
        let local = match &name.0[..] {
            [only] => only.as_ident().map(normalized).filter(|local| !local.is_empty() && !local.contains('.')),
            _ => None,
        };
        let refused = || Error::sql(format!("{name} cannot name an object")).with_hint("use one name, without dots");
        Ok(Self { namespace: namespace.clone(), local: local.ok_or_else(|| refused().at(name.span()))?.into() })
    }

    pub fn is_qualified(&self, qualified: &str) -> bool {
        qualified.rsplit_once('.').unwrap_or(("", qualified)) == (&*self.namespace, &*self.local)
    }

    /// What storage calls it.
    pub fn qualified(&self) -> String {
        if self.namespace.is_empty() { self.local.to_string() } else { format!("{}.{}", self.namespace, self.local) }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.local)
    }
}

pub fn normalized(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// The position of a column, whose name may be in another letter case.
pub fn column_position(schema: &Schema, name: &str) -> Result<usize> {
    let names = || schema.fields().iter().map(|field| field.name().as_str());
    let found = names().position(|own| own == name).or_else(|| names().position(|own| own.eq_ignore_ascii_case(name)));
    found.ok_or_else(|| Error::sql(format!("there is no column {name}")).suggesting(name, names()))
}

#[derive(Debug)]
pub struct Object {
    /// Tells it from an earlier object of the same name. A new definition that keeps the rows keeps the id.
    pub id: u64,
    pub name: Name,
    pub kind: ObjectKind,
    pub create: Create,
    /// It was defined over the network, so its tenant's sandbox and limits hold for it.
    pub is_confined: bool,
    pub inferred: Inferred,
    /// The names of all objects that it reads, through others too.
    pub reads: BTreeSet<String>,
    /// An error where a saved definition cannot be planned here, as when a function is not registered.
    pub body: Result<Body>,
}

#[derive(Debug, Clone)]
pub struct Body {
    pub schema: SchemaRef,
    /// `None` for a sink.
    pub relation: Option<Relation>,
    pub feed: Option<FeedPlan>,
    pub writable: Option<Writable>,
    pub job: Option<JobPlan>,
}

/// What a write to a log or table goes by.
#[derive(Debug, Clone)]
pub struct Writable {
    pub layout: Arc<Layout>,
    /// For each stored column.
    pub defaults: Vec<Option<Arc<dyn PhysicalExpr>>>,
    /// Positions among all columns.
    pub not_null: Vec<usize>,
}

#[derive(Debug, Clone)]
pub struct JobPlan {
    pub planned: Planned,
    pub root: Arc<Node>,
    /// The output's columns, with `_op` if it has that.
    pub schema: SchemaRef,
}

impl Object {
    pub fn body(&self) -> Result<&Body> {
        self.body.as_ref().map_err(|error| error.clone().context(format!("{self} cannot be used")))
    }

    /// Logs an error that names it, with its tenant.
    pub fn warn(&self, error: &Error) {
        match &*self.name.namespace {
            DEFAULT_NAMESPACE => tracing::warn!("{error}"),
            tenant => tracing::warn!("tenant {tenant}: {error}"),
        }
    }

    pub fn is_job(&self) -> bool {
        self.create.query.is_some() && !matches!(self.kind, ObjectKind::View | ObjectKind::Table)
    }

    pub fn depends_on(&self, other: &Name) -> bool {
        self.name.namespace == other.namespace && self.reads.contains(&*other.local)
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.keyword().to_lowercase(), self.name)
    }
}

/// The objects, each after all that it reads. A change makes a new catalog, so planning needs no lock.
#[derive(Debug, Clone, Default)]
pub struct Catalog {
    pub objects: Vec<Arc<Object>>,
}

impl Catalog {
    pub fn within<'a>(&'a self, namespace: &str) -> impl Iterator<Item = &'a Arc<Object>> {
        self.objects.iter().filter(move |object| &*object.name.namespace == namespace)
    }

    /// The object of this name, or else of this name in another letter case.
    pub fn find(&self, namespace: &str, name: &str) -> Option<&Arc<Object>> {
        let exact = self.within(namespace).find(|object| &*object.name.local == name);
        exact.or_else(|| self.within(namespace).find(|object| object.name.local.eq_ignore_ascii_case(name)))
    }

    /// `what` says what was expected: `job`.
    pub fn get(&self, namespace: &str, name: &str, what: &str) -> Result<&Arc<Object>> {
        let names = self.within(namespace).map(|object| &*object.name.local);
        self.find(namespace, name)
            .ok_or_else(|| Error::sql(format!("there is no {what} {name}")).suggesting(name, names))
    }

    pub fn resolve(&self, namespace: &Arc<str>, name: &ObjectName, what: &str) -> Result<&Arc<Object>> {
        self.get(namespace, &Name::parse(namespace, name)?.local, what).map_err(|error| error.at(name.span()))
    }

    pub fn job(&self, namespace: &Arc<str>, name: &ObjectName) -> Result<&Arc<Object>> {
        let object = self.resolve(namespace, name, "job")?;
        let refused = || Error::sql(format!("{object} is not a job")).with_hint("SHOW JOBS lists them").at(name.span());
        if object.is_job() { Ok(object) } else { Err(refused()) }
    }

    /// `object` and then all that read it, in order.
    pub fn with_dependents(&self, object: &Arc<Object>) -> Vec<Arc<Object>> {
        let dependents = self.objects.iter().filter(|other| other.depends_on(&object.name));
        [object].into_iter().chain(dependents).cloned().collect()
    }

    pub fn without(&self, gone: &[Arc<Object>]) -> Self {
        let stays = |object: &&Arc<Object>| !gone.iter().any(|other| other.id == object.id);
        Self { objects: self.objects.iter().filter(stays).cloned().collect() }
    }
}

/// What one statement or definition is planned against.
pub struct Scope<'a> {
    pub engine: &'a Engine,
    pub catalog: &'a Catalog,
    pub namespace: &'a Arc<str>,
    /// `None` for the operator's own SQL.
    pub tenant: Option<Arc<Tenant>>,
    pub parameters: &'a [ScalarValue],
    pub inferred: RefCell<Inferred>,
}

impl<'a> Scope<'a> {
    pub fn new(engine: &'a Engine, catalog: &'a Catalog, namespace: &'a Arc<str>, is_confined: bool) -> Self {
        let tenant = engine.confinement(namespace, is_confined);
        Self { engine, catalog, namespace, tenant, parameters: &[], inferred: RefCell::default() }
    }

    /// Options of the statement or definition, within its sandbox.
    pub fn options(&self, given: &[WithOption]) -> Options {
        Options::new(given).within(self.tenant.as_ref().map_or(&self.engine.resolver, |tenant| &tenant.resolver))
    }

    pub fn planner(&self) -> Planner<'_> {
        let session = self.tenant.as_ref().map_or(&self.engine.session, |tenant| &tenant.session);
        let operators = &self.engine.options.extensions.operators;
        Planner { catalog: self, session, operators, parameters: self.parameters }
    }

    /// Declares a source. Without `columns` they are inferred, once, and remembered under `key`.
    pub fn source(
        &self,
        key: &str,
        options: &Options,
        columns: Option<SchemaRef>,
    ) -> Result<(Arc<dyn Source>, SourcePolicy)> {
        let remembered = self.inferred.borrow().get(key).map(Columns::schema).transpose()?;
        let columns = columns.or(remembered);
        let infers = columns.is_none();
        let (source, policy) = self.engine.source(options, columns)?;
        if infers {
            self.inferred.borrow_mut().insert(key.into(), Columns::of(&source.schema(), source.hidden_columns()));
        }
        Ok((source, policy))
    }
}

impl plan::Catalog for Scope<'_> {
    fn relation(&self, name: &str) -> Result<Option<Relation>> {
        let Some(object) = self.catalog.find(self.namespace, name) else {
            return Ok(self
                .engine
                .options
                .extensions
                .providers
                .get(&name.to_lowercase())
                .cloned()
                .map(Relation::Provider));
        };
        let unreadable = || Error::sql(format!("{object} cannot be read")).with_hint("query its path: FROM 'path'");
        object.body()?.relation.clone().ok_or_else(unreadable).map(Some)
    }

    fn names(&self) -> Vec<String> {
        let objects = self.catalog.within(self.namespace).map(|object| object.name.to_string());
        objects.chain(self.engine.options.extensions.providers.keys().cloned()).collect()
    }

    fn is_confined(&self) -> bool {
        self.tenant.is_some()
    }

    fn path(&self, path: &str, is_confined: bool) -> Result<Relation> {
        let resolver = self.engine.resolver_of(self.namespace, is_confined);
        let (source, policy) = self.source(path, &Options::of_path(path, Span::empty()).within(&resolver), None)?;
        let layout = Arc::new(self.planner().layout(source.schema(), source.hidden_columns(), &[], None)?);
        Ok(Relation::Source { source, policy, layout, is_table: false })
    }
}
