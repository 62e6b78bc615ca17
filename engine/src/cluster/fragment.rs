//! The part of a plan that one task runs: its scan reads one split, and feeds stand for the stages before it.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;

use super::inbox::{positions, without_positions};
use super::stages::{Input, Part, Ticket};
use super::tree::Tree;
use crate::connectors::BadRows;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::operators::{Advance, Operator, OperatorSpec, Output, Size};
use crate::plan::{EventTime, FeedSpec, Kind, Node, ScanSpec};
use crate::runtime::bound_count;
use crate::state::{Restored, Saver};
use crate::time::Time;

pub struct Fragment<'a> {
    tree: &'a Tree,
    inputs: &'a [Input],
    ticket: &'a Ticket,
    /// For each node made, its number in the tree; `None` for a feed.
    pub members: Vec<Option<usize>>,
    /// The input behind each feed.
    pub feeds: Vec<&'a Input>,
}

/// The feed of an input, which is called by its node's number.
pub fn feed(tree: &Tree, input: &Input) -> Arc<Node> {
    let node = &tree.nodes[input.node];
    let schema = if input.is_placed && !input.is_back { placed(&node.schema) } else { node.schema.clone() };
    let (name, columns) = (input.node.to_string(), (0..schema.fields().len()).collect());
    let kind = Kind::Feed(FeedSpec { name, columns, bounds: bound_count(node), looked_up: input.is_table });
    Arc::new(Node { kind, schema, inputs: Vec::new(), bounds: Vec::new(), ..Node::clone(node) })
}

impl<'a> Fragment<'a> {
    pub fn new(tree: &'a Tree, inputs: &'a [Input], ticket: &'a Ticket) -> Self {
        Self { tree, inputs, ticket, members: Vec::new(), feeds: Vec::new() }
    }

    pub fn build(&mut self, number: usize) -> Result<Arc<Node>> {
        let (tree, given) = (self.tree, self.inputs);
        if let Some(input) = given.iter().find(|input| input.node == number) {
            self.members.push(None);
            self.feeds.push(input);
            return Ok(feed(tree, input));
        }
        let inputs = tree.inputs[number].iter().map(|&input| self.build(input)).collect::<Result<_>>()?;
        let mut node = Node { inputs, ..Node::clone(&tree.nodes[number]) };
        let is_placed =
            given.iter().any(|input| input.is_placed && !input.is_back && tree.inputs[number].contains(&input.node));
        match &mut node.kind {
            Kind::Scan(scan) => **scan = self.split_scan(number)?,
            Kind::Stateful(stateful) if is_placed => {
                stateful.spec = Arc::new(Placing(stateful.spec.clone()));
                node.schema = stateful.spec.schema();
            }
            _ => {}
        }
        self.members.push(Some(number));
        Ok(Arc::new(node))
    }

    fn split_scan(&self, number: usize) -> Result<ScanSpec> {
        let (Some((scan, files)), Part::Split { split, .. }) = (self.tree.files(number), &self.ticket.part) else {
            return Err(Error::internal("a task was given no split to scan"));
        };
        Ok(ScanSpec { source: files.only(split.clone(), self.ticket.is_last), ..scan.clone() })
    }

    /// A scan that only follows the event times of its split.
    pub fn surveying(&mut self, number: usize) -> Result<Arc<Node>> {
        let (mut scan, mut node) = (self.split_scan(number)?, Node::clone(&self.tree.nodes[number]));
        let time = scan.event_time.take().ok_or_else(|| Error::internal("a survey has no event time"))?;
        let mut expression = time.expression;
        // A row that is skipped for any column does not move the watermark, so then all must be read.
        if let BadRows::Skip { rejects } = &mut scan.policy.bad_rows {
            *rejects = None;
        } else {
            let mut used: Vec<_> = collect_columns(&expression).iter().map(Column::index).collect();
            used.sort_unstable();
            used.dedup();
            let moved = |column: &Column| Column::new(column.name(), used.partition_point(|&at| at < column.index()));
            let narrowed = expression.transform_up(|part| match part.downcast_ref::<Column>().map(moved) {
                Some(column) => Ok(Transformed::yes(Arc::new(column) as _)),
                None => Ok(Transformed::no(part)),
            });
            (expression, node.schema) = (narrowed?.data, Arc::new(Schema::empty()));
            (scan.read, scan.columns) = (used.iter().map(|&at| scan.read[at]).collect(), Vec::new());
        }
        scan.event_time = Some(EventTime { expression, delay: time.delay.or(Some(0)) });
        self.members.push(Some(number));
        Ok(Arc::new(Node { kind: Kind::Scan(Box::new(scan)), ..node }))
    }
}

fn placed(schema: &Schema) -> SchemaRef {
    let position = Arc::new(Field::new("_position", DataType::Int64, true));
    Arc::new(Schema::new(schema.fields().iter().cloned().chain([position]).collect::<Vec<_>>()))
}

pub fn with_positions(rows: &Delta, positions: Int64Array) -> Result<Delta> {
    let columns = rows.batch.columns().iter().cloned().chain([Arc::new(positions) as ArrayRef]);
    rows.with_columns(&placed(rows.batch.schema_ref()), columns.collect())
}

/// An operator that keeps order, over rows whose last column is their position. Each row that it makes gets the
/// position of the row that it follows from.
#[derive(Debug)]
struct Placing<T>(T);

impl OperatorSpec for Placing<Arc<dyn OperatorSpec>> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn schema(&self) -> SchemaRef {
        placed(&self.0.schema())
    }

    fn shard_keys(&self, input: usize) -> Vec<usize> {
        self.0.shard_keys(input)
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Placing(self.0.create(watermarks)?)))
    }
}

impl Operator for Placing<Box<dyn Operator>> {
    fn step(&mut self, input: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        let (positions, mut made) = (positions(&delta), Output::default());
        let rest = self.0.step(input, without_positions(delta.clone()), &mut made)?;
        output.dropped.merge(made.dropped);
        for (rows, sources) in made.deltas {
            let sources = sources.ok_or_else(|| Error::internal("an operator did not say where its rows belong"))?;
            let own = Int64Array::from_iter_values(sources.iter().map(|&row| positions[row as usize]));
            output.push_following(with_positions(&rows, own)?, sources);
        }
        Ok(rest.map(|rest| delta.slice(delta.len() - rest.len(), rest.len())))
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        self.0.advance(watermarks, output)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.0.save(saver)
    }

    fn restore(&mut self, table: &str, rows: Restored) -> Result<()> {
        self.0.restore(table, rows)
    }

    fn size(&self) -> Size {
        self.0.size()
    }
}
