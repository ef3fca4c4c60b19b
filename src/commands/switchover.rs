//! `rolecall switchover`: drives a switchover, or in Kubernetes asks the controller for one.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};
use rolecall_api::resource::{SwitchoverStatus, SwitchoverStep};
use rolecall_proxy::failover;
use rolecall_proxy::failover::{
    AdminAccess, MemberAddresses, SwitchoverError, SwitchoverProgress, SwitchoverRequest,
};
use rolecall_proxy::topology::Status;
use rolecall_redis::endpoint::Endpoint;
use tokio::signal::unix::{SignalKind, signal};

use super::status;
use crate::flags::{BackendFlags, ClusterFlags};
use crate::output::Output;
use crate::plugin::requests::RemoteInstance;
use crate::signals::Signals;
use crate::{config, output};

/// The exit code when the master has changed, but not every client could be moved.
const CLOSED_CLIENTS: u8 = 3;

#[derive(clap::Args)]
pub struct SwitchoverFlags {
    /// The replica to promote, as HOST:PORT or in Kubernetes as a pod [default: the best that is fit]
    #[arg(long, value_name = "NODE")]
    pub to: Option<String>,
    /// Go on although a proxy cannot take part or the target would refuse clients. Those see errors, but lose no write
    #[arg(long, conflicts_with = "instance")]
    pub force: bool,
    /// How to print it
    #[arg(short, long, value_enum, default_value = "table")]
    pub output: Output,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    #[command(flatten)]
    pub backends: BackendFlags,
}

pub async fn run(flags: SwitchoverFlags) -> Result<ExitCode> {
    let SwitchoverFlags { to, force, output: format, cluster, backends } = flags;
    let show = |step: &SwitchoverStep| {
        if matches!(format, Output::Table) {
            // A closed terminal must not stop a switchover.
            let _ = output::print(&format!("{:>5} ms  {:8} {}\n", step.elapsed_ms, step.name, step.detail));
        }
    };
    let result = match &cluster.instance {
        Some(name) => {
            let remote = RemoteInstance::new(cluster.kube.connect().await?, name)?;
            let mut signals = Signals::catch()?;
            let result = remote.switch_over(to.as_deref(), async { _ = signals.next().await }).await?;
            result.steps.iter().for_each(show);
            result
        }
        None if cluster.kube.is_given() => {
            bail!("-n, --context and --kubeconfig need the name of an instance; add it")
        }
        None => drive(backends, to.as_deref(), force, show).await?,
    };
    output::print(&format.show(&result, summary)?)?;
    let code = if result.has_closed_clients() { CLOSED_CLIENTS.into() } else { ExitCode::SUCCESS };
    result.message.map_or(Ok(code), |message| Err(anyhow!(message)))
}

async fn drive(
    backends: BackendFlags,
    to: Option<&str>,
    force: bool,
    show: impl Fn(&SwitchoverStep) + Sync,
) -> Result<SwitchoverStatus> {
    let to: Option<Endpoint> =
        to.map(str::parse).transpose().map_err(|error| anyhow!("bad --to: {error}"))?;
    let (config, transport) = config::for_status(backends)?;
    let (access, status) = (AdminAccess::from(&config), status::look(config, transport.clone()).await?);
    let mut result = SwitchoverStatus {
        started_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        from: status.master.as_ref().map(|master| master.address.to_string()),
        ..SwitchoverStatus::default()
    };
    let mut note = |step: SwitchoverProgress| show(result.steps.push_mut(step.into()));
    // Signals are ignored. A switchover ends by itself within seconds, and if no proxy can take over, only this
    // process can end it cleanly.
    let _signals = (Signals::catch()?, signal(SignalKind::hangup())?);
    let outcome = match request(&status, to, force).await {
        Ok(request) => {
            failover::switch_over(&transport, &MemberAddresses::from(&status), access, &request, &mut note)
                .await
        }
        Err(why) => Err(SwitchoverError::Refused(format!("{why:#}"))),
    };
    result.message = outcome.as_ref().err().map(SwitchoverError::to_string);
    result.phase = SwitchoverStatus::phase_after(&outcome).into();
    if let Ok(outcome) = outcome {
        (result.to, result.held_ms) = (Some(outcome.to.to_string()), Some(outcome.held_ms as i64));
        result.closed_clients = Some(outcome.closed_clients as i64);
        result.warnings = outcome.warnings;
    }
    Ok(result)
}

async fn request(status: &Status, to: Option<Endpoint>, force: bool) -> Result<SwitchoverRequest> {
    let Some(master) = status.master.as_ref().filter(|_| status.is_serving()) else {
        match status.problems.first() {
            Some(problem) => bail!("cannot use {}: {}", problem.servers.join(", "), problem.message),
            None => bail!("no master serves: {}", status.reason),
        }
    };
    let Some(to) = to else { return Ok(SwitchoverRequest { master: master.address, to: None, force }) };
    let found = tokio::net::lookup_host((to.host(), to.port())).await;
    let addresses: Vec<SocketAddr> = found.with_context(|| format!("--to {to} does not resolve"))?.collect();
    let mut named = status.nodes.iter().filter(|node| addresses.contains(&node.address));
    let node =
        named.next().with_context(|| format!("--to {to} is none of the nodes; see rolecall status"))?;
    if named.any(|other| other.run_id.is_some() && node.run_id.is_some() && other.run_id != node.run_id) {
        bail!("--to {to} names several nodes; give the address of one");
    }
    if node.role == "master" {
        bail!("{to} is the master already");
    }
    Ok(SwitchoverRequest { master: master.address, to: Some(node.address), force })
}

fn summary(result: &SwitchoverStatus) -> String {
    let warnings = result.warnings.iter().map(|warning| format!("Warning: {warning}\n"));
    warnings
        .chain(result.to.iter().map(|to| format!("The master is {to}. Clients {}.\n", result.impact())))
        .collect()
}
