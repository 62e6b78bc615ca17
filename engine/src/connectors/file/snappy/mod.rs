//! Decompresses Snappy, which is most of the work of reading numbers from Parquet.
//!
//! In a column of numbers, literals and copies of a few bytes follow each other in no order that a processor could
//! predict. So a copy, and the literal that may be before it, go through one path without a branch.

#[cfg(any(test, fuzzing))]
mod exercise;

use std::hint::select_unpredictable;
use std::ptr;

#[cfg(any(test, fuzzing))]
pub use self::exercise::exercise;

/// The most that one copy gives.
const LONGEST_COPY: usize = 64;
/// The most that a short element gives. So much is moved whatever its length.
const SHORT: usize = 16;

/// What a tag byte says of a copy.
#[derive(Clone, Copy)]
struct Tag {
    /// `u8::MAX` for a literal, and for a copy that is never short.
    length: u8,
    /// The part of a copy's offset that is in the tag.
    offset: u16,
    /// Which bits of the next two bytes are the rest of the offset.
    mask: u16,
}

static TAGS: [Tag; 256] = {
    let mut tags = [Tag { length: u8::MAX, offset: 0, mask: 0 }; 256];
    let mut tag = 0;
    while tag < tags.len() {
        let upper = tag as u8 >> 2;
        match tag & 3 {
            1 => tags[tag] = Tag { length: (upper & 7) + 4, offset: (upper as u16 >> 3) << 8, mask: 0xff },
            2 => tags[tag] = Tag { length: upper + 1, offset: 0, mask: 0xffff },
            _ => {}
        }
        tag += 1;
    }
    tags
};

/// `prefix`, and after it what `compressed` holds. `None` if that is damaged.
pub fn decompress(prefix: &[u8], compressed: &[u8]) -> Option<Vec<u8>> {
    let (header, elements) = compressed.split_at(compressed.iter().take(5).position(|&byte| byte < 0x80)? + 1);
    let length = header.iter().rfold(0, |length: u64, &byte| length << 7 | u64::from(byte & 0x7f));
    // No element gives more than a copy of three bytes does.
    let length = usize::try_from(length).ok().filter(|&length| length / LONGEST_COPY <= elements.len() / 3 + 1)?;
    let mut output = Vec::new();
    output.try_reserve_exact(length.checked_add(prefix.len() + 2 * LONGEST_COPY)?).ok()?;
    output.extend_from_slice(prefix);
    // SAFETY: the room is reserved, and `expand` succeeds only when it has written all of `length`.
    unsafe {
        expand(elements, output.spare_capacity_mut().as_mut_ptr().cast(), length)?;
        output.set_len(prefix.len() + length);
    }
    Some(output)
}

/// Writes the `total` bytes that the elements of `input` must give.
///
/// # Safety
///
/// `output` must have room for `total + 2 * LONGEST_COPY` bytes.
unsafe fn expand(input: &[u8], output: *mut u8, total: usize) -> Option<()> {
    // All of the output before `written` has been written. What lies beyond may be moved about, but is never used.
    let (mut read, mut written) = (0, 0);
    while read < input.len() {
        while read + 2 * SHORT < input.len() && written <= total {
            // SAFETY: twice `SHORT` bytes follow the tag, the output has as much room, and a copy starts within it.
            unsafe {
                let first = usize::from(*input.as_ptr().add(read));
                let is_literal = first & 3 == 0;
                let literal = select_unpredictable(is_literal, (first >> 2) + 1, 0);
                if literal > SHORT {
                    break;
                }
                ptr::copy(input.as_ptr().add(read + 1), output.add(written), SHORT);
                read += select_unpredictable(is_literal, (first >> 2) + 2, 0);
                written += literal;

                let at = input.as_ptr().add(read);
                let tag = usize::from(*at);
                let Tag { length, offset, mask } = TAGS[tag];
                let offset = usize::from(offset | u16::from_le_bytes(at.add(1).cast::<[u8; 2]>().read()) & mask);
                if usize::from(length) > offset.min(SHORT) || offset > written {
                    break;
                }
                ptr::copy(output.add(written - offset), output.add(written), SHORT);
                (read, written) = (read + (tag & 3) + 1, written + usize::from(length));
            }
        }
        let Some((&tag, rest)) = input[read..].split_first() else { break };
        let (room, upper) = (total.checked_sub(written)?, usize::from(tag >> 2));
        let number = |bytes: usize| Some(rest.get(..bytes)?.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte)));
        let (length, offset, trailer) = match tag & 3 {
            0 => {
                let trailer = upper.saturating_sub(59);
                let length = if trailer == 0 { upper + 1 } else { number(trailer)?.checked_add(1)? };
                let literal = rest[trailer..].get(..length).filter(|_| length <= room)?;
                // SAFETY: it fits the room.
                unsafe { ptr::copy_nonoverlapping(literal.as_ptr(), output.add(written), length) };
                (read, written) = (read + 1 + trailer + length, written + length);
                continue;
            }
            1 => ((upper & 7) + 4, (upper >> 3) << 8 | number(1)?, 1),
            2 => (upper + 1, number(2)?, 2),
            _ => (upper + 1, number(4)?, 4),
        };
        if length > room || offset == 0 || offset > written {
            return None;
        }
        // A copy that overlaps itself repeats a pattern, of which each round doubles what is there.
        let mut done = 0;
        while done < length {
            // SAFETY: the source starts within the output, and `done` is less than `LONGEST_COPY`.
            unsafe { ptr::copy(output.add(written - offset), output.add(written + done), LONGEST_COPY) };
            done = 2 * done + offset;
        }
        (read, written) = (read + 1 + trailer, written + length);
    }
    (written == total).then_some(())
}
