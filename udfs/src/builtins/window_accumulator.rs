//! `window_accumulator`: aggregates over each key's last few values.
//!
//! A key's values are cut into blocks of `size`, so a window is the end of one block and the start of the next. When a
//! block fills, each of its endings is summarised once; a window then merges two summaries. Nothing is ever subtracted,
//! so a huge float leaves no trace once it is out of the window. A short window is just added up afresh, which is
//! quicker than fetching summaries from memory.

use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::{Result, exec_err};

use super::number::{Number, NumberTypes, array_of, with_number};
use super::totals::{Needed, Overflow, Summary, SummaryColumns};
use crate::slots::{Kernel, Slots, Table, prefetch};
use crate::{Arguments, Binding, CallOperator, CallSignature, Emitter, Rows};

pub struct WindowAccumulator;

impl CallOperator for WindowAccumulator {
    fn signature(&self) -> CallSignature {
        let description = "The last size values of x that are not NULL, oldest first, and their aggregates. \
                           With exclude_current, those from before the row.";
        CallSignature::new("window_accumulator", description)
            .per_row("x")
            .optional("size", 10i64)
            .optional("exclude_current", false)
            .columns(["window_values", "window_sum", "window_avg", "window_min", "window_max", "window_count"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let (types, exclude_current) = (NumberTypes::of(arguments, "x")?, arguments.boolean("exclude_current")?);
        let size = match arguments.integer("size")? {
            size @ 1..=0x7fff_ffff => size as usize,
            size => return Err(arguments.must_be("size", format_args!("between 1 and {}, not {size}", i32::MAX))),
        };
        let (kept, list) = (types.clone(), DataType::new_list(types.given.clone(), true));
        let binding = with_number!(types, N => Binding::new(move |needed| {
            Slots::new(Windows::<N> { types: kept.clone(), size, exclude_current, needed: needed.into(), number: PhantomData })
        }).columns([list].into_iter().chain(SummaryColumns::<N>::column_types(&types))));
        let values = DataType::new_list(types.input.clone(), true);
        Ok(binding.arguments([types.input]).state([("values", values), ("in_newest_block", DataType::Int64)]))
    }
}

struct Windows<N> {
    types: NumberTypes,
    size: usize,
    exclude_current: bool,
    needed: Vec<bool>,
    number: PhantomData<N>,
}

/// The longest window that is added up afresh for each row.
const SHORT: usize = 24;

struct Window<N: Number> {
    /// Up to `size` values: the newest block before `next`, what is left of the older one from there on.
    ring: Vec<N::Native>,
    next: usize,
    /// Only for a window that is not short, and apart so that short ones take few cache lines.
    blocks: Option<Box<Blocks<N>>>,
}

struct Blocks<N: Number> {
    /// The older block from each place to its end.
    endings: Vec<Summary<N>>,
    newest: Summary<N>,
}

impl<N: Number> Default for Window<N> {
    fn default() -> Self {
        Self { ring: vec![], next: 0, blocks: None }
    }
}

impl<N: Number> Window<N> {
    #[inline(always)]
    fn add(&mut self, value: Option<N::Native>, size: usize) -> Result<(), Overflow> {
        let Some(value) = value else { return Ok(()) };
        match self.ring.get_mut(self.next) {
            Some(oldest) => *oldest = value,
            None => self.extend(value, size),
        }
        self.next = if self.next + 1 == size { 0 } else { self.next + 1 };
        match self.next {
            _ if size <= SHORT => {}
            0 => self.summarise()?,
            _ => match &mut self.blocks {
                Some(blocks) => blocks.newest = blocks.newest.with(value)?,
                None => self.summarise()?,
            },
        }
        Ok(())
    }

    fn extend(&mut self, value: N::Native, size: usize) {
        let length = self.ring.len();
        if length == self.ring.capacity() {
            self.ring.reserve_exact(length.max(SHORT).min(size - length));
        }
        self.ring.push(value);
    }

    /// Works out `newest` and `endings` from the values.
    fn summarise(&mut self) -> Result<(), Overflow> {
        let blocks =
            self.blocks.get_or_insert_with(|| Box::new(Blocks { endings: vec![], newest: Summary::default() }));
        blocks.newest = summary_of(&self.ring[..self.next])?;
        if self.next < self.ring.len() {
            blocks.endings.resize(self.ring.len(), Summary::default());
        }
        let mut ending = Summary::default();
        for place in (self.next..self.ring.len()).rev() {
            ending = ending.with(self.ring[place])?;
            blocks.endings[place] = ending;
        }
        Ok(())
    }

    #[inline(always)]
    fn summary(&self) -> Result<Summary<N>, Overflow> {
        let Some(blocks) = &self.blocks else { return summary_of(&self.ring) };
        blocks.endings.get(self.next).map_or(Ok(blocks.newest), |ending| ending.merge(blocks.newest))
    }

    /// Fetches what the next value will touch.
    #[inline(always)]
    fn prefetch(&self) {
        if let Some(blocks) = &self.blocks {
            prefetch(&self.ring[self.next.saturating_sub(1)..self.next]);
            prefetch(std::slice::from_ref(&**blocks));
        } else {
            prefetch(&self.ring);
            prefetch(&self.ring[self.ring.len().saturating_sub(1)..]);
        }
    }

    fn values(&self) -> impl Iterator<Item = N::Native> {
        let (newest, older) = self.ring.split_at(self.next);
        older.iter().chain(newest).copied()
    }
}

#[inline(always)]
fn summary_of<N: Number>(values: &[N::Native]) -> Result<Summary<N>, Overflow> {
    values.iter().try_fold(Summary::default(), |summary, &value| summary.with(value))
}

impl<N: Number> Kernel for Windows<N> {
    type Slot = Window<N>;

    fn process(&self, table: &mut Table<Window<N>>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let mut summaries = SummaryColumns::<N>::new(&self.types, &self.needed[1..], rows.slots.len());
        let (mut lengths, mut items) = (Needed::new(self.needed[0], rows.slots.len()), vec![]);
        for (row, (&slot, value)) in rows.slots.iter().zip(rows.arguments[0].as_primitive::<N>()).enumerate() {
            if let Some((_, window)) = table.look_ahead(rows.slots, row) {
                window.prefetch();
            }
            table.update(self, slot, |window| {
                if !self.exclude_current {
                    window.add(value, self.size)?;
                }
                summaries.push(window.summary()?, window.ring.len() as i64);
                lengths.push(|| {
                    items.extend(window.values());
                    window.ring.len()
                });
                if self.exclude_current { window.add(value, self.size) } else { Ok(()) }
            })?;
            if items.len() > MOST_LISTED {
                return exec_err!(
                    "window_values holds over {MOST_LISTED} values in one step; lower --step-rows or size"
                );
            }
        }
        let values = lengths.finish(|lengths| list_of::<N>(lengths, items, &self.types.given))?;
        Ok([values].into_iter().chain(summaries.finish()?).collect())
    }

    fn save(&self, slots: &[&Window<N>]) -> Result<Vec<ArrayRef>> {
        let lengths = slots.iter().map(|window| window.ring.len()).collect();
        let items = slots.iter().flat_map(|window| window.values()).collect();
        let in_newest = Int64Array::from_iter_values(slots.iter().map(|window| window.next as i64));
        Ok(vec![list_of::<N>(lengths, items, &self.types.input)?, Arc::new(in_newest)])
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<Window<N>>> {
        let lists = columns[0].as_list::<i32>();
        let items = lists.values().as_primitive::<N>().values();
        let windows =
            lists.offsets().windows(2).zip(columns[1].as_primitive::<Int64Type>().values()).map(|(ends, &next)| {
                let (values, next) = (&items[ends[0] as usize..ends[1] as usize], next as usize);
                if next >= self.size || (values.len() != next && values.len() != self.size) {
                    return exec_err!("its saved state is for another size");
                }
                let (older, newest) = values.split_at(values.len() - next);
                let mut window = Window { ring: [newest, older].concat(), next, ..Window::default() };
                if self.size > SHORT {
                    window.summarise()?;
                }
                Ok(window)
            });
        windows.collect()
    }

    fn heap_bytes(window: &Window<N>) -> usize {
        let blocks = |blocks: &Blocks<N>| size_of::<Blocks<N>>() + blocks.endings.capacity() * size_of::<Summary<N>>();
        window.ring.capacity() * size_of::<N::Native>() + window.blocks.as_deref().map_or(0, blocks)
    }
}

/// The most items in the lists of one batch, well within what their 32-bit offsets can count.
const MOST_LISTED: usize = 1 << 29;

fn list_of<N: Number>(lengths: Vec<usize>, items: Vec<N::Native>, item_type: &DataType) -> Result<ArrayRef> {
    let field = Arc::new(Field::new_list_field(item_type.clone(), true));
    let items = array_of::<N>(items, None, item_type)?;
    Ok(Arc::new(ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), items, None)?))
}
