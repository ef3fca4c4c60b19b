//! A client joined to a backend: two independent lanes, and a gate on the client's commands.
//!
//! The link borrows the caller and owns the backend, so the caller can outlive it.

pub mod direction;
mod resend;
mod shared;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use direction::{Broken, Lane, Moved};
use rolecall_redis::socket;
use rolecall_redis::stream::{CHUNK, Stream};

use super::client::Caller;
use super::hold::Hold;
use super::multiplex::Rider;
use super::stats::Counted;
use super::{End, Relayed};
use crate::routing::Place;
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
    pub(super) caller: &'c mut Caller<'a>,
    backend: Backend,
    /// Keeps a trunk that is opening for this client.
    reservation: Option<Rider>,
    requests: Lane<'a>,
    resend: Option<Box<resend::Resend>>,
    gate: Gate,
    sending: Sending,
    /// Keeps a switchover waiting until this connection is at rest.
    busy: Option<Counted>,
}

pub(super) enum Backend {
    Own(Stream),
    /// Its client is never blocked, subscribed or in a transaction, and so is never sent anything of ours.
    Shared(shared::Ride),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Open,
    ClientFinished,
    /// The backend takes no more, but its last words, such as a protocol error, may still come.
    BackendRefused,
}

/// `Ready(Ok(()))` is progress: poll again.
type Step = Poll<Result<(), End>>;

impl Backend {
    /// A trunk decides that for itself.
    pub(super) fn reset_on_close(&self) {
        if let Self::Own(backend) = self {
            socket::reset_on_close(&backend.tcp);
        }
    }
}

impl<'c, 'a> Link<'c, 'a> {
    pub(super) fn new(caller: &'c mut Caller<'a>, backend: Stream) -> Self {
        let requests = Lane::new(&caller.shared.counters.bytes[caller.worker].requests);
        let backend = Backend::Own(backend);
        caller.protocol.hide_rejections(caller.port);
        Self {
            caller,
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
            self.caller.protocol.expect_unblocking(false);
            self.count_busy(true);
            self.caller.arrives_first = None;
        }
    }

