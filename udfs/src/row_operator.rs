//! The per-row form of a `CALL` operator, built on the batch form.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::TimeUnit;
use datafusion::common::{Result, exec_err, plan_err};

use crate::arguments::{tick, ticks};
use crate::operator::no_migration;
use crate::slots::{Kernel, Slots, Table, saved_as_record};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, ParameterKind, Record, Rows, Timer};

/// An operator that is written one row at a time. Its state is saved, restored, sharded and expired for it.
///
/// ```
/// use std::sync::Arc;
/// use datafusion::common::Result;
/// use tailrace_udfs::{CallSignature, PerRow, Registry, RowContext, RowOperator};
///
/// struct Drawdown;
///
/// impl RowOperator for Drawdown {
///     type Arguments = f64;
///     type State = Option<f64>;
///     type Output = f64;
///     const STATE: &[&str] = &["peak"];
///
///     fn signature(&self) -> CallSignature {
///         CallSignature::new("drawdown", "How far price is below its peak.").per_row("price").columns(["drawdown"])
///     }
///
///     fn on_row(&self, peak: &mut Option<f64>, price: f64, row: &mut RowContext<f64>) -> Result<()> {
///         let highest = *peak.insert(peak.map_or(price, |peak| peak.max(price)));
///         row.emit(highest - price);
///         Ok(())
///     }
/// }
///
/// let mut registry = Registry::default();
/// registry.register(Arc::new(PerRow::new(Drawdown)))?;
/// assert_eq!(registry.signature("drawdown")?.to_string(), "drawdown(price)");
/// # Ok::<(), datafusion::common::DataFusionError>(())
/// ```
pub trait RowOperator: Send + Sync + 'static {
    /// One value for each parameter, constants included, which the arguments are cast to. Where one is NULL and its
    /// type is no `Option`, the row leaves the state as it is, and its columns are NULL or, with
    /// [`emits`](Binding::emits), it gives no row.
    type Arguments: Record;
    /// A key's state, which starts as the default.
    type State: Record;
    /// One value for each column.
    type Output: Record;
    /// The names that the parts of the state have in snapshots.
    const STATE: &[&str];

    /// The name, parameters and columns.
    fn signature(&self) -> CallSignature;

    /// Checks a call's arguments, and declares what the operator does beyond appending one output to each row:
    /// [`emits`](Binding::emits), [`replaces_row`](Binding::replaces_row), [`event_time`](Binding::event_time),
    /// [`ordered`](Binding::ordered) or [`timers`](Binding::timers).
    fn bind(&self, arguments: &Arguments<'_>, binding: Binding) -> Result<Binding> {
        let _ = arguments;
        Ok(binding)
    }

    /// Takes the next row of a key.
    fn on_row(
        &self,
        state: &mut Self::State,
        arguments: Self::Arguments,
        context: &mut RowContext<Self::Output>,
    ) -> Result<()>;

    /// Takes a key's timer. What it emits is appended to the row that set the timer.
    fn on_timer(&self, state: &mut Self::State, context: &mut RowContext<Self::Output>) -> Result<()> {
        let _ = (state, context);
        exec_err!("it sets timers but has no `on_timer` method")
    }

    /// As [`CallOperator::migrate`].
    fn migrate(&self, version: u32, state: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let _ = state;
        no_migration(version)
    }
}

/// What a [`RowOperator`] can see and do while it handles one row or timer.
#[derive(Debug)]
pub struct RowContext<O> {
    outputs: Vec<Option<O>>,
    time: Option<i64>,
    unit: TimeUnit,
    timer: TimerChange,
}

#[derive(Debug, Default)]
enum TimerChange {
    #[default]
    Keep,
    Cancel,
    After(i64),
}

impl<O> RowContext<O> {
    /// Gives an output row. Without [`Binding::emits`], give at most one; none stands for NULLs.
    pub fn emit(&mut self, output: O) {
        self.outputs.push(Some(output));
    }

    /// The row's event time or the timer's, in microseconds since 1970. Needs [`Binding::event_time`].
    pub fn time_micros(&self) -> Option<i64> {
        let nanos = i128::from(self.time?) * tick(self.unit).as_nanos() as i128;
        i64::try_from(nanos.div_euclid(1000)).ok()
    }

    /// Sets the key's one timer for `delay` from now in event time. Needs [`Binding::timers`].
    pub fn set_timer(&mut self, delay: Duration) {
        self.timer = TimerChange::After(ticks(delay, self.unit));
    }

    /// Removes the key's timer.
    pub fn cancel_timer(&mut self) {
        self.timer = TimerChange::Cancel;
    }
}

/// Makes a [`RowOperator`] a [`CallOperator`].
pub struct PerRow<O>(Arc<O>);

impl<O: RowOperator> PerRow<O> {
    /// Wraps `operator`.
    pub fn new(operator: O) -> Self {
        Self(Arc::new(operator))
    }
}

