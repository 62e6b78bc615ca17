//! Every operator gives the same rows beneath one of DataFusion's own, and with far too little memory.

use std::fmt::Write;

use rand::{Rng, SeedableRng, rngs::StdRng};
use tailrace::Options;

use crate::support::{cells, replay};

const QUERIES: [&str; 13] = [
    "SELECT k, window_start, count(*), median(v) FROM s WINDOW TUMBLING (SIZE 10 MINUTES) GROUP BY k",
    "SELECT k, window_start, max(v) FROM s WINDOW HOPPING (SIZE 20 MINUTES, ADVANCE BY 10 MINUTES) GROUP BY k",
    "SELECT k, window_start, sum(v) FROM s WINDOW SESSION (5 MINUTES) GROUP BY k",
    "SELECT k, window_start, sum(v) FROM s WINDOW TUMBLING (SIZE 2 ROWS) GROUP BY k",
    "SELECT a.v AS x, b.v AS y FROM s a LEFT JOIN s b WITHIN 10 MINUTES ON a.k = b.k AND a.v < b.v",
    "SELECT a.v AS x, b.v AS y FROM s a ASOF LEFT JOIN s b ON a.k = b.k AND a.ts > b.ts",
    "SELECT s.v AS x, t.v AS y FROM s JOIN t ON s.k = t.k",
    "SELECT a.v AS x, b.v AS y FROM s a FULL JOIN s b ON a.k = b.k AND a.v < b.v",
    "SELECT v, running_sum FROM s CALL running_sum(v) OVER (PARTITION BY k ORDER BY ts TTL 10 MINUTES)",
    "SELECT v FROM s CALL debounce(INTERVAL '5 minutes') OVER (PARTITION BY k ORDER BY ts)",
    "SELECT v, lag(v) OVER (PARTITION BY k ORDER BY ts, v) AS before FROM s",
    "SELECT k, v FROM s QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC) = 1",
    "SELECT n, count(*) AS keys FROM (SELECT k, count(DISTINCT v) AS n FROM s GROUP BY k) GROUP BY n",
];

fn answer(options: Options, setup: &str, query: &str) -> Vec<Vec<String>> {
    let db = options.open().wait().unwrap();
    db.execute(setup).wait().unwrap();
    let batches = db.query(query).wait().and_then(|rows| rows.batches().wait());
    let mut rows = cells(&batches.unwrap_or_else(|error| panic!("{query}: {error}")));
    rows.sort();
    rows
}

/// The rows that remain of those of `EMIT CHANGES`.
fn applied(changes: Vec<Vec<String>>) -> Vec<Vec<String>> {
    let (added, withdrawn): (Vec<_>, Vec<_>) = changes.into_iter().partition(|change| change[0] == "+");
    let mut rows: Vec<_> = added.into_iter().map(|change| change[1..].to_vec()).collect();
    for change in withdrawn {
        rows.remove(rows.binary_search(&change[1..].to_vec()).expect("a withdrawn row was added"));
    }
    rows
}

#[test]
fn every_operator_gives_one_answer() {
    let (folder, mut random, mut text) =
        (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1), "k,t,v\n".to_string());
    for row in 0..1200 {
        writeln!(text, "a rather long key {},{},{row}", random.random_range(0..600), row - random.random_range(0..30))
            .unwrap();
    }
    let path = folder.path().join("rows.csv");
    std::fs::write(&path, text).unwrap();
    let (columns, path) = ("k TEXT, t BIGINT, v BIGINT", path.display());
    let setup = format!(
        "CREATE STREAM s ({columns}, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts - INTERVAL '20 seconds')
           WITH (path = '{path}');
         CREATE TABLE t ({columns}) WITH (path = '{path}')"
    );
    for query in QUERIES {
        let expected = answer(replay().threads(1), &setup, query);
        assert!(!expected.is_empty(), "{query}");
        let starved = replay().threads(2).step_rows(400).memory_limit(16 << 10);
        let sorted = format!("SELECT * FROM ({query}) ORDER BY 1");
        assert_eq!(answer(starved.clone(), &setup, &sorted), expected, "{sorted}");
        assert_eq!(applied(answer(starved, &setup, &format!("{query} EMIT CHANGES"))), expected, "{query}");
    }
}
