//! This module runs one client's task from accept to close.
//!
//! Its inner loop sets the link's gate from the routing state, and relays until that state changes or a [`RelayEvent`]
//! occurs. Its outer loop migrates the client, and starts a new link.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::lazy;
use rolecall_redis::stream::Stream;
use tokio::io;
use tokio::net::TcpStream;
use tracing::debug;

use super::client::RelayClient;
use super::durability::WriteTarget;
use super::link::{Gate, Link, can_leave_replica};
use super::migrate::dry_run::MigrationDryRun;
use super::migrate::predial::Predial;
use super::migrate::{MigrationReason, migrate, mirror, withdraw};
use super::workers::ClientSlot;
use super::{CloseReason, RelayContext, dial, drain};
use crate::routing::{Assignment, ConnectionAction, ProxyPort, RoutingState};
use crate::session::{MigrationCause, ProtocolState};

/// A client that the proxy closes may go on sending for this long before it gets a reset.
const LINGER: Duration = Duration::from_secs(1);

/// These events interrupt plain relaying, as a change of the routing state does.
enum RelayEvent {
    Migrate(MigrationReason),
    MirrorIsDue,
    Blocked,
}

pub(super) async fn run(socket: TcpStream, port: ProxyPort, slot: ClientSlot, relay: Arc<RelayContext>) {
    let (open, mut socket) = (relay.counters.open.enter(), Stream::from(socket));
    let (reason, final_error_reply) = {
        let mut client = RelayClient::new(&mut socket, port, slot.worker, &relay);
        let Err(reason) = serve(&mut client).await;
        let is_owed_error = match reason {
            CloseReason::NotTls | CloseReason::LoginTimeout => client.has_had_every_reply(),
            CloseReason::LoginOverflow => client.replies.is_flushed(),
            _ => client.is_holding_next_command() && !client.retries_only_after_close(),
        };
        (reason, if is_owed_error { reason.final_error_reply() } else { b"" })
    };
    relay.counters.count_close(reason);
    let address = || socket.tcp.peer_addr().ok().map(tracing::field::display);
    debug!(client = address(), reason = reason.name(), "closed");
    if reason != CloseReason::ClientClosed {
        Box::pin(close_gracefully(socket, final_error_reply)).await;
    }
    drop((open, slot));
}

async fn serve(client: &mut RelayClient<'_>) -> Result<std::convert::Infallible, CloseReason> {
    let (port, relay) = (client.port, client.relay);
    // This is boxed, like the migration and the close, so that an open connection does not carry their timers.
    Box::pin(handshake(client)).await?;
    let (mut backend, mut assignment) =
        Box::pin(dial::for_new_client(client)).await.map(|it| (it.backend, it.assignment))?;
    loop {
        let (mut link, mut last_blocked) = (Link::new(client, backend), 0);
        let migration = loop {
            let snapshot = relay.routing.snapshot();
            let action = snapshot.state.action(port, &assignment);
            if snapshot.state.lists_connections {
                relay.connection_list.add(&link, &assignment);
            }
            if action != ConnectionAction::HandOver {
                let is_sharing = link.is_shared();
                MigrationDryRun::register(link.client, &snapshot.state, Some(&assignment), is_sharing);
                Predial::keep(link.client, &snapshot.state, &assignment);
            }
            let gate = match action {
                ConnectionAction::Leave => break MigrationReason::Deposed,
                ConnectionAction::HandOver => break MigrationReason::HandedOver,
                _ => Gate::for_action(action, &snapshot.state, &link.client.protocol),
            };
            link.client.set_write_target(WriteTarget::of(&snapshot.state, port, &assignment));
            let holds_writes = snapshot.state.holds_writes && link.client.write_target.is_some();
            let gate = if gate == Gate::Open && holds_writes { Gate::ReadsOnly } else { gate };
            link.set_gate(gate);
            let poll = |link: &mut Link<'_, '_>, cx: &mut Context<'_>| match snapshot.state.winding_down {
                true => drain::poll(link, cx, &snapshot.state, &assignment, gate),
                false => link.poll_and_share(cx, &assignment),
            };
            let withdraws = gate == Gate::Open && withdraw::is_wanted(&snapshot.state, &assignment);
            let is_first_attempt = last_blocked == 0;
            let until_event = |cx: &mut Context<'_>| {
                Poll::Ready(Ok(match poll(&mut link, cx) {
                    Poll::Ready(CloseReason::BackendClosed) => RelayEvent::Migrate(MigrationReason::Closed),
                    Poll::Ready(reason) => return Poll::Ready(Err(reason)),
                    _ if should_retire(&link, &snapshot.state, action, &assignment) => {
                        RelayEvent::Migrate(MigrationReason::Retired)
                    }
                    _ if link.must_leave_shared() => RelayEvent::Migrate(MigrationReason::LeftShared),
                    _ if mirror::is_due(link.client, cx, gate) => RelayEvent::MirrorIsDue,
                    _ if withdraws && has_blocked_anew(&link.client.protocol, &mut last_blocked) => {
                        RelayEvent::Blocked
                    }
                    Poll::Pending => return Poll::Pending,
                }))
            };
            match snapshot.while_current(until_event).await.transpose()? {
                Some(RelayEvent::Migrate(migration)) => break migration,
                Some(RelayEvent::MirrorIsDue) => Box::pin(mirror::set_up(&mut link, &assignment)).await?,
                Some(RelayEvent::Blocked) if Box::pin(withdraw::run(&mut link, is_first_attempt)).await? => {
                    break MigrationReason::Closed;
                }
                Some(RelayEvent::Blocked) => {}
                None => last_blocked = 0,
            }
        };
        link.client.remember_library();
        let moved = Box::pin(migrate(link, migration, &assignment)).await;
        (backend, assignment) =
            moved.inspect_err(|reason| count_if_closed_by_switchover(client, &assignment, *reason))?;
    }
}

