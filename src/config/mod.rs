//! Turns flags, environment and file into checked settings, in that order of precedence.

pub mod credentials;
mod file;
#[cfg(test)]
mod fuzz;
mod live_durability;
pub mod password;
pub mod tls;
pub mod watched_file;

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use credentials::Credentials;
use itertools::chain;
use live_durability::LiveDurability;
use rolecall_api::redact::MASK;
use rolecall_proxy::relay::HandshakePolicy;
use rolecall_proxy::topology::TopologyConfig;
use rolecall_redis::durability::Durability;
use rolecall_redis::endpoint::{Endpoint, EndpointError, is_safe_to_show};
use rolecall_redis::error::ServerKind;
use rolecall_redis::transport::Transport;
use tls::{BackendTls, ListenerTls};

use crate::flags::{BackendFlags, LogFormat, LogLevel, ProxyFlags, ServingFlags};

const MAX_THREADS: usize = 1024;

pub struct ProxySettings {
    pub topology: TopologyConfig,
    pub credentials: Credentials,
    pub hold_timeout: Option<Duration>,
    /// This has no TLS yet. The credentials add it.
    pub handshake_policy: HandshakePolicy,
    pub listen: SocketAddr,
    pub read_listen: Option<SocketAddr>,
    pub admin_listen: Option<SocketAddr>,
    pub max_clients: Option<usize>,
    pub threads: usize,
    pub durability: Durability,
    pub live_durability: Option<LiveDurability>,
    pub share: bool,
    pub drain_delay: Duration,
    pub drain_timeout: Duration,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
}

pub fn for_proxy(flags: ProxyFlags) -> Result<ProxySettings> {
    let settings = for_attach(flags)?;
    need_servers(&settings.topology).map(|()| settings)
}

/// Unlike the standalone proxy, attach mode may start with no server listed.
pub fn for_attach(flags: ProxyFlags) -> Result<ProxySettings> {
    let live_durability = LiveDurability::of(&flags)?;
    let ProxyFlags { serving, backends } = complete(flags)?;
    let listen = listen_address("--listen", serving.listen.as_deref().unwrap_or("127.0.0.1:6379"))?;
    let read_listen = serving.read_listen.map(|text| listen_address("--read-listen", &text)).transpose()?;
    let own_addresses = chain([listen], read_listen).collect();
    let (topology, credentials) = topology(backends)?;
    let topology = TopologyConfig { own_addresses, ..topology };
    // Redis takes a password without a name only if the default user needs one, and then every client does.
    let needs_login = topology.login.as_ref().is_some_and(|login| login.username.is_none());
    let login_timeout = serving.login_timeout.or(needs_login.then_some(Duration::from_secs(60)));
    let handshake_policy = HandshakePolicy {
        treats_clients_as_local: serving.treat_clients_as_local.unwrap_or_default(),
        ..handshake_policy(serving.tls.handshake_timeout, login_timeout)?
    };
    let admin_listen =
        serving.admin_listen.map(|text| listen_address("--admin-listen", &text)).transpose()?;
    // Without /readyz, nobody could notice the delay and steer clients away.
    let default_delay = Duration::from_secs(if admin_listen.is_some() { 2 } else { 0 });
    Ok(ProxySettings {
        hold_timeout: serving.hold_timeout,
        topology,
        credentials: Credentials { listener: ListenerTls::read(serving.tls)?, ..credentials },
        handshake_policy,
        listen,
        read_listen,
        admin_listen,
        max_clients: serving.max_clients.map(NonZeroUsize::get),
        threads: threads(serving.threads)?,
        durability: serving.durability.unwrap_or_default(),
        live_durability,
        share: serving.share.unwrap_or_default(),
        drain_delay: serving.drain_delay.unwrap_or(default_delay),
        drain_timeout: serving.drain_timeout.unwrap_or(Duration::from_secs(5)),
        log_format: serving.log_format.unwrap_or_default(),
        log_level: serving.log_level.unwrap_or_default(),
    })
}

pub fn threads(wanted: Option<NonZeroUsize>) -> Result<usize> {
    let threads = wanted.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    ensure!(
        threads <= MAX_THREADS,
        "--threads is too high; use at most {MAX_THREADS}, and usually one for each core"
    );
    Ok(threads)
}

pub fn for_status(backends: BackendFlags) -> Result<(TopologyConfig, Transport)> {
    let (config, credentials) =
        topology(complete(ProxyFlags { serving: ServingFlags::default(), backends })?.backends)?;
    need_servers(&config).map(|()| (config, credentials.transport))
}

