//! Runs a query once, over what is there now.
#![allow(unused_variables)]

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::SessionState;

use super::{Control, Environment, Reading};
use crate::delta::Delta;
use crate::error::Result;
use crate::plan::Planned;

/// The present rows of a relation, with all of its columns. Each call gives them again from the start.
pub type Contents = Arc<dyn Fn() -> Box<dyn Iterator<Item = Result<Delta>> + Send> + Send + Sync>;

/// What a one-shot query runs with.
#[derive(Clone)]
pub struct OneShot {
    pub environment: Environment,
    pub reading: Reading,
    /// By the feed's name.
    pub feeds: HashMap<String, Contents>,
    pub control: Arc<Control>,
}

impl OneShot {
    /// Runs `planned` on this thread, which must not be one of an async runtime, and gives `emit` its rows.
    pub fn run(
        &self,
        planned: &Planned,
        session: &SessionState,
        emit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        todo!()
    }

    /// Runs `planned`, drops its rows, and describes it with what each operator did.
    pub fn analyze(&self, planned: &Planned, session: &SessionState, style: Style) -> Result<String> {
        todo!()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Text,
    Graphviz,
}

/// Describes a plan, a line for each operator.
pub fn explain(planned: &Planned, style: Style) -> String {
    todo!()
}
