//! Standard input as a source of CSV or JSON.

use std::io::{self, Read as _};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arrow::datatypes::{Fields, SchemaRef};
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::blocks::Text;
use super::format::{self, Format, Formats};
use super::infer;
use super::piece::{Cursor, Piece, Portion, Step};
use super::plan::{Columns, Plan};
use super::textual::{self, Approach};
use crate::connectors::declare::COMMON;
use crate::connectors::text::Syntax;
use crate::connectors::{Options, Read, ReadRequest, Reader, Source, Start};
use crate::error::{Error, Result};
use crate::pool::Pool;

const NAME: &str = "standard input";
/// This much is kept, so that inference and several queries can each read it.
const KEPT_BYTES: usize = 64 << 20;
const INFERRED_BYTES: u64 = 8 << 20;
/// A writer that is silent for this long has said what it has for now: before the columns are known, and after.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(10)];

/// A query that waits for the end of the input says so once that has been silent for this long.
const LONG_PAUSE: Duration = Duration::from_secs(3);

/// What has come from standard input, which a process has only one of.
struct Tape {
    incoming: Receiver<io::Result<Bytes>>,
    kept: Vec<Bytes>,
    /// How many parts and bytes have come, kept or not.
    parts: usize,
    bytes: usize,
}

static TAPE: LazyLock<Mutex<Tape>> = LazyLock::new(|| {
    let (sender, incoming) = sync_channel(16);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        loop {
            let part = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|length| Bytes::copy_from_slice(&buffer[..length])),
            };
            if sender.send(part).is_err() {
                return;
            }
        }
    });
    Mutex::new(Tape { incoming, kept: vec![], parts: 0, bytes: 0 })
});

/// One reading of the tape from its start. Once it has had some bytes, it says `WouldBlock` at a pause, or when they
/// only trickle.
struct Playback {
    next: usize,
    part: Bytes,
    pause: Duration,
    /// When it last said so.
    since: Option<Instant>,
    /// How many more lines must come before a pause counts.
    awaited: usize,
}

impl Playback {
    fn text(pause: Duration, formats: &Formats) -> Result<Text> {
        let awaited = if formats.settings.header == Some(false) { 1 } else { 2 };
        Text::new(Box::new(Self { next: 0, part: Bytes::new(), pause, since: None, awaited }), None, formats)
    }

    fn fetch(&mut self) -> io::Result<()> {
        loop {
            let mut tape = TAPE.lock();
            if let Some(part) = tape.kept.get(self.next) {
                self.part = part.clone();
                return Ok(());
            } else if self.next < tape.parts {
                let error = Error::limit(format!("more than {} MB can be read only once", KEPT_BYTES >> 20));
                return Err(io::Error::other(
                    error.with_hint("save it to a file, or read it with one CREATE STREAM ... AS"),
                ));
            }
            let is_overdue = self.since.is_some_and(|since| since.elapsed() >= 4 * self.pause);
            match if is_overdue { Err(RecvTimeoutError::Timeout) } else { tape.incoming.recv_timeout(self.pause) } {
                Ok(part) => {
                    self.part = part.map_err(|error| io::Error::other(Error::io(error)))?;
                    (tape.parts, tape.bytes) = (tape.parts + 1, tape.bytes + self.part.len());
                    if tape.bytes <= KEPT_BYTES {
                        tape.kept.push(self.part.clone());
                    }
                    return Ok(());
                }
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(RecvTimeoutError::Timeout) if self.awaited > 0 => self.since = None,
                Err(RecvTimeoutError::Timeout) => {
                    self.since = None;
                    return Err(io::ErrorKind::WouldBlock.into());
                }
            }
        }
    }
}

impl io::Read for Playback {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.part.is_empty() {
            self.fetch()?;
            self.next += usize::from(!self.part.is_empty());
            self.since.get_or_insert_with(Instant::now);
            // A header alone shows nothing, so no pause counts until there is a record.
            let is_json = self.next == 1 && Syntax::of(&self.part) == Syntax::Json;
            self.awaited = self
                .awaited
                .saturating_sub(usize::from(is_json) + memchr::memchr_iter(b'\n', &self.part).take(2).count());
        }
        (&mut self.part).reader().read(into)
    }
}

#[derive(Debug)]
pub struct Stdin {
    columns: Columns,
    syntax: Option<Syntax>,
}

impl Stdin {
    pub fn declare(options: &Options, columns: Option<SchemaRef>, skips_bad_rows: bool) -> Result<Self> {
        if options.resolver().is_confined() {
            return Err(Error::denied("SQL from the network may not read the server's standard input"));
        }
        options.allow(NAME, &[&format::OPTIONS[..], &COMMON].concat())?;
        let formats = Formats::new(options)?;
        let Format::Text(syntax) = formats.given.unwrap_or(Format::Text(None)) else {
            let error = Error::sql("Parquet cannot be read from standard input, since its footer comes last");
            return Err(error.with_hint("save it to a file and give its path").at(options.span("format")));
        };
        let infer = || {
            let survey =
                || infer::survey(Playback::text(PAUSES[0], &formats)?, syntax, &formats, INFERRED_BYTES, &Pool::new(1));
            let found = survey().map_err(|error| error.context(NAME))?;
            found.format.iter().try_for_each(|format| format.check(options))?;
            infer::combine(NAME, vec![found], &Fields::empty())
        };
        let stored = columns.map_or_else(infer, Ok)?;
        Ok(Self { columns: Columns::new(&stored, formats, skips_bad_rows, false), syntax })
    }
}

