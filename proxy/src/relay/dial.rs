//! Finds a backend for a client and gives it the client's state, holding the client while there is none.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use rolecall_redis::locality;
use rolecall_redis::locality::Locality;
use rolecall_redis::stream::Stream;
use tokio::time::{sleep, timeout};

use super::client::Caller;
use super::hold::Hold;
use super::migrate::predial::{Dialled, Spare};
use super::multiplex::barrier;
use super::{End, Shared};
use crate::routing::{Course, Place, Port, Target};
use crate::session::{MigrationCause, ProtocolState, ends_a_stall};

/// Long enough for one lost SYN to be sent again.
pub(super) const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const MAX_EARLY_BYTES: usize = 16 << 20;
/// Each can cost Redis 10 ms. With more at once its probe goes unanswered, and everyone is held.
pub(super) const MAX_HANDSHAKES: usize = 4;
/// Redis's listen queue takes 511 by default, and a dial that overflows it waits a second. Proxies share that queue.
pub(super) const MAX_DIALS: usize = 32;
/// The queue for dials of those that must arrive first. The others are by [`Port`].
pub(super) const AHEAD: usize = 2;

/// Of a client that has had a backend.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub place: &'a Place,
    pub cause: MigrationCause,
    pub way: Way,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Usual,
    /// It may go to the new master while a switchover still holds the others.
    First,
    /// It leaves a shared connection, and keeps its node if it may.
    Stay,
}

/// It has kept its node, so its earlier conversation goes on.
pub(super) struct Stay {
    pub covers_writes: bool,
}

pub(super) struct Arrival {
    pub backend: Stream,
    pub place: Place,
    pub protocol: ProtocolState,
    /// For the client: what the backend has said besides its answers to us.
    pub early: Vec<u8>,
    pub stay: Option<Stay>,
}

struct Dialler<'a> {
    port: Port,
    locality: Locality,
    origin: Option<Origin<'a>>,
    earlier: &'a ProtocolState,
    /// False where that would keep back the very command that lets Redis take writes again.
    may_vouch: bool,
    spare: Mutex<Option<Box<Spare>>>,
    shared: &'a Shared,
}

pub(super) async fn for_new_client(caller: &mut Caller<'_>) -> Result<(Stream, Place), End> {
    dial(caller, None).await.map(|arrival| (arrival.backend, arrival.place))
}

/// It is boxed, since thousands of clients may wait in a move before they dial, and a dial takes several KiB.
pub(super) async fn for_moving_client(caller: &mut Caller<'_>, origin: Origin<'_>) -> Result<Arrival, End> {
    Box::pin(dial(caller, Some(origin))).await
}

async fn dial(caller: &mut Caller<'_>, origin: Option<Origin<'_>>) -> Result<Arrival, End> {
    let shared = caller.shared;
    // Taken out, so that the caller can be held while it is read.
    let earlier = std::mem::take(&mut caller.protocol);
    let failovers = shared.routing.snapshot().course.era().failovers;
    let may_vouch = !ends_a_stall(caller.unsent());
    let spare = caller.spare.take().into();
    let arrival = Dialler {
        port: caller.port,
        locality: caller.locality,
        origin,
        earlier: &earlier,
        may_vouch,
        spare,
        shared,
    }
    .dial(caller)
    .await;
    caller.protocol = earlier;
    // The client goes unread at the start of a dial, so its hold may have begun only after the failover.
    let arrival = match arrival {
        Ok(arrival) if arrival.place.since.failovers != failovers => {
            poll_fn(|cx| Poll::Ready(caller.refuse_if_it_has_closed(cx))).await.map(|()| arrival)
        }
        other => other,
    };
    if arrival.is_err() && origin.is_none_or(|origin| origin.way != Way::First) {
        // It is owed a refusal, even if nothing of its has been read yet.
        caller.hold.get_or_insert_with(|| Hold::new(shared, &[]));
    }
    arrival
}

impl Origin<'_> {
    /// A client may sleep through a failover before it next needs a backend.
    pub(super) fn cause_at(&self, place: &Place) -> MigrationCause {
        if self.place.since.failovers == place.since.failovers {
            self.cause
        } else {
            MigrationCause::Failover
        }
    }
}

impl Arrival {
    pub(super) fn new(backend: Stream, place: Place, protocol: ProtocolState) -> Self {
        Self { backend, place, protocol, early: Vec::new(), stay: None }
    }

    /// Sends commands that the conversation has accounted for, and reads until ours are answered.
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
    async fn dial(&self, caller: &mut Caller<'_>) -> Result<Arrival, End> {
        let routing = &self.shared.routing;
        let (first, patience) = (self.choose(&routing.snapshot().course), self.shared.config.suspect_after);
        // A dial that waits its turn in a crowd must not start over when its client begins to count as held.
        let hold_after = first.as_ref().filter(|_| self.is_moving()).map(|_| sleep(patience));
        if let Some(place) = first.filter(|_| !self.is_moving())
            && let Some(arrival) = self.connect(place, patience, false).await?
        {
            return Ok(arrival);
        }
        let held = poll_fn(|cx| caller.poll_held(cx));
        tokio::select! {
            biased;
            end = OptionFuture::from(hold_after).then(|_| held) => Err(end),
            arrival = self.connect_when_routed() => arrival,
        }
    }

