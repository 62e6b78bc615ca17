//! Infers a source's columns from its files.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};

use super::blocks::{HEAD_BYTES, Text};
use super::format::{Format, Formats};
use super::listing::{File, Root};
use super::parquet::{self, Parquet};
use super::plan::spelling_entry;
use super::types;
use crate::connectors::Options;
use crate::connectors::text::{Layout, MAX_COLUMNS, Problem, Spelling, Survey, Syntax, match_names, word_type};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// Up to this much text is read whole, so that no type can widen later.
const WHOLE_BYTES: u64 = 32 << 20;
/// Of more, about this much is looked at.
const SAMPLED_BYTES: u64 = 8 << 20;
/// How many places of a large file are looked at after its head.
const PROBES: u64 = 16;
/// How many files are opened on this machine, and in an object store.
const MOST_FILES: [usize; 2] = [10_000, 200];

/// What one file shows.
#[derive(Default)]
pub struct Found {
    pub format: Option<Format>,
    fields: Fields,
    spellings: Vec<(String, Spelling)>,
    /// Columns that are text for a few values' sake, with one of them.
    strays: Vec<(String, String)>,
    /// Why nothing could be seen.
    problem: Option<Error>,
}

pub fn schema(root: &Root, formats: &Formats, options: &Options, pool: &Pool) -> Result<SchemaRef> {
    let mut files = root.list(formats)?;
    if files.is_empty() && !root.is_folder() {
        return Err(root.not_found());
    }
    files.retain(|file| file.entry.size > 0);
    let most = MOST_FILES[usize::from(!root.is_local())];
    let spread = |index: usize| files[index * (files.len() - 1) / (most - 1)].clone();
    let opened = if files.len() <= most { files.clone() } else { (0..most).map(spread).collect() };
    let total: u64 = opened.iter().map(|file| file.entry.size).sum();
    let count = opened.len().max(1) as u64;
    let (formats, workers) = (formats.clone(), pool.clone());
    let found = pool.map(opened.clone(), move |file| {
        // Compressed text counts as it is read, so its share is of the budget rather than its own size.
        let is_whole = total <= WHOLE_BYTES;
        let budget = if is_whole {
            (WHOLE_BYTES as f64 * file.entry.size as f64 / total as f64).ceil() as u64
        } else {
            SAMPLED_BYTES / count
        };
        examine(&file, &formats, budget, &workers).map_err(|error| file.blame(error))
    })?;
    if let Some(format) = found
        .iter()
        .find_map(|found| found.format)
        .filter(|&one| found.iter().all(|found| found.format.is_none_or(|other| other == one)))
    {
        format.check(options)?;
    }
    combine(&root.written, found, &folder_fields(&files))
}

fn examine(file: &File, formats: &Formats, budget: u64, pool: &Pool) -> Result<Found> {
    let opened = match file.entry.open() {
        Err(_) if file.entry.location.stat()?.is_none() => return Ok(Found::default()),
        opened => opened?,
    };
    let mut found = match formats.of(&file.name, &opened)? {
        Format::Parquet => match Parquet::open(opened.clone()) {
            // It may still be being written; reading will tell.
            Err(error) if !parquet::is_complete(&opened)? => Found { problem: Some(error), ..Found::default() },
            parquet => Found { format: Some(Format::Parquet), fields: parquet?.fields()?, ..Found::default() },
        },
        Format::Text(syntax) => survey(Text::of_file(&opened, formats)?, syntax, formats, budget, pool)?,
    };
    found.problem = found.problem.map(|error| file.blame(error));
    Ok(found)
}

/// Looks at about `budget` bytes of a text, or at what it has for now.
pub fn survey(mut text: Text, syntax: Option<Syntax>, formats: &Formats, budget: u64, pool: &Pool) -> Result<Found> {
    let layout = text.sniff(syntax, formats, &[], true)?;
    text.advance(&layout, Default::default())?;
    let probed = text.plain().filter(|file| file.size() > budget.max(HEAD_BYTES as u64)).cloned();
    let head_budget = if probed.is_some() { budget / 2 } else { budget };
    let shared = Arc::new((layout, formats.settings.clone()));
    let mut survey = Survey::of(&shared.0, &[], false, &formats.settings);
    let mut look = |blocks: Vec<(Vec<u8>, bool)>| {
        let shared = shared.clone();
        let parts =
            pool.map(blocks, move |(bytes, ends_file)| Ok(Survey::of(&shared.0, &bytes, ends_file, &shared.1)))?;
        parts.into_iter().for_each(|part| survey.merge(part));
        Ok::<_, Error>(())
    };
    let (layout, mut blocks): (&Layout, _) = (&shared.0, vec![]);
    while let Some(block) = text.block(layout, HEAD_BYTES)? {
        blocks.push((block.bytes, block.ends_file));
        if blocks.len() == 8 * pool.threads() {
            look(std::mem::take(&mut blocks))?;
        }
        if block.end.offset >= head_budget && !text.has_ended {
            break;
        }
    }
    if let Some(file) = probed.filter(|_| !text.has_ended) {
        let probes = (budget / 2 / HEAD_BYTES as u64).clamp(1, PROBES);
        for probe in 1..=probes {
            let end = file.size() - (file.size() - text.cursor.offset) / probes * (probes - probe);
            let bytes = file.read_range(end.saturating_sub(HEAD_BYTES as u64).max(text.cursor.offset)..end)?;
            blocks.extend(layout.records_within(&bytes).map(|records| (records.to_vec(), probe == probes)));
        }
    }
    look(blocks)?;
    if text.has_ended && !text.is_cut_short {
        survey.merge_last(Survey::of(layout, &text.rest, true, &formats.settings));
    }
    Ok(Found::of(&survey, layout, formats))
}

