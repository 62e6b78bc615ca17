//! A database's snapshots, seen from outside.

use arrow::array::RecordBatch;

use super::Pending;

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

    /// One row a snapshot, as `SHOW SNAPSHOTS` gives.
    pub fn list(&self) -> Pending<RecordBatch> {
        todo!()
    }

    /// Checks every file of every snapshot against its checksum. Gives one row a snapshot, or the damage as an error.
    pub fn verify(&self) -> Pending<RecordBatch> {
        todo!()
    }

    /// Makes an earlier snapshot the newest. The database must not be open.
    pub fn restore(&self, number: u64) -> Pending<()> {
        todo!()
    }
}
