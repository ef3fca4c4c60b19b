//! Points the other replicas at a server that has just been promoted.
//!
//! [`Promotion`] decides what each replica needs, and [`repoint_replicas`] asks and acts until all are linked.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::join_all;
use rolecall_redis::client::AdminClient;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::info::{MasterLink, Role, ServerInfo};
use tokio::time::{sleep, timeout};

use super::members::MemberClients;
use super::{MAX_OBSERVATION_AGE, POLL_INTERVAL};

/// The master role has passed from one server to another.
pub struct Promotion<'a> {
    /// Each server is given by the address at which we reach it, and the endpoint at which replicas do.
    pub from: (SocketAddr, &'a Endpoint),
    pub to: (SocketAddr, &'a Endpoint),
    /// The replication id from which the new master's history must branch, if that is known.
    pub parent_history: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepointAction {
    SendReplicaOf,
    Wait,
    /// The server is linked to the new master, or it follows neither of the two and is left alone.
    Done,
}

impl Promotion<'_> {
    /// Returns the offset at which the new master was promoted, unless its role has changed again since.
    pub fn fork_offset(&self, master: &ServerInfo) -> Option<u64> {
        let fork = master.fork.as_ref().filter(|_| master.claims_master())?;
        self.parent_history.is_none_or(|id| id == fork.id).then_some(fork.offset)
    }

    /// A replica that is still receiving the old master's last writes is moved only once it is overdue, because
    /// WAIT would count it as soon as it is attached, before it has those writes.
    pub fn action_for(&self, replica: &ServerInfo, fork_offset: u64, is_overdue: bool) -> RepointAction {
        let Role::Replica { of: Some(of), link } = &replica.role else { return RepointAction::Done };
        let is_linked = *link == MasterLink::Up;
        let follows_old_master = of == self.from.1 || *of == Endpoint::Address(self.from.0);
        if of == self.to.1 && is_linked {
            RepointAction::Done
        } else if follows_old_master && (is_overdue || !is_linked || replica.history.offset >= fork_offset) {
            RepointAction::SendReplicaOf
        } else if follows_old_master || of == self.to.1 {
            RepointAction::Wait
        } else {
            RepointAction::Done
        }
    }
}

/// Returns the replicas that are not linked within `limit`. With `force`, a replica is overdue after half of that.
pub async fn repoint_replicas(
    members: &mut MemberClients,
    promotion: &Promotion<'_>,
    limit: Duration,
    force: bool,
) -> Vec<SocketAddr> {
    let (started, from, to) = (Instant::now(), promotion.from, promotion.to);
    let master = timeout(limit, members.server(to.0).inspect()).await.ok().and_then(Result::ok);
    let Some(fork_offset) = master.and_then(|master| promotion.fork_offset(&master.info)) else {
        return Vec::new();
    };
    let repoint = async |client: &mut AdminClient| loop {
        let asked_at = Instant::now();
        let replica = client.inspect().await.ok()?.info;
        match promotion.action_for(&replica, fork_offset, force && started.elapsed() > limit / 2) {
            RepointAction::Done => return Some(()),
            RepointAction::SendReplicaOf if asked_at.elapsed() < MAX_OBSERVATION_AGE => {
                client.ask(&replicaof(to.1)).await.ok()?;
            }
            _ => {}
        }
        sleep(POLL_INTERVAL).await;
    };
    let others =
        members.servers.iter_mut().filter(|client| client.address != from.0 && client.address != to.0);
    let late = others.map(async |client| {
        let address = client.address;
        timeout(limit, repoint(client)).await.err().map(|_| address)
    });
    join_all(late).await.into_iter().flatten().collect()
}

pub fn replicaof(master: &Endpoint) -> Vec<String> {
    vec!["REPLICAOF".into(), master.host(), master.port().to_string()]
}
