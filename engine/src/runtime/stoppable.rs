//! Lets a query be stopped inside DataFusion's joins, which can work for hours without asking their inputs for rows.

use std::sync::Arc;

use arrow::datatypes::DataType::Boolean;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{ColumnarValue, Join, LogicalPlan, Volatility, create_udf};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;

use super::Allowance;
use super::exec::IncrementalExec;

/// Has the condition of each join ask `allowance`, since one that matches nothing never returns.
pub fn checking(plan: &LogicalPlan, allowance: &Allowance) -> Result<LogicalPlan> {
    let allowance = allowance.clone();
    let pass_on = move |condition: &[ColumnarValue]| Ok(allowance.check().map(|()| condition[0].clone())?);
    let check = create_udf("stoppable", vec![Boolean], Boolean, Volatility::Volatile, Arc::new(pass_on));
    let checked = plan.clone().transform_up(|node| match node {
        LogicalPlan::Join(join) => {
            let filter = join.filter.map(|condition| check.call(vec![condition]));
            Ok(Transformed::yes(LogicalPlan::Join(Join { filter, ..join })))
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(checked?.data)
}

/// Has each join yield now and then, since one that matches much is never waiting.
pub fn yielding(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let wrapped = plan.transform_up(|node| match node.children().len() {
        2.. if node.downcast_ref::<IncrementalExec>().is_none() => {
            Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as _))
        }
        _ => Ok(Transformed::no(node)),
    });
    Ok(wrapped?.data)
}
