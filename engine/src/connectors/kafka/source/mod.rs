//! A topic as a source: its options and its columns.

mod decode;
mod group;
mod reader;
mod scout;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};

use self::decode::Decoder;
use self::reader::TopicReader;
use self::scout::{Errand, Scout};
use super::client::Fetched;
use super::connection::{self, Connection};
use crate::connectors::declare::COMMON;
use crate::connectors::file::format::{Format, Formats};
use crate::connectors::file::infer::{Found, combine};
use crate::connectors::file::plan::Columns;
use crate::connectors::text::{Layout, Survey, Syntax, is_readable};
use crate::connectors::{Options, ReadRequest, Reader, Resolver, Source};
use crate::error::{Error, Result};
use crate::time::{Time, Unit};

const OPTIONS: [&str; 9] =
    ["group", "tombstones", "format", "null", "timestamp_format", "decimal", "delimiter", "quote", "header"];
/// About how much of the topic's beginning the columns are inferred from.
const INFERRED_BYTES: usize = 8 << 20;
/// How long that waits for the brokers at most, and takes in all. Snapshots wait meanwhile.
const INFERENCE_TIMES: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(15)];

/// A column that tells of the message itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Envelope {
    Key,
    Partition,
    Offset,
    Timestamp,
}

impl Envelope {
    const ALL: [Self; 4] = [Self::Key, Self::Partition, Self::Offset, Self::Timestamp];

    fn of(column: &Field) -> Option<Self> {
        Self::ALL.into_iter().find(|part| part.field().name().eq_ignore_ascii_case(column.name()))
    }

    /// As it is where it is hidden. Declaring it shows it.
    fn field(self) -> Field {
        match self {
            Self::Key => Field::new("_key", DataType::Utf8View, true),
            Self::Partition => Field::new("_partition", DataType::Int32, true),
            Self::Offset => Field::new("_offset", DataType::Int64, true),
            Self::Timestamp => Field::new("_timestamp", DataType::Timestamp(TimeUnit::Millisecond, None), true),
        }
    }

    /// Where `declared` cannot hold it, the types that can.
    fn misfit(self, declared: &DataType) -> Option<&'static str> {
        use DataType::{Int32, Int64, Timestamp};
        match self {
            Self::Key => (!declared.is_string() && !declared.is_binary()).then_some("TEXT or BYTEA"),
            Self::Partition => (!matches!(declared, Int32 | Int64)).then_some("INTEGER or BIGINT"),
            Self::Offset => (*declared != Int64).then_some("BIGINT"),
            Self::Timestamp => {
                (!matches!(declared, Timestamp(unit, _) if *unit != TimeUnit::Second)).then_some("TIMESTAMP")
            }
        }
    }
}

/// The first timestamp of a message that is not before `time`.
fn timestamp_from(time: Time) -> i64 {
    Unit::of(Envelope::Timestamp.field().data_type()).ceil(time)
}

#[derive(Debug)]
pub struct Topic {
    connection: Connection,
    columns: Columns,
    syntax: Syntax,
    keeps_tombstones: bool,
}

