//! A block of text split into records and cells, which point into the block.

use std::borrow::Cow;

use super::{Problem, json};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    /// Absent, or JSON's `null`.
    #[default]
    Missing,
    /// A CSV field without quotes.
    Bare,
    Quoted,
    /// A quoted CSV field in which this byte makes the next one literal.
    Escaped(u8),
    /// A JSON number, `true` or `false`.
    Literal,
    String,
    EscapedString,
    /// A JSON object or array.
    Nested,
}

/// Where a value is, without its quotes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cell {
    pub start: u32,
    pub end: u32,
    pub kind: Kind,
}

impl Cell {
    #[inline]
    pub fn new(start: usize, end: usize, kind: Kind) -> Self {
        Self { start: start as u32, end: end as u32, kind }
    }

    /// The value as it is written.
    #[inline]
    pub fn raw(self, block: &[u8]) -> &[u8] {
        &block[self.start as usize..self.end as usize]
    }

    /// The value with its escapes resolved.
    #[inline]
    pub fn value(self, block: &[u8]) -> Cow<'_, [u8]> {
        match self.kind {
            Kind::Escaped(escape) => unescape(self.raw(block), escape).into(),
            Kind::EscapedString => json::unescape(self.raw(block)).into(),
            _ => self.raw(block).into(),
        }
    }

    pub fn is_json_string(self) -> bool {
        matches!(self.kind, Kind::String | Kind::EscapedString)
    }
}

fn unescape(raw: &[u8], escape: u8) -> Vec<u8> {
    let mut value = Vec::with_capacity(raw.len());
    let mut bytes = raw.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        // A backslash before anything else is part of the value, as in a Windows path.
        let escaped = bytes.next_if(|&next| byte == escape && (next == escape || next == b'"'));
        value.push(escaped.unwrap_or(byte));
    }
    value
}

/// Where a record is in its block.
#[derive(Debug, Clone, Copy)]
pub struct Record {
    pub start: u32,
    pub end: u32,
    /// How many lines of the block are above it.
    pub line: u32,
}

/// Why a row is bad.
#[derive(Debug, Clone)]
pub struct Flaw {
    pub row: usize,
    pub problem: Problem,
}

/// The records of a block, with a cell for each in every column. Those of a malformed record are missing.
#[derive(Debug, Default)]
pub struct Table {
    pub columns: Vec<Vec<Cell>>,
    pub records: Vec<Record>,
    pub flaws: Vec<Flaw>,
}

impl Table {
    pub fn new(columns: usize, rows: usize) -> Self {
        let columns = (0..columns).map(|_| Vec::with_capacity(rows)).collect();
        Self { columns, records: Vec::with_capacity(rows), flaws: vec![] }
    }
}

/// A bit for each of `bytes` that is one of `needles`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn matches<const N: usize>(bytes: &[u8; 16], needles: [u8; N]) -> u16 {
    use std::arch::x86_64::*;
    // SAFETY: every such processor has SSE2, and the load is of the array.
    unsafe {
        let (bytes, mut hits) = (_mm_loadu_si128(bytes.as_ptr().cast()), _mm_setzero_si128());
        for needle in needles {
            hits = _mm_or_si128(hits, _mm_cmpeq_epi8(bytes, _mm_set1_epi8(needle as i8)));
        }
        _mm_movemask_epi8(hits) as u16
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub use self::matches_in_words as matches;

/// As [`matches`], eight bytes at a time in a register.
#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
pub fn matches_in_words<const N: usize>(bytes: &[u8; 16], needles: [u8; N]) -> u16 {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    bytes.as_chunks().0.iter().rfold(0, |bits, word| {
        let differs = |needle: u8| {
            let difference = u64::from_le_bytes(*word) ^ (ONES * u64::from(needle));
            difference | ((difference & (ONES * 0x7f)) + ONES * 0x7f)
        };
        let hits = !needles.into_iter().fold(u64::MAX, |misses, needle| misses & differs(needle)) >> 7 & ONES;
        // The product gathers the lowest bit of each byte in its highest byte.
        bits << 8 | (hits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u16
    })
}

/// The first place at or after `from` that holds one of `needles`, or the length of `bytes`.
///
/// Fields are short, so testing them in place beats calling `memchr`.
#[inline(always)]
pub fn find<const N: usize>(bytes: &[u8], mut from: usize, needles: [u8; N]) -> usize {
    while let Some(part) = bytes.get(from..).and_then(|rest| rest.first_chunk()) {
        match matches(part, needles) {
            0 => from += part.len(),
            hits => return from + hits.trailing_zeros() as usize,
        }
    }
    (from..bytes.len()).find(|&at| needles.contains(&bytes[at])).unwrap_or(bytes.len())
}

pub fn count(byte: u8, bytes: &[u8]) -> usize {
    memchr::memchr_iter(byte, bytes).count()
}

/// Without white space at either end, no-break spaces included.
pub fn trim(value: &[u8]) -> &[u8] {
    let value = value.trim_ascii();
    if value.is_ascii() { value } else { str::from_utf8(value).map_or(value, |text| text.trim().as_bytes()) }
}

/// The text of bytes that are UTF-8, or else Windows-1252.
pub fn decoded(value: &[u8]) -> Cow<'_, str> {
    str::from_utf8(value).map_or_else(|_| encoding_rs::WINDOWS_1252.decode_without_bom_handling(value).0, Cow::from)
}
