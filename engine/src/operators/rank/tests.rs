//! Top-N against sorting everything.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use rand::prelude::*;

use super::*;
use crate::operators::samples::*;
use crate::operators::testing::{Event, net_rows, rows, run, weighted_rows};

/// By value, descending with NULLs first, and then by time.
fn spec(ranking: Ranking, partition: Vec<usize>, emits_rank: bool) -> RankSpec {
    RankSpec {
        input: schema(),
        changing: false,
        partition,
        order: vec![SortKey { column: VALUE, options: SortOptions { descending: true, nulls_first: true } }],
        ties: vec![SortKey::ascending(TICKS)],
        ranking,
        offset: 0,
        limit: Some(2),
        output: vec![KEY, VALUE, TICKS],
        emits_rank,
        schema: schema_of(vec![DataType::Int64; 3].into_iter().chain(emits_rank.then_some(DataType::UInt64))),
        clock: None,
        emit: Emit::Changes,
    }
}

fn by_sorting(spec: &RankSpec, rows: &[Row]) -> Vec<String> {
    let partition = |row: &Row| spec.partition.iter().map(|&column| row[column.min(TICKS)]).collect::<Vec<_>>();
    let last = |value: Option<i64>| value.unwrap_or(i64::MAX);
    let (mut rows, mut top) = (rows.to_vec(), Vec::new());
    rows.sort_by_key(|row| (partition(row), -last(row[VALUE]), last(row[TICKS]), last(row[KEY])));
    for rows in rows.chunk_by(|a, b| partition(a) == partition(b)) {
        let mut position = 0;
        for (group, peers) in rows.chunk_by(|a, b| a[VALUE] == b[VALUE]).enumerate() {
            for (at, row) in peers.iter().enumerate() {
                let before = match spec.ranking {
                    Ranking::RowNumber => position + at,
                    Ranking::Rank => position,
                    Ranking::DenseRank => group,
                };
                if before >= spec.offset && spec.limit.is_none_or(|limit| before < spec.offset + limit) {
                    top.push(text(row.iter().copied().chain(spec.emits_rank.then_some(Some(before as i64 + 1)))));
                }
            }
            position += peers.len();
        }
    }
    top
}

#[test]
fn the_top_is_right_after_every_step() {
    for seed in 0..600 {
        let random = &mut StdRng::seed_from_u64(seed);
        let ranking = *[Ranking::RowNumber, Ranking::Rank, Ranking::DenseRank].choose(random).unwrap();
        let partition = [vec![], vec![KEY], vec![TIME, KEY]].choose(random).unwrap().clone();
        let spec = RankSpec {
            changing: random.random(),
            offset: random.random_range(0..6usize).saturating_sub(2),
            limit: random.random_bool(0.9).then(|| random.random_range(0..5)),
            clock: (partition.len() == 2).then_some(0),
            emit: if seed % 3 == 0 { Emit::Final } else { Emit::Changes },
            ..spec(ranking, partition, random.random())
        };
        let History { events, contents } = history(random, &[spec.changing], spec.clock.is_some());
        let outcome = run(&spec, 1, &events, seed).unwrap();
        let at_end = by_sorting(&spec, &contents.last().unwrap()[0]);
        match spec.emit {
            Emit::Final if spec.partition.is_empty() => assert_eq!(rows(&outcome.deltas), at_end, "seed {seed}"),
            Emit::Final => assert_eq!(sorted(rows(&outcome.deltas)), sorted(at_end), "seed {seed}"),
            Emit::Changes => {
                for (mark, inputs) in outcome.marks.iter().zip(&contents) {
                    let expected = sorted(by_sorting(&spec, &inputs[0]));
                    assert_eq!(net_rows(&outcome.deltas[..mark.emitted]), expected, "seed {seed}");
                }
            }
        }
        assert_eq!(outcome.steps.last().map(|end| (end.size.keys, end.size.rows)), Some((0, 0)));
    }
}

#[test]
fn a_growing_input_keeps_and_emits_only_the_top() {
    let rising =
        |values: std::ops::Range<i64>| batch(&values.map(|value| [None, Some(value), None]).collect::<Vec<_>>());
    let events = [Event::Rows(0, rising(0..1000).into()), Event::Rows(0, rising(1000..1001).into())];
    let outcome = run(&spec(Ranking::RowNumber, Vec::new(), false), 1, &events, 0).unwrap();
    assert!(outcome.steps.iter().all(|end| end.size.rows <= 2));
    let changes = weighted_rows(&outcome.deltas[1..]);
    assert_eq!(changes, [("NULL|998|NULL".into(), -1), ("NULL|1000|NULL".into(), 1)]);
}
