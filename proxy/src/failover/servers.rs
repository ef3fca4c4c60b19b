//! Connections to the members that stay open for one switchover, and what those members say.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rolecall_redis::client::{AdminConnection, ControlError, Reply, endpoint, field, has_flag, items, text};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::ServerKind;
use rolecall_redis::info;
use rolecall_redis::info::{Identity, ServerInfo};
use rolecall_redis::login::Login;
use rolecall_redis::run_id::RunId;
use rolecall_redis::transport::Transport;
use tokio::time::timeout;

use super::{AdminAccess, MemberAddresses};

pub const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("nothing listens there")]
    Refused,
    #[error("it does not answer")]
    Silent,
    #[error("it closed the connection")]
    Closed,
    #[error("the user may not run {0}")]
    Denied(String),
    #[error("it has no command {0}")]
    Unknown(String),
    #[error("{0}")]
    Other(String),
}

/// A connection that is opened when needed. One that is abandoned in mid-call is not used again.
pub struct Line {
    pub address: SocketAddr,
    transport: Transport,
    server: ServerKind,
    login: Option<Login>,
    connection: Option<AdminConnection>,
    identity: Option<Identity>,
    /// The connection has a name that matters, so another must not take its place unnoticed.
    pub is_pinned: bool,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub address: SocketAddr,
    pub info: ServerInfo,
    pub priority: u64,
    pub has_tls_1_3: bool,
    /// All that count towards `max_clients`.
    pub connections: u64,
    pub max_clients: u64,
    /// Those that are online, as they announce themselves.
    pub replicas: Vec<Endpoint>,
}

#[derive(Clone, Debug)]
pub struct Watch {
    pub id: String,
    pub master: Member,
    pub epoch: u64,
    pub down_after: Duration,
    /// It is failing over, or thinks that the master is down.
    pub is_troubled: bool,
    pub replicas: Vec<Member>,
    pub peer: Option<Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub endpoint: Endpoint,
    pub run_id: RunId,
}

pub struct Servers {
    transport: Transport,
    pub access: AdminAccess,
    pub nodes: Vec<Line>,
    pub sentinels: Vec<Line>,
}

impl Servers {
    pub fn new(transport: &Transport, members: &MemberAddresses, access: AdminAccess) -> Self {
        let lines = |addresses: &[SocketAddr], server, login: &Option<Login>| {
            addresses.iter().map(|address| Line::new(transport, *address, server, login.clone())).collect()
        };
        Self {
            nodes: lines(&members.nodes, ServerKind::Redis, &access.login),
            sentinels: lines(&members.sentinels, ServerKind::Sentinel, &access.sentinel_login),
            transport: transport.clone(),
            access,
        }
    }

    pub fn node(&mut self, address: SocketAddr) -> &mut Line {
        let index = self.nodes.iter().position(|line| line.address == address).unwrap_or_else(|| {
            self.nodes.push(self.new_line(address));
            self.nodes.len() - 1
        });
        &mut self.nodes[index]
    }

    pub fn new_line(&self, node: SocketAddr) -> Line {
        Line::new(&self.transport, node, ServerKind::Redis, self.access.login.clone())
    }
}

impl Line {
    pub fn new(transport: &Transport, address: SocketAddr, server: ServerKind, login: Option<Login>) -> Self {
        Self {
            address,
            transport: transport.clone(),
            server,
            login,
            connection: None,
            identity: None,
            is_pinned: false,
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.connection.as_ref()?.local_address()
    }

    pub fn close(&mut self) {
        self.connection = None;
    }

    pub async fn ask<W: AsRef<[u8]>>(&mut self, words: &[W]) -> Result<Reply, Fault> {
        self.ask_all(&[words]).await?.pop().ok_or(Fault::Closed)
    }

    /// In one write. The first error reply is the result.
    pub async fn ask_all<W: AsRef<[u8]>>(&mut self, commands: &[&[W]]) -> Result<Vec<Reply>, Fault> {
        let replies = self.exchange(commands, commands.len()).await?;
        let check = |(reply, command): (Reply, &&[W])| {
            let Reply::Error(error) = reply else { return Ok(reply) };
            let name = String::from_utf8_lossy(command.first().map_or(&[], AsRef::as_ref)).into_owned();
            Err(match error {
                _ if error.starts_with("NOPERM") => Fault::Denied(name),
                _ if error.starts_with("ERR unknown command") => Fault::Unknown(name),
                _ => Fault::Other(error),
            })
        };
        replies.into_iter().zip(commands).map(check).collect()
    }

    /// A server that has not restarted since FAILOVER was renamed still has it under that name.
    /// The other name may be a secret, so no fault has it.
    pub async fn failover(&mut self, name: &str, arguments: &[&str]) -> Result<Reply, Fault> {
        match self.ask(&[&[name], arguments].concat()).await {
            Err(Fault::Unknown(_)) => self.ask(&[&["FAILOVER"], arguments].concat()).await,
            Err(Fault::Denied(_)) => Err(Fault::Denied("FAILOVER".into())),
            other => other,
        }
    }

    /// For a command that has no reply.
    pub async fn tell(&mut self, words: &[&str]) -> Result<(), Fault> {
        self.exchange(&[words], 0).await.map(drop)
    }

    /// Ends when the server closes the connection.
    pub async fn lost(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.lost().await;
        }
        self.connection = None;
    }

