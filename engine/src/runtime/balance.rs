//! Decides when an operator is split among the threads.
//!
//! While the other threads have enough to do in decoding and transforming, an exchange would only add work.

use std::time::Duration;

use super::PARALLEL_ROWS;
use super::graph::Vertex;
use super::shards::{Load, Shards};
use crate::error::Result;

/// How much time in large steps a decision rests on.
const SAMPLE: Duration = Duration::from_millis(20);

pub struct Balancer {
    threads: usize,
    /// Of the large steps since the last decision.
    sampled: Timing,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    pub elapsed: Duration,
    /// How long the workers had nothing to do meanwhile, added up.
    pub idle: Duration,
}

impl Balancer {
    pub fn new(threads: usize) -> Self {
        Self { threads, sampled: Timing::default() }
    }

    pub fn after_step(&mut self, vertices: &mut [Vertex], rows: usize, step: Timing) -> Result<()> {
        let is_large = rows >= 2 * PARALLEL_ROWS && self.threads > 1;
        self.sampled = Timing { elapsed: self.sampled.elapsed + step.elapsed, idle: self.sampled.idle + step.idle };
        if is_large && self.sampled.elapsed < SAMPLE {
            return Ok(());
        }
        let Timing { elapsed, idle } = std::mem::take(&mut self.sampled);
        let mut all: Vec<&mut Shards> = vertices.iter_mut().filter_map(Vertex::shards_mut).collect();
        let serial: Duration = all.iter().filter(|shards| shards.is_single()).map(|shards| shards.load.busy).sum();
        if is_large && serial > elapsed / 2 / self.threads as u32 {
            let candidates =
                all.iter_mut().filter(|shards| shards.is_worth_splitting(idle) && shards.load.busy > serial / 4);
            candidates.max_by_key(|shards| shards.load.busy).map_or(Ok(()), |shards| shards.reshard(self.threads))?;
        }
        all.into_iter().for_each(|shards| shards.load = Load::default());
        Ok(())
    }
}
