//! The containers beneath every operator. All address their entries by dense `u32` slots and know what changed
//! since the last snapshot.

mod arena;
mod cells;
mod column;
mod index;
mod keys;
mod order;
mod pile;
mod rows;
mod saving;
mod slots;
mod sorted;
#[cfg(test)]
mod tests;
mod timers;

pub use cells::{Cell, Cells, Codec};
pub use column::Column;
pub use index::prefetch;
pub use keys::{Interned, KeyTable, shard_of_rows};
pub use order::by_time;
pub use pile::Pile;
pub use rows::{RowSet, RowStore, SortKey};
pub use saving::{Purpose, Restored, SavedRows, Saver};
pub use slots::{ABSENT, Slots, entry};
pub use sorted::{Finger, Sorted, SortedSlots, Tagged};
pub use timers::Timers;