    pub async fn node(&mut self) -> Result<Node, Fault> {
        // Someone may have closed the connection since its last use.
        let info = match self.describe().await {
            Err(Fault::Closed) => self.describe().await,
            other => other,
        }?;
        let described = self.identity.as_ref().and_then(|identity| identity.describe(&info));
        let online = info::records(&info, "slave").filter(|replica| replica.get("state") == Some(&"online"));
        let number = |name| info::number(&info, name).unwrap_or_default();
        Ok(Node {
            address: self.address,
            info: described.ok_or(Fault::Other("it does not speak the Redis protocol".into()))?,
            priority: number("slave_priority"),
            connections: number("connected_clients") + number("connected_slaves"),
            max_clients: info::number(&info, "maxclients").unwrap_or(u64::MAX),
            has_tls_1_3: self.connection.as_ref().is_some_and(AdminConnection::has_tls_1_3),
            replicas: online.filter_map(|it| Endpoint::new(it.get("ip")?, it.get("port")?).ok()).collect(),
        })
    }

    pub async fn watch(&mut self, name: &str) -> Result<Watch, Fault> {
        let lists = ["MASTER", "REPLICAS", "SENTINELS"].map(|list| ["SENTINEL", list, name]);
        let replies = self.ask_all(&[&["SENTINEL", "MYID"], &lists[0], &lists[1], &lists[2]]).await?;
        Watch::parse(&replies).ok_or(Fault::Other("it is not a Sentinel".into()))
    }

    async fn describe(&mut self) -> Result<String, Fault> {
        let is_new = self.connection.is_none() || self.identity.is_none();
        let sections =
            ["replication", "persistence", "stats", "clients", "server"].map(|section| ["INFO", section]);
        let commands: Vec<_> = sections.iter().take(if is_new { 5 } else { 4 }).map(|it| &it[..]).collect();
        let mut info: String = self.ask_all(&commands).await?.iter().filter_map(text).collect();
        if rolecall_redis::info::needs_command_stats(&info) {
            info.extend(self.ask_all(&[&["INFO", "commandstats"]]).await?.iter().filter_map(text));
        }
        if is_new {
            self.identity = Some(Identity::parse(&info).map_err(|problem| Fault::Other(problem.cause()))?);
        }
        Ok(info)
    }

    async fn exchange<W: AsRef<[u8]>>(
        &mut self,
        commands: &[&[W]],
        count: usize,
    ) -> Result<Vec<Reply>, Fault> {
        if self.connection.is_none() && self.is_pinned {
            return Err(Fault::Closed);
        }
        let exchange = async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => {
                    self.identity = None;
                    self.transport.open(self.address, self.server, self.login.as_ref()).await?
                }
            };
            connection.send(commands).await?;
            let mut replies = Vec::new();
            while replies.len() < count {
                replies.push(connection.read_reply().await?);
            }
            self.connection = Some(connection);
            Ok(replies)
        };
        timeout(DEADLINE, exchange).await.map_err(|_| Fault::Silent)?.map_err(|error| match error {
            ControlError::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused => Fault::Refused,
            ControlError::Io(_) | ControlError::Busy => Fault::Silent,
            ControlError::Closed => Fault::Closed,
            ControlError::Problem(problem) => Fault::Other(problem.cause()),
        })
    }
}

impl Node {
    pub fn has_all_of(&self, master: &Self) -> bool {
        self.info.follows(&master.info) && self.info.history.offset >= master.info.history.offset
    }
}

impl Watch {
    pub fn has_failed_over_past(&self, master: &Endpoint, epoch: u64) -> bool {
        self.epoch >= epoch && self.master.endpoint != *master
    }

    fn parse(replies: &[Reply]) -> Option<Self> {
        let [id, master, replicas, peers] = replies else { return None };
        let number = |name| field(master, name)?.parse().ok();
        Some(Self {
            id: text(id)?.into(),
            master: Member::parse(master)?,
            epoch: number("config-epoch")?,
            down_after: Duration::from_millis(number("down-after-milliseconds")?),
            is_troubled: has_flag(master, "s_down") || has_flag(master, "failover_in_progress"),
            replicas: items(replicas).iter().filter_map(Member::parse).collect(),
            peer: items(peers).iter().filter_map(Member::parse).find(|peer| peer.run_id != "".into()),
        })
    }
}

impl Member {
    fn parse(record: &Reply) -> Option<Self> {
        Some(Self { endpoint: endpoint(record)?, run_id: field(record, "runid")?.as_ref().into() })
    }

    pub fn is(&self, node: &Node) -> bool {
        self.run_id == node.info.run_id || self.endpoint == Endpoint::Address(node.address)
    }
}
