//! Which client is behind each connection that Redis sees.
//!
//! Nothing is recorded until someone asks. Then every connection is woken, and signs a list.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Shared;

/// For ten thousand connections to wake on a busy thread.
const OPEN_FOR: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Relayed {
    pub client: SocketAddr,
    pub node: SocketAddr,
    /// Our end of the connection to that node, which CLIENT LIST shows as `addr`.
    pub seen_as: SocketAddr,
    pub shared: bool,
}

#[derive(Default)]
pub(super) struct Census {
    turn: tokio::sync::Mutex<()>,
    /// By client.
    list: Mutex<BTreeMap<SocketAddr, Relayed>>,
}

/// Ends the count even if whoever asked has gone.
struct Counting<'a>(&'a Shared);

impl Census {
    pub(super) async fn take(shared: &Shared) -> Vec<Relayed> {
        let (_turn, _counting) = (shared.census.turn.lock().await, Counting(shared));
        shared.census.list().clear();
        shared.routing.change(|course| course.is_counting = true);
        sleep(OPEN_FOR).await;
        std::mem::take(&mut *shared.census.list()).into_values().collect()
    }

    pub(super) fn sign(&self, relayed: Relayed) {
        self.list().insert(relayed.client, relayed);
    }

    fn list(&self) -> MutexGuard<'_, BTreeMap<SocketAddr, Relayed>> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Counting<'_> {
    fn drop(&mut self) {
        self.0.routing.change(|course| course.is_counting = false);
    }
}
