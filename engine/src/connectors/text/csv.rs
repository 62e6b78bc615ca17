//! Splits CSV into records and fields.

use super::Problem;
use super::cells::{Cell, Flaw, Kind, Record, Table, count, find, trim};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dialect {
    pub delimiter: u8,
    pub quote: Option<u8>,
    /// Whether a quote inside quotes follows a backslash. Otherwise it is doubled.
    pub backslash: bool,
    /// Whether spaces around a field are only there for the eye.
    pub padded: bool,
    /// The byte by which lines are counted. Either of CR and LF ends a record.
    pub newline: u8,
}

/// What was found in reading a record.
pub struct Scanned {
    /// Where its last field ends.
    pub end: usize,
    /// Where the next record starts.
    pub next: usize,
    pub lines: usize,
    pub fault: Option<&'static str>,
}

impl Dialect {
    /// Reads the record at `at` into `fields`.
    #[inline]
    pub fn record(&self, bytes: &[u8], mut at: usize, fields: &mut Vec<Cell>) -> Scanned {
        let (mut lines, mut fault) = (0, None);
        let ends = [self.delimiter, b'\n', b'\r'];
        fields.clear();
        loop {
            while self.padded && bytes.get(at) == Some(&b' ') {
                at += 1;
            }
            if let Some(quote) = self.quote.filter(|quote| bytes.get(at) == Some(quote)) {
                let (close, kind) = self.closing(bytes, at + 1, quote);
                fields.push(Cell::new(at + 1, close, kind));
                if find(&bytes[..close], at, [self.newline]) < close {
                    lines += count(self.newline, &bytes[at..close]);
                }
                at = find(bytes, close, ends);
                if close == bytes.len() {
                    fault = Some("a quote is never closed, so it takes in the rest of the file");
                } else if !bytes[close + 1..at].trim_ascii().is_empty() {
                    fault = Some("text follows a closing quote");
                }
            } else {
                let start = at;
                at = find(bytes, at, ends);
                let end = if self.padded { start + bytes[start..at].trim_ascii_end().len() } else { at };
                fields.push(Cell::new(start, end, Kind::Bare));
            }
            if bytes.get(at) != Some(&self.delimiter) {
                let next = if bytes[at..].starts_with(b"\r\n") { at + 2 } else { bytes.len().min(at + 1) };
                lines += usize::from(bytes[at..next].contains(&self.newline));
                return Scanned { end: at, next, lines, fault };
            }
            at += 1;
        }
    }

    /// Where the quoted field whose text starts at `at` is closed; the length of `bytes` if it is not.
    #[inline]
    fn closing(&self, bytes: &[u8], mut at: usize, quote: u8) -> (usize, Kind) {
        let escape = if self.backslash { b'\\' } else { quote };
        let mut kind = Kind::Quoted;
        loop {
            at = find(bytes, at, [quote, escape]);
            match bytes.get(at) {
                Some(&byte) if byte != quote => {}
                Some(_) if !self.backslash && bytes.get(at + 1) == Some(&quote) => {}
                _ => return (at, kind),
            }
            kind = Kind::Escaped(escape);
            at += 2;
        }
    }

    /// The length of the whole records at the start of `bytes`.
    pub fn whole_records(&self, bytes: &[u8]) -> usize {
        let last_line = |end: usize| memchr::memrchr(self.newline, &bytes[..end]);
        let Some(quote) = self.quote else { return last_line(bytes.len()).map_or(0, |at| at + 1) };
        let (mut at, mut quoted) = (0, vec![]);
        while let Some(open) = bytes.get(at..).and_then(|rest| memchr::memchr(quote, rest)).map(|found| at + found) {
            let before = bytes[..open].iter().rfind(|&&byte| !(self.padded && byte == b' '));
            at = open + 1;
            if before.is_none_or(|byte| [self.delimiter, b'\n', b'\r'].contains(byte)) {
                at = self.closing(bytes, at, quote).0 + 1;
                quoted.push(open..at);
            }
        }
        let mut end = bytes.len();
        while let Some(line) = last_line(end) {
            while quoted.pop_if(|field| field.start > line).is_some() {}
            match quoted.last() {
                Some(field) if field.contains(&line) => end = field.start,
                _ => return line + 1,
            }
        }
        0
    }
}

