//! Which column is the event time, and which expressions still are that column.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Column, DFSchema};
use datafusion::functions::core::expr_fn::greatest;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};

use super::shape::{Clock, Role, Shape};
use crate::error::{Error, Result};
use crate::time::{Unit, is_utc};

/// The type that operators take a time of this type as. Durations are as fine as milliseconds, so it is at least that.
pub fn working_type(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::Timestamp(TimeUnit::Second, zone) => Some(DataType::Timestamp(TimeUnit::Millisecond, zone.clone())),
        DataType::Timestamp(..) => Some(data_type.clone()),
        DataType::Date32 | DataType::Date64 => Some(DataType::Timestamp(TimeUnit::Millisecond, None)),
        _ => None,
    }
}

/// `time` as its [`working_type`].
pub fn checked_time(time: Expr, schema: &DFSchema) -> Result<Expr> {
    let data_type = time.get_type(schema)?;
    let Some(working) = working_type(&data_type) else {
        let error =
            Error::sql(format!("the event time must be a timestamp, but {} is {data_type}", time.human_display()));
        return Err(error.with_hint("convert it, with to_timestamp or to_timestamp_millis for example"));
    };
    Ok(time.cast_to(&working, schema)?)
}

/// The event time of `plan`. `hint` says how to choose among several.
pub fn event_time(plan: &LogicalPlan, shape: &Shape, hint: &str) -> Result<Expr> {
    let schema = plan.schema();
    if let Some(clock) = shape.clocks.first() {
        return clock_expr(clock, schema);
    }
    let is_time = |index: &usize| matches!(schema.field(*index).data_type(), DataType::Timestamp(..));
    match &(0..schema.fields().len()).filter(is_time).map(|index| column(schema, index)).collect::<Vec<_>>()[..] {
        [only] => checked_time(only.clone(), schema),
        [] => Err(Error::sql("this needs an event time, but its input has no timestamp column")
            .with_hint("select the event time in the subquery, or compute one: ts AS to_timestamp_millis(epoch_ms)")),
        several => {
            let names: Vec<_> = several.iter().map(|column| column.human_display().to_string()).collect();
            Err(Error::sql(format!("any of these could be the event time: {}", names.join(", "))).with_hint(hint))
        }
    }
}

pub fn clock_expr(clock: &Clock, schema: &DFSchema) -> Result<Expr> {
    let times = clock.columns.iter().map(|&index| checked_time(column(schema, index), schema));
    let mut times = times.collect::<Result<Vec<_>>>()?;
    if times.len() == 1 {
        return Ok(times.remove(0));
    }
    let types = times.iter().map(|time| time.get_type(schema)).collect::<Result<Vec<_>, _>>()?;
    let finest = types.iter().min_by_key(|data_type| Unit::of(data_type).nanos()).unwrap_or(&DataType::Null);
    Ok(greatest(times.into_iter().map(|time| time.cast_to(finest, schema)).collect::<Result<_, _>>()?))
}

pub fn column(schema: &DFSchema, index: usize) -> Expr {
    Expr::Column(Column::from(schema.qualified_field(index)))
}

pub fn columns_of(schema: &DFSchema) -> impl Iterator<Item = Expr> + use<> {
    schema.columns().into_iter().map(Expr::Column)
}

/// The column whose values `expr` gives unchanged: through aliases, and casts that keep the instant.
pub fn plain_column(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    match expr {
        Expr::Column(column) => schema.maybe_index_of_column(column),
        Expr::Alias(alias) => plain_column(&alias.expr, schema),
        Expr::Cast(cast) => {
            let (from, to) = (cast.expr.get_type(schema).ok()?, expr.get_type(schema).ok()?);
            let (DataType::Timestamp(_, from_zone), DataType::Timestamp(_, to_zone)) = (&from, &to) else {
                return None;
            };
            let same_instant = from_zone.is_some() || to_zone.as_deref().is_none_or(is_utc);
            (same_instant && Unit::of(&to).nanos() <= Unit::of(&from).nanos())
                .then(|| plain_column(&cast.expr, schema))?
        }
        _ => None,
    }
}

impl Shape {
    /// The clock that `time` reads.
    pub fn clock_of(&self, time: &Expr, schema: &DFSchema) -> Option<&Clock> {
        let mut columns = match time {
            Expr::Alias(alias) => return self.clock_of(&alias.expr, schema),
            Expr::ScalarFunction(call) if call.name() == "greatest" => {
                call.args.iter().map(|argument| plain_column(argument, schema)).collect::<Option<Vec<_>>>()?
            }
            other => vec![plain_column(other, schema)?],
        };
        columns.sort_unstable();
        self.clocks.iter().find(|clock| clock.columns == columns)
    }

    /// Like [`clock_of`](Self::clock_of). Any other time has no late rows, and is complete when the input ends.
    pub fn clock_or_end(&self, time: &Expr, schema: &DFSchema) -> Clock {
        let at_the_end = Clock { columns: Vec::new(), bound: 0, ticking: false, may_be_late: false, role: Role::Time };
        self.clock_of(time, schema).cloned().unwrap_or(at_the_end)
    }

    /// The position among `keys` of a time after which a key gets no more rows, and its clock.
    pub fn closing_key(&self, keys: &[Expr], schema: &DFSchema) -> Option<(usize, Clock)> {
        let key_of = |clock: &Clock| keys.iter().position(|key| self.clock_of(key, schema) == Some(clock));
        let settled = self.clocks.iter().filter(|clock| !clock.may_be_late);
        // A window's end closes no later than its start.
        settled.filter_map(|clock| Some((key_of(clock)?, clock.clone()))).min_by_key(|(_, c)| c.role != Role::WindowEnd)
    }

    /// The clocks whose bounds still hold when rows wait until `closing` has passed.
    pub fn clocks_after(&self, closing: &Clock) -> Vec<Clock> {
        let follow = |clock: &Clock| match (closing.role, clock.role) {
            _ if clock == closing => Some(clock.clone()),
            (Role::WindowEnd, Role::WindowStart | Role::InWindow) => Some(clock.clone()),
            (Role::WindowStart, Role::WindowEnd | Role::InWindow) => {
                Some(Clock { bound: closing.bound, ..clock.clone() })
            }
            _ => None,
        };
        self.clocks.iter().filter_map(follow).collect()
    }
}
