//! Scripts: SQL with any shell commands between its statements, all parsed before anything runs.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tailrace::Sql;
use tailrace_sql::is_complete;
use tailrace_sql::limits::MAX_BYTES;

use crate::cli::Source;
use crate::command::{self, Invocation};
use crate::failure::{Failure, Result};

#[derive(Default)]
pub struct Script {
    pub file: Option<String>,
    pub steps: Vec<Step>,
}

pub enum Step {
    Statement(Sql),
    Command(Invocation),
}

impl Script {
    /// Reads standard input unless `source` names something else.
    pub fn read(source: Source) -> Result<Self> {
        match (source.sql, source.file) {
            (Some(sql), _) => Self::parse(&sql, None),
            (None, Some(path)) if path != Path::new("-") => Self::from_file(&path),
            _ => Self::parse(&read_text(Ok(io::stdin()), "standard input")?, None),
        }
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        Self::parse(&read_text(File::open(path), &name)?, Some(name))
    }

    pub fn parse(text: &str, file: Option<String>) -> Result<Self> {
        let (mut steps, mut lines_before) = (Vec::new(), 0);
        for (sql, command) in split(text) {
            if !sql.trim().is_empty() {
                // Empty lines stand in for what came before, so that errors have the script's line numbers.
                let statements = Sql::new("\n".repeat(lines_before) + sql).statements();
                let statements = statements.map_err(|error| Failure::from(error).in_file(file.as_deref()))?;
                steps.extend(statements.into_iter().map(Step::Statement));
            }
            steps.extend(command.map(command::parse).transpose()?.map(Step::Command));
            lines_before += sql.matches('\n').count() + 1;
        }
        Ok(Self { file, steps })
    }
}

/// Whether the shell can run `text`, or must wait for more lines.
pub fn is_finished(text: &str) -> bool {
    split(text).last().is_none_or(|(sql, _)| is_complete(sql))
}

/// Stretches of SQL, each but the last with the command on the line after it.
fn split(text: &str) -> Vec<(&str, Option<&str>)> {
    let (mut parts, mut start, mut end) = (Vec::new(), 0, 0);
    for line in text.split_inclusive('\n') {
        let sql = &text[start..end];
        end += line.len();
        if command::is_command(line) && is_complete(sql) {
            parts.push((sql, Some(line)));
            start = end;
        }
    }
    parts.push((&text[start..], None));
    parts
}

fn read_text(input: io::Result<impl Read>, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read = input.and_then(|input| input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Failure::new(format!("cannot read {name}: {error}")))?;
    if bytes.len() > MAX_BYTES {
        return Err(Failure::new(format!("{name} is too long for SQL: the limit is {} MiB", MAX_BYTES >> 20)));
    }
    let text = String::from_utf8(bytes).map_err(|_| Failure::Other {
        message: format!("{name} is not SQL text in UTF-8"),
        hint: Some("to read a data file, name it in a query: -c \"SELECT * FROM 'path'\"".into()),
    })?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}
