//! `rolecall run`: starts and stops the proxies and the controller of a proxy pod.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rolecall_api::resource::RedisFailoverStatus;
use rolecall_controller::dataplane::fleet::{Fleet, ProxyReport};
use rolecall_controller::options::{ControllerOptions, OwnPod};
use rolecall_controller::run::Controller;
use rolecall_proxy::relay::Workers;
use rolecall_redis::socket;
use tracing::info;

use super::render::ImageFlags;
use crate::daemon::admin;
use crate::daemon::admin::StatusSource;
use crate::daemon::startup::{bind, capacity};
use crate::flags::{LogFormat, LogLevel, count, duration};
use crate::signals::Signals;
use crate::{config, logging};

#[derive(clap::Args)]
pub struct RunFlags {
    /// The name of this release's Deployment, Service and Lease
    #[arg(long, value_name = "NAME")]
    release: String,
    /// A namespace to serve; repeat it or use commas [default: this pod's]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    namespace: Vec<String>,
    /// Serve every namespace
    #[arg(long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Serve only the resources whose labels match
    #[arg(long, value_name = "LABELS")]
    selector: Option<String>,
    /// Make room for a master's resize by evicting other instances' replicas from its node
    #[arg(long)]
    evict_neighbours: bool,
    /// Move a Sentinel or a proxy off a node that has several, once another node is free
    #[arg(long)]
    spread: bool,
    /// The most instances that restart pods for a rollout at a time
    #[arg(long, value_name = "N", default_value = "5", value_parser = count)]
    max_rollouts: NonZeroUsize,
    /// For /healthz, /readyz, /metrics and /status
    #[arg(long, value_name = "PORT", default_value = "9180")]
    admin_port: u16,
    /// Where the proxies of this release hear each other
    #[arg(long, value_name = "PORT", default_value = "9181")]
    peer_port: u16,
    /// A folder that outlasts the container, for restarting while the API server is down
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// How long a client waits for a master before it gets -LOADING [default: Sentinel's down-after plus 10s, and at least 15s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    hold_timeout: Option<Duration>,
    /// How long a client's TLS handshake may take
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    handshake_timeout: Duration,
    /// How long a client may take to log in where it must, or 0s for no limit
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    login_timeout: Duration,
    /// The most clients at once, over all instances [default: 10000, or what the open-file limit allows]
    #[arg(long, value_name = "N", value_parser = count)]
    max_clients: Option<NonZeroUsize>,
    /// Threads that relay [default: the cores that the cgroup allows]
    #[arg(long, value_name = "N", value_parser = count)]
    threads: Option<NonZeroUsize>,
    /// After SIGTERM and leaving the EndpointSlices, how long to go on accepting while kube-proxy catches up
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = duration)]
    drain_delay: Duration,
    /// After that, how long clients may take to finish their commands
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    drain_timeout: Duration,
    /// How to write logs
    #[arg(long, value_name = "FORMAT", value_enum, default_value = "text")]
    log_format: LogFormat,
    /// The least severe messages to log
    #[arg(long, value_name = "LEVEL", value_enum, default_value = "info")]
    log_level: LogLevel,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    pod: PodFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "This pod, from the downward API")]
pub struct PodFlags {
    #[arg(long, env = "POD_NAMESPACE")]
    pod_namespace: String,
    #[arg(long, env = "POD_NAME")]
    pod_name: String,
    #[arg(long, env = "POD_UID")]
    pod_uid: String,
    #[arg(long, env = "POD_IP")]
    pod_ip: IpAddr,
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
}

impl PodFlags {
    pub fn into_own(self) -> OwnPod {
        let Self { pod_namespace: namespace, pod_name: name, pod_uid: uid, pod_ip: ip, node_name: node } =
            self;
        OwnPod { namespace, name, uid, ip, node }
    }
}

struct Release {
    fleet: Arc<Fleet>,
    controller: Controller,
}

pub async fn run(flags: RunFlags) -> Result<()> {
    logging::start(flags.log_format, flags.log_level)?;
    crate::daemon::memory::give_back_when_free()?;
    let mut signals = Signals::catch()?;
    let pod = flags.pod.into_own();
    let admin = bind("--admin-port", (socket::any_address(pod.ip), flags.admin_port).into())?;
    let peers = bind("--peer-port", (socket::any_address(pod.ip), flags.peer_port).into())?;
    let capacity = capacity(config::threads(flags.threads)?, flags.max_clients.map(NonZeroUsize::get))?;
    let workers = Workers::start(capacity).context("cannot start the relay threads; lower --threads")?;
    let mut namespaces = flags.namespace.into_iter().sorted().dedup().map(Some).collect_vec();
    if namespaces.is_empty() {
        namespaces.push((!flags.all_namespaces).then(|| pod.namespace.clone()));
    }
    let options = ControllerOptions {
        release: flags.release,
        pod,
        namespaces,
        selector: flags.selector,
        platform: flags.images.into(),
        evicts_neighbours: flags.evict_neighbours,
        spreads: flags.spread,
        peer_port: flags.peer_port,
        state_folder: flags.state_dir,
    };
    let (threads, max_clients) = (capacity.threads, capacity.max_clients);
    info!(version = env!("CARGO_PKG_VERSION"), release = options.release, threads, max_clients, "starting");

    let handshake_policy =
        config::handshake_policy(Some(flags.handshake_timeout), Some(flags.login_timeout))?;
    let fleet = Arc::new(Fleet::start(&options, workers, flags.hold_timeout, handshake_policy));
    let controller = Controller::start(options, fleet.clone(), peers, flags.max_rollouts).await?;
    let release = Arc::new(Release { controller, fleet });
    let stopping = Arc::new(AtomicBool::new(false));
    admin::start(admin, release.clone(), stopping.clone())?;

    let signal = signals.next().await;
    stopping.store(true, Ordering::Relaxed);

    let is_urgent = tokio::select! {
        biased;
        has_left = release.controller.leave_services() => {
            info!(has_left_services = has_left, "draining");
            false
        }
        _ = signals.next() => true,
    };
    if !is_urgent {
        signals
            .drain(signal, flags.drain_delay, flags.drain_timeout, release.fleet.drain(flags.drain_timeout))
            .await;
        release.controller.report_if_last().await;
    }
    info!("stopped");
    Ok(())
}

impl StatusSource for Release {
    /// No instance's health counts here, because each instance has endpoints of its own.
    fn readiness(&self) -> Result<()> {
        ensure!(self.controller.is_ready(), "it has yet to list its instances; see its log");
        Ok(())
    }

    fn reports(&self) -> Vec<ProxyReport> {
        self.fleet.reports()
    }

    fn statuses(&self) -> Vec<(String, RedisFailoverStatus)> {
        self.controller.statuses()
    }

    fn is_leader(&self) -> Option<bool> {
        Some(self.controller.is_leader())
    }
}
