//! Dates and timestamps as they are written.

use chrono::format::{Item, Parsed, StrftimeItems};

use super::number::{Mark, natural, respell, scaled};

const SECOND: i128 = 1_000_000_000;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// How to read `05/06/2024`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    DayFirst,
    MonthFirst,
}

/// An instant in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Moment {
    pub seconds: i64,
    pub nanos: u32,
    /// Whether a time of day was written.
    pub has_time: bool,
}

/// The `timestamp_format` option.
#[derive(Debug, Clone)]
pub enum TimeFormat {
    /// A count since 1970, in units of `10^-digits` seconds.
    Epoch {
        digits: i32,
    },
    Pattern {
        items: Vec<Item<'static>>,
        order: Option<Order>,
    },
}

impl TimeFormat {
    pub fn new(text: &str) -> Option<Self> {
        if let Some(unit) = ["epoch", "epoch_ms", "epoch_us", "epoch_ns"].iter().position(|name| *name == text) {
            return Some(Self::Epoch { digits: 3 * unit as i32 });
        }
        // Python and DuckDB mean a fraction by `.%f`, where chrono would count nanoseconds.
        let pattern = text.replace(".%f", "%.f").replace(".%g", "%.f").replace("%z", "%#z");
        let items = StrftimeItems::new(&pattern).parse_to_owned().ok().filter(|_| text.contains('%'))?;
        let place = |letter: char| text.replace("%-", "%").find(&format!("%{letter}"));
        let order = match (place('d').or(place('e')), place('m')) {
            (Some(day), Some(month)) if place('Y').or(place('y')).is_none_or(|year| year > day) => {
                Some(if day < month { Order::DayFirst } else { Order::MonthFirst })
            }
            _ => None,
        };
        Some(Self::Pattern { items, order })
    }

    pub fn order(&self) -> Option<Order> {
        if let Self::Pattern { order, .. } = self { *order } else { None }
    }

    pub fn read(&self, text: &[u8]) -> Option<Moment> {
        let items = match self {
            Self::Pattern { items, .. } => items,
            Self::Epoch { digits } => {
                let nanos = scaled(&respell(text, Mark::Point)?, 9 - digits)?;
                let seconds = nanos.div_euclid(SECOND).try_into().ok()?;
                return Some(Moment { seconds, nanos: nanos.rem_euclid(SECOND) as u32, has_time: true });
            }
        };
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, str::from_utf8(text).ok()?, items.iter()).ok()?;
        let has_time = parsed.hour_mod_12().is_some() || parsed.timestamp().is_some();
        if parsed.timestamp().is_none() {
            // Setting a field that was read fails, and leaves it as it is.
            let _ = (parsed.set_minute(0), (!has_time).then(|| parsed.set_hour(0)));
        }
        let offset = parsed.offset().unwrap_or(0);
        let local = parsed.to_naive_datetime_with_offset(offset).ok()?.and_utc();
        let nanos = local.timestamp_subsec_nanos();
        Some(Moment { seconds: local.timestamp() - i64::from(offset), nanos, has_time })
    }
}

/// Nanoseconds since 1970 of a timestamp that reads only one way.
pub fn parse_instant(text: &str) -> Option<i128> {
    let text = text.trim().as_bytes();
    let moment =
        iso(text).or_else(|| match [Order::DayFirst, Order::MonthFirst].map(|order| spelled(text, order)) {
            [Some(one), Some(other)] if one != other => None,
            [one, other] => one.or(other),
        })?;
    Some(i128::from(moment.seconds) * SECOND + i128::from(moment.nanos))
}

/// Whether a timestamp says how it stands to UTC.
pub fn has_offset(text: &str) -> bool {
    let rest = |order| Some(on_the_clock(text.trim().as_bytes(), order)?.1.0);
    rest(Order::DayFirst).or_else(|| rest(Order::MonthFirst)).is_some_and(|rest| !rest.is_empty())
}

#[inline(always)]
fn two(tens: u8, ones: u8) -> Option<u32> {
    let (tens, ones) = (tens.wrapping_sub(b'0'), ones.wrapping_sub(b'0'));
    (tens < 10 && ones < 10).then(|| u32::from(tens) * 10 + u32::from(ones))
}

