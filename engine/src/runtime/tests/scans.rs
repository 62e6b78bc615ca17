//! Watermarks, bad rows, idle partitions and the warnings.

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;
use crate::connectors::BadRows;
use crate::runtime::warnings::Warnings;

fn watermarks(deltas: &[Delta]) -> Vec<Option<i64>> {
    let marks = deltas
        .iter()
        .flat_map(|delta| delta.watermark_ticks(crate::time::Unit::of(delta.batch.column(1).data_type())).unwrap());
    marks.map(|mark| (mark != i64::MIN).then_some(mark / 1000)).collect()
}

fn warnings(flow: &Dataflow) -> String {
    Warnings::new("", flow.vertices.len()).take_news(&flow.vertices).join("\n")
}

fn reading(at_end: AtEnd) -> Reading {
    Reading { at_end, ..Reading::default() }
}

#[test]
fn a_watermark_is_the_greatest_earlier_time_less_the_delay() {
    let mut random = StdRng::seed_from_u64(1);
    let time = |row: i64| (row > 1 && random.random_bool(0.9)).then(|| row - 100 + random.random_range(-9..9));
    let input: Vec<Row> = (0..200).map(time).map(|time| (0, time, 0)).collect();
    let earlier = |row| input[..row].iter().filter_map(|row: &Row| row.1).max().map(|time| time - 3);
    let root = scan_with(&Partitions::of([input.clone()]), 3, |spec| spec.shows_watermark = true);
    for step_rows in [1, 7, 1000] {
        let output = replay(&root, &environment(1, step_rows)).unwrap();
        assert_eq!(watermarks(&output), (0..200).map(earlier).collect::<Vec<_>>());
    }
}

#[test]
fn only_batches_with_a_row_behind_carry_watermarks() {
    let output = replay(&scan(&Partitions::of([at(&[5, 3, 9, 6, 10, 8], 0)]), 2), &environment(1, 2)).unwrap();
    assert_eq!(output.iter().map(|delta| delta.watermarks.is_some()).collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn the_warning_says_what_would_have_kept_late_rows() {
    let mut input = at(&[1, 2, 60, 50, 59, 20], 0);
    input.push((0, None, 6));
    let root = reorder(&scan(&Partitions::of([input]), 5));
    let mut flow = Dataflow::new(&root, &environment(1, 2), Reading::default(), None).unwrap();
    assert_eq!(values(&drain(&mut flow).unwrap()), [0, 1, 4, 2]);
    let text = warnings(&flow);
    for part in ["2 late rows of events", "40 seconds rather than 5 seconds", "by 58 seconds, is line 3 of part-0"] {
        assert!(text.contains(part), "{text}");
    }
    assert!(text.contains("1 row of events had a NULL event time"), "{text}");
    let mut flow =
        Dataflow::new(&root, &environment(1, 2), Reading { keep_late: true, ..Reading::default() }, None).unwrap();
    assert_eq!(values(&drain(&mut flow).unwrap()), [0, 1, 5, 3, 4, 2]);
}

#[test]
fn rows_outside_the_range_do_not_move_the_watermark() {
    let root = reorder(&scan(&Partitions::of([at(&[1, 2, 9, 3, 5], 0)]), 0));
    let reading = Reading { from: Some(seconds(2)), to: Some(seconds(5)), ..Reading::default() };
    let mut flow = Dataflow::new(&root, &environment(1, 100), reading, None).unwrap();
    assert_eq!(values(&drain(&mut flow).unwrap()), [1, 3]);
}

#[test]
fn a_jump_costs_one_row() {
    let root = scan_with(&Partitions::of([at(&[1, 900, 2, 100, 101, 102], 0)]), 0, |spec| {
        (spec.policy.max_jump, spec.policy.bad_rows) = (Some(seconds(10)), BadRows::Skip { rejects: None });
    });
    for step_rows in [1, 2, 100] {
        assert_eq!(values(&replay(&reorder(&root), &environment(1, step_rows)).unwrap()), [0, 2, 4, 5]);
    }
}

fn refuses_sevens(value: i64) -> Result<()> {
    if value % 10 == 7 { Err(Error::data("a seven")) } else { Ok(()) }
}

#[test]
fn a_failing_transform_names_its_row() {
    let root = check(&scan(&Partitions::of([at(&[0; 30], 0)]), 0), refuses_sevens);
    assert_eq!(replay(&root, &environment(1, 100)).unwrap_err().message(), "line 8 of part-0: a seven");
}

#[test]
fn skipped_rows_are_kept_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad/rows.json");
    let rejects = Some(path.to_str().unwrap().to_string());
    let source = Partitions::of([at(&[0; 20], 0)]);
    let root = check(&scan_with(&source, 0, |spec| spec.policy.bad_rows = BadRows::Skip { rejects }), refuses_sevens);
    for step_rows in [100, 3] {
        let mut flow = Dataflow::new(&root, &environment(1, step_rows), Reading::default(), None).unwrap();
        assert_eq!(values(&drain(&mut flow).unwrap()), (0..20).filter(|value| value % 10 != 7).collect::<Vec<_>>());
        assert!(warnings(&flow).contains("skipped 2 bad rows of events"));
    }
    let kept = std::fs::read_to_string(path).unwrap();
    let lines: Vec<_> = kept.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["line"].clone()).collect();
    assert_eq!(lines, [8, 18]);
}

