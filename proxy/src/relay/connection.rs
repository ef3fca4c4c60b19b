//! One client, from accept to close.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{self, AsyncWriteExt};
use tokio::net::TcpStream;
use tracing::debug;

use super::link::{Gate, Link};
use super::workers::Seat;
use super::{End, Shared, dial};
use crate::routes::{Order, Port};
use crate::socket;

/// How long a client that we close may go on sending before it gets a reset.
const LINGER: Duration = Duration::from_secs(1);

pub(super) async fn run(mut client: TcpStream, port: Port, seat: Seat, shared: Arc<Shared>) {
    let open = shared.counters.open.enter();
    let (end, last_words) = serve(&mut client, port, seat.worker, &shared).await;
    shared.counters.count_end(end);
    debug!(client = client.peer_addr().ok().map(tracing::field::display), reason = end.name(), "closed");
    if end != End::ClientClosed {
        Box::pin(close_gently(client, last_words)).await;
    }
    drop((open, seat));
}

async fn serve(client: &mut TcpStream, port: Port, worker: usize, shared: &Shared) -> (End, &'static [u8]) {
    // Boxed, like the close, so that an open connection does not carry their timers.
    let dialled = match Box::pin(dial::dial(client, port, shared)).await {
        Ok(dialled) => dialled,
        Err(end) => return (end, refusal(end)),
    };
    let mut link = Link::new(client, dialled.backend, dialled.hold, shared, worker);
    let end = loop {
        let snapshot = shared.routing.snapshot();
        link.set_gate(match snapshot.routes.order(port, &dialled.node) {
            Order::Leave => break End::Deposed,
            _ if snapshot.draining => Gate::Closing,
            Order::Hold => Gate::Holding,
            Order::Flow => Gate::Open,
        });
        if let Some(end) = snapshot.while_current(|cx| link.poll(cx)).await {
            break end;
        }
    };
    let last_words = if link.is_holding_next_command() { refusal(end) } else { b"" };
    let backend = link.into_backend();
    if end == End::Deposed {
        socket::abort(backend);
    }
    (end, last_words)
}

/// The reply to a command that was held and never sent.
fn refusal(end: End) -> &'static [u8] {
    match end {
        End::HoldTimeout => b"-MASTERDOWN no master within the hold timeout; the command was not sent\r\n",
        End::HoldOverflow => {
            b"-MASTERDOWN no master, and too much data to hold; the command was not sent\r\n"
        }
        End::GaveUp => b"-MASTERDOWN no master, and the client stopped sending; the command was not sent\r\n",
        End::Shutdown => b"-MASTERDOWN this proxy is shutting down; the command was not sent\r\n",
        End::Deposed | End::BackendClosed => b"-MASTERDOWN the master is gone; the command was not sent\r\n",
        End::ClientClosed | End::MaxClients => b"",
    }
}

/// Closing over unread bytes sends a reset, which would destroy replies still on their way.
async fn close_gently(mut client: TcpStream, last_words: &[u8]) {
    let close = async {
        client.write_all(last_words).await?;
        client.shutdown().await?;
        client.readable().await?;
        io::copy(&mut client, &mut io::sink()).await
    };
    // Whatever happens, the connection is over.
    let _ = tokio::time::timeout(LINGER, close).await;
}
