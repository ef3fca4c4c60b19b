//! What a client sends while it has nowhere to go.
//!
//! The bytes are read, not left in the socket, because a close queues behind them: only by
//! reading can we learn that the client has given up and that they must never be delivered.

use std::io::{self, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep};

use super::lane::{CHUNK, poll_chunk, with_scratch};
use super::stats::{Counted, Gauge};
use super::{End, Shared};

/// Outside the shared budget, so that large senders cannot push out ordinary commands.
const FREE_BYTES: usize = 4 << 10;
const CLIENT_BYTES: usize = 16 << 20;
const SHARED_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub(super) struct Budget(Arc<Semaphore>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(SHARED_BYTES)))
    }
}

pub(super) struct Hold {
    bytes: Vec<u8>,
    sent: usize,
    budget: Budget,
    granted: Option<OwnedSemaphorePermit>,
    is_full: bool,
    /// `None` while the bytes are being delivered.
    waiting: Option<Waiting>,
}

struct Waiting {
    deadline: Pin<Box<Sleep>>,
    _held: Counted,
}

impl Waiting {
    fn new(timeout: Duration, held: &Gauge) -> Self {
        Self { deadline: Box::pin(sleep(timeout)), _held: held.enter() }
    }
}

impl Hold {
    /// `bytes` are the rest of one chunk.
    pub(super) fn new(shared: &Shared, bytes: &[u8]) -> Box<Self> {
        let budget = shared.workers.hold_budget.clone();
        Box::new(Self { bytes: bytes.into(), sent: 0, budget, granted: None, is_full: false, waiting: None })
    }

    /// Keeps what the client sends, until it closes, sends too much or has waited too long.
    pub(super) fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut TcpStream,
        shared: &Shared,
    ) -> Poll<End> {
        let wait = || Waiting::new(shared.config.hold_timeout, &shared.counters.held);
        if self.waiting.get_or_insert_with(wait).deadline.as_mut().poll(cx).is_ready() {
            return Poll::Ready(End::HoldTimeout);
        }
        if self.is_full {
            return Poll::Ready(End::HoldOverflow);
        }
        with_scratch(|scratch| {
            loop {
                let read = ready!(poll_chunk(cx, client, scratch));
                if let Err(end) = self.keep(read.map(|count| &scratch[..count])) {
                    return Poll::Ready(end);
                }
            }
        })
    }

    /// Ends the wait, unless the client has gone. It asks the kernel, since the runtime may not
    /// have heard of the close yet.
    pub(super) fn release(&mut self, client: &TcpStream) -> Result<(), End> {
        if self.waiting.take().is_none() || self.is_full {
            return Ok(());
        }
        with_scratch(|scratch| {
            loop {
                let kept = match (&*SockRef::from(client)).read(scratch) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                    read => self.keep(read.map(|count| &scratch[..count])),
                };
                match kept {
                    Ok(()) => {}
                    Err(End::HoldOverflow) => return Ok(()),
                    Err(end) => return Err(end),
                }
            }
        })
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub(super) fn next_chunk(&self) -> &[u8] {
        let unsent = &self.bytes[self.sent..];
        &unsent[..unsent.len().min(CHUNK)]
    }

    pub(super) fn advance(&mut self, count: usize) {
        self.sent += count;
    }

    /// The bytes are kept even when they overflow, which an open connection survives.
    fn keep(&mut self, read: io::Result<&[u8]>) -> Result<(), End> {
        let bytes = read.ok().filter(|bytes| !bytes.is_empty()).ok_or(End::GaveUp)?;
        self.bytes.extend_from_slice(bytes);
        let granted = self.granted.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let missing = self.bytes.len().saturating_sub(FREE_BYTES + granted);
        let more = self.budget.0.clone().try_acquire_many_owned(missing as u32).ok();
        let more = more.filter(|_| self.bytes.len() <= CLIENT_BYTES);
        self.is_full = more.is_none();
        let more = more.ok_or(End::HoldOverflow)?;
        match &mut self.granted {
            Some(granted) => granted.merge(more),
            None => self.granted = Some(more),
        }
        Ok(())
    }
}
