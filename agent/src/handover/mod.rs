//! The pre-stop hook of a Redis container. A master hands its role over by a switchover, and a replica waits for
//! its readers to leave.
//!
//! `steps` makes the decisions, and this file carries them out.

pub mod steps;

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_proxy::failover::{
    AdminAccess, MemberAddresses, SwitchoverProgress, SwitchoverRequest, switch_over,
};
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::reply::text;
use rolecall_servers::settings::ServerAdmin;
use rolecall_servers::snapshot::TopologySnapshot;
use rolecall_servers::{snapshot, switchover};
use steps::{HandoverResult, HandoverStep, HandoverSteps, ReplicaFitness, stray_masters};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::pod::LocalPod;
use crate::volume::data_files::DataFiles;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The proxies' readers leave far sooner than this. Clients that bypass the proxies would never leave.
const READER_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const UNPROMOTABLE: [&str; 4] = ["CONFIG", "SET", "replica-priority", "0"];

pub async fn stop() -> Result<()> {
    let pod = LocalPod::read()?;
    // A full disk must not cancel the handover.
    std::fs::write(layout::STOPPING_FILE, "")
        .unwrap_or_else(|error| warn!("cannot write {}: {error}", layout::STOPPING_FILE));
    match hand_over(&pod).await {
        Ok(()) => _ = timeout(READER_DRAIN_TIMEOUT, wait_for_readers(&pod)).await,
        Err(error) => warn!("no handover: {error:#}"),
    }
    if let Err(error) = abandon_first_aof(pod.server(), &pod.data()).await {
        warn!("the server may be unable to save as it stops: {error}");
    }
    let script = Path::new(layout::SHUTDOWN_FOLDER).join("shutdown.sh");
    if Path::new(layout::SHUTDOWN_FOLDER).exists() {
        let status = Command::new("/bin/sh").arg(&script).status().context("cannot run /bin/sh")?;
        ensure!(status.success(), "{} ended with {status}", script.display());
    }
    Ok(())
}

pub async fn hand_over(pod: &LocalPod) -> Result<()> {
    let (mut steps, mut replicas, mut outcome) = (HandoverSteps::new(Instant::now()), Vec::new(), Ok(()));
    loop {
        let mut result = HandoverResult::Done;
        match steps.current() {
            HandoverStep::MakeUnpromotable => {
                until_answered(steps.deadline(), || pod.server().tell(&UNPROMOTABLE)).await?;
            }
            HandoverStep::Sleep(time) => sleep(time).await,
            HandoverStep::CheckRole => {
                let own = until_answered(steps.deadline(), || pod.server().info()).await?;
                replicas = own.replica_addresses();
                if !own.claims_master() {
                    result = HandoverResult::IsReplica;
                }
            }
            HandoverStep::DemoteStrays => demote_strays(pod).await,
            HandoverStep::BarStaleReplicas => {
                if !bar_stale_replicas(pod, &replicas).await {
                    result = HandoverResult::NonePromotable;
                }
            }
            HandoverStep::SwitchOver => {
                outcome = run_switchover(pod, &replicas).await;
                if outcome.is_err() {
                    result = HandoverResult::SwitchoverFailed;
                }
            }
            HandoverStep::Done => return Ok(()),
            HandoverStep::GiveUp => return outcome,
        }
        steps.advance(result, Instant::now());
    }
}

async fn run_switchover(pod: &LocalPod, replicas: &[SocketAddr]) -> Result<()> {
    // This pod stops whatever a proxy says.
    let request = SwitchoverRequest { master: pod.local, to: None, force: true };
    let mut log = |step: SwitchoverProgress| info!(ms = step.elapsed_ms, "{}: {}", step.name, step.detail);
    let failover_command = std::fs::read_to_string(layout::FAILOVER_NAME_FILE)
        .unwrap_or_else(|_| switchover::command(&pod.membership, &pod.users));
    let access = AdminAccess { failover_command, ..switchover::access(&pod.membership, &pod.users) };
    let members = other_members(pod, replicas);
    let done = switch_over(pod.users.transport()?, &members, access, &request, &mut log).await?;
    done.warnings.iter().for_each(|warning| warn!("{warning}"));
    info!(successor = %done.to, held_ms = done.held_ms, closed_clients = done.closed_clients, "handed over");
    Ok(())
}

/// Asks again for as long as the server is silent or busy. A closed port or an error is final.
async fn until_answered<T, F: Future<Output = RedisResult<T>>>(
    deadline: Instant,
    ask: impl Fn() -> F,
) -> RedisResult<T> {
    loop {
        match ask().await {
            Err(RedisError::Silent) if Instant::now() < deadline => sleep(RETRY_INTERVAL).await,
            answer => return answer,
        }
    }
}

/// Redis refuses to stop until its first AOF is written, which may outlast the grace period. A snapshot will do.
pub(super) async fn abandon_first_aof(server: ServerAdmin<'_>, data: &DataFiles) -> RedisResult<()> {
    if server.info().await?.usage.is_rewriting_aof && !data.has_aof() {
        server.set("appendonly", "no").await?;
        server.set("save", "900 1").await?;
    }
    Ok(())
}

async fn wait_for_readers(pod: &LocalPod) {
    let is_client = |line: &str| !line.contains(" user=rolecall-");
    while let Ok(list) = pod.server().tell(&["CLIENT", "LIST", "TYPE", "normal"]).await
        && text(&list).is_some_and(|list| list.lines().any(is_client))
    {
        sleep(READER_DRAIN_TIMEOUT / 20).await;
    }
}

async fn demote_strays(pod: &LocalPod) {
    let (Some(own), addresses) = (pod.address(), pod.membership.addresses(Component::Redis)) else { return };
    let snapshot = TopologySnapshot::take(&pod.membership, &pod.users).await;
    for ordinal in stray_masters(&snapshot, pod.ordinal, own) {
        let _ = snapshot::follow(addresses[ordinal], own, &pod.users).await;
    }
}

/// Returns whether any replica could still be promoted.
async fn bar_stale_replicas(pod: &LocalPod, replicas: &[SocketAddr]) -> bool {
    let bar_if_stale = async |address| {
        let replica = ServerAdmin { address, users: &pod.users };
        let fitness = ReplicaFitness::of(&replica.info().await, replicas.contains(&address));
        if fitness == ReplicaFitness::Stale {
            let _ = replica.tell(&UNPROMOTABLE).await;
        }
        fitness
    };
    let others = other_members(pod, replicas).servers;
    join_all(others.into_iter().map(bar_if_stale)).await.contains(&ReplicaFitness::Promotable)
}

/// The membership in this pod may not have the newest replica yet, so the master's own list is added.
fn other_members(pod: &LocalPod, replicas: &[SocketAddr]) -> MemberAddresses {
    let mut members = switchover::members(&pod.membership);
    members.servers.retain(|address| Some(*address) != pod.address() && !replicas.contains(address));
    members.servers.extend(replicas);
    members
}
