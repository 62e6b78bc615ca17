//! Turns the changes between two snapshots into messages: values for the rows added, tombstones for the keys gone.

use std::sync::Arc;

use arrow::array::{Array, ArrayBuilder, ArrayRef, AsArray, BinaryBuilder, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use foldhash::{HashMap, HashSet};
use tailrace_sql::Span;

use crate::connectors::Options;
use crate::connectors::sinks::files::text::{Csv, Json};
use crate::delta::Delta;
use crate::error::{Error, Result};

/// About how much is sent before its receipt is noted, and so the most that a crash repeats.
const PARCEL_BYTES: usize = 4 << 20;
/// A message without a key could not be withdrawn.
const NULL_KEY: &[u8] = b"\\N";

enum Format {
    Json(Json),
    Csv(Csv),
}

enum Key {
    /// The value of one column, as text.
    Plain(usize),
    Object(Vec<usize>, Format),
}

pub struct Encoder {
    key: Option<Key>,
    value: Format,
}

/// Some bytes for each row.
#[derive(Default)]
struct Lines {
    bytes: Vec<u8>,
    /// Where each line ends, before one byte that is not part of it.
    ends: Vec<usize>,
}

impl Lines {
    fn get(&self, row: usize) -> &[u8] {
        &self.bytes[row.checked_sub(1).map_or(0, |before| self.ends[before] + 1)..self.ends[row]]
    }

    fn push(&mut self, line: &[u8]) {
        self.bytes.extend_from_slice(line);
        self.ends.push(self.bytes.len());
        self.bytes.push(b'\n');
    }
}

impl Format {
    fn write(&self, batch: &RecordBatch, lines: &mut Lines) -> Result<()> {
        let start = lines.bytes.len();
        match self {
            Self::Json(json) => {
                json.write(batch, &mut lines.bytes)?;
                lines.ends.extend(memchr::memchr_iter(b'\n', &lines.bytes[start..]).map(|at| start + at));
            }
            Self::Csv(csv) => {
                csv.write(batch, &mut lines.bytes)?;
                let mut is_quoted = false;
                for at in memchr::memchr2_iter(b'"', b'\n', &lines.bytes[start..]).map(|at| start + at) {
                    is_quoted ^= lines.bytes[at] == b'"';
                    lines.ends.extend((lines.bytes[at] == b'\n' && !is_quoted).then_some(at));
                }
            }
        }
        Ok(())
    }
}

impl Key {
    fn new(options: &Options, schema: &Schema) -> Result<Option<Self>> {
        let columns = options.key_columns(schema)?;
        Ok(match columns[..] {
            [] => None,
            [only] if !schema.field(only).data_type().is_nested() => Some(Self::Plain(only)),
            _ => {
                // With `timestamp_format`, two keys might read the same.
                let json = Json::new(&Options::default(), &schema.project(&columns)?)?;
                Some(Self::Object(columns, Format::Json(json)))
            }
        })
    }

    fn write(&self, batch: &RecordBatch, lines: &mut Lines) -> Result<()> {
        let column = match self {
            Self::Object(columns, format) => return format.write(&batch.project(columns)?, lines),
            Self::Plain(column) => batch.column(*column),
        };
        if column.data_type().is_string() || column.data_type().is_binary() {
            let bytes = cast(column, &DataType::LargeBinary)?;
            bytes.as_binary::<i64>().iter().for_each(|key| lines.push(key.unwrap_or(NULL_KEY)));
            return Ok(());
        }
        let options = FormatOptions::new().with_display_error(false);
        let (formatter, nulls, mut text) =
            (ArrayFormatter::try_new(column, &options)?, column.logical_nulls(), String::new());
        for row in 0..column.len() {
            text.clear();
            formatter.value(row).write(&mut text)?;
            lines.push(if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) { NULL_KEY } else { text.as_bytes() });
        }
        Ok(())
    }
}

impl Encoder {
    pub fn new(options: &Options, schema: &Schema) -> Result<Self> {
        let value = if options.choice("format", &[("json", false), ("csv", true)])? == Some(true) {
            Format::Csv(Csv::new(&options.clone().with("header", "false", Span::empty()), schema, b',')?)
        } else {
            options.forbid(&["delimiter", "null"], "to JSON")?;
            Format::Json(Json::new(options, schema)?)
        };
        Ok(Self { key: Key::new(options, schema)?, value })
    }

    /// Gives `store` the messages for `changes`, whose weights are 1 or -1, in parcels of `key` and `value`.
    pub fn encode(&self, changes: Vec<Delta>, store: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let withdraws = changes.iter().flat_map(|delta| &delta.weights).flatten().any(|&weight| weight < 0);
        if withdraws && self.key.is_none() {
            return Err(Error::internal("a row cannot be withdrawn without a key"));
        }
        let mut packer = Packer { keys: BinaryBuilder::new(), values: BinaryBuilder::new(), bytes: 0, store };
        let (mut keys, mut values, mut weights) = (Lines::default(), Lines::default(), Vec::new());
        for delta in changes {
            self.key.iter().try_for_each(|key| key.write(&delta.batch, &mut keys))?;
            self.value.write(&delta.batch, &mut values)?;
            if withdraws {
                weights.extend((0..delta.len()).map(|row| delta.weight(row)));
            } else {
                let (keys, values) = (std::mem::take(&mut keys), std::mem::take(&mut values));
                let key = |row| self.key.as_ref().map(|_| keys.get(row));
                (0..delta.len()).try_for_each(|row| packer.add(key(row), Some(values.get(row))))?;
            }
        }
        let rows = || weights.iter().enumerate().map(|(row, &weight)| ((keys.get(row), values.get(row)), weight));
        let (mut sums, mut written) = (HashMap::<_, i64>::default(), HashSet::default());
        rows().for_each(|(row, weight)| *sums.entry(row).or_default() += weight);
        for ((key, value), _) in rows().filter(|(_, weight)| *weight > 0) {
            if let Some(sum) = sums.get_mut(&(key, value)).filter(|sum| **sum > 0) {
                *sum -= 1;
                written.insert(key);
                packer.add(Some(key), Some(value))?;
            }
        }
        // A key whose row was replaced has had its message.
        for ((key, _), _) in rows().filter(|(row, _)| sums[row] < 0) {
            if written.insert(key) {
                packer.add(Some(key), None)?;
            }
        }
        packer.flush()
    }
}

struct Packer<Store> {
    keys: BinaryBuilder,
    values: BinaryBuilder,
    bytes: usize,
    store: Store,
}

impl<Store: FnMut(RecordBatch) -> Result<()>> Packer<Store> {
    fn add(&mut self, key: Option<&[u8]>, value: Option<&[u8]>) -> Result<()> {
        self.keys.append_option(key);
        self.values.append_option(value);
        // The client needs room for each message besides its bytes.
        self.bytes += 32 + key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len);
        if self.bytes >= PARCEL_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.keys.is_empty() {
            return Ok(());
        }
        self.bytes = 0;
        let (keys, values): (ArrayRef, ArrayRef) = (Arc::new(self.keys.finish()), Arc::new(self.values.finish()));
        (self.store)(RecordBatch::try_from_iter([("key", keys), ("value", values)])?)
    }
}
