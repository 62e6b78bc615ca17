//! The manifest: the one file that commits a snapshot, and names all that belongs to it.

use std::ops::RangeInclusive;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{SnapshotInfo, TableKey, damaged, numbered};
use crate::connectors::Location;
use crate::error::{Error, Result};

/// The version of the whole format: manifest, state files and log.
const FORMAT: u64 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub number: u64,
    pub taken: DateTime<Utc>,
    pub database_id: String,
    /// The process that wrote it. No two manifests are alike, so each knows its own.
    pub writer: String,
    pub last_commit: u64,
    /// The first segment of the log that may hold a later commit.
    pub log_start: u64,
    pub next_id: u64,
    pub written_bytes: u64,
    /// In the order of their keys.
    pub tables: Vec<Table>,
    pub database: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    #[serde(flatten)]
    pub key: TableKey,
    /// Its rows, in the order in which they were added.
    pub files: Vec<StateFile>,
    /// The ids of the rows in `files` that are dead, and maybe others that no file has any more.
    pub removed: Vec<StateFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StateFile {
    /// From the database's folder.
    pub path: String,
    pub bytes: u64,
    pub crc32: u32,
    pub rows: u64,
    pub dead_rows: u64,
    pub min_id: u64,
    pub max_id: u64,
}

impl StateFile {
    pub fn live_rows(&self) -> u64 {
        self.rows.saturating_sub(self.dead_rows)
    }

    pub fn id_range(&self) -> RangeInclusive<u64> {
        self.min_id..=self.max_id
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u64,
    /// Of the text of `snapshot`.
    crc32: u32,
    #[serde(borrow)]
    snapshot: &'a RawValue,
}

#[derive(Deserialize)]
struct Version {
    format: u64,
}

impl Manifest {
    pub fn of_new_database() -> Self {
        Self {
            number: 0,
            taken: Utc::now(),
            database_id: format!("{:016x}", rand::random::<u64>()),
            writer: String::new(),
            last_commit: 0,
            log_start: 1,
            next_id: 1,
            written_bytes: 0,
            tables: Vec::new(),
            database: Value::Null,
        }
    }

    pub fn table(&self, key: &TableKey) -> Option<&Table> {
        self.tables.binary_search_by(|table| table.key.cmp(key)).ok().map(|index| &self.tables[index])
    }

    pub fn files(&self) -> impl Iterator<Item = &StateFile> {
        self.tables.iter().flat_map(|table| table.files.iter().chain(&table.removed))
    }

    pub fn info(&self) -> SnapshotInfo {
        SnapshotInfo {
            number: self.number,
            taken: self.taken,
            files: self.files().count(),
            rows: self.tables.iter().flat_map(|table| &table.files).map(StateFile::live_rows).sum(),
            bytes: self.files().map(|file| file.bytes).sum(),
            written_bytes: self.written_bytes,
        }
    }
}

/// The folder of a database's manifests.
#[derive(Debug, Clone)]
pub struct Manifests(Location);

impl Manifests {
    pub fn of(root: &Location) -> Self {
        Self(root.join("manifests"))
    }

    pub fn location(&self, number: u64) -> Location {
        self.0.join(&format!("{number:010}.json"))
    }

    /// In rising order.
    pub fn numbers(&self) -> Result<Vec<u64>> {
        Ok(numbered(&self.0, ".json")?.into_keys().collect())
    }

    /// `None` if it is missing.
    pub fn read(&self, number: u64) -> Result<Option<Manifest>> {
        let location = self.location(number);
        let Some(text) = location.read()? else { return Ok(None) };
        let unreadable = |error| damaged(&location, error);
        let Version { format } = serde_json::from_slice(&text).map_err(unreadable)?;
        if format > FORMAT {
            let message =
                format!("{location} has format version {format}, which is newer than this program's {FORMAT}");
            return Err(Error::storage(message).with_hint("open it with a newer version of Tailrace"));
        }
        let envelope: Envelope = serde_json::from_slice(&text).map_err(unreadable)?;
        if format != FORMAT || crc32fast::hash(envelope.snapshot.get().as_bytes()) != envelope.crc32 {
            return Err(damaged(&location, "its checksum does not match"));
        }
        let manifest: Manifest = serde_json::from_str(envelope.snapshot.get()).map_err(unreadable)?;
        if manifest.number != number {
            return Err(damaged(&location, format!("it is the manifest of snapshot {}", manifest.number)));
        }
        Ok(Some(manifest))
    }

    /// Fails if the manifest of the newest snapshot is of a newer format, however else it may be damaged.
    pub fn refuse_newer_format(&self, number: u64) -> Result<()> {
        let version = self.location(number).read()?.and_then(|text| serde_json::from_slice::<Version>(&text).ok());
        if version.is_some_and(|version| version.format > FORMAT) { self.read(number).map(drop) } else { Ok(()) }
    }

    /// Says whether its number was still free.
    pub fn create(&self, manifest: &Manifest) -> Result<bool> {
        let snapshot = serde_json::value::to_raw_value(manifest).map_err(Error::internal)?;
        let envelope =
            Envelope { format: FORMAT, crc32: crc32fast::hash(snapshot.get().as_bytes()), snapshot: &snapshot };
        self.location(manifest.number).create(serde_json::to_vec(&envelope).map_err(Error::internal)?.into())
    }

    /// Notes that a snapshot was committed, so that the loss of its manifest is not taken for its never having been.
    pub fn note_latest(&self, number: u64) -> Result<()> {
        self.0.join("latest").put(Bytes::from(format!("{number}\n")))
    }

    /// The number of the newest snapshot that is known to have been committed, whether or not its manifest is there.
    pub fn latest(&self) -> Result<Option<u64>> {
        let noted = self.0.join("latest").read()?.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok());
        Ok(self.numbers()?.pop().max(noted))
    }

    /// The manifest of the newest snapshot; `None` if there never was one.
    pub fn newest(&self) -> Result<Option<Manifest>> {
        let read = |number| self.read(number)?.ok_or_else(|| damaged(&self.location(number), "it is missing"));
        self.latest()?.map(read).transpose()
    }
}
