//! Backend connections that carry many clients.
//!
//! Such a connection is a trunk, and a client on it a [`SharedHandle`]. Both live on one thread. The `connection`
//! keeps the order of commands and replies, and its `io_task` does the I/O.

pub(super) mod barrier;
mod call;
mod coalesce;
mod connection;
mod handle;
mod inbox;
mod io_task;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use connection::{SharedConnection, SharedStage};
pub(super) use handle::SharedHandle;
pub(super) use inbox::{TOTAL_BYTES, Undelivered};
use rolecall_redis::locality::Locality;
use rolecall_redis::run_id::RunId;

use super::RelayContext;
use crate::routing::{Assignment, ProxyPort};

/// The loss of a trunk, or a huge reply on it, reaches no more clients than this.
const MAX_CLIENTS_PER_CONNECTION: usize = 256;
const MAX_SHARED_CONNECTIONS: usize = 256;

/// The trunks of one thread.
#[derive(Default)]
pub(super) struct SharedPool(Mutex<HashMap<PoolKey, Vec<SharedRef>>>);

/// Locked only by its own thread, but tasks must be `Send`.
type SharedRef = Arc<Mutex<SharedConnection>>;

/// What a trunk's riders have in common. It holds their password.
#[derive(Clone, Hash, PartialEq, Eq)]
struct PoolKey {
    port: ProxyPort,
    locality: Locality,
    server: RunId,
    identity: Vec<Box<[u8]>>,
}

/// A seat on a trunk, which may still be opening. `None` if there is none to be had for now.
pub(super) fn reserve(
    relay: &Arc<RelayContext>,
    worker: usize,
    (port, assignment): (ProxyPort, &Assignment),
    locality: Locality,
    identity: Vec<Box<[u8]>>,
) -> Option<SharedHandle> {
    let key = PoolKey { port, locality, server: assignment.server.run_id.clone(), identity };
    let mut pool = lock(&relay.pools[worker].0);
    let now = Instant::now();
    for handle in pool.get(&key).into_iter().flatten() {
        let connection = lock(handle);
        match connection.stage {
            SharedStage::Opening | SharedStage::Open if connection.slots() < MAX_CLIENTS_PER_CONNECTION => {
                drop(connection);
                return Some(SharedHandle::new(handle.clone()));
            }
            SharedStage::Backoff { until } if now < until => return None,
            _ => {}
        }
    }
    if prune(&mut pool, now) >= MAX_SHARED_CONNECTIONS {
        return None;
    }
    let handle = Arc::new(Mutex::new(SharedConnection::new(relay.workers.reply_budget.clone())));
    pool.entry(key.clone()).or_default().push(handle.clone());
    relay.connections.spawn(io_task::run(handle.clone(), key, assignment.clone(), worker, relay.clone()));
    Some(SharedHandle::new(handle))
}

/// Forgets those that are over, and counts the rest.
fn prune(pool: &mut HashMap<PoolKey, Vec<SharedRef>>, now: Instant) -> usize {
    pool.retain(|_, shared_connections| {
        shared_connections.retain(|connection| match lock(connection).stage {
            SharedStage::Closed => false,
            SharedStage::Backoff { until } => now < until,
            _ => true,
        });
        !shared_connections.is_empty()
    });
    pool.values().map(Vec::len).sum()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
