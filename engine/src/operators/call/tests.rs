//! `CALL` against row-by-row references, at any step size and number of shards, and across restarts.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use arrow::array::{RecordBatch, StringArray, TimestampMillisecondArray};
use arrow::datatypes::TimeUnit;
use datafusion::common::Result as DataFusionResult;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tailrace_udfs::host::{Argument, ArgumentValue};
use tailrace_udfs::{Arguments, Binding, CallSignature, PerRow, Registry, RowContext, RowOperator};

use super::*;
use crate::operators::testing::{Event, Outcome, net_rows, rows, run};
use crate::state::{Purpose, SavedRows};
use crate::time::START;

const MILLISECOND: Time = 1_000_000;
const KEYS: [Option<&str>; 4] = [None, Some("a"), Some("b"), Some("a key too long to lie inline")];

/// A row's value is its position, which the output shows first.
#[derive(Debug, Clone, Copy)]
struct Row {
    key: usize,
    time: Option<i64>,
    value: i64,
}

fn batch(rows: &[Row]) -> RecordBatch {
    let columns: [(_, ArrayRef, _); 3] = [
        ("k", Arc::new(rows.iter().map(|row| KEYS[row.key]).collect::<StringArray>()), true),
        ("ts", Arc::new(rows.iter().map(|row| row.time).collect::<TimestampMillisecondArray>()), true),
        ("v", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.value))), true),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

fn random_rows(seed: u64, sorted: bool) -> Vec<Row> {
    let (mut random, mut now) = (StdRng::seed_from_u64(seed), -50);
    let row = |value| {
        now += [0, 0, 1, 2, 9][random.random_range(0..5)];
        let time = if sorted { Some(now) } else { random.random_bool(0.9).then(|| now - random.random_range(0..20)) };
        Row { key: random.random_range(0..KEYS.len()), time, value }
    };
    (0..120).map(row).collect()
}

fn spec(registry: &Registry, name: &str, argument: Option<ArgumentValue<'_>>, ttl: Option<i64>) -> CallSpec {
    let arguments: Vec<_> = argument.into_iter().map(|value| Argument::new(None, value)).collect();
    let call = Arc::new(registry.bind(name, &arguments, Some(TimeUnit::Millisecond)).unwrap());
    CallSpec {
        input: batch(&[]).schema(),
        keys: vec![0],
        arguments: vec![2; call.inputs().len()],
        time: Some(1),
        ttl: ttl.map(|ttl| Time::from(ttl) * MILLISECOND),
        passed: vec![2],
        needed: (0..call.columns().len()).collect(),
        changing: false,
        call,
    }
}

fn value_column() -> Option<ArgumentValue<'static>> {
    Some(ArgumentValue::Column(DataType::Int64))
}

/// The `_watermark` of row `index`, with no delay.
fn watermark(input: &[Row], index: usize) -> Option<i64> {
    input[..index].iter().filter_map(|row| row.time).max()
}

fn run_rows(spec: &CallSpec, input: &[Row], seed: u64) -> Outcome {
    let marks: TimestampMillisecondArray = (0..input.len()).map(|index| watermark(input, index)).collect();
    let delta = Delta { watermarks: Some(Arc::new(marks)), ..batch(input).into() };
    let bound = |index| watermark(input, index).map_or(START, |mark| Time::from(mark) * MILLISECOND);
    let step = |start| [Event::Rows(0, delta.slice(start, 20)), Event::Watermarks(vec![bound(start + 20)])];
    run(spec, 1, &(0..input.len()).step_by(20).flat_map(step).collect::<Vec<_>>(), seed).unwrap()
}

