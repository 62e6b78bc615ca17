//! Says where a query runs: in which stages, or why not on the cluster.

use datafusion::common::human_readable_size;

use super::packets::Report;
use super::stages::{Cut, Route, Top};
use super::survey::Survey;
use super::tree::Tree;
use crate::plan::{Goal, Kind};
use crate::runtime::{reads_clock, title};

/// Why a query must run in the client, if it must.
pub fn obstacle(tree: &Tree, goal: Goal) -> Option<String> {
    let nodes = || 0..tree.nodes.len();
    let of_node = |node: usize| match &tree.nodes[node].kind {
        Kind::Scan(scan) if !scan.is_table && tree.files(node).is_none() => {
            Some(format!("only files that are read from their start can be divided, and {} is not that", scan.name))
        }
        Kind::Feed(feed) if goal != Goal::OneShot && !feed.looked_up => {
            Some(format!("it follows {}, which the database holds", feed.name))
        }
        _ => reads_clock(&tree.nodes[node]).then(|| "its rows age with the clock".to_string()),
    };
    let reads_files = nodes().any(|node| tree.files(node).is_some());
    nodes().find_map(of_node).or_else(|| (!reads_files).then(|| "it reads no files".into()))
}

/// A line for each stage. With `reports`, also what its tasks have sent.
pub fn describe(tree: &Tree, survey: &Survey, cut: &Cut, reports: &[Report]) -> Vec<String> {
    let mut lines = vec!["On the cluster:".to_string()];
    lines.extend(survey.first_pass().map(|pass| {
        format!("  First pass, in {} tasks: finds the greatest event time of each split", pass.tickets.len())
    }));
    for cut in cut.all() {
        let tasks = if cut.tickets.len() == 1 { "one task".into() } else { format!("{} tasks", cut.tickets.len()) };
        let mut line =
            format!("  Stage {}, in {tasks}: {}; {}", cut.stage.number, work(tree, cut), destination(tree, cut));
        if !reports.is_empty() {
            let own = || reports.iter().filter(|report| report.stage == cut.stage.number);
            let (rows, bytes) = (own().map(|own| own.rows).sum::<u64>(), own().map(|own| own.bytes).sum::<u64>());
            let each = bytes as f64 / rows.max(1) as f64;
            line += &format!(" [rows out {rows}, sent {}, {each:.2} bytes a row]", human_readable_size(bytes as usize));
        }
        lines.push(line);
    }
    lines
}

fn work(tree: &Tree, cut: &Cut) -> String {
    let Top::Node(top) = cut.stage.top else { return "the batch operators, which need all rows".into() };
    let mut steps: Vec<_> =
        cut.shipped.iter().map(|&leaf| format!("{}, sent by the client", title(&tree.nodes[leaf]))).collect();
    if cut.stage.inputs.iter().any(|input| input.is_back) {
        steps.push("puts the rows back in order".into());
    }
    let is_earlier = |node: &usize| cut.stage.inputs.iter().any(|input| tree.beneath(input.node).contains(node));
    for node in tree.beneath(top).filter(|node| !is_earlier(node)).map(|node| &tree.nodes[node]) {
        let name = || title(node).split(':').next().unwrap_or_default().to_string();
        match &node.kind {
            Kind::Scan(scan) => steps.push(format!("Scan of {}", scan.name)),
            Kind::Stateful(stateful) if stateful.spec.shard_keys(0).is_empty() && cut.tickets.len() == 1 => {
                steps.push(format!("{}, which has no key to be divided by", name()));
            }
            Kind::Stateful(_) | Kind::Union => steps.push(name()),
            _ => {}
        }
    }
    steps.join(", then ")
}

fn destination(tree: &Tree, cut: &Cut) -> String {
    let name = |&column: &usize| tree.nodes[cut.stage.top.node()].schema.field(column).name().as_str();
    match &cut.stage.route {
        _ if cut.stage.targets == 0 => "gives the result".into(),
        Route::Keys { columns, .. } => {
            format!("shuffles by {}", columns.iter().map(name).collect::<Vec<_>>().join(", "))
        }
        Route::Times { column, .. } if cut.stage.targets > 1 => format!("shuffles by ranges of {}", name(column)),
        Route::Back => "shuffles by position".into(),
        Route::All => "sends its rows to every task of the lookup".into(),
        Route::Whole | Route::Times { .. } => "passes its rows on".into(),
    }
}
