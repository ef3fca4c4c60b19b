//! Multiplexing carries many clients on one backend connection, which saves Redis's CPU.
//!
//! Clients share a connection only if they have the same worker, server, login and settings. This file keeps each
//! worker's pool of such connections.
//!
//! | Module | Job |
//! |---|---|
//! | [`connection`] | Keeps the order of commands, and so knows whose each reply is. It does no I/O |
//! | [`handle`] | Is a client's end: it offers commands, and takes replies from the client's [`inbox`] |
//! | [`io_task`] | Opens the connection, reads from it, and writes when [`coalesce`] says so |
//! | [`barrier`] | Makes WAIT cover a client's shared writes after the client has left |
//! | [`call`] | Runs the proxy's own commands |
//!
//! To a client's task a shared connection is just another backend, so holds, migrations and drains work as usual. A
//! client joins only after Redis has run a command on its dedicated connection, so a connection that is already logged
//! in lets nobody in. Leaving is a migration to the same server. If Redis closes a shared connection, the clients with
//! an unanswered command are closed, and the others log in again with their next command.

pub(super) mod barrier;
mod call;
mod coalesce;
mod connection;
mod handle;
mod inbox;
mod io_task;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use connection::{SharedConnection, SharedStage};
pub(super) use handle::SharedHandle;
pub(super) use inbox::{TOTAL_BYTES, Undelivered};
use parking_lot::Mutex;
use rolecall_redis::locality::Locality;
use rolecall_redis::run_id::RunId;

use super::client::RelayClient;
use crate::routing::{Assignment, ProxyPort};

/// The loss of a shared connection, or a huge reply on it, affects no more clients than this.
const MAX_CLIENTS_PER_CONNECTION: usize = 256;
const MAX_SHARED_CONNECTIONS: usize = 256;

/// A pool has the shared connections of one thread.
#[derive(Default)]
pub(super) struct SharedPool(Mutex<HashMap<PoolKey, Vec<SharedRef>>>);

/// Only its own thread locks the mutex, but tasks must be `Send`.
type SharedRef = Arc<Mutex<SharedConnection>>;

/// The clients of a shared connection have all this in common. It includes their password.
#[derive(Clone, Hash, PartialEq, Eq)]
struct PoolKey {
    port: ProxyPort,
    locality: Locality,
    server: RunId,
    identity: Vec<Box<[u8]>>,
}

/// Gives a slot on a shared connection, which may still be opening, or `None` if there is none for now.
pub(super) fn reserve(client: &RelayClient<'_>, assignment: &Assignment) -> Option<SharedHandle> {
    let RelayClient { relay, worker, port, locality, .. } = *client;
    let (server, identity) = (assignment.server.run_id.clone(), client.protocol.identity());
    let key = PoolKey { port, locality, server, identity };
    let mut pool = relay.pools[worker].0.lock();
    let now = Instant::now();
    for connection in pool.get(&key).into_iter().flatten() {
        let locked = connection.lock();
        match locked.stage {
            SharedStage::Opening | SharedStage::Open if locked.slots() < MAX_CLIENTS_PER_CONNECTION => {
                drop(locked);
                return Some(SharedHandle::new(connection.clone()));
            }
            SharedStage::Backoff { until } if now < until => return None,
            _ => {}
        }
    }
    if prune(&mut pool, now) >= MAX_SHARED_CONNECTIONS {
        return None;
    }
    let connection = Arc::new(Mutex::new(SharedConnection::new(relay.workers.reply_budget.clone())));
    pool.entry(key.clone()).or_default().push(connection.clone());
    relay.connections.spawn(io_task::run(connection.clone(), key, assignment.clone(), worker, relay.clone()));
    Some(SharedHandle::new(connection))
}

/// Forgets the connections that are over, and counts the rest.
fn prune(pool: &mut HashMap<PoolKey, Vec<SharedRef>>, now: Instant) -> usize {
    pool.retain(|_, shared_connections| {
        shared_connections.retain(|connection| match connection.lock().stage {
            SharedStage::Closed => false,
            SharedStage::Backoff { until } => now < until,
            _ => true,
        });
        !shared_connections.is_empty()
    });
    pool.values().map(Vec::len).sum()
}
