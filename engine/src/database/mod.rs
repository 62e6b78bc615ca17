//! The catalog, tables, commits, jobs and their scheduler, and every statement. All of it is synchronous.
//!
//! Locks are taken in this order: `snapshot_turn`, `state`, and then any of the small ones.

mod catalog;
mod connection;
mod cursor;
mod ddl;
mod define;
mod extensions;
mod feed;
mod inputs;
mod inspect;
mod job;
mod lookup;
mod options;
mod output;
mod passwords;
#[cfg(feature = "server")]
mod prepare;
mod progress;
mod query;
mod rebuild;
mod record;
mod recovery;
mod registered;
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub mod remote;
mod scheduler;
#[cfg(feature = "server")]
pub mod serving;
mod show;
mod snapshot;
mod sql;
mod state;
mod task;
mod tenant;
pub mod threads;
mod watch;
mod write;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use chrono::{DateTime, Utc};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::catalog::Catalog;
pub use self::connection::{Answer, Connection, Reply};
pub use self::cursor::Cursor;
#[cfg(feature = "server")]
pub use self::define::creation;
pub use self::options::{Mode, Options, Replay};
use self::passwords::Passwords;
pub use self::progress::{JobInfo, JobStatus, Progress};
pub use self::registered::contract::{Fetched, Sink, Source};
use self::scheduler::Alarm;
#[cfg(feature = "server")]
pub use self::show::type_name;
pub use self::show::{snapshot_table, table};
pub use self::sql::Sql;
use self::state::State;
use self::tenant::Tenant;
#[cfg(feature = "server")]
pub use self::tenant::{Grant, size_in_words};
pub use self::watch::Watch;
use crate::connectors::{self, Resolver, SinkRequest};
use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::runtime::{AtEnd, DEFAULT_STEP_ROWS, Environment, Reading};
use crate::storage::Storage;
use crate::time::{SECOND, Time};

/// The namespace of a caller that names none.
pub const DEFAULT_NAMESPACE: &str = "";

/// An open database.
pub struct Engine {
    options: Options,
    session: SessionState,
    environment: Environment,
    resolver: Resolver,
    /// By namespace, made when first needed.
    tenants: Mutex<BTreeMap<Arc<str>, Arc<Tenant>>>,
    settings: Mutex<Settings>,
    /// `None` in memory, and after closing.
    storage: Mutex<Option<Arc<Storage>>>,
    /// `None` in memory. Only who has the `snapshot_turn` locks it.
    passwords: Option<Mutex<Passwords>>,
    snapshot_turn: Mutex<()>,
    state: Mutex<State>,
    /// Signalled, with `state`, when a feed may have more for a named subscriber.
    has_moved: Condvar,
    /// The catalog and the jobs as they were last seen, for callers that should not wait for `state`.
    catalog: Mutex<Arc<Catalog>>,
    board: Mutex<Vec<JobInfo>>,
    row_ids: AtomicU64,
    object_ids: AtomicU64,
    /// The running statements.
    watches: Mutex<Vec<Weak<Watch>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    job_alarm: Alarm,
    snapshot_alarm: Alarm,
}

/// What `SET` changes.
#[derive(Debug, Clone, Copy)]
struct Settings {
    step_rows: usize,
    snapshot_interval: Duration,
    trace_changes: bool,
}

pub fn time_of(moment: DateTime<Utc>) -> Time {
    Time::from(moment.timestamp()) * SECOND + Time::from(moment.timestamp_subsec_nanos())
}

pub fn moment_of(time: Time) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(time.div_euclid(SECOND).try_into().ok()?, time.rem_euclid(SECOND) as u32)
}

