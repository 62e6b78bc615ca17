//! DataFusion's functions and settings, as the dialect needs them.

use std::sync::Arc;

use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder, SessionStateDefaults as Defaults};
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::prelude::SessionConfig;

use super::arithmetic::Arithmetic;
use crate::error::Result;

pub fn session(runtime: Arc<RuntimeEnv>, threads: usize) -> Result<SessionState> {
    let mut config = SessionConfig::new().with_target_partitions(threads).with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.sql_parser.collect_spans = true;
    // A subquery's value changes with its input, so it has to become a join.
    options.optimizer.enable_physical_uncorrelated_scalar_subquery = false;
    options.optimizer.max_passes = 5;
    // Incremental operators call every column nullable.
    options.execution.skip_physical_aggregate_schema_check = true;
    // That rule confuses columns of one name, and sources have had their filters before it runs.
    let mut physical_rules = PhysicalOptimizer::new().rules;
    physical_rules.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    let mut state = SessionStateBuilder::new()
        .with_physical_optimizer_rules(physical_rules)
        .with_config(config)
        .with_runtime_env(runtime)
        .with_expr_planners([Defaults::default_expr_planners(), vec![Arc::new(Arithmetic) as _]].concat())
        .with_scalar_functions(Defaults::default_scalar_functions())
        .with_higher_order_functions(Defaults::default_higher_order_functions())
        .with_aggregate_functions(Defaults::default_aggregate_functions())
        .with_window_functions(Defaults::default_window_functions())
        .with_table_function_list(Defaults::default_table_functions())
        .build();
    tailrace_udfs::register_scalar_functions(&mut state)?;
    Ok(state)
}
