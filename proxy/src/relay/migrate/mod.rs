//! Takes a client from a backend that is no longer its place to one that is, or decides to close it.
//!
//! Most clients move when they next send something, so a change of master costs nothing for an idle
//! one. Blocked clients and those that hear pushes move at once, and only in a switchover.

pub mod control;
pub mod dry_run;
pub mod immediate;
pub mod mirror;
pub mod predial;
pub mod scripts;
pub mod withdraw;

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use dry_run::Rehearsal;
use immediate::{block_again, listen_again};
use predial::{close_old, take_file};
use rolecall_redis::stream::Stream;
use tokio::time::timeout;

use super::End;
use super::client::Caller;
use super::dial::{self, Arrival, Origin, Way};
use super::link::{Gate, Link};
use crate::routing::{Course, Order, Place};
use crate::session::MigrationCause;

pub enum Parting {
    HandedOver,
    Retired,
    Deposed,
    /// The backend closed the connection, or unblocked the client.
    Closed,
    /// Its next command cannot be shared.
    Alighted,
}

/// A client whose server has closed it waits no longer than this to learn whether that server lives.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(1);

type Moved = Result<(Stream, Place), End>;

pub async fn relocate(mut link: Link<'_, '_>, parting: Parting, place: &Place) -> Moved {
    let is_open = match parting {
        Parting::HandedOver => come_to_rest(&mut link).await?,
        Parting::Retired => true,
        Parting::Deposed => {
            let (caller, backend) = link.into_parts();
            backend.reset_on_close();
            drop(backend);
            return move_when_needed(caller, place, MigrationCause::Failover).await;
        }
        Parting::Closed => false,
        Parting::Alighted => return stay(link.alight(), place).await,
    };
    let protocol = &link.caller.protocol;
    if protocol.was_unblocked() || (is_open && protocol.receives_pushes()) {
        if !protocol.can_migrate(MigrationCause::Switchover) {
            return Err(End::Deposed);
        }
        let origin = Origin { place, cause: MigrationCause::Switchover, way: Way::First };
        let (caller, arrival) = match protocol.was_unblocked() {
            true => block_again(link, origin).await?,
            false if link.caller.is_mirrored() => mirror::take_over(link).await?,
            false => listen_again(link, origin).await?,
        };
        caller.arrives_first = None;
        return settle_in(caller, origin, arrival).await;
    }
    let was_riding = link.is_riding();
    let (caller, backend) = link.into_parts();
    close_old(backend, take_file(caller).filter(|_| is_open && !was_riding), caller.shared);
    caller.arrives_first = None;
    if is_open {
        return move_when_needed(caller, place, MigrationCause::Switchover).await;
    }
    let cause = match why_closed(caller, place).await {
        // Redis may have meant another of the trunk's clients. If it meant this one's user, the replay fails.
        Err(_) if was_riding && caller.protocol.is_quiet() => None,
        cause => Some(cause?),
    };
    poll_fn(|cx| Poll::Ready(caller.hold_if_it_has_spoken(cx))).await?;
    match cause {
        Some(cause) => move_when_needed(caller, place, cause).await,
        None => {
            until_needed(caller).await?;
            stay(caller, place).await
        }
    }
}

/// Gives a client that has shared a connection its own. If its node is no longer its place, it moves.
async fn stay(caller: &mut Caller<'_>, place: &Place) -> Moved {
    let origin = Origin { place, cause: MigrationCause::Switchover, way: Way::Stay };
    caller.read_next_command().await;
    let arrival = dial_with_either_login(caller, origin).await;
    let arrival = arrival.map_err(|end| if end == End::MoveRefused { End::LoginRefused } else { end })?;
    settle_in(caller, origin, arrival).await
}

/// Its password may have been retired, and its next command may give the new one.
async fn dial_with_either_login(caller: &mut Caller<'_>, origin: Origin<'_>) -> Result<Arrival, End> {
    match dial::for_moving_client(caller, origin).await {
        Err(End::MoveRefused) if caller.adopt_next_login().await => {
            dial::for_moving_client(caller, origin).await
        }
        arrival => arrival,
    }
}

