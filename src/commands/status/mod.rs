//! `rolecall status`: shows the servers as the proxy would judge them, or a cluster's instances.

mod cluster;
mod table;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rolecall_proxy::topology::{Monitor, ServerStatus, Status, TopologyConfig};
use rolecall_redis::transport::Transport;
use table::{cell, row, table};

use crate::flags::{BackendFlags, ClusterFlags};
use crate::output::Output;
use crate::plugin::inspect;
use crate::plugin::inspect::InstanceSummary;
use crate::{config, output};

/// A master is checked for refused writes right after its first probe.
const WRITE_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

/// The text to print, and whether all is well.
type Rendered = (String, bool);

#[derive(clap::Args)]
pub struct StatusFlags {
    /// How to print it
    #[arg(short, long, value_enum, default_value = "table")]
    pub output: Output,
    /// Keep looking, and print it again when it changes
    #[arg(short, long)]
    pub watch: bool,
    /// Also show the client behind each connection that the instance's Redis sees
    #[arg(long, requires = "instance")]
    pub clients: bool,
    /// List the instances of every namespace
    #[arg(short = 'A', long, conflicts_with = "instance")]
    pub all_namespaces: bool,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    #[command(flatten)]
    pub backends: BackendFlags,
}

pub async fn run(flags: StatusFlags) -> Result<ExitCode> {
    let StatusFlags { output, watch, clients, all_namespaces, cluster, backends } = flags;
    let ClusterFlags { instance, kube } = cluster;
    let has_servers =
        !backends.backend.is_empty() || !backends.sentinel.is_empty() || backends.config.is_some();
    if instance.is_none() && has_servers {
        ensure!(!all_namespaces && !kube.is_given(), "servers and a cluster are both given; keep one");
        let (config, transport) = config::for_status(backends)?;
        let draw = async || {
            let status = look(config.clone(), transport.clone()).await?;
            Ok((output.show(&status, describe)?, status.is_writable()))
        };
        return print(draw, watch.then_some(WATCH_INTERVAL)).await;
    }
    let cluster = match (kube.connect().await, &instance) {
        (failed @ Err(_), None) => failed.context(
            "no Redis to watch; give --backend HOST:PORT or --sentinel HOST:PORT, or reach a cluster",
        ),
        (cluster, _) => cluster,
    }?;
    let draw = async || match &instance {
        Some(name) => {
            let overview = inspect::inspect(&cluster, name, clients).await?;
            Ok((output.show(&overview, cluster::describe)?, overview.is_writable))
        }
        None => {
            let instances = inspect::list(&cluster, all_namespaces).await?;
            let are_available = instances.iter().all(InstanceSummary::is_available);
            Ok((output.show(&instances[..], cluster::list)?, are_available))
        }
    };
    // Naming the clients means listing every pod.
    print(draw, watch.then_some(WATCH_INTERVAL * if clients { 5 } else { 1 })).await
}

/// A watch prints only what differs from before, and outlasts an API server that is away.
async fn print(draw: impl AsyncFn() -> Result<Rendered>, watch: Option<Duration>) -> Result<ExitCode> {
    let (mut text, is_well) = draw().await?;
    let Some(interval) = watch else {
        return output::print(&text).map(|()| if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    };
    let (before, after) = if io::stdout().is_terminal() { ("\x1b[H\x1b[2J", "") } else { ("", "\n") };
    let mut shown = String::new();
    while text == shown || output::print_if_read(&format!("{before}{text}{after}"))? {
        shown.clone_from(&text);
        tokio::time::sleep(interval).await;
        match draw().await {
            Ok((new, _)) => text = new,
            Err(error) => crate::logging::report(&error),
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn look(config: TopologyConfig, transport: Transport) -> Result<Status> {
    let monitor = Monitor::over(transport, config);
    let mut updates = monitor.status();
    let settled = async {
        updates.wait_for(|status| status.settled).await?;
        let is_checked = |status: &Status| !status.is_serving() || status.writes.is_some();
        let _ = tokio::time::timeout(WRITE_CHECK_TIMEOUT, updates.wait_for(is_checked)).await;
        Ok(updates.borrow().clone())
    };
    tokio::select! {
        never = monitor.run() => match never {},
        status = settled => status,
    }
}

fn describe(status: &Status) -> String {
    let mut parts = vec![match &status.master {
        Some(master) => format!("Master: {} ({})\n", master.address, status.reason),
        None => format!("No master: {}\n", status.reason),
    }];
    parts.extend(status.write_refusal().map(|refusal| format!("{refusal}.\n")));
    parts.extend(status.writes.map(|writes| format!("Memory: {}\n", writes.memory)));
    let header = ["NODE", "STATE", "ROLE", "FOLLOWS", "LINK", "OFFSET", "LAG", "READS", "VERSION"];
    parts.extend(table(header, status.nodes.iter().map(node_row)));
    let rows = status.sentinels.iter().map(|it| row([&it.address, &it.contact, &cell(&it.names)]));
    parts.extend(table(["SENTINEL", "STATE", "NAMES"], rows));
    for problem in &status.problems {
        parts.push(format!("Cannot use {}: {}\n", problem.servers.join(", "), problem.message));
    }
    parts.join("\n")
}

fn node_row(node: &ServerStatus) -> [String; 9] {
    [
        node.address.to_string(),
        node.contact.into(),
        node.role.into(),
        cell(&node.follows),
        cell(&node.link_up.map(|up| if up { "up" } else { "down" })),
        cell(&node.offset),
        cell(&node.lag_bytes.map(|bytes| format!("{bytes} B"))),
        cell(&node.link_up.map(|_| if node.serves_reads { "yes" } else { "no" })),
        cell(&node.version),
    ]
}
