//! The log of commits: numbered segments, appended to on this machine and one for each write in an object store.

mod frame;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde_json::Value;

use self::frame::{Heading, Segment};
use super::lock::Lock;
use super::manifest::Manifest;
use super::{damaged, numbered};
use crate::connectors::{Entry, Location};
use crate::delta::Delta;
use crate::error::Result;

/// One entry of the log.
#[derive(Debug, Clone)]
pub struct Commit {
    /// Greater than that of every earlier commit.
    pub number: u64,
    /// Rows and weights by relation; `watermarks` are kept too.
    pub changes: Vec<(String, Delta)>,
    pub note: Value,
}

/// Commits that are written together.
#[derive(Default)]
struct Group {
    frames: Vec<u8>,
    last: u64,
}

pub struct Log {
    queue: Mutex<Group>,
    durable: AtomicU64,
    tail: Mutex<Tail>,
}

/// The end of the log, where one thread at a time writes.
struct Tail {
    root: Location,
    lock: Arc<Lock>,
    /// The segments that have not been deleted, each with a commit number that none of its own exceeds.
    segments: VecDeque<(u64, u64)>,
    next: u64,
    /// The size of the last segment.
    bytes: u64,
    /// The last segment, while more may be appended.
    open: Option<File>,
    /// A write that failed. It may have arrived, so the very same is tried again.
    failed: Option<Group>,
}

fn location(root: &Location, segment: u64) -> Location {
    root.join(&format!("log/{segment:010}.log"))
}

/// All the segments there are.
pub fn segments(root: &Location) -> Result<BTreeMap<u64, Entry>> {
    numbered(&root.join("log"), ".log")
}

/// The commits after a snapshot, read from `segments` as they are asked for.
pub struct Replay {
    root: Location,
    segments: BTreeMap<u64, Entry>,
    next: u64,
    after: u64,
    current: Option<Segment>,
}

impl Replay {
    pub fn new(root: &Location, manifest: &Manifest, mut segments: BTreeMap<u64, Entry>) -> Self {
        let (next, after) = (manifest.log_start, manifest.last_commit);
        Self { root: root.clone(), segments: segments.split_off(&next), next, after, current: None }
    }

    fn advance(&mut self) -> Result<Option<Commit>> {
        loop {
            while let Some(commit) = self.current.as_mut().map(Segment::next_commit).transpose()?.flatten() {
                if commit.number > self.after {
                    return Ok(Some(commit));
                }
            }
            let Some((number, entry)) = self.segments.pop_first() else { return Ok(None) };
            if number != self.next {
                return Err(damaged(&location(&self.root, self.next), "it is missing"));
            }
            let segment = Segment::open(&entry, self.segments.is_empty() && self.root.local().is_some())?;
            if let (Some(previous), Some(heading)) = (&self.current, &segment.heading)
                && previous.sound != heading.previous_bytes
            {
                let fault = format!("it has {} bytes, not {}", previous.sound, heading.previous_bytes);
                return Err(damaged(&location(&self.root, number - 1), fault));
            }
            (self.current, self.next) = (Some(segment), number + 1);
        }
    }
}

impl Iterator for Replay {
    type Item = Result<Commit>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().inspect_err(|_| (self.current, self.segments) = Default::default()).transpose()
    }
}

