//! Functions of short texts, for which setting up a search for each costs more than the search.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, NullBufferBuilder, StringArray, StringViewArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use parking_lot::Mutex;
use regex::Regex;

use super::Kernel;
use super::memo::Memo;
use crate::connectors::text::matches;

/// Visits each place of `needle` in `text`, for as long as `visit` wants more.
#[inline(always)]
fn each_place(text: &[u8], needle: u8, mut visit: impl FnMut(usize) -> bool) {
    let mut visit_bits = |start: usize, mut bits: u64| {
        while bits != 0 && visit(start + bits.trailing_zeros() as usize) {
            bits &= bits - 1;
        }
        bits == 0
    };
    if text.len() < 16 {
        visit_bits(0, text.iter().rfold(0, |bits, &byte| bits << 1 | u64::from(byte == needle)));
        return;
    }
    for start in (0..text.len()).step_by(64) {
        // The parts past the end fall back on the last bytes, so that the length decides no branch.
        let bits = [0, 16, 32, 48].into_iter().fold(0, |bits, offset| {
            let at = (start + offset).min(text.len() - 16);
            let hits = text[at..].first_chunk().map_or(0, |part| u64::from(matches(part, [needle])));
            bits | hits << at.saturating_sub(start) >> start.saturating_sub(at)
        });
        if !visit_bits(start, bits) {
            return;
        }
    }
}

/// The view of `part` of `text`, whose own is `view`.
#[inline(always)]
fn view_of(view: u128, text: &[u8], part: Range<usize>) -> u128 {
    let (bytes, length) = (&text[part.clone()], part.len());
    if let Some(prefix) = bytes.first_chunk().filter(|_| length > 12) {
        let place = (view >> 64 << 64) + ((part.start as u128) << 96);
        return place | u128::from(u32::from_le_bytes(*prefix)) << 32 | length as u128;
    }
    let inlined = match text[part.start..].first_chunk() {
        Some(window) => u128::from_le_bytes(*window) & ((1 << (8 * length)) - 1),
        None => bytes.iter().rfold(0, |inlined, &byte| inlined << 8 | u128::from(byte)),
    };
    inlined << 32 | length as u128
}

/// Parts of `texts`, which share its memory.
///
/// # Safety
///
/// Each view must be of whole characters of one of them.
unsafe fn parts_of(texts: &StringViewArray, views: Vec<u128>, nulls: Option<NullBuffer>) -> ArrayRef {
    // SAFETY: as the caller promises.
    Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), texts.data_buffers().to_vec(), nulls) })
}

pub fn split_part(delimiter: &str, position: i64) -> Option<Kernel> {
    let (&[delimiter], Ok(position @ 1..)) = (delimiter.as_bytes(), usize::try_from(position)) else { return None };
    Some(Arc::new(move |texts, _| {
        let texts = texts.as_string_view();
        let part = |(row, &view): (usize, &u128)| {
            let text = if texts.is_valid(row) { texts.value(row).as_bytes() } else { &[] };
            let (mut number, mut part) = (1, 0..text.len());
            each_place(text, delimiter, |place| {
                let goes_on = number < position;
                if goes_on {
                    (number, part.start) = (number + 1, place + 1)
                } else {
                    part.end = place
                }
                goes_on
            });
            if number == position { view_of(view, text, part) } else { 0 }
        };
        let views = texts.views().iter().enumerate().map(part).collect();
        // SAFETY: a delimiter of one byte is a whole character.
        Ok(Some(unsafe { parts_of(texts, views, texts.nulls().cloned()) }))
    }))
}

/// `regexp_match(text, pattern)[position]`, without the list.
pub fn group(pattern: &str, position: i64) -> Option<Kernel> {
    let regex = Regex::new(pattern).ok().filter(|_| !pattern.is_empty())?;
    let skipped = usize::try_from(position).ok()?.checked_sub(1)?;
    // The list has the groups that took part, or the whole match where the pattern has none.
    let groups = usize::from(regex.captures_len() > 1)..regex.captures_len();
    let memos = Mutex::new(Vec::<Memo>::new());
    Some(Arc::new(move |texts, _| {
        let (texts, mut places) = (texts.as_string_view(), regex.capture_locations());
        let mut memo = memos.lock().pop().unwrap_or_default();
        let mut nulls = NullBufferBuilder::new(texts.len());
        let part = |(text, &view): (Option<&str>, &u128)| {
            let view = text.and_then(|text| {
                let (start, end) = memo.get(text, || {
                    regex.captures_read(&mut places, text)?;
                    groups.clone().filter_map(|group| places.get(group)).nth(skipped)
                })?;
                Some(view_of(view, text.as_bytes(), start..end))
            });
            nulls.append(view.is_some());
            view.unwrap_or(0)
        };
        let views = texts.iter().zip(texts.views().iter()).map(part).collect();
        memos.lock().push(memo);
        // SAFETY: a pattern over text matches whole characters.
        Ok(Some(unsafe { parts_of(texts, views, nulls.finish()) }))
    }))
}

pub fn replace(from: &str, to: &str) -> Option<Kernel> {
    let (&[from], to) = (from.as_bytes(), to.as_bytes().to_vec()) else { return None };
    Some(Arc::new(move |texts, _| {
        let texts = texts.as_string_view();
        let mut bytes = Vec::with_capacity(texts.lengths().map(|length| length as usize).sum());
        let mut ends = Vec::with_capacity(texts.len() + 1);
        ends.push(0);
        for text in texts {
            let (text, mut copied) = (text.unwrap_or_default().as_bytes(), 0);
            each_place(text, from, |place| {
                bytes.extend_from_slice(&text[copied..place]);
                if !to.is_empty() {
                    bytes.extend_from_slice(&to);
                }
                copied = place + 1;
                true
            });
            bytes.extend_from_slice(&text[copied..]);
            let Ok(end) = i32::try_from(bytes.len()) else { return Ok(None) };
            ends.push(end);
        }
        // SAFETY: whole characters were replaced by whole characters, and the offsets are the ends of the texts.
        let replaced =
            unsafe { StringArray::new_unchecked(OffsetBuffer::new(ends.into()), bytes.into(), texts.nulls().cloned()) };
        Ok(Some(Arc::new(replaced) as ArrayRef))
    }))
}

pub fn character_length() -> Kernel {
    Arc::new(|texts, _| {
        let Some(texts) = texts.as_string_view_opt() else { return Ok(None) };
        let length = |text: Option<&str>| {
            let text = text.unwrap_or_default();
            let (parts, last) = (text.as_bytes().as_chunks().0, text.as_bytes().last_chunk());
            let is_ascii = match last {
                Some(last) => {
                    let bits =
                        parts.iter().fold(u128::from_le_bytes(*last), |bits, part| bits | u128::from_le_bytes(*part));
                    bits & u128::from_le_bytes([0x80; 16]) == 0
                }
                None => text.is_ascii(),
            };
            (if is_ascii { text.len() } else { text.chars().count() }) as i32
        };
        let lengths: Vec<i32> = texts.iter().map(length).collect();
        Ok(Some(Arc::new(Int32Array::new(lengths.into(), texts.nulls().cloned())) as ArrayRef))
    })
}
