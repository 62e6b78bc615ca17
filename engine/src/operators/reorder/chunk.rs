//! A run of sorted rows, as chunks that are in memory or parked on disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{concat_batches, filter, filter_record_batch, take_arrays};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use arrow::ipc::{reader::StreamReader, writer::StreamWriter};
use tempfile::{NamedTempFile, TempPath};

use crate::delta::{batch_of, compacted};
use crate::error::{Error, Result};
use crate::time::{ticks, timestamps};

/// The rows in a parked chunk. A merge holds one such chunk of every run in memory.
const PARKED_ROWS: usize = 4096;
/// Neighbouring chunks are joined up to this size, so that small steps do not cost a batch each.
const JOINED_ROWS: usize = 1024;

/// Rows in memory. Never empty.
#[derive(Debug, Clone)]
pub struct Chunk {
    pub batch: RecordBatch,
    /// Each row's time; `i64::MAX` for NULL.
    pub times: ScalarBuffer<i64>,
    pub arrivals: ScalarBuffer<u64>,
    /// No row arrived before the one or after the other.
    pub first_arrival: u64,
    pub last_arrival: u64,
    time: usize,
}

impl Chunk {
    pub fn new(batch: RecordBatch, time: usize, arrivals: ScalarBuffer<u64>) -> Self {
        let (first, last) = arrivals.iter().fold((u64::MAX, 0), |(first, last), &at| (at.min(first), at.max(last)));
        Self::within(batch, time, arrivals, (first, last))
    }

    /// Rows that have just arrived, numbered from `first` on.
    pub fn numbered(batch: RecordBatch, time: usize, first: u64) -> Self {
        let end = first + batch.num_rows() as u64;
        Self::within(batch, time, (first..end).collect(), (first, end - 1))
    }

    fn within(batch: RecordBatch, time: usize, arrivals: ScalarBuffer<u64>, arrived: (u64, u64)) -> Self {
        let mut times = ticks(batch.column(time));
        if let Some(nulls) = batch.column(time).nulls().filter(|nulls| nulls.null_count() > 0) {
            let mut patched = times.to_vec();
            (!nulls.inner()).set_indices().for_each(|row| patched[row] = i64::MAX);
            times = patched.into();
        }
        Self { batch, times, arrivals, first_arrival: arrived.0, last_arrival: arrived.1, time }
    }

    /// Some of its own rows.
    fn part(&self, batch: RecordBatch, arrivals: ScalarBuffer<u64>) -> Self {
        Self::within(batch, self.time, arrivals, (self.first_arrival, self.last_arrival))
    }

    /// Which rows have a time, unless all do.
    pub fn timed(&self) -> Option<&NullBuffer> {
        self.batch.column(self.time).nulls().filter(|nulls| nulls.null_count() > 0)
    }

    /// `are_timed` says that none of `rows` lacks a time.
    pub fn take(&self, rows: Vec<u32>, are_timed: bool) -> Result<Self> {
        let mut columns = self.batch.columns().to_vec();
        if are_timed && self.timed().is_some() {
            columns[self.time] = timestamps(columns[self.time].data_type(), self.times.clone(), None);
        }
        let (arrivals, rows) = (&self.arrivals[..], UInt32Array::from(rows));
        let arrivals = rows.values().iter().map(|&row| arrivals[row as usize]).collect();
        Ok(self.part(batch_of(self.batch.schema_ref(), take_arrays(&columns, &rows, None)?, rows.len())?, arrivals))
    }

    pub fn len(&self) -> usize {
        self.times.len()
    }

    pub fn slice(&self, offset: usize, rows: usize) -> Self {
        let (times, arrivals) = (self.times.slice(offset, rows), self.arrivals.slice(offset, rows));
        Self { batch: self.batch.slice(offset, rows), times, arrivals, ..*self }
    }

    pub fn concat(parts: &[Self]) -> Result<Self> {
        if let [only] = parts {
            return Ok(only.clone());
        }
        let batch = concat_batches(parts[0].batch.schema_ref(), parts.iter().map(|part| &part.batch))?;
        let arrivals: Vec<&[u64]> = parts.iter().map(|part| &part.arrivals[..]).collect();
        let widen = |(first, last), part: &Self| (part.first_arrival.min(first), part.last_arrival.max(last));
        Ok(Self::within(batch, parts[0].time, arrivals.concat().into(), parts.iter().fold((u64::MAX, 0), widen)))
    }

    fn bytes(&self) -> usize {
        self.batch.get_array_memory_size() + self.arrivals.inner().capacity()
    }

