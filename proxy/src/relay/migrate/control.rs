//! A switchover steers a relay through its [`RelayControl`], and learns there what the clients have seen.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::dry_run::{DryRunReport, MigrationDryRun};
use super::scripts;
use super::withdraw::{self, MAX_UNBLOCKS, UnblockRequest, Withdrawal};
use crate::relay::RelayContext;
use crate::relay::stats::Gauge;
use crate::routing::{Routing, ServerRef};

#[derive(Clone)]
pub(crate) struct RelayControl(pub(in crate::relay) Arc<RelayContext>);

/// This records what the clients have seen of the switchover that is under way.
#[derive(Default)]
pub(in crate::relay) struct SwitchoverImpact {
    /// These clients are waiting for a connection to the new master.
    pub(in crate::relay) moving: Gauge,
    /// The old master still owes these clients a reply. It closes them when the switchover ends.
    pub(in crate::relay) stuck: Gauge,
    /// These connections to the old master are yet to be closed. It would close them all at once, and stall.
    pub(in crate::relay) closing: Gauge,
    /// These clients were blocked when the switchover began.
    pub(in crate::relay) blocked: AtomicU64,
    closed: AtomicU64,
    longest_wait_ms: AtomicU64,
}

impl SwitchoverImpact {
    pub(in crate::relay) fn count_close(&self) {
        self.closed.fetch_add(1, Relaxed);
    }

    pub(in crate::relay) fn note_wait(&self, since: Instant) {
        self.longest_wait_ms.fetch_max(since.elapsed().as_millis() as u64, Relaxed);
    }
}

impl RelayControl {
    pub(crate) fn routing(&self) -> &Routing {
        &self.0.routing
    }

    pub(crate) fn scripts(&self) -> &scripts::ScriptCache {
        &self.0.scripts
    }

    /// Call this once the routing state has the switchover. When it returns, [`Self::preparing`] counts every client.
    pub(crate) async fn dry_run(self, switchover: u64, master: ServerRef, target: ServerRef) -> DryRunReport {
        self.catch_up().await;
        MigrationDryRun::run(&self.0, switchover, &master, &target).await
    }

    /// Returns when every client has seen the current routing state.
    pub(crate) async fn catch_up(&self) {
        self.0.workers.run_woken_tasks().await;
    }

    /// Before a pause, this counts the clients whose next connection is still being made.
    pub(crate) fn preparing(&self) -> u64 {
        self.0.counters.preparing.get()
    }

    /// After the dry run, this says whether so many clients are blocked that they are worth withdrawing.
    pub(crate) fn has_blocked_crowd(&self) -> bool {
        self.0.impact.blocked.load(Relaxed) >= withdraw::MIN_CLIENTS
    }

    /// `ids` are the master's, by the address that it sees. The caller must send what the clients then ask for.
    pub(crate) fn begin_withdrawal(&self, ids: HashMap<SocketAddr, u64>) -> mpsc::Receiver<UnblockRequest> {
        let (unblocks, receiver) = mpsc::channel(MAX_UNBLOCKS);
        self.0.withdrawal.store(Some(Withdrawal { ids, unblocks }.into()));
        receiver
    }

    pub(crate) fn end_withdrawal(&self) {
        self.0.withdrawal.store(None);
    }

    /// Says whether a subscriber is waiting for [`Self::note_replicated`].
    pub(crate) fn waits_for_replication(&self) -> bool {
        self.0.replicated_until.receiver_count() > 0
    }

    /// Tells the clients that the target has applied all that the master had done by that time.
    pub(crate) fn note_replicated(&self, until: Instant) {
        self.0.replicated_until.send_replace(until);
    }

    /// During a pause, this counts the clients in the middle of a command or a transaction.
    pub(crate) fn busy(&self) -> u64 {
        self.0.counters.busy.get()
    }

    /// During a pause, this counts the clients that must reach the new master before it ends, and have not yet.
    pub(crate) fn arriving(&self) -> u64 {
        self.0.counters.arriving.get()
    }

    /// After the release, this counts the clients that have yet to leave the old master or to reach the new one.
    pub(crate) fn unsettled(&self) -> u64 {
        self.0.impact.moving.get() + self.0.impact.stuck.get() + self.0.impact.closing.get()
    }

    /// Counts the clients that the switchover has closed, or will close if it ends now.
    pub(crate) fn closed(&self) -> u64 {
        self.0.impact.closed.load(Relaxed) + self.0.impact.stuck.get()
    }

    pub(crate) fn longest_wait(&self) -> Duration {
        Duration::from_millis(self.0.impact.longest_wait_ms.load(Relaxed))
    }

    pub(crate) fn note_wait(&self, since: Instant) {
        self.0.impact.note_wait(since);
    }

    pub(crate) fn forget_last_switchover(&self) {
        self.0.impact.blocked.store(0, Relaxed);
        self.0.impact.closed.store(0, Relaxed);
        self.0.impact.longest_wait_ms.store(0, Relaxed);
    }
}
