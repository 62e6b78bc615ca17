//! `GROUP BY` against DataFusion's own accumulators, run once over each group. The windows' tests share this reference.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, Float64Type, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::{col, lit};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{AggregateCall, Aggregation, Grouped};
use crate::delta::Delta;
use crate::operators::Emit;
use crate::operators::testing::{Event, net_rows, rows, run, weighted_rows};
use crate::state::SortKey;
use crate::time::{Time, timestamps};

pub const MILLISECOND: Time = 1_000_000;
pub const TIME: usize = 1;
const TIME_TYPE: DataType = DataType::Timestamp(TimeUnit::Millisecond, None);

#[derive(Debug, Clone)]
pub struct Row {
    pub key: Option<&'static str>,
    pub time: Option<i64>,
    value: Option<i64>,
    text: Option<&'static str>,
    number: i64,
}

impl Row {
    pub fn random(random: &mut StdRng, time: Option<i64>, number: usize) -> Self {
        let words = [Some("a"), Some("b"), Some("a text too long for a view"), None];
        let (key, text) = (*words.choose(random).unwrap(), *words.choose(random).unwrap());
        Self {
            key,
            time,
            value: random.random_bool(0.85).then(|| random.random_range(-4..9)),
            text,
            number: number as i64,
        }
    }
}

pub fn times(ticks: impl IntoIterator<Item = Option<i64>>) -> ArrayRef {
    let (_, ticks, nulls) = Int64Array::from_iter(ticks).into_parts();
    timestamps(&TIME_TYPE, ticks, nulls)
}

pub fn batch(rows: &[Row]) -> RecordBatch {
    let values = Int64Array::from_iter(rows.iter().map(|row| row.value));
    let columns: [(&str, ArrayRef); 8] = [
        ("key", Arc::new(StringArray::from_iter(rows.iter().map(|row| row.key)))),
        ("time", times(rows.iter().map(|row| row.time))),
        ("whole", Arc::new(values.clone())),
        ("float", Arc::new(values.unary::<_, Float64Type>(|value| value as f64 / 4.0))),
        ("decimal", arrow::compute::cast(&values, &DataType::Decimal128(24, 2)).unwrap()),
        ("text", Arc::new(StringArray::from_iter(rows.iter().map(|row| row.text)))),
        ("odd", Arc::new(BooleanArray::from_unary(&values, |value| value % 2 != 0))),
        ("number", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.number)))),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true))).unwrap()
}

/// Reads `name column... [distinct] [filtered] [ordered]`. `,` stands for that text, and the order is `number`.
fn call(text: &str) -> AggregateCall {
    let (schema, words) = (batch(&[]).schema(), text.split(' ').collect::<Vec<_>>());
    let function = all_default_aggregate_functions().into_iter().find(|known| known.name() == words[0]).unwrap();
    let mut arguments: Vec<_> = words.iter().filter_map(|word| schema.index_of(word).ok()).collect();
    let mut expressions: Vec<Arc<dyn PhysicalExpr>> = words.iter().filter_map(|word| col(word, &schema).ok()).collect();
    if words.contains(&",") {
        arguments.push(arguments[0]);
        expressions.push(lit(","));
    }
    let order: Vec<_> = words.contains(&"ordered").then(|| SortKey::ascending(7)).into_iter().collect();
    let function = AggregateExprBuilder::new(function, expressions)
        .order_by(order.iter().map(|key| PhysicalSortExpr::new(col("number", &schema).unwrap(), key.options)).collect())
        .with_distinct(words.contains(&"distinct"))
        .schema(schema)
        .alias(text);
    let filter = words.contains(&"filtered").then_some(6);
    AggregateCall { function: Arc::new(function.build().unwrap()), arguments, filter, order }
}

const BOUNDED: [&str; 15] = [
    "count whole",
    "sum whole",
    "sum float filtered",
    "avg float",
    "avg decimal",
    "sum decimal",
    "min float",
    "max text",
    "var float",
    "stddev_pop float",
    "bool_and odd",
    "bit_xor whole",
    "covar_pop float float",
    "first_value text ordered",
    "last_value whole ordered filtered",
];

const KEEPING_VALUES: [&str; 6] = [
    "count text distinct",
    "sum whole distinct filtered",
    "avg float distinct",
    "median float",
    "array_agg whole ordered",
    "string_agg text , ordered",
];