impl Engine {
    pub fn open(options: Options) -> Result<Arc<Self>> {
        if let Some(remote) = &options.remote {
            if matches!(options.mode, Mode::Live) {
                return Err(Error::sql("a cluster cannot follow sources")
                    .with_hint("use it for a replay, or with --until-caught-up"));
            }
            remote.check()?;
        }
        let threads = options.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        let mut runtime = RuntimeEnvBuilder::new();
        if let Some(bytes) = options.memory_limit {
            runtime = runtime.with_memory_pool(Arc::new(GreedyMemoryPool::new(bytes)));
        }
        let runtime = runtime.build_arc()?;
        let environment = Environment { memory: runtime.memory_pool.clone(), ..Environment::new(Pool::new(threads)) };
        let mut session = crate::plan::session(runtime, threads)?;
        options.extensions.register_functions(&mut session)?;
        let resolver = options.resolver.clone();
        let open = |location: &String| Storage::open(&resolver.resolve(location)?).map(Arc::new);
        let storage = options.location.as_ref().map(open).transpose()?;
        let passwords = storage.as_ref().map(|storage| Passwords::open(storage.secrets())).transpose()?;
        let is_live = matches!(options.mode, Mode::Live);
        let (is_held, is_durable) = (options.hold_jobs, storage.is_some());
        let engine = Arc::new_cyclic(|engine| {
            session.register_udtf(inspect::STATE_FUNCTION, Arc::new(inspect::StateFunction(engine.clone())));
            Self {
                settings: Mutex::new(Settings {
                    step_rows: options.step_rows.unwrap_or(DEFAULT_STEP_ROWS),
                    snapshot_interval: options.snapshot_interval,
                    trace_changes: false,
                }),
                options,
                session,
                environment,
                resolver,
                tenants: Mutex::default(),
                storage: Mutex::new(storage.clone()),
                passwords: passwords.map(Mutex::new),
                snapshot_turn: Mutex::default(),
                state: Mutex::new(State { is_held, is_durable, logs_failures: is_live, ..State::default() }),
                has_moved: Condvar::new(),
                catalog: Mutex::default(),
                board: Mutex::default(),
                row_ids: AtomicU64::new(storage.as_ref().map_or(1, |storage| storage.next_id())),
                object_ids: AtomicU64::default(),
                watches: Mutex::default(),
                threads: Mutex::default(),
                job_alarm: Alarm::default(),
                snapshot_alarm: Alarm::default(),
            }
        });
        if let Some(storage) = storage {
            engine.recover(&storage)?;
            engine.start_threads()?;
        }
        Ok(engine)
    }

    /// The state, unless the database is closed.
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        state.closed.clone().map_or(Ok(state), Err)
    }

    fn catalog(&self) -> Arc<Catalog> {
        self.catalog.lock().clone()
    }

    fn storage(&self) -> Option<Arc<Storage>> {
        self.storage.lock().clone()
    }

    pub fn is_live(&self) -> bool {
        matches!(self.options.mode, Mode::Live)
    }

    fn is_replay(&self) -> bool {
        matches!(self.options.mode, Mode::Replay(_))
    }

    /// Whether a small write would wait for no disk, source or lock.
    pub fn writes_at_once(&self) -> bool {
        self.is_live() && self.options.location.is_none() && !self.state.is_locked()
    }

    fn now(&self) -> Time {
        self.environment.clock.now()
    }

    fn new_object_id(&self) -> u64 {
        self.object_ids.fetch_add(1, Ordering::Relaxed)
    }

    /// How a job or an `EMIT` query reads its sources.
    fn reading(&self, label: String) -> Reading {
        let reading = Reading { label, ..Reading::default() };
        match &self.options.mode {
            Mode::Live => Reading { at_end: AtEnd::Follow, ..reading },
            Mode::UntilCaughtUp { close_before } => {
                Reading { at_end: AtEnd::Stop { close_before: close_before.map(time_of) }, ..reading }
            }
            Mode::Replay(replay) => Reading {
                from: replay.from.map(time_of),
                to: replay.to.map(time_of),
                keep_late: replay.keep_late,
                ..reading
            },
        }
    }

    fn sink_request(&self, schema: &SchemaRef, job: Option<String>, options: &connectors::Options) -> SinkRequest {
        SinkRequest {
            schema: schema.clone(),
            job,
            outbox: None,
            resolver: options.resolver().clone(),
            pool: self.environment.pool.clone(),
        }
    }

    /// Every job, as of now or, while a long step runs, as last seen.
    pub fn jobs(&self) -> Vec<JobInfo> {
        if let Some(state) = self.state.try_lock_for(scheduler::REFRESH) {
            *self.board.lock() = state.jobs.iter().map(job::Job::info).collect();
        }
        self.board.lock().clone()
    }

    /// The same for one namespace.
    pub fn jobs_in(&self, namespace: &str) -> Vec<JobInfo> {
        self.jobs().into_iter().filter(|job| &*job.namespace == namespace).collect()
    }

    /// Why the database takes no more calls. During a long step it is taken to be open.
    #[cfg(feature = "server")]
    pub fn closed(&self) -> Option<Error> {
        self.state.try_lock().and_then(|state| state.closed.clone())
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("location", &self.options.location).finish_non_exhaustive()
    }
}
