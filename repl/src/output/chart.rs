//! A line chart in Braille dots: time along the bottom, and a line for each number column and group.

use std::collections::BTreeMap;

use crossterm::style::{Color, Stylize};
use tailrace::arrow::array::{ArrayRef, AsArray, Float64Array};
use tailrace::arrow::compute::cast;
use tailrace::arrow::datatypes::{DataType, Float64Type};
use unicode_width::UnicodeWidthStr;

use super::contents::{Contents, Keep, SortKey};
use super::live::Picture;
use super::{Result, Shape, grid};
use crate::screen::Size;
use crate::text::{self, Paint};

const COLORS: [Color; 6] = [Color::Cyan, Color::Yellow, Color::Magenta, Color::Green, Color::Red, Color::Blue];
/// Each line ends in its mark, which tells lines apart without colour.
const MARKS: [char; 6] = ['●', '■', '▲', '◆', '▼', '○'];
const MAX_POINTS: usize = 100_000;
const MAX_HEIGHT: usize = 18;
/// The axis, its labels and the legend.
const FRAME_LINES: usize = 3;

type Point = (f64, f64);

pub struct Chart {
    contents: Contents,
    x: usize,
    numbers: Vec<usize>,
    groups: Vec<usize>,
    paint: Paint,
    size: Size,
}

impl Chart {
    /// `None` if the result has nothing to plot.
    pub fn new(shape: &Shape, paint: Paint, size: Option<Size>) -> Result<Option<Self>> {
        let fields = &shape.schema.fields()[usize::from(shape.is_changes)..];
        let columns = |is: fn(&DataType) -> bool| (0..fields.len()).filter(move |&at| is(fields[at].data_type()));
        let times = columns(|kind| matches!(kind, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64));
        let Some(x) = times.chain(columns(DataType::is_numeric)).next() else { return Ok(None) };
        let numbers: Vec<_> = columns(DataType::is_numeric).filter(|&at| at != x).collect();
        if numbers.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            contents: Contents::new(shape, vec![SortKey { column: x, options: Default::default() }], Keep::Last)?,
            x,
            numbers,
            groups: columns(|kind| !kind.is_numeric() && !kind.is_temporal()).collect(),
            paint,
            size: size.unwrap_or(Size { width: 80, height: 24 }),
        }))
    }

    /// Each line's points in time order, by its name.
    fn series(&self, columns: &[ArrayRef]) -> Result<BTreeMap<String, Vec<Point>>> {
        let groups = grid::rows(&self.groups.iter().map(|&at| columns[at].clone()).collect::<Vec<_>>())?;
        let xs = floats(&columns[self.x])?;
        let mut series = BTreeMap::<_, Vec<_>>::new();
        for &at in &self.numbers {
            let column = text::safe(self.contents.fields[at].name());
            let column = (self.numbers.len() > 1 || self.groups.is_empty()).then_some(&*column);
            for (row, point) in xs.iter().zip(&floats(&columns[at])?).enumerate() {
                let (Some(x), Some(y)) = point else { continue };
                if x.is_finite() && y.is_finite() {
                    let group = groups.get(row).into_iter().flatten().map(|cell| cell.as_deref().unwrap_or("NULL"));
                    series.entry(group.chain(column).collect::<Vec<_>>().join(" ")).or_default().push((x, y));
                }
            }
        }
        Ok(series)
    }

    /// The first and last time, at the two ends of `width`.
    fn x_labels(&self, xs: &ArrayRef, width: usize) -> Result<String> {
        let ends = grid::rows(&[xs.slice(xs.null_count(), 1), xs.slice(xs.len() - 1, 1)])?;
        let [first, last] = [0, 1].map(|end| ends[0][end].clone().unwrap_or_default());
        let gap = " ".repeat(width.saturating_sub(first.width() + last.width()).max(1));
        Ok(text::clip(&format!("{first}{gap}{last}"), width).into_owned())
    }

    fn legend<'a>(&self, names: impl ExactSizeIterator<Item = &'a String>, note: &str, width: usize) -> String {
        let shown = names.len().min(MARKS.len());
        let room = (width.saturating_sub(note.width()) / shown).saturating_sub(4);
        let entry = |(line, name): (usize, &String)| {
            format!("{} {}  ", self.colored(MARKS[line], line), text::clip(name, room))
        };
        (names.take(shown).enumerate().map(entry).collect::<String>() + note).trim_end().to_owned()
    }

    fn colored(&self, symbol: char, line: usize) -> String {
        self.paint.with(&symbol.to_string(), |style| style.with(COLORS[line]))
    }
}

