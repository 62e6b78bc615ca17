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

#[cfg(unix)]
#[test]
fn a_sandbox_follows_links_and_asks_again_at_each_use() {
    use std::os::unix::fs::symlink;

    let folder = tempfile::tempdir().unwrap();
    let at = |path: &str| format!("{}/{path}", folder.path().display());
    for name in ["in/a", "in/db/a", "in2/a", "out/a", "secret/a"] {
        Resolver::default().resolve(&at(name)).unwrap().put("x".into()).unwrap();
    }
    for (link, target) in [("in/near", "in/a"), ("in/far", "secret"), ("out/dangling", "secret/new")] {
        symlink(at(target), at(link)).unwrap();
    }
    let roots = |path| vec![Sandbox::root(&at(path)).unwrap()];
    let sandbox = Sandbox {
        read_paths: roots("in"),
        write_paths: roots("out"),
        private_paths: roots("in/db"),
        ..Default::default()
    };
    let resolver = Resolver::default().confined(Arc::new(sandbox));
    let is_denied = |error| matches!(error, Some(crate::Error::Denied(_)));
    for path in ["in/a", "in/near", "in/./a", "in/../out/a", "out/a"] {
        assert_eq!(resolver.resolve(&at(path)).unwrap().open().unwrap().size(), 1, "{path}");
    }
    for path in ["", "in2/a", "in/db/a", "in/far/a", "in/../secret/a", "in/no/../../secret/a", "secret/../in/a"] {
        assert!(is_denied(resolver.resolve(&at(path)).err()), "{path}");
    }
    for path in ["in/a", "out/dangling", "out/dangling/", "out/dangling/a"] {
        assert!(is_denied(resolver.for_writing().resolve(&at(path)).err()), "{path}");
    }
    assert!(is_denied(resolver.resolve(&at("in")).unwrap().list_where(&|name| name != "db").err()));

    let later = resolver.for_writing().resolve(&at("out/later")).unwrap().join("a");
    let listed = resolver.resolve(&at("in/a")).unwrap().stat().unwrap().unwrap();
    symlink(at("secret"), at("out/later")).unwrap();
    std::fs::remove_file(at("in/a")).and_then(|()| symlink(at("secret/a"), at("in/a"))).unwrap();
    let errors = [later.read().err(), later.delete().err(), later.new_file().err(), listed.open().err()];
    assert!(errors.into_iter().all(is_denied));
}

#[test]
fn a_sandbox_allows_only_its_prefixes_hosts_and_secrets() {
    let resolver = Resolver::default().with_store("test://bucket", Arc::new(object_store::memory::InMemory::new()));
    let resolver = resolver.confined(Arc::new(Sandbox {
        read_paths: vec![Sandbox::root("test://bucket/in").unwrap()],
        hosts: vec![("db".into(), Some(1)), ("::1".into(), None)],
        secrets: [("KEY".into(), "value".into())].into(),
        ..Default::default()
    }));
    let paths = ["bucket/in/a", "bucket/in2/a", "bucket/in/../a", "bucket", "other/in/a"];
    assert_eq!(
        paths.map(|path| resolver.resolve(&format!("test://{path}")).is_ok()),
        [true, false, false, false, false]
    );
    let hosts = [("DB", 1), ("[::1]", 9), ("db", 2), ("db2", 1)];
    assert_eq!(hosts.map(|(host, port)| resolver.check_host(host, port).is_ok()), [true, true, false, false]);
    assert_eq!(resolver.expand("a${KEY}${").unwrap(), "avalue${");
    assert!(matches!(resolver.expand("${PATH}"), Err(crate::Error::Denied(_))));
}
