//! Splits JSON into records and the values of their keys.

use foldhash::HashMap;

use super::cells::{Cell, Flaw, Kind, Record, Table, count, decoded, find};
use super::{MAX_COLUMNS, MAX_DEPTH, Problem, shown};

/// How records follow one another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// One a line, so a malformed one spoils only its line. Lines end with this byte.
    Lines(u8),
    /// Objects that may span lines.
    Objects,
    /// The same, inside brackets.
    Array,
}

/// Where the text stops being JSON, and what should have come there.
pub struct Fault(usize, &'static str);

const TOO_DEEP: &str = "less nesting";

impl Fault {
    pub fn problem(&self, bytes: &[u8]) -> Problem {
        let Self(at, expected) = *self;
        match bytes.get(at..).unwrap_or_default() {
            _ if expected == TOO_DEEP => Problem::new(format!("the JSON nests deeper than the limit of {MAX_DEPTH}")),
            [] => Problem::new(format!("invalid JSON: it ends where {expected} should come")),
            rest => {
                Problem::new(format!("invalid JSON: expected {expected} at {}", shown(&rest[..rest.len().min(24)])))
            }
        }
    }
}

#[inline(always)]
fn skip_space(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at).is_some_and(|&byte| byte <= b' ' && byte.is_ascii_whitespace()) {
        at += 1;
    }
    at
}

