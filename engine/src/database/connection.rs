//! One caller's statements, and the transaction that they share.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use parking_lot::Mutex;
use tailrace_sql::{Emit, Parsed, Statement, WithOption};

use super::catalog::{Catalog, Scope, Writable};
use super::define::creation;
use super::write::Transaction;
use super::{Engine, Tenant, Watch};
use crate::error::{Error, Result};
use crate::runtime::{Account, Allowance, Control};

#[derive(Debug)]
pub struct Connection {
    pub(super) engine: Arc<Engine>,
    pub(super) namespace: Arc<str>,
    /// Whose sandbox and limits hold, where the caller is on the network.
    pub(super) tenant: Option<Arc<Tenant>>,
    /// Locked for the whole of a statement.
    pub(super) transaction: Mutex<RefCell<Option<Transaction>>>,
    running: Mutex<Weak<Watch>>,
}

pub enum Reply {
    Rows(Answer),
    Affected(u64),
    Done,
}

/// Rows that are on their way.
pub struct Answer {
    pub schema: SchemaRef,
    pub emit: Option<Emit>,
    pub watch: Arc<Watch>,
}

impl From<RecordBatch> for Answer {
    fn from(rows: RecordBatch) -> Self {
        let (schema, watch) = (rows.schema(), Watch::new("".into(), tailrace_sql::Span::empty()));
        watch.end(watch.send(rows).err());
        Self { schema, emit: None, watch: Arc::new(watch) }
    }
}

/// What one statement runs with.
pub struct Call<'a> {
    pub engine: &'a Arc<Engine>,
    pub namespace: &'a Arc<str>,
    pub tenant: Option<&'a Tenant>,
    /// The statement, where its text is at hand.
    pub parsed: Option<&'a Parsed>,
    pub parameters: &'a [ScalarValue],
    pub watch: &'a Arc<Watch>,
    pub transaction: &'a RefCell<Option<Transaction>>,
}

impl Connection {
    pub fn new(engine: Arc<Engine>, namespace: &str) -> Self {
        Self {
            engine,
            namespace: namespace.into(),
            tenant: None,
            transaction: Mutex::default(),
            running: Mutex::default(),
        }
    }

    /// For a caller on the network.
    #[cfg(feature = "server")]
    pub fn confined(engine: Arc<Engine>, namespace: &Arc<str>) -> Self {
        Self { tenant: Some(engine.tenant(namespace)), ..Self::new(engine, namespace) }
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.lock().get_mut().is_some()
    }

    pub fn interrupt(&self) {
        self.running.lock().upgrade().inspect(|watch| watch.cancel());
    }

    /// Runs a statement of `script`. `after_writes`: the script writes nothing more.
    pub fn run(
        &self,
        script: &Arc<str>,
        parsed: &Parsed,
        parameters: &[ScalarValue],
        after_writes: bool,
    ) -> Result<Reply> {
        let watch = Arc::new(Watch::new(script.clone(), parsed.span));
        self.call(&watch, parameters, |call| {
            Call { parsed: Some(parsed), ..*call }.run(&parsed.statement, after_writes)
        })
    }

    /// Does the work of one statement, which `watch` can stop.
    pub fn call<T>(
        &self,
        watch: &Arc<Watch>,
        parameters: &[ScalarValue],
        work: impl FnOnce(&Call<'_>) -> Result<T>,
    ) -> Result<T> {
        *self.running.lock() = Arc::downgrade(watch);
        watch.control.namespace.get_or_init(|| self.namespace.clone());
        let mut watches = self.engine.watches.lock();
        watches.retain(|other| other.strong_count() > 0);
        watches.push(Arc::downgrade(watch));
        drop(watches);
        let (tenant, transaction) = (self.tenant.as_deref(), &*self.transaction.lock());
        tenant.inspect(|tenant| watch.charge_to(&tenant.memory));
        let call = Call {
            engine: &self.engine,
            namespace: &self.namespace,
            tenant,
            parsed: None,
            parameters,
            watch,
            transaction,
        };
        work(&call).map_err(|error| watch.locate(error))
    }

    /// Inserts the stored columns that `rows` makes.
    pub fn push(&self, name: &str, rows: impl FnOnce(&Writable) -> Result<RecordBatch>) -> Result<()> {
        let object = self.engine.catalog().get(&self.namespace, name, "stream or table")?.clone();
        let stored = rows(object.writable()?)?;
        self.engine
            .insert(
                &object,
                stored,
                None,
                self.transaction.lock().get_mut().as_mut(),
                &Control::within(&self.namespace),
            )
            .map(drop)
    }
}

impl Call<'_> {
    pub fn scope<'a>(&'a self, catalog: &'a Catalog) -> Scope<'a> {
        Scope { parameters: self.parameters, ..Scope::new(self.engine, catalog, self.namespace, self.tenant.is_some()) }
    }

    /// What its working memory counts against.
    pub fn memory(&self) -> Account {
        self.tenant.map(|tenant| tenant.memory.clone()).unwrap_or_default()
    }

