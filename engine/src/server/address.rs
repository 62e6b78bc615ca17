//! Where the server listens, and which requests a server without tokens takes for its own machine's.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};

use super::{Listener, Protocol, ServerConfig};
use crate::error::{Error, Result};

/// Where both protocols are served if neither is asked for.
const DEFAULT_PORTS: [&str; 2] = ["8080", "5433"];

/// `HOST:PORT`, or a port on loopback.
pub fn parse(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| {
        Error::sql(format!("{text} is not an address to listen on")).with_hint("write 127.0.0.1:8080, or just 8080")
    })
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// The addresses that `config` asks for, if it may have them all.
pub fn chosen(config: &ServerConfig) -> Result<Vec<(Protocol, SocketAddr)>> {
    let given = [config.http.as_deref(), config.pg.as_deref()];
    let given = if given == [None, None] { DEFAULT_PORTS.map(Some) } else { given };
    let mut addresses = Vec::new();
    for (protocol, text) in [Protocol::Http, Protocol::Postgres].into_iter().zip(given) {
        let Some(address) = text.map(parse).transpose()? else { continue };
        if !is_loopback(address.ip()) && config.tokens.is_empty() {
            return Err(Error::denied(format!("{address} is not a loopback address, and there are no tokens"))
                .with_hint("anyone who reaches it would be an admin; add [[tokens]] to the --config file"));
        } else if !is_loopback(address.ip()) && config.tls.is_none() {
            tracing::warn!("{address} is served without TLS, so tokens and rows cross the network in the clear");
        }
        addresses.push((protocol, address));
    }
    Ok(addresses)
}

pub fn bind(config: &ServerConfig) -> Result<Vec<Listener>> {
    let bind = |(protocol, address)| match TcpListener::bind(address) {
        Ok(socket) => Ok(Listener { protocol, socket }),
        Err(error) => Err(Error::io(format!("cannot listen on {address}: {error}"))),
    };
    chosen(config)?.into_iter().map(bind).collect()
}

/// Whether a `Host` header names this machine in a way that no one else's DNS can.
pub fn names_loopback(host: &str) -> bool {
    let has_port = |(_, port): &(&str, &str)| port.bytes().all(|digit| digit.is_ascii_digit());
    let name = host.rsplit_once(':').filter(has_port).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
}
