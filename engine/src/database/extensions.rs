//! What a program adds to the database. It is given before opening, since saved definitions may need it.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use tailrace_udfs::{CallOperator, Registry};

use super::Options;
use super::registered::Connectors;
use crate::error::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct Extensions {
    pub operators: Registry,
    functions: Vec<Arc<ScalarUDF>>,
    aggregates: Vec<Arc<AggregateUDF>>,
    /// By their names in lower case.
    pub providers: BTreeMap<String, Arc<dyn TableProvider>>,
    pub connectors: Connectors,
    /// The first registration that failed, which opening reports.
    refused: Option<Error>,
}

impl Extensions {
    pub fn register_functions(&self, session: &mut SessionState) -> Result<()> {
        self.refused.clone().map_or(Ok(()), Err)?;
        self.functions.iter().try_for_each(|function| session.register_udf(function.clone()).map(drop))?;
        Ok(self.aggregates.iter().try_for_each(|aggregate| session.register_udaf(aggregate.clone()).map(drop))?)
    }
}

impl Options {
    /// Adds an operator for `CALL`. Wrap a [`RowOperator`](crate::udfs::RowOperator) in
    /// [`PerRow`](crate::udfs::PerRow).
    pub fn operator(mut self, operator: impl CallOperator + 'static) -> Self {
        if let Err(error) = self.extensions.operators.register(Arc::new(operator)) {
            self.extensions.refused.get_or_insert(error.into());
        }
        self
    }

    /// Adds a scalar function.
    pub fn function(mut self, function: ScalarUDF) -> Self {
        self.extensions.functions.push(Arc::new(function));
        self
    }

    /// Adds an aggregate function.
    pub fn aggregate(mut self, aggregate: AggregateUDF) -> Self {
        self.extensions.aggregates.push(Arc::new(aggregate));
        self
    }

    /// Adds a DataFusion table, which one-shot queries can read and streams can look rows up in.
    pub fn table(mut self, name: &str, provider: Arc<dyn TableProvider>) -> Self {
        self.extensions.providers.insert(name.to_lowercase(), provider);
        self
    }
}
