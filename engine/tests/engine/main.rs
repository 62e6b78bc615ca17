//! Tests of the engine through its public API.

mod slt;
mod support;
