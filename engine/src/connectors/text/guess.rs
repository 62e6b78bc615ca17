//! What the values of one column look like, and so which type and spelling it has.

use std::ops::{Index, IndexMut};

use arrow::datatypes::{DataType, Field, TimeUnit};

use super::cells::{Cell, Kind, trim};
use super::convert::Spelling;
use super::json::{self, Keys};
use super::moment::{self, Moment, Order, TimeFormat};
use super::number::{Mark, could_be_grouped, plain_integer, respell};
use super::{Settings, match_names};

/// An object with more keys than this is a map rather than a record, and stays JSON text.
const MOST_FIELDS: usize = 200;
/// So does anything nested deeper than this.
const DEEPEST: usize = 16;
/// This many texts settle that a column is text.
const ENOUGH_TEXTS: u64 = 64;

/// What is counted. A value is of one of the kinds up to `Text`, and may add to those after it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seen {
    Boolean,
    Integer,
    /// An integer beyond 64 bits.
    Huge,
    Fraction,
    /// `1.234`
    PointEitherWay,
    /// `1,234`
    CommaEitherWay,
    Date,
    Timestamp,
    Object,
    Array,
    Text,
    /// A number that is more likely something else when there are no others: `555 123 456`, `10.100.200.250`, `(1)`.
    Doubtful,

    DecimalPoint,
    DecimalComma,
    DayFirst,
    MonthFirst,
    DateEitherWay,
    Nanoseconds,
    /// Beyond the range of nanosecond timestamps.
    FarOff,
}

use Seen::*;

#[derive(Debug, Clone, Default)]
pub struct Guess {
    counts: [u64; FarOff as usize + 1],
    /// The first text, and the first value that reads two ways.
    pub text: Option<Vec<u8>>,
    pub either_way: Option<Vec<u8>>,
    fields: Vec<(String, Guess)>,
    item: Option<Box<Guess>>,
}

impl Index<Seen> for Guess {
    type Output = u64;

    fn index(&self, seen: Seen) -> &u64 {
        &self.counts[seen as usize]
    }
}

impl IndexMut<Seen> for Guess {
    fn index_mut(&mut self, seen: Seen) -> &mut u64 {
        &mut self.counts[seen as usize]
    }
}

/// The type of one word, such as the value in a folder's name.
pub fn word_type(word: &str) -> DataType {
    let guess = Guess::of(word.as_bytes(), &[Cell::new(0, word.len(), Kind::Bare)], &Settings::default(), 0);
    if guess[CommaEitherWay] + guess[DecimalComma] + guess[DayFirst] + guess[MonthFirst] + guess[DateEitherWay] > 0 {
        return DataType::Utf8View;
    }
    guess.data_type(Spelling::default())
}

/// Adds named guesses to others, by name in any case.
pub fn merge_named(known: &mut Vec<(String, Guess)>, more: Vec<(String, Guess)>) {
    let names = |guesses: &[(String, Guess)]| guesses.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
    for (place, (name, guess)) in match_names(&names(&more), &names(known)).into_iter().zip(more) {
        match place {
            Some(place) => known[place].1.merge(guess),
            None => known.push((name, guess)),
        }
    }
}

impl Guess {
    pub fn of(block: &[u8], cells: &[Cell], settings: &Settings, depth: usize) -> Self {
        let mut guess = Self::default();
        let (mut keys, mut fields, mut items) = (Keys::discovering(), vec![], vec![]);
        for &cell in cells {
            let raw = cell.raw(block);
            let kind = match cell.kind {
                Kind::Missing => continue,
                Kind::Nested if depth >= DEEPEST || keys.names.len() > MOST_FIELDS => Text,
                Kind::Nested if raw[0] == b'{' => {
                    keys.read(block, cell.start as usize, guess[Object] as usize, &mut fields).map_or(Text, |_| Object)
                }
                Kind::Nested => json::items(block, cell.start as usize, 1, |c| items.push(c)).map_or(Text, |_| Array),
                _ => match guess.scalar(cell, trim(&cell.value(block)), settings) {
                    Some(kind) => kind,
                    None => continue,
                },
            };
            guess[kind] += 1;
            if kind == Text {
                guess.text.get_or_insert_with(|| raw[..raw.len().min(400)].to_vec());
                if guess[Text] >= ENOUGH_TEXTS && guess[Text] * 2 > guess.values() {
                    break;
                }
            }
        }
        if guess[Text] == 0 {
            let inner = |cells: &Vec<Cell>| Self::of(block, cells, settings, depth + 1);
            guess.fields = keys.names.into_iter().zip(fields.iter().map(inner)).collect();
            guess.item = (guess[Array] > 0).then(|| inner(&items).into());
        }
        guess
    }