#[test]
fn keys_start_afresh_after_their_ttl() {
    for seed in 0..60 {
        let (input, ttl) = (random_rows(seed, false), [None, Some(0), Some(12)][seed as usize % 3]);
        let keyed = seed % 5 > 0;
        let (mut lives, mut sums, mut firsts) = (HashMap::<usize, (Option<i64>, i64)>::new(), Vec::new(), Vec::new());
        for (index, row) in input.iter().enumerate() {
            let (key, now) = (if keyed { row.key } else { 0 }, row.time.max(watermark(&input, index)));
            let expiry = lives.get(&key).and_then(|life| Some(life.0? + ttl?));
            if !lives.contains_key(&key) || expiry.is_some_and(|expiry| now > Some(expiry)) {
                lives.insert(key, (None, 0));
                firsts.push(row.value.to_string());
            }
            let life = lives.get_mut(&key).unwrap();
            *life = (life.0.max(row.time), life.1 + row.value);
            sums.push(format!("{}|{}", row.value, life.1));
        }
        for (name, argument, expected) in [("running_sum", value_column(), sums), ("deduplicate", None, firsts)] {
            let spec = CallSpec {
                keys: if keyed { vec![0] } else { vec![] },
                ..spec(&Registry::default(), name, argument, ttl)
            };
            assert_eq!(rows(&run_rows(&spec, &input, seed).deltas), expected, "{name}, seed {seed}");
        }
    }
}

#[test]
fn expired_and_silent_keys_leave_the_state() {
    let input = random_rows(1, true);
    let later = Event::Watermarks(vec![Time::from(input[119].time.unwrap() + 11) * MILLISECOND]);
    let events = [Event::Rows(0, batch(&input).into()), Event::Mark, later, Event::Mark];
    let (registry, ten) = (Registry::default(), Some(ArgumentValue::Constant(10.into())));
    for spec in [spec(&registry, "counter", None, Some(10)), spec(&registry, "debounce", ten, None)] {
        let marks = run(&spec, 1, &events, 0).unwrap().marks;
        assert!(marks[0].size.keys > 0 && marks[1].size.keys == 0, "{marks:?}");
    }
}

/// No row may come out with an event time before the bound that an earlier step gave.
fn assert_bounds_hold(outcome: &Outcome, input: &[Row]) {
    for step in &outcome.steps {
        for value in outcome.deltas[step.emitted..].iter().flat_map(|delta| ticks(delta.batch.column(0)).to_vec()) {
            assert!(Time::from(input[value as usize].time.unwrap()) * MILLISECOND >= step.held.min(step.watermarks[0]));
        }
    }
}

#[test]
fn debounce_keeps_the_rows_before_a_silence() {
    for seed in 0..40 {
        let (input, ttl) = (random_rows(seed, true), [None, Some(4), Some(30)][seed as usize % 3]);
        let spec = spec(&Registry::default(), "debounce", Some(ArgumentValue::Constant(9.into())), ttl);
        let is_kept = |row: &&Row| {
            let next = input[row.value as usize + 1..].iter().find(|next| next.key == row.key);
            next.is_none_or(|next| next.time.unwrap() - row.time.unwrap() > ttl.unwrap_or(9).min(9))
        };
        let outcome = run_rows(&spec, &input, seed);
        let expected: Vec<_> = input.iter().filter(is_kept).map(|row| row.value.to_string()).collect();
        assert_eq!(rows(&outcome.deltas), expected, "seed {seed}");
        assert_bounds_hold(&outcome, &input);
    }
}

#[test]
fn debounce_without_a_ttl_does_as_its_timers_do() {
    for seed in 0..24 {
        let (mut random, mut now) = (StdRng::seed_from_u64(seed), 0);
        let (keys, silence) = ([2, 40, 5000][seed as usize % 3], [0, 6, 150, 10_000][seed as usize % 4]);
        let row = |value| {
            now += if random.random_bool(0.003) { 200 } else { random.random_range(0..2) };
            Row { key: 0, time: Some(now), value }
        };
        let input: Vec<Row> = (0..600).map(row).collect();
        let mut columns = batch(&input).columns().to_vec();
        let key = |_| Some(format!("a key too long to lie inline {}", random.random_range(0..keys)));
        columns[0] = Arc::new((0..600).map(key).collect::<StringArray>());
        let delta = Delta::from(RecordBatch::try_new(batch(&[]).schema(), columns).unwrap());
        let bound = |row: usize| Event::Watermarks(vec![Time::from(input[row].time.unwrap()) * MILLISECOND]);
        let step = |start| [Event::Rows(0, delta.slice(start, 100)), bound((start + 100).min(599)), Event::Mark];
        let events: Vec<_> = (0..600).step_by(100).flat_map(step).collect();
        // A TTL that never runs out changes nothing but the path.
        let [fast, general] = [(None, seed), (Some(1_000_000), 0)].map(|(ttl, seed)| {
            let spec = spec(&Registry::default(), "debounce", Some(ArgumentValue::Constant(silence.into())), ttl);
            let outcome = run(&CallSpec { passed: vec![2, 0], ..spec }, 1, &events, seed).unwrap();
            let marks = outcome.marks.iter().map(|mark| (rows(&outcome.deltas[..mark.emitted]).len(), mark.held));
            (rows(&outcome.deltas), marks.collect::<Vec<_>>())
        });
        assert_eq!(fast, general, "seed {seed}");
    }
}

