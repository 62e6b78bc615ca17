//! The built-in operators, one to a file, and what they share.

mod counter;
mod debounce;
mod deduplicate;
mod ema;
mod fold;
mod running_avg;
mod running_distinct;
mod running_percentile;
mod running_stats;
mod running_sum;
mod sample;
mod seen_before;
mod sequence;
mod session_window;
mod throttle;
mod window_accumulator;

mod few_values;
mod hashing;
mod number;
mod seen;
mod totals;

use std::sync::Arc;

use crate::CallOperator;

pub(crate) fn all() -> Vec<Arc<dyn CallOperator>> {
    vec![
        Arc::new(counter::Counter),
        Arc::new(debounce::Debounce),
        Arc::new(deduplicate::Deduplicate),
        Arc::new(ema::Ema),
        Arc::new(fold::Fold),
        Arc::new(running_avg::RunningAvg),
        Arc::new(running_distinct::RunningDistinct),
        Arc::new(running_percentile::RunningPercentile),
        Arc::new(running_stats::RunningStats),
        Arc::new(running_sum::RunningSum),
        Arc::new(sample::Sample),
        Arc::new(seen_before::SeenBefore),
        Arc::new(sequence::Sequence),
        Arc::new(session_window::SessionWindow),
        Arc::new(throttle::Throttle),
        Arc::new(window_accumulator::WindowAccumulator),
    ]
}
