//! Paces a loop: quick while things change, and nearly still otherwise, so that an idle instance costs little.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

/// Longer than any wait that a change starts.
const LINGER: Duration = Duration::from_secs(3);
/// For what changes by time alone.
const SLOWEST: Duration = Duration::from_secs(5);

/// Sent whenever an instance's objects, its topology or the proxy's peers change.
pub type Changes = watch::Receiver<()>;

pub struct Ticker {
    tick: Duration,
    changes: Option<Changes>,
    stirred_at: Instant,
}

impl Ticker {
    /// Without `changes` it never slows down.
    pub fn new(tick: Duration, changes: Option<Changes>) -> Self {
        Self { tick, changes, stirred_at: Instant::now() }
    }

    /// For a loop that has work left.
    pub fn stir(&mut self) {
        self.stirred_at = Instant::now();
    }

    pub async fn beat(&mut self) {
        let Some(changes) = &mut self.changes else { return sleep(self.tick).await };
        let patience = match self.stirred_at.elapsed() < LINGER {
            true => {
                sleep(self.tick).await;
                Duration::ZERO
            }
            false => SLOWEST,
        };
        if timeout(patience, changes.changed()).await.is_ok() {
            self.stir();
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
            ticker.beat().await;
            started.elapsed().as_secs()
        };
        for expected in [1, 1, 1, 5, 5] {
            assert_eq!(seconds().await, expected);
        }
        sender.send_replace(());
        assert_eq!([seconds().await, seconds().await], [0, 1]);
    }
}
