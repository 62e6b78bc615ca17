//! A snapshot's input: what was added to each table and removed from it.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::state::SavedRows;

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// Names a state table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableKey {
    /// A job, table or stream.
    pub owner: String,
    pub operator: String,
    pub table: String,
}

impl TableKey {
    pub fn new(owner: impl Into<String>, operator: impl Into<String>, table: impl Into<String>) -> Self {
        Self { owner: owner.into(), operator: operator.into(), table: table.into() }
    }
}

/// Opens added rows; again if a snapshot fails.
type Added = Box<dyn Fn() -> Result<Batches> + Send>;

#[derive(Default)]
pub(super) struct TableChanges {
    pub added: Vec<Added>,
    pub removed: Vec<Vec<u64>>,
}

/// The tables of an owner, or of one of its operators.
pub(super) struct Scope(String, Option<String>);

impl Scope {
    pub fn holds(&self, key: &TableKey) -> bool {
        self.0 == key.owner && self.1.as_ref().is_none_or(|operator| *operator == key.operator)
    }
}

/// What has changed since the last snapshot. A table that is not mentioned stays as it is.
///
/// The last column of added rows is `_id`, of type `UInt64`. A table never has the same id twice, even after its
/// removal. Removing an id that the table does not have does nothing.
#[derive(Default)]
pub struct Changes {
    pub(super) dropped: Vec<Scope>,
    pub(super) tables: BTreeMap<TableKey, TableChanges>,
}

impl Changes {
    pub fn add(&mut self, key: TableKey, rows: RecordBatch) {
        if rows.num_rows() > 0 {
            self.add_staged(key, move || Ok(Box::new(std::iter::once(Ok(rows.clone())))));
        }
    }

    /// Adds rows that are kept elsewhere, as on disk, until `open` is dropped.
    pub fn add_staged(&mut self, key: TableKey, open: impl Fn() -> Result<Batches> + Send + 'static) {
        self.tables.entry(key).or_default().added.push(Box::new(open));
    }

    pub fn remove(&mut self, key: TableKey, ids: Vec<u64>) {
        if !ids.is_empty() {
            self.tables.entry(key).or_default().removed.push(ids);
        }
    }

    /// Drops the tables of `owner`, or of one of its operators. Rows added after this call start them afresh.
    pub fn drop_tables(&mut self, owner: &str, operator: Option<&str>) {
        self.drop_scope(Scope(owner.into(), operator.map(String::from)));
    }

    fn drop_scope(&mut self, scope: Scope) {
        self.tables.retain(|key, _| !scope.holds(key));
        self.dropped.push(scope);
    }

    pub(super) fn forget(&mut self, owner: &str) {
        self.tables.retain(|key, _| key.owner != owner);
        self.dropped.retain(|scope| scope.0 != owner);
    }

    /// Appends changes that were made after these.
    pub fn append(&mut self, later: Self) {
        later.dropped.into_iter().for_each(|scope| self.drop_scope(scope));
        for (key, changes) in later.tables {
            let table = self.tables.entry(key).or_default();
            table.added.extend(changes.added);
            table.removed.extend(changes.removed);
        }
    }

    /// A target for one operator to save its tables to.
    pub fn operator<'a>(&'a mut self, owner: &'a str, operator: &'a str) -> impl SavedRows + 'a {
        OperatorChanges { changes: self, owner, operator }
    }
}

struct OperatorChanges<'a> {
    changes: &'a mut Changes,
    owner: &'a str,
    operator: &'a str,
}

impl SavedRows for OperatorChanges<'_> {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        self.changes.add(TableKey::new(self.owner, self.operator, table), rows);
        Ok(())
    }

    fn remove(&mut self, table: &str, ids: Vec<u64>) -> Result<()> {
        self.changes.remove(TableKey::new(self.owner, self.operator, table), ids);
        Ok(())
    }
}
