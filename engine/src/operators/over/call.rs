//! Turns a window function as DataFusion planned it into a frame and a kernel.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, WindowFrame, WindowFunctionDefinition};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion::physical_planner::{create_window_expr_with_name, is_window_frame_bound_valid};

use super::Windowing;
use super::foreign::Foreign;
use super::frame::{Edge, Frame};
use super::kernel::{Argument, Kernel, Numbering};
use super::picks::Pick;
use super::summaries::{Count, FloatSum, IntegerSum, Moving, Variance};
use crate::delta::batch_of;
use crate::error::{Error, Result};
use crate::operators::kept::Kept;

#[derive(Debug, Clone)]
pub(super) enum Function {
    Count,
    IntegerSum,
    FloatSum {
        average: bool,
    },
    Variance(Variance),
    Pick(Pick),
    Numbering {
        dense: bool,
    },
    Aggregate(Arc<AggregateFunctionExpr>),
    /// Has no kernel: DataFusion evaluates it, over a whole partition.
    Whole(Arc<dyn WindowExpr>),
}

/// One window function, with its frame.
#[derive(Debug, Clone)]
pub struct WindowCall {
    pub(super) function: Function,
    /// The frame as it was written, and as it is measured here if it can be.
    pub(super) written: Arc<WindowFrame>,
    pub(super) frame: Option<Frame>,
    /// What the kernel reads, with the type that it expects.
    arguments: Vec<(Arc<dyn PhysicalExpr>, DataType)>,
    filter: Option<Arc<dyn PhysicalExpr>>,
}

/// An integer literal, or `default` if there is no such argument.
fn constant(argument: Option<&Expr>, default: Option<i64>) -> Option<i64> {
    let Some(argument) = argument else { return default };
    let value = argument.as_literal().filter(|value| value.data_type().is_integer())?;
    if let Ok(ScalarValue::Int64(value)) = value.cast_to(&DataType::Int64) { value } else { None }
}

fn native_aggregate(name: &str, argument: &DataType) -> Option<Function> {
    let variance = |sample, root| Function::Variance(Variance { sample, root });
    Some(match name {
        "count" => Function::Count,
        "min" => Function::Pick(Pick::Min),
        "max" => Function::Pick(Pick::Max),
        "sum" if argument.is_integer() => Function::IntegerSum,
        _ if !argument.is_integer() && !argument.is_floating() => return None,
        "sum" | "avg" => Function::FloatSum { average: name == "avg" },
        "var" | "var_pop" => variance(name == "var", false),
        "stddev" | "stddev_pop" => variance(name == "stddev", true),
        _ => return None,
    })
}

/// The function, and the frame that it uses in place of the written one.
fn native_window(name: &str, arguments: &[Expr], skips_nulls: bool) -> Option<(Function, Option<Frame>)> {
    let at = |edge: Edge| Some(Frame { start: edge, end: edge });
    let offset = constant(arguments.get(1), Some(1));
    Some(match (name, skips_nulls) {
        ("row_number", _) => (Function::Numbering { dense: false }, at(Edge::Rows(0))),
        ("rank" | "dense_rank", _) => (Function::Numbering { dense: name != "rank" }, at(Edge::Peers)),
        ("lag", false) => (Function::Pick(Pick::Last), at(Edge::Rows(offset?.saturating_neg()))),
        ("lead", false) => (Function::Pick(Pick::Last), at(Edge::Rows(offset?))),
        ("lag", true) if offset == Some(1) && arguments.len() < 3 => {
            (Function::Pick(Pick::LastNotNull), Some(Frame { start: Edge::Unbounded, end: Edge::Rows(-1) }))
        }
        ("first_value", _) => (Function::Pick(if skips_nulls { Pick::FirstNotNull } else { Pick::Nth(0) }), None),
        ("last_value", _) => (Function::Pick(if skips_nulls { Pick::LastNotNull } else { Pick::Last }), None),
        ("nth_value", false) => {
            (Function::Pick(Pick::Nth(constant(arguments.get(1), None).filter(|&n| n > 0)? - 1)), None)
        }
        _ => return None,
    })
}

