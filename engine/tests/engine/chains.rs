//! Operators alone and in random chains of three, against plain code that sees all rows at once.
//!
//! Every link takes and gives rows of `(k, ts, v)`, so any can follow any other. Times are whole seconds.

use std::collections::BTreeMap;
use std::path::Path;

use rand::prelude::*;
use tailrace::arrow::array::AsArray;
use tailrace::arrow::datatypes::Int64Type;
use tailrace::{Mode, Options};

#[derive(Debug, Clone, Copy)]
struct Row {
    k: Option<i64>,
    ts: Option<i64>,
    v: i64,
    watermark: Option<i64>,
}

impl Row {
    fn settled(k: Option<i64>, ts: i64, v: i64) -> Self {
        Self { k, ts: Some(ts), v, watermark: None }
    }

    fn is_late(&self, grace: i64) -> bool {
        self.ts.zip(self.watermark).is_some_and(|(ts, watermark)| ts < watermark - grace)
    }

    fn values(&self) -> Values {
        (self.k, self.ts, self.v)
    }
}

type Values = (Option<i64>, Option<i64>, i64);

/// A query and its answer, in the order in which its rows count as arriving.
struct Chain {
    sql: String,
    rows: Vec<Row>,
    /// Rows of two sources are mixed, so their order of arrival is not defined.
    mixed: bool,
}

fn source(name: &str, folder: &Path, random: &mut StdRng) -> (String, Vec<Row>) {
    let (delay, disorder) = (random.random_range(0..6), random.random_range(1..12));
    let (mut now, mut greatest, mut rows, mut text) = (-20, None::<i64>, Vec::new(), "k,t,v\n".to_string());
    for _ in 0..random.random_range(1..50) {
        now += random.random_range(0..4);
        let k = random.random_bool(0.9).then(|| random.random_range(0..3));
        let ts = random.random_bool(0.95).then(|| now - random.random_range(0..disorder));
        let row = Row { k, ts, v: random.random_range(-5..20), watermark: greatest.map(|greatest| greatest - delay) };
        let cell = |value: Option<i64>| value.map(|value| value.to_string()).unwrap_or_default();
        text += &format!("{},{},{}\n", cell(k), cell(ts), row.v);
        greatest = greatest.max(ts);
        rows.push(row);
    }
    let path = folder.join(format!("{name}.csv"));
    std::fs::write(&path, text).unwrap();
    let create = format!(
        "CREATE STREAM {name} (k BIGINT, t BIGINT, v BIGINT, ts AS to_timestamp_seconds(t),
         WATERMARK FOR ts AS ts - INTERVAL '{delay} seconds') WITH (path = '{}');",
        path.display()
    );
    (create, rows)
}

/// By event time and then the remaining columns, NULLs last.
fn in_order(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by_key(|row| (row.ts.is_none(), row.ts, row.k.is_none(), row.k, row.v));
    rows
}

/// The rows that a clause ordered by event time takes, in that order.
fn on_time(rows: &[Row], grace: i64) -> Vec<Row> {
    let kept = rows.iter().filter(|row| row.ts.is_some() && !row.is_late(grace));
    let mut kept: Vec<Row> = kept.map(|row| Row { watermark: None, ..*row }).collect();
    kept.sort_by_key(|row| row.ts);
    kept
}

fn by_key(rows: Vec<Row>) -> impl Iterator<Item = Vec<Row>> {
    let mut groups = BTreeMap::<_, Vec<Row>>::new();
    rows.into_iter().for_each(|row| groups.entry(row.k).or_default().push(row));
    groups.into_values()
}

fn summed(rows: &[Row], ts: i64) -> Row {
    Row::settled(rows[0].k, ts, rows.iter().map(|row| row.v).sum())
}

fn running_sums(rows: Vec<Row>) -> Vec<Row> {
    let mut sums = BTreeMap::new();
    let sum = |row: Row| Row { v: *sums.entry(row.k).and_modify(|sum| *sum += row.v).or_insert(row.v), ..row };
    rows.into_iter().map(sum).collect()
}

/// Each row once for every window that takes it, with the window's start as its time.
fn labelled(rows: &[Row], size: i64, advance: i64, grace: i64) -> Vec<Row> {
    let windows = |row: &Row| {
        let (row, ts) = (*row, row.ts.unwrap());
        let starts = (ts - size + 1..=ts).filter(move |start| start.rem_euclid(advance) == 0);
        let open = starts.filter(move |start| row.watermark.is_none_or(|watermark| start + size + grace > watermark));
        open.map(move |start| Row::settled(row.k, start, row.v))
    };
    rows.iter().filter(|row| row.ts.is_some()).flat_map(windows).collect()
}

