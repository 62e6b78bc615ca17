//! Decides when an operator is split among the threads.
//!
//! While the other threads have enough to do in decoding and transforming, an exchange would only add work.

use std::time::Duration;

use super::PARALLEL_ROWS;
use super::graph::Vertex;
use crate::error::Result;

/// What a split must promise. It cannot be undone, so a moment's delay must not bring it about.
const WORTHWHILE: Duration = Duration::from_millis(15);

/// Splits the operator that has gained most by it, if any has, after a step in which threads were `idle` so long.
pub fn after_step(vertices: &mut [Vertex], threads: usize, rows: usize, idle: Duration) -> Result<()> {
    let idle = if rows >= 2 * PARALLEL_ROWS && threads > 1 { idle } else { Duration::ZERO };
    let weighed =
        vertices.iter_mut().filter_map(Vertex::shards_mut).map(|shards| (shards.weigh_splitting(idle), shards));
    match weighed.max_by_key(|(gain, _)| *gain) {
        Some((gain, shards)) if gain > WORTHWHILE => shards.reshard(threads)?,
        _ => return Ok(()),
    }
    // The same idle time has spoken for the others too.
    vertices.iter_mut().filter_map(Vertex::shards_mut).for_each(|shards| shards.load = Default::default());
    Ok(())
}
