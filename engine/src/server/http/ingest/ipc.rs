//! A body in Arrow's IPC format. Its lengths are the sender's word, so they are checked before anything is allocated.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, AsArray, RecordBatch, make_array};
use arrow::buffer::Buffer;
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, concat_batches, sum, take};
use arrow::datatypes::{DataType, Int64Type};
use arrow::ipc::reader::StreamDecoder;

use super::{check_cells, unknown_column};
use crate::database::serving::Writable;
use crate::error::{Error, Result, guarded};

/// Begins the file format, which then goes on as a stream.
const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
const CONTINUATION: &[u8] = &[0xff; 4];
/// Dictionaries and views may repeat values up to this many times the body's size, or up to this many bytes.
const MOST_GROWTH: usize = 16;
const USUAL_BYTES: usize = 64 << 20;

pub fn is_arrow(body: &[u8]) -> bool {
    body.starts_with(FILE_MAGIC) || body.starts_with(CONTINUATION)
}

pub fn in_row(error: Error, row: usize) -> Error {
    error.context(format!("row {}", row + 1))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("the body is not valid Arrow IPC: {cause}"))
}

/// All rows, with the columns that `writable` has.
pub fn read(body: Vec<u8>, writable: &Writable, ignores_unknown: bool) -> Result<RecordBatch> {
    let size = body.len();
    // Writers pad the magic to their own alignment.
    let padded = |rest: &[u8]| FILE_MAGIC.len() + rest.iter().take_while(|&&byte| byte == 0).count() / 8 * 8;
    let start = body.strip_prefix(FILE_MAGIC).map_or(0, padded);
    let stream_length = stream_length(&body[start..])?;
    let (mut rest, mut decoder) =
        (Buffer::from_vec(body).slice_with_length(start, stream_length), StreamDecoder::new());
    let decode = || {
        let batches = std::iter::from_fn(|| decoder.decode(&mut rest).transpose()).collect::<Result<Vec<_>, _>>()?;
        Ok(decoder.finish().map(|()| batches)?)
    };
    let batches = guarded(decode).map_err(|error| damaged(error.message()))?;
    let schema = decoder.schema().ok_or_else(|| damaged("it has no schema"))?;
    check_cells(batches.iter().map(RecordBatch::num_rows).fold(0, usize::saturating_add), writable, size)?;
    let mut known = Vec::new();
    for (index, field) in schema.fields().iter().enumerate() {
        match unknown_column(writable, field.name()) {
            Some(error) if !ignores_unknown => return Err(error),
            Some(_) => {}
            None => known.push(index),
        }
    }
    let batches = batches.iter().map(|batch| batch.project(&known)).collect::<Result<Vec<_>, _>>()?;
    let mut columns = batches.iter().flat_map(RecordBatch::columns);
    let grown = columns
        .try_fold(0, |bytes: usize, column| plain_bytes(&column.to_data()).map(|own| bytes.saturating_add(own)))?;
    if grown > USUAL_BYTES.max(size.saturating_mul(MOST_GROWTH)) {
        return Err(
            Error::data(format!("the body's values would fill {} MB", grown >> 20)).with_hint("send fewer rows")
        );
    }
    Ok(concat_batches(&Arc::new(schema.project(&known)?), &batches)?)
}

/// The length of the messages up to the end-of-stream mark, all of which are whole and uncompressed.
fn stream_length(bytes: &[u8]) -> Result<usize> {
    let (mut rest, cut_short) = (bytes, || damaged("it is cut short"));
    while !rest.is_empty() {
        let (size, after) =
            rest.strip_prefix(CONTINUATION).unwrap_or(rest).split_first_chunk().ok_or_else(cut_short)?;
        let (header, after) = after.split_at_checked(u32::from_le_bytes(*size) as usize).ok_or_else(cut_short)?;
        if header.is_empty() {
            if after.starts_with(CONTINUATION) {
                return Err(damaged("a second stream follows the first"));
            }
            return Ok(bytes.len() - after.len());
        }
        let message = arrow::ipc::root_as_message(header).map_err(|_| damaged("a message cannot be read"))?;
        let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
        if batch.is_some_and(|batch| batch.compression().is_some()) {
            return Err(Error::data("the body's Arrow buffers are compressed")
                .with_hint("write them uncompressed; the whole body may be in gzip"));
        }
        let is_inside = |buffer: &arrow::ipc::Buffer| {
            buffer.offset() >= 0
                && (0..=message.bodyLength().saturating_sub(buffer.offset())).contains(&buffer.length())
        };
        if !batch.and_then(|batch| batch.buffers()).is_none_or(|buffers| buffers.iter().all(is_inside)) {
            return Err(damaged("a buffer lies outside its message"));
        }
        rest = usize::try_from(message.bodyLength()).ok().and_then(|size| after.get(size..)).ok_or_else(cut_short)?;
    }
    Ok(bytes.len())
}

/// About the room that a column takes once nothing in it is shared.
fn plain_bytes(data: &ArrayData) -> Result<usize> {
    let column = make_array(data.clone());
    let values = match data.data_type() {
        DataType::Utf8View => column.as_string_view().total_buffer_bytes_used(),
        DataType::BinaryView => column.as_binary_view().total_buffer_bytes_used(),
        DataType::Dictionary(_, values) if values.is_string() || values.is_binary() => {
            let dictionary = column.as_any_dictionary();
            let lengths = cast(&length(dictionary.values())?, &DataType::Int64)?;
            sum(take(&lengths, dictionary.keys(), None)?.as_primitive::<Int64Type>()).unwrap_or(0) as usize
        }
        DataType::Dictionary(_, values) if values.is_primitive() => 0,
        kind @ (DataType::Dictionary(..)
        | DataType::RunEndEncoded(..)
        | DataType::ListView(_)
        | DataType::LargeListView(_)
        | DataType::Union(..)) => {
            return Err(
                Error::data(format!("a column of type {kind} cannot be read")).with_hint("cast it to a plain type")
            );
        }
        _ => {
            let own = data.buffers().iter().map(Buffer::len).sum();
            data.child_data()
                .iter()
                .try_fold(own, |all: usize, child| plain_bytes(child).map(|own| all.saturating_add(own)))?
        }
    };
    Ok(values.saturating_add(column.len()))
}
