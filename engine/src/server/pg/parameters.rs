//! From the bytes of a bound parameter to its value.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, IntervalMonthDayNanoArray, ListArray, StringViewArray,
    TimestampMicrosecondArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano};
use datafusion::common::ScalarValue;

use super::complaint::{Complaint, Step};
use super::requests::utf8;
use crate::connectors::cast::exactly;
use crate::connectors::text::parse_instant;
use crate::error::{Error, Result};
use crate::pg_values::{PgType, Scalar, decode};

/// The value of parameter `number`, whose type has this OID. Of a type that is not known, the text is taken.
pub fn value(number: usize, oid: u32, bytes: Option<&[u8]>, is_binary: bool) -> Step<ScalarValue> {
    let known = PgType::with_oid(oid);
    let (own, name) = (known.unwrap_or(Scalar::Text.into()), format!("${number}"));
    let column = match bytes {
        Some(_) if is_binary && known.is_none() => {
            Err(Error::data(format!("the type {oid} is not known; send it as text")))
        }
        Some(bytes) if !is_binary => parsed(own, utf8(bytes)?),
        _ => decode(own, &[bytes]),
    };
    let column = column.and_then(|column| match own.scalar {
        Scalar::Numeric => numbers(&column),
        // Drivers pick the narrowest type for each value. A literal is a BIGINT, and some functions take no other.
        Scalar::Int2 | Scalar::Int4 => converted(&column, PgType { scalar: Scalar::Int8, ..own }.arrow()),
        _ => Ok(column),
    });
    let refusal = |error: Error| {
        Complaint::new(if is_binary { "22P03" } else { "22P02" }, format!("parameter {name}: {}", error.message()))
    };
    Ok(column.and_then(|column| Ok(ScalarValue::try_from_array(&column, 0)?)).map_err(refusal)?)
}

/// Digits, alone or in a list, as the narrowest decimals that hold them. Failing that, as floats.
fn numbers(column: &ArrayRef) -> Result<ArrayRef> {
    let digits = column.as_list_opt::<i32>().map_or(column, |list| list.values()).as_string_view();
    let (mut whole, mut scale, mut is_plain) = (1, 0, true);
    for text in digits.iter().flatten().map(|text| text.trim().trim_start_matches(['-', '+'])) {
        let (before, after) = text.split_once('.').unwrap_or((text, ""));
        (whole, scale) = (before.len().max(whole), after.len().max(scale));
        is_plain &= before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_digit());
    }
    let item = match whole + scale {
        digits @ ..=38 if is_plain => DataType::Decimal128(digits as u8, scale as i8),
        digits @ ..=76 if is_plain => DataType::Decimal256(digits as u8, scale as i8),
        _ => DataType::Float64,
    };
    converted(column, if column.data_type().is_nested() { DataType::new_list(item, true) } else { item })
}

fn converted(column: &ArrayRef, to: DataType) -> Result<ArrayRef> {
    exactly(column, &Field::new("value", to, true))
}

fn parsed(own: PgType, text: &str) -> Result<ArrayRef> {
    let unreadable = || Error::data(format!("its text is not a value of type {own}"));
    if !own.is_array {
        return scalars(own.scalar, &[Some(text.into())]).ok_or_else(unreadable);
    }
    let items = items(text).and_then(|items| scalars(own.scalar, &items)).ok_or_else(unreadable)?;
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(field, OffsetBuffer::from_lengths([items.len()]), items, None)?))
}

fn scalars(scalar: Scalar, texts: &[Option<String>]) -> Option<ArrayRef> {
    fn each<T, C: FromIterator<Option<T>>>(texts: &[Option<String>], read: fn(&str) -> Option<T>) -> Option<C> {
        texts.iter().map(|text| text.as_deref().map_or(Some(None), |text| read(text).map(Some))).collect()
    }
    Some(match scalar {
        Scalar::Bytea => Arc::new(each::<_, BinaryArray>(texts, bytes)?),
        // Drivers leave out the hyphens, and it is compared as text.
        Scalar::Uuid => {
            let bytes: Vec<_> =
                each(texts, |text| u128::from_str_radix(&text.replace('-', ""), 16).ok().map(u128::to_be_bytes))?;
            decode(scalar.into(), &bytes.iter().map(|bytes| bytes.as_ref().map(|it| &it[..])).collect::<Vec<_>>())
                .ok()?
        }
        Scalar::Interval => Arc::new(each::<_, IntervalMonthDayNanoArray>(texts, interval)?),
        _ => {
            let given: ArrayRef = Arc::new(texts.iter().map(Option::as_deref).collect::<StringViewArray>());
            let to = PgType::from(scalar).arrow();
            converted(&given, to.clone()).ok().or_else(|| {
                // Arrow wants a time's seconds.
                let micros = |text: &str| i64::try_from(parse_instant(text)?.div_euclid(1000)).ok();
                let instants: TimestampMicrosecondArray = each(texts, micros)?;
                matches!(to, DataType::Timestamp(..)).then(|| Arc::new(instants.with_data_type(to)) as ArrayRef)
            })?
        }
    })
}

/// `\x` and hexadecimal digits, or text without escapes.
fn bytes(text: &str) -> Option<Vec<u8>> {
    let Some(hex) = text.strip_prefix("\\x") else { return (!text.contains('\\')).then(|| text.into()) };
    let digit = |at: usize| char::from(*hex.as_bytes().get(at)?).to_digit(16);
    (0..hex.len()).step_by(2).map(|at| Some((digit(at)? * 16 + digit(at + 1)?) as u8)).collect()
}

/// Amounts with their units, and perhaps `hours:minutes:seconds` at the end.
fn interval(text: &str) -> Option<IntervalMonthDayNano> {
    let (amounts, last) = text.trim().rsplit_once(' ').unwrap_or(("", text.trim()));
    let sign = if last.starts_with('-') { "-" } else { "" };
    let parts = last.trim_start_matches(['-', '+']).split(':').zip(["hours", "minutes", "seconds"]);
    let clock: String = parts.map(|(amount, unit)| format!(" {sign}{amount} {unit}")).collect();
    let spelled = if last.contains(':') { format!("{amounts}{clock}") } else { text.into() };
    parse_interval_month_day_nano(spelled.replace('+', "").trim()).ok()
}

/// The items of `{1,"a b",NULL}`.
fn items(text: &str) -> Option<Vec<Option<String>>> {
    let (mut rest, mut items) = (text.trim().strip_prefix('{')?.strip_suffix('}')?.trim(), Vec::new());
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix('"') {
            let (mut letters, mut item) = (quoted.chars(), String::new());
            while let Some(letter) = Some(letters.next()?).filter(|&letter| letter != '"') {
                item.push(if letter == '\\' { letters.next()? } else { letter });
            }
            items.push(Some(item));
            rest = letters.as_str().trim_start();
        } else {
            let item;
            (item, rest) = rest.split_at(rest.find([',', '{', '"']).unwrap_or(rest.len()));
            items.push(Some(item.trim()).filter(|item| !item.eq_ignore_ascii_case("null")).map(String::from));
        }
        if !rest.is_empty() {
            rest = rest.strip_prefix(',')?.trim_start();
        }
    }
    Some(items)
}
