//! A database's files: snapshots of its state, and the log of the commits since the newest.
#![allow(unused_variables)]

mod changes;

use chrono::{DateTime, Utc};
use serde_json::Value;

pub use self::changes::{Batches, Changes, TableKey};
use crate::connectors::Location;
use crate::delta::Delta;
use crate::error::Result;

/// An open database, which no other process can write. Any thread may call it; dropping it lets the next process in.
pub struct Storage {}

/// One entry of the log.
#[derive(Debug, Clone)]
pub struct Commit {
    /// Greater than that of every earlier commit.
    pub number: u64,
    /// Rows and weights by relation; `watermarks` are kept too.
    pub changes: Vec<(String, Delta)>,
    pub note: Value,
}

/// Describes a snapshot.
#[derive(Debug, Clone)]
pub struct SnapshotInfo {
    pub number: u64,
    pub taken: DateTime<Utc>,
    pub files: usize,
    /// The live rows of all its tables.
    pub rows: u64,
    /// The size of all its files.
    pub bytes: u64,
    /// The size of the files that it added.
    pub written_bytes: u64,
}

/// What [`verify`] found.
#[derive(Debug, Clone)]
pub struct Verdict {
    pub snapshot: u64,
    /// None if it is sound.
    pub problems: Vec<String>,
}

impl Storage {
    /// Opens the database at `root`, or makes one there.
    pub fn open(root: &Location) -> Result<Self> {
        todo!()
    }
    /// Tells this database from every other.
    pub fn id(&self) -> String {
        todo!()
    }
    /// The number of the newest snapshot.
    pub fn number(&self) -> u64 {
        todo!()
    }
    /// The `database` part of the newest snapshot; `Null` in a new database.
    pub fn database(&self) -> Value {
        todo!()
    }
    /// The `last_commit` of the newest snapshot.
    pub fn last_commit(&self) -> u64 {
        todo!()
    }
    /// More than every row id that was ever saved, and at least 1.
    pub fn next_id(&self) -> u64 {
        todo!()
    }
    /// The tables of the newest snapshot that have rows.
    pub fn tables(&self) -> Vec<TableKey> {
        todo!()
    }
    /// The live rows of a table in the newest snapshot, with `_id`, in the order in which they were added.
    pub fn read(&self, key: &TableKey) -> Result<Batches> {
        todo!()
    }
    /// The logged commits after the newest snapshot. To be read before the first `append`.
    pub fn replay(&self) -> impl Iterator<Item = Result<Commit>> + use<> {
        std::iter::empty()
    }
    /// Queues a commit for the log, without I/O.
    pub fn append(&self, commit: &Commit) -> Result<()> {
        todo!()
    }
    /// Returns once all commits up to `number` are durable. Callers that wait together share one write.
    pub fn sync(&self, number: u64) -> Result<()> {
        todo!()
    }
    /// Writes a snapshot that includes the commits up to `last_commit`, and returns its number. If nothing differs
    /// from the newest, nothing is written. After an error the changes are kept, and go into the next.
    pub fn snapshot(&self, changes: Changes, database: Value, last_commit: u64) -> Result<u64> {
        todo!()
    }
    /// Keeps changes for the next snapshot, when theirs was given up before it was written.
    pub fn defer(&self, changes: Changes) {
        todo!()
    }
    /// Forgets the unwritten changes of an owner that goes back to the newest snapshot.
    pub fn forget(&self, owner: &str) {
        todo!()
    }
    /// The snapshots that are kept, oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        todo!()
    }
}

/// The snapshots of a database, which may be in use.
pub fn list(root: &Location) -> Result<Vec<SnapshotInfo>> {
    todo!()
}
/// Checks every file of every snapshot, and the log.
pub fn verify(root: &Location) -> Result<Vec<Verdict>> {
    todo!()
}
/// Takes the database back to a snapshot, and returns the number of the new one that repeats it.
pub fn restore(root: &Location, number: u64) -> Result<u64> {
    todo!()
}
