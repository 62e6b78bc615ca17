//! Runs a plan: its steps, scans, shards and spill.

mod dataflow;
mod disk;
pub mod exchange;
mod one_shot;
mod saved;
mod settings;
mod stats;
mod watermark;

pub use self::dataflow::{Dataflow, Emit, Status, feeds_of, operators_of};
pub use self::one_shot::{Contents, OneShot, Style, explain};
pub use self::saved::{Capture, Changes, Saved};
pub use self::settings::{AtEnd, DEFAULT_STEP_ROWS, Environment, Reading, WallClock};
pub use self::stats::{Control, NodeStats, Stats};
pub use self::watermark::Watermark;
