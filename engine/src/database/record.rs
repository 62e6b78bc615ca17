//! The database's part of a manifest: each definition as SQL text, and where each feed and job stands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::feed::GroupsRecord;
use crate::error::{Error, Result};
use crate::runtime::{Instant, Saved, Watermark};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DatabaseRecord {
    /// Each comes after all that it reads.
    pub objects: Vec<ObjectRecord>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ObjectRecord {
    pub namespace: String,
    /// With `${NAME}` as it was written, and `'***'` for an option that spells out a password.
    pub sql: String,
    /// If it has such an option: the file with the whole text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_confined: bool,
    pub reads: BTreeSet<String>,
    pub inferred: Inferred,
    pub standing: Standing,
}

/// The columns that a definition found out for itself, by the quoted path; its own are under the empty one.
pub type Inferred = BTreeMap<String, Columns>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Standing {
    /// `None`: it has no feed, or an empty one that has never been saved.
    pub feed: Option<FeedRecord>,
    pub job: JobRecord,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedRecord {
    pub end: u64,
    pub bounds: Vec<Instant>,
    pub watermark: Watermark,
    pub unbounded_before: u64,
    /// Named subscribers' positions.
    pub cursors: BTreeMap<String, u64>,
    pub epoch: u64,
    pub end_offset: u64,
    #[serde(default, skip_serializing_if = "GroupsRecord::is_empty")]
    pub groups: GroupsRecord,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct JobRecord {
    pub is_paused: bool,
    /// The end of a replay has ended its feeds.
    pub is_closed: bool,
    /// Whether any run of it has written rows.
    pub has_output: bool,
    /// The rows that count towards its `LIMIT`.
    pub counted: usize,
    /// The meaning of its whole plan.
    pub meaning: u64,
    /// The columns and times of its output, in words.
    pub form: String,
    /// Whether it has taken a step.
    pub has_started: bool,
    /// `None` until then.
    pub flow: Option<Saved>,
    /// By the feed's name. A feed that is not here is read from its present contents on.
    pub positions: BTreeMap<String, u64>,
    pub sink: Option<Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Columns {
    columns: Vec<Column>,
    metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Column {
    name: String,
    r#type: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

impl Columns {
    /// All columns of `schema` but the last `hidden`.
    pub fn of(schema: &Schema, hidden: usize) -> Self {
        let column = |field: &Arc<Field>| Column {
            name: field.name().clone(),
            r#type: field.data_type().to_string(),
            metadata: field.metadata().clone().into_iter().collect(),
        };
        let columns = schema.fields().iter().take(schema.fields().len() - hidden).map(column).collect();
        Self { columns, metadata: schema.metadata().clone().into_iter().collect() }
    }

    pub fn schema(&self) -> Result<SchemaRef> {
        let field = |column: &Column| {
            let unknown = |cause| Error::storage(format!("the saved type of column {}: {cause}", column.name));
            let field = Field::new(&column.name, column.r#type.parse().map_err(unknown)?, true);
            Ok(field.with_metadata(column.metadata.clone().into_iter().collect()))
        };
        let fields = self.columns.iter().map(field).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(Schema::new_with_metadata(fields, self.metadata.clone().into_iter().collect())))
    }
}

pub fn to_json(value: &impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(Error::internal)
}

pub fn from_json<T: for<'a> Deserialize<'a> + Default>(value: Value) -> Result<T> {
    let read = serde_json::from_value::<Option<T>>(value).map(Option::unwrap_or_default);
    read.map_err(|cause| Error::storage(format!("the database's catalog or log cannot be read: {cause}")))
}