#[test]
fn the_partition_that_is_behind_is_read_first() {
    let dense: Vec<i64> = (0..20_000).collect();
    let sparse: Vec<i64> = dense.iter().map(|time| time * 100).collect();
    let root = scan(&Partitions::of([at(&sparse, -20_000), at(&dense, 0)]), 0);
    let output = values(&replay(&root, &environment(1, 400)).unwrap());
    let dense_end = output.iter().position(|&value| value == 19_999).unwrap();
    assert!(dense_end < 21_000, "{dense_end}");
}

#[test]
fn time_moves_on_without_idle_partitions() {
    let now = Arc::new(AtomicI64::new(0));
    let clock = crate::runtime::settings::WallClock(Arc::new({
        let now = now.clone();
        move || seconds(now.load(Ordering::Relaxed))
    }));
    let source = Partitions::of([at(&[10], 0), at(&[20], 1)]);
    let root =
        scan_with(&source, 0, |spec| (spec.policy.idle_timeout, spec.shows_watermark) = (Some(seconds(5)), true));
    let mut flow =
        Dataflow::new(&root, &Environment { clock, ..environment(1, 100) }, reading(AtEnd::Follow), None).unwrap();
    let mut at_time = |time| {
        now.store(time, Ordering::Relaxed);
        (watermarks(&drain(&mut flow).unwrap()), flow.bounds()[1] / SECOND, flow.stats().waiting_for)
    };
    assert!(at_time(0).2.unwrap().contains("part-0"));
    assert_eq!(at_time(4).1, 10);
    source.add(1, at(&[30], 2));
    assert_eq!(at_time(6).1, 30);
    assert_eq!(at_time(10).1, 30);
    assert_eq!(at_time(16).1, 40);
    source.add(0, at(&[11], 3));
    source.add(2, at(&[12], 4));
    assert_eq!(at_time(16).0, [Some(40), Some(40)]);
}

#[test]
fn stopping_leaves_time_open_unless_told_to_close() {
    let root = reorder(&scan(&Partitions::of([at(&[1, 5, 9], 0)]), 6));
    for (close_before, emitted) in [(None, vec![0]), (Some(seconds(9)), vec![0, 1])] {
        let mut flow = Dataflow::new(&root, &environment(1, 2), reading(AtEnd::Stop { close_before }), None).unwrap();
        assert_eq!(values(&drain(&mut flow).unwrap()), emitted);
        assert!(!flow.has_ended());
    }
}

#[test]
fn an_ended_replay_refuses_new_input() {
    let (source, environment, mut store) = (Partitions::of([at(&[1, 2], 0)]), environment(1, 100), Store::default());
    let root = reorder(&scan(&source, 0));
    let mut flow = Dataflow::new(&root, &environment, Reading::default(), None).unwrap();
    drain(&mut flow).unwrap();
    store.save(&mut flow, &mut Vec::new());
    let mut again = store.resume(&root, &environment, Reading::default());
    assert!(drain(&mut again).unwrap().is_empty() && again.has_ended() && !again.has_changed());
    source.add(0, at(&[3], 2));
    let error = drain(&mut store.resume(&root, &environment, Reading::default())).unwrap_err();
    assert!(error.to_string().contains("RESET JOB"));
}
