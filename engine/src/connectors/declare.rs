//! From `WITH` options to a source.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use super::{BadRows, Options, Resolver, Source, SourcePolicy, Start, backfill, file, text};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// The options that every source takes.
pub const COMMON: [&str; 9] = [
    "connector",
    "on_error",
    "rejects",
    "max_jump",
    "idle_timeout",
    "start",
    "backfill",
    "cutover",
    "backfill_partitions",
];

/// Checks the options and declares their source.
///
/// `columns` are the stored columns. With them no input is touched, so a source can be declared again after its files
/// have gone. Without them they are inferred: the source's schema less its hidden columns, to be passed next time with
/// its metadata.
pub fn source(
    options: &Options,
    columns: Option<SchemaRef>,
    resolver: &Resolver,
    pool: &Pool,
) -> Result<(Arc<dyn Source>, SourcePolicy)> {
    let names = ["file", "stdin", "kafka", "postgres"];
    let connector = options.choice("connector", &names.map(|name| (name, name)))?;
    // A pipe has no size, so it cannot be read as a file.
    let is_piped = connector.is_none() && matches!(options.written("path"), Some("/dev/stdin" | "-"));
    let policy = policy(options)?;
    let skips = policy.bad_rows != BadRows::Fail;
    let live = |columns| -> Result<Arc<dyn Source>> {
        let (options, columns) = lines_as_csv(options, columns)?;
        let options = &options;
        Ok(match connector.unwrap_or("file") {
            "file" if is_piped => Arc::new(file::Stdin::declare(&options.without(&["path"]), columns, skips)?),
            "file" => Arc::new(file::Files::declare(options, columns, skips, resolver, pool)?),
            "stdin" => Arc::new(file::Stdin::declare(options, columns, skips)?),
            #[cfg(feature = "kafka")]
            "kafka" => Arc::new(super::kafka::Topic::declare(options, columns, skips, resolver)?),
            #[cfg(feature = "postgres")]
            "postgres" => Arc::new(super::postgres::PostgresTable::declare(options, columns)?),
            other => return Err(left_out(other, options)),
        })
    };
    Ok((backfill::declare(options, columns, &policy, (resolver, pool), live)?, policy))
}

/// `format = 'lines'` is CSV of one column, with no header, no quotes, and a delimiter that text does not hold.
fn lines_as_csv(options: &Options, columns: Option<SchemaRef>) -> Result<(Options, Option<SchemaRef>)> {
    if !options.written("format").is_some_and(|format| format.eq_ignore_ascii_case("lines")) {
        return Ok((options.clone(), columns));
    }
    options.forbid(&["delimiter", "quote", "header"], "to lines")?;
    let span = options.span("format");
    let columns = columns.unwrap_or_else(|| Arc::new(Schema::new(vec![Field::new("line", DataType::Utf8View, true)])));
    if columns.fields().len() > 1 {
        let hint = "declare the others as computed columns, such as level AS split_part(line, ' ', 3)";
        return Err(Error::sql("format = 'lines' gives one column").with_hint(hint).at(span));
    }
    let csv = [("format", "csv"), ("header", "false"), ("quote", ""), ("delimiter", "\x1f")];
    Ok((csv.iter().fold(options.clone(), |options, (key, text)| options.with(key, text, span)), Some(columns)))
}

/// The error for a connector whose cargo feature is off.
pub fn left_out(connector: &str, options: &Options) -> Error {
    Error::sql(format!("this build has no {connector} connector"))
        .with_hint(format!("build it with the {connector} feature"))
        .at(options.span("connector"))
}

/// The options that mean the same for every source.
pub fn policy(options: &Options) -> Result<SourcePolicy> {
    let rejects = options.written("rejects").map(String::from);
    let resolver = options.resolver().for_writing();
    if let Some(written) = rejects.as_ref().filter(|_| resolver.is_confined()) {
        let refusal = |error| resolver.redacted(written, error).at(options.span("rejects"));
        resolver.expand(written).and_then(|path| resolver.local_file(path)).map_err(refusal)?;
    }
    let bad_rows = match options.choice("on_error", &[("fail", false), ("skip", true)])? {
        Some(true) => BadRows::Skip { rejects },
        _ if rejects.is_none() => BadRows::Fail,
        _ => {
            let error = Error::sql("rejects keeps the rows that are skipped, but none are");
            return Err(error.with_hint("add on_error = 'skip'").at(options.span("rejects")));
        }
    };
    let start = options.parsed("start", "'earliest', 'latest' or a timestamp", |text| match &*text.to_lowercase() {
        "earliest" => Some(Start::Earliest),
        "latest" => Some(Start::Latest),
        _ => text::parse_instant(text).map(Start::At),
    })?;
    let (max_jump, idle_timeout) = (options.duration("max_jump")?, options.duration("idle_timeout")?);
    Ok(SourcePolicy { bad_rows, resolver, max_jump, idle_timeout, start: start.unwrap_or_default() })
}

impl From<text::Problem> for Error {
    fn from(problem: text::Problem) -> Self {
        problem.hint.into_iter().fold(Self::data(problem.reason), Self::with_hint)
    }
}
