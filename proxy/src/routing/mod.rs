//! The current course, and the means to wake every connection when it changes.

mod probe_requests;
mod routes;
mod state;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};

use arc_swap::ArcSwap;
pub(crate) use probe_requests::ProbeTimes;
use probe_requests::Probes;
use rolecall_redis::transport::Transport;
pub use routes::{Health, Port, Routes, Target};
pub(crate) use state::{Course, Era, Order, Place, Stage, Switch};
use tokio::sync::Notify;

use crate::resp::LearnedCommands;

#[derive(Debug, Default)]
pub struct Routing {
    current: ArcSwap<Snapshot>,
    /// The monitor, a switchover and a shutdown all replace the snapshot, and none may undo another.
    writing: Mutex<()>,
    pub(crate) transport: Transport,
    pub(crate) commands: Arc<LearnedCommands>,
    pub(crate) probes: Probes,
}

/// Each snapshot announces its own end, so no change can fall between reading it and waiting.
#[derive(Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) course: Course,
    /// Snapshots share this if they differ in nothing that a connection waits for.
    end: Arc<End>,
}

#[derive(Debug, Default)]
struct End {
    replaced: AtomicBool,
    on_replaced: Notify,
}

impl Routing {
    pub(crate) fn over(transport: Transport) -> Self {
        Self { transport, ..Self::default() }
    }

    pub fn publish(&self, routes: Routes) {
        self.change(|course| course.set_routes(routes));
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.current.load_full()
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Course)) {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let old = self.snapshot();
        let mut course = old.course.clone();
        change(&mut course);
        if course.is_same_pause_as(&old.course) {
            self.current.store(Arc::new(Snapshot { course, end: old.end.clone() }));
        } else if course != old.course {
            self.current.store(Arc::new(Snapshot { course, end: Arc::default() }));
            old.end.replaced.store(true, Ordering::SeqCst);
            old.end.on_replaced.notify_waiters();
        }
    }

    pub(crate) async fn wait_for<T>(&self, mut check: impl FnMut(&Course) -> Option<T>) -> T {
        loop {
            let snapshot = self.snapshot();
            match check(&snapshot.course) {
                Some(found) => return found,
                None => _ = snapshot.while_current(|_| Poll::<()>::Pending).await,
            }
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
        let end = &*self.end;
        let mut replaced = pin!(end.on_replaced.notified());
        let mut waiting = false;
        poll_fn(|cx| {
            if end.replaced.load(Ordering::SeqCst) || (!waiting && replaced.as_mut().poll(cx).is_ready()) {
                return Poll::Ready(None);
            }
            waiting = true;
            work(cx).map(Some)
        })
        .await
    }
}
