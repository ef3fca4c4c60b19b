//! A link whose backend is a trunk, and its way there and back.

use std::task::{Context, Poll, ready};

use rolecall_redis::stream::with_scratch;

use super::{BackendConnection, Gate, Link, Sending, Step};
use crate::relay::client::RelayClient;
use crate::relay::hold::Hold;
use crate::relay::multiplex::SharedHandle;
use crate::relay::stats::GaugeGuard;
use crate::relay::{CloseReason, multiplex};
use crate::resp::LARGE_PAYLOAD;
use crate::routing::Assignment;
use crate::session::ends_a_stall;

pub(in crate::relay) struct SharedBackend {
    pub(super) handle: SharedHandle,
    has_had_large_reply: bool,
    /// The client's next command waits in its hold, for a connection of its own.
    is_ending: bool,
    _counted: GaugeGuard,
}

impl<'c, 'a> Link<'c, 'a> {
    /// Like [`Self::poll`], and exchanges the client's own connection for a seat when it may.
    #[inline]
    pub(in crate::relay) fn poll_and_share(
        &mut self,
        cx: &mut Context<'_>,
        assignment: &Assignment,
    ) -> Poll<CloseReason> {
        let mut polled = self.poll(cx);
        while polled.is_pending() && self.resend.is_some() && self.resume_sending(cx, assignment) {
            polled = self.poll(cx);
        }
        let may_join = !self.is_shared() && self.client.protocol.may_share();
        if self.reservation.is_some() && !may_join && self.client.protocol.is_quiet() {
            self.reservation = None;
        }
        if polled.is_pending() && may_join && self.try_join_shared(cx, assignment) {
            self.poll(cx)
        } else {
            polled
        }
    }

    #[cold]
    fn try_join_shared(&mut self, cx: &mut Context<'_>, assignment: &Assignment) -> bool {
        let RelayClient { protocol, hold, replies, shared, port, locality, worker, .. } = self.client;
        let is_idle = self.sending == Sending::Open && hold.is_none() && replies.is_flushed();
        if self.gate != Gate::Open || !is_idle || !shared.accepts_sharing() {
            return false;
        }
        // The client may have changed its login or database while the trunk was opening.
        let (earlier, identity) = (self.reservation.take(), protocol.identity());
        let handle = multiplex::reserve(shared, *worker, (*port, assignment), *locality, identity);
        drop(earlier);
        match handle.map(|handle| (handle.poll_open(cx), handle)) {
            Some((Poll::Pending, handle)) => self.reservation = Some(handle),
            Some((Poll::Ready(true), handle)) => {
                shared.counters.shared_joins.add(1);
                let _counted = shared.counters.sharing_clients.enter();
                let backend =
                    SharedBackend { handle, has_had_large_reply: false, is_ending: false, _counted };
                self.backend.reset_on_close();
                self.backend = BackendConnection::Shared(backend);
                return true;
            }
            Some((Poll::Ready(false), _)) | None => protocol.back_off_sharing(),
        }
        false
    }

    /// Whether its next command needs a connection of its own, and nothing is left to run before it.
    #[inline]
    pub(in crate::relay) fn must_leave_shared(&self) -> bool {
        let BackendConnection::Shared(backend) = &self.backend else { return false };
        let must_leave = match self.gate {
            Gate::Open => backend.is_ending,
            Gate::Closing => backend.is_ending && self.client.has_begun_command,
            Gate::Busy => ends_a_stall(self.client.unsent()),
            Gate::Holding | Gate::Shut | Gate::Paused { .. } => false,
        };
        must_leave && backend.handle.is_owed_nothing() && !self.holds_rejected_commands()
    }

    /// Its unread replies go along, so that a client which reads only after it has written all is not stuck.
    pub(in crate::relay) fn leave_shared(self) -> &'c mut RelayClient<'a> {
        let (client, backend) = self.into_parts();
        if let BackendConnection::Shared(SharedBackend { handle, .. }) = backend {
            let RelayClient { protocol, replies, .. } = client;
            replies.extend(|mut unsent| {
                unsent.extend(protocol.release_withheld());
                handle.leave(unsent, |chunk, unsent| unsent.extend_from_slice(&protocol.filter(chunk)))
            });
        }
        client.protocol.back_off_sharing();
        client
    }
}

impl SharedBackend {
    #[inline]
    pub(super) fn step_requests(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut RelayClient<'_>,
        sending: &mut Sending,
        stops: bool,
    ) -> Step {
        let RelayClient { socket, protocol, hold, has_begun_command, replies, shared, worker, .. } = client;
        if self.is_ending {
            // It may not read before it has written all, and it cannot leave before it has read.
            if let Some(held) = hold.as_mut().filter(|_| !replies.is_flushed()) {
                held.fill(cx, socket);
            }
            return Poll::Pending;
        }
        // Only Redis can keep any amount for a client that does not read.
        let is_welcome = replies.is_flushed() && !self.has_had_large_reply && shared.accepts_sharing();
        let mut offer = |bytes: &[u8]| {
            let batch = is_welcome.then(|| self.handle.offer(bytes));
            self.is_ending = batch.as_ref().is_none_or(|batch| batch.is_last);
            let taken = batch.map_or(0, |batch| batch.bytes);
            shared.counters.bytes[*worker].requests.copied.add(taken);
            protocol.send(&bytes[..taken]);
            *has_begun_command = taken < bytes.len() && (taken == 0 || !stops);
            taken
        };
        let count = match hold {
            None => ready!(with_scratch(|scratch| {
                socket.poll_chunk(cx, scratch).map_ok(|count| {
                    let taken = if count > 0 { offer(&scratch[..count]) } else { 0 };
                    *hold = (taken < count).then(|| Hold::new(shared, &scratch[taken..count]));
                    count
                })
            })),
            Some(held) => {
                held.release(socket, shared)?;
                let taken = if held.next_chunk().is_empty() { 0 } else { offer(held.next_chunk()) };
                held.advance(taken);
                if taken > 0 || self.is_ending || held.next_chunk().is_empty() {
                    hold.take_if(|held| held.next_chunk().is_empty());
                    return Poll::Ready(Ok(()));
                }
                ready!(held.poll_more(cx, socket))
            }
        };
        if count.map_err(|_| CloseReason::ClientClosed)? > 0 {
            return Poll::Ready(Ok(()));
        }
        (*hold, *has_begun_command, *sending) = (None, false, Sending::ClientFinished);
        Poll::Ready(if client.has_had_every_reply() { Err(CloseReason::ClientClosed) } else { Ok(()) })
    }

    #[inline]
    pub(super) fn step_replies(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut RelayClient<'_>,
        sending: Sending,
    ) -> Step {
        if !client.replies.is_flushed() {
            // It may be stuck in the flush for good.
            (!self.handle.is_cut_off()).then_some(()).ok_or(CloseReason::TooSlow)?;
            ready!(client.poll_flush(cx))?;
        }
        let Poll::Ready(chunk) = self.handle.poll_replies(cx)? else {
            let is_done = sending == Sending::ClientFinished && client.protocol.is_quiet();
            return if is_done { Poll::Ready(Err(CloseReason::ClientClosed)) } else { Poll::Pending };
        };
        self.has_had_large_reply |= chunk.len() >= LARGE_PAYLOAD;
        let RelayClient { socket, protocol, replies, .. } = client;
        replies.send(cx, socket, &protocol.filter(&chunk)).map_err(|_| CloseReason::ClientClosed)?;
        Poll::Ready(Ok(()))
    }
}
