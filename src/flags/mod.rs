//! The flags that several commands share. Those that a configuration file can also give are optional here, and get
//! their defaults in `config`.

pub mod cluster;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use cluster::KubeFlags;
use rolecall_api::redact::mask_urls;
use rolecall_redis::durability::Durability;

#[derive(Args)]
pub struct ProxyFlags {
    #[command(flatten)]
    pub serving: ServingFlags,
    #[command(flatten)]
    pub backends: BackendFlags,
}

#[derive(Args)]
#[command(next_help_heading = "In Kubernetes")]
pub struct ClusterFlags {
    /// The name of a RedisFailover, instead of the backends
    pub instance: Option<String>,
    #[command(flatten)]
    pub kube: KubeFlags,
}

// Addresses stay text here: clap would echo a bad one, and it may be a URL with a password.
#[derive(Args, Default)]
#[command(next_help_heading = "Backends")]
pub struct BackendFlags {
    /// A Redis server; repeat it or use commas. A DNS name may give many addresses
    #[arg(long, value_name = "HOST:PORT", env = "ROLECALL_BACKEND", value_delimiter = ',')]
    pub backend: Vec<String>,
    /// A Sentinel; repeat it or use commas. The servers it knows need no --backend
    #[arg(long, value_name = "HOST:PORT", env = "ROLECALL_SENTINEL", value_delimiter = ',')]
    pub sentinel: Vec<String>,
    /// The name under which the Sentinels monitor the master [default: mymaster]
    #[arg(long, value_name = "NAME", env = "ROLECALL_MASTER_NAME")]
    pub master_name: Option<String>,
    /// The ACL user for probes, which need only +info, and for switchovers. Clients log in by themselves
    #[arg(long, value_name = "USER", env = "ROLECALL_USERNAME")]
    pub username: Option<String>,
    /// A file with the password for probes; or set ROLECALL_PASSWORD
    #[arg(long, value_name = "FILE", env = "ROLECALL_PASSWORD_FILE")]
    pub password_file: Option<PathBuf>,
    /// The ACL user on the Sentinels
    #[arg(long, value_name = "USER", env = "ROLECALL_SENTINEL_USERNAME")]
    pub sentinel_username: Option<String>,
    /// A file with the Sentinels' password; or set ROLECALL_SENTINEL_PASSWORD
    #[arg(long, value_name = "FILE", env = "ROLECALL_SENTINEL_PASSWORD_FILE")]
    pub sentinel_password_file: Option<PathBuf>,
    /// How long a probe may go unanswered before new commands are held [default: 200ms]
    #[arg(long, value_name = "TIME", env = "ROLECALL_SUSPECT_AFTER", value_parser = duration)]
    pub suspect_after: Option<Duration>,
    /// How far behind the master a replica may be and still get readers [default: 1s]
    #[arg(long, value_name = "TIME", env = "ROLECALL_MAX_REPLICA_LAG", value_parser = duration)]
    pub max_replica_lag: Option<Duration>,
    /// A TOML file of the same settings; flags and the environment win
    #[arg(long, value_name = "FILE", env = "ROLECALL_CONFIG")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub tls: BackendTlsFlags,
}

