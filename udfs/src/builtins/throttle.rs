//! `throttle`: keeps at most one row of a key in any span of time.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::Result;

use crate::arguments::tick;
use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct Throttle;

impl CallOperator for Throttle {
    fn signature(&self) -> CallSignature {
        let description = "Keeps a row whose event time is at least d after that of the key's last kept row.";
        CallSignature::new("throttle", description).constant("d")
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let gap = arguments.duration("d")?.as_nanos().div_ceil(tick(arguments.time_unit()?).as_nanos()) as i128;
        Ok(Binding::new(move |_| Slots::new(AtLeast { gap }))
            .emits()
            .event_time()
            .state([("kept_at", DataType::Int64)]))
    }
}

struct AtLeast {
    gap: i128,
}

impl Kernel for AtLeast {
    type Slot = Option<i64>;

    fn process(&self, table: &mut Table<Option<i64>>, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        for (row, (&slot, time)) in rows.slots.iter().zip(rows.times).enumerate() {
            let Some(time) = time else { continue };
            let kept_at = &mut table.slots[slot as usize];
            if kept_at.is_none_or(|kept_at| i128::from(time) - i128::from(kept_at) >= self.gap) {
                *kept_at = Some(time);
                emitter.emit(row);
            }
        }
        Ok(vec![])
    }

    saved_as_record!();
}
