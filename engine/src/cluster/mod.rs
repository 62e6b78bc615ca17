//! Replay on an [Apache DataFusion Ballista](https://datafusion.apache.org/ballista) cluster.
//!
//! Run one [`scheduler`] and any number of [`executor`]s, and open a database with [`Options::cluster`]. The cluster
//! authenticates nobody and encrypts nothing, so its network must be trusted.

// The client cuts a plan's `tree` into `stages`, after a `survey` of its files, and `submit`s them to Ballista as one
// `exec` each. An executor plans the query again and runs its `task`: `packets` come from its `inbox`, go through its
// `fragment` of the plan, and leave by its `outbox`.

mod address;
mod client;
mod exec;
mod explain;
mod fragment;
mod inbox;
mod notices;
mod outbox;
mod packets;
mod processes;
mod stages;
mod submit;
mod survey;
mod task;
#[cfg(test)]
mod tests;
mod tree;

use std::sync::Arc;

pub use self::processes::{executor, scheduler};
use crate::api::Options;

/// The most bytes in one message between any two of the processes.
const MOST_MESSAGE_BYTES: usize = 1 << 30;

impl Options {
    /// Reads files, and runs the queries and jobs over them, on the cluster whose scheduler is at `df://host:port`.
    /// Not for [`Mode::Live`](crate::Mode::Live).
    pub fn cluster(mut self, scheduler: impl Into<String>) -> Self {
        self.remote = Some(Arc::new(client::Client { scheduler: scheduler.into() }));
        self
    }
}
