//! A temporary file that holds batches, in Arrow's IPC format, while there is no memory for them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::CompressionType;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use parking_lot::Mutex;

use crate::delta::{Delta, batch_of, bytes_of};
use crate::error::{Error, Result};
use crate::time::ticks;

const WEIGHTS: &str = "weights";
const WATERMARKS: &str = "watermarks";

/// The file is made when it is first needed, and has no name, so it goes with the process.
#[derive(Debug, Clone, Default)]
pub struct Disk(Arc<Mutex<Space>>);

#[derive(Debug, Default)]
struct Space {
    file: Option<File>,
    end: u64,
    /// The offsets of unused extents, by their length, which is a power of two.
    free: HashMap<usize, Vec<u64>>,
}

#[derive(Debug)]
struct Extent {
    disk: Disk,
    offset: u64,
    length: usize,
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.disk.0.lock().free.entry(self.length.next_power_of_two()).or_default().push(self.offset);
    }
}

/// Rows put aside, in memory or on disk.
#[derive(Debug, Clone)]
pub struct Stash(Place);

#[derive(Debug, Clone)]
enum Place {
    Memory(Delta),
    Disk { extent: Arc<Extent>, schema: SchemaRef },
}

pub fn cannot_spill(cause: impl std::fmt::Display) -> Error {
    Error::io(format!("cannot spill to {}: {cause}", std::env::temp_dir().display()))
        .with_hint("free some space there, point TMPDIR at another folder, or raise the memory limit")
}

impl Disk {
    fn write(&self, bytes: &[u8]) -> std::io::Result<Extent> {
        let Space { file, end, free } = &mut *self.0.lock();
        let file = match file {
            Some(file) => file,
            None => file.insert(tempfile::tempfile()?),
        };
        let room = bytes.len().next_power_of_two();
        let offset =
            free.get_mut(&room).and_then(Vec::pop).unwrap_or_else(|| std::mem::replace(end, *end + room as u64));
        file.seek(SeekFrom::Start(offset))?;
        file.write_all(bytes)?;
        Ok(Extent { disk: self.clone(), offset, length: bytes.len() })
    }
}

impl Extent {
    fn read(&self) -> std::io::Result<Buffer> {
        let mut bytes = arrow::buffer::MutableBuffer::from_len_zeroed(self.length);
        if let Some(file) = &mut self.disk.0.lock().file {
            file.seek(SeekFrom::Start(self.offset))?;
            file.read_exact(&mut bytes)?;
        }
        Ok(bytes.into())
    }
}

impl Stash {
    /// Puts the rows on `disk`, or keeps them in memory if there is none.
    pub fn new(delta: impl Into<Delta>, disk: Option<&Disk>) -> Result<Self> {
        let delta = delta.into();
        let Some(disk) = disk else { return Ok(Self(Place::Memory(delta))) };
        let extent = Arc::new(disk.write(&encode(&delta, None)?).map_err(cannot_spill)?);
        Ok(Self(Place::Disk { extent, schema: delta.batch.schema() }))
    }

    pub fn delta(&self) -> Result<Delta> {
        match &self.0 {
            Place::Memory(delta) => Ok(delta.clone()),
            Place::Disk { extent, schema } => {
                let delta = decode(extent.read().map_err(cannot_spill)?)?;
                delta.with_columns(schema, delta.batch.columns().to_vec())
            }
        }
    }

    pub fn batch(&self) -> Result<RecordBatch> {
        Ok(self.delta()?.batch)
    }

    pub fn bytes_on_disk(&self) -> usize {
        match &self.0 {
            Place::Memory(_) => 0,
            Place::Disk { extent, .. } => extent.length,
        }
    }
}

/// The rows in Arrow's IPC format, with their weights and watermarks as last columns.
pub fn encode(delta: &Delta, compression: Option<CompressionType>) -> Result<Vec<u8>> {
    let weights = delta.weights.clone().map(|weights| Arc::new(Int64Array::new(weights, None)) as ArrayRef);
    let (mut fields, mut columns, mut sides) = (Vec::new(), Vec::new(), HashMap::new());
    for (field, column) in delta.batch.schema_ref().fields().iter().zip(delta.batch.columns()) {
        fields.push(Field::clone(field).with_data_type(column.data_type().clone()));
        columns.push(without_unused_text(column)?);
    }
    for (name, side) in [(WEIGHTS, weights), (WATERMARKS, delta.watermarks.clone())] {
        let Some(side) = side else { continue };
        fields.push(Field::new(name, side.data_type().clone(), true));
        columns.push(side);
        sides.insert(name.to_string(), String::new());
    }
    let batch = batch_of(&Arc::new(Schema::new_with_metadata(fields, sides)), columns, delta.len())?;
    let options = IpcWriteOptions::default().try_with_compression(compression)?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), batch.schema_ref(), options)?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

/// Reads what [`encode`] gave.
pub fn decode(mut bytes: Buffer) -> Result<Delta> {
    let batch = StreamDecoder::new().decode(&mut bytes)?.ok_or_else(|| Error::internal("encoded rows are missing"))?;
    let (schema, mut columns, rows) = batch.into_parts();
    let mut side = |name| schema.metadata().contains_key(name).then(|| columns.pop()).flatten();
    let (watermarks, weights) = (side(WATERMARKS), side(WEIGHTS).map(|weights| ticks(&weights)));
    let schema = Arc::new(Schema::new(&schema.fields()[..columns.len()]));
    Ok(Delta { batch: batch_of(&schema, columns, rows)?, weights, watermarks })
}

/// A few views can refer to large buffers, which would be written whole.
fn without_unused_text(column: &ArrayRef) -> Result<ArrayRef> {
    Ok(match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        nested if nested.is_nested() => {
            let data = column.to_data();
            let child =
                |child: &arrow::array::ArrayData| Ok(without_unused_text(&make_array(child.clone()))?.to_data());
            let children = data.child_data().iter().map(child).collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => column.clone(),
    })
}

/// The rows in pieces of about `bytes` that share no buffers, which DataFusion would count in full for each.
pub fn detached(batch: RecordBatch, bytes: usize) -> impl Iterator<Item = Result<RecordBatch>> {
    let all = Delta::from(batch);
    let rows = all.len().div_ceil(bytes_of(&all).div_ceil(bytes).max(1)).max(1);
    (0..all.len()).step_by(rows).map(move |start| {
        let piece = all.take(&(start as u32..all.len().min(start + rows) as u32).collect())?.batch;
        let columns = piece.columns().iter().map(without_unused_text).collect::<Result<_>>()?;
        batch_of(piece.schema_ref(), columns, piece.num_rows())
    })
}
