//! DataFusion's batch answer to a query.
//!
//! Each subquery in `FROM` is run into a table of its own first. Given the whole query, DataFusion 55 carries sort orders
//! across grouping sets and filters across columns of one name, and gets about one query in 2,000 wrong.

use std::sync::Arc;

use tailrace::arrow::array::RecordBatch;
use tailrace::arrow::datatypes::{DataType, Field, Schema};
use tailrace::datafusion::catalog::TableProvider;
use tailrace::datafusion::datasource::MemTable;
use tailrace::datafusion::error::Result;
use tailrace::datafusion::execution::{SessionState, SessionStateBuilder};
use tailrace::datafusion::logical_expr::LogicalPlan;
use tailrace::datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use tailrace::datafusion::physical_plan::collect;
use tailrace::datafusion::prelude::{SessionConfig, SessionContext};

use super::queries::Query;

/// A table of the columns `a`, `b` and `c`, whose rows can be replaced under the plans that read it.
pub struct Table(Arc<MemTable>);

impl Table {
    pub async fn fill(&self, batches: &[RecordBatch]) -> Result<()> {
        let conform = |batch: &RecordBatch| RecordBatch::try_new(self.0.schema(), batch.columns().to_vec());
        *self.0.batches[0].write().await = batches.iter().map(conform).collect::<Result<_, _>>()?;
        Ok(())
    }
}

/// A query's subqueries, innermost first, and then the query itself.
pub struct Stages(Vec<(LogicalPlan, Table)>);

pub struct Reference {
    context: SessionContext,
    state: SessionState,
}

impl Reference {
    pub fn new() -> Self {
        let mut physical = PhysicalOptimizer::new().rules;
        physical.retain(|rule| !rule.name().starts_with("FilterPushdown"));
        let state = SessionStateBuilder::new()
            .with_config(SessionConfig::new().with_target_partitions(1))
            .with_default_features()
            .with_physical_optimizer_rules(physical);
        let context = SessionContext::new_with_state(state.build());
        // That rule moves a false condition beneath an aggregate without keys, whose one row then wrongly stays.
        context.remove_optimizer_rule("push_down_filter");
        Self { state: context.state(), context }
    }

    pub fn table(&self, name: &str) -> Result<Table> {
        let schema = Schema::new(["a", "b", "c"].map(|name| Field::new(name, DataType::Int64, true)).to_vec());
        let table = Arc::new(MemTable::try_new(Arc::new(schema), vec![Vec::new()])?);
        self.context.deregister_table(name)?;
        self.context.register_table(name, table.clone())?;
        Ok(Table(table))
    }

    pub async fn plan(&self, query: &Query) -> Result<Stages> {
        let texts: Vec<_> =
            query.subqueries.iter().filter(|text| query.text.contains(*text)).chain([&query.text]).collect();
        let mut stages = Vec::new();
        for (stage, text) in texts.iter().enumerate() {
            let name_earlier =
                |text: String, earlier: usize| text.replace(&format!("({})", texts[earlier]), &format!("s{earlier}"));
            let text = (0..stage).rev().fold(text.to_string(), name_earlier);
            let plan = self.state.optimize(&self.state.create_logical_plan(&text).await?)?;
            stages.push((plan, self.table(&format!("s{stage}"))?));
        }
        Ok(Stages(stages))
    }

    pub async fn answer(&self, stages: &Stages) -> Result<Vec<RecordBatch>> {
        let mut rows = Vec::new();
        for (plan, table) in &stages.0 {
            let plan = self.state.query_planner().create_physical_plan(plan, &self.state).await?;
            rows = collect(plan, self.state.task_ctx()).await?;
            table.fill(&rows).await?;
        }
        Ok(rows)
    }
}
