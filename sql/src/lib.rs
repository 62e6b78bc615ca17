//! The parser and syntax tree of Tailrace's streaming SQL.
//!
//! Statements and the outline of a query are parsed here, and expressions and types by [`sqlparser`]. A query comes
//! out as an ordinary sqlparser tree in which a [`marker`] stands for each streaming [`Clause`]. Syntax that the
//! planner would drop is refused, as is text past the [`limits`].
//!
//! ```
//! use tailrace_sql::{Clause, Emit, parse_query};
//!
//! let query = parse_query("SELECT count(*) FROM clicks WINDOW TUMBLING (SIZE 1 HOUR) EMIT FINAL")?;
//! assert!(matches!(query.clauses[..], [Clause::Window { .. }]));
//! assert_eq!(query.emit, Some(Emit::Final));
//! # Ok::<(), tailrace_sql::ParseError>(())
//! ```

mod ast;
mod canonical;
mod dialect;
mod duration;
mod error;
mod keywords;
mod lexer;
pub mod limits;
pub mod marker;
mod parser;

pub use ast::*;
pub use duration::parse_duration;
pub use error::{ParseError, nearest};
pub use keywords::KEYWORDS;
pub use lexer::is_complete;
pub use sqlparser;
pub use sqlparser::tokenizer::{Location, Span};

/// Parses statements separated by semicolons.
pub fn parse(text: &str) -> Result<Vec<Parsed>, ParseError> {
    parser::run(text, |cursor| cursor.script())
}

/// Parses one query.
pub fn parse_query(text: &str) -> Result<Query, ParseError> {
    parser::run(text, |cursor| cursor.streaming_query())
}

/// Parses one expression, which holds no streaming clause.
pub fn parse_expr(text: &str) -> Result<sqlparser::ast::Expr, ParseError> {
    parser::run(text, |cursor| cursor.plain_expr())
}
