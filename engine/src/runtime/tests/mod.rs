//! Plans made by hand, over a source in memory.

mod collected;
mod dataflows;
mod physical;
mod scans;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringViewArray, TimestampMillisecondArray};
use arrow::datatypes::{Schema, SchemaRef, TimeUnit};
use datafusion::common::JoinType;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::physical_expr::expressions::col;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::connectors::{Chunk, Origin, Read, ReadRequest, Reader, Source};
use crate::error::Error;
use crate::operators::call::CallSpec;
use crate::operators::join::{JoinColumn, JoinSpec, Pairing};
use crate::operators::reorder::ReorderSpec;
use crate::operators::testing::{net_rows, rows, weighted_rows};
use crate::operators::{Dropped, OperatorSpec, Transform};
use crate::plan::{Bound, EventTime, FeedSpec, Kind, Node, ScanSpec, Stateful};
use crate::state::{Restored, SavedRows};
use crate::time::{SECOND, Time};

/// A key, a time in seconds and a value.
type Row = (i64, Option<i64>, i64);

fn batch(rows: &[Row]) -> RecordBatch {
    let key = |row: &Row| format!("a key that is long {}", row.0);
    let times: TimestampMillisecondArray = rows.iter().map(|row| row.1.map(|time| time * 1000)).collect();
    let columns: [(_, ArrayRef, _); 3] = [
        ("k", Arc::new(StringViewArray::from_iter_values(rows.iter().map(key))), true),
        ("ts", Arc::new(times), true),
        ("v", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.2))), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// Rows with these times, whose values count from `first`.
fn at(times: &[i64], first: i64) -> Vec<Row> {
    times.iter().zip(first..).map(|(&time, value)| (0, Some(time), value)).collect()
}

/// Partitions that a test can add to.
#[derive(Debug, Clone, Default)]
struct Partitions(Arc<Mutex<Vec<Vec<Row>>>>);

impl Partitions {
    fn of(partitions: impl Into<Vec<Vec<Row>>>) -> Self {
        Self(Arc::new(Mutex::new(partitions.into())))
    }

    fn add(&self, partition: usize, rows: Vec<Row>) {
        let mut all = self.0.lock();
        let count = all.len().max(partition + 1);
        all.resize(count, Vec::new());
        all[partition].extend(rows);
    }
}

struct PartitionsReader {
    source: Partitions,
    names: Vec<String>,
    read: Vec<usize>,
    waits: bool,
}

impl Source for Partitions {
    fn schema(&self) -> SchemaRef {
        batch(&[]).schema()
    }

    fn hidden_columns(&self) -> usize {
        0
    }

    fn is_partitioned(&self) -> bool {
        true
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        let read = request.position.map_or(Vec::new(), |position| serde_json::from_value(position).unwrap());
        let waits = request.follow && !request.until_caught_up;
        Ok(Box::new(PartitionsReader { source: self.clone(), names: Vec::new(), read, waits }))
    }
}

impl Reader for PartitionsReader {
    fn partitions(&mut self) -> Result<&[String]> {
        self.names = (0..self.source.0.lock().len()).map(|partition| format!("part-{partition}")).collect();
        self.read.resize(self.names.len(), 0);
        Ok(&self.names)
    }

    fn read(&mut self, partition: usize, most: usize) -> Result<Read> {
        let (all, first) = (self.source.0.lock(), self.read[partition]);
        let rows = &all[partition][first..all[partition].len().min(first + most)];
        self.read[partition] += rows.len();
        let name = self.names[partition].as_str().into();
        let origin = Origin { name, counted: "line", first: first as u64 + 1, numbers: None };
        Ok(match rows {
            [] if self.waits => Read::Nothing,
            [] => Read::End,
            rows => Read::Rows(Chunk { batch: batch(rows), origin, bad: Vec::new() }),
        })
    }

    fn position(&self) -> Value {
        json!(self.read)
    }

