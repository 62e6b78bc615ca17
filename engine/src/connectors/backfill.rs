//! Puts history from files before any live source.
//!
//! The history's partitions come first, and are read to their end before the live source is opened. The scan keeps
//! the event times before the cutover from them, and all other rows from the live partitions, whose watermarks it
//! starts at the cutover. So no row's `_watermark` depends on when the hand-over happens.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::file::Files;
use super::file::plan::FILE_COLUMN;
use super::{BadRows, Options, Read, ReadRequest, Reader, Resolver, Source, SourcePolicy, Start, text};
use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::time::{Time, instant};

#[derive(Debug, Clone)]
pub struct Backfill {
    /// The path as it was written.
    path: String,
    history: Arc<dyn Source>,
    live: Arc<dyn Source>,
    cutover: Time,
}

/// The source that `live` declares for the given columns, behind the history that `options` name, if any.
pub fn declare(
    options: &Options,
    columns: Option<SchemaRef>,
    policy: &SourcePolicy,
    (resolver, pool): (&Resolver, &Pool),
    live: impl FnOnce(Option<SchemaRef>) -> Result<Arc<dyn Source>>,
) -> Result<Arc<dyn Source>> {
    let Some(path) = options.written("backfill") else {
        options.forbid(&["cutover", "backfill_partitions"], "without backfill")?;
        return live(columns);
    };
    let Some(cutover) = options.parsed("cutover", "a timestamp", text::parse_instant)? else {
        return Err(Error::sql("backfill needs a cutover")
            .with_hint("add cutover = '...': the event time from which the live source supplies the rows")
            .at(options.span("backfill")));
    };
    if policy.start == Start::Latest {
        return Err(Error::sql("start = 'latest' would leave a gap after the backfill")
            .with_hint("leave it out")
            .at(options.span("start")));
    }
    let mut own = Options::default().within(resolver).with("path", path, options.span("backfill"));
    let groupings = ["one", "folder", "file"].map(|word| (word, word));
    if let Some(grouping) = options.choice("backfill_partitions", &groupings)? {
        own = own.with("partitions", grouping, options.span("backfill_partitions"));
    }
    let files = |columns| Files::declare(&own, columns, policy.bad_rows != BadRows::Fail, resolver, pool);
    let columns = match columns {
        Some(columns) => columns,
        None => files(None).map(|files| without_file_column(&files))?,
    };
    let live = live(Some(columns))?;
    // The history supplies the live source's hidden columns too, where its files have them.
    let history = Arc::new(files(Some(without_file_column(&*live)))?);
    Ok(Arc::new(Backfill { path: path.into(), history, live, cutover }))
}

