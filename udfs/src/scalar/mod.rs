//! The scalar functions and operators that Tailrace adds to DataFusion's.

mod json_operators;
mod json_path;
mod json_predicate;
mod proctime;
mod to_json;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::ScalarUDF;

/// Adds `proctime()`, the JSON functions, and PostgreSQL's `->`, `->>`, `#>`, `#>>`, `?`, `@>` and `<@`.
pub fn register_scalar_functions(registry: &mut dyn FunctionRegistry) -> Result<()> {
    let functions = [
        ScalarUDF::from(proctime::Proctime::default()),
        to_json::ToJson::default().into(),
        json_path::JsonPath::new(false).into(),
        json_path::JsonPath::new(true).into(),
        json_predicate::JsonPredicate::new(json_predicate::Predicate::HasKey).into(),
        json_predicate::JsonPredicate::new(json_predicate::Predicate::Includes).into(),
    ];
    for function in functions {
        registry.register_udf(Arc::new(function))?;
    }
    // Planners are asked in order, and the JSON crate's own would make `->` a union that few operators take.
    registry.register_expr_planner(Arc::new(json_operators::JsonOperators))?;
    registry.register_function_rewrite(Arc::new(json_path::UnquoteBeforeCast))?;
    datafusion_functions_json::register_all(registry)
}
