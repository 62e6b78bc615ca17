//! Tests of the engine through its public API.

mod aggregates;
mod api;
mod chains;
mod flow;
mod jobs;
mod logs;
mod slt;
mod spill;
mod support;