    /// `is_awaited`: it runs under the lock, so its steps must be short.
    pub fn allowance(&self, is_awaited: bool) -> Allowance {
        let allowance = Allowance { account: self.memory(), control: Some(self.watch.control.clone()), step: None };
        allowance.with_step_time(self.tenant.filter(|_| is_awaited).map(|tenant| tenant.step_time))
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.borrow().is_some()
    }

    pub fn run(&self, statement: &Statement, after_writes: bool) -> Result<Reply> {
        use Statement as S;
        let shown = |rows: RecordBatch| Reply::Rows(rows.into());
        if after_writes && !self.in_transaction() && matches!(statement, S::Query(_) | S::Copy { .. } | S::CheckView(_))
        {
            self.engine.end_input(&self.watch.control)?;
        }
        match statement {
            S::Query(query) => self.query(query).map(Reply::Rows),
            S::Insert(insert) => self.insert(insert).map(Reply::Affected),
            S::Update(update) => self.update(update).map(Reply::Affected),
            S::Delete(delete) => self.delete(delete).map(Reply::Affected),
            S::Copy { query, path, path_span, options } => {
                let options = self.scope(&self.engine.catalog()).options(options);
                self.copy(query, &options.with("path", path, *path_span)).map(Reply::Affected)
            }
            S::Show(what) => self.show(what).map(shown),
            S::Describe(name) => self.describe(name).map(shown),
            S::DescribeQuery(query) => self.describe_query(query).map(shown),
            S::Explain { analyze, format, statement } => self.explain(statement, *analyze, *format).map(shown),
            S::CheckView(name) => self.check_view(name).map(shown),
            S::Begin if self.in_transaction() => Err(Error::sql("a transaction is already open")),
            S::Begin => {
                *self.transaction.borrow_mut() = Some(Transaction::new(self.memory().charge()));
                Ok(Reply::Done)
            }
            S::Commit | S::Rollback => {
                let open = self.transaction.borrow_mut().take();
                let open = open.ok_or_else(|| Error::sql("no transaction is open").with_hint("BEGIN opens one"))?;
                if matches!(statement, S::Commit) {
                    self.engine.commit_transaction(open, &self.watch.control)?;
                }
                Ok(Reply::Done)
            }
            S::Set(setting) => self.set(setting).map(|()| Reply::Done),
            _ if self.in_transaction() => {
                Err(Error::sql("this statement cannot be part of a transaction").with_hint("COMMIT or ROLLBACK first"))
            }
            _ => self.administer(statement).map(|()| Reply::Done),
        }
    }

    fn administer(&self, statement: &Statement) -> Result<()> {
        match statement {
            Statement::Drop { kind, name, if_exists, cascade } => self.drop_object(*kind, name, *if_exists, *cascade),
            Statement::PauseJob(name) => self.pause(name),
            Statement::ResumeJob(name) => self.resume(name),
            Statement::ResetJob { name, keep_output } => self.reset(name, *keep_output),
            Statement::Snapshot => {
                drop(self.engine.caught_up(&self.watch.control)?);
                self.engine.snapshot(false)
            }
            _ => {
                let (kind, create) =
                    creation(statement).ok_or_else(|| Error::internal("a statement has no meaning"))?;
                self.create(kind, create)
            }
        }
    }

    fn set(&self, setting: &WithOption) -> Result<()> {
        let given = self.scope(&self.engine.catalog()).options(std::slice::from_ref(setting));
        given.allow("SET", &["trace_changes", "step_rows", "snapshot_interval", "time_zone", "timezone"])?;
        let is_zone = matches!(setting.key.as_str(), "time_zone" | "timezone");
        if self.tenant.is_some() && !is_zone {
            return Err(Error::denied(format!(
                "{} is set for the whole server, and so not over the network",
                setting.key
            ))
            .with_hint("set it on the server's command line, or in the script that it starts with"));
        }
        let mut state = self.engine.lock()?;
        let mut settings = self.engine.settings.lock();
        let rows =
            given.parsed("step_rows", "a number above zero", |text| text.parse().ok().filter(|&rows| rows > 0))?;
        settings.step_rows = rows.unwrap_or(settings.step_rows);
        if let Some(interval) = given.wait("snapshot_interval")? {
            settings.snapshot_interval = interval;
            self.engine.snapshot_alarm.ring();
        }
        let switch = [("true", true), ("on", true), ("false", false), ("off", false)];
        if let Some(on) = given.choice("trace_changes", &switch)? {
            settings.trace_changes = on;
            state.jobs.iter_mut().flat_map(|job| &mut job.task).for_each(|task| task.flow.trace(on));
        }
        if is_zone {
            let is_utc =
                |zone: &str| ["utc", "etc/utc", "+00:00"].contains(&zone.to_lowercase().as_str()).then_some(());
            given.parsed(&setting.key, "only 'UTC'; use AT TIME ZONE, or a window's TIME ZONE", is_utc)?;
        }
        Ok(())
    }
}