#[inline(always)]
fn midnight(year: u32, month: u32, day: u32) -> Option<i64> {
    const DAYS_BEFORE: [u32; 13] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365];
    let (before, after) = (*DAYS_BEFORE.get(month.wrapping_sub(1) as usize)?, *DAYS_BEFORE.get(month as usize)?);
    let is_leap_day = || (month, day) == (2, 29) && year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 });
    if !(1..=after - before).contains(&day) && !is_leap_day() {
        return None;
    }
    // Counting from 400 years earlier, which have 146,097 days, keeps January of the year 0 from going below zero.
    let leaping = year + 400 - u32::from(month <= 2);
    let days = (year + 400) * 365 + leaping / 4 - leaping / 100 + leaping / 400 + before + day;
    Some((i64::from(days) - 146_097 - 719_528) * 86_400)
}

/// The fast path: `2024-05-13`, or that and `T10:00:00` with any fraction and offset.
#[inline(always)]
pub fn iso(text: &[u8]) -> Option<Moment> {
    let &[y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1, ref rest @ ..] = text else { return None };
    let date = midnight(two(y0, y1)? * 100 + two(y2, y3)?, two(m0, m1)?, two(d0, d1)?)?;
    let &[b'T' | b' ', h0, h1, b':', m0, m1, b':', s0, s1, ref rest @ ..] = rest else {
        return rest.is_empty().then_some(Moment { seconds: date, nanos: 0, has_time: false });
    };
    let in_utc = match rest.strip_suffix(b"Z").unwrap_or(rest) {
        [] => Some(0),
        [b'.', digits @ ..] => {
            const NANOS: [u32; 10] = [0, 100_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1_000, 100, 10, 1];
            NANOS.get(digits.len()).and_then(|nanos| Some(nanos * natural(digits)? as u32))
        }
        _ => None,
    };
    let (nanos, offset) = in_utc.map(|nanos| (nanos, 0)).or_else(|| Scanner(rest).fraction_and_zone())?;
    Some(Moment { seconds: date + clock(two(h0, h1)?, two(m0, m1)?, two(s0, s1)?)? - offset, nanos, has_time: true })
}

/// A leap second counts as the first of the next minute, and 24:00 as the next midnight.
#[inline(always)]
fn clock(hour: u32, minute: u32, second: u32) -> Option<i64> {
    let seconds = hour * 3600 + minute * 60 + second;
    (minute < 60 && second <= 60 && seconds <= 86_400).then_some(seconds.into())
}

/// Any usual spelling. `order` matters only where day and month are both numbers and come before the year.
pub fn spelled(text: &[u8], order: Order) -> Option<Moment> {
    let (local, mut rest) = on_the_clock(text, order)?;
    Some(Moment { seconds: local.seconds - rest.zone()?, ..local })
}

/// The date and the time of day as if they were in UTC, and what follows them.
fn on_the_clock(text: &[u8], order: Order) -> Option<(Moment, Scanner<'_>)> {
    let mut text = Scanner(text);
    let date = text.date(order)?;
    if text.0.is_empty() {
        return Some((Moment { seconds: date, nanos: 0, has_time: false }, text));
    }
    text.skip(b"Tt ,:_").then_some(())?;
    let (mut hour, minute, second) = match text.number()? {
        (time, 6) => (time / 10_000, time / 100 % 100, time % 100),
        (hour, 1 | 2) if text.eat(b":") => (hour, text.digits(2)?, if text.eat(b":") { text.digits(2)? } else { 0 }),
        _ => return None,
    };
    let nanos = text.fraction()?;
    text.space();
    if let Some(half) = text.word(&["am", "pm"]) {
        hour = (1..=12).contains(&hour).then_some(hour % 12 + 12 * half)?;
    }
    Some((Moment { seconds: date + clock(hour, minute, second)?, nanos, has_time: true }, text))
}

/// The text that is left.
struct Scanner<'a>(&'a [u8]);

