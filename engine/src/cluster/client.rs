//! Runs a query on the cluster, and puts together what comes back: rows, warnings and state.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};

use super::address::Address;
use super::exec::StageExec;
use super::explain::{describe, obstacle};
use super::inbox::{Inbox, Incoming};
use super::notices::with_warnings;
use super::outbox::Outbox;
use super::packets::{Envelope, Label, ROUTE, Report, SCHEMA, from_json, pack, to_json};
use super::stages::{Cut, Stage, Ticket, Top};
use super::submit::submit;
use super::survey::Survey;
use super::task::Order;
use super::tree::Tree;
use crate::connectors::Files;
use crate::database::remote::{Outcome, Remote, Work};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::{Error, Result};
use crate::plan::{Goal, Kind, Planned, Root};
use crate::pool::Pool;
use crate::runtime::{Dataflow, Emit, NetChanges, PENDING_PAUSE, Saved, Share, Status, decode, title};
use crate::time::END;

/// What the client reads itself travels with the plan, which is one message.
const MOST_SHIPPED_BYTES: u64 = 256 << 20;
/// Each task may warn of the same thing in a file of its own.
const MOST_WARNINGS: usize = 10;

#[derive(Debug)]
pub struct Client {
    pub scheduler: String,
}

/// Whether one task must finish a one-shot query.
fn is_batch(planned: &Planned, goal: Goal) -> bool {
    match &planned.root {
        Root::Incremental(root) => root.changing && goal == Goal::OneShot,
        Root::Batch(_) => true,
    }
}

impl Remote for Client {
    fn check(&self) -> Result<()> {
        Address::parse(&self.scheduler)?.has_executors().map(drop)
    }

    fn takes(&self, planned: &Planned, goal: Goal, label: &str) -> bool {
        let tree = Tree::of(planned);
        let Some(obstacle) = obstacle(&tree, goal) else { return true };
        // A look at what the database holds is not worth a warning.
        if goal != Goal::OneShot || (0..tree.nodes.len()).any(|node| tree.scan(node).is_some_and(|scan| !scan.is_table))
        {
            tracing::warn!("{label} runs in this process, not on the cluster: {obstacle}");
        }
        false
    }

    fn explain(&self, planned: &Planned, goal: Goal, pool: &Pool) -> Result<Vec<String>> {
        let tree = Tree::of(planned);
        if let Some(obstacle) = obstacle(&tree, goal) {
            return Ok(vec![format!("Runs in this process, not on the cluster: {obstacle}")]);
        }
        let survey = Survey::new(&tree, pool)?;
        Ok(describe(&tree, &survey, &Cut::of(&tree, &survey, is_batch(planned, goal)), &[]))
    }

    fn run(&self, work: &Work<'_>, emit: &mut Emit<'_>) -> Result<Outcome> {
        let tree = &Tree::of(work.planned);
        let (scheduler, order) = (Address::parse(&self.scheduler)?, Order::new(work, tree)?);
        let mut run = Run { scheduler, work, tree, order, shipped: Report::default() };
        let mut survey = Survey::new(tree, &work.run.environment.pool)?;
        if let Some(first_pass) = survey.first_pass() {
            let (_, reports) = run.submit(&first_pass)?;
            survey.note(reports.iter().flat_map(|report| &report.shares).map(|(_, share)| share));
        }
        let cut = Cut::of(tree, &survey, is_batch(work.planned, work.recipe.goal));
        let (inbox, reports) = run.submit(&cut)?;
        let (all, mut seen) = (|| reports.iter().chain([&run.shipped]), HashSet::new());
        let warnings = all().flat_map(|report| &report.warnings).filter(|warning| seen.insert(*warning));
        warnings.take(MOST_WARNINGS).for_each(|warning| tracing::warn!("{warning}"));
        let mut flows = run.resume(&sum_shares(tree, &survey, all())?)?;
        let flow =
            flows.pop_if(|_| work.recipe.goal != Goal::OneShot).map(|flow| restore(flow, tree, &inbox)).transpose()?;

        let rows = Incoming::new(&inbox, &cut.output()).into_rows();
        if matches!(cut.stage.top, Top::Node(root) if tree.nodes[root].changing) {
            // A key may have moved between tasks, whose changes come in no order.
            let mut net = NetChanges::keeping_all(work.run.environment.allowance.account.charge());
            rows.into_iter().try_for_each(|rows| net.add(rows?, emit))?;
            net.flush(emit)?;
        } else {
            rows.into_iter().try_for_each(|rows| emit(rows?))?;
        }
        let writers = || reports.iter().filter(|report| report.staged.is_some());
        Ok(Outcome {
            flow,
            staged: writers().filter_map(|report| report.staged.clone()).collect(),
            rows_staged: writers().map(|report| report.rows).sum(),
            figures: describe(tree, &survey, &cut, &reports),
        })
    }
}

