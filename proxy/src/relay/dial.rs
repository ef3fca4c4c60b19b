//! Dialling opens a backend connection for a client and replays the client's state on it. While there is no server to
//! dial, the client is held.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use std::time::Duration;

use futures::FutureExt;
use futures::future::{OptionFuture, lazy};
use parking_lot::Mutex;
use rolecall_redis::locality;
use rolecall_redis::locality::Locality;
use rolecall_redis::stream::Stream;
use tokio::time::{sleep, timeout};

use super::client::RelayClient;
use super::hold::Hold;
use super::migrate::predial::{Predial, Predialled};
use super::multiplex::barrier;
use super::{CloseReason, RelayContext};
use crate::routing::{Assignment, ProxyPort, RoutingState, ServerRef};
use crate::session::{MigrationCause, ProtocolState, ends_a_stall};

/// This is long enough for one lost SYN to be sent again.
pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
const MAX_EARLY_BYTES: usize = 16 << 20;
/// A TLS handshake can cost Redis 10 ms. With more at once its probe goes unanswered, and everyone is held.
pub(super) const MAX_HANDSHAKES: usize = 4;
/// Redis's listen queue takes 511 by default, and a dial that overflows it waits a second. Proxies share that queue.
pub(super) const MAX_DIALS: usize = 32;
/// This dial queue is for the clients that must arrive first. The other queues are indexed by [`ProxyPort`].
pub(super) const PRIORITY_QUEUE: usize = 2;

/// This says where a migrating client comes from, and why.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub assignment: &'a Assignment,
    pub cause: MigrationCause,
    pub mode: DialMode,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DialMode {
    Usual,
    /// The client may go to the new master while a switchover still holds the others.
    First,
    /// The client leaves a shared connection, and keeps its server if it may.
    Stay,
}

/// The client has kept its server, so its earlier protocol state goes on.
pub(super) struct Stay {
    pub covers_writes: bool,
}

pub(super) struct NewBackend {
    pub backend: Stream,
    pub assignment: Assignment,
    pub protocol: ProtocolState,
    /// The backend has sent these bytes for the client, besides its replies to the proxy's own commands.
    pub early: Vec<u8>,
    pub stay: Option<Stay>,
}

struct Dialler<'a> {
    port: ProxyPort,
    locality: Locality,
    origin: Option<Origin<'a>>,
    earlier: &'a ProtocolState,
    /// This is false if the replication barrier would delay the very command that lets Redis take writes again.
    may_send_barrier: bool,
    predial: Mutex<Option<Box<Predial>>>,
    relay: &'a RelayContext,
}

pub(super) async fn for_new_client(client: &mut RelayClient<'_>) -> Result<NewBackend, CloseReason> {
    dial(client, None).await
}

/// The future is boxed, since thousands of clients may wait in a migration before they dial, and a dial takes several
/// KiB.
pub(super) async fn for_moving_client(
    client: &mut RelayClient<'_>,
    origin: Origin<'_>,
) -> Result<NewBackend, CloseReason> {
    Box::pin(dial(client, Some(origin))).await
}

async fn dial(client: &mut RelayClient<'_>, origin: Option<Origin<'_>>) -> Result<NewBackend, CloseReason> {
    let relay = client.relay;
    // The protocol state is taken out, so that the client can be held while the dialler reads that state.
    let earlier = std::mem::take(&mut client.protocol);
    let failovers = relay.routing.snapshot().state.generation().failovers;
    let may_send_barrier = !ends_a_stall(client.unsent());
    let predial = client.predial.take().into();
    let RelayClient { port, locality, .. } = *client;
    let dialler = Dialler { port, locality, origin, earlier: &earlier, may_send_barrier, predial, relay };
    let new_backend = dialler.dial(client).await;
    client.protocol = earlier;
    // The client goes unread at the start of a dial, so its hold may have begun only after the failover.
    let new_backend = match new_backend {
        Ok(new_backend) if new_backend.assignment.since.failovers != failovers => {
            lazy(|cx| client.refuse_if_it_has_closed(cx)).await.map(|()| new_backend)
        }
        other => other,
    };
    if new_backend.is_err() && origin.is_none_or(|origin| origin.mode != DialMode::First) {
        // The client is owed an error reply, even if none of its bytes has been read yet.
        client.hold.get_or_insert_with(|| Hold::new(relay, &[]));
    }
    new_backend
}

