//! The relay moves bytes between clients and the server that the routes name.
//!
//! Each client has one task, on one of the [`Workers`]. [`connection`] runs that task through these steps.
//!
//! | Step | Module | What happens |
//! |---|---|---|
//! | 1. Accept | [`accept`] | The client gets a slot on a worker, or is refused |
//! | 2. Handshake | [`handshake`] | TLS is set up, and the login timeout begins |
//! | 3. Dial | [`dial`] | A backend connection is opened. While there is no server, [`hold`] keeps the client's bytes |
//! | 4. Relay | [`link`] | Bytes flow both ways, on a dedicated connection or on a shared one from [`multiplex`]. [`durability`] holds the replies to writes |
//! | 5. Migrate | [`migrate`] | When the server changes, the client's state is replayed on a new one, and step 4 follows |
//! | 6. Close | [`close_reason`] | The client may get a final error reply. A stopping relay picks the moment in [`drain`] |
//!
//! [`client`] has the state that lasts through all the steps. [`capacity`] shares out the open files, and [`stats`] and
//! [`connection_list`] report on the clients.

mod accept;
mod capacity;
mod client;
mod close_reason;
mod connection;
mod connection_list;
mod dial;
mod drain;
mod durability;
mod handshake;
mod hold;
mod link;
mod migrate;
mod multiplex;
pub mod rate_limited_log;
mod stats;
mod workers;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
pub use capacity::{Capacity, DEFAULT_MAX_CLIENTS, raise_file_limit};
pub use close_reason::CloseReason;
pub use connection::close_gracefully;
pub use connection_list::ClientConnection;
pub use durability::DurabilityStats;
pub use handshake::HandshakePolicy;
pub(crate) use migrate::control::RelayControl;
pub(crate) use migrate::dry_run::DryRunReport;
pub(crate) use migrate::withdraw::{MAX_UNBLOCKS, UnblockRequest};
use rate_limited_log::RateLimitedLog;
use rolecall_redis::durability::Durability;
use rolecall_redis::error::ServerKind;
pub use rolecall_redis::socket::listen;
use rolecall_redis::tls::Failure;
pub use stats::{RelayStats, SharingStats, TrafficStats};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{debug, warn};
pub use workers::Workers;

use crate::relay::migrate::{control, dry_run, immediate, scripts, withdraw};
use crate::routing::{ProxyPort, RelayActivity, Routing, RoutingState};

/// The simulation drives these pure parts without the sockets.
#[doc(hidden)]
pub mod decisions {
    pub use super::durability::in_sync::{InSyncSet, Stall, Trouble};
}

#[derive(Clone, Copy, Debug)]
pub struct RelayConfig {
    /// A client may wait this long for a master. Without it, the limit follows Sentinel's down-after.
    pub hold_timeout: Option<Duration>,
    /// If a dial takes longer than this, its client counts as held.
    pub suspect_after: Duration,
}

/// A relay serves the clients of one replicated Redis.
pub struct Relay {
    context: Arc<RelayContext>,
    accept_loops: TaskTracker,
    stop_accepting: CancellationToken,
    _counted: stats::GaugeGuard,
}

/// Every task of a relay shares this.
struct RelayContext {
    config: RelayConfig,
    routing: Arc<Routing>,
    workers: Arc<Workers>,
    counters: stats::Counters,
    confirmations: durability::Confirmations,
    connection_list: connection_list::ConnectionList,
    connections: TaskTracker,
    next_reader: AtomicUsize,
    scripts: scripts::ScriptCache,
    shares: AtomicBool,
    handshake_policy: ArcSwap<HandshakePolicy>,
    /// These limit concurrent dials: one for each [`ProxyPort`], and one for the clients that move first in a
    /// switchover.
    dials: [Arc<Semaphore>; 3],
    /// This limits how many blocked clients send their command to the new master at once.
    reblocks: Semaphore,
    /// The target of a switchover has applied all that the master had done by this time.
    replicated_until: watch::Sender<Instant>,
    dry_run: dry_run::MigrationDryRun,
    withdrawal: ArcSwapOption<withdraw::Withdrawal>,
    impact: control::SwitchoverImpact,
    tls_warning: RateLimitedLog,
    /// Each worker has a pool of its own.
    pools: Vec<multiplex::SharedPool>,
}

/// Prepares a listening socket from another process for [`Relay::serve`].
pub fn adopt_listener(listener: TcpListener) -> io::Result<TcpListener> {
    let address = listener.local_addr()?;
    rolecall_redis::socket::listen_on(listener.into(), address)
}

