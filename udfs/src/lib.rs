//! Tailrace's stateful `CALL` operators and scalar functions.
//!
//! A `CALL` operator keeps state for each partition key and adds columns to the rows that pass through it, drops them
//! or multiplies them. There are two ways to write one:
//!
//! - [`RowOperator`]: a function from a key's state and one row's arguments to its output. Start here.
//! - [`CallOperator`] and [`CallState`]: whole batches of Arrow columns. The built-ins are written this way.
//!
//! Either is added to a [`Registry`] under its name.

#![warn(missing_docs)]

mod arguments;
mod builtins;
mod emitter;
#[doc(hidden)]
pub mod host;
#[doc(hidden)]
pub mod json;
mod operator;
mod record;
mod registry;
mod row_operator;
mod scalar;
mod signature;
mod slots;

pub use arguments::Arguments;
pub use emitter::{Emitter, Timer};
pub use operator::{Binding, CallOperator, CallState, Rows};
pub use record::{Record, Value};
pub use registry::Registry;
pub use row_operator::{PerRow, RowContext, RowOperator};
pub use scalar::register_scalar_functions;
pub use signature::{CallSignature, Parameter, ParameterKind};
