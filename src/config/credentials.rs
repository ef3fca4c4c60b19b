//! Keeps a standalone proxy's passwords and certificates in step with their files.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rolecall_proxy::relay::{HandshakePolicy, Relay};
use rolecall_proxy::topology::Status;
use rolecall_redis::error::ServerKind;
use rolecall_redis::login::Login;
use rolecall_redis::tls::{Authorities, Certificate};
use rolecall_redis::transport::Transport;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::watched_file::{RELOAD_INTERVAL, WatchedFile};
use crate::config::tls::{BackendTls, ListenerTls};

const CERTIFICATE_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Credentials {
    pub transport: Transport,
    pub logins: Vec<(ServerKind, WatchedFile<Login>)>,
    pub backends: Option<BackendTls>,
    pub listener: Option<ListenerTls>,
}

/// The state of the credentials, for the metrics.
#[derive(Clone, Default)]
pub struct CredentialState {
    /// The time at which each certificate expires, by the certificate's use.
    pub expiries: Vec<(&'static str, SystemTime)>,
    /// Whether each flag's file is broken.
    pub files: Vec<(&'static str, bool)>,
}

impl Credentials {
    /// Watches the files on a thread of its own, because a file system may hang.
    pub fn follow(
        mut self,
        relay: Arc<Relay>,
        handshake_policy: HandshakePolicy,
        status: watch::Receiver<Status>,
    ) -> Result<watch::Receiver<CredentialState>> {
        self.apply(&relay, &handshake_policy)?;
        let (sender, state) = watch::channel(self.state());
        let runtime = Handle::current();
        thread::Builder::new().name("credentials".into()).spawn(move || {
            loop {
                thread::sleep(RELOAD_INTERVAL);
                if self.refresh(&runtime, &status)
                    && let Err(error) = self.apply(&relay, &handshake_policy)
                {
                    warn!("cannot use the new certificates: {error:#}");
                }
                sender.send_replace(self.state());
            }
        })?;
        Ok(state)
    }

    /// Reads the files again, and returns whether a certificate has changed.
    fn refresh(&mut self, runtime: &Handle, status: &watch::Receiver<Status>) -> bool {
        for (server, login) in &mut self.logins {
            if login.refresh() {
                self.transport.prefer(*server, login.value.clone());
            }
        }
        let listener = self.listener.as_mut().is_some_and(|it| {
            it.certificate.refresh() | it.clients.as_mut().is_some_and(WatchedFile::refresh)
        });
        let trial = |connector| {
            let master = status.borrow().master.as_ref()?.address;
            let attempt = self.transport.try_certificate(connector, master);
            runtime.block_on(async { timeout(CERTIFICATE_CHECK_TIMEOUT, attempt).await }).ok()?
        };
        let backends = self.backends.as_mut().is_some_and(|it| it.refresh(trial));
        listener || backends
    }

    fn apply(&self, relay: &Relay, handshake_policy: &HandshakePolicy) -> Result<()> {
        let tls = self.listener.as_ref().map(ListenerTls::acceptor).transpose()?;
        relay.set_handshake_policy(HandshakePolicy { tls, ..handshake_policy.clone() });
        self.backends.as_ref().map_or(Ok(()), |backends| backends.secure(&self.transport))
    }

    fn state(&self) -> CredentialState {
        let (listener, backends) = (self.listener.as_ref(), self.backends.as_ref());
        let mut state = CredentialState::default();
        state.add("server", listener.map(|it| &it.certificate), Certificate::expires);
        state.add("backend_client", backends.and_then(|it| it.certificate.as_ref()), Certificate::expires);
        state.add("client_ca", listener.and_then(|it| it.clients.as_ref()), Authorities::expires);
        state.add("ca", backends.map(|it| &it.servers), Authorities::expires);
        state.files.extend(self.logins.iter().map(|(_, login)| (login.flag, login.is_failing())));
        state
    }
}

impl CredentialState {
    fn add<T>(&mut self, name: &'static str, file: Option<&WatchedFile<T>>, expires: fn(&T) -> SystemTime) {
        self.files.extend(file.map(|file| (file.flag, file.is_failing())));
        self.expiries.extend(file.map(|file| (name, expires(&file.value))));
    }
}
