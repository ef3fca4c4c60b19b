//! Before a Redis container stops: a master hands over, by a switchover, and a replica's readers leave.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use rolecall_api::layout;
use rolecall_api::names::Component;
use rolecall_proxy::failover::{AdminAccess, SwitchoverProgress, SwitchoverRequest};
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::reply::text;
use rolecall_servers::settings::ServerAdmin;
use rolecall_servers::snapshot::{ManagedView, TopologySnapshot};
use rolecall_servers::{snapshot, switchover};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::pod::LocalPod;
use crate::volume::data_files::DataFiles;

/// Pods that are deleted together get this long to make themselves unpromotable.
const SETTLE: Duration = Duration::from_millis(500);
/// Another switchover may be under way, or a replica about to be fit. The rest of the grace period is for saving.
const KEEP_TRYING: Duration = Duration::from_secs(3);
/// A slow command or a fork can keep a server from answering for seconds, while it still has the role.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// The proxies take far less. Clients that bypass them would never leave.
const READER_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// To the proxies it also means that this pod is stopping.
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

pub(super) async fn hand_over(pod: &LocalPod) -> Result<()> {
    let (deadline, mut outcome) = (Instant::now() + SILENCE_TIMEOUT, Ok(()));
    until_answered(deadline, || pod.server().tell(&UNPROMOTABLE)).await?;
    let (mut started, mut attempts) = (Instant::now(), 0);
    loop {
        sleep(SETTLE).await;
        let asked_at = Instant::now();
        let node = until_answered(deadline, || snapshot::ask_server(pod.local, &pod.users)).await?;
        // The time in which this server is silent is not taken from the attempts.
        started += asked_at.elapsed();
        if !node.claims_master() {
            return Ok(());
        }
        // The membership in this pod may not have the newest replica yet.
        let (mut members, replicas) = (switchover::members(&pod.membership), node.replica_addresses());
        members.nodes.retain(|address| Some(*address) != pod.address() && !replicas.contains(address));
        members.nodes.extend(&replicas);
        if outcome.is_err() {
            demote_strays(pod).await;
        }
        let is_any_promotable = bar_stale_replicas(pod, &members.nodes, &replicas).await;
        // One attempt can use up that time by waiting for a slow reply, so a second one is always made.
        let is_late = (started.elapsed() > KEEP_TRYING && attempts > 1) || Instant::now() > deadline;
        if outcome.is_err() && (is_late || !is_any_promotable) {
            return outcome;
        }
        attempts += 1;
        // This pod stops whatever a proxy says.
        let request = SwitchoverRequest { master: pod.local, to: None, force: true };
        let mut log =
            |step: SwitchoverProgress| info!(ms = step.elapsed_ms, "{}: {}", step.name, step.detail);
        let failover_command = std::fs::read_to_string(layout::FAILOVER_NAME_FILE)
            .unwrap_or_else(|_| switchover::command(&pod.membership, &pod.users));
        let access = AdminAccess { failover_command, ..switchover::access(&pod.membership, &pod.users) };
        match rolecall_proxy::failover::switch_over(
            pod.users.transport()?,
            &members,
            access,
            &request,
            &mut log,
        )
        .await
        {
            Ok(done) => {
                done.warnings.iter().for_each(|warning| warn!("{warning}"));
                info!(successor = %done.to, held_ms = done.held_ms, closed_clients = done.closed_clients, "handed over");
                return Ok(());
            }
            Err(failure) => outcome = Err(failure.into()),
        }
    }
}

/// Asks again for as long as the server is silent or busy. A closed port or an error is final.
async fn until_answered<T, F: Future<Output = RedisResult<T>>>(
    deadline: Instant,
    ask: impl Fn() -> F,
) -> RedisResult<T> {
    loop {
        match ask().await {
            Err(RedisError::Silent) if Instant::now() < deadline => sleep(SETTLE / 5).await,
            answer => return answer,
        }
    }
}

