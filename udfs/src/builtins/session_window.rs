//! `session_window`: numbers each key's bursts of rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::{Result, ScalarValue};

use super::number::null_where_zero;
use crate::arguments::ticks;
use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct SessionWindow;

impl CallOperator for SessionWindow {
    fn signature(&self) -> CallSignature {
        let description = "Numbers each key's sessions from 1. A new one starts when ts is more than gap after the \
                           previous row's. Integers count as milliseconds.";
        CallSignature::new("session_window", description)
            .per_row("ts")
            .optional("gap", ScalarValue::new_interval_mdn(0, 0, 30_000_000_000))
            .columns(["session_id", "is_new_session"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let (input, unit) = match arguments.data_type("ts")? {
            timestamp @ DataType::Timestamp(unit, _) => (timestamp, unit),
            DataType::Date32 | DataType::Date64 => (DataType::Date64, TimeUnit::Millisecond),
            other if other.is_integer() || other.is_null() => (DataType::Int64, TimeUnit::Millisecond),
            other => {
                let expected = format!("a timestamp, a date or whole milliseconds, not {other}; CAST it");
                return Err(arguments.must_be("ts", expected));
            }
        };
        let gap = ticks(arguments.duration("gap")?, unit);
        Ok(Binding::new(move |_| Slots::new(Sessions { gap }))
            .arguments([input])
            .columns([DataType::Int64, DataType::Boolean])
            .state([("session_id", DataType::Int64), ("previous", DataType::Int64)]))
    }
}

struct Sessions {
    gap: i64,
}

impl Kernel for Sessions {
    /// The session, 0 before the first, and the previous row's time.
    type Slot = (i64, i64);

    fn process(&self, table: &mut Table<(i64, i64)>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let times = cast(&rows.arguments[0], &DataType::Int64)?;
        let mut starts = vec![false; rows.slots.len()];
        let each = rows.slots.iter().zip(times.as_primitive::<Int64Type>()).zip(&mut starts);
        let sessions = each.enumerate().map(|(row, ((&slot, time), starts))| {
            table.look_ahead(rows.slots, row);
            let (session, previous) = &mut table.slots[slot as usize];
            if let Some(time) = time {
                *starts = (*session == 0) | (time.saturating_sub(*previous) > self.gap);
                *session += i64::from(*starts);
                *previous = time;
            }
            *session
        });
        let sessions: Vec<i64> = sessions.collect();
        let nulls = null_where_zero(&sessions);
        let starts = BooleanBuffer::collect_bool(starts.len(), |row| starts[row]);
        Ok(vec![Arc::new(Int64Array::new(sessions.into(), nulls)), Arc::new(BooleanArray::new(starts, None))])
    }

    saved_as_record!();
}
