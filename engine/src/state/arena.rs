//! The text and bytes of a column. Long values lie in chunks that never move, which reading can share, not copy.

use arrow::array::{BinaryViewArray, make_view};
use arrow::buffer::{Buffer, NullBuffer};

use super::cells::{BytesBuilder, INLINE, Values};
use super::{ABSENT, prefetch};

const LARGEST_CHUNK: usize = 256 << 10;
/// A batch that brings this much ends its chunk, so that its values can be shared at once.
const WORTH_SEALING: usize = 16 << 10;

#[derive(Debug, Default)]
struct Chunk {
    /// `None` while it is being filled, and once it is free.
    sealed: Option<Buffer>,
    /// The bytes of it that are in use.
    live: usize,
}

#[derive(Debug, Default)]
pub struct Arena {
    /// As in Arrow, with a chunk's number for the buffer's.
    views: Vec<[u8; 16]>,
    chunks: Vec<Chunk>,
    free_chunks: Vec<u32>,
    /// The number of the chunk that is being filled, if `filling` is not empty.
    open: u32,
    filling: Vec<u8>,
    /// The bytes of long values in use, and those of all sealed chunks.
    live: usize,
    sealed: usize,
}

#[inline]
fn length(view: u128) -> usize {
    view as u32 as usize
}

#[inline]
fn chunk(view: u128) -> usize {
    (view >> 64) as u32 as usize
}

/// The same value in another place.
#[inline]
fn moved(view: u128, chunk: u32, offset: u32) -> u128 {
    u128::from(view as u64) | u128::from(chunk) << 64 | u128::from(offset) << 96
}

impl Arena {
    pub fn grow(&mut self, end: usize) {
        self.views.resize(end, [0; 16]);
    }

    #[inline]
    pub fn prefetch(&self, slot: usize) {
        prefetch(&self.views, slot);
    }

    /// Fetches the start of a long value, whose view should be in the cache by now.
    #[inline]
    pub fn prefetch_value(&self, slot: usize) {
        if slot < self.views.len() {
            prefetch(self.get(slot), 0);
        }
    }

    #[inline]
    pub fn get(&self, slot: usize) -> &[u8] {
        let view = u128::from_le_bytes(self.views[slot]);
        if length(view) <= INLINE { &self.views[slot][4..4 + length(view)] } else { self.long_value(view) }
    }

    #[inline]
    fn long_value(&self, view: u128) -> &[u8] {
        let bytes = self.chunks[chunk(view)].sealed.as_deref().unwrap_or(&self.filling);
        &bytes[(view >> 96) as usize..][..length(view)]
    }

    #[inline]
    pub fn put(&mut self, slot: usize, value: &[u8]) {
        self.release(slot);
        let view = make_view(value, 0, 0);
        self.views[slot] = if value.len() <= INLINE { view } else { self.append(view, value) }.to_le_bytes();
    }

    pub fn write(&mut self, slots: &[u32], values: &BinaryViewArray, nulls: Option<&NullBuffer>) {
        let mut added = 0;
        for (row, (&slot, &view)) in slots.iter().zip(values.views()).enumerate() {
            self.release(slot as usize);
            let mut view = if nulls.is_some_and(|nulls| nulls.is_null(row)) { 0 } else { view };
            if length(view) > INLINE {
                added += length(view);
                view = self.append(view, values.value(row));
            }
            self.views[slot as usize] = view.to_le_bytes();
        }
        if added >= WORTH_SEALING {
            self.seal();
        }
    }

    /// Keeps the long value of `view`, and gives its new view.
    #[inline]
    fn append(&mut self, view: u128, value: &[u8]) -> u128 {
        if self.filling.capacity() - self.filling.len() < value.len() {
            self.begin_chunk(value.len());
        }
        let offset = self.filling.len() as u32;
        self.filling.extend_from_slice(value);
        self.chunks[self.open as usize].live += value.len();
        self.live += value.len();
        moved(view, self.open, offset)
    }

