//! The key table of an aggregating operator: the `GROUP BY` columns, and any numbers that follow them.

use std::ops::{Deref, DerefMut};

use arrow::datatypes::{DataType, Field};

use super::Aggregation;
use super::accumulators::{Named, Saved};
use crate::error::Result;
use crate::state::{Interned, KeyTable};

pub struct Keys {
    table: KeyTable,
    names: Vec<String>,
}

impl Keys {
    /// `numbers` name further columns, of `Int64`.
    pub fn new(aggregation: &Aggregation, numbers: &[&str]) -> Result<Self> {
        let mut fields = aggregation.key_fields();
        fields.extend(numbers.iter().map(|&name| Field::new(name, DataType::Int64, false)));
        let names = fields.iter().map(|field| field.name().clone()).collect();
        Ok(Self { table: KeyTable::new(fields.iter().map(Field::data_type))?, names })
    }

    pub fn width(&self) -> usize {
        self.names.len()
    }

    pub fn save(&self, slots: &[u32]) -> Result<Named> {
        Ok(self.names.iter().cloned().zip(self.table.read(slots)?).collect())
    }

    pub fn restore(&mut self, saved: &mut Saved<'_>, rows: usize) -> Result<Interned> {
        self.table.intern(saved.columns(self.names.len())?, rows)
    }
}

impl Deref for Keys {
    type Target = KeyTable;

    fn deref(&self) -> &KeyTable {
        &self.table
    }
}

impl DerefMut for Keys {
    fn deref_mut(&mut self) -> &mut KeyTable {
        &mut self.table
    }
}