#[derive(Args, Default)]
#[command(next_help_heading = "TLS to the backends")]
pub struct BackendTlsFlags {
    /// Turns it on: the CAs that the servers' certificates must come from
    #[arg(long, value_name = "FILE", env = "ROLECALL_BACKEND_TLS_CA_FILE")]
    pub backend_tls_ca_file: Option<PathBuf>,
    /// The name that every server's certificate must have [default: its own host name or address]
    #[arg(long, value_name = "NAME", env = "ROLECALL_BACKEND_TLS_NAME")]
    pub backend_tls_name: Option<String>,
    /// A client certificate, for servers that ask for one
    #[arg(long, value_name = "FILE", env = "ROLECALL_BACKEND_TLS_CERT_FILE")]
    pub backend_tls_cert_file: Option<PathBuf>,
    /// The private key of --backend-tls-cert-file
    #[arg(long, value_name = "FILE", env = "ROLECALL_BACKEND_TLS_KEY_FILE")]
    pub backend_tls_key_file: Option<PathBuf>,
    /// With false, the Sentinels are reached without TLS [default: as Redis is]
    #[arg(long, value_name = "BOOL", env = "ROLECALL_SENTINEL_TLS", value_parser = switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub sentinel_tls: Option<bool>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "TLS from clients")]
pub struct ListenerTlsFlags {
    /// Turns it on, for --listen and --read-listen: the certificate, then any intermediates
    #[arg(long, value_name = "FILE", env = "ROLECALL_TLS_CERT_FILE")]
    pub tls_cert_file: Option<PathBuf>,
    /// The private key of --tls-cert-file
    #[arg(long, value_name = "FILE", env = "ROLECALL_TLS_KEY_FILE")]
    pub tls_key_file: Option<PathBuf>,
    /// Take only clients with a certificate from one of these CAs
    #[arg(long, value_name = "FILE", env = "ROLECALL_TLS_CLIENT_CA_FILE")]
    pub tls_client_ca_file: Option<PathBuf>,
    /// How long a client's handshake may take [default: 5s]
    #[arg(long, value_name = "TIME", env = "ROLECALL_HANDSHAKE_TIMEOUT", value_parser = duration)]
    pub handshake_timeout: Option<Duration>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Serving")]
pub struct ServingFlags {
    /// Where clients reach the master [default: 127.0.0.1:6379]
    #[arg(long, value_name = "ADDR", env = "ROLECALL_LISTEN")]
    pub listen: Option<String>,
    /// Where clients reach a caught-up replica, or else the master
    #[arg(long, value_name = "ADDR", env = "ROLECALL_READ_LISTEN")]
    pub read_listen: Option<String>,
    /// Where to serve /healthz, /readyz, /metrics and /status
    #[arg(long, value_name = "ADDR", env = "ROLECALL_ADMIN_LISTEN")]
    pub admin_listen: Option<String>,
    /// How long a client waits for a master before it gets -LOADING [default: Sentinel's down-after plus 10s, and at least 15s]
    #[arg(long, value_name = "TIME", env = "ROLECALL_HOLD_TIMEOUT", value_parser = duration)]
    pub hold_timeout: Option<Duration>,
    /// How long a client may take to log in, or 0s [default: 60s with a password and no --username, else 0s]
    #[arg(long, value_name = "TIME", env = "ROLECALL_LOGIN_TIMEOUT", value_parser = duration)]
    pub login_timeout: Option<Duration>,
    /// The most clients at once [default: 10000, or what the open-file limit allows]
    #[arg(long, value_name = "N", env = "ROLECALL_MAX_CLIENTS", value_parser = count)]
    pub max_clients: Option<NonZeroUsize>,
    /// Threads that relay [default: the cores that the cgroup allows]
    #[arg(long, value_name = "N", env = "ROLECALL_THREADS", value_parser = count)]
    pub threads: Option<NonZeroUsize>,
    /// Whether a write's reply waits for the replicas: Preferred, Required or Async [default: Preferred]
    #[arg(long, value_name = "MODE", env = "ROLECALL_DURABILITY", value_parser = durability)]
    pub durability: Option<Durability>,
    /// Carry many clients on a few backend connections, which spares Redis's CPU
    #[arg(long, value_name = "BOOL", env = "ROLECALL_SHARE", value_parser = switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub share: Option<bool>,
    /// Let a Redis on this machine take remote clients for local, which defeats its protected mode
    #[arg(long, value_name = "BOOL", env = "ROLECALL_TREAT_CLIENTS_AS_LOCAL", value_parser = switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub treat_clients_as_local: Option<bool>,
    /// After SIGTERM, how long to go on accepting while unready [default: 2s with --admin-listen, else 0s]
    #[arg(long, value_name = "TIME", env = "ROLECALL_DRAIN_DELAY", value_parser = duration)]
    pub drain_delay: Option<Duration>,
    /// After that, how long clients may take to finish their commands [default: 5s]
    #[arg(long, value_name = "TIME", env = "ROLECALL_DRAIN_TIMEOUT", value_parser = duration)]
    pub drain_timeout: Option<Duration>,
    /// How to write logs [default: text]
    #[arg(long, value_name = "FORMAT", env = "ROLECALL_LOG_FORMAT", value_enum)]
    pub log_format: Option<LogFormat>,
    /// The least severe messages to log [default: info]
    #[arg(long, value_name = "LEVEL", env = "ROLECALL_LOG_LEVEL", value_enum)]
    pub log_level: Option<LogLevel>,
    #[command(flatten)]
    pub tls: ListenerTlsFlags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);
    let duration = humantime::parse_duration(text).ok().filter(|duration| *duration <= DAY);
    duration.ok_or_else(|| "write a time of up to a day with its unit, such as 15s or 250ms".into())
}

pub fn durability(text: &str) -> Result<Durability, String> {
    text.parse().map_err(|_| "write Preferred, Required or Async".into())
}

pub fn count(text: &str) -> Result<NonZeroUsize, String> {
    text.parse().map_err(|_| "write a whole number above zero".into())
}

/// Whether the value of the flag or key `name` is a URL with a password, with or without its scheme.
pub fn is_url_with_password(name: &str, value: &str) -> bool {
    let has_user_info = value.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    // The name of a user or of a file may have a colon and an @.
    has_user_info || (mask_urls(value) != value && !name.ends_with("username") && !Path::new(value).exists())
}
