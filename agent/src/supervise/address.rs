//! Keeps a server announcing its Service's address. A Service that was deleted may come back with another address.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use rolecall_api::names::Component;
use rolecall_api::stored::users::User;
use rolecall_redis::error::RedisResult;
use rolecall_redis::reply::Reply;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::pod::LocalPod;

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Returns only if the container must restart.
pub async fn follow_address(pod: &LocalPod) -> anyhow::Error {
    let mut announced = pod.address();
    loop {
        sleep(POLL_INTERVAL).await;
        let address = LocalPod::read().ok().and_then(|pod| pod.address());
        let Some(address) = address.filter(|_| address != announced) else { continue };
        if pod.component == Component::Sentinel {
            return anyhow!("this pod's Service now has the address {address}, so Sentinel starts again");
        }
        match announce(pod, address).await {
            Ok(false) => {}
            Ok(true) => {
                info!(%address, "this pod's Service has a new address");
                announced = Some(address);
            }
            Err(error) => warn!(%address, "cannot announce a new address yet: {error:?}"),
        }
    }
}

/// Changes the address with no restart, since the data may be only in memory. Returns false if it must be done
/// again.
async fn announce(pod: &LocalPod, address: SocketAddr) -> RedisResult<bool> {
    let server = pod.server();
    server.tell(&["CONFIG", "SET", "replica-announce-ip", &address.ip().to_string()]).await?;
    if server.info().await?.claims_master() {
        return Ok(true);
    }
    // Connections outlive the old address. Sentinel would know this server twice, and could demote it as it promotes it.
    server.tell(&["CLIENT", "KILL", "USER", User::Sentinel.name()]).await?;
    // The master learns the address when its replica connects. A sync that is under way has given it the old one.
    Ok(server.tell(&["CLIENT", "KILL", "TYPE", "master"]).await? == Reply::Integer(1))
}