/// Redis refuses to stop until its first log is written, which may outlast the grace period. A snapshot will do.
pub(super) async fn abandon_first_aof(server: ServerAdmin<'_>, data: &DataFiles) -> RedisResult<()> {
    if snapshot::ask_server(server.address, server.users).await?.usage.is_rewriting_aof && !data.has_aof() {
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

/// They become replicas, which can be barred until they have synced.
async fn demote_strays(pod: &LocalPod) {
    let (Some(own), addresses) = (pod.address(), pod.membership.addresses(Component::Redis)) else { return };
    let snapshot = TopologySnapshot::take(&pod.membership, &pod.users).await;
    for ordinal in strays(&snapshot, pod.ordinal, own) {
        let _ = snapshot::follow(addresses[ordinal], own, &pod.users).await;
    }
}

/// The others that say they are master, as the target of an aborted switchover does. Sentinel would demote
/// them in about 10 s, but if we stop first it promotes one, whatever its priority and its data.
pub fn strays(snapshot: &TopologySnapshot, ordinal: usize, address: SocketAddr) -> Vec<usize> {
    let is_sure = |watch: &ManagedView| watch.master == address && !watch.doubts_master();
    let is_undisputed = snapshot.named().is_some() && snapshot.views().all(|(_, watch)| is_sure(watch));
    let own = snapshot.server(ordinal).filter(|own| own.claims_master() && is_undisputed);
    let Some(own) = own else { return Vec::new() };
    let claimants = snapshot.answering().filter(|(other, node)| *other != ordinal && node.claims_master());
    // One that was promoted from us may be our successor.
    claimants.filter(|(_, node)| !node.descends_from(&own.history)).map(|(other, _)| other).collect()
}

/// Sentinel would promote one for a while yet, and it would overwrite what we are about to save.
/// Returns whether any replica could still be promoted.
async fn bar_stale_replicas(pod: &LocalPod, others: &[SocketAddr], linked: &[SocketAddr]) -> bool {
    let check_settings = async |address| {
        let node = match snapshot::ask_server(address, &pod.users).await {
            // It may only be slow, if this master still has it as a replica.
            Err(RedisError::Silent) => return linked.contains(&address).then_some(()),
            seen => seen.ok().filter(|node| node.priority > 0)?,
        };
        if !node.is_in_sync() {
            let _ = snapshot::command(address, Component::Redis, &pod.users, &[&UNPROMOTABLE]).await;
        }
        node.is_in_sync().then_some(())
    };
    join_all(others.iter().copied().map(check_settings)).await.iter().any(Option::is_some)
}

#[cfg(test)]
mod tests {
    use rolecall_redis::info::ServerInfo;
    use rolecall_servers::snapshot::SentinelState;

    use super::*;

    fn master(history: &str, parent: &str) -> RedisResult<ServerInfo> {
        let server = format!("redis_version:8.8.0\nrun_id:{history}\nloading:0\nrole:master");
        let ids = format!("master_replid:{history}\nmaster_replid2:{parent}");
        Ok(ServerInfo::parse(&format!("{server}\n{ids}\nmaster_repl_offset:9\nsecond_repl_offset:5"))
            .unwrap())
    }

    #[test]
    fn a_stopping_master_demotes_the_target_of_an_aborted_switchover_but_never_a_successor() {
        let address = ([10, 0, 0, 0], 6379).into();
        let demoted = |other, failing_over| {
            let watch = ManagedView { failing_over, ..ManagedView::of(address, 1) };
            let sentinels = vec![Ok(SentinelState { view: Some(watch), other_names: Vec::new() }); 3];
            strays(&TopologySnapshot { servers: vec![master("ours", "old"), other], sentinels }, 0, address)
        };
        assert_eq!(demoted(master("theirs", "old"), false), [1]);
        assert!(demoted(master("theirs", "old"), true).is_empty());
        assert!(demoted(master("theirs", "ours"), false).is_empty());
    }
}
