//! A database's snapshots, seen from outside.

use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray, UInt64Array};

use super::Pending;
use crate::connectors::{Location, Resolver};
use crate::database::{snapshot_table, table};
use crate::error::{Error, Result};
use crate::storage;

/// The snapshots at a location. None of these calls starts a job.
#[derive(Debug, Clone)]
pub struct Snapshots {
    location: String,
}

impl Snapshots {
    /// The snapshots of the database in this folder or under this `s3://` address.
    pub fn at(location: impl Into<String>) -> Self {
        Self { location: location.into() }
    }

    fn pending<T: Send + 'static>(&self, work: impl FnOnce(&Location) -> Result<T> + Send + 'static) -> Pending<T> {
        let location = self.location.clone();
        Pending::new(move || work(&Resolver::default().resolve(&location)?))
    }

    /// One row a snapshot, as `SHOW SNAPSHOTS` gives.
    pub fn list(&self) -> Pending<RecordBatch> {
        self.pending(|root| snapshot_table(&storage::list(root)?))
    }

    /// Checks every file of every snapshot against its checksum. Gives one row a snapshot, or the damage as an error.
    pub fn verify(&self) -> Pending<RecordBatch> {
        self.pending(|root| {
            let verdicts = storage::verify(root)?;
            let damaged = verdicts.iter().filter(|verdict| !verdict.problems.is_empty());
            let problems: Vec<_> =
                damaged.map(|it| format!("snapshot {}: {}", it.snapshot, it.problems.join("; "))).collect();
            if !problems.is_empty() {
                let hint = match verdicts.iter().rfind(|verdict| verdict.problems.is_empty()) {
                    Some(sound) => format!("snapshot {} is sound, and can be restored", sound.snapshot),
                    None => "no snapshot is sound; put the files back from a backup".to_string(),
                };
                return Err(Error::storage(problems.join("\n")).with_hint(hint));
            }
            let numbers: UInt64Array = verdicts.iter().map(|verdict| verdict.snapshot).collect();
            table(vec![
                ("snapshot", Arc::new(numbers)),
                ("status", Arc::new(StringArray::from(vec!["ok"; verdicts.len()]))),
            ])
        })
    }

    /// Makes an earlier snapshot the newest. The database must not be open.
    pub fn restore(&self, number: u64) -> Pending<()> {
        self.pending(move |root| storage::restore(root, number).map(drop))
    }
}
