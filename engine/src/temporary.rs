//! Locks in the temporary folder, which show that a process lives, and the sweeping up after one that was killed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

const PREFIX: &str = "tailrace-";
const SUFFIX: &str = ".lock";
/// A younger lock may be about to be taken, or to tell a successor that its holder has died.
const LEAST_AGE: Duration = Duration::from_secs(60);

/// The lock called `name`. A folder of the same name, less the suffix, belongs to it.
pub fn lock_path(name: u64) -> PathBuf {
    std::env::temp_dir().join(format!("{PREFIX}{name:016x}{SUFFIX}"))
}

/// Makes a lock, and holds it until the file is closed. The first call also deletes those that nobody holds.
pub fn hold(name: u64) -> io::Result<File> {
    static SWEPT: Once = Once::new();
    SWEPT.call_once(|| sweep(&std::env::temp_dir()));
    let file = File::create_new(lock_path(name))?;
    file.lock().map(|()| file)
}

/// Whether the lock is there, and its holder is not.
pub fn is_abandoned(lock: &Path) -> bool {
    File::open(lock).is_ok_and(|file| file.try_lock().is_ok())
}

/// Deletes a lock and its folder. What will not go is left for a later sweep.
pub fn remove(lock: &Path) {
    let folder = lock.with_extension("");
    if fs::remove_dir_all(&folder).is_ok() || !folder.exists() {
        let _ = fs::remove_file(lock);
    }
}

fn sweep(folder: &Path) {
    let is_lock = |name: &str| {
        let digits = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(SUFFIX));
        digits.is_some_and(|digits| digits.len() == 16 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
    };
    let is_old = |file: fs::Metadata| {
        file.is_file() && file.modified().is_ok_and(|made| made.elapsed().is_ok_and(|age| age > LEAST_AGE))
    };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_name().to_str().is_some_and(is_lock) && entry.metadata().is_ok_and(is_old) && is_abandoned(&path)
        {
            remove(&path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_sweep_takes_only_old_locks_that_nobody_holds_and_their_folders() {
        let folder = tempfile::tempdir().unwrap();
        let make = |name: &str, age: Duration| {
            fs::create_dir_all(folder.path().join(format!("{PREFIX}{name}/rows"))).unwrap();
            let file = File::create_new(folder.path().join(format!("{PREFIX}{name}{SUFFIX}"))).unwrap();
            file.set_modified(SystemTime::now() - age).unwrap();
            file
        };
        let [abandoned, held, young] = ["a", "b", "c"].map(|digit| digit.repeat(16));
        let holder = make(&held, 2 * LEAST_AGE);
        holder.lock().unwrap();
        drop([make(&abandoned, 2 * LEAST_AGE), make(&young, Duration::ZERO), make("notes", 2 * LEAST_AGE)]);
        sweep(folder.path());
        let left = |name: &str| ["", SUFFIX].map(|end| folder.path().join(format!("{PREFIX}{name}{end}")).exists());
        assert_eq!([&*abandoned, &held, &young, "notes"].map(left), [[false; 2], [true; 2], [true; 2], [true; 2]]);
    }
}
