//! A dataflow's part in snapshots.

use std::sync::atomic::AtomicU64;

use arrow::array::RecordBatch;

use super::{Dataflow, Emit};
use crate::error::{Error, Result};
use crate::runtime::assemble::record;
use crate::runtime::graph::{Vertex, Work, identity};
use crate::runtime::shards::Shards;
use crate::runtime::{Capture, Saved, guarded};
use crate::state::SavedRows;

impl Dataflow {
    /// Takes back saved rows, `_id` included, of one of an operator's tables.
    pub fn restore(&mut self, operator: &str, table: &str, rows: RecordBatch) -> Result<()> {
        guarded(|| self.operator(operator)?.restore(table, &rows))
    }

    /// Whether a snapshot would differ from the last, in more than what the clock has done.
    pub fn has_changed(&self) -> bool {
        self.has_changed || self.vertices.iter().filter_map(Vertex::scan).any(|scan| scan.has_moved())
    }

    /// Settles, and takes what has changed since the last call. New rows get their ids from `next_id`.
    pub fn save(&mut self, next_id: &AtomicU64, emit: &mut Emit<'_>) -> Result<Capture> {
        guarded(|| {
            self.advance(true, emit)?;
            let nodes = self.vertices.iter().map(record).collect::<Result<_>>()?;
            let saved = Saved { rows_read: self.rows_read, rows_emitted: self.rows_emitted, nodes };
            let mut capture = Capture { saved, ..Capture::default() };
            for vertex in &mut self.vertices {
                if let Work::Stateful(shards) = &mut vertex.work {
                    capture.operators.insert(identity(&vertex.node).1.to_string(), shards.save(next_id)?);
                }
            }
            self.has_changed = false;
            Ok(capture)
        })
    }

    /// Tells the sources that a snapshot holding `saved`, which it made itself, has been committed.
    pub fn committed(&mut self, saved: &Saved) {
        for (vertex, saved) in self.vertices.iter_mut().zip(&saved.nodes) {
            if let (true, Some(scan), Some(saved)) =
                (vertex.node.meaning == saved.meaning, vertex.scan_mut(), &saved.scan)
            {
                scan.committed(saved);
            }
        }
    }

    /// Tells the sources that what they have handed out counts as read, where no snapshot will say so.
    pub fn committed_in_memory(&mut self) {
        for reader in self.vertices.iter_mut().filter_map(Vertex::scan_mut).map(|scan| scan.reader()) {
            reader.committed(&reader.position());
        }
    }

    /// Lets the sources finish telling their servers of the last snapshot.
    pub fn close_sources(&mut self) {
        self.vertices.iter_mut().filter_map(Vertex::scan_mut).for_each(|scan| scan.reader().close());
    }

    /// Shows all the rows of an operator's tables.
    pub fn inspect(&mut self, operator: &str, target: &mut dyn SavedRows) -> Result<()> {
        guarded(|| self.operator(operator)?.inspect(target))
    }

    fn operator(&mut self, id: &str) -> Result<&mut Shards> {
        let mut named = self.vertices.iter_mut().filter(|vertex| identity(&vertex.node).1 == id);
        named.find_map(Vertex::shards_mut).ok_or_else(|| Error::sql(format!("there is no operator called {id}")))
    }
}
