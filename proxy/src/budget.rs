//! Bounds the memory that all connections together can make the proxy keep for one purpose.
//!
//! Each holder of bytes has a [`Reservation`], which it grows against a [`MemoryBudget`] and which gives the bytes
//! back when it is dropped. Nobody waits for room: what a refusal means is up to the holder.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Each holder gets this much outside the budget, so that large senders cannot push out a login or a small command.
const FREE_BYTES: usize = 4 << 10;
/// Reservations change in steps, so that a long pipeline seldom touches what the threads share.
const STEP_BYTES: usize = 4 << 10;

/// Counts the bytes that are left. Its clones share that count.
#[derive(Clone, Debug, Default)]
pub(crate) struct MemoryBudget(Arc<AtomicUsize>);

/// One holder's part of a budget.
#[derive(Debug, Default)]
pub(crate) struct Reservation {
    bytes: usize,
    budget: Option<MemoryBudget>,
}

impl MemoryBudget {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    #[inline]
    pub(crate) fn left(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Reservation {
    /// Says whether it now covers that many bytes. Once it has drawn on a budget, it stays with that one.
    #[inline]
    pub(crate) fn grow_to(&mut self, bytes: usize, budget: &MemoryBudget) -> bool {
        bytes <= FREE_BYTES + self.bytes || self.take(charge_for(bytes) - self.bytes, budget)
    }

    #[inline]
    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        if let Some(budget) = &self.budget
            && self.bytes > charge_for(bytes)
        {
            budget.0.fetch_add(self.bytes - charge_for(bytes), Relaxed);
            self.bytes = charge_for(bytes);
        }
    }

    fn take(&mut self, more: usize, budget: &MemoryBudget) -> bool {
        let budget = self.budget.as_ref().unwrap_or(budget);
        let has_room = budget.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(more)).is_ok();
        if has_room {
            self.bytes += more;
            if self.budget.is_none() {
                self.budget = Some(budget.clone());
            }
        }
        has_room
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

fn charge_for(bytes: usize) -> usize {
    bytes.saturating_sub(FREE_BYTES).next_multiple_of(STEP_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_given_up_can_be_taken_again() {
        let (budget, mut lasting) = (MemoryBudget::new(2 << 20), Reservation::default());
        for _ in 0..3 {
            assert!(lasting.grow_to(1 << 20, &budget) && Reservation::default().grow_to(1 << 20, &budget));
            lasting.shrink_to(FREE_BYTES + 1);
            assert_eq!((lasting.bytes, budget.left()), (STEP_BYTES, (2 << 20) - STEP_BYTES));
        }
        assert!(!lasting.grow_to(4 << 20, &budget) && lasting.grow_to(2 * FREE_BYTES, &budget));
    }

    #[test]
    fn an_empty_budget_still_has_room_for_a_small_command() {
        let (budget, mut reservation) = (MemoryBudget::new(0), Reservation::default());
        assert!(reservation.grow_to(FREE_BYTES, &budget) && !reservation.grow_to(FREE_BYTES + 1, &budget));
    }
}
