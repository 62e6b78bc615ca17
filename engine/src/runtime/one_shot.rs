//! Runs a query once, over what is there now.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::StreamExt;
use tokio::runtime::{Builder, Runtime};

use super::batch_memory::batch_context;
use super::dataflow::PENDING_PAUSE;
use super::exec::LoweredPlanner;
use super::explain::{Outline, Style};
use super::net::NetChanges;
use super::stoppable;
use super::{AtEnd, Control, Dataflow, Emit, Environment, Reading, Status};
use crate::delta::{Delta, batch_of};
use crate::error::{Error, Result};
use crate::plan::{Node, Planned, Root};
use crate::pool::STACK_BYTES;
use crate::time::END;

/// How often the figures are published, and a waiting query looks whether it has been cancelled.
const GLANCE: Duration = Duration::from_millis(50);

/// The present rows of a relation, with all of its columns. Each call gives them again from the start.
pub type Contents = Arc<dyn Fn() -> Box<dyn Iterator<Item = Result<Delta>> + Send> + Send + Sync>;

/// What a one-shot query runs with.
#[derive(Clone)]
pub struct OneShot {
    pub environment: Environment,
    pub reading: Reading,
    /// By the feed's name.
    pub feeds: HashMap<String, Contents>,
    pub control: Arc<Control>,
}

/// Where DataFusion's own operators run.
fn batch_runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let build = || {
        Builder::new_multi_thread().thread_name("tailrace-batch").thread_stack_size(STACK_BYTES).enable_all().build()
    };
    RUNTIME.get_or_init(build).as_ref().map_err(|error| Error::limit(format!("cannot start threads: {error}")))
}

impl OneShot {
    /// Runs `planned` on this thread, which must not be one of an async runtime, and gives `emit` its rows.
    pub fn run(
        &self,
        planned: &Planned,
        session: &SessionState,
        emit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        match &planned.root {
            Root::Incremental(root) => self.run_nodes(root, &planned.schema, &|| true, emit),
            Root::Batch(plan) => self.run_batch(self.physical_plan(plan, session)?, &planned.schema, session, emit),
        }
    }

    /// Runs `planned`, drops its rows, and describes it with what each operator did.
    pub fn analyze(&self, planned: &Planned, session: &SessionState, style: Style) -> Result<String> {
        let outline = match &planned.root {
            Root::Incremental(root) => {
                self.run(planned, session, &mut |_| Ok(()))?;
                Outline::of_nodes(root, &self.control.stats().nodes)
            }
            Root::Batch(plan) => {
                let plan = self.physical_plan(plan, session)?;
                self.run_batch(plan.clone(), &planned.schema, session, &mut |_| Ok(()))?;
                Outline::of_physical(&*plan, &self.control.stats().nodes)
            }
        };
        Ok(outline.render(&planned.timing, style))
    }

    /// DataFusion's operators for `plan`, which is taken as it is, over the incremental ones.
    pub fn physical_plan(&self, plan: &LogicalPlan, session: &SessionState) -> Result<Arc<dyn ExecutionPlan>> {
        let planner =
            DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(LoweredPlanner(Arc::new(self.clone())))]);
        let physical = |plan: &LogicalPlan| -> Result<_> {
            Ok(batch_runtime()?.block_on(planner.create_physical_plan(plan, session))?)
        };
        let allowance = &self.environment.allowance;
        if allowance.account.most().is_none() {
            return physical(plan);
        }
        Ok(stoppable::yielding(physical(&stoppable::checking(plan, allowance)?)?)?)
    }

    fn run_batch(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        schema: &SchemaRef,
        session: &SessionState,
        emit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let runtime = batch_runtime()?;
        let context = batch_context(session, &self.environment)?;
        let mut batches = runtime.block_on(async { execute_stream(plan, context) })?;
        loop {
            self.control.check().and_then(|()| self.environment.allowance.check())?;
            match runtime.block_on(async { tokio::time::timeout(GLANCE, batches.next()).await }) {
                Ok(Some(batch)) => emit(renamed(&batch?, schema)?)?,
                Ok(None) => return Ok(()),
                Err(_) => {}
            }
        }
    }

    /// Runs a tree of incremental operators to its end, or until its rows are not wanted any more.
    pub(super) fn run_nodes(
        &self,
        root: &Arc<Node>,
        schema: &SchemaRef,
        is_wanted: &dyn Fn() -> bool,
        emit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let mut plain = |delta: Delta| {
            self.control.check()?;
            emit(renamed(&delta.unit_weights()?.batch, schema)?)
        };
        if !root.changing {
            return self.drive(root, is_wanted, &mut plain);
        }
        let mut net = NetChanges::keeping_all(self.environment.allowance.account.charge());
        self.drive(root, is_wanted, &mut |delta| net.add(delta, &mut plain))?;
        net.flush(&mut plain)
    }

    fn drive(&self, root: &Arc<Node>, is_wanted: &dyn Fn() -> bool, emit: &mut Emit<'_>) -> Result<()> {
        let reading = Reading { at_end: AtEnd::Close, ..self.reading.clone() };
        let mut flow = Dataflow::new(root, &self.environment, reading, None)?;
        flow.warn_through(&self.control);
        let mut feeds = Vec::new();
        for (index, feed) in flow.feeds().iter().enumerate() {
            let missing = || Error::internal(format!("the query was not given the rows of {}", feed.name));
            feeds.push((index, feed.clone(), self.feeds.get(&feed.name).ok_or_else(missing)?));
        }
        feeds.sort_by_key(|(_, feed, _)| !feed.looked_up);
        let (place, mut published) = (self.control.enrol(), Instant::now());
        let mut step = |flow: &mut Dataflow, emit: &mut Emit<'_>| -> Result<bool> {
            self.control.check()?;
            let status = flow.step(emit)?;
            let goes_on = status != Status::Ended && is_wanted();
            if !goes_on || published.elapsed() >= GLANCE {
                self.control.publish(place, flow.stats());
                published = Instant::now();
            }
            if goes_on && status != Status::Worked {
                std::thread::sleep(PENDING_PAUSE);
            }
            Ok(goes_on)
        };
        for (index, feed, contents) in feeds {
            let (mut contents, mut gathered, mut rows) = (contents().peekable(), Vec::new(), 0);
            while let Some(delta) = contents.next().transpose()? {
                self.control.check()?;
                rows += delta.len();
                gathered.push(delta);
                if rows >= self.environment.rows_per_step() || contents.peek().is_none() {
                    while !flow.is_ready() {
                        if !step(&mut flow, emit)? {
                            return Ok(());
                        }
                    }
                    flow.push_all(index, &std::mem::take(&mut gathered), emit)?;
                    if std::mem::take(&mut rows) > 0 && !feed.looked_up && !step(&mut flow, emit)? {
                        return Ok(());
                    }
                }
            }
            flow.set_bounds(index, &vec![END; feed.bounds.max(1)]);
        }
        while step(&mut flow, emit)? {}
        Ok(())
    }
}

fn renamed(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    batch_of(schema, batch.columns().to_vec(), batch.num_rows())
}
