//! A caller's statements: each is admitted, timed and run on the caller's confined connection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tailrace_sql::{Show, Statement};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::audit::Request;
use super::limits::Slot;
use super::{Caller, Refusal, Results, Role};
use crate::api::{Pending, Sql};
use crate::database::{Connection, Reply, Watch};
use crate::error::{Error, Result};
use crate::runtime::Control;

/// Dropping it rolls back an open transaction.
pub struct Session {
    caller: Caller,
    shared: Arc<Shared>,
    running: Mutex<Weak<Watch>>,
    /// Of the latest statement.
    control: Mutex<Arc<Control>>,
    /// Hangs up on a client that leaves a transaction open.
    idle: Mutex<Option<AbortOnDropHandle<()>>>,
    _slot: Slot,
}

struct Shared {
    connection: Connection,
    /// As of the last statement's end.
    in_transaction: AtomicBool,
}

pub enum Outcome {
    Rows(Results),
    Affected(u64),
    Done,
}

/// Stops a statement whose caller no longer waits for it.
struct Abandon<'a>(Option<&'a Watch>);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        self.0.inspect(|watch| watch.cancel());
    }
}

fn role_for(statement: &Statement) -> Role {
    use Statement as S;
    match statement {
        // A definition may hold a password.
        S::Show(Show::Create(_)) => Role::Admin,
        S::Query(_) | S::Show(_) | S::Describe(_) | S::DescribeQuery(_) | S::Explain { .. } | S::CheckView(_) => {
            Role::Read
        }
        S::Begin | S::Commit | S::Rollback | S::Set(_) => Role::Read,
        S::Insert(_) | S::Update(_) | S::Delete(_) => Role::Write,
        _ => Role::Admin,
    }
}

impl Session {
    pub(super) fn new(caller: Caller, slot: Slot) -> Self {
        let shared = Arc::new(Shared { connection: caller.connection(), in_transaction: AtomicBool::new(false) });
        Self {
            caller,
            shared,
            running: Mutex::default(),
            control: Mutex::default(),
            idle: Mutex::default(),
            _slot: slot,
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.shared.in_transaction.load(Ordering::Relaxed)
    }

    /// What has the latest statement's warnings.
    pub fn control(&self) -> Arc<Control> {
        self.control.lock().clone()
    }

    /// Stops the running statement, or the rows that it still gives.
    pub fn interrupt(&self) {
        self.running.lock().upgrade().inspect(|watch| watch.cancel());
    }

    /// Runs one statement. Dropping the future stops it.
    pub async fn run(&self, statement: Sql) -> Result<Outcome, Refusal> {
        let statement = match statement.single() {
            Ok(_) => statement,
            Err(_) => match <[Sql; 1]>::try_from(self.caller.parse(statement).await?) {
                Ok([only]) => only,
                Err(_) => return Err(Error::sql("exactly one statement is expected here").into()),
            },
        };
        let parsed = statement.single()?.0;
        let (needs, watch) = (role_for(&parsed.statement), Arc::new(Watch::new(statement.script.clone(), parsed.span)));
        if matches!(parsed.statement, Statement::Rollback) && self.in_transaction() {
            // It only frees memory, so no limit refuses it.
            self.idle.lock().take();
            return self.start(statement, &watch, ()).await.map(|_| Outcome::Done).map_err(Refusal::from);
        }
        let is_read = needs == Role::Read && !matches!(parsed.statement, Statement::Commit);
        let permit = self.caller.admit_request(needs, Request::of_statement(parsed))?;
        let deadline = Instant::now() + self.caller.limits().query_time;
        self.idle.lock().take();
        let (mut work, mut abandon) = (self.start(statement, &watch, permit.clone()), Abandon(Some(&watch)));
        let reply = match tokio::time::timeout_at(deadline, &mut work).await {
            Ok(reply) => reply.map_err(Refusal::from),
            Err(_) => {
                watch.cancel();
                // A write may be past stopping, and its caller must learn whether it took effect.
                match if is_read { None } else { Some(work.await) } {
                    None | Some(Err(Error::Cancelled(_))) => Err(self.caller.limits().timed_out()),
                    Some(reply) => reply.map_err(Refusal::from),
                }
            }
        };
        abandon.0 = None;
        self.watch_transaction();
        Ok(match reply.map_err(|refusal| permit.failed(refusal))? {
            Reply::Rows(answer) => Outcome::Rows(Results::new(answer, permit, deadline)),
            Reply::Affected(rows) => Outcome::Affected(rows),
            Reply::Done => Outcome::Done,
        })
    }

    /// `held` lasts as long as the work does, which may be longer than its caller waits.
    fn start(&self, statement: Sql, watch: &Arc<Watch>, held: impl Send + 'static) -> Pending<Reply> {
        *self.running.lock() = Arc::downgrade(watch);
        *self.control.lock() = watch.control.clone();
        let (shared, watch) = (self.shared.clone(), watch.clone());
        Pending::new(move || {
            let _held = held;
            let parsed = statement.single()?.0;
            shared.connection.call(&watch, &statement.parameters, |call| {
                let reply = watch.control.check().and_then(|()| call.run(&parsed.statement, false));
                shared.in_transaction.store(call.in_transaction(), Ordering::Relaxed);
                reply
            })
        })
    }

    /// Does work that changes nothing and gives no rows, such as planning, on a thread that may block.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (shared, slot) = (self.shared.clone(), self.caller.start_query("describe")?);
        let work = Pending::new(move || work(&shared.connection).inspect(|_| drop(slot)));
        let limits = self.caller.limits();
        Ok(tokio::time::timeout(limits.query_time, work).await.map_err(|_| limits.timed_out())??)
    }

    fn watch_transaction(&self) {
        if !self.in_transaction() {
            return;
        }
        let caller = self.caller.clone();
        *self.idle.lock() = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let longest = caller.limits().idle_transaction_time;
            tokio::time::sleep(longest).await;
            tracing::warn!("{} left a transaction idle for {longest:?}, and is disconnected", caller.name());
            caller.peer.hangup.cancel();
        })));
    }
}
