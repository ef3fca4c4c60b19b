//! A link joins a client to one backend connection, and relays in both directions.
//!
//! The link owns the backend and only borrows the client, so a client outlives its links as it migrates.
//!
//! | Module | Job |
//! |---|---|
//! | [`state`] | Has the link's states, their transitions and every decision. Read it first |
//! | [`requests`], [`replies`] | Carry out those decisions, one for each direction |
//! | [`resend`] | Waits until commands that the server rejected can be sent again |
//! | [`shared`] | Joins and leaves a shared connection |
//! | [`direction`], [`pipe`] | Move bytes from one socket to another, by copy or by splice |

pub mod direction;
#[cfg_attr(not(target_os = "linux"), path = "no_pipe.rs")]
pub mod pipe;
mod replies;
mod requests;
mod resend;
mod shared;
mod state;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use direction::Direction;
use futures::future::BoxFuture;
use rolecall_redis::socket;
use rolecall_redis::stream::Stream;
pub(super) use state::{Gate, can_leave_replica};
use state::{LinkEvent, LinkState, Sending};

use super::CloseReason;
use super::client::RelayClient;
use super::multiplex::SharedHandle;
use super::stats::GaugeGuard;
use crate::session::ProtocolState;

pub(super) struct Link<'c, 'a> {
    pub(super) client: &'c mut RelayClient<'a>,
    backend: BackendConnection,
    /// This keeps a slot on a shared connection that is still opening.
    reservation: Option<SharedHandle>,
    requests: Direction<'a>,
    state: LinkState,
    /// This is what the current stage of a resend waits for.
    resend_wait: Option<BoxFuture<'static, ()>>,
    /// This keeps a switchover waiting until the connection is idle or blocked.
    busy: Option<GaugeGuard>,
}

pub(super) enum BackendConnection {
    Dedicated(Stream),
    /// The client is never blocked, subscribed or in a transaction, so the proxy never sends a command of its own.
    Shared(shared::SharedBackend),
}

/// `Ready(Ok(()))` means that the step made progress, and should be polled again.
type LinkStep = Poll<Result<(), CloseReason>>;

impl BackendConnection {
    /// A shared connection is left alone, since other clients use it.
    pub(super) fn reset_on_close(&self) {
        if let Self::Dedicated(backend) = self {
            socket::reset_on_close(&backend.tcp);
        }
    }
}

impl<'c, 'a> Link<'c, 'a> {
    pub(super) fn new(client: &'c mut RelayClient<'a>, backend: Stream) -> Self {
        let requests = Direction::new(&client.relay.counters.bytes[client.worker].requests);
        let backend = BackendConnection::Dedicated(backend);
        client.protocol.hide_rejections(client.port);
        Self {
            client,
            backend,
            reservation: None,
            requests,
            state: LinkState::default(),
            resend_wait: None,
            busy: None,
        }
    }

    /// The routing snapshot must be checked after this, so that either the link sees a pause or the pause sees it busy.
    pub(super) fn set_gate(&mut self, gate: Gate) {
        self.state.apply(LinkEvent::SetGate(gate));
        if !matches!(gate, Gate::Paused { .. }) {
            self.client.protocol.expect_unblocking(false);
            self.count_busy(true);
            self.client.arrives_first = None;
        }
    }

