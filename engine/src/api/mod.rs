//! The public API: a thin layer over the synchronous core in `database`.

mod database;
mod options;
mod pending;
mod progress;
mod rows;
mod session;
mod snapshots;
mod sql;

pub use database::Database;
pub use options::{Mode, Options, Replay};
pub use pending::Pending;
pub use progress::{JobInfo, JobStatus, Monitor, Progress};
pub use rows::{Outcome, Rows};
pub use session::Session;
pub use snapshots::Snapshots;
pub use sql::Sql;
