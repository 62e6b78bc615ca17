//! The public API: a thin layer over the synchronous core in `database`.

mod connector;
mod database;
mod extensions;
mod flow;
mod options;
mod pending;
mod progress;
mod rows;
mod session;
mod snapshots;
mod sql;
mod subscriber;
mod values;

pub(crate) use connector::MakeSink;
pub use connector::{Fetched, Sink, Source};
pub use database::Database;
pub use flow::{Call, Flow, Window};
pub use options::{Mode, Options, Replay};
pub use pending::Pending;
pub use progress::{JobInfo, JobStatus, Monitor, Progress};
pub use rows::{Outcome, Rows, Values};
pub use session::Session;
pub use snapshots::Snapshots;
pub use sql::Sql;
pub use subscriber::{Delivery, Subscriber};
