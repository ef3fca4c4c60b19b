//! Starts and stops the proxy of one Redis, for `rolecall proxy` and `rolecall attach`.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use rolecall_api::text::or_default;
use rolecall_controller::dataplane::attach::{AttachOptions, Attachment};
use rolecall_controller::dataplane::fleet::ProxyReport;
use rolecall_proxy::failover::AdminAccess;
use rolecall_proxy::proxy::Proxy;
use rolecall_proxy::relay::{Relay, Workers};
use rolecall_proxy::routing::ProxyPort;
use rolecall_proxy::topology::Status;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::{info, warn};

use super::admin::{AdminServer, StatusSource};
use super::restart::Restart;
use super::startup::capacity;
use super::{admin, memory};
use crate::config::ProxySettings;
use crate::config::credentials::{CredentialState, Credentials};
use crate::logging;
use crate::signals::{Signals, StopReason};

pub async fn serve(settings: ProxySettings, attach: Option<AttachPlan>) -> Result<()> {
    let mut restart = Restart::prepare()?;
    logging::start(settings.log_format, settings.log_level)?;
    memory::give_back_when_free()?;
    let mut signals = Signals::catch()?;
    // People send SIGHUP to make a proxy reload. It must not drop every client instead.
    let _hang_up = signal(SignalKind::hangup())?;

    let [master, reads, admin] = restart.listeners.open([
        ("--listen", Some(settings.listen)),
        ("--read-listen", settings.read_listen),
        ("--admin-listen", settings.admin_listen),
    ])?;
    let capacity = capacity(settings.threads, settings.max_clients)?;
    let shown = |listener: Option<&TcpListener>| listener?.local_addr().ok().map(tracing::field::display);
    info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = shown(master.as_ref()),
        read_listen = shown(reads.as_ref()),
        admin_listen = shown(admin.as_ref()),
        threads = capacity.threads,
        max_clients = capacity.max_clients,
        durability = %settings.durability,
        share = settings.share,
        tls = settings.credentials.listener.is_some(),
        backend_tls = settings.credentials.backends.is_some(),
        "listening"
    );
    warn_of_mistakes(&settings);

    let workers = Workers::start(capacity).context("cannot start the relay threads; lower --threads")?;
    let (_, access) = watch::channel(Some(AdminAccess::from(&settings.topology)));
    let transport = settings.credentials.transport.clone();
    let proxy = Proxy::new(transport, settings.topology, access, settings.hold_timeout, Arc::new(workers));
    let (monitor, relay) = (&proxy.monitor, proxy.relay.clone());
    relay.set_durability(settings.durability);
    settings.live_durability.map(|it| it.follow(relay.clone())).transpose()?;
    let attachment = OptionFuture::from(attach.map(|AttachPlan(options, peers)| {
        Attachment::start(options, monitor.config(), monitor.status(), peers)
    }))
    .await
    .transpose()?;
    relay.set_sharing(settings.share);
    let state = settings.credentials.follow(relay.clone(), settings.handshake_policy, monitor.status())?;

    let stopping = Arc::new(AtomicBool::new(false));
    let status = monitor.status();
    let source = Arc::new(Standalone { status, state, relay: relay.clone(), attachment: attachment.clone() });
    let serve_until_stopped = async {
        restart.wait_until_fit(source.status.clone()).await?;
        let admin = admin.map(|listener| admin::start(listener, source, stopping.clone())).transpose()?;
        for (listener, port) in [(master, ProxyPort::Master), (reads, ProxyPort::Read)] {
            listener.map(|listener| relay.serve(listener, port)).transpose()?;
        }
        restart.announce_ready();

        let signal = tokio::select! {
            signal = signals.next() => signal,
            () = restart.until_replaced(), if attachment.is_none() => StopReason::Replaced,
        };
        // After a restart the address stays ready, and the new process answers for it.
        stopping.store(signal != StopReason::Replaced, Ordering::Relaxed);
        let admin =
            OptionFuture::from(admin.filter(|_| signal == StopReason::Replaced).map(AdminServer::hand_over));
        let has_left_services =
            OptionFuture::from(attachment.as_deref().map(Attachment::leave_services)).await;
        info!(clients = relay.stats().open, has_left_services, "draining");
        let drain = async { _ = tokio::join!(relay.drain(settings.drain_timeout), admin) };
        signals.drain(signal, settings.drain_delay, settings.drain_timeout, drain).await;
        info!(clients_cut_off = relay.stats().open, "stopped");
        Ok(())
    };
    let probe = async {
        OptionFuture::from(attachment.as_deref().map(Attachment::has_servers)).await;
        proxy.run().await
    };

    // These are not tasks of their own, so that a panic in one ends the process instead of freezing the routes.
    tokio::select! {
        never = probe => match never {},
        outcome = serve_until_stopped => outcome,
    }
}