/// Returns true once for each blocking command that could be withdrawn. `last` is the number of the last such command.
fn has_blocked_anew(protocol: &ProtocolState, last: &mut u64) -> bool {
    let command = protocol.commands_sent();
    protocol.can_block_elsewhere() && std::mem::replace(last, command) != command
}

fn count_if_closed_by_switchover(client: &RelayClient<'_>, assignment: &Assignment, reason: CloseReason) {
    use CloseReason::{ClientClosed, GaveUp, LoginTimeout, Shutdown};
    use ConnectionAction::{HandOver, Pause};
    let state = &client.relay.routing.snapshot().state;
    let was_leaving = state.switchover_from(&assignment.server).is_some()
        && matches!(state.action(client.port, assignment), HandOver | Pause { .. });
    let is_unrelated = matches!(reason, ClientClosed | GaveUp | Shutdown | LoginTimeout);
    if was_leaving && !is_unrelated && !client.protocol.has_quit() {
        client.relay.impact.count_close();
    }
}

/// A replica that has only fallen behind keeps its readers for a while, unless it rejects their commands.
#[inline]
fn should_retire(
    link: &Link<'_, '_>,
    state: &RoutingState,
    action: ConnectionAction,
    assignment: &Assignment,
) -> bool {
    let (port, protocol) = (link.client.port, &link.client.protocol);
    let is_rejected = || {
        link.holds_rejected_commands()
            && port == ProxyPort::Read
            && !state.accepts_connections(port, assignment)
    };
    (action == ConnectionAction::Retire || (action == ConnectionAction::Forward && is_rejected()))
        && can_leave_replica(protocol)
        && protocol.can_migrate(MigrationCause::Switchover)
        && !protocol.is_blocked()
}

async fn handshake(client: &mut RelayClient<'_>) -> Result<(), CloseReason> {
    let handshake_policy = client.relay.handshake_policy.load_full();
    client.pending_login = handshake_policy.pending_login();
    client.locality = handshake_policy.locality(client.socket)?;
    handshake_policy.accept(client.socket).await
}

/// Sends the reply, and closes. Closing over unread bytes would send a reset, which destroys replies on their way.
pub async fn close_gracefully(mut socket: Stream, final_error_reply: &[u8]) {
    let close = async {
        socket.write_all(final_error_reply).await?;
        lazy(|cx| socket.finish(cx)).await;
        socket.tcp.readable().await?;
        io::copy(&mut socket.tcp, &mut io::sink()).await
    };
    // Whatever happens, the connection is over.
    let _ = tokio::time::timeout(LINGER, close).await;
}
