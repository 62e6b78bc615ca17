//! Local time: a zone's clock with its changes, and the months of the calendar.

use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, Offset, TimeZone as _};
use chrono_tz::{OffsetComponents, TZ_VARIANTS, Tz};
use tailrace_sql::TimeZone;

use crate::error::{Error, Result};
use crate::time::{DAY, SECOND, Time};

/// The calendar repeats every 400 years, which lets it reach past the range of `chrono`.
const CYCLE_DAYS: i128 = 146_097;
const CYCLE_MONTHS: i128 = 4_800;

/// A zone as the query names it.
pub enum Zone {
    Fixed(Time),
    Changing(Clock),
}

impl Zone {
    pub fn parse(zone: Option<&TimeZone>) -> Result<Self> {
        let Some(TimeZone { name, span }) = zone else { return Ok(Self::Fixed(0)) };
        if let Some(known) = TZ_VARIANTS.iter().find(|known| known.name().eq_ignore_ascii_case(name)) {
            return Ok(Self::Changing(Clock(*known)));
        }
        // The parser of offsets ignores what follows the minutes.
        match name.parse::<FixedOffset>() {
            Ok(offset) if name.len() <= "+00:00".len() => {
                Ok(Self::Fixed(Time::from(offset.local_minus_utc()) * SECOND))
            }
            _ => Err(Error::sql(format!("unknown time zone '{name}'"))
                .with_hint("name a time zone like 'Europe/Paris' or '+05:30'")
                .suggesting(name, TZ_VARIANTS.iter().map(|known| known.name()))
                .at(*span)),
        }
    }
}

/// The wall clock of a zone. Local times count from 1970-01-01 00:00 on that clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Clock(Tz);

fn naive(time: Time) -> NaiveDateTime {
    const FURTHEST: i128 = 1 << 42;
    let seconds = time.div_euclid(SECOND).clamp(-FURTHEST, FURTHEST);
    DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default().naive_utc()
}

impl Clock {
    /// The offset from UTC without daylight saving, under the zone's latest rules.
    pub fn standard_offset(self) -> Time {
        let offset = self.0.offset_from_utc_datetime(&naive(100 * 365 * DAY));
        // Where the rules call winter the exception, as Ireland's do, the standard is still the lesser offset.
        let saving = offset.dst_offset().num_seconds().min(0);
        Time::from(offset.base_utc_offset().num_seconds() + saving) * SECOND
    }

    fn offset(self, instant: Time) -> Time {
        Time::from(self.0.offset_from_utc_datetime(&naive(instant)).fix().local_minus_utc()) * SECOND
    }

    /// The instant in `(before, after]` at which the offset changes.
    fn change(self, before: Time, after: Time) -> Time {
        let (old, mut before, mut after) = (self.offset(before), before.div_euclid(SECOND), after.div_euclid(SECOND));
        while after - before > 1 {
            let middle = before + (after - before) / 2;
            *if self.offset(middle * SECOND) == old { &mut before } else { &mut after } = middle;
        }
        after * SECOND
    }

    /// The first instant at which the clock shows `local` or later.
    pub fn instant(self, local: Time) -> Time {
        match self.0.offset_from_local_datetime(&naive(local)).earliest() {
            Some(offset) => local - Time::from(offset.fix().local_minus_utc()) * SECOND,
            None => self.change(local - DAY, local + DAY),
        }
    }

    /// The latest time that the clock has shown by `instant`. It stands still while an hour is repeated.
    pub fn reached(self, instant: Time) -> Time {
        let local = instant + self.offset(instant);
        match self.instant(local) {
            first if first < instant => self.change(first, instant) + self.offset(first) - 1,
            _ => local,
        }
    }
}

/// The month that holds `time`, counted from January 1970.
pub fn month_of(time: Time) -> i128 {
    let day = time.div_euclid(DAY);
    let date = naive(day.rem_euclid(CYCLE_DAYS) * DAY);
    day.div_euclid(CYCLE_DAYS) * CYCLE_MONTHS + i128::from(date.year() - 1970) * 12 + i128::from(date.month0())
}

pub fn month_start(month: i128) -> Time {
    let within = month.rem_euclid(CYCLE_MONTHS) as u32;
    let date = NaiveDate::from_ymd_opt(1970 + within as i32 / 12, within % 12 + 1, 1).unwrap_or_default();
    (month.div_euclid(CYCLE_MONTHS) * CYCLE_DAYS + i128::from((date - NaiveDate::default()).num_days())) * DAY
}
