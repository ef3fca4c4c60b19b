//! Blocked clients, and those that receive pushes, cannot wait for their next command, so they migrate at once.
//!
//! A switchover holds everyone until those that could miss something are on the new master. There may be thousands, so
//! that part is kept short: the dial comes before the hold, and the close after it. Each such client still adds about
//! 0.1 ms to the stall.

use std::future::poll_fn;

use std::time::Instant;

use futures::future::lazy;
use tokio::time::timeout;

use super::predial::{close_old, take_file};
use super::withdraw;
use crate::relay::client::RelayClient;
use crate::relay::dial::{DIAL_TIMEOUT, NewBackend, Origin};
use crate::relay::link::{Gate, Link};
use crate::relay::{CloseReason, dial};
use crate::session::ProtocolState;

/// Blocked clients ask again in turns, so that thousands of them do not queue up in front of the other clients.
pub const MAX_REBLOCKS: usize = 8;

type Arrived<'c, 'a> = Result<(&'c mut RelayClient<'a>, NewBackend), CloseReason>;

/// Sends the new master the command from which the old one has unblocked the client. That error is the proof that
/// the command did not run.
pub async fn block_again<'c, 'a>(link: Link<'c, 'a>, origin: Origin<'_>) -> Arrived<'c, 'a> {
    let (client, old_backend) = link.into_parts();
    close_old(old_backend, take_file(client), client.relay);
    client.claim_first_arrival(true);
    let (relay, since, _moving) = (client.relay, client.waiting_since(), client.relay.impact.moving.enter());
    let _turn = match client.arrives_first {
        Some(_) => None,
        None => {
            let is_over = relay
                .routing
                .wait_for(|state| (!withdraw::is_wanted(state, origin.assignment)).then_some(()));
            let is_over = timeout(withdraw::max_wait(client), is_over);
            let _ = hold_until(client, is_over).await?;
            hold_until(client, relay.reblocks.acquire()).await?.ok()
        }
    };
    let mut new_backend = dial::for_moving_client(client, origin).await?;
    // Redis must not pop an element for a client that has left meanwhile.
    lazy(|cx| client.hold_pending_input(cx)).await?;
    // This happens outside the dial, which retries, since a pop that may have run must never be sent again.
    let commands = new_backend.protocol.reissue_blocked(&client.protocol);
    let Ok(Ok(())) = timeout(DIAL_TIMEOUT, new_backend.exchange(&commands)).await else {
        return Err(CloseReason::Deposed);
    };
    arrive(client, since)?;
    Ok((client, new_backend))
}

/// Subscribes on the new master, and then passes on the last messages of the old one.
pub async fn resubscribe<'c, 'a>(mut link: Link<'c, 'a>, origin: Origin<'_>) -> Arrived<'c, 'a> {
    link.client.mirror = None;
    link.client.claim_first_arrival(true);
    let (relay, since) = (link.client.relay, link.client.waiting_since());
    let moving = relay.impact.moving.enter();
    // Until the old connection is closed, the client has three files.
    let file = take_file(link.client).or_else(|| relay.workers.extra_file());
    let _set_aside = match file {
        Some(_) => None,
        None => hold_until(link.client, relay.workers.move_files.acquire()).await?.ok(),
    };
    let new_backend = dial::for_moving_client(link.client, origin).await?;
    arrive(link.client, since)?;
    // When the switchover ends, the old master closes every client but its subscribers.
    let _stuck = (!link.client.protocol.is_subscribed()).then(|| relay.impact.stuck.enter());
    drop(moving);
    leave_old_master(&mut link).await?;
    let (client, old_backend) = link.into_parts();
    close_old(old_backend, file, relay);
    Ok((client, new_backend))
}

/// Fails if the client may have missed something, because other clients may have been released already.
///
/// The switchover promises that no proxy releases its clients before a deadline, which it renews while clients are
/// migrating. A proxy that misses the deadline knows that by its own clock.
fn arrive(client: &RelayClient<'_>, since: Instant) -> Result<(), CloseReason> {
    let is_first = client.relay.routing.snapshot().state.is_before_release(Instant::now());
    if client.protocol.must_migrate_first() && !is_first {
        return Err(CloseReason::Deposed);
    }
    client.relay.impact.note_wait(since);
    Ok(())
}

/// The old master will get the new one's messages too, by replication. So nobody may publish until it has read our
/// last command, and what it sends before that reply is all that it has for the client.
async fn leave_old_master(link: &mut Link<'_, '_>) -> Result<(), CloseReason> {
    lazy(|cx| link.send_own(cx, ProtocolState::final_ping)).await?;
    link.set_gate(Gate::Paused { leaves: true });
    let limit = link.client.relay.hold_timeout();
    let ended = poll_fn(|cx| {
        let polled = link.poll(cx);
        // The reply is stuck behind messages that the client has not read, and the others must not wait for that.
        if !link.client.replies.is_flushed() {
            link.set_gate(Gate::Paused { leaves: false });
            link.client.arrives_first = None;
        }
        polled
    });
    match timeout(limit, ended).await {
        Ok(CloseReason::BackendClosed) if link.client.protocol.is_sealed() => Ok(()),
        ended => Err(ended.unwrap_or(CloseReason::Deposed)),
    }
}

/// The client is held meanwhile, so that it is not moved after it has given up.
async fn hold_until<T>(
    client: &mut RelayClient<'_>,
    event: impl Future<Output = T>,
) -> Result<T, CloseReason> {
    tokio::select! {
        biased;
        outcome = event => Ok(outcome),
        reason = poll_fn(|cx| client.poll_held(cx)) => Err(reason),
    }
}
