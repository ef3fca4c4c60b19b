//! Carries the backend's replies to the client.
//!
//! Every reply to a client's command is handed to the client in this file, unless it waits for the replicas
//! first. The replies take four paths.
//!
//! | Path | Replies |
//! |---|---|
//! | [`Link::step_replies`] | Come from a dedicated connection. The rest of a large value is spliced, and is never seen |
//! | [`SharedBackend::step_replies`] | Come from a shared connection |
//! | [`SharedBackend::pass_on_replies`] | Are still in the inbox when the client leaves a shared connection |
//! | [`release_withheld`] | Began with a rejection, and were withheld in case their commands could be sent again |

use std::borrow::Cow;
use std::task::{Context, Poll, ready};

use super::direction::{BrokenSide, Transfer};
use super::shared::SharedBackend;
use super::state::{Gate, Sending};
use super::{BackendConnection, Link, LinkStep};
use crate::relay::CloseReason;
use crate::relay::client::RelayClient;
use crate::resp::LARGE_PAYLOAD;

impl Link<'_, '_> {
    #[inline]
    pub(super) fn step_replies(&mut self, cx: &mut Context<'_>) -> LinkStep {
        if self.client.protocol.is_withholding() {
            ready!(self.client.poll_flush(cx))?;
            if let Poll::Ready(step) = self.step_withheld(cx) {
                return Poll::Ready(step);
            }
        }
        let backend = match &mut self.backend {
            BackendConnection::Dedicated(backend) => backend,
            BackendConnection::Shared(backend) => {
                return backend.step_replies(cx, self.client, self.state.sending());
            }
        };
        ready!(self.client.poll_flush(cx))?;
        if matches!(self.state.gate(), Gate::Paused { .. }) {
            self.client.protocol.expect_unblocking(true);
        }
        let RelayClient { socket, protocol, replies, write_target, pending_login, mirror, relay, .. } =
            self.client;
        let mut held = None;
        let body_left = if mirror.is_some() { 0 } else { protocol.reply_body_left() };
        let moved = replies.poll_move(cx, backend, socket, body_left, |bytes| {
            pending_login.take_if(|pending_login| pending_login.is_completed_by(bytes));
            protocol.note_transfer(bytes.len());
            let shown = protocol.filter(bytes);
            mirror.iter_mut().for_each(|mirror| mirror.delivered.add(&shown));
            if write_target.is_some() && protocol.has_unconfirmed_reply() {
                held = Some(shown.into_owned());
                return Cow::Borrowed(&[]);
            }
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
        while let Some(event) = protocol.next_script_event() {
            relay.scripts.note(event);
        }
        if let Some(held) = held {
            replies.extend(|_| held);
            self.client.hold_replies_to_writes();
        }
        Poll::Ready(Ok(()))
    }
}

impl SharedBackend {
    #[inline]
    fn step_replies(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut RelayClient<'_>,
        sending: Sending,
    ) -> LinkStep {
        if !client.replies.is_flushed() {
            // A client that does not read may never finish the flush, so this check comes first.
            if self.handle.is_cut_off() {
                return Poll::Ready(Err(CloseReason::TooSlow));
            }
            ready!(client.poll_flush(cx))?;
        }
        let Poll::Ready(chunk) = self.handle.poll_replies(cx)? else {
            let is_done = sending == Sending::ClientFinished && client.protocol.is_quiet();
            return if is_done { Poll::Ready(Err(CloseReason::ClientClosed)) } else { Poll::Pending };
        };
        self.has_had_large_reply |= chunk.len() >= LARGE_PAYLOAD;
        let shown = client.protocol.filter(&chunk);
        Poll::Ready(client.send_replies(cx, &shown))
    }

    /// Queues the replies that the client has not taken, since it may read only after it has written everything.
    pub(super) fn pass_on_replies(self, client: &mut RelayClient<'_>) {
        let RelayClient { protocol, replies, .. } = client;
        replies.extend(|mut unsent| {
            unsent.extend(protocol.release_withheld());
            self.handle.leave(unsent, |chunk, unsent| unsent.extend_from_slice(&protocol.filter(chunk)))
        });
        client.hold_replies_to_writes();
    }
}

/// The client's earlier replies must have been flushed.
pub(super) fn release_withheld(
    cx: &mut Context<'_>,
    client: &mut RelayClient<'_>,
) -> Result<(), CloseReason> {
    let replies = client.protocol.release_withheld();
    client.send_replies(cx, &replies)
}
