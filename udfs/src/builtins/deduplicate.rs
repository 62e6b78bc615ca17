//! `deduplicate`: keeps each key's first row.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::Result;

use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct Deduplicate;

impl CallOperator for Deduplicate {
    fn signature(&self) -> CallSignature {
        CallSignature::new("deduplicate", "Keeps each key's first row. With a TTL, also the first after each expiry.")
    }

    fn bind(&self, _: &Arguments<'_>) -> Result<Binding> {
        Ok(Binding::new(|_| Slots::new(Self)).emits().state([("seen", DataType::Boolean)]))
    }
}

impl Kernel for Deduplicate {
    type Slot = bool;

    fn process(&self, table: &mut Table<bool>, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        for (row, &slot) in rows.slots.iter().enumerate() {
            if !std::mem::replace(&mut table.slots[slot as usize], true) {
                emitter.emit(row);
            }
        }
        Ok(vec![])
    }

    saved_as_record!();
}
