//! `CREATE`, `DROP`, and `PAUSE`, `RESUME` and `RESET JOB`. Each ends with a snapshot, which makes it durable.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tailrace_sql::sqlparser::ast::{ObjectName, Spanned};
use tailrace_sql::{Create, ObjectKind};

use super::catalog::{Catalog, Name, Object, Scope};
use super::connection::Call;
use super::output::feed_of;
use super::passwords::has_password;
use super::rebuild::{Rereading, Start};
use super::snapshot::Turn;
use super::state::State;
use super::{Engine, JobStatus, write};
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::runtime::bytes_of;

/// How long a job that has been reset waits for a `CREATE OR REPLACE`.
const REST: Duration = Duration::from_secs(1);

impl Call<'_> {
    pub fn create(&self, kind: ObjectKind, create: &Create) -> Result<()> {
        if self.has_nothing_to_create(&self.engine.catalog(), kind, create)? {
            return Ok(());
        }
        self.tenant
            .iter()
            .try_for_each(|tenant| tenant.check_definition(&self.engine.catalog(), self.namespace, create))?;
        // The query of a table runs first, since catching up may need to take snapshots.
        let query = create.query.as_ref().filter(|_| kind == ObjectKind::Table);
        let rows = query.map(|query| self.collect(query)).transpose()?;
        let (engine, turn) = (self.engine, self.engine.snapshot_turn.lock());
        let before = engine.catalog();
        if self.has_nothing_to_create(&before, kind, create)? {
            return Ok(());
        }
        let old = before.find(self.namespace, &Name::parse(self.namespace, &create.name)?.local);
        let affected = old.map_or_else(Vec::new, |old| before.with_dependents(old));
        let (catalog, defined) = self.redefine(&before, &affected, kind, create)?;
        let table = rows.map(|rows| write::first_rows(&defined[0], rows)).transpose()?;
        table.iter().try_for_each(|rows| engine.account_of(&defined[0]).check_room(bytes_of(rows)))?;
        if let Some(tenant) = self.tenant.filter(|_| old.is_none() && defined[0].is_job()) {
            tenant.check_room_for_job(&before, self.namespace)?;
        }
        let rereading = old.and_then(|old| Rereading::of(old, &defined[0]));
        engine.change(&turn, &affected, |state| {
            let (mut starts, mut afresh) = (Vec::new(), Vec::new());
            for (index, new) in defined.iter().enumerate() {
                let start_of = |old: &Arc<Object>| state.start_of(old, new, &afresh, rereading.as_ref());
                let start = affected.get(index).map_or(Ok(Start::Afresh), start_of)?;
                if start == Start::Afresh && (state.feeds.contains_key(&new.id) || new.body()?.feed.is_some()) {
                    afresh.push(new.clone());
                }
                starts.push((new.clone(), start));
            }
            engine.install(state, Arc::new(catalog), &starts)?;
            table.map_or(Ok(()), |rows| fill(state, &defined[0], rows, engine.now()))
        })?;
        if kind == ObjectKind::Sink && engine.storage().is_none() && !engine.is_replay() {
            self.watch.control.warn(format!(
                "sink {} runs without --db, so after a restart it would write its rows again",
                create.name
            ));
        }
        if engine.storage().is_some() && has_password(create) {
            self.watch.control.warn(format!(
                "the password of {} is kept as plain text in the database's secrets folder; ${{NAME}} keeps it out",
                create.name
            ));
        }
        if defined.iter().any(|object| object.is_job()) { engine.start_threads() } else { Ok(()) }
    }

    /// Whether the object is there as it should be. One that is there otherwise needs `OR REPLACE`.
    fn has_nothing_to_create(&self, catalog: &Catalog, kind: ObjectKind, create: &Create) -> Result<bool> {
        let name = Name::parse(self.namespace, &create.name)?;
        let Some(old) = catalog.find(self.namespace, &name.local) else { return Ok(false) };
        let refills = create.or_replace && kind == ObjectKind::Table && create.query.is_some();
        let is_read = catalog.objects.iter().any(|other| other.is_job() && other.depends_on(&old.name));
        if create.if_not_exists || (old.create.canonical == create.canonical && (is_read || !refills)) {
            return Ok(true);
        }
        // What is stored goes by the exact name, so another letter case could not take it over.
        let is_alike = old.name == name
            && old.kind == kind
            && (kind != ObjectKind::Stream || old.is_job() == create.query.is_some());
        let hint = match (is_alike, create.or_replace) {
            (true, true) => return Ok(false),
            (true, false) => "use CREATE OR REPLACE".to_string(),
            _ => format!("DROP {} {} first", old.kind.keyword(), old.name),
        };
        Err(Error::sql(format!("{old} already exists, with another definition")).with_hint(hint).at(create.name.span()))
    }

    /// The catalog with this definition, and with all that reads the old one planned anew; and those objects.
    fn redefine(
        &self,
        before: &Catalog,
        affected: &[Arc<Object>],
        kind: ObjectKind,
        create: &Create,
    ) -> Result<(Catalog, Vec<Arc<Object>>)> {
        let engine = self.engine;
        let id = affected.first().map_or_else(|| engine.new_object_id(), |old| old.id);
        // A definition is stored as text, so only a query that runs once can have parameters.
        let runs_once = kind == ObjectKind::Table && create.query.is_some();
        let scope = if runs_once {
            self.scope(before)
        } else {
            Scope::new(engine, before, self.namespace, self.tenant.is_some())
        };
        let new = scope.define(id, kind, create, engine.is_replay())?;
        if new.depends_on(&new.name) {
            return Err(Error::sql(format!("{new} would read itself")).at(create.name.span()));
        }
        let (mut catalog, mut defined) = (before.without(affected), vec![Arc::new(new)]);
        catalog.objects.push(defined[0].clone());
        for old in affected.iter().skip(1) {
            let scope = Scope {
                inferred: RefCell::new(old.inferred.clone()),
                ..Scope::new(engine, &catalog, self.namespace, old.is_confined)
            };
            let new = scope.define(old.id, old.kind, &old.create, true);
            defined
                .push(Arc::new(new.map_err(|error| error.unplaced().context(format!("{old} would no longer work")))?));
            catalog.objects.extend(defined.last().cloned());
        }
        Ok((catalog, defined))
    }

    pub fn drop_object(&self, kind: ObjectKind, name: &ObjectName, if_exists: bool, cascade: bool) -> Result<()> {
        let (engine, turn) = (self.engine, self.engine.snapshot_turn.lock());
        let catalog = engine.catalog();
        let object = match catalog.resolve(self.namespace, name, &kind.keyword().to_lowercase()) {
            Err(_) if if_exists => return Ok(()),
            found => found?,
        };
        let is_view = kind == ObjectKind::View && object.kind == ObjectKind::MaterializedView;
        if !(object.kind == kind || is_view || (kind == ObjectKind::Job && object.is_job())) {
            return Err(Error::sql(format!("{object} is not a {}", kind.keyword().to_lowercase()))
                .with_hint(format!("use DROP {}", object.kind.keyword()))
                .at(name.span()));
        }
        let gone = catalog.with_dependents(object);
        if gone.len() > 1 && !cascade {
            let readers: Vec<String> = gone[1..].iter().map(ToString::to_string).collect();
            return Err(Error::sql(format!("cannot drop {object}: others depend on it: {}", readers.join(", ")))
                .with_hint("add CASCADE to drop them too")
                .at(name.span()));
        }
        engine.change(&turn, &gone, |state| {
            gone.iter().for_each(|object| state.unsaved.drop_tables(&object.name.qualified(), None));
            engine.adopt_catalog(state, Arc::new(catalog.without(&gone)), &gone);
            Ok(())
        })?;
        gone.iter().filter(|object| object.kind == ObjectKind::Sink).try_for_each(|sink| engine.empty_outbox(sink))
    }

    pub fn pause(&self, name: &ObjectName) -> Result<()> {
        let (engine, turn) = (self.engine, self.engine.snapshot_turn.lock());
        let object = engine.catalog().job(self.namespace, name)?.clone();
        engine.lock()?.job_mut(&object)?.is_paused = true;
        engine.snapshot_in(&turn, false)
    }

    /// Lets a paused job go on. A failed one goes back to its last snapshot, with the jobs that stopped with it.
    pub fn resume(&self, name: &ObjectName) -> Result<()> {
        let (engine, turn) = (self.engine, self.engine.snapshot_turn.lock());
        let catalog = engine.catalog();
        let object = catalog.job(self.namespace, name)?;
        let has_failed = engine.lock()?.job_mut(object)?.status() == JobStatus::Failed;
        if has_failed && engine.storage().is_none() {
            return Err(Error::sql(format!(
                "job {} has failed, and without --db it has no snapshot to resume from",
                object.name
            ))
            .with_hint(format!("RESET JOB {} starts it afresh", object.name)));
        }
        let affected = if has_failed { catalog.with_dependents(object) } else { Vec::new() };
        engine.change(&turn, &affected, |state| {
            engine.restart(state, &affected, Start::Kept)?;
            state.job_mut(object)?.is_paused = false;
            Ok(())
        })
    }

    pub fn reset(&self, name: &ObjectName, keep_output: bool) -> Result<()> {
        let (engine, turn) = (self.engine, self.engine.snapshot_turn.lock());
        let catalog = engine.catalog();
        let object = catalog.job(self.namespace, name)?;
        let affected = catalog.with_dependents(object);
        engine.change(&turn, &affected, |state| {
            let mut jobs = affected.iter().filter_map(|object| state.job(object.id));
            if let Some(job) = jobs.find(|job| state.has_output(job)).filter(|_| !keep_output) {
                return Err(Error::sql(format!("{} has output that a fresh start would write again", job.object))
                    .with_hint(format!("RESET JOB {} KEEP OUTPUT leaves it there, and starts afresh", object.name)));
            }
            engine.restart(state, &affected, Start::Afresh)?;
            state.job_mut(object)?.rests_until = Some(Instant::now() + REST);
            Ok(())
        })
    }
}