/// A few calls, with or without a key. Half of the seeds have none that keeps its values.
pub fn aggregation(random: &mut StdRng, emit: Emit) -> Aggregation {
    let counts = (random.random_range(0..5), random.random_range(0..2) * 2);
    let calls = BOUNDED.choose_multiple(random, counts.0).chain(KEEPING_VALUES.choose_multiple(random, counts.1));
    let keys = if random.random_bool(0.7) { vec![0] } else { Vec::new() };
    Aggregation { input: batch(&[]).schema(), keys, calls: calls.map(|text| call(text)).collect(), emit }
}

/// The rows of each key.
pub fn by_key<'a>(aggregation: &Aggregation, rows: impl IntoIterator<Item = &'a Row>) -> Vec<Vec<Row>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    rows.into_iter()
        .for_each(|row| groups.entry(row.key.filter(|_| !aggregation.keys.is_empty())).or_default().push(row.clone()));
    groups.into_values().collect()
}

/// A group's output row, with `bounds` after its key.
pub fn reference(aggregation: &Aggregation, group: &[Row], bounds: &[i64]) -> Delta {
    let mut group = group.to_vec();
    group.sort_by_key(|row| row.number);
    let all = Delta::from(batch(&group));
    let mut columns: Vec<_> = all.columns(&aggregation.keys).iter().map(|key| key.slice(0, 1)).collect();
    columns.extend(bounds.iter().map(|&bound| times([Some(bound)])));
    for call in &aggregation.calls {
        let rows = call.filter.map_or(all.clone(), |filter| all.filter(all.batch.column(filter).as_boolean()).unwrap());
        let mut accumulator = call.function.create_accumulator().unwrap();
        if !rows.is_empty() {
            let order = call.order.iter().map(|key| key.column);
            accumulator
                .update_batch(&rows.columns(&call.arguments.iter().copied().chain(order).collect::<Vec<_>>()))
                .unwrap();
        }
        columns.push(accumulator.evaluate().unwrap().to_array().unwrap());
    }
    let fields = columns.iter().map(|column| arrow::datatypes::Field::new("", column.data_type().clone(), true));
    let schema = Arc::new(arrow::datatypes::Schema::new(fields.collect::<Vec<_>>()));
    crate::delta::batch_of(&schema, columns, 1).unwrap().into()
}

/// The rows that remain, with floats rounded. Withdrawals must match to the last digit.
pub fn answer(deltas: &[Delta]) -> Vec<String> {
    let round = |value: &str| value.parse::<f64>().map_or(value.to_string(), |value| format!("{:.6}", value + 1.3e-9));
    let mut rows: Vec<_> =
        net_rows(deltas).iter().map(|row| row.split('|').map(round).collect::<Vec<_>>().join("|")).collect();
    rows.sort();
    rows
}

#[test]
fn groups_equal_a_batch_under_additions_and_withdrawals() {
    for seed in 0..120 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (changing, emit) = (seed % 2 == 0, if seed % 3 == 0 { Emit::Final } else { Emit::Changes });
        let spec = Grouped { aggregation: aggregation(random, emit), changing, clock: None };
        let (mut present, mut events, mut expected) = (Vec::<Row>::new(), Vec::new(), Vec::new());
        for round in 0..4 {
            let (mut rows, mut weights) = (Vec::new(), Vec::new());
            for number in 0..random.random_range(0..25) {
                let withdraw =
                    changing && !present.is_empty() && random.random_bool(if round == 2 { 0.9 } else { 0.3 });
                if withdraw {
                    rows.push(present.swap_remove(random.random_range(0..present.len())));
                    weights.push(-1);
                } else {
                    let (row, copies) =
                        (Row::random(random, None, 100 * round + number), 1 + usize::from(changing && number % 5 == 0));
                    present.extend(vec![row.clone(); copies]);
                    rows.push(row);
                    weights.push(copies as i64);
                }
            }
            events.extend([Event::Rows(0, Delta::weighted(batch(&rows), weights)), Event::Mark]);
            let groups = if spec.aggregation.keys.is_empty() {
                vec![present.clone()]
            } else {
                by_key(&spec.aggregation, &present)
            };
            expected
                .push(answer(&groups.iter().map(|group| reference(&spec.aggregation, group, &[])).collect::<Vec<_>>()));
        }
        let outcome = run(&spec, 1, &events, seed).unwrap();
        assert_eq!(answer(&outcome.deltas), expected[3], "seed {seed}");
        for (mark, expected) in outcome.marks.iter().zip(&expected).filter(|_| emit == Emit::Changes) {
            assert_eq!(&answer(&outcome.deltas[..mark.emitted]), expected, "seed {seed}");
        }
    }
}

