//! What becomes of a source's bad rows: they fail the query, or are counted and perhaps kept.

use std::collections::HashSet;
use std::fs::{File, OpenOptions};
use std::hash::BuildHasher;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use arrow::array::{RecordBatch, UInt32Array};
use serde_json::{Value, json};

use crate::connectors::{BadRow, BadRows, Origin, Resolver, SourcePolicy};
use crate::delta::Delta;
use crate::error::{Error, Result};

/// `line 3 of clicks.csv`.
pub fn place(origin: &Origin, number: u64) -> String {
    format!("{} {number} of {}", origin.counted, origin.name)
}

/// What `work` made of the rows on which it succeeds, and the others with their errors.
pub struct Sifted<T> {
    pub good: Vec<T>,
    pub failed: Vec<(usize, Error)>,
}

/// Applies `work` to `delta`. Where the data makes that fail, it bisects to the rows: to all, or only to the first.
pub fn sift<T>(delta: &Delta, finds_all: bool, work: &mut impl FnMut(&Delta) -> Result<T>) -> Result<Sifted<T>> {
    let mut sifted = Sifted { good: Vec::new(), failed: Vec::new() };
    let mut ranges: Vec<Range<u32>> = Vec::new();
    let mut next = Some((0..delta.len() as u32, delta.clone()));
    while let Some((range, rows)) = next {
        match work(&rows) {
            Ok(made) => sifted.good.push(made),
            Err(error @ Error::Data(_)) if range.len() == 1 => sifted.failed.push((range.start as usize, error)),
            Err(Error::Data(_)) if range.len() > 1 => {
                let middle = range.start.midpoint(range.end);
                ranges.extend([middle..range.end, range.start..middle]);
            }
            Err(error) => return Err(error),
        }
        // The rows are copied because a slice of a list still holds the other rows' values.
        let with_rows =
            |range: Range<u32>| delta.take(&UInt32Array::from_iter_values(range.clone())).map(|d| (range, d));
        next = ranges.pop().filter(|_| finds_all || sifted.failed.is_empty()).map(with_rows).transpose()?;
    }
    Ok(sifted)
}

/// A row that was read, but that cannot be used.
pub fn unusable(batch: &RecordBatch, origin: &Origin, row: usize, cause: &Error) -> BadRow {
    let mut writer = arrow::json::LineDelimitedWriter::new(Vec::new());
    let text = writer.write(&batch.slice(row, 1)).map(|()| writer.into_inner()).unwrap_or_default();
    BadRow {
        number: origin.number(row),
        column: None,
        reason: cause.message().to_string(),
        hint: cause.hint().map(str::to_string),
        text: String::from_utf8_lossy(&text).trim_end().to_string(),
    }
}

/// Applies a source's `on_error` and `rejects`.
pub struct Triage {
    pub skips: bool,
    rejects: Option<Rejects>,
    pub skipped: u64,
    pub first_skipped: Option<String>,
}

impl Triage {
    pub fn new(policy: &SourcePolicy) -> Result<Self> {
        let rejects = match &policy.bad_rows {
            BadRows::Skip { rejects: Some(path) } => Some(Rejects::new(path, &policy.resolver)?),
            _ => None,
        };
        Ok(Self { skips: policy.bad_rows != BadRows::Fail, rejects, skipped: 0, first_skipped: None })
    }

    pub fn take(&mut self, origin: &Origin, rows: &[BadRow]) -> Result<()> {
        let Some(first) = rows.iter().min_by_key(|row| row.number) else { return Ok(()) };
        let column = first.column.as_ref().map_or(String::new(), |column| format!(", column {column}"));
        let cause = format!("{}{column}: {}", place(origin, first.number), first.reason);
        if !self.skips {
            let skipping = "to leave such rows out, declare the source WITH (on_error = 'skip')";
            let hint = first.hint.as_ref().map_or(skipping.to_string(), |hint| format!("{hint}; {skipping}"));
            return Err(Error::data(cause).with_hint(hint));
        }
        self.skipped += rows.len() as u64;
        self.first_skipped.get_or_insert(cause);
        let Some(kept) = &mut self.rejects else { return Ok(()) };
        kept.resolver.local_file(&kept.path).map_err(|error| kept.resolver.redacted(&kept.written, error))?;
        kept.append(origin, rows).map_err(|error| kept.failure(error))
    }

    pub fn rejects_path(&self) -> Option<&str> {
        self.rejects.as_ref().map(|rejects| rejects.written.as_str())
    }

    /// Makes the kept rows durable, before a snapshot says that they have been read.
    pub fn sync(&self) -> Result<()> {
        let Some((rejects, file)) = self.rejects.as_ref().and_then(|kept| Some((kept, kept.file.as_ref()?))) else {
            return Ok(());
        };
        file.sync_data().map_err(|error| rejects.failure(error))
    }
}

/// A file of JSON lines that only grows. A row that it holds, from before a crash or from another job, is not added.
struct Rejects {
    /// The path as the user wrote it, which shows no secret.
    written: String,
    path: PathBuf,
    resolver: Resolver,
    file: Option<File>,
    /// Hashes of the rows that others have written, up to the offset `seen`.
    known: HashSet<u64>,
    seen: u64,
}

impl Rejects {
    fn new(written: &str, resolver: &Resolver) -> Result<Self> {
        let expanded = resolver.expand(written)?;
        if expanded.contains("://") {
            return Err(Error::sql(format!("rejects = '{written}' is not a local path"))
                .with_hint("rejected rows are appended to a file, which an object store does not allow"));
        }
        let path = resolver.folder.join(&expanded);
        let path = if expanded.ends_with('/') || path.is_dir() { path.join("rejects.json") } else { path };
        Ok(Self {
            written: written.to_string(),
            path,
            resolver: resolver.clone(),
            file: None,
            known: HashSet::new(),
            seen: 0,
        })
    }

    fn failure(&self, error: std::io::Error) -> Error {
        Error::io(format!("cannot keep rejected rows in {}: {error}", self.written))
    }

    fn append(&mut self, origin: &Origin, rows: &[BadRow]) -> std::io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                self.path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                self.file.insert(OpenOptions::new().read(true).append(true).create(true).open(&self.path)?)
            }
        };
        let hash = |line: &[u8]| foldhash::quality::FixedState::default().hash_one(line);
        let mut text = Vec::new();
        file.lock()?;
        file.seek(SeekFrom::Start(self.seen))?;
        let (mut reader, mut line) = (BufReader::new(&*file), Vec::new());
        while reader.read_until(b'\n', &mut line)? > 0 {
            // A crash may have cut the last line short.
            if line.pop_if(|last| *last == b'\n').is_none() {
                text.push(b'\n');
            }
            self.known.insert(hash(&line));
            line.clear();
        }
        for row in rows {
            let line: Value = json!({
                "source": *origin.name,
                origin.counted: row.number,
                "column": row.column,
                "reason": row.reason,
                "text": row.text,
            });
            let line = line.to_string();
            if !self.known.contains(&hash(line.as_bytes())) {
                writeln!(text, "{line}")?;
            }
        }
        file.write_all(&text)?;
        self.seen = file.stream_position()?;
        file.unlock()
    }
}