impl WindowCall {
    /// `function` has been through type coercion. Its arguments, filter and order are over `input`, and are best
    /// plain columns and literals. Its `PARTITION BY` is not looked at.
    pub fn new(function: &WindowFunction, input: &DFSchema) -> Result<Self> {
        let (params, name) = (&function.params, function.fun.name());
        if !is_window_frame_bound_valid(&params.window_frame) {
            return Err(Error::sql(format!("the frame of {name} starts after it ends: {}", params.window_frame)));
        }
        let (props, context) = (ExecutionProps::new(), PhysicalPlanningContext::default());
        let compile = |expr: &Expr| -> Result<(Arc<dyn PhysicalExpr>, DataType)> {
            let compiled = create_physical_expr(expr, input, &props, &context)?;
            Ok((compiled.clone(), compiled.data_type(input.as_arrow())?))
        };
        let mut arguments = params.args.iter().map(compile).collect::<Result<Vec<_>>>()?;
        let time = match &params.order_by[..] {
            [only] if only.asc => Some(compile(&only.expr)?.1).filter(|order| matches!(order, DataType::Timestamp(..))),
            _ => None,
        };
        let mut frame = Frame::new(&params.window_frame, time.as_ref());
        let skips_nulls = params.null_treatment == Some(NullTreatment::IgnoreNulls);
        let chosen = match &function.fun {
            WindowFunctionDefinition::AggregateUDF(aggregate) => match &arguments[..] {
                [(_, only)]
                    if !params.distinct
                        && let Some(native) = native_aggregate(name, only) =>
                {
                    native
                }
                _ => {
                    let builder =
                        AggregateExprBuilder::new(aggregate.clone(), arguments.iter().map(|it| it.0.clone()).collect());
                    let builder = builder.schema(input.inner().clone()).alias(name).with_distinct(params.distinct);
                    Function::Aggregate(Arc::new(builder.with_ignore_nulls(skips_nulls).build()?))
                }
            },
            WindowFunctionDefinition::WindowUDF(_) if params.filter.is_some() || params.distinct => {
                return Err(Error::sql(format!("{name} is not an aggregate, so it takes neither FILTER nor DISTINCT")));
            }
            WindowFunctionDefinition::WindowUDF(_) => match native_window(name, &params.args, skips_nulls) {
                Some((native, own)) if arguments.first().is_none_or(|first| first.1 != DataType::Null) => {
                    frame = own.or(frame);
                    native
                }
                _ => {
                    let mut whole = function.clone();
                    whole.params.partition_by.clear();
                    Function::Whole(create_window_expr_with_name(&whole.into(), name, input, &props, &context)?)
                }
            },
        };
        match &chosen {
            Function::Count if params.args[0].as_literal().is_some_and(|value| !value.is_null()) => arguments.clear(),
            Function::IntegerSum if arguments[0].1.is_unsigned_integer() => arguments[0].1 = DataType::UInt64,
            Function::IntegerSum => arguments[0].1 = DataType::Int64,
            Function::FloatSum { .. } | Function::Variance(_) => arguments[0].1 = DataType::Float64,
            // What follows the value is its offset, which is in the frame by now, and its default.
            Function::Pick(_) if arguments.len() > 1 => {
                arguments.remove(1);
                let value = arguments[0].1.clone();
                arguments.iter_mut().for_each(|argument| argument.1 = value.clone());
            }
            Function::Whole(whole) => {
                let order = whole.order_by().iter().map(|key| key.expr.clone());
                let columns = whole.expressions().into_iter().chain(order).flat_map(|expr| collect_columns(&expr));
                let typed = |column: Column| {
                    let data_type = input.field(column.index()).data_type().clone();
                    (Arc::new(column) as _, data_type)
                };
                arguments = columns.map(typed).collect();
            }
            _ => {}
        }
        let filter = params.filter.as_deref().map(compile).transpose()?.map(|filter| filter.0);
        Ok(Self { function: chosen, written: Arc::new(params.window_frame.clone()), frame, arguments, filter })
    }

    /// Whether [`OverSpec`](super::OverSpec) supports it, given that it is ordered by event time.
    /// [`PartitionOverSpec`](super::PartitionOverSpec) takes any.
    pub fn streams(&self) -> bool {
        !matches!(self.function, Function::Whole(_)) && self.frame.is_some_and(|frame| frame.end != Edge::Unbounded)
    }

    /// Whether its frames start at the partition's first row.
    pub(super) fn is_running(&self) -> bool {
        self.frame.map_or(self.written.start_bound.is_unbounded(), |frame| frame.start == Edge::Unbounded)
    }
}

