//! Carries the client's bytes to the backend, as far as the link's [`RequestAction`] allows.

use std::borrow::Cow;
use std::task::{Context, Poll, ready};

use rolecall_redis::stream::{CHUNK, with_scratch};

use super::direction::{BrokenSide, Transfer};
use super::shared::SharedBackend;
use super::state::{LinkEvent, LinkState, RequestAction};
use super::{BackendConnection, Link, LinkStep};
use crate::relay::CloseReason;
use crate::relay::client::RelayClient;
use crate::relay::hold::Hold;
use crate::session::{ProtocolState, allowed_while_busy, begins_with_read};

impl Link<'_, '_> {
    #[inline]
    pub(super) fn step_requests(&mut self, cx: &mut Context<'_>) -> LinkStep {
        let action = self.state.request_action(&self.client.protocol, self.client.has_begun_command);
        if action != RequestAction::Nothing
            && let BackendConnection::Dedicated(backend) = &mut self.backend
        {
            if let Err(broken) = ready!(self.requests.poll_flush(cx, backend)) {
                return self.after_request(cx, Err(broken));
            }
            if self.client.protocol.is_interrupted() {
                let Some(command) = self.client.protocol.injected_command() else { return Poll::Pending };
                let sent = self.requests.send(cx, backend, command);
                return self.after_request(cx, sent.map(|()| Transfer::Copied));
            }
        }
        match action {
            RequestAction::Send => self.step_sending(cx, false, CHUNK),
            RequestAction::SendToBoundary => self.step_sending(cx, true, CHUNK),
            RequestAction::Hold => self.step_holding(cx),
            RequestAction::HoldWhileBusy => {
                match (self.step_holding(cx), allowed_while_busy(self.client.unsent())) {
                    (Poll::Pending, Some(length)) if !self.is_shared() => {
                        self.step_sending(cx, false, length)
                    }
                    (step, _) => step,
                }
            }
            // Once its first byte is sent, the rest of the read follows as the current command.
            RequestAction::HoldWrites => match self.step_holding(cx) {
                Poll::Pending if begins_with_read(self.client.unsent()) && !self.is_shared() => {
                    self.step_sending(cx, false, 1)
                }
                Poll::Ready(Err(CloseReason::HoldTimeout)) => Poll::Ready(Err(CloseReason::NoReplica)),
                step => step,
            },
            RequestAction::HoldRejected => self.client.poll_held(cx).map(Err),
            // A close must be passed on, or Redis could pop an element for a client that has left.
            RequestAction::LeaveUnread => match ready!(self.client.poll_has_input(cx)) {
                Ok(()) => Poll::Pending,
                Err(_) => self.after_request(cx, Ok(Transfer::EndOfStream)),
            },
            RequestAction::Nothing => Poll::Pending,
        }
    }

