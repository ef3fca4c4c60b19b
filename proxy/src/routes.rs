//! Where clients may go: all that the relay knows of the topology.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use arc_swap::ArcSwap;
use serde::Serialize;
use tokio::sync::Notify;

/// One run of one server process. An address is no identity: it outlives the process behind it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RunId(Arc<str>);

impl From<&str> for RunId {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: SocketAddr,
    pub run_id: RunId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Serving,
    /// The probe lost its connection, so another process may be listening there now.
    /// Open connections go on; new ones wait.
    Unverified,
    /// It has gone silent. Nothing closes, but new commands wait unsent.
    Suspect,
}

/// Which of the proxy's addresses a client called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Master,
    Read,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    pub master: Option<(Target, Health)>,
    /// Replicas that are linked and caught up.
    pub readers: Vec<Target>,
    /// Replicas that keep their connections for now, but get no new ones.
    pub lapsed_readers: Vec<RunId>,
}

/// What an open connection must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Flow,
    Hold,
    Leave,
}

impl Routes {
    pub fn serving_master(&self) -> Option<&Target> {
        self.master.as_ref().filter(|(_, health)| *health == Health::Serving).map(|(target, _)| target)
    }

    /// Where a new connection may go.
    pub(crate) fn choices(&self, port: Port) -> &[Target] {
        match port {
            Port::Read if !self.readers.is_empty() => &self.readers,
            _ => self.serving_master().map_or(&[], std::slice::from_ref),
        }
    }

    pub(crate) fn order(&self, port: Port, node: &RunId) -> Order {
        match &self.master {
            Some((master, Health::Suspect)) if master.run_id == *node => Order::Hold,
            Some((master, _)) if master.run_id == *node => Order::Flow,
            _ if port == Port::Read && self.keeps_readers(node) => Order::Flow,
            _ => Order::Leave,
        }
    }

    fn keeps_readers(&self, node: &RunId) -> bool {
        self.readers.iter().any(|reader| reader.run_id == *node) || self.lapsed_readers.contains(node)
    }
}

/// The current [`Routes`], and the means to wake every connection when they change.
#[derive(Debug, Default)]
pub struct Routing {
    current: ArcSwap<Snapshot>,
    /// The monitor and a shutdown both replace the snapshot, and neither may undo the other.
    writing: Mutex<()>,
}

/// Each snapshot announces its own end, so no change can fall between reading it and waiting.
#[derive(Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) routes: Routes,
    pub(crate) draining: bool,
    replaced: AtomicBool,
    on_replaced: Notify,
}

impl Routing {
    pub fn publish(&self, routes: Routes) {
        self.replace(|old| (routes, old.draining));
    }

    pub(crate) fn start_draining(&self) {
        self.replace(|old| (old.routes.clone(), true));
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    fn replace(&self, change: impl FnOnce(&Snapshot) -> (Routes, bool)) {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let old = self.snapshot();
        let (routes, draining) = change(&old);
        if (&routes, draining) != (&old.routes, old.draining) {
            self.current.store(Arc::new(Snapshot { routes, draining, ..Snapshot::default() }));
            old.replaced.store(true, Ordering::SeqCst);
            old.on_replaced.notify_waiters();
        }
    }
}

impl Snapshot {
    /// Polls `work` until it ends, or gives `None` once this snapshot is out of date.
    ///
    /// This runs for every chunk, so it joins the shared wait list once and from then on
    /// costs one atomic load. That is sound because a task's waker does not change.
    pub(crate) async fn while_current<T>(
        &self,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Option<T> {
        let mut replaced = pin!(self.on_replaced.notified());
        let mut waiting = false;
        poll_fn(|cx| {
            if self.replaced.load(Ordering::SeqCst) || (!waiting && replaced.as_mut().poll(cx).is_ready()) {
                return Poll::Ready(None);
            }
            waiting = true;
            work(cx).map(Some)
        })
        .await
    }
}
