//! `throttle`: keeps at most one row of a key in any span of time.

use std::hint::select_unpredictable;

use arrow::array::{Array, ArrayRef};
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
        let (times, nulls) = (&rows.times.values()[..], rows.times.nulls());
        emitter.emit_where(times.len(), |row| {
            table.look_ahead(rows.slots, row);
            let (kept_at, time) = (&mut table.slots[rows.slots[row] as usize], times[row]);
            let has_time = nulls.is_none_or(|nulls| nulls.is_valid(row));
            let keep = has_time & kept_at.is_none_or(|kept_at| i128::from(time) - i128::from(kept_at) >= self.gap);
            *kept_at = select_unpredictable(keep, Some(time), *kept_at);
            keep
        });
        Ok(vec![])
    }

    saved_as_record!();
}
