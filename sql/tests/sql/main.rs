//! Tests of the parser, through its public functions.

mod clauses;
mod errors;
mod limits;
mod statements;

use tailrace_sql::{ParseError, Span, Statement, parse};

const SECOND: i64 = 1_000_000_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;

fn statement(text: &str) -> Statement {
    let mut script = parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
    assert_eq!(script.len(), 1);
    script.remove(0).statement
}

fn refusal(text: &str) -> ParseError {
    parse(text).map(|_| ()).expect_err(&text.chars().take(200).collect::<String>())
}

/// The part of one line of `text` that `span` covers.
fn underlined(text: &str, span: Span) -> String {
    let line = text.lines().nth(span.start.line as usize - 1).unwrap();
    line.chars().take(span.end.column as usize - 1).skip(span.start.column as usize - 1).collect()
}
