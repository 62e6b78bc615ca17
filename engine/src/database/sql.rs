//! SQL text and the values bound to it.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use tailrace_sql::{Parsed, Statement};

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
    /// The one statement of the script that is meant, if not all are; and whether the script writes no more.
    statement: Option<(Arc<Parsed>, bool)>,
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
        if self.statement.is_some() {
            return Ok(vec![self.clone()]);
        }
        let all = tailrace_sql::parse(&self.script).map_err(|error| Error::from(error).located(&self.script))?;
        let writes = |parsed: &Parsed| {
            matches!(
                parsed.statement,
                Statement::Insert(_) | Statement::Update(_) | Statement::Delete(_) | Statement::Commit
            )
        };
        let last_write = all.iter().rposition(writes).unwrap_or(0);
        let single = |(index, parsed)| Self { statement: Some((Arc::new(parsed), index > last_write)), ..self.clone() };
        Ok(all.into_iter().enumerate().map(single).collect())
    }

    /// The text.
    pub fn text(&self) -> &str {
        self.statement.as_ref().map_or(&self.script, |(parsed, _)| &parsed.text)
    }

    pub(crate) fn single(&self) -> Result<(&Parsed, bool)> {
        let single = self.statement.as_ref().map(|(parsed, after_writes)| (&**parsed, *after_writes));
        single.ok_or_else(|| Error::internal("a script was taken for one statement"))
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