fn without_file_column(source: &dyn Source) -> SchemaRef {
    let schema = source.schema();
    let has_it = source.hidden_columns() > 0 && schema.fields().last().is_some_and(|last| last.name() == FILE_COLUMN);
    let fields = &schema.fields()[..schema.fields().len() - usize::from(has_it)];
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

impl Source for Backfill {
    fn schema(&self) -> SchemaRef {
        self.live.schema()
    }

    fn hidden_columns(&self) -> usize {
        self.live.hidden_columns()
    }

    fn is_partitioned(&self) -> bool {
        self.history.is_partitioned() || self.live.is_partitioned()
    }

    fn cutover(&self) -> Option<Time> {
        Some(self.cutover)
    }

    fn open(&self, mut request: ReadRequest) -> Result<Box<dyn Reader>> {
        let saved = request.position.take().map(|position| {
            let saved = Position::deserialize(position).ok().filter(|saved| saved.cutover == instant(self.cutover));
            saved.ok_or_else(|| {
                Error::sql("the job began with another cutover, or without one")
                    .with_hint("put that back, or start afresh with RESET JOB")
            })
        });
        let (backfilled, position) = saved.transpose()?.map_or((None, None), |it| (it.backfilled, Some(it.position)));
        let reader = match backfilled {
            Some(_) => self.open_live(&request, position)?,
            None => self.open_history(&request, position)?,
        };
        let names = vec![self.path.clone(); backfilled.unwrap_or(0)];
        Ok(Box::new(Relay { source: self.clone(), request, reader, backfilled, names, unfinished: Vec::new() }))
    }
}

impl Backfill {
    fn open_history(&self, request: &ReadRequest, position: Option<Value>) -> Result<Box<dyn Reader>> {
        let time_range = request.time_range.map(|(column, from, to)| (column, from, to.min(self.cutover)));
        let is_new = position.is_none();
        let request = ReadRequest { follow: false, until_caught_up: false, position, time_range, ..request.clone() };
        let reader = self.history.open(request)?;
        if is_new && reader.progress().1 == 0 {
            return Err(Error::io(format!("the backfill {} holds no files", self.path)).with_hint("check the path"));
        }
        Ok(reader)
    }

    fn open_live(&self, request: &ReadRequest, position: Option<Value>) -> Result<Box<dyn Reader>> {
        let time_range = request.time_range.map(|(column, from, to)| (column, from.max(self.cutover), to));
        self.live.open(ReadRequest { position, time_range, ..request.clone() })
    }
}

#[derive(Serialize, Deserialize)]
struct Position {
    cutover: String,
    /// Once the history has ended, how many partitions it had. Its files are then never opened again.
    backfilled: Option<usize>,
    /// In the history until then, and afterwards in the live source.
    position: Value,
}

struct Relay {
    source: Backfill,
    request: ReadRequest,
    /// Of the history, and then of the live source.
    reader: Box<dyn Reader>,
    backfilled: Option<usize>,
    names: Vec<String>,
    /// The partitions of the history that have not ended.
    unfinished: Vec<usize>,
}

impl Reader for Relay {
    fn partitions(&mut self) -> Result<&[String]> {
        if self.backfilled.is_none() {
            if self.names.is_empty() {
                self.names = self.reader.partitions()?.to_vec();
                self.unfinished = (0..self.names.len()).collect();
            }
            if self.unfinished.is_empty() {
                self.reader = self.source.open_live(&self.request, None)?;
                self.backfilled = Some(self.names.len());
                if self.request.follow {
                    tracing::info!("the backfill from {} has been read", self.source.path);
                }
            }
        }
        if let Some(backfilled) = self.backfilled {
            let known = self.names.len() - backfilled;
            self.names.extend_from_slice(&self.reader.partitions()?[known..]);
        }
        Ok(&self.names)
    }

    fn read(&mut self, partition: usize, most: usize) -> Result<Read> {
        if let Some(backfilled) = self.backfilled {
            return partition.checked_sub(backfilled).map_or(Ok(Read::End), |live| self.reader.read(live, most));
        }
        match self.reader.read(partition, most)? {
            Read::End => {
                self.unfinished.retain(|&other| other != partition);
                // The last one stays open until the live partitions are known, or the scan would end with it.
                Ok(if self.unfinished.is_empty() { Read::Pending } else { Read::End })
            }
            read => Ok(read),
        }
    }

    fn is_history(&self, partition: usize) -> bool {
        self.backfilled.is_none_or(|backfilled| partition < backfilled)
    }

    fn position(&self) -> Value {
        let cutover = instant(self.source.cutover);
        json!(Position { cutover, backfilled: self.backfilled, position: self.reader.position() })
    }

    fn has_moved(&self) -> bool {
        self.reader.has_moved()
    }

    fn committed(&mut self, position: &Value) {
        if let Some(saved) = Position::deserialize(position).ok().filter(|it| it.backfilled == self.backfilled) {
            self.reader.committed(&saved.position);
        }
    }

    fn close(&mut self) {
        self.reader.close();
    }

    fn progress(&self) -> (u64, u64) {
        self.reader.progress()
    }
}