    /// The kind of a value, unless it is NULL.
    #[inline]
    fn scalar(&mut self, cell: Cell, value: &[u8], settings: &Settings) -> Option<Seen> {
        if settings.is_null(value) {
            return None;
        }
        if let Some(format @ TimeFormat::Pattern { .. }) = &settings.time_format
            && let Some(moment) = format.read(value)
        {
            return Some(self.moment(moment));
        }
        if let Some(moment) = moment::iso(value) {
            return Some(self.moment(moment));
        }
        let number = if cell.is_json_string() { None } else { self.number(cell, value) };
        Some(number.or_else(|| self.spelled_moment(value)).unwrap_or(Text))
    }

    #[inline]
    fn number(&mut self, cell: Cell, value: &[u8]) -> Option<Seen> {
        let digits = value.strip_prefix(b"-").unwrap_or(value);
        // Leading zeros mark an identifier, and a plus before many digits a telephone number.
        if matches!(digits, [b'0', b'0'..=b'9', ..]) || (value[0] == b'+' && value.len() > 8 && !value.contains(&b'.'))
        {
            return None;
        }
        if plain_integer(value).is_some() {
            return Some(Integer);
        }
        if value.eq_ignore_ascii_case(b"true") || value.eq_ignore_ascii_case(b"false") {
            return Some(Boolean);
        }
        if let Ok(float) = lexical_core::parse::<f64>(value) {
            let has_point = value.contains(&b'.');
            if !value.iter().any(u8::is_ascii_digit) {
                self[Doubtful] += u64::from(cell.kind != Kind::Literal);
                return Some(Fraction);
            } else if !float.is_finite() {
                return None;
            } else if cell.kind != Kind::Literal && could_be_grouped(value) {
                return Some(PointEitherWay);
            }
            self[DecimalPoint] += u64::from(has_point && cell.kind != Kind::Literal);
            return if has_point { Some(Fraction) } else { whole_kind(str::from_utf8(value).ok()?) };
        }
        if !value.iter().any(u8::is_ascii_digit) {
            return None;
        }
        let (plain, evidence) = match (respell(value, Mark::Point), respell(value, Mark::Comma)) {
            (Some(one), Some(other)) if one == other && !one.contains('.') => (one, None),
            (Some(_), Some(_)) if value.contains(&b'.') => return Some(PointEitherWay),
            (Some(_), Some(_)) => {
                self.either_way.get_or_insert_with(|| value.to_vec());
                return Some(CommaEitherWay);
            }
            (Some(plain), None) => (plain, Some(DecimalPoint)),
            (None, plain) => (plain?, Some(DecimalComma)),
        };
        let is_doubtful = !plain.contains('.') && value.iter().any(|byte| b" .(".contains(byte));
        if is_doubtful || value.ends_with(b"-") {
            self[Doubtful] += 1;
        }
        if let Some(evidence) = evidence {
            self[evidence] += 1;
        }
        whole_kind(&plain)
    }

    fn spelled_moment(&mut self, value: &[u8]) -> Option<Seen> {
        let readings = [Order::DayFirst, Order::MonthFirst].map(|order| moment::spelled(value, order));
        match readings {
            // Eight digits are a date only where the column is declared as one.
            _ if value.iter().all(u8::is_ascii_digit) => return None,
            [Some(one), Some(other)] if one != other => {
                self[DateEitherWay] += 1;
                self.either_way.get_or_insert_with(|| value.to_vec());
            }
            [Some(_), None] => self[DayFirst] += 1,
            [None, Some(_)] => self[MonthFirst] += 1,
            _ => {}
        }
        Some(self.moment(readings[0].or(readings[1])?))
    }

