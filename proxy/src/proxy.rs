//! Puts the parts of one proxy together, for the standalone proxy, the demo and the controller.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use rolecall_redis::transport::Transport;
use tokio::sync::watch;

use crate::failover::{AdminAccess, Participant};
use crate::relay::{Relay, RelayConfig, Workers};
use crate::topology::{Monitor, TopologyConfig};

/// The proxy of one Redis. Its relay takes clients once it is given a listener, and routes them while [`Self::run`] runs.
pub struct Proxy {
    pub monitor: Monitor,
    pub relay: Arc<Relay>,
    pub participant: Participant,
}

impl Proxy {
    /// Without a `hold_timeout`, the time that a client may wait for a master follows Sentinel's down-after.
    pub fn new(
        transport: Transport,
        topology: TopologyConfig,
        access: watch::Receiver<Option<AdminAccess>>,
        hold_timeout: Option<Duration>,
        workers: Arc<Workers>,
    ) -> Self {
        let config = RelayConfig { hold_timeout, suspect_after: topology.suspect_after };
        let monitor = Monitor::over(transport, topology);
        let relay = Arc::new(Relay::new(config, monitor.routing(), workers));
        Self { participant: Participant::new(&monitor, &relay, access), monitor, relay }
    }

    /// Probes the servers and takes part in switchovers. The two share a task, so a panic in one cannot leave the other running.
    pub fn run(self) -> impl Future<Output = Infallible> {
        // The future must not own the relay, whose ports close as soon as its other owners drop it.
        let Self { monitor, participant, relay: _ } = self;
        async {
            tokio::select! {
                never = monitor.run() => never,
                never = participant.run() => never,
            }
        }
    }
}
