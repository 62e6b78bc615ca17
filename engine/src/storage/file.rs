//! State files: typed Parquet whose last column is `_id`, checked against the manifest before it is believed.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, Schema, SchemaRef, UInt64Type};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use roaring::RoaringTreemap as Ids;

use super::manifest::StateFile;
use super::types::{from_stored, to_stored};
use super::{Batches, damaged};
use crate::connectors::{Location, NewFile};
use crate::delta::{BATCH_ROWS, batch_of};
use crate::error::{Error, Result};

/// The key, in a file's metadata, of its rows' true schema where that differs from the stored one.
const SCHEMA_KEY: &str = "tailrace:schema";
const ROW_GROUP_BYTES: usize = 2 << 20;

pub fn ids_of(batch: &RecordBatch) -> Result<&[u64]> {
    let ids = batch.columns().last().and_then(|ids| ids.as_primitive_opt::<UInt64Type>());
    Ok(ids.ok_or_else(|| Error::internal("saved rows must end with their ids"))?.values())
}

/// Adds `ids` to `set`, a run of consecutive ones at a time.
pub fn insert_all(set: &mut Ids, ids: &[u64]) {
    for run in ids.chunk_by(|a, b| a.wrapping_add(1) == *b) {
        if let [first, .., last] = run {
            set.insert_range(first..=last);
        } else {
            set.insert(run[0]);
        }
    }
}

/// The rows whose id is not among `dead`.
pub fn without(batch: RecordBatch, dead: &Ids) -> Result<RecordBatch> {
    let ids = ids_of(&batch)?;
    let (least, greatest) = ids.iter().fold((u64::MAX, 0), |(least, greatest), &id| (least.min(id), greatest.max(id)));
    if ids.is_empty() || dead.range_cardinality(least..=greatest) == 0 {
        return Ok(batch);
    }
    let live = arrow::buffer::BooleanBuffer::collect_bool(ids.len(), |row| !dead.contains(ids[row]));
    Ok(filter_record_batch(&batch, &BooleanArray::new(live, None))?)
}

struct Summed {
    file: NewFile,
    sum: crc32fast::Hasher,
}

impl Write for Summed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.sum.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct FileWriter {
    path: String,
    pub schema: SchemaRef,
    stored: SchemaRef,
    parquet: ArrowWriter<Summed>,
    ids: Ids,
}

fn stored_columns(batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    batch.columns().iter().map(to_stored).collect()
}

