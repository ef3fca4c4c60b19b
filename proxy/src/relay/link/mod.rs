//! A client joined to a backend: two independent lanes, and a gate on the client's commands.
//!
//! The link borrows the caller and owns the backend, so the caller can outlive it.

pub mod direction;
mod resend;
mod shared;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use direction::{BrokenSide, Direction, Transfer};
use rolecall_redis::socket;
use rolecall_redis::stream::{CHUNK, Stream};

use super::client::RelayClient;
use super::hold::Hold;
use super::multiplex::SharedHandle;
use super::stats::GaugeGuard;
use super::{ClientConnection, CloseReason};
use crate::routing::Assignment;
use crate::session::{MigrationCause, ProtocolState, allowed_while_busy};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    Open,
    /// The next command waits unsent. A connection with something in flight goes on as a direct
    /// one would, since its fate is already tied to this backend.
    Holding,
    /// Not a byte more is sent, whatever is in flight. Replies go on.
    Shut,
    /// The gate is shut, except to a login and to the commands that stop a script.
    Busy,
    /// What follows the command or transaction under way waits unsent. If the connection
    /// `leaves` and must do so before the others resume, the switchover waits for that too.
    Paused {
        leaves: bool,
    },
    /// The command or transaction under way is the last.
    Closing,
}

pub(super) struct Link<'c, 'a> {
    pub(super) client: &'c mut RelayClient<'a>,
    backend: BackendConnection,
    /// Keeps a trunk that is opening for this client.
    reservation: Option<SharedHandle>,
    requests: Direction<'a>,
    resend: Option<Box<resend::Resend>>,
    gate: Gate,
    sending: Sending,
    /// Keeps a switchover waiting until this connection is at rest.
    busy: Option<GaugeGuard>,
}

pub(super) enum BackendConnection {
    Own(Stream),
    /// Its client is never blocked, subscribed or in a transaction, and so is never sent anything of ours.
    Shared(shared::SharedBackend),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Open,
    ClientFinished,
    /// The backend takes no more, but its last words, such as a protocol error, may still come.
    BackendRefused,
}

/// `Ready(Ok(()))` is progress: poll again.
type Step = Poll<Result<(), CloseReason>>;

impl BackendConnection {
    /// A trunk decides that for itself.
    pub(super) fn reset_on_close(&self) {
        if let Self::Own(backend) = self {
            socket::reset_on_close(&backend.tcp);
        }
    }
}

impl<'c, 'a> Link<'c, 'a> {
    pub(super) fn new(client: &'c mut RelayClient<'a>, backend: Stream) -> Self {
        let requests = Direction::new(&client.shared.counters.bytes[client.worker].requests);
        let backend = BackendConnection::Own(backend);
        client.protocol.hide_rejections(client.port);
        Self {
            client,
            backend,
            reservation: None,
            requests,
            resend: None,
            gate: Gate::Open,
            sending: Sending::Open,
            busy: None,
        }
    }

    /// The caller checks its snapshot after this, so either it sees a pause or the pause sees it busy.
    pub(super) fn set_gate(&mut self, gate: Gate) {
        self.gate = gate;
        if !self.is_paused() {
            self.client.protocol.expect_unblocking(false);
            self.count_busy(true);
            self.client.arrives_first = None;
        }
    }