/// The string whose opening quote is at `open`, and the place after it.
#[inline(always)]
fn string(bytes: &[u8], open: usize) -> Result<(Cell, usize), Fault> {
    let (mut at, mut kind) = (open + 1, Kind::String);
    loop {
        at = find(bytes, at, [b'"', b'\\']);
        match bytes[at..] {
            [b'"', ..] => return Ok((Cell::new(open + 1, at, kind), at + 1)),
            [_, b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => {}
            [_, b'u', ..] if code_unit(&bytes[at..]).is_some() => {}
            [] => return Err(Fault(at, "a closing quote")),
            _ => return Err(Fault(at, "a valid escape")),
        }
        (at, kind) = (at + 2, Kind::EscapedString);
    }
}

/// The value at `at`, and the place after it.
#[inline(always)]
fn value(bytes: &[u8], at: usize, depth: usize) -> Result<(Cell, usize), Fault> {
    let (end, kind) = match bytes.get(at) {
        Some(b'"') => return string(bytes, at),
        Some(b'{' | b'[') => (nested(bytes, at, depth + 1)?, Kind::Nested),
        _ if bytes[at..].starts_with(b"null") => return Ok((Cell::default(), at + 4)),
        _ => (at + literal(&bytes[at..]).ok_or(Fault(at, "a value"))?, Kind::Literal),
    };
    Ok((Cell::new(at, end, kind), end))
}

/// The length of the number or word that `bytes` start with. Python writes `NaN` and `Infinity`.
#[inline(always)]
fn literal(bytes: &[u8]) -> Option<usize> {
    let digits = |from: usize| {
        let length = bytes.get(from..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (length > 0).then_some(from + length)
    };
    let Some(mut end) = digits(usize::from(bytes.first() == Some(&b'-'))) else {
        let words = ["true", "false", "NaN", "Infinity", "-Infinity"];
        return words.into_iter().find(|word| bytes.starts_with(word.as_bytes())).map(str::len);
    };
    if bytes.get(end) == Some(&b'.') {
        end = digits(end + 1)?;
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) {
        end = digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Some(end)
}

fn nested(bytes: &[u8], at: usize, depth: usize) -> Result<usize, Fault> {
    match bytes[at] {
        _ if depth > MAX_DEPTH => Err(Fault(at, TOO_DEEP)),
        b'{' => members(bytes, at, depth, |_, _| {}),
        _ => items(bytes, at, depth, |_| {}),
    }
}

/// Visits the keys and values of the object at `at`, and returns the place after it.
#[inline]
pub fn members(bytes: &[u8], at: usize, depth: usize, mut visit: impl FnMut(Cell, Cell)) -> Result<usize, Fault> {
    sequence(bytes, at, (b'{', "an object"), (b'}', "a comma or }"), |at| {
        if bytes.get(at) != Some(&b'"') {
            return Err(Fault(at, "a key in double quotes"));
        }
        let (key, after) = string(bytes, at)?;
        let colon = skip_space(bytes, after);
        if bytes.get(colon) != Some(&b':') {
            return Err(Fault(colon, "a colon"));
        }
        let (cell, end) = value(bytes, skip_space(bytes, colon + 1), depth)?;
        visit(key, cell);
        Ok(end)
    })
}

/// Visits the keys of a record that has been read without a flaw.
#[cfg(feature = "server")]
pub fn each_key(record: &[u8], mut visit: impl FnMut(&[u8])) {
    let _ = members(record, 0, 1, |key, _| visit(&key.value(record)));
}

/// Visits the items of the array at `at`, and returns the place after it.
pub fn items(bytes: &[u8], at: usize, depth: usize, mut visit: impl FnMut(Cell)) -> Result<usize, Fault> {
    sequence(bytes, at, (b'[', "an array"), (b']', "a comma or ]"), |at| {
        let (cell, end) = value(bytes, at, depth)?;
        visit(cell);
        Ok(end)
    })
}

/// Parts between brackets, separated by commas. A comma may follow the last.
#[inline(always)]
fn sequence(
    bytes: &[u8],
    mut at: usize,
    open: (u8, &'static str),
    close: (u8, &'static str),
    mut part: impl FnMut(usize) -> Result<usize, Fault>,
) -> Result<usize, Fault> {
    if bytes.get(at) != Some(&open.0) {
        return Err(Fault(at, open.1));
    }
    loop {
        at = skip_space(bytes, at + 1);
        if bytes.get(at) != Some(&close.0) {
            at = skip_space(bytes, part(at)?);
        }
        match bytes.get(at) {
            Some(b',') => {}
            Some(&byte) if byte == close.0 => return Ok(at + 1),
            _ => return Err(Fault(at, close.1)),
        }
    }
}

/// The number in the `\uXXXX` that `bytes` start with.
fn code_unit(bytes: &[u8]) -> Option<u16> {
    let digits = bytes.strip_prefix(b"\\u")?.get(..4)?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
}

/// Resolves the escapes of a valid string. Half a surrogate pair becomes U+FFFD.
pub fn unescape(mut raw: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(raw.len());
    while let Some(at) = memchr::memchr(b'\\', raw) {
        text.extend(&raw[..at]);
        raw = &raw[at..];
        if code_unit(raw).is_some() {
            let units = std::iter::from_fn(|| code_unit(raw).inspect(|_| raw = &raw[6..]));
            for character in char::decode_utf16(units) {
                text.extend(character.unwrap_or(char::REPLACEMENT_CHARACTER).encode_utf8(&mut [0; 4]).bytes());
            }
        } else {
            text.push(match raw[1] {
                b'b' => 8,
                b'f' => 12,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                other => other,
            });
            raw = &raw[2..];
        }
    }
    text.extend(raw);
    text
}

/// Sorts the values of objects into columns by their keys.
#[derive(Default)]
pub struct Keys {
    pub names: Vec<String>,
    /// Whether an unknown key adds a column.
    discovers: bool,
    exact: HashMap<Vec<u8>, Option<usize>>,
    folded: HashMap<String, usize>,
    /// The keys of the object before, since most objects repeat them in order.
    recent: Vec<(Vec<u8>, Option<Match>)>,
    /// For each column, one more than the last row that had it.
    filled: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Match {
    column: usize,
    is_exact: bool,
}

impl Keys {
    pub fn known(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut keys = Self::default();
        names.into_iter().for_each(|name| _ = keys.add(name.into()));
        keys
    }

    /// Keeps the keys of columns that are not read from being taken for others that differ only in case.
    pub fn ignoring<'a>(mut self, names: impl Iterator<Item = &'a String>) -> Self {
        self.exact.extend(names.map(|name| (name.clone().into_bytes(), None)));
        self
    }

    pub fn discovering() -> Self {
        Self { discovers: true, ..Self::default() }
    }

    fn add(&mut self, name: String) -> usize {
        self.exact.insert(name.clone().into_bytes(), Some(self.names.len()));
        self.folded.entry(name.trim().to_lowercase()).or_insert(self.names.len());
        self.names.push(name);
        self.filled.push(0);
        self.names.len() - 1
    }

    #[cold]
    fn look_up(&mut self, place: usize, key: Cell, bytes: &[u8]) {
        let name = key.value(bytes);
        let found = self.exact.get(&*name).map(|column| column.map(|column| Match { column, is_exact: true }));
        let found = found.unwrap_or_else(|| {
            let column = *self.folded.get(&decoded(&name).trim().to_lowercase())?;
            Some(Match { column, is_exact: false })
        });
        if place == self.recent.len() {
            self.recent.push((vec![], None));
        }
        let (text, remembered) = &mut self.recent[place];
        key.raw(bytes).clone_into(text);
        *remembered = found;
    }

    /// Puts the object at `at` into `row` of the columns, and returns the place after it. Columns that it lacks are
    /// left short.
    #[inline]
    pub fn read(&mut self, bytes: &[u8], at: usize, row: usize, columns: &mut Vec<Vec<Cell>>) -> Result<usize, Fault> {
        let mut place = 0;
        members(bytes, at, 1, |key, cell| {
            if self.recent.get(place).is_none_or(|(text, _)| text != key.raw(bytes)) {
                self.look_up(place, key, bytes);
            }
            // Keys of one object that differ only in case are different columns.
            let mut found = self.recent[place].1.filter(|found| found.is_exact || self.filled[found.column] <= row);
            if found.is_none() && self.discovers && self.names.len() <= MAX_COLUMNS {
                found = Some(Match { column: self.add(decoded(&key.value(bytes)).into()), is_exact: true });
                columns.push(vec![]);
                // What is remembered may be this key, and no key is spelled as a lone quote.
                self.recent
                    .iter_mut()
                    .filter(|(text, _)| text == key.raw(bytes))
                    .for_each(|stale| stale.0 = vec![b'"']);
            }
            if let Some(Match { column, .. }) = found {
                self.filled[column] = row + 1;
                let column = &mut columns[column];
                if column.len() != row && !self.discovers {
                    column.resize(row, Cell::default());
                }
                column.push(cell);
            }
            place += 1;
        })
    }
}

impl Framing {
    pub fn sniff(head: &[u8]) -> Self {
        let newline = if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' };
        let at = Self::Lines(newline).skip_between(head, 0);
        let line_end = find(head, at, [newline]);
        let spans_lines = || match members(head, at, 1, |_, _| {}) {
            Ok(end) => end > line_end,
            Err(Fault(at, _)) => at > skip_space(head, line_end) && line_end < head.len(),
        };
        match head[at..line_end].trim_ascii() {
            [b'[', ..] => Self::Array,
            [b'{'] => Self::Objects,
            // A first line that was cut short can seem to go on in the next, which then starts a record of its own.
            _ if spans_lines() && head.get(line_end + 1) != Some(&b'{') => Self::Objects,
            _ => Self::Lines(newline),
        }
    }

    pub fn newline(self) -> u8 {
        if let Self::Lines(newline) = self { newline } else { b'\n' }
    }

    /// Passes over what may stand between records: space, commas, comment lines and an array's brackets.
    #[inline]
    pub fn skip_between(self, bytes: &[u8], mut at: usize) -> usize {
        loop {
            match bytes[at..] {
                [b' ' | b'\t' | b'\r' | b'\n' | b',' | 0x0c | 0x1e, ..] => at += 1,
                [b'[' | b']', ..] if self == Self::Array => at += 1,
                [b'/', b'/', ..] => at = find(bytes, at, [b'\n', b'\r']),
                [0xef, 0xbb, 0xbf, ..] => at += 3,
                _ => return at,
            }
        }
    }

    /// The length of the whole records at the start of `bytes`.
    pub fn whole_records(self, bytes: &[u8]) -> usize {
        match self {
            Self::Lines(newline) => memchr::memrchr(newline, bytes).map_or(0, |at| at + 1),
            _ => std::iter::successors(Some(0), |&at| extent(bytes, self.skip_between(bytes, at))).last().unwrap_or(0),
        }
    }

    /// Splits whole records into a column for each of `keys`.
    pub fn split(self, block: &[u8], keys: &mut Keys) -> Table {
        let mut table = self.discover(block, keys);
        table.columns.iter_mut().for_each(|column| column.resize(table.records.len(), Cell::default()));
        table
    }

    /// The same, but columns end at their last value, and have no gaps where keys are being discovered.
    pub fn discover(self, block: &[u8], keys: &mut Keys) -> Table {
        let mut table = Table::new(keys.names.len(), 0);
        let (mut at, mut counted, mut line, mut line_end) = (0, 0, 0, 0);
        let by_line = matches!(self, Self::Lines(_));
        loop {
            let start = self.skip_between(block, at);
            if start == block.len() {
                break;
            }
            line += block[counted..start].iter().filter(|&&byte| byte == self.newline()).count();
            if start >= line_end {
                let found = by_line.then(|| memchr::memchr(self.newline(), &block[start..])).flatten();
                line_end = found.map_or(block.len(), |length| start + length);
            }
            let (bytes, row) = (&block[..line_end], table.records.len());
            let read = keys.read(bytes, start, row, &mut table.columns).and_then(|end| {
                let next = self.skip_between(bytes, end);
                let is_clean = !by_line || bytes.get(next).is_none_or(|&byte| byte == b'{');
                if is_clean { Ok(end) } else { Err(Fault(next, "the end of the line")) }
            });
            at = read.unwrap_or_else(|fault| {
                let end = match block[start] {
                    _ if by_line => start + bytes[start..].trim_ascii_end().len(),
                    _ => extent(block, start).unwrap_or(block.len()),
                };
                table.flaws.push(Flaw { row, problem: fault.problem(&block[..end]) });
                for (column, _) in table.columns.iter_mut().zip(&keys.filled).filter(|(_, filled)| **filled > row) {
                    column.pop();
                }
                end
            });
            table.records.push(Record { start: start as u32, end: at as u32, line: line as u32 });
            line += if by_line { 0 } else { count(b'\n', &block[start..at]) };
            counted = at;
        }
        table
    }
}

/// The place after the object at `at`, going only by its braces and strings; for anything else, the next object.
fn extent(bytes: &[u8], mut at: usize) -> Option<usize> {
    if *bytes.get(at)? != b'{' {
        return Some(find(bytes, at, [b'{'])).filter(|&next| next < bytes.len());
    }
    let (mut depth, mut in_string) = (0_usize, false);
    loop {
        at = if in_string { find(bytes, at, [b'"', b'\\']) } else { find(bytes, at, [b'"', b'{', b'}']) };
        match bytes.get(at)? {
            b'"' => in_string = !in_string,
            b'\\' => at += 1,
            b'{' => depth += 1,
            _ if depth <= 1 => return Some(at + 1),
            _ => depth -= 1,
        }
        at += 1;
    }
}
