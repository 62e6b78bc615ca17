//! The joins against nested loops.

use arrow::array::TimestampMillisecondArray;
use arrow::datatypes::DataType;
use datafusion::common::JoinType::*;
use datafusion::logical_expr::Operator::LtEq;
use rand::prelude::*;

use super::*;
use crate::delta::{BATCH_ROWS, Delta};
use crate::operators::Output;
use crate::operators::samples::*;
use crate::operators::testing::{Event, net_rows, rows, run};
use crate::time::START;

const KINDS: [JoinType; 10] = [Inner, Left, Right, Full, LeftSemi, LeftAnti, LeftMark, RightSemi, RightAnti, RightMark];

/// With `tested`, the left value must be at most the right one.
fn pairing(kind: JoinType, keys: &[usize], tested: bool) -> Pairing {
    let (left, right) = ([0, 1, 2].map(JoinColumn::Left), [0, 1, 2].map(JoinColumn::Right));
    let mut output = match kind {
        LeftSemi | LeftAnti | LeftMark => left.to_vec(),
        RightSemi | RightAnti | RightMark => right.to_vec(),
        _ => [left, right].concat(),
    };
    output.extend(matches!(kind, LeftMark | RightMark).then_some(JoinColumn::Mark));
    let types =
        output.iter().map(|&column| if column == JoinColumn::Mark { DataType::Boolean } else { DataType::Int64 });
    let expression = Arc::new(BinaryExpr::new(Arc::new(Column::new("l", 0)), LtEq, Arc::new(Column::new("r", 1))));
    Pairing {
        kind,
        inputs: [schema(), schema()],
        keys: [keys.to_vec(), keys.to_vec()],
        nulls_equal: false,
        condition: tested.then(|| Condition { expression, columns: vec![left[VALUE], right[VALUE]] }),
        schema: schema_of(types),
        output,
    }
}

fn random_pairing(random: &mut StdRng, kinds: &[JoinType]) -> Pairing {
    let keys: &[usize] = if random.random_bool(0.8) { &[KEY] } else { &[] };
    let pairing = pairing(*kinds.choose(random).unwrap(), keys, random.random());
    Pairing { nulls_equal: random.random_bool(0.2), ..pairing }
}

fn keys_match(pairing: &Pairing, null_aware: bool, left: &Row, right: &Row) -> bool {
    pairing.keys[0].iter().enumerate().all(|(at, &key)| match (left[key.min(TICKS)], right[key.min(TICKS)]) {
        (Some(left), Some(right)) => left == right,
        (left, right) => (null_aware && at == 0) || (pairing.nulls_equal && left == right),
    })
}

fn passes(pairing: &Pairing, left: &Row, right: &Row) -> bool {
    pairing.condition.is_none() || left[VALUE].zip(right[VALUE]).is_some_and(|(left, right)| left <= right)
}

/// In the order of the left rows.
fn nested_loops(kind: JoinType, left: &[Row], right: &[Row], matches: impl Fn(&Row, &Row) -> bool) -> Vec<String> {
    let (mut joined, nulls) = (Vec::new(), [None; 3]);
    let pair = |left: &Row, right: &Row| text(left.iter().chain(right).copied());
    for row in left {
        let found: Vec<&Row> = right.iter().filter(|other| matches(row, other)).collect();
        match (kind, !found.is_empty()) {
            (Inner | Left | Right | Full, true) => joined.extend(found.iter().map(|other| pair(row, other))),
            (Left | Full, false) => joined.push(pair(row, &nulls)),
            (LeftSemi, true) | (LeftAnti, false) => joined.push(text(*row)),
            (LeftMark, matched) => joined.push(format!("{}|{matched}", text(*row))),
            _ => {}
        }
    }
    for row in right {
        match (kind, left.iter().any(|other| matches(other, row))) {
            (Right | Full, false) => joined.push(pair(&nulls, row)),
            (RightSemi, true) | (RightAnti, false) => joined.push(text(*row)),
            (RightMark, matched) => joined.push(format!("{}|{matched}", text(*row))),
            _ => {}
        }
    }
    joined
}

