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
use crate::failover::servers::Servers;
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
pub async fn check(mut servers: Servers, request: &SwitchoverRequest) -> Result<Preflight, String> {
    let (id, from) = (fastrand::u64(..), request.master);
    let (proxies, is_watched) = ProxyGroup::open(id, servers.new_line(from)).await?;
    if is_watched && servers.sentinels.is_empty() {
        return Err("Sentinel watches this master, and would undo the change; give --sentinel too".into());
    }
    let master = servers.node(from).inspect().await.map_err(|fault| explain(from, &fault))?;
    let replicas: Vec<_> = master.info.online_replicas().cloned().collect();
    let name = &servers.access.master_name;
    let others = servers.nodes.iter_mut().filter(|line| line.address != from);
    let (mut others, sentinels, addresses) = tokio::join!(
        join_all(others.map(async |line| (line.address, caught_up(line, &master).await))),
        join_all(servers.sentinels.iter_mut().map(|line| line.sentinel_view(name))),
        resolve(&replicas),
    );
    others.retain(|(_, seen)| !seen.as_ref().is_ok_and(|node| node.info.run_id == master.info.run_id));
    let inputs =
        PlanInputs { master: &master, others: &others, sentinels: &sentinels, addresses: &addresses };
    let (plan, to) = plan::make(id, &inputs, request.to)?;
    let target = others.iter().filter_map(|(_, seen)| seen.as_ref().ok()).find(|node| node.address == to);
    let capacity = inputs.capacity_of(target.ok_or("the target is not among the replicas")?);

    let mut finisher = Finisher::new(plan, servers, from, to);
    // Members that do not answer are dropped, since each would only cost every later step its timeout.
    let Servers { nodes, sentinels: lines, .. } = &mut finisher.servers;
    nodes.retain(|line| !others.iter().any(|(address, seen)| *address == line.address && seen.is_err()));
    let mut answered = sentinels.iter().map(Result::is_ok);
    lines.retain(|_| answered.next().unwrap_or(false));
    let down_after = sentinels.iter().flatten().map(|watch| watch.down_after).min();
    check_rights(&mut finisher).await?;
    Ok(Preflight { finisher, proxies, down_after, capacity })
}

/// Gives a replica time to reach the offset that the master had.
pub async fn caught_up(line: &mut AdminClient, master: &InspectedServer) -> RedisResult<InspectedServer> {
    let deadline = Instant::now() + MAX_LAG;
    loop {
        let node = line.inspect().await?;
        let is_behind = node.info.follows(&master.info) && !node.has_all_of(master);
        if !is_behind || Instant::now() > deadline {
            return Ok(node);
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
async fn check_rights(Finisher { plan, servers, from, to: target, .. }: &mut Finisher) -> Result<(), String> {
    let (from, target, name) = (*from, *target, servers.access.failover_command.clone());
    let is_barred = |result: RedisResult<_>| {
        result.err().filter(|it| matches!(it, RedisError::Denied(_) | RedisError::Unknown(_)))
    };
    for command in
        [&["REPLCONF"][..], &["REPLICAOF", "-", "-"], &["CLIENT", "KILL", "ID", "9223372036854775807"]]
    {
        if let Some(fault) = is_barred(servers.node(target).ask(command).await) {
            return Err(explain(target, &fault));
        }
    }
    if let Some(fault) = is_barred(servers.node(from).failover(&name, &["-"]).await) {
        return Err(explain(from, &fault));
    }
    let commands: [&[&str]; 2] = [&["PUBLISH", HELLO_CHANNEL, ""], &["SENTINEL", "RESET", ""]];
    for line in &mut servers.sentinels {
        if let Err(fault) = line.ask_all(&commands[..1 + usize::from(plan.has_lone_sentinel)]).await {
            let grants = "+publish &__sentinel__:hello +sentinel|reset";
            return Err(format!("cannot use the Sentinel {}: {fault}; grant it {grants}", line.address));
        }
    }
    Ok(())
}
