//! The arithmetic of time windows. Windows are numbered so that neither their starts nor their ends ever fall.

use tailrace_sql::{Length, WindowKind};

use super::calendar::{Clock, Zone, month_of, month_start};
use crate::error::{Error, Result};
use crate::time::{DAY, END, START, Time, Unit, describe};

/// The windows of a `TUMBLING`, `HOPPING`, `CUMULATING` or `BOUNDARIES` clause.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Windows {
    unit: Unit,
    /// `None` where local time is UTC. A fixed offset is part of `origin`.
    clock: Option<Clock>,
    /// The local time from which periods are laid out.
    origin: Time,
    periods: Periods,
    growth: Option<Growth>,
}

/// Stretches of local time. Each is one window, or with a [`Growth`] several.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Periods {
    Fixed { size: Time, advance: Time },
    Months { size: i128, advance: i128 },
    Daily(Vec<Time>),
}

/// The steps by which a cumulating window's end grows.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Growth {
    advance: Length,
    /// The numbers set aside for each period's windows. A short period does not use them all.
    stride: i128,
}

/// The windows that hold a time: none if `first > last`. They are the same throughout `from..until`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Pane {
    pub first: i128,
    pub last: i128,
    pub from: Time,
    pub until: Time,
}

/// Division that rounds down, in 64 bits where that will do.
#[inline]
pub(super) fn floor_div(value: i128, divisor: i128) -> i128 {
    match (i64::try_from(value), i64::try_from(divisor)) {
        (Ok(value), Ok(divisor)) => value.div_euclid(divisor).into(),
        _ => value.div_euclid(divisor),
    }
}

/// Refuses a duration that a window's bounds, which count in `unit`, could not show.
pub(super) fn check_whole_ticks(duration: Time, unit: Unit) -> Result<()> {
    if duration % unit.nanos() == 0 {
        return Ok(());
    }
    let (duration, tick) = (describe(duration), describe(unit.nanos()));
    Err(Error::sql(format!(
        "the window's {duration} cannot be measured by an event time that counts in steps of {tick}"
    ))
    .with_hint("cast the event time to TIMESTAMP(9)"))
}

impl Periods {
    fn new(size: Length, advance: Length) -> Result<Self> {
        match (size, advance) {
            (Length::Fixed { nanos: size, .. }, Length::Fixed { nanos: advance, .. }) => {
                Ok(Self::Fixed { size: size.into(), advance: advance.into() })
            }
            (Length::Months(size), Length::Months(advance)) => {
                Ok(Self::Months { size: size.into(), advance: advance.into() })
            }
            _ => Err(Error::sql("SIZE and ADVANCE BY must both be in months, or neither")),
        }
    }

    #[inline]
    fn start(&self, period: i128) -> Time {
        match self {
            Self::Fixed { advance, .. } => period * advance,
            Self::Months { advance, .. } => month_start(period * advance),
            Self::Daily(times) => {
                let count = times.len() as i128;
                period.div_euclid(count) * DAY + times[period.rem_euclid(count) as usize]
            }
        }
    }

    #[inline]
    fn end(&self, period: i128) -> Time {
        match self {
            Self::Fixed { size, advance } => period * advance + size,
            Self::Months { size, advance } => month_start(period * advance + size),
            Self::Daily(_) => self.start(period + 1),
        }
    }

    /// The first period that ends after `time`, and the last that starts by then.
    #[inline]
    fn around(&self, time: Time) -> (i128, i128) {
        let (position, size, advance) = match self {
            Self::Fixed { size, advance } => (time, *size, *advance),
            Self::Months { size, advance } => (month_of(time), *size, *advance),
            Self::Daily(times) => {
                let begun = times.partition_point(|&start| start <= time.rem_euclid(DAY));
                (time.div_euclid(DAY) * times.len() as i128 + begun as i128 - 1, 1, 1)
            }
        };
        let last = floor_div(position, advance);
        (if size == advance { last } else { floor_div(position - size, advance) + 1 }, last)
    }
}

impl Growth {
    fn new(size: Length, advance: Length, clock_changes: bool) -> Self {
        let slack = if clock_changes { DAY } else { 0 };
        let (longest, step) = match (size, advance) {
            (Length::Months(size), Length::Months(advance)) => (size.into(), advance.into()),
            (Length::Months(size), Length::Fixed { nanos, .. }) => (Time::from(size) * 31 * DAY + slack, nanos.into()),
            (Length::Fixed { nanos: size, .. }, Length::Fixed { nanos, .. }) => {
                (Time::from(size) + slack, nanos.into())
            }
            (Length::Fixed { .. }, Length::Months(_)) => (1, 1),
        };
        Self { advance, stride: (longest + step - 1) / step }
    }
}

