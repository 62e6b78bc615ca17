//! What an executor does with a task: plans the query again, and runs the task's fragment of it.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt64Array};
use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::common::ScalarValue;
use serde::{Deserialize, Serialize};

use super::fragment::{Fragment, feed};
use super::inbox::{Inbox, Incoming};
use super::notices::with_warnings;
use super::outbox::{Outbox, Post};
use super::packets::{Envelope, Label, POSITION_BITS, Report, body_of, from_json, to_json};
use super::stages::{Input, Part, Stage, Ticket, Top};
use super::tree::Tree;
use crate::api::Options;
use crate::connectors::Sink;
use crate::database::remote::{Recipe, Replica, Work};
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::plan::Kind;
use crate::runtime::{AtEnd, Contents, Dataflow, Emit, Instant, OneShot, PENDING_PAUSE, Reading, Status, decode};
use crate::state::SavedRows;
use crate::time::{END, SECOND, START, Time};

/// Client and executors plan each query separately, so they must be of one version.
const VERSION: &str = concat!("Tailrace ", env!("CARGO_PKG_VERSION"));

/// What every task of a stage is told.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    version: String,
    recipe: Recipe,
    /// Each as a batch of one value, in Base64.
    parameters: Vec<String>,
    fingerprint: u64,
    /// What relative paths start from.
    folder: PathBuf,
    range: [Option<Instant>; 2],
    keep_late: bool,
    /// Windows stay open, and the state goes to the client.
    leaves_open: bool,
    step_rows: usize,
    sink: Option<String>,
    pub stage: Stage,
}

impl Order {
    pub fn new(work: &Work<'_>, tree: &Tree) -> Result<Self> {
        let parameter = |value: &ScalarValue| {
            Ok(BASE64_STANDARD.encode(body_of(&RecordBatch::try_from_iter([("", value.to_array()?)])?.into())?))
        };
        let reading = &work.run.reading;
        Ok(Self {
            version: VERSION.into(),
            recipe: work.recipe.clone(),
            parameters: work.recipe.parameters.iter().map(parameter).collect::<Result<_>>()?,
            fingerprint: tree.fingerprint(),
            folder: std::env::current_dir()?,
            range: [reading.from.map(Instant), reading.to.map(Instant)],
            keep_late: reading.keep_late,
            leaves_open: reading.at_end != AtEnd::Close,
            step_rows: work.run.environment.step_rows,
            sink: work.sink.clone(),
            stage: Stage::default(),
        })
    }

    pub fn reading(&self) -> Reading {
        // The client, which goes on from the state, moves the watermarks to `close_before`.
        let at_end = if self.leaves_open { AtEnd::Stop { close_before: None } } else { AtEnd::Close };
        let [from, to] = self.range.map(|time| time.map(|time| time.0));
        Reading { at_end, from, to, keep_late: self.keep_late && self.stage.top != Top::Survey, ..Reading::default() }
    }
}

/// An executor.
#[derive(Debug)]
pub struct Host {
    pub address: String,
    pub options: Options,
}

impl Host {
    pub fn accept(&self, order: &[u8]) -> Result<Order> {
        /// What every version can read.
        #[derive(Deserialize)]
        struct Stamp {
            version: String,
        }
        let Stamp { version } = from_json(order)?;
        if version != std::hint::black_box(VERSION) {
            return Err(self.unlike(format!("is {VERSION}, but the client is {version}")));
        }
        let mut order: Order = from_json(order)?;
        for parameter in &order.parameters {
            let value = decode(BASE64_STANDARD.decode(parameter).map_err(Error::internal)?.into())?;
            order.recipe.parameters.push(ScalarValue::try_from_array(value.batch.column(0), 0)?);
        }
        Ok(order)
    }

    fn unlike(&self, how: impl std::fmt::Display) -> Error {
        Error::io(format!("the executor at {} {how}", self.address)).with_hint("run the same version on every machine")
    }

