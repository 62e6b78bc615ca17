//! `${NAME}`: a variable of the environment or, in a sandbox, a secret that was granted.

use std::ops::Range;

use super::Resolver;
use crate::error::{Error, Result};

/// Each `${NAME}` in `written`, with the name alone.
fn variables(written: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    written.match_indices("${").filter_map(|(start, _)| {
        let rest = &written[start + 2..];
        let name = &rest[..rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?];
        (!name.is_empty() && rest[name.len()..].starts_with('}')).then_some((start..start + name.len() + 3, name))
    })
}

impl Resolver {
    fn variable(&self, name: &str) -> Result<String> {
        if let Some(fence) = &self.fence {
            return fence.sandbox.secret(name);
        }
        std::env::var(name).map_err(|_| {
            Error::sql(format!("the environment variable {name} is not set")).with_hint(format!("export {name}=..."))
        })
    }

    /// Replaces each `${NAME}` by its value.
    pub fn expand(&self, written: &str) -> Result<String> {
        let (mut expanded, mut done) = (String::new(), 0);
        for (place, name) in variables(written) {
            expanded += &written[done..place.start];
            expanded += &self.variable(name)?;
            done = place.end;
        }
        Ok(expanded + &written[done..])
    }

    /// Turns the values of the variables that `written` uses back into `${NAME}`, wherever they occur in `text`.
    pub fn redact(&self, written: &str, text: &str) -> String {
        variables(written).fold(text.to_string(), |text, (place, name)| match self.variable(name) {
            Ok(value) if !value.is_empty() => text.replace(&value, &written[place]),
            _ => text,
        })
    }

    /// As [`redact`](Self::redact), for an error's message.
    pub fn redacted(&self, written: &str, error: Error) -> Error {
        error.reworded(|message| self.redact(written, message))
    }
}
