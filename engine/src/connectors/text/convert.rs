//! Turns a column of cells into an Arrow column. A value that its type cannot hold exactly makes its row bad.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, BinaryViewArray, BooleanArray, NullArray, NullBufferBuilder, PrimitiveArray,
    StringViewBuilder,
};
use arrow::compute::{can_cast_types, cast};
use arrow::datatypes::*;

use super::cells::{Cell, Flaw, Kind, decoded, trim};
use super::moment::{self, Moment, Order};
use super::number::{Mark, plain_integer, respell, scaled};
use super::{Problem, Settings, nested, shown};
use crate::state::prefetch;

/// How one column of one file writes numbers and dates. What is not known must be clear from each value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Spelling {
    pub mark: Option<Mark>,
    pub order: Option<Order>,
}

impl Spelling {
    pub fn or(self, other: Self) -> Self {
        Self { mark: self.mark.or(other.mark), order: self.order.or(other.order) }
    }
}

/// Why a value was refused.
#[derive(Clone, Copy)]
pub enum Refusal {
    Unreadable,
    Inexact,
    TwoNumbers,
    TwoDates,
}

impl Refusal {
    pub fn problem(self, value: &[u8], data_type: &DataType) -> Problem {
        let (value, name) = (shown(value), type_name(data_type));
        match self {
            Self::TwoNumbers => {
                Problem::new(format!("{value} reads two ways: its comma may mark decimals or thousands"))
                    .hint("set decimal = ',' or decimal = '.'")
            }
            Self::TwoDates => Problem::new(format!("{value} reads two ways: the day or the month may come first"))
                .hint("set timestamp_format, such as '%d/%m/%Y %H:%M' or '%m/%d/%Y'"),
            Self::Inexact => Problem::new(format!("{name} cannot hold {value} exactly"))
                .hint("declare the column with a wider type"),
            Self::Unreadable => Problem::new(format!("{value} is not a valid {name}")).hint(match data_type {
                DataType::Timestamp(..) | DataType::Date32 => {
                    "set timestamp_format to a pattern such as '%d/%m/%y %H:%M', or to 'epoch' or 'epoch_ms' for numbers"
                }
                _ => "declare the column as TEXT, or set the null option",
            }),
        }
    }
}

fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Int8 => "TINYINT".into(),
        DataType::Int16 => "SMALLINT".into(),
        DataType::Int32 => "INTEGER".into(),
        DataType::Int64 => "BIGINT".into(),
        DataType::Float32 => "REAL".into(),
        DataType::Float64 => "DOUBLE".into(),
        DataType::Boolean => "BOOLEAN".into(),
        DataType::Date32 => "DATE".into(),
        DataType::Timestamp(unit, _) => format!("TIMESTAMP({})", ticks_per_second(*unit).ilog10()),
        DataType::Decimal128(precision, scale) => format!("DECIMAL({precision}, {scale})"),
        other => other.to_string(),
    }
}

fn ticks_per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

/// Whether text can be read as this type.
pub fn is_readable(data_type: &DataType) -> bool {
    match data_type {
        DataType::Struct(fields) => fields.iter().all(|field| is_readable(field.data_type())),
        DataType::List(item) => is_readable(item.data_type()),
        other => !other.is_nested() && (other.is_null() || can_cast_types(&DataType::Utf8View, other)),
    }
}

/// Reads values that are already apart, such as those in folders' names, as a column and its bad rows.
pub fn read_words<'a>(words: impl IntoIterator<Item = Option<&'a str>>, data_type: &DataType) -> (ArrayRef, Vec<Flaw>) {
    let (mut text, mut flaws) = (String::new(), vec![]);
    let cell = |word: Option<&str>| {
        text += word.unwrap_or_default();
        word.map_or(Cell::default(), |word| Cell::new(text.len() - word.len(), text.len(), Kind::Quoted))
    };
    let cells: Vec<_> = words.into_iter().map(cell).collect();
    let settings = &Settings::default();
    let converter = Converter { block: text.as_bytes(), valid: &text, settings, spelling: Spelling::default() };
    (converter.column(&cells, data_type, &mut flaws), flaws)
}

impl Settings {
    /// What the options say of spelling.
    pub(super) fn spelling(&self) -> Spelling {
        Spelling { mark: self.decimal, order: self.time_format.as_ref().and_then(moment::TimeFormat::order) }
    }

