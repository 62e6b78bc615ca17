//! Plans `CALL`: checks its arguments against the operator, and names its columns.

use std::cell::RefCell;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::planner::RelationPlannerContext;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{self, Spanned};
use tailrace_udfs::host::{Argument, ArgumentValue};

use super::clauses::{ClausePlanner, Result, named_time, placed};
use super::names::normalized;
use crate::error::Error;
use crate::plan::derive::shape;
use crate::plan::logical::{Call, Clause, NamedField, Streaming};
use crate::plan::time_columns::event_time;
use crate::plan::walk;

/// A lambda's body, which is planned once for each type that its parameter is tried at.
struct Lambda<'a> {
    parameter: String,
    body: &'a ast::Expr,
    /// The row's columns, but for one that the parameter hides.
    row: Vec<NamedField>,
    used: Vec<NamedField>,
}

impl<'a> Lambda<'a> {
    fn new(lambda: &'a ast::LambdaFunction, input: &DFSchema) -> Result<Self> {
        let [parameter] = &lambda.params[..] else { return Err(Error::sql("the lambda takes one parameter").into()) };
        let parameter = parameter.name.value.to_lowercase();
        let row = input.iter().filter(|(_, field)| *field.name() != parameter);
        let row: Vec<NamedField> = row.map(|(qualifier, field)| (qualifier.cloned(), field.clone())).collect();
        let mut named = Vec::new();
        let _ = walk::read_exprs(&*lambda.body, |expr| {
            match expr {
                ast::Expr::Identifier(ident) => named.push(normalized(ident)),
                ast::Expr::CompoundIdentifier(parts) => named.extend(parts.iter().map(normalized)),
                _ => {}
            }
            std::ops::ControlFlow::<()>::Continue(())
        });
        let used = row.iter().filter(|(_, field)| named.contains(field.name())).cloned().collect();
        Ok(Self { parameter, body: &lambda.body, row, used })
    }

    fn schema(&self, columns: &[NamedField], parameter: &DataType) -> Result<DFSchema> {
        let parameter = (None, Arc::new(Field::new(&self.parameter, parameter.clone(), true)));
        DFSchema::new_with_metadata(columns.iter().cloned().chain([parameter]).collect(), Default::default())
    }
}

enum Given<'a> {
    Expr(Box<Expr>),
    Lambda(Lambda<'a>),
}

impl ClausePlanner {
    pub(super) fn call(
        &self,
        clause: &tailrace_sql::Clause,
        inputs: Vec<LogicalPlan>,
        sql: &mut dyn RelationPlannerContext,
    ) -> Result<LogicalPlan> {
        let tailrace_sql::Clause::Call { name, args, partition_by, order_by, ttl, alias, alias_columns, span } = clause
        else {
            return Err(Error::internal("the clause is not a CALL").into());
        };
        let (input, schema) = (&inputs[0], inputs[0].schema());
        self.operators.signature(&name.value).map_err(|error| placed(error, name.span))?;
        let mut given = Vec::new();
        for argument in args {
            given.push(match &argument.value {
                ast::Expr::Lambda(lambda) => Given::Lambda(Lambda::new(lambda, schema)?),
                other => Given::Expr(Box::new(self.compiler.prepare(row_expr(other, schema, sql)?, schema)?)),
            });
        }
        let time = match order_by.first() {
            Some(first) if first.options.asc == Some(false) => {
                return Err(Error::sql("CALL takes rows in rising order of event time").at(first.span()).into());
            }
            Some(first) => Ok(named_time(&first.expr, schema, sql)?),
            None => event_time(input, &shape(input)?, "choose one with OVER (ORDER BY column)"),
        };
        let unit = match time.as_ref().map(|time| time.get_type(schema)) {
            Ok(Ok(DataType::Timestamp(unit, _))) => Some(unit),
            _ => None,
        };

        let bound = {
            let sql = RefCell::new(&mut *sql);
            let plan_lambda = |lambda: &Lambda<'_>, parameter: &DataType| -> Result<Arc<dyn PhysicalExpr>> {
                let body = row_expr(lambda.body, &lambda.schema(&lambda.row, parameter)?, *sql.borrow_mut())?;
                let used = lambda.schema(&lambda.used, parameter)?;
                Ok(self.compiler.compile_unguarded(&self.compiler.prepare(body, &used)?, &used)?)
            };
            let mut arguments = Vec::new();
            for (written, given) in args.iter().zip(&given) {
                let value = match given {
                    Given::Expr(expr) => match &**expr {
                        Expr::Literal(value, _) => ArgumentValue::Constant(value.clone()),
                        expr => ArgumentValue::Column(expr.get_type(schema)?),
                    },
                    Given::Lambda(lambda) => ArgumentValue::Lambda {
                        columns: lambda.used.iter().map(|(_, field)| field.data_type().clone()).collect(),
                        plan: Box::new(|parameter| plan_lambda(lambda, parameter)),
                    },
                };
                arguments.push(Argument::new(written.name.as_ref().map(normalized).as_deref(), value));
            }
            self.operators.bind(&name.value, &arguments, unit)?
        };

