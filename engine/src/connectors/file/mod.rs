//! Files, folders and globs as a source, and standard input.

mod blocks;
mod conform;
pub mod format;
pub mod infer;
mod ledger;
mod listing;
mod pages;
mod parquet;
mod partition;
mod piece;
pub mod plan;
mod reader;
mod snappy;
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
mod split;
mod stdin;
#[cfg(test)]
mod tests;
mod textual;
mod types;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use self::format::Formats;
use self::listing::{Grouping, Root};
use self::plan::{Columns, Plan};
pub use self::split::Split;
pub use self::stdin::Stdin;
use super::declare::COMMON;
use super::{Options, ReadRequest, Reader, Resolver, Source};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// The source of a `path`.
#[derive(Debug, Clone)]
pub struct Files {
    path: String,
    resolver: Resolver,
    grouping: Grouping,
    columns: Columns,
}

impl Files {
    pub fn declare(
        options: &Options,
        columns: Option<SchemaRef>,
        skips_bad_rows: bool,
        resolver: &Resolver,
        pool: &Pool,
    ) -> Result<Self> {
        options.allow("a file source", &[&["path", "partitions"], &format::OPTIONS[..], &COMMON].concat())?;
        let missing = || Error::sql("the source has no path").with_hint("add path = '...', or connector = 'stdin'");
        let path = options.written("path").ok_or_else(missing)?.to_string();
        let groupings = [("one", Grouping::One), ("folder", Grouping::Folder), ("file", Grouping::File)];
        let grouping = options.choice("partitions", &groupings)?.unwrap_or(Grouping::One);
        let formats = Formats::new(options)?;
        let infer = || {
            let root = Root::new(&path, resolver)?;
            infer::schema(&root, &formats, options, pool).map_err(|error| root.redacted(error))
        };
        let stored = columns.map_or_else(infer, Ok).map_err(|error| error.at(options.span("path")))?;
        Ok(Self {
            path,
            resolver: resolver.clone(),
            grouping,
            columns: Columns::new(&stored, formats, skips_bad_rows, true),
        })
    }
}

impl Source for Files {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn hidden_columns(&self) -> usize {
        self.columns.schema.fields().len() - self.columns.stored
    }

    fn is_partitioned(&self) -> bool {
        self.grouping != Grouping::One
    }

    fn as_files(&self) -> Option<&Self> {
        Some(self)
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        let root = Root::new(&self.path, &self.resolver)?;
        let plan = Arc::new(Plan::new(self.columns.clone(), &request)?);
        Ok(Box::new(reader::FileReader::open(root, self.grouping, plan, &request)?))
    }
}