impl Source for Stdin {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn hidden_columns(&self) -> usize {
        0
    }

    fn is_partitioned(&self) -> bool {
        false
    }

    fn open(&self, request: ReadRequest) -> Result<Box<dyn Reader>> {
        if request.start == Start::Latest {
            return Err(Error::sql("start = 'latest' does not apply to standard input").with_hint("leave it out"));
        }
        // When the input ends it is whole, so nothing half written waits.
        let plan =
            Plan::new(self.columns.clone(), &ReadRequest { follow: false, until_caught_up: false, ..request.clone() })?;
        let (syntax, (sender, pieces)) = (self.syntax, sync_channel(2));
        std::thread::Builder::new().name("tailrace-stdin".into()).spawn(move || {
            let work = std::panic::AssertUnwindSafe(|| decode(&Arc::new(plan), syntax, &sender));
            if let Err(error) = std::panic::catch_unwind(work).unwrap_or_else(|panic| Err(Error::panicked(panic))) {
                let _ = sender.send(Err(error.context(NAME)));
            }
        })?;
        let lines_before = request.position.and_then(|position| position["lines"].as_u64()).unwrap_or(0);
        let (names, waits) = ([NAME.to_string()], request.follow && !request.until_caught_up);
        let (cursor, heard) = (Cursor::default(), Some(Instant::now()));
        Ok(Box::new(StdinReader { names, pieces, piece: None, waits, heard, lines_before, cursor }))
    }
}

/// Sends pieces until the input ends or nobody takes them. `None` only finds out whether anybody does.
fn decode(plan: &Arc<Plan>, syntax: Option<Syntax>, sender: &SyncSender<Result<Option<Piece>>>) -> Result<()> {
    let text = Playback::text(PAUSES[1], &plan.columns.formats)?;
    let portion = Portion::alone();
    let approach =
        Approach { from: Cursor::default(), was_unterminated: false, is_settled: true, passes_over: false, portion };
    let mut steps = textual::open(plan.for_file(&NAME.into(), &[])?, text, syntax, approach)?;
    steps.reverse();
    while let Some(step) = steps.pop() {
        let piece = match step {
            Step::Work(work, _) => {
                steps.extend(work()?.into_iter().rev());
                None
            }
            Step::Rows(piece) => Some(piece),
            Step::Failed(error) => return Err(error),
            _ => None,
        };
        let is_heard = match piece {
            Some(piece) => sender.send(Ok(Some(piece))).is_ok(),
            None => !matches!(sender.try_send(Ok(None)), Err(std::sync::mpsc::TrySendError::Disconnected(_))),
        };
        if !is_heard {
            break;
        }
    }
    Ok(())
}

struct StdinReader {
    names: [String; 1],
    pieces: Receiver<Result<Option<Piece>>>,
    piece: Option<Piece>,
    waits: bool,
    /// When rows last came, until a long pause has been told of.
    heard: Option<Instant>,
    /// Lines read in earlier runs. Those cannot come again, so each run reads all that it is given.
    lines_before: u64,
    cursor: Cursor,
}

impl Reader for StdinReader {
    fn partitions(&mut self) -> Result<&[String]> {
        Ok(&self.names)
    }

    fn read(&mut self, _partition: usize, most: usize) -> Result<Read> {
        let deadline = Instant::now() + if self.waits { Duration::ZERO } else { PAUSES[1] };
        loop {
            if let Some(piece) = self.piece.as_mut().filter(|piece| !piece.is_spent()) {
                let chunk = piece.take(most);
                (self.cursor, self.heard) = (piece.cursor(), self.heard.map(|_| Instant::now()));
                return Ok(Read::Rows(chunk));
            }
            match self.pieces.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(piece) => self.piece = piece?,
                Err(RecvTimeoutError::Disconnected) => return Ok(Read::End),
                Err(RecvTimeoutError::Timeout) if self.waits => return Ok(Read::Nothing),
                Err(RecvTimeoutError::Timeout) => {
                    if self.heard.take_if(|heard| heard.elapsed() >= LONG_PAUSE).is_some() {
                        tracing::info!(
                            "waiting for {NAME} to end; tailrace run follows it if the query ends in EMIT CHANGES"
                        );
                    }
                    return Ok(Read::Pending);
                }
            }
        }
    }

    fn position(&self) -> Value {
        json!({ "lines": self.lines_before + self.cursor.passed })
    }

    fn progress(&self) -> (u64, u64) {
        (self.cursor.offset, self.cursor.offset)
    }
}
