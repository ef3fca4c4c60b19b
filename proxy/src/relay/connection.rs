//! One client, from accept to close.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{self, AsyncWriteExt};
use tokio::net::TcpStream;
use tracing::debug;

use super::caller::Caller;
use super::link::{Gate, Link};
use super::relocate::{Parting, relocate};
use super::workers::Seat;
use super::{End, Shared, dial};
use crate::course::Order;
use crate::routes::Port;

/// How long a client that we close may go on sending before it gets a reset.
const LINGER: Duration = Duration::from_secs(1);

pub(super) async fn run(mut client: TcpStream, port: Port, seat: Seat, shared: Arc<Shared>) {
    let open = shared.counters.open.enter();
    let (end, last_words) = {
        let mut caller = Caller::new(&mut client, port, seat.worker, &shared);
        let Err(end) = serve(&mut caller).await;
        (end, if caller.is_holding_next_command() { refusal(end) } else { b"" })
    };
    shared.counters.count_end(end);
    debug!(client = client.peer_addr().ok().map(tracing::field::display), reason = end.name(), "closed");
    if end != End::ClientClosed {
        Box::pin(close_gently(client, last_words)).await;
    }
    drop((open, seat));
}

async fn serve(caller: &mut Caller<'_>) -> Result<std::convert::Infallible, End> {
    let (port, shared) = (caller.port, caller.shared);
    // Boxed, like the move and the close, so that an open connection does not carry their timers.
    let (mut backend, mut place) = Box::pin(dial::for_new_client(caller)).await?;
    loop {
        let mut link = Link::new(caller, backend);
        let parting = loop {
            let snapshot = shared.routing.snapshot();
            let order = snapshot.course.order(port, &place);
            link.set_gate(match order {
                Order::Leave => break Parting::Deposed,
                Order::HandOver => break Parting::HandedOver,
                Order::Pause { leaves } => Gate::Paused { leaves },
                _ if snapshot.course.draining => Gate::Closing,
                Order::Retire if link.may_ever_retire() => Gate::Paused { leaves: false },
                Order::Hold => Gate::Holding,
                Order::Flow | Order::Retire => Gate::Open,
            });
            let until_parting = |cx: &mut Context<'_>| match link.poll_and_share(cx, &place) {
                Poll::Ready(End::BackendClosed) => Poll::Ready(Ok(Parting::Closed)),
                Poll::Pending if order == Order::Retire && link.may_retire_now() => {
                    Poll::Ready(Ok(Parting::Retired))
                }
                Poll::Pending if link.must_alight() => Poll::Ready(Ok(Parting::Alighted)),
                other => other.map(Err),
            };
            if let Some(parting) = snapshot.while_current(until_parting).await {
                break parting?;
            }
        };
        (backend, place) = Box::pin(relocate(link, parting, &place)).await?;
    }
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
        End::MoveRefused => {
            b"-MASTERDOWN the new master refused this connection's login or settings; the command was not sent\r\n"
        }
        End::LoginRefused => {
            b"-MASTERDOWN Redis now refuses this connection's login or settings; the command was not sent\r\n"
        }
        End::ClientClosed | End::MaxClients | End::CannotVouch | End::TooSlow => b"",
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
