//! From what a caller gives to the stored columns of a log or table.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, Int64Array, RecordBatch, StringViewArray, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Schema};
use tailrace_sql::sqlparser::ast::{self, Expr, Spanned, UnaryOperator, Value};

use super::exactly;
use crate::database::catalog::{Scope, Writable, column_position};
use crate::delta::{Delta, batch_of};
use crate::error::{Error, Result};
use crate::runtime::Watermark;

/// A literal, which needs no planning.
enum Literal<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    /// Any other number, as it was written.
    Number(String),
    Text(&'a str),
    /// `TIMESTAMP '...'`.
    Timestamp(&'a str),
}

impl<'a> Literal<'a> {
    fn of(expr: &'a Expr) -> Option<Self> {
        let number = |text: String| text.parse().map_or(Self::Number(text), Self::Integer);
        Some(match expr {
            Expr::Value(value) => match &value.value {
                Value::Null => Self::Null,
                Value::Boolean(value) => Self::Boolean(*value),
                Value::Number(digits, _) => number(digits.clone()),
                Value::SingleQuotedString(text) => Self::Text(text),
                _ => return None,
            },
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match &**expr {
                Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) => number(format!("-{digits}")),
                _ => return None,
            },
            Expr::TypedString(typed) => match (&typed.data_type, &typed.value.value) {
                (ast::DataType::Timestamp(None, ast::TimezoneInfo::None), Value::SingleQuotedString(text)) => {
                    Self::Timestamp(text)
                }
                _ => return None,
            },
            _ => return None,
        })
    }
}

/// The literals as one column that casts to `target`, if they are all of a kind.
fn literals(cells: &[&Expr], target: &DataType) -> Option<ArrayRef> {
    let cells = cells.iter().map(|cell| Literal::of(cell)).collect::<Option<Vec<_>>>()?;
    fn all<'a, T, A: FromIterator<Option<T>> + Array + 'static>(
        cells: &'a [Literal<'a>],
        value: impl Fn(&'a Literal<'a>) -> Option<T>,
    ) -> Option<ArrayRef> {
        let cell = |cell| if matches!(cell, &Literal::Null) { Some(None) } else { value(cell).map(Some) };
        cells.iter().map(cell).collect::<Option<A>>().map(|column| Arc::new(column) as ArrayRef)
    }
    if cells.iter().all(|cell| matches!(cell, Literal::Null)) {
        return Some(new_null_array(target, cells.len()));
    }
    // As text, a number reaches a decimal column without passing through a float.
    let takes_digits = target.is_floating() || target.is_decimal();
    all::<_, Int64Array>(&cells, |cell| if let Literal::Integer(value) = cell { Some(*value) } else { None })
        .or_else(|| {
            all::<_, BooleanArray>(&cells, |cell| if let Literal::Boolean(value) = cell { Some(*value) } else { None })
        })
        .or_else(|| {
            all::<_, StringViewArray>(&cells, |cell| match cell {
                Literal::Text(text) => Some(text.to_string()),
                Literal::Timestamp(text) if matches!(target, DataType::Timestamp(_, None)) => Some(text.to_string()),
                Literal::Integer(value) if takes_digits => Some(value.to_string()),
                Literal::Number(digits) if takes_digits => Some(digits.clone()),
                _ => None,
            })
        })
}

fn no_columns(rows: usize) -> Result<RecordBatch> {
    batch_of(&Arc::new(Schema::empty()), Vec::new(), rows)
}

/// The value of an expression over no row.
pub fn constant(scope: &Scope<'_>, expr: &Expr) -> Result<ArrayRef> {
    match literals(&[expr], &DataType::Null) {
        Some(value) => Ok(value),
        None => Ok(scope.planner().expression(expr, &[])?.evaluate(&no_columns(1)?)?.into_array(1)?),
    }
}

pub fn is_default(expr: &Expr) -> bool {
    matches!(expr, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}

impl Writable {
    /// The position of a stored column.
    pub fn position(&self, name: &str) -> Result<usize> {
        column_position(&self.layout.stored, name).map_err(|error| match column_position(&self.layout.schema, name) {
            Ok(_) => Error::sql(format!("column {name} is computed, and cannot be written")),
            Err(_) => error,
        })
    }

    pub fn default_of(&self, column: usize, rows: usize) -> Result<ArrayRef> {
        let field = self.layout.stored.field(column);
        match &self.defaults[column] {
            Some(default) => exactly(&default.evaluate(&no_columns(rows)?)?.into_array(rows)?, field),
            None => Ok(new_null_array(field.data_type(), rows)),
        }
    }

    /// The stored columns, from `given` values for those at `positions` and defaults for the others.
    pub fn stored(&self, positions: &[usize], given: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
        let column = |(column, field)| match positions.iter().position(|&position| position == column) {
            Some(index) => exactly(&given[index], field),
            None => self.default_of(column, rows),
        };
        let columns = self.layout.stored.fields().iter().map(Arc::as_ref).enumerate().map(column);
        batch_of(&self.layout.stored, columns.collect::<Result<_>>()?, rows)
    }

    pub fn by_name(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut positions = Vec::new();
        for field in rows.schema_ref().fields() {
            let position = self.position(field.name())?;
            if positions.contains(&position) {
                return Err(Error::sql(format!("column {} is given twice", field.name())));
            }
            positions.push(position);
        }
        self.stored(&positions, rows.columns(), rows.num_rows())
    }

    /// One column of `VALUES`. Each cell is cast by itself, so none is first widened to suit the others.
    pub fn cells(&self, scope: &Scope<'_>, column: usize, cells: &[&Expr]) -> Result<ArrayRef> {
        let field = self.layout.stored.field(column);
        if let Some(Ok(all)) = literals(cells, field.data_type()).map(|all| exactly(&all, field)) {
            return Ok(all);
        }
        let value = |cell: &&Expr| {
            let value = match literals(&[cell], field.data_type()) {
                Some(value) => Ok(value),
                None if is_default(cell) => self.default_of(column, 1),
                None => constant(scope, cell),
            };
            value.and_then(|value| exactly(&value, field)).map_err(|error| error.at(cell.span()))
        };
        let values = cells.iter().map(value).collect::<Result<Vec<_>>>()?;
        Ok(concat(&values.iter().map(Arc::as_ref).collect::<Vec<_>>())?)
    }

    /// Gives stored rows their computed columns and watermarks, and checks `NOT NULL`.
    pub fn admit(&self, stored: &RecordBatch, watermark: &mut Watermark) -> Result<Delta> {
        let delta = watermark.admit(&self.layout, stored, true)?;
        match self.not_null.iter().find(|&&column| delta.batch.column(column).logical_null_count() > 0) {
            Some(&column) => Err(Error::data(format!(
                "column {} cannot be NULL: it is NOT NULL, or part of the primary key",
                self.layout.schema.field(column).name()
            ))),
            None => Ok(delta),
        }
    }
}
