//! The memory of DataFusion's own operators in one query, under a memory limit.
//!
//! They fail when they are refused memory that they cannot spill for. So they do not share a pool with state, which
//! is accounted for after it has grown, and a sort's buffer does not share one with the merge that empties it.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryPool, MemoryReservation,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, TaskContext};

use super::Environment;
use super::allowance::Metered;

/// A context whose operators spill at half of what the query may use, and have all of it for what they cannot spill.
pub fn batch_context(session: &SessionState, environment: &Environment) -> Result<Arc<TaskContext>> {
    let account = &environment.allowance.account;
    let allowed = account.most().map(|most| most.max(1 << 20));
    let Some(bytes) = environment.batch_memory().into_iter().chain(allowed).min() else {
        return Ok(session.task_ctx());
    };
    let mut config = session.config().clone().with_batch_size((bytes / 16_384).min(session.config().batch_size()));
    config.options_mut().execution.sort_spill_reservation_bytes = 0;
    let pool = BatchMemory { spilling: FairSpillPool::new(bytes / 2), other: GreedyMemoryPool::new(bytes) };
    let pool = Metered(Arc::new(pool), account.clone());
    let runtime = RuntimeEnvBuilder::from_runtime_env(session.runtime_env()).with_memory_pool(Arc::new(pool));
    Ok(Arc::new(TaskContext::from(session).with_session_config(config).with_runtime(runtime.build_arc()?)))
}

#[derive(Debug)]
struct BatchMemory {
    spilling: FairSpillPool,
    other: GreedyMemoryPool,
}

impl BatchMemory {
    fn of(&self, consumer: &MemoryConsumer) -> &dyn MemoryPool {
        if consumer.can_spill() { &self.spilling } else { &self.other }
    }
}

impl MemoryPool for BatchMemory {
    fn name(&self) -> &str {
        "batch"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.of(consumer).register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.of(consumer).unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.of(reservation.consumer()).grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.of(reservation.consumer()).shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.of(reservation.consumer()).try_grow(reservation, bytes)
    }

    fn reserved(&self) -> usize {
        self.spilling.reserved() + self.other.reserved()
    }
}

impl fmt::Display for BatchMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.spilling, self.other)
    }
}
