//! The reorder against a stable sort of the rows that are not late.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringViewArray, TimestampMillisecondArray};
use arrow::compute::SortOptions;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;
use crate::operators::testing::{Event, rows, run};
use crate::time::{END, START, ticks};

const MILLISECOND: Time = 1_000_000;

fn batch(times: &[Option<i64>], labels: impl IntoIterator<Item = String>) -> RecordBatch {
    let times: ArrayRef = Arc::new(TimestampMillisecondArray::from(times.to_vec()));
    let labels: ArrayRef = Arc::new(StringViewArray::from_iter_values(labels));
    RecordBatch::try_from_iter_with_nullable([("ts", times, true), ("label", labels, true)]).unwrap()
}

fn spec(batch: &RecordBatch) -> ReorderSpec {
    ReorderSpec { schema: batch.schema(), time: 0, then_by: Vec::new(), keep_timeless: false }
}

#[test]
fn equals_a_stable_sort() {
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let (disorder, delay) = ([1, 8, 300][seed as usize % 3], [0, 5, 1000][seed as usize / 3 % 3]);
        let time = |row: i64| random.random_bool(0.95).then(|| row / 2 - 40 + random.random_range(0..disorder));
        let times: Vec<_> = (0..200).map(time).collect();
        let labels: Vec<_> = (0..200).map(|row| format!("a label that is not inline {}", row * 7 % 5)).collect();
        let marks: Vec<_> = (0..=200).map(|row| times[..row].iter().flatten().max().map(|time| time - delay)).collect();
        let input = batch(&times, labels.clone());
        let mut spec = ReorderSpec { keep_timeless: seed % 4 == 0, ..spec(&input) };
        if seed % 2 == 1 {
            spec.then_by.push(SortKey { column: 1, options: SortOptions { descending: true, nulls_first: false } });
        }
        let watermarks: ArrayRef = Arc::new(TimestampMillisecondArray::from(marks[..200].to_vec()));
        let input = Delta { watermarks: Some(watermarks), ..input.into() };
        let bound = |row: usize| marks[row].map_or(START, |mark| Time::from(mark) * MILLISECOND);
        let events = (0..200)
            .step_by(20)
            .flat_map(|row| [Event::Rows(0, input.slice(row, 20)), Event::Watermarks(vec![bound(row + 20)])]);
        let outcome = run(&spec, 1, &events.collect::<Vec<_>>(), seed).unwrap();

        let is_late = |row: usize| times[row].is_some() && times[row] < marks[row];
        let mut kept: Vec<usize> =
            (0..200).filter(|&row| !is_late(row) && (spec.keep_timeless || times[row].is_some())).collect();
        kept.sort_by_key(|&row| {
            (times[row].unwrap_or(i64::MAX), std::cmp::Reverse(spec.then_by.first().map(|_| &labels[row])))
        });
        assert_eq!(
            rows(&outcome.deltas),
            rows(&[input.take(&kept.iter().map(|&row| row as u32).collect()).unwrap()]),
            "seed {seed}"
        );
        assert_eq!(outcome.dropped.late as usize, (0..200).filter(|&row| is_late(row)).count());
        assert_eq!(outcome.dropped.timeless as usize, input.batch.column(0).null_count());
        for step in outcome.steps.iter().filter(|step| step.watermarks[0] != END) {
            let is_due =
                |row: &&usize| times[**row].is_some_and(|time| Time::from(time) * MILLISECOND < step.watermarks[0]);
            let released: usize = outcome.deltas[..step.emitted].iter().map(Delta::len).sum();
            assert_eq!(released, kept.iter().filter(is_due).count(), "seed {seed}");
        }
        assert_eq!(outcome.steps.last().unwrap().size.rows, 0);
    }
}

#[test]
fn many_shuffled_rows_spill_and_come_back_in_bounded_pieces() {
    let (mut random, folder) = (StdRng::seed_from_u64(1), tempfile::tempdir().unwrap());
    let mut operator = spec(&batch(&[], [])).create(&[START]).unwrap();
    let mut expected = Vec::new();
    for step in 0..40 {
        // Odd steps are spread too widely for a time and a row number to share a word.
        let spread = if step % 2 == 0 { 1000 } else { i64::MAX / 2 };
        let times: Vec<_> = (0..5000).map(|_| Some(random.random_range(-spread..spread))).collect();
        let input = batch(&times, (0..5000).map(|row| (step * 5000 + row).to_string()));
        expected.extend(times.into_iter().flatten().zip((step * 5000..).map(|row| row.to_string())));
        operator.step(0, input.into(), &mut Output::default()).unwrap();
        if step % 3 == 0 {
            operator.spill(folder.path()).unwrap();
            assert!(operator.size().bytes < 50_000, "{:?}", operator.size());
        }
    }
    expected.sort_by_key(|&(time, _)| time);
    let (mut released, mut advance) = (Vec::new(), Advance::More);
    while advance == Advance::More {
        let mut output = Output::default();
        advance = operator.advance(&[END], &mut output).unwrap();
        assert!(output.deltas.iter().map(|(delta, _)| delta.len()).sum::<usize>() <= 5 * BATCH_ROWS);
        for (Delta { batch, .. }, _) in output.deltas {
            let labels = batch.column(1).as_string_view().iter().flatten().map(String::from);
            released.extend(ticks(batch.column(0)).iter().copied().zip(labels));
        }
    }
    assert!(released == expected);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_few_waiting_rows_do_not_hold_their_whole_batch() {
    let input = batch(&(0..20_000).map(Some).collect::<Vec<_>>(), (0..20_000).map(|row| format!("{row:>30}")));
    let (mut operator, mut output) = (spec(&input).create(&[START]).unwrap(), Output::default());
    operator.step(0, input.into(), &mut output).unwrap();
    operator.advance(&[19_990 * MILLISECOND], &mut output).unwrap();
    assert_eq!(operator.size().rows, 10);
    assert!(operator.size().bytes < 3000, "{:?}", operator.size());
}
