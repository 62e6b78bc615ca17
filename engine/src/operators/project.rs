//! The stateless operators that work row by row: projection and filter.

use std::sync::Arc;

use arrow::array::{AsArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExpr;

use super::{Dropped, Transform, drop_late};
use crate::delta::Delta;
use crate::error::Result;

#[derive(Debug)]
pub struct Project {
    pub columns: Vec<Arc<dyn PhysicalExpr>>,
    pub schema: SchemaRef,
}

impl Transform for Project {
    fn apply(&self, delta: &Delta, _: &mut Dropped) -> Result<Delta> {
        let columns = self.columns.iter().zip(self.schema.fields()).map(|(expr, field)| {
            let column = expr.evaluate(&delta.batch)?.into_array(delta.len())?;
            // Some functions give `Utf8` where they declare `Utf8View`, or the reverse.
            Ok(if column.data_type() == field.data_type() { column } else { cast(&column, field.data_type())? })
        });
        delta.with_columns(&self.schema, columns.collect::<Result<_>>()?)
    }

    fn describe(&self) -> String {
        let names: Vec<_> = self.schema.fields().iter().map(|field| field.name().as_str()).collect();
        format!("project {}", names.join(", "))
    }
}

/// Keeps the rows that satisfy `predicate`, and of those only the columns `kept`.
#[derive(Debug)]
pub struct Filter {
    pub predicate: Arc<dyn PhysicalExpr>,
    pub text: String,
    pub kept: Vec<usize>,
    pub schema: SchemaRef,
}

impl Transform for Filter {
    fn apply(&self, delta: &Delta, _: &mut Dropped) -> Result<Delta> {
        let keep = self.predicate.evaluate(&delta.batch)?.into_array(delta.len())?;
        let narrowed = delta.with_columns(&self.schema, delta.columns(&self.kept))?;
        keep.as_boolean_opt().map_or_else(|| Ok(narrowed.slice(0, 0)), |keep| narrowed.filter(keep))
    }

    fn describe(&self) -> String {
        format!("filter {}", self.text)
    }
}

/// Appends each row's `_watermark`.
#[derive(Debug)]
pub struct ShowWatermark {
    pub schema: SchemaRef,
}

impl Transform for ShowWatermark {
    fn apply(&self, delta: &Delta, _: &mut Dropped) -> Result<Delta> {
        let mut columns = delta.batch.columns().to_vec();
        let data_type = self.schema.field(columns.len()).data_type();
        columns.push(match &delta.watermarks {
            Some(marks) => {
                let ticks = delta.watermark_ticks(crate::time::Unit::of(data_type)).unwrap_or_default();
                crate::time::timestamps(data_type, ticks, marks.nulls().cloned())
            }
            None => new_null_array(data_type, delta.len()),
        });
        delta.with_columns(&self.schema, columns)
    }

    fn describe(&self) -> String {
        "show _watermark".into()
    }
}

/// Leaves out the rows that are late by the column `time`, or have none, for an operator that does not itself.
#[derive(Debug)]
pub struct DropLate {
    pub grace: crate::time::Time,
    pub time: usize,
}

impl Transform for DropLate {
    fn apply(&self, delta: &Delta, dropped: &mut Dropped) -> Result<Delta> {
        drop_late(delta, self.time, self.grace, false, dropped)
    }

    fn describe(&self) -> String {
        "leave out late rows".into()
    }
}

/// Makes no row late from here on.
#[derive(Debug)]
pub struct ForgetWatermarks;

impl Transform for ForgetWatermarks {
    fn apply(&self, delta: &Delta, _: &mut Dropped) -> Result<Delta> {
        Ok(Delta { watermarks: None, ..delta.clone() })
    }

    fn describe(&self) -> String {
        "take no row as late".into()
    }
}
