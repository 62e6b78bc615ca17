//! A namespace's sandbox and limits, which hold for all that is *confined*: statements from the network, and the
//! objects that they define, for as long as those exist.

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::SessionState;
use tailrace_sql::Create;

use super::Engine;
use super::catalog::{Catalog, Object};
use crate::connectors::{Resolver, Sandbox};
use crate::error::{Error, Result};
use crate::plan::{Room, guard_inflating};
use crate::runtime::{Account, Allowance, Environment};

/// The most rows in a step of a confined job, since the other tenants wait for it.
const STEP_ROWS: usize = 65_536;

/// About how much memory a definition takes, once it is parsed and planned, for each byte of its text.
const BYTES_PER_CHARACTER: usize = 64;

/// What the server's config gives a tenant.
#[derive(Debug, Clone)]
pub struct Grant {
    pub sandbox: Arc<Sandbox>,
    pub jobs: usize,
    pub memory: usize,
    pub stored_state: usize,
    pub step_time: Duration,
}

impl Default for Grant {
    /// For a namespace that no config names: its objects keep running, and reach nothing outside.
    fn default() -> Self {
        let most = usize::MAX;
        Self { sandbox: Arc::default(), jobs: most, memory: most, stored_state: most, step_time: Duration::MAX }
    }
}

/// Tells a table function whose query it is in.
#[derive(Debug)]
pub struct Namespace(pub Arc<str>);

#[derive(Debug)]
pub struct Tenant {
    pub resolver: Resolver,
    /// What its statements are planned with.
    pub session: SessionState,
    /// Its running statements and open transactions.
    pub memory: Account,
    /// Its logs, tables and views, and the state of its jobs.
    pub stored: Account,
    /// The same count, with room for what jobs make of the last writes that were let in.
    stored_by_jobs: Account,
    jobs: usize,
    pub step_time: Duration,
}

/// `1536` as `1536 bytes`, and `2 << 20` as `2MB`.
pub fn size_in_words(bytes: usize) -> String {
    let unit = [(30, "GB"), (20, "MB"), (10, "KB")].into_iter().find(|(power, _)| bytes.is_multiple_of(1 << power));
    unit.map_or_else(|| format!("{bytes} bytes"), |(power, unit)| format!("{}{unit}", bytes >> power))
}

impl Tenant {
    fn new(engine: &Engine, namespace: &Arc<str>) -> Self {
        let grant = engine.options.grants.get(namespace).cloned().unwrap_or_default();
        let mut session = engine.session.clone();
        session.config_mut().set_extension(Arc::new(Namespace(namespace.clone())));
        let over = |key: &str, most: usize, hint: &str| {
            Error::limit(format!("this tenant's {key} limit of {} is reached", size_in_words(most))).with_hint(hint)
        };
        let busy = over("memory", grant.memory, "ask for fewer rows or groups at a time, or run fewer statements");
        let full = over("stored_state", grant.stored_state, "delete rows, drop objects, or set a retention or a TTL");
        let stored = Account::default().limited(grant.stored_state, full.clone());
        let memory = Account::default().limited(grant.memory, busy);
        // Jobs call these functions too, so what statements hold just now does not count.
        let room = memory.clone();
        guard_inflating(&mut session, &(Arc::new(move |bytes| room.check_size(bytes)) as Room));
        Self {
            resolver: engine.resolver.confined(grant.sandbox),
            session,
            memory,
            stored_by_jobs: stored.limited(grant.stored_state.saturating_add(grant.stored_state / 4), full),
            stored,
            jobs: grant.jobs,
            step_time: grant.step_time,
        }
    }

    /// Refuses a definition that `namespace`, which is this tenant's, has no room for, or that could not be read back.
    pub fn check_definition(&self, catalog: &Catalog, namespace: &str, create: &Create) -> Result<()> {
        let texts = catalog.within(namespace).map(|object| &object.create).chain([create]);
        let bytes = texts.map(|own| own.canonical.len() * BYTES_PER_CHARACTER).sum::<usize>();
        // Rows do not count here, since a new definition may be what frees them.
        self.stored.check_size(bytes)?;
        // The stored text may be longer than the given one, and no tenant's objects would open without it.
        let unreadable = |error| Error::from(error).unplaced().context("the definition cannot be stored");
        tailrace_sql::parse(&create.canonical).map(drop).map_err(unreadable)
    }

    /// Refuses one more job in `namespace`, which is this tenant's.
    pub fn check_room_for_job(&self, catalog: &Catalog, namespace: &str) -> Result<()> {
        if catalog.within(namespace).filter(|object| object.is_job()).count() < self.jobs {
            return self.stored.check_room(0);
        }
        Err(Error::limit(format!("this tenant's jobs limit of {} is reached", self.jobs))
            .with_hint("drop one; paused, finished and failed jobs count too"))
    }
}

impl Engine {
    pub fn tenant(&self, namespace: &Arc<str>) -> Arc<Tenant> {
        let mut tenants = self.tenants.lock();
        tenants.entry(namespace.clone()).or_insert_with(|| Arc::new(Tenant::new(self, namespace))).clone()
    }

    /// The tenant whose sandbox and limits hold, if any do.
    pub fn confinement(&self, namespace: &Arc<str>, is_confined: bool) -> Option<Arc<Tenant>> {
        is_confined.then(|| self.tenant(namespace))
    }

    pub(super) fn resolver_of(&self, namespace: &Arc<str>, is_confined: bool) -> Resolver {
        self.confinement(namespace, is_confined).map_or(self.resolver.clone(), |tenant| tenant.resolver.clone())
    }

    /// What an object's rows and state count against. The operator's own jobs are counted, and never stopped.
    pub(super) fn account_of(&self, object: &Object) -> Account {
        if !object.is_confined && self.options.grants.is_empty() {
            return Account::default();
        }
        let tenant = self.tenant(&object.name.namespace);
        match (object.is_job(), object.is_confined) {
            (false, _) => tenant.stored.clone(),
            (true, true) => tenant.stored_by_jobs.clone(),
            (true, false) => tenant.stored.unlimited(),
        }
    }

    pub(super) fn job_environment(&self, job: &Object) -> Environment {
        let step_time = self.confinement(&job.name.namespace, job.is_confined).map(|tenant| tenant.step_time);
        self.environment(Allowance { account: self.account_of(job), ..Allowance::default() }.with_step_time(step_time))
    }

    pub(super) fn environment(&self, allowance: Allowance) -> Environment {
        let most = if allowance.step.is_some() { STEP_ROWS } else { usize::MAX };
        Environment { step_rows: self.settings.lock().step_rows.min(most), allowance, ..self.environment.clone() }
    }
}
