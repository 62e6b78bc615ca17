//! A tenant's limits, and the counters that keep them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Reason, Refusal};
use crate::connectors::Options;
use crate::database::size_in_words;
use crate::error::{Error, Result};

/// Longer times are taken as this, so that they can be added to an instant.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

#[derive(Debug, Clone)]
pub struct Limits {
    /// Of an HTTP body or a message of the PostgreSQL protocol.
    pub body_size: usize,
    /// Requests and statements a second.
    pub request_rate: usize,
    pub running_queries: usize,
    pub sessions: usize,
    pub jobs: usize,
    pub query_time: Duration,
    pub step_time: Duration,
    pub idle_transaction_time: Duration,
    /// How long an ingest's idempotency key is remembered.
    pub idempotency_time: Duration,
    pub result_size: usize,
    pub memory: usize,
    pub stored_state: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_size: 16 << 20,
            request_rate: 5000,
            running_queries: 64,
            sessions: 256,
            jobs: 256,
            query_time: Duration::from_secs(300),
            step_time: Duration::from_secs(10),
            idle_transaction_time: Duration::from_secs(600),
            idempotency_time: Duration::from_secs(3600),
            result_size: 256 << 20,
            memory: 1 << 30,
            stored_state: usize::try_from(4_u64 << 30).unwrap_or(usize::MAX),
        }
    }
}

pub fn count(given: &Options, key: &str) -> Result<Option<usize>> {
    let parse = |text: &str| text.parse::<usize>().ok().filter(|&count| count > 0);
    Ok(given.parsed(key, "a number above zero", parse)?.map(|count| count.min(Semaphore::MAX_PERMITS)))
}

pub fn duration(given: &Options, key: &str) -> Result<Option<Duration>> {
    Ok(given.wait(key)?.map(|time| time.min(FOREVER)))
}

impl Limits {
    /// These limits, but for those that are `given`.
    pub fn with(mut self, given: &Options) -> Result<Self> {
        let sizes = [
            ("body_size", &mut self.body_size),
            ("result_size", &mut self.result_size),
            ("memory", &mut self.memory),
            ("stored_state", &mut self.stored_state),
        ];
        let counts = [
            ("request_rate", &mut self.request_rate),
            ("running_queries", &mut self.running_queries),
            ("sessions", &mut self.sessions),
            ("jobs", &mut self.jobs),
        ];
        let times = [
            ("query_time", &mut self.query_time),
            ("step_time", &mut self.step_time),
            ("idle_transaction_time", &mut self.idle_transaction_time),
            ("idempotency_time", &mut self.idempotency_time),
        ];
        let keys = sizes.iter().chain(&counts).map(|(key, _)| *key).chain(times.iter().map(|(key, _)| *key));
        given.allow("limits", &keys.collect::<Vec<_>>())?;
        for (key, limit) in sizes {
            *limit = given.size(key)?.map_or(*limit, |bytes| bytes.try_into().unwrap_or(usize::MAX));
        }
        for (key, limit) in counts {
            *limit = count(given, key)?.unwrap_or(*limit);
        }
        for (key, limit) in times {
            *limit = duration(given, key)?.unwrap_or(*limit);
        }
        Ok(self)
    }

    pub fn body_too_large(&self) -> Refusal {
        let message = format!("the request is over this tenant's body_size limit of {}", size_in_words(self.body_size));
        Refusal::new(Reason::TooLarge, Error::limit(message).with_hint("send it in smaller parts"))
    }

    pub fn result_too_large(&self) -> Refusal {
        let most = size_in_words(self.result_size);
        let error = Error::limit(format!("the result is over this tenant's result_size limit of {most}"));
        Refusal::new(Reason::TooLarge, error.with_hint("ask for fewer rows or columns"))
    }

    pub fn timed_out(&self) -> Refusal {
        let message = format!("the statement ran past this tenant's query_time limit of {:?}", self.query_time);
        Refusal::new(Reason::TimedOut, Error::limit(message).with_hint("a materialized view does the work only once"))
    }
}

/// Lets `rate` events a second through, and as many at once after a quiet second.
#[derive(Debug)]
pub struct Bucket {
    rate: f64,
    /// How many more may pass, as of when.
    level: Mutex<(f64, Instant)>,
}

impl Bucket {
    pub fn new(rate: usize) -> Self {
        Self { rate: rate as f64, level: Mutex::new((rate as f64, Instant::now())) }
    }

    pub fn take(&self, now: Instant) -> bool {
        let (level, then) = &mut *self.level.lock();
        *level = (*level + now.saturating_duration_since(*then).as_secs_f64() * self.rate).min(self.rate);
        *then = now.max(*then);
        let passes = *level >= 1.0;
        *level -= f64::from(passes);
        passes
    }
}

/// A place among a tenant's running queries or sessions, given back when it is dropped.
pub type Slot = OwnedSemaphorePermit;

/// A tenant as the gate sees it.
#[derive(Debug)]
pub struct Usage {
    pub namespace: Arc<str>,
    pub limits: Limits,
    requests: Bucket,
    running: Arc<Semaphore>,
    sessions: Arc<Semaphore>,
}

impl Usage {
    pub fn new(namespace: Arc<str>, limits: Limits) -> Self {
        let [running, sessions] = [limits.running_queries, limits.sessions].map(|most| Arc::new(Semaphore::new(most)));
        Self { namespace, requests: Bucket::new(limits.request_rate), running, sessions, limits }
    }

    pub fn count_request(&self) -> Result<(), Refusal> {
        if self.requests.take(Instant::now()) {
            return Ok(());
        }
        let message = format!("this tenant's request_rate limit of {} a second is reached", self.limits.request_rate);
        Err(Refusal::new(Reason::TooFast, Error::limit(message).with_hint("wait, or send more rows in each request")))
    }

    pub fn start_query(&self) -> Result<Slot, Refusal> {
        take(&self.running, "running_queries", self.limits.running_queries)
    }

    pub fn start_session(&self) -> Result<Slot, Refusal> {
        take(&self.sessions, "sessions", self.limits.sessions)
    }
}

fn take(slots: &Arc<Semaphore>, key: &str, most: usize) -> Result<Slot, Refusal> {
    slots.clone().try_acquire_owned().map_err(|_| {
        let error = Error::limit(format!("this tenant's {key} limit of {most} is reached"));
        Refusal::new(Reason::TooMany, error.with_hint("try again when one has ended"))
    })
}