impl Topic {
    pub fn declare(
        options: &Options,
        columns: Option<SchemaRef>,
        skips_bad_rows: bool,
        resolver: &Resolver,
    ) -> Result<Self> {
        options.allow("a Kafka source", &[&connection::OPTIONS[..], &OPTIONS, &COMMON].concat())?;
        let connection = Connection::new(options, resolver)?;
        let syntax = options.choice("format", &[("json", Syntax::Json), ("csv", Syntax::Csv)])?.unwrap_or(Syntax::Json);
        Format::Text(Some(syntax)).check(options)?;
        let formats = Formats::new(options)?;
        let keeps_tombstones = options.choice("tombstones", &[("skip", false), ("keep", true)])?.unwrap_or(false);
        let stored = match columns {
            Some(columns) => columns,
            None => infer(&connection, syntax, &formats).map_err(|error| error.at(options.span("topic")))?,
        };
        let mut columns = Columns::new(&stored, formats, skips_bad_rows, false);
        let mut fields = columns.schema.fields().to_vec();
        for field in &fields {
            let wanted = match Envelope::of(field) {
                Some(part) => part.misfit(field.data_type()),
                None => (!is_readable(field.data_type())).then_some("TEXT"),
            };
            if let Some(wanted) = wanted {
                let message = format!("the column {} cannot be read from Kafka as {}", field.name(), field.data_type());
                return Err(Error::sql(message).with_hint(format!("declare it as {wanted}")));
            }
        }
        let is_hidden = |part: &Envelope| stored.fields().iter().all(|field| Envelope::of(field) != Some(*part));
        fields.extend(Envelope::ALL.into_iter().filter(is_hidden).map(|part| Arc::new(part.field())));
        columns.schema = Arc::new(Schema::new_with_metadata(fields, stored.metadata().clone()));
        Ok(Self { connection, columns, syntax, keeps_tombstones })
    }
}

impl Source for Topic {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn hidden_columns(&self) -> usize {
        self.columns.schema.fields().len() - self.columns.stored
    }

    fn is_partitioned(&self) -> bool {
        true
    }

    fn is_on_server(&self) -> bool {
        true
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        let decoder = Decoder::new(self, &request.columns)?;
        Ok(Box::new(TopicReader::open(self, decoder, request)?))
    }
}

/// The columns that the first messages of each partition show.
fn infer(connection: &Connection, syntax: Syntax, formats: &Formats) -> Result<SchemaRef> {
    if syntax == Syntax::Csv {
        return Err(Error::sql("messages of CSV do not name their columns").with_hint("declare the columns, in order"));
    }
    let layout = Layout::of_messages(syntax, &formats.settings, Vec::new());
    let (mut connection, began) = (connection.clone(), Instant::now());
    connection.outage_timeout = Some(connection.outage_timeout.unwrap_or(Duration::MAX).min(INFERENCE_TIMES[0]));
    let scout = Scout::start(&connection, Errand { buffer_bytes: INFERRED_BYTES, ..Errand::default() })?;
    // Of each partition: its sample, and the offset after that.
    let mut samples: Vec<(Vec<u8>, i64)> = Vec::new();
    loop {
        let (report, mut is_complete, mut may_have_more) = (scout.report()?, false, false);
        if let Some(report) = report {
            samples.extend(report.starts[samples.len()..].iter().map(|&start| (Vec::new(), start)));
            is_complete = true;
            for (partition, (block, next)) in samples.iter_mut().enumerate() {
                if *next >= report.ends[partition] || block.len() >= INFERRED_BYTES / report.ends.len() {
                    continue;
                }
                is_complete = false;
                may_have_more |= report.fetcher.take(partition, |fetched| match fetched {
                    Fetched::Message(message) => {
                        *next = message.offset + 1;
                        let _ = layout.append_message(message.value.unwrap_or_default(), block);
                    }
                    Fetched::End(end) => *next = end,
                    // Reading will tell of it.
                    Fetched::Gone | Fetched::Failed(_) => *next = i64::MAX,
                });
            }
        }
        if is_complete {
            break;
        } else if began.elapsed() >= INFERENCE_TIMES[1] {
            let error = Error::io(format!("the first messages of topic {} did not come", connection.written_topic()));
            return Err(error.with_hint("declare the columns"));
        } else if !may_have_more {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    let mut survey = Survey::default();
    samples.iter().for_each(|(block, _)| survey.merge(Survey::of(&layout, block, false, &formats.settings)));
    let name = format!("topic {}", connection.written_topic());
    let found = combine(&name, vec![Found::of(&survey, &layout, formats)], &Fields::empty())?;
    let fields: Fields = found.fields().iter().filter(|field| Envelope::of(field).is_none()).cloned().collect();
    Ok(Arc::new(Schema::new_with_metadata(fields, found.metadata().clone())))
}
