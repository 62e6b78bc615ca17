//! One table from snapshot to snapshot: new files for what changed, and compaction that goes by ids alone.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use roaring::RoaringTreemap as Ids;

use super::changes::TableChanges;
use super::file::{FileWriter, insert_all, without};
use super::manifest::{StateFile, Table};
use super::{Batches, TableKey};
use crate::connectors::Location;
use crate::delta::BATCH_ROWS;
use crate::error::Result;

/// A file is ended at about this size, so that little is rewritten at a time.
const FILE_BYTES: u64 = 32 << 20;
/// This many small files are merged.
const MERGED_FILES: usize = 16;

/// The batches of each of `parts` in turn, each opened when its turn comes.
fn in_turn<'a, T>(
    parts: impl IntoIterator<Item = T, IntoIter: 'a>,
    open: impl Fn(T) -> Result<Batches> + 'a,
) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
    parts.into_iter().flat_map(move |part| open(part).unwrap_or_else(|error| Box::new(std::iter::once(Err(error)))))
}

impl Table {
    /// The live rows, in order.
    pub fn read(&self, root: &Location) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let mut dead = Ids::new();
        for file in &self.removed {
            dead |= file.read_ids(root)?;
        }
        let root = root.clone();
        let rows = in_turn(self.files.clone(), move |file| file.read(&root));
        let live = rows.map(move |batch| without(batch?, &dead));
        Ok(live.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)))
    }
}

/// The runs of neighbouring files that are worth rewriting, each into one.
fn runs_to_rewrite(files: &[StateFile]) -> Vec<Range<usize>> {
    let is_small =
        |file: &&StateFile| file.bytes as f64 * (file.live_rows() as f64 / file.rows as f64) < (FILE_BYTES / 4) as f64;
    let mostly_dead = |files: &[StateFile]| {
        files.iter().map(|file| file.dead_rows).sum::<u64>() > files.iter().map(StateFile::live_rows).sum()
    };
    let (mut runs, mut start, wasteful) = (Vec::new(), 0, mostly_dead(files));
    while start < files.len() {
        // A row moves only into a file four times the size of its own, so it is seldom rewritten.
        let (mut rows, mut largest, mut length) = (0, 0, 0);
        for (count, file) in (1..).zip(files[start..].iter().take_while(is_small)) {
            (rows, largest) = (rows + file.live_rows(), largest.max(file.live_rows()));
            if count >= MERGED_FILES && rows >= 4 * largest {
                length = count;
            }
        }
        if length == 0 && wasteful {
            length = files[start..].chunks(1).take_while(|file| mostly_dead(file)).count();
        }
        runs.extend((length > 0).then_some(start..start + length));
        start += length.max(1);
    }
    runs
}

/// A name as part of a path. The manifest has the true one.
pub fn folder_name(name: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    format!("{:_<1}", name.chars().take(64).map(safe).collect::<String>())
}

/// Writes the state files of one snapshot.
pub struct TableWriter<'a> {
    pub root: &'a Location,
    /// Begins the name of each file, and is that of no other attempt at a snapshot.
    pub prefix: String,
    /// The ids in files, by path, as far as they have been needed.
    pub ids: &'a mut HashMap<String, Arc<Ids>>,
    /// The paths of the files begun so far.
    pub begun: Vec<String>,
    pub written_bytes: u64,
    pub next_id: u64,
}

