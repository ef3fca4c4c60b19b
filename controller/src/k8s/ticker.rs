//! Paces a loop. It ticks quickly while things change and rarely otherwise, so that an idle instance costs little.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

/// This is longer than any wait that a change starts.
const ACTIVE_FOR: Duration = Duration::from_secs(3);
/// An idle loop still ticks, because some things change by time alone.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);

/// This is notified whenever an instance's objects, its topology or the proxy's peers change.
pub type Changes = watch::Receiver<()>;

pub struct Ticker {
    tick: Duration,
    changes: Option<Changes>,
    active_at: Instant,
}

impl Ticker {
    /// Without `changes` it never slows down.
    pub fn new(tick: Duration, changes: Option<Changes>) -> Self {
        Self { tick, changes, active_at: Instant::now() }
    }

    /// Keeps the ticks quick, for a loop that has work left.
    pub fn mark_active(&mut self) {
        self.active_at = Instant::now();
    }

    pub async fn tick(&mut self) {
        let Some(changes) = &mut self.changes else { return sleep(self.tick).await };
        let idle_wait = match self.active_at.elapsed() < ACTIVE_FOR {
            true => {
                sleep(self.tick).await;
                Duration::ZERO
            }
            false => IDLE_INTERVAL,
        };
        if timeout(idle_wait, changes.changed()).await.is_ok() {
            self.mark_active();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_slows_down_when_nothing_changes_and_a_change_wakes_it_at_once() {
        let ((sender, changes), tick) = (watch::channel(()), Duration::from_secs(1));
        let mut ticker = Ticker::new(tick, Some(changes));
        let mut seconds = async || {
            let started = Instant::now();
            ticker.tick().await;
            started.elapsed().as_secs()
        };
        for expected in [1, 1, 1, 5, 5] {
            assert_eq!(seconds().await, expected);
        }
        sender.send_replace(());
        assert_eq!([seconds().await, seconds().await], [0, 1]);
    }
}