/// Two streams out of order by more than their delay, their rows that are not late, and the number of the others.
fn streams(random: &mut StdRng, grace: i64) -> (Vec<Event>, [Vec<Row>; 2], u64) {
    let (mut events, mut kept, mut late) = (Vec::new(), [Vec::new(), Vec::new()], 0);
    let (mut greatest, delay) = ([None::<i64>; 2], random.random_range(0..5));
    for _ in 0..12 {
        let (side, mut rows, mut marks) = (random.random_range(0..2), Vec::new(), Vec::new());
        for _ in 0..random.random_range(0..10) {
            let time = below(random, 10).map(|step| greatest[side].unwrap_or(-10) + step - 6);
            let (row, mark) = ([below(random, 3), below(random, 20), time], greatest[side].map(|time| time - delay));
            match time.zip(mark).is_some_and(|(time, mark)| time < mark - grace) {
                true => late += 1,
                false => kept[side].push(row),
            }
            greatest[side] = greatest[side].max(time);
            rows.push(row);
            marks.push(mark);
        }
        let watermarks = Some(Arc::new(TimestampMillisecondArray::from(marks)) as _);
        events.push(Event::Rows(side, Delta { watermarks, ..batch(&rows).into() }));
        let bound = |time: Option<i64>| time.map_or(START, |time| Time::from(time - delay - grace) * MILLISECOND);
        events.push(Event::Watermarks(greatest.map(bound).to_vec()));
    }
    (events, kept, late)
}

#[test]
fn an_interval_join_pairs_the_rows_that_are_not_late() {
    for seed in 0..300 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (grace, lower) = (random.random_range(0..3), random.random_range(-6..4));
        let upper = lower + random.random_range(-1..8);
        let (events, [left, right], late) = streams(random, grace);
        let [from, to, wait] = [lower, upper, grace].map(|ticks| Time::from(ticks) * MILLISECOND);
        let pairing = random_pairing(random, &KINDS);
        let expected = nested_loops(pairing.kind, &left, &right, |left, right| {
            let near =
                left[TICKS].zip(right[TICKS]).is_some_and(|(left, right)| (lower..=upper).contains(&(right - left)));
            near && keys_match(&pairing, false, left, right) && passes(&pairing, left, right)
        });
        let spec = IntervalJoinSpec { pairing, times: [TIME; 2], lower: from, upper: to, grace: wait };
        let outcome = run(&spec, 2, &events, seed).unwrap();
        assert_eq!(sorted(rows(&outcome.deltas)), sorted(expected), "seed {seed}");
        assert_eq!(outcome.dropped.late, late);
        assert_eq!(outcome.steps.last().map(|end| (end.size.keys, end.size.rows)), Some((0, 0)));
    }
}

#[test]
fn an_asof_join_takes_the_latest_row() {
    for seed in 0..150 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (events, [left, right], late) = streams(random, 1);
        let (pairing, strict) = (random_pairing(random, &[Inner, Left]), random.random());
        let join_one = |row: &Row| {
            let is_before = |other: &&Row| {
                row[TICKS].zip(other[TICKS]).is_some_and(|(own, other)| other + i64::from(strict) <= own)
            };
            let candidates = right.iter().filter(is_before).filter(|other| keys_match(&pairing, false, row, other));
            let latest = candidates.max_by_key(|other| [TICKS, VALUE, KEY].map(|at| other[at].unwrap_or(i64::MAX)));
            nested_loops(pairing.kind, &[*row], latest.copied().as_slice(), |left, right| passes(&pairing, left, right))
        };
        let expected = left.iter().flat_map(join_one).collect();
        let spec = AsofJoinSpec { pairing, times: [TIME; 2], strict, ties: vec![VALUE], grace: MILLISECOND };
        let outcome = run(&spec, 2, &events, seed).unwrap();
        assert_eq!(sorted(rows(&outcome.deltas)), sorted(expected), "seed {seed}");
        assert_eq!(outcome.dropped.late, late);
    }
}

#[test]
fn timed_joins_keep_only_what_can_still_match() {
    let mut events = Vec::new();
    for now in 0..200 {
        events.extend([0, 1].map(|side| Event::Rows(side, batch(&[[Some(now % 3), Some(0), Some(now)]]).into())));
        events.push(Event::Watermarks(vec![Time::from(now) * MILLISECOND; 2]));
    }
    let (pairing, times) = (pairing(Left, &[KEY], false), [TIME; 2]);
    let within = IntervalJoinSpec { pairing: pairing.clone(), times, lower: 0, upper: 4 * MILLISECOND, grace: 0 };
    let asof = AsofJoinSpec { pairing, times, strict: false, ties: Vec::new(), grace: 0 };
    for spec in [&within as &dyn OperatorSpec, &asof] {
        assert!(run(spec, 2, &events, 0).unwrap().steps.iter().all(|end| end.size.rows <= 8));
    }
}