    /// The lanes take turns, a chunk each, until both wait or the runtime asks us to yield.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        match ready!(self.poll_lanes(cx)) {
            End::BackendClosed if self.sending == Sending::ClientFinished => Poll::Ready(End::ClientClosed),
            end => Poll::Ready(end),
        }
    }

    /// Tells the backend that the client sends no more. Its replies still pass.
    pub(super) fn finish_sending(&mut self, cx: &mut Context<'_>) {
        if let Backend::Own(backend) = &mut self.backend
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
    ) -> Result<(), End> {
        let Backend::Own(backend) = &mut self.backend else { return Err(End::BackendClosed) };
        self.requests.send(cx, backend, command(&mut self.caller.protocol)).map_err(|_| End::BackendClosed)
    }

    /// While writes go on, only a switchover's pause could move a subscriber without a gap.
    pub(super) fn may_ever_retire(&self) -> bool {
        !self.caller.protocol.is_subscribed() && !self.caller.protocol.is_opaque()
    }

    pub(super) fn may_retire_now(&self) -> bool {
        let protocol = &self.caller.protocol;
        self.may_ever_retire() && protocol.can_migrate(MigrationCause::Switchover) && !protocol.is_blocked()
    }

    pub(super) fn is_riding(&self) -> bool {
        matches!(self.backend, Backend::Shared(_))
    }

    /// Our end of the connection to the backend.
    pub(super) fn backend_address(&self) -> Option<SocketAddr> {
        match &self.backend {
            Backend::Own(backend) => backend.tcp.local_addr().ok(),
            Backend::Shared(ride) => ride.rider.local_address(),
        }
    }

    pub(super) fn describe(&self, place: &Place) -> Option<Relayed> {
        let client = self.caller.socket.tcp.peer_addr().ok()?;
        Some(Relayed {
            client,
            node: place.node.address,
            seen_as: self.backend_address()?,
            shared: self.is_riding(),
        })
    }

    pub(super) fn into_parts(self) -> (&'c mut Caller<'a>, Backend) {
        (self.caller, self.backend)
    }

    fn poll_lanes(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        let (mut sending, mut replying, was_stranger) = (true, true, self.caller.stranger.is_some());
        while sending || replying {
            // Replies first: a command must not be sent into a close that has already arrived.
            if replying {
                match self.step_replies(cx) {
                    // A reply can bring a connection to rest, and then its client is held; or it lets a stranger go on.
                    // A rejection can give the client's commands back.
                    Poll::Ready(Ok(())) => {
                        sending |= self.waits_it_out() || was_stranger || self.resend.is_some()
                    }
                    Poll::Ready(Err(end)) => return Poll::Ready(end),
                    Poll::Pending => replying = false,
                }
            }
            if sending {
                match self.step_requests(cx) {
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(end)) => return Poll::Ready(end),
                    Poll::Pending => sending = false,
                }
            }
        }
        if let Poll::Ready(end) = self.caller.poll_overdue(cx) {
            return Poll::Ready(end);
        }
        if self.gate == Gate::Open && !self.caller.protocol.is_interrupted() {
            return Poll::Pending;
        }
        self.take_stock().map_or(Poll::Pending, Poll::Ready)
    }

    #[cold]
    fn take_stock(&mut self) -> Option<End> {
        let protocol = &self.caller.protocol;
        let is_delivered = self.caller.has_had_every_reply();
        match self.gate {
            _ if protocol.must_close() && is_delivered => Some(End::CannotVouch),
            _ if protocol.is_sealed() => Some(End::BackendClosed),
            _ if self.has_sent_its_last() && is_delivered => {
                // The rest of a pipeline gets no refusal: libraries resend after a close, not after an error.
                self.caller.hold.take_if(|hold| !hold.is_waiting());
                Some(End::Shutdown)
            }
            Gate::Paused { leaves } => {
                // Waiting for one that can never be seen at rest would only hold up the others.
                let is_idle_or_blocked =
                    protocol.is_opaque() || (protocol.is_idle_or_blocked() && !protocol.is_about_to_wake());
                self.caller.claim_first_arrival(leaves);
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
        let protocol = &self.caller.protocol;
        self.gate == Gate::Closing && !protocol.is_subscribed() && !protocol.is_watching()
    }

    fn has_sent_its_last(&self) -> bool {
        self.is_closing() && self.caller.protocol.may_stop_sending() && !self.caller.has_begun_command
    }

    fn count_busy(&mut self, is_busy: bool) {
        if is_busy != self.busy.is_some() {
            self.busy = is_busy.then(|| self.caller.shared.counters.busy.enter());
        }
    }

    fn step_requests(&mut self, cx: &mut Context<'_>) -> Step {
        if self.sending != Sending::Open {
            return Poll::Pending;
        }
        if let Backend::Own(backend) = &mut self.backend {
            if let Err(broken) = ready!(self.requests.poll_flush(cx, backend)) {
                return self.after_request(cx, Err(broken));
            }
            if self.caller.protocol.is_interrupted() {
                let Some(command) = self.caller.protocol.injected_command() else { return Poll::Pending };
                let sent = self.requests.send(cx, backend, command);
                return self.after_request(cx, sent.map(|()| Moved::Copied));
            }
        }
        let protocol = &self.caller.protocol;
        match self.gate {
            _ if self.holds_rejected_commands() => self.caller.poll_held(cx).map(Err),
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
        match ready!(self.caller.poll_speaks(cx)) {
            Ok(()) => Poll::Pending,
            Err(_) => self.after_request(cx, Ok(Moved::EndOfStream)),
        }
    }

    fn step_holding(&mut self, cx: &mut Context<'_>) -> Step {
        ready!(self.caller.poll_speaks(cx))?;
        if let Poll::Ready(end) = self.caller.poll_held(cx) {
            return Poll::Ready(Err(end));
        }
        if self.waits_it_out() || !self.caller.hold.as_ref().is_some_and(|hold| hold.is_full()) {
            return Poll::Pending;
        }
        // A bulk load should outlive a slow fork, so from here on it feels the stall directly.
        self.gate = Gate::Open;
        Poll::Ready(Ok(()))
    }

    /// Holds the next command, unless a master that runs a script may have it.
    fn step_busy(&mut self, cx: &mut Context<'_>) -> Step {
        let step = self.step_holding(cx);
        match (step, allowed_while_busy(self.caller.unsent())) {
            (Poll::Pending, Some(length)) if !self.is_riding() => self.step_sending_up_to(cx, length),
            (step, _) => step,
        }
    }

    fn step_sending(&mut self, cx: &mut Context<'_>) -> Step {
        self.step_sending_up_to(cx, CHUNK)
    }

    /// The limit applies to the bytes that are held for a connection of the client's own.
    fn step_sending_up_to(&mut self, cx: &mut Context<'_>, max_held_bytes: usize) -> Step {
        ready!(self.caller.poll_room())?;
        let stops = self.is_paused() || self.is_closing();
        let backend = match &mut self.backend {
            Backend::Own(backend) => backend,
            Backend::Shared(ride) => return ride.step_requests(cx, self.caller, &mut self.sending, stops),
        };
        let Caller { socket, protocol, hold, has_begun_command, shared, .. } = self.caller;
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
                sent.map(|()| Moved::Copied)
            }
        };
        self.after_request(cx, moved)
    }

    fn after_request(&mut self, cx: &mut Context<'_>, moved: Result<Moved, Broken>) -> Step {
        match moved {
            Ok(Moved::Copied) => {}
            Ok(Moved::Spliced(count)) => self.caller.protocol.send_unseen(count),
            Ok(Moved::EndOfStream)
                if self.caller.has_had_every_reply() && !self.caller.protocol.receives_pushes() =>
            {
                // A reset spares both ends a handshake, and us a port that is barred for a minute.
                self.backend.reset_on_close();
                return Poll::Ready(Err(End::ClientClosed));
            }
            Ok(Moved::EndOfStream) => self.finish_sending(cx),
            Err(Broken::Sink) => self.sending = Sending::BackendRefused,
            Err(Broken::Source) => return Poll::Ready(Err(End::ClientClosed)),
        }
        Poll::Ready(Ok(()))
    }

    fn step_replies(&mut self, cx: &mut Context<'_>) -> Step {
        if self.caller.protocol.is_withholding() {
            ready!(self.caller.poll_flush(cx))?;
            if let Poll::Ready(step) = self.step_withheld(cx) {
                return Poll::Ready(step);
            }
        }
        let is_paused = self.is_paused();
        let backend = match &mut self.backend {
            Backend::Own(backend) => backend,
            Backend::Shared(ride) => return ride.step_replies(cx, self.caller, self.sending),
        };
        ready!(self.caller.poll_flush(cx))?;
        if is_paused {
            self.caller.protocol.expect_unblocking(true);
        }
        let Caller { socket, protocol, replies, stranger, mirror, shared, .. } = self.caller;
        let body_left = if mirror.is_some() { 0 } else { protocol.reply_body_left() };
        let moved = replies.poll_move(cx, backend, socket, body_left, |bytes| {
            stranger.take_if(|stranger| stranger.is_admitted_by(bytes));
            protocol.note_transfer(bytes.len());
            let shown = protocol.filter(bytes);
            mirror.iter_mut().for_each(|mirror| mirror.delivered.add(&shown));
            shown
        });
        match ready!(moved) {
            Ok(Moved::Copied) => {}
            Ok(Moved::Spliced(count)) => protocol.receive_unseen(count),
            Ok(Moved::EndOfStream) | Err(Broken::Source) => return Poll::Ready(Err(End::BackendClosed)),
            Err(Broken::Sink) => return Poll::Ready(Err(End::ClientClosed)),
        }
        while let Some(news) = protocol.next_script_event() {
            shared.scripts.note(news);
        }
        Poll::Ready(Ok(()))
    }
}
