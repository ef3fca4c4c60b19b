//! Before a Redis container stops: a master hands over, by a switchover.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use rolecall_proxy::switchover::{Access, Request, Step};
use tokio::time::sleep;
use tracing::{info, warn};

use super::{Pod, layout};
use crate::names::Component;
use crate::{survey, switchover};

/// Pods that are deleted together get this long to make themselves unpromotable.
const SETTLE: Duration = Duration::from_millis(500);
/// Another switchover may be under way, or a replica about to be fit. The rest of the grace period is for saving.
const KEEP_TRYING: Duration = Duration::from_secs(3);
const UNPROMOTABLE: [&str; 4] = ["CONFIG", "SET", "replica-priority", "0"];

pub async fn stop() -> Result<()> {
    if let Err(error) = hand_over(&Pod::read()?).await {
        warn!("no handover: {error:#}");
    }
    let script = Path::new(layout::SHUTDOWN_FOLDER).join("shutdown.sh");
    if Path::new(layout::SHUTDOWN_FOLDER).exists() {
        let status = Command::new("/bin/sh").arg(&script).status().context("cannot run /bin/sh")?;
        ensure!(status.success(), "{} ended with {status}", script.display());
    }
    Ok(())
}

async fn hand_over(pod: &Pod) -> Result<()> {
    std::fs::write(layout::STOPPING_FILE, "")?;
    survey::command(pod.local, Component::Redis, &pod.users, &[&UNPROMOTABLE]).await?;
    let (started, mut outcome) = (Instant::now(), Ok(()));
    loop {
        sleep(SETTLE).await;
        if !survey::ask_node(pod.local, &pod.users).await?.claims_master() {
            return Ok(());
        }
        let is_any_promotable = bar_stale_replicas(pod).await;
        if outcome.is_err() && (started.elapsed() > KEEP_TRYING || !is_any_promotable) {
            return outcome;
        }
        // This pod stops whatever a proxy says.
        let request = Request { master: pod.local, to: None, force: true };
        let mut members = switchover::members(&pod.roster);
        members.nodes.retain(|address| Some(*address) != pod.address());
        let mut log = |step: Step| info!(ms = step.elapsed_ms, "{}: {}", step.name, step.detail);
        let failover_command = std::fs::read_to_string(layout::FAILOVER_NAME_FILE)?;
        let access = Access { failover_command, ..switchover::access(&pod.roster, &pod.users) };
        match rolecall_proxy::switchover::run(&members, access, &request, &mut log).await {
            Ok(done) => {
                done.warnings.iter().for_each(|warning| warn!("{warning}"));
                info!(successor = %done.to, held_ms = done.held_ms, "handed over");
                return Ok(());
            }
            Err(failure) => outcome = Err(failure.into()),
        }
    }
}

/// Sentinel would promote one for a while yet, and it would overwrite what we are about to save.
/// Returns whether any replica could still be promoted.
async fn bar_stale_replicas(pod: &Pod) -> bool {
    let others =
        pod.roster.addresses(Component::Redis).into_iter().filter(|address| Some(*address) != pod.address());
    let vet = async |address| {
        let node = survey::ask_node(address, &pod.users).await.ok().filter(|node| node.priority > 0)?;
        if !node.is_in_sync() {
            let _ = survey::command(address, Component::Redis, &pod.users, &[&UNPROMOTABLE]).await;
        }
        node.is_in_sync().then_some(())
    };
    join_all(others.map(vet)).await.iter().any(Option::is_some)
}