impl Windows {
    /// `unit` is the event time's. Sessions and windows of rows are not time windows, and are an error here.
    pub fn new(kind: &WindowKind, unit: Unit) -> Result<Self> {
        let (periods, aligned_to, offset, zone) = match kind {
            WindowKind::Tumbling { size, offset, time_zone }
            | WindowKind::Cumulating { size, offset, time_zone, .. } => {
                (Periods::new(*size, *size)?, Some(size), *offset, time_zone)
            }
            WindowKind::Hopping { size, advance, offset, time_zone } => {
                (Periods::new(*size, *advance)?, Some(advance), *offset, time_zone)
            }
            WindowKind::Boundaries { times, time_zone } => {
                (Periods::Daily(times.iter().map(|&time| time.into()).collect()), None, 0, time_zone)
            }
            WindowKind::Session { .. } | WindowKind::Rows { .. } => {
                return Err(Error::sql("a SESSION or ROWS window needs an aggregate or GROUP BY"));
            }
        };
        // The epoch fell on a Thursday.
        let monday = if matches!(aligned_to, Some(Length::Fixed { weeks: true, .. })) { -3 * DAY } else { 0 };
        let (clock, ahead) = match Zone::parse(zone.as_ref())? {
            Zone::Fixed(ahead) => (None, ahead),
            Zone::Changing(clock) if matches!(periods, Periods::Fixed { size: ..DAY, .. }) => {
                (None, clock.standard_offset())
            }
            Zone::Changing(clock) => (Some(clock), 0),
        };
        let mut durations = vec![offset.into()];
        match &periods {
            Periods::Fixed { size, advance } => durations.extend([size, advance]),
            Periods::Daily(times) => durations.extend(times),
            Periods::Months { .. } => {}
        }
        let mut growth = None;
        if let WindowKind::Cumulating { size, advance, .. } = *kind {
            growth = Some(Growth::new(size, advance, clock.is_some()));
            if let Length::Fixed { nanos, .. } = advance {
                durations.push(nanos.into());
            }
        }
        durations.into_iter().try_for_each(|duration| check_whole_ticks(duration, unit))?;
        Ok(Self { unit, clock, origin: Time::from(offset) + monday - ahead, periods, growth })
    }

    /// The least `window_start` of the windows that are open at `watermark`.
    pub fn start_bound(&self, watermark: Time) -> Time {
        if watermark == START || watermark == END { watermark } else { self.start(self.pane(watermark).first) }
    }

    /// The least `window_end` of the windows that are open at `watermark`.
    pub fn end_bound(&self, watermark: Time) -> Time {
        if watermark == START || watermark == END { watermark } else { self.end(self.pane(watermark).first) }
    }

    /// Whether a time can be in more than one window.
    pub fn overlap(&self) -> bool {
        match self.periods {
            Periods::Fixed { size, advance } | Periods::Months { size, advance } if size > advance => true,
            _ => self.growth.as_ref().is_some_and(|growth| growth.stride > 1),
        }
    }

    /// The ticks from one window to the next, if all are of one length and leave no gaps.
    pub(super) fn even_advance(&self) -> Option<u64> {
        match (&self.periods, self.clock, &self.growth) {
            (&Periods::Fixed { size, advance }, None, None) if size >= advance => {
                u64::try_from(advance / self.unit.nanos()).ok()
            }
            _ => None,
        }
    }

    pub(super) fn unit(&self) -> Unit {
        self.unit
    }

    /// The number of the first window that is open at `watermark`.
    pub(super) fn first_open(&self, watermark: Time) -> i64 {
        match watermark {
            START => i64::MIN,
            END => i64::MAX,
            _ => self.pane(watermark).first.clamp(i64::MIN.into(), i128::from(i64::MAX) - 1) as i64,
        }
    }

    #[inline]
    fn instant(&self, local: Time) -> Time {
        self.clock.map_or(local + self.origin, |clock| clock.instant(local + self.origin))
    }

    #[inline]
    pub(super) fn start(&self, window: i128) -> Time {
        let period = self.growth.as_ref().map_or(window, |growth| floor_div(window, growth.stride));
        self.instant(self.periods.start(period))
    }

    #[inline]
    pub(super) fn end(&self, window: i128) -> Time {
        let Some(growth) = &self.growth else { return self.instant(self.periods.end(window)) };
        let period = floor_div(window, growth.stride);
        let (start, steps) = (self.periods.start(period), window - period * growth.stride + 1);
        let grown = match growth.advance {
            Length::Fixed { nanos, .. } if Time::from(nanos) < DAY => self.instant(start) + steps * Time::from(nanos),
            Length::Fixed { nanos, .. } => self.instant(start + steps * Time::from(nanos)),
            Length::Months(months) => self.instant(month_start(month_of(start) + steps * i128::from(months))),
        };
        grown.min(self.instant(self.periods.end(period)))
    }

    #[inline]
    pub(super) fn pane(&self, time: Time) -> Pane {
        let local = self.clock.map_or(time, |clock| clock.reached(time)) - self.origin;
        let (first, last) = self.periods.around(local);
        let Some(growth) = &self.growth else {
            let from = self.periods.start(last).max(self.periods.end(first - 1));
            let until = self.periods.start(last + 1).min(self.periods.end(first));
            return Pane { first, last, from: self.instant(from), until: self.instant(until) };
        };
        let start = self.periods.start(last);
        let window_at = |time: Time, local: Time| {
            let steps = match growth.advance {
                Length::Fixed { nanos, .. } if Time::from(nanos) < DAY => {
                    floor_div(time - self.instant(start), nanos.into())
                }
                Length::Fixed { nanos, .. } => floor_div(local - start, nanos.into()),
                Length::Months(months) => (month_of(local) - month_of(start)) / i128::from(months),
            };
            last * growth.stride + steps
        };
        let (first, end) = (window_at(time, local), self.periods.end(last));
        Pane {
            first,
            last: window_at(self.instant(end) - 1, end - 1),
            from: self.end(first - 1),
            until: self.end(first),
        }
    }
}
