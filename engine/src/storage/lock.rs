//! Keeps a second process out: by a file lock on this machine, and by a lease in an object store.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::numbered;
use crate::connectors::Location;
use crate::error::{Error, Result};
use crate::temporary;

const HEARTBEAT: Duration = Duration::from_secs(2);
/// A lease that has not changed in this many looks, a tenth of a heartbeat apart, has lapsed.
const LOOKS: u32 = 40;

/// The right to write a database, held until it is dropped.
pub struct Lock {
    /// Tells this holder from every other.
    pub holder: u64,
    /// Locked for as long as this process lives.
    file: File,
    lease: Option<Lease>,
}

/// Leases are numbered, and the holder of the greatest number is the writer.
struct Lease {
    root: Location,
    epoch: u64,
    stop: Sender<()>,
    heartbeat: JoinHandle<()>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Claim {
    holder: u64,
    process: u32,
    beat: u64,
    released: bool,
}

impl Claim {
    fn bytes(&self) -> Bytes {
        serde_json::to_vec(self).unwrap_or_default().into()
    }

    /// The file that the holder keeps locked, by which another process on its machine knows at once that it has died.
    fn witness(&self) -> PathBuf {
        temporary::lock_path(self.holder)
    }

    fn is_over(&self) -> bool {
        self.released || temporary::is_abandoned(&self.witness())
    }
}

fn in_use(root: &Location, process: Option<u32>) -> Error {
    let process = process.map(|id| format!(" (pid {id})")).unwrap_or_default();
    Error::storage(format!("the database {root} is in use by another process{process}"))
        .with_hint("stop that process first: only one can have a database open")
}

fn lease_file(root: &Location, epoch: u64) -> Location {
    root.join(&format!("leases/{epoch:010}.json"))
}

/// Waits until the holder of a lease has let go, died or fallen silent, and fails as soon as it shows life.
fn outwait(root: &Location, epoch: u64) -> Result<()> {
    let look = || Ok::<_, Error>(lease_file(root, epoch).read()?.and_then(|text| serde_json::from_slice(&text).ok()));
    let Some(first): Option<Claim> = look()? else { return Ok(()) };
    for _ in 0..LOOKS {
        if first.is_over() {
            break;
        }
        thread::sleep(HEARTBEAT / 10);
        match look()? {
            Some(claim) if claim == first => {}
            Some(claim) if claim.released => break,
            _ => return Err(in_use(root, Some(first.process))),
        }
    }
    temporary::remove(&first.witness());
    Ok(())
}

impl Lock {
    pub fn acquire(root: &Location) -> Result<Self> {
        if root.local().is_some() { Self::lock_file(root) } else { Self::take_lease(root) }
    }

    fn lock_file(root: &Location) -> Result<Self> {
        let location = root.join("lock");
        let mut file = location.open_in_place()?;
        // A process that was killed a moment ago may still be on its way out.
        for _ in 0..50 {
            match file.try_lock() {
                Ok(()) => {
                    // The number is only for a message, so a full disk does not matter here.
                    let _ = writeln!(file, "{:<10}", std::process::id());
                    return Ok(Self { holder: rand::random(), file, lease: None });
                }
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => return Err(location.cannot("lock", error)),
            }
        }
        Err(in_use(root, std::io::read_to_string(file).ok().and_then(|text| text.trim().parse().ok())))
    }

    fn take_lease(root: &Location) -> Result<Self> {
        let earlier = numbered(&root.join("leases"), ".json")?;
        let last = earlier.keys().next_back().copied();
        last.map(|epoch| outwait(root, epoch)).transpose()?;

        let mut claim = Claim { holder: rand::random(), process: std::process::id(), beat: 0, released: false };
        let (holder, epoch) = (claim.holder, last.unwrap_or(0) + 1);
        let file = temporary::hold(holder)?;
        let location = lease_file(root, epoch);
        if !location.create(claim.bytes())? {
            temporary::remove(&claim.witness());
            // Whoever was quicker may have died since.
            return Self::take_lease(root);
        }
        let (stop, stopped) = channel();
        let heartbeat = thread::Builder::new().name("tailrace-lease".into()).spawn(move || {
            while !claim.released {
                claim.released = stopped.recv_timeout(HEARTBEAT) != Err(RecvTimeoutError::Timeout);
                claim.beat += 1;
                match location.put(claim.bytes()) {
                    Ok(()) if claim.released => temporary::remove(&claim.witness()),
                    Ok(()) => {}
                    Err(error) => tracing::debug!("the lease was not renewed: {error}"),
                }
            }
        })?;
        let lock = Self { holder, file, lease: Some(Lease { root: root.clone(), epoch, stop, heartbeat }) };
        lock.check()?;
        earlier.values().try_for_each(|lease| lease.location.delete())?;
        Ok(lock)
    }

    /// Fails if another process has taken over. What was written before a check that passes, every successor sees.
    pub fn check(&self) -> Result<()> {
        let Some(Lease { root, epoch, .. }) = &self.lease else { return Ok(()) };
        if numbered(&root.join("leases"), ".json")?.keys().next_back() == Some(epoch) {
            return Ok(());
        }
        Err(Error::storage(format!("another process has taken over the database {root}"))
            .with_hint("this one was paused or cut off for too long; stop it"))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(Lease { stop, heartbeat, .. }) = self.lease.take() {
            drop(stop);
            let _ = heartbeat.join();
        }
        // Closing would not do: a child process that is being started shares the descriptor.
        let _ = self.file.unlock();
    }
}
