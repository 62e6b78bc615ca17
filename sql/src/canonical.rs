//! One spelling for statements that differ only in spacing, comments and the case of keywords.

use std::collections::HashSet;
use std::fmt::Write;

use sqlparser::ast::{Expr, Ident};
use sqlparser::tokenizer::Token;

use crate::ast::{Clause, ColumnKind, Create, JoinOn};

/// Keywords that read better with a space before a parenthesis.
const SPACED: &[&str] =
    &["AND", "AS", "BY", "FROM", "IN", "JOIN", "KEY", "NOT", "ON", "OR", "OVER", "SELECT", "VALUES", "WHERE", "WITH"];

/// The words that `create` may use as names. Their case can show in its output, so it is kept.
pub(crate) fn names(create: &Create) -> HashSet<String> {
    // sqlparser prints keywords in capitals and names as they were written.
    let mut printed = create.name.to_string();
    let mut print = |part: &dyn std::fmt::Display| _ = write!(printed, "\n{part}");
    let mut idents: Vec<&Ident> = create.column_names.iter().chain(&create.primary_key).collect();
    let mut exprs: Vec<&Expr> = Vec::new();
    idents.extend(create.watermark.iter().map(|watermark| &watermark.column));
    for column in &create.columns {
        idents.push(&column.name);
        match &column.kind {
            ColumnKind::Stored { data_type, default, .. } => {
                print(data_type);
                exprs.extend(default);
            }
            ColumnKind::Computed(expr) => exprs.push(expr),
        }
    }
    create.query.iter().for_each(|query| print(&query.body));
    for clause in create.query.iter().flat_map(|query| &query.clauses) {
        exprs.extend(clause.exprs());
        match clause {
            Clause::Call { args, alias, alias_columns, .. } => {
                idents.extend(args.iter().flat_map(|arg| &arg.name).chain(alias).chain(alias_columns));
            }
            Clause::Within { constraint: JoinOn::Using(columns), .. }
            | Clause::Asof { constraint: JoinOn::Using(columns), .. } => idents.extend(columns),
            _ => {}
        }
    }
    idents.iter().for_each(|ident| print(ident));
    exprs.iter().for_each(|expr| print(expr));
    let is_separator = |c: char| !(c.is_alphanumeric() || c == '_' || c == '$');
    printed.split(is_separator).map(String::from).collect()
}

/// Joins tokens, each given with its source text.
pub(crate) fn join<'a>(tokens: impl Iterator<Item = (&'a Token, &'a str, Case)>, names: &HashSet<String>) -> String {
    let mut text = String::new();
    let mut previous: Option<&Token> = None;
    for (token, source, case) in tokens {
        if previous.is_some_and(|previous| needs_space(previous, token)) {
            text.push(' ');
        }
        match (unquoted(token), case) {
            (Some(word), Case::Keyword) => text.push_str(&word.to_ascii_uppercase()),
            (Some(word), Case::Lower) => text.push_str(&word.to_ascii_lowercase()),
            (Some(word), Case::Unknown) if !names.contains(word) => text.push_str(&word.to_ascii_uppercase()),
            _ => text.push_str(source),
        }
        previous = Some(token);
    }
    text
}

/// What the parser knows of a word, and so how it is spelled.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Case {
    Keyword,
    /// A function, an operator or an option's key.
    Lower,
    /// Kept as written.
    Name,
    /// Read by sqlparser: a name or a keyword.
    #[default]
    Unknown,
}

fn unquoted(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
        _ => None,
    }
}

fn needs_space(previous: &Token, next: &Token) -> bool {
    match (previous, next) {
        (Token::Number(..), Token::Period) | (Token::Period, Token::Number(..)) | (Token::Colon, _) => true,
        (Token::LParen | Token::LBracket | Token::Period | Token::DoubleColon, _) => false,
        (_, Token::RParen | Token::RBracket | Token::Period | Token::DoubleColon | Token::Comma) => false,
        (Token::Word(word), Token::LParen) => SPACED.iter().any(|spaced| spaced.eq_ignore_ascii_case(&word.value)),
        _ => true,
    }
}
