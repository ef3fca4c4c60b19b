//! Before a Redis container stops: a master hands over without losing an acknowledged write.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{Pod, layout};
use crate::names::Component;
use crate::survey::{self, Node, Watch};

/// Pods that are deleted together get this long to make themselves unpromotable.
const SETTLE: Duration = Duration::from_millis(500);
/// A pause also stalls Sentinel's link to the master, so it must stay well under down-after.
const CATCH_UP: Duration = Duration::from_secs(2);
const PROMOTION: Duration = Duration::from_secs(4);
/// Outlasts the container, so that no write is taken between a promotion and the end.
const PAUSE_MS: &str = "86400000";
const UNPROMOTABLE: [&str; 4] = ["CONFIG", "SET", "replica-priority", "0"];
const POLL: Duration = Duration::from_millis(20);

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
    let local =
        async |words: &[&str]| survey::command(pod.local, Component::Redis, &pod.users, &[words]).await;
    std::fs::write(layout::STOPPING_FILE, "")?;
    local(&UNPROMOTABLE).await?;
    sleep(SETTLE).await;
    let master = survey::ask_node(pod.local, &pod.users).await?;
    if !master.claims_master() {
        return Ok(());
    }
    let (mut heirs, mut others) = (Vec::new(), pod.roster.addresses(Component::Redis));
    others.retain(|address| Some(*address) != pod.address());
    for (address, node) in ask(pod, &others).await.into_iter().filter(|(_, node)| node.priority > 0) {
        if node.is_in_sync() {
            heirs.push(address);
        } else {
            // Sentinel would promote it for a while yet, and it would overwrite what we are about to save.
            survey::command(address, Component::Redis, &pod.users, &[&UNPROMOTABLE]).await?;
        }
    }
    ensure!(!heirs.is_empty(), "no replica is fit to take over");

    local(&["CLIENT", "PAUSE", PAUSE_MS, "WRITE"]).await?;
    if let Err(error) = start_failover(pod, &heirs).await {
        local(&["CLIENT", "UNPAUSE"]).await?;
        return Err(error);
    }
    // A failover cannot be called off, so from here on only a demoted master may be unpaused.
    let promoted =
        poll(PROMOTION, async || ask(pod, &others).await.into_iter().find(|(_, node)| node.claims_master()));
    let (successor, _) =
        promoted.await.context("Sentinel promoted no replica in time; writes stay paused")?;
    survey::follow(pod.local, successor, &pod.users).await?;
    local(&["CLIENT", "UNPAUSE"]).await?;
    info!(%successor, "handed over");
    Ok(())
}

/// An error means that no Sentinel has begun one.
async fn start_failover(pod: &Pod, heirs: &[SocketAddr]) -> Result<()> {
    let offset = survey::ask_node(pod.local, &pod.users).await?.info.history.offset;
    // Sentinel picks among them, so all must have everything.
    let caught_up = async || {
        let done = ask(pod, heirs).await.into_iter().filter(|(_, node)| node.info.history.offset >= offset);
        (done.count() == heirs.len()).then_some(())
    };
    let caught_up = poll(CATCH_UP, caught_up).await;
    let (name, mut refusal) = (&pod.roster.master_name, "no Sentinel answers".to_owned());
    let sentinels = pod.roster.addresses(Component::Sentinel);
    let views =
        join_all(sentinels.iter().map(|address| survey::ask_sentinel(*address, name, &pod.users))).await;
    let watches: Vec<_> = views.into_iter().map(|view| view.ok()?.watch).collect();
    // The pause itself can set one off. A second failover would only depose our successor.
    let is_under_way =
        |watch: &Watch| watch.failing_over || watch.down_for.is_some() || heirs.contains(&watch.master);
    if watches.iter().flatten().any(is_under_way) {
        return Ok(());
    }
    caught_up.context("the replicas did not catch up")?;
    for (address, _) in sentinels.into_iter().zip(watches).filter(|(_, watch)| watch.is_some()) {
        match survey::command(address, Component::Sentinel, &pod.users, &[&["SENTINEL", "FAILOVER", name]])
            .await
        {
            Err(survey::Absence::Unusable(error)) if !error.starts_with("INPROG") => refusal = error,
            // One that went silent may have begun.
            _ => return Ok(()),
        }
    }
    bail!(refusal)
}

async fn ask(pod: &Pod, nodes: &[SocketAddr]) -> Vec<(SocketAddr, Node)> {
    let asked = nodes
        .iter()
        .map(async |address| Some((*address, survey::ask_node(*address, &pod.users).await.ok()?)));
    join_all(asked).await.into_iter().flatten().collect()
}

async fn poll<T>(limit: Duration, check: impl AsyncFn() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        match check().await {
            None if Instant::now() < deadline => sleep(POLL).await,
            result => return result,
        }
    }
}
