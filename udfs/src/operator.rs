//! The batch form of a `CALL` operator: its definition, its binding to one call, and its state.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, exec_err};

use crate::{Arguments, CallSignature, Emitter, Timer};

/// The definition of a stateful operator.
pub trait CallOperator: Send + Sync + 'static {
    /// The name, parameters and columns.
    fn signature(&self) -> CallSignature;

    /// Checks one call's arguments when its query is planned, and says how that call runs.
    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding>;

    /// Turns `state`, saved under an earlier [`CallSignature::state_version`], into today's state columns, row for row.
    /// Its columns are in the order that they were declared in then, and are found by position.
    fn migrate(&self, version: u32, state: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let _ = state;
        no_migration(version)
    }
}

pub(crate) fn no_migration(version: u32) -> Result<Vec<ArrayRef>> {
    exec_err!("it cannot read state of version {version}; give it a `migrate` method, or start afresh with RESET JOB")
}

/// The state of one call, for many keys. Each key has a *slot*: a small number, to be used as an index into vectors.
///
/// What comes out may depend only on each slot's rows and their order: not on slot numbers, on how rows are cut into
/// batches, or on whether the state was saved and loaded in between. After an error or a panic the state is thrown
/// away, so a method need not undo its work.
pub trait CallState: Send {
    /// Makes room for the slots below `slots`, which never decreases. New slots are fresh.
    fn grow(&mut self, slots: usize);

    /// Takes the rows in order, and returns one array for each declared column.
    ///
    /// The arrays have an entry for each input row or, with [`Binding::emits`], for each row given to `emitter`.
    /// A column that is not needed (see [`Binding::new`]) may be any array.
    fn process(&mut self, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>>;

    /// Handles timers that came due with no row of their key to come first; see [`Binding::timers`]. A slot appears
    /// at most once. Returns columns as [`process`](Self::process) does.
    fn fire(&mut self, timers: &[Timer], emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let _ = (timers, emitter);
        exec_err!("it sets timers but has no `fire` method")
    }

    /// Makes these slots fresh again and frees what they hold.
    fn reset(&mut self, slots: &[u32]);

    /// The state of these slots, as the columns of [`Binding::state`].
    fn save(&self, slots: &[u32]) -> Result<Vec<ArrayRef>>;

    /// Fills fresh slots from columns that [`save`](Self::save) gave.
    fn load(&mut self, slots: &[u32], columns: &[ArrayRef]) -> Result<()>;

    /// The memory held. It is asked after every batch, so it must not visit the slots.
    fn bytes(&self) -> usize;
}

/// A batch of input rows.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Rows<'a> {
    /// Each row's slot.
    pub slots: &'a [u32],
    /// The per-row arguments in the order of their parameters, then the columns that a lambda uses.
    pub arguments: &'a [ArrayRef],
    /// The `PARTITION BY` columns.
    pub keys: &'a [ArrayRef],
    /// Each row's event time, in [`Arguments::time_unit`]. Empty unless [`Binding::event_time`] asked for it, and
    /// never NULL in an ordered call.
    pub times: &'a Int64Array,
}

impl<'a> Rows<'a> {
    /// Gathers the parts of a batch, all of one length.
    #[doc(hidden)]
    pub fn new(slots: &'a [u32], arguments: &'a [ArrayRef], keys: &'a [ArrayRef], times: &'a Int64Array) -> Self {
        Self { slots, arguments, keys, times }
    }
}

type MakeState = dyn Fn(&[bool]) -> Box<dyn CallState> + Send + Sync;

/// How one call of an operator runs. Unless told otherwise, it appends its columns to every row.
#[derive(Clone)]
pub struct Binding {
    pub(crate) make_state: Arc<MakeState>,
    pub(crate) argument_types: Option<Vec<DataType>>,
    pub(crate) column_types: Vec<DataType>,
    pub(crate) state: Vec<Field>,
    pub(crate) replaces_row: bool,
    pub(crate) emits: bool,
    pub(crate) event_time: bool,
    pub(crate) ordered: bool,
    pub(crate) timers: bool,
    pub(crate) silence: Option<i64>,
}

impl Binding {
    /// `make_state` makes an empty state for each shard. It is told, for each column, whether the query needs it.
    /// What is saved must not depend on that, because state outlives edits to the query.
    pub fn new<S: CallState + 'static>(make_state: impl Fn(&[bool]) -> S + Send + Sync + 'static) -> Self {
        Self {
            make_state: Arc::new(move |needed| Box::new(make_state(needed))),
            argument_types: None,
            column_types: vec![],
            state: vec![],
            replaces_row: false,
            emits: false,
            event_time: false,
            ordered: false,
            timers: false,
            silence: None,
        }
    }

    /// The types that the per-row arguments are cast to. By default they come as they are.
    pub fn arguments(mut self, types: impl IntoIterator<Item = DataType>) -> Self {
        self.argument_types = Some(types.into_iter().collect());
        self
    }

    /// The types of the columns that [`CallSignature::columns`] names.
    pub fn columns(mut self, types: impl IntoIterator<Item = DataType>) -> Self {
        self.column_types = types.into_iter().collect();
        self
    }

    /// The names and types of the columns that the state is saved as.
    pub fn state<'a>(mut self, fields: impl IntoIterator<Item = (&'a str, DataType)>) -> Self {
        self.state = fields.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect();
        self
    }

    /// The operator's columns take the place of the row's.
    pub fn replaces_row(mut self) -> Self {
        self.replaces_row = true;
        self
    }

    /// A row may give none, one or many rows, each announced with [`Emitter::emit`].
    pub fn emits(mut self) -> Self {
        self.emits = true;
        self
    }

    /// The operator reads [`Rows::times`].
    pub fn event_time(mut self) -> Self {
        self.event_time = true;
        self
    }

    /// Rows must come in event-time order: `ORDER BY` is implied where the call has none.
    pub fn ordered(mut self) -> Self {
        self.ordered = true;
        self.event_time()
    }

    /// The operator sets timers, and so holds back the rows that set them. Implies [`ordered`](Self::ordered) and
    /// [`emits`](Self::emits). See [`Emitter::set_timer`].
    pub fn timers(mut self) -> Self {
        self.timers = true;
        self.ordered().emits()
    }
}
