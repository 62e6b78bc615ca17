//! Commits snapshots, and deletes the files that none of the last few needs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use chrono::Utc;
use roaring::RoaringTreemap as Ids;
use serde_json::Value;

use super::lock::Lock;
use super::log::Log;
use super::manifest::{Manifest, Manifests, Table};
use super::table::TableWriter;
use super::{Changes, SnapshotInfo};
use crate::connectors::Location;
use crate::error::{Error, Result};

const KEPT_SNAPSHOTS: usize = 5;

pub struct Snapshots {
    root: Location,
    lock: Arc<Lock>,
    /// Oldest first. One that a reader holds is kept beyond its time.
    kept: Vec<Arc<Manifest>>,
    /// The changes that no snapshot has yet.
    pub pending: Changes,
    ids: HashMap<String, Arc<Ids>>,
    /// To be deleted after the next commit: manifests first, so that none is left without its files.
    stale_manifests: Vec<u64>,
    stale_files: Vec<Location>,
}

/// Writes `manifest` under its number, and says whether that was free. This is the commit.
pub fn create(root: &Location, lock: &Lock, manifest: &mut Manifest) -> Result<bool> {
    (manifest.taken, manifest.writer) = (Utc::now(), format!("{:016x}", lock.holder));
    let manifests = Manifests::of(root);
    let created = manifests.create(manifest)?;
    // The number is free again once a successor has collected its own snapshot of that number.
    lock.check()?;
    if created && let Err(error) = manifests.note_latest(manifest.number) {
        tracing::warn!("{error}");
    }
    Ok(created)
}

impl Snapshots {
    /// Takes stock of the files. Those that a crash left behind go with the next collection.
    pub fn open(root: &Location, lock: Arc<Lock>, newest: Arc<Manifest>) -> Result<Self> {
        let (manifests, mut kept, mut stale_manifests) = (Manifests::of(root), Vec::new(), Vec::new());
        for number in manifests.numbers()?.into_iter().filter(|&number| number < newest.number) {
            match manifests.read(number) {
                Ok(manifest) => kept.extend(manifest.map(Arc::new)),
                Err(Error::Storage(_)) => stale_manifests.push(number),
                Err(error) => return Err(error),
            }
        }
        let found = root.join("state").list()?.into_iter();
        let mut found: BTreeMap<_, _> = found.map(|entry| (format!("state/{}", entry.relative), entry)).collect();
        newest.files().try_for_each(|file| file.check_size(root, found.get(&file.path).map(|entry| entry.size)))?;
        kept.push(newest);
        kept.iter().flat_map(|manifest| manifest.files()).for_each(|file| drop(found.remove(&file.path)));

        let is_unfinished = |name: &str| name.starts_with('.') && name.ends_with(".tmp");
        let is_ours =
            |name: &str| name.ends_with(".rows.parquet") || name.ends_with(".removed.parquet") || is_unfinished(name);
        let mut left: Vec<_> = found.into_values().filter(|entry| is_ours(entry.location.name())).collect();
        if root.local().is_some() {
            left.extend(root.join("manifests").list_where(&is_unfinished)?);
            left.extend(root.join("log").list_where(&is_unfinished)?);
        }
        // Were there a successor, these could be its files.
        lock.check()?;
        let stale_files = left.into_iter().map(|entry| entry.location).collect();
        Ok(Self {
            root: root.clone(),
            lock,
            kept,
            pending: Changes::default(),
            ids: HashMap::new(),
            stale_manifests,
            stale_files,
        })
    }

