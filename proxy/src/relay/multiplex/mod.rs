//! Backend connections that carry many clients.
//!
//! Such a connection is a trunk, and a client on it a [`Rider`]. Both live on one thread. The `trunk`
//! keeps the order of commands and replies, and its `pump` does the I/O.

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

use connection::{Stage, Trunk};
pub(super) use handle::Rider;
pub(super) use inbox::{SHARED_BYTES, Undelivered};
use rolecall_redis::locality::Locality;
use rolecall_redis::run_id::RunId;

use super::Shared;
use crate::routing::{Place, Port};

/// The loss of a trunk, or a huge reply on it, reaches no more clients than this.
const MAX_RIDERS: usize = 256;
const MAX_TRUNKS: usize = 256;

/// The trunks of one thread.
#[derive(Default)]
pub(super) struct Pool(Mutex<HashMap<Key, Vec<Handle>>>);

/// Locked only by its own thread, but tasks must be `Send`.
type Handle = Arc<Mutex<Trunk>>;

/// What a trunk's riders have in common. It holds their password.
#[derive(Clone, Hash, PartialEq, Eq)]
struct Key {
    port: Port,
    locality: Locality,
    node: RunId,
    identity: Vec<Box<[u8]>>,
}

/// A seat on a trunk, which may still be opening. `None` if there is none to be had for now.
pub(super) fn reserve(
    shared: &Arc<Shared>,
    worker: usize,
    (port, place): (Port, &Place),
    locality: Locality,
    identity: Vec<Box<[u8]>>,
) -> Option<Rider> {
    let key = Key { port, locality, node: place.node.run_id.clone(), identity };
    let mut pool = lock(&shared.pools[worker].0);
    let now = Instant::now();
    for handle in pool.get(&key).into_iter().flatten() {
        let trunk = lock(handle);
        match trunk.stage {
            Stage::Opening | Stage::Open if trunk.seats() < MAX_RIDERS => {
                drop(trunk);
                return Some(Rider::new(handle.clone()));
            }
            Stage::Barred { until } if now < until => return None,
            _ => {}
        }
    }
    if sweep(&mut pool, now) >= MAX_TRUNKS {
        return None;
    }
    let handle = Arc::new(Mutex::new(Trunk::new(shared.workers.reply_budget.clone())));
    pool.entry(key.clone()).or_default().push(handle.clone());
    shared.connections.spawn(io_task::run(handle.clone(), key, place.clone(), worker, shared.clone()));
    Some(Rider::new(handle))
}

/// Forgets those that are over, and counts the rest.
fn sweep(pool: &mut HashMap<Key, Vec<Handle>>, now: Instant) -> usize {
    pool.retain(|_, trunks| {
        trunks.retain(|trunk| match lock(trunk).stage {
            Stage::Closed => false,
            Stage::Barred { until } => now < until,
            _ => true,
        });
        !trunks.is_empty()
    });
    pool.values().map(Vec::len).sum()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
