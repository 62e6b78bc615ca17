//! Divides the files of a source into splits, which other processes can read side by side.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use parquet::file::metadata::ParquetMetaDataReader;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Files;
use super::format::{Format, Formats};
use super::ledger::{Ledger, Print, Record};
use super::listing::{File, Grouping, Key, Root};
use super::piece::Cursor;
use super::plan::Plan;
use super::reader::FileReader;
use crate::connectors::{Entry, Read, ReadRequest, Reader, Source};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// A split holds about this much, unless that would make more splits than a scheduler handles well.
const SPLIT_BYTES: u64 = 128 << 20;
const MOST_SPLITS: u64 = 4096;

/// Consecutive rows of one partition: whole files, or row groups of one Parquet file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Split {
    partition: String,
    files: Vec<Listed>,
    rows: Option<Range<u64>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Listed {
    key: Key,
    name: Arc<str>,
    size: u64,
}

impl Split {
    pub fn begins_a_file(&self) -> bool {
        self.rows.as_ref().is_none_or(|rows| rows.start == 0)
    }
}

/// The rows of a Parquet file, in runs of row groups that hold about `bytes`.
fn row_ranges(file: &File, formats: &Formats, bytes: u64) -> Result<Vec<Range<u64>>> {
    let open = file.entry.open()?;
    if formats.of(&file.name, &open)? != Format::Parquet {
        return Ok(Vec::new());
    }
    let (mut starts, mut rows, mut held) = (vec![0], 0_u64, 0_u64);
    for group in ParquetMetaDataReader::new().parse_and_finish(&open)?.row_groups() {
        if held >= bytes && group.num_rows() > 0 && rows > starts[starts.len() - 1] {
            starts.push(rows);
            held = 0;
        }
        rows = rows.saturating_add(group.num_rows().unsigned_abs());
        held = held.saturating_add(group.compressed_size().unsigned_abs());
    }
    starts.push(u64::MAX);
    Ok(starts.windows(2).map(|pair| pair[0]..pair[1]).collect())
}

impl Files {
    /// The splits of each partition, in order: about `wanted` in all where there is little to read. With `None`, each
    /// partition is one.
    pub fn splits(&self, wanted: Option<usize>, pool: &Pool) -> Result<Vec<Vec<Split>>> {
        let (root, formats) = (Root::new(&self.path, &self.resolver)?, self.columns.formats.clone());
        let mut files = root.list(&formats).map_err(|error| root.redacted(error))?;
        files.retain(|file| file.entry.size > 0);
        let total: u64 = files.iter().map(|file| file.entry.size).sum();
        let bytes = wanted.map_or(u64::MAX, |wanted| (total / wanted as u64).min(SPLIT_BYTES).max(total / MOST_SPLITS));
        let ranges = pool.map(files.clone(), move |file| {
            // What is wrong with a file is for its reader to say.
            Ok((file.entry.size > bytes).then(|| row_ranges(&file, &formats, bytes).ok()).flatten().unwrap_or_default())
        })?;
        let mut partitions = BTreeMap::<&str, (Vec<Split>, u64)>::new();
        for (file, ranges) in files.iter().zip(ranges) {
            let partition = self.grouping.partition(&file.key);
            let (splits, room) = partitions.entry(partition).or_default();
            let listed = Listed { key: file.key.clone(), name: file.name.clone(), size: file.entry.size };
            let split = |rows| Split { partition: partition.into(), files: vec![listed.clone()], rows };
            if ranges.len() > 1 {
                splits.extend(ranges.into_iter().map(|rows| split(Some(rows))));
                *room = 0;
            } else if let Some(last) = splits.last_mut().filter(|_| *room > listed.size / 2) {
                *room = room.saturating_sub(listed.size);
                last.files.push(listed);
            } else {
                splits.push(split(None));
                *room = bytes.saturating_sub(listed.size);
            }
        }
        Ok(partitions.into_values().map(|(splits, _)| splits).collect())
    }