impl Found {
    pub fn of(survey: &Survey, layout: &Layout, formats: &Formats) -> Self {
        let mut found = Self { format: Some(Format::Text(Some(layout.syntax()))), ..Self::default() };
        found.problem = survey.flaw.clone().map(Problem::into);
        let mut fields = vec![];
        for finding in survey.findings(&formats.settings) {
            let (name, data_type) = (finding.name.to_string(), finding.data_type());
            let spelling = match &data_type {
                DataType::Utf8View => Spelling::default(),
                data_type if data_type.is_temporal() => Spelling { mark: None, ..finding.spelling },
                _ => Spelling { order: None, ..finding.spelling },
            };
            found.spellings.push((name.to_lowercase(), spelling));
            found.strays.extend(finding.stray_text().map(|value| (name.clone(), value)));
            fields.push(Field::new(name, data_type, true));
        }
        Self { fields: fields.into(), ..found }
    }
}

/// The columns that `column=value` folders give.
fn folder_fields(files: &[Arc<File>]) -> Fields {
    let field = |(name, value): (String, Option<String>)| {
        let data_type = value.map_or(DataType::Null, |value| word_type(&value));
        Fields::from(vec![Field::new(name, data_type, true)])
    };
    let fields = files.iter().flat_map(|file| file.folder_values()).map(field);
    fields.fold(Fields::empty(), |known, more| types::merge(&known, &more))
}

/// The columns that hold what all the files have.
pub fn combine(name: &str, found: Vec<Found>, folders: &Fields) -> Result<SchemaRef> {
    let inside = found.iter().fold(Fields::empty(), |known, found| types::merge(&known, &found.fields));
    if inside.is_empty() {
        let nothing =
            || Error::data(format!("{name} holds no data to infer the columns from")).with_hint("declare the columns");
        return Err(found.into_iter().find_map(|found| found.problem).unwrap_or_else(nothing));
    } else if inside.len() > MAX_COLUMNS {
        let error = Error::limit(format!("{name} has more than the limit of {MAX_COLUMNS} columns"));
        return Err(error.with_hint("declare the columns that are needed"));
    }
    // A column that is also inside the files keeps the type that it has there.
    let names = |fields: &Fields| fields.iter().map(|field| field.name().clone()).collect::<Vec<_>>();
    let added = folders.iter().zip(match_names(&names(folders), &names(&inside))).filter(|(_, place)| place.is_none());
    let fields = inside.iter().chain(added.map(|(field, _)| field));
    let fields: Fields =
        fields.map(|field| Field::new(field.name(), types::settled(field.data_type()), true)).collect();

    let mut agreed = HashMap::new();
    for (column, spelling) in
        found.iter().flat_map(|found| &found.spellings).filter(|(_, known)| *known != Spelling::default())
    {
        agreed.entry(column).or_insert(Some(*spelling)).take_if(|known| known != spelling);
    }
    let spelling = |field: &Arc<Field>| spelling_entry(field.name(), (*agreed.get(&field.name().to_lowercase())?)?);
    let metadata = fields.iter().filter_map(spelling).collect();
    let strays: HashMap<_, _> =
        found.iter().flat_map(|found| &found.strays).map(|(column, value)| (column, value)).collect();
    for (column, value) in fields.iter().filter_map(|field| strays.get_key_value(field.name())) {
        let column = column.escape_debug();
        tracing::warn!(
            "{name}: the column {column} is read as text because of {value}; to treat such values as bad rows, declare its type"
        );
    }
    Ok(Arc::new(Schema::new_with_metadata(fields, metadata)))
}
