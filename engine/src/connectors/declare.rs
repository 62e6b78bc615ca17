//! From `WITH` options to a source.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::{Options, Source, SourcePolicy};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// Checks the options and declares their source.
///
/// `columns` are the stored columns. With them no input is touched, so a source can be declared again after its files
/// have gone. Without them they are inferred: the source's schema less its hidden columns, to be passed next time.
pub fn source(options: &Options, columns: Option<SchemaRef>, pool: &Pool) -> Result<(Arc<dyn Source>, SourcePolicy)> {
    let _ = (options, columns, pool);
    Err(Error::sql("no connector reads this source"))
}
