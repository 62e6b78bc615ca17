//! The side that plans and drives operators. It is public only for the engine, and may change in any release.
//!
//! [`Registry::bind`](crate::Registry::bind) turns [`Argument`]s into a [`BoundCall`], which makes an [`Instance`] for
//! each shard.

mod bound_call;
mod instance;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use bound_call::{Argument, ArgumentValue, BoundCall, Input, PlanLambda};
use datafusion::common::{Result, exec_err};
pub use instance::{FROM_TIMER, Instance, Output};

/// Runs an operator's own code, turning a panic into an error.
fn catching<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| exec_err!("the operator {name} panicked: {}", panic_message(panic.as_ref())))
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
