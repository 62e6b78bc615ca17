//! The state that most operators have: one value for each slot, in a flat vector.

use arrow::array::ArrayRef;
use datafusion::common::Result;

use crate::{CallState, Emitter, Rows, Timer};

/// An operator's logic over one `Slot` for each key. [`Slots`] makes it a [`CallState`].
pub(crate) trait Kernel: Send {
    /// One key's state; the default is fresh.
    type Slot: Default + Send;

    /// As [`CallState::process`].
    fn process(&self, table: &mut Table<Self::Slot>, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>>;

    /// As [`CallState::fire`].
    fn fire(&self, _: &mut Table<Self::Slot>, _: &[Timer], _: &mut Emitter) -> Result<Vec<ArrayRef>> {
        Ok(vec![])
    }

    fn save(&self, slots: &[&Self::Slot]) -> Result<Vec<ArrayRef>>;

    fn load(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<Self::Slot>>;

    /// What a slot holds outside the vector. A kernel with such slots changes them through [`Table::update`].
    fn heap_bytes(_: &Self::Slot) -> usize {
        0
    }
}

/// The slots, and a running total of their heap memory.
pub(crate) struct Table<S> {
    pub slots: Vec<S>,
    heap: usize,
}

#[inline(always)]
fn prefetch_line<T>(_start: *const T, _offset: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it neither reads a value nor faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_start.cast::<i8>().wrapping_add(_offset));
    }
}

/// Asks the processor to fetch `items`, which are about to be used.
#[inline(always)]
pub(crate) fn prefetch<T>(items: &[T]) {
    (0..size_of_val(items)).step_by(64).for_each(|offset| prefetch_line(items.as_ptr(), offset));
}

/// Likewise for one item, which need not exist.
#[inline(always)]
pub(crate) fn prefetch_one<T>(item: *const T) {
    (0..size_of::<T>()).step_by(64).for_each(|offset| prefetch_line(item, offset));
    if !size_of::<T>().is_power_of_two() {
        // It may lie across one line more.
        prefetch_line(item, size_of::<T>().saturating_sub(1));
    }
}

impl<S> Table<S> {
    /// With many keys a row's time goes in waiting for its state. This fetches the slot of a row well after `row`.
    /// It is asked row by row, since the processor drops such requests when many come at once.
    #[inline(always)]
    pub fn look_ahead(&self, slots: &[u32], row: usize) {
        self.look_further(slots, row, |_, _| {});
    }

    /// Also gives `fetch` a nearer row and its slot, which has come by now, so that it can fetch what that points to.
    #[inline(always)]
    pub fn look_further(&self, slots: &[u32], row: usize, fetch: impl Fn(usize, &S)) {
        const ROWS: usize = 16;
        let Some(&far) = slots.get(row + 2 * ROWS) else { return };
        prefetch_one(self.slots.as_ptr().wrapping_add(far as usize));
        if let Some(near) = slots.get(row + ROWS).and_then(|&near| self.slots.get(near as usize)) {
            fetch(row + ROWS, near);
        }
    }

    /// Changes a slot, keeping count of its heap memory.
    #[inline(always)]
    pub fn update<K: Kernel<Slot = S>, T>(&mut self, _: &K, slot: u32, change: impl FnOnce(&mut S) -> T) -> T {
        let state = &mut self.slots[slot as usize];
        let before = K::heap_bytes(state);
        let result = change(state);
        self.heap = self.heap + K::heap_bytes(state) - before;
        result
    }
}

pub(crate) struct Slots<K: Kernel> {
    kernel: K,
    table: Table<K::Slot>,
}

impl<K: Kernel> Slots<K> {
    pub fn new(kernel: K) -> Self {
        Self { kernel, table: Table { slots: vec![], heap: 0 } }
    }
}

impl<K: Kernel> CallState for Slots<K> {
    fn grow(&mut self, slots: usize) {
        self.table.slots.resize_with(slots, Default::default);
    }

    fn process(&mut self, rows: &Rows<'_>, emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        self.kernel.process(&mut self.table, rows, emitter)
    }

    fn fire(&mut self, timers: &[Timer], emitter: &mut Emitter) -> Result<Vec<ArrayRef>> {
        self.kernel.fire(&mut self.table, timers, emitter)
    }

    fn reset(&mut self, slots: &[u32]) {
        for &slot in slots {
            self.table.update(&self.kernel, slot, |state| *state = Default::default());
        }
    }

    fn save(&self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        self.kernel.save(&slots.iter().map(|&slot| &self.table.slots[slot as usize]).collect::<Vec<_>>())
    }

    fn load(&mut self, slots: &[u32], columns: &[ArrayRef]) -> Result<()> {
        for (&slot, loaded) in slots.iter().zip(self.kernel.load(columns, slots.len())?) {
            self.table.update(&self.kernel, slot, |state| *state = loaded);
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.table.slots.capacity() * size_of::<K::Slot>() + self.table.heap
    }
}

/// Implements [`Kernel::save`] and [`Kernel::load`] for a slot that is a [`Record`](crate::Record).
macro_rules! saved_as_record {
    () => {
        fn save(&self, slots: &[&Self::Slot]) -> datafusion::common::Result<Vec<arrow::array::ArrayRef>> {
            Ok($crate::Record::write_rows(slots.iter().copied().map(Some)))
        }

        fn load(&self, columns: &[arrow::array::ArrayRef], rows: usize) -> datafusion::common::Result<Vec<Self::Slot>> {
            $crate::record::read_state(columns, rows)
        }
    };
}
pub(crate) use saved_as_record;
