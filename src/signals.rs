//! The signals that ask us to stop.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

#[derive(PartialEq, Eq)]
pub enum StopReason {
    Terminate,
    Interrupt,
    /// A new process has taken over the listening sockets.
    Replaced,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) -> StopReason {
        tokio::select! {
            _ = self.terminate.recv() => StopReason::Terminate,
            _ = self.interrupt.recv() => StopReason::Interrupt,
        }
    }

    /// Runs the drain, after `delay` if the signal was SIGTERM. A second signal ends it at once.
    pub async fn drain(
        &mut self,
        signal: StopReason,
        delay: Duration,
        limit: Duration,
        drain: impl Future<Output = ()>,
    ) {
        let drain = async {
            if signal == StopReason::Terminate {
                sleep(delay).await;
            }
            timeout(limit, drain).await
        };
        tokio::select! {
            _ = drain => {}
            _ = self.next() => {}
        }
    }
}
