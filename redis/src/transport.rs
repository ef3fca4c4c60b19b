//! How the servers are reached. Every copy of a transport follows its changes, from the next connection on.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use tracing::warn;

use crate::client::{AdminConnection, ControlError, Reply};
use crate::error::{Problem, ServerKind};
use crate::locality::Locality;
use crate::login::Login;
use crate::socket::{self, Peer};
use crate::stream::Stream;
use crate::tls::{Connector, Failure};

const MAX_NEWER_LOGINS: usize = 3;

/// Plain TCP by default.
#[derive(Clone, Default)]
pub struct Transport(Arc<Settings>);

#[derive(Default)]
struct Settings {
    /// By [`ServerKind`].
    connectors: [ArcSwapOption<Connector>; 2],
    /// The latest first.
    newer_logins: [ArcSwap<Vec<Login>>; 2],
    /// The DNS name that led to each address.
    names: ArcSwap<BTreeMap<SocketAddr, String>>,
}

impl Transport {
    /// The same for Redis and Sentinel.
    pub fn new(connector: Option<Connector>) -> Self {
        let transport = Self::default();
        transport.secure_all(connector);
        transport
    }

    pub fn secure(&self, server: ServerKind, connector: Option<Connector>) {
        self.0.connectors[server as usize].store(connector.map(Arc::new));
    }

    pub fn secure_all(&self, connector: Option<Connector>) {
        self.secure(ServerKind::Redis, connector.clone());
        self.secure(ServerKind::Sentinel, connector);
    }

    /// Logs in with this from now on. Earlier ones are still tried, since servers get a new password one by one.
    pub fn prefer(&self, server: ServerKind, login: Login) {
        self.0.newer_logins[server as usize].rcu(|earlier| {
            let others = earlier.iter().filter(|it| **it != login);
            [&login].into_iter().chain(others).take(MAX_NEWER_LOGINS).cloned().collect::<Vec<_>>()
        });
    }

    /// A connection of our own, logged in. The caller sets the deadline.
    pub async fn open(
        &self,
        address: SocketAddr,
        server: ServerKind,
        login: Option<&Login>,
    ) -> Result<AdminConnection, ControlError> {
        let mut connection = AdminConnection::connect(address, server).await?;
        connection.shake_hands(self, address).await?;
        self.log_in(&mut connection, server, login).await?;
        Ok(connection)
    }

    pub async fn log_in(
        &self,
        connection: &mut AdminConnection,
        server: ServerKind,
        login: Option<&Login>,
    ) -> Result<(), ControlError> {
        let newer = self.0.newer_logins[server as usize].load_full();
        let mut outcome = connection.log_in(newer.first().or(login)).await;
        let earlier: Vec<_> = newer.iter().chain(login).skip(1).collect();
        for login in earlier {
            if matches!(outcome, Err(ControlError::Problem(Problem::WrongPassword(_)))) {
                outcome = connection.log_in(Some(login)).await;
                if outcome.is_ok() {
                    warn!(
                        server = server.name(),
                        "a server takes only an earlier password; give it the new one"
                    );
                }
            }
        }
        outcome
    }

    /// A connection for clients. The caller sets the deadline.
    pub async fn dial(&self, address: SocketAddr, locality: Locality) -> io::Result<Stream> {
        let tcp = socket::connect_from(locality.source_for(address)?, address, Peer::Backend).await?;
        let mut connection = AdminConnection::over(tcp.into(), ServerKind::Redis);
        connection.shake_hands(self, address).await.map_err(io::Error::other)?;
        self.shed_login(&mut connection, ServerKind::Redis).await.map_err(io::Error::other)?;
        Ok(connection.into_stream())
    }

    /// Like [`Self::dial`], and ends only when Redis has taken the connection from its listen queue.
    pub async fn dial_until_accepted(&self, address: SocketAddr, client: Locality) -> io::Result<Stream> {
        let stream = self.dial(address, client).await?;
        if stream.plain().is_none() {
            return Ok(stream);
        }
        let mut connection = AdminConnection::over(stream, ServerKind::Redis);
        // RESET needs no login and changes nothing on a new connection.
        match connection.call([&["RESET"]]).await {
            Ok([Reply::SimpleString(_)]) => Ok(connection.into_stream()),
            // Redis may be turning the connection away, and then the client must hear why.
            _ => self.dial(address, client).await,
        }
    }

    /// Says why that Redis would refuse the client certificate of this connector.
    pub async fn try_certificate(&self, connector: Connector, redis: SocketAddr) -> Option<Failure> {
        let trial = Self::new(Some(connector));
        trial.0.names.store(self.0.names.load_full());
        Failure::within(&trial.dial(redis, Locality::Local).await.err()?)
            .filter(|it| *it == Failure::RefusesCertificate)
    }

    /// With `tls-auth-clients-user`, our certificate has logged the connection in, and would so log in any client.
    pub async fn shed_login(
        &self,
        connection: &mut AdminConnection,
        server: ServerKind,
    ) -> Result<(), ControlError> {
        if server == ServerKind::Sentinel || self.connector(server).is_none_or(|it| !it.may_log_in) {
            return Ok(());
        }
        match connection.call([&["RESET"]]).await? {
            // Only early releases of 6.2 answer so, and they have no such logins.
            [Reply::Error(error)] if error.starts_with("NOAUTH") || error.starts_with("NOPERM") => Ok(()),
            [reply] => connection.accept(reply, "RESET").map(drop),
        }
    }

    /// Does nothing without TLS.
    pub async fn shake_hands(
        &self,
        stream: &mut Stream,
        to: SocketAddr,
        server: ServerKind,
    ) -> io::Result<()> {
        let Some(connector) = self.connector(server) else { return Ok(()) };
        let tls = connector.begin(self.0.names.load().get(&to).map(String::as_str), to.ip());
        stream.shake_hands(tls).await
    }

    pub fn connector(&self, server: ServerKind) -> Option<Arc<Connector>> {
        self.0.connectors[server as usize].load_full()
    }

    /// An address that no name lists any more keeps its last one while it `is_watched`.
    pub fn learn_names<'a>(
        &self,
        names: impl Iterator<Item = (SocketAddr, &'a str)>,
        is_watched: impl Fn(&SocketAddr) -> bool,
    ) {
        let earlier = self.0.names.load();
        let mut all = BTreeMap::new();
        names.for_each(|(address, name)| _ = all.entry(address).or_insert_with(|| name.to_owned()));
        earlier.iter().for_each(|(address, name)| _ = all.entry(*address).or_insert_with(|| name.clone()));
        all.retain(|address, _| is_watched(address));
        if all != **earlier {
            self.0.names.store(all.into());
        }
    }
}

impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transport")
    }
}