/// The input with a further column for each argument that is not one of its own.
pub(super) struct Widening {
    pub schema: SchemaRef,
    computed: Vec<Arc<dyn PhysicalExpr>>,
    /// Of each call, the columns of its arguments and of its filter.
    calls: Vec<(Vec<usize>, Option<usize>)>,
}

impl Widening {
    pub fn new(windowing: &Windowing) -> Self {
        let mut fields: Vec<FieldRef> = windowing.input.fields().to_vec();
        let mut computed = Vec::new();
        let mut place = |expr: &Arc<dyn PhysicalExpr>, data_type: &DataType| match expr.downcast_ref::<Column>() {
            Some(column) if fields[column.index()].data_type() == data_type => column.index(),
            _ => {
                computed.push(expr.clone());
                fields.push(Arc::new(Field::new("argument", data_type.clone(), true)));
                fields.len() - 1
            }
        };
        let columns = |call: &WindowCall| {
            let arguments = call.arguments.iter().map(|(expr, data_type)| place(expr, data_type)).collect();
            (arguments, call.filter.as_ref().map(|filter| place(filter, &DataType::Boolean)))
        };
        let calls = windowing.calls.iter().map(columns).collect();
        Self { schema: Arc::new(Schema::new(fields)), computed, calls }
    }

    pub fn widen(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (mut columns, strict) = (batch.columns().to_vec(), CastOptions { safe: false, ..CastOptions::default() });
        for (expr, field) in self.computed.iter().zip(&self.schema.fields()[batch.num_columns()..]) {
            columns.push(cast_with_options(
                &expr.evaluate(batch)?.into_array(batch.num_rows())?,
                field.data_type(),
                &strict,
            )?);
        }
        batch_of(&self.schema, columns, batch.num_rows())
    }

    /// A store for what the output, the order, the calls and `more` need.
    pub fn kept(&self, windowing: &Windowing, more: impl Iterator<Item = usize>) -> Result<Kept> {
        let read = self.calls.iter().flat_map(|(arguments, filter)| arguments.iter().chain(filter));
        let columns = read.chain(&windowing.output).copied().chain(windowing.order.iter().map(|key| key.column));
        Kept::new(&self.schema, columns.chain(more), false)
    }

    /// The columns that call number `index` reads.
    pub fn arguments(&self, index: usize) -> &[usize] {
        &self.calls[index].0
    }

    /// The kernel of call number `index`, reading from `kept`.
    pub fn kernel(&self, index: usize, call: &WindowCall, kept: &Kept) -> Result<Box<dyn Kernel>> {
        let (arguments, filter) = &self.calls[index];
        let columns: Vec<usize> = arguments.iter().map(|&column| kept.position(column)).collect();
        let (filter, running) = (filter.map(|column| kept.position(column)), call.is_running());
        let argument = Argument { column: columns.first().copied(), filter };
        Ok(match &call.function {
            Function::Count => Moving::boxed(Count, argument, running),
            Function::IntegerSum => {
                Moving::boxed(IntegerSum { unsigned: call.arguments[0].1 == DataType::UInt64 }, argument, running)
            }
            &Function::FloatSum { average } => Moving::boxed(FloatSum { average }, argument, running),
            &Function::Variance(variance) => Moving::boxed(variance, argument, running),
            Function::Pick(pick) => {
                pick.kernel(columns[0], filter, columns.get(1).copied(), &call.arguments[0].1, running)?
            }
            &Function::Numbering { dense } => Box::new(Numbering::new(dense)),
            Function::Aggregate(aggregate) => Box::new(Foreign::new(aggregate.clone(), columns, filter, running)),
            Function::Whole(_) => return Err(Error::internal("this window function needs its whole partition")),
        })
    }
}

impl Windowing {
    /// Output rows: those in `slots`, with the calls' `values`.
    pub(super) fn rows(&self, kept: &Kept, slots: &[u32], values: Vec<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = self.output.iter().map(|&column| kept.read(column, slots)).collect::<Result<Vec<_>>>()?;
        for (values, field) in values.iter().zip(&self.schema.fields()[self.output.len()..]) {
            columns.push(cast(values, field.data_type())?);
        }
        batch_of(&self.schema, columns, slots.len())
    }
}