fn need_servers(config: &TopologyConfig) -> Result<()> {
    ensure!(
        !config.backends.is_empty() || !config.sentinels.is_empty(),
        "no Redis to watch; give --backend HOST:PORT or --sentinel HOST:PORT"
    );
    Ok(())
}

pub fn handshake_policy(
    handshake_timeout: Option<Duration>,
    login_timeout: Option<Duration>,
) -> Result<HandshakePolicy> {
    let handshake_timeout = handshake_timeout.unwrap_or(HandshakePolicy::default().handshake_timeout);
    ensure!(
        !handshake_timeout.is_zero(),
        "--handshake-timeout would refuse every client; use a time such as 5s"
    );
    Ok(HandshakePolicy {
        handshake_timeout,
        login_timeout: login_timeout.filter(|time| !time.is_zero()),
        ..HandshakePolicy::default()
    })
}

fn complete(mut flags: ProxyFlags) -> Result<ProxyFlags> {
    if let Some(path) = flags.backends.config.clone() {
        // A password in the environment wins over a password file that only the file names.
        let keep_unset = |variable: &str, file: &Option<_>| {
            file.is_none() && password::from_environment(variable).is_some()
        };
        let redis = keep_unset(password::REDIS.variable, &flags.backends.password_file);
        let sentinel = keep_unset(password::SENTINEL.variable, &flags.backends.sentinel_password_file);
        file::fill(&mut flags, &path)?;
        flags.backends.password_file.take_if(|_| redis);
        flags.backends.sentinel_password_file.take_if(|_| sentinel);
    }
    Ok(flags)
}

fn topology(flags: BackendFlags) -> Result<(TopologyConfig, Credentials)> {
    let servers = without_login(&flags)?;
    let (login, file) = password::REDIS.login(flags.username, flags.password_file)?;
    let (sentinel_login, sentinel_file) =
        password::SENTINEL.login(flags.sentinel_username, flags.sentinel_password_file)?;
    let files = [(ServerKind::Redis, file), (ServerKind::Sentinel, sentinel_file)].into_iter();
    let logins = files.filter_map(|(server, file)| Some((server, file?))).collect();
    let (transport, backends) = (Transport::default(), BackendTls::read(flags.tls)?);
    backends.as_ref().map(|backends| backends.secure(&transport)).transpose()?;
    let credentials = Credentials { transport, logins, backends, listener: None };
    Ok((TopologyConfig { login, sentinel_login, ..servers }, credentials))
}

pub fn without_login(flags: &BackendFlags) -> Result<TopologyConfig> {
    let (backends, sentinels) =
        (endpoints("--backend", &flags.backend)?, endpoints("--sentinel", &flags.sentinel)?);
    let default = TopologyConfig::default();
    let suspect_after = flags.suspect_after.unwrap_or(default.suspect_after);
    ensure!(
        suspect_after >= Duration::from_millis(10),
        "--suspect-after would suspect healthy servers; use 10ms or more"
    );
    Ok(TopologyConfig {
        backends,
        sentinels,
        master_name: flags.master_name.clone().filter(|name| !name.is_empty()).unwrap_or(default.master_name),
        suspect_after,
        max_replica_lag: flags.max_replica_lag.unwrap_or(default.max_replica_lag),
        ..default
    })
}

fn endpoints(flag: &str, texts: &[String]) -> Result<Vec<Endpoint>> {
    // A comma may have cut a URL in two, leaving part of its password without a telltale.
    let has_url = texts.iter().any(|text| text.parse::<Endpoint>() == Err(EndpointError::Url));
    ensure!(!has_url, "bad {flag}: {}", EndpointError::Url);
    // Some clients write "host:6379,password=...", so only the first entry is safe to repeat.
    let parse = |(index, text): (usize, &String)| {
        let shown = if index == 0 && is_safe_to_show(text) {
            format!("{text:?}")
        } else {
            format!("number {}", index + 1)
        };
        text.parse().map_err(|error| anyhow!("bad {flag} {shown}: {error}"))
    };
    texts.iter().filter(|text| !text.trim().is_empty()).enumerate().map(parse).collect()
}

fn listen_address(flag: &str, text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let shown = if is_safe_to_show(text) { text } else { MASK };
    // ":6379" means every interface, as it does to HAProxy.
    let full =
        if text.starts_with(':') && !text.starts_with("::") { format!("0.0.0.0{text}") } else { text.into() };
    let found =
        (!text.contains('@')).then(|| full.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)).flatten();
    found.with_context(|| {
        format!("bad {flag} {shown:?}: write an address of this machine, such as 127.0.0.1:6379 or [::]:6379")
    })
}
