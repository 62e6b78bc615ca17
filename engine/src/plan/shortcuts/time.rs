//! Functions of a timestamp that stay the same for a second, a minute, an hour or a day.
//!
//! The rows of a batch are close in time, so such a function is evaluated once for each of the few periods they span.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array};
use arrow::compute::{max, min, take};
use arrow::datatypes::DataType;
use chrono::format::{Fixed, Item, Numeric, StrftimeItems};
use datafusion::common::Result;

use super::divisor::Divisor;
use super::{Kernel, Plain};
use crate::time::{DAY, SECOND, Time, Unit, ticks, timestamps};

const MINUTE: Time = 60 * SECOND;
const HOUR: Time = 60 * MINUTE;
/// Since 1973 every zone's offset is whole minutes, and changes at a whole minute.
const WHOLE_OFFSETS: Time = (3 * 365 + 1) * DAY;

/// For a part of a timestamp, or the timestamp cut off after that part.
pub fn of_part(part: &str, data_type: &DataType) -> Option<Kernel> {
    let period = match part.to_ascii_lowercase().as_str() {
        "year" | "quarter" | "month" | "week" | "day" | "doy" | "dow" | "isodow" => DAY,
        "hour" => HOUR,
        "minute" => MINUTE,
        _ => return None,
    };
    by_period(period, data_type)
}

pub fn of_format(format: &str, data_type: &DataType) -> Option<Kernel> {
    use Fixed::{LongMonthName, LongWeekdayName, LowerAmPm, ShortMonthName, ShortWeekdayName, UpperAmPm};
    use Numeric::*;
    let period = |item: Item<'_>| match item {
        Item::Literal(_) | Item::Space(_) => Some(DAY),
        Item::Numeric(Year | YearMod100 | IsoYear | Month | Day | Ordinal | IsoWeek, _) => Some(DAY),
        Item::Fixed(ShortMonthName | LongMonthName | ShortWeekdayName | LongWeekdayName) => Some(DAY),
        Item::Numeric(Hour | Hour12, _) | Item::Fixed(LowerAmPm | UpperAmPm) => Some(HOUR),
        Item::Numeric(Minute, _) => Some(MINUTE),
        Item::Numeric(Second, _) => Some(SECOND),
        _ => None,
    };
    by_period(StrftimeItems::new(format).try_fold(DAY, |least, item| Some(least.min(period(item)?)))?, data_type)
}

fn by_period(period: Time, data_type: &DataType) -> Option<Kernel> {
    let DataType::Timestamp(_, zone) = data_type else { return None };
    let is_utc = matches!(zone.as_deref(), None | Some("UTC" | "+00:00"));
    let (period, earliest) = if is_utc { (period, Time::MIN) } else { (period.min(MINUTE), WHOLE_OFFSETS) };
    let unit = Unit::of(data_type);
    let (period, earliest) = (unit.floor(period), unit.floor(earliest));
    Some(Arc::new(move |times, plain| once_a_period(times, period, earliest, plain)))
}

fn once_a_period(times: &ArrayRef, period: i64, earliest: i64, plain: Plain<'_>) -> Result<Option<ArrayRef>> {
    let numbers = Int64Array::new(ticks(times), times.nulls().cloned());
    let start = min(&numbers).and_then(|least| least.checked_sub(least.rem_euclid(period)));
    let (Some(start), Some(greatest), Some(divisor)) = (start, max(&numbers), Divisor::new(period)) else {
        return Ok(None);
    };
    let last = divisor.divide(greatest.abs_diff(start)).0;
    if start < earliest || last >= times.len() as u64 / 4 {
        return Ok(None);
    }
    let starts: Vec<i64> = (0..=last as i64).map(|number| start + number * period).collect();
    // An error must be about a time that some row has.
    let Ok(results) = plain(timestamps(times.data_type(), starts, None)) else { return Ok(None) };
    let periods: Vec<u32> = match last {
        0 => vec![0; times.len()],
        _ => numbers
            .values()
            .iter()
            .map(|time| divisor.divide(time.wrapping_sub(start) as u64).0.min(last) as u32)
            .collect(),
    };
    Ok(Some(take(&results, &UInt32Array::new(periods.into(), times.nulls().cloned()), None)?))
}
