//! A client's end of a trunk.

use std::net::SocketAddr;
use std::task::{Context, Poll};

use super::connection::{Stage, Trunk};
use super::{Handle, Undelivered, lock};
use crate::relay::End;
use crate::resp::ShareableBatch;

pub(in crate::relay) struct Rider {
    trunk: Handle,
    seat: usize,
}

impl Rider {
    pub(super) fn new(trunk: Handle) -> Self {
        let seat = lock(&trunk).take_seat();
        Self { trunk, seat }
    }

    /// Says whether the trunk takes commands, once that is known.
    pub fn poll_open(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut trunk = lock(&self.trunk);
        match trunk.stage {
            Stage::Opening => self.wait(cx, &mut trunk),
            stage => Poll::Ready(stage == Stage::Open),
        }
    }

    #[inline]
    pub fn offer(&self, bytes: &[u8]) -> ShareableBatch {
        lock(&self.trunk).offer(self.seat, bytes)
    }

    #[inline]
    pub fn poll_replies(&self, cx: &mut Context<'_>) -> Poll<Result<Vec<u8>, End>> {
        let mut trunk = lock(&self.trunk);
        match trunk.take_replies(self.seat) {
            Some(chunk) => Poll::Ready(Ok(chunk)),
            None if trunk.seat(self.seat).is_cut_off() => Poll::Ready(Err(End::TooSlow)),
            None if trunk.stage == Stage::Closed => Poll::Ready(Err(End::BackendClosed)),
            None => self.wait(cx, &mut trunk),
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        lock(&self.trunk).local_address
    }

    pub fn is_cut_off(&self) -> bool {
        lock(&self.trunk).seat(self.seat).is_cut_off()
    }

    /// Every command that it has sent has run, so the next may go another way.
    pub fn is_owed_nothing(&self) -> bool {
        lock(&self.trunk).seat(self.seat).is_owed_nothing()
    }

    /// Appends to `first` the replies that it has not taken, by way of `add`.
    pub fn leave(self, first: Vec<u8>, add: impl FnMut(&[u8], &mut Vec<u8>)) -> Undelivered {
        let inbox = lock(&self.trunk).seat(self.seat).take_inbox();
        inbox.drain(first, add)
    }

    /// A task's waker does not change, so it is stored once.
    #[inline]
    fn wait<T>(&self, cx: &mut Context<'_>, trunk: &mut Trunk) -> Poll<T> {
        trunk.seat(self.seat).waker.get_or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Rider {
    fn drop(&mut self) {
        lock(&self.trunk).give_up_seat(self.seat);
    }
}
