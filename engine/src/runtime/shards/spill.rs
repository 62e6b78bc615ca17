//! Keeps a stateful node within the memory limit.
//!
//! Shards that do not fit are evicted. Loading them for every step would move the whole state each time, so the
//! node's input then waits until there is about as much of it as there is evicted state.

use std::cmp::Reverse;
use std::sync::Arc;

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};

use super::backlog::StashedPart;
use super::shard::Shard;
use super::turn::Task;
use super::{Forward, Shards};
use crate::delta::Delta;
use crate::error::Result;
use crate::runtime::Environment;
use crate::runtime::disk::{Stash, cannot_spill};
use crate::runtime::exchange::merge;
use crate::time::Time;

const SPILLING_SHARDS: usize = 64;
const MOST_SHARDS: usize = 4096;

pub struct Budget {
    pool: Arc<dyn MemoryPool>,
    reservation: MemoryReservation,
    limit: usize,
    /// The most rows to take before looking at the memory again.
    pub rows: usize,
}

impl Budget {
    pub fn new(id: &str, environment: &Environment) -> Self {
        let reservation = MemoryConsumer::new(id).register(&environment.memory);
        Self {
            pool: environment.memory.clone(),
            reservation,
            limit: environment.memory_limit().unwrap_or(usize::MAX),
            rows: environment.rows_that_fit(),
        }
    }
}

impl Shards {
    pub(super) fn is_spilled(&self) -> bool {
        self.disk.is_some() && !self.shards.iter().all(Shard::is_resident)
    }

    /// Whether input waits that has not been acted on.
    pub fn is_behind(&self) -> bool {
        self.backlog.rows > 0
    }

    fn total_bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.size.bytes).sum()
    }

    pub(super) fn account(&mut self) {
        self.charge.set(self.total_bytes());
        self.peak_bytes = self.peak_bytes.max(self.charge.bytes());
        let resident: usize = self.shards.iter().map(Shard::resident_bytes).sum();
        self.budget.reservation.resize(resident + self.backlog.gathered_bytes);
    }

    /// Half the limit is left for rows under way, growing tables and DataFusion's own operators. A small state stays,
    /// since moving it would free little.
    pub(super) fn is_short_of_memory(&self) -> bool {
        let Budget { pool, reservation, limit, .. } = &self.budget;
        reservation.size() > limit / 16 && pool.reserved() > limit / 2
    }

    /// Frees memory if that is needed, between steps.
    pub(super) fn make_room(&mut self) -> Result<()> {
        if self.disk.is_none() {
            return Ok(());
        }
        if self.keys == 0 {
            return if self.is_short_of_memory() { self.spill_inside() } else { Ok(()) };
        }
        let count = self.shards.len();
        let is_coarse = self.is_spilled() && self.total_bytes() / count > self.budget.limit / 8 && count < MOST_SHARDS;
        if is_coarse || (count < SPILLING_SHARDS && self.is_short_of_memory()) {
            self.reshard((4 * count).max(SPILLING_SHARDS))?;
        }
        self.evict_coldest(None)
    }

    fn spill_inside(&mut self) -> Result<()> {
        let folder = match &self.folder {
            Some(folder) => folder,
            None => self.folder.insert(tempfile::Builder::new().prefix("tailrace-").tempdir().map_err(cannot_spill)?),
        };
        let shard = &mut self.shards[0];
        if let Some(operator) = &mut shard.operator {
            operator.spill(folder.path())?;
            shard.size = operator.size();
        }
        self.account();
        Ok(())
    }

    /// Among shards equally cold, `current` goes first: a pass over all of them then leaves the others in place.
    fn evict_coldest(&mut self, current: Option<usize>) -> Result<()> {
        while self.is_short_of_memory() {
            let idle = self.shards.iter().enumerate().filter(|(_, shard)| shard.is_resident() && !shard.must_advance);
            let coldest = idle.min_by_key(|(index, shard)| (shard.last_used, Reverse(Some(*index) == current)));
            let Some((index, _)) = coldest else { break };
            self.shards[index].evict(self.disk.as_ref(), &mut self.unsaved)?;
            self.account();
        }
        Ok(())
    }

    pub(super) fn defer(&mut self, input: usize, deltas: Vec<Delta>) -> Result<()> {
        self.backlog.add(input, deltas);
        if self.backlog.gathered_bytes > self.budget.limit / 16 {
            self.backlog.split(&*self.spec, self.shards.len(), self.disk.as_ref())?;
        }
        self.account();
        Ok(())
    }

    pub(super) fn has_gathered_enough(&self) -> bool {
        let (rows, bytes) = self.shards.iter().map(Shard::evicted).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        self.backlog.rows >= rows || self.backlog.bytes >= 2 * bytes
    }

    /// Takes the shards through their waiting input and to `watermarks`, one after another.
    pub(super) fn catch_up(&mut self, watermarks: &[Time], forward: &mut Forward<'_>) -> Result<()> {
        let mut backlog = std::mem::take(&mut self.backlog);
        backlog.split(&*self.spec, self.shards.len(), None)?;
        let (disk, keeps_order) = (self.disk.clone().filter(|_| backlog.is_on_disk), self.spec.keeps_order());
        let mut placed: Vec<Vec<StashedPart>> = (0..backlog.deltas).map(|_| Vec::new()).collect();
        // Where order is kept, what advancing emits must follow the output of every row.
        let mut afterwards = Vec::new();
        let mut pass_on = |deltas: Vec<Delta>| match keeps_order {
            true => {
                deltas.into_iter().try_for_each(|delta| Stash::new(delta, disk.as_ref()).map(|s| afterwards.push(s)))
            }
            false => forward(deltas),
        };
        let now = self.shards.iter().map(|shard| shard.last_used).max().unwrap_or(0) + 1;
        let mut order: Vec<usize> = (0..self.shards.len()).collect();
        order.sort_by_key(|&index| !self.shards[index].is_resident());
        for index in order {
            let (pieces, shard) = (backlog.take(index), &mut self.shards[index]);
            if pieces.is_empty() && !shard.must_advance && watermarks == self.watermarks {
                continue;
            }
            shard.load(&*self.spec, &self.watermarks)?;
            if !pieces.is_empty() {
                shard.last_used = now;
            }
            for task in pieces.into_iter().map(|piece| piece.task()).chain([Ok(Task::Advance(watermarks.to_vec()))]) {
                for (number, part) in self.work(vec![(index, [task?].into())], false, &mut pass_on)? {
                    placed[number].push(StashedPart::new(part, disk.as_ref())?);
                }
            }
            self.evict_coldest(Some(index))?;
        }
        for parts in placed {
            let parts = parts.into_iter().map(StashedPart::part).collect::<Result<_>>()?;
            merge(parts)?.map_or(Ok(()), |delta| forward(vec![delta]))?;
        }
        afterwards.into_iter().try_for_each(|stash| forward(vec![stash.delta()?]))
    }
}
