//! Keeps a standalone proxy's passwords and certificates in step with their files.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rolecall_proxy::relay::{HandshakePolicy, Relay};
use rolecall_proxy::topology::Status;
use rolecall_redis::error::ServerKind;
use rolecall_redis::login::Login;
use rolecall_redis::transport::Transport;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::watched_file::Followed;
use crate::config::tls::{BackendTls, ListenerTls};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const TRIAL: Duration = Duration::from_secs(2);

pub struct Credentials {
    pub transport: Transport,
    pub logins: Vec<(ServerKind, Followed<Login>)>,
    pub backends: Option<BackendTls>,
    pub listener: Option<ListenerTls>,
}

/// The state of the credentials, for the metrics.
#[derive(Clone, Default)]
pub struct Standing {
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
    ) -> Result<watch::Receiver<Standing>> {
        self.put_in_force(&relay, &handshake_policy)?;
        let (sender, standing) = watch::channel(self.standing());
        let runtime = Handle::current();
        thread::Builder::new().name("credentials".into()).spawn(move || {
            loop {
                thread::sleep(LOOK_EVERY);
                if self.refresh(&runtime, &status)
                    && let Err(error) = self.put_in_force(&relay, &handshake_policy)
                {
                    warn!("cannot use the new certificates: {error:#}");
                }
                sender.send_replace(self.standing());
            }
        })?;
        Ok(standing)
    }

    /// Reads the files again, and returns whether a certificate has changed.
    fn refresh(&mut self, runtime: &Handle, status: &watch::Receiver<Status>) -> bool {
        for (server, login) in &mut self.logins {
            if login.refresh() {
                self.transport.prefer(*server, login.value.clone());
            }
        }
        let listener = self
            .listener
            .as_mut()
            .is_some_and(|it| it.certificate.refresh() | it.clients.as_mut().is_some_and(Followed::refresh));
        let trial = |connector| {
            let master = status.borrow().master.as_ref()?.address;
            runtime
                .block_on(async { timeout(TRIAL, self.transport.try_certificate(connector, master)).await })
                .ok()?
        };
        let backends = self.backends.as_mut().is_some_and(|it| it.refresh(trial));
        listener || backends
    }

    fn put_in_force(&self, relay: &Relay, handshake_policy: &HandshakePolicy) -> Result<()> {
        let tls = self.listener.as_ref().map(ListenerTls::acceptor).transpose()?;
        relay.set_handshake_policy(HandshakePolicy { tls, ..handshake_policy.clone() });
        self.backends.as_ref().map_or(Ok(()), |backends| backends.secure(&self.transport))
    }

    fn standing(&self) -> Standing {
        let (listener, backends) = (self.listener.as_ref(), self.backends.as_ref());
        let certificates = [
            ("server", listener.map(|it| &it.certificate)),
            ("backend_client", backends.and_then(|it| it.certificate.as_ref())),
        ];
        let authorities = [
            ("client_ca", listener.and_then(|it| it.clients.as_ref())),
            ("ca", backends.map(|it| &it.servers)),
        ];
        let mut standing = Standing::default();
        for (name, certificate) in certificates.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            standing.add(certificate).expiries.push((name, certificate.value.expires()));
        }
        for (name, authorities) in authorities.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            standing.add(authorities).expiries.push((name, authorities.value.expires()));
        }
        self.logins.iter().for_each(|(_, login)| _ = standing.add(login));
        standing
    }
}

impl Standing {
    fn add<T>(&mut self, followed: &Followed<T>) -> &mut Self {
        self.files.push((followed.flag, followed.is_failing()));
        self
    }
}
