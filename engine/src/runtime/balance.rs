//! Decides when an operator is split among the threads.
//!
//! While unsplit operators take little of a step's time, the other threads have enough to do in decoding and
//! transforming, and an exchange would only add work.

use std::time::Duration;

use super::PARALLEL_ROWS;
use super::graph::Vertex;
use super::shards::{Load, Shards};
use crate::error::Result;

/// How much time in large steps a decision rests on.
const SAMPLE: Duration = Duration::from_millis(15);

pub struct Balancer {
    threads: usize,
    /// The time of the large steps since the last decision.
    sampled: Duration,
}

impl Balancer {
    pub fn new(threads: usize) -> Self {
        Self { threads, sampled: Duration::ZERO }
    }

    pub fn after_step(&mut self, vertices: &mut [Vertex], rows: usize, elapsed: Duration) -> Result<()> {
        let is_large = rows >= 2 * PARALLEL_ROWS && self.threads > 1;
        self.sampled += elapsed;
        if is_large && self.sampled < SAMPLE {
            return Ok(());
        }
        let fair_share = std::mem::take(&mut self.sampled) / self.threads as u32;
        let mut all: Vec<&mut Shards> = vertices.iter_mut().filter_map(Vertex::shards_mut).collect();
        let serial: Duration = all.iter().filter(|shards| shards.is_single()).map(|shards| shards.load.busy).sum();
        if is_large && serial > fair_share {
            let candidates =
                all.iter_mut().filter(|shards| shards.is_worth_splitting() && shards.load.busy > serial / 4);
            candidates.max_by_key(|shards| shards.load.busy).map_or(Ok(()), |shards| shards.reshard(self.threads))?;
        }
        all.into_iter().for_each(|shards| shards.load = Load::default());
        Ok(())
    }
}
