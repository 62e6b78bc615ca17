//! The parser and syntax tree of Tailrace's streaming SQL.
#![allow(dead_code)]

mod ast;
mod duration;
mod error;
pub mod marker;

pub use ast::*;
pub use duration::parse_duration;
pub use error::{ParseError, nearest};
pub use sqlparser;
pub use sqlparser::tokenizer::{Location, Span};

/// Parses statements separated by semicolons.
pub fn parse(_text: &str) -> Result<Vec<Parsed>, ParseError> {
    Err(ParseError::new("not yet parsed", Span::empty()))
}

/// Parses one query.
pub fn parse_query(_text: &str) -> Result<Query, ParseError> {
    Err(ParseError::new("not yet parsed", Span::empty()))
}

/// Parses one expression, which holds no streaming clause.
pub fn parse_expr(_text: &str) -> Result<sqlparser::ast::Expr, ParseError> {
    Err(ParseError::new("not yet parsed", Span::empty()))
}