    /// The same rows, holding on to little more memory than they need.
    fn compacted(&self) -> Result<Self> {
        let columns = self.batch.columns().iter().map(compacted).collect::<Result<_>>()?;
        let batch = batch_of(self.batch.schema_ref(), columns, self.len())?;
        let is_wasteful = self.arrivals.inner().capacity() > 12 * self.len();
        Ok(self.part(batch, if is_wasteful { self.arrivals.to_vec().into() } else { self.arrivals.clone() }))
    }
}

/// A file that chunks are being parked in. It is deleted with the last of them.
pub struct Parking {
    writer: BufWriter<File>,
    path: Arc<TempPath>,
}

struct Parked {
    path: Arc<TempPath>,
    offset: u64,
    schema: SchemaRef,
    time: usize,
}

impl Parking {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = NamedTempFile::with_prefix_in("waiting-", folder);
        let (file, path) = file.map_err(|error| spill_error(error, folder))?.into_parts();
        Ok(Self { writer: BufWriter::new(file), path: Arc::new(path) })
    }

    fn write(&mut self, chunk: &Chunk) -> Result<Parked> {
        let schema = chunk.batch.schema();
        let fields = schema.fields().iter().cloned().chain([Arc::new(Field::new("", DataType::UInt64, true))]);
        let mut columns = chunk.compacted()?.batch.columns().to_vec();
        columns.push(Arc::new(UInt64Array::new(chunk.arrivals.clone(), None)));
        let batch = batch_of(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns, chunk.len())?;
        let mut write = || -> Result<u64> {
            let offset = self.writer.stream_position()?;
            let mut stream = StreamWriter::try_new(&mut self.writer, batch.schema_ref())?;
            stream.write(&batch)?;
            stream.finish()?;
            self.writer.flush()?;
            Ok(offset)
        };
        let offset = write().map_err(|error| spill_error(error, &self.path))?;
        Ok(Parked { path: self.path.clone(), offset, schema, time: chunk.time })
    }
}

impl Parked {
    fn read(&self) -> Result<Chunk> {
        let read = || -> Result<Chunk> {
            let mut file = File::open(&*self.path)?;
            file.seek(SeekFrom::Start(self.offset))?;
            let batch = StreamReader::try_new(BufReader::new(file), None)?.next();
            let mut batch = batch.ok_or_else(|| Error::io("the file is cut short"))??;
            let arrivals =
                batch.remove_column(self.schema.fields().len()).as_primitive::<UInt64Type>().values().clone();
            Ok(Chunk::new(batch_of(&self.schema, batch.columns().to_vec(), arrivals.len())?, self.time, arrivals))
        };
        read().map_err(|error| spill_error(error, &self.path))
    }
}

fn spill_error(error: impl std::fmt::Display, path: &Path) -> Error {
    Error::io(format!("cannot keep waiting rows in {}: {error}", path.display()))
        .with_hint("free some disk space, or raise the memory limit")
}

enum Place {
    /// `settled`: it has been [compacted](Chunk::compacted).
    Memory {
        chunk: Chunk,
        settled: bool,
    },
    Disk(Parked),
}

/// A chunk, with what can be asked of it without reading it.
struct Entry {
    place: Place,
    rows: usize,
    bytes: usize,
    first_time: i64,
    arrivals: std::ops::RangeInclusive<u64>,
}

impl Entry {
    fn new(chunk: &Chunk, place: Place) -> Self {
        let bytes = size_of::<Self>() + if matches!(place, Place::Memory { .. }) { chunk.bytes() } else { 0 };
        let arrivals = chunk.first_arrival..=chunk.last_arrival;
        Self { place, rows: chunk.len(), bytes, first_time: chunk.times[0], arrivals }
    }

    fn in_memory(chunk: Chunk, settled: bool) -> Self {
        Self::new(&chunk.clone(), Place::Memory { chunk, settled })
    }

    fn chunk(&self) -> Result<Chunk> {
        match &self.place {
            Place::Memory { chunk, .. } => Ok(chunk.clone()),
            Place::Disk(parked) => parked.read(),
        }
    }
}

#[derive(Default)]
pub struct Run {
    entries: VecDeque<Entry>,
    rows: usize,
    bytes: usize,
    last_time: i64,
    /// The file that it last parked rows in.
    parked_in: Option<Arc<TempPath>>,
}

impl Run {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn first_time(&self) -> i64 {
        self.entries[0].first_time
    }

    pub fn last_time(&self) -> i64 {
        self.last_time
    }

    pub fn first_arrival(&self) -> u64 {
        self.entries.iter().map(|entry| *entry.arrivals.start()).min().unwrap_or(u64::MAX)
    }

    /// Where it has parked rows, if it has.
    pub fn folder(&self) -> Option<&Path> {
        self.parked_in.as_ref()?.parent()
    }

