//! What an operator declares about itself: its name, parameters and columns.

use std::fmt;

use arrow::datatypes::IntervalMonthDayNano;
use datafusion::common::ScalarValue;

const SECOND: i128 = 1_000_000_000;
pub(crate) const NANOS_PER_DAY: i128 = 86_400 * SECOND;

/// An operator's name, parameters and columns, as `SHOW OPERATORS` lists them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CallSignature {
    /// The name after `CALL`, matched in any letter case.
    pub name: String,
    /// What the operator does, in a sentence or two.
    pub description: String,
    /// The parameters, in positional order.
    pub parameters: Vec<Parameter>,
    /// The names of the output columns. Their types come from [`Binding::columns`](crate::Binding::columns).
    pub columns: Vec<String>,
    /// The layout of the saved state, from 1. See [`CallOperator::migrate`](crate::CallOperator::migrate).
    pub state_version: u32,
}

impl CallSignature {
    /// An operator with no parameters or columns yet.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            parameters: vec![],
            columns: vec![],
            state_version: 1,
        }
    }

    /// Adds a parameter that takes an expression over the row.
    pub fn per_row(self, name: &str) -> Self {
        self.parameter(name, ParameterKind::PerRow, None)
    }

    /// Adds a parameter that must be given, as a constant.
    pub fn constant(self, name: &str) -> Self {
        self.parameter(name, ParameterKind::Constant, None)
    }

    /// Adds a constant parameter that may be left out.
    pub fn optional(self, name: &str, default: impl Into<ScalarValue>) -> Self {
        self.parameter(name, ParameterKind::Constant, Some(default.into()))
    }

    /// Adds a parameter that takes `name -> expression`.
    pub fn lambda(self, name: &str) -> Self {
        self.parameter(name, ParameterKind::Lambda, None)
    }

    /// Names the output columns.
    pub fn columns<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        self.columns = names.into_iter().map(String::from).collect();
        self
    }

    /// Sets the state version. Raise it whenever the state's fields or their meaning change.
    pub fn state_version(mut self, version: u32) -> Self {
        self.state_version = version;
        self
    }

    /// The parameters as they are written in a call: `x, size => 10`.
    #[doc(hidden)]
    pub fn parameter_list(&self) -> String {
        self.parameters.iter().map(Parameter::to_string).collect::<Vec<_>>().join(", ")
    }

    fn parameter(mut self, name: &str, kind: ParameterKind, default: Option<ScalarValue>) -> Self {
        self.parameters.push(Parameter { name: name.into(), kind, default });
        self
    }
}

impl fmt::Display for CallSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name, self.parameter_list())
    }
}

/// One declared parameter.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Parameter {
    /// The name before `=>`.
    pub name: String,
    /// What it accepts.
    pub kind: ParameterKind,
    /// The value when the argument is left out.
    pub default: Option<ScalarValue>,
}

/// What a parameter accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParameterKind {
    /// Any expression; the operator is given it as a column.
    PerRow,
    /// A value that is known when the query is planned.
    Constant,
    /// `name -> expression`, over that name and the row's columns.
    Lambda,
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match &self.default {
            None if self.kind == ParameterKind::Lambda => write!(f, "acc -> {name}"),
            None => write!(f, "{name}"),
            Some(value) => write!(f, "{name} => {}", literal(value)),
        }
    }
}

/// A constant as it is written in SQL.
pub(crate) fn literal(value: &ScalarValue) -> String {
    match (value, value.try_as_str()) {
        (_, Some(Some(text))) => format!("'{}'", text.replace('\'', "''")),
        (ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano { months: 0, days, nanoseconds })), _) => {
            let nanos = i128::from(*days) * NANOS_PER_DAY + i128::from(*nanoseconds);
            let units = [
                (NANOS_PER_DAY, "day"),
                (3600 * SECOND, "hour"),
                (60 * SECOND, "minute"),
                (SECOND, "second"),
                (1_000_000, "millisecond"),
            ];
            let (length, unit) = units.into_iter().find(|(length, _)| nanos % length == 0).unwrap_or((1, "nanosecond"));
            format!("INTERVAL '{} {unit}{}'", nanos / length, if nanos == length { "" } else { "s" })
        }
        _ => value.to_string(),
    }
}
