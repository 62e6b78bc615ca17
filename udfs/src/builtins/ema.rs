//! `ema`: the exponential moving average.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, NullBufferBuilder};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::Result;

use super::number::numeric_argument;
use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct Ema;

impl CallOperator for Ema {
    fn signature(&self) -> CallSignature {
        CallSignature::new("ema", "The exponential moving average: the first x, then alpha * x + (1 - alpha) * ema.")
            .per_row("x")
            .constant("alpha")
            .columns(["ema"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        numeric_argument(arguments, "x")?;
        let alpha = arguments.float("alpha")?;
        if !(alpha > 0.0 && alpha <= 1.0) {
            return Err(arguments.must_be("alpha", format_args!("above 0 and at most 1, not {alpha}")));
        }
        Ok(Binding::new(move |_| Slots::new(Smoothing { alpha }))
            .arguments([DataType::Float64])
            .columns([DataType::Float64])
            .state([("ema", DataType::Float64)]))
    }
}

struct Smoothing {
    alpha: f64,
}

impl Kernel for Smoothing {
    type Slot = Option<f64>;

    fn process(&self, table: &mut Table<Option<f64>>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let values = rows.arguments[0].as_primitive::<Float64Type>();
        let (mut averages, mut nulls) = (vec![0.0; values.len()], NullBufferBuilder::new(values.len()));
        for (row, ((&slot, x), average)) in rows.slots.iter().zip(values).zip(&mut averages).enumerate() {
            table.look_ahead(rows.slots, row);
            let ema = &mut table.slots[slot as usize];
            if let Some(x) = x {
                *ema = Some(ema.map_or(x, |ema| self.alpha * x + (1.0 - self.alpha) * ema));
            }
            *average = ema.unwrap_or(0.0);
            nulls.append(ema.is_some());
        }
        Ok(vec![Arc::new(Float64Array::new(averages.into(), nulls.finish()))])
    }

    saved_as_record!();
}
