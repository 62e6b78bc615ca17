//! From the options to a connection.

use std::fmt;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::config::Host;
use tokio_postgres::{Client, Config, Statement};

use super::names::TableName;
use super::retry::Fault;
use super::tls::Tls;
use crate::connectors::Options;
use crate::connectors::text::match_names;
use crate::error::{Error, Result};

const DEFAULT_PORT: u16 = 5432;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the network may be silent before a connection counts as lost.
const SILENCE: Duration = Duration::from_secs(30);

/// A table and the server that has it. Making one does no I/O.
pub struct Server {
    pub table: TableName,
    pub outage_timeout: Option<Duration>,
    config: Config,
    tls: Tls,
    options: Options,
}

/// Dropping it closes the socket at once, which rolls back what is not committed.
pub struct Connection {
    pub client: Client,
    driver: JoinHandle<()>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Server {
    pub fn new(options: &Options) -> Result<Self> {
        let example = "write url = 'postgresql://user:${PASSWORD}@host:5432/database'";
        let url = options.text("url")?.ok_or_else(|| Error::sql("the option url is missing").with_hint(example))?;
        let refusal = |error: Error| error.reworded(|message| options.redact(message)).at(options.span("url"));
        let (tls, url) = Tls::taken_from(&url, options.resolver()).map_err(refusal)?;
        let mut config: Config = url.parse().map_err(|error| refusal(unreadable(&error).with_hint(example)))?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(refusal(Error::sql("the url names no host").with_hint(example)));
        }
        check_hosts(&config, options).map_err(refusal)?;
        if let Some(password) = options.text("password")? {
            config.password(password);
        }
        if config.get_hosts().is_empty() {
            // TLS needs a name.
            for address in config.get_hostaddrs().to_vec() {
                config.host(address.to_string());
            }
        }
        let given = config.clone();
        config
            .ssl_mode(tls.mode(given.get_hosts()))
            .application_name(given.get_application_name().unwrap_or("tailrace"))
            .connect_timeout(given.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT))
            .tcp_user_timeout(given.get_tcp_user_timeout().copied().unwrap_or(SILENCE))
            .keepalives_interval(given.get_keepalives_interval().unwrap_or(SILENCE / 6));
        if given.get_keepalives_idle() == Config::new().get_keepalives_idle() {
            config.keepalives_idle(SILENCE / 2);
        }
        let outage_timeout = options.wait("outage_timeout")?;
        Ok(Self { table: TableName::of(options)?, outage_timeout, config, tls, options: options.clone() })
    }

    pub async fn connect(&self) -> Result<Connection, Fault> {
        let tls = self.tls.connector()?;
        let connect = async {
            let (client, connection) = self.config.connect(tls).await?;
            // The client hears of whatever ends the connection.
            let connection = Connection { client, driver: tokio::spawn(async { drop(connection.await) }) };
            connection.client.batch_execute("SET timezone = 'UTC'; SET datestyle = 'ISO'").await?;
            Ok(connection)
        };
        // The client's own limit covers only the opening of each socket.
        let each = self.config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        let limit = each.saturating_mul(self.config.get_hosts().len() as u32 + 1);
        let silent = |_| Fault::Passing(Error::io("the server does not answer"));
        tokio::time::timeout(limit, connect).await.map_err(silent)?
    }

    /// A statement whose columns are the table's.
    pub async fn describe(&self, client: &Client) -> Result<Statement, Fault> {
        Ok(client.prepare(&format!("SELECT * FROM {}", self.table)).await?)
    }

    /// Names the table in `error`, and takes the values of variables out of it.
    pub fn explain(&self, error: Error) -> Error {
        let hint = error.hint().map(|hint| self.options.redact(hint));
        let error = error.context(format!("PostgreSQL table {}", self.table));
        hint.into_iter().fold(error.reworded(|message| self.options.redact(message)), Error::with_hint)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

/// The column of `table` for each of `names`.
pub fn columns_named<'a>(table: &'a Statement, names: &[&str]) -> Result<Vec<&'a tokio_postgres::Column>> {
    let present: Vec<&str> = table.columns().iter().map(|column| column.name()).collect();
    let column = |(place, name): (Option<usize>, &&str)| {
        let missing =
            || Error::sql(format!("it has no column {name}")).with_hint(format!("it has {}", present.join(", ")));
        place.map(|place| &table.columns()[place]).ok_or_else(missing)
    };
    match_names(names, &present).into_iter().zip(names).map(column).collect()
}

/// Only this one of the parser's complaints quotes nothing from the url, which may hold a password.
fn unreadable(error: &tokio_postgres::Error) -> Error {
    let cause = std::error::Error::source(error).map(ToString::to_string);
    let cause = cause.filter(|cause| cause.starts_with("invalid value for option"));
    Error::sql(format!(
        "the url cannot be read: {}",
        cause.as_deref().unwrap_or("it is malformed, or has an unknown parameter")
    ))
}

fn check_hosts(config: &Config, options: &Options) -> Result<()> {
    let (resolver, ports) = (options.resolver(), config.get_ports());
    let port = |index: usize| ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
    for (index, host) in config.get_hosts().iter().enumerate() {
        if let Host::Tcp(name) = host {
            resolver.check_host(name, port(index))?;
        } else if resolver.is_confined() {
            return Err(Error::denied("SQL from the network may not use a Unix socket").with_hint("name a host"));
        }
    }
    let mut addresses = config.get_hostaddrs().iter().enumerate();
    addresses.try_for_each(|(index, address)| resolver.check_host(&address.to_string(), port(index)))
}
