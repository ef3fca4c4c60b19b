//! Attaches a Redis server to the master, and makes it promotable once it is in sync. It needs no controller.

use std::cell::Cell;
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use rolecall_api::layout;
use rolecall_api::stored::membership::Membership;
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

/// Says what the agent does next for its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaStep {
    Rest,
    /// The server follows nobody, and is to follow the [`master_to_follow`].
    Attach,
    AwaitSync,
    MakePromotable,
}

impl ReplicaStep {
    /// `is_complete` is true if the server's data needs no repair.
    pub fn of(info: &ServerInfo, is_stopping: bool, is_complete: bool) -> Self {
        if !info.is_unpromotable() || is_stopping {
            Self::Rest
        } else if info.is_told_to_follow(config::NOBODY) {
            Self::Attach
        } else if info.has_replication_errors {
            // The repair may have to wait for a long time.
            Self::Rest
        } else if is_complete && info.is_in_sync() && !info.usage.is_rewriting_aof {
            // Before the AOF's rewrite ends, a master would come back from a crash with the AOF from before the sync.
            Self::MakePromotable
        } else {
            Self::AwaitSync
        }
    }
}

/// Returns the address of another pod that the Sentinels name as master, if that pod says so too.
pub fn master_to_follow(
    snapshot: &TopologySnapshot,
    membership: &Membership,
    own: Option<SocketAddr>,
) -> Option<SocketAddr> {
    let master = snapshot.named().filter(|address| own != Some(*address))?;
    snapshot.server(membership.ordinal_of(master)?)?.claims_master().then_some(master)
}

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
        let step = match seen {
            Ok(info) => ReplicaStep::of(&info, Path::new(layout::STOPPING_FILE).exists(), is_complete),
            Err(RedisError::Unusable(problem)) if !has_logged_in && ignores_our_file.contains(&problem) => {
                let file = layout::config_file(pod.component);
                return anyhow!("the server did not read {file}; make the command pass it on");
            }
            Err(_) => ReplicaStep::AwaitSync,
        };
        match step {
            ReplicaStep::Rest | ReplicaStep::AwaitSync => {}
            ReplicaStep::Attach => {
                if let Some(master) = find_master(pod).await {
                    // The next round shows whether it worked.
                    let _ = snapshot::follow(pod.local, master, &pod.users).await;
                }
            }
            ReplicaStep::MakePromotable => {
                let priority = pod.membership.replica_priority.to_string();
                if pod.server().tell(&["CONFIG", "SET", "replica-priority", &priority]).await.is_ok() {
                    info!("in sync; this pod may now be promoted");
                }
            }
        }
        sleep(if step == ReplicaStep::AwaitSync { SYNC_POLL_INTERVAL } else { IDLE_POLL_INTERVAL }).await;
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

pub async fn find_master(pod: &LocalPod) -> Option<SocketAddr> {
    let snapshot = TopologySnapshot::take(&pod.membership, &pod.users).await;
    master_to_follow(&snapshot, &pod.membership, pod.address())
}
