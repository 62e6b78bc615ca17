//! Tests of the engine through its public API.

mod chains;
mod flow;
mod slt;
mod support;
