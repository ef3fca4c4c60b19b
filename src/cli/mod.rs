//! The list of commands, with their help texts and examples.

#[cfg(test)]
mod reference_tests;
pub mod usage;

use clap::{Parser, Subcommand};

use crate::commands::adopt::AdoptFlags;
use crate::commands::attach::AttachFlags;
use crate::commands::convert::ConvertFlags;
use crate::commands::demo::DemoFlags;
use crate::commands::port_forward::ForwardFlags;
use crate::commands::render::RenderFlags;
use crate::commands::replace::ReplaceFlags;
use crate::commands::run::RunFlags;
use crate::commands::status::StatusFlags;
use crate::commands::switchover::SwitchoverFlags;
use crate::flags::ProxyFlags;
use crate::flags::cluster::InstanceFlags;

const EXAMPLES: &str = "\
Examples:
  rolecall demo
  rolecall proxy --sentinel 10.0.0.1:26379 --sentinel 10.0.0.2:26379 --sentinel 10.0.0.3:26379
  rolecall status --backend redis.internal:6379 --password-file /run/secrets/redis";

const PROXY_EXAMPLES: &str = "\
The password comes from --password-file or ROLECALL_PASSWORD, never from an argument.

Examples:
  Learn the servers from Sentinel, and serve other machines:
    rolecall proxy --listen 0.0.0.0:6379 --sentinel sentinels.internal:26379 --password-file redis.pw

  Without Sentinel, with a port for reads and one for metrics:
    rolecall proxy --backend 10.0.0.1:6379 --backend 10.0.0.2:6379 \\
      --read-listen 127.0.0.1:6380 --admin-listen 127.0.0.1:9180

  With TLS on both sides:
    rolecall proxy --backend redis.internal:6379 --backend-tls-ca-file ca.crt \\
      --tls-cert-file tls.crt --tls-key-file tls.key

  From a file whose keys are these flags' names:
    rolecall proxy --config rolecall.toml";

const STATUS_EXAMPLES: &str = "\
With no servers and no name, it lists a cluster's instances. It exits with 1 if a client cannot write now.

Examples:
  rolecall status -A
  rolecall status cache -n shop --watch
  rolecall status --sentinel 10.0.0.1:26379
  rolecall status --config rolecall.toml -o json";

const SWITCHOVER_EXAMPLES: &str = "\
Exits with 1 if it was refused or interrupted. Log in as the proxies do.

Examples:
  rolecall switchover --config rolecall.toml
  rolecall switchover --backend 10.0.0.1:6379 --backend 10.0.0.2:6379 --to 10.0.0.2:6379
  rolecall switchover cache -n shop --to rfr-cache-1";

const RENDER_EXAMPLES: &str = "\
Exits with 1 if a manifest is not valid.

Examples:
  rolecall render cache.yaml
  helm template cache charts/rolecall | rolecall render -";

/// One plain address that always reaches the Redis master
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Relay clients to the current master
    #[command(after_help = PROXY_EXAMPLES)]
    Proxy(Box<ProxyFlags>),
    /// Show which node is master, and why
    #[command(after_help = STATUS_EXAMPLES)]
    Status(Box<StatusFlags>),
    /// Hand the master's role to a replica, with no write lost and no client disconnected
    #[command(after_help = SWITCHOVER_EXAMPLES)]
    Switchover(Box<SwitchoverFlags>),
    /// Fence a pod whose Kubernetes node is gone, delete its volume claim, and rebuild it elsewhere
    #[command(
        after_help = "Exits with 1 if it was refused.\n\nExamples:\n  rolecall replace rfr-cache-1 -n shop"
    )]
    Replace(ReplaceFlags),
    /// Restart an instance's pods one by one, with no write lost
    #[command(after_help = "Examples:\n  rolecall restart cache -n shop")]
    Restart(InstanceFlags),
    /// Keep the controller from changing an instance. Routing and Sentinel go on
    #[command(after_help = "Examples:\n  rolecall pause cache -n shop")]
    Pause(InstanceFlags),
    /// End a pause
    #[command(after_help = "Examples:\n  rolecall resume cache -n shop")]
    Resume(InstanceFlags),
    /// Reach an instance, or an attached release, on a port of this machine
    #[command(after_help = "Examples:\n  rolecall port-forward cache -n shop --port 7000")]
    PortForward(ForwardFlags),
    /// Take over a live instance of the spotahome operator, and print its new manifest
    #[command(
        after_help = "If it is interrupted, run it again.\n\nExamples:\n  rolecall adopt cache -n shop --dry-run"
    )]
    Adopt(AdoptFlags),
    /// Be the proxy in front of Redis pods that someone else runs, as the chart does
    #[command(
        after_help = "Examples:\n  helm install front charts/rolecall --skip-crds --set attach.redisFailover=cache"
    )]
    Attach(Box<AttachFlags>),
    /// Be the proxy and controller of a Kubernetes pod, as the chart does
    #[command(after_help = "Examples:\n  helm install cache charts/rolecall --wait")]
    Run(Box<RunFlags>),
    /// Mark a release's instances as not served, as the chart does before an uninstall
    #[command(hide = true)]
    MarkNotServed(crate::commands::mark_not_served::MarkNotServedFlags),
    /// Check RedisFailover manifests offline, and print the objects that they would make
    #[command(after_help = RENDER_EXAMPLES)]
    Render(RenderFlags),
    /// Print our equivalent of a haproxy.cfg, or of another operator's resources
    Convert(ConvertFlags),
    /// Print the CustomResourceDefinition
    #[command(after_help = "Examples:\n  rolecall crd | kubectl apply --server-side --force-conflicts -f -")]
    Crd,
    /// Print a shell's completion script
    #[command(after_help = "Examples:\n  source <(rolecall completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// What runs inside the Redis and Sentinel pods
    #[command(subcommand, hide = true)]
    Pod(crate::commands::pod::PodCommand),
    /// Watch real Redis servers fail over on this machine, and see what Async would lose
    #[command(after_help = "Examples:\n  rolecall demo\n  rolecall demo --once")]
    Demo(DemoFlags),
}
