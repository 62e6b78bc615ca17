//! The lookup in a table on a server. Rows wait here, in order, while the table's rows for their keys are fetched, so
//! nothing blocks. An ordinary lookup over what was fetched then joins them, and serves as the cache.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, StringViewArray, UInt32Array};
use arrow::compute::{cast, partition, take_arrays};
use arrow::datatypes::{DataType, SchemaRef};

use super::{LookupJoinSpec, damaged};
use crate::connectors::{Keyed, Lookups, Source};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::operators::{Advance, Dropped, Operator, OperatorSpec, Output, Size, Transform};
use crate::state::{KeyTable, Purpose, Restored, Saver};
use crate::time::{Time, ticks, timestamps};

const TABLE: &str = "waiting_rows";

/// A [lookup](LookupJoinSpec) whose only input is the stream. Its state is the rows that wait.
#[derive(Debug, Clone)]
pub struct OutsideLookupSpec {
    pub join: LookupJoinSpec,
    pub source: Arc<dyn Source>,
    /// The source's columns to fetch, and what makes the join's table of them.
    pub read: Vec<usize>,
    pub transforms: Vec<Arc<dyn Transform>>,
    /// Pairs of a stream's column and a position in `read`. A row can match only where those are equal, once the
    /// former has the type of the latter. With none, the whole table is fetched.
    pub key: Vec<(usize, usize)>,
}

impl OutsideLookupSpec {
    fn table(&self) -> Result<&dyn Keyed> {
        self.source.keyed().ok_or_else(|| Error::internal("the table cannot be looked up"))
    }
}

impl OperatorSpec for OutsideLookupSpec {
    fn name(&self) -> &'static str {
        "outside_lookup"
    }

    fn schema(&self) -> SchemaRef {
        self.join.schema()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        Vec::new()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        let type_of = |&(_, column): &(usize, usize)| self.source.schema().field(self.read[column]).data_type().clone();
        let key_types: Vec<_> = self.key.iter().map(type_of).collect();
        Ok(Box::new(OutsideLookup {
            spec: self.clone(),
            cache: Cache::new(self, &key_types)?,
            key_types,
            lookups: None,
            waiting: VecDeque::new(),
            waiting_size: Size::default(),
            request: None,
            joining: None,
            removed: Vec::new(),
        }))
    }
}

struct OutsideLookup {
    spec: OutsideLookupSpec,
    key_types: Vec<DataType>,
    /// Begun with the first row.
    lookups: Option<Box<dyn Lookups>>,
    cache: Cache,
    /// Each with its saved rows' ids, once it has some.
    waiting: VecDeque<(Delta, Vec<u64>)>,
    waiting_size: Size,
    request: Option<Request>,
    /// Rows whose keys are all in the cache.
    joining: Option<Delta>,
    removed: Vec<u64>,
}

/// It is emptied whole when it is too old or too large, so nothing in it is older than its first request.
struct Cache {
    join: Box<dyn Operator>,
    /// The keys that were asked for, whether or not they have rows.
    asked: KeyTable,
    since: Option<Instant>,
}

struct Request {
    /// How many of the waiting deltas it is for.
    deltas: usize,
    /// Its keys have the slots from here on.
    first_slot: u32,
}

impl Cache {
    fn new(spec: &OutsideLookupSpec, key_types: &[DataType]) -> Result<Self> {
        Ok(Self { join: spec.join.create(&[])?, asked: KeyTable::new(key_types)?, since: None })
    }

    fn bytes(&self) -> usize {
        self.join.size().bytes + self.asked.bytes()
    }
}

fn size_of(delta: &Delta) -> Size {
    let bytes = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or_default();
    Size { keys: 0, rows: delta.len(), bytes: delta.batch.columns().iter().map(bytes).sum() }
}

impl OutsideLookup {
    fn wait(&mut self, delta: Delta, ids: Vec<u64>) {
        self.waiting_size += size_of(&delta);
        self.waiting.push_back((delta, ids));
    }

    /// Asks for those keys of the first waiting rows that the cache lacks. With none, the rows go on.
    fn ask(&mut self) -> Result<()> {
        let (spec, caching) = (&self.spec, self.spec.table()?.caching());
        let is_large = !spec.key.is_empty() && self.cache.bytes() > caching.bytes;
        if self.cache.since.is_some_and(|since| is_large || since.elapsed() >= caching.ttl) {
            self.cache = Cache::new(spec, &self.key_types)?;
        }
        let (mut deltas, mut rows, first_slot) = (0, 0, self.cache.asked.len() as u32);
        let mut fresh = Vec::new();
        while let Some((delta, _)) = self.waiting.get(deltas).filter(|_| rows < BATCH_ROWS) {
            let columns = spec.key.iter().zip(&self.key_types).map(|(key, to)| cast(delta.batch.column(key.0), to));
            let columns = columns.collect::<Result<Vec<_>, _>>()?;
            let new_rows = UInt32Array::from(self.cache.asked.intern(&columns, delta.len())?.fresh_rows);
            if !new_rows.is_empty() {
                fresh.push(take_arrays(&columns, &new_rows, None)?);
            }
            (deltas, rows) = (deltas + 1, rows + delta.len());
        }
        if fresh.is_empty() {
            return self.let_through(deltas);
        }
        let joined =
            |column: usize| arrow::compute::concat(&fresh.iter().map(|part| &*part[column]).collect::<Vec<_>>());
        let keys = (0..spec.key.len()).map(joined).collect::<Result<_, _>>()?;
        let start = || spec.table()?.lookups(&spec.read, &spec.key.iter().map(|key| key.1).collect::<Vec<_>>());
        let lookups = self.lookups.take().map_or_else(start, Ok)?;
        self.lookups.insert(lookups).ask(keys);
        self.cache.since.get_or_insert_with(Instant::now);
        self.request = Some(Request { deltas, first_slot });
        Ok(())
    }

