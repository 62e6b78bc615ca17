//! The functions whose value is that of one row of the frame: min, max, first, last, nth, lag and lead.

use arrow::array::ArrayRef;
use arrow::compute::interleave;
use arrow::datatypes::DataType;

use super::kernel::{Argument, Kernel, Run};
use super::summaries::{Moving, Summary};
use crate::error::Result;
use crate::operators::kept::restored_column;
use crate::state::{ABSENT, Cell, Column, Restored, RowStore};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pick {
    Min,
    Max,
    FirstNotNull,
    LastNotNull,
    /// Counted from 0.
    Nth(i64),
    Last,
}

impl Pick {
    /// Whether the `later` value, at `position` in the frame, takes the place of the one picked so far.
    #[inline]
    fn prefers(self, picked: Cell<'_>, later: Cell<'_>, position: i64) -> bool {
        match self {
            Self::Nth(wanted) => position == wanted,
            Self::Last => true,
            _ if later == Cell::Null || picked == Cell::Null => later != Cell::Null,
            Self::Min => later < picked,
            Self::Max => later > picked,
            Self::FirstNotNull => false,
            Self::LastNotNull => true,
        }
    }

    /// `column` is the argument's, and `default` the column for when there is no such row.
    pub fn kernel(
        self,
        column: usize,
        filter: Option<usize>,
        default: Option<usize>,
        data_type: &DataType,
        running: bool,
    ) -> Result<Box<dyn Kernel>> {
        let (argument, values) = (Argument { column: Some(column), filter }, Values::new(data_type)?);
        Ok(match self {
            _ if running => Box::new(Running { pick: self, argument, picked: Column::new(data_type)?, values }),
            Self::Nth(_) | Self::Last => {
                Box::new(Placed { pick: self, column, default, slots: Vec::new(), own: Vec::new() })
            }
            _ => Moving::boxed(Best { pick: self, column }, argument, false),
        })
    }
}

struct Values {
    column: Column,
    count: u32,
}

impl Values {
    fn new(data_type: &DataType) -> Result<Self> {
        Ok(Self { column: Column::new(data_type)?, count: 0 })
    }

    #[inline]
    fn push(&mut self, cell: Cell<'_>) {
        self.column.put(self.count, cell);
        self.count += 1;
    }

    fn finish(&mut self) -> Result<ArrayRef> {
        let Self { column, count } = std::mem::replace(self, Self::new(self.column.data_type())?);
        column.read(&(0..count).collect::<Vec<_>>())
    }
}

/// Over frames that start unbounded, whose rows are not kept.
struct Running {
    pick: Pick,
    argument: Argument,
    /// By key.
    picked: Column,
    values: Values,
}

impl Kernel for Running {
    fn evaluate(&mut self, run: &Run<'_>) -> Result<()> {
        let (part, mut reached) = (&run.part, run.reached);
        for span in run.spans {
            for position in reached..span.to {
                let later = self.argument.get(part.store, part.slot(position));
                if self.pick.prefers(self.picked.get(part.key), later, position) {
                    self.picked.put(part.key, later);
                }
            }
            reached = span.to;
            self.values.push(self.picked.get(part.key));
        }
        Ok(())
    }

    fn finish(&mut self, _: &RowStore) -> Result<ArrayRef> {
        self.values.finish()
    }

    fn reset(&mut self, key: u32) {
        self.picked.clear(key);
    }

    fn save(&mut self, keys: &[u32]) -> Result<Vec<(String, ArrayRef)>> {
        Ok(vec![("value".into(), self.picked.read(keys)?)])
    }

    fn restore(&mut self, keys: &[u32], rows: &mut Restored) -> Result<()> {
        self.picked.write(keys, &restored_column(rows)?)
    }

    fn bytes(&self) -> usize {
        self.picked.bytes()
    }
}

/// The row at a fixed place in a moving frame.
struct Placed {
    pick: Pick,
    column: usize,
    default: Option<usize>,
    /// For each row, the one picked or [`ABSENT`], and with a default also itself.
    slots: Vec<u32>,
    own: Vec<u32>,
}

impl Kernel for Placed {
    fn evaluate(&mut self, run: &Run<'_>) -> Result<()> {
        for (span, own) in run.spans.iter().zip(run.first..) {
            let position =
                if let Pick::Nth(offset) = self.pick { span.from.saturating_add(offset) } else { span.to - 1 };
            self.slots.push(if (span.from..span.to).contains(&position) { run.part.slot(position) } else { ABSENT });
            if self.default.is_some() {
                self.own.push(run.part.slot(own));
            }
        }
        Ok(())
    }

    fn finish(&mut self, store: &RowStore) -> Result<ArrayRef> {
        let (slots, own) = (std::mem::take(&mut self.slots), std::mem::take(&mut self.own));
        let picked = store.columns[self.column].read(&slots)?;
        let Some(default) = self.default else { return Ok(picked) };
        let sources: Vec<_> = slots.iter().enumerate().map(|(row, &slot)| (usize::from(slot == ABSENT), row)).collect();
        Ok(interleave(&[picked.as_ref(), store.columns[default].read(&own)?.as_ref()], &sources)?)
    }
}

/// The slot of the best row of a moving frame.
struct Best {
    pick: Pick,
    column: usize,
}

impl Summary for Best {
    type State = Option<u32>;

    fn of(&self, cell: Cell<'_>, slot: u32) -> Option<u32> {
        (cell != Cell::Null).then_some(slot)
    }

    fn merge(&self, store: &RowStore, earlier: Option<u32>, later: Option<u32>) -> Option<u32> {
        let column = &store.columns[self.column];
        match (earlier, later) {
            (Some(a), Some(b)) if self.pick.prefers(column.get(a), column.get(b), 0) => later,
            _ => earlier.or(later),
        }
    }

    fn finish(&self, store: &RowStore, slots: &[Option<u32>]) -> Result<ArrayRef> {
        store.columns[self.column].read(&slots.iter().map(|slot| slot.unwrap_or(ABSENT)).collect::<Vec<_>>())
    }
}
