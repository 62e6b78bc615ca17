//! Runs a plan: its steps, scans, shards and spill.

pub mod exchange;
mod settings;
mod watermark;

pub use self::settings::{AtEnd, DEFAULT_STEP_ROWS, Environment, Reading, WallClock};
pub use self::watermark::Watermark;