impl TableWriter<'_> {
    pub fn apply(&mut self, table: &mut Table, changes: &TableChanges) -> Result<()> {
        let mut removed = Ids::new();
        changes.removed.iter().for_each(|ids| insert_all(&mut removed, ids));
        self.next_id = self.next_id.max(removed.max().map_or(0, |id| id.saturating_add(1)));

        let mut dead = self.union(&table.removed)?;
        let fresh = &removed - &dead;
        for file in table.files.iter_mut().filter(|file| fresh.range_cardinality(file.id_range()) > 0) {
            file.dead_rows += fresh.intersection_len(&*self.ids_in(file)?);
        }
        table.files.retain(|file| file.live_rows() > 0);
        dead |= &fresh;

        let root = self.root;
        for run in runs_to_rewrite(&table.files).into_iter().rev() {
            let rows = in_turn(&table.files[run.clone()], |file| file.read(root));
            let merged = self.write(&table.key, "rows", rows.map(|batch| without(batch?, &dead)))?;
            table.files.splice(run, merged);
        }
        let added = in_turn(&changes.added, |open| open());
        table.files.extend(self.write(&table.key, "rows", added.map(|batch| without(batch?, &removed)))?);
        self.record_dead(table, fresh, dead)
    }

    /// Brings the files of removed ids up to date with `fresh`, the latest of all the `dead`.
    fn record_dead(&mut self, table: &mut Table, fresh: Ids, dead: Ids) -> Result<()> {
        let with_dead: Vec<_> = table.files.iter().filter(|file| file.dead_rows > 0).cloned().collect();
        table.removed.retain(|ids| with_dead.iter().any(|file| ids.min_id <= file.max_id && file.min_id <= ids.max_id));
        let needed: u64 = with_dead.iter().map(|file| file.dead_rows).sum();
        let mut unrecorded = fresh;
        if table.removed.len() >= MERGED_FILES || table.removed.iter().map(|ids| ids.rows).sum::<u64>() > 2 * needed {
            table.removed.clear();
            unrecorded = dead;
        }
        let touched: Vec<_> =
            with_dead.into_iter().filter(|file| unrecorded.range_cardinality(file.id_range()) > 0).collect();
        let mut ids = (unrecorded & self.union(&touched)?).into_iter();
        let batches = std::iter::from_fn(|| {
            let ids: Vec<u64> = ids.by_ref().take(BATCH_ROWS).collect();
            (!ids.is_empty())
                .then(|| Ok(RecordBatch::try_from_iter([("_id", Arc::new(UInt64Array::from(ids)) as ArrayRef)])?))
        });
        table.removed.extend(self.write(&table.key, "removed", batches)?);
        Ok(())
    }

    fn ids_in(&mut self, file: &StateFile) -> Result<Arc<Ids>> {
        if !self.ids.contains_key(&file.path) {
            self.ids.insert(file.path.clone(), Arc::new(file.read_ids(self.root)?));
        }
        Ok(self.ids[&file.path].clone())
    }

    fn union(&mut self, files: &[StateFile]) -> Result<Ids> {
        files.iter().try_fold(Ids::new(), |all, file| Ok(all | &*self.ids_in(file)?))
    }

    fn write(
        &mut self,
        key: &TableKey,
        kind: &str,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Vec<StateFile>> {
        let (mut files, mut open) = (Vec::new(), None::<FileWriter>);
        for batch in batches {
            let batch = batch?;
            if batch.num_rows() == 0 {
                continue;
            }
            if let Some(full) = open.take_if(|file| file.bytes() >= FILE_BYTES || file.schema != *batch.schema_ref()) {
                files.push(self.finish(full)?);
            }
            match &mut open {
                Some(file) => file.write(&batch)?,
                None => open.insert(self.begin(key, kind, &batch)?).write(&batch)?,
            }
        }
        files.extend(open.map(|file| self.finish(file)).transpose()?);
        Ok(files)
    }

    fn begin(&mut self, key: &TableKey, kind: &str, like: &RecordBatch) -> Result<FileWriter> {
        let folder = [&key.owner, &key.operator, &key.table].map(|name| folder_name(name)).join("/");
        let path = format!("state/{folder}/{}-{}.{kind}.parquet", self.prefix, self.begun.len());
        self.begun.push(path.clone());
        FileWriter::new(self.root, path, like)
    }

    fn finish(&mut self, file: FileWriter) -> Result<StateFile> {
        let (file, ids) = file.finish()?;
        self.written_bytes += file.bytes;
        self.next_id = self.next_id.max(file.max_id.saturating_add(1));
        self.ids.insert(file.path.clone(), Arc::new(ids));
        Ok(file)
    }
}