    /// The lanes take turns, a chunk each, until both wait or the runtime asks us to yield.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        match ready!(self.poll_directions(cx)) {
            CloseReason::BackendClosed if self.sending == Sending::ClientFinished => {
                Poll::Ready(CloseReason::ClientClosed)
            }
            reason => Poll::Ready(reason),
        }
    }

    /// Tells the backend that the client sends no more. Its replies still pass.
    pub(super) fn finish_sending(&mut self, cx: &mut Context<'_>) {
        if let BackendConnection::Own(backend) = &mut self.backend
            && self.sending == Sending::Open
        {
            backend.finish(cx);
        }
        self.sending = Sending::ClientFinished;
    }

    /// Sends a command of ours, which `command` gives and accounts for. The client must be between commands.
    pub(super) fn send_own(
        &mut self,
        cx: &mut Context<'_>,
        command: fn(&mut ProtocolState) -> &'static [u8],
    ) -> Result<(), CloseReason> {
        let BackendConnection::Own(backend) = &mut self.backend else {
            return Err(CloseReason::BackendClosed);
        };
        self.requests
            .send(cx, backend, command(&mut self.client.protocol))
            .map_err(|_| CloseReason::BackendClosed)
    }

    /// While writes go on, only a switchover's pause could move a subscriber without a gap.
    pub(super) fn may_ever_retire(&self) -> bool {
        !self.client.protocol.is_subscribed() && !self.client.protocol.is_opaque()
    }

    pub(super) fn may_retire_now(&self) -> bool {
        let protocol = &self.client.protocol;
        self.may_ever_retire() && protocol.can_migrate(MigrationCause::Switchover) && !protocol.is_blocked()
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.backend, BackendConnection::Shared(_))
    }

    /// Our end of the connection to the backend.
    pub(super) fn backend_address(&self) -> Option<SocketAddr> {
        match &self.backend {
            BackendConnection::Own(backend) => backend.tcp.local_addr().ok(),
            BackendConnection::Shared(backend) => backend.handle.local_address(),
        }
    }

    pub(super) fn describe(&self, assignment: &Assignment) -> Option<ClientConnection> {
        let client_address = self.client.socket.tcp.peer_addr().ok()?;
        Some(ClientConnection {
            client: client_address,
            server: assignment.server.address,
            seen_as: self.backend_address()?,
            shared: self.is_shared(),
        })
    }

    pub(super) fn into_parts(self) -> (&'c mut RelayClient<'a>, BackendConnection) {
        (self.client, self.backend)
    }

    fn poll_directions(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let (mut sending, mut replying, was_unauthenticated) =
            (true, true, self.client.pending_login.is_some());
        while sending || replying {
            // Replies first: a command must not be sent into a close that has already arrived.
            if replying {
                match self.step_replies(cx) {
                    // A reply can bring a connection to rest, and then its client is held; or it lets a stranger go on.
                    // A rejection can give the client's commands back.
                    Poll::Ready(Ok(())) => {
                        sending |= self.waits_it_out() || was_unauthenticated || self.resend.is_some()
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
        if self.gate == Gate::Open && !self.client.protocol.is_interrupted() {
            return Poll::Pending;
        }
        self.take_stock().map_or(Poll::Pending, Poll::Ready)
    }

    #[cold]
    fn take_stock(&mut self) -> Option<CloseReason> {
        let protocol = &self.client.protocol;
        let is_delivered = self.client.has_had_every_reply();
        match self.gate {
            _ if protocol.must_close() && is_delivered => Some(CloseReason::WaitUnconfirmed),
            _ if protocol.is_sealed() => Some(CloseReason::BackendClosed),
            _ if self.has_sent_its_last() && is_delivered => {
                // The rest of a pipeline gets no refusal: libraries resend after a close, not after an error.
                self.client.hold.take_if(|hold| !hold.is_waiting());
                Some(CloseReason::Shutdown)
            }
            Gate::Paused { leaves } => {
                // Waiting for one that can never be seen at rest would only hold up the others.
                let is_idle_or_blocked =
                    protocol.is_opaque() || (protocol.is_idle_or_blocked() && !protocol.is_about_to_wake());
                self.client.claim_first_arrival(leaves);
                self.count_busy(!is_idle_or_blocked || !self.requests.is_flushed());
                None
            }
            _ => None,
        }
    }

    fn is_paused(&self) -> bool {
        matches!(self.gate, Gate::Paused { .. })
    }

    /// The gate opens soon, and a client that has too much to send is only left unread.
    fn waits_it_out(&self) -> bool {
        self.is_paused() || matches!(self.gate, Gate::Shut | Gate::Busy)
    }

    /// A subscriber stays to the last, since it misses messages until it has reconnected.
    /// So does a client with a WATCH, since its library might reconnect and run the transaction unguarded.
    fn is_closing(&self) -> bool {
        let protocol = &self.client.protocol;
        self.gate == Gate::Closing && !protocol.is_subscribed() && !protocol.is_watching()
    }

    fn has_sent_its_last(&self) -> bool {
        self.is_closing() && self.client.protocol.may_stop_sending() && !self.client.has_begun_command
    }

    fn count_busy(&mut self, is_busy: bool) {
        if is_busy != self.busy.is_some() {
            self.busy = is_busy.then(|| self.client.shared.counters.busy.enter());
        }
    }

    fn step_requests(&mut self, cx: &mut Context<'_>) -> Step {
        if self.sending != Sending::Open {
            return Poll::Pending;
        }
        if let BackendConnection::Own(backend) = &mut self.backend {
            if let Err(broken) = ready!(self.requests.poll_flush(cx, backend)) {
                return self.after_request(cx, Err(broken));
            }
            if self.client.protocol.is_interrupted() {
                let Some(command) = self.client.protocol.injected_command() else { return Poll::Pending };
                let sent = self.requests.send(cx, backend, command);
                return self.after_request(cx, sent.map(|()| Transfer::Copied));
            }
        }
        let protocol = &self.client.protocol;
        match self.gate {
            _ if self.holds_rejected_commands() => self.client.poll_held(cx).map(Err),
            Gate::Open => self.step_sending(cx),
            _ if self.has_sent_its_last() => self.step_unread(cx),
            Gate::Paused { .. } if protocol.is_idle_or_blocked() => self.step_holding(cx),
            Gate::Paused { .. } if protocol.may_stop_sending() => self.step_unread(cx),
            Gate::Holding | Gate::Shut if protocol.is_quiet() => self.step_holding(cx),
            Gate::Busy if protocol.is_quiet() => self.step_busy(cx),
            Gate::Shut | Gate::Busy if protocol.is_blocked() => self.step_holding(cx),
            Gate::Shut | Gate::Busy => self.step_unread(cx),
            _ => self.step_sending(cx),
        }
    }

    /// Only a close goes on, or Redis could pop an element for a client that has left.
    fn step_unread(&mut self, cx: &mut Context<'_>) -> Step {
        match ready!(self.client.poll_has_input(cx)) {
            Ok(()) => Poll::Pending,
            Err(_) => self.after_request(cx, Ok(Transfer::EndOfStream)),
        }
    }

    fn step_holding(&mut self, cx: &mut Context<'_>) -> Step {
        ready!(self.client.poll_has_input(cx))?;
        if let Poll::Ready(reason) = self.client.poll_held(cx) {
            return Poll::Ready(Err(reason));
        }
        if self.waits_it_out() || !self.client.hold.as_ref().is_some_and(|hold| hold.is_full()) {
            return Poll::Pending;
        }
        // A bulk load should outlive a slow fork, so from here on it feels the stall directly.
        self.gate = Gate::Open;
        Poll::Ready(Ok(()))
    }

    /// Holds the next command, unless a master that runs a script may have it.
    fn step_busy(&mut self, cx: &mut Context<'_>) -> Step {
        let step = self.step_holding(cx);
        match (step, allowed_while_busy(self.client.unsent())) {
            (Poll::Pending, Some(length)) if !self.is_shared() => self.step_sending_up_to(cx, length),
            (step, _) => step,
        }
    }

    fn step_sending(&mut self, cx: &mut Context<'_>) -> Step {
        self.step_sending_up_to(cx, CHUNK)
    }

    /// The limit applies to the bytes that are held for a connection of the client's own.
    fn step_sending_up_to(&mut self, cx: &mut Context<'_>, max_held_bytes: usize) -> Step {
        ready!(self.client.poll_room())?;
        let stops = self.is_paused() || self.is_closing();
        let backend = match &mut self.backend {
            BackendConnection::Own(backend) => backend,
            BackendConnection::Shared(backend) => {
                return backend.step_requests(cx, self.client, &mut self.sending, stops);
            }
        };
        let RelayClient { socket, protocol, hold, has_begun_command, shared, .. } = self.client;
        let body_left = protocol.request_body_left();
        let mut admit = |protocol: &mut ProtocolState, bytes: &[u8]| {
            let taken = match (stops, std::mem::take(has_begun_command)) {
                (false, _) => protocol.admit(bytes),
                (true, false) => protocol.send_until_stop(bytes),
                // From its first byte on, it is the command under way.
                (true, true) => protocol.admit(&bytes[..bytes.len().min(1)]),
            };
            protocol.note_transfer(taken);
            taken
        };
        let moved = match hold {
            None => ready!(self.requests.poll_move(cx, socket, backend, body_left, |bytes| {
                let (admitted, rest) = bytes.split_at(admit(protocol, bytes));
                if !rest.is_empty() {
                    *hold = Some(Hold::new(shared, rest));
                }
                Cow::Borrowed(admitted)
            })),
            Some(held) => {
                held.release(socket, shared)?;
                let offered = &held.next_chunk()[..held.next_chunk().len().min(max_held_bytes)];
                let chunk = &offered[..admit(protocol, offered)];
                let sent = self.requests.send(cx, backend, chunk);
                held.advance(chunk.len());
                hold.take_if(|held| held.next_chunk().is_empty());
                sent.map(|()| Transfer::Copied)
            }
        };
        self.after_request(cx, moved)
    }

    fn after_request(&mut self, cx: &mut Context<'_>, moved: Result<Transfer, BrokenSide>) -> Step {
        match moved {
            Ok(Transfer::Copied) => {}
            Ok(Transfer::Spliced(count)) => self.client.protocol.send_unseen(count),
            Ok(Transfer::EndOfStream)
                if self.client.has_had_every_reply() && !self.client.protocol.receives_pushes() =>
            {
                // A reset spares both ends a handshake, and us a port that is barred for a minute.
                self.backend.reset_on_close();
                return Poll::Ready(Err(CloseReason::ClientClosed));
            }
            Ok(Transfer::EndOfStream) => self.finish_sending(cx),
            Err(BrokenSide::Sink) => self.sending = Sending::BackendRefused,
            Err(BrokenSide::Source) => return Poll::Ready(Err(CloseReason::ClientClosed)),
        }
        Poll::Ready(Ok(()))
    }

    fn step_replies(&mut self, cx: &mut Context<'_>) -> Step {
        if self.client.protocol.is_withholding() {
            ready!(self.client.poll_flush(cx))?;
            if let Poll::Ready(step) = self.step_withheld(cx) {
                return Poll::Ready(step);
            }
        }
        let is_paused = self.is_paused();
        let backend = match &mut self.backend {
            BackendConnection::Own(backend) => backend,
            BackendConnection::Shared(backend) => return backend.step_replies(cx, self.client, self.sending),
        };
        ready!(self.client.poll_flush(cx))?;
        if is_paused {
            self.client.protocol.expect_unblocking(true);
        }
        let RelayClient { socket, protocol, replies, pending_login, mirror, shared, .. } = self.client;
        let body_left = if mirror.is_some() { 0 } else { protocol.reply_body_left() };
        let moved = replies.poll_move(cx, backend, socket, body_left, |bytes| {
            pending_login.take_if(|pending_login| pending_login.is_completed_by(bytes));
            protocol.note_transfer(bytes.len());
            let shown = protocol.filter(bytes);
            mirror.iter_mut().for_each(|mirror| mirror.delivered.add(&shown));
            shown
        });
        match ready!(moved) {
            Ok(Transfer::Copied) => {}
            Ok(Transfer::Spliced(count)) => protocol.receive_unseen(count),
            Ok(Transfer::EndOfStream) | Err(BrokenSide::Source) => {
                return Poll::Ready(Err(CloseReason::BackendClosed));
            }
            Err(BrokenSide::Sink) => return Poll::Ready(Err(CloseReason::ClientClosed)),
        }
        while let Some(news) = protocol.next_script_event() {
            shared.scripts.note(news);
        }
        Poll::Ready(Ok(()))
    }
}
