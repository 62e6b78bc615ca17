//! Adds a stateful operator to the plan, and names its state.
//!
//! What an operator means is hashed from the lineage of the rows and columns that it reads, not from the nodes
//! beneath it. So its state survives edits to other parts of the query.

use std::fmt::Display;
use std::sync::Arc;

use datafusion::common::Column;

use super::Lowering;
use super::relation::{Rel, hash, named};
use crate::error::{Error, Result};
use crate::operators::OperatorSpec;
use crate::plan::{Bound, Clock, Kind, Node, Stateful};

/// A stateful operator that is about to join the plan.
pub struct Planning {
    pub spec: Arc<dyn OperatorSpec>,
    pub inputs: Vec<Rel>,
    pub watermarks: Vec<Bound>,
    pub bounds: Vec<Bound>,
    /// All that its state means, besides the rows of its inputs.
    pub meaning: String,
    pub alias: Option<String>,
    pub detail: String,
    pub bounded_by: Option<String>,
    pub changes: Option<Error>,
}

impl Planning {
    /// An operator that keeps all columns of its inputs, with the bounds of the first and no watermarks.
    pub fn new(spec: impl OperatorSpec + 'static, inputs: Vec<Rel>, meaning: impl Display, detail: String) -> Self {
        let columns: Vec<_> = inputs.iter().map(|input| &input.lineage).collect();
        Self {
            spec: Arc::new(spec),
            watermarks: Vec::new(),
            bounds: inputs[0].same_bounds(0),
            meaning: format!("{meaning} {columns:?}"),
            alias: None,
            detail,
            bounded_by: None,
            changes: None,
            inputs,
        }
    }

    /// Its keys are freed when `closing` passes, or else when the input ends.
    pub fn closing(self, closing: Option<&Clock>) -> Self {
        let bound = Bound::Input { input: 0, index: closing.map_or(0, |clock| clock.bound) };
        Self { watermarks: vec![bound], bounded_by: closing.and_then(by_watermark).or(self.bounded_by), ..self }
    }
}

pub fn by_watermark(clock: &Clock) -> Option<String> {
    clock.ticking.then(|| "the watermark".to_string())
}

impl Lowering<'_> {
    /// Adds a stateful operator, whose output's columns get `names`.
    pub(super) fn add(&mut self, operator: Planning, names: impl IntoIterator<Item = Option<Column>>) -> Result<Rel> {
        let Planning { spec, inputs, watermarks, bounds, meaning, alias, detail, bounded_by, changes } = operator;
        // An operator says here what it cannot do.
        spec.create(&vec![crate::time::START; watermarks.len()])?;
        let rows: Vec<_> = inputs.iter().map(|input| (input.rows, input.changing())).collect();
        let meaning = hash(format_args!("{} {meaning} {rows:?} {}", spec.name(), changes.is_some()));
        let safe = |alias: String| alias.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let stem = alias.map_or_else(|| format!("{}_{:06x}", spec.name(), meaning >> 40), safe);
        let mut candidates = (1..).map(|n| if n == 1 { stem.clone() } else { format!("{stem}_{n}") });
        let id = candidates.find(|id| self.ids.insert(id.clone())).unwrap_or_default();
        let (schema, bound_count) = (spec.schema(), bounds.len());
        let node = Node {
            kind: Kind::Stateful(Stateful { spec, id, watermarks, detail, bounded_by }),
            inputs: inputs.into_iter().map(|input| input.node).collect(),
            schema: schema.clone(),
            changing: changes.is_some(),
            bounds,
            meaning,
        };
        Ok(Rel {
            node: Arc::new(node),
            schema: named(&schema, names)?,
            rows: meaning,
            lineage: (0..schema.fields().len()).map(|index| hash(format_args!("{meaning} {index}"))).collect(),
            bounds: bound_count,
            changes,
        })
    }
}
