//! Results that are drawn as a whole: in place while they change, and for good when they end.

use tailrace::arrow::array::RecordBatch;

use super::contents::{Contents, Keep};
use super::grid::{self, Grid};
use super::{Printer, Result, Shape, push_lines};
use crate::screen::Size;
use crate::text::Paint;

/// A table's header, gap, bottom and footer.
const FRAME_LINES: usize = 6;

/// A way to draw a result's contents.
pub trait Picture: Send {
    fn contents(&mut self) -> &mut Contents;

    /// Draws within `size`, or without one as the final picture.
    fn draw(&mut self, size: Option<Size>) -> Result<Vec<String>>;
}

pub struct Live<P> {
    picture: P,
    in_place: bool,
    /// The last frame, until the contents or the size change.
    frame: Option<(Size, Vec<String>)>,
}

impl<P> Live<P> {
    pub fn new(picture: P, in_place: bool) -> Self {
        Self { picture, in_place, frame: None }
    }
}

impl<P: Picture> Printer for Live<P> {
    fn push(&mut self, batch: &RecordBatch, _: &mut Vec<u8>) -> Result<()> {
        self.frame = None;
        self.picture.contents().apply(batch)
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Result<()> {
        push_lines(self.picture.draw(None)?, out);
        Ok(())
    }

    fn frame(&mut self, size: Size) -> Result<Vec<String>> {
        if self.in_place && self.frame.as_ref().is_none_or(|(drawn, _)| *drawn != size) {
            self.frame = Some((size, self.picture.draw(Some(size))?));
        }
        Ok(self.frame.as_ref().map(|(_, lines)| lines.clone()).unwrap_or_default())
    }
}

/// The rows that `EMIT CHANGES` has left so far, sorted so that each stays in its place.
pub struct Table {
    contents: Contents,
    grid: Grid,
    max_rows: usize,
}

impl Table {
    pub fn new(shape: &Shape, paint: Paint, width: usize, max_rows: usize) -> Result<Self> {
        let contents = Contents::new(shape, shape.order.clone(), Keep::First)?;
        Ok(Self { grid: Grid::new(&contents.fields, paint, Some(width)), contents, max_rows })
    }
}

impl Picture for Table {
    fn contents(&mut self) -> &mut Contents {
        &mut self.contents
    }

    fn draw(&mut self, size: Option<Size>) -> Result<Vec<String>> {
        let room = size.map_or(usize::MAX, |size| size.height.saturating_sub(FRAME_LINES)).min(self.max_rows);
        let total = self.contents.total;
        let for_tail = if total > room as u64 && self.contents.is_whole() { room / 2 } else { 0 };
        let head = grid::rows(&self.contents.first(room - for_tail)?)?;
        Ok(self.grid.table(&head, &grid::rows(&self.contents.last(for_tail)?)?, total))
    }
}