    /// `memory` is the task's share of the executor's. `check` fails once its rows are not wanted any more.
    pub fn run(
        &self,
        order: &Order,
        (ticket, inbox): (&Ticket, Inbox),
        memory: Option<usize>,
        check: &dyn Fn() -> Result<()>,
        post: &mut Post<'_>,
    ) -> Result<()> {
        let mut options = self.options.clone().threads(1).step_rows(order.step_rows);
        options.memory_limit = memory;
        options.resolver.folder = order.folder.clone();
        let replica = with_warnings(|| Replica::plan(options, &order.recipe)).0.map_err(|error| {
            let hint = "executors need the client's operators and functions, and the variables that its options name";
            error.context(format!("the executor at {} cannot plan the query", self.address)).with_hint(hint)
        })?;
        let tree = Tree::of(&replica.planned);
        if tree.fingerprint() != order.fingerprint {
            return Err(self.unlike("plans the query otherwise than the client"));
        }
        Task { order, ticket, replica: &replica, tree: &tree, inbox: &Arc::new(inbox), check }.run(post)
    }
}

struct Task<'a> {
    order: &'a Order,
    ticket: &'a Ticket,
    replica: &'a Replica,
    tree: &'a Tree,
    inbox: &'a Arc<Inbox>,
    check: &'a dyn Fn() -> Result<()>,
}

/// Where a task's rows go.
struct Output<'a> {
    outbox: Outbox<'a>,
    sink: Option<Box<dyn Sink>>,
    replica: &'a Replica,
    written: u64,
}

impl Output<'_> {
    fn write(&mut self, rows: Delta) -> Result<()> {
        let Some(sink) = &mut self.sink else { return self.outbox.add(rows) };
        let rows = self.replica.present(rows)?;
        self.written += rows.len() as u64;
        sink.write(&rows)
    }
}

