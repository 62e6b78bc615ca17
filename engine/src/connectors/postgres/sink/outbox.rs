//! The batches of rows that the server has yet to take, one for each snapshot, and what a manifest keeps of them.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::SpooledTempFile;
use tokio::sync::Notify;

use super::spool::Spool;
use crate::connectors::Location;
use crate::error::{Error, Result};

/// With this much waiting for the server, the job waits too.
const MOST_BYTES: u64 = 256 << 20;
const MOST_BATCHES: usize = 720;
/// Without a database on disk, each batch holds memory or a file descriptor.
const MOST_UNSAVED_BATCHES: usize = 32;
/// How long a job that stops waits for the server to take a batch.
const PATIENCE: Duration = Duration::from_secs(10);

/// Names a batch. The token tells it from one that another copy of the database made under the same number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub snapshot: i64,
    pub token: i64,
}

impl Mark {
    fn file(self) -> String {
        format!("{:010}-{:016x}.arrows", self.snapshot, self.token)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Batch {
    #[serde(flatten)]
    mark: Mark,
    bytes: u64,
    /// Of the file.
    checksum: u32,
    /// The rows, until they are in the database's folder.
    #[serde(skip)]
    spooled: Option<Arc<Mutex<SpooledTempFile>>>,
}

/// What a manifest keeps. Some of the waiting batches may have been delivered since; the server knows.
#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    /// Tells this job from an earlier one of the same name, before `DROP` or `RESET JOB`.
    run: i64,
    delivered: Option<Mark>,
    waiting: VecDeque<Batch>,
}

#[derive(Default)]
struct Queue {
    ledger: Ledger,
    /// The ledger as it was last saved; `None` once it has a new batch.
    saved: Option<Value>,
    /// How many of the waiting batches a committed snapshot covers.
    released: usize,
    /// Files that no manifest names, to be deleted after the next commit.
    strays: Vec<Location>,
    /// Whether the first try to reach the server, or the latest, has ended, and how.
    contact: Contact,
    failure: Option<Error>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Contact {
    #[default]
    Untried,
    Made,
    /// It has been made, but not now.
    Lost,
    NeverMade,
}

impl Queue {
    /// The table is made even if no row comes.
    fn has_work(&self) -> bool {
        self.released > 0 || matches!(self.contact, Contact::Untried | Contact::NeverMade)
    }
}

pub struct Outbox {
    folder: Option<Location>,
    queue: Mutex<Queue>,
    has_moved: Condvar,
    has_more: Notify,
}

/// The job's side.
impl Outbox {
    pub fn new(folder: Option<Location>) -> Self {
        Self { folder, queue: Mutex::default(), has_moved: Condvar::new(), has_more: Notify::new() }
    }

    /// Takes up what a manifest kept, and gives the run.
    pub fn recover(&self, snapshot: u64, saved: Option<&Value>) -> Result<i64> {
        // It may have been another connector's sink until now.
        let ledger = saved.and_then(|saved| Ledger::deserialize(saved).ok());
        let saved = saved.filter(|_| ledger.is_some()).cloned();
        let ledger = ledger.unwrap_or_else(|| Ledger { run: rand::random_range(0..i64::MAX), ..Ledger::default() });
        let mut found = self.folder.as_ref().map_or(Ok(Vec::new()), Location::list)?;
        // A higher number may be that of a process that has taken the database over.
        let is_successors =
            |name: &str| name.split('-').next().and_then(|number| number.parse().ok()) > Some(snapshot + 1);
        let is_named = |name: &str| ledger.waiting.iter().any(|batch| batch.mark.file() == name);
        found.retain(|entry| !is_successors(&entry.relative) && !is_named(&entry.relative));
        if saved.is_none() && !found.is_empty() {
            tracing::warn!("a sink starts afresh, and discards the rows that its server had not taken");
        }
        let (run, released, strays) =
            (ledger.run, ledger.waiting.len(), found.into_iter().map(|it| it.location).collect());
        *self.queue.lock() = Queue { ledger, saved, released, strays, ..Queue::default() };
        Ok(run)
    }

    pub fn add(&self, snapshot: u64, spool: Spool) -> Result<()> {
        let (spooled, bytes) = spool.finish()?;
        let Queue { ledger, saved, .. } = &mut *self.queue.lock();
        // Without a database on disk, and after a snapshot that failed, the number given does not rise.
        let last = ledger.waiting.back().map(|batch| batch.mark).or(ledger.delivered).map_or(0, |mark| mark.snapshot);
        let mark = Mark { snapshot: (last + 1).max(snapshot as i64), token: rand::random_range(0..i64::MAX) };
        ledger.waiting.push_back(Batch { mark, bytes, checksum: 0, spooled: Some(Arc::new(Mutex::new(spooled))) });
        *saved = None;
        Ok(())
    }

    pub fn persist(&self) -> Result<Value> {
        let unsaved: Vec<_> =
            self.queue.lock().ledger.waiting.iter().filter(|it| it.spooled.is_some()).cloned().collect();
        for Batch { mark, spooled, .. } in unsaved {
            let (Some(folder), Some(spooled)) = (&self.folder, spooled) else { break };
            let checksum = copy(&mut spooled.lock(), &folder.join(&mark.file()))?;
            if let Some(batch) = self.queue.lock().ledger.waiting.iter_mut().find(|batch| batch.mark == mark) {
                (batch.checksum, batch.spooled) = (checksum, None);
            }
        }
        let Queue { ledger, saved, .. } = &mut *self.queue.lock();
        if saved.is_none() {
            *saved = Some(serde_json::to_value(ledger).map_err(Error::internal)?);
        }
        Ok(saved.clone().unwrap_or_default())
    }

