//! The columns of a declared stream or table: their types, the computed ones and the event time.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::sql::sqlparser::ast;

use super::Planner;
use super::bind::Binder;
use super::compile::Compiler;
use super::shape::{Clock, Role, Shape};
use super::time_columns::working_type;
use crate::error::{Error, Result};
use crate::time::{Time, Unit};

/// The columns of a declared stream or table, and how they follow from the stored ones.
#[derive(Debug, Clone)]
pub struct Layout {
    /// What a source or an `INSERT` supplies.
    pub stored: SchemaRef,
    /// What queries see, and then the source's hidden columns. All fields are nullable.
    pub schema: SchemaRef,
    /// Each column of `schema`, over `stored`.
    pub columns: Vec<Arc<dyn PhysicalExpr>>,
    /// The event time's position in `schema`, and the delay if there is a `WATERMARK`.
    pub event_time: Option<(usize, Option<Time>)>,
}

impl Layout {
    /// The stored columns as they are, with no event time.
    pub fn plain(stored: SchemaRef) -> Self {
        let column = |(index, field): (usize, &FieldRef)| Arc::new(Column::new(field.name(), index)) as _;
        let columns = stored.fields().iter().enumerate().map(column).collect();
        Self { schema: stored.clone(), stored, columns, event_time: None }
    }

    /// The shape of a stream with this layout, whose bounds are `[ended, watermark]`.
    pub fn shape(&self) -> Shape {
        let clock = |(column, delay): (usize, Option<Time>)| Clock {
            columns: vec![column],
            bound: 1,
            ticking: delay.is_some(),
            may_be_late: delay.is_some(),
            role: Role::Time,
        };
        Shape { changing: false, clocks: self.event_time.map(clock).into_iter().collect(), key: None, ordered: true }
    }
}

/// `expr` with each column replaced by what `replacement` gives for its position.
pub fn substitute(
    expr: &Arc<dyn PhysicalExpr>,
    replacement: impl Fn(&Column) -> Arc<dyn PhysicalExpr>,
) -> Result<Arc<dyn PhysicalExpr>> {
    let replaced = expr.clone().transform_up(|part| {
        Ok(part
            .downcast_ref::<Column>()
            .map(&replacement)
            .map_or_else(|| Transformed::no(part.clone()), Transformed::yes))
    });
    Ok(replaced?.data)
}

impl Planner<'_> {
    /// The Arrow type of a declared column.
    pub fn column_type(&self, declared: &ast::DataType) -> Result<DataType> {
        let compiler = Compiler::new(self.session, &[]);
        let declared = &match declared {
            ast::DataType::JSON | ast::DataType::JSONB | ast::DataType::Uuid => ast::DataType::Text,
            ast::DataType::Blob(None) => ast::DataType::Bytea,
            ast::DataType::Datetime(precision) => ast::DataType::Timestamp(*precision, ast::TimezoneInfo::None),
            other => other.clone(),
        };
        Ok(match (Binder::new(self, &compiler).data_type(declared)?, declared) {
            // Nanoseconds, DataFusion's choice, cannot hold the year 9999. A zone changes only how an instant is shown.
            (DataType::Timestamp(unit, zone), ast::DataType::Timestamp(precision, with_zone)) => {
                let zoned = matches!(with_zone, ast::TimezoneInfo::Tz | ast::TimezoneInfo::WithTimeZone);
                let unit = if precision.is_none() { TimeUnit::Microsecond } else { unit };
                DataType::Timestamp(unit, zone.or_else(|| zoned.then(|| "UTC".into())))
            }
            (other, _) => other,
        })
    }

    /// `stored` are the declared or inferred columns and `hidden` of them, the last, are hidden. `computed` gives each
    /// computed column's position among the visible ones, its name and its expression.
    pub fn layout(
        &self,
        stored: SchemaRef,
        hidden: usize,
        computed: &[(usize, ast::Ident, ast::Expr)],
        watermark: Option<(&ast::Ident, Time)>,
    ) -> Result<Layout> {
        let Layout { mut columns, .. } = Layout::plain(stored.clone());
        let mut fields: Vec<Field> = stored.fields().iter().map(|field| field.as_ref().clone()).collect();
        for (position, name, expr) in computed {
            if fields.iter().any(|field| field.name().eq_ignore_ascii_case(&name.value)) {
                return Err(Error::sql(format!("there is already a column named {}", name.value)).at(name.span));
            }
            let over_earlier = self.expression(expr, &[("", &Schema::new(fields.clone()))])?;
            let over_stored = substitute(&over_earlier, |column| columns[column.index()].clone())?;
            let position = (*position).min(fields.len() - hidden);
            fields.insert(position, Field::new(&name.value, over_stored.data_type(&stored)?, true));
            columns.insert(position, over_stored);
        }
        let event_time = match watermark {
            Some((name, delay)) => {
                let index = event_column(&fields, name, delay)?;
                let working = working_type(fields[index].data_type()).unwrap_or(DataType::Null);
                columns[index] = cast(columns[index].clone(), &stored, working.clone())?;
                fields[index].set_data_type(working);
                Some((index, Some(delay)))
            }
            None => {
                let is_time = |index: &usize| matches!(fields[*index].data_type(), DataType::Timestamp(..));
                let times: Vec<usize> = (0..fields.len() - hidden).filter(is_time).collect();
                (times.len() == 1).then(|| (times[0], None))
            }
        };
        let fields: Vec<_> = fields.into_iter().map(|field| field.with_nullable(true)).collect();
        Ok(Layout { stored, schema: Arc::new(Schema::new(fields)), columns, event_time })
    }
}

/// The position of the column that a `WATERMARK` is for.
fn event_column(fields: &[Field], name: &ast::Ident, delay: Time) -> Result<usize> {
    let exact = fields.iter().position(|field| *field.name() == name.value);
    let Some(index) =
        exact.or_else(|| fields.iter().position(|f| f.name().to_lowercase() == name.value.to_lowercase()))
    else {
        let error = Error::sql(format!("there is no column named {}", name.value)).at(name.span);
        return Err(error.suggesting(&name.value, fields.iter().map(|field| field.name().as_str())));
    };
    match working_type(fields[index].data_type()) {
        Some(working) if delay % Unit::of(&working).nanos() == 0 => Ok(index),
        Some(_) => Err(Error::sql(format!("the delay is finer than the values of {}", name.value)).at(name.span)),
        None => Err(Error::sql(format!("{} is {}, not a timestamp", name.value, fields[index].data_type()))
            .with_hint(format!("add a computed column, such as ts AS to_timestamp_millis({})", name.value))
            .at(name.span)),
    }
}