    fn remember(&mut self, fetched: RecordBatch, first_slot: u32) -> Result<()> {
        // The server may take more keys for equal than these, and would then send a row with each of them.
        let mut rows = Delta::from(fetched);
        let keys: Vec<_> = self.spec.key.iter().map(|key| rows.batch.column(key.1).clone()).collect();
        let (slots, asked) = (self.cache.asked.find(&keys, rows.len())?, first_slot..self.cache.asked.len() as u32);
        rows = rows.filter(&BooleanArray::from(slots.iter().map(|slot| asked.contains(slot)).collect::<Vec<_>>()))?;
        for transform in &self.spec.transforms {
            if !rows.is_empty() {
                rows = transform.apply(&rows, &mut Dropped::default())?;
            }
        }
        // A table's rows give no output.
        let mut rest = Some(rows);
        while let Some(rows) = rest {
            rest = self.cache.join.step(1, rows, &mut Output::default())?;
        }
        self.cache.join.advance(&[], &mut Output::default()).map(drop)
    }

    fn let_through(&mut self, count: usize) -> Result<()> {
        let (deltas, ids): (Vec<_>, Vec<_>) = self.waiting.drain(..count).unzip();
        for size in deltas.iter().map(size_of) {
            self.waiting_size.rows -= size.rows;
            self.waiting_size.bytes -= size.bytes;
        }
        self.removed.extend(ids.into_iter().flatten());
        self.joining = Some(Delta::concat(&deltas)?);
        Ok(())
    }
}

impl Operator for OutsideLookup {
    fn step(&mut self, _: usize, delta: Delta, _: &mut Output) -> Result<Option<Delta>> {
        for start in (0..delta.len()).step_by(BATCH_ROWS) {
            self.wait(delta.slice(start, BATCH_ROWS.min(delta.len() - start)), Vec::new());
        }
        Ok(None)
    }

    fn advance(&mut self, _: &[Time], output: &mut Output) -> Result<Advance> {
        while !output.is_full() {
            if let Some(rows) = self.joining.take() {
                self.joining = self.cache.join.step(0, rows, output)?;
            } else if let (Some(&Request { deltas, first_slot }), Some(lookups)) =
                (self.request.as_ref(), &mut self.lookups)
            {
                let Some(fetched) = lookups.answer()? else { return Ok(Advance::DONE) };
                self.request = None;
                fetched.into_iter().try_for_each(|rows| self.remember(rows, first_slot))?;
                self.let_through(deltas)?;
            } else if self.waiting.is_empty() {
                return Ok(Advance::DONE);
            } else {
                self.ask()?;
            }
        }
        Ok(Advance::More)
    }

    fn waiting_rows(&self) -> usize {
        self.waiting_size.rows
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        if !matches!(saver.purpose, Purpose::Inspect) && !self.removed.is_empty() {
            saver.target.remove(TABLE, std::mem::take(&mut self.removed))?;
        }
        let fields = self.spec.join.pairing.inputs[0].fields();
        for (delta, ids) in &mut self.waiting {
            let rows = delta.len();
            if let Purpose::Snapshot(next) = saver.purpose {
                if !ids.is_empty() {
                    continue;
                }
                *ids = (next.fetch_add(rows as u64, Ordering::Relaxed)..).take(rows).collect();
            }
            // The type of the watermarks is not known before a row has one.
            let (marks, kind) = match &delta.watermarks {
                Some(marks) => {
                    (Int64Array::new(ticks(marks), marks.nulls().cloned()), Some(marks.data_type().to_string()))
                }
                None => (Int64Array::new_null(rows), None),
            };
            let kinds: StringViewArray = std::iter::repeat_n(kind.as_deref(), rows).collect();
            let sides: [(_, ArrayRef); 2] =
                [("_watermark".into(), Arc::new(marks)), ("_watermark_type".into(), Arc::new(kinds))];
            let columns = fields.iter().map(|field| field.name().clone()).zip(delta.batch.columns().iter().cloned());
            saver.write_rows(TABLE, columns.chain(sides), if ids.is_empty() { vec![0; rows] } else { ids.clone() })?;
        }
        Ok(())
    }

    fn restore(&mut self, _: &str, Restored { columns, ids }: Restored) -> Result<()> {
        let [columns @ .., marks, kinds] = &columns[..] else { return Err(damaged()) };
        let all = Delta::from(batch_of(&self.spec.join.pairing.inputs[0], columns.to_vec(), ids.len())?);
        let names = kinds.as_string_view_opt().ok_or_else(damaged)?;
        for run in partition(std::slice::from_ref(kinds))?.ranges() {
            let (mut delta, marks) = (all.slice(run.start, run.len()), marks.slice(run.start, run.len()));
            if names.is_valid(run.start) {
                let kind = names.value(run.start).parse().ok().filter(|kind| matches!(kind, DataType::Timestamp(..)));
                delta.watermarks = Some(timestamps(&kind.ok_or_else(damaged)?, ticks(&marks), marks.nulls().cloned()));
            }
            self.wait(delta, ids[run].to_vec());
        }
        // Ids rise in the order of arrival.
        self.waiting.make_contiguous().sort_by_key(|(_, ids)| ids[0]);
        Ok(())
    }

    fn size(&self) -> Size {
        Size { keys: self.cache.asked.len(), bytes: self.waiting_size.bytes + self.cache.bytes(), ..self.waiting_size }
    }
}