    /// None of the client's commands has been sent yet, so trying again is safe.
    async fn connect_when_routed(&self) -> Result<Arrival, End> {
        let mut pause = FIRST_PAUSE;
        loop {
            let snapshot = self.shared.routing.snapshot();
            if snapshot.course.draining
                && !snapshot.course.is_paused()
                && !self.earlier.is_watching()
                && self.own_node(&snapshot.course).is_none()
            {
                return Err(End::Shutdown);
            }
            let place = self.choose(&snapshot.course);
            let is_still_good = |course: &Course| match &place {
                Some(place) => {
                    self.verdict(course, place).unwrap_or(!course.draining || self.earlier.is_watching())
                }
                None => *course == snapshot.course,
            };
            let attempt = async {
                let Some(place) = place.clone() else { return pending().await };
                let arrival = self.connect(place.clone(), DIAL_TIMEOUT, true).await?;
                if arrival.is_none() {
                    sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                    return Ok(None);
                }
                let is_allowed = self.shared.routing.wait_for(|course| self.verdict(course, &place)).await;
                Ok(arrival.filter(|_| is_allowed))
            };
            let outdated = self.shared.routing.wait_for(|course| (!is_still_good(course)).then_some(()));
            tokio::select! {
                arrival = pin!(attempt) => if let Some(arrival) = arrival? {
                    return Ok(arrival);
                },
                () = outdated => {}
            }
        }
    }

    fn choices<'a>(&'a self, course: &'a Course) -> Vec<&'a Target> {
        let origin = self.origin.filter(|origin| origin.way == Way::First);
        match origin.and_then(|origin| course.early_choice(&origin.place.node)).or(self.own_node(course)) {
            Some(target) => vec![target],
            None => course.choices(self.port),
        }
    }

    /// The node that it is on, if it wants to stay there and may.
    fn own_node(&self, course: &Course) -> Option<&Target> {
        let origin = self.origin.filter(|it| it.way == Way::Stay && course.welcomes(self.port, it.place))?;
        // A master that was deposed while the client slept may have lost its writes.
        let has_lasted = self.port == Port::Read || course.era().failovers == origin.place.since.failovers;
        has_lasted.then_some(&origin.place.node)
    }

    fn choose(&self, course: &Course) -> Option<Place> {
        let node = match self.choices(course)[..] {
            [] => return None,
            [only] => only,
            ref several => several[self.shared.next_reader.fetch_add(1, Relaxed) % several.len()],
        };
        Some(Place { node: node.clone(), since: course.era() })
    }

    /// Whether it may go there; `None` while that master is suspect. A busy master turns suspect
    /// more often than it can finish a handshake, so a dial must outlast the doubt.
    fn verdict(&self, course: &Course, place: &Place) -> Option<bool> {
        let is_allowed = course.era() == place.since && self.choices(course).contains(&&place.node);
        let may_wait = !is_allowed && self.choices(course).is_empty() && course.doubts(self.port, place);
        (!may_wait).then_some(is_allowed)
    }

    fn is_moving(&self) -> bool {
        self.origin.is_some_and(|origin| origin.way != Way::Stay)
    }

    /// Clients that move or were held come `in_crowds`, and so take turns.
    async fn connect(&self, place: Place, limit: Duration, in_crowds: bool) -> Result<Option<Arrival>, End> {
        let (address, transport) = (place.node.address, &self.shared.routing.transport);
        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take();
        let spare =
            poll_fn(|cx| Poll::Ready(spare.take().and_then(|it| it.take(&place.node, self.earlier, cx))))
                .await;
        let is_first = self.origin.is_some_and(|origin| origin.way == Way::First);
        let takes_turn = spare.is_none() && (in_crowds || self.shared.has_backend_tls());
        let turn =
            takes_turn.then(|| self.shared.dial_turn(if is_first { AHEAD } else { self.port as usize }));
        let Ok(turn) = timeout(limit, OptionFuture::from(turn)).await else { return Ok(None) };
        let greet = async {
            let (backend, replayed) = match spare {
                Some(Dialled { arrival, replayed, .. }) => {
                    (arrival.backend, (!replayed.is_empty()).then_some(arrival.protocol))
                }
                None if in_crowds => (transport.dial_until_accepted(address, self.locality).await?, None),
                None => (transport.dial(address, self.locality).await?, None),
            };
            drop(turn);
            // The routes may have changed meanwhile, and with them the process at that address.
            let outlook = |course: &Course| {
                self.verdict(course, &place).map(|is_allowed| (is_allowed, self.own_node(course).is_some()))
            };
            let (true, stays) = self.shared.routing.wait_for(outlook).await else { return Ok(None) };
            let (protocol, replay) = match (self.origin.map(|origin| origin.cause_at(&place)), replayed) {
                (Some(cause), Some(mut replayed)) => {
                    self.earlier.carry_over(&mut replayed, cause);
                    (replayed, Vec::new())
                }
                (cause, _) => cause.map(|cause| self.earlier.migrate(cause)).unwrap_or_default(),
            };
            let mut arrival = Arrival::new(backend, place, protocol);
            arrival.exchange(&replay).await?;
            if arrival.protocol.replay_may_work_later() {
                return Err(io::Error::other("Redis is busy"));
            }
            if stays && !arrival.protocol.replay_failed() {
                let covers_writes = !self.earlier.may_have_written()
                    || (self.may_vouch && barrier::catch_up(&mut arrival.backend).await?);
                arrival.stay = Some(Stay { covers_writes });
            }
            io::Result::Ok(Some(arrival))
        };
        match timeout(limit, greet).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(Some(arrival)) if arrival.protocol.replay_failed() => Err(End::MoveRefused),
            Err(error) if error.get_ref().is_some_and(|it| it.is::<barrier::NotLoggedIn>()) => {
                Err(End::MoveRefused)
            }
            Err(error) if locality::is_denial(&error) => Err(End::Denied),
            Ok(arrival) => Ok(arrival),
            Err(error) => {
                self.shared.note_dial_failure(address, &error);
                Ok(None)
            }
        }
    }
}
