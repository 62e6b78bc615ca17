//! Numbers as they are written: decimal commas, separators between thousands, and accountants' signs.

use super::cells::decoded;

/// What stands before the fraction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mark {
    Point,
    Comma,
}

/// An optional minus and up to 18 digits, which is most integers.
#[inline]
pub fn plain_integer(text: &[u8]) -> Option<i64> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let mut value = 0;
    for digit in digits {
        let digit = digit.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        value = value * 10 + i64::from(digit);
    }
    Some(if digits.len() < text.len() { -value } else { value })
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
