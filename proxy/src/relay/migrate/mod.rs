//! Migration takes a client from a backend that it must leave to a new one, or decides to close it.
//!
//! Most clients migrate when they next send something, so a change of master costs nothing for an idle one. Blocked
//! clients and those that receive pushes migrate at once, and only in a switchover. The other modules here keep a
//! switchover's pause short, and free of errors.
//!
//! | When | Module | Job |
//! |---|---|---|
//! | Always | [`scripts`] | Remembers the scripts that a new master will need |
//! | Throughout | [`control`] | Lets the switchover steer the relay, and see what its clients wait for |
//! | Before the pause | [`dry_run`] | Checks that the target would accept the clients |
//! | | [`predial`] | Opens connections to the target |
//! | | [`mirror`] | Subscribes on the target |
//! | | [`withdraw`] | Takes a crowd of blocked clients off the master |
//! | After the promotion | [`immediate`] | Migrates the blocked clients, and the subscribers that have no mirror |

pub mod control;
pub mod dry_run;
pub mod immediate;
pub mod mirror;
pub mod predial;
pub mod scripts;
pub mod withdraw;

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use dry_run::MigrationDryRun;
use futures::future::lazy;
use immediate::{block_again, resubscribe};
use predial::{close_old, take_file};
use rolecall_redis::stream::Stream;
use tokio::time::timeout;

use super::CloseReason;
use super::client::RelayClient;
use super::dial::{self, DialMode, NewBackend, Origin};
use super::durability::WriteTarget;
use super::link::{Gate, Link};
use crate::routing::{Assignment, ConnectionAction, RoutingState};
use crate::session::MigrationCause;

pub enum MigrationReason {
    HandedOver,
    Retired,
    Deposed,
    /// The backend closed the connection, or unblocked the client.
    Closed,
    /// The client's next command cannot run on a shared connection.
    LeftShared,
}

/// A client whose server has closed it waits no longer than this to learn whether that server lives.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(1);

type Migrated = Result<(Stream, Assignment), CloseReason>;

pub async fn migrate(
    mut link: Link<'_, '_>,
    migration: MigrationReason,
    assignment: &Assignment,
) -> Migrated {
    let is_open = match migration {
        MigrationReason::HandedOver => finish_on_old_master(&mut link).await?,
        MigrationReason::Retired => true,
        MigrationReason::Deposed => {
            let (client, backend) = link.into_parts();
            backend.reset_on_close();
            drop(backend);
            // The commands behind a write that may be lost must not run without it.
            poll_fn(|cx| client.poll_confirmed(cx)).await?;
            return move_when_needed(client, assignment, MigrationCause::Failover).await;
        }
        MigrationReason::Closed => false,
        MigrationReason::LeftShared => return stay(link.leave_shared(), assignment).await,
    };
    let protocol = &link.client.protocol;
    if protocol.was_unblocked() || (is_open && protocol.receives_pushes()) {
        if !protocol.can_migrate(MigrationCause::Switchover) {
            return Err(CloseReason::Deposed);
        }
        let origin = Origin { assignment, cause: MigrationCause::Switchover, mode: DialMode::First };
        let (client, new_backend) = match protocol.was_unblocked() {
            true => block_again(link, origin).await?,
            false if link.client.is_mirrored() => mirror::take_over(link).await?,
            false => resubscribe(link, origin).await?,
        };
        client.arrives_first = None;
        return finish_migration(client, origin, new_backend).await;
    }
    let was_shared = link.is_shared();
    let (client, backend) = link.into_parts();
    close_old(backend, take_file(client).filter(|_| is_open && !was_shared), client.relay);
    client.arrives_first = None;
    if is_open {
        return move_when_needed(client, assignment, MigrationCause::Switchover).await;
    }
    let cause = match diagnose_close(client, assignment).await {
        // Redis may have meant another client of the shared connection. If it meant this one's user, the replay fails.
        Err(_) if was_shared && client.protocol.is_quiet() => None,
        cause => Some(cause?),
    };
    lazy(|cx| client.hold_pending_input(cx)).await?;
    match cause {
        Some(cause) => move_when_needed(client, assignment, cause).await,
        None => {
            until_needed(client).await?;
            stay(client, assignment).await
        }
    }
}

/// Gives a client that has shared a connection a dedicated one. If it may not stay on its server, it migrates.
async fn stay(client: &mut RelayClient<'_>, assignment: &Assignment) -> Migrated {
    let origin = Origin { assignment, cause: MigrationCause::Switchover, mode: DialMode::Stay };
    client.read_next_command().await;
    let new_backend = dial_with_either_login(client, origin).await;
    let new_backend = new_backend.map_err(|reason| {
        if reason == CloseReason::MoveRefused { CloseReason::LoginRefused } else { reason }
    })?;
    finish_migration(client, origin, new_backend).await
}

/// The client's password may have been retired, and its next command may give the new one.
async fn dial_with_either_login(
    client: &mut RelayClient<'_>,
    origin: Origin<'_>,
) -> Result<NewBackend, CloseReason> {
    match dial::for_moving_client(client, origin).await {
        Err(CloseReason::MoveRefused) if client.adopt_next_login().await => {
            dial::for_moving_client(client, origin).await
        }
        new_backend => new_backend,
    }
}