    fn step_holding(&mut self, cx: &mut Context<'_>) -> LinkStep {
        ready!(self.client.poll_has_input(cx))?;
        if let Poll::Ready(reason) = self.client.poll_held(cx) {
            return Poll::Ready(Err(reason));
        }
        let before = self.state;
        if self.client.hold.as_ref().is_some_and(|hold| hold.is_full()) {
            self.state.apply(LinkEvent::HoldFull);
        }
        if self.state == before { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    /// Sends a chunk. If it `stops`, the chunk ends with the current command or transaction. On a dedicated connection,
    /// at most `max_held_bytes` are taken from the hold.
    fn step_sending(&mut self, cx: &mut Context<'_>, stops: bool, max_held_bytes: usize) -> LinkStep {
        ready!(self.client.poll_room())?;
        let backend = match &mut self.backend {
            BackendConnection::Dedicated(backend) => backend,
            BackendConnection::Shared(backend) => {
                return backend.step_requests(cx, self.client, &mut self.state, stops);
            }
        };
        let RelayClient { socket, protocol, hold, has_begun_command, relay, .. } = self.client;
        let body_left = protocol.request_body_left();
        let mut admit = |protocol: &mut ProtocolState, bytes: &[u8]| {
            let taken = match (stops, std::mem::take(has_begun_command)) {
                (false, _) => protocol.admit(bytes),
                (true, false) => protocol.send_until_stop(bytes),
                // Once its first byte is sent, the command counts as the current one.
                (true, true) => protocol.admit(&bytes[..bytes.len().min(1)]),
            };
            protocol.note_transfer(taken);
            taken
        };
        let moved = match hold {
            None => ready!(self.requests.poll_move(cx, socket, backend, body_left, |bytes| {
                let (admitted, rest) = bytes.split_at(admit(protocol, bytes));
                if !rest.is_empty() {
                    *hold = Some(Hold::new(relay, rest));
                }
                Cow::Borrowed(admitted)
            })),
            Some(held) => {
                held.release(socket, relay)?;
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

    fn after_request(&mut self, cx: &mut Context<'_>, moved: Result<Transfer, BrokenSide>) -> LinkStep {
        match moved {
            Ok(Transfer::Copied) => {}
            Ok(Transfer::Spliced(count)) => self.client.protocol.send_unseen(count),
            Ok(Transfer::EndOfStream)
                if self.client.has_had_every_reply() && !self.client.protocol.receives_pushes() =>
            {
                // A reset spares both ends a handshake, and keeps our port out of TIME_WAIT.
                self.backend.reset_on_close();
                return Poll::Ready(Err(CloseReason::ClientClosed));
            }
            Ok(Transfer::EndOfStream) => self.finish_sending(cx),
            Err(BrokenSide::Sink) => self.state.apply(LinkEvent::BackendRefused),
            Err(BrokenSide::Source) => return Poll::Ready(Err(CloseReason::ClientClosed)),
        }
        Poll::Ready(Ok(()))
    }
}

impl SharedBackend {
    #[inline]
    fn step_requests(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut RelayClient<'_>,
        state: &mut LinkState,
        stops: bool,
    ) -> LinkStep {
        // A further command would cost the client its shared connection, as if it had stopped reading.
        if client.has_held_reply() {
            return Poll::Pending;
        }
        let RelayClient { socket, protocol, hold, has_begun_command, replies, relay, worker, .. } = client;
        if state.is_leaving_shared() {
            // The client may read only after it has written everything, and it cannot leave before it has read.
            if let Some(held) = hold.as_mut().filter(|_| !replies.is_flushed()) {
                held.fill(cx, socket);
            }
            return Poll::Pending;
        }
        // Only Redis can buffer an unlimited amount for a client that does not read.
        let may_share = replies.is_flushed() && !self.has_had_large_reply && relay.accepts_sharing();
        let mut offer = |bytes: &[u8]| {
            let batch = may_share.then(|| self.handle.offer(bytes));
            if batch.as_ref().is_none_or(|batch| batch.is_last) {
                state.apply(LinkEvent::CommandNotShareable);
            }
            let taken = batch.map_or(0, |batch| batch.bytes);
            relay.counters.bytes[*worker].requests.copied.add(taken);
            protocol.send(&bytes[..taken]);
            *has_begun_command = taken < bytes.len() && (taken == 0 || !stops);
            taken
        };
        let count = match hold {
            None => ready!(with_scratch(|scratch| {
                socket.poll_chunk(cx, scratch).map_ok(|count| {
                    let taken = if count > 0 { offer(&scratch[..count]) } else { 0 };
                    *hold = (taken < count).then(|| Hold::new(relay, &scratch[taken..count]));
                    count
                })
            })),
            Some(held) => {
                held.release(socket, relay)?;
                let taken = if held.next_chunk().is_empty() { 0 } else { offer(held.next_chunk()) };
                held.advance(taken);
                if taken > 0 || state.is_leaving_shared() || held.next_chunk().is_empty() {
                    hold.take_if(|held| held.next_chunk().is_empty());
                    return Poll::Ready(Ok(()));
                }
                ready!(held.poll_more(cx, socket))
            }
        };
        if count.map_err(|_| CloseReason::ClientClosed)? > 0 {
            return Poll::Ready(Ok(()));
        }
        (*hold, *has_begun_command) = (None, false);
        state.apply(LinkEvent::ClientFinished);
        Poll::Ready(if client.has_had_every_reply() { Err(CloseReason::ClientClosed) } else { Ok(()) })
    }
}
