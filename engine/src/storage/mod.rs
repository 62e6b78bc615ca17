//! A database's files: snapshots of its state, and the log of the commits since the newest.

mod changes;
mod file;
mod inspect;
mod lock;
mod log;
mod manifest;
mod snapshots;
mod table;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

pub use self::changes::{Batches, Changes, TableKey};
pub use self::inspect::{SnapshotInfo, list, restore, verify};
use self::lock::Lock;
pub use self::log::Commit;
use self::log::{Log, Replay};
use self::manifest::{Manifest, Manifests};
use self::snapshots::Snapshots;
use crate::connectors::{Entry, Location};
use crate::error::{Error, Result};

/// An open database, which no other process can write. Any thread may call it; dropping it lets the next process in.
pub struct Storage {
    root: Location,
    /// These two are apart from `snapshots`, which stays locked while one is written.
    newest: Mutex<Arc<Manifest>>,
    infos: Mutex<Vec<SnapshotInfo>>,
    snapshots: Mutex<Snapshots>,
    log: Log,
    /// The log as it was found.
    found_segments: BTreeMap<u64, Entry>,
}

/// A table as one snapshot has it. Holding the manifest keeps its files from being collected.
pub struct SavedTable {
    root: Location,
    manifest: Arc<Manifest>,
    key: TableKey,
}

impl SavedTable {
    /// The rows, dead ones too, from the one that is `count` before the table's end to the end of its file.
    pub fn read_from_end(&self, mut count: u64) -> Result<Batches> {
        for file in self.manifest.table(&self.key).into_iter().flat_map(|table| table.files.iter().rev()) {
            match count.checked_sub(file.rows) {
                Some(0) | None => return file.read_after(&self.root, (file.rows - count) as usize),
                Some(earlier) => count = earlier,
            }
        }
        Ok(Box::new(std::iter::empty()))
    }
}

fn damaged(file: &Location, fault: impl Display) -> Error {
    Error::storage(format!("{file} is damaged: {fault}")).with_hint(
        "put back a copy of the file, or find a sound snapshot with `tailrace state verify` and go back to it with \
         `tailrace state restore`",
    )
}

/// The files in `folder` whose name is a number and then `suffix`.
fn numbered(folder: &Location, suffix: &str) -> Result<BTreeMap<u64, Entry>> {
    let number = |entry: Entry| Some((entry.relative.strip_suffix(suffix)?.parse().ok()?, entry));
    Ok(folder.list()?.into_iter().filter_map(number).collect())
}

/// The manifest to go on from.
fn take_over(root: &Location, lock: &Lock) -> Result<Manifest> {
    loop {
        let mut manifest = match Manifests::of(root).newest()? {
            Some(newest) if root.local().is_some() => return Ok(newest),
            // A copy takes the number that a paused predecessor would write next.
            Some(newest) => Manifest { number: newest.number + 1, written_bytes: 0, ..newest },
            None if root.join("state").list()?.is_empty() && log::segments(root)?.is_empty() => {
                Manifest::of_new_database()
            }
            None => {
                let error = Error::storage(format!("{root} holds state, but its manifests are missing"));
                return Err(error.with_hint("put back the manifests folder, or choose an empty folder to start afresh"));
            }
        };
        if snapshots::create(root, lock, &mut manifest)? {
            return Ok(manifest);
        }
    }
}

impl Storage {
    /// Opens the database at `root`, or makes one there.
    pub fn open(root: &Location) -> Result<Self> {
        let lock = Arc::new(Lock::acquire(root)?);
        let newest = Arc::new(take_over(root, &lock)?);
        let (log, found_segments) = Log::open(root, lock.clone(), &newest)?;
        let snapshots = Snapshots::open(root, lock, newest.clone())?;
        let (root, infos) = (root.clone(), Mutex::new(snapshots.infos()));
        Ok(Self { root, newest: Mutex::new(newest), infos, snapshots: Mutex::new(snapshots), log, found_segments })
    }