/// Lets the old master finish answering. Returns whether the connection to it is still open.
async fn finish_on_old_master(link: &mut Link<'_, '_>) -> Result<bool, CloseReason> {
    let protocol = &link.client.protocol;
    // Everyone would wait for a subscriber whose reply is stuck behind its unread messages.
    if !protocol.may_stop_sending() || (protocol.receives_pushes() && !protocol.is_idle_or_blocked()) {
        return Err(CloseReason::Deposed);
    }
    link.set_gate(Gate::Paused { leaves: true });
    let (limit, _stuck) = (link.client.relay.hold_timeout(), link.client.relay.impact.stuck.enter());
    let idle = link.relay_until(|RelayClient { protocol, .. }, _| {
        if protocol.is_idle_or_blocked() && !protocol.is_blocked() { Poll::Ready(()) } else { Poll::Pending }
    });
    match timeout(limit, idle).await.map_err(|_| CloseReason::Deposed)? {
        Err(CloseReason::BackendClosed) => Ok(false),
        idle => idle.map(|()| true),
    }
}

/// A server that dies closes its clients a moment before the probes notice. One that answers a new probe meant
/// to close this client, by CLIENT KILL or its idle timeout, and so do we.
async fn diagnose_close(
    client: &RelayClient<'_>,
    assignment: &Assignment,
) -> Result<MigrationCause, CloseReason> {
    if !client.protocol.can_migrate(MigrationCause::Failover) {
        return Err(CloseReason::BackendClosed);
    }
    let (port, routing) = (client.port, &client.relay.routing);
    let cause = |state: &RoutingState| match state.action(port, assignment) {
        ConnectionAction::HandOver => Some(MigrationCause::Switchover),
        ConnectionAction::Pause { .. } => None,
        ConnectionAction::Forward
            if state.routes.serving_master().is_some()
                && state.generation().failovers == assignment.since.failovers =>
        {
            None
        }
        _ => Some(MigrationCause::Failover),
    };
    // A lost probe connection alone proves nothing: CLIENT KILL may have closed that too.
    let certain = |state: &RoutingState| {
        cause(state).filter(|_| state.action(port, assignment) != ConnectionAction::Forward)
    };
    tokio::select! {
        biased;
        cause = routing.wait_for(certain) => return Ok(cause),
        _ = timeout(LIVENESS_TIMEOUT, routing.probes.probe_now(assignment.server.address)) => {}
    }
    let cause = routing.wait_for(|state| (!state.is_paused()).then(|| cause(state))).await;
    cause.ok_or(CloseReason::BackendClosed)
}

async fn move_when_needed(
    client: &mut RelayClient<'_>,
    assignment: &Assignment,
    cause: MigrationCause,
) -> Migrated {
    if !client.protocol.can_migrate(cause) {
        return Err(CloseReason::Deposed);
    }
    client.arrives_first = None;
    until_needed(client).await?;
    let (origin, impact) = (Origin { assignment, cause, mode: DialMode::Usual }, &client.relay.impact);
    let (since, moving) = (client.waiting_since(), impact.moving.enter());
    let new_backend = dial_with_either_login(client, origin).await?;
    impact.note_wait(since);
    drop(moving);
    finish_migration(client, origin, new_backend).await
}

async fn until_needed(client: &mut RelayClient<'_>) -> Result<(), CloseReason> {
    let mut predial_expiry = client.predial.as_ref().map(|_| Box::pin(predial::expiry(client.relay)));
    loop {
        let snapshot = client.relay.routing.snapshot();
        MigrationDryRun::register(client, &snapshot.state, None, false);
        let input = |cx: &mut Context<'_>| {
            if predial_expiry.take_if(|expiry| expiry.as_mut().poll(cx).is_ready()).is_some() {
                client.predial = None;
            }
            ready!(client.poll_confirmed(cx))?;
            if let Poll::Ready(Err(reason)) = client.poll_flush(cx) {
                return Poll::Ready(Err(reason));
            }
            match client.poll_has_input(cx) {
                Poll::Pending if snapshot.state.draining && !client.protocol.is_watching() => {
                    Poll::Ready(Err(CloseReason::Shutdown))
                }
                Poll::Pending => client.poll_login_timeout(cx).map(Err),
                input => input,
            }
        };
        if let Some(input) = snapshot.while_current(input).await {
            return input;
        }
    }
}

async fn finish_migration(
    client: &mut RelayClient<'_>,
    origin: Origin<'_>,
    new_backend: NewBackend,
) -> Migrated {
    let NewBackend { backend, assignment, protocol, early, stay } = new_backend;
    if let Some(stay) = stay {
        client.protocol.resume_dedicated(stay.covers_writes);
        client.relay.counters.shared_leaves.add(1);
        return Ok((backend, origin.assignment.clone()));
    }
    let notice = [protocol.migration_notice(), &early].concat();
    (client.protocol, client.mirror) = (protocol, None);
    // A blocked command may have been served as soon as it was sent again.
    client.write_target = WriteTarget::of(&client.relay.routing.snapshot().state, client.port, &assignment);
    if !notice.is_empty() {
        let limit = client.relay.hold_timeout();
        let told = poll_fn(|cx| {
            ready!(client.poll_flush(cx))?;
            Poll::Ready(client.send_replies(cx, &notice))
        });
        timeout(limit, told).await.map_err(|_| CloseReason::Deposed)??;
    }
    client.relay.counters.count_move(origin.cause_at(&assignment));
    Ok((backend, assignment))
}
