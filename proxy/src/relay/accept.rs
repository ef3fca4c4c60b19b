//! The accept loop hands each new client to a worker, or refuses it at once.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use rolecall_redis::socket;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tracing::{debug, warn};

use super::rate_limited_log::RateLimitedLog;
use super::workers::ClientSlot;
use super::{CloseReason, RelayContext, connection};
use crate::routing::ProxyPort;

/// This worker accepts, besides serving its share of the clients.
pub(super) const WORKER: usize = 0;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

pub(super) async fn run(listener: TcpListener, port: ProxyPort, relay: Arc<RelayContext>) {
    let warning = RateLimitedLog::default();
    loop {
        match socket::accept(&listener).await {
            Ok(client) => {
                relay.counters.accepted.add(1);
                match relay.workers.slot(&relay.counters.admitted) {
                    Some(slot) => admit(client, port, slot, &relay),
                    None => refuse(client, &relay, &warning),
                }
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if warning.is_due() {
                    warn!(%error, "cannot accept clients; check the open-file limit and free memory");
                }
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

fn admit(client: TcpStream, port: ProxyPort, slot: ClientSlot, relay: &Arc<RelayContext>) {
    if slot.worker == WORKER {
        relay.connections.spawn(connection::run(client, port, slot, relay.clone()));
        return;
    }
    // A socket belongs to the runtime that polls it, so it leaves this one and joins the other.
    let (runtime, client) = (relay.workers.runtime(slot.worker), client.into_std());
    let (connections, relay) = (&relay.connections, relay.clone());
    let adopt = async move {
        match client.and_then(TcpStream::from_std) {
            Ok(client) => _ = relay.connections.spawn(connection::run(client, port, slot, relay.clone())),
            Err(error) => debug!(%error, "cannot hand a client to its thread"),
        }
    };
    connections.spawn_on(adopt, runtime);
}

fn refuse(client: TcpStream, relay: &RelayContext, warning: &RateLimitedLog) {
    let full = CloseReason::MaxClients.final_error_reply();
    relay.counters.count_close(CloseReason::MaxClients);
    if warning.is_due() {
        warn!(max_clients = relay.workers.max_clients, "refusing clients; raise --max-clients");
    }
    let handshake_policy = relay.handshake_policy.load_full();
    if handshake_policy.tls.is_none() {
        // Failures are ignored. Closing over unread bytes would send a reset, which can overtake the error.
        let mut socket = &*SockRef::from(&client);
        let _ = socket.write(full);
        let _ = socket.read(&mut [0; 4096]);
    } else if let Ok(turn) = relay.workers.refusals.clone().try_acquire_owned() {
        tokio::spawn(async move {
            let mut client = client.into();
            if handshake_policy.accept(&mut client).await.is_ok() {
                connection::close_gracefully(client, full).await;
            }
            drop(turn);
        });
    }
}