impl Origin<'_> {
    /// A client may sleep through a failover before it next needs a backend.
    pub(super) fn cause_at(&self, assignment: &Assignment) -> MigrationCause {
        let has_failed_over = self.assignment.since.failovers != assignment.since.failovers;
        if has_failed_over { MigrationCause::Failover } else { self.cause }
    }
}

impl NewBackend {
    pub(super) fn new(backend: Stream, assignment: Assignment, protocol: ProtocolState) -> Self {
        Self { backend, assignment, protocol, early: Vec::new(), stay: None }
    }

    /// Sends commands that the protocol state has accounted for, and reads until the proxy's own are answered.
    pub(super) async fn exchange(&mut self, commands: &[u8]) -> io::Result<()> {
        self.backend.write_all(commands).await?;
        let mut chunk = Vec::new();
        while self.protocol.awaits_own_replies() && !self.protocol.replay_failed() {
            chunk.clear();
            if self.backend.read_more(&mut chunk).await? == 0 || self.early.len() > MAX_EARLY_BYTES {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.early.extend_from_slice(&self.protocol.filter(&chunk));
        }
        Ok(())
    }
}

impl Dialler<'_> {
    async fn dial(&self, client: &mut RelayClient<'_>) -> Result<NewBackend, CloseReason> {
        let routing = &self.relay.routing;
        let (first, suspect_after) =
            (self.choose(&routing.snapshot().state), self.relay.config.suspect_after);
        // A dial that waits its turn in a crowd must not start over when its client begins to count as held.
        let hold_after = first.as_ref().filter(|_| self.is_moving()).map(|_| sleep(suspect_after));
        if let Some(assignment) = first.filter(|_| !self.is_moving())
            && let Some(new_backend) = self.connect(assignment, suspect_after, false).await?
        {
            return Ok(new_backend);
        }
        let held = poll_fn(|cx| client.poll_held(cx));
        tokio::select! {
            biased;
            reason = OptionFuture::from(hold_after).then(|_| held) => Err(reason),
            new_backend = self.connect_when_routed() => new_backend,
        }
    }

    /// None of the client's commands has been sent yet, so trying again is safe.
    async fn connect_when_routed(&self) -> Result<NewBackend, CloseReason> {
        let mut pause = FIRST_BACKOFF;
        loop {
            let snapshot = self.relay.routing.snapshot();
            if snapshot.state.draining
                && !snapshot.state.is_paused()
                && !self.earlier.is_watching()
                && self.own_server(&snapshot.state).is_none()
            {
                return Err(CloseReason::Shutdown);
            }
            let assignment = self.choose(&snapshot.state);
            let is_still_good = |state: &RoutingState| match &assignment {
                Some(assignment) => self
                    .is_allowed_at(state, assignment)
                    .unwrap_or(!state.draining || self.earlier.is_watching()),
                None => *state == snapshot.state,
            };
            let attempt = async {
                let Some(assignment) = assignment.clone() else { return pending().await };
                let new_backend = self.connect(assignment.clone(), DIAL_TIMEOUT, true).await?;
                if new_backend.is_none() {
                    sleep(pause).await;
                    pause = MAX_BACKOFF.min(pause * 2);
                    return Ok(None);
                }
                let is_allowed =
                    self.relay.routing.wait_for(|state| self.is_allowed_at(state, &assignment)).await;
                Ok(new_backend.filter(|_| is_allowed))
            };
            let outdated = self.relay.routing.wait_for(|state| (!is_still_good(state)).then_some(()));
            tokio::select! {
                new_backend = pin!(attempt) => if let Some(new_backend) = new_backend? {
                    return Ok(new_backend);
                },
                () = outdated => {}
            }
        }
    }

    fn destinations<'a>(&'a self, state: &'a RoutingState) -> Vec<&'a ServerRef> {
        let origin = self.origin.filter(|origin| origin.mode == DialMode::First);
        let early = origin.and_then(|origin| state.early_destination(&origin.assignment.server));
        early.or(self.own_server(state)).map_or_else(|| state.destinations(self.port), |target| vec![target])
    }

    /// Gives the server that the client is on, if it wants to stay there and may.
    fn own_server(&self, state: &RoutingState) -> Option<&ServerRef> {
        let origin = self
            .origin
            .filter(|it| it.mode == DialMode::Stay && state.accepts_connections(self.port, it.assignment))?;
        // A master that was deposed while the client slept may have lost its writes.
        let has_lasted =
            self.port == ProxyPort::Read || state.generation().failovers == origin.assignment.since.failovers;
        has_lasted.then_some(&origin.assignment.server)
    }

