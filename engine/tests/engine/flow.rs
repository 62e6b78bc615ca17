//! The fluent builder against the SQL that it stands for.

use std::time::Duration;

use tailrace::arrow::array::RecordBatch;
use tailrace::arrow::util::pretty::pretty_format_batches;
use tailrace::{Call, Database, Mode, Options, Window};

const MINUTE: Duration = Duration::from_secs(60);

fn database() -> Database {
    let db = Options::new().mode(Mode::Replay(Default::default())).open().wait().unwrap();
    let setup = "
        CREATE STREAM s (k TEXT, v BIGINT, t BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts);
        INSERT INTO s VALUES ('a', 1, 0), ('b', 2, 10), ('a', 3, 50), ('a', NULL, 70), ('it''s', 5, 200);
        CREATE TABLE names (id TEXT, name TEXT);
        INSERT INTO names VALUES ('a', 'first')";
    db.execute(setup).wait().unwrap();
    db
}

fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let text = pretty_format_batches(batches).unwrap().to_string();
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

fn answer(db: &Database, sql: &str) -> Vec<String> {
    lines(&db.query(sql).wait().and_then(|rows| rows.batches().wait()).unwrap_or_else(|error| panic!("{sql}: {error}")))
}

#[test]
fn every_step_gives_the_answer_of_its_sql() {
    let db = database();
    let (s, keyed) = (|| db.flow("s"), || db.flow("s").repartition(["k"]));
    let (large, rest) = s().branch("v > 2 -- a comment");
    let pairs = [
        (s().filter("k = $1").bind("it's").select(["v + 1 AS w"]), "SELECT v + 1 AS w FROM s WHERE k = 'it''s'"),
        (s().map("two \"v\"", "v * 2").filter("t > 0"), "SELECT *, v * 2 AS \"two \"\"v\"\"\" FROM s WHERE t > 0"),
        (s().flat_map("x", "[v, t]"), "SELECT *, unnest([v, t]) AS x FROM s"),
        (s().aggregate(["count(*) AS n"]), "SELECT count(*) AS n FROM s"),
        (
            keyed().window(Window::session(MINUTE).grace(MINUTE).on("ts")).aggregate(["sum(v) AS v"]).filter("v > 2"),
            "SELECT k, window_start, window_end, sum(v) AS v FROM s WINDOW SESSION (1 MINUTE) GROUP BY k HAVING sum(v) > 2",
        ),
        (
            s().join_within(s().filter("v > 1").alias("o"), MINUTE, "s.k = o.k").select(["s.v", "o.t"]),
            "SELECT s.v, o.t FROM s JOIN s o WITHIN 1 MINUTE ON s.k = o.k WHERE o.v > 1",
        ),
        (s().lookup("names", "k = id"), "SELECT * FROM s LEFT JOIN names ON k = id"),
        (
            keyed().call(Call::new("running_sum").named("x", "v").order_by("ts").ttl(MINUTE).alias("c")),
            "SELECT * FROM s CALL running_sum(v) OVER (PARTITION BY k ORDER BY ts TTL 1 MINUTE) AS c",
        ),
        (s().select(["k"]).distinct(), "SELECT DISTINCT k FROM s"),
        (keyed().deduplicate(), "SELECT * FROM s WHERE t IN (0, 10, 200)"),
        (keyed().throttle(MINUTE), "SELECT * FROM s WHERE t <> 50"),
        (keyed().debounce(MINUTE), "SELECT * FROM s WHERE t IN (10, 70, 200)"),
        (s().sample(0.5), "SELECT * FROM s CALL sample(0.5)"),
        (s().scan("0", "acc + t").select(["fold"]), "SELECT sum(t) OVER (ORDER BY t) AS fold FROM s"),
        (keyed().reduce("0", "acc + t"), "SELECT k, sum(t) AS fold FROM s GROUP BY k"),
        (s().sort("t", true).skip(1).limit(2), "SELECT * FROM s WHERE t IN (50, 70)"),
        (s().sort("t", false).limit(3).skip(2), "SELECT * FROM s WHERE t = 50"),
        (rest.clone(), "SELECT * FROM s WHERE t IN (0, 10, 70)"),
        (large.merge(rest), "SELECT * FROM s"),
    ];
    for (flow, sql) in pairs {
        let written = flow.to_sql().unwrap();
        let batches = flow.collect().wait().unwrap_or_else(|error| panic!("{written}: {error}"));
        assert_eq!(lines(&batches), answer(&db, sql), "{written}");
    }
}

#[test]
fn a_flow_has_the_plan_of_its_sql() {
    let db = database();
    let flow = db.flow("s").filter("v > 0").window(Window::tumbling(MINUTE)).group_by(["k"]).aggregate(["sum(v) AS v"]);
    let sql =
        "SELECT k, window_start, window_end, sum(v) AS v FROM s WINDOW TUMBLING (SIZE 1 MINUTE) WHERE v > 0 GROUP BY k";
    assert_eq!(answer(&db, &format!("EXPLAIN {}", flow.to_sql().unwrap())), answer(&db, &format!("EXPLAIN {sql}")));
}

#[test]
fn a_flow_ends_in_a_stream_a_callback_or_a_sink() {
    let (db, folder) = (database(), tempfile::tempdir().unwrap());
    let (flow, wanted) = (db.flow("s").select(["v"]), answer(&db, "SELECT v FROM s"));
    assert_eq!(lines(&flow.clone().stream().wait().unwrap().batches().wait().unwrap()), wanted);
    assert!(flow.clone().changes().wait().unwrap().is_changes());
    let (sender, receiver) = std::sync::mpsc::channel();
    let send = move |batch| {
        sender.send(batch).unwrap();
        Ok(())
    };
    flow.clone().for_each(send).wait().unwrap();
    assert_eq!(lines(&receiver.iter().collect::<Vec<_>>()), wanted);
    let path = folder.path().join("it's").display().to_string();
    flow.sink("out", &[("path", &path), ("format", "parquet")]).wait().unwrap();
    db.wait_for_jobs().wait().unwrap();
    db.execute("SNAPSHOT").wait().unwrap();
    assert_eq!(lines(&db.flow_from_path(&path).collect().wait().unwrap()), wanted);
}

#[test]
fn an_expression_cannot_reach_into_the_query() {
    let db = database();
    for text in ["v > 0) OR (true", "1; DROP TABLE names", "1 FROM names", "v, k", "1 /*", "1 UNION SELECT 1"] {
        assert!(db.flow("s").filter(text).to_sql().is_err(), "{text}");
    }
}