fn grouped(calls: &[&str], keys: Vec<usize>, changing: bool, emit: Emit) -> Grouped {
    let calls = calls.iter().map(|text| call(text)).collect();
    Grouped { aggregation: Aggregation { input: batch(&[]).schema(), keys, calls, emit }, changing, clock: None }
}

/// Rows that differ in one column.
fn with_column(column: usize, values: impl IntoIterator<Item = impl Into<ScalarValue>>, weight: i64) -> Event {
    let values = ScalarValue::iter_to_array(values.into_iter().map(Into::into)).unwrap();
    let plain = batch(&vec![Row { key: None, time: None, value: None, text: None, number: 0 }; values.len()]);
    let (weights, mut columns) = (vec![weight; values.len()], plain.columns().to_vec());
    columns[column] = values;
    Event::Rows(0, Delta::weighted(RecordBatch::try_new(plain.schema(), columns).unwrap(), weights))
}

#[test]
fn withdrawn_floats_leave_no_trace() {
    let spec = grouped(&["sum float", "avg float", "var_pop float"], Vec::new(), true, Emit::Changes);
    let wild = [1e20, f64::MAX, f64::MAX, 5e-324, -3e-200, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let events = [
        with_column(3, [0.5], 1),
        with_column(3, wild, 3),
        with_column(3, [1.5], 1),
        Event::Mark,
        with_column(3, wild, -3),
    ];
    for seed in 0..20 {
        let outcome = run(&spec, 1, &events, seed).unwrap();
        assert_eq!(net_rows(&outcome.deltas[..outcome.marks[0].emitted]), ["NaN|NaN|NaN"]);
        assert_eq!(net_rows(&outcome.deltas), ["2.0|1.0|0.25"]);
    }
}

#[test]
fn only_a_sum_whose_result_does_not_fit_overflows() {
    let spec = grouped(&["sum whole"], Vec::new(), false, Emit::Final);
    let fitting = run(&spec, 1, &[with_column(2, [i64::MAX, i64::MAX, i64::MIN], 1)], 0).unwrap();
    assert_eq!(rows(&fitting.deltas), [(i64::MAX - 1).to_string()]);
    let error = run(&spec, 1, &[with_column(2, [i64::MAX, 1], 1)], 0).unwrap_err();
    assert!(error.message().contains("overflow"), "{error}");
}

#[test]
fn only_changed_groups_are_reported_and_withdrawals_come_first() {
    let spec = grouped(&["max whole"], Vec::new(), false, Emit::Changes);
    let events = [5_i64, 3, 7].map(|value| with_column(2, [value], 1));
    let changes = weighted_rows(&run(&spec, 1, &events, 0).unwrap().deltas);
    assert_eq!(changes, [("5".to_string(), 1), ("5".to_string(), -1), ("7".to_string(), 1)]);
}

#[test]
fn groups_close_when_the_watermark_passes_their_clock() {
    let spec = Grouped { clock: Some(0), ..grouped(&["count number"], vec![TIME], true, Emit::Final) };
    let at = |ticks: Option<i64>| ScalarValue::TimestampMillisecond(ticks, None);
    let events = [
        with_column(TIME, [Some(1), Some(2), Some(2), Some(3), None].map(at), 1),
        with_column(TIME, [at(Some(1))], -1),
        Event::Watermarks(vec![3 * MILLISECOND]),
        Event::Mark,
    ];
    for seed in 0..10 {
        let outcome = run(&spec, 1, &events, seed).unwrap();
        assert_eq!(rows(&outcome.deltas[..outcome.marks[0].emitted]), ["1970-01-01T00:00:00.002|2"]);
        assert_eq!((outcome.marks[0].size.keys, rows(&outcome.deltas).len()), (2, 3));
    }
}
