//! Damaged files give an error that names them, and never a start from less.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;

/// Two snapshots, and then commits 1 and 2 in one segment and 3 and 4 in another.
fn database() -> (TempDir, Location) {
    let folder = tempfile::tempdir().unwrap();
    let root = Location::of_folder(&folder);
    let storage = Storage::open(&root).unwrap();
    storage.snapshot(adding(1..10), json!(1), 0).unwrap();
    let mut changes = adding(10..20);
    changes.remove(key("job"), vec![2, 4]);
    storage.snapshot(changes, json!(2), 0).unwrap();
    (1..=2).try_for_each(|number| log(&storage, number)).unwrap();
    drop(storage);
    let storage = Storage::open(&root).unwrap();
    (3..=4).try_for_each(|number| log(&storage, number)).unwrap();
    (folder, root)
}

fn recover(root: &Location) -> Result<(Vec<u64>, Vec<u64>)> {
    let storage = Storage::open(root)?;
    Ok((live(&storage, "job")?, logged(&storage)?))
}

fn path(root: &Location, relative: &str) -> PathBuf {
    root.join(relative).local().unwrap().into()
}

#[test]
fn every_needed_file_is_missed_if_altered_cut_or_deleted() {
    let (_folder, root) = database();
    let sound = recover(&root).unwrap();
    let needed = |path: &String| path.starts_with("state/") || path.starts_with("log/") || path.ends_with("2.json");
    for relative in root.paths().into_iter().filter(needed) {
        let (file, name) = (path(&root, &relative), root.join(&relative).name().to_string());
        let bytes = fs::read(&file).unwrap();
        let flipped =
            |at: usize| Some(bytes.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect());
        let mut damages: Vec<Option<Vec<u8>>> = [1, 10, bytes.len() / 2, bytes.len() - 2].map(flipped).into();
        if !relative.ends_with("2.log") {
            damages.extend([None, Some(Vec::new()), Some(bytes[..bytes.len() / 2].to_vec())]);
        }
        for damage in damages {
            damage.map_or_else(|| fs::remove_file(&file), |damaged| fs::write(&file, damaged)).unwrap();
            let error = recover(&root).expect_err(&relative);
            assert!(matches!(error, Error::Storage(_)) && error.message().contains(&name), "{relative}: {error}");
            assert!(verify(&root).unwrap().pop().unwrap().problems[0].contains(&name));
        }
        fs::write(&file, bytes).unwrap();
    }
    assert_eq!(recover(&root).unwrap(), sound);
}

#[test]
fn a_torn_tail_costs_only_the_commit_that_was_not_acknowledged() {
    for (cut, zeros) in [(1, 0), (200, 0), (200, 200), (1, 4096)] {
        let (_folder, root) = database();
        let file = fs::File::options().write(true).open(path(&root, "log/0000000002.log")).unwrap();
        let size = file.metadata().unwrap().len() - cut;
        file.set_len(size).and_then(|()| file.set_len(size + zeros)).unwrap();
        assert_eq!(recover(&root).unwrap().1, [1, 2, 3]);
        log(&Storage::open(&root).unwrap(), 4).unwrap();
        assert_eq!(recover(&root).unwrap().1, [1, 2, 3, 4]);
    }
}

#[test]
fn state_without_manifests_and_a_newer_format_are_refused() {
    let (_folder, root) = database();
    fs::write(path(&root, "manifests/0000000003.json"), r#"{"format":2}"#).unwrap();
    for error in [recover(&root).unwrap_err(), list(&root).unwrap_err(), restore(&root, 1).unwrap_err()] {
        assert!(error.message().contains("format version 2, which is newer"), "{error}");
    }
    fs::remove_dir_all(path(&root, "manifests")).unwrap();
    assert!(recover(&root).unwrap_err().message().contains("manifests are missing"));
}

#[test]
fn restore_goes_back_past_damage() {
    let (_folder, root) = database();
    fs::write(path(&root, "manifests/0000000002.json"), "{").unwrap();
    assert_eq!(restore(&root, 7).unwrap_err().hint(), Some("it keeps these: 1"));
    assert_eq!(restore(&root, 1).unwrap(), 3);
    assert_eq!(recover(&root).unwrap(), ((1..10).collect(), vec![]));
    log(&Storage::open(&root).unwrap(), 1).unwrap();
    assert_eq!(recover(&root).unwrap().1, [1]);
}

#[test]
fn a_snapshot_that_cannot_be_written_goes_into_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let root = Location::of_folder(&folder);
    let storage = Storage::open(&root).unwrap();
    fs::write(path(&root, "state"), "in the way").unwrap();
    assert!(matches!(storage.snapshot(adding(1..4), json!(1), 0), Err(Error::Io(_))));
    fs::remove_file(path(&root, "state")).unwrap();
    let mut changes = adding([4]);
    changes.remove(key("job"), vec![2]);
    assert_eq!(storage.snapshot(changes, json!(2), 0).unwrap(), 1);
    assert_eq!(live(&storage, "job").unwrap(), [1, 3, 4]);
}
