//! Cuts a plan into stages, and decides how rows get from the tasks of one to those of the next.
//!
//! The tasks of a stage form *chains*. Within a chain, each task has the rows that follow those of the task before
//! it, so reading them one after another gives the order of one machine. Between chains there is no order. The splits
//! of a partition are one chain, and each task of a keyed operator is a chain of its own.

use serde::{Deserialize, Serialize};

use super::survey::Survey;
use super::tree::Tree;
use crate::connectors::Split;
use crate::plan::{Bound, Kind, Stateful};
use crate::runtime::Watermark;

/// Their answers do not depend on the order of their input, other than through a column that numbers it.
const ORDERLESS: [&str; 6] =
    ["aggregate", "window_aggregate", "session_aggregate", "interval_join", "asof_join", "join"];

/// What every task of a stage is told.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stage {
    pub number: usize,
    pub top: Top,
    /// Where its fragment of the plan ends.
    pub inputs: Vec<Input>,
    pub route: Route,
    /// How many tasks the next stage has; none if the client is next.
    pub targets: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Top {
    Node(usize),
    /// What a one-shot query does with the whole of its roots' rows.
    #[default]
    Batch,
    /// Each task reads a split only for its event times.
    Survey,
}

/// The rows of a node, as they come from another stage or from the client.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Input {
    pub node: usize,
    /// How many senders each chain has.
    pub chains: Vec<usize>,
    /// The rows come with their positions, by [`Route::Keys`] with `is_placed` or by [`Route::Back`].
    pub is_placed: bool,
    /// They come by [`Route::Back`], to be merged by their positions.
    pub is_back: bool,
    /// It is the table of a lookup.
    pub is_table: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub enum Route {
    /// All rows of a task go to one other.
    #[default]
    Whole,
    /// By a hash of these columns. With `is_placed`, rows take their position along, to return by [`Route::Back`].
    Keys { columns: Vec<usize>, is_placed: bool },
    /// To the task with the number of the one that placed them.
    Back,
    /// By ranges of time, each of which ends before one of these seconds. The last has no end, and takes NULLs.
    Times { column: usize, ends: Vec<i64> },
    /// Every task gets every row.
    All,
}

/// What one task is told.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ticket {
    pub task: usize,
    /// Whether it ends its chain.
    pub is_last: bool,
    pub part: Part,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub enum Part {
    #[default]
    Routed,
    /// `seed` is the watermark after the splits before it.
    Split { node: usize, split: Split, seed: Watermark },
    /// Later tasks have the rows from `end` on, so the input's bound number `bound` must not pass that, plus `grace`.
    Times { bound: usize, end: i64, grace: i64 },
}

/// A stage, with those that it reads.
#[derive(Debug, Default)]
pub struct Cut {
    pub stage: Stage,
    pub tickets: Vec<Ticket>,
    pub sources: Vec<Cut>,
    /// A leaf that the client reads, and sends with the plan.
    pub shipped: Option<usize>,
}

fn tickets(parts: impl IntoIterator<Item = (Part, bool)>) -> Vec<Ticket> {
    parts.into_iter().enumerate().map(|(task, (part, is_last))| Ticket { task, is_last, part }).collect()
}

fn unordered(tasks: usize) -> Vec<Ticket> {
    tickets((0..tasks).map(|_| (Part::Routed, true)))
}

impl Cut {
    fn new(top: Top, tickets: Vec<Ticket>) -> Self {
        Self { stage: Stage { top, ..Stage::default() }, tickets, ..Self::default() }
    }

    /// The stages of a plan. With `is_batch`, one task gets the rows of all roots.
    pub fn of(tree: &Tree, survey: &Survey, is_batch: bool) -> Self {
        let cutter = Cutter { tree, survey };
        let mut roots = tree.roots.iter().map(|&root| cutter.cut(root, true));
        let only = if is_batch { None } else { roots.next() };
        let mut cut = only.unwrap_or_else(|| {
            roots.fold(Self::new(Top::Batch, unordered(1)), |cut, root| cut.reading(root, Route::Whole))
        });
        cut.number(&mut 0);
        cut
    }

    /// The one stage that reads these splits for their event times.
    pub fn surveying(splits: impl IntoIterator<Item = (Part, bool)>) -> Self {
        Self::new(Top::Survey, tickets(splits))
    }

    fn number(&mut self, count: &mut usize) {
        self.sources.iter_mut().for_each(|source| source.number(count));
        *count += 1;
        self.stage.number = *count;
    }

    /// It and the stages beneath it, by their numbers.
    pub fn all(&self) -> Vec<&Self> {
        self.sources.iter().flat_map(Self::all).chain([self]).collect()
    }

