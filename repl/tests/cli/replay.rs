//! `replay`: its inputs, flags, errors and exit status.

use std::io::{BufRead, BufReader};

use crate::{Folder, STREAM};

#[test]
fn sql_comes_from_a_file_an_argument_or_a_pipe() {
    let folder = Folder::new();
    let script = "-- one\n.mode csv\nSELECT\n.5 AS a;\n.mode json\nSELECT '\n.quit' AS b";
    folder.write("a.sql", script);
    let expected = "a\n0.5\n{\"b\":\"\\n.quit\"}\n";
    assert_eq!(folder.output(&["replay", "a.sql"]), expected);
    assert_eq!(folder.output(&["replay", "-c", script]), expected);
    assert_eq!(folder.pipe(&[], script).out, expected);
}

#[test]
fn errors_are_underlined_and_a_syntax_error_runs_nothing() {
    let folder = Folder::new();
    folder.write("a.sql", "SELECT 1;\n.mode csv\n\tSELECT '語' FROM t EMIT FINALE;\n");
    let ended = folder.run(&["replay", "a.sql"]);
    let report = "error: expected CHANGES or FINAL, found 'FINALE'\n --> a.sql, line 3, column 25\n\
        3 |     SELECT '語' FROM t EMIT FINALE;\n  |                             ^^^^^^\nhint: did you mean FINAL?\n";
    assert_eq!((ended.status, &*ended.out, &*ended.err), (Some(1), "", report));

    let ended = folder.run(&["--format=csv", "-c", "SELECT 1 AS a;\nFROM nowhere; SELECT 2"]);
    assert_eq!((ended.status, &*ended.out), (Some(1), "a\n1\n"));
    assert!(ended.err.contains("2 | FROM nowhere; SELECT 2\n  |      ^^^^^^^\n"), "{ended:?}");
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::new();
    for args in [
        "replay a.sql -c x",
        "replay a.sql --threads 0",
        "replay a.sql --step-rows 0",
        "replay a.sql --memory-limit lots",
        "replay a.sql --snapshot-interval 0s",
        "replay a.sql --from yesterday",
        "replay a.sql --from 2025-01-02 --to 2025-01-01",
        "run a.sql --close-before 2025-01-01",
        "run",
        "state list",
    ] {
        assert_eq!(folder.run(&args.split(' ').collect::<Vec<_>>()).status, Some(2), "{args}");
    }
    folder.write("loop.sql", ".read loop.sql");
    for script in ["missing.sql", "loop.sql"] {
        assert_eq!(folder.run(&["replay", script]).status, Some(1), "{script}");
    }
}

#[test]
fn flags_choose_the_rows() {
    let folder = Folder::new();
    folder.add_rows("1", "a,0,1 a,60,2 a,120,4 a,1,8");
    let sql = format!("{STREAM} SELECT sum(v) AS v FROM (SELECT sum(v) AS v FROM s WINDOW TUMBLING (SIZE 1 MINUTE))");
    let run = |flags: &[&str]| folder.run(&[&["replay", "--format=csv", "-c", &sql], flags].concat());
    let ended = run(&["--threads=2", "--step-rows=1", "--memory-limit=1.5GiB"]);
    assert!(ended.out == "v\n7\n" && ended.err.starts_with("warning: ") && ended.err.contains("late"), "{ended:?}");
    let ended = run(&["--keep-late"]);
    assert_eq!((&*ended.out, &*ended.err), ("v\n15\n", ""));
    assert_eq!(run(&["--from", "1970-01-01 00:01", "--to", "1970-01-01T01:02:00+01:00"]).out, "v\n2\n");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let folder = Folder::new();
    folder.add_rows("1", "a,1,1");
    let following = format!("{STREAM} FROM s EMIT FINAL");
    for (command, sql) in [("replay", "FROM range(1000000)"), ("run", &following)] {
        let mut running = folder.start(&[command, "--format=json", "-c", sql]);
        assert!(BufReader::new(running.child().stdout.take().unwrap()).read_line(&mut String::new()).unwrap() > 0);
        let ended = running.end();
        assert_eq!((ended.status, &*ended.err), (Some(0), ""), "{command}");
    }
}

#[test]
fn completions_name_the_flags() {
    assert!(Folder::new().output(&["completions", "bash"]).contains("--until-caught-up"));
}
