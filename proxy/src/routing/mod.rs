//! Routing tells the relay where clients may go, and wakes every connection when that changes.
//!
//! The topology monitor publishes [`Routes`], a switchover sets its stage, and a stopping relay sets its drain flags.
//! Together they make a [`RoutingState`], from which each connection works out its [`ConnectionAction`]. [`Routing`]
//! holds the current state as an immutable snapshot, so that reading it takes no lock.
//!
//! Two things flow the other way, from the relay to the monitor: requests for a probe, and [`RelayActivity`]. So
//! neither of them imports the other.

mod activity;
mod probe_requests;
mod replication;
mod routes;
mod state;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

pub use activity::RelayActivity;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use probe_requests::ProbeRequests;
pub(crate) use probe_requests::ProbeTimes;
pub use replication::{Backing, Candidate, ReplicationView};
use rolecall_redis::commands::LearnedCommands;
use rolecall_redis::transport::Transport;
pub use routes::{MasterHealth, ProxyPort, Routes, ServerRef};
pub(crate) use state::{
    ActiveSwitchover, Assignment, ConnectionAction, Generation, PauseStage, RoutingState,
};
use tokio::sync::{Notify, watch};

#[derive(Debug, Default)]
pub struct Routing {
    current: ArcSwap<RoutingSnapshot>,
    /// The monitor, a switchover and a shutdown all replace the snapshot, and none may undo another.
    writing: Mutex<()>,
    pub(crate) transport: Transport,
    pub(crate) commands: Arc<LearnedCommands>,
    pub(crate) probes: ProbeRequests,
    /// This is published after the routes, and is `None` while there is no master.
    pub(crate) replication: watch::Sender<Option<ReplicationView>>,
}

/// Each snapshot announces its own end, so no change can fall between reading it and waiting.
#[derive(Debug, Default)]
pub(crate) struct RoutingSnapshot {
    pub(crate) state: RoutingState,
    /// Snapshots share this if they differ in nothing that a connection waits for.
    invalidation: Arc<Invalidation>,
}

#[derive(Debug, Default)]
struct Invalidation {
    replaced: AtomicBool,
    on_replaced: Notify,
}

impl Routing {
    pub(crate) fn over(transport: Transport) -> Self {
        Self { transport, ..Self::default() }
    }

    pub fn publish(&self, routes: Routes) {
        self.change(|state| state.set_routes(routes));
    }

    pub(crate) fn snapshot(&self) -> Arc<RoutingSnapshot> {
        self.current.load_full()
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut RoutingState)) {
        let _writing = self.writing.lock();
        let old = self.snapshot();
        let mut state = old.state.clone();
        change(&mut state);
        if state.is_same_pause_as(&old.state) {
            self.current.store(Arc::new(RoutingSnapshot { state, invalidation: old.invalidation.clone() }));
        } else if state != old.state {
            self.current.store(Arc::new(RoutingSnapshot { state, invalidation: Arc::default() }));
            old.invalidation.replaced.store(true, Ordering::SeqCst);
            old.invalidation.on_replaced.notify_waiters();
        }
    }

    pub(crate) async fn wait_for<T>(&self, mut check: impl FnMut(&RoutingState) -> Option<T>) -> T {
        loop {
            let snapshot = self.snapshot();
            match check(&snapshot.state) {
                Some(found) => return found,
                None => _ = snapshot.while_current(|_| Poll::<()>::Pending).await,
            }
        }
    }
}

impl RoutingSnapshot {
    /// Polls `work` until it ends, or gives `None` once this snapshot is out of date.
    ///
    /// This runs for every chunk, so it joins the shared wait list once and from then on
    /// costs one atomic load. That is sound because a task's waker does not change.
    pub(crate) async fn while_current<T>(
        &self,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let invalidation = &*self.invalidation;
        let mut replaced = pin!(invalidation.on_replaced.notified());
        let mut waiting = false;
        poll_fn(|cx| {
            if invalidation.replaced.load(Ordering::SeqCst)
                || (!waiting && replaced.as_mut().poll(cx).is_ready())
            {
                return Poll::Ready(None);
            }
            waiting = true;
            work(cx).map(Some)
        })
        .await
    }
}