    /// How its rows are to be read.
    pub fn output(&self) -> Input {
        let chains = self.tickets.split_inclusive(|ticket| ticket.is_last).map(<[Ticket]>::len).collect();
        let route = &self.stage.route;
        Input {
            node: self.stage.top.node(),
            chains,
            is_placed: matches!(route, Route::Keys { is_placed: true, .. } | Route::Back),
            is_back: matches!(route, Route::Back),
            is_table: matches!(route, Route::All),
        }
    }

    fn reading(mut self, mut source: Self, route: Route) -> Self {
        (source.stage.route, source.stage.targets) = (route, self.tickets.len());
        self.stage.inputs.push(source.output());
        self.sources.push(source);
        self
    }

    fn up_to(mut self, node: usize) -> Self {
        self.stage.top = Top::Node(node);
        self
    }
}

impl Top {
    /// What its packets are labelled with.
    pub fn node(self) -> usize {
        if let Self::Node(node) = self { node } else { usize::MAX }
    }
}

struct Cutter<'a> {
    tree: &'a Tree,
    survey: &'a Survey,
}

impl Cutter<'_> {
    /// With `wants_order`, rows that have an order on one machine come in one chain.
    fn cut(&self, node: usize, wants_order: bool) -> Cut {
        let inputs = &self.tree.inputs[node];
        match &self.tree.nodes[node].kind {
            Kind::Stateful(stateful) => self.stateful(node, stateful, wants_order),
            Kind::Transform(_) => self.cut(inputs[0], wants_order).up_to(node),
            Kind::Union => {
                let sources: Vec<_> = inputs.iter().map(|&input| self.cut(input, false)).collect();
                let tasks = sources.iter().map(|source| source.tickets.len()).max().unwrap_or(1);
                let union = Cut::new(Top::Node(node), unordered(tasks.min(self.survey.width)));
                sources.into_iter().fold(union, |union, source| union.reading(source, Route::Whole))
            }
            _ if self.survey.splits.contains_key(&node) => Cut::new(Top::Node(node), tickets(self.survey.parts(node))),
            _ => {
                let mut cut = Cut { shipped: Some(node), ..Cut::new(Top::Node(node), unordered(1)) };
                cut.stage.inputs.push(cut.output());
                cut
            }
        }
    }

    fn stateful(&self, node: usize, stateful: &Stateful, wants_order: bool) -> Cut {
        let (spec, inputs, top) = (&stateful.spec, &self.tree.inputs[node], Top::Node(node));
        if let ("lookup_join", &[stream, table]) = (spec.name(), &inputs[..]) {
            return self.cut(stream, wants_order).reading(self.cut(table, true), Route::All).up_to(node);
        }
        let mut sources: Vec<_> =
            inputs.iter().map(|&input| self.cut(input, !ORDERLESS.contains(&spec.name()))).collect();
        if spec.shard_keys(0).is_empty() {
            // Each task numbers its rows from a base of its own.
            if sources.len() == 1 && (sources[0].tickets.len() == 1 || spec.name() == "arrival") {
                return sources.remove(0).up_to(node);
            }
            let (tickets, route) = self.by_time(node, stateful).unwrap_or_else(|| (unordered(1), Route::Whole));
            return sources.into_iter().fold(Cut::new(top, tickets), |cut, source| cut.reading(source, route.clone()));
        }
        let senders = sources[0].tickets.len();
        let is_placed = wants_order
            && spec.keeps_order()
            && !self.tree.nodes[inputs[0]].changing
            && matches!(&sources[..], [only] if only.output().chains.len() == 1);
        let keyed = sources
            .into_iter()
            .enumerate()
            .fold(Cut::new(top, unordered(self.survey.width)), |cut, (input, source)| {
                cut.reading(source, Route::Keys { columns: spec.shard_keys(input), is_placed })
            });
        if !is_placed {
            return keyed;
        }
        Cut::new(top, tickets((1..=senders).map(|task| (Part::Routed, task == senders)))).reading(keyed, Route::Back)
    }

    /// Divides a sort by event time into ranges of time, which makes one chain.
    fn by_time(&self, node: usize, stateful: &Stateful) -> Option<(Vec<Ticket>, Route)> {
        let (watermark, grace) = match stateful.watermarks.first()? {
            Bound::Shifted(watermark, by) => (&**watermark, i64::try_from(-by).ok()?),
            watermark => (watermark, 0),
        };
        let (&Bound::Input { index: bound, .. }, column) = (watermark, stateful.spec.sorts_by()?) else { return None };
        let ends = self.survey.ends_of_ranges(self.tree.beneath(node));
        let parts = ends.iter().map(|&end| (Part::Times { bound, end, grace }, false)).chain([(Part::Routed, true)]);
        Some((tickets(parts), Route::Times { column, ends: ends.clone() }))
    }
}