    /// Lets all batches go to the server, now that a snapshot covers them.
    pub fn release(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        queue.released = queue.ledger.waiting.len();
        let strays = std::mem::take(&mut queue.strays);
        drop(queue);
        self.has_more.notify_one();
        strays.iter().try_for_each(Location::delete)
    }

    /// Waits while the server is taking the released batches. It does not wait out an outage.
    pub fn drain(&self) -> Result<()> {
        let mut queue = self.queue.lock();
        while queue.has_work() && matches!(queue.contact, Contact::Untried | Contact::Made) && queue.failure.is_none() {
            if self.has_moved.wait_for(&mut queue, PATIENCE).timed_out() {
                queue.contact = queue.contact.after(false);
            }
        }
        queue.failure.clone().map_or(Ok(()), Err)
    }

    pub fn is_full(&self) -> bool {
        let queue = self.queue.lock();
        queue.released >= if self.folder.is_some() { MOST_BATCHES } else { MOST_UNSAVED_BATCHES }
            || queue.ledger.waiting.iter().take(queue.released).map(|batch| batch.bytes).sum::<u64>() >= MOST_BYTES
    }

    pub fn is_delivering(&self) -> Result<bool> {
        let queue = self.queue.lock();
        queue.failure.clone().map_or(Ok(queue.has_work()), Err)
    }

    pub fn has_rows(&self) -> bool {
        !self.queue.lock().ledger.waiting.is_empty()
    }

    /// Whether this run has never had a batch.
    pub fn is_unused(&self) -> bool {
        let ledger = &self.queue.lock().ledger;
        ledger.delivered.is_none() && ledger.waiting.is_empty()
    }
}

impl Contact {
    fn after(self, has_worked: bool) -> Self {
        match self {
            _ if has_worked => Self::Made,
            Self::Untried | Self::NeverMade => Self::NeverMade,
            Self::Made | Self::Lost => Self::Lost,
        }
    }
}

/// The delivering side.
impl Outbox {
    pub async fn wait_for_rows(&self) {
        while self.queue.lock().released == 0 {
            self.has_more.notified().await;
        }
    }

    /// The last batch that is known to be delivered, and those that may go now.
    pub fn released(&self) -> (Option<Mark>, Vec<Mark>) {
        let queue = self.queue.lock();
        (queue.ledger.delivered, queue.ledger.waiting.iter().take(queue.released).map(|batch| batch.mark).collect())
    }

    /// The rows of the first batch. `None`: they are gone, as they are once delivered.
    pub fn open_first(&self) -> Result<Option<Box<dyn Read>>> {
        let Some(batch) = self.queue.lock().ledger.waiting.front().cloned() else { return Ok(None) };
        if let Some(spooled) = batch.spooled {
            spooled.lock().rewind()?;
            return Ok(Some(Box::new(Shared(spooled))));
        }
        let Some(location) = self.folder.as_ref().map(|folder| folder.join(&batch.mark.file())) else {
            return Ok(None);
        };
        let Some(entry) = location.stat()? else { return Ok(None) };
        let mut checksum = crc32fast::Hasher::new();
        let mut file: File = entry.open()?.fetch(|bytes| checksum.update(bytes))?;
        if checksum.finalize() != batch.checksum {
            return Err(Error::storage(format!("{location} is damaged, with rows that were not delivered"))
                .with_hint("put back a copy of the file, or start afresh with RESET JOB"));
        }
        file.rewind()?;
        Ok(Some(Box::new(file)))
    }

    /// Notes that the server has the first `count` batches.
    pub fn delivered(&self, count: usize) -> Result<()> {
        let marks: Vec<_> = self.queue.lock().ledger.waiting.iter().take(count).map(|batch| batch.mark).collect();
        for mark in marks {
            self.folder.iter().try_for_each(|folder| folder.join(&mark.file()).delete())?;
            let mut queue = self.queue.lock();
            queue.ledger.waiting.pop_front();
            (queue.ledger.delivered, queue.released) = (Some(mark), queue.released - 1);
        }
        Ok(())
    }

    /// Says how the latest try ended.
    pub fn tried(&self, has_worked: bool) {
        let mut queue = self.queue.lock();
        queue.contact = queue.contact.after(has_worked);
        self.has_moved.notify_all();
    }

    pub fn fail(&self, error: Error) {
        self.queue.lock().failure = Some(error);
        self.has_moved.notify_all();
    }
}

struct Shared(Arc<Mutex<SpooledTempFile>>);

impl Read for Shared {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        self.0.lock().read(into)
    }
}

/// Writes `spooled` durably, and gives its checksum.
fn copy(spooled: &mut SpooledTempFile, to: &Location) -> Result<u32> {
    let (mut file, mut checksum, mut buffer) = (to.new_file()?, crc32fast::Hasher::new(), vec![0; 256 << 10]);
    spooled.rewind()?;
    while let length @ 1.. = spooled.read(&mut buffer)? {
        checksum.update(&buffer[..length]);
        std::io::Write::write_all(&mut file, &buffer[..length])?;
    }
    file.finish().map(|()| checksum.finalize())
}
