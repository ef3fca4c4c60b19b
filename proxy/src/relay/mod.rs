//! Moves bytes between clients and the node that the routes name.
//!
//! One task per client, on one of the [`Workers`]: `dial` finds it a backend, `link` runs the two
//! directions, `connection` ties them to the routes, and `relocate` moves it when those change.
//! The backend is a connection of its own, or a seat on one that is [shared](share).

mod accept;
mod budget;
mod capacity;
mod client;
mod close_reason;
mod connection;
mod connection_list;
mod dial;
mod drain;
mod handshake;
mod hold;
mod link;
mod migrate;
mod multiplex;
#[cfg_attr(not(target_os = "linux"), path = "no_pipe.rs")]
mod pipe;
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
pub use close_reason::End;
pub use connection::close_gently;
pub use connection_list::Relayed;
pub use handshake::Reception;
pub(crate) use migrate::control::Clients;
pub(crate) use migrate::dry_run::Findings;
pub(crate) use migrate::withdraw::{MAX_UNBLOCKS, Unblock};
use rate_limited_log::RateLimitedLog;
use rolecall_redis::error::ServerKind;
use rolecall_redis::tls::Failure;
pub use stats::{Sharing, Stats, Traffic};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{debug, warn};
pub use workers::Workers;

use crate::relay::migrate::{control, dry_run, immediate, scripts, withdraw};
use crate::routing::{Port, Routing};

#[derive(Clone, Copy, Debug)]
pub struct RelayConfig {
    /// How long a client may wait for a master. Without it, the limit follows Sentinel's down-after.
    pub hold_timeout: Option<Duration>,
    /// How long a dial may take before its client counts as held.
    pub suspect_after: Duration,
}

/// The clients of one replicated Redis.
pub struct Relay {
    shared: Arc<Shared>,
    acceptors: TaskTracker,
    stop_accepting: CancellationToken,
    _tenancy: stats::Counted,
}

struct Shared {
    config: RelayConfig,
    routing: Arc<Routing>,
    workers: Arc<Workers>,
    counters: stats::Counters,
    census: connection_list::Census,
    connections: TaskTracker,
    next_reader: AtomicUsize,
    scripts: scripts::Scripts,
    shares: AtomicBool,
    reception: ArcSwap<Reception>,
    /// Turns at dialling Redis, by [`Port`], and for those that move ahead of the others in a switchover.
    dials: [Arc<Semaphore>; 3],
    /// Turns for blocked clients at asking the new master again.
    reblocks: Semaphore,
    /// The target of a switchover has applied all that the master had done by this time.
    replicated_until: watch::Sender<Instant>,
    rehearsal: dry_run::Rehearsal,
    withdrawal: ArcSwapOption<withdraw::Withdrawal>,
    impact: control::Impact,
    tls_warning: RateLimitedLog,
    /// By worker.
    pools: Vec<multiplex::Pool>,
}

/// Binds an address for [`Relay::serve`].
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    rolecall_redis::socket::listen(address)
}

/// Prepares a listening socket from another process for [`Relay::serve`].
pub fn adopt_listener(listener: TcpListener) -> io::Result<TcpListener> {
    let address = listener.local_addr()?;
    rolecall_redis::socket::listen_on(listener.into(), address)
}

impl Relay {
    pub fn new(config: RelayConfig, routing: Arc<Routing>, workers: Arc<Workers>) -> Self {
        let shared = Shared {
            config,
            routing,
            counters: stats::Counters::new(workers.count()),
            shares: AtomicBool::new(false),
            reception: ArcSwap::default(),
            dials: [(); 3].map(|()| Semaphore::new(dial::MAX_DIALS).into()),
            replicated_until: watch::Sender::new(Instant::now()),
            reblocks: Semaphore::new(immediate::MAX_REBLOCKS),
            rehearsal: dry_run::Rehearsal::default(),
            withdrawal: ArcSwapOption::empty(),
            impact: control::Impact::default(),
            tls_warning: RateLimitedLog::default(),
            pools: (0..workers.count()).map(|_| multiplex::Pool::default()).collect(),
            workers,
            census: connection_list::Census::default(),
            connections: TaskTracker::new(),
            next_reader: AtomicUsize::new(0),
            scripts: scripts::Scripts::default(),
        };
        Self {
            _tenancy: shared.workers.relays.enter(),
            shared: Arc::new(shared),
            acceptors: TaskTracker::new(),
            stop_accepting: CancellationToken::new(),
        }
    }

    /// Accepts clients from `listener`, which came from [`listen`], until drained or dropped.
    pub fn serve(&self, listener: TcpListener, port: Port) -> io::Result<()> {
        let runtime = self.shared.workers.runtime(accept::WORKER);
        let _on_its_runtime = runtime.enter();
        let acceptor = accept::Acceptor::new(listener, port, self.shared.clone())?;
        self.acceptors.spawn(self.stop_accepting.clone().run_until_cancelled_owned(acceptor.run()));
        Ok(())
    }

    /// Lets the clients that connect from now on share backend connections. When it is turned off,
    /// each gets its own with its next command.
    pub fn share(&self, shares: bool) {
        self.shared.shares.store(shares, Relaxed);
    }

    pub fn receive(&self, reception: Reception) {
        self.shared.reception.store(reception.into());
    }

    /// Stops accepting, closes each client once it is between commands, and waits for the last.
    /// Blocked clients and subscribers may never get there, so the caller gives up after `limit`.
    pub async fn drain(&self, limit: Duration) {
        self.stop_accepting.cancel();
        self.acceptors.close();
        self.acceptors.wait().await;
        drain::run(&self.shared, limit).await;
    }

    pub fn stats(&self) -> Stats {
        self.shared.counters.snapshot(self.shared.workers.max_clients(), self.shared.hold_timeout())
    }

    /// The clients that have a backend now. It takes a moment.
    pub async fn census(&self) -> Vec<Relayed> {
        connection_list::Census::take(&self.shared).await
    }

    pub(crate) fn clients(&self) -> Clients {
        Clients(self.shared.clone())
    }
}

impl Shared {
    fn hold_timeout(&self) -> Duration {
        let default = || hold::default_timeout(self.routing.snapshot().course.routes.down_after);
        self.config.hold_timeout.unwrap_or_else(default)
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

    /// Not while unread replies leave so little room that a client which does read could be cut off.
    #[inline]
    fn takes_riders(&self) -> bool {
        self.shares() && self.workers.reply_budget.left() > multiplex::SHARED_BYTES / 4
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop_accepting.cancel();
    }
}
