//! Names as they go into statements: always quoted, so that any text stays a name.

use std::fmt;

use crate::connectors::Options;
use crate::error::{Error, Result};

/// PostgreSQL cuts longer names short.
pub const LONGEST_NAME: usize = 63;

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// What `show` makes of each item, with commas between.
pub fn listed<T>(items: impl IntoIterator<Item = T>, show: impl FnMut(T) -> String) -> String {
    items.into_iter().map(show).collect::<Vec<_>>().join(", ")
}

#[derive(Debug, Clone)]
pub struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    pub fn of(options: &Options) -> Result<Self> {
        let expected = format!("name or schema.name, each of up to {LONGEST_NAME} bytes; quote a part that has a dot");
        let missing = || Error::sql("the option table is missing").with_hint("add table = 'name' or 'schema.name'");
        options.parsed("table", expected, Self::parse)?.ok_or_else(missing)
    }

    fn parse(text: &str) -> Option<Self> {
        let (first, rest) = part(text)?;
        if rest.is_empty() {
            return Some(Self { schema: None, name: first });
        }
        let (name, rest) = part(rest.strip_prefix('.')?)?;
        rest.is_empty().then_some(Self { schema: Some(first), name })
    }
}

/// The name that `text` begins with, and what follows it.
fn part(text: &str) -> Option<(String, &str)> {
    let (name, rest) = match text.strip_prefix('"') {
        Some(inside) => {
            let end = inside.replace("\"\"", "__").find('"')?;
            (inside[..end].replace("\"\"", "\""), &inside[end + 1..])
        }
        None => {
            let (name, rest) = text.split_at(text.find('.').unwrap_or(text.len()));
            (name.to_string(), rest)
        }
    };
    ((1..=LONGEST_NAME).contains(&name.len()) && !name.contains('\0')).then_some((name, rest))
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{}.", quoted(schema)))?;
        f.write_str(&quoted(&self.name))
    }
}