struct Run<'a> {
    scheduler: Address,
    work: &'a Work<'a>,
    tree: &'a Tree,
    order: Order,
    /// Of the leaves that are read here.
    shipped: Report,
}

impl Run<'_> {
    /// Runs the stages. Gives what the last has sent, and the reports of all tasks in order.
    fn submit(&mut self, cut: &Cut) -> Result<(Arc<Inbox>, Vec<Report>)> {
        let plan = self.physical_plan(cut)?;
        let (inbox, mut reports) =
            (submit(&self.scheduler, plan, &cut.output(), &self.work.run.control)?, Vec::<Report>::new());
        for (_, extent) in inbox.packets.iter().filter(|(envelope, _)| matches!(envelope.label, Label::Report)) {
            reports.push(from_json(&inbox.body(*extent)?)?);
        }
        reports.sort_by_key(|report| (report.stage, report.task));
        Ok((Arc::new(inbox), reports))
    }

    fn physical_plan(&mut self, cut: &Cut) -> Result<Arc<dyn ExecutionPlan>> {
        let envelope = Envelope { sender: Default::default(), number: 0, label: Label::Ticket };
        let ticket = |ticket: &Ticket| Ok(vec![pack(0, &envelope, &to_json(ticket)?)?]);
        let mut tickets = cut.tickets.iter().map(ticket).collect::<Result<Vec<_>>>()?;
        if let Some(leaf) = cut.shipped {
            let (packets, warnings) = with_warnings(|| self.ship(leaf));
            tickets[0].extend(packets?);
            self.shipped.warnings.extend(warnings);
        }
        let mut children: Vec<Arc<dyn ExecutionPlan>> =
            vec![MemorySourceConfig::try_new_exec(&tickets, SCHEMA.clone(), None)?];
        for source in &cut.sources {
            let by_route = Partitioning::Hash(vec![Arc::new(Column::new(ROUTE, 0))], cut.tickets.len());
            children.push(Arc::new(RepartitionExec::try_new(self.physical_plan(source)?, by_route)?));
        }
        self.order.stage = cut.stage.clone();
        Ok(StageExec::over(children, to_json(&self.order)?.into(), None))
    }

    /// Reads a leaf here, and gives its rows as packets.
    fn ship(&mut self, leaf: usize) -> Result<Vec<RecordBatch>> {
        let (run, node, mut packets) = (self.work.run, &self.tree.nodes[leaf], Vec::new());
        let (stage, ticket) =
            (Stage { top: Top::Node(leaf), ..Stage::default() }, Ticket { is_last: true, ..Ticket::default() });
        let total = &mut self.shipped.bytes;
        let mut post = |packet: RecordBatch| {
            *total += packet.get_array_memory_size() as u64;
            if *total > MOST_SHIPPED_BYTES {
                return Err(Error::limit(format!("{} has too many rows to send to the cluster", title(node)))
                    .with_hint("COPY them to files that the executors can read"));
            }
            packets.push(packet);
            run.control.check()
        };
        let mut outbox = Outbox::new(&stage, &ticket, [BATCH_ROWS; 2], &mut post)?;
        let mut flow = Dataflow::new(node, &run.environment, self.order.reading(), None)?;
        let emit: &mut Emit<'_> = &mut |rows: Delta| outbox.add(rows);
        if let Kind::Feed(feed) = &node.kind {
            run.feeds
                .get(&feed.name)
                .into_iter()
                .flat_map(|rows| rows())
                .try_for_each(|rows| flow.push(0, &rows?, emit))?;
            if self.work.recipe.goal == Goal::OneShot {
                flow.set_bounds(0, &vec![END; feed.bounds.max(1)]);
            }
            flow.settle(emit)?;
        }
        while let status @ (Status::Worked | Status::Waiting) = flow.step(emit)? {
            run.control.check()?;
            if status == Status::Waiting {
                std::thread::sleep(PENDING_PAUSE);
            }
        }
        outbox.set_bounds(flow.bounds());
        outbox.flush()?;
        outbox.close()?;
        self.shipped.shares.extend(flow.shares(true)?.into_iter().map(|share| (leaf, share)));
        Ok(packets)
    }

    /// Dataflows that stand where the cluster's work ended: the one of a job, or those that have rows to warn of.
    fn resume(&self, shares: &[Share]) -> Result<Vec<Dataflow>> {
        let (run, mut flows) = (self.work.run, Vec::new());
        for &root in &self.tree.roots {
            let shares = &shares[self.tree.beneath(root)];
            if self.work.recipe.goal != Goal::OneShot || shares.iter().any(Share::has_left_out_rows) {
                let saved = Saved::of_shares(shares);
                flows.push(Dataflow::new(&self.tree.nodes[root], &run.environment, run.reading.clone(), Some(&saved))?);
            }
        }
        Ok(flows)
    }
}

