//! `counter`: numbers each key's rows.

use datafusion::common::Result;

use super::sequence::progression;
use crate::{Arguments, Binding, CallOperator, CallSignature};

pub struct Counter;

impl CallOperator for Counter {
    fn signature(&self) -> CallSignature {
        CallSignature::new("counter", "Numbers each key's rows: increment, 2 × increment, and so on.")
            .optional("increment", 1i64)
            .columns(["row_number"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let increment = arguments.integer("increment")?;
        Ok(progression(increment, increment))
    }
}
