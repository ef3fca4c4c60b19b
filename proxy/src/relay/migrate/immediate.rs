//! Moves the clients that cannot wait for their next command: blocked ones, and those that hear pushes.
//!
//! A switchover holds everyone until those that could miss something are on the new master. There may be thousands,
//! so that part is kept short: the dial comes before the hold, and the close after it.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use tokio::time::timeout;

use super::predial::{close_old, take_file};
use super::withdraw;
use crate::relay::client::Caller;
use crate::relay::dial::{Arrival, DIAL_TIMEOUT, Origin};
use crate::relay::link::{Gate, Link};
use crate::relay::{End, dial};
use crate::session::ProtocolState;

/// Blocked clients ask again in turns, so that thousands of them do not queue up in front of the other clients.
pub const MAX_REBLOCKS: usize = 8;

type Moved<'c, 'a> = Result<(&'c mut Caller<'a>, Arrival), End>;

/// Sends the new master the command from which the old one has unblocked the client.
pub async fn block_again<'c, 'a>(link: Link<'c, 'a>, origin: Origin<'_>) -> Moved<'c, 'a> {
    let (caller, old_backend) = link.into_parts();
    close_old(old_backend, take_file(caller), caller.shared);
    caller.claim_first_arrival(true);
    let (shared, since, _moving) =
        (caller.shared, caller.waiting_since(), caller.shared.impact.moving.enter());
    let _turn = match caller.arrives_first {
        Some(_) => None,
        None => {
            let is_over =
                shared.routing.wait_for(|course| (!withdraw::is_wanted(course, origin.place)).then_some(()));
            let is_over = timeout(withdraw::max_wait(caller), is_over);
            let _ = hold_until(caller, is_over).await?;
            hold_until(caller, shared.reblocks.acquire()).await?.ok()
        }
    };
    let mut arrival = dial::for_moving_client(caller, origin).await?;
    // Redis must not pop an element for a client that has left meanwhile.
    poll_fn(|cx| Poll::Ready(caller.hold_if_it_has_spoken(cx))).await?;
    // Outside the dial, which retries: a pop that may have run is never sent again.
    let commands = arrival.protocol.reissue_blocked(&caller.protocol);
    timeout(DIAL_TIMEOUT, arrival.exchange(&commands)).await.ok().and_then(Result::ok).ok_or(End::Deposed)?;
    arrive(caller, since)?;
    Ok((caller, arrival))
}

/// Subscribes on the new master, and then passes on the last messages of the old one.
pub async fn listen_again<'c, 'a>(mut link: Link<'c, 'a>, origin: Origin<'_>) -> Moved<'c, 'a> {
    link.caller.mirror = None;
    link.caller.claim_first_arrival(true);
    let (shared, since) = (link.caller.shared, link.caller.waiting_since());
    let moving = shared.impact.moving.enter();
    // Until the old connection is closed, the client has three files.
    let file = take_file(link.caller).or_else(|| shared.workers.extra_file());
    let _set_aside = match file {
        Some(_) => None,
        None => hold_until(link.caller, shared.workers.move_files.acquire()).await?.ok(),
    };
    let arrival = dial::for_moving_client(link.caller, origin).await?;
    arrive(link.caller, since)?;
    // When the switchover ends, the old master closes every client but its subscribers.
    let _stuck = (!link.caller.protocol.is_subscribed()).then(|| shared.impact.stuck.enter());
    drop(moving);
    leave_old_master(&mut link).await?;
    let (caller, old_backend) = link.into_parts();
    close_old(old_backend, file, shared);
    Ok((caller, arrival))
}

/// Fails if the client may have missed something, because other clients may have been released already.
fn arrive(caller: &Caller<'_>, since: Instant) -> Result<(), End> {
    let is_first = caller.shared.routing.snapshot().course.is_before_release(Instant::now());
    if caller.protocol.must_migrate_first() && !is_first {
        return Err(End::Deposed);
    }
    caller.shared.impact.note_wait(since);
    Ok(())
}

/// The old master will get the new one's messages too, by replication. So nobody may publish until it has read our
/// last command, and what it sends before that reply is all that it has for the client.
async fn leave_old_master(link: &mut Link<'_, '_>) -> Result<(), End> {
    poll_fn(|cx| Poll::Ready(link.send_own(cx, ProtocolState::final_ping))).await?;
    link.set_gate(Gate::Paused { leaves: true });
    let limit = link.caller.shared.hold_timeout();
    let ended = poll_fn(|cx| {
        let polled = link.poll(cx);
        // The reply is stuck behind messages that the client has not read, and the others must not wait for that.
        if !link.caller.replies.is_flushed() {
            link.set_gate(Gate::Paused { leaves: false });
            link.caller.arrives_first = None;
        }
        polled
    });
    match timeout(limit, ended).await {
        Ok(End::BackendClosed) if link.caller.protocol.is_sealed() => Ok(()),
        ended => Err(ended.unwrap_or(End::Deposed)),
    }
}

/// The client is held meanwhile, so that it is not moved after it has given up.
async fn hold_until<T>(caller: &mut Caller<'_>, event: impl Future<Output = T>) -> Result<T, End> {
    tokio::select! {
        biased;
        outcome = event => Ok(outcome),
        end = poll_fn(|cx| caller.poll_held(cx)) => Err(end),
    }
}
