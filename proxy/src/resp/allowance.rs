//! The memory that all connections together may spend on commands that are under way.
//!
//! One that finds no room is still relayed. It is only not remembered, like one that is too large.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Outside the shared room, so that large senders cannot push out a login or a blocking command.
const FREE_BYTES: usize = 4 << 10;
const SHARED_BYTES: usize = 64 << 20;

/// Of the process, whose memory it guards.
static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// One holder's part, until it is dropped.
#[derive(Debug, Default)]
pub(crate) struct Allowance(usize);

impl Allowance {
    /// Says whether it now covers that many bytes.
    #[inline]
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let missing = bytes.saturating_sub(FREE_BYTES + self.0);
        if missing == 0 {
            return true;
        }
        // In steps, so that a long pipeline seldom touches what the threads share.
        let step = missing.next_multiple_of(FREE_BYTES);
        let take = |taken| Some(taken + step).filter(|sum| *sum <= SHARED_BYTES);
        let has_room = TAKEN.try_update(Relaxed, Relaxed, take).is_ok();
        self.0 += if has_room { step } else { 0 };
        has_room
    }

    #[inline]
    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        let spare = self.0.saturating_sub(bytes.saturating_sub(FREE_BYTES).next_multiple_of(FREE_BYTES));
        if spare > 0 {
            TAKEN.fetch_sub(spare, Relaxed);
            self.0 -= spare;
        }
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_given_up_can_be_taken_again() {
        let mut lasting = Allowance::default();
        for _ in 0..3 * (SHARED_BYTES >> 20) {
            assert!(lasting.grow_to(1 << 20) && Allowance::default().grow_to(1 << 20));
            lasting.shrink_to(FREE_BYTES + 1);
            assert_eq!(lasting.0, FREE_BYTES);
        }
        assert!(!lasting.grow_to(2 * SHARED_BYTES) && lasting.grow_to(2 * FREE_BYTES));
    }
}