        let mut exprs = partition_by.iter().map(|key| row_expr(key, schema, sql)).collect::<Result<Vec<_>>>()?;
        for needed in bound.inputs() {
            let expr = match (&given[needed.argument], needed.lambda_column) {
                (Given::Expr(expr), _) => (**expr).clone(),
                (Given::Lambda(lambda), column) => {
                    let (qualifier, field) = &lambda.used[column.unwrap_or_default()];
                    Expr::Column(Column::new(qualifier.clone(), field.name()))
                }
            };
            exprs.push(expr.cast_to(&needed.data_type, schema)?);
        }
        let ordered = !order_by.is_empty() || bound.needs_order();
        if ordered || ttl.is_some() || bound.needs_event_time() {
            exprs.push(time?);
        }
        let mut order = Vec::new();
        for key in order_by.iter().skip(1) {
            exprs.push(row_expr(&key.expr, schema, sql)?);
            let descending = key.options.asc == Some(false);
            order.push(SortOptions { descending, nulls_first: key.options.nulls_first.unwrap_or(descending) });
        }

        let (columns, alias) = (bound.columns(), alias.as_ref().map(normalized));
        if alias_columns.len() > columns.len() {
            let message = format!("{name} gives {} columns, but {} are named", columns.len(), alias_columns.len());
            return Err(Error::sql(message).into());
        }
        let qualifier = TableReference::bare(alias.clone().unwrap_or_else(|| name.value.to_lowercase()));
        let added = columns.iter().enumerate().map(|(index, field)| {
            let name = alias_columns.get(index).map_or_else(|| field.name().to_lowercase(), normalized);
            (Some(qualifier.clone()), Arc::new(field.clone().with_name(name)))
        });
        let added = added.collect();
        let lambdas = args.iter().filter(|argument| matches!(argument.value, ast::Expr::Lambda(_)));
        let call = Call {
            bound: Arc::new(bound),
            alias,
            keys: partition_by.len(),
            order: ordered.then_some(order),
            ttl: ttl.map(Into::into),
            lambda: lambdas.map(|argument| argument.value.to_string()).collect(),
        };
        Ok(Streaming::new(Arc::new(Clause::Call(call)), *span, inputs, exprs, added)?.into())
    }
}

/// An expression over one row.
fn row_expr(written: &ast::Expr, schema: &DFSchema, sql: &mut dyn RelationPlannerContext) -> Result<Expr> {
    use datafusion::common::tree_node::TreeNode;
    let expr = sql.sql_to_expr(written.clone(), schema)?;
    let looks_further = expr.exists(|part| {
        use Expr::*;
        Ok(matches!(part, AggregateFunction(_) | WindowFunction(_) | ScalarSubquery(_) | InSubquery(_) | Exists(_)))
    })?;
    if looks_further {
        let error = Error::sql("CALL's expressions cannot hold aggregates, window functions or subqueries");
        return Err(error.with_hint("compute it in a subquery to the left of CALL").at(written.span()).into());
    }
    Ok(expr)
}
