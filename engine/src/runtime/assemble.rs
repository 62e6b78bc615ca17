//! Makes the vertices of a plan, new or from where a snapshot left them, and records them for the next snapshot.

use std::sync::Arc;

use super::disk::Disk;
use super::graph::{Outlet, Tally, Vertex, Work, bound_count, flatten, identity};
use super::saved::{Instant, SavedNode};
use super::scan::Scan;
use super::shards::Shards;
use super::{Environment, Reading};
use crate::error::Result;
use crate::plan::{Bound, FeedSpec, Kind, Node};
use crate::time::{START, Time};

/// The id and the meaning of each stateful operator in a plan.
pub fn operators_of(root: &Arc<Node>) -> Vec<(String, u64)> {
    let operator = |(node, _): (Arc<Node>, _)| match &node.kind {
        Kind::Stateful(stateful) => Some((stateful.id.clone(), node.meaning)),
        _ => None,
    };
    flatten(root).into_iter().filter_map(operator).collect()
}

/// The feeds of a plan, in the order of [`Dataflow::feeds`](super::Dataflow::feeds).
pub fn feeds_of(root: &Arc<Node>) -> Vec<FeedSpec> {
    let feed = |(node, _): (Arc<Node>, _)| if let Kind::Feed(feed) = &node.kind { Some(feed.clone()) } else { None };
    flatten(root).into_iter().filter_map(feed).collect()
}

pub fn reads_clock(node: &Node) -> bool {
    fn is_timed(bound: &Bound) -> bool {
        match bound {
            Bound::Now => true,
            Bound::Input { .. } | Bound::Held => false,
            Bound::Shifted(bound, _) | Bound::Mapped(bound, _) => is_timed(bound),
            Bound::Least(bounds) => bounds.iter().any(is_timed),
        }
    }
    matches!(&node.kind, Kind::Stateful(stateful) if stateful.watermarks.iter().any(is_timed))
}

/// Pairs each node with the saved one of the same meaning. Failing that, a scan goes on where one of its stream was.
fn counterparts<'a>(nodes: &[(Arc<Node>, Vec<usize>)], saved: &'a [SavedNode]) -> Vec<Option<&'a SavedNode>> {
    let is_named = |saved: &SavedNode, node: &Node| (saved.kind.as_str(), saved.name.as_str()) == identity(node);
    let mut unused: Vec<&SavedNode> = saved.iter().collect();
    let mut take = |fits: &dyn Fn(&SavedNode) -> bool| unused.iter().position(|s| fits(s)).map(|at| unused.remove(at));
    let mut found: Vec<_> =
        nodes.iter().map(|(node, _)| take(&|saved| is_named(saved, node) && saved.meaning == node.meaning)).collect();
    for ((node, _), found) in nodes.iter().zip(&mut found) {
        if found.is_none() && matches!(node.kind, Kind::Scan(_)) {
            *found = take(&|saved| is_named(saved, node)).or_else(|| saved.iter().find(|saved| is_named(saved, node)));
        }
    }
    found
}

fn resumed(saved: Option<&Vec<Instant>>, count: usize) -> Vec<Time> {
    let saved = saved.filter(|saved| saved.len() == count);
    saved.map_or_else(|| vec![START; count], |saved| saved.iter().map(|time| time.0).collect())
}

pub fn assemble(
    root: &Arc<Node>,
    environment: &Environment,
    reading: &Reading,
    saved: &[SavedNode],
) -> Result<Vec<Vertex>> {
    let (nodes, disk) = (flatten(root), environment.memory_limit().map(|_| Disk::default()));
    let mut vertices = Vec::<Vertex>::new();
    for (saved, (node, inputs)) in counterparts(&nodes, saved).into_iter().zip(nodes) {
        let dropped = saved.map(|saved| saved.dropped).unwrap_or_default();
        let work = match &node.kind {
            Kind::Scan(spec) => {
                let saved = saved.and_then(|saved| saved.scan.as_ref());
                Work::Scan(Box::new(Scan::open(spec, node.schema.clone(), environment, reading, saved)?))
            }
            Kind::Feed(_) | Kind::Values(_) => Work::Given,
            Kind::Transform(transform) => Work::Transforms([transform.clone()].into()),
            Kind::Union => Work::Union,
            Kind::Stateful(stateful) => {
                let watermarks = resumed(saved.and_then(|saved| saved.watermarks.as_ref()), stateful.watermarks.len());
                let mut shards = Shards::new(stateful, watermarks, environment, disk.as_ref())?;
                shards.dropped = dropped;
                Work::Stateful(Box::new(shards))
            }
        };
        let index = vertices.len();
        inputs.iter().enumerate().for_each(|(input, &from)| vertices[from].outlet.readers.push((index, input)));
        vertices.push(Vertex {
            bounds: resumed(saved.map(|saved| &saved.bounds), bound_count(&node)),
            rows_in: saved.map_or(0, |saved| saved.rows_in),
            outlet: Outlet { rows: saved.map_or(0, |saved| saved.rows_out), ..Outlet::default() },
            tally: Tally { dropped, ..Tally::default() },
            node,
            inputs,
            work,
        });
    }
    chain_transforms(&mut vertices);
    Ok(vertices)
}

/// Lets a batch pass through a run of transforms in one task, while it is in the cache.
fn chain_transforms(vertices: &mut [Vertex]) {
    for index in (1..vertices.len()).rev() {
        let (first, next) = (&vertices[index - 1], &vertices[index]);
        if let (Work::Transforms(own), Work::Transforms(rest)) = (&first.work, &next.work)
            && first.outlet.readers == [(index, 0)]
        {
            vertices[index - 1].work = Work::Transforms(own.iter().chain(rest.iter()).cloned().collect());
        }
    }
}

pub fn record(vertex: &Vertex) -> Result<SavedNode> {
    let (kind, name) = identity(&vertex.node);
    let instants = |times: &[Time]| times.iter().copied().map(Instant).collect();
    Ok(SavedNode {
        kind: kind.to_string(),
        name: name.to_string(),
        meaning: vertex.node.meaning,
        rows_in: vertex.rows_in,
        rows_out: vertex.outlet.rows,
        dropped: vertex.dropped(),
        bounds: instants(&vertex.bounds),
        watermarks: if let Work::Stateful(shards) = &vertex.work { Some(instants(&shards.watermarks)) } else { None },
        scan: vertex.scan().map(Scan::save).transpose()?,
    })
}
