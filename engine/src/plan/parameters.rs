//! Tells the types of a query's parameters from where they stand.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};

use super::Planner;
use super::bind::Binder;
use super::compile::Compiler;
use super::optimize::{MAX_PLAN_NODES, too_large};
use crate::error::Result;

impl Planner<'_> {
    /// By the parameter's number. One whose place says nothing of its type is left out.
    pub fn parameter_types(&self, query: &tailrace_sql::Query) -> Result<HashMap<usize, DataType>> {
        let compiler = Compiler::new(self.session, self.parameters);
        let (plan, mut types, mut nodes) = (Binder::new(self, &compiler).query(query)?.plan, HashMap::new(), 0);
        let mut note = |expr: &Expr, data_type: DataType| {
            if let (Expr::Placeholder(placeholder), false) = (expr, data_type.is_null())
                && let Some(number) = placeholder.id.strip_prefix('$').and_then(|number| number.parse().ok())
            {
                types.entry(number).or_insert(data_type);
            }
        };
        plan.apply_with_subqueries(|node| {
            nodes += 1;
            if nodes > MAX_PLAN_NODES {
                return Err(too_large().into());
            }
            let input = merge_schema(&node.inputs());
            node.apply_expressions(|expr| {
                match node {
                    LogicalPlan::Limit(_) => note(expr, DataType::Int64),
                    LogicalPlan::Filter(_) => note(expr, DataType::Boolean),
                    _ => {}
                }
                expr.apply(|part| {
                    typed_parts(part, &input).into_iter().for_each(|(part, data_type)| note(part, data_type));
                    Ok(TreeNodeRecursion::Continue)
                })
            })
        })?;
        Ok(types)
    }
}

/// Parts of `expr`, each with the type that it would best have there. DataFusion has seen to comparisons.
fn typed_parts<'a>(expr: &'a Expr, schema: &DFSchema) -> Vec<(&'a Expr, DataType)> {
    let type_of = |expr: &Expr| expr.get_type(schema).ok().filter(|data_type| !data_type.is_null());
    let alike = |all: Vec<&'a Expr>| {
        let common = all.iter().find_map(|expr| type_of(expr));
        all.into_iter().filter_map(|expr| Some((expr, common.clone()?))).collect()
    };
    match expr {
        Expr::Placeholder(placeholder) => {
            placeholder.field.iter().map(|field| (expr, field.data_type().clone())).collect()
        }
        Expr::Cast(cast) => type_of(expr).map(|data_type| (&*cast.expr, data_type)).into_iter().collect(),
        Expr::Case(case) => {
            alike(case.when_then_expr.iter().map(|(_, then)| &**then).chain(case.else_expr.as_deref()).collect())
        }
        Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
            // What `= ANY (...)` becomes.
            ("array_has", [list, item]) => {
                type_of(item).map(|item| (list, DataType::new_list(item, true))).into_iter().collect()
            }
            ("coalesce" | "nullif" | "greatest" | "least", all) => alike(all.iter().collect()),
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}
