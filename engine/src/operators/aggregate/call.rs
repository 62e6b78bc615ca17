//! One aggregate of a query, and what the planner needs to know about it.

use std::sync::Arc;

use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use crate::state::SortKey;

/// An aggregate over plain input columns. Its result has the name and type of `function.field()`.
#[derive(Debug, Clone)]
pub struct AggregateCall {
    /// Built as DataFusion would, with `DISTINCT`, `IGNORE NULLS`, the `ORDER BY` as written, and constant arguments
    /// still constants. Its expressions may be over any schema: only the constant ones are evaluated.
    pub function: Arc<AggregateFunctionExpr>,
    /// A column for each argument, of the coerced type. May be empty for `count(*)`.
    pub arguments: Vec<usize>,
    /// A Boolean column.
    pub filter: Option<usize>,
    /// The `ORDER BY` as written, then a row number if the call [wants one](Self::wants_arrival_order) and the input
    /// only grows. Ties that remain are broken by the arguments.
    pub order: Vec<SortKey>,
}

impl AggregateCall {
    /// Whether the order in which rows arrive can show in the result of `function`.
    pub fn wants_arrival_order(function: &AggregateFunctionExpr) -> bool {
        !function.is_distinct()
            && match built_in_name(function) {
                Some(name) => {
                    matches!(
                        name,
                        "first_value" | "last_value" | "any_value" | "nth_value" | "array_agg" | "string_agg"
                    )
                }
                None => !function.order_bys().is_empty(),
            }
    }
}

/// The name of one of DataFusion's own aggregates; `None` for a user's, whatever that is called.
pub(super) fn built_in_name(function: &AggregateFunctionExpr) -> Option<&str> {
    all_default_aggregate_functions().iter().any(|known| **known == *function.fun()).then(|| function.fun().name())
}
