//! Splits rows among shards, and puts the outputs of shards back in the order of the input.

use arrow::array::{Array, RecordBatch, UInt32Array};
use arrow::compute::interleave;

use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::state::shard_of_rows;

/// Some of a delta's rows, and the position in that delta that each has or follows from.
#[derive(Debug, Clone)]
pub struct Part {
    pub delta: Delta,
    pub rows: UInt32Array,
}

/// The rows of each shard that gets any.
pub fn split(delta: &Delta, keys: &[usize], shards: usize) -> Result<Vec<(usize, Part)>> {
    let owners = shard_of_rows(&delta.columns(keys), delta.len(), shards)?;
    let expected = delta.len() / shards + delta.len() / shards / 8;
    let mut rows: Vec<Vec<u32>> = (0..shards).map(|_| Vec::with_capacity(expected)).collect();
    owners.iter().zip(0..).for_each(|(&owner, row)| rows[owner as usize].push(row));
    let part = |(shard, rows): (usize, Vec<u32>)| {
        let rows = UInt32Array::from(rows);
        let delta = if rows.len() == delta.len() { delta.clone() } else { delta.take(&rows)? };
        Ok((shard, Part { delta, rows }))
    };
    rows.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()).map(part).collect()
}

/// Splits saved rows, which begin with their `keys` key columns.
pub fn split_saved(rows: &RecordBatch, keys: usize, shards: usize) -> Result<Vec<(usize, RecordBatch)>> {
    if shards == 1 {
        return Ok(vec![(0, rows.clone())]);
    }
    if rows.num_columns() <= keys {
        return Err(Error::storage("saved state lacks its key columns"));
    }
    let parts = split(&rows.clone().into(), &(0..keys).collect::<Vec<_>>(), shards)?;
    Ok(parts.into_iter().map(|(shard, part)| (shard, part.delta.batch)).collect())
}

/// What a shard made of `input`'s rows from `skipped` on, with its `sources` counted in the delta that was split.
pub fn following(delta: Delta, sources: Option<Vec<u32>>, input: &UInt32Array, skipped: usize) -> Result<Part> {
    let sources =
        sources.ok_or_else(|| Error::internal("an operator that keeps order did not say where rows belong"))?;
    let input = &input.values()[skipped..];
    Ok(Part { delta, rows: sources.into_iter().map(|row| input[row as usize]).collect::<Vec<_>>().into() })
}

/// Merges parts by position. Rows of one position keep the order of the parts.
pub fn merge(parts: Vec<Part>) -> Result<Option<Delta>> {
    if parts.len() < 2 {
        return Ok(parts.into_iter().next().map(|part| part.delta));
    }
    let positions = || parts.iter().flat_map(|part| part.rows.values().iter().map(|&row| row as usize));
    let mut starts = vec![0; positions().max().unwrap_or(0) + 2];
    positions().for_each(|position| starts[position + 1] += 1);
    (1..starts.len()).for_each(|position| starts[position] += starts[position - 1]);
    let mut order = vec![(0, 0); starts[starts.len() - 1]];
    for (index, part) in parts.iter().enumerate() {
        for (row, &position) in part.rows.values().iter().enumerate() {
            order[starts[position as usize]] = (index, row);
            starts[position as usize] += 1;
        }
    }
    let deltas: Vec<Delta> = parts.into_iter().map(|part| part.delta).collect();
    if deltas.iter().any(|delta| delta.weights.is_some() || delta.watermarks.is_some()) {
        let offsets = deltas.iter().scan(0, |end, delta| Some(std::mem::replace(end, *end + delta.len())));
        let offsets: Vec<usize> = offsets.collect();
        let rows: Vec<u32> = order.iter().map(|&(part, row)| (offsets[part] + row) as u32).collect();
        return Delta::concat(&deltas)?.take(&rows.into()).map(Some);
    }
    let column = |index| {
        let arrays: Vec<&dyn Array> = deltas.iter().map(|delta| delta.batch.column(index).as_ref()).collect();
        interleave(&arrays, &order)
    };
    let columns = (0..deltas[0].batch.num_columns()).map(column).collect::<Result<_, _>>()?;
    Ok(Some(batch_of(deltas[0].batch.schema_ref(), columns, order.len())?.into()))
}

/// Joins neighbouring small deltas, each of which would cost an operator as much as many rows do.
pub fn coalesce(deltas: Vec<Delta>) -> Result<Vec<Delta>> {
    if deltas.len() < 2 {
        return Ok(deltas);
    }
    let (mut joined, mut small, mut rows) = (Vec::new(), Vec::new(), 0);
    let mut deltas = deltas.into_iter().peekable();
    while let Some(delta) = deltas.next() {
        let is_small = |delta: &Delta| delta.len() < BATCH_ROWS / 8;
        rows += delta.len();
        let goes_on = is_small(&delta) && rows < BATCH_ROWS - BATCH_ROWS / 8 && deltas.peek().is_some_and(is_small);
        small.push(delta);
        if !goes_on {
            joined.push(Delta::concat(&std::mem::take(&mut small))?);
            rows = 0;
        }
    }
    Ok(joined)
}

/// Cuts rows into portions of at most `most`, whose deltas are no larger than a batch.
pub fn portions(deltas: Vec<Delta>, most: usize) -> Vec<Vec<Delta>> {
    let longest = most.min(BATCH_ROWS);
    if matches!(&deltas[..], [only] if only.len() <= longest) {
        return vec![deltas];
    }
    let (mut portions, mut room) = (Vec::<Vec<Delta>>::new(), 0);
    for delta in &deltas {
        for start in (0..delta.len()).step_by(longest) {
            let piece = delta.slice(start, longest.min(delta.len() - start));
            let rows = piece.len();
            match portions.last_mut() {
                Some(portion) if rows <= room => portion.push(piece),
                _ => {
                    portions.push(vec![piece]);
                    room = most;
                }
            }
            room -= rows;
        }
    }
    portions
}