impl Log {
    /// Takes over the log after `manifest`, and returns it with the segments that it had.
    pub fn open(root: &Location, lock: Arc<Lock>, manifest: &Manifest) -> Result<(Self, BTreeMap<u64, Entry>)> {
        let mut found = segments(root)?;
        let (next, bytes) = found.last_key_value().map_or((0, 0), |(number, entry)| (number + 1, entry.size));
        let next = next.max(manifest.log_start);
        let mut tail =
            Tail { root: root.clone(), lock, segments: VecDeque::new(), next, bytes, open: None, failed: None };
        if root.local().is_none() {
            // An empty segment takes the number that a paused predecessor would write next.
            tail.begin_segment(&Group::default())?;
            found = segments(root)?;
        }

        let mut last = manifest.last_commit;
        for (&number, entry) in found.range_mut(manifest.log_start..).rev() {
            let mut segment = Segment::open(entry, number + 1 == tail.next && root.local().is_some())?;
            while let Some(commit) = segment.next_commit()? {
                last = last.max(commit.number);
            }
            if segment.sound < entry.size {
                let file = entry.location.open_in_place()?;
                let cut = file.set_len(segment.sound).and_then(|()| file.sync_all());
                cut.map_err(|error| entry.location.cannot("write", error))?;
                (entry.size, tail.bytes) = (segment.sound, segment.sound);
            } else if root.local().is_some() && number + 1 == tail.next {
                // What a killed process wrote is about to be relied on.
                entry.location.open_in_place()?.sync_all()?;
            }
            if last > manifest.last_commit {
                break;
            }
        }
        let bound = |number| if number < manifest.log_start { 0 } else { last };
        tail.segments = found.keys().map(|&number| (number, bound(number))).collect();
        Ok((Self { queue: Mutex::default(), durable: last.into(), tail: Mutex::new(tail) }, found))
    }

    pub fn append(&self, commit: &Commit) -> Result<()> {
        let frame = commit.frame()?;
        let mut queue = self.queue.lock();
        queue.frames.extend(frame);
        queue.last = commit.number;
        Ok(())
    }

    pub fn sync(&self, number: u64) -> Result<()> {
        let is_durable = || self.durable.load(Ordering::Acquire) >= number;
        if is_durable() {
            return Ok(());
        }
        let mut tail = self.tail.lock();
        while !is_durable() {
            let group = tail.failed.take().unwrap_or_else(|| std::mem::take(&mut self.queue.lock()));
            if group.frames.is_empty() {
                break;
            }
            let last = group.last;
            tail.write(&group).inspect_err(|_| tail.failed = Some(group))?;
            self.durable.fetch_max(last, Ordering::Release);
        }
        Ok(())
    }

    /// Ends the last segment, and returns the first that may hold a commit after `commit`.
    pub fn cut(&self, commit: u64) -> u64 {
        let mut tail = self.tail.lock();
        if tail.failed.is_none() {
            tail.open = None;
        }
        let still_written = tail.next - u64::from(tail.open.is_some());
        tail.segments.iter().find(|(_, last)| *last > commit).map_or(still_written, |(number, _)| *number)
    }

    /// Lets go of what a committed snapshot includes.
    pub fn trim(&self, manifest: &Manifest) -> Vec<Location> {
        let mut tail = self.tail.lock();
        let mut queue = self.queue.lock();
        if queue.last <= manifest.last_commit {
            *queue = Group::default();
        }
        self.durable.fetch_max(manifest.last_commit, Ordering::Release);
        let (root, count) =
            (tail.root.clone(), tail.segments.partition_point(|(number, _)| *number < manifest.log_start));
        tail.segments.drain(..count).map(|(number, _)| location(&root, number)).collect()
    }
}

impl Tail {
    fn write(&mut self, group: &Group) -> Result<()> {
        let (Some(file), Some((number, last))) = (&mut self.open, self.segments.back_mut()) else {
            return self.begin_segment(group);
        };
        let mut append = || {
            file.seek(SeekFrom::Start(self.bytes))?;
            file.write_all(&group.frames)?;
            file.sync_data()
        };
        append().map_err(|error| location(&self.root, *number).cannot("write", error))?;
        self.bytes += group.frames.len() as u64;
        *last = group.last;
        Ok(())
    }

    fn begin_segment(&mut self, group: &Group) -> Result<()> {
        loop {
            let location = location(&self.root, self.next);
            let mut bytes = Heading { writer: self.lock.holder, previous_bytes: self.bytes }.frame();
            bytes.extend(&group.frames);
            let size = bytes.len() as u64;
            let created = location.create(bytes.into())?;
            self.lock.check()?;
            // Otherwise a process that has since lost the database took the number.
            self.bytes = if created { size } else { location.stat()?.map_or(0, |entry| entry.size) };
            self.segments.push_back((self.next, group.last));
            self.next += 1;
            if created {
                self.open = location.local().and_then(|_| location.open_in_place().ok());
                return Ok(());
            }
        }
    }
}
