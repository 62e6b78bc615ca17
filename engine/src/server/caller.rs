//! Someone who has authenticated, and the admission of each of their requests.

use std::sync::Arc;

use super::audit::Request;
use super::config::DEFAULT_TENANT;
use super::limits::{Slot, Usage};
use super::{Gate, Limits, Peer, Refusal, Role, Session};
use crate::api::{Pending, Sql};
use crate::database::{Connection, Engine};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Caller {
    pub(super) gate: Arc<Gate>,
    pub(super) usage: Arc<Usage>,
    pub(super) peer: Peer,
    pub(super) name: Arc<str>,
    pub(super) role: Role,
}

/// An admitted request. It counts among its tenant's running queries until it, its clones and its work are gone.
#[derive(Clone)]
pub struct Permit(Arc<Admitted>);

struct Admitted {
    caller: Caller,
    request: Request,
    _slot: Slot,
}

impl Caller {
    /// The name of its token.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn tenant(&self) -> &str {
        if self.namespace().is_empty() { DEFAULT_TENANT } else { self.namespace() }
    }

    pub fn namespace(&self) -> &Arc<str> {
        &self.usage.namespace
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.gate.engine
    }

    pub fn limits(&self) -> &Limits {
        &self.usage.limits
    }

    /// Splits a script into its statements. One that cannot be parsed counts as a request, and is refused.
    pub async fn parse(&self, sql: Sql) -> Result<Vec<Sql>, Refusal> {
        // Its text is not logged, since nothing says which parts of it are secret.
        let refused = |refusal| self.gate.audit.refused(self, &Request::unparsed(), refusal);
        let slot = self.start_query("sql")?;
        let parsed = Pending::new(move || sql.statements().inspect(|_| drop(slot))).await;
        parsed.map_err(|error| refused(self.usage.count_request().err().unwrap_or(error.into())))
    }

    pub fn session(&self) -> Result<Session, Refusal> {
        let slot = self.usage.start_session();
        let slot = slot.map_err(|refusal| self.gate.audit.refused(self, &Request::new("connect", ""), refusal))?;
        Ok(Session::new(self.clone(), slot))
    }

    /// Counts a request that goes on with one admitted earlier, as the next page of a query does.
    pub fn pace(&self) -> Result<(), Refusal> {
        self.usage.count_request().map_err(|refusal| self.gate.audit.refused(self, &Request::new("page", ""), refusal))
    }

    /// A place among the running queries alone, for work that comes before a request's admission.
    pub fn start_query(&self, action: &'static str) -> Result<Slot, Refusal> {
        self.usage.start_query().map_err(|refusal| self.gate.audit.refused(self, &Request::new(action, ""), refusal))
    }

    /// Admits a request that is not a statement.
    pub fn admit(&self, needs: Role, action: &'static str, object: &str) -> Result<Permit, Refusal> {
        self.admit_request(needs, Request::new(action, object))
    }

    pub(super) fn admit_request(&self, needs: Role, request: Request) -> Result<Permit, Refusal> {
        let slot = self.check(needs).map_err(|refusal| self.gate.audit.refused(self, &request, refusal))?;
        self.gate.audit.admitted(self, &request)?;
        Ok(Permit(Arc::new(Admitted { caller: self.clone(), request, _slot: slot })))
    }

    fn check(&self, needs: Role) -> Result<Slot, Refusal> {
        if self.gate.stopping().is_cancelled() {
            return Err(Refusal::stopping());
        }
        self.usage.count_request()?;
        if self.role < needs {
            return Err(
                Error::denied(format!("this needs the role {needs}, and {} has {}", self.name, self.role)).into()
            );
        }
        self.usage.start_query()
    }

    pub(super) fn connection(&self) -> Connection {
        Connection::confined(self.engine().clone(), self.namespace())
    }
}

impl Permit {
    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// Does `work` on a thread that may block. It goes on to its end even if the future is dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let held = self.clone();
        Pending::new(move || work(&held.caller().connection())).await.map_err(|error| self.failed(error.into()))
    }

    /// Notes in the audit log that the request did not succeed.
    pub fn failed(&self, refusal: Refusal) -> Refusal {
        self.caller().gate.audit.failed(self.caller(), &self.0.request, refusal)
    }
}
