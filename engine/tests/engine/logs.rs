//! Logs that outgrow memory: their oldest rows are read back from the snapshot's files.

use std::path::Path;
use std::time::Duration;

use tailrace::{Database, Options};

use crate::support::{lines, refusal, rows, run};

const COLUMNS: &str = "(n BIGINT, text TEXT, ts AS to_timestamp_seconds(n), WATERMARK FOR ts AS ts)";
const SUMS: &str = "SELECT count(*), sum(n), sum(length(text)) FROM s";

/// A sixteenth of the limit is what a log keeps in memory.
fn open(folder: &Path) -> Database {
    let options = Options::new().location(folder.display().to_string()).snapshot_interval(Duration::MAX);
    options.memory_limit(2 << 20).open().wait().unwrap()
}

/// Writes rows 1 to 21,000 in commits of all sizes, with enough snapshots for files to be merged.
fn fill(db: &Database) {
    let insert = |from: usize, to: usize| {
        run(db, &format!("INSERT INTO s SELECT value, lpad(value::TEXT, 20, '.') FROM generate_series({from}, {to})"));
    };
    for start in (0..21_000).step_by(1050) {
        (1..=5).for_each(|row| insert(start + row, start + row));
        insert(start + 6, start + 50);
        insert(start + 51, start + 1050);
        run(db, "SNAPSHOT");
    }
}

#[test]
fn every_reader_gets_the_rows_that_left_memory() {
    let folder = tempfile::tempdir().unwrap();
    let mut db = open(folder.path());
    run(&db, &format!("CREATE STREAM s {COLUMNS}; CREATE MATERIALIZED VIEW paused AS {SUMS}; PAUSE JOB paused"));
    fill(&db);
    let (all, in_order) = (["21000 220510500 420000"], (1..=21_000).map(|n| n.to_string()).collect::<Vec<_>>());
    for round in 0..2 {
        assert_eq!(rows(&db, SUMS), all);
        assert_eq!(lines(&db.query("SELECT n FROM s").wait().unwrap().batches().wait().unwrap()), in_order);
        run(&db, &format!("RESUME JOB paused; CREATE MATERIALIZED VIEW new_{round} AS {SUMS}"));
        assert_eq!(rows(&db, "SELECT * FROM paused"), all);
        assert_eq!(rows(&db, &format!("SELECT * FROM new_{round}")), all);
        let (subscriber, mut received) = (db.subscribe(&format!("reader_{round}"), "s").wait().unwrap(), Vec::new());
        while received.len() < in_order.len() {
            let delivery = subscriber.receive().wait().unwrap().unwrap();
            received.extend(lines(&[delivery.rows().project(&[0]).unwrap()]));
            delivery.acknowledge().wait().unwrap();
        }
        assert_eq!(received, in_order);
        db.close().wait().unwrap();
        db = open(folder.path());
    }
}

#[test]
fn retention_and_a_running_query_do_not_disturb_each_other() {
    let folder = tempfile::tempdir().unwrap();
    let db = open(folder.path());
    run(&db, &format!("CREATE STREAM s {COLUMNS} WITH (retention = '15000 seconds')"));
    fill(&db);
    assert_eq!(rows(&db, "SELECT min(n), max(n), count(*) FROM s"), ["6000 21000 15001"]);
    // Its rows fill the queue, so it is still under way while they are deleted.
    let query = db.query("SELECT n, unnest(range(20)) FROM s").wait().unwrap();
    (0..7).for_each(|step| run(&db, &format!("INSERT INTO s VALUES ({}, 'x'); SNAPSHOT", 100_000 + step)));
    assert_eq!(query.batches().wait().unwrap().iter().map(|batch| batch.num_rows()).sum::<usize>(), 15_001 * 20);
    assert_eq!(rows(&db, "SELECT count(*) FROM s"), ["7"]);
}

#[test]
fn a_lost_file_is_an_error_for_those_who_read_it() {
    let folder = tempfile::tempdir().unwrap();
    let db = open(folder.path());
    run(&db, &format!("CREATE STREAM s {COLUMNS}"));
    fill(&db);
    std::fs::remove_dir_all(folder.path().join("state/s")).unwrap();
    assert!(refusal(&db, SUMS).contains("it is missing"));
    assert_eq!(rows(&db, "SELECT 1"), ["1"]);
}
