//! Asks and commands an instance's servers, each time on a new connection and with a deadline.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use rolecall_api::names::Component;
use rolecall_api::stored::membership::Membership;
use rolecall_api::stored::users::{User, Users};
use rolecall_redis::client::{AdminConnection, ControlError, Reply, field, items, text};
use rolecall_redis::error::{Problem, ServerKind};
use rolecall_redis::info::needs_command_stats;
use tokio::time::timeout;

use super::{Absence, Node, Seen, Sentinel, TopologySnapshot, Watch};

const DEADLINE: Duration = Duration::from_secs(1);

impl TopologySnapshot {
    pub async fn take(membership: &Membership, users: &Users) -> Self {
        let nodes =
            membership.addresses(Component::Redis).into_iter().map(|address| survey_node(address, users));
        let sentinels = membership.addresses(Component::Sentinel).into_iter();
        let sentinels = sentinels.map(|address| ask_sentinel(address, &membership.master_name, users));
        let (nodes, sentinels) = tokio::join!(join_all(nodes), join_all(sentinels));
        Self { nodes, sentinels }
    }
}

/// Logs in as the user that may change things. The caller sets the deadline.
async fn connect(
    address: SocketAddr,
    component: Component,
    users: &Users,
) -> Result<AdminConnection, ControlError> {
    let (server, user) = match component {
        Component::Redis => (ServerKind::Redis, User::Admin),
        Component::Sentinel => (ServerKind::Sentinel, User::SentinelAdmin),
    };
    let login = users.login(user);
    let Some(socket) = users.local_socket.as_ref().filter(|_| address.ip().is_loopback()) else {
        return users.transport().map_err(io::Error::other)?.open(address, server, Some(&login)).await;
    };
    let mut connection = AdminConnection::connect_local(socket, server).await?;
    connection.log_in(Some(&login)).await?;
    Ok(connection)
}

/// The certificate that it shows, and its [note](rolecall_api::stored::tls::Tls::note). `None` if TLS with it fails.
pub async fn ask_tls(
    address: SocketAddr,
    component: Component,
    users: &Users,
) -> Seen<Option<(Vec<u8>, String)>> {
    fn all_text(reply: &Reply) -> String {
        text(reply).map_or_else(|| items(reply).iter().map(all_text).collect(), Into::into)
    }
    within_deadline(async {
        let mut connection = match connect(address, component, users).await {
            Err(ControlError::Problem(Problem::Tls(_))) => return Ok(None),
            connected => connected?,
        };
        let [user] = connection.call([&["ACL", "GETUSER", rolecall_api::stored::tls::NOTE_USER]]).await?;
        let note = all_text(&connection.accept(user, "ACL")?);
        Ok(Some((connection.peer_certificate().unwrap_or_default().into(), note)))
    })
    .await
}

/// Sends the commands in one write on a new connection, and gives the last reply if none fails.
pub async fn command<const N: usize>(
    address: SocketAddr,
    component: Component,
    users: &Users,
    commands: &[&[&str]; N],
) -> Seen<Reply> {
    within_deadline(async {
        let replies = connect(address, component, users).await?.call(*commands).await?;
        replies.into_iter().try_fold(Reply::Null, |_, reply| match reply {
            Reply::Error(error) if error.starts_with("BUSY ") => Err(ControlError::Busy),
            Reply::Error(error) => Err(io::Error::other(error).into()),
            reply => Ok(reply),
        })
    })
    .await
}

pub async fn follow(node: SocketAddr, master: SocketAddr, users: &Users) -> Seen<Reply> {
    let (ip, port) = (master.ip().to_string(), master.port().to_string());
    command(node, Component::Redis, users, &[&["REPLICAOF", &ip, &port]]).await
}

pub async fn ask_node(address: SocketAddr, users: &Users) -> Seen<Node> {
    let mut reply = command(address, Component::Redis, users, &[&["INFO"]]).await?;
    if text(&reply).is_some_and(|info| needs_command_stats(&info)) {
        reply = command(address, Component::Redis, users, &[&["INFO", "all"]]).await?;
    }
    Node::parse(&text(&reply).unwrap_or_default()).map_err(|problem| Absence::Unusable(problem.cause()))
}

/// INFO counts a master's good replicas, but does not say how many it needs.
async fn survey_node(address: SocketAddr, users: &Users) -> Seen<Node> {
    const SETTING: &str = "min-replicas-to-write";
    let mut node = ask_node(address, users).await?;
    if node.claims_master() && node.usage.good_replicas.is_some() {
        let reply = command(address, Component::Redis, users, &[&["CONFIG", "GET", SETTING]]).await;
        node.usage.min_replicas = reply.ok().and_then(|reply| field(&reply, SETTING)?.parse().ok());
    }
    Ok(node)
}

pub async fn ask_sentinel(address: SocketAddr, name: &str, users: &Users) -> Seen<Sentinel> {
    within_deadline(async {
        let mut connection = connect(address, Component::Sentinel, users).await?;
        let [masters, named, replicas, peers] = connection
            .call([
                &["SENTINEL", "MASTERS"],
                &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name],
                &["SENTINEL", "REPLICAS", name],
                &["SENTINEL", "SENTINELS", name],
            ])
            .await?;
        let mut sentinel = Sentinel::default();
        for master in items(&connection.accept(masters, "SENTINEL")?) {
            match field(master, "name").unwrap_or_default() {
                other if other != name => sentinel.other_names.push(other.into()),
                _ => {
                    sentinel.watch =
                        Some(Watch::parse(master, &named, &replicas, &peers).ok_or(Problem::NotSentinel)?)
                }
            }
        }
        Ok(sentinel)
    })
    .await
}

async fn within_deadline<T>(work: impl Future<Output = Result<T, ControlError>>) -> Seen<T> {
    timeout(DEADLINE, work).await.map_err(|_| Absence::Silent)?.map_err(|error| match error {
        ControlError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => Absence::Refused,
        ControlError::Io(error) if error.kind() == io::ErrorKind::Other => {
            Absence::Unusable(error.to_string())
        }
        ControlError::Problem(problem) => Absence::Unusable(problem.cause()),
        ControlError::Io(_) | ControlError::Closed | ControlError::Busy => Absence::Silent,
    })
}
