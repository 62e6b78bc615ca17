//! Large blocks that grow, as the columns of a state do. Each has a mapping of its own, which Linux extends without a
//! copy, so only the added pages are touched.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr::null_mut;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE};

const LEAST: usize = 4 << 20;
const HUGE_PAGE: usize = 2 << 20;

unsafe extern "C" {
    fn mi_is_in_heap_region(block: *const c_void) -> bool;
}

fn length(size: usize) -> usize {
    size.next_multiple_of(HUGE_PAGE)
}

/// Whether a block that is resized to `size` belongs here.
#[inline(always)]
pub fn suits(layout: Layout, size: usize) -> bool {
    size >= LEAST && layout.align() <= 4096
}

/// Whether `block` is one of these, and not mimalloc's.
#[inline(always)]
pub fn holds(block: *mut u8, layout: Layout) -> bool {
    // SAFETY: the call takes any address, and does not read from it.
    layout.size() >= LEAST && !unsafe { mi_is_in_heap_region(block.cast()) }
}

/// Null if there is no memory.
pub fn new(size: usize) -> *mut u8 {
    // SAFETY: a new mapping overlaps nothing, and the advice changes no contents.
    unsafe {
        let block = libc::mmap(null_mut(), length(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if block == MAP_FAILED {
            return null_mut();
        }
        libc::madvise(block, length(size), libc::MADV_HUGEPAGE);
        block.cast()
    }
}

/// # Safety
///
/// `block` must be one of these, of the size `from`. It is gone unless the result is null.
pub unsafe fn resize(block: *mut u8, from: usize, to: usize) -> *mut u8 {
    let moved = unsafe { libc::mremap(block.cast(), length(from), length(to), libc::MREMAP_MAYMOVE) };
    if moved == MAP_FAILED { null_mut() } else { moved.cast() }
}

/// # Safety
///
/// `block` must be one of these, of this `size`.
pub unsafe fn free(block: *mut u8, size: usize) {
    unsafe { libc::munmap(block.cast(), length(size)) };
}
