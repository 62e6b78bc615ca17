//! The memory allocator, which trades memory for speed unless there is a limit.

use std::ffi::{c_int, c_long};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

unsafe extern "C" {
    fn mi_option_set(option: c_int, value: c_long);
}

/// `mi_option_purge_delay`, in milliseconds. Its number is the same in mimalloc 2 and 3.
const PURGE_DELAY: c_int = 15;

/// Gives freed memory back promptly, and takes no huge pages, so that the process is about as large as what it holds.
pub fn be_frugal() {
    // SAFETY: both calls only set a number, which later allocations read.
    unsafe {
        mi_option_set(PURGE_DELAY, 10);
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0);
    }
}
