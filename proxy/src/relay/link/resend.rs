//! Sends again the commands that a server has rejected, as with `-LOADING`, before the probes noticed why.
//!
//! | Stage | The link |
//! |---|---|
//! | Collecting | Waits for the replies to all that is in flight. Unless each is a rejection, the client gets them as they came |
//! | Held | Holds the commands until a new probe has shown the server fit, or until the routes move the client |
//! | Resent | Goes on as usual, and counts the attempt in case the same command is rejected again |

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::{Sleep, sleep};

use super::{Link, Sending, Step};
use crate::relay::CloseReason;
use crate::relay::hold::Hold;
use crate::routing::Assignment;
use crate::session::Rejected;

/// A command behind a rejected one may block for ever.
const COLLECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A server that the probes find fit, and that still rejects a command this often, means it.
const MAX_ATTEMPTS: u8 = 3;

pub(super) struct Resend {
    /// This is the index of the first rejected command.
    index: u64,
    attempts: u8,
    stage: Stage,
}

enum Stage {
    Collecting(Pin<Box<Sleep>>),
    /// The future ends when the commands may be sent to the same server again.
    Held(Option<BoxFuture<'static, ()>>),
    Resent,
}

impl Link<'_, '_> {
    #[inline]
    pub(in crate::relay) fn holds_rejected_commands(&self) -> bool {
        self.resend.as_ref().is_some_and(|resend| matches!(resend.stage, Stage::Held(_)))
    }

    /// Decides on the replies that are withheld. The client's lane must be flushed.
    #[cold]
    pub(super) fn step_withheld(&mut self, cx: &mut Context<'_>) -> Step {
        let client = &mut *self.client;
        let index = client.protocol.replies_received();
        self.resend.take_if(|resend| resend.index != index);
        let resend =
            self.resend.get_or_insert_with(|| Box::new(Resend { index, attempts: 0, stage: Stage::Resent }));
        let may_resend = resend.attempts < MAX_ATTEMPTS && self.sending == Sending::Open;
        match client.protocol.rejected() {
            Rejected::SoFar if may_resend && resend.poll_collect_timeout(cx).is_pending() => {
                return Poll::Pending;
            }
            Rejected::All(commands)
                if may_resend
                    && client
                        .hold
                        .get_or_insert_with(|| Hold::new(client.shared, &[]))
                        .put_back(commands) =>
            {
                client.protocol.rewind();
                (resend.attempts, resend.stage) = (resend.attempts + 1, Stage::Held(None));
            }
            _ => {
                self.resend = None;
                let replies = client.protocol.release_withheld();
                client.replies.send(cx, client.socket, &replies).map_err(|_| CloseReason::ClientClosed)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Says whether the held commands may go to the same server now, so that the link must be polled again.
    #[cold]
    pub(super) fn resume_sending(&mut self, cx: &mut Context<'_>, assignment: &Assignment) -> bool {
        let Some(resend) = &mut self.resend else { return false };
        let Stage::Held(is_fit) = &mut resend.stage else {
            let index = self.client.protocol.replies_received();
            self.resend.take_if(|resend| resend.index != index);
            return false;
        };
        let is_fit = is_fit.get_or_insert_with(|| {
            let (routing, port, assignment) =
                (self.client.shared.routing.clone(), self.client.port, assignment.clone());
            Box::pin(async move {
                routing.probes.probe_now(assignment.server.address).await;
                routing.wait_for(|state| state.accepts_connections(port, &assignment).then_some(())).await;
            })
        });
        let resumes = is_fit.poll_unpin(cx).is_ready();
        if resumes {
            resend.stage = Stage::Resent;
        }
        resumes
    }
}

impl Resend {
    fn poll_collect_timeout(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.stage {
            Stage::Collecting(timeout) => timeout.poll_unpin(cx),
            stage => {
                *stage = Stage::Collecting(Box::pin(sleep(COLLECT_TIMEOUT)));
                self.poll_collect_timeout(cx)
            }
        }
    }
}
