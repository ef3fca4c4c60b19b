//! A drain closes a stopping relay's clients at the moments when their libraries mind it least.
//!
//! A library that finds a connection closed before it sends a command opens another without a word. If the close
//! crosses a command on its way, the application may get an error. So a drain goes in stages.
//!
//! | Stage | Lasts at most | Clients |
//! |---|---|---|
//! | Settling | [`SETTLE_TIME`] | Are served as usual, so that one that was just accepted gets through its handshake |
//! | Winding down | [`IDLE_TIME`] | Each is served once more, and gets the close together with that reply |
//! | Draining | Until shortly before the deadline | Idle ones are closed, and the others with their last reply |
//! | Withdrawing | [`WITHDRAW_TIME`] | Redis is told that the blocked ones have left, and what it has popped for them is delivered |
//!
//! Subscribers and clients with an open WATCH stay until the deadline. No client gets an error reply.

use std::task::{Context, Poll};
use std::time::Duration;

use rolecall_redis::socket;
use tokio::time::timeout;

use super::link::{Gate, Link};
use super::{CloseReason, RelayContext};
use crate::routing::{Assignment, RoutingState};

const SETTLE_TIME: Duration = Duration::from_millis(500);
const IDLE_TIME: Duration = Duration::from_millis(500);
const WITHDRAW_TIME: Duration = Duration::from_secs(1);

/// Returns when the last client has gone. Nothing may accept clients any more. The caller gives up after `limit`.
pub(super) async fn run(relay: &RelayContext, limit: Duration) {
    relay.connections.close();
    // Whether a stage ends early or by its timeout, the next one follows.
    let stages = async {
        let _ = timeout(SETTLE_TIME, relay.connections.wait()).await;
        relay.routing.change(|state| state.winding_down = true);
        let _ = timeout(IDLE_TIME, relay.connections.wait()).await;
        relay.routing.change(|state| state.draining = true);
        relay.connections.wait().await;
    };
    let _ = timeout(limit - WITHDRAW_TIME.min(limit / 4), stages).await;
    relay
        .routing
        .change(|state| (state.winding_down, state.draining, state.about_to_exit) = (true, true, true));
    relay.connections.wait().await;
}

/// Polls a link from the stage of winding down onwards. `gate` is the one that it was given.
#[cold]
pub(super) fn poll(
    link: &mut Link<'_, '_>,
    cx: &mut Context<'_>,
    state: &RoutingState,
    assignment: &Assignment,
    gate: Gate,
) -> Poll<CloseReason> {
    let withdraws = state.about_to_exit && gate == Gate::Closing && link.client.protocol.is_blocked();
    if withdraws {
        link.finish_sending(cx);
    }
    // If this poll writes the last reply, the kernel keeps it back and sends it in one packet with the close.
    socket::cork(&link.client.socket.tcp, true);
    let polled = link
        .poll_and_share(cx, assignment)
        .map(|reason| if withdraws { CloseReason::Shutdown } else { reason });
    if polled != Poll::Ready(CloseReason::Shutdown) {
        socket::cork(&link.client.socket.tcp, false);
    }
    if gate == Gate::Open && !link.client.protocol.is_quiet() {
        link.set_gate(Gate::Closing);
    }
    polled
}
