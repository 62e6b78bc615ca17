//! How rows travel: a batch, with weights where the relation changes and watermarks where a row may be late.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{FilterBuilder, concat, concat_batches, take, take_arrays};
use arrow::datatypes::{DataType, SchemaRef};

use crate::error::Result;

/// The most rows that an operator should put in one batch.
pub const BATCH_ROWS: usize = 32_768;

/// Rows added to or withdrawn from a relation, in order.
#[derive(Debug, Clone)]
pub struct Delta {
    pub batch: RecordBatch,
    /// How many copies of each row are added or, when negative, withdrawn. Never zero. `None`: each is added once,
    /// which is all that a relation that only grows ever sends.
    pub weights: Option<ScalarBuffer<i64>>,
    /// Each row's `_watermark`, as timestamps. `None` where no row is behind its watermark, so none can be late.
    pub watermarks: Option<ArrayRef>,
}

/// A batch of `rows` rows, which may have no columns.
pub fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

/// The same values, holding on to little more memory than they need.
pub fn compacted(column: &ArrayRef) -> Result<ArrayRef> {
    let is_wasteful = |needed: usize| column.get_buffer_memory_size() > needed + needed / 2 + 256;
    Ok(match column.data_type() {
        DataType::Utf8View if is_wasteful(16 * column.len() + column.as_string_view().total_buffer_bytes_used()) => {
            Arc::new(column.as_string_view().gc())
        }
        DataType::BinaryView if is_wasteful(16 * column.len() + column.as_binary_view().total_buffer_bytes_used()) => {
            Arc::new(column.as_binary_view().gc())
        }
        DataType::Utf8View | DataType::BinaryView => column.clone(),
        _ if is_wasteful(column.to_data().get_slice_memory_size()?) => {
            take(column, &UInt32Array::from_iter_values(0..column.len() as u32), None)?
        }
        _ => column.clone(),
    })
}

/// About how much memory the rows need, not counting the rest of the buffers that they are a slice of.
pub fn bytes_of(delta: &Delta) -> usize {
    let bytes = |column: &ArrayRef| match column.data_type() {
        DataType::Utf8View => 16 * column.len() + column.as_string_view().total_buffer_bytes_used(),
        DataType::BinaryView => 16 * column.len() + column.as_binary_view().total_buffer_bytes_used(),
        _ => column.to_data().get_slice_memory_size().unwrap_or_default(),
    };
    delta.batch.columns().iter().map(|column| bytes(column) + 128).sum::<usize>() + 8 * delta.len()
}

impl From<RecordBatch> for Delta {
    fn from(batch: RecordBatch) -> Self {
        Self { batch, weights: None, watermarks: None }
    }
}

impl Delta {
    pub fn weighted(batch: RecordBatch, weights: Vec<i64>) -> Self {
        let plain = weights.iter().all(|&weight| weight == 1);
        Self { batch, weights: (!plain).then(|| weights.into()), watermarks: None }
    }

    pub fn len(&self) -> usize {
        self.batch.num_rows()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn weight(&self, row: usize) -> i64 {
        self.weights.as_ref().map_or(1, |weights| weights[row])
    }

    pub fn columns(&self, indices: &[usize]) -> Vec<ArrayRef> {
        indices.iter().map(|&index| self.batch.column(index).clone()).collect()
    }

    /// The same rows with other columns.
    pub fn with_columns(&self, schema: &SchemaRef, columns: Vec<ArrayRef>) -> Result<Self> {
        let batch = batch_of(schema, columns, self.len())?;
        Ok(Self { batch, weights: self.weights.clone(), watermarks: self.watermarks.clone() })
    }

    pub fn slice(&self, offset: usize, rows: usize) -> Self {
        Self {
            batch: self.batch.slice(offset, rows),
            weights: self.weights.as_ref().map(|weights| weights.slice(offset, rows)),
            watermarks: self.watermarks.as_ref().map(|watermarks| watermarks.slice(offset, rows)),
        }
    }

    /// The rows where `keep` is true; NULL counts as false.
    pub fn filter(&self, keep: &BooleanArray) -> Result<Self> {
        if keep.true_count() == self.len() {
            return Ok(self.clone());
        }
        let builder = FilterBuilder::new(keep);
        let filter = if self.batch.num_columns() > 1 { builder.optimize() } else { builder }.build();
        self.rebuild(filter.count(), |column| Ok(filter.filter(column)?))
    }

    pub fn take(&self, rows: &UInt32Array) -> Result<Self> {
        self.rebuild(rows.len(), |column| Ok(take(column, rows, None)?))
    }

    fn rebuild(&self, rows: usize, pick: impl Fn(&dyn Array) -> Result<ArrayRef>) -> Result<Self> {
        let columns = self.batch.columns().iter().map(|column| pick(column)).collect::<Result<_>>()?;
        let weights = self.weights.as_ref().map(|weights| pick(&Int64Array::new(weights.clone(), None))).transpose()?;
        Ok(Self {
            batch: batch_of(self.batch.schema_ref(), columns, rows)?,
            weights: weights.map(|weights| crate::time::ticks(&weights)),
            watermarks: self.watermarks.as_ref().map(|watermarks| pick(watermarks)).transpose()?,
        })
    }

    /// Joins one or more deltas of one schema end to end.
    pub fn concat(parts: &[Self]) -> Result<Self> {
        if let [only] = parts {
            return Ok(only.clone());
        }
        let batch = concat_batches(parts[0].batch.schema_ref(), parts.iter().map(|part| &part.batch))?;
        let weighted = parts.iter().any(|part| part.weights.is_some());
        let weights =
            weighted.then(|| parts.iter().flat_map(|part| (0..part.len()).map(|row| part.weight(row))).collect());
        let mut watermarks = None;
        if let Some(first) = parts.iter().find_map(|part| part.watermarks.as_ref()) {
            let each = parts.iter().map(|part| match &part.watermarks {
                Some(own) => arrow::compute::cast(own, first.data_type()),
                None => Ok(arrow::array::new_null_array(first.data_type(), part.len())),
            });
            let each = each.collect::<Result<Vec<_>, _>>()?;
            watermarks = Some(concat(&each.iter().map(AsRef::as_ref).collect::<Vec<_>>())?);
        }
        Ok(Self { batch, weights, watermarks })
    }

    /// Repeats each row as often as its weight says, so that every weight is 1 or -1.
    pub fn unit_weights(self) -> Result<Self> {
        let Some(weights) = self.weights.as_ref().filter(|weights| weights.iter().any(|weight| weight.abs() != 1))
        else {
            return Ok(self);
        };
        let copies = |(row, weight): (usize, &i64)| std::iter::repeat_n(row as u32, weight.unsigned_abs() as usize);
        let rows: UInt32Array = weights.iter().enumerate().flat_map(copies).collect();
        let signs = rows.values().iter().map(|&row| weights[row as usize].signum()).collect();
        let batch = batch_of(self.batch.schema_ref(), take_arrays(self.batch.columns(), &rows, None)?, rows.len())?;
        Ok(Self::weighted(batch, signs))
    }
}
