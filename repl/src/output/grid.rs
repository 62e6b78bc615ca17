//! The layout of a table: cells as text, column widths that fit a terminal, and its lines.

use tailrace::arrow::array::ArrayRef;
use tailrace::arrow::datatypes::FieldRef;
use tailrace::arrow::util::display::{ArrayFormatter, DurationFormat, FormatOptions};
use unicode_width::UnicodeWidthStr;

use super::Result;
use crate::text::{self, Paint};

/// Text is cut down to this before any column is left out.
const NARROWEST_TEXT: usize = 20;
/// A column's border and padding.
const MARGIN: usize = 3;

/// A row's values as text that is safe to print. `None` is NULL.
pub type Row = Vec<Option<String>>;

pub fn rows(columns: &[ArrayRef]) -> Result<Vec<Row>> {
    let options = FormatOptions::new()
        .with_null("NULL")
        .with_duration_format(DurationFormat::Pretty)
        .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
        .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f%:z"));
    let mut rows = vec![Row::new(); columns.first().map_or(0, |column| column.len())];
    for column in columns {
        let (formatter, nulls) = (ArrayFormatter::try_new(column, &options)?, column.logical_nulls());
        for (index, row) in rows.iter_mut().enumerate() {
            let is_valid = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(index));
            row.push(is_valid.then(|| text::safe(&formatter.value(index).to_string()).into_owned()));
        }
    }
    Ok(rows)
}

struct Column {
    name: String,
    is_number: bool,
    /// Numbers and times are never cut while a column can be left out instead.
    is_text: bool,
    widest: usize,
}

pub struct Grid {
    columns: Vec<Column>,
    /// The index and width of each column shown. `None` stands for those left out.
    shown: Vec<(Option<usize>, usize)>,
    max_width: usize,
    paint: Paint,
}

impl Grid {
    pub fn new(fields: &[FieldRef], paint: Paint, max_width: Option<usize>) -> Self {
        let column = |field: &FieldRef| {
            let (name, kind) = (text::safe(field.name()).into_owned(), field.data_type());
            let is_text = !kind.is_numeric() && !kind.is_temporal();
            Column { widest: name.width(), name, is_number: kind.is_numeric(), is_text }
        };
        let columns = fields.iter().map(column).collect();
        Self { columns, shown: Vec::new(), max_width: max_width.unwrap_or(usize::MAX), paint }
    }

    /// Makes room for `rows`, and says whether the layout changed. Columns never narrow for lack of wide values.
    pub fn fit<'a>(&mut self, rows: impl IntoIterator<Item = &'a Row>) -> bool {
        for row in rows {
            for (column, cell) in self.columns.iter_mut().zip(row) {
                column.widest = column.widest.max(cell.as_deref().unwrap_or("NULL").width());
            }
        }
        let shown = self.layout();
        std::mem::replace(&mut self.shown, shown) != self.shown
    }

    fn layout(&self) -> Vec<(Option<usize>, usize)> {
        let least = |column: &Column| if column.is_text { column.widest.min(NARROWEST_TEXT) } else { column.widest };
        let total = |shown: &[(_, usize)]| 1 + shown.iter().map(|(_, width)| width + MARGIN).sum::<usize>();
        let mut shown: Vec<_> =
            self.columns.iter().map(least).enumerate().map(|(at, width)| (Some(at), width)).collect();
        if total(&shown) > self.max_width && shown.len() > 1 {
            while total(&shown) + 1 + MARGIN > self.max_width && shown.len() > 1 {
                shown.remove(shown.len() / 2);
            }
            let gap = (0..shown.len()).find(|&at| shown[at].0 != Some(at)).unwrap_or(shown.len());
            shown.insert(gap, (None, 1));
        }
        let excess = total(&shown).saturating_sub(self.max_width);
        if let Some((_, width)) = shown.first_mut() {
            *width = width.saturating_sub(excess).max(1);
        }
        // Share what is left among the columns that were cut, those that lack least first.
        let mut spare = self.max_width.saturating_sub(total(&shown));
        let lacking = |(index, width): (Option<usize>, usize)| {
            index.map_or(0, |at| self.columns[at].widest.saturating_sub(width))
        };
        let mut cut: Vec<_> = shown.iter_mut().filter(|column| lacking(**column) > 0).collect();
        cut.sort_by_key(|column| lacking(**column));
        for (others, column) in cut.into_iter().rev().enumerate().rev() {
            let share = lacking(*column).min(spare / (others + 1));
            column.1 += share;
            spare -= share;
        }
        shown
    }

    pub fn header(&self) -> [String; 3] {
        let names = self.line(|at| (&self.columns[at].name, Paint::bold));
        [self.rule('┌', "┬", '┐'), names, self.rule('├', "┼", '┤')]
    }

    pub fn row(&self, row: &Row) -> String {
        self.line(|at| match &row[at] {
            Some(value) => (value, |_, value| value.to_owned()),
            None => ("NULL", Paint::dim),
        })
    }

    /// The line that stands for rows left out.
    pub fn gap(&self) -> String {
        self.line(|_| ("⋮", Paint::dim))
    }

    pub fn bottom(&self) -> String {
        self.rule('└', "┴", '┘')
    }

    /// How many rows there are, and what is left out.
    pub fn footer(&self, rows: u64, rows_shown: u64) -> String {
        let mut footer = text::count(rows, "row");
        if rows_shown < rows {
            footer += &format!(" ({rows_shown} shown)");
        }
        if self.shown.iter().any(|(index, _)| index.is_none()) {
            footer += &format!(", {} columns ({} shown)", self.columns.len(), self.shown.len() - 1);
        }
        self.paint.dim(&footer)
    }

    /// A whole table, of which `head` and `tail` are the first and last of `total` rows.
    pub fn table(&mut self, head: &[Row], tail: &[Row], total: u64) -> Vec<String> {
        self.fit(head.iter().chain(tail));
        let shown = (head.len() + tail.len()) as u64;
        let mut lines = Vec::from(self.header());
        lines.extend(head.iter().map(|row| self.row(row)));
        lines.extend((shown < total).then(|| self.gap()));
        lines.extend(tail.iter().map(|row| self.row(row)));
        lines.extend([self.bottom(), self.footer(total, shown)]);
        lines
    }

    fn rule(&self, left: char, middle: &str, right: char) -> String {
        let parts: Vec<_> = self.shown.iter().map(|(_, width)| "─".repeat(width + 2)).collect();
        self.paint.dim(&format!("{left}{}{right}", parts.join(middle)))
    }

    fn line<'a>(&self, cell: impl Fn(usize) -> (&'a str, fn(Paint, &str) -> String)) -> String {
        let border = self.paint.dim("│");
        let mut line = border.clone();
        for &(index, width) in &self.shown {
            let (value, style) = index.map_or(("…", Paint::dim as _), &cell);
            let value = text::clip(value, width);
            let (padding, value) = (" ".repeat(width.saturating_sub(value.width())), style(self.paint, &value));
            let is_number = index.is_some_and(|at| self.columns[at].is_number);
            let (first, second) = if is_number { (padding, value) } else { (value, padding) };
            line.extend([" ", &first, &second, " ", &border]);
        }
        line
    }
}
