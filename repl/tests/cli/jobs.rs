//! `run`, `--db` and `state`: stopping, crashing and resuming.

use std::fs;
use std::io::{BufRead, BufReader};

use crate::{Folder, STREAM, eventually};

/// A sink of each key's sum over ten seconds.
fn job() -> String {
    format!(
        "{STREAM} CREATE SINK sums WITH (path = 'out/', format = 'csv') AS
         SELECT k, sum(v) AS total FROM s WINDOW TUMBLING (SIZE 10 SECONDS) GROUP BY k;"
    )
}

/// The sink's rows, sorted.
fn published(folder: &Folder) -> Vec<String> {
    let files = fs::read_dir(folder.path("out")).into_iter().flatten().map(|entry| entry.unwrap());
    let visible = files.filter(|file| !file.file_name().to_string_lossy().starts_with(['.', '_']));
    let texts: Vec<_> = visible.map(|file| fs::read_to_string(file.path()).unwrap()).collect();
    let mut rows: Vec<_> = texts.iter().flat_map(|text| text.lines().skip(1)).map(String::from).collect();
    rows.sort();
    rows
}

#[track_caller]
fn await_published(folder: &Folder, check: impl Fn(&[String]) -> bool) {
    eventually(|| Some(published(folder)).filter(|rows| check(rows)).ok_or_else(|| published(folder).join(" ")));
}

#[test]
fn a_killed_job_resumes_inside_a_file_with_its_windows_open() {
    const ROWS: usize = 20_000;
    let folder = Folder::new();
    folder.add_rows("1", (0..ROWS).map(|time| format!("a,{time},1 ")).collect::<String>().trim_end());
    // Every window holds the first row, and so the moment at which that row was read.
    let sql = format!(
        "{STREAM} CREATE SINK counts WITH (path = 'out/', format = 'csv') AS
         SELECT count(*) AS n, min(read_at) AS began FROM (SELECT ts, proctime() AS read_at FROM s)
         WINDOW CUMULATING (SIZE {ROWS} SECONDS, ADVANCE BY 100 SECONDS);"
    );
    let mut first = folder.start(&["replay", "-c", &sql, "--db=db", "--snapshot-interval=10ms", "--step-rows=1"]);
    await_published(&folder, |rows| !rows.is_empty());
    first.signal(libc::SIGKILL);
    assert_eq!(first.end().status, None);
    let before = published(&folder);
    assert!(before.len() < ROWS / 100, "the job ended before it was killed");

    let (_, began) = before[0].split_once(',').unwrap();
    let mut expected: Vec<_> = (100..=ROWS).step_by(100).map(|count| format!("{count},{began}")).collect();
    expected.sort();
    for _ in 0..2 {
        folder.output(&["replay", "-c", &sql, "--db=db"]);
        assert_eq!(published(&folder), expected);
    }
}

#[test]
fn a_signal_takes_a_snapshot_and_a_second_process_is_refused() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        let folder = Folder::new();
        folder.add_rows("1", "a,1,1 a,11,2");
        let mut running = folder.start(&["run", "-c", &job(), "--db=db", "--snapshot-interval=10ms"]);
        await_published(&folder, |rows| rows == ["a,1"]);
        let second = folder.run(&["run", "--db=db", "--until-caught-up"]);
        assert!(second.status == Some(1) && second.err.contains("another process"), "{second:?}");
        running.signal(signal);
        let ended = running.end();
        assert_eq!((ended.status, &*ended.out), (Some(0), ""), "{ended:?}");

        fs::remove_file(folder.path("in/1.csv")).unwrap();
        folder.add_rows("2", "a,12,4 a,21,8");
        folder.output(&["run", "--db=db", "--until-caught-up"]);
        assert_eq!(published(&folder), ["a,1", "a,6"]);
        folder.output(&["run", "--db=db", "--until-caught-up", "--close-before=1970-01-02"]);
        assert_eq!(published(&folder), ["a,1", "a,6", "a,8"]);
    }
}

#[test]
fn stopping_publishes_what_no_snapshot_has_yet() {
    let folder = Folder::new();
    folder.add_rows("1", "a,1,1 a,11,2");
    let sql = format!("{} SELECT 1 AS ready;", job());
    let mut running = folder.start(&["run", "-c", &sql, "--db=db", "--snapshot-interval=1h", "--format=json"]);
    let mut out = BufReader::new(running.child().stdout.take().unwrap());
    out.read_line(&mut String::new()).unwrap();
    running.signal(libc::SIGTERM);
    assert_eq!(running.end().status, Some(0));
    assert_eq!(published(&folder), ["a,1"]);
}

#[test]
fn a_failed_job_exits_with_1() {
    let folder = Folder::new();
    folder.add_rows("1", "a,1,1 a,2,oops");
    for command in ["replay", "run"] {
        let ended = folder.run(&[command, "-c", &job()]);
        assert!(ended.status == Some(1) && ended.err.contains("1.csv"), "{ended:?}");
    }
}

#[test]
fn snapshots_are_listed_verified_and_restored() {
    let folder = Folder::new();
    let sql = |sql| folder.output(&["replay", "--db=db", "--format=csv", "-c", sql]);
    sql("CREATE TABLE t (a INT); INSERT INTO t VALUES (1)");
    let listing = folder.output(&["state", "list", "--db=db", "--format=csv"]);
    let numbers = listing.lines().skip(1).map(|line| line.split(',').next().unwrap().parse::<u64>().unwrap());
    let newest = numbers.max().unwrap().to_string();
    assert_eq!(sql("UPDATE t SET a = 2; FROM t"), "a\n2\n");
    folder.output(&["state", "verify", "--db=db"]);
    folder.output(&["state", "restore", &newest, "--db=db"]);
    assert_eq!(sql("FROM t"), "a\n1\n");
    assert_eq!(folder.run(&["state", "restore", "999", "--db=db"]).status, Some(1));
    assert_eq!(folder.run(&["state", "verify", "--db=nowhere"]).status, Some(1));
}
