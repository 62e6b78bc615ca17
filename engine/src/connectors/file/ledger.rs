//! How far each file has been read: a reader's position.
//!
//! Files may appear in any order and grow at any time, so each needs a record. Those of deleted files are dropped,
//! and a long list is saved column by column and compressed.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::listing::Key;
use super::piece::{Cursor, Ending};
use crate::connectors::OpenFile;
use crate::error::{Error, Result};

/// How many bytes at each end of a file tell it from another.
const PRINTED_BYTES: u64 = 4096;
/// Up to this many files, a position stays readable.
const MOST_UNPACKED: usize = 32;
/// This many deleted files are remembered, in case they were only moved away for a moment.
const MOST_DELETED: usize = 256;

/// What tells that a file is still the one that was read, even if it has been copied or has grown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Print {
    pub size: u64,
    checksum: u32,
}

impl Print {
    /// The print of the first `size` bytes.
    pub fn of(file: &OpenFile, size: u64) -> Result<Self> {
        let head = if size <= 2 * PRINTED_BYTES { size } else { PRINTED_BYTES };
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&file.read_range(0..head)?);
        hasher.update(&file.read_range(head.max(size.saturating_sub(PRINTED_BYTES))..size)?);
        Ok(Self { size, checksum: hasher.finalize() })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Record {
    pub print: Print,
    pub cursor: Cursor,
    /// `None` in the middle of the file.
    pub ending: Option<Ending>,
}

impl Record {
    pub fn is_finished(&self) -> bool {
        matches!(self.ending, Some(Ending::Whole | Ending::Unterminated))
    }
}

#[derive(Default)]
pub struct Ledger {
    records: HashMap<Key, Record>,
    partitions: Vec<String>,
    /// The latest time, in milliseconds, at which a file that has been read was written to an object store.
    newest: u64,
    position: OnceCell<Value>,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    partitions: Vec<String>,
    newest: u64,
    files: Vec<Key>,
    sizes: Vec<u64>,
    checksums: Vec<u32>,
    /// Less the size, which makes it zero for most.
    offsets: Vec<i64>,
    passed: Vec<u64>,
    endings: Vec<Option<Ending>>,
}

impl Ledger {
    pub fn restore(position: &Value) -> Result<Self> {
        let unpack =
            |packed: &str| serde_json::from_slice(&zstd::decode_all(&*BASE64_STANDARD.decode(packed).ok()?).ok()?).ok();
        let saved = position["packed"].as_str().map_or_else(|| Saved::deserialize(position).ok(), unpack);
        let ledger = saved.and_then(|saved: Saved| {
            let record = |at: usize| {
                let print = Print { size: *saved.sizes.get(at)?, checksum: *saved.checksums.get(at)? };
                let offset = print.size.checked_add_signed(*saved.offsets.get(at)?)?;
                let cursor = Cursor { offset, passed: *saved.passed.get(at)? };
                Some((saved.files[at].clone(), Record { print, cursor, ending: *saved.endings.get(at)? }))
            };
            let records = (0..saved.files.len()).map(record).collect::<Option<_>>()?;
            Some(Self { records, partitions: saved.partitions, newest: saved.newest, position: OnceCell::new() })
        });
        ledger.ok_or_else(|| {
            Error::storage("the saved position is not that of a file source").with_hint("RESET JOB starts afresh")
        })
    }

    pub fn position(&self) -> Value {
        self.position.get_or_init(|| self.save()).clone()
    }

    fn save(&self) -> Value {
        let mut records: Vec<_> = self.records.iter().collect();
        records.sort_unstable_by(|(a, _), (b, _)| a.0.cmp(&b.0));
        let mut saved = Saved { partitions: self.partitions.clone(), newest: self.newest, ..Saved::default() };
        for (key, Record { print, cursor, ending }) in records {
            saved.files.push(key.clone());
            saved.sizes.push(print.size);
            saved.checksums.push(print.checksum);
            saved.offsets.push(cursor.offset.wrapping_sub(print.size) as i64);
            saved.passed.push(cursor.passed);
            saved.endings.push(*ending);
        }
        let is_long = saved.files.len().max(saved.partitions.len()) > MOST_UNPACKED;
        let packed = is_long.then(|| zstd::bulk::compress(&serde_json::to_vec(&saved).ok()?, 1).ok()).flatten();
        packed.map_or_else(|| json!(saved), |packed| json!({ "packed": BASE64_STANDARD.encode(packed) }))
    }

    pub fn get(&self, key: &Key) -> Option<Record> {
        self.records.get(key).copied()
    }

    pub fn set(&mut self, key: &Key, record: Record) {
        if self.records.insert(key.clone(), record) != Some(record) {
            self.position.take();
        }
    }

    /// Takes the records of a reader that has gone on from here.
    pub fn continue_with(&mut self, later: Self) {
        self.records.extend(later.records);
        self.newest = self.newest.max(later.newest);
        self.position.take();
    }

    pub fn partitions(&self) -> &[String] {
        &self.partitions
    }

    pub fn add_partition(&mut self, name: &str) {
        self.partitions.push(name.into());
        self.position.take();
    }

    /// Whether an object that was written at `millis` is older than one that has been read.
    pub fn is_before_newest(&self, millis: u64) -> bool {
        millis < self.newest
    }

    pub fn note_written(&mut self, millis: u64) {
        if millis > self.newest {
            self.newest = millis;
            self.position.take();
        }
    }

    /// The files that are not `present`. Once there are many, those that were read to their end are forgotten.
    pub fn deleted(&mut self, present: &HashSet<&Key>) -> Vec<(Key, Record)> {
        let absent = self.records.iter().filter(|(key, _)| !present.contains(key));
        let deleted: Vec<_> = absent.map(|(key, record)| (key.clone(), *record)).collect();
        // An empty listing may be a volume that is not mounted.
        if deleted.len() > MOST_DELETED && !present.is_empty() {
            self.records.retain(|key, record| present.contains(key) || record.ending.is_none());
            self.position.take();
        }
        deleted
    }
}
