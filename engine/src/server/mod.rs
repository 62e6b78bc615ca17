//! A database behind HTTP and the PostgreSQL protocol.
//!
//! `listen` accepts connections and hands them to `http` or `pg`. Both go through the one `gate`, which turns a token
//! into a `Caller`. A caller's requests are checked for role, rate and number, written to the `audit` log, and run on
//! a confined connection, for which the engine itself keeps to the tenant's namespace, sandbox and limits.

mod address;
mod audit;
mod caller;
mod config;
mod gate;
mod http;
mod limits;
mod listen;
mod pg;
mod refusal;
mod results;
mod session;
mod stall;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use self::caller::{Caller, Permit};
use self::config::Role;
pub use self::config::ServerConfig;
use self::gate::{Gate, Peer, Protocol};
use self::limits::Limits;
use self::listen::Listener;
use self::refusal::{Reason, Refusal};
use self::results::Results;
use self::session::{Outcome, Session};
use crate::api::{Database, Mode, Options, Pending};
use crate::error::{Error, Result};

/// A live [`Database`] that takes requests from the network. Clones share it.
///
/// The functions, table providers and connectors that its [`Options`] register are open to every tenant.
///
/// ```
/// use tailrace::{Options, Server, ServerConfig};
///
/// let server = Server::open(Options::new(), ServerConfig::new().http("127.0.0.1:0")).wait()?;
/// server.database().execute("CREATE STREAM clicks (url TEXT)").wait()?;
/// println!("listening on {}", server.http_url().unwrap_or_default());
/// let running = server.run();
/// let running = std::thread::spawn(move || running.wait());
/// server.stop().wait()?;
/// # running.join().unwrap()?;
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    database: Database,
    gate: Arc<Gate>,
    addresses: Vec<(Protocol, SocketAddr)>,
    /// Locked for as long as the server runs.
    listeners: Mutex<Vec<Listener>>,
}

impl Server {
    /// Binds the addresses and opens the database, whose [`Mode`] is live. Connections wait for [`run`](Self::run).
    pub fn open(options: Options, config: ServerConfig) -> Pending<Self> {
        Pending::new(move || {
            let listeners = address::bind(&config)?;
            let addresses = listeners.iter().map(|listener| Ok((listener.protocol, listener.socket.local_addr()?)));
            let addresses = addresses.collect::<Result<_>>()?;
            let (tls, audit) = (config.tls()?, audit::Audit::open(config.audit_log.as_deref())?);
            let grants = config.grants(options.location.as_deref());
            let database = Database::start(Options { grants, ..options.mode(Mode::Live) })?;
            let gate = Arc::new(Gate::new(database.engine().clone(), config, tls, audit));
            Ok(Self(Arc::new(Shared { database, gate, addresses, listeners: Mutex::new(listeners) })))
        })
    }

    /// The database, as its operator sees it: the default tenant's objects, and no sandbox.
    pub fn database(&self) -> &Database {
        &self.0.database
    }

    /// Where HTTP is really served: `http://127.0.0.1:8080`.
    pub fn http_url(&self) -> Option<String> {
        self.url(Protocol::Http, if self.0.gate.tls().is_some() { "https" } else { "http" })
    }

    /// Where the PostgreSQL protocol is really served: `postgres://127.0.0.1:5433`.
    pub fn pg_url(&self) -> Option<String> {
        self.url(Protocol::Postgres, "postgres")
    }

    fn url(&self, protocol: Protocol, scheme: &str) -> Option<String> {
        self.0.addresses.iter().find(|(own, _)| *own == protocol).map(|(_, address)| format!("{scheme}://{address}"))
    }

    /// Starts the jobs and answers requests, until it is stopped or the database fails.
    pub fn run(&self) -> Pending<()> {
        let shared = self.0.clone();
        Pending::new(move || {
            let mut listeners = shared.listeners.lock();
            if listeners.is_empty() {
                return Ok(());
            }
            shared.database.start_jobs();
            listen::serve(&shared.gate, std::mem::take(&mut listeners))?;
            shared.gate.engine.closed().filter(|error| !matches!(error, Error::Cancelled(_))).map_or(Ok(()), Err)
        })
    }

    /// Takes no more requests, lets those under way finish, and then closes the database with a last snapshot.
    pub fn stop(&self) -> Pending<()> {
        let shared = self.0.clone();
        Pending::new(move || {
            shared.gate.stopping().cancel();
            shared.listeners.lock().clear();
            shared.gate.engine.close()
        })
    }
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(&self.addresses).finish()
    }
}
