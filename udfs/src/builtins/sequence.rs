//! `sequence`: an arithmetic progression for each key.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct Sequence;

impl CallOperator for Sequence {
    fn signature(&self) -> CallSignature {
        CallSignature::new("sequence", "Numbers each key's rows: start, start + increment, and so on.")
            .optional("start", 1i64)
            .optional("increment", 1i64)
            .columns(["sequence"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        Ok(progression(arguments.integer("start")?, arguments.integer("increment")?))
    }
}

pub fn progression(start: i64, increment: i64) -> Binding {
    Binding::new(move |_| Slots::new(Progression { start, increment }))
        .columns([DataType::Int64])
        .state([("rows", DataType::Int64)])
}

struct Progression {
    start: i64,
    increment: i64,
}

impl Kernel for Progression {
    type Slot = i64;

    fn process(&self, table: &mut Table<i64>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let mut furthest = 0;
        let values = rows.slots.iter().map(|&slot| {
            let seen = &mut table.slots[slot as usize];
            let value = self.start.wrapping_add(seen.wrapping_mul(self.increment));
            furthest = furthest.max(*seen);
            *seen += 1;
            value
        });
        let values: Vec<i64> = values.collect();
        let last = i128::from(self.start) + i128::from(furthest) * i128::from(self.increment);
        if i64::try_from(last).is_err() {
            return exec_err!("overflow: {last} does not fit BIGINT");
        }
        Ok(vec![Arc::new(Int64Array::from(values))])
    }

    saved_as_record!();
}
