//! Finds the table in a CSV file: its separator, its quoting, and where its header is.

use std::collections::HashSet;

use super::cells::{Cell, Kind, decoded, find, trim};
use super::csv::{Csv, Dialect, is_blank};
use super::guess::{Guess, Seen};
use super::{MAX_COLUMNS, Problem, Settings, match_names, shown};

/// How many rows are looked at.
const ROWS: usize = 64;
/// A separator for files that have none.
const UNIT_SEPARATOR: u8 = 0x1f;

/// A row that is not blank.
struct Row {
    start: usize,
    end: usize,
    next: usize,
    fields: Vec<Cell>,
    is_malformed: bool,
    follows_blank: bool,
}

struct Sample<'a> {
    head: &'a [u8],
    dialect: Dialect,
    settings: &'a Settings,
    rows: Vec<Row>,
    /// The most usual number of fields above one, and how many rows have it.
    width: usize,
    agreeing: usize,
}

/// The table in `head`, and where its data starts. `declared` are the names expected in it, if any are.
pub fn sniff(head: &[u8], settings: &Settings, declared: &[&str]) -> Result<(Csv, usize), Problem> {
    let first_line = &head[find(head, 0, [b'\r', b'\n'])..];
    let newline = if first_line.starts_with(b"\r") && !head.contains(&b'\n') { b'\r' } else { b'\n' };
    let next_line = |at: usize| head.len().min(find(head, at, [newline]) + 1);
    let mut start = (0..settings.skip.unwrap_or(0).min(head.len())).fold(0, |at, _| next_line(at));
    let mut delimiter = settings.delimiter;
    if let [b's', b'e', b'p', b'=', told, b'\r' | b'\n', ..] = head[start..] {
        (delimiter, start) = (delimiter.or(Some(told).filter(|told| !b"\r\n\"".contains(told))), next_line(start));
    }
    let sample = |delimiter| Sample::best(head, start, delimiter, newline, settings);
    // Of separators that do equally well the last wins, since commas also occur in numbers and names.
    let usual = [b',', b'|', b';', b'\t'].into_iter().filter(|usual| head.contains(usual));
    let best =
        || usual.map(sample).max_by_key(|sample| (sample.agreeing, sample.dialect.delimiter == b'\t', sample.rank()));
    let mut chosen = delimiter.map(sample).or_else(best).unwrap_or_else(|| sample(UNIT_SEPARATOR));
    let mut top = chosen.top(declared);
    if delimiter.is_none() && chosen.rows.get(top).is_some_and(|row| row.fields.len() == 1) && chosen.is_one_column() {
        chosen = sample(UNIT_SEPARATOR);
        top = chosen.top(declared);
    }
    chosen.table(top, declared)
}

impl<'a> Sample<'a> {
    fn new(head: &'a [u8], mut at: usize, dialect: Dialect, settings: &'a Settings) -> Self {
        let (mut rows, mut follows_blank) = (Vec::<Row>::new(), false);
        while at < head.len() && rows.len() < ROWS {
            let mut fields = vec![];
            let scanned = dialect.record(head, at, &mut fields);
            let blank = is_blank(&fields, head);
            if !blank {
                let is_malformed = scanned.fault.is_some();
                rows.push(Row { start: at, end: scanned.end, next: scanned.next, fields, is_malformed, follows_blank });
            }
            (at, follows_blank) = (scanned.next, blank);
        }
        let widths = || rows.iter().filter(|row| !row.is_malformed).map(|row| row.fields.len()).filter(|&n| n > 1);
        let votes = widths().map(|width| (widths().filter(|&other| other == width).count(), width));
        let (agreeing, width) = votes.max().unwrap_or((0, 1));
        Self { head, dialect, settings, rows, width, agreeing }
    }

