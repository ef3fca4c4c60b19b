//! A connection can have its server probed at once, and can wait until the routes reflect the answer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};
use tokio::time::sleep;

/// However many connections ask, the probes run no more often than this.
const MIN_INTERVAL: Duration = Duration::from_millis(20);

/// For each server, this has when the latest probe that it answered was sent.
pub(crate) type ProbeTimes = BTreeMap<SocketAddr, Instant>;

#[derive(Debug, Default)]
pub(crate) struct ProbeRequests {
    requests: Notify,
    answered: watch::Sender<ProbeTimes>,
}

impl ProbeRequests {
    /// Makes every probe ask soon.
    pub(crate) fn request(&self) {
        self.requests.notify_one();
    }

    /// Returns once that server has answered a probe that was sent after this call, which may never happen.
    pub(crate) async fn probe_now(&self, server: SocketAddr) {
        let (now, mut answered) = (Instant::now(), self.answered.subscribe());
        self.request();
        // The sender is ours, so it cannot have been dropped.
        let _ = answered.wait_for(|times| times.get(&server).is_some_and(|sent_at| *sent_at > now)).await;
    }

    /// Calls `prompt` whenever a connection asks for a probe.
    pub(crate) async fn serve_requests(&self, prompt: impl Fn()) {
        loop {
            self.requests.notified().await;
            prompt();
            sleep(MIN_INTERVAL).await;
        }
    }

    /// The routes that follow from those answers must have been published.
    pub(crate) fn publish(&self, times: &ProbeTimes) {
        if *self.answered.borrow() != *times {
            self.answered.send_replace(times.clone());
        }
    }
}
