//! The connection list tells which client is behind each connection that Redis sees.
//!
//! Nothing is recorded until someone asks. Then every connection is woken, and adds itself to the list.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::RelayContext;
use super::link::Link;
use crate::routing::Assignment;

/// This is enough for ten thousand connections to wake on a busy thread.
const COLLECT_TIME: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct ClientConnection {
    pub client: SocketAddr,
    #[serde(rename = "node")]
    pub server: SocketAddr,
    /// This is the proxy's end of the connection to that server, which CLIENT LIST shows as `addr`.
    pub seen_as: SocketAddr,
    pub shared: bool,
}

#[derive(Default)]
pub(super) struct ConnectionList {
    turn: tokio::sync::Mutex<()>,
    /// The key is the client's address.
    list: Mutex<BTreeMap<SocketAddr, ClientConnection>>,
}

/// This ends the listing even if whoever asked has gone.
struct ListingGuard<'a>(&'a RelayContext);

impl ConnectionList {
    pub(super) async fn take(relay: &RelayContext) -> Vec<ClientConnection> {
        let (_turn, _guard) = (relay.connection_list.turn.lock().await, ListingGuard(relay));
        relay.connection_list.list.lock().clear();
        relay.routing.change(|state| state.lists_connections = true);
        sleep(COLLECT_TIME).await;
        std::mem::take(&mut *relay.connection_list.list.lock()).into_values().collect()
    }

    pub(super) fn add(&self, link: &Link<'_, '_>, assignment: &Assignment) {
        if let (Ok(client), Some(seen_as)) = (link.client.socket.tcp.peer_addr(), link.backend_address()) {
            let (server, shared) = (assignment.server.address, link.is_shared());
            self.list.lock().insert(client, ClientConnection { client, server, seen_as, shared });
        }
    }
}

impl Drop for ListingGuard<'_> {
    fn drop(&mut self) {
        self.0.routing.change(|state| state.lists_connections = false);
    }
}
