//! What a run is given: the resources that all runs share, and how this one reads its sources.

use std::fmt;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, UnboundedMemoryPool};

use super::Allowance;
use crate::pool::Pool;
use crate::time::Time;

pub const DEFAULT_STEP_ROWS: usize = 262_144;

/// Tells the time of day.
#[derive(Clone)]
pub struct WallClock(pub Arc<dyn Fn() -> Time + Send + Sync>);

impl WallClock {
    pub fn now(&self) -> Time {
        (self.0)()
    }
}

impl Default for WallClock {
    fn default() -> Self {
        Self(Arc::new(|| SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as Time)))
    }
}

impl fmt::Debug for WallClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WallClock")
    }
}

#[derive(Debug, Clone)]
pub struct Environment {
    pub pool: Pool,
    /// Accounts for all state. Its limit is the memory limit.
    pub memory: Arc<dyn MemoryPool>,
    pub step_rows: usize,
    pub clock: WallClock,
    /// How many shards a keyed operator starts with. It gets more when its work or its size calls for them.
    pub shards: usize,
    pub allowance: Allowance,
}

impl Environment {
    /// The defaults, with no memory limit.
    pub fn new(pool: Pool) -> Self {
        let memory = Arc::new(UnboundedMemoryPool::default());
        Self {
            pool,
            memory,
            step_rows: DEFAULT_STEP_ROWS,
            clock: WallClock::default(),
            shards: 1,
            allowance: Allowance::default(),
        }
    }

    pub fn memory_limit(&self) -> Option<usize> {
        match self.memory.memory_limit() {
            MemoryLimit::Finite(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// About how many rows can be under way at once within the memory limit.
    pub fn rows_that_fit(&self) -> usize {
        self.memory_limit().map_or(usize::MAX, |limit| (limit / 1024).max(1024))
    }

    /// What one query's batch operators may use under a memory limit. With much less a sort cannot merge its runs.
    pub fn batch_memory(&self) -> Option<usize> {
        self.memory_limit().map(|limit| limit.max(8 << 20))
    }

    pub fn rows_per_step(&self) -> usize {
        self.step_rows.clamp(1, self.rows_that_fit())
    }
}

/// What happens at the present end of a stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AtEnd {
    /// It ends, and everything closes: a one-shot query or a replay.
    #[default]
    Close,
    /// More is awaited.
    Follow,
    /// Reading stops, and open windows stay open except for those that `close_before` closes.
    Stop { close_before: Option<Time> },
}

#[derive(Debug, Clone, Default)]
pub struct Reading {
    /// Begins each warning: `job totals`. Empty for a query.
    pub label: String,
    pub at_end: AtEnd,
    /// Only event times in `[from, to)` are kept.
    pub from: Option<Time>,
    pub to: Option<Time>,
    pub keep_late: bool,
}
