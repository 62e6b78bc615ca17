//! Opening a stored database: its catalog, feeds and jobs from the newest snapshot, and then its log.

use std::cell::RefCell;
use std::sync::Arc;

use super::Engine;
use super::catalog::{Name, Object, Scope};
use super::define::creation;
use super::feed::{self, Feed};
use super::job::Job;
use super::output::Moment;
use super::record::{DatabaseRecord, FeedRecord, ObjectRecord, from_json};
use crate::error::{Error, Result};
use crate::storage::{Changes, Storage};

impl Engine {
    pub fn recover(&self, storage: &Storage) -> Result<()> {
        self.state.lock().commit = storage.last_commit();
        for record in from_json::<DatabaseRecord>(storage.database())?.objects {
            self.recover_object(record)?;
        }
        storage.replay().try_for_each(|commit| self.state.lock().apply_logged(commit?, self.now()))
    }

    fn recover_object(&self, record: ObjectRecord) -> Result<()> {
        let ObjectRecord { namespace, sql, secret, is_confined, reads, inferred, standing } = record;
        let unreadable = || Error::storage(format!("the saved definition cannot be read: {sql}"));
        let apart = self.passwords.as_ref().zip(secret);
        let whole =
            apart.as_ref().map_or_else(|| Ok(Ok(sql.clone())), |(passwords, file)| passwords.lock().read(file))?;
        let parsed = tailrace_sql::parse(whole.as_ref().unwrap_or(&sql)).map_err(|_| unreadable())?;
        let (kind, create) = parsed.first().and_then(|parsed| creation(&parsed.statement)).ok_or_else(unreadable)?;
        if let Some((passwords, file)) = apart {
            passwords.lock().adopt(create, sql, file);
        }
        let (namespace, id) = (Arc::from(namespace), self.new_object_id());
        let name = Name::parse(&namespace, &create.name)?;
        let catalog = self.catalog();
        let scope =
            Scope { inferred: RefCell::new(inferred.clone()), ..Scope::new(self, &catalog, &namespace, is_confined) };
        // It was accepted once, perhaps by a replay, so it is not refused now for what it waits for.
        let defined = whole.and_then(|_| scope.define(id, kind, create, true));
        let object = Arc::new(defined.unwrap_or_else(|error| Object {
            id,
            name,
            kind,
            create: create.clone(),
            is_confined,
            inferred,
            reads,
            body: Err(error.unplaced()),
        }));
        if !object.is_job() && standing.feed.is_some() {
            object.body()?;
        }
        let state = &mut *self.state.lock();
        Arc::make_mut(&mut state.catalog).objects.push(object.clone());
        *self.catalog.lock() = state.catalog.clone();
        if object.body.is_ok() {
            state
                .feeds
                .extend(self.load_feed(&object, standing.feed.as_ref(), &mut state.unsaved)?.map(|feed| (id, feed)));
        }
        if !object.is_job() {
            return Ok(());
        }
        let moment = Moment { commit: state.commit, now: self.now() };
        let failed_input = state.jobs.iter().filter(|job| object.depends_on(&job.object.name));
        let task = match failed_input.filter_map(|job| job.task.as_ref().err()).next() {
            Some(error) => Err(error.clone()),
            None => match self.start_task(
                &object,
                &standing.job,
                (&state.catalog, &state.feeds),
                moment,
                &mut state.unsaved,
            ) {
                Err(error) => {
                    let error = error.unplaced().context(format!("job {} cannot start", object.name));
                    if state.logs_failures {
                        object.warn(&error);
                    }
                    Err(error)
                }
                task => task,
            },
        };
        state.jobs.push(Job::new(object, task, standing));
        Ok(())
    }

    /// An object's feed as the newest snapshot has it or, without a `record`, an empty one.
    pub fn load_feed(
        &self,
        object: &Object,
        record: Option<&FeedRecord>,
        unsaved: &mut Changes,
    ) -> Result<Option<Feed>> {
        let Some(plan) = &object.body()?.feed else { return Ok(None) };
        let (owner, account) = (object.name.qualified(), self.account_of(object));
        if let Some(storage) = self.storage() {
            if let Some(record) = record {
                return Feed::restore(plan, &owner, record, &storage, self.log_bytes_held())
                    .map(|feed| Some(feed.charged_to(&account)));
            }
            if storage.tables().iter().any(|key| Feed::owns(&owner, key)) {
                unsaved.drop_tables(&owner, Some(feed::OPERATOR));
            }
        }
        Feed::new(plan).map(|feed| Some(feed.charged_to(&account)))
    }
}
