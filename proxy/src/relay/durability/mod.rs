//! Holds a write's reply until the replicas have the write, so that no single fault loses an acknowledged write.
//!
//! A client that has read such a reply keeps it unsent, and asks its relay's one confirmer task for a
//! [`Confirmation`]. It reads nothing more from its backend meanwhile, so it holds one chunk at most. If the
//! confirmation fails, the client is closed, since the write has run but may not last.
//!
//! | Module | Job |
//! |---|---|
//! | [`confirmer`] | Confirms the waiting replies in rounds: it reads the master's offset, and waits for the replicas to reach it |
//! | [`in_sync`] | Decides which replicas a round waits for, and when it may go on without one. It does no I/O |
//! | [`offsets`] | Reads one server's place in the replication stream |
//!
//! A round uses only INFO, and not WAIT. So it needs no further right, counts replicas by their run ids, covers a
//! blocked command that another client's write has served, and works while a switchover pauses writes.
//!
//! Sentinel chooses whom to promote, and knows nothing of all this. So after a second fault it can promote a replica
//! that has been dropped.

mod confirmer;
pub(super) mod in_sync;
mod offsets;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rolecall_redis::durability::Durability;
use rolecall_redis::run_id::RunId;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use super::RelayConfig;
use crate::routing::{Assignment, Generation, ProxyPort, Routing, RoutingState};

/// This resolves once the replicas have the writes, and fails if that cannot be shown.
pub(super) type Confirmation = oneshot::Receiver<()>;

#[derive(Clone, Debug, Default, Serialize)]
pub struct DurabilityStats {
    pub mode: Durability,
    /// A write's reply waits for these replicas.
    pub in_sync: Vec<SocketAddr>,
    /// The master has other servers beside it, but acknowledges writes that none of them has.
    pub is_alone: bool,
    pub total_seconds_alone: f64,
    /// These count how often a client's replies have waited, and for how long in all.
    pub waits: u64,
    pub total_seconds_waited: f64,
}

/// Says where a client's writes run.
#[derive(Clone)]
pub(super) struct WriteTarget {
    server: RunId,
    /// This is the count of failovers when the client connected to that server.
    failovers: u32,
}

struct ConfirmationRequest {
    target: WriteTarget,
    since: Instant,
    confirmed: oneshot::Sender<()>,
}

/// The relay's end of its confirmer task, which runs until this is dropped.
pub(super) struct Confirmations {
    /// A client has one request at a time, or two as it leaves a shared connection, and that bounds this queue.
    requests: mpsc::UnboundedSender<ConfirmationRequest>,
    stats: Arc<Mutex<DurabilityStats>>,
}

impl WriteTarget {
    /// Gives `None` if the replies on that connection never wait.
    pub(super) fn of(state: &RoutingState, port: ProxyPort, assignment: &Assignment) -> Option<Self> {
        let server = &assignment.server.run_id;

        let waits = match state.durability {
            Durability::Async => false,
            Durability::Preferred => state.routes.has_several_servers,
            Durability::Required => true,
        };
        // A connection on the read port stays on a replica that is promoted.
        let Generation { failovers, .. } =
            if port == ProxyPort::Read { state.generation() } else { assignment.since };
        (waits && (port == ProxyPort::Master || state.routes.is_master(server)))
            .then(|| Self { server: server.clone(), failovers })
    }
}

impl Confirmations {
    pub(super) fn start(config: RelayConfig, routing: Arc<Routing>, runtime: &Handle) -> Self {
        let ((requests, receiver), stats) = (mpsc::unbounded_channel(), Arc::default());
        runtime.spawn(confirmer::run(config, routing, receiver, Arc::clone(&stats)).in_current_span());
        Self { requests, stats }
    }

    /// The confirmation covers every reply that the client has read so far.
    pub(super) fn request(&self, target: &WriteTarget) -> Confirmation {
        let (confirmed, confirmation) = oneshot::channel();
        // If the task is gone, the request is dropped, and so the confirmation fails.
        let _ = self.requests.send(ConfirmationRequest {
            target: target.clone(),
            since: Instant::now(),
            confirmed,
        });
        confirmation
    }

    pub(super) fn stats(&self) -> DurabilityStats {
        self.stats.lock().clone()
    }
}
