//! The public API on a live database: pushing, subscribing, transactions side by side, and what a program registers.

use std::sync::{Arc, Mutex};

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tailrace::arrow::array::{Int64Array, RecordBatch, StringArray};
use tailrace::arrow::datatypes::SchemaRef;
use tailrace::chrono::{DateTime, Utc};
use tailrace::datafusion::catalog::MemTable;
use tailrace::{Database, Error, Fetched, Mode, Options, Result, Sink, Source, Sql};

use crate::support::{lines, refusal, replay, rows, run};

fn numbers(values: impl IntoIterator<Item = i64>) -> RecordBatch {
    RecordBatch::try_from_iter([("v", Arc::new(Int64Array::from_iter_values(values)) as _)]).unwrap()
}

fn next(rows: &mut impl Iterator<Item = Result<RecordBatch>>) -> Vec<String> {
    lines(&[rows.next().unwrap().unwrap()])
}

#[test]
fn a_subscription_gives_the_contents_and_then_each_commit_under_any_executor() {
    futures::executor::block_on(async {
        let db = Database::in_memory().unwrap();
        let setup = "CREATE STREAM s (v BIGINT); CREATE MATERIALIZED VIEW m AS SELECT sum(v) AS total FROM s";
        db.execute(setup).await.unwrap();
        db.push("s", numbers([1, 2])).await.unwrap();
        let mut changes = db.query("SELECT * FROM m EMIT CHANGES").await.unwrap();
        db.push("s", numbers([4])).await.unwrap();
        assert_eq!(lines(&[changes.next().await.unwrap().unwrap()]), ["+ 3"]);
        assert_eq!(lines(&[changes.next().await.unwrap().unwrap()]), ["- 3", "+ 7"]);
        db.execute("DROP MATERIALIZED VIEW m").await.unwrap();
        assert!(matches!(changes.next().await, Some(Err(Error::Cancelled(_)))));
        assert!(changes.next().await.is_none());
    });
}

#[tokio::test]
async fn the_blocking_form_works_inside_a_runtime() {
    let db = Database::in_memory().unwrap();
    run(&db, "CREATE TABLE t AS SELECT * FROM (VALUES (2), (1)) AS given (v) ORDER BY v");
    assert_eq!(rows(&db, "SELECT * FROM t"), ["1", "2"]);
}

#[test]
fn serde_values_go_in_and_come_out_when_the_watermark_is_advanced() {
    #[derive(Serialize)]
    struct Reading {
        at: DateTime<Utc>,
        value: i32,
        tags: Vec<&'static str>,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Total {
        window_start: DateTime<Utc>,
        unit: String,
        total: f64,
        tags: i64,
    }
    let at = |seconds| DateTime::from_timestamp(seconds, 0).unwrap();
    let db = Database::in_memory().unwrap();
    run(
        &db,
        "CREATE STREAM s (at TIMESTAMP, value DOUBLE, tags TEXT[], unit TEXT DEFAULT 'm', WATERMARK FOR at AS at)",
    );
    let query = "SELECT window_start, unit, sum(value) AS total, sum(cardinality(tags)) AS tags
                 FROM s WINDOW TUMBLING (SIZE 1 MINUTE) GROUP BY unit EMIT FINAL";
    let mut totals = db.query(query).wait().unwrap().values::<Total>().blocking();
    db.push_values("s", [(61, 1), (62, 2)].map(|(t, value)| Reading { at: at(t), value, tags: vec!["a"] }))
        .wait()
        .unwrap();
    db.advance_watermark("s", at(120)).wait().unwrap();
    assert_eq!(totals.next().unwrap().unwrap(), Total { window_start: at(60), unit: "m".into(), total: 3.0, tags: 2 });
    let error = db.push_values("s", [serde_json::json!({"valeu": 1})]).wait().unwrap_err();
    assert_eq!(error.hint(), Some("did you mean value?"));
}

