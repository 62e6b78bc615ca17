//! A snapshot's changes in Arrow's IPC format: the job's columns, and a last one that is false for a withdrawal.

use std::io::{self, Read, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use tempfile::SpooledTempFile;

use crate::delta::{BATCH_ROWS, Delta, batch_of, compacted};
use crate::error::{Error, Result};

/// More than this goes to a temporary file.
const MEMORY_BYTES: usize = 512 << 10;
/// Small steps are joined up to this size, since each batch has a cost of its own.
const GATHERED_BYTES: usize = 256 << 10;

pub struct Spool {
    schema: SchemaRef,
    writer: StreamWriter<Counted>,
    gathered: Vec<RecordBatch>,
    gathered_bytes: usize,
}

struct Counted {
    file: SpooledTempFile,
    bytes: u64,
}

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|&written| self.bytes += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn cannot_keep(cause: impl Into<Error>) -> Error {
    cause.into().context(format!("cannot keep the sink's rows in {}", std::env::temp_dir().display()))
}

impl Spool {
    pub fn new(columns: &Schema) -> Result<Self> {
        let added = Arc::new(Field::new("_added", DataType::Boolean, false));
        let schema = Arc::new(Schema::new(columns.fields().iter().cloned().chain([added]).collect::<Vec<_>>()));
        let writer = StreamWriter::try_new(Counted { file: SpooledTempFile::new(MEMORY_BYTES), bytes: 0 }, &schema)?;
        Ok(Self { schema, writer, gathered: Vec::new(), gathered_bytes: 0 })
    }

    pub fn write(&mut self, delta: &Delta) -> Result<()> {
        for start in (0..delta.len()).step_by(BATCH_ROWS) {
            let part = delta.slice(start, BATCH_ROWS.min(delta.len() - start));
            let added = BooleanArray::new(BooleanBuffer::collect_bool(part.len(), |row| part.weight(row) > 0), None);
            let columns = part.batch.columns().iter().map(compacted).chain([Ok(Arc::new(added) as ArrayRef)]);
            let batch = batch_of(&self.schema, columns.collect::<Result<_>>()?, part.len())?;
            self.gathered_bytes += batch.get_array_memory_size();
            self.gathered.push(batch);
            if self.gathered_bytes >= GATHERED_BYTES {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let batch = arrow::compute::concat_batches(&self.schema, &std::mem::take(&mut self.gathered))?;
        self.gathered_bytes = 0;
        self.writer.write(&batch).map_err(cannot_keep)
    }

    pub fn bytes(&self) -> u64 {
        self.writer.get_ref().bytes
    }

    /// The whole, and its size.
    pub fn finish(mut self) -> Result<(SpooledTempFile, u64)> {
        self.flush()?;
        let Counted { file, bytes } = self.writer.into_inner().map_err(cannot_keep)?;
        Ok((file, bytes))
    }
}

/// Rows of a spool.
pub struct Changes {
    pub columns: Vec<ArrayRef>,
    pub added: BooleanBuffer,
    pub bytes: usize,
}

/// The names of a spool's columns, and its rows.
pub fn read(spooled: impl Read) -> Result<(Vec<String>, impl Iterator<Item = Result<Changes>>)> {
    let reader = StreamReader::try_new_buffered(spooled, None)?;
    let mut names: Vec<_> = reader.schema().fields().iter().map(|field| field.name().clone()).collect();
    names.pop();
    let changes = |batch: RecordBatch| {
        let mut columns = batch.columns().to_vec();
        let added = columns.pop().and_then(|added| Some(added.as_boolean_opt()?.values().clone()));
        let added = added.ok_or_else(|| Error::storage("the sink's waiting rows are damaged"))?;
        // All columns share one buffer.
        let bytes = columns.iter().map(|column| column.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?;
        Ok(Changes { columns, added, bytes })
    };
    Ok((names, reader.map(move |batch| changes(batch?))))
}