fn joined(left: &[Row], right: &[Row], (before, after): (i64, i64), outer: bool) -> Vec<Row> {
    let (right, mut rows) = (on_time(right, 0), Vec::new());
    for a in left.iter().filter(|row| !row.is_late(0)) {
        let is_near = |b: &&Row| a.ts.zip(b.ts).is_some_and(|(a, b)| (a - before..=a + after).contains(&b));
        let matches: Vec<_> = right.iter().filter(|b| a.k.is_some() && a.k == b.k).filter(is_near).collect();
        let values = matches.iter().map(|b| b.v).chain((outer && matches.is_empty()).then_some(100));
        rows.extend(values.map(|v| Row { v: a.v + v, watermark: None, ..*a }));
    }
    rows
}

const LINKS: usize = 13;

fn link(which: usize, input: Chain, other: &[Row], random: &mut StdRng) -> Chain {
    let (from, rows) = (format!("({}) a", input.sql), &input.rows);
    let (size, advance, grace) = (random.random_range(1..12), random.random_range(1..7), random.random_range(0..4));
    let hopping = format!("HOPPING (SIZE {size} SECONDS, ADVANCE BY {advance} SECONDS, GRACE PERIOD {grace} SECONDS)");
    let totals =
        |window: &str| format!("SELECT k, window_start AS ts, sum(v) AS v FROM {from} WINDOW {window} GROUP BY k");
    let windowed = |advance: i64| {
        let per_key = by_key(in_order(labelled(rows, size, advance, grace)));
        let total = |rows: &[Row]| summed(rows, rows[0].ts.unwrap());
        per_key.flat_map(|rows| rows.chunk_by(|a, b| a.ts == b.ts).map(total).collect::<Vec<_>>()).collect()
    };
    let keeping_order = |sql: String, rows: Vec<Row>, mixed: bool| Chain { sql, rows, mixed };
    let (sql, rows): (String, Vec<Row>) = match which {
        0 => (totals(&format!("TUMBLING (SIZE {size} SECONDS, GRACE PERIOD {grace} SECONDS)")), windowed(size)),
        1 => (totals(&hopping), windowed(advance)),
        2 => {
            let sessions = |rows: Vec<Row>| {
                let sessions = rows.chunk_by(|a, b| b.ts.unwrap() - a.ts.unwrap() <= advance);
                sessions.map(|rows| summed(rows, rows[0].ts.unwrap())).collect::<Vec<_>>()
            };
            let window = format!("SESSION ({advance} SECONDS, GRACE PERIOD {grace} SECONDS)");
            (totals(&window), by_key(on_time(rows, grace)).flat_map(sessions).collect())
        }
        3 => {
            let chunks =
                |rows: Vec<Row>| rows.chunks(3).map(|rows| summed(rows, rows[0].ts.unwrap())).collect::<Vec<_>>();
            (totals("TUMBLING (SIZE 3 ROWS)"), by_key(on_time(rows, 0)).flat_map(chunks).collect())
        }
        4 | 5 => {
            let kind = if which == 4 { "INNER" } else { "LEFT" };
            let sql = format!(
                "SELECT a.k, a.ts, a.v + coalesce(b.v, 100) AS v
                 FROM {from} {kind} JOIN other b WITHIN ({grace} SECONDS, {advance} SECONDS) ON a.k = b.k"
            );
            (sql, joined(rows, other, (grace, advance), which == 5))
        }
        6 => {
            let earlier = on_time(other, 0);
            let latest = |a: &Row| earlier.iter().rfind(|b| a.k.is_some() && a.k == b.k && b.ts <= a.ts).copied();
            let pairs = on_time(rows, 0).into_iter().filter_map(|a| Some(Row { v: a.v + latest(&a)?.v, ..a }));
            let sql =
                format!("SELECT a.k, a.ts, a.v + b.v AS v FROM {from} ASOF JOIN other b ON a.k = b.k AND a.ts >= b.ts");
            (sql, pairs.collect())
        }
        7 => {
            let sums = |rows: Vec<Row>| {
                let sum = |last: usize| summed(&rows[last.saturating_sub(2)..=last], rows[last].ts.unwrap());
                (0..rows.len()).map(sum).collect::<Vec<_>>()
            };
            let sql =
                format!("SELECT k, ts, sum(v) OVER (PARTITION BY k ORDER BY ts ROWS 2 PRECEDING) AS v FROM {from}");
            (sql, by_key(on_time(rows, 0)).flat_map(sums).collect())
        }
        8 => {
            let all = labelled(rows, size, advance, grace);
            let best = all.iter().filter(|row| all.iter().all(|rival| rival.ts != row.ts || rival.v <= row.v));
            let sql = format!(
                "SELECT k, window_start AS ts, v FROM {from} WINDOW {hopping}
                 QUALIFY rank() OVER (PARTITION BY window_start ORDER BY v DESC) = 1"
            );
            (sql, best.copied().collect())
        }
        9 if !input.mixed => {
            let sql = format!("SELECT k, ts, running_sum AS v FROM {from} CALL running_sum(v) OVER (PARTITION BY k)");
            return keeping_order(sql, running_sums(input.rows), false);
        }
        9 | 10 => {
            let sql = format!(
                "SELECT k, ts, running_sum AS v FROM {from} CALL running_sum(v) OVER (PARTITION BY k ORDER BY ts)"
            );
            return keeping_order(sql, running_sums(on_time(rows, 0)), false);
        }
        11 => {
            let sql = format!("SELECT k, ts, v FROM {from} JOIN kept ON kept.id = a.k");
            return keeping_order(sql, rows.iter().filter(|row| row.k > Some(0)).copied().collect(), input.mixed);
        }
        _ => {
            let sql = format!("SELECT * FROM {from} UNION ALL SELECT k, ts, v FROM other");
            return keeping_order(sql, in_order([rows, other].concat()), true);
        }
    };
    Chain { sql, rows: in_order(rows), mixed: false }
}

