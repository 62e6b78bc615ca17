//! A recursive-descent parser. [`Cursor`] reads tokens; the other files add the grammar to it.

mod call;
mod create;
mod cursor;
mod expr;
mod from;
mod pipe;
mod query;
mod statement;
mod window;
mod write;

use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

pub(crate) use self::cursor::{Cursor, Shared};
use crate::dialect::TailraceDialect;
use crate::error::Result;
use crate::{lexer, limits};

/// Stack for each level of a tree. Unoptimised builds need this much.
const STACK_PER_LEVEL: usize = 64 << 10;
/// More for a level that may be a subquery, which passes through both parsers.
const STACK_PER_NESTING: usize = 448 << 10;

/// Parses the whole of `text` with `rule`.
pub(crate) fn run<T>(text: &str, rule: impl FnOnce(&mut Cursor) -> Result<T>) -> Result<T> {
    let tokens = lexer::tokenize(text)?;
    let depth = limits::check(&tokens)? + 1;
    let stack = depth * STACK_PER_LEVEL + depth.min(limits::MAX_NESTING) * STACK_PER_NESTING;
    let dialect = TailraceDialect(Shared::new(text, &tokens));
    let mut parser =
        Parser::new(&dialect).with_recursion_limit(4 * limits::MAX_NESTING).with_tokens_with_locations(tokens);
    stacker::maybe_grow(stack, 2 * stack, || {
        let mut cursor = Cursor::new(&mut parser, &dialect.0);
        let parsed = rule(&mut cursor)?;
        while cursor.eat_token(&Token::SemiColon) {}
        if *cursor.peek(0) == Token::EOF { Ok(parsed) } else { Err(cursor.expected("the end of the text")) }
    })
}