/// The table in a CSV file.
#[derive(Debug, Clone)]
pub struct Csv {
    pub dialect: Dialect,
    /// A name for each field.
    pub names: Vec<String>,
    /// How many fields a record must have. Those after them have no name in the header.
    pub required: usize,
    /// The header as written, since it comes again where files were joined end to end.
    pub header: Vec<u8>,
    /// Whether every field is quoted, so that `""` can only mean NULL.
    pub quotes_all: bool,
}

pub fn is_blank(fields: &[Cell], bytes: &[u8]) -> bool {
    fields.iter().all(|field| field.raw(bytes).iter().all(|byte| byte.is_ascii_whitespace() || *byte == 0x1a))
}

impl Csv {
    /// Splits whole records. Column `i` of the result is field `picked[i]`.
    pub fn split(&self, block: &[u8], picked: &[usize], ends_file: bool) -> Table {
        let lines = count(self.dialect.newline, block) + 1;
        let mut table = Table::new(picked.len(), lines.min(block.len() / self.required.max(1) + 1));
        let mut fields = Vec::with_capacity(self.names.len());
        let (mut at, mut line) = (0, 0);
        while at < block.len() {
            let scanned = self.dialect.record(block, at, &mut fields);
            let record = Record { start: at as u32, end: scanned.end as u32, line: line as u32 };
            let repeats_header = self.required > 1 && block[at..scanned.end] == self.header;
            (at, line) = (scanned.next, line + scanned.lines);
            if repeats_header || (is_blank(&fields, block) && scanned.fault.is_none()) {
                continue;
            }
            table.records.push(record);
            let problem = match scanned.fault {
                Some(fault) => Some(Problem::new(fault).hint("if quotes are plain text in this file, set quote = ''")),
                None if fields.len() != self.names.len() => self.misfit(&fields, block),
                None => None,
            };
            let is_last =
                || block[at..].iter().all(|&byte| byte.is_ascii_whitespace() || byte == self.dialect.delimiter);
            if let Some(problem) = problem.or_else(|| (ends_file && is_last()).then(|| totals(&fields, block))?) {
                table.flaws.push(Flaw { row: table.records.len() - 1, problem });
                fields.clear();
            }
            for (column, &field) in table.columns.iter_mut().zip(picked) {
                let cell = fields.get(field).copied().unwrap_or_default();
                column.push(if self.quotes_all && cell.kind == Kind::Quoted {
                    Cell { kind: Kind::Bare, ..cell }
                } else {
                    cell
                });
            }
        }
        table
    }

    fn misfit(&self, fields: &[Cell], block: &[u8]) -> Option<Problem> {
        let fits = fields.len() >= self.required && is_blank(fields.get(self.names.len()..).unwrap_or_default(), block);
        if fields[0].raw(block).starts_with(b"```") {
            return Some(Problem::new("the line is a Markdown code fence").hint("remove the lines of backticks"));
        }
        let plural = if fields.len() == 1 { "" } else { "s" };
        (!fits).then(|| {
            Problem::new(format!("the row has {} field{plural} where {} are expected", fields.len(), self.required))
                .hint("check its quotes and the delimiter option")
        })
    }

    /// Whether a last line without a line end has all its fields.
    pub fn looks_whole(&self, line: &[u8]) -> bool {
        let mut fields = vec![];
        self.dialect.record(line, 0, &mut fields).fault.is_none() && fields.len() >= self.required
    }
}

/// A spreadsheet's last row often sums the others, and would be counted twice.
fn totals(fields: &[Cell], block: &[u8]) -> Option<Problem> {
    let mut values = fields.iter().map(|field| trim(field.raw(block)));
    let label = values.clone().find(|value| !value.is_empty())?.to_ascii_lowercase();
    let label = label.strip_suffix(b":").unwrap_or(&label);
    let is_label = ["total", "totals", "grand total", "sum"].iter().any(|word| word.as_bytes() == label);
    (is_label && values.any(<[u8]>::is_empty))
        .then(|| Problem::new("the last row looks like a row of totals").hint("remove it"))
}
