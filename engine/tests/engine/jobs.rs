//! Jobs over files, across runs: finishing, going on, changing, failing and resuming.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tailrace::chrono::DateTime;
use tailrace::{Database, JobStatus, Mode, Options, Replay};
use tempfile::TempDir;

use crate::support::{refusal, rows, run};

const CRON: Mode = Mode::UntilCaughtUp { close_before: None };
const SUMS: &str = "SELECT window_start, sum(v) AS total FROM s WINDOW TUMBLING (SIZE 10 SECONDS)";

struct Place(TempDir);

impl Place {
    fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        std::fs::create_dir(place.path("in")).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes rows of `t,v` to a new input file.
    fn add(&self, name: &str, rows: &str) {
        std::fs::write(self.path(&format!("in/{name}.csv")), format!("t,v\n{}\n", rows.replace(' ', "\n"))).unwrap();
    }

    fn open(&self, mode: Mode) -> Database {
        let options = Options::new().location(self.path("db").display().to_string()).snapshot_interval(Duration::MAX);
        options.mode(mode).open().wait().unwrap()
    }

    fn script(&self, query: &str) -> String {
        format!(
            "CREATE OR REPLACE STREAM s (t BIGINT, v BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts)
               WITH (path = '{0}/in/', format = 'csv');
             CREATE OR REPLACE SINK out WITH (path = '{0}/out/', format = 'json') AS {query}",
            self.0.path().display()
        )
    }

    fn run(&self, mode: Mode, script: &str) -> tailrace::Result<()> {
        let db = self.open(mode);
        db.execute(script).wait()?;
        db.wait_for_jobs().wait()
    }

    fn totals(&self) -> Vec<String> {
        rows(&Database::in_memory().unwrap(), &format!("SELECT total FROM '{}/*.json*'", self.path("out").display()))
    }
}

fn replay() -> Mode {
    Mode::Replay(Replay::default())
}

