//! A body of JSON or CSV, read as a file source would read it, except that no bad row or unknown column is passed over.

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::kernels::zip::zip;
use foldhash::HashMap;
use tailrace_sql::Span;

use super::{Format, Upload, check_cells, unknown_column};
use crate::connectors::Formats;
use crate::connectors::text::{
    Layout, Parser, Record, Settings, Spelling, Syntax, Target, decoded, each_key, is_readable, match_names,
};
use crate::database::serving::Writable;
use crate::delta::batch_of;
use crate::error::{Error, Result};

/// How much of a body shows the way it spells numbers and dates.
const SAMPLE_BYTES: usize = 16 << 10;

/// Where each row is in the body.
pub struct Places<'a> {
    body: &'a [u8],
    /// Where the first record is, from which `records` count.
    start: usize,
    records: Vec<Record>,
}

impl Places<'_> {
    fn text(&self, row: usize) -> &[u8] {
        &self.body[self.start..][self.records[row].start as usize..self.records[row].end as usize]
    }

    /// Says in an error which row it is about.
    pub fn place(&self, error: Error, row: usize) -> Error {
        let before = &self.body[..self.start + self.records[row].start as usize];
        let line = memchr::memchr_iter(b'\n', before).count() as u64 + 1;
        let characters = |text: &[u8]| decoded(text).lines().next().map_or(0, |line| line.chars().count() as u64);
        let column = characters(&before[memchr::memrchr(b'\n', before).map_or(0, |at| at + 1)..]) + 1;
        let span = Span::new((line, column).into(), (line, column + characters(self.text(row))).into());
        error.unplaced().context(format!("line {line} (row {})", row + 1)).at(span).located("")
    }
}

/// The stored columns.
pub fn read<'a>(
    body: &'a [u8],
    format: Format,
    upload: &Upload,
    writable: &Writable,
) -> Result<(RecordBatch, Places<'a>)> {
    let (syntax, settings) = settings(format, upload)?;
    if u32::try_from(body.len()).is_err() {
        return Err(Error::data("a body of text must be smaller than 4 GB"));
    }
    let most_rows = memchr::memchr_iter(if syntax == Syntax::Json { b'{' } else { b'\n' }, body).count();
    check_cells(most_rows, writable, body.len())?;
    let parser = parser(body, syntax, &settings, writable)?;
    let (start, fields) = (parser.layout.start, writable.layout.stored.fields());
    let parsed = parser.parse(&body[start..], false);
    let places = Places { body, start, records: parsed.records };
    if let Some((column, flaw)) = parsed.flaws.into_iter().min_by_key(|(_, flaw)| flaw.row) {
        let error = Error::from(flaw.problem);
        let error = column.iter().fold(error, |error, &at| error.context(format!("column {}", fields[at].name())));
        return Err(places.place(error, flaw.row));
    }
    if parser.layout.is_left_open(body) {
        return Err(Error::data("the body ends in the middle of its JSON array"));
    }
    let rows = places.records.len();
    let given = match syntax {
        Syntax::Json => given_keys(&places, writable, upload.ignores_unknown)?,
        Syntax::Csv => check_header(&parser.names, writable, upload.ignores_unknown).map(|()| Vec::new())?,
    };
    let column = |(index, column): (usize, Option<ArrayRef>)| match (column, given.get(index)) {
        (None, _) => writable.default_of(index, rows),
        (Some(column), Some(Some(is_given))) if column.null_count() > 0 => {
            Ok(zip(&BooleanArray::from(is_given.clone()), &column, &writable.default_of(index, rows)?)?)
        }
        (Some(column), _) => Ok(column),
    };
    let columns = parsed.columns.into_iter().enumerate().map(column).collect::<Result<_>>()?;
    Ok((batch_of(&writable.layout.stored, columns, rows)?, places))
}

/// A batch must read the same whatever rows it happens to hold, so its layout is never guessed.
fn settings(format: Format, upload: &Upload) -> Result<(Syntax, Settings)> {
    let name = if format == Format::Json { "json" } else { "csv" };
    let given = Formats::new(&upload.options.clone().with("format", name, Span::empty()))?.settings;
    let given = Settings { only_utf8: true, ..given };
    let Format::Csv(delimiter) = format else { return Ok((Syntax::Json, given)) };
    let settings = Settings {
        delimiter: given.delimiter.or(Some(delimiter)),
        quote: given.quote.or(Some(Some(b'"'))),
        header: given.header.or(Some(true)),
        skip: given.skip.or(Some(0)),
        ..given
    };
    Ok((Syntax::Csv, settings))
}

fn parser(body: &[u8], syntax: Syntax, settings: &Settings, writable: &Writable) -> Result<Parser> {
    let fields = writable.layout.stored.fields();
    if let Some(field) = fields.iter().find(|field| !is_readable(field.data_type())) {
        let message = format!("the column {} cannot be read from text as {}", field.name(), field.data_type());
        return Err(Error::sql(message).with_hint("send Arrow"));
    }
    let names: Vec<&str> = fields.iter().map(|field| field.name().as_str()).collect();
    let layout = Layout::sniff(body, Some(syntax), settings, &names)?;
    let head = &body[layout.start..body.len().min(layout.start + SAMPLE_BYTES)];
    let sample = if head.len() < SAMPLE_BYTES { head } else { &head[..layout.whole_records(head)] };
    let target = |field| Target { field, is_read: true, spelling: Spelling::default() };
    Ok(Parser::new(layout, sample, settings, &fields.iter().cloned().map(target).collect::<Vec<_>>())?)
}

fn check_header(names: &[String], writable: &Writable, ignores_unknown: bool) -> Result<()> {
    let wanted: Vec<_> = writable.layout.stored.fields().iter().map(|field| field.name()).collect();
    let matched = match_names(&wanted, names);
    let Some(spare) = (0..names.len()).find(|&at| !matched.contains(&Some(at))) else { return Ok(()) };
    if matched.iter().all(Option::is_none) {
        return Err(Error::data("line 1 names none of the columns")
            .with_hint("begin with a header, or give every column in order with ?header=false"));
    }
    let twice = || Error::data(format!("column {} is given twice", names[spare]));
    if ignores_unknown {
        Ok(())
    } else {
        Err(unknown_column(writable, &names[spare]).unwrap_or_else(twice).context("line 1"))
    }
}

/// For each column that has a default, which objects have its key: to the parser, a missing key is a null.
fn given_keys(places: &Places<'_>, writable: &Writable, ignores_unknown: bool) -> Result<Vec<Option<Vec<bool>>>> {
    let rows = places.records.len();
    let mut given: Vec<_> = writable.defaults.iter().map(|own| own.as_ref().map(|_| vec![false; rows])).collect();
    let mut columns: HashMap<Vec<u8>, Option<usize>> = HashMap::default();
    for row in 0..rows {
        let mut unknown = None;
        each_key(places.text(row), |key| {
            let column = columns
                .get(key)
                .copied()
                .unwrap_or_else(|| *columns.entry(key.to_vec()).or_insert(writable.position(&decoded(key)).ok()));
            match column {
                Some(column) => given[column].iter_mut().for_each(|given| given[row] = true),
                None if ignores_unknown || unknown.is_some() => {}
                None => unknown = unknown_column(writable, &decoded(key)),
            }
        });
        if let Some(error) = unknown {
            return Err(places.place(error, row));
        }
    }
    Ok(given)
}
