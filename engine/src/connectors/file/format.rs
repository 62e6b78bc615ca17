//! Which format a file has, and the options that say how its text is written.

use encoding_rs::Encoding;

use crate::connectors::text::{Mark, Settings, Syntax, TimeFormat};
use crate::connectors::{OpenFile, Options};
use crate::error::{Error, Result};

pub const OPTIONS: [&str; 9] =
    ["format", "null", "timestamp_format", "decimal", "encoding", "delimiter", "quote", "header", "skip"];
const TEXT_OPTIONS: &[&str] = OPTIONS.split_at(1).1;
const CSV_OPTIONS: &[&str] = OPTIONS.split_at(5).1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Parquet,
    /// Without a syntax, the text itself shows it.
    Text(Option<Syntax>),
}

const CSV: Format = Format::Text(Some(Syntax::Csv));
const JSON: Format = Format::Text(Some(Syntax::Json));

/// What the options say of the format.
#[derive(Debug, Clone)]
pub struct Formats {
    pub given: Option<Format>,
    pub settings: Settings,
    pub encoding: Option<&'static Encoding>,
}

impl Formats {
    pub fn new(options: &Options) -> Result<Self> {
        let given = options.choice("format", &[("parquet", Format::Parquet), ("csv", CSV), ("json", JSON)])?;
        if let Some(format) = given.or_else(|| Format::by_name(options.written("path")?)) {
            format.check(options)?;
        }
        let character = |text: &str| match text.as_bytes() {
            b"\\t" | b"tab" => Some(b'\t'),
            &[byte] if !b"\r\n".contains(&byte) => Some(byte),
            _ => None,
        };
        let quote = |text: &str| if text.is_empty() { Some(None) } else { character(text).map(Some) };
        let encodings = "the name of an encoding, such as 'utf-8', 'utf-16le' or 'windows-1252'";
        let encoding = options.parsed("encoding", encodings, |name| {
            Encoding::for_label_no_replacement(name.replace("latin-", "latin").as_bytes())
        })?;
        let time_formats = "a pattern such as '%d/%m/%Y %H:%M', or 'epoch', 'epoch_ms', 'epoch_us' or 'epoch_ns'";
        let settings = Settings {
            delimiter: options.parsed("delimiter", "one ASCII character, or '\\t'", character)?,
            quote: options.parsed("quote", "one ASCII character, or '' for none", quote)?,
            header: options.boolean("header")?,
            skip: options.parsed("skip", "a number of lines", |text| text.parse().ok())?,
            null: options.text("null")?,
            time_format: options.parsed("timestamp_format", time_formats, TimeFormat::new)?,
            decimal: options.choice("decimal", &[(".", Mark::Point), (",", Mark::Comma)])?,
            only_utf8: encoding.is_some(),
        };
        if settings.delimiter.is_some() && settings.delimiter == settings.quote.unwrap_or(Some(b'"')) {
            return Err(Error::sql("the delimiter cannot also be the quote").at(options.span("delimiter")));
        }
        Ok(Self { given, settings, encoding })
    }

    /// The format that is given, or else that the name says, or else that the first bytes show.
    pub fn of(&self, name: &str, file: &OpenFile) -> Result<Format> {
        if let Some(format) = self.given.or_else(|| Format::by_name(name)) {
            return Ok(format);
        }
        let is_parquet = b"PAR1".starts_with(&file.read_range(0..file.size().min(4))?);
        Ok(if is_parquet { Format::Parquet } else { Format::Text(None) })
    }

    /// Whether a file that merely lies in the folder is meant to be read.
    pub fn belongs(&self, name: &str) -> bool {
        let is_note = name.rsplit('/').next().is_some_and(|name| name.to_lowercase().starts_with("readme"));
        let is_plain = |extension: &str| {
            ["", "txt", "log", "dat"].contains(&extension) || extension.bytes().any(|byte| byte.is_ascii_digit())
        };
        !is_note
            && match (self.given, Format::by_name(name)) {
                (Some(given), Some(named)) => given == named,
                (None, None) => is_plain(&extension(name)),
                _ => true,
            }
    }
}

/// In lower case, and beneath that of a compression.
fn extension(name: &str) -> String {
    let name = name.rsplit('/').next().unwrap_or_default().to_lowercase();
    let mut extensions = name.split('.').skip(1).filter(|part| !["gz", "gzip", "zst", "zstd"].contains(part));
    extensions.by_ref().last().unwrap_or_default().to_string()
}

impl Format {
    fn by_name(name: &str) -> Option<Self> {
        match extension(name).as_str() {
            "parquet" | "parq" | "pq" => Some(Self::Parquet),
            "csv" | "tsv" | "psv" | "tab" => Some(CSV),
            "json" | "jsonl" | "ndjson" => Some(JSON),
            _ => None,
        }
    }

    /// Refuses the options that this format would ignore.
    pub fn check(self, options: &Options) -> Result<()> {
        match self {
            Self::Parquet => options.forbid(TEXT_OPTIONS, "to Parquet"),
            JSON => options.forbid(CSV_OPTIONS, "to JSON"),
            Self::Text(_) => Ok(()),
        }
    }
}