impl Picture for Chart {
    fn contents(&mut self) -> &mut Contents {
        &mut self.contents
    }

    fn draw(&mut self, size: Option<Size>) -> Result<Vec<String>> {
        let columns = self.contents.last(MAX_POINTS)?;
        let series = self.series(&columns)?;
        if series.is_empty() {
            return Ok(vec![self.paint.dim("nothing to plot")]);
        }
        let lines: Vec<_> = series.values().take(MARKS.len()).collect();
        let range = |of: fn(&Point) -> f64| {
            let values = lines.iter().copied().flatten().map(of);
            values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
        };
        let (across, (bottom, top)) = (range(|point| point.0), range(|point| point.1));
        let size = size.unwrap_or(self.size);
        let height = size.height.saturating_sub(FRAME_LINES).clamp(2, MAX_HEIGHT);
        let label = |row: usize| match row {
            0 => text::compact(top),
            _ if row == height - 1 => text::compact(bottom),
            _ if row == height / 2 => text::compact(top - (top - bottom) * row as f64 / (height - 1) as f64),
            _ => String::new(),
        };
        let margin = (0..height).map(|row| label(row).len()).max().unwrap_or(0);
        let width = size.width.saturating_sub(margin + 2).max(2);
        let mut canvas = Canvas { width, cells: vec![(' ', 0); width * height] };
        for (line, points) in lines.iter().enumerate() {
            let dot = |&(x, y): &Point| (scale(x, across, 2 * width), scale(y, (top, bottom), 4 * height));
            canvas.trace(points.iter().map(dot), line);
        }

        let mut picture = Vec::new();
        for (row, cells) in canvas.cells.chunks(width).enumerate() {
            let axis =
                self.paint.dim(&format!("{:>margin$} {}", label(row), if label(row).is_empty() { '│' } else { '┤' }));
            let cell =
                |&(symbol, line): &(char, usize)| if symbol == ' ' { " ".into() } else { self.colored(symbol, line) };
            picture.push(axis + cells.iter().map(cell).collect::<String>().trim_end());
        }
        let mut note = String::new();
        if series.len() > lines.len() {
            note += &format!("({} more not drawn) ", series.len() - lines.len());
        }
        if self.contents.total > columns[0].len() as u64 {
            note += &format!("(last {})", text::count(columns[0].len() as u64, "row"));
        }
        let indent = " ".repeat(margin + 1);
        picture.push(self.paint.dim(&format!("{indent}└{}", "─".repeat(width))));
        picture.push(self.paint.dim(&format!("{indent} {}", self.x_labels(&columns[self.x], width)?)));
        picture.push(format!("{indent} {}", self.legend(series.keys(), &note, width)));
        Ok(picture)
    }
}

fn floats(column: &ArrayRef) -> Result<Float64Array> {
    let numbers = if column.data_type().is_numeric() { column.clone() } else { cast(column, &DataType::Int64)? };
    Ok(cast(&numbers, &DataType::Float64)?.as_primitive::<Float64Type>().clone())
}

/// Which of `dots` places `value` falls on, between `from` and `to`.
fn scale(value: f64, (from, to): (f64, f64), dots: usize) -> usize {
    let part = if from == to { 0.5 } else { (value - from) / (to - from) };
    ((part * (dots - 1) as f64).round() as usize).min(dots - 1)
}

/// Characters of two by four dots, each with the line that drew on it last.
struct Canvas {
    width: usize,
    cells: Vec<(char, usize)>,
}

impl Canvas {
    fn trace(&mut self, dots: impl Iterator<Item = (usize, usize)>, line: usize) {
        let mut last = None;
        for to in dots {
            let from = last.replace(to).unwrap_or(to);
            let steps = from.0.abs_diff(to.0).max(from.1.abs_diff(to.1)).max(1);
            for step in 0..=steps {
                let between = |from: usize, to: usize| (from * (steps - step) + to * step + steps / 2) / steps;
                self.set(between(from.0, to.0), between(from.1, to.1), line);
            }
        }
        if let Some((x, y)) = last {
            self.cells[y / 4 * self.width + x / 2] = (MARKS[line], line);
        }
    }

    fn set(&mut self, x: usize, y: usize, line: usize) {
        const BLANK: u32 = 0x2800;
        const BITS: [[u32; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];
        let cell = &mut self.cells[y / 4 * self.width + x / 2];
        if !MARKS.contains(&cell.0) {
            let dots = u32::from(cell.0).max(BLANK) | BITS[y % 4][x % 2];
            *cell = (char::from_u32(dots).unwrap_or(' '), line);
        }
    }
}