    #[cold]
    fn begin_chunk(&mut self, least: usize) {
        self.seal();
        self.filling = Vec::with_capacity((self.live / 4).clamp(256, LARGEST_CHUNK).max(least));
        self.open = self.free_chunks.pop().unwrap_or_else(|| {
            self.chunks.push(Chunk::default());
            self.chunks.len() as u32 - 1
        });
    }

    fn seal(&mut self) {
        let mut bytes = std::mem::take(&mut self.filling);
        if bytes.is_empty() {
            return;
        }
        if self.chunks[self.open as usize].live == 0 {
            return self.free_chunks.push(self.open);
        }
        bytes.shrink_to_fit();
        self.sealed += bytes.len();
        self.chunks[self.open as usize].sealed = Some(bytes.into());
    }

    /// Frees the memory of a long value.
    #[inline]
    pub fn release(&mut self, slot: usize) {
        if self.live == 0 {
            return;
        }
        let view = self.views.get(slot).map_or(0, |&view| u128::from_le_bytes(view));
        if length(view) <= INLINE {
            return;
        }
        self.views[slot] = [0; 16];
        self.live -= length(view);
        let own = &mut self.chunks[chunk(view)];
        own.live -= length(view);
        if own.live == 0
            && let Some(bytes) = own.sealed.take()
        {
            self.sealed -= bytes.len();
            self.free_chunks.push(chunk(view) as u32);
        }
        // Counting the views too keeps the cost of the scan in proportion to the garbage.
        if self.sealed > 2 * self.live + 4 * self.views.len() + 4096 {
            self.compact();
        }
    }

    #[cold]
    fn compact(&mut self) {
        let mut kept = Self { views: std::mem::take(&mut self.views), ..Self::default() };
        for slot in 0..kept.views.len() {
            let view = u128::from_le_bytes(kept.views[slot]);
            if length(view) > INLINE {
                kept.views[slot] = kept.append(view, self.long_value(view)).to_le_bytes();
            }
        }
        *self = kept;
    }

    pub fn read(&self, slots: &[u32]) -> Values {
        let views =
            || slots.iter().map(|&slot| self.views.get(slot as usize).map_or(0, |&view| u128::from_le_bytes(view)));
        if self.live == 0 {
            return BytesBuilder::of_inline(views().collect());
        }
        // Each chunk's place among the shared ones. Few values do not pay for a list of many chunks.
        let mut places = vec![ABSENT; if 8 * slots.len() >= self.chunks.len() { self.chunks.len() } else { 0 }];
        let (mut shared, mut held, mut wanted, mut copied) = (Vec::new(), 0, 0, 0);
        for view in views().filter(|&view| length(view) > INLINE) {
            wanted += length(view);
            match (places.get_mut(chunk(view)), &self.chunks[chunk(view)].sealed) {
                (Some(place), Some(bytes)) if *place == ABSENT => {
                    *place = shared.len() as u32;
                    held += bytes.len();
                    shared.push(bytes.clone());
                }
                (Some(_), Some(_)) => {}
                _ => copied += length(view),
            }
        }
        // Whoever keeps the result must not hold much more than it needs.
        if held > 2 * wanted {
            (places, shared, copied) = (Vec::new(), Vec::new(), wanted);
        }
        let mut builder = BytesBuilder::sharing(shared, slots.len(), copied);
        for view in views() {
            match places.get(chunk(view)) {
                _ if length(view) <= INLINE => builder.push_view(view),
                None | Some(&ABSENT) => builder.push_long(self.long_value(view)),
                Some(&place) => builder.push_view(moved(view, place, (view >> 96) as u32)),
            }
        }
        builder.finish()
    }

    pub fn bytes(&self) -> usize {
        16 * self.views.capacity() + size_of::<Chunk>() * self.chunks.capacity() + self.filling.capacity() + self.sealed
    }
}
