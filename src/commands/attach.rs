//! `rolecall attach`: the standalone proxy in a pod, with its servers found by watching their pods.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rolecall_controller::dataplane::attach::{AttachOptions, ServerPorts};
use rolecall_redis::socket;

use super::run::PodFlags;
use crate::config;
use crate::daemon::standalone;
use crate::daemon::standalone::AttachPlan;
use crate::daemon::startup::bind;
use crate::flags::ProxyFlags;

#[derive(clap::Args)]
pub struct AttachFlags {
    /// The name of this release's Deployment and Service
    #[arg(long, value_name = "NAME")]
    release: String,
    /// Selects the Redis pods, in this pod's namespace
    #[arg(long, value_name = "LABELS", conflicts_with_all = ["backend", "sentinel"])]
    selector: String,
    /// Selects the Sentinel pods [default: those of --selector that declare Sentinel's port]
    #[arg(long, value_name = "LABELS")]
    sentinel_selector: Option<String>,
    /// The port of the Redis pods [default: the one named redis, or 6379]
    #[arg(long, value_name = "PORT")]
    redis_port: Option<u16>,
    /// The port of the Sentinel pods [default: the one named sentinel, or 26379]
    #[arg(long, value_name = "PORT")]
    sentinel_port: Option<u16>,
    /// The Service without a selector that leads to --listen
    #[arg(long, value_name = "NAME")]
    service: String,
    /// The one that leads to --read-listen
    #[arg(long, value_name = "NAME")]
    replica_service: Option<String>,
    /// Keep the label redisfailovers-role true on the Redis pods
    #[arg(long)]
    keep_role_label: bool,
    /// Where the proxies of this release hear each other
    #[arg(long, value_name = "PORT", default_value = "9181")]
    peer_port: u16,
    /// A folder that outlasts the container, for restarting while the API server is down
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    pod: PodFlags,
    #[command(flatten)]
    proxy: ProxyFlags,
}

pub async fn run(flags: AttachFlags) -> Result<()> {
    let (mut settings, pod) = (config::for_attach(flags.proxy)?, flags.pod.into_own());
    let listeners =
        [Some(&mut settings.listen), settings.read_listen.as_mut(), settings.admin_listen.as_mut()];
    for address in listeners.into_iter().flatten().filter(|address| address.ip().is_unspecified()) {
        address.set_ip(socket::any_address(pod.ip));
    }
    let mut services = vec![(flags.service, settings.listen.port())];
    if let Some(service) = flags.replica_service {
        services
            .push((service, settings.read_listen.context("--replica-service needs --read-listen")?.port()));
    }
    let peers = bind("--peer-port", (socket::any_address(pod.ip), flags.peer_port).into())?;
    let options = AttachOptions {
        release: flags.release,
        selector: flags.selector,
        sentinel_selector: flags.sentinel_selector,
        ports: ServerPorts { redis: flags.redis_port, sentinel: flags.sentinel_port },
        keeps_role_label: flags.keep_role_label,
        state_folder: flags.state_dir,
        pod,
        services,
    };
    standalone::serve(settings, Some(AttachPlan(options, peers))).await
}
