//! A hold keeps what a client sends while there is no server to send it to.
//!
//! The bytes are read, not left in the socket, because a close queues behind them: only by
//! reading can we learn that the client has given up and that they must never be delivered.
//!
//! In two cases we cannot tell. A client that closes right behind its command may be `nc`, or may have a very
//! short timeout. A client that has sent more than we keep is left unread, so its close would not show. Both
//! are served after a stall or a switchover, as they would be directly, and refused in a failover.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rolecall_redis::stream::{CHUNK, Stream, with_scratch};
use tokio::time::{Sleep, sleep};

use super::stats::GaugeGuard;
use super::{CloseReason, RelayContext};
use crate::budget::{MemoryBudget, Reservation};
use crate::session::RetryDetector;

const CLIENT_BYTES: usize = 16 << 20;
pub(super) const TOTAL_BYTES: usize = 64 << 20;
/// All the clients that have yet to log in share this budget, which is apart from the others'.
pub(super) const UNAUTHENTICATED_BYTES: usize = 16 << 20;
/// A client that closes within this time of its last byte did not wait for a reply, and so has not timed out.
const IMMEDIATE_CLOSE: Duration = Duration::from_millis(50);
const MIN_DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// A failover takes about 2 s after down-after. The rest is for slow machines.
const FAILOVER_ALLOWANCE: Duration = Duration::from_secs(10);

/// Gives a hold timeout that outlasts a failover by Sentinels with that down-after.
pub(super) fn default_timeout(down_after: Option<Duration>) -> Duration {
    (down_after.unwrap_or_default() + FAILOVER_ALLOWANCE).max(MIN_DEFAULT_TIMEOUT)
}

#[derive(Default)]
pub(super) struct Hold {
    bytes: Vec<u8>,
    sent: usize,
    budget: MemoryBudget,
    reservation: Reservation,
    is_full: bool,
    /// This is `None` while the bytes are being delivered.
    waiting: Option<HoldWait>,
}

struct HoldWait {
    since: Instant,
    deadline: Pin<Box<Sleep>>,
    /// This is the count of failovers when the wait began.
    failovers: u32,
    /// This is when we first found nothing behind the client's last byte. Our own delays before that do not count.
    idle_since: Option<Instant>,
    /// The client has closed right behind its last byte.
    has_finished: bool,
    retries: Option<Box<RetryDetector>>,
    _held: GaugeGuard,
}

impl HoldWait {
    fn new(relay: &RelayContext) -> Self {
        Self {
            since: Instant::now(),
            deadline: Box::pin(sleep(relay.hold_timeout())),
            failovers: relay.routing.snapshot().state.generation().failovers,
            idle_since: None,
            has_finished: false,
            retries: None,
            _held: relay.counters.held.enter(),
        }
    }

    /// The timeout may have grown meanwhile, as when a proxy that has just started hears from the Sentinels.
    fn poll_timeout(&mut self, cx: &mut Context<'_>, relay: &RelayContext) -> Poll<()> {
        loop {
            ready!(self.deadline.as_mut().poll(cx));
            let left = relay.hold_timeout().saturating_sub(self.since.elapsed());
            if left.is_zero() {
                return Poll::Ready(());
            }
            self.deadline.set(sleep(left));
        }
    }

    /// Says whether the master is gone, or has been replaced by anything but a switchover since the wait began.
    fn is_in_failover(&self, relay: &RelayContext) -> bool {
        let state = &relay.routing.snapshot().state;
        state.generation().failovers != self.failovers
            || (state.routes.master.is_none() && state.switchover().is_none())
    }
}

impl Hold {
    /// `bytes` are the rest of one chunk.
    pub(super) fn new(relay: &RelayContext, bytes: &[u8]) -> Box<Self> {
        Box::new(Self { bytes: bytes.into(), budget: relay.workers.hold_budget.clone(), ..Self::default() })
    }

    pub(super) fn draw_on(&mut self, budget: &MemoryBudget) {
        self.budget = budget.clone();
    }