    /// Whether a trimmed value means NULL where the column is not text.
    pub(super) fn is_null(&self, value: &[u8]) -> bool {
        const USUAL: [&str; 10] = ["null", "na", "n/a", "#n/a", "\\n", "none", "nil", "nat", "<na>", "-"];
        let is_usual = || value.len() <= 4 && USUAL.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(value));
        value.is_empty() || self.null.as_ref().map_or_else(is_usual, |null| null.as_bytes() == value)
    }

    /// Whether a cell means NULL where the column is text, in which `NA` may be Namibia.
    #[inline]
    fn is_null_text(&self, cell: Cell, value: &[u8]) -> bool {
        match (&self.null, cell.kind) {
            (_, Kind::Missing) => true,
            (Some(null), Kind::Bare | Kind::String | Kind::EscapedString) => null.as_bytes() == value,
            (None, Kind::Bare) => matches!(value, b"" | b"NULL" | b"\\N"),
            _ => false,
        }
    }
}

pub fn boolean(value: &[u8]) -> Option<bool> {
    let among = |words: [&str; 6]| words.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(value));
    let is_true = among(["true", "t", "yes", "y", "on", "1"]);
    (is_true || among(["false", "f", "no", "n", "off", "0"])).then_some(is_true)
}

/// Reads the cells of one column of a block.
#[derive(Clone, Copy)]
pub struct Converter<'a> {
    pub block: &'a [u8],
    /// The block if it is known to be UTF-8, and otherwise empty.
    pub valid: &'a str,
    pub settings: &'a Settings,
    pub spelling: Spelling,
}

impl Converter<'_> {
    /// A value for each cell. Those that cannot be read are NULL, and are added to `flaws` in order.
    pub fn column(&self, cells: &[Cell], data_type: &DataType, flaws: &mut Vec<Flaw>) -> ArrayRef {
        let column = Column { converter: self, cells, data_type, flaws };
        match data_type {
            DataType::Utf8View => self.text(cells, flaws),
            DataType::Int8 => column.integers::<Int8Type>(),
            DataType::Int16 => column.integers::<Int16Type>(),
            DataType::Int32 => column.integers::<Int32Type>(),
            DataType::Int64 => column.integers::<Int64Type>(),
            DataType::UInt8 => column.integers::<UInt8Type>(),
            DataType::UInt16 => column.integers::<UInt16Type>(),
            DataType::UInt32 => column.integers::<UInt32Type>(),
            DataType::UInt64 => column.integers::<UInt64Type>(),
            DataType::Float32 => column.floats::<Float32Type>(),
            DataType::Float64 => column.floats::<Float64Type>(),
            DataType::Decimal128(precision, scale) => column.decimals(*precision, *scale),
            DataType::Timestamp(TimeUnit::Second, _) => column.timestamps::<TimestampSecondType>(),
            DataType::Timestamp(TimeUnit::Millisecond, _) => column.timestamps::<TimestampMillisecondType>(),
            DataType::Timestamp(TimeUnit::Microsecond, _) => column.timestamps::<TimestampMicrosecondType>(),
            DataType::Timestamp(TimeUnit::Nanosecond, _) => column.timestamps::<TimestampNanosecondType>(),
            DataType::Date32 => column.moments::<Date32Type>(|moment| {
                let is_midnight = moment.seconds % 86_400 == 0 && moment.nanos == 0;
                (moment.seconds / 86_400).try_into().ok().filter(|_| is_midnight)
            }),
            DataType::Boolean => column.booleans(),
            DataType::Struct(fields) => nested::structs(self, cells, fields, column.flaws),
            DataType::List(item) => nested::lists(self, cells, item, column.flaws),
            DataType::Null => Arc::new(NullArray::new(cells.len())),
            _ => column.by_cast(),
        }
    }

    fn text(&self, cells: &[Cell], flaws: &mut Vec<Flaw>) -> ArrayRef {
        // A text of up to twelve bytes is held in its view.
        let long: u32 = cells.iter().map(|cell| cell.end - cell.start).filter(|&length| length > 12).sum();
        let mut builder = StringViewBuilder::with_capacity(cells.len()).with_fixed_block_size(long.max(64));
        for (row, &cell) in cells.iter().enumerate() {
            if self.settings.is_null_text(cell, cell.raw(self.block)) {
                builder.append_null();
            } else if !matches!(cell.kind, Kind::Escaped(_) | Kind::EscapedString)
                && let Some(text) = self.valid.get(cell.start as usize..cell.end as usize)
            {
                builder.append_value(text);
            } else {
                let value = cell.value(self.block);
                if self.settings.only_utf8 && str::from_utf8(&value).is_err() {
                    let problem = Problem::new(format!("{} is not valid UTF-8", shown(&value)));
                    flaws.push(Flaw { row, problem: problem.hint("set encoding, such as 'windows-1252'") });
                }
                builder.append_value(decoded(&value));
            }
        }
        Arc::new(builder.finish())
    }

    /// A number respelled as `-1234.5`.
    fn number(&self, cell: Cell, value: &[u8]) -> Result<String, Refusal> {
        let mark = if cell.kind == Kind::Literal { Some(Mark::Point) } else { self.spelling.mark };
        match mark {
            Some(mark) => respell(value, mark),
            None => match (respell(value, Mark::Point), respell(value, Mark::Comma)) {
                (Some(_), Some(_)) if value.contains(&b',') && !value.contains(&b'.') => {
                    return Err(Refusal::TwoNumbers);
                }
                (point, comma) => point.or(comma),
            },
        }
        .ok_or(Refusal::Unreadable)
    }

    fn moment(&self, value: &[u8]) -> Result<Moment, Refusal> {
        let formatted = self.settings.time_format.as_ref().and_then(|format| format.read(value));
        match (formatted, self.spelling.order) {
            (Some(moment), _) => Some(moment),
            (None, Some(order)) => moment::spelled(value, order),
            (None, None) => match [Order::DayFirst, Order::MonthFirst].map(|order| moment::spelled(value, order)) {
                [Some(one), Some(other)] if one != other => return Err(Refusal::TwoDates),
                [one, other] => one.or(other),
            },
        }
        .ok_or(Refusal::Unreadable)
    }
}

