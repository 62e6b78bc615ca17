//! A handle on a running query.

use std::sync::Arc;

use crate::database::{Progress, Watch};

/// Watches a running query from any thread, and never waits for it.
#[derive(Debug, Clone)]
pub struct Monitor(pub(crate) Arc<Watch>);

impl Monitor {
    /// The figures as of a recent step.
    pub fn progress(&self) -> Progress {
        Progress::of(self.0.stats())
    }

    /// Stops the query. Its rows end with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&self) {
        self.0.cancel();
    }
}
