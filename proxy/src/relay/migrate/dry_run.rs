//! Finds out, before a switchover holds anyone, whether its target would refuse this proxy's clients.
//!
//! Each client that would move enrols once. One client's login and settings then stand for all that have the same.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::{StreamExt, stream};
use rolecall_redis::client::{AdminConnection, Reply};
use rolecall_redis::error::ServerKind;
use rolecall_redis::locality::Locality;
use tokio::time::timeout;

use crate::relay::Shared;
use crate::relay::client::Caller;
use crate::relay::dial::{Arrival, DIAL_TIMEOUT};
use crate::routing::{Course, Era, Place, Port, Target};
use crate::session::{MigrationCause, ProtocolState};

const MAX_SAMPLES: usize = 256;
const SAMPLES_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Rehearsal(Mutex<Enrolled>);

#[derive(Default)]
struct Enrolled {
    switchover: u64,
    samples: HashMap<Kind, Sample>,
    unconnected: u64,
}

/// What a server goes by when it accepts a client or refuses it.
#[derive(Hash, PartialEq, Eq)]
struct Kind {
    identity: Vec<Box<[u8]>>,
    is_subscribed: bool,
    locality: Locality,
}

struct Sample {
    /// `None` if the client has not logged in.
    user: Option<String>,
    for_target: Replay,
    for_master: Replay,
}

type Replay = (ProtocolState, Vec<u8>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Findings {
    /// The clients that will need a connection to the target, and that the master does not count.
    pub unconnected: u64,
    /// The target refuses a client of this user, and the master accepts it.
    pub refused_user: Option<String>,
}

impl Rehearsal {
    /// `place` is `None` for a client that has had no backend since an earlier change of master.
    pub fn enrol(caller: &mut Caller<'_>, course: &Course, place: Option<&Place>, is_sharing: bool) {
        let switch = match place {
            Some(place) => course.switch_from(&place.node),
            None => course.switch().filter(|_| caller.port == Port::Master),
        };
        let Some(id) = switch.map(|it| it.id).filter(|id| *id != caller.enrolled_for) else { return };
        caller.enrolled_for = id;
        let protocol = &caller.protocol;
        let (identity, is_subscribed) = (protocol.identity(), protocol.is_subscribed());
        let kind = Kind { identity, is_subscribed, locality: caller.locality };
        caller.shared.impact.blocked.fetch_add(protocol.is_blocked().into(), Relaxed);
        let mut enrolled = caller.shared.rehearsal.of(id);
        enrolled.unconnected += u64::from(is_sharing || place.is_none());
        if enrolled.samples.len() < MAX_SAMPLES && protocol.is_state_known() && !course.is_paused() {
            enrolled.samples.entry(kind).or_insert_with(|| Sample {
                user: protocol.user(),
                for_target: protocol.migrate(MigrationCause::Switchover),
                for_master: protocol.migrate(MigrationCause::Switchover),
            });
        }
    }

    /// Call it once every client has seen the switchover.
    pub async fn run(shared: &Shared, switchover: u64, master: &Target, target: &Target) -> Findings {
        let Enrolled { samples, unconnected, .. } = std::mem::take(&mut *shared.rehearsal.of(switchover));
        // A client whose password has been retired everywhere would otherwise stop every switchover.
        let refused_user = |(Kind { locality, .. }, Sample { user, for_target, for_master })| async move {
            let accepts = |node, replay| accepts(shared, node, locality, user.is_some(), replay);
            let is_refused = accepts(target, for_target).await == Some(false)
                && accepts(master, for_master).await == Some(true);
            is_refused.then(|| user.unwrap_or_else(|| "default".into()))
        };
        let trials: Vec<_> = samples.into_iter().map(refused_user).collect();
        let users: Vec<_> = stream::iter(trials).buffer_unordered(SAMPLES_AT_ONCE).collect().await;
        Findings { unconnected, refused_user: users.into_iter().flatten().min() }
    }

    fn of(&self, switchover: u64) -> MutexGuard<'_, Enrolled> {
        let mut enrolled = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if enrolled.switchover != switchover {
            *enrolled = Enrolled { switchover, ..Enrolled::default() };
        }
        enrolled
    }
}

/// `None` if the server gives no answer that tells.
async fn accepts(
    shared: &Shared,
    node: &Target,
    locality: Locality,
    logs_in: bool,
    (protocol, replay): Replay,
) -> Option<bool> {
    let trial = async {
        let mut connection = AdminConnection::over(
            shared.routing.transport.dial(node.address, locality).await?,
            ServerKind::Redis,
        );
        if !logs_in
            && let [Reply::Error(error)] = connection.call([&["PING"]]).await.map_err(io::Error::other)?
            && (error.starts_with("NOAUTH") || error.starts_with("DENIED"))
        {
            return Ok(Some(false));
        }
        let (backend, place) =
            (connection.into_stream(), Place { node: node.clone(), since: Era::default() });
        let mut arrival = Arrival::new(backend, place, protocol);
        arrival.exchange(&replay).await?;
        let answered = arrival.protocol;
        io::Result::Ok((!answered.replay_may_work_later()).then(|| !answered.replay_failed()))
    };
    timeout(DIAL_TIMEOUT, trial).await.ok()?.ok()?
}
