//! The state of one aggregate for many groups, and the choice of the cheapest that is right.

mod bag;
mod exact;
mod extreme;
mod fold;
mod opaque;
mod readers;
mod sum;
mod variance;

use arrow::array::{ArrayRef, AsArray, BooleanArray, PrimitiveArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Schema};

pub use self::bag::Bag;
use self::bag::Collected;
use self::exact::{ExactSum, ExactVariance};
use self::extreme::{FirstRow, WordExtreme};
pub use self::fold::nullable;
use self::fold::{Count, Folded};
use self::opaque::Opaque;
use self::readers::{Distinct, Ordered, Replayed};
use self::sum::{FloatSum, WholeSum};
use self::variance::{Spread, Variance};
use super::call::{AggregateCall, built_in_name};
use crate::error::{Error, Result};
use crate::state::{Codec, SortKey};

/// Rows for an accumulator, each with the slot of its group.
pub struct Rows<'a> {
    pub slots: &'a [u32],
    pub weights: Option<&'a [i64]>,
    /// The rows that count; `None` for all.
    pub mask: Option<BooleanBuffer>,
    pub columns: Vec<ArrayRef>,
}

impl Rows<'_> {
    /// Calls `visit` with the number, slot and weight of each row that counts.
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize, usize, i64)) {
        let weight = |row: usize| self.weights.map_or(1, |weights| weights[row]);
        match (&self.mask, self.weights) {
            (None, None) => self.slots.iter().enumerate().for_each(|(row, &slot)| visit(row, slot as usize, 1)),
            (None, _) => self.slots.iter().enumerate().for_each(|(row, &slot)| visit(row, slot as usize, weight(row))),
            (Some(mask), _) => mask.set_indices().for_each(|row| visit(row, self.slots[row] as usize, weight(row))),
        }
    }

    /// The columns of the rows that count.
    fn counted_columns(&self) -> Result<Vec<ArrayRef>> {
        let Some(mask) = &self.mask else { return Ok(self.columns.clone()) };
        let mask = BooleanArray::new(mask.clone(), None);
        self.columns.iter().map(|column| Ok(filter(column, &mask)?)).collect()
    }
}

/// A change to one slot.
#[derive(Debug, Clone, Copy)]
pub enum Edit {
    /// Adds the rows of `from`, which stays as it is.
    Merge {
        into: u32,
        from: u32,
    },
    Clear(u32),
}

/// Saved columns, to be taken in the order in which they were written.
pub struct Saved<'a>(pub &'a [ArrayRef]);

impl<'a> Saved<'a> {
    fn mismatch() -> Error {
        Error::storage("the saved state of an aggregate does not fit its query")
    }

    pub fn columns(&mut self, count: usize) -> Result<&'a [ArrayRef]> {
        self.0.split_off(..count).ok_or_else(Self::mismatch)
    }

    pub fn column(&mut self) -> Result<&'a ArrayRef> {
        Ok(&self.columns(1)?[0])
    }

    pub fn primitive<T: ArrowPrimitiveType>(&mut self) -> Result<&'a PrimitiveArray<T>> {
        self.column()?.as_primitive_opt().ok_or_else(Self::mismatch)
    }

    pub fn flags(&mut self) -> Result<&'a BooleanBuffer> {
        Ok(self.column()?.as_boolean_opt().ok_or_else(Self::mismatch)?.values())
    }
}

/// Columns to be saved, with their names.
pub type Named = Vec<(String, ArrayRef)>;

/// A slot that was never updated, or was cleared, is an empty group.
pub trait Accumulator: Send {
    /// Makes the slots before `end` usable. `end` only rises.
    fn grow(&mut self, end: usize);

    fn update(&mut self, rows: &Rows<'_>) -> Result<()>;

    /// Applies `edits` in order.
    fn edit(&mut self, edits: &[Edit]) -> Result<()>;

    /// The results, leaving the state as it is.
    fn read(&mut self, slots: &[u32]) -> Result<ArrayRef>;

    /// The state that is saved in each group's own row.
    fn save(&mut self, slots: &[u32]) -> Result<Named>;

    fn restore(&mut self, slots: &[u32], saved: &mut Saved<'_>) -> Result<()>;

    /// The values that it keeps, which are saved as a table of their own and come back through `update`.
    fn bag(&mut self) -> Option<&mut Bag> {
        None
    }

    /// How many values it keeps.
    fn values(&self) -> usize {
        0
    }

    fn bytes(&self) -> usize;
}

/// An accumulator, and what to feed it.
pub struct Chosen {
    pub accumulator: Box<dyn Accumulator>,
    pub columns: Vec<usize>,
    /// A row with a NULL in one of these input columns does not count.
    pub required: Vec<usize>,
}

fn boxed(accumulator: impl Accumulator + 'static) -> Box<dyn Accumulator> {
    Box::new(accumulator)
}

fn types_of<'a>(input: &'a Schema, columns: &[usize]) -> Vec<&'a DataType> {
    columns.iter().map(|&column| input.field(column).data_type()).collect()
}