/// For each node, the sum of its tasks' shares.
fn sum_shares<'a>(tree: &Tree, survey: &Survey, reports: impl Iterator<Item = &'a Report>) -> Result<Vec<Share>> {
    let mut shares = vec![Vec::new(); tree.nodes.len()];
    reports.flat_map(|report| &report.shares).for_each(|(node, share)| shares[*node].push(share.clone()));
    let sum = |(node, shares): (usize, &Vec<Share>)| {
        let positions: Vec<_> = shares.iter().filter_map(Share::position).collect();
        let position = survey.splits.get(&node).map(|splits| Files::position_after(splits, &positions)).transpose()?;
        Share::sum(shares, position).ok_or_else(|| Error::internal("no task has run a part of the plan"))
    };
    shares.iter().enumerate().map(sum).collect()
}

/// Gives a job's dataflow the state that the tasks were left with.
fn restore(mut flow: Dataflow, tree: &Tree, inbox: &Inbox) -> Result<Dataflow> {
    let mut states = BTreeMap::<usize, BTreeMap<usize, Vec<_>>>::new();
    for (Envelope { label, .. }, extent) in &inbox.packets {
        if let Label::State { node, task, table } = label {
            states.entry(*node).or_default().entry(*task).or_default().push((table, *extent));
        }
    }
    let mut restored = HashSet::new();
    for (node, mut tasks) in states {
        let Kind::Stateful(stateful) = &tree.nodes[node].kind else { continue };
        if !restored.insert(&stateful.id) {
            continue;
        }
        if matches!(tree.operator(node), Some("arrival" | "lookup_join")) {
            tasks = tasks.pop_last().into_iter().collect();
        }
        let mut arrivals = 0;
        for tables in tasks.into_values() {
            let before = arrivals;
            for (table, extent) in tables {
                let mut rows = decode(inbox.body(extent)?)?.batch;
                if stateful.spec.sorts_by().is_some() {
                    rows = after_arrivals(&rows, before, &mut arrivals)?;
                }
                flow.restore(&stateful.id, table, rows)?;
            }
        }
    }
    Ok(flow)
}

/// A sort by time tells its waiting rows apart by their numbers, which each task counted from zero. This moves them on
/// by `before`, and `end` past them.
fn after_arrivals(saved: &RecordBatch, before: u64, end: &mut u64) -> Result<RecordBatch> {
    let mut columns = saved.columns().to_vec();
    let unnumbered = || Error::internal("waiting rows are not numbered");
    let column = columns.iter_mut().nth_back(1).ok_or_else(unnumbered)?;
    let moved = column
        .as_primitive_opt::<UInt64Type>()
        .ok_or_else(unnumbered)?
        .unary::<_, UInt64Type>(|number| number + before);
    *end = arrow::compute::max(&moved).map_or(*end, |last| (last + 1).max(*end));
    *column = Arc::new(moved);
    Ok(RecordBatch::try_new(saved.schema(), columns)?)
}
