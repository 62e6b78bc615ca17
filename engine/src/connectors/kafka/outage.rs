//! Keeps track of a time in which the brokers do not answer: one warning, one note at its end, and when to give up.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};

const WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];

pub struct Outage {
    /// Completes `cannot ...`: `read topic clicks`.
    task: String,
    patience: Option<Duration>,
    since: Option<Instant>,
}

impl Outage {
    pub fn new(task: String, patience: Option<Duration>) -> Self {
        Self { task, patience, since: None }
    }

    /// How long to wait for an answer: briefly at first, to tell of trouble soon, then long enough for a slow link.
    pub fn wait(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed()).clamp(WAITS[0], WAITS[1])
    }

    /// Notes that what was tried at `began` has failed. An error says to give up.
    pub fn failed(&mut self, began: Instant, cause: &str) -> Result<()> {
        let task = &self.task;
        let since = *self.since.get_or_insert_with(|| {
            tracing::warn!("cannot {task}, and will keep trying: {cause}");
            began
        });
        match self.patience.filter(|patience| since.elapsed() >= *patience) {
            Some(patience) => Err(Error::io(format!("Kafka has been out of reach for {patience:?}: {cause}"))
                .with_hint("check brokers and the tls and sasl options; outage_timeout sets how long a job waits")),
            None => Ok(()),
        }
    }

    pub fn ended(&mut self) {
        if self.since.take().is_some() {
            tracing::info!("can {} again", self.task);
        }
    }
}
