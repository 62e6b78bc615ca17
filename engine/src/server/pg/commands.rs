//! Picks out of a script the statements that concern the connection, and leaves the rest to the engine's parser.

use std::ops::Range;

use tailrace_sql::Location;
use tailrace_sql::sqlparser::dialect::GenericDialect;
use tailrace_sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::settings::parameter;

/// No other word begins one of them.
const FIRST_WORDS: [&str; 17] = [
    "abort",
    "begin",
    "close",
    "commit",
    "deallocate",
    "declare",
    "discard",
    "end",
    "fetch",
    "release",
    "reset",
    "rollback",
    "savepoint",
    "select",
    "set",
    "show",
    "start",
];
const FACTS: [&str; 5] = ["version", "current_database", "current_schema", "current_user", "session_user"];
/// More tokens than any of them has before its query.
const MOST_TOKENS: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Command {
    /// Without a value: `RESET`, or `TO DEFAULT`.
    Set {
        name: &'static str,
        value: Option<String>,
        tag: &'static str,
    },
    ResetAll,
    DiscardAll,
    Show {
        column: &'static str,
        name: &'static str,
    },
    /// `SELECT version()` and the like.
    Fact(&'static str),
    Begin {
        is_read_only: bool,
    },
    /// `SET TRANSACTION`.
    Characterise {
        is_read_only: bool,
    },
    Commit,
    Rollback,
    /// Without a name, all.
    Deallocate(Option<String>),
    Close(Option<String>),
    /// Without a number, all rows.
    Fetch {
        cursor: String,
        rows: Option<u64>,
    },
    Unsupported(&'static str),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Command(Command),
    /// The next of the engine's statements, as the query of a cursor if there is one.
    Statement(Option<Declaration>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Declaration {
    pub name: String,
    /// `WITH HOLD`: it outlasts its transaction.
    pub is_held: bool,
}

#[derive(Debug)]
pub struct Script {
    /// `None` if all statements are the engine's.
    pub pieces: Option<Vec<Piece>>,
    /// With spaces for all that is not the engine's, so that errors keep their places.
    pub rest: String,
    /// The highest `$n`.
    pub parameters: usize,
}

pub fn split(text: &str) -> Script {
    let plain = || Script { pieces: None, rest: text.into(), parameters: 0 };
    let may_be_ours = |part: &str| {
        let word = part.trim_start().split(|letter: char| !letter.is_alphabetic()).next().unwrap_or_default();
        FIRST_WORDS.iter().any(|first| first.eq_ignore_ascii_case(word)) || part.trim_start().starts_with(['-', '/'])
    };
    // A large INSERT is not read twice.
    if !text.contains('$') && !text.split(';').any(may_be_ours) {
        return plain();
    }
    // The engine's parser says better what is wrong.
    let Ok(mut tokens) = Tokenizer::new(&GenericDialect, text).tokenize_with_location() else { return plain() };
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    let number = |token: &TokenWithSpan| match &token.token {
        Token::Placeholder(name) => name.strip_prefix('$')?.parse::<u16>().ok(),
        _ => None,
    };
    let (mut pieces, mut taken) = (Vec::new(), Vec::new());
    for statement in tokens.split(|token| token.token == Token::SemiColon).filter(|tokens| !tokens.is_empty()) {
        let words: Vec<_> = statement.iter().take(MOST_TOKENS).map(|token| word(&token.token)).collect();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let (piece, length) = match (declaration(&words), command(&words).filter(|_| words.len() == statement.len())) {
            (Some((declaration, length)), _) => (Piece::Statement(Some(declaration)), length),
            (None, Some(command)) => (Piece::Command(command), words.len()),
            (None, None) => (Piece::Statement(None), 0),
        };
        pieces.push(piece);
        taken.extend(statement[..length].last().map(|last| statement[0].span.start..last.span.end));
    }
    let parameters = tokens.iter().filter_map(number).max().unwrap_or(0).into();
    Script { pieces: (!taken.is_empty()).then_some(pieces), rest: blanked(text, &taken), parameters }
}

fn blanked(text: &str, taken: &[Range<Location>]) -> String {
    let (mut taken, mut at) = (taken.iter().peekable(), Location::new(1, 1));
    let kept = |letter: char| {
        while taken.next_if(|range| range.end <= at).is_some() {}
        let is_taken = taken.peek().is_some_and(|range| range.contains(&at));
        at = if letter == '\n' { Location::new(at.line + 1, 1) } else { Location::new(at.line, at.column + 1) };
        if is_taken && letter != '\n' { ' ' } else { letter }
    };
    text.chars().map(kept).collect()
}

/// A bare word in lower case. What was quoted begins with a quote, so it is no keyword.
fn word(token: &Token) -> String {
    match token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        Token::Word(word) => format!("'{}", word.value),
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => format!("'{text}"),
        other => other.to_string(),
    }
}

fn unquoted(word: &str) -> &str {
    word.strip_prefix('\'').unwrap_or(word)
}

/// `DECLARE name ... CURSOR ... FOR`, and how many words that is.
fn declaration(words: &[&str]) -> Option<(Declaration, usize)> {
    let ["declare", name, rest @ ..] = words else { return None };
    let rest = rest.strip_prefix(&["no", "scroll"]).unwrap_or(rest).strip_prefix(&["cursor"])?;
    let (is_held, query) = match rest {
        ["with", "hold", "for", query @ ..] => (true, query),
        ["without", "hold", "for", query @ ..] | ["for", query @ ..] => (false, query),
        _ => return None,
    };
    (!query.is_empty()).then(|| (Declaration { name: unquoted(name).into(), is_held }, words.len() - query.len()))
}

fn command(words: &[&str]) -> Option<Command> {
    use Command as C;
    let all_or = |name: &str| (name != "all").then(|| unquoted(name).to_string());
    let show = |name: &str| parameter(unquoted(name)).map(|name| C::Show { column: name, name });
    Some(match words {
        ["begin", "work" | "transaction", modes @ ..]
        | ["begin", modes @ ..]
        | ["start", "transaction", modes @ ..] => with_modes(modes, |is_read_only| C::Begin { is_read_only })?,
        ["set", "transaction", modes @ ..] => with_modes(modes, |is_read_only| C::Characterise { is_read_only })?,
        ["commit" | "end"] | ["commit" | "end", "work" | "transaction"] => C::Commit,
        ["rollback" | "abort"] | ["rollback" | "abort", "work" | "transaction"] => C::Rollback,
        ["savepoint" | "release", ..] | ["rollback", "to", ..] => C::Unsupported("savepoints"),
        ["set", "local", ..] => C::Unsupported("SET LOCAL"),
        ["set", "session", assignment @ ..] | ["set", assignment @ ..] => set(assignment)?,
        ["reset", "all"] => C::ResetAll,
        ["reset", name] => C::Set { name: parameter(unquoted(name))?, value: None, tag: "RESET" },
        ["discard", "all"] => C::DiscardAll,
        ["show", "time", "zone"] => show("timezone")?,
        ["show", "transaction", "isolation", "level"] => show("transaction_isolation")?,
        ["show", name] => show(name)?,
        ["select", "pg_catalog", ".", call @ ..] | ["select", call @ ..] => match call {
            ["current_setting", "(", name, ")"] => {
                C::Show { column: "current_setting", name: parameter(unquoted(name))? }
            }
            [function, "(", ")"] | [function] if call != ["version"] => {
                C::Fact(FACTS.into_iter().find(|fact| fact == function)?)
            }
            _ => return None,
        },
        ["deallocate", name] | ["deallocate", "prepare", name] => C::Deallocate(all_or(name)),
        ["close", name] => C::Close(all_or(name)),
        ["fetch", how @ .., "from" | "in", cursor] | ["fetch", how @ .., cursor] => {
            let rows = match how.strip_prefix(&["forward"]).unwrap_or(how) {
                [] | ["next"] => Some(1),
                ["all"] => None,
                [rows] => Some(rows.parse().ok()?),
                _ => return None,
            };
            C::Fetch { cursor: unquoted(cursor).into(), rows }
        }
        _ => return None,
    })
}

fn set(assignment: &[&str]) -> Option<Command> {
    let (name, value) = match assignment {
        ["time", "zone", value @ ..] => ("timezone", value),
        ["names", value @ ..] => ("client_encoding", value),
        [name, "=" | "to", value @ ..] => (*name, value),
        _ => return None,
    };
    let value = (value != ["default"]).then(|| value.iter().map(|word| unquoted(word)).collect());
    Some(Command::Set { name: parameter(unquoted(name))?, value, tag: "SET" })
}

/// `command` is told whether the modes say `READ ONLY`.
fn with_modes(mut modes: &[&str], command: impl FnOnce(bool) -> Command) -> Option<Command> {
    let mut is_read_only = false;
    loop {
        modes = match modes {
            [] => return Some(command(is_read_only)),
            ["read", access @ ("only" | "write"), rest @ ..] => {
                is_read_only = *access == "only";
                rest
            }
            ["isolation", "level", "read", "committed" | "uncommitted", rest @ ..] => rest,
            ["isolation", "level", ..] => return Some(Command::Unsupported("isolation levels above READ COMMITTED")),
            // Only a serializable transaction would be deferred.
            ["," | "deferrable", rest @ ..] | ["not", "deferrable", rest @ ..] => rest,
            _ => return None,
        };
    }
}
