//! Reading tokens, reporting what was expected, and handing over to sqlparser and back.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use sqlparser::ast::{Expr, Ident, ObjectName};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};

use crate::ast::Clause;
use crate::canonical::Case;
use crate::error::{ParseError, Result};
use crate::keywords::{AFTER_ALIAS, UNSUPPORTED};
use crate::{lexer, limits};

/// The state of one parse. It lives in the dialect, which is all that sqlparser's hooks are given.
#[derive(Debug, Default)]
pub(crate) struct Shared {
    text: String,
    ranges: Vec<Range<usize>>,
    pub(super) cases: Vec<Cell<Case>>,
    /// The streaming clauses of the query being read.
    pub(super) clauses: RefCell<Vec<Clause>>,
    /// A hook's error, on its way out through sqlparser.
    failure: RefCell<Option<ParseError>>,
    /// A token's index, and the keywords that were tried there.
    tried: RefCell<(usize, Vec<&'static str>)>,
    /// The index after the last alias written without `AS`, which may be a misspelt keyword.
    pub(super) after_bare_alias: Cell<Option<usize>>,
    /// How many subqueries in expressions are open.
    pub(super) open_subqueries: Cell<usize>,
    /// How many more operands may be read. sqlparser backtracks, at a cost that can double with each level.
    fuel: Cell<usize>,
}

impl Shared {
    pub(super) fn new(text: &str, tokens: &[TokenWithSpan]) -> Self {
        Self {
            text: text.to_owned(),
            ranges: lexer::byte_ranges(text, tokens),
            cases: vec![Cell::default(); tokens.len()],
            fuel: Cell::new(8 * tokens.len() + 10_000),
            ..Self::default()
        }
    }

    /// The text of a range of tokens, which is not empty.
    pub(super) fn source(&self, tokens: Range<usize>) -> &str {
        &self.text[self.ranges[tokens.start].start..self.ranges[tokens.end - 1].end]
    }
}

pub(crate) struct Cursor<'a, 'd> {
    pub(super) parser: &'a mut Parser<'d>,
    pub(super) shared: &'a Shared,
}

impl<'a, 'd> Cursor<'a, 'd> {
    pub(crate) fn new(parser: &'a mut Parser<'d>, shared: &'a Shared) -> Self {
        Self { parser, shared }
    }

    pub(super) fn index(&self) -> usize {
        self.parser.index()
    }

    pub(super) fn peek(&self, ahead: usize) -> &Token {
        &self.parser.token_at(self.index() + ahead).token
    }

    /// The text of an unquoted word.
    pub(super) fn word(&self, ahead: usize) -> Option<&str> {
        match self.peek(ahead) {
            Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
            _ => None,
        }
    }

    pub(super) fn is_any(&self, ahead: usize, keywords: &[&str]) -> bool {
        self.word(ahead).is_some_and(|word| keywords.iter().any(|keyword| keyword.eq_ignore_ascii_case(word)))
    }

    /// Whether the next words are `keywords`, which are separated by spaces.
    pub(super) fn at(&self, keywords: &str) -> bool {
        keywords.split(' ').enumerate().all(|(ahead, keyword)| self.is_any(ahead, &[keyword]))
    }

    /// Steps over a token, noting how its canonical text is spelled.
    pub(super) fn advance(&mut self, case: Case) {
        self.mark(case);
        self.parser.advance_token();
    }

    pub(super) fn mark(&self, case: Case) {
        self.shared.cases.get(self.index()).inspect(|slot| slot.set(case));
    }

    /// Steps over `keywords` if they are all next.
    pub(super) fn eat(&mut self, keywords: &'static str) -> bool {
        let found = self.at(keywords);
        if found {
            keywords.split(' ').for_each(|_| self.advance(Case::Keyword));
        } else {
            self.offer(keywords);
        }
        found
    }

