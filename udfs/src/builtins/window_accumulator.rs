//! `window_accumulator`: aggregates over each key's last few values.
//!
//! A key's values are cut into blocks of `size`, so a window is the end of one block and the start of the next. When a
//! block fills, each of its endings is summarised once; a window then merges two summaries. Nothing is ever subtracted,
//! so a huge float leaves no trace once it is out of the window. A short window is just added up afresh, which is
//! quicker than fetching summaries from memory.

use std::hint::select_unpredictable;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::{Result, exec_err};

use super::number::{Number, NumberTypes, array_of, with_number};
use super::totals::{Needed, Overflow, Summary, SummaryColumns, blocks};
use crate::slots::{Kernel, Slots, Table, prefetch, prefetch_one};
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
        let windows = Settings { types: kept, size, exclude_current };
        let binding = with_number!(types, N => match size {
            ..=IN_PLACE => windows.binding::<N, Short<N>>(),
            _ => windows.binding::<N, Long<N>>(),
        }.columns([list].into_iter().chain(SummaryColumns::<N>::column_types(&types))));
        let values = DataType::new_list(types.input.clone(), true);
        Ok(binding.arguments([types.input]).state([("values", values), ("in_newest_block", DataType::Int64)]))
    }
}

#[derive(Clone)]
struct Settings {
    types: NumberTypes,
    size: usize,
    exclude_current: bool,
}

impl Settings {
    fn binding<N: Number, W: Window<N>>(self) -> Binding {
        Binding::new(move |needed| {
            Slots::new(Windows::<N, W> { settings: self.clone(), needed: needed.into(), kinds: PhantomData })
        })
    }
}

struct Windows<N, W> {
    settings: Settings,
    needed: Vec<bool>,
    kinds: PhantomData<(N, W)>,
}

/// One key's last values.
trait Window<N: Number>: Default + Send + 'static {
    /// From its [`ring`](Self::ring).
    fn new(ring: Vec<N::Native>, next: usize, size: usize) -> Result<Self, Overflow>;

    /// Up to `size` values: the newest block before the position given, what is left of the older one from there on.
    fn ring(&self) -> (&[N::Native], usize);

    fn add(&mut self, value: N::Native, size: usize) -> Result<(), Overflow>;

    fn summary(&self) -> Result<Summary<N>, Overflow>;

    /// Fetches what the next value will touch, outside the slot.
    fn prefetch(&self) {}

    fn heap_bytes(&self) -> usize {
        0
    }

    fn values(&self) -> impl Iterator<Item = N::Native> {
        let (ring, next) = self.ring();
        ring[next..].iter().chain(&ring[..next]).copied()
    }
}

/// The longest window that lies in its slot, which for 64-bit values is then two cache lines.
const IN_PLACE: usize = 15;
/// The longest window that is added up afresh for each row.
const SHORT: usize = 24;

#[repr(align(64))]
struct Short<N: Number> {
    ring: [N::Native; IN_PLACE],
    length: u8,
    next: u8,
}

impl<N: Number> Default for Short<N> {
    fn default() -> Self {
        Self { ring: Default::default(), length: 0, next: 0 }
    }
}

impl<N: Number> Window<N> for Short<N> {
    fn new(ring: Vec<N::Native>, next: usize, _: usize) -> Result<Self, Overflow> {
        let mut window = Self { length: ring.len() as u8, next: next as u8, ..Self::default() };
        window.ring[..ring.len()].copy_from_slice(&ring);
        Ok(window)
    }

    #[inline(always)]
    fn ring(&self) -> (&[N::Native], usize) {
        (&self.ring[..self.length.into()], self.next.into())
    }

    #[inline(always)]
    fn add(&mut self, value: N::Native, size: usize) -> Result<(), Overflow> {
        self.ring[usize::from(self.next)] = value;
        self.length = self.length.max(self.next + 1);
        self.next = select_unpredictable(usize::from(self.next) + 1 == size, 0, self.next + 1);
        Ok(())
    }

    #[inline(always)]
    fn summary(&self) -> Result<Summary<N>, Overflow> {
        summary_of(self.ring().0)
    }
}

struct Long<N: Number> {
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

impl<N: Number> Default for Long<N> {
    fn default() -> Self {
        Self { ring: vec![], next: 0, blocks: None }
    }
}

impl<N: Number> Long<N> {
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
}

impl<N: Number> Window<N> for Long<N> {
    fn new(ring: Vec<N::Native>, next: usize, size: usize) -> Result<Self, Overflow> {
        let mut window = Self { ring, next, blocks: None };
        if size > SHORT {
            window.summarise()?;
        }
        Ok(window)
    }

    #[inline(always)]
    fn ring(&self) -> (&[N::Native], usize) {
        (&self.ring, self.next)
    }