/// Gives a new table the rows of its query.
fn fill(state: &mut State, table: &Object, rows: Delta, now: crate::time::Time) -> Result<()> {
    state.commit += 1;
    feed_of(&mut state.feeds, table.id)?.append(state.commit, rows, now)
}

impl Engine {
    /// Applies a change between two snapshots. By the first, the `affected` jobs have published all that they wrote.
    fn change(
        &self,
        turn: &Turn<'_>,
        affected: &[Arc<Object>],
        apply: impl FnOnce(&mut State) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.lock()?;
        let is_affected = |id: u64| affected.iter().any(|object| object.id == id);
        state.jobs.iter_mut().for_each(|job| job.is_suspended = is_affected(job.object.id));
        let has_jobs = state.jobs.iter().any(|job| job.is_suspended);
        drop(state);
        let saved = if has_jobs { self.snapshot_in(turn, false) } else { Ok(()) };
        let mut state = self.state.lock();
        state.jobs.iter_mut().for_each(|job| job.is_suspended = false);
        self.job_alarm.ring();
        saved.and_then(|()| apply(&mut state))?;
        let is_durable = state.is_durable;
        drop(state);
        if is_durable { self.snapshot_in(turn, false) } else { Ok(()) }
    }

    fn empty_outbox(&self, dropped: &Object) -> Result<()> {
        let Some(outbox) = self.storage().map(|storage| storage.outbox(&dropped.name.qualified())) else {
            return Ok(());
        };
        let files = outbox.list()?;
        if !files.is_empty() {
            tracing::warn!("{dropped} was dropped with rows that its server had not taken");
        }
        files.iter().try_for_each(|file| file.location.delete())?;
        outbox.remove_if_empty();
        Ok(())
    }

    /// Starts the jobs among `objects` again under their present definitions, unless they read a failed job.
    fn restart(&self, state: &mut State, objects: &[Arc<Object>], start: Start) -> Result<()> {
        let mut starts: Vec<(Arc<Object>, Start)> = Vec::new();
        for object in objects.iter().filter(|object| object.is_job()) {
            let restarts = |id: u64| starts.iter().any(|(other, _)| other.id == id);
            let mut inputs =
                state.jobs.iter().filter(|job| object.depends_on(&job.object.name) && !restarts(job.object.id));
            match inputs.find_map(|job| job.task.as_ref().err()) {
                Some(error) if starts.is_empty() => return Err(error.clone()),
                Some(_) if start == Start::Kept => {}
                Some(error) => return Err(error.clone()),
                None => starts.push((object.clone(), start)),
            }
        }
        self.install(state, state.catalog.clone(), &starts)
    }
}