impl Scanner<'_> {
    #[inline]
    fn eat(&mut self, any: &[u8]) -> bool {
        self.0.split_first().filter(|(first, _)| any.contains(first)).map(|(_, rest)| self.0 = rest).is_some()
    }

    fn skip(&mut self, any: &[u8]) -> bool {
        std::iter::from_fn(|| self.eat(any).then_some(())).count() > 0
    }

    fn space(&mut self) {
        self.0 = self.0.strip_prefix("\u{202f}".as_bytes()).unwrap_or(self.0).trim_ascii_start();
    }

    /// Up to nine digits, and how many there were.
    #[inline]
    fn number(&mut self) -> Option<(u32, usize)> {
        let length = self.0.iter().take(9).take_while(|byte| byte.is_ascii_digit()).count();
        let digits = self.0.split_off(..length).filter(|_| length > 0)?;
        Some((digits.iter().fold(0, |value, digit| value * 10 + u32::from(digit - b'0')), length))
    }

    fn digits(&mut self, length: usize) -> Option<u32> {
        self.number().filter(|number| number.1 == length).map(|number| number.0)
    }

    fn day_or_month(&mut self) -> Option<u32> {
        self.number().filter(|number| number.1 <= 2).map(|number| number.0)
    }

    /// Which of `words` comes next, whole or cut to three letters or more.
    fn word(&mut self, words: &[&str]) -> Option<u32> {
        let (letters, rest) = self.0.split_at(self.0.iter().take_while(|byte| byte.is_ascii_alphabetic()).count());
        let is_meant = |word: &&str| {
            let start = word.as_bytes().get(..letters.len());
            letters.len() >= word.len().min(3) && start.is_some_and(|start| start.eq_ignore_ascii_case(letters))
        };
        words.iter().position(is_meant).inspect(|_| self.0 = rest).map(|index| index as u32)
    }

    #[inline]
    fn fraction(&mut self) -> Option<u32> {
        if !self.eat(b".,") {
            return Some(0);
        }
        let (value, length) = self.number()?;
        while self.eat(b"0") {}
        Some(value * 10_u32.pow(9 - length as u32))
    }

    #[inline(never)]
    fn fraction_and_zone(&mut self) -> Option<(u32, i64)> {
        Some((self.fraction()?, self.zone()?))
    }

    /// The offset in seconds, which must end the text.
    fn zone(&mut self) -> Option<i64> {
        self.space();
        self.word(&["z", "utc", "gmt"]);
        let sign = if self.0.starts_with(b"-") { -1 } else { 1 };
        if !self.eat(b"+-") {
            return self.0.is_empty().then_some(0);
        }
        let (hours, minutes) = match self.number()? {
            (both, 4) => (both / 100, both % 100),
            (hours, 1 | 2) => (hours, if self.eat(b":") { self.digits(2)? } else { 0 }),
            _ => return None,
        };
        self.space();
        self.word(&["utc"]);
        clock(hours, minutes, 0).filter(|_| self.0.is_empty()).map(|seconds| sign * seconds)
    }

    fn date(&mut self, order: Order) -> Option<i64> {
        const BETWEEN: &[u8] = b" ,.-/";
        const ORDINALS: [&str; 4] = ["st", "nd", "rd", "th"];
        if self.word(&WEEKDAYS).is_some() {
            self.skip(BETWEEN);
        }
        if let Some(month) = self.word(&MONTHS) {
            self.skip(BETWEEN);
            let day = self.day_or_month()?;
            self.word(&ORDINALS);
            self.skip(BETWEEN);
            return midnight(self.digits(4)?, month + 1, day);
        }
        let (first, length) = self.number()?;
        if length == 8 {
            return midnight(first / 10_000, first / 100 % 100, first % 100);
        }
        self.word(&ORDINALS);
        let separator = *self.0.first()?;
        self.skip(BETWEEN);
        if let Some(month) = self.word(&MONTHS) {
            self.skip(BETWEEN);
            return match (length, self.number()?) {
                (4, (day, 1 | 2)) => midnight(first, month + 1, day),
                (1 | 2, (year, 4)) => midnight(year, month + 1, first),
                (1 | 2, (year, 2)) => midnight(year + if year < 69 { 2000 } else { 1900 }, month + 1, first),
                _ => None,
            };
        }
        let second = self.day_or_month()?;
        (b"-/.".contains(&separator) && self.eat(&[separator])).then(|| self.space())?;
        match (length, order) {
            (4, _) => midnight(first, second, self.day_or_month()?),
            (1 | 2, Order::DayFirst) => midnight(self.digits(4)?, second, first),
            (1 | 2, Order::MonthFirst) => midnight(self.digits(4)?, first, second),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn days_are_counted_as_in_the_calendar() {
        for year in [0, 1, 4, 1600, 1900, 1969, 1970, 2000, 2023, 2024, 2100, 9999] {
            for (month, day) in (0..=13).flat_map(|month| (0..=32).map(move |day| (month, day))) {
                let date = chrono::NaiveDate::from_ymd_opt(year as i32, month, day);
                let expected = date.map(|date| date.and_time(chrono::NaiveTime::MIN).and_utc().timestamp());
                assert_eq!(super::midnight(year, month, day), expected, "{year}-{month}-{day}");
            }
        }
    }
}
