//! Gives freed memory back to the system.
//!
//! Left alone, glibc keeps most of a burst for good: whatever lies below a block that is still in
//! use, and up to 64 MiB for each thread above that.

use std::io;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code, reason = "only the C library can be told this")]
pub fn give_back_when_free() -> io::Result<()> {
    /// Larger blocks get a mapping of their own, and a thread keeps no more at the end of its heap.
    /// Unless they are set, both limits rise with each large block that is freed.
    const LARGE: libc::c_int = 256 << 10;
    const INTERVAL: std::time::Duration = std::time::Duration::from_secs(1);

    // Only `free` shortens a thread's heap, and it does not if the last block goes into a fast bin.
    let no_fast_bins = (libc::M_MXFAST, 0);
    for (setting, value) in [(libc::M_MMAP_THRESHOLD, LARGE), (libc::M_TRIM_THRESHOLD, LARGE), no_fast_bins] {
        // SAFETY: it takes no pointer, and it checks the value.
        unsafe { libc::mallopt(setting, value) };
    }
    // Trimming has a thread of its own, because after a burst it takes milliseconds.
    let trim = || loop {
        std::thread::sleep(INTERVAL);
        // SAFETY: it takes no pointer, locks each heap, and touches only free blocks.
        unsafe { libc::malloc_trim(0) };
    };
    std::thread::Builder::new().name("trim".into()).spawn(trim).map(drop)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn give_back_when_free() -> io::Result<()> {
    Ok(())
}
