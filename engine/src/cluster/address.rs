//! A scheduler's address, and whether one answers there.

use std::fmt;
use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use crate::error::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// Reads `df://host:port` or `host:port`.
    pub fn parse(text: &str) -> Result<Self> {
        let parts = text.strip_prefix("df://").unwrap_or(text).trim_end_matches('/').rsplit_once(':');
        let parts = parts.filter(|(host, _)| url::Host::parse(host).is_ok());
        let address = parts.and_then(|(host, port)| Some(Self { host: host.into(), port: port.parse().ok()? }));
        address
            .ok_or_else(|| Error::sql(format!("{text} is not a scheduler's address")).with_hint("write df://host:port"))
    }

    pub fn unreachable(&self, cause: impl fmt::Display) -> Error {
        Error::io(format!("cannot reach the scheduler at {self}: {cause}"))
            .with_hint(format!("start one with: tailrace cluster scheduler --listen {self}"))
    }

    /// Asks the scheduler's readiness probe.
    pub fn has_executors(&self) -> Result<bool> {
        match &self.status_line().map_err(|error| self.unreachable(error))?[9..] {
            b"200" => Ok(true),
            b"503" => Ok(false),
            _ => Err(self.unreachable("something else answers there")),
        }
    }

    /// As in `HTTP/1.1 200`.
    fn status_line(&self) -> std::io::Result<[u8; 12]> {
        let mut connection = Err(std::io::ErrorKind::NotFound.into());
        for address in self.to_string().to_socket_addrs()? {
            connection = connection.or_else(|_: std::io::Error| TcpStream::connect_timeout(&address, PATIENCE));
        }
        let (mut connection, mut line) = (connection?, [0; 12]);
        connection.set_read_timeout(Some(PATIENCE))?;
        connection
            .write_all(format!("GET /readyz HTTP/1.1\r\nhost: {self}\r\nconnection: close\r\n\r\n").as_bytes())?;
        let silent = |_| std::io::Error::other("what listens there does not answer");
        connection.read_exact(&mut line).map(|()| line).map_err(silent)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
