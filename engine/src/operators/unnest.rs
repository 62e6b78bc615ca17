//! `UNNEST`: a row for each element of its lists, which are taken side by side.

use arrow::array::{Array, AsArray, ListArray, UInt32Array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::NullHandling;

use super::{Dropped, Transform};
use crate::delta::Delta;
use crate::error::Result;

/// Replaces each of the columns `lists` by its elements. A shorter list is filled up with NULLs.
#[derive(Debug)]
pub struct Unnest {
    pub lists: Vec<usize>,
    pub nulls: NullHandling,
    pub schema: SchemaRef,
}

impl Unnest {
    fn rows_for(&self, list: &ListArray, row: usize) -> usize {
        let length = list.is_valid(row).then(|| list.value_length(row) as usize);
        match self.nulls {
            NullHandling::Drop => length.unwrap_or(0),
            NullHandling::Preserve => length.unwrap_or(1),
            NullHandling::PreserveAndExpandEmpty => length.unwrap_or(1).max(1),
        }
    }
}

impl Transform for Unnest {
    fn apply(&self, delta: &Delta, _: &mut Dropped) -> Result<Delta> {
        let as_list = |&column: &usize| {
            let list = DataType::new_list(self.schema.field(column).data_type().clone(), true);
            Ok(cast(delta.batch.column(column), &list)?.as_list::<i32>().clone())
        };
        let lists = self.lists.iter().map(as_list).collect::<Result<Vec<_>>>()?;
        let longest = |row| lists.iter().map(|list| self.rows_for(list, row)).max().unwrap_or(0);
        let lengths: Vec<usize> = (0..delta.len()).map(longest).collect();
        let places = || lengths.iter().enumerate().flat_map(|(row, &length)| (0..length).map(move |at| (row, at)));

        let others: Vec<usize> = (0..delta.batch.num_columns()).filter(|column| !self.lists.contains(column)).collect();
        let repeated = delta.with_columns(&self.schema.project(&others)?.into(), delta.columns(&others))?;
        let repeated = repeated.take(&UInt32Array::from_iter_values(places().map(|(row, _)| row as u32)))?;
        let mut columns = repeated.batch.columns().to_vec();
        for (&column, list) in self.lists.iter().zip(&lists) {
            let element = |(row, at): (usize, usize)| {
                let exists = list.is_valid(row) && at < list.value_length(row) as usize;
                exists.then(|| list.value_offsets()[row] as u32 + at as u32)
            };
            columns.insert(column, take(list.values(), &places().map(element).collect::<UInt32Array>(), None)?);
        }
        repeated.with_columns(&self.schema, columns)
    }

    fn describe(&self) -> String {
        "unnest".into()
    }
}
