//! Errors and notices as the protocol carries them.

use std::fmt::Display;
use std::io;

use pgwire::messages::response::{ErrorResponse, NoticeResponse};

use crate::error::Error;
use crate::server::{Reason, Refusal};

pub type Step<T> = Result<T, Stop>;

/// Why a request went no further.
pub enum Stop {
    /// The conversation goes on.
    Error(Complaint),
    Fatal(Complaint),
    Gone(io::Error),
}

#[derive(Debug)]
pub struct Complaint {
    pub code: &'static str,
    message: String,
    hint: Option<String>,
    /// A line and a column of the script, and the character that they come to.
    place: Option<(usize, usize)>,
    position: Option<usize>,
}

/// The engine sorts errors by who can mend them. Drivers tell these further ones apart, so their wording decides.
const FINER_CODES: [(&str, &str); 16] = [
    ("there is no column", "42703"),
    ("there is no stream", "42P01"),
    ("there is no table function", "42883"),
    ("there is no table", "42P01"),
    ("there is no view", "42P01"),
    ("there is no materialized view", "42P01"),
    ("there is no ", "42704"),
    ("Invalid function", "42883"),
    ("more than one column is named", "42702"),
    ("already exists", "42P07"),
    ("cannot be part of a transaction", "25001"),
    ("duplicate primary key", "23505"),
    ("cannot be NULL", "23502"),
    ("another commit has changed", "40001"),
    ("division by zero", "22012"),
    ("overflow", "22003"),
];

impl Complaint {
    pub fn new(code: &'static str, message: impl Display) -> Self {
        Self { code, message: message.to_string(), hint: None, place: None, position: None }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Finds its place in the text that the client sent.
    pub fn place_in(&mut self, script: &str) {
        let before =
            |line: usize| script.split_inclusive('\n').take(line - 1).map(|it| it.chars().count()).sum::<usize>();
        self.position = self.place.take().map(|(line, column)| before(line) + column).or(self.position);
    }

    pub fn into_response(self, severity: &str) -> ErrorResponse {
        ErrorResponse::new(self.fields(severity))
    }

    pub fn into_warning(self) -> NoticeResponse {
        NoticeResponse::new(self.fields("WARNING"))
    }

    fn fields(self, severity: &str) -> Vec<(u8, String)> {
        let always = [(b'S', severity.into()), (b'V', severity.into()), (b'C', self.code.into()), (b'M', self.message)];
        let sometimes = [self.hint.map(|hint| (b'H', hint)), self.position.map(|at| (b'P', at.to_string()))];
        always
            .into_iter()
            .chain(sometimes.into_iter().flatten())
            .map(|(kind, text)| (kind, without_nul(&text)))
            .collect()
    }
}

/// A NUL would end the text, and make more fields of the rest.
pub fn without_nul(text: &str) -> String {
    text.replace('\0', "\\0")
}

impl From<Refusal> for Complaint {
    fn from(refusal: Refusal) -> Self {
        let (error, is_coarse) = (&refusal.error, matches!(refusal.reason, Reason::Invalid | Reason::BadData));
        // The earliest, since a value that the message quotes comes after the cause.
        let found = FINER_CODES.iter().filter_map(|(words, code)| Some((error.message().find(words)?, *code)));
        let finer = found.min_by_key(|(at, _)| *at).filter(|_| is_coarse);
        Self {
            hint: error.hint().map(String::from),
            place: error.location().map(|place| (place.line, place.column)),
            ..Self::new(finer.map_or(refusal.sqlstate(), |(_, code)| code), error.message())
        }
    }
}

impl From<Complaint> for Stop {
    fn from(complaint: Complaint) -> Self {
        Self::Error(complaint)
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        if refusal.reason == Reason::Stopping { Self::Fatal(refusal.into()) } else { Self::Error(refusal.into()) }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Refusal::from(error).into()
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Gone(error)
    }
}

impl Stop {
    pub fn unplaced(self) -> Self {
        if let Self::Error(complaint) = self { Self::Error(Complaint { place: None, ..complaint }) } else { self }
    }

    pub fn placed_in(mut self, script: &str) -> Self {
        if let Self::Error(complaint) = &mut self {
            complaint.place_in(script);
        }
        self
    }
}
