//! The public API: a thin layer over the synchronous core in `database`, and those types of the core that callers see.

mod database;
mod flow;
mod monitor;
mod pending;
mod rows;
mod session;
mod snapshots;
mod subscriber;
mod values;

pub use self::database::Database;
pub use self::flow::{Call, Flow, Window};
pub use self::monitor::Monitor;
pub use self::pending::Pending;
pub use self::rows::{Outcome, Rows, Values};
pub use self::session::Session;
pub use self::snapshots::Snapshots;
pub use self::subscriber::{Delivery, Subscriber};
pub use crate::database::{Fetched, JobInfo, JobStatus, Mode, Options, Progress, Replay, Sink, Source, Sql};
