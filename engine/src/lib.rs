//! Streaming SQL on Apache Arrow, in one process.
//!
//! ```
//! let db = tailrace::Database::in_memory()?;
//! db.execute("CREATE STREAM sales (shop TEXT, amount BIGINT)").wait()?;
//! let totals = db.query("SELECT shop, sum(amount) FROM sales GROUP BY shop EMIT CHANGES").wait()?;
//! db.execute("INSERT INTO sales VALUES ('north', 5), ('south', 7)").wait()?;
//! assert_eq!(totals.blocking().next().transpose()?.map(|changes| changes.num_rows()), Some(2));
//! # Ok::<(), tailrace::Error>(())
//! ```
//!
//! Start at [`Database`] and [`Options`]. Each call gives a [`Pending`], to `.await` or to `.wait()` for.
//!
//! # How it works
//!
//! A statement is parsed by `tailrace-sql` and planned by DataFusion (`plan`) into a tree of incremental `operators`.
//! The `runtime` moves that tree on in steps: rows from `connectors` go through the operators, and then time does.
//! Between steps everything is consistent, so a snapshot is just positions and `state`, which `storage` writes as
//! Parquet files under one manifest.
//!
//! The `database` holds the catalog, and every log, table and materialized view as an ordered list of changes. A commit
//! is checked, logged, and carried through all the jobs that it reaches under one lock, so views never disagree. All of
//! that is synchronous; `api` only moves calls to other threads.

#![warn(missing_docs, clippy::exhaustive_enums, clippy::exhaustive_structs)]

mod api;
#[cfg(feature = "cluster")]
pub mod cluster;
mod connectors;
mod database;
mod delta;
mod error;
mod operators;
#[cfg(any(feature = "postgres", feature = "server"))]
mod pg_values;
mod plan;
mod pool;
mod runtime;
mod secrets;
#[cfg(feature = "server")]
mod server;
mod state;
mod storage;
mod temporary;
mod time;

pub use api::*;
pub use arrow;
pub use chrono;
pub use datafusion;
pub use error::{Error, Location, Report, Result};
pub use object_store;
#[cfg(feature = "server")]
pub use server::{Server, ServerConfig};
pub use tailrace_udfs as udfs;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct RustPage;
