//! Keeps DataFusion from wrong conclusions about keys.
//!
//! It notes which columns determine others, and still believes that after `UNNEST` has repeated the rows. It acts on
//! the belief while it plans a `GROUP BY`, and again, having worked it out anew, when it optimises a `DISTINCT`.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{FunctionalDependencies, Result};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection};

use super::time_columns::columns_of;

/// A relation in `FROM`, with no column known to determine another.
pub fn forget(plan: LogicalPlan) -> Result<LogicalPlan> {
    if plan.schema().functional_dependencies().is_empty() {
        return Ok(plan);
    }
    let independent = plan.schema().as_ref().clone().with_functional_dependencies(FunctionalDependencies::empty())?;
    Ok(LogicalPlan::Projection(Projection::new_from_schema(Arc::new(plan), Arc::new(independent))))
}

/// `DISTINCT` in a form that no rule drops.
pub fn distinct_rows(input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    let keys = columns_of(input.schema()).collect();
    Aggregate::try_new(input, keys, Vec::new()).map(LogicalPlan::Aggregate)
}

/// The schema of `GROUP BY k, k` has one column for both, so the results would be looked for in the wrong place.
pub fn drop_repeats(keys: &mut Vec<Expr>) {
    let mut seen = HashSet::new();
    keys.retain(|key| seen.insert(key.clone()));
}