    fn choose(&self, state: &RoutingState) -> Option<Assignment> {
        let server = match self.destinations(state)[..] {
            [] => return None,
            [only] => only,
            ref several => several[self.relay.next_reader.fetch_add(1, Relaxed) % several.len()],
        };
        Some(Assignment { server: server.clone(), since: state.generation() })
    }

    /// Says whether the client may go there, or gives `None` while that master is suspect. A busy master turns suspect
    /// more often than it can finish a handshake, so the dial goes on meanwhile, but sends no login.
    fn is_allowed_at(&self, state: &RoutingState, assignment: &Assignment) -> Option<bool> {
        let is_allowed =
            state.generation() == assignment.since && self.destinations(state).contains(&&assignment.server);
        let may_wait =
            !is_allowed && self.destinations(state).is_empty() && state.is_in_doubt(self.port, assignment);
        (!may_wait).then_some(is_allowed)
    }

    fn is_moving(&self) -> bool {
        self.origin.is_some_and(|origin| origin.mode != DialMode::Stay)
    }

    /// `is_burst` is set for clients that migrate or were held. Many of them dial at once, so they take turns.
    async fn connect(
        &self,
        assignment: Assignment,
        limit: Duration,
        is_burst: bool,
    ) -> Result<Option<NewBackend>, CloseReason> {
        let (address, transport) = (assignment.server.address, &self.relay.routing.transport);
        let predial = self.predial.lock().take();
        let predial = lazy(|cx| predial?.take(&assignment.server, self.earlier, cx)).await;
        let is_first = self.origin.is_some_and(|origin| origin.mode == DialMode::First);
        let takes_turn = predial.is_none() && (is_burst || self.relay.has_backend_tls());
        let turn = takes_turn
            .then(|| self.relay.dial_turn(if is_first { PRIORITY_QUEUE } else { self.port as usize }));
        let Ok(turn) = timeout(limit, OptionFuture::from(turn)).await else { return Ok(None) };
        let set_up = async {
            let (backend, replayed) = match predial {
                Some(Predialled { new_backend, replayed, .. }) => {
                    (new_backend.backend, (!replayed.is_empty()).then_some(new_backend.protocol))
                }
                None if is_burst => (transport.dial_until_accepted(address, self.locality).await?, None),
                None => (transport.dial(address, self.locality).await?, None),
            };
            drop(turn);
            // The routes may have changed meanwhile, and with them the process at that address.
            let check = |state: &RoutingState| {
                self.is_allowed_at(state, &assignment)
                    .map(|is_allowed| (is_allowed, self.own_server(state).is_some()))
            };
            let (true, stays) = self.relay.routing.wait_for(check).await else { return Ok(None) };
            let (protocol, replay) = match (self.origin.map(|origin| origin.cause_at(&assignment)), replayed)
            {
                (Some(cause), Some(mut replayed)) => {
                    self.earlier.carry_over(&mut replayed, cause);
                    (replayed, Vec::new())
                }
                (cause, _) => cause.map(|cause| self.earlier.migrate(cause)).unwrap_or_default(),
            };
            let mut new_backend = NewBackend::new(backend, assignment, protocol);
            new_backend.exchange(&replay).await?;
            if new_backend.protocol.replay_may_work_later() {
                return Err(io::Error::other("Redis is busy"));
            }
            if stays && !new_backend.protocol.replay_failed() {
                let covers_writes = !self.earlier.may_have_written()
                    || (self.may_send_barrier && barrier::catch_up(&mut new_backend.backend).await?);
                new_backend.stay = Some(Stay { covers_writes });
            }
            io::Result::Ok(Some(new_backend))
        };
        match timeout(limit, set_up).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(Some(new_backend)) if new_backend.protocol.replay_failed() => Err(CloseReason::MoveRefused),
            Err(error) if error.get_ref().is_some_and(|it| it.is::<barrier::NotLoggedIn>()) => {
                Err(CloseReason::MoveRefused)
            }
            Err(error) if locality::is_denial(&error) => Err(CloseReason::Denied),
            Ok(new_backend) => Ok(new_backend),
            Err(error) => {
                self.relay.note_dial_failure(address, &error);
                Ok(None)
            }
        }
    }
}
