//! CSV and JSON as people save them. Works on bytes in memory and uses nothing else of the engine, so it can be fuzzed
//! alone.
//!
//! A [`Layout`] is sniffed from the head of a file. It cuts the file into blocks of whole records and splits a block
//! into cells. A [`Survey`] guesses types and spellings from cells, and a [`Parser`] turns them into Arrow columns.

mod cells;
mod convert;
mod csv;
#[cfg(any(test, fuzzing))]
mod exercise;
mod guess;
mod json;
mod layout;
mod marks;
#[cfg(feature = "kafka")]
mod messages;
mod moment;
mod nested;
mod number;
mod parser;
mod sniff;
mod survey;

pub use cells::{Flaw, decoded, matches};
pub use convert::{Refusal, Spelling, is_readable, read_words};
#[cfg(any(test, fuzzing))]
pub use exercise::exercise;
pub use guess::word_type;
pub use layout::{Layout, Syntax};
pub use moment::{Order, TimeFormat, has_offset, parse_instant};
pub use number::Mark;
pub use parser::{Parser, Target};
pub use survey::Survey;
#[cfg(feature = "server")]
pub use {cells::Record, json::each_key};

/// The longest record.
pub const MAX_RECORD_BYTES: usize = 64 << 20;
/// The most columns in a file.
pub const MAX_COLUMNS: usize = 10_000;
/// How deep JSON may nest.
pub const MAX_DEPTH: usize = 512;

/// What the user has said about the text. The rest is detected.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub delimiter: Option<u8>,
    /// `Some(None)`: nothing quotes.
    pub quote: Option<Option<u8>>,
    pub header: Option<bool>,
    /// Lines above the table.
    pub skip: Option<usize>,
    pub null: Option<String>,
    pub time_format: Option<TimeFormat>,
    pub decimal: Option<Mark>,
    /// Whether bytes that are not UTF-8 are bad, rather than Windows-1252.
    pub only_utf8: bool,
}

/// Why a file or a value cannot be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub reason: String,
    pub hint: Option<String>,
}

impl Problem {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), hint: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

/// A value for a message: quoted, short, and without control characters.
pub fn shown(value: &[u8]) -> String {
    let text = String::from_utf8_lossy(&value[..value.len().min(400)]);
    let visible = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    let start: String = text.chars().take(80).map(visible).collect();
    format!("'{start}{}'", if text.chars().count() > 80 { "..." } else { "" })
}

/// For each of `wanted`, its place among `present`: by the same spelling, or else by one that differs only in letter
/// case and that is not wanted itself.
pub fn match_names(wanted: &[impl AsRef<str>], present: &[impl AsRef<str>]) -> Vec<Option<usize>> {
    use std::collections::HashMap;
    let mut exact: HashMap<_, _> = present.iter().map(AsRef::as_ref).enumerate().rev().map(|(i, n)| (n, i)).collect();
    let mut places: Vec<_> = wanted.iter().map(|name| exact.remove(name.as_ref())).collect();
    let mut left: Vec<_> = exact.into_iter().collect();
    left.sort_by_key(|&(_, place)| std::cmp::Reverse(place));
    let mut folded: HashMap<_, _> = left.into_iter().map(|(name, place)| (name.to_lowercase(), place)).collect();
    for (place, name) in places.iter_mut().zip(wanted).filter(|(place, _)| place.is_none()) {
        *place = folded.remove(&name.as_ref().to_lowercase());
    }
    places
}
