//! One shard of a stateful operator: in memory, or evicted as saved rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::filter_record_batch;

use crate::error::Result;
use crate::operators::{Operator, OperatorSpec, Size};
use crate::runtime::disk::{Disk, Stash};
use crate::runtime::saved::Changes;
use crate::state::{Purpose, Restored, SavedRows, Saver};
use crate::time::{END, Time};

pub struct Shard {
    /// `None` while it is evicted, or lent to a turn.
    pub operator: Option<Box<dyn Operator>>,
    evicted: Vec<SavedPiece>,
    /// As of when it was last in memory.
    pub size: Size,
    pub held: Time,
    /// It has taken rows, or is new, and has not advanced since.
    pub must_advance: bool,
    /// When it last had work, on any rising scale.
    pub last_used: u64,
}

struct SavedPiece {
    table: String,
    rows: Stash,
    count: usize,
    /// Some of its rows are in no snapshot.
    is_new: bool,
}

/// Takes the rows of a shard that is being evicted.
struct Eviction<'a> {
    pieces: &'a mut Vec<SavedPiece>,
    unsaved: &'a mut Changes,
    disk: Option<&'a Disk>,
}

impl SavedPiece {
    fn new(table: &str, rows: RecordBatch, disk: Option<&Disk>) -> Result<Self> {
        let (count, is_new) = (rows.num_rows(), Restored::from(&rows).ids.contains(&0));
        Ok(Self { table: table.to_string(), rows: Stash::new(rows, disk)?, count, is_new })
    }

    /// Gives ids to the rows that have none, and hands those to `target`.
    fn number(&mut self, next_id: &AtomicU64, disk: Option<&Disk>, target: &mut dyn SavedRows) -> Result<()> {
        let rows = self.rows.batch()?;
        let Restored { mut columns, ids } = Restored::from(&rows);
        let is_new: BooleanArray = ids.iter().map(|&id| id == 0).collect::<Vec<_>>().into();
        let mut fresh = next_id.fetch_add(is_new.true_count() as u64, Ordering::Relaxed)..;
        let ids = ids.iter().map(|&id| if id == 0 { fresh.next().unwrap_or_default() } else { id });
        columns.push(Arc::new(UInt64Array::from_iter_values(ids)));
        let rows = RecordBatch::try_new(rows.schema(), columns)?;
        target.add(&self.table, filter_record_batch(&rows, &is_new)?)?;
        *self = Self::new(&self.table, rows, disk)?;
        Ok(())
    }
}

impl SavedRows for Eviction<'_> {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        self.pieces.push(SavedPiece::new(table, rows, self.disk)?);
        Ok(())
    }

    fn remove(&mut self, table: &str, ids: Vec<u64>) -> Result<()> {
        self.unsaved.remove(table, ids)
    }
}

impl Shard {
    /// An evicted shard with no rows.
    pub fn new() -> Self {
        Self { operator: None, evicted: Vec::new(), size: Size::default(), held: END, must_advance: true, last_used: 0 }
    }

    pub fn is_resident(&self) -> bool {
        self.operator.is_some()
    }

    pub fn resident_bytes(&self) -> usize {
        if self.is_resident() { self.size.bytes } else { 0 }
    }

    /// What it has evicted: rows, and bytes on disk.
    pub fn evicted(&self) -> (usize, usize) {
        self.evicted
            .iter()
            .fold((0, 0), |(rows, bytes), piece| (rows + piece.count, bytes + piece.rows.bytes_on_disk()))
    }

    pub fn load(&mut self, spec: &dyn OperatorSpec, watermarks: &[Time]) -> Result<()> {
        if !self.is_resident() {
            self.operator = Some(spec.create(watermarks)?);
            self.size = Size::default();
            self.drain().try_for_each(|(table, rows)| self.restore(&table, rows.batch()?, None))?;
        }
        Ok(())
    }

    /// Takes saved rows: into the operator or, while it is evicted, onto `disk`.
    pub fn restore(&mut self, table: &str, rows: RecordBatch, disk: Option<&Disk>) -> Result<()> {
        match &mut self.operator {
            Some(operator) => {
                operator.restore(table, Restored::from(&rows))?;
                self.size = operator.size();
            }
            None => {
                let piece = SavedPiece::new(table, rows, disk)?;
                self.size += Size { keys: 0, rows: piece.count, bytes: piece.rows.bytes_on_disk() };
                self.evicted.push(piece);
            }
        }
        Ok(())
    }

    /// `unsaved` gets the removals that the next snapshot must hold.
    pub fn evict(&mut self, disk: Option<&Disk>, unsaved: &mut Changes) -> Result<()> {
        let Some(mut operator) = self.operator.take() else { return Ok(()) };
        let target = &mut Eviction { pieces: &mut self.evicted, unsaved, disk };
        operator.save(&mut Saver { purpose: Purpose::Evict, target })
    }

    /// Takes the evicted rows away, each batch with its table.
    pub fn drain(&mut self) -> impl Iterator<Item = (String, Stash)> + use<> {
        std::mem::take(&mut self.evicted).into_iter().map(|piece| (piece.table, piece.rows))
    }

    pub fn save(&mut self, purpose: Purpose<'_>, disk: Option<&Disk>, target: &mut dyn SavedRows) -> Result<()> {
        if let Some(operator) = &mut self.operator {
            return operator.save(&mut Saver { purpose, target });
        }
        self.evicted.iter_mut().try_for_each(|piece| match purpose {
            Purpose::Snapshot(next_id) if piece.is_new => piece.number(next_id, disk, target),
            Purpose::Snapshot(_) => Ok(()),
            Purpose::Evict | Purpose::Inspect => target.add(&piece.table, piece.rows.batch()?),
        })
    }
}
