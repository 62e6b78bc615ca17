//! Positions, and files that appear, grow, change and go.

use std::time::{Duration, SystemTime};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use super::parquet::counting;
use super::*;

/// Runs to the present end from `position`, as `--until-caught-up` does, and moves it on.
fn catch_up(folder: &Folder, position: &mut Option<Value>) -> Result<Vec<String>> {
    let mut reader = folder.open(|request| {
        (request.follow, request.until_caught_up, request.position) = (true, true, position.clone());
    })?;
    let rows = drain(&mut *reader)?;
    *position = Some(reader.position());
    Ok(rows)
}

const NOTHING: [&str; 0] = [];

#[test]
fn reading_resumes_exactly_from_any_position() {
    let mut random = StdRng::seed_from_u64(1);
    let note = |n: i64| format!("{}\n{n}", "x".repeat(n as usize % 200));
    let number = |n: i64| if n % 97 == 0 { "\"bad\"".into() } else { n.to_string() };
    let csv: String = (0..3500).map(|n| format!("{},\"{}\"\r\n", number(n), note(n))).collect();
    let csv = format!("A title\r\n\r\nn,note\r\n{csv}");
    let objects: Vec<_> = (0..3500).map(|n| format!("{{\"n\": {}, \"note\": {:?}}}", number(n), note(n))).collect();
    let folder = Folder::of("1.csv", &csv)
        .and("2.csv.gz", gzip(&csv))
        .and("3.csv", utf16(&csv))
        .and("4.json", objects.join("\n"))
        .and("5.json", format!("[{}]", objects.join(",\n")))
        .and("6.parquet", counting(0..20_000, 7000))
        .declaring("n Int64; note Utf8");
    let whole = folder.rows();
    assert_eq!(whole.len(), 5 * 3500 + 20_000);
    assert_eq!(whole[3492..3494], ["!6988 n: 'bad' is not a valid BIGINT".into(), format!("3493|{}", note(3493))]);
    let (mut rows, mut position) = (vec![], None);
    'restarts: loop {
        let pool = Pool::new(random.random_range(1..4));
        let mut reader = folder.open(|request| (request.position, request.pool) = (position.take(), pool)).unwrap();
        for _ in 0..random.random_range(1..8) {
            let Some(more) = next(&mut *reader, 0, random.random_range(1..2000)).unwrap() else { break 'restarts };
            rows.extend(more);
        }
        position = Some(reader.position());
    }
    assert!(rows == whole);
}

#[test]
fn half_written_input_waits() {
    let (folder, position) = (Folder::of("a.csv", "n,").declaring("n Int64; m Int64"), &mut None);
    for (more, rows) in [
        ("m\n", &[][..]),
        ("1,2\n3", &["1|2"]),
        (",4", &[]),
        ("5\n", &["3|45"]),
        ("x,1\n", &["!4 n: 'x' is not a valid BIGINT"]),
    ] {
        folder.append("a.csv", more);
        assert_eq!(catch_up(&folder, position).unwrap(), rows);
    }
    folder.write("b.json", "{\"n\": 5}\n{\"n\": 6");
    assert_eq!(catch_up(&folder, position).unwrap(), ["5|∅"]);
    folder.append("b.json", "0}");
    assert_eq!(catch_up(&folder, position).unwrap(), ["60|∅"]);

    for (name, later, bytes) in [("c.parquet", "d.csv", counting(7..8, 1)), ("e.csv.gz", "f.csv", gzip("n\n7\n"))] {
        folder.write(name, &bytes[..12]);
        folder.write(later, "n\n8\n");
        assert_eq!(catch_up(&folder, position).unwrap(), NOTHING);
        folder.fails(&[name, "cut short"]);
        folder.append(name, &bytes[12..]);
        assert_eq!(catch_up(&folder, position).unwrap(), ["7|∅", "8|∅"]);
    }
}

