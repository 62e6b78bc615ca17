//! The bytes of the log. A segment is a heading and then commits, each in a checksummed frame.

use std::io::Read;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{Field, Schema};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Commit;
use crate::connectors::{Entry, Location};
use crate::delta::{Delta, batch_of, compacted};
use crate::error::{Error, Result};
use crate::storage::damaged;
use crate::time::ticks;

/// The payload's length and checksum, and the checksum of those two.
const HEAD_BYTES: usize = 16;
/// Ends every frame, so that one that ends in zeros was never written in full.
const END: u8 = b'\n';

fn framed(payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(HEAD_BYTES + payload.len() + 1);
    frame.extend((payload.len() as u64).to_le_bytes());
    frame.extend(crc32fast::hash(payload).to_le_bytes());
    frame.extend(crc32fast::hash(&frame).to_le_bytes());
    frame.extend(payload);
    frame.push(END);
    frame
}

/// The first frame of a segment.
#[derive(Serialize, Deserialize)]
pub struct Heading {
    pub writer: u64,
    /// The size of the segment before, which shows if that has lost its end.
    pub previous_bytes: u64,
}

impl Heading {
    pub fn frame(&self) -> Vec<u8> {
        framed(&serde_json::to_vec(self).unwrap_or_default())
    }
}

/// A commit's payload is this, as a line of JSON, and then an Arrow IPC stream for each change.
#[derive(Serialize, Deserialize)]
struct Contents {
    number: u64,
    changes: Vec<Change>,
    note: Value,
}

/// The flags say which side columns follow the rows' own.
#[derive(Serialize, Deserialize)]
struct Change {
    name: String,
    weights: bool,
    watermarks: bool,
}

impl Commit {
    pub(super) fn frame(&self) -> Result<Vec<u8>> {
        let change = |(name, delta): &(String, Delta)| Change {
            name: name.clone(),
            weights: delta.weights.is_some(),
            watermarks: delta.watermarks.is_some(),
        };
        let contents = Contents {
            number: self.number,
            changes: self.changes.iter().map(change).collect(),
            note: self.note.clone(),
        };
        let mut payload = serde_json::to_vec(&contents).map_err(Error::internal)?;
        payload.push(b'\n');
        for (_, delta) in &self.changes {
            let weights = delta.weights.clone().map(|weights| Arc::new(Int64Array::new(weights, None)) as ArrayRef);
            let side: Vec<_> = weights.into_iter().chain(delta.watermarks.clone()).collect();
            let side_fields = side.iter().map(|column| Arc::new(Field::new("", column.data_type().clone(), true)));
            let own = delta.batch.schema_ref();
            let fields: Vec<_> = own.fields().iter().cloned().chain(side_fields).collect();
            let schema = Arc::new(Schema::new_with_metadata(fields, own.metadata().clone()));
            let columns = delta.batch.columns().iter().chain(&side).map(compacted).collect::<Result<_>>()?;
            let options = IpcWriteOptions::try_new(8, false, arrow::ipc::MetadataVersion::V5)?;
            let mut stream = StreamWriter::try_new_with_options(&mut payload, &schema, options)?;
            stream.write(&batch_of(&schema, columns, delta.len())?)?;
            stream.finish()?;
        }
        Ok(framed(&payload))
    }

    fn decode(payload: &[u8]) -> Result<Self> {
        let (line, mut streams) = payload.split_at(memchr::memchr(b'\n', payload).map_or(0, |end| end + 1));
        let Contents { number, changes, note } = serde_json::from_slice(line).map_err(Error::storage)?;
        let decode = |change: Change| {
            let mut batches = StreamReader::try_new(&mut streams, None)?.collect::<Result<Vec<_>, _>>()?;
            let mut batch = batches.pop().ok_or_else(|| Error::storage("a change has no rows"))?;
            let mut side = |is_there: bool| is_there.then(|| batch.remove_column(batch.num_columns() - 1));
            let (watermarks, weights) = (side(change.watermarks), side(change.weights).map(|weights| ticks(&weights)));
            Ok((change.name, Delta { batch, weights, watermarks }))
        };
        Ok(Self { number, changes: changes.into_iter().map(decode).collect::<Result<_>>()?, note })
    }
}

/// Reads the commits of a segment.
pub struct Segment {
    location: Location,
    bytes: Box<dyn Read + Send>,
    size: u64,
    /// The length of the whole frames so far.
    pub sound: u64,
    /// Whether it may end in a frame that a crash cut short.
    may_be_torn: bool,
    pub heading: Option<Heading>,
}

impl Segment {
    pub fn open(entry: &Entry, may_be_torn: bool) -> Result<Self> {
        let (location, bytes) = (entry.location.clone(), Box::new(entry.open()?.reader(0)));
        let mut segment = Self { location, bytes, size: entry.size, sound: 0, may_be_torn, heading: None };
        let heading = segment.next_frame()?.map(|payload| serde_json::from_slice(&payload)).transpose();
        segment.heading = heading.map_err(|error| damaged(&entry.location, error))?;
        Ok(segment)
    }

    pub fn next_commit(&mut self) -> Result<Option<Commit>> {
        let commit = self.next_frame()?.map(|payload| Commit::decode(&payload)).transpose();
        commit.map_err(|error| damaged(&self.location, error.message()))
    }

    fn take(&mut self, count: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count.min(self.size) as usize);
        self.bytes.by_ref().take(count).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn next_frame(&mut self) -> Result<Option<Vec<u8>>> {
        let mut last = self.take(HEAD_BYTES as u64)?;
        let mut is_cut = last.len() < HEAD_BYTES;
        if last.is_empty() {
            return Ok(None);
        } else if !is_cut && crc32fast::hash(&last[..12]).to_le_bytes() == last[12..] {
            let length = u64::from_le_bytes(std::array::from_fn(|index| last[index]));
            let head = std::mem::replace(&mut last, self.take(length.saturating_add(1))?);
            is_cut = last.len() as u64 <= length;
            if let Some((&END, payload)) = last.split_last()
                && !is_cut
                && crc32fast::hash(payload).to_le_bytes() == head[8..12]
            {
                self.sound += (HEAD_BYTES + last.len()) as u64;
                last.pop();
                return Ok(Some(last));
            }
        }
        // After a power cut a file may have grown by blocks that were never filled.
        let is_torn = is_cut || (last.ends_with(&[0]) && self.take(self.size)?.iter().all(|&byte| byte == 0));
        if is_torn && self.may_be_torn {
            return Ok(None);
        }
        let fault = if is_cut { "is cut short" } else { "does not match its checksum" };
        Err(damaged(&self.location, format!("the record at byte {} {fault}", self.sound)))
    }
}
