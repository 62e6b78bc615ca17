//! Why a request was not answered, in the terms of both protocols.

use std::fmt;
use std::time::Duration;

use crate::error::Error;

#[derive(Debug, Clone)]
pub struct Refusal {
    pub reason: Reason,
    pub error: Error,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Unauthenticated,
    /// The role, the sandbox or the check for browsers forbids it.
    Forbidden,
    NotFound,
    WrongMethod,
    /// An idempotency key or a lease belongs to another request.
    Conflict,
    /// A cursor, a position or a window is no longer kept.
    Gone,
    /// The body's content type or encoding.
    Unsupported,
    /// The body or the result.
    TooLarge,
    TooFast,
    /// Running queries, sessions or connections.
    TooMany,
    /// Jobs, memory, stored state or a step's time.
    OverLimit,
    TimedOut,
    Stopping,
    Invalid,
    BadData,
    Cancelled,
    /// A file or another server.
    Unavailable,
    Internal,
}

impl Refusal {
    pub fn new(reason: Reason, error: Error) -> Self {
        Self { reason, error }
    }

    pub fn stopping() -> Self {
        Self::new(Reason::Stopping, Error::cancelled("the server is stopping"))
    }

    fn terms(&self) -> (u16, &'static str, &'static str) {
        match self.reason {
            Reason::Unauthenticated => (401, "28P01", "unauthenticated"),
            Reason::Forbidden => (403, "42501", "forbidden"),
            Reason::NotFound => (404, "42704", "not_found"),
            Reason::WrongMethod => (405, "0A000", "wrong_method"),
            Reason::Conflict => (409, "55000", "conflict"),
            Reason::Gone => (410, "55000", "gone"),
            Reason::Unsupported => (415, "0A000", "unsupported"),
            Reason::TooLarge => (413, "54000", "too_large"),
            Reason::TooFast => (429, "53400", "rate_limit"),
            Reason::TooMany => (429, "53300", "too_many"),
            Reason::OverLimit => (429, "53000", "over_limit"),
            Reason::TimedOut => (408, "57014", "timed_out"),
            Reason::Stopping => (503, "57P01", "stopping"),
            Reason::Invalid => (400, "42000", "invalid"),
            Reason::BadData => (422, "22000", "bad_data"),
            Reason::Cancelled => (409, "57014", "cancelled"),
            Reason::Unavailable => (502, "58030", "unavailable"),
            Reason::Internal => (500, "XX000", "internal"),
        }
    }

    pub fn status(&self) -> u16 {
        self.terms().0
    }

    pub fn sqlstate(&self) -> &'static str {
        self.terms().1
    }

    /// The reason, as a word for programs.
    pub fn code(&self) -> &'static str {
        self.terms().2
    }

    /// When the same request may pass, if waiting is all that it takes.
    pub fn retry_after(&self) -> Option<Duration> {
        matches!(self.reason, Reason::TooFast | Reason::TooMany | Reason::Stopping).then_some(Duration::from_secs(1))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let reason = match error {
            Error::Sql(_) => Reason::Invalid,
            Error::Data(_) => Reason::BadData,
            Error::Io(_) => Reason::Unavailable,
            Error::Denied(_) => Reason::Forbidden,
            Error::Limit(_) => Reason::OverLimit,
            Error::Cancelled(_) => Reason::Cancelled,
            Error::Storage(_) | Error::Internal(_) => Reason::Internal,
        };
        Self { reason, error }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Refusal {}