/// The columns that a row is kept with, and their order: the `ORDER BY`, and then the arguments.
fn kept_row(arguments: &[usize], order: &[SortKey]) -> (Vec<usize>, Vec<SortKey>) {
    let columns = arguments.iter().copied().chain(order.iter().map(|key| key.column)).collect();
    let written = order.iter().zip(arguments.len()..).map(|(key, column)| SortKey { column, ..*key });
    (columns, written.chain((0..arguments.len()).map(SortKey::ascending)).collect())
}

pub fn choose(call: &AggregateCall, input: &Schema, changing: bool) -> Result<Chosen> {
    let (function, arguments) = (&call.function, &call.arguments);
    let (name, distinct, result) = (built_in_name(function), function.is_distinct(), function.field());
    let types = types_of(input, arguments);
    let name = name.unwrap_or_default();
    if let Some(mut accumulator) = arithmetic(name, types.first().copied(), result.data_type(), changing || distinct) {
        if distinct {
            accumulator = boxed(Collected::new(&types, Distinct(accumulator))?);
        }
        return Ok(Chosen { accumulator, columns: arguments.clone(), required: arguments.clone() });
    }
    match name {
        "min" | "bool_and" => first_row(arguments, &[], false, true, input, changing),
        "max" | "bool_or" => first_row(arguments, &[], true, true, input, changing),
        "any_value" => first_row(arguments, &call.order, false, true, input, changing),
        "first_value" | "last_value" => {
            first_row(arguments, &call.order, name == "last_value", function.ignore_nulls(), input, changing)
        }
        _ => {
            let wants_all = name.contains("median") || name.contains("percentile");
            if changing || distinct || wants_all || AggregateCall::wants_arrival_order(function) {
                let (reader, columns) = Replayed::new(call, input, matches!(name, "median" | "percentile_cont"))?;
                let accumulator = boxed(Collected::new(&types_of(input, &columns), reader)?);
                return Ok(Chosen { accumulator, columns, required: Vec::new() });
            }
            let (columns, _) = kept_row(arguments, &call.order[..function.order_bys().len().min(call.order.len())]);
            Ok(Chosen { accumulator: boxed(Opaque::new(function.clone())?), columns, required: Vec::new() })
        }
    }
}

/// The aggregates that take weights. With `exact`, what is withdrawn leaves no trace in a float.
fn arithmetic(name: &str, input: Option<&DataType>, result: &DataType, exact: bool) -> Option<Box<dyn Accumulator>> {
    use DataType::*;
    let mean = name == "avg";
    Some(match (name, input) {
        ("count", _) => Folded::boxed(Count),
        ("sum" | "avg", Some(input)) => match input {
            Float64 if exact => Folded::boxed(ExactSum { mean }),
            Float64 => Folded::boxed(FloatSum { mean }),
            Int64 | UInt64 | Duration(_) | Decimal32(..) | Decimal64(..) | Decimal128(..=18, _) => {
                Folded::boxed(WholeSum::<Decimal128Type>::new(input, result, mean))
            }
            Decimal128(..) | Decimal256(..) => Folded::boxed(WholeSum::<Decimal256Type>::new(input, result, mean)),
            _ => return None,
        },
        ("var" | "var_pop" | "stddev" | "stddev_pop", Some(Float64)) => {
            let spread = Spread { sample: !name.ends_with("_pop"), root: name.starts_with("stddev") };
            if exact { Folded::boxed(ExactVariance(spread)) } else { Folded::boxed(Variance(spread)) }
        }
        _ => return None,
    })
}

/// The argument of the first row in an order, or of the last.
fn first_row(
    arguments: &[usize],
    order: &[SortKey],
    last: bool,
    skip_nulls: bool,
    input: &Schema,
    changing: bool,
) -> Result<Chosen> {
    let (columns, mut order) = kept_row(arguments, order);
    if last {
        order.iter_mut().for_each(|key| key.options = !key.options);
    }
    let types = types_of(input, &columns);
    let codec = Codec::new(types[0])?;
    let accumulator = if changing {
        boxed(Collected::new(&types, Ordered::new(order))?)
    } else if skip_nulls && columns.len() == 1 && codec.gives_words() {
        if last { Folded::boxed(WordExtreme::<true>(codec)) } else { Folded::boxed(WordExtreme::<false>(codec)) }
    } else {
        boxed(FirstRow::new(&types, order)?)
    };
    Ok(Chosen { accumulator, columns, required: if skip_nulls { arguments.to_vec() } else { Vec::new() } })
}
