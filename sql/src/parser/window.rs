//! The streaming `WINDOW` clause, and durations.

use sqlparser::ast::TableWithJoins;
use sqlparser::tokenizer::{Span, Token};

use super::Cursor;
use super::from::operand;
use crate::ast::{Clause, Length, Nanos, TimeZone, WindowKind};
use crate::canonical::Case;
use crate::duration;
use crate::error::{ParseError, Result};

const SHORTEST_MONTH: Nanos = 28 * 24 * 3600 * 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Tumbling,
    Hopping,
    Cumulating,
    Session,
    Boundaries,
}

#[derive(Clone, Copy, PartialEq)]
enum Parameter {
    Size,
    Advance,
    Offset,
    TimeZone,
    Grace,
    Gap,
    MaxDuration,
}

const SHAPES: [(&str, Shape); 6] = [
    ("TUMBLING", Shape::Tumbling),
    ("HOPPING", Shape::Hopping),
    ("SLIDING", Shape::Hopping),
    ("CUMULATING", Shape::Cumulating),
    ("SESSION", Shape::Session),
    ("BOUNDARIES", Shape::Boundaries),
];

const PARAMETERS: [(&str, Parameter); 7] = [
    ("SIZE", Parameter::Size),
    ("ADVANCE BY", Parameter::Advance),
    ("OFFSET", Parameter::Offset),
    ("TIME ZONE", Parameter::TimeZone),
    ("GRACE PERIOD", Parameter::Grace),
    ("GAP", Parameter::Gap),
    ("MAX DURATION", Parameter::MaxDuration),
];

impl Parameter {
    fn name(self) -> &'static str {
        PARAMETERS.iter().find(|(_, parameter)| *parameter == self).map_or("", |(name, _)| name)
    }

    fn applies_to(self, shape: Shape) -> bool {
        match self {
            Self::Size | Self::Offset => matches!(shape, Shape::Tumbling | Shape::Hopping | Shape::Cumulating),
            Self::Advance => matches!(shape, Shape::Hopping | Shape::Cumulating),
            Self::TimeZone => shape != Shape::Session,
            Self::Gap | Self::MaxDuration => shape == Shape::Session,
            Self::Grace => true,
        }
    }
}

/// A size or an advance.
#[derive(Clone, Copy)]
enum Extent {
    Time(Length),
    Rows(u64),
}

/// What stands between a window's parentheses.
#[derive(Default)]
struct Parameters {
    given: Vec<(Parameter, Span)>,
    size: Option<Extent>,
    advance: Option<Extent>,
    offset: Nanos,
    time_zone: Option<TimeZone>,
    grace: Nanos,
    gap: Option<Nanos>,
    max_duration: Option<Nanos>,
    times: std::collections::BTreeSet<Nanos>,
}

impl Cursor<'_, '_> {
    /// Whether a streaming `WINDOW` is next, and not SQL's `WINDOW name AS`.
    pub(super) fn at_streaming_window(&self) -> bool {
        self.at("WINDOW") && !self.is_any(2, &["AS"])
    }

    /// Reads a `WINDOW` clause if one is next, and puts its marker in place of `from`.
    pub(super) fn window_clause(&mut self, from: &mut Vec<TableWithJoins>) -> Result<bool> {
        if !self.at_streaming_window() {
            return Ok(false);
        }
        if from.is_empty() {
            return Err(self.error("WINDOW needs a FROM before it"));
        }
        let start = self.span();
        self.expect("WINDOW")?;
        let shape = self.choose(&SHAPES);
        let shape = shape.ok_or_else(|| self.expected("TUMBLING, HOPPING, CUMULATING, SESSION or BOUNDARIES"))?;
        let mut parameters = Parameters::default();
        self.parenthesized(|this| this.list(|this| this.window_parameter(shape, &mut parameters)))?;
        let grace = parameters.grace;
        let kind = parameters.into_kind(shape, self.since(start))?;
        let on = if self.at_on() { self.after("ON", Self::expr)? } else { None };
        let clause = Clause::Window { kind, on, grace, span: self.since(start) };
        *from = vec![self.add_clause(clause, vec![operand(std::mem::take(from))])?];
        Ok(true)
    }

