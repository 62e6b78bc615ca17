//! The one error type: a kind, a message, a hint and the place in the SQL text.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::tokenizer::Span;
use parquet::errors::ParquetError;

/// A result whose error is Tailrace's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, by who can mend it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Error {
    /// The statement is wrong, or asks for something that cannot be done.
    Sql(Report),
    /// A row or value is bad: it cannot be read, breaks a constraint, or makes an expression fail.
    Data(Report),
    /// A file or a server cannot be reached, read or written.
    Io(Report),
    /// The database is damaged, in use, or of a newer format.
    Storage(Report),
    /// The caller may not do this, or may not reach that path, host or secret.
    Denied(Report),
    /// A stated limit was reached.
    Limit(Report),
    /// The query was stopped, or the database was closed.
    Cancelled(Report),
    /// A fault in Tailrace.
    Internal(Report),
}

/// The text of an [`Error`].
#[derive(Debug, Clone)]
pub struct Report(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    message: String,
    hint: Option<String>,
    span: Option<Span>,
    location: Option<Location>,
}

/// The part of a SQL text that an error is about.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The line, counted from 1.
    pub line: usize,
    /// The first character in that line, counted from 1.
    pub column: usize,
    /// How many characters of that line are meant.
    pub length: usize,
    /// The whole line.
    pub text: String,
}

impl Report {
    /// A report with a message alone, for errors that connectors of your own return.
    pub fn new(message: impl fmt::Display) -> Self {
        Self(Box::new(Details { message: message.to_string(), hint: None, span: None, location: None }))
    }
}

macro_rules! each_kind {
    ($error:expr) => {{
        use Error::*;
        let (Sql(report) | Data(report) | Io(report) | Storage(report) | Denied(report) | Limit(report)
        | Cancelled(report) | Internal(report)) = $error;
        report
    }};
}

impl Error {
    /// The cause.
    pub fn message(&self) -> &str {
        &each_kind!(self).0.message
    }

    /// The fix, where one is known.
    pub fn hint(&self) -> Option<&str> {
        each_kind!(self).0.hint.as_deref()
    }

    /// Where in the SQL text the cause is.
    pub fn location(&self) -> Option<&Location> {
        each_kind!(self).0.location.as_ref()
    }

    pub(crate) fn sql(message: impl fmt::Display) -> Self {
        Self::Sql(Report::new(message))
    }

    pub(crate) fn data(message: impl fmt::Display) -> Self {
        Self::Data(Report::new(message))
    }

    pub(crate) fn io(message: impl fmt::Display) -> Self {
        Self::Io(Report::new(message))
    }

    pub(crate) fn storage(message: impl fmt::Display) -> Self {
        Self::Storage(Report::new(message))
    }

    pub(crate) fn denied(message: impl fmt::Display) -> Self {
        Self::Denied(Report::new(message))
    }

    pub(crate) fn limit(message: impl fmt::Display) -> Self {
        Self::Limit(Report::new(message))
    }

