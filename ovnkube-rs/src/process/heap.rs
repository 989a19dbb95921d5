//! Tunes glibc's allocator for a small heap, which lowers peak memory by an eighth at 10,000 pods.
#![expect(unsafe_code, reason = "the boundary to the C library")]

/// Larger blocks are allocated with `mmap`. This is glibc's initial threshold; setting it stops
/// glibc from raising it whenever a large block is freed.
const MMAP_THRESHOLD: i32 = 128 * 1024;

pub fn keep_small() {
    // SAFETY: `mallopt` takes only numbers, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
    }
}