    fn window_parameter(&mut self, shape: Shape, into: &mut Parameters) -> Result<()> {
        let start = self.span();
        if shape == Shape::Boundaries
            && let Some((text, span)) = self.eat_string()
        {
            let invalid =
                || ParseError::new(format!("'{text}' is not a time of day"), span).hint("write it like '06:00'");
            let is_new = into.times.insert(duration::time_of_day(&text).ok_or_else(invalid)?);
            return if is_new { Ok(()) } else { Err(ParseError::new(format!("'{text}' is given twice"), span)) };
        }
        let parameter = match self.choose(&PARAMETERS) {
            Some(parameter) => parameter,
            None if shape == Shape::Session && self.at_duration(0) => Parameter::Gap,
            None => return Err(self.expected(&parameters_of(shape))),
        };
        let (name, span) = (parameter.name(), self.since(start));
        if !parameter.applies_to(shape) {
            return Err(ParseError::new(format!("{name} does not apply to this kind of window"), span)
                .hint(format!("it takes {}", parameters_of(shape))));
        }
        if into.span_of(parameter).is_some() {
            return Err(ParseError::new(format!("{name} is given twice"), span));
        }
        match parameter {
            Parameter::Size => into.size = Some(self.extent(name)?),
            Parameter::Advance => into.advance = Some(self.extent(name)?),
            Parameter::Offset => {
                into.offset = self.length().and_then(|(length, span)| duration::nanos(length, span))?
            }
            Parameter::TimeZone => {
                into.time_zone = Some(self.string("a time zone").map(|(name, span)| TimeZone { name, span })?);
            }
            Parameter::Grace => into.grace = self.duration()?,
            Parameter::Gap => into.gap = Some(self.positive_duration("a session's gap")?),
            Parameter::MaxDuration => into.max_duration = Some(self.positive_duration(name)?),
        }
        into.given.push((parameter, self.since(start)));
        Ok(())
    }

    fn extent(&mut self, name: &str) -> Result<Extent> {
        let start = self.span();
        let digits = 1 + usize::from(*self.peek(0) == Token::Minus);
        if !self.is_any(digits, &["ROWS", "ROW"]) {
            return self.positive_length(name).map(|(length, _)| Extent::Time(length));
        }
        let count: String = (0..digits).map(|_| self.parser.next_token().to_string()).collect();
        self.advance(Case::Keyword);
        match count.parse::<u32>() {
            Ok(rows @ 1..) => Ok(Extent::Rows(rows.into())),
            _ => Err(ParseError::new(
                format!("{name} must be a positive whole number of rows, at most {}", u32::MAX),
                self.since(start),
            )),
        }
    }

    pub(super) fn at_duration(&self, ahead: usize) -> bool {
        matches!(self.peek(ahead), Token::Number(..) | Token::SingleQuotedString(_) | Token::Minus)
            || self.is_any(ahead, &["INTERVAL"])
    }

    /// `5 MINUTES`, `INTERVAL '5 minutes'`, `INTERVAL '5' MINUTE` or `'5 minutes'`, with any sign.
    pub(super) fn length(&mut self) -> Result<(Length, Span)> {
        let start = self.span();
        self.eat("INTERVAL");
        let mut text = match (self.peek(0), self.peek(1)) {
            (Token::Minus, Token::Number(amount, false)) => format!("-{amount}"),
            (Token::Number(amount, false) | Token::SingleQuotedString(amount), _) => amount.clone(),
            _ => return Err(self.expected("a duration such as 5 MINUTES")),
        };
        self.eat_token(&Token::Minus);
        self.parser.advance_token();
        if text.trim().parse::<f64>().is_ok() {
            match self.word(0) {
                Some(word) if duration::unit(word).is_some() => text = format!("{text} {word}"),
                word => {
                    let error = self.expected("a unit such as SECONDS or MINUTES");
                    return Err(error.suggest(word.unwrap_or_default(), duration::unit_names()));
                }
            }
            self.advance(Case::Keyword);
        }
        let span = self.since(start);
        Ok((duration::parse_length(&text, span)?, span))
    }

    /// A fixed duration of zero or more.
    pub(super) fn duration(&mut self) -> Result<Nanos> {
        self.length().and_then(|(length, span)| duration::non_negative(length, span))
    }

