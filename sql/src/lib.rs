//! The parser of Tailrace's streaming SQL, for tools that check, split or complete it.
//!
//! ```
//! let script = tailrace_sql::parse("SHOW JOBS; SELECT count(*) FROM clicks WINDOW TUMBLING (SIZE 1 HOUR)")?;
//! assert_eq!((script.len(), script[0].text.as_str()), (2, "SHOW JOBS"));
//! assert!(tailrace_sql::parse("FROM clicks WINDOW TUMBLING (SIZE 0 HOURS)").is_err());
//! # Ok::<(), tailrace_sql::ParseError>(())
//! ```
//!
//! What this documentation shows is kept from version to version. The syntax tree is left out of it: that is the
//! engine's, and changes with the dialect and with sqlparser.

// Statements and the outline of a query are parsed here, and expressions and types by sqlparser. A query comes out as an
// ordinary sqlparser tree in which a `marker` stands for each streaming `Clause`. Syntax that the planner would drop is
// refused, as is text past the `limits`.

#![warn(missing_docs)]

#[doc(hidden)]
mod ast;
mod canonical;
mod dialect;
mod duration;
mod error;
mod keywords;
mod lexer;
pub mod limits;
#[doc(hidden)]
pub mod marker;
mod parser;
mod size;

#[doc(hidden)]
pub use ast::*;
pub use duration::parse_duration;
pub use error::ParseError;
#[doc(hidden)]
pub use error::nearest;
pub use keywords::KEYWORDS;
pub use lexer::is_complete;
pub use size::parse_size;
#[doc(hidden)]
pub use sqlparser;
pub use sqlparser::tokenizer::{Location, Span};

/// A statement and where it came from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Parsed {
    #[doc(hidden)]
    pub statement: Statement,
    /// The statement's own text, without its semicolon.
    pub text: String,
    /// Its place in the whole parsed text.
    pub span: Span,
}

/// Parses statements separated by semicolons.
pub fn parse(text: &str) -> Result<Vec<Parsed>, ParseError> {
    parser::run(text, |cursor| cursor.script())
}

/// Parses one query.
#[doc(hidden)]
pub fn parse_query(text: &str) -> Result<Query, ParseError> {
    parser::run(text, |cursor| cursor.streaming_query())
}

/// Parses one expression, which holds no streaming clause.
#[doc(hidden)]
pub fn parse_expr(text: &str) -> Result<sqlparser::ast::Expr, ParseError> {
    parser::run(text, |cursor| cursor.plain_expr())
}

/// A name as SQL, whatever it holds.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
