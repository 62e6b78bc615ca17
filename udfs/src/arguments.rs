//! A call's arguments, matched to the declared parameters and read with checks.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DataFusionError, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::physical_expr::PhysicalExpr;

use crate::host::{Argument, ArgumentValue};
use crate::registry::suggestion;
use crate::signature::{NANOS_PER_DAY, literal};
use crate::{CallSignature, ParameterKind};

/// The arguments of one call, by parameter name. Each reader fails with a message that is fit for the user.
pub struct Arguments<'a> {
    signature: &'a CallSignature,
    given: &'a [Argument<'a>],
    /// For each parameter, which of `given` it got.
    pub(crate) positions: Vec<Option<usize>>,
    time_unit: Option<TimeUnit>,
}

impl<'a> Arguments<'a> {
    pub(crate) fn new(
        signature: &'a CallSignature,
        given: &'a [Argument<'a>],
        time_unit: Option<TimeUnit>,
    ) -> Result<Self> {
        let parameters = &signature.parameters;
        let mut positions = vec![None; parameters.len()];
        for (position, argument) in given.iter().enumerate() {
            let index = match &argument.name {
                Some(name) => parameters.iter().position(|p| p.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
                    let hint = suggestion(name, parameters.iter().map(|p| p.name.as_str()));
                    plan_datafusion_err!("{signature} has no parameter `{name}`{hint}")
                })?,
                None if given[..position].iter().any(|earlier| earlier.name.is_some()) => {
                    return plan_err!("{signature}: arguments by position must come before those by name");
                }
                None if position >= parameters.len() => {
                    return plan_err!("{signature} takes at most {} arguments, not {}", parameters.len(), given.len());
                }
                None => position,
            };
            if positions[index].replace(position).is_some() {
                return plan_err!("{signature} is given `{}` twice", parameters[index].name);
            }
        }
        let arguments = Self { signature, given, positions, time_unit };
        arguments.check_kinds()?;
        Ok(arguments)
    }

    fn check_kinds(&self) -> Result<()> {
        for (parameter, position) in self.signature.parameters.iter().zip(&self.positions) {
            let expected = match (parameter.kind, position.map(|position| &self.given[position].value)) {
                (_, None) if parameter.default.is_none() => {
                    return plan_err!("{} is missing the argument `{}`", self.signature, parameter.name);
                }
                (_, None) | (ParameterKind::Lambda, Some(ArgumentValue::Lambda { .. })) => continue,
                (ParameterKind::Lambda, _) => "a lambda, such as acc -> acc + 1",
                (_, Some(ArgumentValue::Lambda { .. })) => "a value, not a lambda",
                (ParameterKind::Constant, Some(ArgumentValue::Column(_))) => "a constant, the same for every row",
                _ => continue,
            };
            return Err(self.must_be(&parameter.name, expected));
        }
        Ok(())
    }

    /// The error "`name` of this operator must be `expected`".
    pub fn must_be(&self, name: &str, expected: impl Display) -> DataFusionError {
        plan_datafusion_err!("`{name}` of {} must be {expected}", self.signature.name)
    }

    /// The type of a per-row or constant argument. A dictionary counts as its values.
    pub fn data_type(&self, name: &str) -> Result<DataType> {
        let data_type = match self.given(name)? {
            Some(ArgumentValue::Column(data_type)) => data_type.clone(),
            _ => self.constant(name)?.data_type(),
        };
        Ok(match data_type {
            DataType::Dictionary(_, values) => *values,
            other => other,
        })
    }

    /// A constant argument, or its default.
    pub fn constant(&self, name: &str) -> Result<&'a ScalarValue> {
        let value = match self.given(name)? {
            Some(ArgumentValue::Constant(value)) => Some(value),
            Some(_) => None,
            None => self.signature.parameters[self.index(name)?].default.as_ref(),
        };
        value.ok_or_else(|| self.must_be(name, "a constant"))
    }

    /// A constant whole number.
    pub fn integer(&self, name: &str) -> Result<i64> {
        let value = self.constant(name)?;
        match value.cast_to(&DataType::Int64) {
            Ok(ScalarValue::Int64(Some(whole))) if self.float(name).is_ok_and(|float| float.fract() == 0.0) => {
                Ok(whole)
            }
            _ => Err(self.must_be(name, format_args!("a whole number that fits BIGINT, not {}", literal(value)))),
        }
    }

    /// A constant number.
    pub fn float(&self, name: &str) -> Result<f64> {
        let value = self.constant(name)?;
        match value.cast_to(&DataType::Float64) {
            Ok(ScalarValue::Float64(Some(float))) if value.data_type().is_numeric() => Ok(float),
            _ => Err(self.must_be(name, format_args!("a number, not {}", literal(value)))),
        }
    }

    /// A constant `true` or `false`.
    pub fn boolean(&self, name: &str) -> Result<bool> {
        match self.constant(name)? {
            ScalarValue::Boolean(Some(value)) => Ok(*value),
            other => Err(self.must_be(name, format_args!("true or false, not {}", literal(other)))),
        }
    }

    /// A constant length of time: an interval, its text, or a whole number of milliseconds.
    pub fn duration(&self, name: &str) -> Result<Duration> {
        let value = self.constant(name)?;
        let nanos = if value.data_type().is_integer() {
            i128::from(self.integer(name)?) * 1_000_000
        } else {
            match value.cast_to(&DataType::Interval(arrow::datatypes::IntervalUnit::MonthDayNano)) {
                Ok(ScalarValue::IntervalMonthDayNano(Some(interval))) if interval.months == 0 => {
                    i128::from(interval.days) * NANOS_PER_DAY + i128::from(interval.nanoseconds)
                }
                Ok(ScalarValue::IntervalMonthDayNano(Some(_))) => {
                    return Err(self.must_be(name, "a fixed length of time; months vary, so give it in days"));
                }
                _ => {
                    let expected = format!("a duration such as INTERVAL '10 seconds', not {}", literal(value));
                    return Err(self.must_be(name, expected));
                }
            }
        };
        let nanos = u128::try_from(nanos).map_err(|_| self.must_be(name, "a duration that is not negative"))?;
        Ok(Duration::from_nanos_u128(nanos))
    }

    /// Plans a lambda whose parameter has the type `parameter`. Returns its body, and the types of the columns that
    /// the body is evaluated over: those of the row that it uses, then the parameter.
    pub fn lambda(&self, name: &str, parameter: &DataType) -> Result<(Arc<dyn PhysicalExpr>, Vec<DataType>)> {
        match self.given(name)? {
            Some(ArgumentValue::Lambda { columns, plan }) => {
                Ok((plan(parameter)?, columns.iter().chain([parameter]).cloned().collect()))
            }
            _ => Err(self.must_be(name, "a lambda")),
        }
    }

    /// The unit of [`Rows::times`](crate::Rows::times) and of timers. Fails if the input has no event time.
    pub fn time_unit(&self) -> Result<TimeUnit> {
        self.time_unit.ok_or_else(|| {
            plan_datafusion_err!(
                "{} needs an event time; declare a WATERMARK on the stream, or name the column with OVER (ORDER BY ...)",
                self.signature.name
            )
        })
    }

    pub(crate) fn signature(&self) -> &CallSignature {
        self.signature
    }

    fn index(&self, name: &str) -> Result<usize> {
        let index = self.signature.parameters.iter().position(|parameter| parameter.name == name);
        index.ok_or_else(|| plan_datafusion_err!("{} reads `{name}`, which it does not declare", self.signature))
    }

    fn given(&self, name: &str) -> Result<Option<&'a ArgumentValue<'a>>> {
        Ok(self.positions[self.index(name)?].map(|position| &self.given[position].value))
    }
}

/// `duration` in `unit`, rounded down: whole times are more than it apart exactly when they are more than this apart.
pub(crate) fn ticks(duration: Duration, unit: TimeUnit) -> i64 {
    i64::try_from(duration.as_nanos() / tick(unit).as_nanos()).unwrap_or(i64::MAX)
}

/// The length of one `unit`.
pub(crate) fn tick(unit: TimeUnit) -> Duration {
    match unit {
        TimeUnit::Second => Duration::from_secs(1),
        TimeUnit::Millisecond => Duration::from_millis(1),
        TimeUnit::Microsecond => Duration::from_micros(1),
        TimeUnit::Nanosecond => Duration::from_nanos(1),
    }
}
