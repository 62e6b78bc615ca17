//! The rows between two snapshots, as pieces: whole files that wait in the staging folder.

use std::collections::{BTreeMap, VecDeque};
use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;

use super::format::Encoder;
use super::layout::Layout;
use crate::connectors::NewFile;
use crate::error::{Error, Result};

/// Beyond this many files being filled, or column chunks remembered for their footers, the files are ended.
const MOST_OPEN: usize = 1024;
const MOST_CHUNKS: usize = 32_768;

/// What all the pieces of one run of a sink share.
#[derive(Debug)]
pub struct Staging {
    pub layout: Layout,
    /// The snapshot that this run began from. A successor in an object store begins from a later one.
    pub generation: AtomicU64,
    /// Tells this run's files from those of every other.
    pub token: u64,
    pub count: AtomicU64,
    /// The bytes that are encoded but not yet durable.
    pub backlog: AtomicU64,
}

impl Staging {
    pub fn new_name(&self) -> String {
        let (generation, count) = (self.generation.load(Ordering::Relaxed), self.count.fetch_add(1, Ordering::Relaxed));
        format!("{generation}-{:016x}-{count}.staged", self.token)
    }
}

pub struct Piece {
    pub folder: String,
    pub name: String,
    pub encoder: Encoder,
    file: Option<NewFile>,
}

impl Piece {
    /// Moves what is encoded out of memory, keeping no file open.
    fn drain(&mut self, staging: &Staging) -> Result<&mut NewFile> {
        let layout = &staging.layout;
        let target = || if layout.is_one_file { layout.root.clone() } else { layout.staging.join(&self.name) };
        let file = self.file.take().map_or_else(|| target().new_file(), Ok)?;
        let (file, ready) = (self.file.insert(file), self.encoder.ready());
        while !ready.is_empty() {
            match file.write(ready) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                written => {
                    let written = ready.drain(..written?).len();
                    staging.backlog.fetch_add(written as u64, Ordering::Relaxed);
                }
            }
        }
        ready.shrink_to_fit();
        file.rest();
        Ok(file)
    }

    /// Makes an ended piece durable. It may be called again after a failure.
    pub fn persist(&mut self, staging: &Staging) -> Result<()> {
        let file = self.drain(staging)?;
        file.finish()?;
        staging.backlog.fetch_sub(file.size(), Ordering::Relaxed);
        Ok(())
    }
}

pub struct Pieces {
    staging: Arc<Staging>,
    /// By folder.
    open: BTreeMap<String, Piece>,
    chunks: usize,
    pub ended: VecDeque<Piece>,
    /// Why some rows could not be encoded. Nothing may then be published.
    failure: Option<Error>,
}

impl Pieces {
    pub fn new(staging: Arc<Staging>) -> Self {
        Self { staging, open: BTreeMap::new(), chunks: 0, ended: VecDeque::new(), failure: None }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.ended.is_empty() && self.failure.is_none()
    }

    /// Takes rows, and writes them to local files.
    pub fn write(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        let first_ended = self.ended.len();
        self.attempt(|pieces| pieces.encode(batches))?;
        let mut touched = self.open.values_mut().chain(self.ended.range_mut(first_ended..));
        touched.try_for_each(|piece| {
            if piece.encoder.ready().is_empty() { Ok(()) } else { piece.drain(&self.staging).map(drop) }
        })
    }

    /// Takes the last rows, and ends every piece. It does no I/O.
    pub fn end(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        self.attempt(|pieces| pieces.encode(batches).and_then(|()| pieces.end_open()))
    }

    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.failure.is_none() {
            self.failure = work(self).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn encode(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        let staging = self.staging.clone();
        match batches.first() {
            Some(first) if staging.layout.is_partitioned() => {
                let all = concat_batches(first.schema_ref(), &batches)?;
                drop(batches);
                staging.layout.split(&all, |folder, rows| self.encode_in(folder, &[rows]))
            }
            Some(_) => self.encode_in(String::new(), &batches),
            None => Ok(()),
        }
    }

    /// Adds a row group to the piece of `folder`, going on in another whenever one is full.
    fn encode_in(&mut self, folder: String, batches: &[RecordBatch]) -> Result<()> {
        if self.chunks > MOST_CHUNKS && !self.staging.layout.is_one_file || self.open.len() > MOST_OPEN {
            self.end_open()?;
        }
        let layout = &self.staging.layout;
        let mut open = self.open.remove(&folder);
        self.chunks -= open.as_ref().map_or(0, |piece| piece.encoder.chunks());
        for batch in batches {
            let row_bytes = batch.get_array_memory_size() / batch.num_rows().max(1) + 1;
            let stride = (layout.roll_bytes / 16 / row_bytes as u64).clamp(1, u32::MAX.into()) as usize;
            for start in (0..batch.num_rows().max(1)).step_by(stride) {
                let begin = || {
                    layout.format.begin().map(|encoder| Piece {
                        folder: folder.clone(),
                        name: self.staging.new_name(),
                        encoder,
                        file: None,
                    })
                };
                let mut piece = open.take().map_or_else(begin, Ok)?;
                piece.encoder.write(&layout.format, &batch.slice(start, stride.min(batch.num_rows() - start)))?;
                // Until it is compressed, a row group only seems to fill the piece.
                if piece.encoder.size() >= layout.roll_bytes {
                    piece.encoder.flush()?;
                }
                if piece.encoder.size() >= layout.roll_bytes {
                    piece.encoder.end()?;
                    self.ended.push_back(piece);
                } else {
                    open = Some(piece);
                }
            }
        }
        if let Some(mut piece) = open {
            piece.encoder.flush()?;
            self.chunks += piece.encoder.chunks();
            self.open.insert(folder, piece);
        }
        Ok(())
    }

    fn end_open(&mut self) -> Result<()> {
        self.chunks = 0;
        for mut piece in std::mem::take(&mut self.open).into_values() {
            piece.encoder.end()?;
            self.ended.push_back(piece);
        }
        Ok(())
    }
}
