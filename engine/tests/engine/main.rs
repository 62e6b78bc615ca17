//! Tests of the engine through its public API.

mod aggregates;
mod api;
mod chains;
mod flow;
mod jobs;
mod layers;
mod logs;
#[cfg(all(feature = "postgres", feature = "server"))]
mod pg;
mod slt;
mod spill;
mod support;
