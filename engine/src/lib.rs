//! Streaming SQL on Apache Arrow, in one process.
#![allow(dead_code, unused_imports)]

mod api;
mod connectors;
mod database;
mod delta;
mod error;
mod operators;
mod plan;
mod pool;
mod runtime;
mod state;
mod storage;
mod time;

pub use api::*;
pub use arrow;
pub use chrono;
pub use datafusion;
pub use object_store;
pub use tailrace_udfs as udfs;
pub use error::{Error, Location, Report, Result};
