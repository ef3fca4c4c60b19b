//! Resends the commands that a server has rejected, as with `-LOADING`, before the probes noticed why.
//!
//! The protocol state withholds the rejections, and the link's [`ResendStage`] decides what becomes of them. This
//! file does the waiting: first for the other replies, and then for a probe.

use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;

use super::replies::release_withheld;
use super::state::{LinkEvent, ResendStage};
use super::{Link, LinkStep};
use crate::relay::hold::Hold;
use crate::routing::Assignment;
use crate::session::Rejected;

/// The wait for the other replies is limited, since a command behind the rejected one may block for ever.
const COLLECT_TIMEOUT: Duration = Duration::from_secs(2);

impl Link<'_, '_> {
    /// Waits, takes the commands back or releases their replies. The client's earlier replies must have been flushed.
    #[cold]
    pub(super) fn step_withheld(&mut self, cx: &mut Context<'_>) -> LinkStep {
        let Self { client, state, resend_wait, .. } = self;
        let (before, rejected) = (state.resend(), client.protocol.rejected());
        state.apply(LinkEvent::Withheld { index: client.protocol.replies_received(), rejected: &rejected });
        resend_wait.take_if(|_| state.resend() != before);
        match (state.resend().map(|resend| resend.stage), rejected) {
            (Some(ResendStage::Collecting), _)
                if resend_wait
                    .get_or_insert_with(|| sleep(COLLECT_TIMEOUT).boxed())
                    .poll_unpin(cx)
                    .is_pending() =>
            {
                return Poll::Pending;
            }
            (Some(ResendStage::Held), Rejected::All(commands))
                if client.hold.get_or_insert_with(|| Hold::new(client.relay, &[])).put_back(commands) =>
            {
                client.protocol.rewind();
            }
            _ => {
                state.apply(LinkEvent::Released);
                *resend_wait = None;
                release_withheld(cx, client)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Says whether the held commands may go to the same server now, so that the link must be polled again.
    #[cold]
    pub(super) fn resume_sending(&mut self, cx: &mut Context<'_>, assignment: &Assignment) -> bool {
        self.state.apply(LinkEvent::Answered(self.client.protocol.replies_received()));
        if !self.state.holds_rejected_commands() {
            self.resend_wait.take_if(|_| self.state.resend().is_none());
            return false;
        }
        let server_ready = self.resend_wait.get_or_insert_with(|| {
            let (routing, port, assignment) =
                (self.client.relay.routing.clone(), self.client.port, assignment.clone());
            Box::pin(async move {
                routing.probes.probe_now(assignment.server.address).await;
                routing.wait_for(|state| state.accepts_connections(port, &assignment).then_some(())).await;
            })
        });
        let resumes = server_ready.poll_unpin(cx).is_ready();
        if resumes {
            self.state.apply(LinkEvent::ServerReady);
            self.resend_wait = None;
        }
        resumes
    }
}