    #[inline]
    fn moment(&mut self, moment: Moment) -> Seen {
        self[Nanoseconds] += u64::from(!moment.nanos.is_multiple_of(1000));
        self[FarOff] += u64::from(moment.seconds.unsigned_abs() > 9_223_372_035);
        if moment.has_time { Timestamp } else { Date }
    }

    fn merge(&mut self, other: Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.text = self.text.take().or(other.text);
        self.either_way = self.either_way.take().or(other.either_way);
        if self.fields.len() <= MOST_FIELDS {
            merge_named(&mut self.fields, other.fields);
        }
        if let Some(item) = other.item {
            self.item.get_or_insert_default().merge(*item);
        }
    }

    /// How many values there were, NULLs aside.
    pub fn values(&self) -> u64 {
        self.counts[..=Text as usize].iter().sum()
    }

    pub fn numbers(&self) -> u64 {
        self.counts[Integer as usize..=CommaEitherWay as usize].iter().sum()
    }

    /// Whether it holds numbers and nothing else.
    pub fn is_numeric(&self) -> bool {
        self.numbers() == self.values() && self.numbers() > self[Doubtful]
    }

    /// The spelling that most of its values show.
    pub fn spelling(&self) -> Spelling {
        fn most<T>(one: (u64, T), other: (u64, T)) -> Option<T> {
            (one.0 != other.0).then_some(if one.0 > other.0 { one.1 } else { other.1 })
        }
        let mark = most((self[DecimalPoint], Mark::Point), (self[DecimalComma], Mark::Comma));
        let order = most((self[DayFirst], Order::DayFirst), (self[MonthFirst], Order::MonthFirst));
        // Where both orders occur, no date that reads two ways can be trusted.
        Spelling { mark, order: order.filter(|_| self[DayFirst] == 0 || self[MonthFirst] == 0) }
    }

    /// The narrowest type that holds every value; `Null` if there was none.
    pub fn data_type(&self, spelling: Spelling) -> DataType {
        let all = |count: u64| count == self.values();
        let (point, comma) = (spelling.mark != Some(Mark::Comma), spelling.mark != Some(Mark::Point));
        let contradicts =
            (self[DecimalPoint] > 0 && (!point || self[DecimalComma] > 0)) || (self[DecimalComma] > 0 && !comma);
        if all(0) {
            DataType::Null
        } else if all(self[Boolean]) {
            DataType::Boolean
        } else if self.is_numeric() && !contradicts {
            if self[Fraction] > 0 || (point && self[PointEitherWay] > 0) || (comma && self[CommaEitherWay] > 0) {
                DataType::Float64
            } else if self[Huge] > 0 {
                DataType::Decimal128(38, 0)
            } else {
                DataType::Int64
            }
        } else if all(self[Date]) {
            DataType::Date32
        } else if all(self[Date] + self[Timestamp]) && (self[Nanoseconds] == 0 || self[FarOff] == 0) {
            DataType::Timestamp(if self[Nanoseconds] > 0 { TimeUnit::Nanosecond } else { TimeUnit::Microsecond }, None)
        } else if all(self[Object]) && self.fields.len() <= MOST_FIELDS {
            DataType::Struct(
                self.fields.iter().map(|(name, guess)| Field::new(name, guess.inner_type(), true)).collect(),
            )
        } else if let Some(item) = self.item.as_ref().filter(|_| all(self[Array])) {
            DataType::new_list(item.inner_type(), true)
        } else {
            DataType::Utf8View
        }
    }

    /// Spellings are not worked out inside objects and arrays, so there a date that reads two ways is text.
    fn inner_type(&self) -> DataType {
        if self[DateEitherWay] > 0 { DataType::Utf8View } else { self.data_type(Spelling::default()) }
    }
}

fn whole_kind(plain: &str) -> Option<Seen> {
    match plain.parse::<i128>() {
        Ok(whole) if i64::try_from(whole).is_ok() => Some(Integer),
        Ok(whole) if whole.unsigned_abs() < 10_u128.pow(38) => Some(Huge),
        _ => plain.contains(['.', 'e', 'E']).then_some(Fraction),
    }
}
