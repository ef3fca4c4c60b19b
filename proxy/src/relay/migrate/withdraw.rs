//! A withdrawal takes a crowd of blocked clients off the master before a switchover holds anyone.
//!
//! A master that steps down closes its blocked clients in one go, which stalls it for about a second for 9,000.
//! `CLIENT UNBLOCK` ends a wait cleanly instead: the client gets either its element or an error that shows that it
//! was not served. It then waits in the proxy, and asks the new master.
//!
//! A client with commands pipelined behind the blocking one is left alone. So is one whose address the master sees
//! differently, as behind NAT.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::relay::CloseReason;
use crate::relay::client::RelayClient;
use crate::relay::link::{Gate, Link};
use crate::routing::{Assignment, RoutingState};

/// With fewer blocked clients, the master closes them in a few milliseconds.
pub const MIN_CLIENTS: u64 = 250;
pub(crate) const MAX_UNBLOCKS: usize = 32;
/// A blocking command may be answered this long after its own timeout.
const MAX_OVERRUN: Duration = Duration::from_secs(1);

pub struct Withdrawal {
    /// This has the master's id for the connection from each address.
    pub ids: HashMap<SocketAddr, u64>,
    pub unblocks: mpsc::Sender<UnblockRequest>,
}

/// This asks for `CLIENT UNBLOCK`. The answer says whether the client was still blocked.
pub(crate) struct UnblockRequest {
    pub id: u64,
    pub answer: oneshot::Sender<bool>,
}

/// Says whether the switchover wants the blocked clients of that server to wait in the proxy.
pub fn is_wanted(state: &RoutingState, assignment: &Assignment) -> bool {
    state
        .switchover_from(&assignment.server)
        .is_some_and(|switchover| switchover.withdraws && !state.has_moved_for(switchover.id))
}

/// Says whether the master is done with the client. If not, the link goes on as it was.
///
/// The switchover waits only for a client's first attempt, since busy workers would keep it waiting for good.
pub async fn run(link: &mut Link<'_, '_>, is_first_attempt: bool) -> Result<bool, CloseReason> {
    let relay = link.client.relay;
    let Some(withdrawal) = relay.withdrawal.load_full() else { return Ok(false) };
    let Some(&id) = link.backend_address().and_then(|address| withdrawal.ids.get(&address)) else {
        return Ok(false);
    };
    let _preparing = is_first_attempt.then(|| relay.counters.preparing.enter());
    // The client's next command must wait, or a late CLIENT UNBLOCK could end that one instead.
    link.set_gate(Gate::Paused { leaves: true });
    link.client.protocol.expect_client_unblock();
    let unblock = async {
        let (answer, answered) = oneshot::channel();
        match withdrawal.unblocks.send(UnblockRequest { id, answer }).await {
            Ok(()) => answered.await.ok(),
            Err(_) => Some(false),
        }
    };
    let reason = tokio::select! {
        biased;
        reason = poll_fn(|cx| link.poll(cx)) => reason,
        was_blocked = unblock => {
            // Without an answer the master has stalled, and may yet run the command.
            let limit = if was_blocked == Some(false) { Duration::ZERO } else { relay.hold_timeout() / 2 };
            let Ok(reason) = timeout(limit, poll_fn(|cx| link.poll(cx))).await else { return Ok(false) };
            reason
        }
    };
    if reason == CloseReason::BackendClosed { Ok(true) } else { Err(reason) }
}

/// Gives the time that a withdrawn client may wait in the proxy. If the switchover drags on, the client then goes back
/// to the master, before its hold runs out or its library gives up on the reply.
pub fn max_wait(client: &RelayClient<'_>) -> Duration {
    let until_overdue = client.protocol.time_left_blocked().map(|left| left.saturating_add(MAX_OVERRUN));
    until_overdue.unwrap_or(Duration::MAX).min(client.relay.hold_timeout() / 2)
}