#[test]
fn debounce_lets_go_of_the_rows_that_were_followed() {
    let spec = spec(&Registry::default(), "debounce", Some(ArgumentValue::Constant(1_000_000.into())), None);
    let mut operator = spec.create(&[START]).unwrap();
    for step in 0..50 {
        let row = |value| Row { key: if value == 0 { 0 } else { 1 }, time: Some(value), value };
        let input: Vec<Row> = (1000 * step..1000 * (step + 1)).map(row).collect();
        operator.step(0, batch(&input).into(), &mut Output::default()).unwrap();
    }
    assert!(operator.size().rows == 2 && operator.size().bytes < 100_000, "{:?}", operator.size());
}

/// Gives 0 for a row, and then 1, 2, ... up to `most` for every 3 milliseconds of silence after it.
struct Silence {
    most: i64,
    version: u32,
}

impl RowOperator for Silence {
    type Arguments = i64;
    type State = i64;
    type Output = i64;
    const STATE: &[&str] = &["alerts"];

    fn signature(&self) -> CallSignature {
        CallSignature::new("silence", "").per_row("x").columns(["alerts"]).state_version(self.version)
    }

    fn bind(&self, _: &Arguments<'_>, binding: Binding) -> DataFusionResult<Binding> {
        Ok(binding.timers())
    }

    fn on_row(&self, alerts: &mut i64, x: i64, context: &mut RowContext<i64>) -> DataFusionResult<()> {
        assert!(x >= 0, "a negative value");
        *alerts = -1;
        self.on_timer(alerts, context)
    }

    fn on_timer(&self, alerts: &mut i64, context: &mut RowContext<i64>) -> DataFusionResult<()> {
        *alerts += 1;
        context.emit(*alerts);
        if *alerts < self.most {
            context.set_timer(Duration::from_millis(3));
        }
        Ok(())
    }

    fn migrate(&self, _: u32, state: &RecordBatch) -> DataFusionResult<Vec<ArrayRef>> {
        Ok(vec![arrow::compute::kernels::numeric::add(state.column(0), &Int64Array::new_scalar(100))?])
    }
}

fn silence(most: i64, version: u32, ttl: Option<i64>) -> CallSpec {
    let mut registry = Registry::default();
    registry.register(Arc::new(PerRow::new(Silence { most, version }))).unwrap();
    spec(&registry, "silence", value_column(), ttl)
}

#[test]
fn timers_interleave_with_rows_in_order_of_time() {
    for seed in 0..40 {
        let (input, ttl) = (random_rows(seed, true), [None, Some(7), Some(6)][seed as usize % 3]);
        let mut expected = Vec::new();
        for row in &input {
            let (time, next) =
                (row.time.unwrap(), input[row.value as usize + 1..].iter().find(|next| next.key == row.key));
            expected.push((time, false, row.value, 0));
            for alert in (1..=4).take_while(|alert| ttl.is_none_or(|ttl| 3 * (alert - 1) < ttl)) {
                let at = time + (3 * alert).min(ttl.unwrap_or(i64::MAX));
                expected.extend(next.is_none_or(|next| Some(at) < next.time).then_some((at, true, row.value, alert)));
            }
        }
        expected.sort();
        let expected: Vec<_> = expected.iter().map(|(_, _, value, alert)| format!("{value}|{alert}")).collect();
        let outcome = run_rows(&silence(4, 1, ttl), &input, seed);
        assert_eq!(rows(&outcome.deltas), expected, "seed {seed}");
        assert_bounds_hold(&outcome, &input);
    }
}