/// Waits for what a live job will bring about.
#[track_caller]
fn until(holds: impl Fn() -> bool) {
    for _ in 0..3000 {
        if holds() {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("it never came about");
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut all: Vec<_> = entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    all.sort();
    all
}

#[test]
fn a_finished_replay_writes_nothing_twice_and_refuses_new_input() {
    let place = Place::new();
    place.add("a", "1,1 2,2 11,4");
    place.run(replay(), &place.script(SUMS)).unwrap();
    let before = files(place.0.path());
    place.run(replay(), &place.script(SUMS)).unwrap();
    assert_eq!(files(place.0.path()), before);
    place.add("b", "12,5");
    let error = place.run(replay(), &place.script(SUMS)).unwrap_err().to_string();
    assert!(error.contains("RESET JOB") && error.contains("--until-caught-up"), "{error}");
    assert_eq!(place.totals(), ["3", "4"]);
    place.run(replay(), "RESET JOB out KEEP OUTPUT").unwrap();
    assert_eq!(place.totals(), ["3", "3", "4", "9"]);
}

#[test]
fn open_windows_last_from_run_to_run_and_through_an_edit() {
    let place = Place::new();
    place.add("a", "1,1 11,2");
    place.run(CRON, &place.script(SUMS)).unwrap();
    assert_eq!(place.totals(), ["1"]);
    place.add("b", "12,3 21,7");
    let wider = place.run(CRON, &place.script(&SUMS.replace("10 SECONDS", "20 SECONDS"))).unwrap_err();
    assert!(wider.hint().unwrap().contains("RESET JOB out KEEP OUTPUT"), "{wider}");
    let edited = place.script(&SUMS.replace("sum(v)", "sum(v) * 10"));
    place.run(CRON, &edited).unwrap();
    assert_eq!(place.totals(), ["1", "50"]);
    place.run(Mode::UntilCaughtUp { close_before: DateTime::from_timestamp(30, 0) }, &edited).unwrap();
    assert_eq!(place.totals(), ["1", "50", "70"]);
}

#[test]
fn a_failed_job_keeps_its_snapshot_until_an_option_mends_it() {
    let place = Place::new();
    place.add("a", "1,1 11,2");
    place.run(CRON, &place.script(SUMS)).unwrap();
    place.add("b", "12,3 13,many 21,0");
    assert!(place.run(CRON, &place.script(SUMS)).unwrap_err().message().contains("b.csv"));
    place.run(CRON, &place.script(SUMS).replace("format = 'csv'", "format = 'csv', on_error = 'skip'")).unwrap();
    assert_eq!(place.totals(), ["1", "5"]);
}

#[test]
fn resuming_takes_a_failed_view_and_its_readers_back_to_their_snapshot() {
    let place = Place::new();
    place.add("a", "1,1");
    let db = place.open(Mode::Live);
    run(&db, &place.script(SUMS));
    run(
        &db,
        "DROP SINK out;
         CREATE TABLE extra (v BIGINT);
         CREATE MATERIALIZED VIEW every AS SELECT v FROM s UNION ALL SELECT v FROM extra;
         CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS total FROM every;
         CREATE MATERIALIZED VIEW apart AS SELECT sum(v) AS total FROM extra;
         INSERT INTO extra VALUES (10)",
    );
    until(|| rows(&db, "SELECT * FROM total") == ["11"]);
    run(&db, "SNAPSHOT; INSERT INTO extra VALUES (10000)");
    place.add("b", "2,many");
    until(|| db.jobs().iter().any(|job| job.status == JobStatus::Failed));
    run(&db, "INSERT INTO extra VALUES (100); SNAPSHOT");
    assert!(refusal(&db, "SELECT * FROM total").contains("job every failed"));
    assert!(refusal(&db, "RESUME JOB total").contains("job every failed"));
    assert_eq!(rows(&db, "SELECT * FROM apart"), ["10110"]);
    place.add("b", "2,1000");
    run(&db, "RESUME JOB every");
    until(|| rows(&db, "SELECT * FROM total") == ["11111"]);
    drop(db);
    assert_eq!(rows(&place.open(CRON), "SELECT * FROM total"), ["11111"]);
}

#[test]
fn acknowledged_writes_come_back_from_the_log_one_commit_at_a_time() {
    let (place, crashed) = (Place::new(), Place::new());
    let db = place.open(Mode::Live);
    run(
        &db,
        "CREATE TABLE prices (item TEXT PRIMARY KEY, price INT);
         CREATE STREAM sales (item TEXT, ts TIMESTAMP, WATERMARK FOR ts AS ts);
         INSERT INTO prices VALUES ('tea', 3);
         CREATE MATERIALIZED VIEW takings AS SELECT price FROM sales JOIN prices USING (item);
         INSERT INTO sales VALUES ('tea', '2024-01-02');
         UPDATE prices SET price = 4;
         INSERT INTO sales VALUES ('tea', '2024-01-03')",
    );
    // A copy of the files of an open database is what a crash would leave.
    for file in files(&place.path("db")) {
        let copy = crashed.0.path().join(file.strip_prefix(place.0.path()).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(&file, copy).unwrap();
    }
    let db = crashed.open(Mode::Live);
    assert_eq!(rows(&db, "SELECT * FROM takings"), ["3", "4"]);
    run(&db, "INSERT INTO sales VALUES ('tea', '2024-01-01')");
    assert_eq!(rows(&db, "SELECT _watermark FROM sales WHERE ts < _watermark"), ["2024-01-03T00:00:00"]);
}

#[test]
fn a_replay_finishes_only_the_jobs_over_logs_that_wait_for_time() {
    let place = Place::new();
    let setup = "CREATE STREAM s (v BIGINT, ts TIMESTAMP, WATERMARK FOR ts AS ts);
                 CREATE MATERIALIZED VIEW total AS SELECT sum(v) AS total FROM s;
                 INSERT INTO s VALUES (1, '2024-01-01')";
    place.run(replay(), setup).unwrap();
    place.run(replay(), setup).unwrap();
    place.run(replay(), &format!("CREATE STREAM sums AS {SUMS}")).unwrap();
    let db = place.open(replay());
    assert_eq!(rows(&db, "SELECT sums.total, total.total FROM sums, total"), ["2 2"]);
    assert!(refusal(&db, setup).contains("RESET JOB sums"));
}

#[test]
fn a_live_job_follows_its_folder() {
    let place = Place::new();
    place.add("a", "1,1");
    let db = place.open(Mode::Live);
    run(&db, &format!("{}; CREATE STREAM sums AS {SUMS}", place.script(SUMS)));
    let mut totals = db.query("SELECT total FROM sums EMIT FINAL").wait().unwrap().blocking();
    place.add("b", "2,2 11,5");
    assert_eq!(crate::support::lines(&[totals.next().unwrap().unwrap()]), ["3"]);
    until(|| db.jobs().iter().all(|job| job.progress.rows_emitted > 0));
    db.close().wait().unwrap();
    assert_eq!(place.totals(), ["3"]);
}

#[test]
fn a_replay_keeps_late_rows_and_a_range_of_a_log_too() {
    let mut kept = Replay::default();
    (kept.keep_late, kept.to) = (true, DateTime::from_timestamp(30, 0));
    let db = Options::new().mode(Mode::Replay(kept)).open().wait().unwrap();
    run(&db, "CREATE STREAM s (t BIGINT, v BIGINT, ts AS to_timestamp_seconds(t), WATERMARK FOR ts AS ts)");
    run(&db, &format!("CREATE MATERIALIZED VIEW m AS {SUMS}; INSERT INTO s VALUES (25, 1), (30, 2)"));
    run(&db, "INSERT INTO s VALUES (5, 4)");
    for sums in ["m", &format!("({SUMS})")] {
        assert_eq!(rows(&db, &format!("SELECT total FROM {sums}")), ["1", "4"]);
    }
}

#[test]
fn a_source_that_is_read_otherwise_keeps_no_state_unless_the_option_was_left_open() {
    let place = Place::new();
    let with = |options: &str| place.script(SUMS).replace("format = 'csv'", &format!("format = 'csv', {options}"));
    place.add("a", "1,1 11,2");
    place.run(CRON, &with("delimiter = ','")).unwrap();
    for (options, key) in [("delimiter = ';'", "delimiter"), ("delimiter = ',', partitions = 'file'", "partitions")] {
        let error = place.run(CRON, &with(options)).unwrap_err().to_string();
        assert!(error.contains(&format!("option {key} changes")) && error.contains("RESET JOB out"), "{error}");
    }
    place.add("b", "12,3 13,none 21,0");
    place.run(CRON, &with("delimiter = ',', partitions = 'one', null = 'none'")).unwrap();
    assert_eq!(place.totals(), ["1", "5"]);
}

#[test]
fn an_acknowledgement_outlasts_the_failure_of_the_job_that_made_the_rows() {
    let place = Place::new();
    let db = place.open(Mode::Live);
    run(&db, "CREATE STREAM s (v BIGINT); CREATE STREAM shares AS SELECT 10 / v AS share FROM s");
    run(&db, "INSERT INTO s VALUES (5)");
    let next = |db: &Database| {
        let subscriber = db.subscribe("billing", "shares").wait().unwrap();
        let delivery = subscriber.receive().wait().unwrap().unwrap();
        let lines = crate::support::lines(std::slice::from_ref(delivery.rows()));
        delivery.acknowledge().wait().map(|()| lines).unwrap()
    };
    assert_eq!(next(&db), ["2"]);
    run(&db, "INSERT INTO s VALUES (0)");
    assert_eq!(db.jobs()[0].status, JobStatus::Failed);
    run(&db, "CREATE OR REPLACE STREAM shares AS SELECT 10 / nullif(v, 0) AS share FROM s");
    assert_eq!(next(&db), ["NULL"]);
}

#[test]
fn a_new_definition_keeps_rows_only_under_their_name_and_where_they_fit() {
    let place = Place::new();
    let db = place.open(Mode::Live);
    run(&db, r#"CREATE TABLE "Stock" (n INT); INSERT INTO stock VALUES (1), (NULL); SNAPSHOT"#);
    assert!(refusal(&db, "CREATE OR REPLACE TABLE stock (n INT)").contains("DROP TABLE Stock first"));
    let stricter = r#"CREATE OR REPLACE TABLE "Stock" (n INT NOT NULL)"#;
    assert!(refusal(&db, stricter).contains("whose n is NULL"));
    run(&db, &format!("DELETE FROM stock WHERE n IS NULL; {stricter}"));
    drop(db);
    assert_eq!(rows(&place.open(CRON), "SELECT * FROM stock"), ["1"]);
}