    fn progress(&self) -> (u64, u64) {
        (self.read.iter().sum::<usize>() as u64, self.source.0.lock().iter().map(Vec::len).sum::<usize>() as u64)
    }
}

fn node(kind: Kind, inputs: &[&Arc<Node>], schema: SchemaRef) -> Arc<Node> {
    let least = |index| Bound::Least((0..inputs.len()).map(|input| Bound::Input { input, index }).collect());
    Arc::new(Node {
        kind,
        inputs: inputs.iter().map(|&input| input.clone()).collect(),
        schema,
        changing: inputs.iter().any(|input| input.changing),
        bounds: if inputs.is_empty() { Vec::new() } else { vec![least(0), least(1)] },
        meaning: 1 + inputs.iter().map(|input| input.meaning).sum::<u64>(),
    })
}

fn scan_with(source: &Partitions, delay: i64, adjust: impl FnOnce(&mut ScanSpec)) -> Arc<Node> {
    let schema = source.schema();
    let mut spec = ScanSpec {
        name: "events".into(),
        source: Arc::new(source.clone()),
        policy: Default::default(),
        read: vec![0, 1, 2],
        columns: ["k", "ts", "v"].map(|name| col(name, &schema).unwrap()).into(),
        event_time: Some(EventTime { expression: col("ts", &schema).unwrap(), delay: Some(seconds(delay)) }),
        shows_watermark: false,
        marks_timeless: true,
        is_table: false,
    };
    adjust(&mut spec);
    node(Kind::Scan(Box::new(spec)), &[], schema)
}

fn scan(source: &Partitions, delay: i64) -> Arc<Node> {
    scan_with(source, delay, |_| {})
}

fn feed(name: &str) -> Arc<Node> {
    let spec = FeedSpec { name: name.into(), columns: vec![0, 1, 2], bounds: 2, looked_up: false };
    Arc::new(Node { changing: true, ..Node::clone(&node(Kind::Feed(spec), &[], batch(&[]).schema())) })
}

fn stateful(spec: impl OperatorSpec + 'static, inputs: &[&Arc<Node>], watermarks: Vec<Bound>) -> Arc<Node> {
    let (schema, id) = (spec.schema(), spec.name().to_string());
    let stateful = Stateful { spec: Arc::new(spec), id, watermarks, detail: "by \"k\"".into(), bounded_by: None };
    node(Kind::Stateful(stateful), inputs, schema)
}

fn reorder(input: &Arc<Node>) -> Arc<Node> {
    let spec = ReorderSpec { schema: input.schema.clone(), time: 1, then_by: Vec::new(), keep_timeless: false };
    stateful(spec, &[input], vec![Bound::Input { input: 0, index: 1 }])
}

/// Numbers each key's rows, and keeps their order.
fn counter(input: &Arc<Node>) -> Arc<Node> {
    let call = tailrace_udfs::Registry::default().bind("counter", &[], Some(TimeUnit::Millisecond)).unwrap();
    let spec = CallSpec {
        input: input.schema.clone(),
        call: Arc::new(call),
        keys: vec![0],
        arguments: Vec::new(),
        time: None,
        ttl: None,
        passed: vec![0, 1, 2],
        needed: vec![0],
        changing: false,
    };
    stateful(spec, &[input], Vec::new())
}

/// The values of the pairs with equal keys.
fn join(left: &Arc<Node>, right: &Arc<Node>) -> Arc<Node> {
    let value = |name| left.schema.field(2).clone().with_name(name);
    let pairing = Pairing {
        kind: JoinType::Inner,
        inputs: [left.schema.clone(), right.schema.clone()],
        keys: [vec![0], vec![0]],
        nulls_equal: false,
        condition: None,
        output: vec![JoinColumn::Left(2), JoinColumn::Right(2)],
        schema: Arc::new(Schema::new(vec![value("a"), value("b")])),
    };
    let (changing, emit) = ([left.changing, right.changing], crate::operators::Emit::Changes);
    let ended = [0, 1].map(|input| Bound::Input { input, index: 0 });
    stateful(JoinSpec { pairing, changing, null_aware: false, clock: None, emit }, &[left, right], ended.into())
}

