//! Finds a backend for a new client, holding it while there is none.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::hold::Hold;
use super::{End, Shared};
use crate::routes::{Port, RunId, Target};
use crate::socket::{self, Peer};

/// Long enough for one lost SYN to be sent again.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Dialled {
    pub(super) backend: TcpStream,
    pub(super) node: RunId,
    /// What the client sent while it waited.
    pub(super) hold: Option<Box<Hold>>,
}

pub(super) async fn dial(client: &mut TcpStream, port: Port, shared: &Shared) -> Result<Dialled, End> {
    if let Some(target) = choose(port, shared)
        && let Some(backend) = connect(&target, port, shared.config.suspect_after, shared).await
    {
        return Ok(Dialled { backend, node: target.run_id, hold: None });
    }
    let mut hold = Hold::new(shared);
    tokio::select! {
        biased;
        end = poll_fn(|cx| hold.poll_wait(cx, client)) => Err(end),
        connected = connect_when_routed(port, shared) => {
            connected.map(|(backend, node)| Dialled { backend, node, hold: Some(hold) })
        }
    }
}

/// Nothing has been sent yet, so trying again is safe.
async fn connect_when_routed(port: Port, shared: &Shared) -> Result<(TcpStream, RunId), End> {
    let mut pause = FIRST_PAUSE;
    loop {
        let snapshot = shared.routing.snapshot();
        if snapshot.draining {
            return Err(End::Shutdown);
        }
        let mut attempt = pin!(async {
            let Some(target) = choose(port, shared) else { return pending().await };
            let backend = connect(&target, port, DIAL_TIMEOUT, shared).await;
            if backend.is_none() {
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            backend.map(|backend| (backend, target.run_id))
        });
        if let Some(Some(connected)) = snapshot.while_current(|cx| attempt.as_mut().poll(cx)).await {
            return Ok(connected);
        }
    }
}

fn choose(port: Port, shared: &Shared) -> Option<Target> {
    match shared.routing.snapshot().routes.choices(port) {
        [] => None,
        [only] => Some(only.clone()),
        several => Some(several[shared.next_reader.fetch_add(1, Relaxed) % several.len()].clone()),
    }
}

async fn connect(target: &Target, port: Port, limit: Duration, shared: &Shared) -> Option<TcpStream> {
    let connected = timeout(limit, socket::connect(target.address, Peer::Backend)).await;
    match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        // The routes may have changed meanwhile, and with them the process at that address.
        Ok(backend) => shared.routing.snapshot().routes.choices(port).contains(target).then_some(backend),
        Err(error) => {
            shared.counters.dial_failures.add(1);
            debug!(backend = %target.address, %error, "cannot connect for a client");
            None
        }
    }
}
