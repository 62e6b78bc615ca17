//! The one way in: from a connection and a token to a caller.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::audit::Audit;
use super::config::{Token, digest_of};
use super::limits::Usage;
use super::{Caller, Reason, Refusal, Role, ServerConfig, address};
use crate::database::{DEFAULT_NAMESPACE, Engine};
use crate::error::Error;

/// What the audit log calls everyone while there are no tokens.
const ANONYMOUS: &str = "anonymous";

pub struct Gate {
    pub(super) engine: Arc<Engine>,
    pub(super) config: ServerConfig,
    pub(super) audit: Audit,
    /// By namespace.
    tenants: BTreeMap<Arc<str>, Arc<Usage>>,
    tls: Option<TlsAcceptor>,
    stopping: CancellationToken,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Postgres,
}

/// The other end of a connection.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// Cancelled once it has authenticated.
    pub(super) greeted: CancellationToken,
    /// Cancelling it closes a connection of the PostgreSQL protocol.
    pub(super) hangup: CancellationToken,
}

impl Peer {
    pub fn new(address: SocketAddr, protocol: Protocol) -> Self {
        Self { address, protocol, greeted: CancellationToken::new(), hangup: CancellationToken::new() }
    }
}

/// Takes as long wherever two digests differ.
fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.iter().zip(b).fold(0, |differences, (a, b)| std::hint::black_box(differences | (a ^ b))) == 0
}

impl Gate {
    pub fn new(engine: Arc<Engine>, config: ServerConfig, tls: Option<TlsAcceptor>, audit: Audit) -> Self {
        let tenants = config.tenants.iter();
        let tenants = tenants.map(|(name, own)| (name.clone(), Arc::new(Usage::new(name.clone(), own.limits.clone()))));
        Self { engine, tenants: tenants.collect(), config, audit, tls, stopping: CancellationToken::new() }
    }

    pub fn needs_token(&self) -> bool {
        !self.config.tokens.is_empty()
    }

    pub fn tls(&self) -> Option<TlsAcceptor> {
        self.tls.clone()
    }

    /// Cancelled when the server begins to drain.
    pub fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    /// How long a client may keep the server waiting.
    pub fn client_timeout(&self) -> Duration {
        self.config.client_timeout
    }

    pub fn is_healthy(&self) -> bool {
        !self.stopping.is_cancelled() && self.engine.closed().is_none()
    }

    pub fn authenticate(self: &Arc<Self>, token: Option<&str>, peer: &Peer) -> Result<Caller, Refusal> {
        let (name, role, namespace) = match self.holder_of(token.unwrap_or_default()) {
            Some(token) => (token.name.clone(), token.role, &*token.namespace),
            None if !self.needs_token() => (ANONYMOUS.into(), Role::Admin, DEFAULT_NAMESPACE),
            None => {
                let error = Error::denied(if token.is_some() { "the token is not known" } else { "a token is needed" })
                    .with_hint("send it as `Authorization: Bearer TOKEN`, or as the PostgreSQL password");
                return Err(self.audit.stranger(peer, Refusal::new(Reason::Unauthenticated, error)));
            }
        };
        peer.greeted.cancel();
        Ok(Caller { gate: self.clone(), usage: self.tenants[namespace].clone(), peer: peer.clone(), name, role })
    }

    /// Looks at every token, whichever matches.
    fn holder_of(&self, token: &str) -> Option<&Token> {
        let digest = digest_of(token);
        self.config.tokens.iter().fold(None, |found, own| if is_same(&own.digest, &digest) { Some(own) } else { found })
    }

    /// Without tokens, any web page that the user opens could send requests to loopback. A browser gives such a
    /// request an `Origin` or, where the page's own name has been pointed at loopback, that name as its `Host`.
    pub fn check_browser(&self, host: Option<&str>, has_origin: bool, peer: &Peer) -> Result<(), Refusal> {
        if self.needs_token() || (!has_origin && host.is_none_or(address::names_loopback)) {
            return Ok(());
        }
        let error = Error::denied("a server without tokens takes no request from a web page, or for another host")
            .with_hint("send no Origin and use localhost or 127.0.0.1, or add [[tokens]] to the config");
        Err(self.audit.stranger(peer, error.into()))
    }
}
