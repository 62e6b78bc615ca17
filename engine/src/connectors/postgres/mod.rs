//! PostgreSQL as a sink and as a table to read and look up. Each talks to its server from a thread of its own.

mod names;
mod retry;
mod server;
mod sink;
mod table;
mod tls;

pub use self::sink::PostgresSink;
pub use self::table::PostgresTable;

/// The options of both.
const COMMON: [&str; 5] = ["connector", "url", "password", "table", "outage_timeout"];
