//! Durations in text: `5m`, `1.5 hours`, `1 day 02:30:00`.

use std::time::Duration;

use sqlparser::tokenizer::Span;

use crate::ast::{Length, Nanos};
use crate::error::{ParseError, Result};

const SECOND: Nanos = 1_000_000_000;
const MINUTE: Nanos = 60 * SECOND;
const HOUR: Nanos = 60 * MINUTE;
const DAY: Nanos = 24 * HOUR;

const fn fixed(nanos: Nanos) -> Length {
    Length::Fixed { nanos, weeks: false }
}

/// Each unit's name, its abbreviations and its length.
const UNITS: [(&str, &[&str], Length); 11] = [
    ("nanoseconds", &["ns"], fixed(1)),
    ("microseconds", &["us", "µs"], fixed(1_000)),
    ("milliseconds", &["ms"], fixed(1_000_000)),
    ("seconds", &["s", "sec", "secs"], fixed(SECOND)),
    ("minutes", &["m", "min", "mins"], fixed(MINUTE)),
    ("hours", &["h", "hr", "hrs"], fixed(HOUR)),
    ("days", &["d"], fixed(DAY)),
    ("weeks", &["w"], Length::Fixed { nanos: 7 * DAY, weeks: true }),
    ("months", &["mon", "mons"], Length::Months(1)),
    ("quarters", &[], Length::Months(3)),
    ("years", &["y"], Length::Months(12)),
];

/// Reads a duration such as `5m`, `1h30m` or `5 minutes`. The result fits an `i64` of nanoseconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let span = Span::empty();
    Ok(Duration::from_nanos(non_negative(parse_length(text, span)?, span)?.unsigned_abs()))
}

pub(crate) fn unit_names() -> impl Iterator<Item = &'static str> {
    UNITS.iter().map(|&(name, ..)| name)
}

/// The plural name and length of the unit that `word` spells.
pub(crate) fn unit(word: &str) -> Option<(&'static str, Length)> {
    let word = word.to_lowercase();
    UNITS
        .iter()
        .find(|(name, short, _)| *name == word || name.strip_suffix('s') == Some(&word) || short.contains(&&*word))
        .map(|&(name, _, length)| (name, length))
}

/// Reads a sum of amounts with units, which may be negative or in months.
pub(crate) fn parse_length(text: &str, span: Span) -> Result<Length> {
    let invalid =
        || ParseError::new(format!("'{text}' is not a duration"), span).hint("write it like '5 minutes' or 5m");
    let too_long =
        || ParseError::new(format!("the duration '{text}' is too long"), span).hint("the limit is 292 years");
    let (mut nanos, mut months, mut weeks) = (0i128, 0i128, true);
    let mut rest = text.trim();
    if rest == "0" {
        return Ok(fixed(0));
    }
    loop {
        let sign = if rest.starts_with('-') { -1 } else { 1 };
        let unsigned = rest.strip_prefix(['-', '+']).unwrap_or(rest);
        let (amount, tail) = split_while(unsigned, |c| c.is_ascii_digit() || c == '.' || c == ':');
        let (word, tail) = split_while(tail.trim_start(), char::is_alphabetic);
        if !amount.contains(|c: char| c.is_ascii_digit()) {
            return Err(invalid());
        }
        if amount.contains(':') && word.is_empty() {
            nanos += sign * i128::from(clock(amount).ok_or_else(invalid)?);
            weeks = false;
        } else {
            let (_, length) = unit(word).ok_or_else(|| invalid().suggest(word, unit_names()))?;
            let (total, each) = match length {
                Length::Fixed { nanos: each, weeks: is_week } => {
                    weeks &= is_week;
                    (&mut nanos, each)
                }
                Length::Months(each) => (&mut months, each.into()),
            };
            let scaled = scale(amount, each).ok_or_else(invalid)?;
            *total += sign * i128::from(Nanos::try_from(scaled).map_err(|_| too_long())?);
        }
        rest = tail.trim_start();
        if rest.is_empty() {
            break;
        }
    }
    match (months, nanos) {
        (0, _) => Ok(Length::Fixed { nanos: nanos.try_into().map_err(|_| too_long())?, weeks }),
        (..0, _) => Err(ParseError::new("a number of months must be positive", span)),
        (..=3504, 0) => Ok(Length::Months(months as u32)),
        (_, 0) => Err(too_long()),
        _ => Err(ParseError::new(format!("'{text}' mixes months with units of a fixed length"), span)),
    }
}

/// The nanoseconds of a length that is not in months.
pub(crate) fn nanos(length: Length, span: Span) -> Result<Nanos> {
    match length {
        Length::Fixed { nanos, .. } => Ok(nanos),
        Length::Months(_) => Err(ParseError::new("months and years have no fixed length, which is needed here", span)
            .hint("give the duration in days")),
    }
}

/// The nanoseconds of a length that is neither in months nor negative.
pub(crate) fn non_negative(length: Length, span: Span) -> Result<Nanos> {
    match nanos(length, span)? {
        ..0 => Err(ParseError::new("this duration must be zero or positive", span)),
        nanos => Ok(nanos),
    }
}

/// Reads `HH:MM[:SS[.fraction]]` as nanoseconds after midnight.
pub(crate) fn time_of_day(text: &str) -> Option<Nanos> {
    clock(text.trim()).filter(|&nanos| nanos < DAY)
}

fn clock(text: &str) -> Option<Nanos> {
    let mut parts = text.splitn(3, ':');
    let hours: u32 = parts.next()?.parse().ok()?;
    let minutes: u8 = parts.next()?.parse().ok().filter(|&minutes| minutes < 60)?;
    let seconds = Nanos::try_from(scale(parts.next().unwrap_or("0"), SECOND)?).ok().filter(|&nanos| nanos < MINUTE)?;
    HOUR.checked_mul(hours.into())?.checked_add(MINUTE * Nanos::from(minutes) + seconds)
}

/// The decimal `amount` times `each`, if that is a whole number. Saturates.
fn scale(amount: &str, each: Nanos) -> Option<u128> {
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    let fraction = fraction.trim_end_matches('0');
    let digits = |text: &str| {
        text.chars().try_fold(0u128, |sum, c| Some(sum.saturating_mul(10).saturating_add(c.to_digit(10)?.into())))
    };
    let each = u128::from(each.unsigned_abs());
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let part = digits(fraction)?.checked_mul(each).filter(|part| part % divisor == 0 && !amount.is_empty())?;
    Some(digits(whole)?.saturating_mul(each).saturating_add(part / divisor))
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}