    /// Notes that `keywords` could come next, for "did you mean".
    pub(super) fn offer(&self, keywords: &'static str) {
        let (index, tried) = &mut *self.shared.tried.borrow_mut();
        if std::mem::replace(index, self.index()) != self.index() {
            tried.clear();
        }
        tried.push(keywords);
    }

    /// The value beside the first of `choices` whose keywords are next.
    pub(super) fn choose<T: Clone>(&mut self, choices: &[(&'static str, T)]) -> Option<T> {
        choices.iter().find(|(keywords, _)| self.eat(keywords)).map(|(_, value)| value.clone())
    }

    pub(super) fn expect(&mut self, keywords: &'static str) -> Result<()> {
        keywords.split(' ').try_for_each(|word| if self.eat(word) { Ok(()) } else { Err(self.expected(word)) })
    }

    pub(super) fn eat_token(&mut self, token: &Token) -> bool {
        self.parser.consume_token(token)
    }

    pub(super) fn expect_token(&mut self, token: &Token) -> Result<()> {
        if self.eat_token(token) { Ok(()) } else { Err(self.expected(&format!("'{token}'"))) }
    }

    /// The next token's span; at the end of the text, the place after the last token.
    pub(super) fn span(&self) -> Span {
        if *self.peek(0) != Token::EOF {
            return self.parser.token_at(self.index()).span;
        }
        let last = self.shared.ranges.len().checked_sub(1);
        let end = last.map_or(Location::new(1, 1), |last| self.parser.token_at(last).span.end);
        Span::new(end, Location::new(end.line, end.column + 1))
    }

    /// From `start` to the last token read.
    pub(super) fn since(&self, start: Span) -> Span {
        start.union(&self.parser.get_current_token().span)
    }

    pub(super) fn error(&self, message: impl Into<String>) -> ParseError {
        ParseError::new(message, self.span())
    }

    /// An error at the next token, with a guess at what was meant.
    pub(super) fn expected(&self, what: &str) -> ParseError {
        let word = self.word(0).unwrap_or_default();
        if self.is_any(0, UNSUPPORTED) {
            return self.error(format!("{} is not supported", word.to_uppercase()));
        }
        let found = match self.peek(0) {
            Token::EOF => "the end of the text".to_owned(),
            // A string may be a secret.
            Token::SingleQuotedString(_) => "a string".to_owned(),
            token => format!("'{}'", token.to_string().chars().take(40).collect::<String>()),
        };
        let error = self.error(format!("expected {what}, found {found}"));
        let (index, tried) = &*self.shared.tried.borrow();
        let tried = if *index == self.index() { &tried[..] } else { &[] };
        if let Some(phrase) =
            tried.iter().find(|phrase| phrase.split_once(' ').is_some_and(|(first, _)| self.at(first)))
        {
            return error.hint(format!("did you mean {phrase}?"));
        }
        let error = error.suggest(word, tried.iter().filter_map(|phrase| phrase.split(' ').next()));
        match &self.parser.get_current_token().token {
            Token::Word(alias) if error.hint.is_none() && self.shared.after_bare_alias.get() == Some(self.index()) => {
                match crate::nearest(&alias.value, AFTER_ALIAS.iter().copied()) {
                    Some(keyword) => error.hint(format!("{alias} was read as an alias; did you mean {keyword}?")),
                    None => error,
                }
            }
            _ => error,
        }
    }

    pub(super) fn ident(&mut self) -> Result<Ident> {
        let Token::Word(word) = self.peek(0) else { return Err(self.expected("a name")) };
        if word.value.is_empty() {
            return Err(self.error("a name cannot be empty"));
        }
        let ident = word.to_ident(self.span());
        self.advance(Case::Name);
        Ok(ident)
    }

    /// A name with any qualifiers.
    pub(super) fn name(&mut self) -> Result<ObjectName> {
        let mut parts = vec![self.ident()?];
        while self.eat_token(&Token::Period) {
            parts.push(self.ident()?);
        }
        Ok(parts.into())
    }

    /// A quoted string, if one is next.
    pub(super) fn eat_string(&mut self) -> Option<(String, Span)> {
        let text = match self.peek(0) {
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text.clone(),
            Token::DollarQuotedString(quoted) => quoted.value.clone(),
            _ => return None,
        };
        Some((text, self.parser.next_token().span))
    }

    pub(super) fn string(&mut self, what: &str) -> Result<(String, Span)> {
        self.eat_string().ok_or_else(|| self.expected(&format!("{what} in single quotes")))
    }

    /// One or more items with commas between.
    pub(super) fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_token(&Token::Comma) && *self.peek(0) != Token::RParen {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub(super) fn parenthesized<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect_token(&Token::LParen)?;
        let value = inner(self)?;
        self.expect_token(&Token::RParen)?;
        Ok(value)
    }

    /// `(item, ...)` or `()`.
    pub(super) fn arguments<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.parenthesized(|this| if *this.peek(0) == Token::RParen { Ok(Vec::new()) } else { this.list(item) })
    }

    /// `(name, ...)`, or nothing.
    pub(super) fn column_names(&mut self) -> Result<Vec<Ident>> {
        if *self.peek(0) == Token::LParen { self.parenthesized(|this| this.list(Self::ident)) } else { Ok(Vec::new()) }
    }

    /// What `rule` reads after `keywords`, if they are next.
    pub(super) fn after<T>(
        &mut self,
        keywords: &'static str,
        rule: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.eat(keywords).then(|| rule(self)).transpose()
    }

    /// Runs one of sqlparser's rules.
    pub(super) fn delegate<T>(
        &mut self,
        rule: impl FnOnce(&mut Parser<'d>) -> std::result::Result<T, ParserError>,
    ) -> Result<T> {
        let result = rule(self.parser);
        match self.shared.failure.take() {
            Some(failure) => Err(failure),
            None => result.map_err(|error| self.translate(error)),
        }
    }

    /// Runs one of this parser's rules for sqlparser. `None` leaves the tokens to it.
    pub(crate) fn hook(
        &mut self,
        rule: impl FnOnce(&mut Self) -> Result<Option<Expr>>,
    ) -> Option<std::result::Result<Expr, ParserError>> {
        let result = match (self.shared.failure.take(), self.shared.fuel.get().checked_sub(1)) {
            (Some(failure), _) => Err(failure),
            (None, None) => Err(self.error("this expression is nested too deeply to parse, or holds a syntax error")),
            (None, Some(fuel)) => {
                self.shared.fuel.set(fuel);
                rule(self)
            }
        };
        result.transpose().map(|result| {
            result.map_err(|failure| {
                self.shared.failure.replace(Some(failure));
                // The one error that sqlparser does not backtrack from.
                ParserError::RecursionLimitExceeded
            })
        })
    }

    /// sqlparser gives an error's place only inside its message.
    fn translate(&self, error: ParserError) -> ParseError {
        let (ParserError::ParserError(text) | ParserError::TokenizerError(text)) = error else {
            return limits::too_nested(self.span());
        };
        let located = text.rsplit_once(" at Line: ").and_then(|(message, place)| {
            let (line, column) = place.split_once(", Column: ")?;
            let start = Location::new(line.parse().ok()?, column.parse().ok()?);
            let mut spans = (0..self.shared.ranges.len()).map(|index| self.parser.token_at(index).span);
            Some((message, spans.find(|span| span.start == start)?))
        });
        let (message, span) = located.unwrap_or_else(|| {
            let last = self.parser.token_at(self.shared.ranges.len().saturating_sub(1)).span;
            (&text, if text.ends_with("EOF") && last != Span::empty() { last } else { self.span() })
        });
        let message =
            message.replacen("Expected:", "expected", 1).replacen("found: EOF", "found the end of the text", 1);
        ParseError::new(message.replacen("found:", "found", 1), span)
    }
}
