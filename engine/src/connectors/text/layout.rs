//! How the records of one file are laid out.

use super::cells::count;
use super::csv::Csv;
use super::json::{self, Framing};
use super::{Problem, Settings, sniff};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Csv,
    Json,
}

#[derive(Debug, Clone)]
pub(super) enum Shape {
    Csv(Csv),
    Json(Framing),
}

#[derive(Debug, Clone)]
pub struct Layout {
    pub(super) shape: Shape,
    /// Where the first record is, after any byte-order mark, title and header.
    pub start: usize,
    /// Whether the head shows the file to be UTF-8, so that other bytes further on are damage.
    pub(super) is_utf8: bool,
}

impl Layout {
    /// Looks at the head of a file, which for CSV should end at a line end. Without a `syntax` that is detected too.
    pub fn sniff(head: &[u8], syntax: Option<Syntax>, settings: &Settings, declared: &[&str]) -> Result<Self, Problem> {
        let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head);
        let mark = head.len() - text.len();
        let is_utf8 = check_encoding(text, settings)? || mark > 0;
        let (shape, start) = match syntax.unwrap_or_else(|| Syntax::of(text)) {
            Syntax::Json => (Shape::Json(Framing::sniff(text)), 0),
            Syntax::Csv => sniff::sniff(text, settings, declared).map(|(csv, start)| (Shape::Csv(csv), start))?,
        };
        Ok(Self { shape, start: mark + start, is_utf8 })
    }

    pub fn syntax(&self) -> Syntax {
        if matches!(self.shape, Shape::Csv(_)) { Syntax::Csv } else { Syntax::Json }
    }

    /// Whether it is CSV in which no row was found.
    pub fn is_empty(&self) -> bool {
        matches!(&self.shape, Shape::Csv(csv) if csv.names.is_empty())
    }

    /// The length of the whole records at the start of `bytes`, which start at a record.
    pub fn whole_records(&self, bytes: &[u8]) -> usize {
        match &self.shape {
            Shape::Csv(csv) => csv.dialect.whole_records(bytes),
            Shape::Json(framing) => framing.whole_records(bytes),
        }
    }

    /// How many lines end in `bytes`.
    pub fn lines(&self, bytes: &[u8]) -> u64 {
        let newline = match &self.shape {
            Shape::Csv(csv) => csv.dialect.newline,
            Shape::Json(framing) => framing.newline(),
        };
        count(newline, bytes) as u64
    }

    /// Whether what follows the last whole record of a file holds no data.
    pub fn is_filler(&self, rest: &[u8]) -> bool {
        match &self.shape {
            Shape::Csv(_) => rest.trim_ascii().is_empty(),
            Shape::Json(framing) => framing.skip_between(rest, 0) == rest.len(),
        }
    }

    /// Whether a file that ends with `rest` leaves its JSON array open.
    pub fn is_left_open(&self, rest: &[u8]) -> bool {
        matches!(self.shape, Shape::Json(Framing::Array)) && !rest.trim_ascii_end().ends_with(b"]")
    }

    /// Whether a last line without a line end could be a whole record. For JSON it then is one.
    pub fn looks_whole(&self, line: &[u8]) -> bool {
        match &self.shape {
            Shape::Csv(csv) => csv.looks_whole(line),
            Shape::Json(framing) => json::members(line, framing.skip_between(line, 0), 1, |_, _| {}).is_ok(),
        }
    }

    /// The whole records in bytes from the middle of a file, where it is certain which they are.
    pub fn records_within<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let is_certain = match &self.shape {
            Shape::Csv(csv) => csv.dialect.quote.is_none_or(|quote| memchr::memchr(quote, bytes).is_none()),
            Shape::Json(framing) => matches!(framing, Framing::Lines(_)),
        };
        let rest = &bytes[memchr::memchr(b'\n', bytes).filter(|_| is_certain)? + 1..];
        Some(&rest[..self.whole_records(rest)])
    }
}

impl Syntax {
    /// The syntax that the start of a text shows.
    pub fn of(text: &[u8]) -> Self {
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let text = text.trim_ascii_start();
        let is_array =
            text.strip_prefix(b"[").is_some_and(|rest| matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]));
        if is_array || text.starts_with(b"{") { Self::Json } else { Self::Csv }
    }
}

/// Whether `text` is UTF-8 beyond ASCII. Refuses what is neither that nor Windows-1252.
fn check_encoding(text: &[u8], settings: &Settings) -> Result<bool, Problem> {
    let start = &text[..text.len().min(1024)];
    if start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err(Problem::new("it is a spreadsheet or a zip archive").hint("save it as CSV, or unpack it"));
    } else if start.starts_with(b"PAR1\x15") {
        return Err(Problem::new("it is a Parquet file").hint("set format = 'parquet'"));
    } else if start.iter().filter(|byte| matches!(byte, 2..=8 | 14..=25)).count() * 32 > start.len() {
        return Err(
            Problem::new("it is not text").hint("files may be Parquet, CSV or JSON, the last two also in gzip or zstd")
        );
    } else if text.is_ascii() {
        return Ok(false);
    }
    let (mut valid, mut invalid) = (0, 0);
    for chunk in text.utf8_chunks() {
        valid += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid += chunk.invalid().len();
    }
    let is_utf8 = valid > 0 && valid * 2 >= invalid;
    // Western words have an accent here and there. Other scripts have nothing else.
    let in_runs: usize = text.split(u8::is_ascii).map(<[u8]>::len).filter(|&run| run > 3).sum();
    if !is_utf8 && !settings.only_utf8 && in_runs * 3 > invalid + 2 * valid {
        return Err(Problem::new("its text is neither UTF-8 nor Windows-1252")
            .hint("set encoding, such as 'windows-1251', 'shift_jis', 'gbk' or 'euc-kr'"));
    }
    Ok(is_utf8)
}
