//! What a snapshot keeps of a dataflow: a small record of where it stands, and the changes to its operators' tables.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::disk::{Disk, Stash};
use super::watermark::{Watermark, as_text};
use crate::error::Result;
use crate::operators::Dropped;
use crate::state::SavedRows;
use crate::time::Time;

/// Positions, watermarks, bounds and counters.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub(super) rows_read: u64,
    pub(super) rows_emitted: u64,
    pub(super) nodes: Vec<SavedNode>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedNode {
    /// As [`NodeStats::name`](super::NodeStats::name).
    pub kind: String,
    /// The relation that a leaf reads, or an operator's id.
    pub name: String,
    pub meaning: u64,
    pub rows_in: u64,
    pub rows_out: u64,
    pub dropped: Dropped,
    pub bounds: Vec<Instant>,
    /// Only a stateful operator has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watermarks: Option<Vec<Instant>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan: Option<SavedScan>,
}

/// A time that is written as text.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Instant(#[serde(with = "as_text")] pub Time);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedScan {
    pub position: Value,
    pub partitions: Vec<SavedPartition>,
    pub watermark: Instant,
    pub has_ended: bool,
    pub findings: Findings,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedPartition {
    pub watermark: Watermark,
    /// For `max_jump`: the event time of the last row that had one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Instant>,
}

/// What a scan has noted for the warnings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Findings {
    pub skipped: u64,
    /// Where the first skipped row is, and what is wrong with it.
    pub first_skipped: Option<String>,
    /// How far one row moved the watermark at most, and that row in words.
    pub leap: Option<(Instant, String)>,
    /// A file that begins behind the watermark of the files before it.
    pub overlapping: Option<String>,
}

impl Saved {
    /// The id and the meaning of each stateful operator.
    pub fn operators(&self) -> impl Iterator<Item = (&str, u64)> {
        self.nodes.iter().filter(|node| node.watermarks.is_some()).map(|node| (node.name.as_str(), node.meaning))
    }
}

/// What has changed in a dataflow since it was last saved. Any thread can write it out while the dataflow goes on.
#[derive(Debug, Default)]
pub struct Capture {
    pub saved: Saved,
    /// By the operator's id.
    pub operators: BTreeMap<String, Changes>,
}

/// The changes to the tables of one operator.
#[derive(Debug, Default)]
pub struct Changes {
    pub(super) disk: Option<Disk>,
    pub(super) added: Vec<(String, Stash)>,
    pub(super) removed: Vec<(String, Vec<u64>)>,
}

impl Changes {
    pub(super) fn on(disk: Option<&Disk>) -> Self {
        Self { disk: disk.cloned(), ..Self::default() }
    }

    /// Adds them to a snapshot as those of `owner`'s `operator`. Rows on disk stay there until they are written.
    pub fn stage(self, owner: &str, operator: &str, snapshot: &mut crate::storage::Changes) {
        let key = |table| crate::storage::TableKey::new(owner, operator, table);
        self.removed.into_iter().for_each(|(table, ids)| snapshot.remove(key(table), ids));
        for (table, rows) in self.added {
            snapshot.add_staged(key(table), move || Ok(Box::new(std::iter::once(rows.batch()))));
        }
    }

    /// Gives `target` the removals, and then the new rows, a batch at a time and a table after another.
    #[cfg(test)]
    pub fn write_to(&self, target: &mut dyn SavedRows) -> Result<()> {
        self.removed.iter().try_for_each(|(table, ids)| target.remove(table, ids.clone()))?;
        let mut added: Vec<_> = self.added.iter().collect();
        added.sort_by_key(|(table, _)| table);
        added.into_iter().try_for_each(|(table, rows)| target.add(table, rows.batch()?))
    }
}

impl SavedRows for Changes {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        if rows.num_rows() > 0 {
            self.added.push((table.to_string(), Stash::new(rows, self.disk.as_ref())?));
        }
        Ok(())
    }

    fn remove(&mut self, table: &str, ids: Vec<u64>) -> Result<()> {
        if !ids.is_empty() {
            self.removed.push((table.to_string(), ids));
        }
        Ok(())
    }
}
