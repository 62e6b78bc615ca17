//! Text to tokens, without whitespace or comments, and each token's place in the text.

use std::ops::Range;

use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer, TokenizerError};

use crate::dialect::TailraceDialect;
use crate::error::{ParseError, Result};
use crate::limits::MAX_BYTES;

/// Whether a shell can run `text` now: it ends with a semicolon outside any string or comment, or holds no SQL.
pub fn is_complete(text: &str) -> bool {
    match tokenize(text) {
        Ok(tokens) => tokens.last().is_none_or(|last| last.token == Token::SemiColon),
        Err(error) => !["Unterminated", "EOF"].iter().any(|word| error.message.contains(word)),
    }
}

pub(crate) fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>> {
    if text.len() > MAX_BYTES {
        let message = format!("the SQL text is too long: the limit is {} MiB", MAX_BYTES >> 20);
        return Err(ParseError::new(message, Span::empty()).hint("keep data in a file and select from its path"));
    }
    // A space in place of a byte order mark keeps every column where it is.
    let without_mark = text.strip_prefix('\u{feff}').map(|rest| format!(" {rest}"));
    let dialect = TailraceDialect::default();
    let mut tokenizer = Tokenizer::new(&dialect, without_mark.as_deref().unwrap_or(text));
    let mut tokens = tokenizer.tokenize_with_location().map_err(|TokenizerError { message, location }| {
        ParseError::new(message, Span::new(location, Location::new(location.line, location.column + 1)))
    })?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    for token in &mut tokens {
        if matches!(&token.token, Token::Placeholder(name) if name == "?") {
            token.token = Token::Question;
        }
    }
    Ok(tokens)
}

/// The bytes of `text` that each token covers.
pub(crate) fn byte_ranges(text: &str, tokens: &[TokenWithSpan]) -> Vec<Range<usize>> {
    let mut chars = text.chars();
    let mut here = Location::new(1, 1);
    let mut offset_of = |target: Location| {
        while here < target
            && let Some(c) = chars.next()
        {
            here = if c == '\n' { Location::new(here.line + 1, 1) } else { Location::new(here.line, here.column + 1) };
        }
        text.len() - chars.as_str().len()
    };
    tokens.iter().map(|token| offset_of(token.span.start)..offset_of(token.span.end)).collect()
}
