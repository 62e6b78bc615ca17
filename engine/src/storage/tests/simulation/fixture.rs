//! A database that an earlier build wrote in format version 1 must go on as if that build had never stopped.

use super::*;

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
    let world = World::new(Arc::new(InMemory::new()), JOBS, 0);
    copy(&fixture(), &world.workload.root, &|_| true);
    world.acknowledged.store(3, Ordering::SeqCst);
    assert_eq!(world.run_undisturbed().unwrap(), uninterrupted(JOBS, 0));
}

/// Two rounds are in snapshots, the second with removals, and a third is only in the log.
#[test]
#[ignore = "rewrites the fixture"]
fn make_fixture() {
    let World { store, workload, .. } = World::new(Arc::new(InMemory::new()), JOBS, 0);
    let view = FaultyStore::new(store, |_| Fault::None);
    let options = World::options(view.clone());
    let mut database = workload.open(&options).unwrap();
    workload.define(&database).unwrap();
    for round in 0..3 {
        database = workload.play(database, &options, round).unwrap();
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
