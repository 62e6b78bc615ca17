//! Splits CSV into records and fields.

use super::Problem;
use super::cells::{Cell, Flaw, Kind, Record, Table, count, find, trim};
use super::marks::Marks;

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
#[derive(PartialEq)]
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

    /// As [`record`](Self::record), for one that is on a line of its own, is written by the book and has as many fields
    /// as `fields`. `marks` are the delimiters, quotes and line ends from `at` on.
    #[inline(always)]
    fn regular_record(&self, bytes: &[u8], mut at: usize, marks: &mut Marks, fields: &mut [Cell]) -> Option<Scanned> {
        let mut byte = self.delimiter;
        for field in fields {
            (byte == self.delimiter).then_some(())?;
            let mut end;
            (end, byte) = marks.next()?;
            *field = Cell::new(at, end, Kind::Bare);
            if Some(byte) == self.quote {
                (end == at && !self.backslash).then_some(())?;
                (*field, byte) = self.regular_quoted(at, byte, marks)?;
                end = field.end as usize + 1;
            }
            at = end + 1;
        }
        let next = match byte {
            b'\n' => at,
            b'\r' if bytes.get(at) == Some(&b'\n') => marks.next()?.0 + 1,
            _ => return None,
        };
        Some(Scanned { end: at - 1, next, lines: 1, fault: None })
    }

    /// The field whose opening quote is at `open`, and the mark right after its closing one.
    #[inline]
    fn regular_quoted(&self, open: usize, quote: u8, marks: &mut Marks) -> Option<(Cell, u8)> {
        let mut kind = Kind::Quoted;
        loop {
            let (close, byte) = marks.next()?;
            if byte == quote {
                match marks.next().filter(|(place, _)| *place == close + 1)?.1 {
                    after if after == quote => kind = Kind::Escaped(quote),
                    after => return Some((Cell::new(open + 1, close, kind), after)),
                }
            } else if byte != self.delimiter {
                return None;
            }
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
        let (dialect, sample) = (self.dialect, &block[..block.len().min(16 << 10)]);
        let lines = (count(dialect.newline, sample) + 1) * block.len() / sample.len().max(1);
        let mut table = Table::new(picked.len(), (lines + lines / 8).min(block.len() / self.required.max(1) + 1));
        let mut fields = Vec::with_capacity(self.names.len());
        let mut marks = Marks::new(block, [dialect.delimiter, b'\n', b'\r', dialect.quote.unwrap_or(b'\n')]);
        let is_line_end = |byte: u8| matches!(byte, b'\n' | b'\r');
        let is_odd = dialect.padded || is_line_end(dialect.delimiter) || dialect.quote.is_some_and(is_line_end);
        let may_be_regular = !is_odd && dialect.newline == b'\n';
        let (mut at, mut line) = (0, 0);
        while at < block.len() {
            fields.resize(self.names.len(), Cell::default());
            let regular =
                if may_be_regular { dialect.regular_record(block, at, &mut marks, &mut fields) } else { None };
            debug_assert!(regular.as_ref().is_none_or(|regular| {
                let mut plain = vec![];
                dialect.record(block, at, &mut plain) == *regular && plain == fields
            }));
            let scanned = regular.unwrap_or_else(|| {
                let scanned = dialect.record(block, at, &mut fields);
                marks.skip_to(scanned.next);
                scanned
            });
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