#[test]
fn parameters_stay_values() {
    let db = Database::in_memory().unwrap();
    let script = "CREATE TABLE t (k TEXT PRIMARY KEY, v INT); INSERT INTO t VALUES ($1, $2)";
    db.execute(Sql::new(script).bind("it's; --").bind(7)).wait().unwrap();
    let found = db.query(Sql::new("SELECT v FROM t WHERE k = $1").bind("it's; --")).wait().unwrap();
    assert_eq!(lines(&found.batches().wait().unwrap()), ["7"]);
}

#[test]
fn a_reader_that_takes_nothing_holds_up_no_job_and_misses_nothing() {
    let db = Database::in_memory().unwrap();
    run(&db, "CREATE TABLE t (v BIGINT); CREATE MATERIALIZED VIEW m AS SELECT count(*) AS n FROM t");
    let slow = db.query("SELECT * FROM t EMIT CHANGES").wait().unwrap();
    (0..1500).for_each(|value| db.push("t", numbers([value])).wait().unwrap());
    assert_eq!(rows(&db, "SELECT * FROM m"), ["1500"]);
    let mut slow = slow.blocking();
    (0..1500).for_each(|value| assert_eq!(next(&mut slow), [format!("+ {value}")]));
}

#[test]
fn a_limit_or_closing_ends_a_following_query() {
    let db = Database::in_memory().unwrap();
    run(&db, "CREATE STREAM s (v BIGINT)");
    let [limited, endless] =
        ["LIMIT 2", ""].map(|limit| db.query(format!("FROM s EMIT FINAL {limit}")).wait().unwrap());
    db.push("s", numbers([1, 2, 3])).wait().unwrap();
    assert_eq!(lines(&limited.batches().wait().unwrap()), ["1", "2"]);
    assert!(refusal(&db, "SELECT * FROM s EMIT FINAL").contains("never ends"));
    db.close().wait().unwrap();
    assert!(matches!(endless.batches().wait(), Err(Error::Cancelled(_))));
    assert!(matches!(db.push("s", numbers([4])).wait(), Err(Error::Cancelled(_))));
}

#[test]
fn of_two_transactions_that_change_a_row_the_second_is_refused() {
    let db = Database::in_memory().unwrap();
    run(&db, "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 0)");
    let sessions = [db.session(), db.session()];
    for session in &sessions {
        session.execute("BEGIN; UPDATE t SET v = v + 1").wait().unwrap();
    }
    assert_eq!(rows(&db, "SELECT v FROM t"), ["0"]);
    sessions[0].execute("COMMIT").wait().unwrap();
    assert!(sessions[1].execute("COMMIT").wait().unwrap_err().message().contains("rolled back"));
    assert!(refusal(&db, "BEGIN; DELETE FROM t").contains("left open"));
    assert_eq!(rows(&db, "SELECT v FROM t"), ["1"]);
}

#[test]
fn readers_never_see_views_disagree() {
    let db = Database::in_memory().unwrap();
    run(
        &db,
        "CREATE TABLE t (v BIGINT);
         CREATE MATERIALIZED VIEW a AS SELECT count(*) AS n FROM t;
         CREATE MATERIALIZED VIEW b AS SELECT n * 2 AS n FROM a",
    );
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..500).for_each(|value| db.push("t", numbers([value])).wait().unwrap()));
        while !writer.is_finished() {
            assert_eq!(rows(&db, "SELECT a.n * 2 = b.n AND a.n = (SELECT count(*) FROM t) FROM a, b"), ["true"]);
        }
    });
    assert_eq!(rows(&db, "SELECT * FROM b"), ["1000"]);
}

