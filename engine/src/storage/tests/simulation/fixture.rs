//! A database that an earlier build wrote in format version 1 must go on as if that build had never stopped.

use super::workload::{Kind, SINK};
use super::*;
use crate::Database;

/// With those of the simulation, these keep every kind of state: of each built-in, accumulator, window and join.
#[rustfmt::skip]
const MORE_JOBS: &[Job] = &[
    Job("running", SINK, "SELECT * EXCEPT (ts) FROM a CALL sequence(5, 2) OVER (PARTITION BY k) CALL running_stats(v) OVER (PARTITION BY k) CALL running_avg(v * 0.5) AS r (mean) CALL ema(v, 0.5) OVER (PARTITION BY k) CALL window_accumulator(v, 3) OVER (PARTITION BY k) CALL session_window(ts, INTERVAL '4 seconds') OVER (PARTITION BY k) CALL fold(0, acc -> acc / 2 + v) OVER (PARTITION BY k)"),
    Job("thinned", SINK, "SELECT k, v FROM a CALL deduplicate() OVER (PARTITION BY v) CALL throttle(INTERVAL '5 seconds') OVER (PARTITION BY k) CALL sample(0.8)"),
    Job("few", SINK, "SELECT * EXCEPT (ts) FROM a CALL running_distinct(k) CALL running_percentile(v, 0.5) CALL seen_before(v)"),
    Job("sketched", SINK, "SELECT * FROM (SELECT v * 250 + unnest(range(250)) x FROM a) CALL running_distinct(x) CALL running_percentile(x, 0.5) CALL seen_before(x, 1000) WHERE x % 250 = 249"),
    Job("grown", Kind::View, "SELECT sum(v * 0.5) f, sum(v::DECIMAL(30, 2)) d, round(stddev(v), 6) s, max(k) m, last_value(v ORDER BY ts) l, bit_xor(v) x, approx_distinct(v) n, string_agg(k, '') t FROM a"),
    Job("shrunk", Kind::View, "SELECT sum(v * 0.5) f, round(var_pop(v), 6) s, first_value(k ORDER BY v) l, bit_xor(v) x FROM m"),
    Job("so_far", SINK, "SELECT window_end, sum(v) s FROM a WINDOW CUMULATING (SIZE 40 SECONDS, ADVANCE BY 20 SECONDS)"),
    Job("daily", Kind::View, "SELECT window_start, count(*) n FROM a WINDOW TUMBLING (SIZE 1 DAY, TIME ZONE 'Europe/Paris')"),
    Job("capped", Kind::View, "SELECT window_start, count(DISTINCT v) n FROM a WINDOW SESSION (20 SECONDS, MAX DURATION 25 SECONDS)"),
    Job("unmatched", Kind::View, "SELECT DISTINCT v FROM m WHERE NOT EXISTS (SELECT 1 FROM t WHERE t.k = m.k AND t.v > m.v) ORDER BY v LIMIT 3 OFFSET 1"),
    Job("recent", Kind::View, "SELECT count(*) n FROM a WHERE ts > now() - INTERVAL '100000 days'"),
];

/// Each has read to the end of one round.
const SUBSCRIBERS: [&str; 3] = ["first", "second", "third"];

fn jobs() -> Vec<Job> {
    [JOBS, MORE_JOBS].concat()
}

fn fixture() -> Location {
    Location::of_folder("tests/fixtures/format-1")
}

fn copy(from: &Location, to: &Location, wanted: &dyn Fn(&str) -> bool) {
    for file in from.list().unwrap().into_iter().filter(|file| wanted(&file.relative)) {
        to.join(&file.relative).put(file.location.read().unwrap().unwrap()).unwrap();
    }
}

#[test]
fn format_version_1_opens_and_goes_on() {
    let jobs = jobs();
    let world = World::new(Arc::new(InMemory::new()), &jobs, 0);
    copy(&fixture(), &world.workload.root, &|_| true);
    world.acknowledged.store(3, Ordering::SeqCst);
    assert_eq!(world.run_undisturbed().unwrap(), uninterrupted(&jobs, 0));
}

#[test]
fn subscribers_of_format_version_1_resume() {
    let world = World::new(Arc::new(InMemory::new()), &[], 0);
    copy(&fixture(), &world.workload.root, &|_| true);
    let database =
        world.workload.open(&World::options(FaultyStore::new(world.store.clone(), |_| Fault::None))).unwrap();
    assert_eq!(SUBSCRIBERS.map(|name| acknowledge(&database, name)), [10, 5, 0]);
}

/// Takes the subscriber past all rows of `a`, and counts them.
fn acknowledge(database: &Database, subscriber: &str) -> usize {
    let subscriber = database.subscribe(subscriber, "a").wait().unwrap();
    let Some(delivery) = subscriber.receive().wait().unwrap() else { return 0 };
    let rows = delivery.rows().num_rows();
    delivery.acknowledge().wait().map(|()| rows).unwrap()
}

/// Two rounds are in snapshots, the second with removals, and a third is only in the log.
#[test]
#[ignore = "rewrites the fixture"]
fn make_fixture() {
    let jobs = jobs();
    let World { store, workload, .. } = World::new(Arc::new(InMemory::new()), &jobs, 0);
    let view = FaultyStore::new(store, |_| Fault::None);
    let options = World::options(view.clone());
    let mut database = workload.open(&options).unwrap();
    workload.define(&database).unwrap();
    for (round, subscriber) in SUBSCRIBERS.into_iter().enumerate() {
        database = workload.play(database, &options, round).unwrap();
        acknowledge(&database, subscriber);
        if round < 2 {
            database.execute("SNAPSHOT").wait().unwrap();
        }
    }
    view.crash();

    let newest = crate::storage::Manifests::of(&workload.root.join("db")).newest().unwrap().unwrap();
    let wanted = |path: &str| match path.strip_prefix("db/") {
        Some(path) if path.starts_with("state/") => newest.files().any(|file| file.path == path),
        Some(path) => path.starts_with("log/") || path == format!("manifests/{:010}.json", newest.number),
        None => true,
    };
    let _ = std::fs::remove_dir_all(fixture().local().unwrap());
    copy(&workload.root, &fixture(), &wanted);
}