    #[inline(always)]
    fn add(&mut self, value: N::Native, size: usize) -> Result<(), Overflow> {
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

    #[inline(always)]
    fn summary(&self) -> Result<Summary<N>, Overflow> {
        let Some(blocks) = &self.blocks else { return summary_of(&self.ring) };
        blocks.endings.get(self.next).map_or(Ok(blocks.newest), |ending| ending.merge(blocks.newest))
    }

    #[inline(always)]
    fn prefetch(&self) {
        if let Some(blocks) = &self.blocks {
            prefetch(&self.ring[self.next.saturating_sub(1)..self.next]);
            prefetch_one(&**blocks);
        } else {
            prefetch(&self.ring);
            prefetch(&self.ring[self.ring.len().saturating_sub(1)..]);
        }
    }

    fn heap_bytes(&self) -> usize {
        let blocks = |blocks: &Blocks<N>| size_of::<Blocks<N>>() + blocks.endings.capacity() * size_of::<Summary<N>>();
        self.ring.capacity() * size_of::<N::Native>() + self.blocks.as_deref().map_or(0, blocks)
    }
}

#[inline(always)]
fn summary_of<N: Number>(values: &[N::Native]) -> Result<Summary<N>, Overflow> {
    values.iter().try_fold(Summary::default(), |summary, &value| summary.with(value))
}

impl<N: Number, W: Window<N>> Kernel for Windows<N, W> {
    type Slot = W;

    fn process(&self, table: &mut Table<W>, rows: &Rows<'_>, _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        let Settings { ref types, size, exclude_current } = self.settings;
        let mut summaries = SummaryColumns::<N>::new(types, &self.needed[1..], rows.slots.len());
        let (mut lengths, mut items, mut listed) = (Needed::new(self.needed[0], rows.slots.len()), vec![], 0);
        let work = |row: usize, value: Option<N::Native>| {
            table.look_further(rows.slots, row, |_, window| window.prefetch());
            table.update(self, rows.slots[row], |window| {
                if let (Some(value), false) = (value, exclude_current) {
                    window.add(value, size)?;
                }
                let shown = (window.summary()?, window.ring().0.len() as i64, 0.0);
                if self.needed[0] && items.len() <= MOST_LISTED {
                    items.extend(window.values());
                }
                if let (Some(value), true) = (value, exclude_current) {
                    window.add(value, size)?;
                }
                Ok(shown)
            })
        };
        blocks(rows.arguments[0].as_primitive::<N>(), work, |block| {
            summaries.extend(block);
            lengths.extend(block.counts().iter().map(|&count| count as usize).inspect(|count| listed += count));
            if listed > MOST_LISTED {
                return exec_err!(
                    "window_values holds over {MOST_LISTED} values in one step; lower --step-rows or size"
                );
            }
            Ok(())
        })?;
        let values = lengths.finish(|lengths| list_of::<N>(lengths, items, &types.given))?;
        Ok([values].into_iter().chain(summaries.finish()?).collect())
    }

    fn save(&self, slots: &[&W]) -> Result<Vec<ArrayRef>> {
        let lengths = slots.iter().map(|window| window.ring().0.len()).collect();
        let items = slots.iter().flat_map(|window| window.values()).collect();
        let in_newest = Int64Array::from_iter_values(slots.iter().map(|window| window.ring().1 as i64));
        Ok(vec![list_of::<N>(lengths, items, &self.settings.types.input)?, Arc::new(in_newest)])
    }

    fn load(&self, columns: &[ArrayRef], _: usize) -> Result<Vec<W>> {
        let (lists, size) = (columns[0].as_list::<i32>(), self.settings.size);
        let items = lists.values().as_primitive::<N>().values();
        let windows =
            lists.offsets().windows(2).zip(columns[1].as_primitive::<Int64Type>().values()).map(|(ends, &next)| {
                let (values, next) = (&items[ends[0] as usize..ends[1] as usize], next as usize);
                if next >= size || (values.len() != next && values.len() != size) {
                    return exec_err!("its saved state is for another size");
                }
                let (older, newest) = values.split_at(values.len() - next);
                Ok(W::new([newest, older].concat(), next, size)?)
            });
        windows.collect()
    }

    fn heap_bytes(window: &W) -> usize {
        window.heap_bytes()
    }
}

/// The most items in the lists of one batch, well within what their 32-bit offsets can count.
const MOST_LISTED: usize = 1 << 29;

fn list_of<N: Number>(lengths: Vec<usize>, items: Vec<N::Native>, item_type: &DataType) -> Result<ArrayRef> {
    let field = Arc::new(Field::new_list_field(item_type.clone(), true));
    let items = array_of::<N>(items, None, item_type)?;
    Ok(Arc::new(ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), items, None)?))
}
