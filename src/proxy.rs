//! `rolecall proxy`: start-up and shutdown.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use rolecall_proxy::relay::{self, Capacity, DEFAULT_MAX_CLIENTS, Relay, Workers};
use rolecall_proxy::routes::Port;
use rolecall_proxy::topology::Monitor;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::admin::Admin;
use crate::cli::ProxyFlags;
use crate::config::{self, ProxySettings};
use crate::logging;
use crate::prometheus::Prometheus;
use crate::signals::{Signals, Stop};

pub async fn run(flags: ProxyFlags) -> Result<ExitCode> {
    let settings = config::for_proxy(flags)?;
    logging::start(settings.log_format, settings.log_level)?;
    let mut signals = Signals::catch()?;
    // People send SIGHUP to make a proxy reload. It must not drop every client instead.
    let _hang_up = signal(SignalKind::hangup())?;

    let master = bind("--listen", settings.listen)?;
    let reads = settings.read_listen.map(|address| bind("--read-listen", address)).transpose()?;
    let admin = settings.admin_listen.map(|address| bind("--admin-listen", address)).transpose()?;
    let capacity = capacity(&settings)?;
    let shown = |listener: Option<&TcpListener>| listener?.local_addr().ok().map(tracing::field::display);
    info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = shown(Some(&master)),
        read_listen = shown(reads.as_ref()),
        admin_listen = shown(admin.as_ref()),
        threads = capacity.threads,
        max_clients = capacity.max_clients,
        "listening"
    );
    warn_of_mistakes(&settings);

    let monitor = Monitor::new(settings.topology.clone());
    let workers = Workers::start(capacity).context("cannot start the relay threads; lower --threads")?;
    let relay = Arc::new(Relay::new(settings.relay, monitor.routing(), Arc::new(workers)));
    relay.serve(master, Port::Master)?;
    reads.map(|listener| relay.serve(listener, Port::Read)).transpose()?;

    let stopping = Arc::new(AtomicBool::new(false));
    if let Some(listener) = admin {
        let admin = Admin {
            status: monitor.status(),
            relay: relay.clone(),
            prometheus: Prometheus::install()?,
            hold_timeout: settings.relay.hold_timeout,
            stopping: stopping.clone(),
        };
        tokio::spawn(admin.serve(tokio::net::TcpListener::from_std(listener)?));
    }

    // Not a task of its own, so that a panic in it ends the process instead of freezing the routes.
    tokio::select! {
        never = monitor.run() => match never {},
        () = stop_on_signal(&mut signals, &settings, &relay, &stopping) => Ok(ExitCode::SUCCESS),
    }
}

async fn stop_on_signal(
    signals: &mut Signals,
    settings: &ProxySettings,
    relay: &Relay,
    stopping: &AtomicBool,
) {
    let signal = signals.next().await;
    stopping.store(true, Ordering::Relaxed);
    info!(clients = relay.stats().open, "draining");
    let drain = async {
        if signal == Stop::Terminate {
            sleep(settings.drain_delay).await;
        }
        timeout(settings.drain_timeout, relay.drain()).await
    };
    tokio::select! {
        _ = drain => {}
        _ = signals.next() => {}
    }
    info!(clients_cut_off = relay.stats().open, "stopped");
}

fn bind(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    relay::listen(address).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "the port is already in use; stop what listens there, or choose another"
            }
            io::ErrorKind::AddrNotAvailable => {
                "this machine has no such address; use one of its own, or 0.0.0.0,"
            }
            io::ErrorKind::PermissionDenied => "permission denied; choose a port above 1023",
            _ => &format!("{error}; choose another address"),
        };
        anyhow!("cannot listen on {address}: {advice} with {flag}")
    })
}

fn capacity(settings: &ProxySettings) -> Result<Capacity> {
    let (limit, wanted) = (relay::raise_file_limit(), settings.max_clients.unwrap_or(DEFAULT_MAX_CLIENTS));
    let needed = Capacity::files_needed(settings.threads, wanted);
    let capacity = Capacity::plan(settings.threads, wanted, limit).with_context(|| {
        format!("the open-file limit of {limit} leaves no room for clients; raise it to {needed} (ulimit -n)")
    })?;
    if settings.max_clients.is_some() && capacity.max_clients < wanted {
        let allowed = capacity.max_clients;
        warn!(
            "the open-file limit of {limit} allows {allowed} clients, not --max-clients {wanted}; raise it to {needed} (ulimit -n)"
        );
    }
    Ok(capacity)
}

fn warn_of_mistakes(settings: &ProxySettings) {
    let topology = &settings.topology;
    let is_public =
        [settings.listen].iter().chain(&settings.read_listen).any(|address| !address.ip().is_loopback());
    if is_public && topology.login.is_none() {
        warn!(
            "no password: whoever reaches this proxy reaches Redis, even in protected mode; set one, or listen on loopback"
        );
    }
    let mut logins = topology.login.iter().chain(&topology.sentinel_login);
    if logins.any(|login| login.password.expose().starts_with("\u{feff}".as_bytes())) {
        warn!(
            "a password starts with a byte-order mark, which counts as part of it; save its file without one"
        );
    }
}