struct Column<'a> {
    converter: &'a Converter<'a>,
    cells: &'a [Cell],
    data_type: &'a DataType,
    flaws: &'a mut Vec<Flaw>,
}

impl Column<'_> {
    /// Reads each cell with `fast`, which knows the usual spelling, or else with `slow`, which gets it trimmed.
    #[inline(always)]
    fn primitives<T: ArrowPrimitiveType>(
        self,
        fast: impl Fn(&[u8]) -> Option<T::Native>,
        slow: impl Fn(Cell, &[u8]) -> Result<T::Native, Refusal>,
    ) -> ArrayRef {
        let (values, mut nulls) = self.converter.values(self.cells, self.data_type, self.flaws, fast, slow);
        Arc::new(PrimitiveArray::<T>::new(values.into(), nulls.finish()).with_data_type(self.data_type.clone()))
    }

    fn integers<T: ArrowPrimitiveType<Native: TryFrom<i64> + TryFrom<i128>>>(self) -> ArrayRef {
        let converter = self.converter;
        self.primitives::<T>(
            |value| plain_integer(value)?.try_into().ok(),
            |cell, value| {
                scaled(&converter.number(cell, value)?, 0).and_then(|n| n.try_into().ok()).ok_or(Refusal::Inexact)
            },
        )
    }

    fn floats<T: ArrowPrimitiveType<Native: lexical_core::FromLexical + Into<f64>>>(self) -> ArrayRef {
        let converter = self.converter;
        let has_points = converter.spelling.mark != Some(Mark::Comma);
        let parse = |value: &[u8]| lexical_core::parse::<T::Native>(value).ok();
        let finite = |value: &[u8]| parse(value).filter(|&number| number.into().is_finite());
        self.primitives::<T>(
            |value| if has_points { finite(value) } else { None },
            |cell, value| match parse(value) {
                Some(word) if !value.iter().any(u8::is_ascii_digit) => Ok(word),
                _ => finite(converter.number(cell, value)?.as_bytes()).ok_or(Refusal::Inexact),
            },
        )
    }

    fn decimals(self, precision: u8, scale: i8) -> ArrayRef {
        let converter = self.converter;
        let fits = |value: &i128| Decimal128Type::is_valid_decimal_precision(*value, precision);
        let has_points = converter.spelling.mark != Some(Mark::Comma);
        self.primitives::<Decimal128Type>(
            |value| {
                let point = value.iter().position(|&byte| byte == b'.' && has_points).unwrap_or(value.len());
                let fraction = value.get(point + 1..).unwrap_or_default();
                let spare = u32::try_from(i64::from(scale) - fraction.len() as i64).ok().filter(|_| scale <= 18)?;
                let part =
                    if fraction.first().is_none_or(|&byte| byte == b'-') { None } else { plain_integer(fraction) };
                let part = i128::from(part.or(fraction.is_empty().then_some(0))?) * 10_i128.pow(spare);
                let whole = i128::from(plain_integer(&value[..point])?) * 10_i128.pow(scale as u32);
                Some(if value[0] == b'-' { whole - part } else { whole + part }).filter(fits)
            },
            |cell, value| scaled(&converter.number(cell, value)?, scale.into()).filter(fits).ok_or(Refusal::Inexact),
        )
    }

    fn timestamps<T: ArrowTimestampType>(self) -> ArrayRef {
        self.moments::<T>(|moment| {
            let ticks = ticks_per_second(T::UNIT);
            let (nanos, tick) = (i64::from(moment.nanos), 1_000_000_000 / ticks);
            moment.seconds.checked_mul(ticks)?.checked_add(nanos / tick).filter(|_| nanos % tick == 0)
        })
    }

    fn moments<T: ArrowPrimitiveType>(self, exactly: impl Fn(Moment) -> Option<T::Native>) -> ArrayRef {
        let converter = self.converter;
        let is_usual = converter.settings.time_format.is_none();
        self.primitives::<T>(
            |value| if is_usual { exactly(moment::iso(value)?) } else { None },
            |_, value| exactly(converter.moment(value)?).ok_or(Refusal::Inexact),
        )
    }

    fn booleans(self) -> ArrayRef {
        let slow = |_, value: &[u8]| boolean(value).ok_or(Refusal::Unreadable);
        let (values, mut nulls) = self.converter.values(self.cells, self.data_type, self.flaws, boolean, slow);
        Arc::new(BooleanArray::new(values.into(), nulls.finish()))
    }

    /// The rarer types, as Arrow reads them.
    fn by_cast(self) -> ArrayRef {
        let Converter { block, settings, .. } = *self.converter;
        let is_text = matches!(self.data_type, DataType::Utf8 | DataType::LargeUtf8);
        let text = if matches!(self.data_type, DataType::Binary | DataType::LargeBinary | DataType::BinaryView) {
            let value = |cell: &Cell| Some(cell.value(block)).filter(|value| !settings.is_null_text(*cell, value));
            Arc::new(self.cells.iter().map(value).collect::<BinaryViewArray>())
        } else {
            self.converter.text(self.cells, self.flaws)
        };
        let column = cast(&text, self.data_type);
        let column = column.unwrap_or_else(|_| arrow::array::new_null_array(self.data_type, text.len()));
        for (row, cell) in self.cells.iter().enumerate().filter(|(row, _)| !is_text && column.is_null(*row)) {
            if text.is_valid(row) && !settings.is_null(trim(cell.raw(block))) {
                self.flaws.push(Flaw { row, problem: Refusal::Unreadable.problem(cell.raw(block), self.data_type) });
            }
        }
        column
    }
}