struct Standalone {
    status: watch::Receiver<Status>,
    state: watch::Receiver<CredentialState>,
    relay: Arc<Relay>,
    attachment: Option<Arc<Attachment>>,
}

impl StatusSource for Standalone {
    /// A proxy stays ready through a failover: if every proxy left its load balancer, none could hold clients.
    fn readiness(&self) -> Result<()> {
        let status = self.status.borrow();
        let can_hold =
            status.has_served && status.seconds_without_master < self.relay.stats().hold_timeout_seconds;
        if status.is_serving() {
            let is_listed = self.attachment.as_ref().is_none_or(|it| it.was_listed());
            ensure!(is_listed, "it has yet to list itself in the Services; see its log");
        } else {
            ensure!(can_hold, "no master serves: {}", or_default(&status.reason, "no server is known yet"));
        }
        Ok(())
    }

    fn reports(&self) -> Vec<ProxyReport> {
        vec![ProxyReport {
            name: String::new(),
            status: self.status.borrow().clone(),
            relay: self.relay.clone(),
            expiries: self.state.borrow().expiries.clone(),
        }]
    }

    fn watched_files(&self) -> Vec<(&'static str, bool)> {
        self.state.borrow().files.clone()
    }

    fn is_leader(&self) -> Option<bool> {
        None
    }
}

fn warn_of_mistakes(settings: &ProxySettings) {
    let topology = &settings.topology;
    let is_public =
        [settings.listen].iter().chain(&settings.read_listen).any(|address| !address.ip().is_loopback());
    let Credentials { listener, backends, .. } = &settings.credentials;
    let checks_clients = listener.as_ref().is_some_and(|it| it.clients.is_some());
    if is_public && !checks_clients && backends.as_ref().is_some_and(|it| it.certificate.is_some()) {
        warn!(
            "clients need no certificate here, and reach Redis with the proxy's; if Redis relies on certificates, give --tls-client-ca-file"
        );
    } else if is_public && !checks_clients && topology.login.is_none() {
        warn!(
            "no password: unless Redis is in protected mode, whoever reaches this proxy can use it; set one, or listen on loopback"
        );
    }
    if is_public && settings.handshake_policy.treats_clients_as_local {
        warn!(
            "--treat-clients-as-local: protected mode and the `local` settings of a Redis on this machine stop no client"
        );
    }
    let mut logins = topology.login.iter().chain(&topology.sentinel_login);
    let looks_mistyped = |bytes: &[u8]| {
        bytes.starts_with("\u{feff}".as_bytes()) || bytes.last().is_some_and(u8::is_ascii_whitespace)
    };
    if logins.any(|login| looks_mistyped(login.password.expose())) {
        warn!(
            "a password starts with a byte-order mark or ends in white space, which counts as part of it; if it is refused, remove that"
        );
    }
}

/// All that attach mode needs to start, except the monitor.
pub struct AttachPlan(pub AttachOptions, pub TcpListener);