impl Task<'_> {
    fn run(&self, post: &mut Post<'_>) -> Result<()> {
        let (stage, environment) = (&self.order.stage, self.replica.environment());
        let (sizes, mut post) =
            ([environment.rows_per_step(), environment.rows_that_fit()], |packet: RecordBatch| post(packet));
        let share = self.order.sink.clone().filter(|_| stage.targets == 0 && stage.top != Top::Survey);
        let mut output = Output {
            outbox: Outbox::new(stage, self.ticket, sizes, &mut post)?,
            sink: share.map(|share| self.replica.sink(share)).transpose()?,
            replica: self.replica,
            written: 0,
        };
        let mut report = Report { stage: stage.number, task: self.ticket.task, ..Report::default() };
        let (outcome, warnings) = with_warnings(|| match stage.top {
            Top::Batch => self.run_batch(&mut output),
            _ => self.run_fragment(&mut output, &mut report),
        });
        outcome?;
        let Output { mut outbox, sink, written, .. } = output;
        outbox.flush()?;
        report.staged = sink.map(|mut sink| sink.prepare(0, true)?.persist()).transpose()?;
        (report.warnings, report.rows, report.bytes) = (warnings, outbox.rows + written, outbox.bytes);
        for (Envelope { label, .. }, extent) in &self.inbox.packets {
            if matches!(label, Label::State { .. } | Label::Report) {
                outbox.pass_on(label.clone(), &self.inbox.body(*extent)?)?;
            }
        }
        outbox.pass_on(Label::Report, &to_json(&report)?)?;
        outbox.close()
    }

    fn run_batch(&self, output: &mut Output<'_>) -> Result<()> {
        let inputs = &self.order.stage.inputs;
        let contents = |input: &Input| {
            let (name, inbox, input) = (input.node.to_string(), self.inbox.clone(), input.clone());
            let contents: Contents = Arc::new(move || Box::new(Incoming::new(&inbox, &input).into_rows()));
            (name, contents)
        };
        let planned = self
            .tree
            .with_roots(&self.replica.planned, |node| feed(self.tree, &Input { node, ..Default::default() }))?;
        let (environment, feeds) = (self.replica.environment(), inputs.iter().map(contents).collect());
        let run = OneShot { environment, reading: Reading::default(), feeds, control: Arc::default() };
        run.run(&planned, self.replica.session(), &mut |rows| output.write(rows.into()))
    }

    fn run_fragment(&self, output: &mut Output<'_>, report: &mut Report) -> Result<()> {
        let (stage, ticket) = (&self.order.stage, self.ticket);
        let mut fragment = Fragment::new(self.tree, &stage.inputs, ticket);
        let root = match (stage.top, &ticket.part) {
            (Top::Survey, Part::Split { node, .. }) => fragment.surveying(*node)?,
            (top, _) => fragment.build(top.node())?,
        };
        let mut flow = Dataflow::new(&root, &self.replica.environment(), self.order.reading(), None)?;
        if let Part::Split { split, seed, .. } = &ticket.part {
            flow.seed(*seed, split.begins_a_file());
        }
        let operators = fragment.members.iter().flatten().filter_map(|&node| match &self.tree.nodes[node].kind {
            Kind::Stateful(stateful) => Some((node, stateful)),
            _ => None,
        });
        for (_, numbering) in operators.clone().filter(|(_, stateful)| stateful.spec.name() == "arrival") {
            let first: ArrayRef = Arc::new(Int64Array::from(vec![(ticket.task as i64) << POSITION_BITS]));
            let saved =
                RecordBatch::try_from_iter([("rows", first), ("_id", Arc::new(UInt64Array::from(vec![0])) as _)])?;
            flow.restore(&numbering.id, "count", saved)?;
        }
        self.drive(&mut flow, &fragment, output)?;
        let shares = fragment.members.iter().zip(flow.shares(ticket.is_last)?);
        report.shares = shares.filter_map(|(node, share)| Some(((*node)?, share))).collect();
        for (node, stateful) in operators.filter(|_| self.order.leaves_open) {
            // Every task has a copy of these.
            if ticket.is_last || !["arrival", "lookup_join"].contains(&stateful.spec.name()) {
                flow.inspect(&stateful.id, &mut Leaving { node, task: ticket.task, outbox: &mut output.outbox })?;
            }
        }
        Ok(())
    }

    /// Steps through the tables of lookups, and then through the other inputs or the split.
    fn drive(&self, flow: &mut Dataflow, fragment: &Fragment<'_>, output: &mut Output<'_>) -> Result<()> {
        let (step_rows, is_survey) = (self.replica.environment().rows_per_step(), self.order.stage.top == Top::Survey);
        let mut streams = Vec::new();
        for (feed, input) in fragment.feeds.iter().enumerate() {
            let mut incoming = Incoming::new(self.inbox, input);
            if !input.is_table {
                streams.push((feed, incoming));
                continue;
            }
            while incoming.time().is_some() {
                flow.push_all(feed, &incoming.read()?, &mut |rows| output.write(rows))?;
            }
            flow.set_bounds(feed, &incoming.bounds(flow.feeds()[feed].bounds));
        }
        loop {
            (self.check)()?;
            let emit: &mut Emit<'_> = &mut |rows| if is_survey { Ok(()) } else { output.write(rows) };
            let mut rows = 0;
            while rows < step_rows
                && let Some((feed, incoming)) = streams
                    .iter_mut()
                    .filter(|(_, incoming)| incoming.time().is_some())
                    .min_by_key(|(_, incoming)| incoming.time())
            {
                let read = incoming.read()?;
                rows += read.iter().map(Delta::len).sum::<usize>();
                flow.push_all(*feed, &read, emit)?;
            }
            for (feed, incoming) in &streams {
                flow.set_bounds(*feed, &self.within_range(incoming.bounds(flow.feeds()[*feed].bounds)));
            }
            let status = flow.step(emit)?;
            // Its end is not the end of its chain.
            if self.ticket.is_last || !flow.has_ended() {
                output.outbox.set_bounds(flow.bounds());
            }
            match status {
                Status::Worked => {}
                Status::Waiting => std::thread::sleep(PENDING_PAUSE),
                Status::CaughtUp | Status::Ended => return Ok(()),
            }
        }
    }

    /// Holds an input's bounds back to what is also true of the rows in later ranges of time.
    fn within_range(&self, bounds: Vec<Time>) -> Vec<Time> {
        let (&Part::Times { bound, end, grace }, false) = (&self.ticket.part, bounds[0] == END) else { return bounds };
        let most = Time::from(end) * SECOND + Time::from(grace);
        bounds.iter().enumerate().map(|(index, &time)| if index == bound { time.min(most) } else { START }).collect()
    }
}

/// Sends an operator's state to the client.
struct Leaving<'a, 'o> {
    node: usize,
    task: usize,
    outbox: &'a mut Outbox<'o>,
}

impl SavedRows for Leaving<'_, '_> {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        let label = Label::State { node: self.node, task: self.task, table: table.into() };
        self.outbox.pass_on(label, &body_of(&rows.into())?)
    }

    fn remove(&mut self, _table: &str, _ids: Vec<u64>) -> Result<()> {
        Ok(())
    }
}
