//! `rolecall port-forward`: makes an instance reachable on a port of this machine.

use std::net::Ipv4Addr;

use anyhow::Result;
use tokio::net::TcpListener;

use crate::daemon::startup::bind;
use crate::flags::cluster::InstanceFlags;
use crate::output;
use crate::plugin::forward::{forward, reachable_service};
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct ForwardFlags {
    /// The port on 127.0.0.1, or 0 for any free one
    #[arg(short, long, default_value = "6379")]
    port: u16,
    /// Lead to the replicas instead of the master
    #[arg(long)]
    replicas: bool,
    #[command(flatten)]
    target: InstanceFlags,
}

pub async fn run(flags: ForwardFlags) -> Result<()> {
    let listener = TcpListener::from_std(bind("--port", (Ipv4Addr::LOCALHOST, flags.port).into())?)?;
    let cluster = flags.target.kube.connect().await?;
    let service = reachable_service(&cluster, &flags.target.instance, flags.replicas).await?;
    let mut signals = Signals::catch()?;
    output::print(&format!("Forwarding {} to {service}. Ctrl-C ends it.\n", listener.local_addr()?))?;
    tokio::select! {
        failed = forward(&cluster, &service, listener) => match failed? {},
        _ = signals.next() => Ok(()),
    }
}
