//! Gives a pod's server the certificates in its volume, and follows their changes.
//!
//! Redis reloads them on a command. Sentinel has no such command, so its clients end their TLS at a
//! [`TlsTerminator`].

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rolecall_api::layout::{self, TLS_FOLDER};
use rolecall_api::names::Component;
use rolecall_api::stored::tls::{NOTE_USER, Tls};
use rolecall_proxy::relay;
use rolecall_redis::error::RedisResult;
use rolecall_redis::socket;
use rolecall_servers::settings::ServerAdmin;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::pod::LocalPod;
use crate::tls_terminator::TlsTerminator;
use crate::volume::atomic_write::write_privately;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Sentinel's restart waits this long for a failover to end. A failover takes less, and the old certificates may be
/// what keeps Sentinel from seeing the master.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(30);
const RESERVED_FILES: usize = 64;

pub struct CertificateReloader<'a> {
    pod: &'a LocalPod,
    loaded: Tls,
    /// Sentinel started with these certificates, and uses them when it connects to others.
    started_with: Tls,
    due_since: Option<Instant>,
    failure: Option<String>,
    terminator: Option<(Arc<TlsTerminator>, AbortOnDropHandle<std::convert::Infallible>)>,
}

impl<'a> CertificateReloader<'a> {
    /// Returns `None` if the instance has no TLS.
    pub fn start(pod: &'a LocalPod) -> Result<Option<Self>> {
        let Some(tls) = pod.users.tls.clone() else { return Ok(None) };
        let mut terminator = None;
        if pod.component == Component::Sentinel {
            let ip = socket::any_address(pod.address().unwrap_or(pod.local).ip());
            let listener =
                relay::listen((ip, pod.local.port()).into()).context("cannot listen for Sentinel")?;
            let max_clients = relay::raise_file_limit().saturating_sub(RESERVED_FILES) / 2;
            let new = Arc::new(TlsTerminator::new(layout::SOCKET.into(), tls.acceptor()?));
            let serve = new.clone().serve(listener.try_into()?, max_clients.min(relay::DEFAULT_MAX_CLIENTS));
            terminator = Some((new, AbortOnDropHandle::new(tokio::spawn(serve))));
        }
        Ok(Some(Self {
            pod,
            loaded: tls.clone(),
            started_with: tls,
            due_since: None,
            failure: None,
            terminator,
        }))
    }

    /// Reloads the certificates as they change. When Sentinel needs a new process, it returns the terminator that has
    /// its clients, and the certificates to start it with. It is safe to cancel.
    pub async fn follow(&mut self) -> (Arc<TlsTerminator>, Tls) {
        loop {
            sleep(POLL_INTERVAL).await;
            if let Some(tls) =
                LocalPod::read().ok().and_then(|pod| pod.users.tls).filter(|tls| *tls != self.loaded)
            {
                let failure = self.load(tls).await.err().map(|error| format!("{error:#}"));
                if let Some(failure) = failure.as_ref().filter(|_| failure != self.failure) {
                    warn!("cannot load the new certificates, so the old ones stay: {failure}");
                }
                self.failure = failure;
            }
            if let Some(terminator) = self.terminator.as_ref().map(|(terminator, _)| terminator.clone())
                && needs_new_process(&self.started_with, &self.loaded)
                && self.may_restart_sentinel().await
            {
                (self.started_with, self.due_since) = (self.loaded.clone(), None);
                return (terminator, self.loaded.clone());
            }
        }
    }

    async fn load(&mut self, tls: Tls) -> Result<()> {
        self.pod.users.transport()?.secure_all(Some(tls.connector()?));
        write_files(&tls)?;
        match &self.terminator {
            Some((terminator, _)) => terminator.secure(tls.acceptor()?),
            None => reload(self.pod.server(), &tls).await?,
        }
        info!("new certificates are in force");
        self.loaded = tls;
        Ok(())
    }

    async fn may_restart_sentinel(&mut self) -> bool {
        let view = self.pod.ask_sentinel().await.ok().and_then(|it| it.view);
        view.is_none_or(|it| !it.doubts_master())
            || self.due_since.get_or_insert_with(Instant::now).elapsed() > MAX_RESTART_DELAY
    }
}

/// Sentinel's own certificate matters only to servers that ask for it.
fn needs_new_process(started_with: &Tls, now: &Tls) -> bool {
    started_with.trust_note() != now.trust_note() || (now.checks_clients && started_with.chain != now.chain)
}

pub fn write_files(tls: &Tls) -> io::Result<()> {
    let files = [("tls.crt", &tls.chain), ("tls.key", &tls.key), ("ca.crt", &tls.roots)];
    files.into_iter().try_for_each(|(name, text)| write_privately(format!("{TLS_FOLDER}/{name}"), text))
}

/// Setting any one of the files makes Redis read all three.
async fn reload(server: ServerAdmin<'_>, tls: &Tls) -> RedisResult<()> {
    let checks_clients = if tls.checks_clients { "yes" } else { "no" };
    server.tell(&["CONFIG", "SET", "tls-cert-file", &format!("{TLS_FOLDER}/tls.crt")]).await?;
    server.tell(&["CONFIG", "SET", "tls-auth-clients", checks_clients]).await?;
    server.tell(&["ACL", "SETUSER", NOTE_USER, "resetkeys", &tls.note()]).await.map(drop)
}
