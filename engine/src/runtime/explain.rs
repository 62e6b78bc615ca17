//! Describes a plan for `EXPLAIN`, as indented text or for Graphviz.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::human_readable_size;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, displayable};

use super::NodeStats;
use super::exec::IncrementalExec;
use crate::plan::{Kind, Lowered, Node, Planned, Root};
use crate::time::{describe, instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Text,
    Graphviz,
}

/// Describes a plan, a line for each operator.
pub fn explain(planned: &Planned, style: Style) -> String {
    let outline = match &planned.root {
        Root::Incremental(root) => Outline::of_nodes(root, &[]),
        Root::Batch(plan) => Outline::of_logical(plan),
    };
    outline.render(&planned.timing, style)
}

/// An operator in words, over its inputs.
pub struct Outline {
    title: String,
    notes: Vec<String>,
    inputs: Vec<Outline>,
}

pub fn title(node: &Node) -> String {
    let columns = || node.schema.fields().iter().map(|field| field.name().as_str()).collect::<Vec<_>>().join(", ");
    match &node.kind {
        Kind::Scan(scan) => {
            let delay = scan.event_time.as_ref().and_then(|time| time.delay);
            let delay = delay.map_or(String::new(), |delay| format!(", watermark delay {}", describe(delay)));
            format!("Scan: {} ({}){delay}", scan.name, columns())
        }
        Kind::Feed(feed) => format!("Read: {} ({})", feed.name, columns()),
        Kind::Values(batches) => {
            format!("Values: rows={}", batches.iter().map(|batch| batch.num_rows()).sum::<usize>())
        }
        Kind::Transform(transform) => transform.describe(),
        Kind::Union => "Union".into(),
        Kind::Stateful(stateful) => {
            let words = stateful.spec.name().split('_').filter(|word| !word.is_empty());
            let name: String = words.map(|word| word[..1].to_uppercase() + &word[1..]).collect();
            if stateful.detail.is_empty() { name } else { format!("{name}: {}", stateful.detail) }
        }
    }
}

fn milliseconds(duration: Duration) -> String {
    format!("{:.2} ms", duration.as_secs_f64() * 1000.0)
}

fn figures(stats: &NodeStats) -> String {
    let mut text = format!("rows in {}, rows out {}, time {}", stats.rows_in, stats.rows_out, milliseconds(stats.busy));
    if stats.id.is_some() {
        text += &format!(", state at most {}", human_readable_size(stats.peak_bytes));
    }
    if let Some(watermark) = stats.watermark {
        text += &format!(", watermark {}", instant(watermark));
    }
    if stats.id.is_some() || stats.dropped.late > 0 {
        text += &format!(", late rows {}", stats.dropped.late);
    }
    text
}

impl Outline {
    /// `stats` are those of a run, or none.
    pub fn of_nodes(root: &Arc<Node>, stats: &[NodeStats]) -> Self {
        Self::of_node(root, stats, &mut HashSet::new())
    }

    fn of_node(node: &Arc<Node>, stats: &[NodeStats], seen: &mut HashSet<usize>) -> Self {
        let address = Arc::as_ptr(node).addr();
        if !seen.insert(address) {
            return Self { title: title(node), notes: vec!["shared with its first use".into()], inputs: Vec::new() };
        }
        let mut notes = Vec::new();
        if let Kind::Stateful(stateful) = &node.kind {
            let bound = stateful.bounded_by.as_ref().map_or("unbounded".into(), |what| format!("bounded by {what}"));
            notes.push(format!("state {}: {bound}", stateful.id));
        }
        notes.extend(stats.iter().find(|stats| stats.address == address).map(figures));
        let inputs = node.inputs.iter().map(|input| Self::of_node(input, stats, seen)).collect();
        Self { title: title(node), notes, inputs }
    }

    fn of_logical(plan: &LogicalPlan) -> Self {
        if let LogicalPlan::Extension(extension) = plan
            && let Some(lowered) = extension.node.as_any().downcast_ref::<Lowered>()
        {
            return Self::of_nodes(&lowered.node, &[]);
        }
        let mut inputs: Vec<_> = plan.inputs().into_iter().map(Self::of_logical).collect();
        // The visitor never fails.
        let _ = plan.apply_subqueries(|subquery| {
            inputs.push(Self::of_logical(subquery));
            Ok(TreeNodeRecursion::Continue)
        });
        Self { title: format!("Batch {}", plan.display()), notes: Vec::new(), inputs }
    }

    /// A plan that has been run.
    pub fn of_physical(plan: &dyn ExecutionPlan, stats: &[NodeStats]) -> Self {
        if let Some(incremental) = plan.downcast_ref::<IncrementalExec>() {
            return Self::of_nodes(&incremental.node, stats);
        }
        let figures = plan.metrics().and_then(|metrics| {
            let busy = Duration::from_nanos(metrics.elapsed_compute().unwrap_or(0) as u64);
            Some(format!("rows out {}, time {}", metrics.output_rows()?, milliseconds(busy)))
        });
        Self {
            title: format!("Batch {}", displayable(plan).one_line().to_string().trim_end()),
            notes: figures.into_iter().collect(),
            inputs: plan.children().into_iter().map(|child| Self::of_physical(&**child, stats)).collect(),
        }
    }

    /// `timing` is what makes the answer depend on timing.
    pub fn render(&self, timing: &[String], style: Style) -> String {
        let timing = (!timing.is_empty()).then(|| format!("Depends on timing: {}", timing.join("; ")));
        let mut lines = Vec::new();
        match style {
            Style::Text => {
                self.write_text(0, &mut lines);
                lines.extend(timing);
            }
            Style::Graphviz => {
                lines.extend(["digraph plan {".into(), "  rankdir=BT;".into(), "  node [shape=box];".into()]);
                lines.extend(timing.map(|timing| format!("  label={};", quoted(&timing))));
                self.write_graph(&mut 0, &mut lines);
                lines.push("}".into());
            }
        }
        lines.join("\n")
    }

    fn write_text(&self, depth: usize, lines: &mut Vec<String>) {
        let notes: String = self.notes.iter().map(|note| format!(" [{note}]")).collect();
        lines.push(format!("{}{}{notes}", "  ".repeat(depth), self.title));
        self.inputs.iter().for_each(|input| input.write_text(depth + 1, lines));
    }

    fn write_graph(&self, count: &mut usize, lines: &mut Vec<String>) {
        let (own, label) = (*count, [std::slice::from_ref(&self.title), &self.notes].concat().join("\n"));
        lines.push(format!("  n{own} [label={}];", quoted(&label)));
        for input in &self.inputs {
            *count += 1;
            lines.push(format!("  n{count} -> n{own};"));
            input.write_graph(count, lines);
        }
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