impl<O: RowOperator> CallOperator for PerRow<O> {
    fn signature(&self) -> CallSignature {
        self.0.signature()
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let signature = arguments.signature();
        let (types, state) = (O::Arguments::data_types(), O::State::data_types());
        if types.len() != signature.parameters.len() || state.len() != O::STATE.len() {
            return plan_err!(
                "{signature} must have a parameter for each part of `Arguments`, and a name for each of `State`"
            );
        }
        let (mut per_row, mut constants) = (vec![], vec![]);
        for (parameter, data_type) in signature.parameters.iter().zip(types) {
            if parameter.kind == ParameterKind::PerRow {
                per_row.push(data_type);
                constants.push(None);
            } else {
                let value = arguments.constant(&parameter.name)?;
                let cast = value.cast_to(&data_type);
                let wrong = |_| arguments.must_be(&parameter.name, format_args!("{data_type}, not {value}"));
                constants.push(Some(cast.map_err(wrong)?));
            }
        }
        let unit = arguments.time_unit().unwrap_or(TimeUnit::Nanosecond);
        let binding = |emits, timers| {
            let (operator, constants) = (self.0.clone(), constants.clone());
            Binding::new(move |_| {
                Slots::new(RowKernel { operator: operator.clone(), constants: constants.clone(), unit, emits, timers })
            })
        };
        let plain = binding(false, false).arguments(per_row).columns(O::Output::data_types());
        let declared = self.0.bind(arguments, plain.state(O::STATE.iter().copied().zip(state)))?;
        Ok(Binding { make_state: binding(declared.emits, declared.timers).make_state, ..declared })
    }

    fn migrate(&self, version: u32, state: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.0.migrate(version, state)
    }
}

struct RowKernel<O> {
    operator: Arc<O>,
    /// For each parameter, its value if it is a constant.
    constants: Vec<Option<datafusion::common::ScalarValue>>,
    unit: TimeUnit,
    emits: bool,
    timers: bool,
}

impl<O: RowOperator> RowKernel<O> {
    fn context(&self) -> RowContext<O::Output> {
        RowContext { outputs: vec![], time: None, unit: self.unit, timer: TimerChange::Keep }
    }

    fn arguments(&self, rows: &Rows<'_>) -> Result<Vec<Option<O::Arguments>>> {
        let (length, mut per_row) = (rows.slots.len(), rows.arguments.iter());
        let columns = self.constants.iter().filter_map(|constant| match constant {
            Some(value) => Some(value.to_array_of_size(length)),
            None => per_row.next().cloned().map(Ok),
        });
        Ok(O::Arguments::read_rows(&columns.collect::<Result<Vec<_>>>()?, length))
    }

    fn on_timer(
        &self,
        table: &mut Table<O::State>,
        timer: Timer,
        context: &mut RowContext<O::Output>,
        emitter: &mut Emitter,
    ) -> Result<()> {
        let before = context.outputs.len();
        context.time = Some(timer.time);
        table.update(self, timer.slot, |state| self.operator.on_timer(state, context))?;
        (before..context.outputs.len()).for_each(|_| emitter.emit_held(timer));
        if let TimerChange::After(delay) = std::mem::take(&mut context.timer) {
            emitter.repeat_timer(timer, timer.time.saturating_add(delay));
        }
        Ok(())
    }
}

impl<O: RowOperator> Kernel for RowKernel<O> {
    type Slot = O::State;

    fn process(&self, table: &mut Table<O::State>, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let mut context = self.context();
        for (row, (&slot, arguments)) in rows.slots.iter().zip(self.arguments(rows)?).enumerate() {
            while self.timers
                && let Some(timer) = emitter.due(rows, row)
            {
                self.on_timer(table, timer, &mut context, emitter)?;
            }
            let before = context.outputs.len();
            context.time = (row < rows.times.len() && rows.times.is_valid(row)).then(|| rows.times.value(row));
            if let Some(arguments) = arguments {
                table.update(self, slot, |state| self.operator.on_row(state, arguments, &mut context))?;
            }
            match context.outputs.len() - before {
                emitted if self.emits => (0..emitted).for_each(|_| emitter.emit(row)),
                0 => context.outputs.push(None),
                1 => {}
                _ => return exec_err!("it emits several rows for one, so it must declare `Binding::emits`"),
            }
            match std::mem::take(&mut context.timer) {
                TimerChange::Keep => {}
                _ if !self.timers => return exec_err!("it uses timers, so it must declare `Binding::timers`"),
                TimerChange::Cancel => emitter.cancel_timer(slot),
                TimerChange::After(delay) => emitter.set_timer(rows, row, rows.times.value(row).saturating_add(delay)),
            }
        }
        Ok(O::Output::write_rows(context.outputs.iter().map(Option::as_ref)))
    }

    fn fire(&self, table: &mut Table<O::State>, timers: &[Timer], emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let mut context = self.context();
        for &timer in timers {
            self.on_timer(table, timer, &mut context, emitter)?;
        }
        Ok(O::Output::write_rows(context.outputs.iter().map(Option::as_ref)))
    }

    saved_as_record!();

    fn heap_bytes(state: &O::State) -> usize {
        state.held_bytes()
    }
}
