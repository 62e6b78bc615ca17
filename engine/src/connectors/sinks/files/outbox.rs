//! Turns staged pieces into published files, exactly once.
//!
//! A file is published by moving it out of the staging folder, after a manifest has named it. So a file that a
//! manifest names is either still there, to be moved, or was published.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use chrono::Utc;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::format::parquet_writer;
use super::pieces::{Piece, Pieces, Staging};
use crate::error::{Error, Result};

/// A file being filled is kept in at most this many pieces.
const MOST_PIECES: usize = 64;

/// A file to be.
#[derive(Debug, Serialize, Deserialize)]
pub struct Roll {
    /// Its path in the sink's folder.
    target: String,
    pieces: Vec<String>,
    bytes: u64,
    /// In milliseconds since the Unix epoch.
    begun: i64,
    /// How many bytes at the start of each piece are a CSV header.
    header_bytes: u64,
}

/// What a manifest keeps.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Ledger {
    /// To be published, in order. In a manifest each has one piece.
    full: VecDeque<Roll>,
    /// By folder.
    filling: BTreeMap<String, Roll>,
    /// The number in the name of the last file. It follows the clock, so that later runs' files sort later.
    last_number: i64,
    format: u32,
}

impl Ledger {
    fn next_target(&mut self, folder: &str, staging: &Staging, now: i64) -> String {
        self.last_number = now.max(self.last_number + 1);
        format!("{folder}part-{}-{:016x}.{}", self.last_number, staging.token, staging.layout.format.extension())
    }
}

pub struct Outbox {
    staging: Arc<Staging>,
    /// The rows of snapshots that have yet to persist them, with the last that were not encoded.
    pub waiting: VecDeque<(Pieces, Vec<RecordBatch>)>,
    ledger: Ledger,
    /// The ledger as it was last saved; `None` once it has something new. Publishing is nothing new.
    saved: Option<Value>,
    /// Staged files to delete after the next commit, such as pieces that were joined into one.
    unneeded: Vec<String>,
}

impl Outbox {
    pub fn new(staging: Arc<Staging>) -> Self {
        Self {
            staging,
            waiting: VecDeque::new(),
            ledger: Ledger::default(),
            saved: Some(Value::Null),
            unneeded: Vec::new(),
        }
    }

    pub fn recover(&mut self, snapshot: u64, saved: Option<&Value>) -> Result<()> {
        let staging = self.staging.clone();
        let layout = &staging.layout;
        staging.generation.store(snapshot, Ordering::Relaxed);
        let ledger = saved.map(Option::<Ledger>::deserialize).transpose();
        self.ledger = ledger
            .map_err(|error| Error::storage(format!("the sink's saved files: {error}")))?
            .flatten()
            .unwrap_or_default();
        self.saved = Some(saved.cloned().unwrap_or_default());

        let mut staged: HashSet<String> = layout.staging.list()?.into_iter().map(|entry| entry.relative).collect();
        self.ledger.full.retain(|roll| staged.remove(&roll.pieces[0]));
        for (folder, roll) in std::mem::take(&mut self.ledger.filling) {
            match roll.pieces.iter().find(|piece| !staged.remove(*piece)) {
                None => drop(self.ledger.filling.insert(folder, roll)),
                // The database has gone back to an earlier snapshot.
                Some(_) if layout.root.join(&roll.target).stat()?.is_some() => self.saved = None,
                Some(piece) => {
                    let error = Error::io(format!(
                        "{} is missing, with rows that were not published",
                        layout.staging.join(piece)
                    ));
                    return Err(error.with_hint("put it back, or start afresh with RESET JOB"));
                }
            }
        }
        let is_successors = |name: &str| name.split('-').next().and_then(|number| number.parse().ok()) > Some(snapshot);
        let (unfinished, unnamed) =
            staged.into_iter().filter(|name| !is_successors(name)).partition(|name| name.starts_with('.'));
        self.unneeded = unfinished;
        self.publish()?;
        // A manifest whose writing seemed to fail may name these, until the next supersedes it.
        self.unneeded = unnamed;
        if self.ledger.format != layout.format.fingerprint() {
            self.seal(|_| true);
        }
        Ok(())
    }

    fn is_ripe(&self) -> impl Fn(&Roll) -> bool + use<> {
        let (layout, now) = (&self.staging.layout, Utc::now().timestamp_millis());
        let (rolls, bytes, millis) = (layout.rolls, layout.roll_bytes, layout.roll_millis);
        move |roll| !rolls || roll.bytes >= bytes || millis.is_some_and(|millis| now - roll.begun >= millis)
    }

    fn seal(&mut self, is_full: impl Fn(&Roll) -> bool) {
        for (_, roll) in self.ledger.filling.extract_if(.., |_, roll| is_full(roll)) {
            self.ledger.full.push_back(roll);
            self.saved = None;
        }
    }

    fn add(&mut self, piece: Piece) {
        let (staging, ledger, now) = (&self.staging, &mut self.ledger, Utc::now().timestamp_millis());
        let format = &staging.layout.format;
        let mut roll = ledger.filling.remove(&piece.folder).unwrap_or_else(|| {
            let target = ledger.next_target(&piece.folder, staging, now);
            Roll { target, pieces: Vec::new(), bytes: 0, begun: now, header_bytes: format.header().len() as u64 }
        });
        roll.pieces.push(piece.name);
        roll.bytes += piece.encoder.size();
        if roll.bytes >= staging.layout.roll_bytes {
            ledger.full.push_back(roll);
        } else {
            ledger.filling.insert(piece.folder, roll);
        }
        self.saved = None;
    }