impl Converter<'_> {
    #[inline(always)]
    fn values<V: Default>(
        &self,
        cells: &[Cell],
        data_type: &DataType,
        flaws: &mut Vec<Flaw>,
        fast: impl Fn(&[u8]) -> Option<V>,
        slow: impl Fn(Cell, &[u8]) -> Result<V, Refusal>,
    ) -> (Vec<V>, NullBufferBuilder) {
        let mut nulls = NullBufferBuilder::new(cells.len());
        // The null option may name something that reads as a value, such as -999.
        let null = self.settings.null.as_ref().map(String::as_bytes);
        let mut unusual = |row: usize, cell: Cell| {
            let value = cell.value(self.block);
            let value = trim(&value);
            match (!self.settings.is_null(value)).then(|| slow(cell, value))? {
                Ok(read) => return Some(read),
                Err(_) if null.is_none() && value.eq_ignore_ascii_case(b"nan") => {}
                Err(refusal) => flaws.push(Flaw { row, problem: refusal.problem(value, data_type) }),
            }
            None
        };
        let values = cells.iter().enumerate().map(|(row, &cell)| {
            // A block is larger than the nearer caches, and the processor cannot foresee these strides.
            prefetch(self.block, cells.get(row + 12).map_or(0, |ahead| ahead.start as usize));
            let raw = cell.raw(self.block);
            fast(raw).filter(|_| null != Some(raw)).unwrap_or_else(|| {
                let value = apart(|| unusual(row, cell));
                nulls.append_n_non_nulls(row - nulls.len());
                nulls.append(value.is_some());
                value.unwrap_or_default()
            })
        });
        let values = values.collect();
        nulls.append_n_non_nulls(cells.len() - nulls.len());
        (values, nulls)
    }
}

/// Keeps rare work out of a hot loop.
#[cold]
#[inline(never)]
fn apart<T>(work: impl FnOnce() -> T) -> T {
    work()
}
