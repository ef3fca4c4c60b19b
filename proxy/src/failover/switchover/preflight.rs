//! Checks everything that a switchover will need and makes its plan, without changing any server.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::join_all;
use rolecall_redis::client::{AdminClient, CALL_TIMEOUT, InspectedServer};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::sentinel::HELLO_CHANNEL;
use tokio::time::{sleep, timeout};

use super::finish::Finisher;
use super::plan::{self, ConnectionCapacity, PlanInputs};
use super::proxies::{ProxyGroup, explain};
use crate::failover::members::MemberClients;
use crate::failover::{POLL_INTERVAL, SwitchoverRequest};

/// A replica that is further behind than this is not fit to take over.
pub const MAX_LAG: Duration = Duration::from_secs(1);

pub struct Preflight {
    pub finisher: Finisher,
    pub proxies: ProxyGroup,
    pub down_after: Option<Duration>,
    pub capacity: ConnectionCapacity,
}

/// An error is a sentence for the user.
pub async fn check(mut members: MemberClients, request: &SwitchoverRequest) -> Result<Preflight, String> {
    let (id, from) = (fastrand::u64(..), request.master);
    let (proxies, is_watched) = ProxyGroup::open(id, members.new_client(from)).await?;
    if is_watched && members.sentinels.is_empty() {
        return Err("Sentinel watches this master, and would undo the change; give --sentinel too".into());
    }
    let master = members.server(from).inspect().await.map_err(|error| explain(from, &error))?;
    let replicas: Vec<_> = master.info.online_replicas().cloned().collect();
    let name = &members.access.master_name;
    let others = members.servers.iter_mut().filter(|client| client.address != from);
    let (mut others, sentinels, addresses) = tokio::join!(
        join_all(others.map(async |client| (client.address, caught_up(client, &master).await))),
        join_all(members.sentinels.iter_mut().map(|client| client.sentinel_view(name))),
        resolve(&replicas),
    );
    others.retain(|(_, seen)| !seen.as_ref().is_ok_and(|server| server.info.run_id == master.info.run_id));
    let inputs =
        PlanInputs { master: &master, others: &others, sentinels: &sentinels, addresses: &addresses };
    let (plan, target) = plan::make(id, &inputs, request.to)?;
    let capacity = inputs.capacity_of(target);

    let mut finisher = Finisher::new(plan, members, from, target.address);
    // Members that do not answer are dropped, since each would only cost every later step its timeout.
    let MemberClients { servers, sentinels: clients, .. } = &mut finisher.members;
    servers
        .retain(|client| !others.iter().any(|(address, seen)| *address == client.address && seen.is_err()));
    let mut answered = sentinels.iter().map(Result::is_ok);
    clients.retain(|_| answered.next().unwrap_or(false));
    let down_after = sentinels.iter().flatten().map(|view| view.down_after).min();
    check_rights(&mut finisher).await?;
    Ok(Preflight { finisher, proxies, down_after, capacity })
}

/// Gives a replica time to reach the offset that the master had.
pub async fn caught_up(client: &mut AdminClient, master: &InspectedServer) -> RedisResult<InspectedServer> {
    let deadline = Instant::now() + MAX_LAG;
    loop {
        let server = client.inspect().await?;
        let is_behind = server.info.follows(&master.info) && !server.has_all_of(master);
        if !is_behind || Instant::now() > deadline {
            return Ok(server);
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn resolve(endpoints: &[Endpoint]) -> BTreeMap<Endpoint, Vec<SocketAddr>> {
    let look_up = async |endpoint: &Endpoint| {
        let Endpoint::Name(host, port) = endpoint else { return None };
        let found =
            timeout(CALL_TIMEOUT, tokio::net::lookup_host((host.as_str(), *port))).await.ok()?.ok()?;
        Some((endpoint.clone(), found.collect()))
    };
    join_all(endpoints.iter().map(look_up)).await.into_iter().flatten().collect()
}

/// Tries, in forms that do nothing, the commands that would fail only once clients are held.
async fn check_rights(Finisher { plan, members, from, to: target, .. }: &mut Finisher) -> Result<(), String> {
    let (from, target, name) = (*from, *target, members.access.failover_command.clone());
    let check = |server, result| match result {
        Err(error @ (RedisError::Denied(_) | RedisError::Unknown(_))) => Err(explain(server, &error)),
        _ => Ok(()),
    };
    for command in
        [&["REPLCONF"][..], &["REPLICAOF", "-", "-"], &["CLIENT", "KILL", "ID", "9223372036854775807"]]
    {
        check(target, members.server(target).ask(command).await)?;
    }
    check(from, members.server(from).failover(&name, &["-"]).await)?;
    let commands: [&[&str]; 2] = [&["PUBLISH", HELLO_CHANNEL, ""], &["SENTINEL", "RESET", ""]];
    for client in &mut members.sentinels {
        if let Err(error) = client.ask_all(&commands[..1 + usize::from(plan.has_lone_sentinel)]).await {
            let grants = "+publish &__sentinel__:hello +sentinel|reset";
            return Err(format!("cannot use the Sentinel {}: {error}; grant it {grants}", client.address));
        }
    }
    Ok(())
}
