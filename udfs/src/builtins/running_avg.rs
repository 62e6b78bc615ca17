//! `running_avg`: the average of each key's values so far.

use datafusion::common::Result;

use super::totals::{Shown, running_total};
use crate::{Arguments, Binding, CallOperator, CallSignature};

pub struct RunningAvg;

impl CallOperator for RunningAvg {
    fn signature(&self) -> CallSignature {
        CallSignature::new("running_avg", "The average of x so far, typed as AVG.")
            .per_row("x")
            .columns(["running_avg"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        running_total(arguments, Shown::Avg)
    }
}