/// Passes rows on, unless a function of their values fails.
#[derive(Debug)]
struct Check(fn(i64) -> Result<()>);

impl Transform for Check {
    fn apply(&self, delta: &Delta, _: &mut Dropped) -> Result<Delta> {
        crate::time::ticks(delta.batch.column(2)).iter().try_for_each(|&value| self.0(value))?;
        Ok(delta.clone())
    }

    fn describe(&self) -> String {
        "Check".into()
    }
}

fn check(input: &Arc<Node>, check: fn(i64) -> Result<()>) -> Arc<Node> {
    node(Kind::Transform(Arc::new(Check(check))), &[input], input.schema.clone())
}

fn seconds(count: i64) -> Time {
    Time::from(count) * SECOND
}

fn environment(threads: usize, step_rows: usize) -> Environment {
    Environment { step_rows, ..Environment::new(Pool::new(threads)) }
}

fn limited(bytes: usize, step_rows: usize) -> Environment {
    Environment { memory: Arc::new(GreedyMemoryPool::new(bytes)), ..environment(2, step_rows) }
}

fn into(output: &mut Vec<Delta>) -> impl FnMut(Delta) -> Result<()> {
    |delta| {
        output.push(delta);
        Ok(())
    }
}

/// Steps until there is nothing more to read.
fn drain(flow: &mut Dataflow) -> Result<Vec<Delta>> {
    let mut output = Vec::new();
    while flow.step(&mut into(&mut output))? == Status::Worked {}
    Ok(output)
}

fn replay(root: &Arc<Node>, environment: &Environment) -> Result<Vec<Delta>> {
    drain(&mut Dataflow::new(root, environment, Reading::default(), None)?)
}

fn values(deltas: &[Delta]) -> Vec<i64> {
    deltas.iter().flat_map(|delta| crate::time::ticks(delta.batch.column(2)).to_vec()).collect()
}

/// Snapshots, as storage would keep them.
#[derive(Default)]
struct Store {
    last_id: u64,
    saved: String,
    operators: BTreeMap<String, Tables>,
}

#[derive(Default)]
struct Tables {
    batches: Vec<(String, RecordBatch)>,
    live: std::collections::HashSet<u64>,
}

impl SavedRows for Tables {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        assert!(Restored::from(&rows).ids.iter().all(|&id| self.live.insert(id)), "an id was saved twice");
        self.batches.push((table.to_string(), rows));
        Ok(())
    }

    fn remove(&mut self, _: &str, ids: Vec<u64>) -> Result<()> {
        assert!(ids.iter().all(|id| self.live.remove(id)), "an id was removed that is not saved");
        Ok(())
    }
}

impl Store {
    fn save(&mut self, flow: &mut Dataflow, output: &mut Vec<Delta>) {
        let next_id = AtomicU64::new(self.last_id + 1);
        let capture = flow.save(&next_id, &mut into(output)).unwrap();
        (self.last_id, self.saved) = (next_id.into_inner(), serde_json::to_string(&capture.saved).unwrap());
        for (id, changes) in capture.operators {
            changes.write_to(self.operators.entry(id).or_default()).unwrap();
        }
    }

    fn resume(&self, root: &Arc<Node>, environment: &Environment, reading: Reading) -> Dataflow {
        let saved: Saved = serde_json::from_str(&self.saved).unwrap();
        let mut flow = Dataflow::new(root, environment, reading, Some(&saved)).unwrap();
        for (id, tables) in &self.operators {
            for (table, rows) in &tables.batches {
                let is_live: Vec<bool> = Restored::from(rows).ids.iter().map(|id| tables.live.contains(id)).collect();
                let rows = arrow::compute::filter_record_batch(rows, &is_live.into()).unwrap();
                flow.restore(id, table, rows).unwrap();
            }
        }
        flow
    }
}