impl Relay {
    pub fn new(config: RelayConfig, routing: Arc<Routing>, workers: Arc<Workers>) -> Self {
        let context = RelayContext {
            config,
            confirmations: durability::Confirmations::start(
                config,
                routing.clone(),
                workers.runtime(accept::WORKER),
            ),
            routing,
            counters: stats::Counters::new(workers.count()),
            shares: AtomicBool::new(false),
            handshake_policy: ArcSwap::default(),
            dials: [(); 3].map(|()| Semaphore::new(dial::MAX_DIALS).into()),
            replicated_until: watch::Sender::new(Instant::now()),
            reblocks: Semaphore::new(immediate::MAX_REBLOCKS),
            dry_run: dry_run::MigrationDryRun::default(),
            withdrawal: ArcSwapOption::empty(),
            impact: control::SwitchoverImpact::default(),
            tls_warning: RateLimitedLog::default(),
            pools: (0..workers.count()).map(|_| multiplex::SharedPool::default()).collect(),
            workers,
            connection_list: connection_list::ConnectionList::default(),
            connections: TaskTracker::new(),
            next_reader: AtomicUsize::new(0),
            scripts: scripts::ScriptCache::default(),
        };
        Self {
            _counted: context.workers.relays.enter(),
            context: Arc::new(context),
            accept_loops: TaskTracker::new(),
            stop_accepting: CancellationToken::new(),
        }
    }

    /// Accepts clients from `listener`, which came from [`listen`], until drained or dropped.
    pub fn serve(&self, listener: TcpListener, port: ProxyPort) -> io::Result<()> {
        let runtime = self.context.workers.runtime(accept::WORKER);
        let _on_its_runtime = runtime.enter();
        let accept_loop =
            accept::run(tokio::net::TcpListener::from_std(listener)?, port, self.context.clone());
        self.accept_loops.spawn(self.stop_accepting.clone().run_until_cancelled_owned(accept_loop));
        Ok(())
    }

    /// Lets the clients that connect from now on share backend connections. When it is turned off,
    /// each gets its own with its next command.
    pub fn set_sharing(&self, shares: bool) {
        self.context.shares.store(shares, Relaxed);
    }

    /// It applies at once, to every client.
    pub fn set_durability(&self, durability: Durability) {
        self.context.routing.change(|state| state.durability = durability);
    }

    pub fn set_handshake_policy(&self, handshake_policy: HandshakePolicy) {
        self.context.handshake_policy.store(handshake_policy.into());
    }

    /// Stops accepting, closes each client once it is between commands, and waits for the last.
    /// Blocked clients and subscribers may never get there, so the caller gives up after `limit`.
    pub async fn drain(&self, limit: Duration) {
        self.stop_accepting.cancel();
        self.accept_loops.close();
        self.accept_loops.wait().await;
        drain::run(&self.context, limit).await;
    }

    pub fn stats(&self) -> RelayStats {
        let RelayContext { counters, workers, confirmations, .. } = &*self.context;
        counters.snapshot(workers.max_clients, self.context.hold_timeout(), confirmations.stats())
    }

    /// Lists the clients that have a backend now, which takes a moment.
    pub async fn list_connections(&self) -> Vec<ClientConnection> {
        connection_list::ConnectionList::take(&self.context).await
    }

    /// Gives a function that tells how much the relay is used at the moment.
    pub fn activity(&self) -> impl Fn() -> RelayActivity + Send + Sync + use<> {
        let context = self.context.clone();
        move || context.counters.activity(context.workers.relays.get() as u32)
    }

    pub(crate) fn clients(&self) -> RelayControl {
        RelayControl(self.context.clone())
    }
}

impl RelayConfig {
    fn hold_timeout_in(&self, state: &RoutingState) -> Duration {
        self.hold_timeout.unwrap_or_else(|| hold::default_timeout(state.routes.down_after))
    }
}

impl RelayContext {
    fn hold_timeout(&self) -> Duration {
        self.config.hold_timeout_in(&self.routing.snapshot().state)
    }

    fn note_dial_failure(&self, backend: SocketAddr, error: &io::Error) {
        self.counters.dial_failures.add(1);
        // The probes' connections stay open, and so do not notice a certificate that goes bad.
        match Failure::within(error).filter(|_| self.tls_warning.is_due()) {
            Some(failure) => warn!(%backend, "cannot connect for clients: {failure}"),
            None => debug!(%backend, %error, "cannot connect for a client"),
        }
    }

    fn has_backend_tls(&self) -> bool {
        self.routing.transport.connector(ServerKind::Redis).is_some()
    }

    async fn dial_turn(&self, queue: usize) -> Option<OwnedSemaphorePermit> {
        let weight = if self.has_backend_tls() { dial::MAX_DIALS / dial::MAX_HANDSHAKES } else { 1 };
        self.dials[queue].clone().acquire_many_owned(weight as u32).await.ok()
    }

    #[inline]
    fn shares(&self) -> bool {
        self.shares.load(Relaxed)
    }

    /// Sharing stops while unread replies leave so little memory that a client which does read could be cut off.
    #[inline]
    fn accepts_sharing(&self) -> bool {
        self.shares() && self.workers.reply_budget.left() > multiplex::TOTAL_BYTES / 4
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop_accepting.cancel();
    }
}
