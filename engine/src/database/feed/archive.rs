//! The rows of a log that have left memory, and are read back from a snapshot's files.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;

use super::entries::saved_rows;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::state::Restored;
use crate::storage::{Batches, SavedTable};

/// Opening a file means checking all of it, so this many readers keep their places in theirs.
const MOST_READERS: usize = 8;

/// A log as one snapshot has it. Its files stay while this does.
pub struct Archive {
    table: SavedTable,
    schema: SchemaRef,
    /// The offset after the table's last row.
    end: u64,
    /// The one that was used last comes last.
    readers: Mutex<Vec<Reader>>,
}

struct Reader {
    /// The rows that have been decoded and may be asked for again, and their offsets.
    decoded: VecDeque<Delta>,
    offsets: Range<u64>,
    /// The rest of the file that it is in.
    rest: Option<Batches>,
    /// Whether it has read since the last snapshot.
    is_in_use: bool,
}

/// Rows that can be read without the database's lock.
#[derive(Debug, Clone)]
pub enum Rows {
    Held(Delta),
    Archived(Arc<Archive>, Range<u64>),
}

impl Rows {
    pub fn read(self) -> Result<Delta> {
        match self {
            Self::Held(rows) => Ok(rows),
            Self::Archived(archive, offsets) => archive.read(offsets),
        }
    }
}

impl Archive {
    /// Takes over the readers of the `earlier` archive that are still reading.
    pub fn new(table: SavedTable, schema: SchemaRef, end: u64, earlier: Option<&Self>) -> Self {
        let mut readers = earlier.map_or_else(Vec::new, |earlier| std::mem::take(&mut *earlier.readers.lock()));
        readers.retain_mut(|reader| std::mem::take(&mut reader.is_in_use));
        Self { table, schema, end, readers: Mutex::new(readers) }
    }

    /// `offsets` is not empty.
    fn read(&self, offsets: Range<u64>) -> Result<Delta> {
        let Range { start, end } = offsets;
        let has_start = |reader: &mut Reader| (reader.offsets.start..=reader.offsets.end).contains(&start);
        let found = self.readers.lock().extract_if(.., has_start).next();
        let new = || Reader { decoded: VecDeque::new(), offsets: start..start, rest: None, is_in_use: true };
        let mut reader = found.unwrap_or_else(new);
        while let Some(passed) = reader.decoded.pop_front_if(|rows| reader.offsets.start + rows.len() as u64 <= start) {
            reader.offsets.start += passed.len() as u64;
        }
        while reader.offsets.end < end {
            self.decode_more(&mut reader)?;
        }
        let (mut parts, mut first) = (Vec::new(), reader.offsets.start);
        for rows in &reader.decoded {
            let (from, to) = (start.max(first), end.min(first + rows.len() as u64));
            parts.extend((from < to).then(|| rows.slice((from - first) as usize, (to - from) as usize)));
            first += rows.len() as u64;
        }
        reader.is_in_use = true;
        let mut readers = self.readers.lock();
        if readers.len() >= MOST_READERS {
            readers.remove(0);
        }
        readers.push(reader);
        drop(readers);
        Delta::concat(&parts)
    }

    fn decode_more(&self, reader: &mut Reader) -> Result<()> {
        let batch = match reader.rest.as_mut().and_then(Iterator::next) {
            Some(batch) => Some(batch),
            // A log loses rows only at its front, so its last rows are the table's.
            None => reader.rest.insert(self.table.read_from_end(self.end - reader.offsets.end)?).next(),
        };
        let batch = batch.ok_or_else(|| Error::storage("a saved log has fewer rows than its snapshot says"))??;
        let (rows, _) = saved_rows(&self.schema, &Restored::from(&batch).columns)?;
        reader.offsets.end += rows.len() as u64;
        reader.decoded.push_back(rows);
        Ok(())
    }
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Archive").field("end", &self.end).finish_non_exhaustive()
    }
}
