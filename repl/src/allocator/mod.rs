//! The memory allocator, which trades memory for speed unless there is a limit.

#[cfg(target_os = "linux")]
mod mapped;

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_long};
use std::sync::atomic::{AtomicBool, Ordering};

use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: FewSizes = FewSizes;

static IS_FRUGAL: AtomicBool = AtomicBool::new(false);

/// mimalloc, with the sizes that columns have rounded up to a few.
///
/// For each thread and each of its own many sizes it sets aside megabytes, which a huge page makes resident at the first
/// touch. Having those zeroed would be much of the time of a short run.
struct FewSizes;

/// A little under sizes that mimalloc has, so that aligning a block does not take it to the next. They lie just above
/// powers of two, which is what full batches ask for. A block of the last size has a page of its own.
const SIZES: [usize; 6] =
    [(20 << 10) - 256, (40 << 10) - 256, (80 << 10) - 256, (160 << 10) - 256, (320 << 10) - 256, 520 << 10];
const SMALL: usize = 10 << 10;

#[inline(always)]
fn rounded(size: usize) -> usize {
    if size <= SMALL || IS_FRUGAL.load(Ordering::Relaxed) {
        return size;
    }
    SIZES.into_iter().find(|&larger| larger >= size).unwrap_or(size)
}

// SAFETY: mimalloc gives at least the size that is asked for, and knows the size of a block by its address.
unsafe impl GlobalAlloc for FewSizes {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { MiMalloc.alloc(Layout::from_size_align_unchecked(rounded(layout.size()), layout.align())) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if rounded(layout.size()) == layout.size() {
            return unsafe { MiMalloc.alloc_zeroed(layout) };
        }
        let block = unsafe { self.alloc(layout) };
        if !block.is_null() {
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        #[cfg(target_os = "linux")]
        match (mapped::holds(block, layout), mapped::suits(layout, size)) {
            (true, true) => return unsafe { mapped::resize(block, layout.size(), size) },
            (false, is_large) if !is_large || size <= layout.size() => {}
            (_, is_large) => unsafe {
                let wanted = Layout::from_size_align_unchecked(size, layout.align());
                let moved = if is_large { mapped::new(size) } else { self.alloc(wanted) };
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                    self.dealloc(block, layout);
                }
                return moved;
            },
        }
        unsafe { MiMalloc.realloc(block, layout, rounded(size)) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        #[cfg(target_os = "linux")]
        if mapped::holds(block, layout) {
            return unsafe { mapped::free(block, layout.size()) };
        }
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

unsafe extern "C" {
    fn mi_option_set(option: c_int, value: c_long);
}

/// `mi_option_purge_delay`, in milliseconds. Its number is the same in mimalloc 2 and 3.
const PURGE_DELAY: c_int = 15;

/// Gives freed memory back promptly, and takes no huge pages, so that the process is about as large as what it holds.
pub fn be_frugal() {
    IS_FRUGAL.store(true, Ordering::Relaxed);
    // SAFETY: both calls only set a number, which later allocations read.
    unsafe {
        mi_option_set(PURGE_DELAY, 10);
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_block_keeps_its_contents_through_every_size() {
        let mut values = Vec::<u64>::new();
        for count in [100, 3000, 40_000, 600_000, 700_000, 3_000_000, 600_000, 5000, 10] {
            values.truncate(count);
            values.reserve_exact(count - values.len());
            values.extend(values.len() as u64..count as u64);
            values.shrink_to_fit();
            assert!(values.iter().copied().eq(0..count as u64));
            assert!(vec![0_u8; count].iter().all(|&byte| byte == 0));
        }
    }
}