#[test]
fn a_last_line_without_a_line_end_is_read_once_the_writer_has_moved_on() {
    let (folder, position) = (Folder::of("a.csv", "n\n1\n2").declaring("n Int64"), &mut None);
    let file = std::fs::File::options().append(true).open(folder.path("a.csv")).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    assert_eq!(catch_up(&folder, position).unwrap(), ["1"]);
    folder.write("b.csv", "n\n3\n");
    assert_eq!(catch_up(&folder, position).unwrap(), ["2", "3"]);
    folder.append("a.csv", "0\n");
    assert_mentions(catch_up(&folder, position), &["a.csv", "line 3", "grown"]);
}

#[test]
fn a_following_reader_sees_new_rows_files_and_partitions() {
    let folder = Folder::new().declaring("n Int64").with("partitions", "folder");
    let mut reader = folder.open(|request| request.follow = true).unwrap();
    let mut expect = |expected: &[&str]| {
        let mut rows = vec![];
        for _ in 0..6000 {
            rows.extend(drain(&mut *reader).unwrap());
            if rows.len() >= expected.len() {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(rows, expected);
    };
    folder.write("x/2.csv", "n\n1\n");
    expect(&["1"]);
    folder.append("x/2.csv", "2\n");
    folder.write("x/3.csv", "n\n3\n");
    folder.write("y/1.csv", "n\n4\n");
    expect(&["2", "3", "4"]);
    std::fs::remove_file(folder.path("x/2.csv")).unwrap();
    folder.write("x/1.csv", "n\n5\n");
    expect(&["5"]);
    let position = reader.position();
    assert!(matches!(reader.read(0, 1).unwrap(), Read::Nothing));
    assert_eq!(reader.position(), position);
}

#[test]
fn files_may_be_copied_and_deleted_but_not_changed() {
    let (folder, position) = (Folder::of("a.csv", "n\n1\n2\n").declaring("n Int64"), &mut None);
    let mut reader = folder.open(|_| {}).unwrap();
    next(&mut *reader, 0, 1).unwrap();
    assert_eq!(catch_up(&folder, position).unwrap(), ["1", "2"]);
    assert_eq!(catch_up(&Folder::of("a.csv", "n\n1\n2\n3\n"), &mut position.clone()).unwrap(), ["3"]);
    for (text, word) in
        [("n\n1\n", "truncated"), ("", "truncated"), ("n\n7\n8\n", "replaced"), ("n\n7\n8\n9\n", "replaced")]
    {
        folder.write("a.csv", text);
        assert_mentions(catch_up(&folder, position), &["a.csv", word]);
    }
    std::fs::remove_file(folder.path("a.csv")).unwrap();
    assert_eq!(catch_up(&folder, position).unwrap(), NOTHING);
    assert_mentions(catch_up(&folder, &mut Some(reader.position())), &["a.csv", "deleted before"]);
}

#[test]
fn latest_starts_at_the_present_end() {
    let folder = Folder::of("a.parquet", counting(0..5, 2)).and("b.csv", "n,m\n1,1\n2").declaring("n Int64; m Int64");
    let reader = folder.open(|request| (request.follow, request.start) = (true, Start::Latest)).unwrap();
    folder.append("b.csv", ",2\n");
    assert_eq!(catch_up(&folder, &mut Some(reader.position())).unwrap(), ["2|2"]);
}

#[test]
fn a_position_takes_a_few_bytes_for_each_file_that_is_left() {
    let (folder, position) = (Folder::new().declaring("n Int64"), &mut None);
    let name = |n: usize| format!("events-2024-05-13-part-{n}.csv");
    (0..1000).for_each(|n| folder.write(&name(n), format!("n\n{n}\n")));
    assert_eq!(catch_up(&folder, position).unwrap(), (0..1000).map(|n| n.to_string()).collect::<Vec<_>>());
    let length = |position: &Option<Value>| position.as_ref().unwrap().to_string().len();
    assert!(length(position) < 12_000, "{}", length(position));
    (0..999).for_each(|n| std::fs::remove_file(folder.path(&name(n))).unwrap());
    assert_eq!(catch_up(&folder, position).unwrap(), NOTHING);
    assert!(length(position) < 300);
}
