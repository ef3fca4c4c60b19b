//! A client joined to a backend: two independent lanes, and a gate on the client's commands.
//!
//! The link borrows the client and owns the backend, so the client can outlive it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::hold::Hold;
use super::lane::{Broken, Lane, Moved};
use super::{End, Shared};
use crate::resp::Conversation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    Open,
    /// The next command waits unsent. A connection with something in flight goes on as a direct
    /// one would, since its fate is already tied to this backend.
    Holding,
    /// The command or transaction under way is the last.
    Closing,
}

pub(super) struct Link<'a> {
    client: &'a mut TcpStream,
    backend: TcpStream,
    conversation: Conversation,
    requests: Lane<'a>,
    replies: Lane<'a>,
    gate: Gate,
    hold: Option<Box<Hold>>,
    sending: Sending,
    shared: &'a Shared,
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

impl<'a> Link<'a> {
    pub(super) fn new(
        client: &'a mut TcpStream,
        backend: TcpStream,
        hold: Option<Box<Hold>>,
        shared: &'a Shared,
        worker: usize,
    ) -> Self {
        let counters = &shared.counters.bytes[worker];
        Self {
            client,
            backend,
            conversation: Conversation::default(),
            requests: Lane::new(&counters.requests),
            replies: Lane::new(&counters.replies),
            gate: Gate::Open,
            hold,
            sending: Sending::Open,
            shared,
        }
    }

    pub(super) fn set_gate(&mut self, gate: Gate) {
        self.gate = gate;
    }

    /// The lanes take turns, a chunk each, until both wait or the runtime asks us to yield.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        match ready!(self.poll_lanes(cx)) {
            End::BackendClosed if self.sending == Sending::ClientFinished => Poll::Ready(End::ClientClosed),
            end => Poll::Ready(end),
        }
    }

    /// Whether the next reply that the client expects is to a command that was never sent.
    pub(super) fn is_holding_next_command(&self) -> bool {
        self.hold.is_some() && self.conversation.is_quiet() && self.replies.is_flushed()
    }

    pub(super) fn into_backend(self) -> TcpStream {
        self.backend
    }

    fn poll_lanes(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        let (mut sending, mut replying) = (true, true);
        while sending || replying {
            if sending {
                match self.step_requests(cx) {
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(end)) => return Poll::Ready(end),
                    Poll::Pending => sending = false,
                }
            }
            if replying {
                match self.step_replies(cx) {
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(end)) => return Poll::Ready(end),
                    Poll::Pending => replying = false,
                }
            }
        }
        let done =
            self.conversation.may_stop_sending() && self.conversation.is_quiet() && self.replies.is_flushed();
        if self.gate == Gate::Closing && done { Poll::Ready(End::Shutdown) } else { Poll::Pending }
    }

    fn step_requests(&mut self, cx: &mut Context<'_>) -> Step {
        if self.sending != Sending::Open {
            return Poll::Pending;
        }
        if let Err(broken) = ready!(self.requests.poll_flush(cx, &mut self.backend)) {
            return self.after_request(cx, Err(broken));
        }
        match self.gate {
            Gate::Closing if self.conversation.may_stop_sending() => Poll::Pending,
            Gate::Holding if self.conversation.is_quiet() => self.step_holding(cx),
            _ => self.step_sending(cx),
        }
    }

    fn step_holding(&mut self, cx: &mut Context<'_>) -> Step {
        // An idle client is not held, and has no deadline.
        if self.hold.is_none() {
            match ready!(self.client.poll_peek(cx, &mut ReadBuf::new(&mut [0]))) {
                Ok(0) | Err(_) => return Poll::Ready(Err(End::ClientClosed)),
                Ok(_) => {}
            }
        }
        let hold = self.hold.get_or_insert_with(|| Hold::new(self.shared));
        hold.resume(self.shared);
        match ready!(hold.poll_wait(cx, self.client)) {
            // A bulk load should outlive a slow fork, so from here on it feels the stall directly.
            End::HoldOverflow => self.gate = Gate::Open,
            end => return Poll::Ready(Err(end)),
        }
        Poll::Ready(Ok(()))
    }

    fn step_sending(&mut self, cx: &mut Context<'_>) -> Step {
        let (conversation, closing) = (&mut self.conversation, self.gate == Gate::Closing);
        let body_left = conversation.request_body_left();
        let mut admit = |bytes: &[u8]| {
            if closing {
                return conversation.send_until_stop(bytes);
            }
            conversation.send(bytes);
            bytes.len()
        };
        let moved = match &mut self.hold {
            None => ready!(self.requests.poll_move(cx, self.client, &mut self.backend, body_left, admit)),
            Some(hold) => {
                hold.release(self.client)?;
                let chunk = &hold.next_chunk()[..admit(hold.next_chunk())];
                let sent = self.requests.send(cx, &mut self.backend, chunk);
                hold.advance(chunk.len());
                self.hold.take_if(|hold| hold.next_chunk().is_empty());
                sent.map(|()| Moved::Copied)
            }
        };
        self.after_request(cx, moved)
    }

    fn after_request(&mut self, cx: &mut Context<'_>, moved: Result<Moved, Broken>) -> Step {
        match moved {
            Ok(Moved::Copied) => {}
            Ok(Moved::Spliced(count)) => self.conversation.send_unseen(count),
            Ok(Moved::EndOfStream) => {
                // Shutting down a TCP socket never waits, and the reply lane will see any failure.
                let _ = Pin::new(&mut self.backend).poll_shutdown(cx);
                self.sending = Sending::ClientFinished;
            }
            Err(Broken::Sink) => self.sending = Sending::BackendRefused,
            Err(Broken::Source) => return Poll::Ready(Err(End::ClientClosed)),
        }
        Poll::Ready(Ok(()))
    }

    fn step_replies(&mut self, cx: &mut Context<'_>) -> Step {
        ready!(self.replies.poll_flush(cx, self.client)).map_err(|_| End::ClientClosed)?;
        let body_left = self.conversation.reply_body_left();
        let admit = |bytes: &[u8]| {
            self.conversation.receive(bytes);
            bytes.len()
        };
        match ready!(self.replies.poll_move(cx, &mut self.backend, self.client, body_left, admit)) {
            Ok(Moved::Copied) => {}
            Ok(Moved::Spliced(count)) => self.conversation.receive_unseen(count),
            Ok(Moved::EndOfStream) | Err(Broken::Source) => return Poll::Ready(Err(End::BackendClosed)),
            Err(Broken::Sink) => return Poll::Ready(Err(End::ClientClosed)),
        }
        Poll::Ready(Ok(()))
    }
}
