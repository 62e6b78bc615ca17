//! Where the rows of a job or an `EMIT` query go.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use super::Watch;
use super::feed::{Feed, Feeds};
use crate::connectors::Sink;
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::time::{END, START, Time};

pub enum Output {
    Feed(u64),
    Sink(Box<dyn Sink>),
    /// A query's reader. `step` gathers a step's rows. Only a query with a thread of its own `may_wait` for room.
    Reader {
        watch: Arc<Watch>,
        step: Vec<RecordBatch>,
        may_wait: bool,
    },
}

/// The commit that a step belongs to, and the time of day.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub commit: u64,
    pub now: Time,
}

pub fn with_op_column(schema: &Schema) -> Result<SchemaRef> {
    if schema.fields().iter().any(|field| field.name() == "_op") {
        return Err(Error::sql("EMIT CHANGES adds the column _op, and the query has one already")
            .with_hint("rename it with AS, or leave it out with * EXCEPT (_op)"));
    }
    let op = Arc::new(Field::new("_op", DataType::Utf8View, true));
    Ok(Arc::new(Schema::new([op].iter().chain(schema.fields()).cloned().collect::<Vec<_>>())))
}

/// A root's rows under the output's `schema`. Where that has one more column, the weights turn into `_op`.
pub fn present(delta: Delta, schema: &SchemaRef) -> Result<Delta> {
    if schema.fields().len() == delta.batch.num_columns() {
        return delta.with_columns(schema, delta.batch.columns().to_vec());
    }
    let delta = delta.unit_weights()?;
    let ops =
        StringViewArray::from_iter_values((0..delta.len()).map(|row| if delta.weight(row) > 0 { "+" } else { "-" }));
    let columns = [Arc::new(ops) as ArrayRef].into_iter().chain(delta.batch.columns().iter().cloned()).collect();
    Ok(Delta { batch: batch_of(schema, columns, delta.len())?, weights: None, watermarks: delta.watermarks })
}

pub fn feed_of(feeds: &mut Feeds, id: u64) -> Result<&mut Feed> {
    feeds.get_mut(&id).ok_or_else(|| Error::sql("a table, stream or view was dropped or replaced while it was in use"))
}

impl Output {
    /// Whether it has room for another step.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Feed(_) => true,
            Self::Sink(sink) => sink.is_ready(),
            Self::Reader { watch, .. } => !watch.is_full() && watch.control.check().is_ok(),
        }
    }

    /// Whether committed rows are still on their way. An error says that they cannot arrive.
    pub fn is_delivering(&self) -> Result<bool> {
        if let Self::Sink(sink) = self { sink.is_delivering() } else { Ok(false) }
    }

    pub fn write(&mut self, delta: Delta, feeds: &mut Feeds, moment: Moment) -> Result<()> {
        match self {
            Self::Feed(id) => {
                let feed = feed_of(feeds, *id)?;
                let before = feed.charge.bytes();
                feed.append(moment.commit, delta, moment.now)?;
                feed.charge.check_growth(before)
            }
            Self::Sink(sink) => sink.write(&delta),
            Self::Reader { step, .. } => {
                step.push(delta.unit_weights()?.batch);
                let is_large =
                    step.len() >= 1024 || step.iter().map(RecordBatch::num_rows).sum::<usize>() >= BATCH_ROWS;
                if is_large { self.hand_over() } else { Ok(()) }
            }
        }
    }

    /// Ends a step, after which `bounds` hold.
    pub fn end_step(&mut self, bounds: &[Time], has_ended: bool, feeds: &mut Feeds, moment: Moment) -> Result<()> {
        let Self::Feed(id) = self else { return self.hand_over() };
        let feed = feed_of(feeds, *id)?;
        let bound = |index| if has_ended { END } else { bounds.get(index).copied().unwrap_or(START) };
        feed.move_on(moment.commit, &(0..feed.plan.bounds).map(bound).collect::<Vec<_>>())
    }

    fn hand_over(&mut self) -> Result<()> {
        let Self::Reader { watch, step, may_wait } = self else { return Ok(()) };
        match &std::mem::take(step)[..] {
            [] => return Ok(()),
            [only] => watch.send(only.clone())?,
            all => watch.send(concat_batches(all[0].schema_ref(), all)?)?,
        }
        if *may_wait { watch.wait_for_room() } else { Ok(()) }
    }
}
