//! The parcels of messages that the brokers have yet to acknowledge.
//!
//! Each is a file that a manifest names, and that is deleted once it has arrived. So after a crash, those that are
//! named and still there are the ones to send.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::encode::Encoder;
use crate::connectors::Location;
use crate::delta::Delta;
use crate::error::{Error, Result};

/// With this much waiting for the brokers, the job waits too: in memory, and in a database's folder.
const MOST_BYTES: [usize; 2] = [32 << 20, 256 << 20];
const MOST_PARCELS: usize = 720;

#[derive(Clone, Serialize, Deserialize)]
struct Parcel {
    file: String,
    bytes: usize,
    checksum: u32,
    /// Where there is no folder to hold them.
    #[serde(skip)]
    contents: Option<Bytes>,
}

#[derive(Default)]
struct Queue {
    /// The rows of snapshots that have been prepared and not persisted.
    rows: Vec<Delta>,
    parcels: VecDeque<Parcel>,
    /// How many of the parcels a committed snapshot covers.
    released: usize,
    /// What the last manifest was given.
    saved: Value,
    /// Files that no manifest names, to be deleted after the next commit.
    strays: Vec<Location>,
    has_connected: bool,
    is_stalled: bool,
    is_abandoned: bool,
    failure: Option<Error>,
}

impl Queue {
    /// A wrong address or password is worth knowing even if no row comes.
    fn has_work(&self) -> bool {
        self.released > 0 || !self.has_connected
    }
}

pub struct Outbox {
    folder: Option<Location>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

/// The job's side.
impl Outbox {
    pub fn new(folder: Option<Location>) -> Self {
        Self { folder, queue: Mutex::default(), changed: Condvar::new() }
    }

    pub fn recover(&self, saved: Option<&Value>) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        // It may have been another connector's sink until now.
        let saved = saved.cloned().unwrap_or_default();
        let mut parcels = VecDeque::<Parcel>::deserialize(&saved["parcels"]).unwrap_or_default();
        let mut found = folder.list()?;
        parcels.retain(|parcel| found.iter().any(|entry| entry.relative == parcel.file));
        found.retain(|entry| parcels.iter().all(|parcel| entry.relative != parcel.file));
        let strays = found.into_iter().map(|entry| entry.location).collect();
        *self.queue.lock() = Queue { released: parcels.len(), parcels, saved, strays, ..Queue::default() };
        Ok(())
    }

    pub fn add(&self, rows: Vec<Delta>) {
        self.queue.lock().rows.extend(rows);
    }

    /// Turns the rows into parcels, and returns what the manifest keeps.
    pub fn persist(&self, encoder: &Encoder) -> Result<Value> {
        let (rows, mut added) = (std::mem::take(&mut self.queue.lock().rows), Vec::new());
        encoder.encode(rows, |messages| self.pack(&messages).map(|parcel| added.push(parcel)))?;
        let mut queue = self.queue.lock();
        if !added.is_empty() {
            queue.parcels.extend(added);
            queue.saved = json!({ "parcels": queue.parcels });
        }
        Ok(queue.saved.clone())
    }

    fn pack(&self, messages: &RecordBatch) -> Result<Parcel> {
        let mut writer = StreamWriter::try_new(Vec::new(), messages.schema_ref())?;
        writer.write(messages)?;
        let contents = Bytes::from(writer.into_inner()?);
        let file = format!("{:016x}.arrows", rand::random::<u64>());
        self.folder.iter().try_for_each(|folder| folder.join(&file).put(contents.clone()))?;
        let (bytes, checksum) = (contents.len(), crc32fast::hash(&contents));
        Ok(Parcel { file, bytes, checksum, contents: self.folder.is_none().then_some(contents) })
    }

    /// Lets all parcels go, now that a snapshot covers them.
    pub fn release(&self) -> Result<()> {
        let strays = self.update(|queue| {
            queue.released = queue.parcels.len();
            std::mem::take(&mut queue.strays)
        });
        strays.iter().try_for_each(Location::delete)
    }

    /// Waits while the brokers are taking the released parcels. It does not wait out an outage.
    pub fn drain(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        let goes_on = |queue: &Queue| !queue.is_stalled && !queue.is_abandoned && queue.failure.is_none();
        self.changed.wait_while(&mut queue, |queue| queue.has_work() && goes_on(queue));
        queue.failure.clone().map_or(Ok(()), Err)
    }

    pub fn is_full(&self) -> bool {
        let queue = self.queue.lock();
        let bytes: usize = queue.parcels.iter().take(queue.released).map(|parcel| parcel.bytes).sum();
        queue.released >= MOST_PARCELS || bytes >= MOST_BYTES[usize::from(self.folder.is_some())]
    }

    pub fn is_delivering(&self) -> Result<bool> {
        let queue = self.queue.lock();
        queue.failure.clone().map_or(Ok(queue.has_work()), Err)
    }

    /// Ends the deliveries, and says whether that loses messages without an error having said so.
    pub fn abandon(&self) -> bool {
        self.update(|queue| {
            queue.is_abandoned = true;
            self.folder.is_none() && !queue.parcels.is_empty() && queue.failure.is_none()
        })
    }

    fn update<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let outcome = change(&mut self.queue.lock());
        self.changed.notify_all();
        outcome
    }
}

/// The courier's side.
impl Outbox {
    /// The messages of the first parcel, if it is released within a moment.
    pub fn first(&self, wait: std::time::Duration) -> Result<Option<RecordBatch>> {
        let mut queue = self.queue.lock();
        self.changed.wait_while_for(&mut queue, |queue| queue.released == 0 && !queue.is_abandoned, wait);
        let Some(parcel) = queue.parcels.front().filter(|_| queue.released > 0).cloned() else { return Ok(None) };
        drop(queue);
        let stored = self.folder.as_ref().map(|folder| folder.join(&parcel.file).read()).transpose()?.flatten();
        let damaged = || {
            Error::io(format!("the file {} of waiting messages is missing or damaged", parcel.file))
                .with_hint("put back a copy in the database's outbox folder, or delete it to go on without them")
        };
        let contents =
            stored.or(parcel.contents.clone()).filter(|contents| crc32fast::hash(contents) == parcel.checksum);
        let messages = StreamReader::try_new(&*contents.ok_or_else(damaged)?, None)?.next().ok_or_else(damaged)??;
        Ok(Some(messages))
    }

    /// The first parcel has arrived. It must be gone before the next is sent, or a crash could bring it back after that.
    pub fn remove_first(&self) -> Result<()> {
        let file = self.queue.lock().parcels[0].file.clone();
        self.folder.iter().try_for_each(|folder| folder.join(&file).delete())?;
        self.update(|queue| {
            queue.parcels.pop_front();
            queue.released -= 1;
        });
        Ok(())
    }

    /// Notes whether the brokers answer.
    pub fn heard(&self, has_answered: bool) {
        self.update(|queue| {
            (queue.has_connected, queue.is_stalled) = (queue.has_connected || has_answered, !has_answered)
        });
    }

    pub fn fail(&self, error: Error) {
        self.update(|queue| queue.failure = Some(error));
    }

    pub fn is_abandoned(&self) -> bool {
        self.queue.lock().is_abandoned
    }
}
