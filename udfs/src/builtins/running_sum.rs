//! `running_sum`: the sum of each key's values so far.

use datafusion::common::Result;

use super::totals::{Shown, running_total};
use crate::{Arguments, Binding, CallOperator, CallSignature};

pub struct RunningSum;

impl CallOperator for RunningSum {
    fn signature(&self) -> CallSignature {
        CallSignature::new("running_sum", "The sum of x so far, typed as SUM.").per_row("x").columns(["running_sum"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        running_total(arguments, Shown::Sum)
    }
}
