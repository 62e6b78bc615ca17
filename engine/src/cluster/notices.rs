//! How a task's warnings and errors reach the user, who is at the client.

use std::fmt::Debug;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::error::DataFusionError;
use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::error::{Error, Report};

/// Ballista passes an error on only as text, in which this stands before and after one of ours.
const MARK: &str = "<tailrace>";

const KINDS: [fn(Report) -> Error; 7] =
    [Error::Sql, Error::Data, Error::Io, Error::Storage, Error::Denied, Error::Limit, Error::Internal];

pub fn wrap(error: &Error) -> DataFusionError {
    let is_own =
        |kind: &fn(_) -> Error| std::mem::discriminant(&kind(Report::new(""))) == std::mem::discriminant(error);
    let parts = serde_json::json!([KINDS.iter().position(is_own), error.message(), error.hint()]);
    DataFusionError::Execution(format!("{MARK}{}{MARK}", BASE64_STANDARD.encode(parts.to_string())))
}

/// Our own error within Ballista's account of a failed job.
pub fn unwrap(text: &str) -> Option<Error> {
    let parts = BASE64_STANDARD.decode(text.split(MARK).nth(1)?).ok()?;
    let (kind, message, hint): (usize, String, Option<String>) = serde_json::from_slice(&parts).ok()?;
    Some(hint.into_iter().fold(KINDS.get(kind)?(Report::new(message)), Error::with_hint))
}

/// Runs `work`, and gives the warnings of the connectors on this thread. Those of a dataflow are left out, as they
/// would count only a part of the rows.
pub fn with_warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let collector = Arc::new(Collector::default());
    let outcome = tracing::subscriber::with_default(collector.clone(), work);
    (outcome, std::mem::take(&mut *collector.0.lock()))
}

#[derive(Default)]
struct Collector(Mutex<Vec<String>>);

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN && metadata.target().starts_with("tailrace::connectors")
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, message: &dyn Debug| self.0.lock().push(format!("{message:?}")));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
