//! Logs the changes that pass from one operator to the next, for debugging a view.

use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::explain::title;
use super::graph::Vertex;
use super::rows_in;
use crate::delta::Delta;
use crate::error::Result;

const SHOWN_ROWS: usize = 30;

/// Says where the rows of vertex number `index` come from and go to.
pub fn heading(vertices: &[Vertex], index: usize, prefix: &str) -> String {
    let reader = |&(reader, _): &(usize, usize)| format!("[{}]", title(&vertices[reader].node));
    let readers: Vec<String> = vertices[index].outlet.readers.iter().map(reader).collect();
    let readers = if readers.is_empty() { "the result".into() } else { readers.join(" and ") };
    format!("{prefix}from [{}] to {readers}", title(&vertices[index].node))
}

/// The first rows, each after its weight.
pub fn describe(heading: &str, deltas: &[Delta]) -> Result<String> {
    let (options, mut lines) = (FormatOptions::new().with_null("NULL"), vec![heading.to_string()]);
    for delta in deltas {
        let columns = delta.batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        for row in 0..delta.len().min(SHOWN_ROWS + 1 - lines.len()) {
            let values: Vec<String> = columns.iter().map(|column| column.value(row).to_string()).collect();
            lines.push(format!("  {:+} ({})", delta.weight(row), values.join(", ")));
        }
    }
    let unshown = rows_in(deltas).saturating_sub(SHOWN_ROWS);
    lines.extend((unshown > 0).then(|| format!("  and {unshown} more")));
    Ok(lines.join("\n"))
}
