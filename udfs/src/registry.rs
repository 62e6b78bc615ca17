//! The operators that `CALL` can name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::TimeUnit;
use datafusion::common::{Result, plan_datafusion_err, plan_err};

use crate::host::{Argument, BoundCall};
use crate::{CallOperator, CallSignature, builtins};

/// Operators by name. The default one holds the built-ins.
#[derive(Clone)]
pub struct Registry {
    operators: BTreeMap<String, Arc<Entry>>,
}

impl Default for Registry {
    fn default() -> Self {
        let entry = |operator: Arc<dyn CallOperator>| {
            let signature = operator.signature();
            (signature.name.clone(), Arc::new((signature, operator)))
        };
        Self { operators: builtins::all().into_iter().map(entry).collect() }
    }
}

type Entry = (CallSignature, Arc<dyn CallOperator>);

impl Registry {
    /// Adds an operator; wrap a [`RowOperator`](crate::RowOperator) in [`PerRow`](crate::PerRow). Fails if the name is
    /// taken, since saved state belongs to the operator of that name.
    pub fn register(&mut self, operator: Arc<dyn CallOperator>) -> Result<()> {
        let signature = operator.signature();
        let name = signature.name.to_lowercase();
        if self.operators.contains_key(&name) {
            return plan_err!("an operator named `{name}` is already registered");
        }
        self.operators.insert(name, Arc::new((signature, operator)));
        Ok(())
    }

    /// Every operator's signature, by name.
    pub fn signatures(&self) -> impl Iterator<Item = &CallSignature> {
        self.operators.values().map(|entry| &entry.0)
    }

    /// One operator's signature. An unknown name is an error that suggests the nearest.
    pub fn signature(&self, name: &str) -> Result<&CallSignature> {
        Ok(&self.find(name)?.0)
    }

    /// Checks a call and says how it runs. `time_unit` is that of the input's event time, if it has one.
    #[doc(hidden)]
    pub fn bind(&self, name: &str, arguments: &[Argument<'_>], time_unit: Option<TimeUnit>) -> Result<BoundCall> {
        let (signature, operator) = self.find(name)?;
        BoundCall::new(signature, operator, arguments, time_unit)
    }

    fn find(&self, name: &str) -> Result<&Entry> {
        self.operators.get(&name.to_lowercase()).map(Arc::as_ref).ok_or_else(|| {
            let hint = suggestion(name, self.operators.keys().map(String::as_str));
            let hint = if hint.is_empty() { "; SHOW OPERATORS lists them" } else { &hint };
            plan_datafusion_err!("unknown operator `{name}`{hint}")
        })
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.operators.keys()).finish()
    }
}

/// "; did you mean ...?" with the nearest of `known`, or nothing if none is near.
pub(crate) fn suggestion<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let name = name.to_lowercase();
    let scored = known.map(|candidate| (strsim::jaro_winkler(&name, candidate), candidate));
    let nearest = scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or_else(String::new, |(_, candidate)| format!("; did you mean `{candidate}`?"))
}
