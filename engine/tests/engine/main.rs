//! Tests of the engine through its public API.

mod aggregates;
mod chains;
mod flow;
mod api;
mod jobs;
mod slt;
mod spill;
mod support;
