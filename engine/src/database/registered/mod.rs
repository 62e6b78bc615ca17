//! The sources and sinks that a program has registered, adapted to the engine's own contracts.

pub mod contract;
mod sink;
mod source;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use self::contract::MakeSink;
use super::Engine;
use crate::connectors::{self, Options, Sink, SinkRequest, Source, SourcePolicy};
use crate::error::Result;

/// By their names in lower case.
#[derive(Clone, Default)]
pub struct Connectors {
    pub sources: BTreeMap<String, Arc<dyn contract::Source>>,
    pub sinks: BTreeMap<String, Arc<MakeSink>>,
}

impl fmt::Debug for Connectors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.sources.keys()).entries(self.sinks.keys()).finish()
    }
}

fn connector(options: &Options) -> String {
    options.written("connector").unwrap_or_default().to_lowercase()
}

impl Engine {
    /// A live database waits out any outage. One that is to end must not wait for ever.
    fn with_patience(&self, options: &Options) -> Options {
        if self.is_live() || !matches!(&*connector(options), "kafka" | "postgres") || options.has("outage_timeout") {
            return options.clone();
        }
        options.clone().with("outage_timeout", "30s", tailrace_sql::Span::empty())
    }

    pub(super) fn source(
        &self,
        options: &Options,
        columns: Option<SchemaRef>,
    ) -> Result<(Arc<dyn Source>, SourcePolicy)> {
        let name = connector(options);
        let Some(rows) = self.options.extensions.connectors.sources.get(&name) else {
            return connectors::source(
                &self.with_patience(options),
                columns,
                options.resolver(),
                &self.environment.pool,
            );
        };
        options.allow("a registered source", &["connector", "idle_timeout", "max_jump", "on_error", "rejects"])?;
        Ok((Arc::new(source::Registered::new(name, rows.clone(), columns)?), connectors::policy(options)?))
    }

    pub(super) fn sink(&self, options: &Options, request: SinkRequest) -> Result<Box<dyn Sink>> {
        let Some(make) = self.options.extensions.connectors.sinks.get(&connector(options)) else {
            return connectors::sink(&self.with_patience(options), request);
        };
        options.allow("a registered sink", &["connector"])?;
        Ok(Box::new(sink::Registered::new(make(request.schema)?)))
    }
}
