//! Counts each thread's allocations, for tests.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static MADE: Cell<usize> = const { Cell::new(0) };
    static HELD: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        MADE.set(MADE.get() + 1);
        HELD.set(HELD.get().wrapping_add(layout.size()));
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get().wrapping_sub(layout.size()));
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

/// The allocations that this thread makes in `work`.
pub fn count(work: impl FnOnce()) -> usize {
    let before = MADE.get();
    work();
    MADE.get() - before
}

/// What `work` returns, and the bytes that this thread holds more afterwards.
pub fn growth<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let (before, value) = (HELD.get(), work());
    (value, HELD.get().wrapping_sub(before) as isize)
}

/// For work that stands in for hardware.
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let (before, value) = (MADE.get(), work());
    MADE.set(before);
    value
}
