//! Numbers the nodes of a plan, alike in every process that plans it.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::logical_expr::{Extension, LogicalPlan};

use crate::connectors::{Files, Start};
use crate::error::Result;
use crate::plan::{Kind, Lowered, Node, Planned, Root, ScanSpec};

#[derive(Debug, Default)]
pub struct Tree {
    /// Each comes after its inputs. One that two others read is here twice.
    pub nodes: Vec<Arc<Node>>,
    pub inputs: Vec<Vec<usize>>,
    /// The root, or the nodes that batch operators read.
    pub roots: Vec<usize>,
}

fn lowered(plan: &LogicalPlan) -> Option<&Lowered> {
    if let LogicalPlan::Extension(extension) = plan { extension.node.as_any().downcast_ref() } else { None }
}

impl Tree {
    pub fn of(planned: &Planned) -> Self {
        let mut tree = Self::default();
        let mut add_root = |root: &Arc<Node>| {
            let root = tree.add(root);
            tree.roots.push(root);
        };
        match &planned.root {
            Root::Incremental(root) => add_root(root),
            // The visitor never fails.
            Root::Batch(plan) => drop(plan.apply_with_subqueries(|plan| {
                lowered(plan).into_iter().for_each(|leaf| add_root(&leaf.node));
                Ok(TreeNodeRecursion::Continue)
            })),
        }
        tree
    }

    fn add(&mut self, node: &Arc<Node>) -> usize {
        let inputs = node.inputs.iter().map(|input| self.add(input)).collect();
        self.nodes.push(node.clone());
        self.inputs.push(inputs);
        self.nodes.len() - 1
    }

    /// `top` and all nodes beneath it.
    pub fn beneath(&self, top: usize) -> std::ops::RangeInclusive<usize> {
        self.inputs[top].first().map_or(top, |&first| *self.beneath(first).start())..=top
    }

    pub fn scan(&self, node: usize) -> Option<&ScanSpec> {
        if let Kind::Scan(scan) = &self.nodes[node].kind { Some(scan) } else { None }
    }

    /// The files that a node scans, if executors can do that.
    pub fn files(&self, node: usize) -> Option<(&ScanSpec, &Files)> {
        let scan = self.scan(node).filter(|scan| scan.policy.start != Start::Latest)?;
        Some((scan, scan.source.as_files()?))
    }

    pub fn operator(&self, node: usize) -> Option<&'static str> {
        if let Kind::Stateful(stateful) = &self.nodes[node].kind { Some(stateful.spec.name()) } else { None }
    }

    /// Differs between processes that have not planned alike.
    pub fn fingerprint(&self) -> u64 {
        let describe = |node: &Arc<Node>| {
            let types: Vec<_> = node.schema.fields().iter().map(|field| field.data_type().to_string()).collect();
            (node.meaning, node.inputs.len(), types)
        };
        twox_hash::XxHash3_64::oneshot(format!("{:?}", self.nodes.iter().map(describe).collect::<Vec<_>>()).as_bytes())
    }

    /// `planned`, with `replacement(number)` in the place of each root.
    pub fn with_roots(&self, planned: &Planned, replacement: impl Fn(usize) -> Arc<Node>) -> Result<Planned> {
        let replaced = |node: &Arc<Node>| {
            let root = self.roots.iter().find(|&&root| Arc::ptr_eq(&self.nodes[root], node));
            root.map_or_else(|| node.clone(), |&root| replacement(root))
        };
        let replace_leaf = |plan: LogicalPlan| {
            let Some(leaf) = lowered(&plan) else { return Ok(Transformed::no(plan)) };
            let node = Arc::new(Lowered { node: replaced(&leaf.node), schema: leaf.schema.clone() });
            Ok(Transformed::yes(LogicalPlan::Extension(Extension { node })))
        };
        let root = match &planned.root {
            Root::Incremental(root) => Root::Incremental(replaced(root)),
            Root::Batch(plan) => Root::Batch(plan.clone().transform_up_with_subqueries(replace_leaf)?.data),
        };
        Ok(Planned { root, ..planned.clone() })
    }
}
