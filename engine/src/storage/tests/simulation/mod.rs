//! Whole databases under crashes and faults: every run must end with the output of one that was not interrupted.

mod fixture;
mod workload;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use object_store::ObjectStore;
use object_store::memory::InMemory;
use parking_lot::Mutex;
use rand::prelude::*;

use self::workload::{JOBS, Job, Output, ROUNDS, Workload};
use crate::Options;
use crate::connectors::{Fault, FaultyStore, Location};
use crate::error::Result;

const URL: &str = "test://store";

/// A store, and how many rounds its client has been told are durable.
struct World<'a> {
    store: Arc<dyn ObjectStore>,
    workload: Workload<'a>,
    acknowledged: Arc<AtomicUsize>,
}

impl<'a> World<'a> {
    fn new(store: Arc<dyn ObjectStore>, jobs: &'a [Job], seed: u64) -> Self {
        let workload = Workload { jobs, seed, url: URL.into(), root: Location::of_store(store.clone()) };
        Self { store, workload, acknowledged: Arc::default() }
    }

    fn options(view: FaultyStore) -> Options {
        Options::new().object_store(URL, Arc::new(view)).retry_backoff(Duration::ZERO).threads(1)
    }

    /// One process's life. It takes snapshots after the rounds in the mask, and goes on when one fails.
    fn run(&self, options: Options, snapshots: u32) -> Result<Output> {
        let workload = &self.workload;
        let mut database = workload.open(&options)?;
        workload.define(&database)?;
        let done = workload.rounds_done(&database)?;
        assert!(done >= self.acknowledged.load(Ordering::SeqCst), "an acknowledged write was lost");
        for round in done..ROUNDS {
            database = workload.play(database, &options, round)?;
            self.acknowledged.store(round + 1, Ordering::SeqCst);
            if snapshots >> round & 1 == 1 {
                let _ = database.execute("SNAPSHOT").wait();
            }
        }
        workload.finish(&database)
    }

    fn run_undisturbed(&self) -> Result<Output> {
        self.run(Self::options(FaultyStore::new(self.store.clone(), |_| Fault::None)), 0)
    }

    fn published(&self) -> Vec<String> {
        self.workload.root.join("out").paths().into_iter().filter(|path| path.ends_with(".json")).collect()
    }
}

fn uninterrupted(jobs: &[Job], seed: u64) -> Output {
    let output = World::new(Arc::new(InMemory::new()), jobs, seed)
        .run_undisturbed()
        .unwrap_or_else(|error| panic!("{}: {error}", jobs[0].0));
    assert!(jobs.iter().all(|job| output.keys().any(|(name, _)| *name == job.0)), "{} has no rows", jobs[0].0);
    output
}

fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let serve = || {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::SeqCst))
            .take_while(|&index| index < count)
            .for_each(&work)
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(serve))));
}

/// A crash at a request leaves the store as it was just before or just after it. So one run, with a copy of the store
/// taken at every request, gives all that a crash could leave.
#[test]
fn a_crash_at_every_request_of_every_operator() {
    in_parallel(JOBS.len(), |index| {
        let (jobs, store) = (&JOBS[index..=index], Arc::new(InMemory::new()));
        let (world, images) = (World::new(store.clone(), jobs, 0), Arc::new(Mutex::new(Vec::new())));
        let (taken, acknowledged) = (images.clone(), world.acknowledged.clone());
        let copy = move |_| {
            taken.lock().push((store.fork(), acknowledged.load(Ordering::SeqCst)));
            Fault::None
        };
        let expected = uninterrupted(jobs, 0);
        assert_eq!(world.run(World::options(FaultyStore::new(world.store.clone(), copy)), 0b1010).unwrap(), expected);

        let mut previous = None;
        for (request, (image, acknowledged)) in std::mem::take(&mut *images.lock()).into_iter().enumerate() {
            let world = World::new(Arc::new(image), jobs, 0);
            world.acknowledged.store(acknowledged, Ordering::SeqCst);
            // The lease of the process that crashed has lapsed.
            world
                .workload
                .root
                .join("db/leases")
                .list()
                .unwrap()
                .iter()
                .for_each(|lease| lease.location.delete().unwrap());
            let files = world.workload.root.list().unwrap().into_iter().map(|file| (file.relative, file.tag));
            let contents = Some(files.collect::<Vec<_>>());
            if std::mem::replace(&mut previous, contents) != previous {
                let place = format!("{} after a crash at request {request}", jobs[0].0);
                assert_eq!(
                    world.run_undisturbed().unwrap_or_else(|error| panic!("{place}: {error}")),
                    expected,
                    "{place}"
                );
            }
        }
    });
}

/// Runs processes that meet faults and are killed, at any thread count and step size, until one gets to the end.
fn survive(world: &World<'_>, random: &mut StdRng) -> Output {
    for life in 0.. {
        let mut fault = |_| match (random.random_range(0..100), random.random()) {
            (0, arrives) => Fault::Lasting { arrives },
            (1..5, arrives) => Fault::Passing { arrives },
            _ => Fault::None,
        };
        let mut faults: Vec<_> = (0..120).map(&mut fault).collect();
        faults.truncate(random.random_range(0..120));
        let crash = Fault::Crash { arrives: random.random() };
        let plan = move |request| if life < 3 { faults.get(request).copied().unwrap_or(crash) } else { Fault::None };
        let view = FaultyStore::new(world.store.clone(), plan);
        let options =
            World::options(view.clone()).threads(random.random_range(1..4)).step_rows(random.random_range(1..8));
        let published = world.published();
        let outcome = world.run(options, random.random());
        view.crash();
        assert!(published.iter().all(|path| world.published().contains(path)), "a published file vanished");
        match outcome {
            Ok(output) => return output,
            Err(error) => {
                assert!(life < 3 && error.message().contains("injected"), "seed {}: {error}", world.workload.seed)
            }
        }
    }
    unreachable!("the fourth process meets no faults")
}

fn try_seed(store: Arc<dyn ObjectStore>, seed: usize) {
    let jobs = &JOBS[seed % JOBS.len()..][..1];
    let output = survive(&World::new(store, jobs, seed as u64), &mut StdRng::seed_from_u64(seed as u64));
    assert_eq!(output, uninterrupted(jobs, seed as u64), "seed {seed}");
}

#[test]
fn seeded_crashes_and_faults() {
    let seeds = std::env::var("TAILRACE_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    in_parallel(seeds, |seed| try_seed(Arc::new(InMemory::new()), seed));
}

#[test]
#[ignore = "needs the server of .ci/s3"]
fn seeded_crashes_and_faults_on_s3() {
    in_parallel(2 * JOBS.len(), |seed| try_seed(Location::on_s3_server().into_store(), seed));
}
