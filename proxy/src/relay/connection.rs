//! One client, from accept to close.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rolecall_redis::stream::Stream;
use tokio::io;
use tokio::net::TcpStream;
use tracing::debug;

use super::client::Caller;
use super::link::{Gate, Link};
use super::migrate::dry_run::Rehearsal;
use super::migrate::predial::Spare;
use super::migrate::{Parting, mirror, relocate, withdraw};
use super::workers::Seat;
use super::{End, Shared, dial, drain};
use crate::routing::{Course, Order, Place, Port};
use crate::session::ProtocolState;

/// How long a client that we close may go on sending before it gets a reset.
const LINGER: Duration = Duration::from_secs(1);

/// What ends a spell of plain relaying, besides a change of course.
enum Event {
    Parts(Parting),
    MirrorIsDue,
    Blocked,
}

pub(super) async fn run(client: TcpStream, port: Port, seat: Seat, shared: Arc<Shared>) {
    let (open, mut client) = (shared.counters.open.enter(), Stream::from(client));
    let (end, last_words) = {
        let mut caller = Caller::new(&mut client, port, seat.worker, &shared);
        let Err(end) = serve(&mut caller).await;
        let is_owed_them = match end {
            End::NotTls | End::LoginTimeout => caller.has_had_every_reply(),
            End::LoginOverflow => caller.replies.is_flushed(),
            _ => caller.is_holding_next_command() && !caller.retries_only_after_close(),
        };
        (end, if is_owed_them { end.last_words() } else { b"" })
    };
    shared.counters.count_end(end);
    debug!(client = client.tcp.peer_addr().ok().map(tracing::field::display), reason = end.name(), "closed");
    if end != End::ClientClosed {
        Box::pin(close_gently(client, last_words)).await;
    }
    drop((open, seat));
}

async fn serve(caller: &mut Caller<'_>) -> Result<std::convert::Infallible, End> {
    let (port, shared) = (caller.port, caller.shared);
    // Boxed, like the move and the close, so that an open connection does not carry their timers.
    Box::pin(receive(caller)).await?;
    let (mut backend, mut place) = Box::pin(dial::for_new_client(caller)).await?;
    loop {
        let (mut link, mut last_blocked) = (Link::new(caller, backend), 0);
        let parting = loop {
            let snapshot = shared.routing.snapshot();
            let order = snapshot.course.order(port, &place);
            if snapshot.course.is_counting {
                link.describe(&place).into_iter().for_each(|it| shared.census.sign(it));
            }
            if order != Order::HandOver {
                let is_sharing = link.is_riding();
                Rehearsal::enrol(link.caller, &snapshot.course, Some(&place), is_sharing);
                Spare::keep(link.caller, &snapshot.course, &place);
            }
            let gate = match order {
                Order::Leave => break Parting::Deposed,
                Order::HandOver => break Parting::HandedOver,
                Order::Pause { leaves } => Gate::Paused { leaves },
                Order::Stop => Gate::Shut,
                Order::Busy => Gate::Busy,
                _ if drain::is_closing(&snapshot.course, &link) => Gate::Closing,
                Order::Retire if link.may_ever_retire() => Gate::Paused { leaves: false },
                Order::Hold => Gate::Holding,
                Order::Flow | Order::Retire => Gate::Open,
            };
            link.set_gate(gate);
            let poll = |link: &mut Link<'_, '_>, cx: &mut Context<'_>| match snapshot.course.winding_down {
                true => drain::poll(link, cx, &snapshot.course, &place, gate),
                false => link.poll_and_share(cx, &place),
            };
            let withdraws = gate == Gate::Open && withdraw::is_wanted(&snapshot.course, &place);
            let is_first_attempt = last_blocked == 0;
            let until_event = |cx: &mut Context<'_>| {
                Poll::Ready(Ok(match poll(&mut link, cx) {
                    Poll::Ready(End::BackendClosed) => Event::Parts(Parting::Closed),
                    Poll::Ready(end) => return Poll::Ready(Err(end)),
                    _ if should_retire(&link, &snapshot.course, order, &place) => {
                        Event::Parts(Parting::Retired)
                    }
                    _ if link.must_alight() => Event::Parts(Parting::Alighted),
                    _ if mirror::is_due(link.caller, cx, gate) => Event::MirrorIsDue,
                    _ if withdraws && has_blocked_anew(&link.caller.protocol, &mut last_blocked) => {
                        Event::Blocked
                    }
                    Poll::Pending => return Poll::Pending,
                }))
            };
            match snapshot.while_current(until_event).await.transpose()? {
                Some(Event::Parts(parting)) => break parting,
                Some(Event::MirrorIsDue) => Box::pin(mirror::set_up(&mut link, &place)).await?,
                Some(Event::Blocked) if Box::pin(withdraw::run(&mut link, is_first_attempt)).await? => {
                    break Parting::Closed;
                }
                Some(Event::Blocked) => {}
                None => last_blocked = 0,
            }
        };
        link.caller.remember_library();
        let moved = Box::pin(relocate(link, parting, &place)).await;
        (backend, place) = moved.inspect_err(|end| count_if_closed_by_switchover(caller, &place, *end))?;
    }
}

/// Says so once for each blocking command that could be withdrawn. `last` is the number of the last such command.
fn has_blocked_anew(protocol: &ProtocolState, last: &mut u64) -> bool {
    let command = protocol.commands_sent();
    protocol.can_block_elsewhere() && std::mem::replace(last, command) != command
}

fn count_if_closed_by_switchover(caller: &Caller<'_>, place: &Place, end: End) {
    let course = &caller.shared.routing.snapshot().course;
    let was_leaving = course.switch_from(&place.node).is_some()
        && matches!(course.order(caller.port, place), Order::HandOver | Order::Pause { .. });
    let is_unrelated = matches!(end, End::ClientClosed | End::GaveUp | End::Shutdown | End::LoginTimeout);
    if was_leaving && !is_unrelated && !caller.protocol.has_quit() {
        caller.shared.impact.count_close();
    }
}

/// A replica that has only fallen behind keeps its readers for a while, unless it rejects their commands.
#[inline]
fn should_retire(link: &Link<'_, '_>, course: &Course, order: Order, place: &Place) -> bool {
    let port = link.caller.port;
    let is_turned_away =
        || link.holds_rejected_commands() && port == Port::Read && !course.welcomes(port, place);
    (order == Order::Retire || (order == Order::Flow && is_turned_away())) && link.may_retire_now()
}

async fn receive(caller: &mut Caller<'_>) -> Result<(), End> {
    let reception = caller.shared.reception.load_full();
    caller.stranger = reception.stranger();
    caller.locality = reception.locality(caller.socket)?;
    reception.shake_hands(caller.socket).await
}

/// Closing over unread bytes sends a reset, which would destroy replies still on their way.
pub async fn close_gently(mut client: Stream, last_words: &[u8]) {
    let close = async {
        client.write_all(last_words).await?;
        poll_fn(|cx| {
            client.finish(cx);
            Poll::Ready(())
        })
        .await;
        client.tcp.readable().await?;
        io::copy(&mut client.tcp, &mut io::sink()).await
    };
    // Whatever happens, the connection is over.
    let _ = tokio::time::timeout(LINGER, close).await;
}
