//! The answer does not depend on steps, threads, shards, restarts or memory.

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;

fn random_source(seed: u64, count: i64, keys: i64) -> Partitions {
    let mut random = StdRng::seed_from_u64(seed);
    let row = |value| (random.random_range(0..keys), Some(value / 4 - random.random_range(0..8)), value);
    Partitions::of([(0..count).map(row).collect()])
}

/// Runs to the end, with snapshots and restarts in one of `environments`.
fn with_restarts(root: &Arc<Node>, environments: &[Environment], seed: u64) -> Vec<Delta> {
    let (mut random, mut store, mut output) = (StdRng::seed_from_u64(seed), Store::default(), Vec::new());
    let mut flow = Dataflow::new(root, &environments[0], Reading::default(), None).unwrap();
    while flow.step(&mut into(&mut output)).unwrap() != Status::Ended {
        if random.random_bool(0.2) {
            store.save(&mut flow, &mut output);
            if random.random_bool(0.5) {
                drop(flow);
                flow =
                    store.resume(root, &environments[random.random_range(0..environments.len())], Reading::default());
            }
        }
    }
    output
}

#[test]
fn restarts_change_nothing() {
    let sharded = |shards, step_rows| Environment { shards, ..environment(2, step_rows) };
    let environments = [sharded(3, 20), sharded(1, 5), sharded(7, 60), limited(4096, 40)];
    for seed in 0..4 {
        let events = scan(&random_source(seed, 400, 50), 5);
        let ordered = counter(&reorder(&events));
        let expected = rows(&replay(&ordered, &environment(1, 1000)).unwrap());
        assert_eq!(rows(&with_restarts(&ordered, &environments, seed)), expected);
        let joined = join(&ordered, &events);
        let expected = net_rows(&replay(&joined, &environment(1, 1000)).unwrap());
        assert_eq!(net_rows(&with_restarts(&joined, &environments, seed)), expected);
    }
}

#[test]
fn large_steps_keep_their_order_on_many_threads() {
    let root = counter(&check(&scan(&random_source(1, 40_000, 1000), 5), |_| Ok(())));
    let whole = |environment| Delta::concat(&replay(&root, &environment).unwrap()).unwrap().batch;
    assert_eq!(whole(Environment { shards: 3, ..environment(3, 100_000) }), whole(environment(1, 5000)));
}

#[test]
fn state_far_beyond_the_limit_stays_within_it() {
    const LIMIT: usize = 64 << 10;
    let events = scan(&random_source(2, 12_000, 20_000), 100_000);
    for root in [counter(&reorder(&events)), join(&events, &events)] {
        let (environment, mut output, mut spilled) = (limited(LIMIT, 500), Vec::new(), 0);
        let mut flow = Dataflow::new(&root, &environment, Reading::default(), None).unwrap();
        while !flow.has_ended() {
            flow.step(&mut into(&mut output)).unwrap();
            assert!(environment.memory.reserved() <= LIMIT, "{} bytes", environment.memory.reserved());
            spilled = flow.stats().nodes.iter().map(|node| node.spilled_bytes).fold(spilled, usize::max);
        }
        assert!(spilled > 4 * LIMIT, "{spilled} bytes");
        assert_eq!(net_rows(&output), net_rows(&replay(&root, &super::environment(1, 100_000)).unwrap()));
        drop(flow);
        assert_eq!(environment.memory.reserved(), 0);
    }
}

#[test]
fn a_commit_gives_its_net_changes_withdrawals_first() {
    let mut flow =
        Dataflow::new(&join(&feed("a"), &feed("b")), &environment(1, 100), Reading::default(), None).unwrap();
    let mut commit = |changes: &[(usize, i64, i64)]| {
        let mut output = Vec::new();
        for &(feed, value, weight) in changes {
            let delta = Delta::weighted(batch(&[(0, None, value)]), vec![weight]);
            flow.push(feed, &delta, &mut into(&mut output)).unwrap();
        }
        flow.settle(&mut into(&mut output)).unwrap();
        weighted_rows(&output)
    };
    assert_eq!(commit(&[(0, 1, 1), (1, 10, 1)]), [("1|10".to_string(), 1)]);
    let changes = commit(&[(0, 2, 1), (1, 20, 1), (0, 1, -1), (1, 10, -1)]);
    assert_eq!(changes, [("1|10".to_string(), -1), ("2|20".to_string(), 1)]);
}

#[test]
fn tables_come_before_streams_and_constants_come_once() {
    let table = scan_with(&Partitions::of([at(&[9; 3], 0)]), 0, |spec| (spec.is_table, spec.name) = (true, "t".into()));
    let stream = scan(&Partitions::of([at(&[1, 2], 4)]), 0);
    let constants = node(Kind::Values(vec![batch(&at(&[0], 3))]), &[], table.schema.clone());
    let mut union = Node::clone(&node(Kind::Union, &[&stream, &constants, &table], table.schema.clone()));
    union.bounds.truncate(1);
    for seed in 0..10 {
        let output = with_restarts(&Arc::new(union.clone()), &[environment(1, 1)], seed);
        assert_eq!(values(&output), [0, 1, 2, 3, 4, 5]);
    }
}

