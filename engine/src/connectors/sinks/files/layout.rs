//! Where a file sink's rows go: its options, checked, and the folder of each row.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::Schema;
use arrow::row::{RowConverter, SortField};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::format::Format;
use crate::connectors::{Location, Options, Resolver, SinkRequest};
use crate::error::{Error, Result};

const OPTIONS: [&str; 10] = [
    "connector",
    "path",
    "format",
    "partition_by",
    "roll_size",
    "roll_interval",
    "delimiter",
    "header",
    "null",
    "timestamp_format",
];
const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// What most file systems allow in a name.
const NAME_BYTES: usize = 255;
/// A file is published by copying, which S3 does up to 5 GB, and may reach twice its `roll_size`.
const MOST_ROLL_BYTES: u64 = 2 << 30;

#[derive(Debug)]
pub struct Layout {
    pub root: Location,
    /// The path as it was written.
    written: String,
    resolver: Resolver,
    /// Whether `root` is the one file to write, and not a folder.
    pub is_one_file: bool,
    /// Where files wait until they are published. No other job uses it.
    pub staging: Location,
    /// What that folder is named after.
    pub owner: String,
    pub format: Format,
    partition_by: Vec<usize>,
    /// The columns that are not folders.
    stored: Vec<usize>,
    /// Whether a file is filled across snapshots.
    pub rolls: bool,
    pub roll_bytes: u64,
    pub roll_millis: Option<i64>,
}

fn partition_columns(options: &Options, schema: &Schema) -> Result<Vec<usize>> {
    let names = || schema.fields().iter().map(|field| field.name().as_str());
    let mut columns = Vec::new();
    for name in options.list("partition_by")? {
        let found = schema.index_of(&name).ok().or_else(|| names().position(|own| own.eq_ignore_ascii_case(&name)));
        let refusal = |why: &str| Error::sql(format!("cannot partition by {name}: {why}"));
        let index = found.ok_or_else(|| refusal("the query has no such column").suggesting(&name, names()))?;
        if schema.field(index).data_type().is_nested() {
            return Err(refusal("a list, map or struct cannot name a folder"));
        } else if name.starts_with(['_', '.']) {
            return Err(refusal("readers skip folders with such a name").with_hint("rename the column with AS"));
        } else if columns.contains(&index) {
            return Err(refusal("it is named twice"));
        } else if columns.len() + 1 == schema.fields().len() {
            return Err(refusal("no column would be left for the files"));
        }
        columns.push(index);
    }
    Ok(columns)
}

impl Layout {
    pub fn new(options: &Options, request: &SinkRequest, may_be_one_file: bool) -> Result<Self> {
        options.allow("a file sink", &OPTIONS)?;
        let no_path = || Error::sql("the sink has no path").with_hint("write WITH (path = 'out/', format = 'parquet')");
        let path = options.text("path")?.ok_or_else(no_path)?;
        let written = options.written("path").unwrap_or_default().to_string();
        let at_path = |error| request.resolver.redacted(&written, error).at(options.span("path"));
        if path.contains(['*', '?']) {
            return Err(at_path(Error::sql("cannot write to a pattern").with_hint("name a folder")));
        }
        let root = request.resolver.for_writing().resolve(&path).map_err(at_path)?;

        let schema = &request.schema;
        let mut seen = HashSet::new();
        if let Some(field) = schema.fields().iter().find(|field| !seen.insert(field.name())) {
            let error = Error::sql(format!("cannot write two columns named {}", field.name()));
            return Err(error.with_hint("rename one with AS"));
        }
        let partition_by =
            partition_columns(options, schema).map_err(|error| error.at(options.span("partition_by")))?;
        let stored: Vec<_> = (0..schema.fields().len()).filter(|index| !partition_by.contains(index)).collect();

        let (roll_size, roll_interval) = (options.size("roll_size")?, options.duration("roll_interval")?);
        if root.local().is_none() && roll_size > Some(MOST_ROLL_BYTES) {
            return Err(Error::sql("in an object store, roll_size is at most 2GB").at(options.span("roll_size")));
        }
        let extension = root.name().rsplit_once('.').map(|(_, extension)| extension).filter(|_| !path.ends_with('/'));
        let is_split = roll_size.is_some() || !partition_by.is_empty();
        let is_folder = root.local().is_some_and(|path| path.is_dir());
        let is_one_file = may_be_one_file && extension.is_some() && !is_split && !is_folder;
        let owner = request.job.clone().unwrap_or_else(|| rand::random::<u64>().to_string());
        let job = twox_hash::XxHash64::oneshot(0, owner.as_bytes());
        Ok(Self {
            format: Format::new(options, extension, is_one_file, Arc::new(schema.project(&stored)?))?,
            staging: root.join(&format!("_staging/{job:016x}")),
            owner,
            root,
            written,
            resolver: request.resolver.clone(),
            is_one_file,
            partition_by,
            stored,
            rolls: roll_size.is_some() || roll_interval.is_some(),
            roll_bytes: if is_one_file { u64::MAX } else { roll_size.unwrap_or(MOST_ROLL_BYTES / 2) },
            roll_millis: roll_interval.map(|nanos| i64::try_from(nanos / 1_000_000).unwrap_or(i64::MAX)),
        })
    }

