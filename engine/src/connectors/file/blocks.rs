//! From the bytes of a text file, perhaps compressed or in another encoding, to blocks of whole records.

use std::io::{self, Cursor as Memory, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::format::Formats;
use super::piece::Cursor;
use crate::connectors::OpenFile;
use crate::connectors::text::{Layout, MAX_RECORD_BYTES, Syntax};
use crate::error::{Error, Result};

/// How much of a file shows its layout and spelling.
pub const HEAD_BYTES: usize = 256 << 10;

type Stream = Box<dyn Read + Send>;

/// Whole records.
pub struct Block {
    pub bytes: Vec<u8>,
    pub start: Cursor,
    pub end: Cursor,
    /// Whether nothing but filler follows.
    pub ends_file: bool,
}

/// Text in UTF-8, or in what is to be taken for it.
pub struct Text {
    stream: Stream,
    /// The file, if offsets in the text are offsets in it.
    plain: Option<OpenFile>,
    pub is_compressed: bool,
    /// How many bytes have been taken from the file.
    consumed: Arc<AtomicU64>,
    /// Read but not yet handed out, and where that starts.
    pub rest: Vec<u8>,
    pub cursor: Cursor,
    pub has_ended: bool,
    /// Whether it ended in the middle of its compression.
    pub is_cut_short: bool,
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|&read| _ = self.1.fetch_add(read as u64, Ordering::Relaxed))
    }
}

/// The first four bytes, or all that come at once, and the stream as it was.
fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = vec![];
    match stream.by_ref().take(4).read_to_end(&mut start) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok((start.clone(), Box::new(Memory::new(start).chain(stream)))),
    }
}

fn read_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::data(format!("it cannot be decompressed: {error}")))
}

impl Text {
    pub fn of_file(file: &OpenFile, formats: &Formats) -> Result<Self> {
        Self::new(Box::new(file.reader(0)), Some(file.clone()), formats)
    }

    /// A stream may say `WouldBlock` when it has nothing for now.
    pub fn new(stream: Stream, file: Option<OpenFile>, formats: &Formats) -> Result<Self> {
        let consumed = Arc::<AtomicU64>::default();
        let (magic, stream) = peek(Box::new(Counted(stream, consumed.clone()))).map_err(read_error)?;
        let (stream, is_compressed): (Stream, _) = match magic[..] {
            [0x1f] | [0x1f, 0x8b, ..] => (Box::new(flate2::read::MultiGzDecoder::new(stream)), true),
            [0x28, 0xb5, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => (Box::new(zstd::Decoder::new(stream)?), true),
            _ => (stream, false),
        };
        let (start, stream, is_cut_short) = match peek(stream) {
            Ok((start, stream)) => (start, stream, false),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (vec![], Box::new(io::empty()) as Stream, true)
            }
            Err(error) => return Err(read_error(error)),
        };
        let encoding = match start[..] {
            [0xff, 0xfe, 0, 0] | [0, 0, ..] => {
                return Err(Error::data("it is not text in UTF-8 or UTF-16").with_hint("save it as UTF-8"));
            }
            [1..=0x7f, 0, _, 0] => Some(UTF_16LE),
            [0, 1..=0x7f, 0, _] => Some(UTF_16BE),
            _ => Encoding::for_bom(&start).map(|(encoding, _)| encoding).or(formats.encoding),
        };
        let encoding = encoding.filter(|&encoding| encoding != UTF_8);
        let stream = match encoding {
            Some(_) => Box::new(DecodeReaderBytesBuilder::new().encoding(encoding).build(stream)),
            None => stream,
        };
        let plain = file.filter(|_| !is_compressed && encoding.is_none());
        let cursor = Cursor::default();
        Ok(Self { stream, plain, is_compressed, consumed, rest: vec![], cursor, has_ended: false, is_cut_short })
    }

    pub fn plain(&self) -> Option<&OpenFile> {
        self.plain.as_ref()
    }

    /// How many bytes of the file are behind the cursor, roughly.
    pub fn progress(&self) -> u64 {
        if self.plain.is_some() { self.cursor.offset } else { self.consumed.load(Ordering::Relaxed) }
    }

