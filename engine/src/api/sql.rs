//! SQL text and the values bound to it.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use tailrace_sql::Parsed;

use crate::error::{Error, Result};

/// One or more statements, with values for `$1`, `$2` and so on. Any `&str` or `String` converts to it.
///
/// ```
/// # let db = tailrace::Database::in_memory()?;
/// let rows = db.query(tailrace::Sql::new("SELECT $1 + 1 AS next").bind(41)).wait()?;
/// # Ok::<(), tailrace::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Sql {
    /// The whole script, in which errors are located.
    pub(crate) script: Arc<str>,
    /// The one statement of the script that is meant, if not all are.
    statement: Option<Arc<Parsed>>,
    pub(crate) parameters: Vec<ScalarValue>,
}

impl Sql {
    /// Statements separated by semicolons.
    pub fn new(text: impl AsRef<str>) -> Self {
        Self { script: text.as_ref().into(), statement: None, parameters: Vec::new() }
    }

    /// Gives the next parameter its value.
    pub fn bind(mut self, value: impl Into<ScalarValue>) -> Self {
        self.parameters.push(value.into());
        self
    }

    /// Parses the text into statements to run one by one, whose errors still give their place in the whole text.
    pub fn statements(&self) -> Result<Vec<Self>> {
        Ok(self.parse()?.into_iter().map(|parsed| Self { statement: Some(parsed), ..self.clone() }).collect())
    }

    /// The text.
    pub fn text(&self) -> &str {
        self.statement.as_ref().map_or(&self.script, |parsed| &parsed.text)
    }

    pub(crate) fn parse(&self) -> Result<Vec<Arc<Parsed>>> {
        match &self.statement {
            Some(parsed) => Ok(vec![parsed.clone()]),
            None => match tailrace_sql::parse(&self.script) {
                Ok(all) => Ok(all.into_iter().map(Arc::new).collect()),
                Err(error) => Err(Error::from(error).located(&self.script)),
            },
        }
    }
}

impl From<&str> for Sql {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for Sql {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<&String> for Sql {
    fn from(text: &String) -> Self {
        Self::new(text)
    }
}
