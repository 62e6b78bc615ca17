//! The input that a node has put off while some of its shards are evicted.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};

use super::turn::Task;
use crate::delta::Delta;
use crate::error::Result;
use crate::operators::OperatorSpec;
use crate::runtime::bytes_of;
use crate::runtime::disk::{Disk, Stash};
use crate::runtime::exchange::{Part, coalesce, split};
use crate::runtime::rows_in;

#[derive(Default)]
pub struct Backlog {
    /// The latest rows of each input in turn, until there are enough to split.
    gathered: Vec<(usize, Vec<Delta>)>,
    pub gathered_bytes: usize,
    /// Each shard's pieces, in order.
    pieces: Vec<Vec<Piece>>,
    /// How many deltas have been split.
    pub deltas: usize,
    pub rows: usize,
    pub bytes: usize,
    pub is_on_disk: bool,
}

pub struct Piece {
    input: usize,
    number: usize,
    rows: Stash,
    positions: Option<Stash>,
}

/// A [`Part`] put aside.
pub struct StashedPart(Stash, Stash);

fn stash_positions(positions: UInt32Array, disk: Option<&Disk>) -> Result<Stash> {
    Stash::new(RecordBatch::try_from_iter([("position", Arc::new(positions) as ArrayRef)])?, disk)
}

fn positions(stash: &Stash) -> Result<UInt32Array> {
    Ok(stash.batch()?.column(0).as_primitive().clone())
}

impl StashedPart {
    pub fn new(part: Part, disk: Option<&Disk>) -> Result<Self> {
        Ok(Self(Stash::new(part.delta, disk)?, stash_positions(part.rows, disk)?))
    }

    pub fn part(self) -> Result<Part> {
        Ok(Part { delta: self.0.delta()?, rows: positions(&self.1)? })
    }
}

impl Piece {
    pub fn task(self) -> Result<Task> {
        let place = self.positions.as_ref().map(positions).transpose()?.map(|rows| (self.number, rows));
        Ok(Task::Rows { input: self.input, delta: self.rows.delta()?, place })
    }
}

impl Backlog {
    pub fn add(&mut self, input: usize, mut deltas: Vec<Delta>) {
        let bytes: usize = deltas.iter().map(bytes_of).sum();
        self.gathered_bytes += bytes;
        self.bytes += bytes;
        self.rows += rows_in(&deltas);
        match self.gathered.last_mut() {
            Some((last, earlier)) if *last == input => earlier.append(&mut deltas),
            _ => self.gathered.push((input, deltas)),
        }
    }

    /// Splits what has gathered among the shards, and moves it to `disk`.
    pub fn split(&mut self, spec: &dyn OperatorSpec, shards: usize, disk: Option<&Disk>) -> Result<()> {
        self.pieces.resize_with(shards, Vec::new);
        self.is_on_disk |= disk.is_some();
        self.gathered_bytes = 0;
        for (input, deltas) in std::mem::take(&mut self.gathered) {
            for delta in coalesce(deltas)? {
                for (shard, part) in split(&delta, &spec.shard_keys(input), shards)? {
                    let positions = spec.keeps_order().then(|| stash_positions(part.rows, disk)).transpose()?;
                    let rows = Stash::new(part.delta, disk)?;
                    self.pieces[shard].push(Piece { input, number: self.deltas, rows, positions });
                }
                self.deltas += 1;
            }
        }
        Ok(())
    }

    /// Takes away a shard's pieces, after a [`split`](Self::split).
    pub fn take(&mut self, shard: usize) -> Vec<Piece> {
        std::mem::take(&mut self.pieces[shard])
    }
}