/// The rows that the query leaves, its changes applied in order.
fn run(setup: &str, query: &str, random: &mut StdRng) -> Vec<Values> {
    let options = Options::new().mode(Mode::Replay(Default::default())).threads(random.random_range(1..4));
    let db = options.step_rows(*[1, 2, 5, 17, 1000].choose(random).unwrap()).open().wait().unwrap();
    db.execute(setup).wait().unwrap();
    let batches = db.query(query).wait().and_then(|rows| rows.batches().wait());
    let mut rows = Vec::new();
    for batch in batches.unwrap_or_else(|error| panic!("{query}\n{error}")) {
        let number =
            |name: &str, row: usize| batch[name].as_primitive::<Int64Type>().slice(row, 1).iter().next().flatten();
        for row in 0..batch.num_rows() {
            let values = (number("k", row), number("t", row), number("v", row).unwrap());
            let op = batch
                .column_by_name("_op")
                .map(|op| tailrace::arrow::util::display::array_value_to_string(op, row).unwrap());
            match op.as_deref() {
                Some("-") => drop(rows.swap_remove(rows.iter().position(|there| *there == values).expect(query))),
                _ => rows.push(values),
            }
        }
    }
    rows.sort();
    rows
}

fn check(seed: u64, links: &[usize]) {
    let (mut random, folder) = (StdRng::seed_from_u64(seed), tempfile::tempdir().unwrap());
    let ((first, rows), (second, other)) =
        (source("s", folder.path(), &mut random), source("other", folder.path(), &mut random));
    let setup = format!("{first} {second} CREATE TABLE kept (id BIGINT); INSERT INTO kept VALUES (1), (2);");
    let start = Chain { sql: "SELECT k, ts, v FROM s".into(), rows, mixed: false };
    let chain = links.iter().fold(start, |chain, &which| link(which, chain, &other, &mut random));
    let mut expected: Vec<_> = chain.rows.iter().map(Row::values).collect();
    expected.sort();
    for ending in ["", "EMIT FINAL", "EMIT CHANGES"] {
        let query = format!("SELECT k, to_unixtime(ts) AS t, v FROM ({}) {ending}", chain.sql);
        assert_eq!(run(&setup, &query, &mut random), expected, "seed {seed}, links {links:?}: {query}");
    }
}

#[test]
fn each_operator_alone() {
    (0..4 * LINKS).for_each(|seed| check(seed as u64, &[seed % LINKS]));
}

#[test]
fn random_chains_of_three() {
    let count = std::env::var("TAILRACE_CHAINS").map_or(150, |count| count.parse().unwrap());
    for seed in 1000..1000 + count {
        let mut random = StdRng::seed_from_u64(!seed);
        check(seed, &[(); 3].map(|()| random.random_range(0..LINKS)));
    }
}
