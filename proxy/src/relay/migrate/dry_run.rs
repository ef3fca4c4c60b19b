//! The dry run finds out, before a switchover holds anyone, whether its target would refuse this proxy's clients.
//!
//! Each client that would migrate registers once. One client's login and settings then stand for all that have the
//! same.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use rolecall_redis::connection::AdminConnection;
use rolecall_redis::error::ServerKind;
use rolecall_redis::locality::Locality;
use rolecall_redis::reply::{ErrorCode, Reply};
use tokio::time::timeout;

use crate::relay::RelayContext;
use crate::relay::client::RelayClient;
use crate::relay::dial::{DIAL_TIMEOUT, NewBackend};
use crate::routing::{Assignment, Generation, ProxyPort, RoutingState, ServerRef};
use crate::session::{MigrationCause, ProtocolState};

const MAX_SAMPLES: usize = 256;
const SAMPLES_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct MigrationDryRun(Mutex<Registrations>);

#[derive(Default)]
struct Registrations {
    switchover: u64,
    samples: HashMap<ClientKind, ClientSample>,
    unconnected: u64,
}

/// A server accepts or refuses a client by these properties.
#[derive(Hash, PartialEq, Eq)]
struct ClientKind {
    identity: Vec<Box<[u8]>>,
    is_subscribed: bool,
    locality: Locality,
}

struct ClientSample {
    /// This is `None` if the client has not logged in.
    user: Option<String>,
    for_target: Replay,
    for_master: Replay,
}

type Replay = (ProtocolState, Vec<u8>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DryRunReport {
    /// This many clients will need a connection to the target, and the master does not count them.
    pub unconnected: u64,
    /// The target refuses a client of this user, and the master accepts it.
    pub refused_user: Option<String>,
}

impl MigrationDryRun {
    /// `assignment` is `None` for a client that has had no backend since an earlier change of master.
    pub fn register(
        client: &mut RelayClient<'_>,
        state: &RoutingState,
        assignment: Option<&Assignment>,
        is_sharing: bool,
    ) {
        let switchover = match assignment {
            Some(assignment) => state.switchover_from(&assignment.server),
            None => state.switchover().filter(|_| client.port == ProxyPort::Master),
        };
        let Some(id) = switchover.map(|it| it.id).filter(|id| *id != client.registered_for) else { return };
        client.registered_for = id;
        let protocol = &client.protocol;
        let (identity, is_subscribed) = (protocol.identity(), protocol.is_subscribed());
        let kind = ClientKind { identity, is_subscribed, locality: client.locality };
        client.relay.impact.blocked.fetch_add(protocol.is_blocked().into(), Relaxed);
        let mut registrations = client.relay.dry_run.registrations_for(id);
        registrations.unconnected += u64::from(is_sharing || assignment.is_none());
        if registrations.samples.len() < MAX_SAMPLES && protocol.is_state_known() && !state.is_paused() {
            registrations.samples.entry(kind).or_insert_with(|| ClientSample {
                user: protocol.user(),
                for_target: protocol.migrate(MigrationCause::Switchover),
                for_master: protocol.migrate(MigrationCause::Switchover),
            });
        }
    }

    /// Call this once every client has seen the switchover.
    pub async fn run(
        relay: &RelayContext,
        switchover: u64,
        master: &ServerRef,
        target: &ServerRef,
    ) -> DryRunReport {
        let Registrations { samples, unconnected, .. } =
            std::mem::take(&mut *relay.dry_run.registrations_for(switchover));
        // A client whose password has been retired everywhere would otherwise stop every switchover.
        let refused_user = |(ClientKind { locality, .. }, ClientSample { user, for_target, for_master })| async move {
            let accepts = |server, replay| accepts(relay, server, locality, user.is_some(), replay);
            let is_refused = accepts(target, for_target).await == Some(false)
                && accepts(master, for_master).await == Some(true);
            is_refused.then(|| user.unwrap_or_else(|| "default".into()))
        };
        let attempts: Vec<_> = samples.into_iter().map(refused_user).collect();
        let users: Vec<_> = stream::iter(attempts).buffer_unordered(SAMPLES_AT_ONCE).collect().await;
        DryRunReport { unconnected, refused_user: users.into_iter().flatten().min() }
    }

    fn registrations_for(&self, switchover: u64) -> MutexGuard<'_, Registrations> {
        let mut registrations = self.0.lock();
        if registrations.switchover != switchover {
            *registrations = Registrations { switchover, ..Registrations::default() };
        }
        registrations
    }
}

/// Says whether the server accepts such a client, or gives `None` if its answer does not tell.
async fn accepts(
    relay: &RelayContext,
    server: &ServerRef,
    locality: Locality,
    logs_in: bool,
    (protocol, replay): Replay,
) -> Option<bool> {
    let attempt = async {
        let stream = relay.routing.transport.dial(server.address, locality).await?;
        let mut connection = AdminConnection::over(stream, ServerKind::Redis);
        if !logs_in
            && let [Reply::Error(error)] = connection.call([&["PING"]]).await.map_err(io::Error::other)?
            && matches!(ErrorCode::parse(&error), ErrorCode::NoAuth | ErrorCode::Denied)
        {
            return Ok(Some(false));
        }
        let (backend, assignment) =
            (connection.into_stream(), Assignment { server: server.clone(), since: Generation::default() });
        let mut new_backend = NewBackend::new(backend, assignment, protocol);
        new_backend.exchange(&replay).await?;
        let answered = new_backend.protocol;
        io::Result::Ok((!answered.replay_may_work_later()).then(|| !answered.replay_failed()))
    };
    timeout(DIAL_TIMEOUT, attempt).await.ok()?.ok()?
}
