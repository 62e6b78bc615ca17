//! Guards the functions whose result can be any number of times larger than their arguments, so that one call
//! cannot take all memory before anything has counted it.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::{DataType, FieldRef, Float64Type, IntervalMonthDayNanoType, TimeUnit};
use datafusion::common::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

const DAY_NANOS: f64 = 86_400e9;

/// Refuses so many more bytes, if they do not fit.
pub type Room = Arc<dyn Fn(usize) -> crate::error::Result<()> + Send + Sync>;

/// About how many bytes one row's result has, from that row's arguments.
type Estimate = fn(&[Measure]) -> f64;

const ESTIMATES: [(&str, Estimate); 9] = [
    ("repeat", repeated),
    ("array_repeat", repeated),
    ("lpad", |row| row[1].number),
    ("rpad", |row| row[1].number),
    ("array_resize", |row| row[1].number * row[2].bytes.max(8.0)),
    ("replace", |row| row[0].bytes / row[1].bytes.max(1.0) * row[2].bytes),
    ("regexp_replace", |row| if row[3].bytes > 0.0 { row[0].bytes * row[2].bytes } else { 0.0 }),
    ("range", series),
    ("generate_series", series),
];

fn repeated(row: &[Measure]) -> f64 {
    row[0].bytes * row[1].number
}

fn series(row: &[Measure]) -> f64 {
    let span = if row[1].bytes > 0.0 { row[1].number - row[0].number } else { row[0].number };
    8.0 * span / if row[2].number == 0.0 { 1.0 } else { row[2].number }
}

/// An argument's size, and its value if it is a number, or a time or an interval in nanoseconds. Both are zero for an
/// argument that was left out.
#[derive(Debug, Clone, Copy, Default)]
struct Measure {
    bytes: f64,
    number: f64,
}

fn floats(values: &dyn Array) -> Result<Vec<f64>> {
    let values = cast(values, &DataType::Float64)?;
    Ok(values.as_primitive::<Float64Type>().iter().map(Option::unwrap_or_default).collect())
}

fn measures(values: &ArrayRef) -> Result<Vec<Measure>> {
    let numbers = match values.data_type() {
        text if text.is_string() => {
            return Ok(floats(&length(values)?)?.into_iter().map(|bytes| Measure { bytes, number: 0.0 }).collect());
        }
        number if number.is_numeric() => floats(values)?,
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => {
            let micros = cast(&cast(values, &DataType::Timestamp(TimeUnit::Microsecond, None))?, &DataType::Int64)?;
            floats(&micros)?.into_iter().map(|micros| micros * 1e3).collect()
        }
        _ => match values.as_primitive_opt::<IntervalMonthDayNanoType>() {
            Some(intervals) => (intervals.values().iter())
                .map(|step| {
                    (30.0 * f64::from(step.months) + f64::from(step.days)) * DAY_NANOS + step.nanoseconds as f64
                })
                .collect(),
            None => vec![0.0; values.len()],
        },
    };
    let bytes = (values.to_data().get_slice_memory_size()? as f64 / values.len().max(1) as f64).max(1.0);
    Ok(numbers.into_iter().map(|number| Measure { bytes, number }).collect())
}

/// Makes the session's inflating functions ask for `room` before they run.
pub fn guard_inflating(session: &mut SessionState, room: &Room) {
    for (name, estimate) in ESTIMATES {
        if let Ok(inner) = session.udf(name) {
            let guarded = ScalarUDF::new_from_impl(Guarded { inner, estimate, room: room.clone() });
            // A session takes any function.
            let _ = session.register_udf(Arc::new(guarded));
        }
    }
}

struct Guarded {
    inner: Arc<ScalarUDF>,
    estimate: Estimate,
    room: Room,
}

impl ScalarUDFImpl for Guarded {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.inner.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.inner.return_type(types)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.inner.return_field_from_args(arguments)
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.inner.documentation()
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let columns = call.args.iter().map(|argument| measures(&argument.to_array(1)?)).collect::<Result<Vec<_>>>()?;
        let bytes_of_row = |row: usize| {
            let mut arguments = [Measure::default(); 4];
            // A constant has one value for all rows.
            arguments.iter_mut().zip(&columns).for_each(|(own, all)| *own = all[row.min(all.len() - 1)]);
            (self.estimate)(&arguments).max(0.0)
        };
        (self.room)((0..call.number_rows).map(bytes_of_row).sum::<f64>() as usize)?;
        self.inner.invoke_with_args(call)
    }
}

impl std::fmt::Debug for Guarded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.inner().fmt(f)
    }
}

impl PartialEq for Guarded {
    fn eq(&self, other: &Self) -> bool {
        self.inner == other.inner
    }
}

impl Eq for Guarded {}

impl Hash for Guarded {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.inner.hash(state);
    }
}
