//! Looks one DNS name up again and again, off the routing path.

use std::net::SocketAddr;
use std::time::Duration;

use rolecall_redis::endpoint::Endpoint;
use tokio::sync::mpsc;

use super::monitor::ProbeEvent;

/// The system resolver does not tell us the TTL.
const INTERVAL: Duration = Duration::from_secs(1);

/// The resolver's own timeout bounds a lookup. Abandoning one sooner would only pile up threads.
pub async fn watch(name: Endpoint, events: mpsc::Sender<ProbeEvent>) {
    let Endpoint::Name(host, port) = &name else { return };
    loop {
        let result = match tokio::net::lookup_host((host.as_str(), *port)).await {
            Ok(found) => {
                Ok(found.map(|address| SocketAddr::new(address.ip().to_canonical(), *port)).collect())
            }
            Err(error) => Err(error.to_string()),
        };
        if events.send(ProbeEvent::DnsLookup(name.clone(), result)).await.is_err() {
            return;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
