//! Tells an outage from an error that stays, waits the former out, and runs all that off the jobs' thread.

use std::error::Error as _;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use futures::future::{AbortHandle, Abortable};
use tokio_postgres::error::DbError;

use super::server::Server;
use crate::connectors::block_on;
use crate::error::{Error, Result, guarded};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How often an outage that goes on is logged again.
const REMINDER: Duration = Duration::from_secs(60);

/// The starts of the SQLSTATEs that a later try may not meet: a lost connection, a deadlock, a lack of resources, a
/// shutdown, the server's own I/O, a lock held too long, and a primary that has become a standby.
const PASSING: [&str; 9] = ["0800", "40", "53", "57", "58", "55P03", "55006", "25P03", "25006"];

pub enum Fault {
    Passing(Error),
    Lasting(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(refusal) = error.as_db_error() {
            return refusal.into();
        }
        let reported = Error::io(error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")));
        // A certificate that is refused comes as invalid data.
        let kind = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
        let is_network = kind.is_some_and(|kind| !matches!(kind, ErrorKind::InvalidData | ErrorKind::InvalidInput));
        if error.is_closed() || is_network { Self::Passing(reported) } else { Self::Lasting(reported) }
    }
}

impl From<&DbError> for Fault {
    fn from(refusal: &DbError) -> Self {
        let code = refusal.code().code();
        let details: String =
            refusal.detail().or(refusal.where_()).iter().map(|detail| format!(" ({detail})")).collect();
        let message = format!("{}{details}", refusal.message());
        let error = match code.get(..2) {
            Some("22" | "23") => Error::data(message),
            Some("42") => Error::sql(message),
            _ => Error::io(message),
        };
        let hint =
            (code == "42P10").then_some("the table needs a primary key or unique index on just the key's columns");
        let error = hint.or(refusal.hint()).into_iter().fold(error, Error::with_hint);
        if PASSING.iter().any(|start| code.starts_with(start)) { Self::Passing(error) } else { Self::Lasting(error) }
    }
}

pub struct Retries<'a> {
    server: &'a Server,
    outage: Option<Outage>,
}

struct Outage {
    began: Instant,
    logged: Option<Instant>,
    pause: Duration,
}

impl<'a> Retries<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self { server, outage: None }
    }

    /// Waits until it is time for the next try, or gives the error to fail with.
    pub async fn after(&mut self, fault: Fault) -> Result<()> {
        let error = match fault {
            Fault::Lasting(error) => return Err(self.server.explain(error)),
            Fault::Passing(error) => self.server.explain(error),
        };
        let outage =
            self.outage.get_or_insert_with(|| Outage { began: Instant::now(), logged: None, pause: FIRST_PAUSE });
        if let Some(timeout) = self.server.outage_timeout.filter(|&timeout| outage.began.elapsed() >= timeout) {
            return Err(error.with_hint(format!("it was tried for {timeout:?}; the option outage_timeout sets that")));
        }
        if outage.logged.is_none_or(|logged| logged.elapsed() >= REMINDER) {
            tracing::warn!("{}; trying again", error.message());
            outage.logged = Some(Instant::now());
        }
        // Jobs that lost the server together do not all come back together.
        tokio::time::sleep(outage.pause.mul_f64(rand::random_range(0.5..1.0))).await;
        outage.pause = (2 * outage.pause).min(LONGEST_PAUSE);
        Ok(())
    }

    pub fn succeeded(&mut self) {
        if self.outage.take().is_some() {
            tracing::info!("{}", self.server.explain(Error::io("the server answers again")).message());
        }
    }
}

/// Work on a thread of its own, which stops at its next wait once this is dropped.
pub struct Background(AbortHandle);

impl Background {
    /// `fail` gets the error that `work` ends with.
    pub fn start(
        work: impl AsyncFnOnce() -> Result<()> + Send + 'static,
        fail: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        let (handle, registration) = AbortHandle::new_pair();
        let run =
            move || guarded(|| block_on(Abortable::new(work(), registration))?.unwrap_or(Ok(()))).unwrap_or_else(fail);
        let thread = std::thread::Builder::new().name("tailrace-postgres".into()).spawn(run);
        thread.map(|_| Self(handle)).map_err(|error| Error::limit(format!("cannot start a thread: {error}")))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.abort();
    }
}