impl FileWriter {
    /// A file for rows of the same schema as `like`.
    pub fn new(root: &Location, path: String, like: &RecordBatch) -> Result<Self> {
        let schema = like.schema();
        let field = |(field, column): (&Arc<Field>, ArrayRef)| {
            let nullable = field.is_nullable() || field.data_type() != column.data_type();
            field.as_ref().clone().with_data_type(column.data_type().clone()).with_nullable(nullable)
        };
        let fields: Vec<_> = schema.fields().iter().zip(stored_columns(&like.slice(0, 1))?).map(field).collect();
        let stored = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));

        // Dictionaries and statistics would cost more time than all the rest.
        let mut properties = WriterProperties::builder()
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true)
            .set_compression(Compression::SNAPPY)
            .set_write_batch_size(4096)
            .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
            .set_max_row_group_row_count(Some(8 * BATCH_ROWS));
        for leaf in ArrowSchemaConverter::new().convert(&stored)?.columns() {
            let namesakes = stored.fields().iter().filter(|field| *field.name() == leaf.path().parts()[0]).count();
            if matches!(leaf.physical_type(), Type::INT32 | Type::INT64) && namesakes == 1 && leaf.max_rep_level() == 0
            {
                properties = properties.set_column_encoding(leaf.path().clone(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        if stored != schema {
            let encoded = StreamWriter::try_new(Vec::new(), &schema)?.into_inner()?;
            let hex: String = encoded.iter().map(|byte| format!("{byte:02x}")).collect();
            properties = properties.set_key_value_metadata(Some(vec![KeyValue::new(SCHEMA_KEY.into(), hex)]));
        }
        let file = Summed { file: root.join(&path).new_file()?, sum: crc32fast::Hasher::new() };
        let parquet = ArrowWriter::try_new(file, stored.clone(), Some(properties.build()))?;
        Ok(Self { path, schema, stored, parquet, ids: Ids::new() })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        insert_all(&mut self.ids, ids_of(batch)?);
        Ok(self.parquet.write(&batch_of(&self.stored, stored_columns(batch)?, batch.num_rows())?)?)
    }

    pub fn bytes(&self) -> u64 {
        self.parquet.bytes_written() as u64
    }

    pub fn finish(mut self) -> Result<(StateFile, Ids)> {
        let rows = self.parquet.finish()?.file_metadata().num_rows() as u64;
        if rows != self.ids.len() {
            return Err(Error::internal(format!("two rows of {} have the same id", self.path)));
        }
        let Summed { file, sum } = self.parquet.inner_mut();
        file.finish()?;
        let (min_id, max_id) = (self.ids.min().unwrap_or(0), self.ids.max().unwrap_or(0));
        let (bytes, crc32) = (file.size(), sum.clone().finalize());
        Ok((StateFile { path: self.path, bytes, crc32, rows, dead_rows: 0, min_id, max_id }, self.ids))
    }
}

impl StateFile {
    /// Fails unless a file of this `size` can be the one that was written.
    pub fn check_size(&self, root: &Location, size: Option<u64>) -> Result<()> {
        match size {
            Some(size) if size == self.bytes => Ok(()),
            Some(size) => Err(damaged(&root.join(&self.path), format!("it has {size} bytes, not {}", self.bytes))),
            None => Err(damaged(&root.join(&self.path), "it is missing")),
        }
    }

    /// The file, once its size and checksum have been found right.
    pub fn fetch(&self, root: &Location) -> Result<File> {
        let (location, mut sum) = (root.join(&self.path), crc32fast::Hasher::new());
        let entry = location.stat()?;
        self.check_size(root, entry.as_ref().map(|entry| entry.size))?;
        let file = entry.map(|entry| entry.open()?.fetch(|bytes| sum.update(bytes))).transpose()?;
        file.filter(|_| sum.finalize() == self.crc32).ok_or_else(|| damaged(&location, "its checksum does not match"))
    }

    /// All its rows, dead ones too.
    pub fn read(&self, root: &Location) -> Result<Batches> {
        self.read_after(root, 0)
    }

    /// The same, but for the first `skipped`.
    pub fn read_after(&self, root: &Location, skipped: usize) -> Result<Batches> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(self.fetch(root)?)?;
        let mut pairs = builder.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let schema = match pairs.find(|pair| pair.key == SCHEMA_KEY).and_then(|pair| pair.value.as_ref()) {
            Some(hex) => {
                let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
                let encoded: Vec<u8> = (0..hex.len()).step_by(2).map_while(byte).collect();
                StreamReader::try_new(&encoded[..], None)?.schema()
            }
            None => builder.schema().clone(),
        };
        // Row groups are bounded in bytes, so this bounds a batch of wide rows too.
        let group_rows = self.rows as usize / builder.metadata().num_row_groups().max(1);
        let restored = move |batch: Result<RecordBatch, _>| {
            let batch = batch?;
            let columns = batch.columns().iter().zip(schema.fields());
            let columns = columns.map(|(column, field)| from_stored(column, field.data_type()));
            batch_of(&schema, columns.collect::<Result<_>>()?, batch.num_rows())
        };
        let builder = if skipped > 0 { builder.with_offset(skipped) } else { builder };
        Ok(Box::new(builder.with_batch_size(group_rows.clamp(1, BATCH_ROWS)).build()?.map(restored)))
    }

    pub fn read_ids(&self, root: &Location) -> Result<Ids> {
        let mut ids = Ids::new();
        if self.rows == self.max_id - self.min_id + 1 {
            ids.insert_range(self.id_range());
            return Ok(ids);
        }
        let builder = ParquetRecordBatchReaderBuilder::try_new(self.fetch(root)?)?;
        let last = ProjectionMask::roots(builder.parquet_schema(), [builder.schema().fields().len() - 1]);
        for batch in builder.with_projection(last).with_batch_size(BATCH_ROWS).build()? {
            insert_all(&mut ids, ids_of(&batch?)?);
        }
        Ok(ids)
    }
}
