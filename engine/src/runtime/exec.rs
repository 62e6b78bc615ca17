//! Makes each node a DataFusion physical operator. Neighbouring ones run together, as one dataflow.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, execute_stream,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::executor::block_on_stream;
use parking_lot::Mutex;

use super::disk::detached;
use super::explain::title;
use super::graph::{bound_count, flatten};
use super::{Contents, OneShot, guarded};
use crate::error::Error;
use crate::plan::{FeedSpec, Kind, Lowered, Node};
use crate::pool::STACK_BYTES;

/// Plans the [`Lowered`] leaves of a logical plan.
pub struct LoweredPlanner(pub Arc<OneShot>);

#[async_trait]
impl ExtensionPlanner for LoweredPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        _: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let lowered = node.as_any().downcast_ref::<Lowered>();
        Ok(lowered.map(|lowered| IncrementalExec::tree(&lowered.node, lowered.schema.inner().clone(), &self.0)))
    }
}

/// One node, in one partition. A child of another kind gives plain rows, none of them late, and then ends.
#[derive(Clone)]
pub struct IncrementalExec {
    pub(super) node: Arc<Node>,
    children: Vec<Arc<dyn ExecutionPlan>>,
    query: Arc<OneShot>,
    properties: Arc<PlanProperties>,
}

impl IncrementalExec {
    /// The operators of `root` and all beneath it. The root's columns are named by `schema`.
    pub fn tree(root: &Arc<Node>, schema: SchemaRef, query: &Arc<OneShot>) -> Arc<dyn ExecutionPlan> {
        let mut made = Vec::<Arc<dyn ExecutionPlan>>::new();
        for (node, inputs) in flatten(root) {
            let schema = if Arc::ptr_eq(&node, root) { schema.clone() } else { node.schema.clone() };
            let (columns, partitioning) = (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(1));
            let properties =
                PlanProperties::new(columns, partitioning, EmissionType::Incremental, Boundedness::Bounded);
            let properties = Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative));
            let children = inputs.iter().map(|&input| made[input].clone()).collect();
            made.push(Arc::new(Self { node, children, query: query.clone(), properties }));
        }
        made.swap_remove(made.len() - 1)
    }

    /// Its node over those of its children. Each child of another kind is started, and becomes one of `feeds`.
    fn fused(&self, feeds: &mut HashMap<String, Contents>, context: &Arc<TaskContext>) -> Result<Arc<Node>> {
        let mut inputs = Vec::new();
        for (position, (child, planned)) in self.children.iter().zip(&self.node.inputs).enumerate() {
            if let Some(child) = child.downcast_ref::<Self>() {
                inputs.push(child.fused(feeds, context)?);
                continue;
            }
            let name = format!("{} (input {})", child.name(), feeds.len());
            feeds.insert(name.clone(), contents(execute_stream(child.clone(), context.clone())?));
            let looked_up = position > 0 && matches!(&self.node.kind, Kind::Stateful(node) if node.spec.keeps_order());
            let columns = (0..planned.schema.fields().len()).collect();
            let kind = Kind::Feed(FeedSpec { name, columns, bounds: bound_count(planned), looked_up });
            inputs.push(Arc::new(Node { kind, inputs: Vec::new(), bounds: Vec::new(), ..Node::clone(planned) }));
        }
        let is_same = inputs.iter().zip(&self.node.inputs).all(|(input, planned)| Arc::ptr_eq(input, planned));
        Ok(if is_same { self.node.clone() } else { Arc::new(Node { inputs, ..Node::clone(&self.node) }) })
    }
}

fn contents(batches: SendableRecordBatchStream) -> Contents {
    let batches = Mutex::new(Some(batches));
    Arc::new(move || {
        let batches = batches.lock().take().into_iter().flat_map(block_on_stream);
        Box::new(batches.map(|batch| Ok(batch?.into())))
    })
}

impl ExecutionPlan for IncrementalExec {
    fn name(&self) -> &str {
        "IncrementalExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.children.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children.len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        if children.len() != self.children.len() {
            return internal_err!("{} takes {} inputs", title(&self.node), self.children.len());
        }
        Ok(Arc::new(Self { children, ..Self::clone(&self) }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut query = OneShot::clone(&self.query);
        let (root, schema) = (self.fused(&mut query.feeds, &context)?, self.schema());
        let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
        let runtime = tokio::runtime::Handle::try_current().ok();
        // Steps block, so they get a thread of their own. Only children of another kind need the runtime there.
        let runtime = runtime.filter(|_| !Arc::ptr_eq(&root, &self.node));
        let run = move || {
            let _entered = runtime.as_ref().map(tokio::runtime::Handle::enter);
            let send = |batch| sender.blocking_send(Ok(batch)).map_err(|_| Error::cancelled("no more rows are wanted"));
            let emit = &mut |batch| match query.environment.batch_memory() {
                Some(bytes) => detached(batch, bytes / 64).try_for_each(|piece| send(piece?)),
                None => send(batch),
            };
            if let Err(error) = guarded(|| query.run_nodes(&root, &schema, &|| !sender.is_closed(), emit)) {
                // Nobody may be left to tell.
                let _ = sender.blocking_send(Err(error.into()));
            }
        };
        std::thread::Builder::new().name("tailrace-query".into()).stack_size(STACK_BYTES).spawn(run)?;
        let batches = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

impl DisplayAs for IncrementalExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IncrementalExec: {}", title(&self.node))
    }
}

impl fmt::Debug for IncrementalExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