    /// Keeps what the client sends, until it has waited too long or must be taken to have given up.
    /// A change of routes does not wake it, so the caller must poll again after one.
    pub(super) fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Stream,
        relay: &RelayContext,
    ) -> Poll<CloseReason> {
        if self.waiting.get_or_insert_with(|| HoldWait::new(relay)).poll_timeout(cx, relay).is_ready() {
            return Poll::Ready(CloseReason::HoldTimeout);
        }
        let read = self.read_available(|scratch| client.poll_chunk(cx, scratch));
        read.and_then(|()| self.check_failover(self.is_full, relay)).err().map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends the wait, unless the client has gone. It asks the kernel, since the runtime may not
    /// have heard of the close yet.
    pub(super) fn release(&mut self, client: &mut Stream, relay: &RelayContext) -> Result<(), CloseReason> {
        if self.waiting.is_some() {
            let was_unread = self.is_full;
            self.read_available(|scratch| client.chunk_now(scratch))?;
            self.check_failover(was_unread, relay)?;
            self.waiting = None;
        }
        Ok(())
    }

    /// Adds one chunk to the beginning of a command, which is all that is left.
    pub(super) fn poll_more(&mut self, cx: &mut Context<'_>, client: &mut Stream) -> Poll<io::Result<usize>> {
        with_scratch(|scratch| {
            let count = ready!(client.poll_chunk(cx, scratch))?;
            self.bytes.drain(..std::mem::take(&mut self.sent));
            self.bytes.extend_from_slice(&scratch[..count]);
            self.is_full = false;
            Poll::Ready(Ok(count))
        })
    }

    /// Keeps what the client has sent, as far as there is room. Its close is left for a later read.
    pub(super) fn fill(&mut self, cx: &mut Context<'_>, client: &mut Stream) {
        with_scratch(|scratch| {
            while !self.is_full
                && let Poll::Ready(Ok(count @ 1..)) = client.poll_chunk(cx, scratch)
            {
                self.keep(&scratch[..count]);
            }
        });
    }

    /// Says whether the client has timed out on a held command, and has sent it again.
    pub(super) fn has_retry(&mut self, timeout: Duration) -> bool {
        let Some(waiting) = &mut self.waiting else { return false };
        let retries = waiting.retries.get_or_insert_with(|| RetryDetector::new(timeout).into());
        retries.detects_retry(&self.bytes[self.sent..], Instant::now())
    }

    /// Puts commands that the server did not run in front of the unsent bytes. Says whether there was room.
    pub(super) fn put_back(&mut self, commands: &[u8]) -> bool {
        let length = commands.len() + self.bytes.len() - self.sent;
        let has_room = self.reservation.grow_to(length, &self.budget);
        if has_room {
            self.bytes.splice(..std::mem::take(&mut self.sent), commands.iter().copied());
        }
        has_room
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(super) fn has_finished(&self) -> bool {
        self.waiting.as_ref().is_some_and(|waiting| waiting.has_finished)
    }

    pub(super) fn waiting_since(&self) -> Option<Instant> {
        self.waiting.as_ref().map(|waiting| waiting.since)
    }

    pub(super) fn next_chunk(&self) -> &[u8] {
        let unsent = &self.bytes[self.sent..];
        &unsent[..unsent.len().min(CHUNK)]
    }

    pub(super) fn advance(&mut self, count: usize) {
        self.sent += count;
    }

    /// Reads during a wait until the hold is full, the client closes, or nothing more has arrived.
    fn read_available(
        &mut self,
        mut read: impl FnMut(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Result<(), CloseReason> {
        with_scratch(|scratch| {
            while !self.is_full
                && let Some(waiting) = self.waiting.as_mut().filter(|waiting| !waiting.has_finished)
            {
                let is_immediate = waiting.idle_since.is_none_or(|at| at.elapsed() < IMMEDIATE_CLOSE);
                match read(scratch) {
                    Poll::Pending => {
                        waiting.idle_since.get_or_insert_with(Instant::now);
                        break;
                    }
                    Poll::Ready(Ok(count @ 1..)) => {
                        waiting.idle_since = None;
                        self.keep(&scratch[..count]);
                    }
                    _ if is_immediate && self.sent < self.bytes.len() => waiting.has_finished = true,
                    _ => return Err(CloseReason::GaveUp),
                }
            }
            Ok(())
        })
    }

    /// Refuses, in a failover, a client that may have given up without our knowing.
    fn check_failover(&self, is_unread: bool, relay: &RelayContext) -> Result<(), CloseReason> {
        match &self.waiting {
            Some(waiting) if waiting.has_finished && waiting.is_in_failover(relay) => {
                Err(CloseReason::GaveUp)
            }
            Some(waiting) if is_unread && waiting.is_in_failover(relay) => Err(CloseReason::HoldOverflow),
            _ => Ok(()),
        }
    }

    /// The bytes are kept even when they overflow, since the connection may survive that.
    fn keep(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        let length = self.bytes.len();
        self.is_full = length > CLIENT_BYTES || !self.reservation.grow_to(length, &self.budget);
    }
}
