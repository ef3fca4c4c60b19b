//! A mirror lets a subscriber migrate with no work while the clients are held.
//!
//! Messages are replicated, so a subscription on the target gets the same bytes as the one on the master. Before
//! the hold we open such a *mirror*, at a moment when the client's channels are silent, and leave it unread. From
//! then on we count what the client gets from the master. At any time after the promotion it can go on with the
//! mirror, once that many bytes are skipped.
//!
//! | Step | Shows |
//! |---|---|
//! | Start counting, and wait for the target to catch up | The mirror cannot get a message that the client has had uncounted |
//! | Subscribe on the target | The mirror gets every later message |
//! | PING the master | The client has had every earlier message. If the count is still zero, the two streams start together |
//!
//! A subscriber whose channels are never silent, or which sends a command meanwhile, moves during the hold instead.

use std::future::{poll_fn, ready};
use std::hash::{DefaultHasher, Hasher};
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::future::{lazy, maybe_done};
use rolecall_redis::stream::{Stream, with_scratch};
use tokio::time::timeout;

use super::predial::{Predial, Predialled, close_old};
use crate::relay::CloseReason;
use crate::relay::client::RelayClient;
use crate::relay::dial::{DIAL_TIMEOUT, NewBackend};
use crate::relay::link::{Gate, Link};
use crate::relay::stats::GaugeGuard;
use crate::routing::{Assignment, ConnectionAction, RoutingState};
use crate::session::{MigrationCause, ProtocolState};

const ATTEMPTS: usize = 3;
const SET_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// The target keeps what is unread, and by default closes a subscriber that stays 8 MiB behind.
const MAX_UNREAD_BYTES: usize = 1 << 20;

pub struct SubscriberMirror {
    switchover: u64,
    /// This covers what the client has been sent since the two streams started together.
    pub delivered: Digest,
    /// This is `None` while the mirror is being set up.
    ready: Option<ReadyMirror>,
}

struct ReadyMirror {
    new_backend: NewBackend,
    /// The client had sent this many commands when the mirror became ready.
    commands: u64,
    file: Option<GaugeGuard>,
}

/// A digest is the length and the hash of some bytes, however they were cut.
#[derive(Default)]
pub struct Digest {
    length: usize,
    hasher: DefaultHasher,
}

impl Digest {
    pub fn add(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        self.hasher.write(bytes);
    }
}

impl SubscriberMirror {
    /// Says whether the mirror can still replace the client's connection.
    pub fn matches(&self, protocol: &ProtocolState) -> bool {
        self.ready.as_ref().is_some_and(|ready| ready.commands == protocol.commands_sent())
    }

    pub fn is_worth_keeping(&self, switchover: u64) -> bool {
        self.switchover == switchover && self.delivered.length <= MAX_UNREAD_BYTES
    }
}

/// Says whether [`set_up`] has work to do. If the pre-dialled connection is not open yet, the task is woken when it is.
#[inline]
pub fn is_due(client: &mut RelayClient<'_>, cx: &mut Context<'_>, gate: Gate) -> bool {
    let is_flowing = matches!(gate, Gate::Open | Gate::Closing);
    match (&mut client.predial, &client.mirror) {
        (Some(predial), _) => {
            predial.is_due_as_mirror(cx, || is_flowing && client.protocol.can_be_mirrored())
        }
        (None, Some(mirror)) => is_flowing && !mirror.matches(&client.protocol),
        (None, None) => false,
    }
}

/// Turns the client's pre-dialled connection into a mirror, or else dials another.
pub async fn set_up(link: &mut Link<'_, '_>, assignment: &Assignment) -> Result<(), CloseReason> {
    let (routing, port) = (&link.client.relay.routing, link.client.port);
    let predial = link.client.predial.take().and_then(|it| Some((it.switchover, it.dialled?, it.file)));
    let Some((switchover, Predialled { mut new_backend, turn: _turn, .. }, file)) = predial else {
        // The client has sent a command since its mirror was set up.
        link.client.mirror = None;
        Predial::dial(link.client, &routing.snapshot().state, assignment, false);
        return Ok(());
    };
    let (protocol, replay) = link.client.protocol.migrate(MigrationCause::Switchover);
    new_backend.protocol = protocol;
    link.set_gate(Gate::Paused { leaves: true });
    let is_too_late =
        |state: &RoutingState| (state.action(port, assignment) != ConnectionAction::Forward).then_some(());
    let is_aligned = tokio::select! {
        biased;
        () = routing.wait_for(is_too_late) => Ok(false),
        aligned = timeout(SET_UP_TIMEOUT, align(link, switchover, &mut new_backend, replay)) => aligned.unwrap_or(Ok(false)),
    };
    let client = &mut *link.client;
    match (is_aligned, &mut client.mirror) {
        (Ok(true), Some(mirror)) => {
            mirror.ready = Some(ReadyMirror { new_backend, commands: client.protocol.commands_sent(), file });
        }
        // The next read finds the backend's close again.
        (Ok(_) | Err(CloseReason::BackendClosed), _) => {
            client.mirror = None;
            drop((new_backend, file));
            Predial::dial(client, &routing.snapshot().state, assignment, false);
        }
        (Err(reason), _) => return Err(reason),
    }
    Ok(())
}