    /// One split as a source of one partition. Only the last of its partition can have an end that is still to come.
    pub fn only(&self, split: Split, is_last: bool) -> Arc<dyn Source> {
        Arc::new(OneSplit { all: self.clone(), split, is_last })
    }

    /// The position of a reader that has read all `splits`, given where the reader of each stood at its end.
    pub fn position_after(splits: &[Vec<Split>], positions: &[Value]) -> Result<Value> {
        let mut ledger = Ledger::default();
        splits.iter().filter_map(|splits| splits.first()).for_each(|split| ledger.add_partition(&split.partition));
        for position in positions {
            ledger.continue_with(Ledger::restore(position)?);
        }
        Ok(ledger.position())
    }
}

#[derive(Debug)]
struct OneSplit {
    all: Files,
    split: Split,
    is_last: bool,
}

impl OneSplit {
    /// The files at the sizes that they were listed with, so that every pass reads the same rows.
    fn files(&self, root: &Root) -> Result<Vec<Arc<File>>> {
        let find = |Listed { key, name, size }: &Listed| {
            let missing = || {
                Error::io(format!("an executor cannot find {name}"))
                    .with_hint("every machine must have the files under the same path, or in an object store")
            };
            let entry = Entry { size: *size, ..root.location_of(key).stat()?.ok_or_else(missing)? };
            Ok(Arc::new(File { key: key.clone(), name: name.clone(), entry }))
        };
        self.split.files.iter().map(find).collect()
    }

    /// The position of a reader that has passed the rows before the split.
    fn start(&self, files: &[Arc<File>]) -> Result<Option<Value>> {
        let (Some(rows), [file], false) = (&self.split.rows, files, self.split.begins_a_file()) else {
            return Ok(None);
        };
        let (mut ledger, print) = (Ledger::default(), Print::of(&file.entry.open()?, file.entry.size)?);
        ledger.set(&file.key, Record { print, cursor: Cursor { offset: 0, passed: rows.start }, ending: None });
        Ok(Some(ledger.position()))
    }
}

impl Source for OneSplit {
    fn schema(&self) -> SchemaRef {
        self.all.schema()
    }

    fn hidden_columns(&self) -> usize {
        self.all.hidden_columns()
    }

    fn open(&self, mut request: ReadRequest) -> Result<Box<dyn Reader>> {
        let mut root = Root::new(&self.all.path, &self.all.resolver)?;
        let files = self.files(&root).map_err(|error| root.redacted(error))?;
        request.position = self.start(&files).map_err(|error| root.redacted(error))?;
        request.follow &= self.is_last;
        request.until_caught_up &= self.is_last;
        root.only = Some(files);
        let plan = Arc::new(Plan::new(self.all.columns.clone(), &request)?);
        let reader = FileReader::open(root, Grouping::One, plan, &request)?;
        let last_row = self.split.rows.as_ref().map_or(u64::MAX, |rows| rows.end);
        Ok(Box::new(SplitReader { reader, last_row, has_ended: false }))
    }
}

struct SplitReader {
    reader: FileReader,
    /// It ends a row group, so no chunk has rows on both sides of it.
    last_row: u64,
    has_ended: bool,
}

impl Reader for SplitReader {
    fn partitions(&mut self) -> Result<&[String]> {
        self.reader.partitions()
    }

    fn read(&mut self, partition: usize, most: usize) -> Result<Read> {
        let read = if self.has_ended { Read::End } else { self.reader.read(partition, most)? };
        self.has_ended |= matches!(&read, Read::Rows(chunk) if chunk.origin.first > self.last_row);
        Ok(if self.has_ended { Read::End } else { read })
    }

    fn position(&self) -> Value {
        self.reader.position()
    }

    fn progress(&self) -> (u64, u64) {
        self.reader.progress()
    }
}
