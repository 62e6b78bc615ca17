//! `debounce`: keeps the last row before each silence.

use arrow::array::ArrayRef;
use datafusion::common::Result;

use crate::arguments::ticks;
use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows, Timer};

pub struct Debounce;

impl CallOperator for Debounce {
    fn signature(&self) -> CallSignature {
        let description = "Keeps a row whose key's next row is more than d later, or never comes. \
                           It always runs in event-time order.";
        CallSignature::new("debounce", description).constant("d")
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let silence = ticks(arguments.duration("d")?, arguments.time_unit()?);
        Ok(Binding { silence: Some(silence), ..Binding::new(move |_| Slots::new(AfterSilence { silence })).timers() })
    }
}

/// A key's timer and its held row are all the state there is.
struct AfterSilence {
    silence: i64,
}

impl Kernel for AfterSilence {
    type Slot = ();

    fn process(&self, _: &mut Table<()>, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        for (row, time) in rows.times.values().iter().enumerate() {
            if let Some(timer) = emitter.due(rows, row) {
                emitter.emit_held(timer);
            }
            emitter.set_timer(rows, row, time.saturating_add(self.silence));
        }
        Ok(vec![])
    }

    fn fire(&self, _: &mut Table<()>, timers: &[Timer], emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        timers.iter().for_each(|&timer| emitter.emit_held(timer));
        Ok(vec![])
    }

    saved_as_record!();
}