    /// The sample with the quoting that suits a delimiter best.
    fn best(head: &'a [u8], start: usize, delimiter: u8, newline: u8, settings: &'a Settings) -> Self {
        let with = |dialect| Self::new(head, start, dialect, settings);
        let quote = settings.quote.unwrap_or(Some(b'"'));
        let mut best = with(Dialect { delimiter, quote, backslash: false, padded: false, newline });
        let padded = with(Dialect { padded: delimiter != b' ', ..best.dialect });
        let is_padded = |row: &Row| {
            let follows_space = |field: &Cell| head[..field.start as usize].ends_with(b" ");
            row.fields[1..]
                .iter()
                .all(|field| field.kind != Kind::Bare || field.start == field.end || follows_space(field))
        };
        let has_space = |row: &Row| {
            let mut gaps = row.fields.windows(2).map(|pair| &head[pair[0].end as usize..pair[1].start as usize]);
            gaps.all(|gap| gap.contains(&b' '))
        };
        let full_rows = || padded.rows.iter().filter(|row| row.fields.len() == padded.width);
        if padded.agreeing >= best.agreeing.max(1) && full_rows().all(is_padded) && full_rows().any(has_space) {
            best = padded;
        }
        if quote == Some(b'"') && memchr::memmem::find(head, b"\\\"").is_some() {
            let escaped = Dialect { backslash: true, ..best.dialect };
            if faults(head, start, escaped) < faults(head, start, best.dialect) {
                best = with(escaped);
            }
        }
        let has_quoted = |sample: &Self| sample.rows.iter().flat_map(|row| &row.fields).any(|f| f.kind != Kind::Bare);
        if settings.quote.is_none() && !has_quoted(&best) && head.contains(&b'\'') {
            let single = with(Dialect { quote: Some(b'\''), ..best.dialect });
            let quotes_header = single.rows.first().is_some_and(|row| row.fields.iter().all(|f| f.kind != Kind::Bare));
            if single.rows.iter().all(|row| !row.is_malformed) && (quotes_header || single.agreeing > best.agreeing) {
                best = single;
            }
        }
        // Tab-separated files often quote nothing, and hold quotes as text.
        if settings.quote.is_none() && delimiter == b'\t' && faults(head, start, best.dialect) > 0 {
            let bare = with(Dialect { quote: None, ..best.dialect });
            if bare.agreeing == bare.rows.len() {
                best = bare;
            }
        }
        best
    }

    /// Among separators that split as many rows alike: how many values it brings to light.
    fn rank(&self) -> usize {
        self.rows.iter().take(8).map(|row| self.typed(row) * 100 / row.fields.len()).sum()
    }

    fn value(&self, field: &Cell) -> &[u8] {
        trim(field.raw(self.head))
    }

    fn filled(&self, row: &Row) -> usize {
        row.fields.iter().filter(|field| !self.value(field).is_empty()).count()
    }

    /// Whether a field is a number, a date or a truth value; `None` if it is NULL.
    fn is_typed(&self, field: &Cell) -> Option<bool> {
        let guess = Guess::of(self.head, &[*field], self.settings, 0);
        (guess.values() > 0).then(|| guess[Seen::Text] + guess[Seen::Doubtful] == 0)
    }

    fn typed(&self, row: &Row) -> usize {
        row.fields.iter().filter(|field| self.is_typed(field) == Some(true)).count()
    }

    /// Whether some field of a row is text above values that are not.
    fn heads_values(&self, index: usize) -> bool {
        self.rows[index].fields.iter().enumerate().any(|(column, field)| {
            let below = self.rows[index + 1..].iter().take(8).filter_map(|row| self.is_typed(row.fields.get(column)?));
            self.is_typed(field) == Some(false) && below.map(|typed| if typed { 1 } else { -1 }).sum::<i32>() > 0
        })
    }

    fn names(&self, row: &Row) -> Vec<String> {
        row.fields.iter().map(|field| decoded(&field.value(self.head)).trim().to_string()).collect()
    }

    fn matches(&self, row: &Row, declared: &[&str]) -> usize {
        if declared.is_empty() { 0 } else { match_names(declared, &self.names(row)).into_iter().flatten().count() }
    }

    /// Whether a separator in some rows, under a header without one, is part of the values.
    fn is_one_column(&self) -> bool {
        self.rows.iter().all(|row| row.fields[1..].iter().all(|field| field.kind == Kind::Bare))
            && (self.agreeing == 0 || self.dialect.delimiter == b',')
    }

