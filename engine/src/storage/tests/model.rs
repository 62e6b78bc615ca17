//! Random histories of snapshots, faults and restarts, and what they cost.

use std::collections::BTreeMap;

use object_store::memory::InMemory;
use rand::prelude::*;

use super::*;
use crate::connectors::{Fault, FaultyStore};

type Model = BTreeMap<&'static str, Vec<u64>>;

fn change(model: &mut Model, next_id: &mut u64, random: &mut StdRng) -> Changes {
    let mut changes = Changes::default();
    for (owner, ids) in model {
        if random.random_ratio(1, 60) {
            changes.drop_tables(owner, None);
            ids.clear();
        }
        let added: Vec<_> =
            (*next_id..*next_id + random.random_range(0..30)).filter(|_| random.random_bool(0.9)).collect();
        *next_id += 30;
        changes.add(key(owner), rows(added.clone()));
        ids.extend(added);
        let share = if *owner == "churning" { [0.0, 0.1, 0.5, 1.0][random.random_range(0..4)] } else { 0.01 };
        let mut removed: Vec<_> = ids.extract_if(.., |_| random.random_bool(share)).collect();
        removed.extend(Some(random.random_range(0..*next_id)).filter(|id| !ids.contains(id)));
        changes.remove(key(owner), removed);
    }
    changes
}

#[test]
fn the_newest_snapshot_is_always_a_whole_one_and_acknowledged_commits_survive() {
    for seed in 0..12 {
        let (store, mut random) = (Arc::new(InMemory::new()), StdRng::seed_from_u64(seed));
        // By the number of the last commit.
        let mut models = vec![Model::from([("churning", Vec::new()), ("growing", Vec::new())])];
        let (mut acknowledged, mut snapshotted) = (0, 0);
        for _ in 0..4 {
            let faults: Vec<_> = (0..random.random_range(30..900))
                .map(|_| match (random.random_range(0..60), random.random()) {
                    (0, arrives) => Fault::Lasting { arrives },
                    (1, arrives) => Fault::Passing { arrives },
                    _ => Fault::None,
                })
                .collect();
            let plan = move |request| faults.get(request).copied().unwrap_or(Fault::Crash { arrives: seed % 2 == 0 });
            let view = FaultyStore::new(store.clone(), plan);
            let Ok(storage) = Storage::open(&Location::of_store(view.clone())) else { continue };
            let (Ok(commits), Ok(churning), Ok(growing)) =
                (logged(&storage), live(&storage, "churning"), live(&storage, "growing"))
            else {
                continue;
            };
            let last = storage.last_commit();
            let mut model = Model::from([("churning", churning), ("growing", growing)]);
            assert!(last >= snapshotted && model == models[last as usize], "seed {seed}");
            assert!(commits.iter().copied().eq(last + 1..=last + commits.len() as u64), "seed {seed}");
            assert!(last + commits.len() as u64 >= acknowledged, "seed {seed}");
            models.resize(last as usize + commits.len() + 1, model.clone());

            let mut next_id = storage.next_id();
            while !view.has_crashed() {
                let (number, changes) = (models.len() as u64, change(&mut model, &mut next_id, &mut random));
                models.push(model.clone());
                acknowledged = log(&storage, number).map_or(acknowledged, |()| number);
                snapshotted = storage.snapshot(changes, json!(number), number).map_or(snapshotted, |_| number);
            }
        }
        let root = Location::of_store(store as Arc<dyn object_store::ObjectStore>);
        assert!(verify(&root).unwrap().iter().all(|verdict| verdict.problems.is_empty()), "seed {seed}");
        let storage = Storage::open(&root).unwrap();
        for (owner, ids) in &models[storage.last_commit() as usize] {
            assert_eq!(&live(&storage, owner).unwrap(), ids, "seed {seed}");
        }
        // Once the last few snapshots are empty, nothing that a crash left behind remains.
        for round in 0..6 {
            let mut changes = Changes::default();
            models[0].keys().for_each(|owner| changes.drop_tables(owner, None));
            storage.snapshot(changes, json!([round]), models.len() as u64).unwrap();
        }
        assert!(root.join("state").paths().is_empty() && root.join("log").paths().is_empty(), "seed {seed}");
        assert_eq!(list(&root).unwrap().len(), 5);
    }
}

#[test]
fn the_cost_follows_what_changed() {
    let storage = Storage::open(&Location::of_store(InMemory::new())).unwrap();
    let first = storage.snapshot(adding(1..=50_000), json!(1), 0).unwrap();
    assert_eq!(storage.snapshot(Changes::default(), json!(1), 0).unwrap(), first);
    let (whole, mut written) = (storage.snapshots()[0].bytes, 0);
    for round in 0..80 {
        let mut changes = adding(storage.next_id()..storage.next_id() + 500);
        changes.remove(key("job"), (1 + round..=50_000).step_by(100).collect());
        storage.snapshot(changes, json!(1), 0).unwrap();
        let info = storage.snapshots().pop().unwrap();
        assert!(info.rows == 50_000 && info.files <= 45 && info.bytes < 3 * whole, "{info:?}");
        written += info.written_bytes;
    }
    assert!(written / 80 < whole / 20, "{written} bytes in 80 snapshots of {whole}");
    assert_eq!(live(&storage, "job").unwrap().len(), 50_000);
}

#[test]
fn a_reader_keeps_its_files() {
    let storage = Storage::open(&Location::of_store(InMemory::new())).unwrap();
    storage.snapshot(adding([1]), json!(1), 0).unwrap();
    let reader = storage.read(&key("job")).unwrap();
    for id in 2..10 {
        let mut changes = adding([id]);
        changes.remove(key("job"), vec![id - 1]);
        storage.snapshot(changes, json!(1), 0).unwrap();
    }
    assert_eq!(reader.collect::<Result<Vec<_>>>().unwrap(), [rows([1])]);
}

#[test]
fn commits_from_many_threads_are_all_durable() {
    let folder = tempfile::tempdir().unwrap();
    let root = Location::of_folder(&folder);
    let (storage, last) = (Storage::open(&root).unwrap(), Mutex::new(0));
    let write = || {
        let mut last = last.lock();
        *last += 1;
        let number = *last;
        storage.append(&Commit { number, changes: Vec::new(), note: json!(null) }).unwrap();
        drop(last);
        storage.sync(number).unwrap();
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| (0..25).for_each(|_| write())))));
    drop(storage);
    assert!(Storage::open(&root).unwrap().replay().map(|commit| commit.unwrap().number).eq(1..=100));
}
