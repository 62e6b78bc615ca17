//! Locations behave alike on this machine and in a store.

use std::io::{Read, Write};

use object_store::memory::InMemory;

use super::faulty::{Fault, FaultyStore};
use super::*;

impl Location {
    /// The root of `store`.
    pub fn of_store(store: impl ObjectStore) -> Self {
        let resolver = Resolver::default().with_backoff(Duration::ZERO);
        resolver.register("test://store", Arc::new(store));
        resolver.resolve("test://store/").unwrap()
    }

    pub fn of_folder(folder: impl AsRef<Path>) -> Self {
        Self(Kind::Local(folder.as_ref().into()), None)
    }

    /// A new folder on the server that `.ci/s3` starts.
    pub fn on_s3_server() -> Self {
        let bucket = std::env::var("TAILRACE_TEST_BUCKET").expect("run this test through .ci/s3");
        Resolver::default().resolve(&format!("s3://{bucket}/{:016x}", rand::random::<u64>())).unwrap()
    }

    /// A store whose root is this folder.
    pub fn into_store(self) -> Arc<dyn ObjectStore> {
        let Kind::Remote(remote) = self.0 else { panic!("{self} is not in a store") };
        Arc::new(object_store::prefix::PrefixStore::new(remote.store, remote.key))
    }

    /// The paths below it, in order.
    pub fn paths(&self) -> Vec<String> {
        let mut paths: Vec<_> = self.list().unwrap().into_iter().map(|entry| entry.relative).collect();
        paths.sort();
        paths
    }
}

fn exercise(root: &Location) {
    let (file, other) = (root.join("a/k=x%20y/é.txt"), root.join("b/moved"));
    assert!(file.read().unwrap().is_none() && file.stat().unwrap().is_none() && root.paths().is_empty());
    assert!(file.create("one".into()).unwrap() && !file.create("two".into()).unwrap());
    assert_eq!(file.open().unwrap().read_range(1..3).unwrap(), "ne");
    assert_eq!(root.paths(), ["a/k=x%20y/é.txt"]);
    assert!(root.join("a").stat().unwrap().is_none() && root.list_where(&|name| name != "a").unwrap().is_empty());
    assert!(file.move_to(&other).unwrap() && !file.move_to(&other).unwrap());
    other.put("three".into()).unwrap();
    assert_eq!(other.read().unwrap().unwrap(), "three");
    other.delete().and_then(|()| other.delete()).unwrap();

    let large: Vec<u8> = b"0123456".repeat(1_300_000);
    let mut new = file.new_file().unwrap();
    new.write_all(&large[..10]).unwrap();
    new.rest();
    new.write_all(&large[10..]).unwrap();
    assert!(file.stat().unwrap().is_none());
    new.finish().unwrap();
    let mut read = Vec::new();
    file.open().unwrap().reader(3).read_to_end(&mut read).unwrap();
    assert!(read == large[3..]);
    assert_eq!(root.paths().len(), 1);
}

#[test]
fn local_files() {
    exercise(&Location::of_folder(tempfile::tempdir().unwrap().path()));
}

#[tokio::test]
async fn objects_from_within_a_runtime() {
    exercise(&Location::of_store(InMemory::new()));
}

#[tokio::test]
#[ignore = "needs the server of .ci/s3"]
async fn objects_on_s3() {
    exercise(&Location::on_s3_server());
}

#[test]
fn passing_faults_are_retried_and_a_lost_answer_is_no_conflict() {
    let flaky = |request| if request < 3 { Fault::Passing { arrives: true } } else { Fault::None };
    assert!(
        Location::of_store(FaultyStore::new(Arc::new(InMemory::new()), flaky)).join("f").create("x".into()).unwrap()
    );

    let down = FaultyStore::new(Arc::new(InMemory::new()), |_| Fault::Passing { arrives: false });
    let error = Location::of_store(down.clone()).join("f").read().unwrap_err();
    assert!(error.message().starts_with("cannot read test://store/f"), "{error}");
    assert_eq!(down.requests(), 6);
}

#[test]
fn bad_paths_are_refused_without_their_secrets() {
    for path in ["", "s3://", "s3://key:secret@bucket/x", "ftp://host/x"] {
        assert!(!Resolver::default().resolve(path).unwrap_err().to_string().contains("secret"));
    }
}