    /// Tells this database from every other.
    pub fn id(&self) -> String {
        self.newest.lock().database_id.clone()
    }

    /// Where a job's sink may keep files.
    pub fn outbox(&self, owner: &str) -> Location {
        let distinct = twox_hash::XxHash3_64::oneshot(owner.as_bytes());
        self.root.join("outbox").join(&format!("{}-{distinct:016x}", table::folder_name(owner)))
    }

    /// Where what must be in no snapshot may be kept.
    pub fn secrets(&self) -> Location {
        self.root.join("secrets")
    }

    /// The number of the newest snapshot.
    pub fn number(&self) -> u64 {
        self.newest.lock().number
    }

    /// The `database` part of the newest snapshot; `Null` in a new database.
    pub fn database(&self) -> Value {
        self.newest.lock().database.clone()
    }

    /// The `last_commit` of the newest snapshot.
    pub fn last_commit(&self) -> u64 {
        self.newest.lock().last_commit
    }

    /// More than every row id that was ever saved, and at least 1.
    pub fn next_id(&self) -> u64 {
        self.newest.lock().next_id
    }

    /// The tables of the newest snapshot that have rows.
    pub fn tables(&self) -> Vec<TableKey> {
        self.newest.lock().tables.iter().map(|table| table.key.clone()).collect()
    }

    /// The live rows of a table in the newest snapshot, with `_id`, in the order in which they were added.
    pub fn read(&self, key: &TableKey) -> Result<Batches> {
        let manifest = self.newest.lock().clone();
        let rows = manifest.table(key).map(|table| table.read(&self.root)).transpose()?;
        // Holding the manifest keeps its files from being collected.
        Ok(Box::new(rows.into_iter().flatten().inspect(move |_| drop(manifest.clone()))))
    }

    /// A table of the newest snapshot, if it has rows.
    pub fn table(&self, key: TableKey) -> Option<SavedTable> {
        let manifest = self.newest.lock().clone();
        manifest.table(&key).is_some().then(|| SavedTable { root: self.root.clone(), manifest, key })
    }

    /// The logged commits after the newest snapshot. To be read before the first `append`.
    pub fn replay(&self) -> impl Iterator<Item = Result<Commit>> + use<> {
        Replay::new(&self.root, &self.newest.lock(), self.found_segments.clone())
    }

    /// Queues a commit for the log, without I/O.
    pub fn append(&self, commit: &Commit) -> Result<()> {
        self.log.append(commit)
    }

    /// Returns once all commits up to `number` are durable. Callers that wait together share one write.
    pub fn sync(&self, number: u64) -> Result<()> {
        self.log.sync(number)
    }

    /// Writes a snapshot that includes the commits up to `last_commit`, and returns its number. If nothing differs
    /// from the newest, nothing is written. After an error the changes are kept, and go into the next.
    pub fn snapshot(&self, changes: Changes, database: Value, last_commit: u64) -> Result<u64> {
        let mut snapshots = self.snapshots.lock();
        snapshots.pending.append(changes);
        let newest = self.newest.lock().clone();
        if let Some(manifest) = snapshots.commit(&newest, database, last_commit, &self.log)? {
            *self.newest.lock() = manifest;
            if let Err(error) = snapshots.collect() {
                tracing::warn!("old snapshots were not deleted: {error}");
            }
            *self.infos.lock() = snapshots.infos();
        }
        Ok(self.number())
    }

    /// Keeps changes for the next snapshot, when theirs was given up before it was written.
    pub fn defer(&self, changes: Changes) {
        self.snapshots.lock().pending.append(changes);
    }

    /// Forgets the unwritten changes of an owner that goes back to the newest snapshot.
    pub fn forget(&self, owner: &str) {
        self.snapshots.lock().pending.forget(owner);
    }

    /// The snapshots that are kept, oldest first.
    pub fn snapshots(&self) -> Vec<SnapshotInfo> {
        self.infos.lock().clone()
    }
}
