//! Lists, verifies and restores the snapshots of a database without running it.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::lock::Lock;
use super::log::{self, Replay};
use super::manifest::Manifests;
use super::{damaged, snapshots};
use crate::connectors::Location;
use crate::error::{Error, Result};

/// Describes a snapshot.
#[derive(Debug, Clone)]
pub struct SnapshotInfo {
    pub number: u64,
    pub taken: DateTime<Utc>,
    pub files: usize,
    /// The live rows of all its tables.
    pub rows: u64,
    /// The size of all its files.
    pub bytes: u64,
    /// The size of the files that it added.
    pub written_bytes: u64,
}

/// What [`verify`] found.
#[derive(Debug, Clone)]
pub struct Verdict {
    pub snapshot: u64,
    /// None if it is sound.
    pub problems: Vec<String>,
}

fn latest(root: &Location) -> Result<u64> {
    let none = || Error::storage(format!("there is no database in {root}: it has no manifest"));
    let latest = Manifests::of(root).latest()?.ok_or_else(none)?;
    Manifests::of(root).refuse_newer_format(latest).map(|()| latest)
}

/// Tells damage, which is a finding, from a failure to look.
fn finding<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error @ Error::Storage(_)) => Ok(Err(error.message().into())),
        other => other.map(Ok),
    }
}

/// The snapshots of a database, which may be in use.
pub fn list(root: &Location) -> Result<Vec<SnapshotInfo>> {
    latest(root)?;
    let (manifests, mut infos) = (Manifests::of(root), Vec::new());
    for number in manifests.numbers()?.into_iter().filter(|&number| number > 0) {
        match finding(manifests.read(number))? {
            Ok(manifest) => infos.extend(manifest.map(|manifest| manifest.info())),
            Err(problem) => tracing::warn!("{problem}"),
        }
    }
    Ok(infos)
}

/// Checks every file of every snapshot, and the log, which counts as part of the newest.
pub fn verify(root: &Location) -> Result<Vec<Verdict>> {
    let (manifests, newest) = (Manifests::of(root), latest(root)?);
    let (mut checked, mut verdicts) = (HashMap::new(), Vec::new());
    for number in manifests.numbers()?.into_iter().filter(|number| (1..newest).contains(number)).chain([newest]) {
        let missing = || damaged(&manifests.location(number), "it is missing");
        let manifest = finding(manifests.read(number).and_then(|manifest| manifest.ok_or_else(missing)))?;
        let mut problems: Vec<_> = manifest.as_ref().err().cloned().into_iter().collect();
        for file in manifest.iter().flat_map(|manifest| manifest.files()) {
            if !checked.contains_key(&file.path) {
                checked.insert(file.path.clone(), finding(file.fetch(root))?.err());
            }
            problems.extend(checked[&file.path].clone());
        }
        if let Some(manifest) = manifest.ok().filter(|_| number == newest) {
            let read = Replay::new(root, &manifest, log::segments(root)?).try_for_each(|commit| commit.map(drop));
            // A running database trims its log with each snapshot.
            if read.is_err() && manifests.latest()? == Some(newest) {
                problems.extend(finding(read)?.err());
            }
        }
        let was_collected =
            || Ok::<_, Error>(manifests.location(number).stat()?.is_none() && manifests.latest()? > Some(number));
        if problems.is_empty() || !was_collected()? {
            verdicts.push(Verdict { snapshot: number, problems });
        }
    }
    Ok(verdicts)
}

/// Takes the database back to a snapshot, and returns the number of the new one that repeats it.
pub fn restore(root: &Location, number: u64) -> Result<u64> {
    latest(root)?;
    let (lock, manifests) = (Lock::acquire(root)?, Manifests::of(root));
    let Some(mut manifest) = manifests.read(number)? else {
        let kept: Vec<_> = list(root)?.iter().map(|info| info.number.to_string()).collect();
        let error = Error::storage(format!("{root} has no snapshot {number}"));
        return Err(error.with_hint(format!("it keeps these: {}", kept.join(", "))));
    };
    manifest.files().try_for_each(|file| file.fetch(root).map(drop))?;
    // One further, for a paused predecessor may yet write the next segment.
    let last_segment = log::segments(root)?.into_keys().next_back().unwrap_or(0);
    let newest_start = finding(manifests.newest())?.ok().flatten().map_or(0, |newest| newest.log_start);
    manifest.log_start = (last_segment + 1).max(newest_start).max(manifest.log_start) + 1;
    manifest.written_bytes = 0;
    loop {
        manifest.number = latest(root)? + 1;
        if snapshots::create(root, &lock, &mut manifest)? {
            return Ok(manifest.number);
        }
    }
}