#[test]
fn a_general_join_is_right_after_every_step() {
    for seed in 0..600 {
        let random = &mut StdRng::seed_from_u64(seed);
        let emit = if seed % 3 == 0 { Emit::Final } else { Emit::Changes };
        let changing = [0, 1].map(|_| emit == Emit::Changes && random.random());
        let (null_aware, clocked) = (seed % 5 == 0, random.random_bool(0.4));
        let mut pairing = if null_aware {
            pairing(LeftAnti, &[KEY], random.random_bool(0.3))
        } else {
            random_pairing(random, &KINDS)
        };
        let clock = clocked.then_some(pairing.keys[0].len());
        pairing.keys.iter_mut().for_each(|keys| keys.extend(clocked.then_some(TIME)));
        let History { events, contents } = history(random, &changing, clocked);
        let expected = |inputs: &[Vec<Row>]| {
            let matches = |left: &Row, right: &Row| {
                keys_match(&pairing, null_aware, left, right) && passes(&pairing, left, right)
            };
            sorted(nested_loops(pairing.kind, &inputs[0], &inputs[1], matches))
        };
        let outcome =
            run(&JoinSpec { pairing: pairing.clone(), changing, null_aware, clock, emit }, 2, &events, seed).unwrap();
        if emit == Emit::Final {
            assert_eq!(sorted(rows(&outcome.deltas)), expected(contents.last().unwrap()), "seed {seed}");
        }
        for (mark, inputs) in outcome.marks.iter().zip(&contents).filter(|_| emit == Emit::Changes) {
            assert_eq!(net_rows(&outcome.deltas[..mark.emitted]), expected(inputs), "seed {seed}");
        }
        assert_eq!(outcome.steps.last().map(|end| (end.size.keys, end.size.rows)), Some((0, 0)), "seed {seed}");
    }
}

#[test]
fn a_lookup_sees_the_table_as_it_is_and_keeps_order() {
    for seed in 0..150 {
        let random = &mut StdRng::seed_from_u64(seed);
        let null_aware = seed % 5 == 0;
        let kinds = [Inner, Left, LeftSemi, LeftAnti, LeftMark];
        let pairing =
            if null_aware { pairing(LeftAnti, &[KEY], random.random()) } else { random_pairing(random, &kinds) };
        let History { events: changes, contents } = history(random, &[true], false);
        let (mut events, mut expected, mut contents) = (Vec::new(), Vec::new(), contents.into_iter());
        for change in changes {
            match change {
                Event::Rows(_, delta) => events.push(Event::Rows(1, delta)),
                Event::Watermarks(_) => {}
                Event::Mark => {
                    let mut table = contents.next().unwrap().remove(0);
                    table.sort_by_key(|row| row.map(|value| value.unwrap_or(i64::MAX)));
                    let stream: Vec<Row> = (0..8).map(|at| [below(random, 5), below(random, 9), Some(at)]).collect();
                    events.push(Event::Rows(0, batch(&stream).into()));
                    expected.extend(nested_loops(pairing.kind, &stream, &table, |left, right| {
                        keys_match(&pairing, null_aware, left, right) && passes(&pairing, left, right)
                    }));
                }
            }
        }
        let outcome = run(&LookupJoinSpec { pairing, null_aware }, 0, &events, seed).unwrap();
        assert_eq!(rows(&outcome.deltas), expected, "seed {seed}");
    }
}

#[test]
fn a_large_product_comes_in_pieces() {
    let pairing = pairing(Inner, &[KEY], false);
    let spec = JoinSpec { pairing, changing: [false; 2], null_aware: false, clock: None, emit: Emit::Final };
    let (mut join, mut output) = (spec.create(&[START; 2]).unwrap(), Output::default());
    let side = Delta::from(batch(&[[Some(1); 3]; 2000]));
    join.step(0, side.clone(), &mut output).unwrap();
    let rest = join.step(1, side, &mut output).unwrap().unwrap();
    let emitted: usize = output.deltas.iter().map(|(delta, _)| delta.len()).sum();
    assert!(emitted <= 6 * BATCH_ROWS);
    assert_eq!(emitted, (2000 - rest.len()) * 2000);
}