#[test]
fn an_edited_plan_goes_on_where_the_old_one_was() {
    let (source, environment, mut store) = (Partitions::of([at(&[1, 2], 0)]), environment(1, 100), Store::default());
    let (old, following) = (counter(&scan(&source, 0)), || Reading { at_end: AtEnd::Follow, ..Reading::default() });
    let mut flow = Dataflow::new(&old, &environment, following(), None).unwrap();
    drain(&mut flow).unwrap();
    store.save(&mut flow, &mut Vec::new());
    assert!(drain(&mut flow).unwrap().is_empty() && !flow.has_changed());
    source.add(0, at(&[3], 2));
    let output = drain(&mut store.resume(&check(&old, |_| Ok(())), &environment, following())).unwrap();
    assert_eq!(rows(&output), ["a key that is long 0|1970-01-01T00:00:03|2|3"]);
}

#[test]
fn a_panic_becomes_an_error() {
    let root = check(&scan(&Partitions::of([at(&[1], 0)]), 0), |_| panic!("on purpose"));
    assert!(
        matches!(replay(&root, &environment(1, 10)), Err(error @ Error::Internal(_)) if error.message().contains("on purpose"))
    );
}

#[test]
fn a_trace_shows_the_first_changes() {
    let changes = Delta::weighted(batch(&[(0, None, 7); 32]), vec![-1; 32]);
    let text = trace::describe("heading", &[changes.slice(0, 1), changes]).unwrap();
    assert!(
        text.starts_with("heading\n  -1 (a key that is long 0, NULL, 7)\n") && text.ends_with("and 3 more"),
        "{text}"
    );
}

#[test]
fn splitting_a_busy_operator_keeps_its_state() {
    let root = counter(&scan(&random_source(3, 300, 20), 5));
    let (mut flow, mut output) =
        (Dataflow::new(&root, &environment(2, 100), Reading::default(), None).unwrap(), Vec::new());
    flow.step(&mut into(&mut output)).unwrap();
    let elapsed = std::time::Duration::from_secs(1);
    for idle in [std::time::Duration::ZERO, elapsed] {
        flow.vertices[1].shards_mut().unwrap().load.busy = elapsed;
        balance::after_step(&mut flow.vertices, 2, 100_000, idle).unwrap();
        assert_eq!(flow.vertices[1].shards_mut().unwrap().is_single(), idle.is_zero());
    }
    output.extend(drain(&mut flow).unwrap());
    assert_eq!(rows(&output), rows(&replay(&root, &environment(1, 1000)).unwrap()));
}

#[test]
fn a_replay_keeps_only_the_smaller_side_of_an_unbounded_join() {
    let (large, small) = (random_source(4, 2000, 50), random_source(5, 100, 50));
    let root = join(&scan(&large, 5), &scan(&small, 5));
    let mut flow = Dataflow::new(&root, &environment(1, 100), Reading::default(), None).unwrap();
    let mut output = Vec::new();
    while flow.step(&mut into(&mut output)).unwrap() == Status::Worked {
        assert!(flow.vertices[2].stats().size.rows <= 100);
    }
    assert!(flow.has_ended());
    let reading = Reading { at_end: AtEnd::Stop { close_before: None }, ..Reading::default() };
    let side_by_side = drain(&mut Dataflow::new(&root, &environment(1, 100), reading, None).unwrap()).unwrap();
    assert_eq!(net_rows(&output), net_rows(&side_by_side));
}

#[test]
fn changes_that_cancel_are_left_out_and_withdrawals_come_first() {
    let mut random = StdRng::seed_from_u64(6);
    let mut delta = |_| {
        let row = |_| (random.random_range(0..3), random.random_bool(0.8).then_some(1), random.random_range(0..300));
        let rows: Vec<Row> = (0..400).map(row).collect();
        Delta::weighted(batch(&rows), (0..400).map(|_| [-1, 1, 2][random.random_range(0..3)]).collect()).slice(1, 399)
    };
    let (input, mut output): (Vec<_>, _) = ((0..3).map(&mut delta).collect(), Vec::new());
    let mut changes = net::NetChanges::new(10_000, Pool::new(1));
    input.iter().for_each(|delta| changes.add(delta.clone(), &mut into(&mut output)).unwrap());
    changes.flush(&mut into(&mut output)).unwrap();
    let signed = |deltas: &[Delta]| {
        let each = deltas.iter().flat_map(|delta| (0..delta.len()).map(|row| (delta.slice(row, 1), delta.weight(row))));
        Vec::from_iter(each.map(|(row, weight)| (rows(&[row.batch.into()]), weight)))
    };
    let sums = |deltas: &[Delta], size: fn(i64) -> i64| {
        let mut sums = BTreeMap::new();
        signed(deltas).into_iter().for_each(|(row, weight)| *sums.entry(row).or_insert(0) += size(weight));
        Vec::from_iter(sums.into_iter().filter(|(_, sum)| *sum != 0))
    };
    let expected = sums(&input, |weight| weight);
    assert_eq!(sums(&output, |weight| weight), expected);
    assert_eq!(sums(&output, i64::abs), Vec::from_iter(expected.into_iter().map(|(row, sum)| (row, sum.abs()))));
    assert!(signed(&output).is_sorted_by_key(|(_, weight)| weight.signum()));
}
