//! A [`SharedHandle`] is a client's end of a shared connection. It keeps the client's slot until it is dropped.

use std::net::SocketAddr;
use std::task::{Context, Poll};

use super::connection::{SharedConnection, SharedStage};
use super::{SharedRef, Undelivered};
use crate::relay::CloseReason;
use crate::resp::ShareableBatch;

pub(in crate::relay) struct SharedHandle {
    connection: SharedRef,
    slot: usize,
}

impl SharedHandle {
    pub(super) fn new(connection: SharedRef) -> Self {
        let slot = connection.lock().take_slot();
        Self { connection, slot }
    }

    /// Says whether the connection takes commands, once that is known.
    pub fn poll_open(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut connection = self.connection.lock();
        match connection.stage {
            SharedStage::Opening => self.wait(cx, &mut connection),
            stage => Poll::Ready(stage == SharedStage::Open),
        }
    }

    #[inline]
    pub fn offer(&self, bytes: &[u8]) -> ShareableBatch {
        self.connection.lock().offer(self.slot, bytes)
    }

    #[inline]
    pub fn poll_replies(&self, cx: &mut Context<'_>) -> Poll<Result<Vec<u8>, CloseReason>> {
        let mut connection = self.connection.lock();
        match connection.take_replies(self.slot) {
            Some(chunk) => Poll::Ready(Ok(chunk)),
            None if connection.slot(self.slot).is_cut_off() => Poll::Ready(Err(CloseReason::TooSlow)),
            None if connection.stage == SharedStage::Closed => Poll::Ready(Err(CloseReason::BackendClosed)),
            None => self.wait(cx, &mut connection),
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.connection.lock().local_address
    }

    pub fn is_cut_off(&self) -> bool {
        self.connection.lock().slot(self.slot).is_cut_off()
    }

    /// Says whether every command that the client has sent has run, so that the next may use another connection.
    pub fn is_owed_nothing(&self) -> bool {
        self.connection.lock().slot(self.slot).is_owed_nothing()
    }

    /// Appends to `first` the replies that the client has not taken, by way of `add`.
    pub fn leave(self, first: Vec<u8>, add: impl FnMut(&[u8], &mut Vec<u8>)) -> Undelivered {
        let inbox = self.connection.lock().slot(self.slot).take_inbox();
        inbox.drain(first, add)
    }

    /// A task's waker does not change, so it is stored once.
    #[inline]
    fn wait<T>(&self, cx: &mut Context<'_>, connection: &mut SharedConnection) -> Poll<T> {
        connection.slot(self.slot).waker.get_or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for SharedHandle {
    fn drop(&mut self) {
        self.connection.lock().release_slot(self.slot);
    }
}
