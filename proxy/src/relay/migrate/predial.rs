//! Connections to a switchover's target are dialled before anyone is held.
//!
//! A dial costs several times as much as the rest of a migration, and a hundred times as much with TLS.

use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::relay::RelayContext;
use crate::relay::client::RelayClient;
use crate::relay::dial::{DIAL_TIMEOUT, NewBackend, PRIORITY_QUEUE};
use crate::relay::link::BackendConnection;
use crate::relay::stats::GaugeGuard;
use crate::routing::{Assignment, RoutingState, ServerRef};
use crate::session::{MigrationCause, ProtocolState};

/// A client that has not used its pre-dialled connection by then is idle, and dials when it next sends something.
const KEEP_UNUSED: Duration = Duration::from_secs(3);
/// Thousands of closes at once would stall Redis and the clients that have just been released. So they are spread
/// over this much for each client, up to a limit.
const TIME_PER_CLOSE: Duration = Duration::from_micros(500);
const MAX_CLOSING_TIME: Duration = Duration::from_secs(2);

pub struct Predial {
    pub switchover: u64,
    dialling: Option<AbortOnDropHandle<Option<Predialled>>>,
    pub dialled: Option<Predialled>,
    /// This accounts for the client's third file, until its old connection is closed.
    pub file: Option<GaugeGuard>,
    is_for_mirror: bool,
}

pub struct Predialled {
    pub new_backend: NewBackend,
    /// The target has accepted these commands on the connection. There are none if the client receives pushes.
    pub replayed: Vec<u8>,
    /// A connection that is to become a [mirror](super::mirror) keeps its turn, and the switchover waits for it.
    pub turn: Option<(GaugeGuard, Option<OwnedSemaphorePermit>)>,
}

impl Predial {
    /// Gives the client a pre-dialled connection while it may need one, and takes it away afterwards.
    pub fn keep(client: &mut RelayClient<'_>, state: &RoutingState, assignment: &Assignment) {
        let switchover = state.switchover_from(&assignment.server).map(|switchover| switchover.id);
        client.predial.take_if(|predial| Some(predial.switchover) != switchover);
        client.mirror.take_if(|mirror| !switchover.is_some_and(|id| mirror.is_worth_keeping(id)));
        if switchover.is_some() && client.predial.is_none() && client.mirror.is_none() {
            Self::dial(client, state, assignment, client.protocol.can_be_mirrored());
        }
    }

    pub fn dial(
        client: &mut RelayClient<'_>,
        state: &RoutingState,
        assignment: &Assignment,
        is_for_mirror: bool,
    ) {
        let (relay, locality) = (client.relay, client.locality);
        let Some(switchover) =
            state.switchover_from(&assignment.server).filter(|it| it.has_room && !state.is_paused())
        else {
            return;
        };
        // Where handshakes or files are scarce, they go to the clients that cannot wait for their next command.
        let is_cheap = !relay.has_backend_tls() && relay.workers.has_extra_file_for_everyone();
        let Some(file) = relay.workers.extra_file().filter(|_| is_cheap || client.needs_backend()) else {
            return;
        };
        let (protocol, replayed) = match client.protocol.receives_pushes() {
            true => Default::default(),
            false => client.protocol.migrate(MigrationCause::Switchover),
        };
        let assignment = Assignment { server: switchover.to.clone(), since: assignment.since };
        let (relay, counted) = (relay.clone(), relay.counters.preparing.enter());
        let dialling = AbortOnDropHandle::new(tokio::spawn(async move {
            let (turn, transport) =
                ((counted, relay.dial_turn(PRIORITY_QUEUE).await), &relay.routing.transport);
            // The future is boxed, since thousands of these tasks wait for their turn.
            let dial = Box::pin(async {
                let backend = match replayed.is_empty() {
                    true => transport.dial_until_accepted(assignment.server.address, locality).await,
                    false => transport.dial(assignment.server.address, locality).await,
                };
                let mut new_backend = NewBackend::new(backend.ok()?, assignment, protocol);
                new_backend.exchange(&replayed).await.ok()?;
                (!new_backend.protocol.replay_failed()).then_some(new_backend)
            });
            let new_backend = timeout(DIAL_TIMEOUT, dial).await.ok()??;
            Some(Predialled { new_backend, replayed, turn: is_for_mirror.then_some(turn) })
        }));
        let (switchover, dialling, file) = (switchover.id, Some(dialling), Some(file));
        client.predial = Some(Box::new(Self { switchover, dialling, dialled: None, file, is_for_mirror }));
    }

    /// Says whether the connection has just opened, and is to become a mirror. If it is not open yet, the task is woken
    /// when it is. Unless a mirror `may_begin` at that moment, it gives up its turn and stays a plain connection.
    pub fn is_due_as_mirror(&mut self, cx: &mut Context<'_>, may_begin: impl FnOnce() -> bool) -> bool {
        if !self.is_for_mirror {
            return false;
        }
        self.collect(cx);
        let Some(dialled) = &mut self.dialled else { return false };
        if !may_begin() {
            (self.is_for_mirror, dialled.turn) = (false, None);
        }
        self.is_for_mirror
    }

    /// Gives the connection if it is open, leads to that server and has no settings that the client has since changed.
    pub fn take(
        mut self,
        server: &ServerRef,
        client: &ProtocolState,
        cx: &mut Context<'_>,
    ) -> Option<Predialled> {
        self.collect(cx);
        let mut dialled = self.dialled.filter(|it| it.new_backend.assignment.server == *server)?;
        dialled.turn = None;
        let is_current = dialled.replayed.is_empty() || dialled.replayed == client.replay();
        (is_current && dialled.new_backend.backend.poll_peek(cx).is_pending()).then_some(dialled)
    }

    fn collect(&mut self, cx: &mut Context<'_>) {
        if let Some(Poll::Ready(dialled)) = self.dialling.as_mut().map(|task| task.poll_unpin(cx)) {
            (self.dialling, self.dialled) = (None, dialled.ok().flatten());
        }
    }
}

/// Takes over the guard of the client's third file, if it has one.
pub fn take_file(client: &mut RelayClient<'_>) -> Option<GaugeGuard> {
    client.predial.as_mut()?.file.take()
}

/// Gives a timer that ends when a pre-dialled connection that is still unused should close.
pub fn expiry(relay: &RelayContext) -> Sleep {
    sleep(KEEP_UNUSED + turn_to_close(relay))
}

/// Closes a connection to the old master: in its turn if a `file` accounts for it, or else now.
pub fn close_old(backend: BackendConnection, file: Option<GaugeGuard>, relay: &RelayContext) {
    // Nothing is in flight, and a reset costs both ends less.
    backend.reset_on_close();
    if let Some(file) = file {
        let (turn, closing) = (turn_to_close(relay), relay.impact.closing.enter());
        tokio::spawn(async move {
            sleep(turn).await;
            drop((backend, file, closing));
        });
    }
}

fn turn_to_close(relay: &RelayContext) -> Duration {
    let spread = MAX_CLOSING_TIME.min(TIME_PER_CLOSE * relay.counters.open.get() as u32);
    spread.mul_f32(0.25 + 0.75 * fastrand::f32())
}