    /// The files that other processes' sinks have `persisted`. Deletes those of attempts that did not count.
    pub fn sift(&self, persisted: &[Value]) -> Result<Vec<Roll>> {
        let mut rolls = Vec::new();
        for ledger in persisted {
            let ledger = Option::<Ledger>::deserialize(ledger).map_err(Error::internal)?;
            rolls.extend(ledger.into_iter().flat_map(|ledger| ledger.full));
        }
        let staged = self.staging.layout.staging.list()?;
        let present: HashSet<_> = staged.iter().map(|entry| &entry.relative).collect();
        if let Some(piece) = rolls.iter().flat_map(|roll| &roll.pieces).find(|piece| !present.contains(piece)) {
            return Err(Error::io(format!(
                "an executor wrote {}, which is not here",
                self.staging.layout.staging.join(piece)
            ))
            .with_hint("every machine must have the sink's folder under the same path, or in an object store"));
        }
        let all = rolls.iter().chain(&self.ledger.full).chain(self.ledger.filling.values());
        let named: HashSet<_> = all.flat_map(|roll| &roll.pieces).chain(&self.unneeded).collect();
        staged.iter().filter(|entry| !named.contains(&entry.relative)).try_for_each(|entry| entry.location.delete())?;
        Ok(rolls)
    }

    /// Adds whole files, under names that sort in this order.
    pub fn add_full(&mut self, rolls: Vec<Roll>) {
        for roll in rolls {
            let folder = &roll.target[..roll.target.rfind('/').map_or(0, |slash| slash + 1)];
            let target = self.ledger.next_target(folder, &self.staging, Utc::now().timestamp_millis());
            self.ledger.full.push_back(Roll { target, ..roll });
        }
        self.saved = None;
    }

    pub fn persist(&mut self, closing: bool) -> Result<Value> {
        while let Some((pieces, last)) = self.waiting.front_mut() {
            pieces.end(std::mem::take(last))?;
            let Some(piece) = pieces.ended.front_mut() else {
                self.waiting.pop_front();
                continue;
            };
            piece.persist(&self.staging)?;
            if let Some(piece) = pieces.ended.pop_front().filter(|_| !self.staging.layout.is_one_file) {
                self.add(piece);
            }
        }
        let is_ripe = self.is_ripe();
        self.seal(|roll| closing || is_ripe(roll));
        let long = self.ledger.filling.values_mut().filter(|roll| roll.pieces.len() >= MOST_PIECES);
        for roll in self.ledger.full.iter_mut().filter(|roll| roll.pieces.len() > 1).chain(long) {
            let whole = join(&self.staging, roll)?;
            self.unneeded.append(&mut roll.pieces);
            roll.pieces.push(whole);
        }
        if self.saved.is_none() {
            self.ledger.format = self.staging.layout.format.fingerprint();
            self.saved = Some(serde_json::to_value(&self.ledger).map_err(Error::internal)?);
        }
        Ok(self.saved.clone().unwrap_or_default())
    }

    pub fn publish(&mut self) -> Result<()> {
        let layout = &self.staging.layout;
        while let Some(roll) = self.ledger.full.front() {
            let (piece, target) = (layout.staging.join(&roll.pieces[0]), layout.root.join(&roll.target));
            if !piece.move_to(&target)? && target.stat()?.is_none() {
                return Err(Error::io(format!("{piece} was deleted before it could be published as {target}")));
            }
            self.ledger.full.pop_front();
        }
        while let Some(piece) = self.unneeded.last() {
            layout.staging.join(piece).delete()?;
            self.unneeded.pop();
        }
        Ok(())
    }

    /// Deletes what was staged, where no manifest will ever name it.
    pub fn discard(&mut self) {
        let rolls = self.ledger.full.iter().chain(self.ledger.filling.values());
        let mut pieces = rolls.flat_map(|roll| &roll.pieces).chain(&self.unneeded);
        let _ = pieces.try_for_each(|piece| self.staging.layout.staging.join(piece).delete());
    }
}

/// Stages the pieces of `roll` as one, and returns its name.
fn join(staging: &Staging, roll: &Roll) -> Result<String> {
    let (folder, name) = (&staging.layout.staging, staging.new_name());
    let mut whole = folder.join(&name).new_file()?;
    let pieces = roll.pieces.iter().map(|piece| folder.join(piece).open());
    if roll.target.ends_with(".parquet") {
        let mut readers =
            pieces.map(|piece| Ok::<_, Error>(ParquetRecordBatchReaderBuilder::try_new(piece?.fetch(|_| ())?)?));
        let first = readers.next().ok_or_else(|| Error::internal("a file has no pieces"))??;
        let mut writer = parquet_writer(&mut whole, first.schema().clone())?;
        for reader in std::iter::once(Ok(first)).chain(readers) {
            reader?.build()?.try_for_each(|batch| Ok::<_, Error>(writer.write(&batch?)?))?;
        }
        writer.close()?;
    } else {
        for (index, piece) in pieces.enumerate() {
            std::io::copy(&mut piece?.reader(if index == 0 { 0 } else { roll.header_bytes }), &mut whole)?;
        }
    }
    whole.finish().map(|()| name)
}