    pub(super) fn positive_duration(&mut self, name: &str) -> Result<Nanos> {
        self.positive_length(name).and_then(|(length, span)| duration::nanos(length, span))
    }

    fn positive_length(&mut self, name: &str) -> Result<(Length, Span)> {
        match self.length()? {
            (Length::Fixed { nanos: ..=0, .. }, span) => Err(ParseError::new(format!("{name} must be positive"), span)),
            positive => Ok(positive),
        }
    }
}

fn parameters_of(shape: Shape) -> String {
    let names = PARAMETERS.iter().filter(|(_, parameter)| parameter.applies_to(shape)).map(|(name, _)| *name);
    let times = (shape == Shape::Boundaries).then_some("a time such as '06:00'");
    times.into_iter().chain(names).collect::<Vec<_>>().join(" or ")
}

impl Parameters {
    fn span_of(&self, parameter: Parameter) -> Option<Span> {
        self.given.iter().find(|(given, _)| *given == parameter).map(|&(_, span)| span)
    }

    fn into_kind(self, shape: Shape, span: Span) -> Result<WindowKind> {
        let missing = |what: &str| ParseError::new(format!("this window needs {what}"), span);
        match shape {
            Shape::Session => Ok(WindowKind::Session {
                gap: self.gap.ok_or_else(|| missing("a gap"))?,
                max_duration: self.max_duration,
            }),
            Shape::Boundaries if self.times.is_empty() => Err(missing("a time of day, such as '06:00'")),
            Shape::Boundaries => {
                Ok(WindowKind::Boundaries { times: self.times.into_iter().collect(), time_zone: self.time_zone })
            }
            _ => {
                let size = self.size.ok_or_else(|| missing("a SIZE"))?;
                let advance = if shape == Shape::Tumbling { Some(size) } else { self.advance };
                self.into_sized_kind(shape, size, advance.ok_or_else(|| missing("ADVANCE BY"))?, span)
            }
        }
    }

    fn into_sized_kind(self, shape: Shape, size: Extent, advance: Extent, span: Span) -> Result<WindowKind> {
        let advance_span = self.span_of(Parameter::Advance).unwrap_or(span);
        let bad_advance = |message: &str| Err(ParseError::new(message, advance_span));
        let (size, advance) = match (size, advance) {
            (Extent::Time(size), Extent::Time(advance)) => (size, advance),
            (Extent::Rows(_), Extent::Rows(_)) if shape == Shape::Cumulating => {
                return Err(ParseError::new("a CUMULATING window cannot count ROWS", span));
            }
            (Extent::Rows(size), Extent::Rows(advance)) => {
                return match self
                    .given
                    .iter()
                    .find(|(given, _)| matches!(given, Parameter::Offset | Parameter::TimeZone))
                {
                    Some(&(given, span)) => {
                        Err(ParseError::new(format!("{} does not apply to a window of ROWS", given.name()), span))
                    }
                    None => Ok(WindowKind::Rows { size, advance }),
                };
            }
            _ => return bad_advance("SIZE and ADVANCE BY must both be durations or both be ROWS"),
        };
        let advance_fits = match (size, advance) {
            (Length::Fixed { nanos: size, .. }, Length::Fixed { nanos: advance, .. }) => advance <= size,
            (Length::Months(size), Length::Months(advance)) => advance <= size,
            (Length::Months(months), Length::Fixed { nanos, .. }) if shape == Shape::Cumulating => {
                nanos <= SHORTEST_MONTH.saturating_mul(months.into())
            }
            _ => return bad_advance("SIZE and ADVANCE BY must both be in months, or neither"),
        };
        let Self { offset, time_zone, .. } = self;
        match shape {
            Shape::Cumulating if !advance_fits => bad_advance("ADVANCE BY cannot be greater than SIZE"),
            Shape::Cumulating => Ok(WindowKind::Cumulating { size, advance, offset, time_zone }),
            Shape::Hopping => Ok(WindowKind::Hopping { size, advance, offset, time_zone }),
            _ => Ok(WindowKind::Tumbling { size, offset, time_zone }),
        }
    }
}
