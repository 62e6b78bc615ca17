//! One call of an operator, with its arguments checked.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::can_cast_types;
use arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::{Result, ScalarValue, exec_err, plan_err};
use datafusion::physical_expr::PhysicalExpr;

use super::{Instance, catching};
use crate::signature::literal;
use crate::{Arguments, Binding, CallOperator, CallSignature, ParameterKind};

/// An argument as it is written in a call.
pub struct Argument<'a> {
    pub(crate) name: Option<String>,
    pub(crate) value: ArgumentValue<'a>,
}

impl<'a> Argument<'a> {
    /// An argument by name or, with `None`, by position.
    pub fn new(name: Option<&str>, value: ArgumentValue<'a>) -> Self {
        Self { name: name.map(String::from), value }
    }
}

/// Plans a lambda's body for a given type of its parameter.
pub type PlanLambda<'a> = Box<dyn Fn(&DataType) -> Result<Arc<dyn PhysicalExpr>> + 'a>;

/// What the planner knows of an argument.
#[non_exhaustive]
pub enum ArgumentValue<'a> {
    /// An expression of this type that may differ from row to row.
    Column(DataType),
    /// An expression with this value for every row.
    Constant(ScalarValue),
    /// `parameter -> body`.
    Lambda {
        /// The types of the row's columns that the body uses.
        columns: Vec<DataType>,
        /// Plans the body over those columns followed by the parameter. It may be called several times, while the
        /// operator widens the parameter's type.
        plan: PlanLambda<'a>,
    },
}

/// A column that the host must put in [`Rows::arguments`](crate::Rows::arguments).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Input {
    /// The position of its argument, as written.
    pub argument: usize,
    /// For a lambda, which of the columns that it uses.
    pub lambda_column: Option<usize>,
    /// The type to cast it to.
    pub data_type: DataType,
}

/// A checked call: what it needs and gives, and a maker of [`Instance`]s.
#[derive(Clone)]
pub struct BoundCall {
    signature: CallSignature,
    operator: Arc<dyn CallOperator>,
    binding: Binding,
    inputs: Vec<Input>,
    columns: Vec<Field>,
    constants: String,
}

impl BoundCall {
    pub(crate) fn new(
        signature: &CallSignature,
        operator: &Arc<dyn CallOperator>,
        given: &[Argument<'_>],
        time_unit: Option<TimeUnit>,
    ) -> Result<Self> {
        let name = &signature.name;
        let arguments = Arguments::new(signature, given, time_unit)?;
        let binding = catching(name, || operator.bind(&arguments))?;
        if binding.event_time {
            arguments.time_unit()?;
        }
        let (named, typed) = (signature.columns.len(), binding.column_types.len());
        if named != typed {
            return plan_err!("the operator {name} names {named} columns but gives types for {typed}");
        }
        let columns = signature.columns.iter().zip(&binding.column_types);
        let columns = columns.map(|(name, data_type)| Field::new(name, data_type.clone(), true)).collect();
        let constants = signature.parameters.iter().filter(|parameter| parameter.kind == ParameterKind::Constant);
        let constants = constants.map(|p| Ok(format!("{} => {}", p.name, literal(arguments.constant(&p.name)?))));
        Ok(Self {
            signature: signature.clone(),
            operator: operator.clone(),
            inputs: inputs(&arguments, given, &binding)?,
            constants: constants.collect::<Result<Vec<_>>>()?.join(", "),
            binding,
            columns,
        })
    }

    /// The operator's signature.
    pub fn signature(&self) -> &CallSignature {
        &self.signature
    }

    /// The columns that it must be given, in order.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The columns that it gives. All are nullable.
    pub fn columns(&self) -> &[Field] {
        &self.columns
    }

    /// The columns that its state is saved as.
    pub fn state_fields(&self) -> &[Field] {
        &self.binding.state
    }

    /// Whether its columns take the place of the row's, rather than follow them.
    pub fn replaces_row(&self) -> bool {
        self.binding.replaces_row
    }

    /// Whether every row gives exactly one row, at once.
    pub fn is_one_for_one(&self) -> bool {
        !self.binding.emits
    }

    /// Whether it reads the event time.
    pub fn needs_event_time(&self) -> bool {
        self.binding.event_time
    }

    /// Whether its rows must come in event-time order, even if the call has no `ORDER BY`.
    pub fn needs_order(&self) -> bool {
        self.binding.ordered
    }

    /// Whether it sets timers, and so holds rows back.
    pub fn holds_rows(&self) -> bool {
        self.binding.timers
    }

    /// If all that it does is keep the rows whose key then has none for so long, that time. A host may do so itself.
    pub fn silence(&self) -> Option<i64> {
        self.binding.silence
    }

    /// Makes an empty state that computes the [`columns`](Self::columns) at the positions `needed`, in that order.
    pub fn instance(&self, needed: &[usize]) -> Result<Instance> {
        Instance::new(&self.signature.name, &self.binding, needed)
    }

    /// Brings state columns that were saved under `version` up to [`state_fields`](Self::state_fields).
    pub fn migrate(&self, version: u32, state: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let CallSignature { name, state_version, .. } = &self.signature;
        if version > *state_version {
            return exec_err!(
                "the state of the operator {name} has version {version}, but this program knows only version \
                 {state_version}; run the newer program, or start afresh with RESET JOB"
            );
        }
        if version == *state_version {
            return Ok(state.columns().to_vec());
        }
        super::instance::guarded(name, || self.operator.migrate(version, state))
    }
}

/// The name and the constant arguments, defaults included: with the inputs, all that the call's meaning depends on.
impl fmt::Debug for BoundCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.signature.name, self.constants)
    }
}

fn inputs(arguments: &Arguments<'_>, given: &[Argument<'_>], binding: &Binding) -> Result<Vec<Input>> {
    let signature = arguments.signature();
    let passed = || signature.parameters.iter().zip(&arguments.positions).filter_map(|(p, at)| Some((p, (*at)?)));
    let per_row: Vec<_> = passed().filter(|(parameter, _)| parameter.kind == ParameterKind::PerRow).collect();
    if binding.argument_types.as_ref().is_some_and(|types| types.len() != per_row.len()) {
        return plan_err!("the operator {signature} must give one type for each of its per-row parameters");
    }
    let mut inputs = vec![];
    for (index, (parameter, argument)) in per_row.into_iter().enumerate() {
        let actual = arguments.data_type(&parameter.name)?;
        let data_type = binding.argument_types.as_ref().map_or(&actual, |types| &types[index]).clone();
        if !can_cast_types(&actual, &data_type) {
            return Err(arguments.must_be(&parameter.name, format_args!("{data_type}, not {actual}")));
        }
        inputs.push(Input { argument, lambda_column: None, data_type });
    }
    for (_, argument) in passed() {
        if let ArgumentValue::Lambda { columns, .. } = &given[argument].value {
            let columns = columns.iter().cloned().enumerate();
            inputs.extend(columns.map(|(index, data_type)| Input { argument, lambda_column: Some(index), data_type }));
        }
    }
    Ok(inputs)
}