    /// The first row of the table, under any title and notes.
    fn top(&self, declared: &[&str]) -> usize {
        if self.settings.skip.is_some() || self.settings.header == Some(false) {
            return 0;
        }
        let scores = self.rows.iter().enumerate().map(|(index, row)| (self.matches(row, declared), index));
        let is_whole = |index: usize| self.rows[index].fields.len() == self.width;
        if let Some((1.., index)) =
            scores.rev().max_by_key(|&(matches, index)| (matches, matches > 0 && is_whole(index)))
        {
            return index;
        }
        let full = self.rows.iter().filter(|row| row.fields.len() == self.width).map(|row| self.filled(row)).max();
        let is_slight = |row: &Row| {
            // pandas leaves the name of its index empty.
            let names_index = row.fields.len() == self.width
                && self.filled(row) + 1 == self.width
                && self.value(&row.fields[0]).is_empty();
            let is_comment = row.fields.len() != self.width && self.head[row.start] == b'#';
            is_comment || (self.filled(row) * 2 <= full.unwrap_or(0) && !names_index)
        };
        let is_header = |index: usize| self.typed(&self.rows[index]) == 0 && self.heads_values(index);
        let mut top = self.rows.iter().position(|row| !is_slight(row)).unwrap_or(0);
        // Names of groups of columns stand above a fuller row of names.
        if self.rows.get(top + 1).is_some_and(|below| self.filled(below) > self.filled(&self.rows[top]))
            && is_header(top + 1)
        {
            top += 1;
        }
        // Notes as wide as the table are told from it by the blank line under them.
        let after_notes = (top + 1..self.rows.len()).find(|&index| self.rows[index].follows_blank);
        if let Some(index) = after_notes.filter(|&index| {
            let row = &self.rows[index];
            is_whole(index)
                && is_header(index)
                && self.filled(row) >= self.filled(&self.rows[top])
                && !self.names(row).eq(&self.names(&self.rows[top]))
        }) {
            return index;
        }
        let is_titled = |row: &Row| row.follows_blank || self.head[..row.start].trim_ascii().contains(&b' ');
        let is_sure = top == 0
            || self.heads_values(top)
            || (self.typed(&self.rows[top]) == 0
                && is_titled(&self.rows[top])
                && self.agreeing + top >= self.rows.len());
        if is_sure { top } else { 0 }
    }

    fn table(&self, top: usize, declared: &[&str]) -> Result<(Csv, usize), Problem> {
        let mut csv = Csv { dialect: self.dialect, names: vec![], required: 0, header: vec![], quotes_all: false };
        let Some(row) = self.rows.get(top) else { return Ok((csv, self.head.len())) };
        let written = &self.head[row.start..row.end];
        if row.fields.len() > MAX_COLUMNS {
            return Err(Problem::new(format!("it has more than the limit of {MAX_COLUMNS} columns")));
        } else if written.starts_with(b"```") {
            return Err(Problem::new("it starts with a Markdown code fence").hint("remove the lines of backticks"));
        }
        let is_quoted = |row: &Row| row.fields.iter().all(|field| field.kind != Kind::Bare);
        csv.quotes_all = row.fields.len() > 1 && self.rows[top..].iter().all(is_quoted);
        let has_header = self.settings.header.unwrap_or_else(|| {
            let is_numbered =
                declared.first() == Some(&"column0") && declared.get(1).is_none_or(|name| *name == "column1");
            (self.matches(row, declared) > 0 && !is_numbered) || self.typed(row) == 0 || self.heads_values(top)
        });
        if !has_header {
            csv.required = row.fields.len();
            csv.names = (0..csv.required).map(|index| format!("column{index}")).collect();
            if declared.first().is_some_and(|name| *name != "column0") {
                if self.settings.header.is_none() && declared.len() != csv.required {
                    let reason = format!(
                        "it has no header, and its first row {} does not have the {} declared columns",
                        shown(written),
                        declared.len()
                    );
                    return Err(Problem::new(reason).hint("declare every column in order, or set header or delimiter"));
                }
                (csv.names, csv.required) = (declared.iter().map(|name| name.to_string()).collect(), declared.len());
            }
            return Ok((csv, row.start));
        }
        if row.is_malformed {
            return Err(Problem::new(format!("the header {} has a stray quote", shown(written))).hint("set quote = ''"));
        }
        csv.names = self.names(row);
        csv.required = csv.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        csv.header = written.to_vec();
        name_apart(&mut csv.names);
        Ok((csv, row.next))
    }
}

/// How many records of `head` are malformed in a dialect.
fn faults(head: &[u8], mut at: usize, dialect: Dialect) -> usize {
    let mut fields = vec![];
    let records = std::iter::from_fn(|| {
        (at < head.len()).then(|| dialect.record(head, at, &mut fields)).inspect(|scanned| at = scanned.next)
    });
    records.filter(|scanned| scanned.fault.is_some()).count()
}

/// Names the columns that have no name, and numbers those whose name is taken.
fn name_apart(names: &mut [String]) {
    let mut taken = HashSet::new();
    for (index, name) in names.iter_mut().enumerate() {
        let base = if name.is_empty() { format!("column{index}") } else { name.clone() };
        let mut candidates = std::iter::once(base.clone()).chain((1..).map(|number| format!("{base}_{number}")));
        *name = candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default();
    }
}