    /// Reads until `bytes` wait to be handed out, and says whether the stream had them at once.
    pub fn fill(&mut self, bytes: usize) -> Result<bool> {
        let mut missing = bytes.saturating_sub(self.rest.len());
        if self.has_ended || missing == 0 {
            return Ok(true);
        }
        let left =
            self.plain.as_ref().map(|file| file.size().saturating_sub(self.cursor.offset + self.rest.len() as u64));
        missing = left.map_or(missing, |left| missing.min(left as usize + 1));
        if let Some(file) = self.plain.as_ref().filter(|file| file.is_local()) {
            let start = file.size().min(self.cursor.offset + self.rest.len() as u64);
            let end = file.size().min(start + missing as u64);
            self.has_ended = end - start < missing as u64;
            return file.append_range(start..end, &mut self.rest).map(|()| true);
        }
        self.rest.reserve(missing);
        match self.stream.by_ref().take(missing as u64).read_to_end(&mut self.rest) {
            Ok(read) => self.has_ended = read < missing,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (self.has_ended, self.is_cut_short) = (true, true)
            }
            Err(error) => return Err(read_error(error)),
        }
        Ok(true)
    }

    /// Reads the head and finds its layout. A last line without a line end is left out unless the text `is_final`.
    pub fn sniff(
        &mut self,
        syntax: Option<Syntax>,
        formats: &Formats,
        declared: &[&str],
        is_final: bool,
    ) -> Result<Layout> {
        let mut bytes = HEAD_BYTES;
        loop {
            let is_full = self.fill(bytes)?;
            let lines = memchr::memrchr2(b'\n', b'\r', &self.rest).map_or(0, |at| at + 1);
            let is_json = syntax.unwrap_or_else(|| Syntax::of(&self.rest)) == Syntax::Json;
            if lines > 0 || self.has_ended || (is_json && is_full) {
                let head = if is_json || (self.has_ended && is_final) { &self.rest } else { &self.rest[..lines] };
                return Ok(Layout::sniff(head, syntax, &formats.settings, declared)?);
            }
            bytes = self.longer()?;
        }
    }

    /// How much to read when what waits is not yet a whole record.
    fn longer(&self) -> Result<usize> {
        if self.rest.len() >= MAX_RECORD_BYTES {
            let (line, limit) = (self.cursor.passed + 1, MAX_RECORD_BYTES >> 20);
            return Err(Error::limit(format!("the record at line {line} is longer than the limit of {limit} MB"))
                .with_hint("look there for a quote that is never closed, or for missing line ends"));
        }
        Ok((4 * self.rest.len()).clamp(HEAD_BYTES, MAX_RECORD_BYTES))
    }

    /// Goes on to the first record, or to `cursor` if that is further on.
    pub fn advance(&mut self, layout: &Layout, cursor: Cursor) -> Result<()> {
        let first = Cursor { offset: layout.start as u64, passed: layout.lines(&self.rest[..layout.start]) };
        self.cursor = if cursor.offset > first.offset { cursor } else { first };
        let beyond = self.cursor.offset.saturating_sub(self.rest.len() as u64);
        self.rest.drain(..(self.cursor.offset - beyond) as usize);
        match &self.plain {
            _ if beyond == 0 => {}
            Some(file) => self.stream = Box::new(file.reader(self.cursor.offset)),
            None => _ = io::copy(&mut self.stream.by_ref().take(beyond), &mut io::sink()).map_err(read_error)?,
        }
        Ok(())
    }

    /// About `bytes` of whole records. `None` when the text has ended or has nothing for now; what is left then is
    /// in [`rest`](Self::rest).
    pub fn block(&mut self, layout: &Layout, mut bytes: usize) -> Result<Option<Block>> {
        loop {
            let is_full = self.fill(bytes)?;
            match layout.whole_records(&self.rest) {
                0 if self.has_ended || !is_full => return Ok(None),
                0 => bytes = self.longer()?,
                length => return Ok(Some(self.hand_out(layout, length))),
            }
        }
    }

    /// The first `length` bytes that wait.
    pub fn hand_out(&mut self, layout: &Layout, length: usize) -> Block {
        let rest = self.rest.split_off(length);
        let (bytes, start) = (std::mem::replace(&mut self.rest, rest), self.cursor);
        self.cursor = Cursor { offset: start.offset + length as u64, passed: start.passed + layout.lines(&bytes) };
        Block { bytes, start, end: self.cursor, ends_file: self.has_ended && layout.is_filler(&self.rest) }
    }
}
