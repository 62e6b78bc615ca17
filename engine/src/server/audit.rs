//! The record of who ran what: a line of JSON when a request is admitted or refused, and one more if it then fails.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use chrono::{SecondsFormat, Utc};
use serde::Serialize;
use tailrace_sql::{Parsed, Statement, WithOption};

use super::limits::Bucket;
use super::{Caller, Peer, Protocol, Reason, Refusal};
use crate::database::creation;
use crate::error::{Error, Result};

/// Longer texts are cut, and end with an ellipsis.
const MOST_CHARACTERS: usize = 8192;
/// How many lines a second are written about strangers, and about callers past their rate.
const FLOOD_LINES: usize = 100;
/// The options whose values are logged. Any other may hold a password.
const PLAIN_OPTIONS: [&str; 12] = [
    "backfill",
    "brokers",
    "connector",
    "format",
    "group",
    "key",
    "mode",
    "path",
    "rejects",
    "retention",
    "table",
    "topic",
];

static NEXT_REQUEST: AtomicU64 = AtomicU64::new(1);

/// What was asked for.
#[derive(Debug, Serialize)]
pub struct Request {
    #[serde(rename = "request")]
    number: u64,
    action: &'static str,
    #[serde(skip_serializing_if = "String::is_empty")]
    object: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    sql: String,
    /// Whether part of it is left out, which an error's message might quote.
    #[serde(skip)]
    has_secrets: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    event: &'static str,
    protocol: &'static str,
    peer: String,
    #[serde(flatten)]
    who: Option<Who<'a>>,
    #[serde(flatten)]
    request: Option<&'a Request>,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// How many lines a flood has cost since the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out: Option<u64>,
}

#[derive(Serialize)]
struct Who<'a> {
    user: &'a str,
    tenant: &'a str,
    role: String,
}

fn cut(characters: impl Iterator<Item = char>) -> String {
    let mut characters = characters.fuse();
    let mut text: String = characters.by_ref().take(MOST_CHARACTERS).collect();
    text.extend(characters.next().map(|_| '…'));
    text
}

fn options_of(statement: &Statement) -> &[WithOption] {
    match statement {
        Statement::Copy { options, .. } => options,
        Statement::Set(option) => std::slice::from_ref(option),
        Statement::Explain { statement, .. } => options_of(statement),
        other => creation(other).map_or(&[], |(_, create)| &create.options),
    }
}

impl Request {
    pub fn new(action: &'static str, object: &str) -> Self {
        let number = NEXT_REQUEST.fetch_add(1, Ordering::Relaxed);
        Self { number, action, object: cut(object.chars()), sql: String::new(), has_secrets: false }
    }

    pub fn unparsed() -> Self {
        Self { has_secrets: true, ..Self::new("sql", "") }
    }

    /// A statement as it was written, less the values that may be secret.
    pub fn of_statement(parsed: &Parsed) -> Self {
        let is_plain = |option: &&WithOption| PLAIN_OPTIONS.contains(&&*option.key) && !option.text.contains('@');
        let hidden = options_of(&parsed.statement).iter().filter(|option| !is_plain(option));
        let hidden: Vec<_> = hidden.filter(|option| option.span != option.key_span).map(|option| option.span).collect();
        let shown = crate::secrets::without(&parsed.text, parsed.span.start, &hidden);
        Self { sql: cut(shown), has_secrets: !hidden.is_empty(), ..Self::new("sql", "") }
    }
}

pub struct Audit {
    /// Without one, lines are `tracing` events of the target `tailrace::audit`, at the level `debug`.
    file: Option<File>,
    floods: Bucket,
    left_out: AtomicU64,
}

impl Audit {
    pub fn open(path: Option<&str>) -> Result<Self> {
        let mut options = File::options();
        options.append(true).create(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let open = |path| options.open(path).map_err(|error| Error::io(format!("cannot write to {path}: {error}")));
        Ok(Self { file: path.map(open).transpose()?, floods: Bucket::new(FLOOD_LINES), left_out: AtomicU64::new(0) })
    }

    /// A request that cannot be recorded is not run.
    pub fn admitted(&self, caller: &Caller, request: &Request) -> Result<(), Refusal> {
        self.write("admitted", &caller.peer, Some((caller, request)), None).map_err(|cause| {
            Refusal::new(Reason::Internal, Error::io(format!("the audit log cannot be written: {cause}")))
        })
    }

    pub fn refused(&self, caller: &Caller, request: &Request, refusal: Refusal) -> Refusal {
        if refusal.reason != Reason::TooFast || self.has_room() {
            let _ = self.write("refused", &caller.peer, Some((caller, request)), Some(&refusal));
        }
        refusal
    }

    pub fn failed(&self, caller: &Caller, request: &Request, refusal: Refusal) -> Refusal {
        if refusal.reason == Reason::Internal {
            tracing::error!("request {} of {} failed: {}", request.number, caller.name(), refusal.error.message());
        }
        let _ = self.write("failed", &caller.peer, Some((caller, request)), Some(&refusal));
        refusal
    }

    /// Notes the refusal of someone who has not authenticated.
    pub fn stranger(&self, peer: &Peer, refusal: Refusal) -> Refusal {
        if self.has_room() {
            let _ = self.write("refused", peer, None, Some(&refusal));
        }
        refusal
    }

    fn has_room(&self) -> bool {
        let has_room = self.floods.take(Instant::now());
        self.left_out.fetch_add(u64::from(!has_room), Ordering::Relaxed);
        has_room
    }

    fn write(
        &self,
        event: &'static str,
        peer: &Peer,
        asked: Option<(&Caller, &Request)>,
        refusal: Option<&Refusal>,
    ) -> std::io::Result<()> {
        if self.file.is_none() && !tracing::enabled!(target: "tailrace::audit", tracing::Level::DEBUG) {
            return Ok(());
        }
        let (caller, request) = asked.unzip();
        let quotable = refusal.filter(|_| request.is_none_or(|request| !request.has_secrets));
        let mut line = serde_json::to_string(&Line {
            time: Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true),
            event,
            protocol: if peer.protocol == Protocol::Http { "http" } else { "pg" },
            peer: peer.address.to_string(),
            who: caller.map(|who| Who { user: who.name(), tenant: who.tenant(), role: who.role().to_string() }),
            request,
            code: refusal.map(Refusal::code),
            error: quotable.map(|refusal| cut(refusal.error.message().chars())),
            left_out: Some(self.left_out.swap(0, Ordering::Relaxed)).filter(|&lines| lines > 0),
        })?;
        let Some(mut file) = self.file.as_ref() else {
            tracing::debug!(target: "tailrace::audit", "{line}");
            return Ok(());
        };
        line.push('\n');
        // One write to a file that is open for appending stays in one piece.
        file.write_all(line.as_bytes()).inspect_err(|cause| {
            if self.floods.take(Instant::now()) {
                tracing::error!("the audit log cannot be written: {cause}");
            }
        })
    }
}
