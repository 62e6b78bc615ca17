//! The logical leaf through which DataFusion's own operators read from incremental ones.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNodeCore};

use super::Node;

/// `node` only grows, and has the types of `schema`.
#[derive(Debug, Clone)]
pub struct Lowered {
    pub node: Arc<Node>,
    pub schema: DFSchemaRef,
}

impl PartialEq for Lowered {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.node, &other.node)
    }
}

impl Eq for Lowered {}

impl PartialOrd for Lowered {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl Hash for Lowered {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.node.meaning.hash(state);
    }
}

impl UserDefinedLogicalNodeCore for Lowered {
    fn name(&self) -> &str {
        "Incremental"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Incremental")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        Ok(self.clone())
    }
}
