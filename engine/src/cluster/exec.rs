//! A stage as a physical operator that Ballista can schedule, and the codec by which it travels.

use std::fmt;
use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::{StreamExt, TryStreamExt, stream};

use super::inbox::Inbox;
use super::notices::wrap;
use super::packets::SCHEMA;
use super::task::Host;
use crate::error::{Error, guarded};
use crate::pool::STACK_BYTES;

/// No message of Ballista's own begins with a zero.
const MAGIC: &[u8] = b"\0tailrace";

/// Each partition is one task. The first child holds the tasks' tickets, and the others are the stages before it.
#[derive(Debug, Clone)]
pub struct StageExec {
    /// An [`Order`](super::task::Order), which only an executor reads.
    order: Arc<[u8]>,
    children: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
    host: Option<Arc<Host>>,
}

impl StageExec {
    pub fn over(
        children: Vec<Arc<dyn ExecutionPlan>>,
        order: Arc<[u8]>,
        host: Option<Arc<Host>>,
    ) -> Arc<dyn ExecutionPlan> {
        let tasks = children.first().map_or(0, |tickets| tickets.properties().output_partitioning().partition_count());
        let (columns, tasks) = (EquivalenceProperties::new(SCHEMA.clone()), Partitioning::UnknownPartitioning(tasks));
        let properties = Arc::new(PlanProperties::new(columns, tasks, EmissionType::Incremental, Boundedness::Bounded));
        Arc::new(Self { order, children, properties, host })
    }

    /// A failure to fetch must reach the scheduler as it is, which then has the lost rows made again.
    async fn receive(&self, partition: usize, context: &Arc<TaskContext>) -> Result<Inbox> {
        let mut inbox = Inbox::new().map_err(|error| wrap(&error))?;
        for child in &self.children {
            let mut packets = child.execute(partition, context.clone())?;
            while let Some(packets) = packets.next().await {
                inbox.add(&packets?).map_err(|error| wrap(&error))?;
            }
        }
        Ok(inbox)
    }
}

impl ExecutionPlan for StageExec {
    fn name(&self) -> &str {
        "StageExec"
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
        Ok(Self::over(children, self.order.clone(), self.host.clone()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (exec, Some(host)) = (self.clone(), self.host.clone()) else {
            return internal_err!("a stage runs only on an executor");
        };
        let start = async move {
            let order = host.accept(&exec.order).map_err(|error| wrap(&error))?;
            let mut inbox = exec.receive(partition, &context).await?;
            let ticket = inbox.ticket().map_err(|error| wrap(&error))?;
            if !inbox.seal(&order.stage.inputs, ticket.task) {
                // As it is not wrapped, the client gives the query again.
                return exec_err!("the shuffle has lost rows");
            }
            let memory =
                if let MemoryLimit::Finite(bytes) = context.memory_pool().memory_limit() { Some(bytes) } else { None };
            let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
            // Steps block, so they get a thread of their own.
            let run = move || {
                let unwanted = || Error::cancelled("the task was cancelled");
                let check = || if sender.is_closed() { Err(unwanted()) } else { Ok(()) };
                let post = &mut |packet| sender.blocking_send(Ok(packet)).map_err(|_| unwanted());
                if let Err(error) = guarded(|| host.run(&order, (&ticket, inbox), memory, &check, post)) {
                    // Nobody may be left to tell.
                    let _ = sender.blocking_send(Err(wrap(&error)));
                }
            };
            std::thread::Builder::new().name("tailrace-task".into()).stack_size(STACK_BYTES).spawn(run)?;
            Result::<_>::Ok(stream::poll_fn(move |context| receiver.poll_recv(context)))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(SCHEMA.clone(), stream::once(start).try_flatten())))
    }
}

impl DisplayAs for StageExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Ballista's codec, and ours for a stage.
#[derive(Debug, Default)]
pub struct Codec {
    pub ballista: BallistaPhysicalExtensionCodec,
    /// Only on an executor.
    pub host: Option<Arc<Host>>,
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match bytes.strip_prefix(MAGIC) {
            Some(order) => Ok(StageExec::over(inputs.to_vec(), order.into(), self.host.clone())),
            None => self.ballista.try_decode(bytes, inputs, context, converter),
        }
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(stage) = node.downcast_ref::<StageExec>() else {
            return self.ballista.try_encode(node, bytes, converter);
        };
        bytes.extend_from_slice(MAGIC);
        bytes.extend_from_slice(&stage.order);
        Ok(())
    }
}
