//! Counts and times each tenant's requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use parking_lot::Mutex;

/// The upper bounds of the buckets, in seconds.
pub const BUCKETS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

#[derive(Debug, Clone, Default)]
pub struct RouteTraffic {
    pub by_status: BTreeMap<u16, u64>,
    /// How many requests were answered within each of `BUCKETS`.
    pub within: [u64; BUCKETS.len()],
    pub seconds: f64,
}

/// By namespace, and then by the route's pattern, so that no request can add a series.
#[derive(Debug, Default)]
pub struct Traffic(Mutex<BTreeMap<Arc<str>, BTreeMap<String, RouteTraffic>>>);

impl Traffic {
    pub fn count(&self, namespace: Arc<str>, route: &str, status: StatusCode, time: Duration) {
        let (mut all, seconds) = (self.0.lock(), time.as_secs_f64());
        let route = all.entry(namespace).or_default().entry(route.to_string()).or_default();
        *route.by_status.entry(status.as_u16()).or_default() += 1;
        route.within.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        route.seconds += seconds;
    }

    pub fn of(&self, namespace: &str) -> BTreeMap<String, RouteTraffic> {
        self.0.lock().get(namespace).cloned().unwrap_or_default()
    }
}