    /// Commits the pending changes on top of `newest`. `None` if nothing would differ.
    pub fn commit(
        &mut self,
        newest: &Manifest,
        database: Value,
        last_commit: u64,
        log: &Log,
    ) -> Result<Option<Arc<Manifest>>> {
        let mut writer = TableWriter {
            root: &self.root,
            prefix: format!("{:010}-{:08x}", newest.number + 1, rand::random::<u32>()),
            ids: &mut self.ids,
            begun: Vec::new(),
            written_bytes: 0,
            next_id: newest.next_id,
        };
        let tables = apply(&mut writer, newest, &self.pending);
        let TableWriter { begun, written_bytes, next_id, .. } = writer;
        let begun = begun.iter().map(|path| self.root.join(path));
        let tables = match tables {
            Ok(tables) => tables,
            // On a full disk the room is needed at once. A store that is down is not asked again.
            Err(error) if self.root.local().is_some() => {
                return Err(error).inspect_err(|_| begun.for_each(|file| drop(file.delete())));
            }
            Err(error) => return Err(error).inspect_err(|_| self.stale_files.extend(begun)),
        };
        let is_same = tables == newest.tables && database == newest.database && last_commit == newest.last_commit;
        // A manifest whose writing seemed to fail may be there, and must then be superseded.
        if is_same && !self.stale_manifests.iter().any(|&number| number > newest.number) {
            self.pending = Changes::default();
            return Ok(None);
        }

        let mut manifest = Manifest {
            number: newest.number + 1,
            taken: newest.taken,
            database_id: newest.database_id.clone(),
            writer: String::new(),
            last_commit,
            log_start: log.cut(last_commit),
            next_id,
            written_bytes,
            tables,
            database,
        };
        loop {
            let created = create(&self.root, &self.lock, &mut manifest);
            if matches!(created, Ok(true)) {
                break;
            }
            self.stale_manifests.push(manifest.number);
            created.inspect_err(|_| self.stale_files.extend(begun.clone()))?;
            manifest.number += 1;
        }
        self.pending = Changes::default();
        self.stale_manifests.retain(|&number| number != manifest.number);
        self.stale_files.extend(log.trim(&manifest));
        let paths: HashSet<_> = manifest.files().map(|file| &file.path).collect();
        self.ids.retain(|path, _| paths.contains(path));
        self.kept.push(Arc::new(manifest));
        Ok(self.kept.last().cloned())
    }

    /// Snapshot 0 only marks a new database.
    pub fn infos(&self) -> Vec<SnapshotInfo> {
        self.kept.iter().filter(|manifest| manifest.number > 0).map(|manifest| manifest.info()).collect()
    }

    /// Deletes what is no longer needed. What cannot be deleted now is tried again the next time.
    pub fn collect(&mut self) -> Result<()> {
        let old = ..self.kept.len().saturating_sub(KEPT_SNAPSHOTS);
        let expired: Vec<_> = self.kept.extract_if(old, |manifest| Arc::strong_count(manifest) == 1).collect();
        let mut seen: HashSet<_> =
            self.kept.iter().flat_map(|manifest| manifest.files()).map(|file| &file.path).collect();
        for manifest in &expired {
            self.stale_manifests.push(manifest.number);
            let unneeded = manifest.files().filter(|file| seen.insert(&file.path));
            self.stale_files.extend(unneeded.map(|file| self.root.join(&file.path)));
        }
        while let Some(&number) = self.stale_manifests.last() {
            Manifests::of(&self.root).location(number).delete()?;
            self.stale_manifests.pop();
        }
        while let Some(file) = self.stale_files.last() {
            file.delete()?;
            // A table's folder, its operator's and its owner's.
            if let Some(path) = file.local().filter(|_| file.name().ends_with(".parquet")) {
                let _ = path.ancestors().skip(1).take(3).try_for_each(std::fs::remove_dir);
            }
            self.stale_files.pop();
        }
        Ok(())
    }
}

fn apply(writer: &mut TableWriter<'_>, newest: &Manifest, changes: &Changes) -> Result<Vec<Table>> {
    let carried = newest.tables.iter().filter(|table| !changes.dropped.iter().any(|scope| scope.holds(&table.key)));
    let mut tables: BTreeMap<_, _> = carried.map(|table| (&table.key, table.clone())).collect();
    for (key, changes) in &changes.tables {
        let empty = || Table { key: key.clone(), files: Vec::new(), removed: Vec::new() };
        writer.apply(tables.entry(key).or_insert_with(empty), changes)?;
    }
    Ok(tables.into_values().filter(|table| !table.files.is_empty()).collect())
}