#[test]
fn a_named_subscriber_resumes_after_what_it_acknowledged() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Database::open(folder.path().display().to_string()).wait().unwrap();
    let receive = |db: &Database, acknowledges: bool| {
        let subscriber = db.subscribe("billing", "big").wait().unwrap();
        let delivery = subscriber.receive().wait().unwrap().unwrap();
        let rows = lines(std::slice::from_ref(delivery.rows()));
        if acknowledges {
            delivery.acknowledge().wait().unwrap();
        }
        rows
    };
    let db = open();
    run(
        &db,
        "CREATE STREAM s (v BIGINT); CREATE STREAM big AS SELECT v FROM s WHERE v > 1; INSERT INTO s VALUES (1), (2)",
    );
    assert_eq!(receive(&db, true), ["2"]);
    run(&db, "INSERT INTO s VALUES (3)");
    assert_eq!(receive(&db, false), ["3"]);
    drop(db);
    assert_eq!(receive(&open(), true), ["3"]);
}

/// The numbers below one that may grow.
struct Counting(Arc<Mutex<i64>>);

impl Source for Counting {
    fn schema(&self) -> SchemaRef {
        numbers([]).schema()
    }

    fn read(&self, position: Option<&str>, most: usize) -> Result<Fetched> {
        let start: i64 = position.map_or(0, |position| position.parse().unwrap());
        let end = (start + most as i64).min(*self.0.lock().unwrap());
        Ok(if start == end { Fetched::Nothing } else { Fetched::Rows(numbers(start..end), end.to_string()) })
    }
}

struct Collecting(Arc<Mutex<Vec<String>>>);

impl Sink for Collecting {
    fn write(&mut self, part: u64, rows: &[RecordBatch]) -> Result<()> {
        self.0.lock().unwrap().push(format!("part {part}: {}", lines(rows).join(",")));
        Ok(())
    }

    fn commit(&mut self, part: u64) -> Result<()> {
        self.0.lock().unwrap().push(format!("commit {part}"));
        Ok(())
    }
}

#[test]
fn registered_sources_and_sinks_resume() {
    let (folder, end, seen) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(0)), Arc::new(Mutex::new(Vec::new())));
    let sink = seen.clone();
    let options = Options::new()
        .location(folder.path().display().to_string())
        .snapshot_interval(std::time::Duration::MAX)
        .mode(Mode::UntilCaughtUp { close_before: None })
        .source("counting", Counting(end.clone()))
        .sink("collecting", move |_| Ok(Collecting(sink.clone())));
    for present in [3, 3, 5] {
        *end.lock().unwrap() = present;
        let db = options.clone().open().wait().unwrap();
        run(
            &db,
            "CREATE STREAM s WITH (connector = 'counting');
             CREATE SINK sums WITH (connector = 'collecting') AS SELECT running_sum FROM s CALL running_sum(v)",
        );
        db.wait_for_jobs().wait().unwrap();
    }
    assert_eq!(*seen.lock().unwrap(), ["part 1: 0,1,3", "commit 1", "part 2: 6,10", "commit 2"]);
    // Without its connectors the job waits, and loses nothing.
    let bare = replay().location(folder.path().display().to_string()).open().wait().unwrap();
    assert!(bare.wait_for_jobs().wait().unwrap_err().message().contains("counting"));
    drop(bare);
    *end.lock().unwrap() = 6;
    options.open().wait().unwrap().wait_for_jobs().wait().unwrap();
    assert_eq!(seen.lock().unwrap()[4], "part 3: 15");
}

#[test]
fn a_stream_looks_rows_up_in_a_table_provider() {
    let columns =
        [("id", Arc::new(Int64Array::from(vec![1])) as _), ("name", Arc::new(StringArray::from(vec!["one"])) as _)];
    let names = RecordBatch::try_from_iter(columns).unwrap();
    let provider = Arc::new(MemTable::try_new(names.schema(), vec![vec![names]]).unwrap());
    let db = Options::new().table("names", provider).open().wait().unwrap();
    run(&db, "CREATE STREAM s (v BIGINT); CREATE STREAM named AS SELECT v, name FROM s LEFT JOIN names ON v = id");
    db.push("s", numbers([1, 2])).wait().unwrap();
    assert_eq!(rows(&db, "SELECT * FROM named"), ["1 one", "2 NULL"]);
}