    pub(crate) fn cancelled(message: impl fmt::Display) -> Self {
        Self::Cancelled(Report::new(message))
    }

    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Self::Internal(Report::new(message))
    }

    /// The error for a caught panic.
    pub(crate) fn panicked(payload: Box<dyn std::any::Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::internal(format!("a panic stopped the work: {}", text.unwrap_or("it gave no reason")))
    }

    fn details(&mut self) -> &mut Details {
        &mut each_kind!(self).0
    }

    pub(crate) fn with_message(mut self, message: impl fmt::Display) -> Self {
        self.details().message = message.to_string();
        self
    }

    pub(crate) fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.details().hint = Some(hint.to_string());
        self
    }

    /// Hints at the candidate nearest to a mistyped `word`, if one is near.
    pub(crate) fn suggesting<'a>(self, word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        match tailrace_sql::nearest(word, candidates) {
            Some(nearest) => self.with_hint(format!("did you mean {nearest}?")),
            None => self,
        }
    }

    /// Says what was being done, before the cause.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        let details = self.details();
        details.message = format!("{doing}: {}", details.message);
        self
    }

    /// Changes the message, to keep something out of it.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        self.details().message = reword(self.message());
        self
    }

    /// Points at `span`, unless the error already points at something more exact.
    pub(crate) fn at(mut self, span: Span) -> Self {
        let details = self.details();
        if details.span.is_none() && span.start.line > 0 {
            details.span = Some(span);
        }
        self
    }

    /// Forgets the place, which belongs to another text than the user's statement (a view's, say).
    pub(crate) fn unplaced(mut self) -> Self {
        self.details().span = None;
        self.details().location = None;
        self
    }

    /// Turns the span into a [`Location`] in `sql`, the text that was parsed.
    pub(crate) fn located(mut self, sql: &str) -> Self {
        let details = self.details();
        if let (Some(span), None) = (details.span, &details.location) {
            let (line, column) = (span.start.line as usize, span.start.column.max(1) as usize);
            let text = crate::secrets::masked(sql).lines().nth(line - 1).unwrap_or_default().to_string();
            let end =
                if span.end.line == span.start.line { span.end.column as usize } else { text.chars().count() + 1 };
            details.location = Some(Location { line, column, length: end.saturating_sub(column).max(1), text });
        }
        self
    }
}

/// Turns a panic into an error.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::panicked(panic)))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        if let Some(place) = self.location() {
            write!(f, " (line {}, column {})", place.line, place.column)?;
        }
        self.hint().map_or(Ok(()), |hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<tailrace_sql::ParseError> for Error {
    fn from(error: tailrace_sql::ParseError) -> Self {
        let mut converted = Self::sql(&error.message).at(error.span);
        converted.details().hint = error.hint;
        converted
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        use DataFusionError as E;
        let root = error.find_root();
        let converted = match root {
            E::External(inner) => inner.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::data(inner)),
            E::ArrowError(inner, _) => Self::from_arrow(inner),
            E::Plan(what) => Self::from_planning(what),
            E::SchemaError(..) | E::SQL(..) | E::Configuration(_) => Self::sql(root.message()),
            E::NotImplemented(what) => Self::sql(format!("not supported: {what}")),
            E::IoError(_) | E::ObjectStore(_) => Self::io(root.message()),
            E::ResourcesExhausted(what) => Self::limit(what),
            // DataFusion's functions report some wrong arguments this way.
            E::Internal(what) => Self::sql(what),
            _ => Self::data(root.message()),
        };
        match error.diagnostic().and_then(|diagnostic| diagnostic.span) {
            Some(span) => {
                let place = |at: datafusion::common::Location| (at.line, at.column).into();
                converted.at(Span::new(place(span.start), place(span.end)))
            }
            None => converted,
        }
    }
}

impl Error {
    /// DataFusion reports arguments of a wrong type at great length, and often as a fault of its own.
    fn from_planning(message: &str) -> Self {
        let parts = message.split_once("No function matches the given name and argument types '");
        let Some((reason, (call, rest))) = parts.and_then(|(reason, rest)| Some((reason, rest.split_once("'. You")?)))
        else {
            return Self::sql(message);
        };
        let error = Self::sql(format!("there is no function {call}"));
        if !reason.is_empty() && !reason.contains("Internal error") {
            return error.with_hint(reason.trim_end_matches([' ', '.']));
        }
        let forms: Vec<_> = rest.lines().skip(2).take(8).map(str::trim).collect();
        error.with_hint(format!("cast the arguments; its forms include {}", forms.join(", ")))
    }

    fn from_arrow(error: &ArrowError) -> Self {
        match error {
            ArrowError::ExternalError(inner) => {
                inner.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::data(inner))
            }
            ArrowError::IoError(what, _) => Self::io(what),
            ArrowError::DivideByZero => Self::data("division by zero"),
            other => Self::data(other),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::from_arrow(&error)
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(inner) => inner.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::io(inner)),
            other => Self::data(other),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::io(error)
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::io(error)
    }
}
