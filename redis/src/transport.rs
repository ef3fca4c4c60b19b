//! Opens connections to the servers, with the TLS settings and passwords that are current.
//!
//! Certificates and passwords are rotated while rolecall runs. Every clone of a [`Transport`] follows such a change,
//! from its next connection on.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use itertools::{Itertools, chain};
use tracing::warn;

use crate::connection::AdminConnection;
use crate::error::{Problem, RedisError, RedisResult, ServerKind};
use crate::locality::Locality;
use crate::login::Login;
use crate::reply::{ErrorCode, Reply};
use crate::socket::{self, Peer};
use crate::stream::Stream;
use crate::tls::{Connector, Failure};

const MAX_NEWER_LOGINS: usize = 3;

/// The default transport is plain TCP.
#[derive(Clone, Default)]
pub struct Transport(Arc<Settings>);

#[derive(Default)]
struct Settings {
    /// This and the next are indexed by [`ServerKind`].
    connectors: [ArcSwapOption<Connector>; 2],
    /// The latest login comes first.
    newer_logins: [ArcSwap<Vec<Login>>; 2],
    /// This holds the DNS name that led to each address, which its certificate must have.
    names: ArcSwap<BTreeMap<SocketAddr, String>>,
}

impl Transport {
    /// Uses the same TLS settings for Redis and Sentinel.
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
            chain([&login], others).take(MAX_NEWER_LOGINS).cloned().collect_vec()
        });
    }

    /// Opens a connection of rolecall's own, and logs it in. The caller sets the deadline.
    pub async fn open(
        &self,
        address: SocketAddr,
        server: ServerKind,
        login: Option<&Login>,
    ) -> RedisResult<AdminConnection> {
        let mut connection = AdminConnection::connect(address, server).await?;
        self.shake_hands(&mut connection, address).await?;
        self.log_in(&mut connection, login).await?;
        Ok(connection)
    }

    pub async fn log_in(&self, connection: &mut AdminConnection, login: Option<&Login>) -> RedisResult<()> {
        let server = connection.kind;
        let newer = self.0.newer_logins[server as usize].load_full();
        let mut outcome = connection.log_in(newer.first().or(login)).await;
        let earlier: Vec<_> = newer.iter().chain(login).skip(1).collect();
        for login in earlier {
            if matches!(outcome, Err(RedisError::Unusable(Problem::WrongPassword(_)))) {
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

    /// Opens a connection for a client, which will log in by itself. The caller sets the deadline.
    pub async fn dial(&self, address: SocketAddr, locality: Locality) -> io::Result<Stream> {
        let tcp = socket::connect_from(locality.source_for(address)?, address, Peer::Backend).await?;
        let mut connection = AdminConnection::over(tcp.into(), ServerKind::Redis);
        self.shake_hands(&mut connection, address).await.map_err(io::Error::other)?;
        self.reset_login(&mut connection).await.map_err(io::Error::other)?;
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

    /// Undoes the login that our certificate gives with `tls-auth-clients-user`, which any client would inherit.
    pub async fn reset_login(&self, connection: &mut AdminConnection) -> RedisResult<()> {
        let server = connection.kind;
        if server == ServerKind::Sentinel || self.connector(server).is_none_or(|it| !it.may_log_in) {
            return Ok(());
        }
        match connection.call([&["RESET"]]).await? {
            // Only early releases of 6.2 answer so, and they have no such logins.
            [reply] if matches!(ErrorCode::of(&reply), Some(ErrorCode::NoAuth | ErrorCode::NoPerm)) => Ok(()),
            [reply] => connection.accept(reply, "RESET").map(drop),
        }
    }

    /// Runs the TLS handshake, if that kind of server needs one.
    pub async fn shake_hands(&self, connection: &mut AdminConnection, to: SocketAddr) -> RedisResult<()> {
        let Some(connector) = self.connector(connection.kind) else { return Ok(()) };
        let tls = connector.begin(self.0.names.load().get(&to).map(String::as_str), to.ip());
        connection.stream.shake_hands(tls).await.map_err(RedisError::from_stream)
    }

    pub fn connector(&self, server: ServerKind) -> Option<Arc<Connector>> {
        self.0.connectors[server as usize].load_full()
    }

    /// Records which DNS name led to each address. An address that DNS has dropped keeps its name while it is watched.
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
