//! The server's config file, read and checked.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ring::digest::{SHA256, digest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Deserializer};
use tailrace_sql::Span;
use tokio_rustls::TlsAcceptor;

use super::limits::{self, Limits};
use crate::connectors::{Options, Resolver, Sandbox};
use crate::database::{DEFAULT_NAMESPACE, Grant};
use crate::error::{Error, Result};

/// What the config and the logs call the tenant of [`DEFAULT_NAMESPACE`].
pub const DEFAULT_TENANT: &str = "default";
/// A shorter token gets a warning.
const TOKEN_BYTES: usize = 16;

/// Where a [`Server`](super::Server) listens, and who may do what there.
///
/// By default it listens on loopback, on port 8080 for HTTP and 5433 for the PostgreSQL protocol, asks for no token,
/// and lets SQL from the network reach no path, host or secret.
#[derive(Clone)]
#[must_use]
pub struct ServerConfig {
    pub(super) http: Option<String>,
    pub(super) pg: Option<String>,
    pub(super) tls: Option<Tls>,
    pub(super) audit_log: Option<String>,
    pub(super) max_connections: usize,
    pub(super) client_timeout: Duration,
    pub(super) drain_timeout: Duration,
    pub(super) tokens: Vec<Token>,
    /// By namespace. The default one is always there, and so is that of each token.
    pub(super) tenants: BTreeMap<Arc<str>, Tenant>,
    /// The file that it was read from.
    path: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Read,
    Write,
    Admin,
}

#[derive(Clone)]
pub struct Token {
    pub name: Arc<str>,
    /// The token itself is not kept.
    pub digest: Vec<u8>,
    pub role: Role,
    pub namespace: Arc<str>,
}

#[derive(Clone, Default)]
pub struct Tenant {
    pub limits: Limits,
    sandbox: Sandbox,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    certificate: String,
    key: String,
}

/// Settings that are read as `WITH` options are, so that sizes and durations are spelled alike.
type Settings = BTreeMap<String, toml::Value>;

/// The file as it is written.
#[derive(Deserialize)]
struct File {
    tls: Option<Tls>,
    #[serde(default)]
    tokens: Vec<WrittenToken>,
    #[serde(default)]
    limits: Settings,
    #[serde(default)]
    tenants: BTreeMap<String, WrittenTenant>,
    #[serde(flatten)]
    settings: Settings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenToken {
    name: String,
    token: Secret,
    role: Role,
    tenant: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenTenant {
    read_paths: Vec<String>,
    write_paths: Vec<String>,
    hosts: Vec<String>,
    secrets: BTreeMap<String, Secret>,
    limits: Settings,
}

/// Text with `${NAME}` expanded, which no error shows.
struct Secret(String);

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let written = String::deserialize(input).map_err(|_| serde::de::Error::custom("a secret must be in quotes"))?;
        Resolver::default().expand(&written).map(Self).map_err(|error| serde::de::Error::custom(error.message()))
    }
}

fn options(settings: &Settings) -> Result<Options> {
    settings.iter().try_fold(Options::default(), |options, (key, value)| match value {
        toml::Value::String(text) => Ok(options.with(key, text, Span::empty())),
        toml::Value::Integer(number) => Ok(options.with(key, &number.to_string(), Span::empty())),
        _ => Err(Error::sql(format!("there is no setting {key} that takes a value of type {}", value.type_str()))),
    })
}

fn namespace(tenant: &str) -> Result<Arc<str>> {
    let is_plain = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '_' | '-');
    if tenant.is_empty() || tenant.len() > 63 || !tenant.chars().all(is_plain) {
        return Err(
            Error::sql(format!("{tenant:?} cannot name a tenant")).with_hint("use up to 63 of a-z, 0-9, _ and -")
        );
    }
    Ok(if tenant == DEFAULT_TENANT { DEFAULT_NAMESPACE } else { tenant }.into())
}

/// `db.example.com:5432`, `[::1]:9092`, or a host alone for all its ports.
fn host(written: &str) -> Result<(String, Option<u16>)> {
    let wrong =
        || Error::sql(format!("{written:?} is not a host")).with_hint("write HOST or HOST:PORT, with no pattern");
    let (name, port) = match written.rsplit_once(':').filter(|(name, _)| !name.contains(':') || name.ends_with(']')) {
        Some((name, port)) => (name, Some(port.parse().map_err(|_| wrong())?)),
        None => (written, None),
    };
    let name = name.trim_matches(['[', ']']);
    if name.is_empty() || name.contains(['*', '/', ' ']) { Err(wrong()) } else { Ok((name.into(), port)) }
}

pub fn digest_of(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().to_vec()
}

impl WrittenTenant {
    fn read(self, limits: Limits) -> Result<Tenant> {
        let roots = |paths: &[String]| paths.iter().map(|path| Sandbox::root(path)).collect::<Result<_>>();
        let sandbox = Sandbox {
            read_paths: roots(&self.read_paths)?,
            write_paths: roots(&self.write_paths)?,
            private_paths: Vec::new(),
            hosts: self.hosts.iter().map(|written| host(written)).collect::<Result<_>>()?,
            secrets: self.secrets.into_iter().map(|(name, secret)| (name, secret.0)).collect(),
        };
        Ok(Tenant { limits: limits.with(&options(&self.limits)?)?, sandbox })
    }
}