    pub fn is_partitioned(&self) -> bool {
        !self.partition_by.is_empty()
    }

    /// Hands `each` the rows of every folder, without the columns that name it. A folder's path ends with `/`.
    pub fn split(&self, batch: &RecordBatch, mut each: impl FnMut(String, RecordBatch) -> Result<()>) -> Result<()> {
        let stored = batch.project(&self.stored)?;
        let keys: Vec<ArrayRef> = self.partition_by.iter().map(|&index| batch.column(index).clone()).collect();
        let fields = keys.iter().map(|key| SortField::new(key.data_type().clone())).collect();
        let encoded = RowConverter::new(fields)?.convert_columns(&keys)?;
        let (mut numbers, mut groups) = (foldhash::HashMap::default(), Vec::<Vec<u32>>::new());
        for (row, key) in (0..).zip(&encoded) {
            let number = *numbers.entry(key).or_insert(groups.len());
            groups.resize_with(groups.len().max(number + 1), Vec::new);
            groups[number].push(row);
        }
        for rows in groups {
            let name = |&index: &usize| {
                folder_name(batch.schema_ref().field(index).name(), batch.column(index), rows[0] as usize)
            };
            let folder = self.partition_by.iter().map(name).collect::<Result<String>>()?;
            each(folder, take_record_batch(&stored, &UInt32Array::from(rows))?)?;
        }
        Ok(())
    }

    /// Removes the staging folders if nothing waits in them.
    pub fn tidy(&self) {
        self.staging.remove_if_empty();
        self.root.join("_staging").remove_if_empty();
    }

    pub fn redacted(&self, error: Error) -> Error {
        self.resolver.redacted(&self.written, error)
    }
}

fn folder_name(name: &str, column: &ArrayRef, row: usize) -> Result<String> {
    let mut value = NULL_FOLDER.to_string();
    if column.slice(row, 1).logical_null_count() == 0 {
        let text = ArrayFormatter::try_new(column, &FormatOptions::new())?.value(row).try_to_string()?;
        value = utf8_percent_encode(&text, ESCAPED).to_string();
        if value == NULL_FOLDER || value.eq_ignore_ascii_case("null") {
            value = format!("%{:02X}{}", value.as_bytes()[0], &value[1..]);
        }
    }
    let folder = format!("{}={value}", utf8_percent_encode(name, ESCAPED));
    if folder.len() > NAME_BYTES {
        let error = Error::data(format!("a value of {name} is too long to name a folder: {}...", &folder[..60]));
        return Err(error.with_hint("partition by a shorter column"));
    }
    Ok(folder + "/")
}
