//! Numbers as they are written: decimal commas, separators between thousands, and accountants' signs.

use super::cells::decoded;

/// What stands before the fraction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Point,
    Comma,
}

/// An optional minus and up to 18 digits, which is most integers.
#[inline(always)]
pub fn plain_integer(text: &[u8]) -> Option<i64> {
    match text {
        [b'-', digits @ ..] => natural(digits).map(|value| -value),
        digits => natural(digits),
    }
}

/// From 1 to 18 digits.
#[inline(always)]
pub fn natural(digits: &[u8]) -> Option<i64> {
    match digits.split_last_chunk::<8>() {
        None | Some(([], _)) => up_to_eight(digits),
        Some((high, low)) if high.len() <= 8 => Some(up_to_eight(high)? * 100_000_000 + up_to_eight(low)?),
        Some((high, _)) if high.len() <= 10 => digits
            .iter()
            .try_fold(0, |value, digit| digit.is_ascii_digit().then(|| value * 10 + i64::from(digit - b'0'))),
        Some(_) => None,
    }
}

/// From 1 to 8 digits, read all at once: a loop over them would end where the processor does not expect it.
#[inline(always)]
fn up_to_eight(digits: &[u8]) -> Option<i64> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let count = digits.len();
    let four = |digits: &[u8; 4]| u64::from(u32::from_le_bytes(*digits) ^ u32::from_le_bytes([b'0'; 4]));
    let one = |at: usize| u64::from(digits[at] ^ b'0') << (8 * (8 - count + at));
    // The last digit goes to the highest byte. The parts overlap, where they hold the same.
    let word = match count {
        1..=3 => one(0) | one(count / 2) | one(count - 1),
        4..=8 => four(digits.first_chunk()?) << (8 * (8 - count)) | four(digits.last_chunk()?) << 32,
        _ => return None,
    };
    if (word | word.wrapping_add(ONES * 6)) & (ONES * 0xf0) != 0 {
        return None;
    }
    let pairs = word.wrapping_mul(10 << 8 | 1) >> 8 & 0x00ff_00ff_00ff_00ff;
    let fours = pairs.wrapping_mul(100 << 16 | 1) >> 16 & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000 << 32 | 1) >> 32) as i64)
}

/// Respells a number written with `mark` as `-1234.5e6`.
pub fn respell(text: &[u8], mark: Mark) -> Option<String> {
    let text = decoded(text);
    let bracketed = || text.strip_prefix('(')?.strip_suffix(')');
    let negated = text.strip_prefix(['-', '\u{2212}']).or_else(|| text.strip_suffix('-')).or_else(bracketed);
    let unsigned = negated.or(text.strip_prefix('+')).unwrap_or(&text);
    let (point, other) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).map_or((unsigned, None), |(m, e)| (m, Some(e)));
    let (whole, fraction) = mantissa.split_once(point).map_or((mantissa, None), |(w, f)| (w, Some(f)));
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());

    let mut plain = String::from(if negated.is_some() { "-" } else { "" });
    if let Some(separator) = whole.chars().find(|c| !c.is_ascii_digit()) {
        let groups: Vec<_> = whole.split(separator).collect();
        let [first, middle @ .., last] = &groups[..] else { return None };
        // India groups by two above the first thousand.
        let size = if separator == ',' && middle.first().is_some_and(|group| group.len() == 2) { 2 } else { 3 };
        let is_grouped = [other, ' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'].contains(&separator)
            && exponent.is_none()
            && (1..=size).contains(&first.len())
            && !first.starts_with('0')
            && middle.iter().all(|group| group.len() == size)
            && last.len() == 3
            && groups.iter().all(|group| is_digits(group));
        plain.extend(is_grouped.then_some(groups)?);
    } else if whole.is_empty() && fraction.is_none_or(str::is_empty) {
        return None;
    } else {
        plain += whole;
    }
    if let Some(fraction) = fraction {
        plain.extend([".", is_digits(fraction).then_some(fraction)?]);
    }
    if let Some(exponent) = exponent {
        plain.extend(["e", exponent.parse::<i16>().ok().map(|_| exponent)?]);
    }
    Some(plain)
}

/// A respelled number in units of `10^-scale`, if that is a whole number that fits.
pub fn scaled(plain: &str, scale: i32) -> Option<i128> {
    let (mantissa, exponent) = plain.split_once('e').unwrap_or((plain, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole.trim_start_matches('-'), fraction].concat();
    let significant = digits.trim_end_matches('0');
    if significant.is_empty() {
        return Some(0);
    }
    let zeros = (digits.len() - significant.len()) as i64;
    let shift = exponent.parse::<i64>().ok()? + i64::from(scale) + zeros - fraction.len() as i64;
    let value = significant.parse::<i128>().ok()?.checked_mul(10_i128.checked_pow(shift.try_into().ok()?)?)?;
    Some(if whole.starts_with('-') { -value } else { value })
}

/// Whether `1.234` could be a thousand and more: up to three digits, a point, and three digits.
#[inline]
pub fn could_be_grouped(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    (5..=7).contains(&digits.len()) && digits[digits.len() - 4] == b'.' && digits[0] != b'0'
}

#[cfg(test)]
mod tests {
    #[test]
    fn integers_of_every_length_are_read_and_checked() {
        for length in 0..=20 {
            let digits = &b"90817263549876543210"[..length];
            let expected = str::from_utf8(digits).unwrap().parse::<i64>().ok().filter(|_| length <= 18);
            assert_eq!(super::plain_integer(digits), expected);
            assert_eq!(super::plain_integer(&[b"-", digits].concat()), expected.map(|value| -value));
            for (at, wrong) in (0..length).flat_map(|at| b"/:. \0\xca\xff".map(|wrong| (at, wrong))) {
                assert_eq!(super::plain_integer(&[&digits[..at], &[wrong], &digits[at + 1..]].concat()), None);
            }
        }
    }
}
