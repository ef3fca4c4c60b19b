//! The kubelet's liveness and readiness probes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rolecall_api::names::Component;
use rolecall_redis::error::ServerKind;
use tokio::time::timeout;

use crate::pod::LocalPod;

/// This is just under the probes' own timeout.
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// Only silence fails. LOADING, BUSY, NOAUTH and a bad certificate are answers, and a closed port is an agent that
/// still waits: had the server ended, so would the container have.
pub async fn alive() -> Result<()> {
    let LocalPod { local, users, .. } = LocalPod::read()?;
    let ping = async {
        anyhow::Ok(users.transport()?.open(local, ServerKind::Redis, None).await?.call([&["PING"]]).await?)
    };
    timeout(PING_TIMEOUT, ping).await.map(drop).context("the server does not answer")
}

pub async fn ready() -> Result<()> {
    let pod = LocalPod::read()?;
    match pod.component {
        Component::Redis => {
            let info = pod.server().info().await?;
            let progress = info.usage.loaded_percent.map(|it| format!(": {it}%")).unwrap_or_default();
            ensure!(!info.loading, "it is loading its data{progress}");
            ensure!(
                !info.may_lack_keys(),
                "it has failed to run commands from its master, and may lack keys; its log names them"
            );
            ensure!(info.is_in_sync(), "it is not in sync with a master");
            // Otherwise a drain would go on to the master, which could not hand over.
            ensure!(info.claims_master() || info.priority > 0, "it cannot be promoted yet");
        }
        Component::Sentinel => {
            let sentinel = pod.ask_sentinel().await?;
            // The membership in this pod may be a minute behind a change of the master's name.
            ensure!(sentinel.view.is_some() || !sentinel.other_names.is_empty(), "it monitors no master yet");
        }
    }
    Ok(())
}
