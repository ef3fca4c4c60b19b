//! Asks and commands an instance's servers as its admin user.
//!
//! Each function opens a connection of its own, so no state, such as an open transaction, carries over to the next.

use std::net::SocketAddr;

use futures::future::join_all;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::tls::NOTE_USER;
use rolecall_api::stored::users::{User, Users};
use rolecall_redis::client::AdminClient;
use rolecall_redis::error::{Problem, RedisError, RedisResult, ServerKind};
use rolecall_redis::info::ServerInfo;
use rolecall_redis::reply::{Reply, field, items, text};
use rolecall_redis::sentinel::{self, SentinelView};
use rolecall_redis::transport::Transport;

use super::{SentinelState, TopologySnapshot};

const INFO_SECTIONS: [&str; 1] = ["default"];

impl TopologySnapshot {
    pub async fn take(membership: &Membership, users: &Users) -> Self {
        let servers = membership.addresses(Component::Redis).into_iter();
        let servers = servers.map(|address| ask_with_min_replicas(address, users));
        let sentinels = membership.addresses(Component::Sentinel).into_iter();
        let sentinels = sentinels.map(|address| ask_sentinel(address, &membership.master_name, users));
        let (servers, sentinels) = tokio::join!(join_all(servers), join_all(sentinels));
        Self { servers, sentinels }
    }
}

pub async fn ask_server(address: SocketAddr, users: &Users) -> RedisResult<ServerInfo> {
    client(address, Component::Redis, users)?.server_info(&INFO_SECTIONS).await.map_err(coarsen)
}

/// INFO counts a master's good replicas, but does not say how many it needs.
async fn ask_with_min_replicas(address: SocketAddr, users: &Users) -> RedisResult<ServerInfo> {
    const SETTING: &str = "min-replicas-to-write";
    let mut client = client(address, Component::Redis, users)?;
    let mut server = client.server_info(&INFO_SECTIONS).await.map_err(coarsen)?;
    if server.claims_master() && server.usage.good_replicas.is_some() {
        let reply = client.ask(&["CONFIG", "GET", SETTING]).await;
        server.usage.min_replicas = reply.ok().and_then(|reply| field(&reply, SETTING)?.parse().ok());
    }
    Ok(server)
}

pub async fn ask_sentinel(address: SocketAddr, name: &str, users: &Users) -> RedisResult<SentinelState> {
    let mut commands = sentinel::queries(name).to_vec();
    commands.push(vec!["SENTINEL", "MASTERS"]);
    let mut replies = client(address, Component::Sentinel, users)?.call(&commands).await.map_err(coarsen)?;
    let masters = RedisError::check(replies.pop().unwrap_or(Reply::Null), b"SENTINEL")
        .map_err(|error| error.diagnose("SENTINEL", ServerKind::Sentinel))?;
    let mut state = SentinelState::default();
    for master in items(&masters) {
        match field(master, "name").unwrap_or_default() {
            other if other != name => state.other_names.push(other.into()),
            _ => state.view = Some(SentinelView::from_replies(name, &replies)?),
        }
    }
    Ok(state)
}

/// Returns the certificate that the server presents, and its [note](rolecall_api::stored::tls::Tls::note). It
/// returns `None` if TLS with that server fails.
pub async fn ask_tls(
    address: SocketAddr,
    component: Component,
    users: &Users,
) -> RedisResult<Option<(Vec<u8>, String)>> {
    fn all_text(reply: &Reply) -> String {
        text(reply).map_or_else(|| items(reply).iter().map(all_text).collect(), Into::into)
    }
    let mut client = client(address, component, users)?;
    let user = match client.ask(&["ACL", "GETUSER", NOTE_USER]).await {
        Err(RedisError::Unusable(Problem::Tls(_))) => return Ok(None),
        reply => reply.map_err(coarsen)?,
    };
    let certificate = client.connection().and_then(|it| it.peer_certificate()).unwrap_or_default();
    Ok(Some((certificate.into(), all_text(&user))))
}

/// Sends the commands in one write, and returns the last reply if none fails.
pub async fn command(
    address: SocketAddr,
    component: Component,
    users: &Users,
    commands: &[&[&str]],
) -> RedisResult<Reply> {
    let mut replies = client(address, component, users)?.ask_all(commands).await.map_err(coarsen)?;
    Ok(replies.pop().unwrap_or(Reply::Null))
}

pub async fn follow(replica: SocketAddr, master: SocketAddr, users: &Users) -> RedisResult<Reply> {
    let (ip, port) = (master.ip().to_string(), master.port().to_string());
    command(replica, Component::Redis, users, &[&["REPLICAOF", &ip, &port]]).await
}

fn client(address: SocketAddr, component: Component, users: &Users) -> RedisResult<AdminClient> {
    let (kind, user) = match component {
        Component::Redis => (ServerKind::Redis, User::Admin),
        Component::Sentinel => (ServerKind::Sentinel, User::SentinelAdmin),
    };
    let local_socket = users.local_socket.clone().filter(|_| address.ip().is_loopback());
    let transport = match local_socket {
        Some(_) => Transport::default(),
        None => users.transport().map_err(|error| RedisError::Other(error.to_string()))?.clone(),
    };
    let mut client = AdminClient::new(&transport, address, kind, Some(users.login(user)));
    client.local_socket = local_socket;
    Ok(client)
}

/// Reports a busy server and a closed connection as [`RedisError::Silent`]. All three may hide a live server, so
/// the planners must treat them alike, and the status should not flap between them.
fn coarsen(error: RedisError) -> RedisError {
    match error {
        RedisError::Busy | RedisError::Closed => RedisError::Silent,
        other => other,
    }
}