    pub fn is_in_memory(&self) -> bool {
        self.bytes > self.entries.len() * size_of::<Entry>()
    }

    /// Adds sorted rows that follow all of its own.
    pub fn push(&mut self, mut chunk: Chunk) -> Result<()> {
        while let Some(Entry { place: Place::Memory { chunk: last, .. }, .. }) = self.entries.back()
            && last.len() <= 2 * chunk.len()
            && last.len() + chunk.len() <= JOINED_ROWS
        {
            chunk = Chunk::concat(&[last.clone(), chunk])?;
            self.pop_back();
        }
        self.last_time = chunk.times[chunk.len() - 1];
        self.push_back(Entry::in_memory(chunk, false));
        Ok(())
    }

    /// Like [`push`](Self::push), onto disk.
    pub fn push_parked(&mut self, chunk: &Chunk, parking: &mut Parking) -> Result<()> {
        for start in (0..chunk.len()).step_by(PARKED_ROWS) {
            let part = chunk.slice(start, PARKED_ROWS.min(chunk.len() - start));
            self.push_back(Entry::new(&part, Place::Disk(parking.write(&part)?)));
        }
        self.last_time = chunk.times[chunk.len() - 1];
        self.parked_in = Some(parking.path.clone());
        Ok(())
    }

    /// Moves its rows to disk. On an error it keeps them all, wherever they are.
    pub fn park(&mut self, parking: &mut Parking) -> Result<()> {
        let mut parked = Vec::new();
        for entry in &self.entries {
            if let Place::Memory { chunk, .. } = &entry.place {
                let mut run = Self::default();
                run.push_parked(chunk, parking)?;
                parked.push(run.entries);
            }
        }
        let (entries, mut parked) = (std::mem::take(&mut self.entries), parked.into_iter());
        (self.rows, self.bytes, self.parked_in) = (0, 0, Some(parking.path.clone()));
        for entry in entries {
            match entry.place {
                Place::Disk(_) => self.push_back(entry),
                Place::Memory { .. } => parked.next().into_iter().flatten().for_each(|entry| self.push_back(entry)),
            }
        }
        Ok(())
    }

    /// Its first chunk, brought into memory.
    pub fn head(&mut self) -> Result<Chunk> {
        let chunk = self.entries[0].chunk()?;
        if let Place::Disk(_) = self.entries[0].place {
            self.replace(0, Entry::in_memory(chunk.clone(), true));
        }
        Ok(chunk)
    }

    /// Drops the first `rows` rows of its [head](Self::head).
    pub fn skip(&mut self, rows: usize) {
        let head = &mut self.entries[0];
        self.rows -= rows;
        head.rows -= rows;
        match &mut head.place {
            Place::Memory { chunk, .. } if head.rows > 0 => {
                *chunk = chunk.slice(rows, head.rows);
                head.first_time = chunk.times[0];
            }
            _ => self.bytes -= self.entries.pop_front().map_or(0, |head| head.bytes),
        }
    }

    /// Lets go of the larger batches that its newest rows were cut from.
    pub fn settle(&mut self) -> Result<()> {
        for index in (0..self.entries.len()).rev() {
            let Place::Memory { chunk, settled: false } = &self.entries[index].place else { break };
            self.replace(index, Entry::in_memory(chunk.compacted()?, true));
        }
        Ok(())
    }

    /// The rows whose arrival number is `from` or more.
    pub fn arrived_from(&self, from: u64) -> impl Iterator<Item = Result<Chunk>> {
        let chunks = self.entries.iter().filter(move |entry| *entry.arrivals.end() >= from).map(move |entry| {
            let chunk = entry.chunk()?;
            let keep: BooleanArray = chunk.arrivals.iter().map(|&arrival| arrival >= from).collect();
            let arrivals = filter(&UInt64Array::new(chunk.arrivals.clone(), None), &keep)?;
            let arrivals = arrivals.as_primitive::<UInt64Type>().values().clone();
            Ok(chunk.part(filter_record_batch(&chunk.batch, &keep)?, arrivals))
        });
        chunks.filter(|chunk| !chunk.as_ref().is_ok_and(|chunk: &Chunk| chunk.times.is_empty()))
    }

    fn push_back(&mut self, entry: Entry) {
        self.rows += entry.rows;
        self.bytes += entry.bytes;
        self.entries.push_back(entry);
    }

    fn pop_back(&mut self) {
        if let Some(entry) = self.entries.pop_back() {
            self.rows -= entry.rows;
            self.bytes -= entry.bytes;
        }
    }

    fn replace(&mut self, index: usize, entry: Entry) {
        self.bytes = self.bytes + entry.bytes - self.entries[index].bytes;
        self.entries[index] = entry;
    }
}
