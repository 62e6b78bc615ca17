//! Line editing: when an entry is finished, how it is coloured, and what Tab completes.

use std::borrow::Cow;

use crossterm::style::Stylize;
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};
use tailrace_sql::KEYWORDS;

use super::names::Names;
use crate::command::{self, COMMANDS};
use crate::text::Paint;

pub struct Assistant {
    pub names: Names,
    pub paint: Paint,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Word,
    Number,
    String,
    Comment,
    Other,
}

/// Splits SQL into pieces. Unlike the parser's tokenizer, it takes half-typed strings and comments.
fn pieces(mut rest: &str) -> impl Iterator<Item = (Kind, &str)> {
    std::iter::from_fn(move || {
        let through = |skip: usize, end: &str| rest[skip..].find(end).map_or(rest.len(), |at| skip + at + end.len());
        let word_end = || rest.find(|c| !is_word(c)).unwrap_or(rest.len());
        let (kind, length) = match rest.chars().next()? {
            '\'' => (Kind::String, through(1, "'")),
            '"' => (Kind::Other, through(1, "\"")),
            _ if rest.starts_with("--") => (Kind::Comment, through(2, "\n")),
            _ if rest.starts_with("/*") => (Kind::Comment, through(2, "*/")),
            '0'..='9' => (Kind::Number, word_end()),
            c if is_word(c) => (Kind::Word, word_end()),
            c => (Kind::Other, c.len_utf8()),
        };
        let (piece, after) = rest.split_at(length);
        rest = after;
        Some((kind, piece))
    })
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

impl Validator for Assistant {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let is_finished = crate::script::is_finished(context.input());
        Ok(if is_finished { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Highlighter for Assistant {
    fn highlight<'l>(&self, line: &'l str, _: usize) -> Cow<'l, str> {
        if command::is_command(line) {
            return line.into();
        }
        let colored = |(kind, piece): (Kind, &str)| match kind {
            Kind::Word if KEYWORDS.binary_search(&&*piece.to_ascii_uppercase()).is_ok() => {
                self.paint.with(piece, Stylize::cyan)
            }
            Kind::Number => self.paint.with(piece, Stylize::magenta),
            Kind::String => self.paint.with(piece, Stylize::yellow),
            Kind::Comment => self.paint.dim(piece),
            Kind::Word | Kind::Other => piece.to_owned(),
        };
        pieces(line).map(colored).collect::<String>().into()
    }

    fn highlight_prompt<'b, 's: 'b, 'p: 'b>(&'s self, prompt: &'p str, _: bool) -> Cow<'b, str> {
        self.paint.bold(prompt).into()
    }

    fn highlight_char(&self, _: &str, _: usize, kind: CmdKind) -> bool {
        kind != CmdKind::MoveCursor
    }
}

impl Completer for Assistant {
    type Candidate = Pair;

    fn complete(&self, line: &str, cursor: usize, _: &Context<'_>) -> rustyline::Result<(usize, Vec<Pair>)> {
        let typed = &line[..cursor];
        let (start, candidates) = match typed.trim_start().split_once(' ') {
            Some((".read" | ".output" | "\\i" | "\\o", path)) => return Ok(paths(path.trim_start(), cursor)),
            Some((".mode", _)) => (word_start(typed), ["table", "csv", "json", "chart"].map(String::from).into()),
            Some((".timer", _)) => (word_start(typed), ["on", "off"].map(String::from).into()),
            Some(_) if command::is_command(typed) => (word_start(typed), self.names.relations()),
            None if command::is_command(typed) => {
                (cursor - typed.trim_start().len(), COMMANDS.iter().map(|command| command.name.to_owned()).collect())
            }
            _ => match pieces(typed).last() {
                Some((Kind::String, open)) if !open[1..].ends_with('\'') => return Ok(paths(&open[1..], cursor)),
                _ => (word_start(typed), self.words(line, typed)),
            },
        };
        let prefix = typed[start..].to_lowercase();
        let mut matching: Vec<_> =
            candidates.into_iter().filter(|word| word.to_lowercase().starts_with(&prefix)).collect();
        matching.sort();
        matching.dedup();
        let pair = |word: String| {
            let display = crate::text::safe(&word).into_owned();
            let is_plain = command::is_command(&word) || word.chars().all(is_word);
            Pair { replacement: if is_plain { word } else { tailrace_sql::quoted(&display) }, display }
        };
        Ok((start, matching.into_iter().map(pair).collect()))
    }
}

impl Assistant {
    /// What could stand at the end of `typed`, which is `line` up to the cursor.
    fn words(&self, line: &str, typed: &str) -> Vec<String> {
        let (before, prefix) = typed.split_at(word_start(typed));
        let previous = before.trim_end();
        match &*previous[word_start(previous)..].to_ascii_uppercase() {
            "CALL" => return self.names.operators(),
            "FROM" | "JOIN" | "INTO" | "UPDATE" | "DESCRIBE" | "JOB" => return self.names.relations(),
            _ => {}
        }
        let mentioned = |kind| pieces(line).filter(move |piece| piece.0 == kind).map(|piece| piece.1);
        let mut words = self.names.columns(&mentioned(Kind::Word).collect::<Vec<_>>());
        if !before.ends_with('.') {
            let is_lower = prefix.starts_with(char::is_lowercase);
            words.extend(KEYWORDS.iter().map(|&word| if is_lower { word.to_lowercase() } else { word.to_owned() }));
            words.extend(self.names.relations());
            words.extend(if is_lower { self.names.functions() } else { Vec::new() });
        }
        words
    }
}

fn word_start(text: &str) -> usize {
    text.trim_end_matches(is_word).len()
}

/// The files that `path`, which ends at `cursor`, could go on to.
fn paths(path: &str, cursor: usize) -> (usize, Vec<Pair>) {
    // After an opening quote, the completer takes spaces as they are.
    let quoted = format!("'{path}");
    let (_, mut found) = FilenameCompleter::new().complete_path(&quoted, quoted.len()).unwrap_or_default();
    found.retain(|pair| !pair.replacement.contains(crate::text::is_unsafe));
    (cursor - path.len(), found)
}

impl Hinter for Assistant {
    type Hint = String;
}

impl Helper for Assistant {}
