//! Looks after a running Redis server, with no help from the controller.

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use rolecall_api::layout;
use rolecall_redis::error::{Problem, RedisError, RedisResult, ServerKind};
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::TopologySnapshot;
use rolecall_servers::{snapshot, switchover};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::boot::config;
use crate::pod::LocalPod;
use crate::repair::ReplicaRepair;

const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// Attaches a replica and makes it promotable, again and again, since a stopping master bars replicas
/// that are out of sync.
pub async fn supervise(pod: &LocalPod, is_starting: &Cell<bool>) -> anyhow::Error {
    let ignores_our_file =
        [Problem::WrongPassword(ServerKind::Redis), Problem::PasswordUnwanted(ServerKind::Redis)];
    let (mut has_logged_in, mut saved_at) = (false, None);
    let (mut repair, mut is_complete) = (ReplicaRepair::new(Path::new(layout::DATA_FOLDER)), false);
    loop {
        let seen = pod.server().info().await;
        has_logged_in |= seen.is_ok();
        if let Some(info) = seen.as_ref().ok().filter(|info| !info.loading) {
            is_starting.set(false);
            is_complete = repair.step(pod.server(), info).await;
            if !info.usage.has_aof && info.is_in_sync() {
                retire_aof(pod, &mut saved_at).await;
            }
        }
        let pause = match seen {
            Err(RedisError::Unusable(problem)) if !has_logged_in && ignores_our_file.contains(&problem) => {
                return anyhow!(
                    "the server did not read {}; make the command pass it on",
                    layout::config_file(pod.component)
                );
            }
            Ok(info)
                if info.claims_master() || info.priority > 0 || Path::new(layout::STOPPING_FILE).exists() =>
            {
                IDLE_POLL_INTERVAL
            }
            Ok(info) if info.is_told_to_follow(config::NOBODY) => {
                if let Some(master) = find_master(pod).await {
                    // The next round shows whether it worked.
                    let _ = snapshot::follow(pod.local, master, &pod.users).await;
                }
                IDLE_POLL_INTERVAL
            }
            // The repair may have to wait for a long time.
            Ok(info) if info.has_replication_errors => IDLE_POLL_INTERVAL,
            // It waits for the AOF's rewrite, or as master it would come back from a crash with the AOF from before
            // the sync.
            Ok(info) if is_complete && info.is_in_sync() && !info.usage.is_rewriting_aof => {
                let raise =
                    ["CONFIG", "SET", "replica-priority", &pod.membership.replica_priority.to_string()];
                if pod.server().tell(&raise).await.is_ok() {
                    info!("in sync; this pod may now be promoted");
                }
                IDLE_POLL_INTERVAL
            }
            _ => SYNC_POLL_INTERVAL,
        };
        sleep(pause).await;
    }
}

/// Replaces an AOF that has been switched off with a snapshot.
async fn retire_aof(pod: &LocalPod, saved_at: &mut Option<Instant>) {
    let (data, server) = (pod.data(), pod.server());
    // INFO also says that the AOF is off during a sync, so the setting itself is read.
    if !data.has_aof() || server.get("appendonly").await != Ok(Some("no".into())) {
        *saved_at = None;
        return;
    }
    let is_due = saved_at.is_none_or(|at| at.elapsed() > SAVE_INTERVAL);
    match data.discard_aof() {
        Ok(true) => info!("the append-only file is off, and a snapshot has replaced it"),
        _ if !is_due => return,
        Ok(false) => {
            if save_snapshot(pod).await.is_err() {
                warn!(
                    "the server has not begun the snapshot that replaces the old append-only file; see its log"
                );
            }
        }
        Err(error) => warn!(%error, "cannot remove the old append-only file"),
    }
    *saved_at = Some(Instant::now());
}

/// An error may quote the command's name, which may be a secret.
pub async fn save_snapshot(pod: &LocalPod) -> RedisResult<()> {
    let bgsave = switchover::name_of("bgsave", &pod.membership, &pod.users);
    pod.server().tell(&[&bgsave, "SCHEDULE"]).await.map(drop)
}

/// Returns the address of another pod that the Sentinels name as master, if that pod says so too.
pub async fn find_master(pod: &LocalPod) -> Option<SocketAddr> {
    let snapshot = TopologySnapshot::take(&pod.membership, &pod.users).await;
    let is_master = |address: &SocketAddr| {
        let info = pod.membership.ordinal_of(*address).and_then(|ordinal| snapshot.server(ordinal));
        info.is_some_and(ServerInfo::claims_master) && pod.address() != Some(*address)
    };
    snapshot.named().filter(is_master)
}
