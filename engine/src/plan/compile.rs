//! Turns logical expressions into ones that run on batches.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal, NegativeExpr};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};

use super::guards::with_guards;
use super::rewrite::{correct_expression, moving_clock};
use crate::error::{Error, Result};

/// In a session's configuration, the time that `now()` is to give.
pub struct PlannedAt(pub Option<DateTime<Utc>>);

#[derive(Debug, Clone)]
pub struct Compiler {
    pub config: Arc<ConfigOptions>,
    pub props: ExecutionProps,
    rewrites: Vec<Arc<dyn FunctionRewrite + Send + Sync>>,
    parameters: Vec<ScalarValue>,
}

impl Compiler {
    pub fn new(session: &SessionState, parameters: &[ScalarValue]) -> Self {
        let config = session.config_options().clone();
        let mut props = ExecutionProps::new();
        props.mark_start_execution(config.clone());
        if let Some(given) = session.config().get_extension::<PlannedAt>() {
            props.query_execution_start_time = given.0;
        }
        Self {
            config,
            props,
            rewrites: session.analyzer().function_rewrites().to_vec(),
            parameters: parameters.to_vec(),
        }
    }

    /// Puts the parameters' values in place of `$1`, `$2`, ...
    pub fn fill(&self, expr: Expr) -> datafusion::common::Result<Transformed<Expr>> {
        expr.transform_up(|expr| {
            let Expr::Placeholder(placeholder) = &expr else { return Ok(Transformed::no(expr)) };
            let number = placeholder.id.strip_prefix('$').and_then(|number| number.parse::<usize>().ok());
            match number.and_then(|number| self.parameters.get(number.checked_sub(1)?)) {
                Some(value) => Ok(Transformed::yes(Expr::Literal(value.clone(), None))),
                None => Err(Error::sql(format!("the parameter {} has no value", placeholder.id)).into()),
            }
        })
    }

    /// Does for one expression what analysis and optimisation do for a plan's.
    pub fn prepare(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        let mut expr = moving_clock(self.fill(expr)?.data)?.data;
        for rewrite in &self.rewrites {
            expr = expr.transform_up(|expr| rewrite.rewrite(expr, schema, &self.config))?.data;
        }
        let context = SimplifyContext::builder().with_config_options(self.config.clone());
        let simplifier = ExprSimplifier::new(context.with_schema(Arc::new(schema.clone())).build());
        Ok(simplifier.simplify(correct_expression(simplifier.coerce(expr, schema)?, schema)?.data)?)
    }

    /// `expr` must have been prepared, or be part of an optimised plan.
    pub fn compile(&self, expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(with_guards(self.compile_unguarded(expr, schema)?)?)
    }

    /// Made of DataFusion's own expressions alone, for a `CALL` operator that looks into its lambda.
    pub fn compile_unguarded(&self, expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
        let compiled = create_physical_expr(expr, schema, &self.props, &PhysicalPlanningContext::default())?;
        // DataFusion lets integer arithmetic wrap around.
        let checked = compiled.transform_up(|expr| {
            Ok(match expr.downcast_ref::<BinaryExpr>() {
                Some(binary) if matches!(binary.op(), Operator::Plus | Operator::Minus | Operator::Multiply) => {
                    Transformed::yes(Arc::new(binary.clone().with_fail_on_overflow(true)) as _)
                }
                _ => match expr
                    .downcast_ref::<NegativeExpr>()
                    .map(|negative| (negative, expr.data_type(schema.as_arrow())))
                {
                    Some((negative, Ok(integer))) if integer.is_integer() => {
                        let zero = Arc::new(Literal::new(ScalarValue::new_zero(&integer)?));
                        let difference = BinaryExpr::new(zero, Operator::Minus, negative.arg().clone());
                        Transformed::yes(Arc::new(difference.with_fail_on_overflow(true)) as _)
                    }
                    _ => Transformed::no(expr),
                },
            })
        });
        Ok(checked?.data)
    }
}
