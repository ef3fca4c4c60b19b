//! A server announces its Service's address. One that was deleted may have come back with another.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::sleep;
use tracing::{info, warn};

use super::Pod;
use crate::names::Component;
use crate::survey::Seen;

const POLL: Duration = Duration::from_secs(2);

/// Ends only if the container must restart.
pub async fn follow_address(pod: &Pod) -> anyhow::Error {
    let mut announced = pod.address();
    loop {
        sleep(POLL).await;
        let address = Pod::read().ok().and_then(|pod| pod.address());
        let Some(address) = address.filter(|_| address != announced) else { continue };
        if pod.component == Component::Sentinel {
            return anyhow!("this pod's Service now has the address {address}, so Sentinel starts again");
        }
        match announce(pod, address).await {
            Ok(()) => {
                info!(%address, "this pod's Service has a new address");
                announced = Some(address);
            }
            Err(absence) => warn!(%address, "cannot announce a new address yet: {absence:?}"),
        }
    }
}

/// With no restart, since the data may be only in memory. A master hears of it when its replica connects.
async fn announce(pod: &Pod, address: SocketAddr) -> Seen<()> {
    pod.server().tell(&["CONFIG", "SET", "replica-announce-ip", &address.ip().to_string()]).await?;
    pod.server().tell(&["CLIENT", "KILL", "TYPE", "master"]).await.map(drop)
}
