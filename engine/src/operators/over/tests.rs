//! Window functions against DataFusion's batch answer.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::{SessionConfig, SessionContext};
use rand::prelude::*;

use super::*;
use crate::delta::Delta;
use crate::operators::samples::*;
use crate::operators::testing::{Event, Outcome, net_rows, run};
use crate::time::END;

/// Functions that give the same value to rows that the order leaves equal, whatever their frame.
const AGGREGATES: &str = "count(*); count(v); sum(v); avg(v); min(v); max(v); var(v); var_pop(v); sum(v * 0.5); \
    sum(v) FILTER (WHERE v > 2); count(DISTINCT v); median(v * 1.0); max(repeat('long text', v))";
const BY_PLACE: &str = "first_value(v); last_value(v); nth_value(v, 2); first_value(v) IGNORE NULLS; \
    last_value(v) IGNORE NULLS; lag(v); lead(v, 2, -1); lag(v, -1); lag(v) IGNORE NULLS; row_number(); rank(); dense_rank()";
const ROWS: [&str; 6] = [
    "UNBOUNDED PRECEDING AND CURRENT ROW",
    "3 PRECEDING AND CURRENT ROW",
    "2 PRECEDING AND 2 FOLLOWING",
    "4 PRECEDING AND 2 PRECEDING",
    "1 FOLLOWING AND 3 FOLLOWING",
    "UNBOUNDED PRECEDING AND 2 PRECEDING",
];

fn range(rows: &str) -> String {
    let word = |word: &str| word.parse::<i64>().map_or(word.to_string(), |ms| format!("INTERVAL '{ms} milliseconds'"));
    format!("RANGE BETWEEN {}", rows.split(' ').map(word).collect::<Vec<_>>().join(" "))
}

/// The operator's part of `SELECT k, v, n, calls`, and DataFusion's answer over `rows`.
async fn plan(calls: &[String], partition: &[usize], order: &[usize], rows: &[Row]) -> (Windowing, Vec<String>) {
    let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
    context.register_batch("s", batch(rows)).unwrap();
    let named: Vec<String> = calls.iter().enumerate().map(|(at, call)| format!("{call} AS c{at}")).collect();
    let frame = context.sql(&format!("SELECT k, v, n, {} FROM s", named.join(", "))).await.unwrap();
    let output = schema_of(frame.schema().fields().iter().map(|field| field.data_type().clone()));
    let (state, mut planned) = (context.state(), Vec::new());
    for call in calls {
        let plan = state.create_logical_plan(&format!("SELECT {call} FROM s")).await.unwrap();
        let plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {}).unwrap();
        let LogicalPlan::Window(window) = plan.inputs()[0] else { panic!("{plan}") };
        let visit = |expr: &Expr| {
            if let Expr::WindowFunction(function) = expr {
                planned.push(WindowCall::new(function, window.input.schema())?);
            }
            Ok(TreeNodeRecursion::Continue)
        };
        window.window_expr[0].apply(visit).unwrap();
    }
    let answer: Vec<Delta> = frame.collect().await.unwrap().into_iter().map(Delta::from).collect();
    let (partition, order) = (partition.to_vec(), order.iter().copied().map(SortKey::ascending).collect());
    (
        Windowing {
            input: schema(),
            partition,
            order,
            calls: planned,
            output: vec![KEY, VALUE, TICKS],
            schema: output,
        },
        rounded(&answer),
    )
}

fn rounded(deltas: &[Delta]) -> Vec<String> {
    let round = |column: &ArrayRef| match column.data_type() {
        DataType::Float64 => {
            Arc::new(column.as_primitive::<Float64Type>().unary::<_, Float64Type>(|x| (x * 1e4 + 0.123).floor())) as _
        }
        _ => column.clone(),
    };
    let each =
        |delta: &Delta| delta.with_columns(delta.batch.schema_ref(), delta.batch.columns().iter().map(round).collect());
    net_rows(&deltas.iter().map(|delta| each(delta).unwrap()).collect::<Vec<_>>())
}

/// A few functions with frames, and the columns that order them. Only a complete order allows counting rows.
fn calls(random: &mut StdRng, partition: &str, more: &[&str], frames: &[&str]) -> (Vec<String>, Vec<usize>) {
    let by_rows = random.random_bool(0.6);
    let mut functions: Vec<&str> = AGGREGATES.split("; ").collect();
    functions.extend(if by_rows { BY_PLACE } else { "rank(); dense_rank()" }.split("; ").chain(more.iter().copied()));
    let call = |_| {
        let (function, frame) = (functions.choose(random).unwrap(), ROWS.iter().chain(frames).choose(random).unwrap());
        let frame = if by_rows { format!(", v, k ROWS BETWEEN {frame}") } else { format!(" {}", range(frame)) };
        format!("{function} OVER ({partition} ORDER BY t{frame})")
    };
    ((0..3).map(call).collect(), if by_rows { vec![TIME, VALUE, KEY] } else { vec![TIME] })
}