impl WrittenToken {
    fn read(self, earlier: &[Token]) -> Result<Token> {
        let (Self { name, token: Secret(token), role, tenant }, digest) = (&self, digest_of(&self.token.0));
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::sql(format!("the token of {name} must be printable ASCII, with no spaces")));
        } else if let Some(other) = earlier.iter().find(|other| other.digest == digest) {
            return Err(Error::sql(format!("{} and {name} have the same token", other.name)));
        } else if token.len() < TOKEN_BYTES {
            tracing::warn!("the token of {name} is short enough to guess; `openssl rand -hex 32` makes a good one");
        }
        let namespace = namespace(tenant.as_deref().unwrap_or(DEFAULT_TENANT))?;
        Ok(Token { name: name.as_str().into(), digest, role: *role, namespace })
    }
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            http: None,
            pg: None,
            tls: None,
            audit_log: None,
            max_connections: 1000,
            client_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(10),
            tokens: Vec::new(),
            tenants: [(DEFAULT_NAMESPACE.into(), Tenant::default())].into(),
            path: None,
        }
    }
}

impl ServerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a config file, which is in TOML.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let config = std::fs::read_to_string(path).map_err(Error::from).and_then(|text| Self::parse(&text));
        Ok(Self { path: Some(name.clone()), ..config.map_err(|error| error.context(format!("cannot use {name}")))? })
    }

    /// Serves HTTP at `HOST:PORT`, or at a `PORT` on loopback. Port 0 takes a free one.
    pub fn http(self, address: impl Into<String>) -> Self {
        Self { http: Some(address.into()), ..self }
    }

    /// Serves the PostgreSQL protocol at an address, as [`http`](Self::http) does.
    pub fn pg(self, address: impl Into<String>) -> Self {
        Self { pg: Some(address.into()), ..self }
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        // The parser's own report would show the line, which may hold a token.
        let file: File = toml::from_str(text).map_err(|error| {
            let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n');
            Error::sql(format!(
                "line {}: {}",
                line.count() + 1,
                error.message().split('"').step_by(2).collect::<String>()
            ))
        })?;
        let (settings, mut config) = (options(&file.settings)?, Self { tls: file.tls, ..Self::default() });
        settings.allow("the server", &["audit_log", "max_connections", "client_timeout", "drain_timeout"])?;
        config.audit_log = settings.text("audit_log")?;
        config.max_connections = limits::count(&settings, "max_connections")?.unwrap_or(config.max_connections);
        config.client_timeout = limits::duration(&settings, "client_timeout")?.unwrap_or(config.client_timeout);
        config.drain_timeout = limits::duration(&settings, "drain_timeout")?.unwrap_or(config.drain_timeout);
        let plain = Tenant { limits: Limits::default().with(&options(&file.limits)?)?, ..Tenant::default() };
        config.tenants.insert(DEFAULT_NAMESPACE.into(), plain.clone());
        for (name, written) in file.tenants {
            let tenant = written.read(plain.limits.clone()).map_err(|error| error.context(format!("tenant {name}")));
            config.tenants.insert(namespace(&name)?, tenant?);
        }
        for written in file.tokens {
            let token = written.read(&config.tokens)?;
            config.tenants.entry(token.namespace.clone()).or_insert_with(|| plain.clone());
            config.tokens.push(token);
        }
        Ok(config)
    }

    /// What the engine keeps each tenant to. `database` is its location.
    pub(super) fn grants(&self, database: Option<&str>) -> BTreeMap<Arc<str>, Grant> {
        let key = self.tls.as_ref().map(|tls| tls.key.as_str());
        let own = [database, self.path.as_deref(), self.audit_log.as_deref(), key].into_iter().flatten();
        // What leads nowhere, such as the pipe that a config came through, cannot be opened either.
        let private_paths: Vec<_> = own.filter_map(|path| Sandbox::root(path).ok()).collect();
        let grant = |Tenant { limits, sandbox }: &Tenant| Grant {
            sandbox: Arc::new(Sandbox { private_paths: private_paths.clone(), ..sandbox.clone() }),
            jobs: limits.jobs,
            memory: limits.memory,
            stored_state: limits.stored_state,
            step_time: limits.step_time,
        };
        self.tenants.iter().map(|(namespace, tenant)| (namespace.clone(), grant(tenant))).collect()
    }

    pub(super) fn tls(&self) -> Result<Option<TlsAcceptor>> {
        let Some(Tls { certificate, key }) = &self.tls else { return Ok(None) };
        let unusable = |path: &str, cause: &dyn fmt::Display| Error::io(format!("cannot use {path} for TLS: {cause}"));
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let chain = chain.map_err(|cause| unusable(certificate, &cause))?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| unusable(key, &cause))?;
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds with no more than a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|cause| unusable(&format!("{certificate} with {key}"), &cause))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec(), b"postgresql".to_vec()];
        Ok(Some(Arc::new(config).into()))
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerConfig").field("http", &self.http).field("pg", &self.pg).finish_non_exhaustive()
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["read", "write", "admin"][*self as usize])
    }
}
