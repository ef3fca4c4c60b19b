//! A link whose backend is a trunk, and its way there and back.

use std::task::{Context, Poll, ready};

use rolecall_redis::stream::with_scratch;

use super::{Backend, Gate, Link, Sending, Step};
use crate::relay::client::Caller;
use crate::relay::hold::Hold;
use crate::relay::multiplex::Rider;
use crate::relay::stats::Counted;
use crate::relay::{End, multiplex};
use crate::resp::LARGE_PAYLOAD;
use crate::routing::Place;
use crate::session::ends_a_stall;

pub(in crate::relay) struct Ride {
    pub(super) rider: Rider,
    has_had_large_reply: bool,
    /// The client's next command waits in its hold, for a connection of its own.
    is_ending: bool,
    _counted: Counted,
}

impl<'c, 'a> Link<'c, 'a> {
    /// Like [`Self::poll`], and exchanges the client's own connection for a seat when it may.
    #[inline]
    pub(in crate::relay) fn poll_and_share(&mut self, cx: &mut Context<'_>, place: &Place) -> Poll<End> {
        let mut polled = self.poll(cx);
        while polled.is_pending() && self.resend.is_some() && self.resume_sending(cx, place) {
            polled = self.poll(cx);
        }
        let may_board = !self.is_riding() && self.caller.protocol.may_share();
        if self.reservation.is_some() && !may_board && self.caller.protocol.is_quiet() {
            self.reservation = None;
        }
        if polled.is_pending() && may_board && self.try_board(cx, place) { self.poll(cx) } else { polled }
    }

    #[cold]
    fn try_board(&mut self, cx: &mut Context<'_>, place: &Place) -> bool {
        let Caller { protocol, hold, replies, shared, port, locality, worker, .. } = self.caller;
        let is_idle = self.sending == Sending::Open && hold.is_none() && replies.is_flushed();
        if self.gate != Gate::Open || !is_idle || !shared.takes_riders() {
            return false;
        }
        // The client may have changed its login or database while the trunk was opening.
        let (earlier, identity) = (self.reservation.take(), protocol.identity());
        let rider = multiplex::reserve(shared, *worker, (*port, place), *locality, identity);
        drop(earlier);
        match rider.map(|rider| (rider.poll_open(cx), rider)) {
            Some((Poll::Pending, rider)) => self.reservation = Some(rider),
            Some((Poll::Ready(true), rider)) => {
                shared.counters.rides_begun.add(1);
                let _counted = shared.counters.riders.enter();
                let ride = Ride { rider, has_had_large_reply: false, is_ending: false, _counted };
                self.backend.reset_on_close();
                self.backend = Backend::Shared(ride);
                return true;
            }
            Some((Poll::Ready(false), _)) | None => protocol.back_off_sharing(),
        }
        false
    }

    /// Whether its next command needs a connection of its own, and nothing is left to run before it.
    #[inline]
    pub(in crate::relay) fn must_alight(&self) -> bool {
        let Backend::Shared(ride) = &self.backend else { return false };
        let must_leave = match self.gate {
            Gate::Open => ride.is_ending,
            Gate::Closing => ride.is_ending && self.caller.has_begun_command,
            Gate::Busy => ends_a_stall(self.caller.unsent()),
            Gate::Holding | Gate::Shut | Gate::Paused { .. } => false,
        };
        must_leave && ride.rider.is_owed_nothing() && !self.holds_rejected_commands()
    }

    /// Its unread replies go along, so that a client which reads only after it has written all is not stuck.
    pub(in crate::relay) fn alight(self) -> &'c mut Caller<'a> {
        let (caller, backend) = self.into_parts();
        if let Backend::Shared(Ride { rider, .. }) = backend {
            let Caller { protocol, replies, .. } = caller;
            replies.extend(|mut unsent| {
                unsent.extend(protocol.release_withheld());
                rider.leave(unsent, |chunk, unsent| unsent.extend_from_slice(&protocol.filter(chunk)))
            });
        }
        caller.protocol.back_off_sharing();
        caller
    }
}

impl Ride {
    #[inline]
    pub(super) fn step_requests(
        &mut self,
        cx: &mut Context<'_>,
        caller: &mut Caller<'_>,
        sending: &mut Sending,
        stops: bool,
    ) -> Step {
        let Caller { socket, protocol, hold, has_begun_command, replies, shared, worker, .. } = caller;
        if self.is_ending {
            // It may not read before it has written all, and it cannot leave before it has read.
            if let Some(held) = hold.as_mut().filter(|_| !replies.is_flushed()) {
                held.fill(cx, socket);
            }
            return Poll::Pending;
        }
        // Only Redis can keep any amount for a client that does not read.
        let is_welcome = replies.is_flushed() && !self.has_had_large_reply && shared.takes_riders();
        let mut offer = |bytes: &[u8]| {
            let batch = is_welcome.then(|| self.rider.offer(bytes));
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
        if count.map_err(|_| End::ClientClosed)? > 0 {
            return Poll::Ready(Ok(()));
        }
        (*hold, *has_begun_command, *sending) = (None, false, Sending::ClientFinished);
        Poll::Ready(if caller.has_had_every_reply() { Err(End::ClientClosed) } else { Ok(()) })
    }

    #[inline]
    pub(super) fn step_replies(
        &mut self,
        cx: &mut Context<'_>,
        caller: &mut Caller<'_>,
        sending: Sending,
    ) -> Step {
        if !caller.replies.is_flushed() {
            // It may be stuck in the flush for good.
            (!self.rider.is_cut_off()).then_some(()).ok_or(End::TooSlow)?;
            ready!(caller.poll_flush(cx))?;
        }
        let Poll::Ready(chunk) = self.rider.poll_replies(cx)? else {
            let is_done = sending == Sending::ClientFinished && caller.protocol.is_quiet();
            return if is_done { Poll::Ready(Err(End::ClientClosed)) } else { Poll::Pending };
        };
        self.has_had_large_reply |= chunk.len() >= LARGE_PAYLOAD;
        let Caller { socket, protocol, replies, .. } = caller;
        replies.send(cx, socket, &protocol.filter(&chunk)).map_err(|_| End::ClientClosed)?;
        Poll::Ready(Ok(()))
    }
}