/// Says whether the two streams now start together.
async fn align(
    link: &mut Link<'_, '_>,
    switchover: u64,
    new_backend: &mut NewBackend,
    replay: Vec<u8>,
) -> Result<bool, CloseReason> {
    let (mut replay, mut replicated) = (Some(replay), link.client.relay.replicated_until.subscribe());
    for _ in 0..ATTEMPTS {
        if !relay_during(link, ready(true)).await? {
            break;
        }
        link.client.mirror =
            Some(SubscriberMirror { switchover, delivered: Digest::default(), ready: None }.into());
        let counting_since = Instant::now();
        // On a later attempt, the reply to a PING is where the mirror starts.
        let commands = replay.take().unwrap_or_else(|| new_backend.protocol.ping().into());
        let subscribe = async {
            replicated.wait_for(|until| *until >= counting_since).await.is_ok()
                && new_backend.exchange(&commands).await.is_ok()
                && !new_backend.protocol.replay_failed()
        };
        if !relay_during(link, subscribe).await? {
            break;
        }
        lazy(|cx| link.send_own(cx, ProtocolState::ping)).await?;
        if !relay_during(link, ready(true)).await? {
            break;
        }
        let is_silent = link.client.mirror.as_ref().is_some_and(|mirror| mirror.delivered.length == 0);
        // Someone may also publish on the target itself.
        if std::mem::take(&mut new_backend.early).is_empty() && new_backend.protocol.is_quiet() && is_silent {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Relays until `step` is over and the client is quiet, and says whether the step succeeded.
///
/// It gives up at once if the client sends a command. A SUBSCRIBE that waited while other connections flow could miss
/// the answer to what its application sends next. It also gives up on a client that is behind with reading, since the
/// reply to our PING would be stuck behind its messages.
async fn relay_during(
    link: &mut Link<'_, '_>,
    step: impl Future<Output = bool>,
) -> Result<bool, CloseReason> {
    let mut step = pin!(maybe_done(step));
    link.relay_until(|client, cx| {
        if client.poll_has_input(cx).is_ready() || !client.replies.is_flushed() {
            return Poll::Ready(false);
        }
        std::task::ready!(step.as_mut().poll(cx));
        match client.protocol.is_quiet() {
            true => Poll::Ready(step.as_mut().take_output() == Some(true)),
            false => Poll::Pending,
        }
    })
    .await
}

/// Goes on with the mirror after the promotion. Until then the old master sends the messages, by replication.
pub async fn take_over<'c, 'a>(
    mut link: Link<'c, 'a>,
) -> Result<(&'c mut RelayClient<'a>, NewBackend), CloseReason> {
    let relay = link.client.relay;
    let snapshot = relay.routing.snapshot();
    let quiet = link
        .relay_until(|client, _| if client.protocol.is_quiet() { Poll::Ready(()) } else { Poll::Pending });
    timeout(relay.hold_timeout(), quiet).await.map_err(|_| CloseReason::Deposed)??;
    let ((client, old_backend), _moving) = (link.into_parts(), relay.impact.moving.enter());
    let SubscriberMirror { switchover, delivered, ready } =
        *client.mirror.take().ok_or(CloseReason::Deposed)?;
    let ReadyMirror { mut new_backend, file, .. } = ready.ok_or(CloseReason::Deposed)?;
    close_old(old_backend, file, relay);
    let skipped = timeout(DIAL_TIMEOUT, skip(&mut new_backend.backend, delivered.length)).await;
    if skipped != Ok(Some(delivered.hasher.finish())) || !snapshot.state.has_moved_for(switchover) {
        return Err(CloseReason::Deposed);
    }
    new_backend.assignment.since = snapshot.state.generation();
    Ok((client, new_backend))
}

/// Reads and discards that many bytes, and gives their hash. It gives `None` if the connection ends first.
async fn skip(backend: &mut Stream, length: usize) -> Option<u64> {
    let mut skipped = Digest::default();
    poll_fn(|cx| {
        with_scratch(|scratch| {
            while skipped.length < length {
                let room = scratch.len().min(length - skipped.length);
                let Ok(count @ 1..) = std::task::ready!(backend.poll_chunk(cx, &mut scratch[..room])) else {
                    return Poll::Ready(None);
                };
                skipped.add(&scratch[..count]);
            }
            Poll::Ready(Some(skipped.hasher.finish()))
        })
    })
    .await
}
