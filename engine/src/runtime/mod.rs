//! Runs a plan: its steps, scans, shards and spill.

mod allowance;
mod assemble;
mod balance;
mod batch_memory;
mod dataflow;
mod disk;
pub mod exchange;
mod exec;
mod explain;
mod graph;
mod net;
mod one_shot;
mod saved;
mod scan;
mod settings;
mod shards;
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
mod shares;
mod stats;
mod stoppable;
#[cfg(test)]
mod tests;
mod trace;
mod warnings;
mod watermark;

pub use self::allowance::{Account, Allowance, Charge};
pub use self::assemble::{feeds_of, operators_of};
pub use self::dataflow::{Dataflow, Emit, Status};
pub use self::explain::{Style, explain};
pub use self::one_shot::{Contents, OneShot};
pub use self::saved::{Capture, Instant, Saved};
pub use self::settings::{AtEnd, DEFAULT_STEP_ROWS, Environment, Reading};
pub use self::stats::{Control, NodeStats, Stats};
pub use self::watermark::Watermark;
#[cfg(feature = "cluster")]
pub use self::{
    assemble::reads_clock,
    dataflow::PENDING_PAUSE,
    disk::{cannot_spill, decode, encode},
    explain::title,
    graph::bound_count,
    net::NetChanges,
    shares::Share,
};
use crate::delta::Delta;
pub use crate::delta::bytes_of;
use crate::error::{Result, guarded};
use crate::pool::Pool;

/// Work on fewer rows is done sooner than another thread wakes.
const PARALLEL_ROWS: usize = 8192;

fn rows_in(deltas: &[Delta]) -> usize {
    deltas.iter().map(Delta::len).sum()
}

/// Applies `work` to every item: on the pool if there are many rows, and otherwise here.
fn map_rows<I: Send + 'static, T: Send + 'static>(
    pool: &Pool,
    is_large: bool,
    items: Vec<I>,
    work: impl Fn(I) -> Result<T> + Send + Sync + 'static,
) -> Result<Vec<T>> {
    if is_large { pool.map(items, work) } else { items.into_iter().map(work).collect() }
}