/// Lets the old master finish answering. Returns whether the connection to it is still open.
async fn come_to_rest(link: &mut Link<'_, '_>) -> Result<bool, End> {
    let protocol = &link.caller.protocol;
    // Everyone would wait for a subscriber whose reply is stuck behind its unread messages.
    if !protocol.may_stop_sending() || (protocol.receives_pushes() && !protocol.is_idle_or_blocked()) {
        return Err(End::Deposed);
    }
    link.set_gate(Gate::Paused { leaves: true });
    let (limit, _stuck) = (link.caller.shared.hold_timeout(), link.caller.shared.impact.stuck.enter());
    let rest = poll_fn(|cx| match link.poll(cx) {
        Poll::Ready(End::BackendClosed) => Poll::Ready(Ok(false)),
        Poll::Ready(end) => Poll::Ready(Err(end)),
        Poll::Pending if link.caller.protocol.is_blocked() => Poll::Pending,
        Poll::Pending if link.caller.protocol.is_idle_or_blocked() => Poll::Ready(Ok(true)),
        Poll::Pending => Poll::Pending,
    });
    timeout(limit, rest).await.map_err(|_| End::Deposed)?
}

/// A server that dies closes its clients a moment before the probes notice. One that answers a new probe meant
/// to close this client, by CLIENT KILL or its idle timeout, and so do we.
async fn why_closed(caller: &Caller<'_>, place: &Place) -> Result<MigrationCause, End> {
    if !caller.protocol.can_migrate(MigrationCause::Failover) {
        return Err(End::BackendClosed);
    }
    let (port, routing) = (caller.port, &caller.shared.routing);
    let cause = |course: &Course| match course.order(port, place) {
        Order::HandOver => Some(MigrationCause::Switchover),
        Order::Pause { .. } => None,
        Order::Flow
            if course.routes.serving_master().is_some()
                && course.era().failovers == place.since.failovers =>
        {
            None
        }
        _ => Some(MigrationCause::Failover),
    };
    // A lost probe connection alone proves nothing: CLIENT KILL may have closed that too.
    let certain = |course: &Course| cause(course).filter(|_| course.order(port, place) != Order::Flow);
    tokio::select! {
        biased;
        cause = routing.wait_for(certain) => return Ok(cause),
        _ = timeout(LIVENESS_TIMEOUT, routing.probes.probe_now(place.node.address)) => {}
    }
    routing.wait_for(|course| (!course.is_paused()).then(|| cause(course))).await.ok_or(End::BackendClosed)
}

async fn move_when_needed(caller: &mut Caller<'_>, place: &Place, cause: MigrationCause) -> Moved {
    if !caller.protocol.can_migrate(cause) {
        return Err(End::Deposed);
    }
    caller.arrives_first = None;
    until_needed(caller).await?;
    let (origin, impact) = (Origin { place, cause, way: Way::Usual }, &caller.shared.impact);
    let (since, moving) = (caller.waiting_since(), impact.moving.enter());
    let arrival = dial_with_either_login(caller, origin).await?;
    impact.note_wait(since);
    drop(moving);
    settle_in(caller, origin, arrival).await
}

async fn until_needed(caller: &mut Caller<'_>) -> Result<(), End> {
    let mut spare_expiry = caller.spare.as_ref().map(|_| Box::pin(predial::expiry(caller.shared)));
    loop {
        let snapshot = caller.shared.routing.snapshot();
        Rehearsal::enrol(caller, &snapshot.course, None, false);
        let spoke = |cx: &mut Context<'_>| {
            if spare_expiry.take_if(|expiry| expiry.as_mut().poll(cx).is_ready()).is_some() {
                caller.spare = None;
            }
            if let Poll::Ready(Err(end)) = caller.poll_flush(cx) {
                return Poll::Ready(Err(end));
            }
            match caller.poll_speaks(cx) {
                Poll::Pending if snapshot.course.draining && !caller.protocol.is_watching() => {
                    Poll::Ready(Err(End::Shutdown))
                }
                Poll::Pending => caller.poll_overdue(cx).map(Err),
                spoke => spoke,
            }
        };
        if let Some(spoke) = snapshot.while_current(spoke).await {
            return spoke;
        }
    }
}

async fn settle_in(caller: &mut Caller<'_>, origin: Origin<'_>, arrival: Arrival) -> Moved {
    let Arrival { backend, place, protocol, early, stay } = arrival;
    if let Some(stay) = stay {
        caller.protocol.resume_dedicated(stay.covers_writes);
        caller.shared.counters.rides_ended.add(1);
        return Ok((backend, origin.place.clone()));
    }
    let news = [protocol.migration_notice(), &early].concat();
    if !news.is_empty() {
        let limit = caller.shared.hold_timeout();
        let told =
            poll_fn(|cx| {
                let flushed = std::task::ready!(caller.poll_flush(cx));
                Poll::Ready(flushed.and_then(|()| {
                    caller.replies.send(cx, caller.socket, &news).map_err(|_| End::ClientClosed)
                }))
            });
        timeout(limit, told).await.map_err(|_| End::Deposed)??;
    }
    (caller.protocol, caller.mirror) = (protocol, None);
    caller.shared.counters.count_move(origin.cause_at(&place));
    Ok((backend, place))
}
