//! What `SqlToRel` asks of its surroundings, and its errors in our words.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, SchemaError, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF};
use datafusion::sql::planner::SqlToRel;

use super::clashes::{SAME_NAME, SPELLED_OUT, spelled_out};
use super::names::Names;
use super::{Resolved, leaf, using};
use crate::error::Error;
use crate::plan::compile::Compiler;
use crate::plan::{Planner, provider};

pub struct Context<'a> {
    session: &'a SessionState,
    parameters: &'a [ScalarValue],
    relations: HashMap<String, Resolved>,
    clauses: Option<Arc<dyn RelationPlanner>>,
}

impl<'a> Context<'a> {
    pub fn new(
        planner: &Planner<'a>,
        relations: HashMap<String, Resolved>,
        clauses: Option<Arc<dyn RelationPlanner>>,
    ) -> Self {
        Self { session: planner.session, parameters: planner.parameters, relations, clauses }
    }

    pub fn sql(&self) -> SqlToRel<'_, Self> {
        SqlToRel::new(self)
    }
}

/// A plan that `SqlToRel` puts in place of the name.
struct Inlined(LogicalPlan);

impl TableSource for Inlined {
    fn schema(&self) -> SchemaRef {
        self.0.schema().inner().clone()
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        Some(Cow::Borrowed(&self.0))
    }
}

impl ContextProvider for Context<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        match self.relations.get(name.table()) {
            Some(resolved) => Ok(Arc::new(Inlined(resolved.plan.clone()))),
            None => Err(Error::sql(format!("the relation {name} cannot be read here")).into()),
        }
    }

    fn get_table_function_source(&self, name: &str, arguments: Vec<Expr>) -> Result<Arc<dyn TableSource>> {
        let (name, functions) = (name.to_lowercase(), self.session.table_functions());
        let Some(function) = functions.get(&name) else {
            let error = Error::sql(format!("there is no table function named {name}"));
            return Err(error.suggesting(&name, functions.keys().map(String::as_str)).into());
        };
        let compiler = Compiler::new(self.session, self.parameters);
        let arguments = arguments.into_iter().map(|argument| compiler.prepare(argument, &DFSchema::empty()));
        let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
        let table = function.create_table_provider_with_args(TableFunctionArgs::new(&arguments, self.session))?;
        let written: Vec<_> = arguments.iter().map(|argument| argument.human_display().to_string()).collect();
        let name = format!("{name}({})", written.join(", "));
        Ok(Arc::new(Inlined(leaf(&name, provider::relation(table, self.session))?.plan)))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        self.session.expr_planners()
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        self.clauses.as_slice()
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.session.scalar_functions().get(name).cloned().or_else(|| (name == SPELLED_OUT).then(spelled_out))
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.session.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.session.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.session.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.session.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.session.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.session.higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.session.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.session.window_functions().keys().cloned().collect()
    }
}

/// An error of `SqlToRel`, with a hint where a name was wrong.
pub fn located(error: DataFusionError, names: &Names) -> Error {
    if let DataFusionError::Collection(mut several) = error {
        return located(several.swap_remove(0), names);
    }
    let DataFusionError::SchemaError(cause, _) = error.find_root() else { return reworded(error) };
    match &**cause {
        SchemaError::FieldNotFound { field, valid_fields } => {
            let mut valid: Vec<_> = valid_fields.iter().map(|column| names.spelling(&column.name)).collect();
            valid.dedup();
            let error = Error::sql(format!("there is no column named {}", field.flat_name()));
            let listed = format!("the columns here are {}", valid[..valid.len().min(40)].join(", "));
            let error = if valid.is_empty() { error } else { error.with_hint(listed) };
            let others = valid.iter().map(String::as_str).filter(|name| **name != field.name);
            error.suggesting(&field.name, others).at(names.first_use(&field.name, field.spans.first()))
        }
        SchemaError::AmbiguousReference { field } => {
            Error::sql(format!("more than one column is named {}", field.name))
                .with_hint("put its relation's name or alias before it, or rename one")
                .at(names.first_use(&field.name, field.spans.first()))
        }
        SchemaError::DuplicateUnqualifiedField { name } | SchemaError::DuplicateQualifiedField { name, .. } => {
            Error::sql(format!("{SAME_NAME} {name}")).with_hint("give one, or its relation, an alias")
        }
    }
}

/// DataFusion's diagnostics are shorter than its messages, and come with a fix.
fn reworded(error: DataFusionError) -> Error {
    let Some(diagnostic) = error.diagnostic().cloned() else { return error.into() };
    let fix =
        diagnostic.helps.iter().map(|help| &help.message).chain(diagnostic.notes.iter().map(|note| &note.message));
    let original = Error::from(error);
    match fix.into_iter().next() {
        Some(fix) if diagnostic.message.contains("GROUP BY") => {
            original.with_message(using::plain(&diagnostic.message)).with_hint(using::plain(fix))
        }
        _ => match original.message().split_once("\nDid you mean ") {
            Some((cause, nearest)) => {
                original.clone().with_message(cause).with_hint(format!("did you mean {}", nearest.replace('\'', "")))
            }
            None => original,
        },
    }
}
