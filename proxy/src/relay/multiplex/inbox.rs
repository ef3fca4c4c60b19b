//! An inbox keeps the replies that have been read from a shared connection, and that their client has yet to take.

use std::collections::VecDeque;

use rolecall_redis::stream::CHUNK;

use crate::budget::{MemoryBudget, Reservation};

pub(super) const CLIENT_BYTES: usize = 32 << 20;
pub(in crate::relay) const TOTAL_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    /// The first chunk is kept apart from the rest, so that the usual reply costs one allocation.
    first: Vec<u8>,
    rest: VecDeque<Vec<u8>>,
    bytes: usize,
    reservation: Reservation,
}

/// These bytes have left the inbox, but go on counting against the budget.
pub(in crate::relay) struct Undelivered {
    pub bytes: Vec<u8>,
    _reservation: Reservation,
}

impl Inbox {
    /// One chunk is outside the budget, so a client that reads is never short of room.
    #[inline]
    pub(super) fn has_room(&mut self, budget: &MemoryBudget) -> bool {
        self.bytes <= CHUNK || (self.bytes < CLIENT_BYTES && self.reservation.grow_to(self.bytes, budget))
    }

    #[inline]
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len();
        let last = self.rest.back_mut().unwrap_or(&mut self.first);
        if last.is_empty() || last.len() + bytes.len() <= CHUNK {
            last.extend_from_slice(bytes);
        } else {
            self.rest.push_back(bytes.into());
        }
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        if self.bytes == self.first.len() {
            return Some(std::mem::take(self).first).filter(|chunk| !chunk.is_empty());
        }
        self.bytes -= self.first.len();
        Some(std::mem::replace(&mut self.first, self.rest.pop_front()?))
    }

    /// Each chunk passes through `add`, which appends what the client is to get of it.
    pub(super) fn drain(
        mut self,
        mut bytes: Vec<u8>,
        mut add: impl FnMut(&[u8], &mut Vec<u8>),
    ) -> Undelivered {
        let reservation = std::mem::take(&mut self.reservation);
        bytes.reserve_exact(self.bytes);
        while let Some(chunk) = self.pop() {
            add(&chunk, &mut bytes);
        }
        Undelivered { bytes, _reservation: reservation }
    }
}

impl AsRef<[u8]> for Undelivered {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