#[test]
fn a_panic_or_an_endless_timer_is_an_error() {
    for (value, message) in [(-1, "silence panicked: a negative value"), (1, "keeps repeating a timer")] {
        let events = [Event::Rows(0, batch(&[Row { key: 0, time: Some(0), value }]).into())];
        let error = run(&silence(i64::MAX, 1, None), 1, &events, 0).unwrap_err();
        assert!(error.message().contains(message), "{error}");
    }
}

#[derive(Default)]
struct Saved {
    added: Vec<(String, RecordBatch)>,
    removed: Vec<(String, Vec<u64>)>,
}

impl SavedRows for Saved {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        self.added.push((table.into(), rows));
        Ok(())
    }

    fn remove(&mut self, table: &str, ids: Vec<u64>) -> Result<()> {
        self.removed.push((table.into(), ids));
        Ok(())
    }
}

#[test]
fn older_state_is_migrated_and_saved_anew() {
    let next_id = AtomicU64::new(1);
    let snapshot = |operator: &mut dyn Operator| {
        let mut saved = Saved::default();
        operator.save(&mut Saver { purpose: Purpose::Snapshot(&next_id), target: &mut saved }).unwrap();
        saved
    };
    let restored = |version, saved: &Saved| {
        let mut operator = silence(1, version, None).create(&[START])?;
        operator.restore(&saved.added[0].0, Restored::from(&saved.added[0].1)).map(|()| operator)
    };
    let (mut old, mut output) = (silence(1, 1, None).create(&[START]).unwrap(), Output::default());
    old.step(0, batch(&[Row { key: 1, time: Some(0), value: 7 }]).into(), &mut Output::default()).unwrap();
    let mut new = restored(2, &snapshot(old.as_mut())).unwrap();
    let saved = snapshot(new.as_mut());
    assert_eq!((&saved.removed[..], saved.added[0].0.as_str()), (&[("state".to_string(), vec![1])][..], "state_v2"));
    new.advance(&[END], &mut output).unwrap();
    assert_eq!(rows(&[output.deltas.remove(0).0]), ["7|101"]);
    assert!(restored(1, &saved).is_err_and(|error| error.message().contains("newer program")));
}

#[test]
fn a_delete_withdraws_what_its_insert_produced() {
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        // Each present row, with its number within its key.
        let (mut present, mut counts) = (Vec::<(Row, usize)>::new(), [0; KEYS.len()]);
        let (mut input, mut weights) = (Vec::new(), Vec::new());
        for _ in 0..100 {
            let row = Row { key: random.random_range(0..KEYS.len()), time: None, value: random.random_range(0..3) };
            let is_equal = |(other, _): &(Row, usize)| (other.key, other.value) == (row.key, row.value);
            let copies = present.iter().filter(|other| is_equal(other)).count() as i64;
            let weight = if copies > 0 && random.random() {
                -random.random_range(1..=copies)
            } else {
                random.random_range(1..3)
            };
            for _ in 0..weight {
                counts[row.key] += 1;
                present.push((row, counts[row.key]));
            }
            for _ in weight..0 {
                present.remove(present.iter().rposition(is_equal).unwrap());
            }
            input.push(row);
            weights.push(weight);
        }
        let mut numbered: Vec<_> = present.iter().map(|(row, number)| format!("{}|{number}", row.value)).collect();
        let mut firsts: Vec<_> =
            present.iter().filter(|(_, number)| *number == 1).map(|(row, _)| row.value.to_string()).collect();
        numbered.sort();
        firsts.sort();
        let events = [Event::Rows(0, Delta::weighted(batch(&input), weights))];
        for (name, expected) in [("counter", numbered), ("deduplicate", firsts)] {
            let outcome =
                run(&CallSpec { changing: true, ..spec(&Registry::default(), name, None, None) }, 0, &events, seed)
                    .unwrap();
            assert_eq!(net_rows(&outcome.deltas), expected, "{name}, seed {seed}");
            assert_eq!(outcome.steps.last().unwrap().size.rows, KEYS.len() + present.len());
        }
    }
}