/// Sorted rows as a reorder would release them.
fn released(rows: &[Row]) -> Vec<Event> {
    let events = |peers: &[Row]| {
        let bound = Time::from(peers[0][TICKS].unwrap() + 1) * MILLISECOND;
        [Event::Rows(0, batch(peers).into()), Event::Watermarks(vec![bound])]
    };
    rows.chunk_by(|a, b| a[TICKS] == b[TICKS]).flat_map(events).collect()
}

async fn stream(call: &str, rows: &[Row]) -> Result<Outcome> {
    let (windowing, _) = plan(&[call.into()], &[KEY], &[TIME], &[]).await;
    run(&OverSpec { windowing }, 1, &released(rows), 0)
}

#[tokio::test]
async fn a_stream_gives_the_batch_answer() {
    for seed in 0..150 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut rows: Vec<Row> =
            (0..50).map(|_| [below(random, 3), below(random, 9), Some(random.random_range(-9..25))]).collect();
        rows.sort_by_key(|row| [TICKS, VALUE, KEY].map(|at| row[at].unwrap_or(i64::MAX)));
        let (calls, order) = calls(random, "PARTITION BY k", &[], &["CURRENT ROW AND CURRENT ROW"]);
        let (windowing, expected) = plan(&calls, &[KEY], &order, &rows).await;
        let outcome = run(&OverSpec { windowing }, 1, &released(&rows), seed).unwrap();
        assert_eq!(rounded(&outcome.deltas), expected, "seed {seed}: {calls:?}");
        for end in &outcome.steps {
            let mut later = outcome.deltas[end.emitted..]
                .iter()
                .flat_map(|delta| crate::time::ticks(delta.batch.column(TICKS)).to_vec());
            assert!(later.all(|time| Time::from(time) * MILLISECOND >= end.held.min(end.watermarks[0])), "seed {seed}");
        }
        assert_eq!(outcome.steps.last().map(|end| end.held), Some(END));
    }
}

#[tokio::test]
async fn touched_partitions_give_the_batch_answer() {
    for seed in 0..120 {
        let random = &mut StdRng::seed_from_u64(seed);
        let clock = (seed % 4 == 0).then_some(1);
        let (clause, partition) =
            if clock.is_some() { ("PARTITION BY k, t", &[KEY, TIME][..]) } else { ("PARTITION BY k", &[KEY][..]) };
        let frames = ["UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING", "CURRENT ROW AND UNBOUNDED FOLLOWING"];
        let (calls, order) = calls(random, clause, &["cume_dist()", "percent_rank()"], &frames);
        let History { events, contents } = history(random, &[true], clock.is_some());
        let (windowing, expected) = plan(&calls, partition, &order, &contents.last().unwrap()[0]).await;
        let emit = if seed % 3 == 0 { Emit::Final } else { Emit::Changes };
        let outcome = run(&PartitionOverSpec { windowing, ties: Vec::new(), clock, emit }, 1, &events, seed).unwrap();
        assert_eq!(rounded(&outcome.deltas), expected, "seed {seed}: {calls:?}");
        assert!(emit == Emit::Changes || outcome.deltas.iter().all(|delta| delta.weights.is_none()));
        assert_eq!(outcome.steps.last().map(|end| (end.size.keys, end.size.rows)), Some((0, 0)));
    }
}

#[tokio::test]
async fn keys_whose_frames_have_emptied_leave_memory() {
    let rows: Vec<Row> = (0..200).map(|now| [Some(now / 2), Some(1), Some(now)]).collect();
    let outcome = stream(&format!("sum(v) OVER (PARTITION BY k ORDER BY t {})", range(ROWS[1])), &rows).await.unwrap();
    assert!(outcome.steps.iter().all(|end| end.size.keys <= 4 && end.size.rows <= 6));
}

#[tokio::test]
async fn sums_neither_wrap_nor_drift() {
    let rows = |values: [i64; 3]| [0, 1, 2].map(|at| [None, Some(values[at]), Some(at as i64)]);
    let call = |argument: &str| format!("sum({argument}) OVER (PARTITION BY k ORDER BY t ROWS 1 PRECEDING)");
    let error = stream(&call("v"), &rows([i64::MAX, 1, 1])).await.unwrap_err();
    assert!(error.message().contains("overflow"), "{error}");
    let outcome = stream(&call("v::DOUBLE"), &rows([i64::MAX, 1, 2])).await.unwrap();
    assert!(net_rows(&outcome.deltas).contains(&"NULL|2|2|3.0".to_string()));
}