    /// The two directions take turns, a chunk each, until both wait or the runtime asks the task to yield.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        Poll::Ready(match ready!(self.poll_directions(cx)) {
            CloseReason::BackendClosed if self.state.sending() == Sending::ClientFinished => {
                CloseReason::ClientClosed
            }
            reason => reason,
        })
    }

    /// Relays until the link ends or `check` is ready. That is polled whenever the link has nothing more to do.
    pub(super) async fn relay_until<T>(
        &mut self,
        mut check: impl FnMut(&mut RelayClient<'a>, &mut Context<'_>) -> Poll<T>,
    ) -> Result<T, CloseReason> {
        poll_fn(|cx| match self.poll(cx) {
            Poll::Ready(reason) => Poll::Ready(Err(reason)),
            Poll::Pending => check(self.client, cx).map(Ok),
        })
        .await
    }

    /// Tells the backend that the client sends no more. Its replies still pass.
    pub(super) fn finish_sending(&mut self, cx: &mut Context<'_>) {
        if let BackendConnection::Dedicated(backend) = &mut self.backend
            && self.state.sending() == Sending::Open
        {
            backend.finish(cx);
        }
        self.state.apply(LinkEvent::ClientFinished);
    }

    #[inline]
    pub(super) fn holds_rejected_commands(&self) -> bool {
        self.state.holds_rejected_commands()
    }

    /// Sends a command of ours, which `command` gives and accounts for. The client must be between commands.
    pub(super) fn send_own(
        &mut self,
        cx: &mut Context<'_>,
        command: fn(&mut ProtocolState) -> &'static [u8],
    ) -> Result<(), CloseReason> {
        let BackendConnection::Dedicated(backend) = &mut self.backend else {
            return Err(CloseReason::BackendClosed);
        };
        self.requests
            .send(cx, backend, command(&mut self.client.protocol))
            .map_err(|_| CloseReason::BackendClosed)
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.backend, BackendConnection::Shared(_))
    }

    /// Gives the proxy's end of the connection to the backend.
    pub(super) fn backend_address(&self) -> Option<SocketAddr> {
        match &self.backend {
            BackendConnection::Dedicated(backend) => backend.tcp.local_addr().ok(),
            BackendConnection::Shared(backend) => backend.handle.local_address(),
        }
    }

    pub(super) fn into_parts(self) -> (&'c mut RelayClient<'a>, BackendConnection) {
        (self.client, self.backend)
    }

    fn poll_directions(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let (mut sending, mut replying) = (true, true);
        let was_unauthenticated = self.client.pending_login.is_some();
        while sending || replying {
            // Replies come first, so that no command is sent into a close that has already arrived.
            if replying {
                match self.step_replies(cx) {
                    // A reply that completes a login also lets the client send more.
                    Poll::Ready(Ok(())) => {
                        sending |= self.state.requests_depend_on_replies() || was_unauthenticated
                    }
                    Poll::Ready(Err(reason)) => return Poll::Ready(reason),
                    Poll::Pending => replying = false,
                }
            }
            if sending {
                match self.step_requests(cx) {
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(reason)) => return Poll::Ready(reason),
                    Poll::Pending => sending = false,
                }
            }
        }
        if let Poll::Ready(reason) = self.client.poll_login_timeout(cx) {
            return Poll::Ready(reason);
        }
        if self.state.gate() == Gate::Open && !self.client.protocol.is_interrupted() {
            return Poll::Pending;
        }
        self.close_or_report_pause().map_or(Poll::Pending, Poll::Ready)
    }

    /// Gives the reason if the link is over. Otherwise it tells a switchover whether to wait for this connection.
    #[cold]
    fn close_or_report_pause(&mut self) -> Option<CloseReason> {
        let RelayClient { protocol, has_begun_command, .. } = &*self.client;
        let reason = self.state.close_reason(protocol, *has_begun_command, self.client.has_had_every_reply());
        match (reason, self.state.gate()) {
            // The rest of a pipeline gets no error reply, since libraries resend after a close but not after an error.
            (Some(CloseReason::Shutdown), _) => _ = self.client.hold.take_if(|hold| !hold.is_waiting()),
            (None, Gate::Paused { leaves }) => {
                // An opaque connection can never be seen idle, so waiting for it would only delay the others.
                let is_idle =
                    protocol.is_opaque() || (protocol.is_idle_or_blocked() && !protocol.is_about_to_wake());
                self.client.claim_first_arrival(leaves);
                self.count_busy(!is_idle || !self.requests.is_flushed());
            }
            _ => {}
        }
        reason
    }

    fn count_busy(&mut self, is_busy: bool) {
        if is_busy != self.busy.is_some() {
            self.busy = is_busy.then(|| self.client.relay.counters.busy.enter());
        }
    }
}
